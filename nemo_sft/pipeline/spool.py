"""A source as its `transform` left it, in a temporary file, so that all passes and all workers see the same rows."""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

import xxhash

from nemo_sft.core.errors import Problem
from nemo_sft.core.options import Options
from nemo_sft.pipeline.parallel import map_chunks
from nemo_sft.pipeline.pipeline import Pipeline, refusal
from nemo_sft.pipeline.transforms import FAULT, Packed, Transform
from nemo_sft.sources.sources import Chunk, Source


def transformed_first(
    source: Source, pipeline: Pipeline, folder: Path | None = None, *, for_audit: bool = False
) -> tuple[Source, Pipeline]:
    """Run any transform over the whole source. What is returned needs it no more.

    The rows wait in `folder`, else in the system's temporary one. An audit keeps the source's own columns to show
    them, and goes on after a fault.
    """
    if pipeline.transform is None:
        return source, pipeline
    return _Spool(source, pipeline.transform, pipeline.options, folder, for_audit), pipeline.without_transform()


class _Spool(Source):
    def __init__(
        self, source: Source, transform: Transform, options: Options, folder: Path | None, for_audit: bool
    ) -> None:
        self.names, self.left_out, self.notices = source.names, source.left_out, source.notices
        self._file, folder = _temporary_file(folder)
        weakref.finalize(self, self._file.close)
        # Each without its content, but with that content's start and size in the file.
        self._places: list[tuple[Packed, int, int]] = []
        self._digest = xxhash.xxh3_128(f"transformed {len(self.names)}".encode())
        columns = None if for_audit else options.keep_columns or ()
        here = options.but(num_proc=1, ray=False)
        work = map_chunks(lambda _, each: transform.apply(each, columns), source.chunks(), source.size, here, "Reading")
        with closing(work):
            for packed, faulty in work:
                if faulty and not for_audit and options.on_invalid != "drop":
                    raise refusal([Problem(origin, FAULT, str(error)) for origin, error in faulty])
                self._add(packed, folder)

    def _add(self, packed: Packed, folder: Path) -> None:
        part, _, first_row, rows, content = packed
        self._digest.update(f"{part} {first_row} {rows} {len(content)} ".encode() + content)
        self._places.append((packed._replace(content=b""), self._file.tell(), len(content)))
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            with suppress(OSError):
                self._file.close()
            remedy = "Make room there: it must hold them all for as long as this call lasts"
            raise OSError(
                error.errno, f"Cannot write transformed rows to {folder}: {error.strerror}. {remedy}."
            ) from error

    @property
    def size(self) -> int:
        return sum(size for _, _, size in self._places)

    def fingerprint(self) -> str:
        """Of the very bytes that are encoded, so an entry cannot differ from its key."""
        return self._digest.hexdigest()

    def stamp(self) -> None:
        return None

    def chunks(self) -> Iterator[Chunk]:
        for packed, start, size in self._places:
            self._file.seek(start)
            yield packed._replace(content=self._file.read(size)).chunk()


def _temporary_file(folder: Path | None) -> tuple[IO[bytes], Path]:
    """It has no name, so it goes however the process ends."""
    if folder:
        with suppress(OSError):  # A cache may be read-only.
            folder.mkdir(parents=True, exist_ok=True)
            return tempfile.TemporaryFile(dir=folder), folder
    return tempfile.TemporaryFile(), Path(tempfile.gettempdir())
