"""The files that a path, URL, glob or folder stands for."""

import os
from collections.abc import Sequence
from urllib.parse import unquote

from nemo_sft.core.errors import OptionError, SourceNotFoundError
from nemo_sft.core.options import Options
from nemo_sft.sources.files.choosing import FileChooser, Storage
from nemo_sft.sources.files.data_file import DataFile
from nemo_sft.sources.files.file_names import is_markdown
from nemo_sft.sources.files.kinds import FileOptions, FilePart
from nemo_sft.sources.files.local import LocalStorage
from nemo_sft.sources.files.remote import Downloads, RemoteStorage
from nemo_sft.sources.files.split_names import are_named_as_splits
from nemo_sft.sources.notices import Ledger
from nemo_sft.sources.urls import scheme_of, shown_name


class FileFinder:
    """Finds the files of one source, and makes them its parts."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self._ledger = ledger
        self._token = options.token
        self._options = FileOptions.of(options)
        self._downloads = Downloads(options.streaming)
        # A file that two slices share is fetched once.
        self._files: dict[tuple[str, str], DataFile] = {}

    def find(self, location: str, split: str | None, *, is_split_settled: bool = False) -> list[FilePart]:
        """A split's name chooses among a folder's files. A file or glob is taken as it is."""
        return self._parts_at(location, *self._storage(location), split, is_split_settled)

    def find_within(self, folder: str, patterns: Sequence[str], split: str | None) -> list[FilePart]:
        storage, path = self._storage(folder)
        if not storage.exists(path):
            raise SourceNotFoundError(storage.not_found(path))
        if not storage.is_folder(path):
            raise OptionError(f"data_files chooses files in a folder or hub data set; {shown_name(folder)} is a file.")
        paths = [storage.prefix(path) + pattern for pattern in patterns]
        return [part for each in paths for part in self._parts_at(folder, storage, each, split, is_split_settled=True)]

    def _parts_at(
        self, location: str, storage: Storage, path: str, split: str | None, is_split_settled: bool
    ) -> list[FilePart]:
        paths = FileChooser(storage, self._ledger, split, is_split_settled, self._options.sample_by).paths(path)
        files = [self._files.setdefault((location, each), storage.file(each)) for each in paths]
        is_collection = paths != [path] and not are_named_as_splits([each for each in paths if not is_markdown(each)])
        parts = self._without_notes([FilePart(file, self._options, is_collection) for file in files])
        return [sheet for part in parts for sheet in part.by_sheet()]

    def _without_notes(self, parts: list[FilePart]) -> list[FilePart]:
        """Markdown is data beside other documents, but only describes .txt files that hold rows."""
        others = [part for part in parts if not is_markdown(part.name)]
        if len(others) in (0, len(parts)) or others[0].identify().kind == "whole text":
            return parts
        reason, remedy = "file_not_read" if self._options.sample_by else "", "To read it too, list the files."
        for part in parts:
            if is_markdown(part.name):
                self._ledger.leave_out(part.name, "Markdown is not read beside files of rows", reason, remedy)
        return others

    def _storage(self, location: str) -> tuple[Storage, str]:
        match scheme_of(location):
            case None:
                return LocalStorage(), os.path.expanduser(location)
            case "file":
                return LocalStorage("file://"), unquote(location.partition("://")[2].removeprefix("localhost"))
        storage = RemoteStorage(location, self._token, self._downloads)
        return storage, storage.root
