"""The files that a path, URL, glob or folder stands for."""

import os
from collections.abc import Sequence
from urllib.parse import unquote

from nemo_sft.core.errors import OptionError, SourceNotFoundError
from nemo_sft.reading.files.choosing import FileChooser, Storage
from nemo_sft.reading.files.data_file import DataFile
from nemo_sft.reading.files.local import LocalStorage
from nemo_sft.reading.files.remote import Downloads, RemoteStorage
from nemo_sft.reading.notices import Ledger
from nemo_sft.reading.urls import scheme_of, shown_name


class FileFinder:
    """Finds the files of one source."""

    def __init__(self, token: str | bool | None, streaming: bool, ledger: Ledger) -> None:
        self._ledger = ledger
        self._token = token
        self._downloads = Downloads(streaming)
        # A file that two slices share is fetched once.
        self._files: dict[tuple[str, str], DataFile] = {}

    def find(self, location: str, split: str | None, *, is_split_settled: bool = False) -> list[DataFile]:
        """A split's name chooses among a folder's files. A file or glob is taken as it is."""
        storage, path = self._storage(location)
        paths = FileChooser(storage, self._ledger, split, is_split_settled).paths(path)
        return self._files_at(location, storage, paths)

    def find_within(self, folder: str, patterns: Sequence[str], split: str | None) -> list[DataFile]:
        storage, path = self._storage(folder)
        if not storage.exists(path):
            raise SourceNotFoundError(storage.not_found(path))
        if not storage.is_folder(path):
            raise OptionError(f"data_files chooses files in a folder or hub data set; {shown_name(folder)} is a file.")
        prefix, chooser = storage.prefix(path), FileChooser(storage, self._ledger, split, is_split_settled=True)
        return self._files_at(folder, storage, [at for each in patterns for at in chooser.paths(prefix + each)])

    def _files_at(self, location: str, storage: Storage, paths: list[str]) -> list[DataFile]:
        return [self._files.setdefault((location, path), storage.file(path)) for path in paths]

    def _storage(self, location: str) -> tuple[Storage, str]:
        match scheme_of(location):
            case None:
                return LocalStorage(), os.path.expanduser(location)
            case "file":
                return LocalStorage("file://"), unquote(location.partition("://")[2].removeprefix("localhost"))
        storage = RemoteStorage(location, self._token, self._downloads)
        return storage, storage.root
