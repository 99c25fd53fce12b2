"""One file, wherever it is kept: its bytes, decompressed, and its text."""

import io
import lzma
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from time import time_ns
from typing import IO, Any

import filetype
import pyarrow as pa
import xxhash

from nemo_sft.core.errors import SFTDataError

HEAD_BYTES = 1 << 20
_CODECS = {
    filetype.get_type(ext=suffix): codec
    for suffix, codec in [("gz", "gzip"), ("zst", "zstd"), ("bz2", "bz2"), ("xz", "xz")]
}


def is_recent(written_ns: int) -> bool:
    """Whether another write could still get the same time. Whole seconds suggest a clock as coarse as FAT's."""
    tick = 20_000_000 if written_ns % 10**9 else 2_020_000_000
    return written_ns > time_ns() - tick


class DataFile(ABC):
    name: str
    # What is known without reading it.
    size: int | None
    # Workers can read it for themselves, so its rows need not be sent to them.
    is_local: bool

    @abstractmethod
    def _open_stored(self) -> IO[bytes]: ...

    @abstractmethod
    def stamp(self) -> str | None: ...

    @abstractmethod
    def digest(self) -> str: ...

    @abstractmethod
    def require_unchanged(self) -> None:
        """Called after reading, so that rows are never cached under another content's fingerprint."""

    def stream_digest(self) -> str | None:
        """What stands for the content in a stream, where reading it all first would take too long."""
        return None

    def _changed(self) -> SFTDataError:
        return SFTDataError(f"{self.name} changed while it was being read. Run again once it is complete.")

    def _unreadable(self, error: Exception) -> SFTDataError:
        return SFTDataError(f"{self.name} cannot be read; it may be damaged or cut short: {error}")

    def _hash(self) -> str:
        hasher = xxhash.xxh3_128()
        with self._reporting(), self._open_stored() as stored:
            while data := stored.read(1 << 18):
                hasher.update(data)
        return hasher.hexdigest()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except SFTDataError:
            raise
        except UnicodeError as error:
            raise SFTDataError(f"{self.name} cannot be decoded ({error}). Pass the right encoding=.") from error
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            raise self._unreadable(error) from error

    @cached_property
    def compression(self) -> str | None:
        with self._reporting(), self._open_stored() as stored:
            return _CODECS.get(filetype.match(stored.read(64), _CODECS))

    def stored_size(self) -> int:
        with self._reporting(), self._open_stored() as stored:
            return stored.seek(0, io.SEEK_END)

    @contextmanager
    def open(self, encoding: str | None = None) -> Iterator[tuple[IO[Any], IO[bytes]]]:
        """The content, as text if an encoding is given, and the file under it, whose position shows progress.

        In text, every line ends in LF, and bytes that do not decode become lone surrogates.
        """
        with self._reporting(), self._open_stored() as raw:
            content: IO[Any] = raw
            if self.compression == "xz":
                content = lzma.LZMAFile(raw)  # noqa: SIM115 (`raw` is closed)
            elif self.compression:
                content = io.BufferedReader(pa.CompressedInputStream(raw, self.compression))
            if encoding:
                content = io.TextIOWrapper(content, encoding, errors="surrogateescape")
            yield content, raw

    def head(self) -> bytes:
        with self.open() as (content, _):
            return content.read(HEAD_BYTES)
