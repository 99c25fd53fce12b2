"""Files behind URLs, through fsspec. Each is downloaded whole, in one request, and then read as a local file is."""

import io
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cache
from typing import IO, TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import pyarrow as pa

from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError
from nemo_sft.sources.files import DataFile, is_recent

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from tenacity import RetryCallState

Result = TypeVar("Result")
# What a driver of fsspec tells of a file.
_Details = dict[str, Any]

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+)://")
# A password may hold a slash.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s?]*|[^/\s:]*:(?!\d+/)[^\s?]*)@")
# Outside HTTP, a question mark is more often a wildcard.
_QUERY = re.compile(r"""(https?://[^\s?'"]*|\w://[^\s?'"]*(?=\?[^\s/]*=))\?[^\s'"]*""", re.IGNORECASE)
_SERVER = re.compile(r"[^/]*//[^/?#]*")
_UNSENDABLE = re.compile(r"[^!-~]+|%(?![0-9A-Fa-f]{2})")

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
# Each driver has its own keys for a file's version and time.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "Content-MD5", "Digest")
_TIME_KEYS = ("Last-Modified", "LastModified", "last_modified", "mtime")

_ATTEMPTS = 6
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 60
_TEMPORARY_STATUSES = (408, 429, 500, 502, 503, 504)
_SILENT_SECONDS = 120


def scheme_of(location: str) -> str | None:
    match = _SCHEME.match(location)
    return match[1].lower() if match else None


def without_secrets(text: str, token: str | bool | None = None) -> str:
    """The text less the token, and less the user, password and query of each URL in it."""
    if token and isinstance(token, str):
        # A token read from a file ends in a line break, which an error would spell otherwise.
        text = text.replace(token.strip() or token, "<token>")
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def shown_name(location: str) -> str:
    """The name to show for a location: a path as it is, or a URL without its secrets."""
    scheme = scheme_of(location)
    if scheme is None:
        return location
    return without_secrets(location.partition("?")[0] if scheme in ("http", "https") else location)


class Downloads:
    """A source's downloaded files. Each is a memory map of a deleted temporary file, so none needs cleaning up."""

    def __init__(self, streaming: bool) -> None:
        # A stream may be larger than the disk, so it keeps only its latest file.
        self.streaming = streaming
        self.contents: dict[DataFile, pa.Buffer] = {}

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Downloads, (self.streaming,)


class RemoteStorage:
    """Finds files under one URL. It has the methods of `LocalStorage`."""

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
        """The driver and the URL's path. The driver is not kept, since it does not survive a fork."""
        import fsspec

        _prepare_for_forks()
        if self._is_http:
            return _web_driver()(), self._url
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
            status = _http_status(cause)
            detail = without_secrets(f"{type(cause).__name__}: {cause}", self._token)
            if status in (401, 403) or isinstance(error, PermissionError):
                remedy = "Check the name, and pass token=" if self._scheme == "hf" else "Check your credentials"
                raise SourceNotFoundError(f"Access to {name} was refused. {remedy}. ({detail})") from None
            if status == 404 or (isinstance(error, FileNotFoundError) and not (self._is_http and error.__cause__)):
                raise SourceNotFoundError(f"No such file or folder: {name}. ({detail})") from None
            raise SFTDataError(f"{name} could not be fetched. Check the address and the network. ({detail})") from None

    def name(self, path: str) -> str:
        return shown_name(self.address(path))

    def _is_pattern(self, path: str) -> bool:
        return bool(re.search(r"[*?\[]", path.partition("?")[0] if self._is_http else path))

    def _request(self, path: str, request: Callable[["AbstractFileSystem"], Result]) -> Result:
        with self._reporting(self.name(path)):
            return with_retries(lambda: request(self._connect()[0]))

    def _current_details(self, path: str) -> _Details:
        return self._request(path, lambda system: system.info(path))

    def _known_details(self, path: str) -> _Details:
        if path not in self._details:
            self._details[path] = self._current_details(path)
        return self._details[path]

    def _remember(self, listing: dict[str, _Details]) -> list[str]:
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
        matches = self._remember(self._request(pattern, lambda system: system.glob(pattern.rstrip("/"), detail=True)))
        visible = [match for match in matches if match.count("/.") <= pattern.count("/.")]
        return list(filter(self.is_folder, visible)) if pattern.endswith("/") else visible

    def prefix(self, folder: str) -> str:
        return folder.rstrip("/") + "/"

    def walk(self, folder: str) -> list[str]:
        prefix = self.prefix(folder)
        paths = self._remember(self._request(folder, lambda system: system.find(prefix, detail=True)))
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]

    def file(self, path: str) -> "RemoteFile":
        return RemoteFile(self, path, self._known_details(path), self._downloads)

    def not_found(self, path: str) -> str:
        return f"No data file matches {self.name(path)}."

    def address(self, path: str) -> str:
        """A file's URL with its query, which may hold a secret. It must never be shown or stored."""
        return self._start + path.lstrip("/")

    def fetch(self, path: str) -> tuple[pa.Buffer, _Details]:
        """The content, and the file's details once it has arrived."""
        with self._reporting(self.name(path)), tempfile.TemporaryDirectory(prefix="nemo_sft-") as folder:
            with_retries(lambda: self._connect()[0].get_file(path, f"{folder}/download"))
            with pa.memory_map(f"{folder}/download") as mapped:
                content = mapped.read_buffer()
        return content, self._current_details(path)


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


