"""Opening any source of rows, as chunks that workers can read on their own.

A source is made of parts, such as files. Each part yields its rows in blocks, and a chunk is a block less any rows that
`split` or `limit` leaves out.
"""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import unquote

import xxhash

from nemo_sft.core.errors import OptionError, Origin, Problem, RowError, SFTDataError, SourceNotFoundError
from nemo_sft.core.options import Options, Stage
from nemo_sft.formats.detection import check_columns
from nemo_sft.formats.entries import check_roles
from nemo_sft.formats.values import describe
from nemo_sft.sources.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Part
from nemo_sft.sources.files import DataFile, LocalFile, LocalStorage, is_markdown
from nemo_sft.sources.folders import FileChooser, Notices, Storage
from nemo_sft.sources.hub import AnyDataset, data_files_by_split, full_name, is_hub_name, load_from_hub
from nemo_sft.sources.kinds import FileOptions, FilePart
from nemo_sft.sources.memory import ComputedPart, DatasetPart, ListPart
from nemo_sft.sources.splits import SplitSlice, are_named_as_splits, choose_split, parse_splits, standard_name
from nemo_sft.sources.urls import Downloads, RemoteStorage, scheme_of

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

# A path, URL, glob, folder or hub name; several paths or URLs; rows; or a `datasets` object.
SourceInput: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Iterable[Mapping[str, Any]]

# Blocks grow with the source so that there are no more than this many, until memory sets the limit.
_MOST_CHUNKS = 4096
_LARGEST_SCALE = 32
# `load_dataset` takes these with data_files. Their files are read here, as any others are.
_FILE_READERS = ("json", "csv", "parquet", "arrow")
# For the refusal of each option of Stage.FILES. An unused token only gives a warning.
_APPLIES_TO = {
    "encoding": "files of JSON, CSV or text, and this source reads none",
    "sheet": "Excel workbooks, and this source reads none",
    "sample_by": "text files, and this source reads none",
    "allow_pickle": ".npy files, and this source reads none",
    "revision": "a hub name such as 'owner/name'; in a URL, write hf://datasets/owner/name@REVISION/file",
    "data_files": "a hub name, a folder or a reader such as 'json'",
}


def open_source(source: SourceInput, options: Options) -> "Source":
    """Find the source's parts. Unless it is to be streamed, no data file is opened yet."""
    if options.columns:
        check_columns(options.columns)
    check_roles(options.roles or {})
    finder = _PartFinder(source, options)
    for option in finder.unusable_options():
        if option != "token":
            raise OptionError(
                f"{option} applies only to {_APPLIES_TO[option]}. Leave it out; to use it for one source of several, "
                "give that source to make_sft_dataset and pass on the result."
            )
        warnings.warn("token is not used for a source that is neither a hub name nor an hf:// URL.", stacklevel=2)
    opened = Source([_Split(finder.parts(each.name), each) for each in finder.slices], options.limit, finder.notices)
    unused = [notice for notice in opened.notices if notice.reason == "split_unused"]
    if unused and len({each.name for each in finder.slices}) > 1:
        raise OptionError(
            f"{unused[0].origin} has no splits to choose from, so each name in split={options.split!r} would read the "
            "same rows again. Leave split out, or pass a folder or DatasetDict that has those splits."
        )
    return opened


def has_validation_folder(source: object, given: Mapping[str, Any]) -> bool:
    """Whether it is a local folder with a validation split beside its default files, and the options choose neither."""
    if given.get("split") or given.get("data_files") or not (isinstance(source, str) and os.path.isdir(source)):
        return False
    options = Options(sample_by=given.get("sample_by"))
    try:
        trained, held_out = (open_source(source, each).names for each in (options, options.but(split="validation")))
    except SFTDataError:
        return False
    return set(trained).isdisjoint(held_out)


