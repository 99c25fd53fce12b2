"""Files on this machine's disks."""

import difflib
import glob
import io
import os
import re
import stat
from pathlib import Path
from time import time_ns
from typing import IO, NamedTuple

from nemo_sft.core.errors import SourceNotFoundError
from nemo_sft.sources.files.data_file import DataFile, is_recent


class _Status(NamedTuple):
    size: int
    modified: int
    changed: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Status":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def is_settled(self) -> bool:
        """Whether the next write must change a time. One set by hand to next year will do."""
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
    """Unlike fsspec's, the standard library's search follows links to folders and passes over hidden files."""

    def __init__(self, scheme: str = "") -> None:
        self._scheme = scheme

    def name(self, path: str) -> str:
        return self._scheme + path

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def prefix(self, folder: str) -> str:
        return str(Path(folder, "x"))[:-1]

    def walk(self, folder: str) -> list[str]:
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
