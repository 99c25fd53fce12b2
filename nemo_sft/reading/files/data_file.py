"""One file on disk: its bytes, decompressed; its text, decoded; and whether it has changed."""

import codecs
import io
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO, Any, NamedTuple

import pyarrow as pa
import xxhash

from nemo_sft.core.errors import OptionError, RowError, SFTDataError, SourceNotFoundError

HEAD_BYTES = 1 << 20
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd", b"BZh91AY": "bz2"}


def is_recent(time_ns: int) -> bool:
    """Whether another write could still get the same time. Whole seconds suggest a clock as coarse as FAT's."""
    tick = 20_000_000 if time_ns % 10**9 else 2_020_000_000
    return time_ns > time.time_ns() - tick


class _Status(NamedTuple):
    size: int
    modified: int
    changed: int
    inode: int


class DataFile:
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = os.path.abspath(name)
        self._digest: str | None = None
        if not os.path.isfile(self.path):
            raise SourceNotFoundError(f"{name} is missing or not a regular file. Data is read more than once.")
        self._status = self._current_status()
        # A time of modification can be set by hand, even to next year; the time of change cannot.
        self._is_settled = not is_recent(self._status.changed) and (
            not is_recent(self._status.modified) or self._status.modified > time.time_ns() + 3 * 10**9
        )
        self.size = self._status.size

    @cached_property
    def compression(self) -> str | None:
        with self._reporting(), open(self.path, "rb") as file:
            magic = file.read(8)
        return next((kind for start, kind in _COMPRESSIONS.items() if magic.startswith(start)), None)

    def stamp(self) -> str | None:
        is_trusted = self._is_settled and self._current_status() == self._status
        return repr((self.path, *self._status)) if is_trusted else None

    def digest(self) -> str:
        if self._digest is None:
            digest = self._hash()
            self.require_unchanged()
            self._digest = digest
        return self._digest

    def require_unchanged(self) -> None:
        """Called after reading, so that rows are never cached under another content's fingerprint."""
        status = self._current_status()
        if status != self._status:
            # A file that was only touched, or copied to another machine, is still good.
            if self._digest is None or self._hash() != self._digest:
                raise SFTDataError(f"{self.name} changed while it was being read. Run again once it is complete.")
            self._status, self._is_settled = status, False

    def _current_status(self) -> _Status:
        with self._reporting():
            status = os.stat(self.path)
        return _Status(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def _hash(self) -> str:
        hasher, buffer = xxhash.xxh3_128(), memoryview(bytearray(1 << 18))
        with self._reporting(), open(self.path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                hasher.update(buffer[:count])
        return hasher.hexdigest()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise SFTDataError(f"{self.name} cannot be decoded ({error}). Pass the right encoding=.") from error
        except (OSError, pa.ArrowException) as error:
            raise SFTDataError(f"{self.name} cannot be read; it may be damaged or cut short: {error}") from error

    @contextmanager
    def open(self, encoding: str | None = None) -> Iterator[tuple[IO[Any], IO[bytes]]]:
        """The content, as text if an encoding is given, and the file under it, whose position shows progress.

        In text, every line ends in LF, and bytes that do not decode become lone surrogates.
        """
        with self._reporting(), open(self.path, "rb") as raw:
            content: IO[Any] = raw
            if self.compression:
                content = io.BufferedReader(pa.CompressedInputStream(raw, self.compression))
            if encoding:
                content = io.TextIOWrapper(content, encoding, errors="surrogateescape")
            yield content, raw

    def head(self) -> bytes:
        with self.open() as (content, _):
            return content.read(HEAD_BYTES)


def text_encoding(head: bytes, given: str | None) -> str:
    """A byte-order mark decides, then the caller, then the pattern of zero bytes; else UTF-8."""
    if given is None or head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return json.detect_encoding(head)
    try:
        "".encode(given)
    except LookupError:
        raise OptionError(f"encoding={given!r} is not a text encoding. Try 'utf-8' or 'cp1252'.") from None
    return codecs.lookup(given).name


def undecodable(text: str) -> RowError | None:
    """The error for text that `DataFile.open` could not decode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        byte, near = ord(text[error.start]) & 0xFF, text[max(error.start - 20, 0) : error.start]
        return RowError(
            f"The byte 0x{byte:02x} after {near!r} is not valid UTF-8 or the encoding given. "
            'Save the file as UTF-8, or name its encoding, such as encoding="cp1252" for Windows-1252.',
            "bad_encoding",
        )
    return None