def unusable_options(source: SourceInput, options: Options) -> list[str]:
    """The options of Stage.FILES that are set and cannot apply to this source. It may list files, but reads no row."""
    return _PartFinder(source, options).unusable_options()


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one part. `part` is an index into `Source.names`, and `size` is a share of `Source.size`."""

    part: int
    name: str
    size: int
    _block: Block
    _first_row: int
    _wanted: range

    @property
    def row_count(self) -> int:
        return len(self._wanted)

    def content(self) -> object:
        """A value that stands for the rows and their places in the part, and takes no parsing to get."""
        block = self._block
        return self._first_row, self._wanted, block.read if block.stored is None else block.stored()

    def rows(self) -> Iterator[tuple[Origin, Mapping[str, Any] | RowError]]:
        rows = enumerate(self._block.read(), self._first_row)
        for index, (line, row) in islice(rows, self._wanted.start, self._wanted.stop):
            yield Origin(self.name, index, line), row if type(row) is dict else _with_columns(row)


def _with_columns(row: Any) -> Mapping[str, Any] | RowError:
    """A value that is not a dict as a row: a list of messages is a conversation, and a scalar is an error."""
    if isinstance(row, list) and row and isinstance(row[0], Mapping):
        return {"messages": row}
    if isinstance(row, RowError | Mapping):
        return row
    return RowError(f"A row must be an object with named columns, not {describe(row)}.", "wrong_type")


class _Split:
    """The parts that make one split, and the slice to take of their rows."""

    def __init__(self, parts: Sequence[Part], taken: SplitSlice) -> None:
        self.parts, self.slice = parts, taken
        self._rows: int | None = None

    def count_rows(self) -> int:
        if self._rows is None:
            self._rows = sum(block.rows for part in self.parts for block in part.blocks(1))
        return self._rows


class Source:
    """An opened source: the names of its parts, what was left out, a fingerprint, and its rows in chunks."""

    def __init__(self, splits: list[_Split], limit: int | None, notices: Notices) -> None:
        self._splits = splits
        self._limit = limit
        self._parts = [part for split in splits for part in split.parts]
        self._is_whole = limit is None and not any(split.slice.is_sliced for split in splits)
        self._fingerprint: str | None = None
        self.names = [part.name for part in self._parts]
        # Both come from names alone, so a source that is already prepared has them too.
        self.left_out: list[tuple[str, str]] = notices.left_out(set(self.names))
        self.notices: list[Problem] = notices.warnings(set(self.names))

    @property
    def size(self) -> int | None:
        """The sum of the chunks' sizes, in bytes for files and otherwise in rows. None if it is not known."""
        sizes = [part.size for part in self._parts]
        return sum(filter(None, sizes)) if self._is_whole and None not in sizes else None

    def fingerprint(self) -> str:
        """A hash of the content and of the choice of rows; not of paths or times."""
        if self._fingerprint is None:
            chosen = [([part.digest() for part in each.parts], each.slice[1:]) for each in self._splits]
            self._fingerprint = xxhash.xxh3_128_hexdigest(repr((chosen, self._limit)).encode())
        return self._fingerprint

    def stamp(self) -> str | None:
        """A cheap stand-in for the fingerprint, from the files' sizes and times. None where they cannot be trusted."""
        stamps = [part.stamp() for part in self._parts]
        if None in stamps:
            return None
        chosen = [(len(each.parts), each.slice[1:]) for each in self._splits]
        return xxhash.xxh3_128_hexdigest(repr((stamps, chosen, self._limit)).encode())

    def chunks(self) -> Iterator[Chunk]:
        taken = first_part = 0
        for split in self._splits:
            start, stop = split.slice.bounds(split.count_rows)
            if self._limit is not None:
                stop = min(sys.maxsize if stop is None else stop, start + self._limit - taken)
            for chunk in self._chunks_between(split.parts, first_part, start, sys.maxsize if stop is None else stop):
                taken += chunk.row_count
                yield chunk
            first_part += len(split.parts)
        if not taken:
            names = ", ".join(self.names[:3]) + (", ..." if len(self.names) > 3 else "")
            cause = "it has no rows" if self._is_whole else "it has no rows in the chosen split"
            raise SFTDataError(f"The data set ({names}) is empty: {cause}.")

    def _chunks_between(self, parts: Sequence[Part], first_part: int, start: int, stop: int) -> Iterator[Chunk]:
        if start >= stop:
            return
        position, scale = 0, self._scale(parts) if stop - start > _MOST_CHUNKS * BLOCK_ROWS else 1
        for index, part in enumerate(parts, first_part):
            first_row = 0
            for block in part.blocks(scale):
                if wanted := range(max(start - position, 0), min(stop - position, block.rows)):
                    yield Chunk(index, part.name, block.size, block, first_row, wanted)
                first_row += block.rows
                position += block.rows
                if position >= stop:
                    return

    @staticmethod
    def _scale(parts: Sequence[Part]) -> int:
        blocks = sum((part.size or 0) / (BLOCK_BYTES if isinstance(part, FilePart) else BLOCK_ROWS) for part in parts)
        return min(1 + int(blocks / _MOST_CHUNKS), _LARGEST_SCALE)


