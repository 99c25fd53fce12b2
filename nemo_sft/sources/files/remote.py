"""Files behind URLs, through fsspec. Each is fetched whole, in one request, and then read as a local one is."""

import io
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cache
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa

from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError
from nemo_sft.sources.files.data_file import DataFile, is_recent
from nemo_sft.sources.retries import status_of, with_retries
from nemo_sft.sources.urls import scheme_of, shown_name, without_secrets

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
# Each driver has its own words.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "Content-MD5", "Digest")
_TIME_KEYS = ("Last-Modified", "LastModified", "last_modified", "mtime")

_Details = dict[str, Any]


class Downloads:
    """A source's fetched files. Each is a mapping of a deleted temporary file, so there is nothing to clean up."""

    def __init__(self, streaming: bool) -> None:
        # A stream may be larger than the disk, so it keeps only its latest file.
        self.streaming = streaming
        self.contents: dict[DataFile, pa.Buffer] = {}

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Downloads, (self.streaming,)


class RemoteStorage:
    def __init__(self, url: str, token: str | bool | None, downloads: Downloads) -> None:
        self._scheme = scheme_of(url) or ""
        self._url = self._scheme + url[len(self._scheme) :]
        self._is_http = self._scheme in ("http", "https")
        self._token = token
        self._downloads = downloads
        self._details: dict[str, _Details] = {}
        if "::" in url.partition("?")[0]:
            raise OptionError(
                f"A URL with '::' in it is not supported ({self._scheme}://...). Give the file's own URL."
            )
        _require_driver(self._scheme, shown_name(url))
        with self._reporting(shown_name(url)):
            path = self._connect()[1]
        # fsspec drops the slash that limits a pattern to folders.
        self.root = self.prefix(path) if url.endswith("/") and self._is_pattern(path) else path
        # What fsspec takes off a URL to make a path: the scheme, and for some drivers the host.
        start, found, _ = self._url.rpartition(path.strip("/") or "\0")
        self._start = start if found else f"{self._scheme}://"

    def _connect(self) -> tuple["AbstractFileSystem", str]:
        """Asked for at each use: fsspec keeps one for each process, and they do not survive a fork."""
        import fsspec

        _prepare_for_forks()
        if self._is_http:
            from nemo_sft.sources.files.web import WebFileSystem

            return WebFileSystem(), self._url
        system, path = fsspec.url_to_fs(self._url, **({"token": self._token} if self._scheme == "hf" else {}))
        system.invalidate_cache()
        return system, path

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Drivers' errors have no common base. They quote URLs, so none is chained.
            # fsspec reports every HTTP failure as a missing file.
            cause = error.__cause__ or error
            status = status_of(cause)
            detail = without_secrets(f"{type(cause).__name__}: {cause}", self._token)
            if status in (401, 403) or isinstance(error, PermissionError):
                remedy = "Check the name, and pass token=" if self._scheme == "hf" else "Check your credentials"
                raise SourceNotFoundError(f"Access to {name} was refused. {remedy}. ({detail})") from None
            if status == 404 or (isinstance(error, FileNotFoundError) and not (self._is_http and error.__cause__)):
                raise SourceNotFoundError(f"No such file or folder: {name}. ({detail})") from None
            raise SFTDataError(f"{name} could not be fetched. Check the address and the network. ({detail})") from None

    def name(self, path: str) -> str:
        return shown_name(self._start + path.lstrip("/"))

    def _is_pattern(self, path: str) -> bool:
        return bool(re.search(r"[*?\[]", path.partition("?")[0] if self._is_http else path))

    def _current_details(self, path: str) -> _Details:
        with self._reporting(self.name(path)):
            return with_retries(lambda: self._connect()[0].info(path))

    def _known_details(self, path: str) -> _Details:
        if path not in self._details:
            self._details[path] = self._current_details(path)
        return self._details[path]

    def _note(self, listing: dict[str, _Details]) -> list[str]:
        # A web page's list of links tells nothing about the files.
        if not self._is_http:
            self._details |= listing
        return list(listing)

    def exists(self, path: str) -> bool:
        """Raises for a missing path, with the server's reason, unless it may be a pattern."""
        with suppress(*[SourceNotFoundError] if self._is_pattern(path) else []):
            return bool(self._known_details(path))
        return False

    def is_folder(self, path: str) -> bool:
        details = self._known_details(path)
        is_index = details.get("mimetype") == "text/html" and details["url"].endswith("/")
        return details["type"] == "directory" or is_index

    def glob(self, pattern: str) -> list[str]:
        if self._is_http:  # A server's list spells the brackets of a name so.
            pattern = re.sub(r"\[\[\]([^\]]*)\]", r"%5B\1%5D", pattern)
        with self._reporting(self.name(pattern)):
            matches = self._note(with_retries(lambda: self._connect()[0].glob(pattern.rstrip("/"), detail=True)))
        visible = [match for match in matches if match.count("/.") <= pattern.count("/.")]
        return list(filter(self.is_folder, visible)) if pattern.endswith("/") else visible

    def prefix(self, folder: str) -> str:
        return folder.rstrip("/") + "/"

    def walk(self, folder: str) -> list[str]:
        prefix = self.prefix(folder)
        with self._reporting(self.name(folder)):
            paths = self._note(with_retries(lambda: self._connect()[0].find(prefix, detail=True)))
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]

    def file(self, path: str) -> "RemoteFile":
        return RemoteFile(self, path, self._known_details(path), self._downloads)

    def not_found(self, path: str) -> str:
        return f"No data file matches {self.name(path)}."

    def address(self, path: str) -> str:
        """With its query, which may choose the file. Never to be shown or stored."""
        return self._start + path.lstrip("/")

    def fetch(self, path: str) -> tuple[pa.Buffer, _Details]:
        """The content, and the file's details once it has arrived."""
        with self._reporting(self.name(path)), tempfile.TemporaryDirectory(prefix="nemo_sft-") as folder:
            with_retries(lambda: self._connect()[0].get_file(path, f"{folder}/download"))
            with pa.memory_map(f"{folder}/download") as mapped:
                content = mapped.read_buffer()
        return content, self._current_details(path)