def _version(details: _Details) -> str | None:
    value = next((details[key] for key in _VERSION_KEYS + _TIME_KEYS if details.get(key)), None)
    return None if value is None else f"{value} {details['size']}"


def _is_settled(details: _Details) -> bool:
    """Whether the next write is sure to change the version. Many servers make the ETag from the time."""
    written = next((details[key] for key in _TIME_KEYS if details.get(key)), 0)
    if isinstance(written, str):
        try:
            written = (datetime.fromisoformat if written[0].isdigit() else parsedate_to_datetime)(written)
        except ValueError:
            return False
    return not is_recent(int((written.timestamp() if isinstance(written, datetime) else written) * 1000) * 10**6)


def _require_driver(scheme: str, name: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = f"Run `pip install {_DRIVERS[scheme]}`" if scheme in _DRIVERS else error
        raise SourceNotFoundError(f"{name} needs a driver for {scheme}:// that is not installed. {remedy}.") from None
    except ValueError:
        raise SourceNotFoundError(f"{name}: fsspec has no driver for {scheme}://. Check the spelling.") from None


@cache
def _prepare_for_forks() -> None:
    """In a forked worker, fsspec 2025.3 would wait for ever on its parent's thread."""
    from fsspec.asyn import reset_lock

    os.register_at_fork(after_in_child=reset_lock)


@cache
def _web_driver() -> type["AbstractFileSystem"]:
    """fsspec's HTTP driver, set up for long downloads and signed URLs. It is defined late, as its imports are slow.

    A signature covers a URL's exact bytes, and aiohttp would turn `%2F` into `/`, also in a redirect.
    """
    import aiohttp
    from fsspec.implementations.http import HTTPFileSystem
    from yarl import URL

    class WebFileSystem(HTTPFileSystem):
        def __init__(self) -> None:
            # By default a download is cut off after five minutes, and proxies are ignored.
            timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
            super().__init__(client_kwargs={"timeout": timeout, "trust_env": True, "requote_redirect_url": False})

        def encode_url(self, url: str) -> URL:
            """Only what a request cannot hold, such as a space, is quoted."""
            rest = _SERVER.sub("", url, count=1)
            server = URL(url.removesuffix(rest))
            return URL(str(server) + _UNSENDABLE.sub(lambda match: quote(match[0]), rest), encoded=True)

        async def _ls(self, url: str, detail: bool = True, **kwargs: Any) -> Any:
            try:
                return await super()._ls(url, detail, **kwargs)
            except (aiohttp.ClientOSError, TimeoutError) as error:
                # fsspec skips a folder whose listing raises an OSError, and its files would be missed.
                raise aiohttp.ClientConnectionError(str(error)) from error

    return WebFileSystem


def with_retries(request: Callable[[], Result]) -> Result:
    """Make a request, and repeat it after a fault that is likely to be temporary."""
    from tenacity import Retrying, retry_if_exception, stop_after_attempt

    retrying = Retrying(
        retry=retry_if_exception(_is_temporary), stop=stop_after_attempt(_ATTEMPTS), wait=_wait, reraise=True
    )
    return retrying(request)


def _is_temporary(error: BaseException) -> bool:
    import aiohttp

    for cause in _with_causes(error):
        if status := _http_status(cause):
            return status in _TEMPORARY_STATUSES
        if isinstance(cause, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
            return not isinstance(cause, aiohttp.ClientSSLError)
    return False


def _wait(state: "RetryCallState") -> float:
    """Seconds until the next attempt: twice the last wait, or as long as the server asks."""
    causes = _with_causes(state.outcome.exception() if state.outcome else None)
    asked = (str((getattr(cause, "headers", None) or {}).get("Retry-After")) for cause in causes)
    seconds = max([_FIRST_WAIT_SECONDS * 2 ** (state.attempt_number - 1), *map(int, filter(str.isdecimal, asked))])
    return min(seconds, _LONGEST_WAIT_SECONDS)


def _http_status(error: BaseException) -> int | None:
    """The HTTP status, as aiohttp or the hub's client holds it."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and its causes, since fsspec and the hub's client report most faults as a missing file."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
