"""One file, wherever it is kept: its bytes, decompressed, and its text. Also the files of this machine's disks."""

import codecs
import difflib
import glob
import io
import json
import lzma
import os
import re
import stat
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from time import time_ns
from typing import IO, Any, NamedTuple

import charset_normalizer
import filetype
import pyarrow as pa
import xxhash

from nemo_sft.core.errors import OptionError, RowError, SFTDataError, SourceNotFoundError
from nemo_sft.formats.values import MAX_ROW_SIZE

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pq", ".arrow", ".feather", ".npy")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MARKDOWN_SUFFIXES = (".md", ".markdown")
TEXT_SUFFIXES = (".txt", *MARKDOWN_SUFFIXES)
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
HEAD_BYTES = 1 << 20
_CODECS = {"gz": "gzip", "zst": "zstd", "bz2": "bz2", "xz": "xz"}


def data_suffix(path: str) -> str:
    """The extension, less that of the compression: `.jsonl` for `a.jsonl.gz`."""
    return os.path.splitext(_COMPRESSED.sub("", path.lower()))[1]


def is_markdown(path: str) -> bool:
    return data_suffix(path) in MARKDOWN_SUFFIXES


class DataFile(ABC):
    """A local file or a download. `stamp` and `digest` mean what they do on a `Part`."""

    name: str
    # Bytes as stored, where that is known without reading the file.
    size: int | None
    # Workers can open a local file for themselves, so its rows need not be sent to them.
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
        """A stream's stand-in for the digest, where reading the whole file first would take too long."""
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
            kind = filetype.match(stored.read(64), [filetype.get_type(ext=suffix) for suffix in _CODECS])
        return kind and _CODECS[kind.extension]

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

    def bytes_at(self, start: int, size: int) -> bytes:
        with self.open() as (content, _):
            content.seek(start)
            return content.read(size)

    def head(self) -> bytes:
        with self.open() as (content, _):
            return content.read(HEAD_BYTES)


def is_recent(written_ns: int) -> bool:
    """Whether another write could still get the same time. Whole seconds suggest a clock as coarse as FAT's."""
    tick = 20_000_000 if written_ns % 10**9 else 2_020_000_000
    return written_ns > time_ns() - tick


class _Status(NamedTuple):
    size: int
    modified: int
    changed: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Status":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def is_settled(self) -> bool:
        """Whether the next write is sure to change one of the times. A time that was set far ahead is no obstacle."""
        is_far_ahead = self.modified > time_ns() + 3 * 10**9
        return not is_recent(self.changed) and (is_far_ahead or not is_recent(self.modified))


class LocalFile(DataFile):
    is_local = True

    def __init__(self, path: str, name: str) -> None:
        """`path` is absolute, since a worker may have another working folder."""
        self.path, self.name = path, name
        self._digest: str | None = None
        try:
            status = os.stat(path)
        except OSError:
            status = None
        if status is None or not stat.S_ISREG(status.st_mode):
            raise SourceNotFoundError(f"{name} is missing or not a regular file. Data is read more than once.")
        self._status = _Status.of(status)
        self._is_settled = self._status.is_settled()
        self.size = self._status.size

    def _open_stored(self) -> IO[bytes]:
        # The buffer's size shows in the sizes of blocks, which must depend on the content alone.
        return open(self.path, "rb", io.DEFAULT_BUFFER_SIZE)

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
        status = self._current_status()
        if status != self._status:
            # A file that was only touched, or copied to another machine, is still good.
            if self._digest is None or self._hash() != self._digest:
                raise self._changed()
            self._status, self._is_settled = status, False

    def _current_status(self) -> _Status:
        try:
            return _Status.of(os.stat(self.path))
        except OSError as error:
            raise self._unreadable(error) from error


class LocalStorage:
    """Finds files on disk. Unlike fsspec's search, the standard library's follows links and skips hidden files."""

    def __init__(self, scheme: str = "") -> None:
        self._scheme = scheme

    def name(self, path: str) -> str:
        """The path as it is shown to the user."""
        return self._scheme + path

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def prefix(self, folder: str) -> str:
        """What goes before a relative path to place it in the folder."""
        return str(Path(folder, "x"))[:-1]

    def walk(self, folder: str) -> list[str]:
        """The relative paths of the files below a folder. A hidden folder stands for its files, as `.git/`."""
        found = []
        for root, folders, names in os.walk(folder, followlinks=True):
            hidden = [name for name in folders if name.startswith((".", "__"))]
            folders[:] = [name for name in folders if name not in hidden]
            within = self.prefix(os.path.relpath(root, folder))
            found += [within + name for name in names] + [f"{within}{name}/" for name in hidden]
        return found

    def file(self, path: str) -> LocalFile:
        return LocalFile(path if os.path.isabs(path) else os.path.join(os.getcwd(), path), self.name(path))

    def not_found(self, path: str) -> str:
        if re.search(r"[*?\[]", path) and len(path) < 500:
            return f"No data file matches {path!r} (working folder: {os.getcwd()})."
        folder, name = os.path.split(path)
        close = difflib.get_close_matches(name, os.listdir(folder or "."), n=1) if os.path.isdir(folder or ".") else []
        hint = f" Did you mean {os.path.join(folder, close[0])!r}?" if close else ""
        return f"No such file or folder: {path[:500]!r} (working folder: {os.getcwd()}).{hint}"


def text_encoding(head: bytes, given: str | None, name: str, *, is_table: bool = False) -> str:
    """The encoding of a file that starts with `head`. A byte-order mark overrules the `given` one."""
    if given is not None and not head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            "".encode(given)
        except LookupError:
            raise OptionError(f"encoding={given!r} is not a text encoding. Try 'utf-8' or 'cp1252'.") from None
        return codecs.lookup(given).name
    unicode = json.detect_encoding(head)
    # Excel saves tables as Windows-1252. Left to choose, a detector takes UTF-8 with one bad byte for that too and
    # garbles every other row, so it is asked only about whole lines that have no UTF-8 character.
    lines = head.rpartition(b"\n")[0] if len(head) == HEAD_BYTES else head
    is_legacy = is_table and unicode == "utf-8" and not lines.isascii() and lines.decode(errors="ignore").isascii()
    if is_legacy and charset_normalizer.from_bytes(lines, cp_isolation=["cp1252"]):
        warnings.warn(f"{name} is not UTF-8 and is read as Windows-1252. Pass encoding= to choose.", stacklevel=2)
        return "cp1252"
    return unicode


def undecodable(text: str) -> RowError | None:
    """The error for text that `DataFile.open` could not decode."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        byte, near = ord(text[error.start]) & 0xFF, text[max(error.start - 20, 0) : error.start]
        return RowError(
            f"The byte 0x{byte:02x} {f'after {near!r}' if near else 'at its start'} is not valid UTF-8 or the encoding "
            'given. Save the file as UTF-8, or name the encoding of its language: on Windows, encoding="cp1252" is '
            "Western European, cp1251 Cyrillic, cp932 Japanese and gbk Chinese. A wrong one garbles the text silently.",
            "bad_encoding",
        )
    return None


def bounded_lines(content: IO[str]) -> Iterator[str]:
    """A text's lines. One over the limit on a row comes in pieces, of which the first is over the limit too."""
    return iter(partial(content.readline, MAX_ROW_SIZE + 1), "")