class _PartFinder:
    """Finds the parts of whatever the caller gave as a source."""

    def __init__(self, source: SourceInput, options: Options) -> None:
        self.slices, self.notices = parse_splits(options.split), Notices()
        self._options, self._file_options = options, FileOptions.of(options)
        self._data_files = data_files_by_split(options)
        readers = (*_FILE_READERS, "text") if options.sample_by == "document" else _FILE_READERS
        self._is_reader = isinstance(source, str) and source in readers and bool(self._data_files)
        self._is_hub = isinstance(source, str) and not self._is_reader and is_hub_name(source)
        is_single = isinstance(source, str | os.PathLike) or _is_from_datasets(source)
        self._given: Any = source if is_single else _listed(source)
        items: Any = [source] if is_single else self._given
        are_paths = not self._is_hub and all(isinstance(item, str | os.PathLike) for item in items)
        self._locations = list(map(os.fspath, items)) if are_paths else []
        self._downloads = Downloads(options.streaming)
        # Each folder is listed once for a split, and a file that two splits share is downloaded once.
        self._storages: dict[str, tuple[Storage, str]] = {}
        self._files: dict[tuple[str, str], DataFile] = {}
        self._parts_by_split: dict[str | None, list[FilePart]] = {}

    def unusable_options(self) -> list[str]:
        return [option for option in self._options.changed(Stage.FILES) if not self._takes(option)]

    def _takes(self, option: str) -> bool:
        # The text reader of `datasets` is loaded as a hub name is, but reads the caller's own files.
        is_text_reader = self._is_hub and self._given == "text"
        is_repository = self._is_hub and not is_text_reader
        match option:
            case "revision":
                return is_repository
            case "token":
                named = [*self._locations, *(file for files in self._data_files.values() for file in files)]
                return is_repository or "hf" in map(scheme_of, named) or not self._options.token
            case "data_files":
                are_folders = bool(self._locations) and (
                    self._is_reader or all(map(self._may_be_folder, self._locations))
                )
                return self._is_hub or are_folders
            case "encoding" | "sample_by" if is_text_reader:
                return True
        return any(file.takes(option) for each in self.slices for file in self._file_parts(each.name))

    def _may_be_folder(self, location: str) -> bool:
        """True for a missing path too, which is better reported as missing."""
        storage, path = self._storage(location)
        return storage.is_folder(path) if storage.exists(path) else not re.search(r"[*?]", path)

    def parts(self, split: str | None) -> Sequence[Part]:
        if self._is_hub:
            loaded = load_from_hub(self._given, split, self._options)
            return [self._dataset_part(loaded, split, full_name(self._given))]
        if self._locations:
            for part in self._file_parts(split):
                # An unreadable file should stop a stream now, not hours into it.
                if self._options.streaming and part.is_local:
                    part.identify()
            return self._file_parts(split)
        if isinstance(self._given, list):
            self.notices.split_unused("list", split)
            return [ListPart(self._given, self._options)]
        if split and not isinstance(self._given, dict) and not _is_of_split(self._given, split):
            self.notices.split_unused("dataset", split)
        return [self._dataset_part(self._given, split, "dataset")]

    def _dataset_part(self, dataset: AnyDataset, split: str | None, name: str) -> Part:
        from datasets import Dataset

        if isinstance(dataset, dict):
            dataset = dataset[choose_split(split, [str(key) for key in dataset], name)]
        if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
            # A caller's Dataset may be a view of its files, or be mapped from files that have since been replaced.
            stamp = _fresh_stamp(dataset) if self._is_hub else None
            return DatasetPart(dataset, name, stamp, is_cached=not self._options.streaming)
        return ComputedPart(dataset, name, self._options)

    def _file_parts(self, split: str | None) -> list[FilePart]:
        if split not in self._parts_by_split:
            self._parts_by_split[split] = list(self._find_files(split))
        return self._parts_by_split[split]

    def _find_files(self, split: str | None) -> Iterator[FilePart]:
        if not (self._locations and self._data_files and self._takes("data_files")):
            for location in self._locations:
                yield from self._parts_at(location, None, split, is_split_settled=False)
            return
        patterns = self._data_files[choose_split(split, self._data_files, "data_files")]
        for location in patterns if self._is_reader else self._locations:
            for within in [None] if self._is_reader else patterns:
                yield from self._parts_at(location, within, split, is_split_settled=True)

    def _parts_at(self, location: str, within: str | None, split: str | None, is_split_settled: bool) -> list[FilePart]:
        """The files at a path, URL, glob or folder, or those that the pattern `within` matches in that folder."""
        storage, path = self._storage(location)
        if within is not None:
            if not storage.exists(path):
                raise SourceNotFoundError(storage.not_found(path))
            path = storage.prefix(path) + within
        paths = FileChooser(storage, self.notices, split, is_split_settled, self._options.sample_by).paths(path)
        files = [self._files.setdefault((location, each), storage.file(each)) for each in paths]
        is_collection = paths != [path] and not are_named_as_splits([each for each in paths if not is_markdown(each)])
        parts = self._without_notes([FilePart(file, self._file_options, is_collection) for file in files])
        return [sheet for part in parts for sheet in part.by_sheet()]

    def _without_notes(self, parts: list[FilePart]) -> list[FilePart]:
        """Drop Markdown beside .txt files that hold rows, which it only describes. Beside documents it is data."""
        others = [part for part in parts if not is_markdown(part.name)]
        if len(others) in (0, len(parts)) or others[0].identify().kind == "whole text":
            return parts
        reason, remedy = "file_not_read" if self._options.sample_by else "", "To read it too, list the files."
        for part in parts:
            if is_markdown(part.name):
                self.notices.leave_out(part.name, "Markdown is not read beside files of rows", reason, remedy)
        return others

    def _storage(self, location: str) -> tuple[Storage, str]:
        """Where a location's files are kept, and its path there."""
        match scheme_of(location):
            case None:
                return LocalStorage(), os.path.expanduser(location)
            case "file":
                return LocalStorage("file://"), unquote(location.partition("://")[2].removeprefix("localhost"))
        if location not in self._storages:
            storage = RemoteStorage(location, self._options.token, self._downloads)
            self._storages[location] = storage, storage.root
        return self._storages[location]


def _is_of_split(dataset: "Dataset | IterableDataset", split: str) -> bool:
    own = str(dataset.split).partition("[")[0]
    return (standard_name(own) or own) == (standard_name(split) or split)


def _fresh_stamp(dataset: "Dataset") -> str | None:
    """The stamp of a whole split that has just been mapped from its cached files."""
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
