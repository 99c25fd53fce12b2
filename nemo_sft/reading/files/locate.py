"""The files that a path, URL, glob or folder stands for."""

import difflib
import json
import os
import re
from collections.abc import Sequence
from typing import Protocol
from urllib.parse import unquote

from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError
from nemo_sft.reading.files.data_file import DataFile
from nemo_sft.reading.files.local import LocalStorage
from nemo_sft.reading.files.remote import Downloads, RemoteStorage
from nemo_sft.reading.splits import choose_split, standard_name
from nemo_sft.reading.urls import scheme_of, shown_name

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2)$")
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pq", ".arrow", ".feather", ".npy")
_OTHER_SUFFIXES = (".txt", ".xlsx", ".xls", ".zip")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HIDDEN = re.compile(r"(^|/)(\.|__[^/]*/)")
_WORDS = re.compile("[A-Za-z]+")
_NUMBERS = re.compile(r"(\d+)")


class Storage(Protocol):
    """Where files are kept. Paths are in the storage's own spelling; `name` gives the one to show."""

    def name(self, path: str) -> str: ...

    def exists(self, path: str) -> bool: ...

    def is_folder(self, path: str) -> bool: ...

    def glob(self, pattern: str) -> list[str]: ...

    def prefix(self, folder: str) -> str:
        """What goes before a relative path to place it in the folder."""

    def walk(self, folder: str) -> list[str]:
        """The relative paths of the files below a folder."""

    def file(self, path: str) -> DataFile: ...

    def not_found(self, path: str) -> str: ...


def data_suffix(path: str) -> str:
    """The extension, less that of the compression."""
    return os.path.splitext(_COMPRESSED.sub("", path.lower()))[1]


def has_data_suffix(path: str) -> bool:
    """True for a near miss such as `.jsnol` too."""
    return bool(difflib.get_close_matches(data_suffix(path), _DATA_SUFFIXES + _OTHER_SUFFIXES, cutoff=0.75))


class FileFinder:
    """Finds the files of one source."""

    def __init__(self, token: str | bool | None, streaming: bool) -> None:
        self._token = token
        self._downloads = Downloads(streaming)
        # A file that two slices share is fetched once.
        self._files: dict[tuple[str, str], DataFile] = {}

    def find(self, location: str, split: str | None) -> list[DataFile]:
        """A split's name chooses among a folder's files. A file or glob is taken as it is."""
        storage, path = self._storage(location)
        return self._files_at(location, storage, _paths(storage, path, split))

    def find_within(self, folder: str, patterns: Sequence[str], split: str | None) -> list[DataFile]:
        storage, path = self._storage(folder)
        if not storage.exists(path):
            raise SourceNotFoundError(storage.not_found(path))
        if not storage.is_folder(path):
            raise OptionError(f"data_files chooses files in a folder or hub data set; {shown_name(folder)} is a file.")
        prefix = storage.prefix(path)
        return self._files_at(
            folder, storage, [at for each in patterns for at in _paths(storage, prefix + each, split)]
        )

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


def _paths(storage: Storage, path: str, split: str | None) -> list[str]:
    if storage.exists(path):
        return _folder_paths(storage, path, split) if storage.is_folder(path) else [path]
    matches = sorted(storage.glob(path), key=_natural_order)
    # `data/*` means the data files there, not the README too.
    wanted = filter(_is_data, matches) if path.endswith("*") else matches
    if files := [match for match in wanted if not storage.is_folder(match)]:
        return files
    if folders := [match for match in matches if storage.is_folder(match)]:
        return [file for folder in folders for file in _folder_paths(storage, folder, split)]
    raise SourceNotFoundError(storage.not_found(path))


def _is_data(path: str) -> bool:
    name = os.path.basename(path)
    return data_suffix(name) in _DATA_SUFFIXES and name not in _METADATA


def _folder_paths(storage: Storage, folder: str, split: str | None) -> list[str]:
    prefix, name, within = storage.prefix(folder), storage.name(folder), storage.walk(folder)
    if "dataset_dict.json" in within:
        splits = _saved_field(storage.file(prefix + "dataset_dict.json"), "splits")
        return _folder_paths(storage, prefix + choose_split(split, splits, name), None)
    if "state.json" in within and "dataset_info.json" in within:
        entries = _saved_field(storage.file(prefix + "state.json"), "_data_files")
        return [prefix + entry["filename"] for entry in entries]
    by_split: dict[str, list[str]] = {}
    for path in within:
        if _is_data(path) and not _HIDDEN.search(path):
            by_split.setdefault(_split_of(path, split), []).append(prefix + path)
    if not by_split:
        raise SourceNotFoundError(f"The folder {name} has no data files ({', '.join(_DATA_SUFFIXES)}).")
    return sorted(by_split[choose_split(split, by_split, f"The folder {name}")], key=_natural_order)


def _split_of(path: str, wanted: str | None) -> str:
    """The first split named in a file's path. Files that name none are training data."""
    if wanted and not standard_name(wanted) and re.search(rf"(^|/){re.escape(wanted)}[-./]", path):
        return wanted
    return next(filter(None, map(standard_name, _WORDS.findall(path))), "train")


def _saved_field(file: DataFile, name: str) -> list:
    with file.open() as (content, _):
        text = content.read()
    try:
        return json.loads(text)[name]
    except (ValueError, KeyError, TypeError) as error:
        message = f"{file.name} is not as save_to_disk writes it ({error!r}). Save the data set again."
        raise SFTDataError(message) from None


def _natural_order(path: str) -> tuple[list, str]:
    """part-2 comes before part-10."""
    pieces: list = _NUMBERS.split(path)
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, path
