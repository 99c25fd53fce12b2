"""From what a caller gives as a source to its parts."""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias

from nemo_sft.core.errors import OptionError
from nemo_sft.core.labels import WEIGHTS_KEY
from nemo_sft.core.options import Options
from nemo_sft.sources.blocks import Part
from nemo_sft.sources.files.kinds import FilePart
from nemo_sft.sources.files.local import LocalFile
from nemo_sft.sources.files.locate import FileFinder
from nemo_sft.sources.hub import data_files_by_split, full_name, is_hub_name, load_from_hub
from nemo_sft.sources.memory import DatasetPart, ListPart, StreamPart
from nemo_sft.sources.notices import Ledger
from nemo_sft.sources.splits import choose_split, standard_name
from nemo_sft.sources.urls import scheme_of

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

# A path, URL, glob, folder or hub name; several paths or URLs; rows; or a `datasets` object.
SourceInput: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Iterable[Mapping[str, Any]]

# A stream may be endless, or larger than the disk, so it is known by its start.
_STREAM_ROWS_HASHED = 1000
# `load_dataset` takes these with data_files. Their files are read here, as any others are.
_FILE_READERS = ("json", "csv", "parquet", "arrow")
_APART = "To use it for one source only, give that source to make_sft_dataset and pass on the result."


class PartOpener:
    def __init__(self, source: SourceInput, options: Options) -> None:
        self._options = options
        self._shows_objects = bool(options.transform or options.keep_columns)
        self._needs_weights = WEIGHTS_KEY not in (options.ignore or ())
        self._data_files = data_files_by_split(options)
        self.ledger = Ledger()
        self._finder = FileFinder(options, self.ledger)
        readers = (*_FILE_READERS, "text") if options.sample_by == "document" else _FILE_READERS
        self._is_reader = isinstance(source, str) and source in readers and bool(self._data_files)
        self._is_hub = isinstance(source, str) and not self._is_reader and is_hub_name(source)
        self._source: Any = source
        self._locations: list[str] = []
        if isinstance(source, str | os.PathLike):
            self._locations = [os.fspath(source)]
        elif not _is_from_datasets(source):
            self._source = items = _listed(source)
            if all(isinstance(item, str | os.PathLike) for item in items):
                self._locations = list(map(os.fspath, items))
        if not self._is_hub or source == "text":
            self._check_hub_options()

    def _check_hub_options(self) -> None:
        if self._options.revision is not None:
            raise OptionError(
                "revision applies only to a hub name such as 'owner/name'; in a URL, write "
                f"hf://datasets/owner/name@REVISION/file. {_APART}"
            )
        if self._data_files and not self._locations:
            raise OptionError(f"data_files applies only to a hub name, a folder or a reader such as 'json'. {_APART}")
        named = [*self._locations, *(file for files in self._data_files.values() for file in files)]
        if self._options.token and "hf" not in map(scheme_of, named):
            # Not an error: a trainer gives the same options to all its sources.
            warnings.warn("token is not used for a source that is neither a hub name nor an hf:// URL.", stacklevel=4)

    def _check_file_options(self, files: list[FilePart]) -> None:
        if self._options.sheet and not any(file.is_workbook() for file in files):
            raise OptionError(f"sheet applies only to Excel workbooks, and this source reads none. {_APART}")
        is_text_reader = self._is_hub and self._source == "text"
        if self._options.sample_by and not (is_text_reader or any(file.is_text() for file in files)):
            raise OptionError(f"sample_by applies only to text files, and this source reads none. {_APART}")

    def parts(self, split: str | None) -> Sequence[Part]:
        files = self._file_parts(split) if self._locations and not self._is_hub else []
        self._check_file_options(files)
        if self._is_hub:
            loaded = load_from_hub(self._source, split, self._options)
            return [self._dataset_part(loaded, split, full_name(self._source))]
        if self._locations:
            return files
        if isinstance(self._source, list):
            self.ledger.split_unused("list", split)
            return [ListPart(self._source, self._shows_objects, needs_weights=self._needs_weights)]
        if split and not isinstance(self._source, dict) and not _is_of_split(self._source, split):
            self.ledger.split_unused("dataset", split)
        return [self._dataset_part(self._source, split, "dataset")]

    def _file_parts(self, split: str | None) -> list[FilePart]:
        if not self._data_files:
            found = [self._finder.find(location, split) for location in self._locations]
        else:
            patterns = self._data_files[choose_split(split, self._data_files, "data_files")]
            if self._is_reader:
                found = [self._finder.find(pattern, split, is_split_settled=True) for pattern in patterns]
            else:
                found = [self._finder.find_within(folder, patterns, split) for folder in self._locations]
        parts = list(chain.from_iterable(found))
        for part in parts:
            # An unreadable file should stop a stream now, not hours into it.
            if self._options.streaming and part.is_local:
                part.identify()
        return parts

    def _dataset_part(
        self, dataset: "Dataset | DatasetDict | IterableDataset | IterableDatasetDict", split: str | None, name: str
    ) -> Part:
        from datasets import Dataset

        if isinstance(dataset, dict):
            dataset = dataset[choose_split(split, [str(key) for key in dataset], name)]
        if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
            # A caller's Dataset may be a view of its files, or be mapped from files that have since been replaced.
            stamp = _fresh_stamp(dataset) if self._is_hub else None
            return DatasetPart(dataset, name, stamp, is_cached=not self._options.streaming)
        hashed = _STREAM_ROWS_HASHED if self._options.streaming else None
        return StreamPart(dataset, name, hashed, self._shows_objects, needs_weights=self._needs_weights)


def _is_of_split(dataset: "Dataset | IterableDataset", split: str) -> bool:
    own = str(dataset.split).partition("[")[0]
    return (standard_name(own) or own) == (standard_name(split) or split)


def _fresh_stamp(dataset: "Dataset") -> str | None:
    """For a whole split that has just been mapped from its files."""
    stamps = [LocalFile(os.path.abspath(each["filename"]), each["filename"]).stamp() for each in dataset.cache_files]
    return repr((stamps, len(dataset), str(dataset.features))) if stamps and None not in stamps else None


def _is_from_datasets(source: object) -> bool:
    # Whoever holds one of its objects has imported `datasets`; others are spared the wait.
    if not (datasets := sys.modules.get("datasets")):
        return False
    kinds = (datasets.Dataset, datasets.DatasetDict, datasets.IterableDataset, datasets.IterableDatasetDict)
    return isinstance(source, kinds)


def _listed(source: object) -> list[Any]:
    if isinstance(source, Mapping | bytes) or hasattr(source, "columns") or not isinstance(source, Iterable):
        raise OptionError(
            "A source is a path, URL, glob, folder or hub name, a list of paths, a datasets.Dataset or a list of "
            f"dicts, not {type(source).__name__}. Put a single row in a list; convert a table to a datasets.Dataset."
        )
    return list(source)
