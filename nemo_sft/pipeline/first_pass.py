"""Passes over a whole source before it is encoded: running a `transform`, and finding repeats for `dedupe`.

A transform's output waits in a temporary file, so that all later passes and all workers see the same rows.
"""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from nemo_sft.core.errors import Origin, Problem, RowError
from nemo_sft.core.examples import Origins
from nemo_sft.core.options import Options
from nemo_sft.images.files import Stamp
from nemo_sft.pipeline.pipeline import Pipeline, refusal
from nemo_sft.pipeline.transforms import FAULT, Packed, Transform
from nemo_sft.pipeline.workers import map_chunks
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
        self._file, folder = temporary_file(folder)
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


def temporary_file(folder: Path | None) -> tuple[IO[bytes], Path]:
    """It has no name, so it goes however the process ends."""
    if folder:
        with suppress(OSError):  # A cache may be read-only.
            folder.mkdir(parents=True, exist_ok=True)
            return tempfile.TemporaryFile(dir=folder), folder
    return tempfile.TemporaryFile(), Path(tempfile.gettempdir())


def chunks_to_encode(source: Source, pipeline: Pipeline) -> Iterable[Chunk]:
    """The source's chunks. With `dedupe`, each repeated row in them has become the reason to drop it."""
    if not pipeline.options.dedupe:
        return source.chunks()
    found = list(map_chunks(_Digests(pipeline), source.chunks(), source.size, pipeline.options, "Finding repeats"))
    digests = np.concatenate([digests for digests, *_ in found])
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    earliest, origins = firsts[groups], Origins.concatenate(origins for _, _, origins, _ in found)

    def thinned() -> Iterator[Chunk]:
        start = 0
        for chunk, (_, places, _, stamps) in zip(source.chunks(), found, strict=True):
            own = earliest[start : start + len(places)]
            repeated = own < np.arange(start, start + len(places))
            twins = dict(zip(places[repeated].tolist(), origins.take(own[repeated]), strict=True))
            same = {field.name: getattr(chunk, field.name) for field in fields(Chunk)}
            yield _ThinnedChunk(**same, twins=twins, stamps=stamps)
            start += len(places)

    return thinned()


@dataclass
class _Digests:
    pipeline: Pipeline

    def __call__(self, number: int, chunk: Chunk) -> tuple[np.ndarray, np.ndarray, Origins, dict[str, Stamp]]:
        """For each kept row: its digest before any cut, its place in the chunk and its origin. Then the stamps."""
        kept = {place: each for place, each in enumerate(self.pipeline.outcomes(chunk.rows())) if each.fate == "kept"}
        digests = bytearray()
        for outcome in kept.values():
            digest = xxhash.xxh3_128()
            for example in (each.uncut for each in outcome.fitted):
                digest.update(len(example.ids).to_bytes(8) + example.keys.tobytes() + example.weights[1:].tobytes())
            for reading in outcome.readings:
                if references := reading.conversation.references:
                    digest.update(ascii(references).encode())
            digests += digest.digest()
        origins = Origins.of(outcome.origin for outcome in kept.values())
        return np.frombuffer(digests, "S16"), np.array(list(kept), np.int32), origins, self.pipeline.take_stamps()


@dataclass(frozen=True)
class _ThinnedChunk(Chunk):
    # By place in the chunk, the earlier row that each repeats.
    twins: Mapping[int, Origin]
    # Of all its rows' images. A repeat is not read again, but is none once its image is edited.
    stamps: Mapping[str, Stamp]

    def rows(self) -> Iterator[tuple[Origin, Any]]:
        for place, (origin, row) in enumerate(super().rows()):
            twin = self.twins.get(place)
            # A cached report may be read for a copy of the file, so the detail names none.
            where = "" if twin is None or twin.source == origin.source else " of an earlier file"
            yield origin, row if twin is None else RowError(f"it repeats row {twin.row}{where}.", "duplicate")