@cache
def _prepare_for_forks() -> None:
    """In a forked worker, fsspec 2025.3 would wait for ever on its parent's thread."""
    from fsspec.asyn import reset_lock

    os.register_at_fork(after_in_child=reset_lock)


def _require_driver(scheme: str, name: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = f"Run `pip install {_DRIVERS[scheme]}`" if scheme in _DRIVERS else error
        raise SourceNotFoundError(f"{name} needs a driver for {scheme}:// that is not installed. {remedy}.") from None
    except ValueError:
        raise SourceNotFoundError(f"{name}: fsspec has no driver for {scheme}://. Check the spelling.") from None


def _version(details: _Details) -> str | None:
    value = next((details[key] for key in _VERSION_KEYS + _TIME_KEYS if details.get(key)), None)
    return None if value is None else f"{value} {details['size']}"


def _is_settled(details: _Details) -> bool:
    """The time counts beside an ETag too, since many servers make one from the other."""
    written = next((details[key] for key in _TIME_KEYS if details.get(key)), 0)
    if isinstance(written, str):
        try:
            written = (datetime.fromisoformat if written[0].isdigit() else parsedate_to_datetime)(written)
        except ValueError:
            return False
    return not is_recent(int((written.timestamp() if isinstance(written, datetime) else written) * 1000) * 10**6)


class RemoteFile(DataFile):
    is_local = False

    def __init__(self, storage: RemoteStorage, path: str, details: _Details, downloads: Downloads) -> None:
        self._storage, self._path, self._downloads = storage, path, downloads
        self._version = _version(details)
        self._is_settled = _is_settled(details)
        self._digest = ""
        self.name = storage.name(path)
        self.size = details["size"]

    def _open_stored(self) -> IO[bytes]:
        if self not in self._downloads.contents:
            self._fetch()
        return io.BufferedReader(pa.BufferReader(self._downloads.contents[self]))

    def _fetch(self) -> None:
        contents = self._downloads.contents
        if self._downloads.streaming:
            contents.clear()
        contents[self], details = self._storage.fetch(self._path)
        digest = self._hash()
        if _version(details) != self._version or self._digest not in ("", digest):
            del contents[self]
            raise self._changed()
        self._digest = digest
        # A stream's chunks must not depend on which files a process has seen.
        if not self._downloads.streaming:
            self.size = contents[self].size

    def stamp(self) -> str | None:
        return repr((self._storage.address(self._path), self._version)) if self._version and self._is_settled else None

    def digest(self) -> str:
        if not self._digest:
            self._fetch()
        return self._digest

    def stream_digest(self) -> str | None:
        return self._version if self._downloads.streaming else None

    def require_unchanged(self) -> None:
        """A download is checked as it arrives, and cannot change afterwards."""
