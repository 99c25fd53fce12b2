"""Any source of rows, as chunks that workers can read on their own."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import xxhash

from nemo_sft.core.errors import OptionError, Origin, RowError, SFTDataError
from nemo_sft.core.options import Options
from nemo_sft.reading.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Part
from nemo_sft.reading.files.data_file import DataFile
from nemo_sft.reading.files.kinds import FileOptions, FilePart
from nemo_sft.reading.files.locate import find_files
from nemo_sft.reading.formats.detection import check_columns
from nemo_sft.reading.hub import full_name, is_hub_name, load_from_hub
from nemo_sft.reading.memory import DatasetPart, ListPart, StreamPart
from nemo_sft.reading.splits import SplitSlice, choose_split, parse_splits
from nemo_sft.reading.values import describe

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

# A path, URL, glob, folder or hub name; several paths or URLs; rows; or a `datasets` object.
SourceInput: TypeAlias = (
    "str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Iterable[Mapping[str, Any]]"
    " | Dataset | DatasetDict | IterableDataset | IterableDatasetDict"
)

# Blocks grow with the source so that there are no more than this many, until memory sets the limit.
_MOST_CHUNKS = 4096
_LARGEST_SCALE = 32
# A stream may be endless, or larger than the disk, so it is known by its start.
_STREAM_ROWS_HASHED = 1000


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one part."""

    part: int
    name: str
    size: int
    _block: Block
    _first_row: int
    _wanted: range

    @property
    def row_count(self) -> int:
        return len(self._wanted)

    def rows(self) -> Iterator[tuple[Origin, Mapping[str, Any] | RowError]]:
        rows = enumerate(self._block.read(), self._first_row)
        for index, (line, row) in islice(rows, self._wanted.start, self._wanted.stop):
            if not isinstance(row, dict | RowError | Mapping):
                row = RowError(f"A row must be an object with named columns, not {describe(row)}.", "wrong_type")
            yield Origin(self.name, index, line), row


class _Selection:
    """The parts that make one split, and the slice to take of their rows."""

    def __init__(self, parts: list[Part], split: SplitSlice) -> None:
        self.parts = parts
        self.split = split
        self._rows: int | None = None

    def count_rows(self) -> int:
        if self._rows is None:
            self._rows = sum(block.rows for part in self.parts for block in part.blocks(1))
        return self._rows


class Source:
    def __init__(self, selections: list[_Selection], limit: int | None) -> None:
        self._selections = selections
        self._limit = limit
        self._parts = [part for selection in selections for part in selection.parts]
        self._is_whole = limit is None and not any(selection.split.is_sliced for selection in selections)
        self._fingerprint: str | None = None
        self.names = [part.name for part in self._parts]
        sizes = [part.size for part in self._parts]
        self.size = sum(filter(None, sizes)) if self._is_whole and None not in sizes else None

    def fingerprint(self) -> str:
        """A hash of the content and of the choice of rows; not of paths or times."""
        if self._fingerprint is None:
            chosen = [([part.digest() for part in each.parts], each.split[1:]) for each in self._selections]
            self._fingerprint = xxhash.xxh3_128_hexdigest(repr((chosen, self._limit)).encode())
        return self._fingerprint

    def stamp(self) -> str | None:
        """Found without reading any row, and unchanged only while the fingerprint is. None where there is no such."""
        stamps = [part.stamp() for part in self._parts]
        if None in stamps:
            return None
        chosen = [(len(each.parts), each.split[1:]) for each in self._selections]
        return xxhash.xxh3_128_hexdigest(repr((stamps, chosen, self._limit)).encode())

    def chunks(self) -> Iterator[Chunk]:
        taken = first_part = 0
        for selection in self._selections:
            start, stop = selection.split.bounds(selection.count_rows)
            if self._limit is not None:
                stop = min(sys.maxsize if stop is None else stop, start + self._limit - taken)
            for chunk in self._window(selection.parts, first_part, start, sys.maxsize if stop is None else stop):
                taken += chunk.row_count
                yield chunk
            first_part += len(selection.parts)
        if not taken:
            names = ", ".join(self.names[:3]) + (", ..." if len(self.names) > 3 else "")
            cause = "it has no rows" if self._is_whole else "it has no rows in the chosen split"
            raise SFTDataError(f"The data set ({names}) is empty: {cause}.")

    def _window(self, parts: list[Part], first_part: int, start: int, stop: int) -> Iterator[Chunk]:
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
    def _scale(parts: list[Part]) -> int:
        blocks = sum((part.size or 0) / (BLOCK_BYTES if isinstance(part, FilePart) else BLOCK_ROWS) for part in parts)
        return min(1 + int(blocks / _MOST_CHUNKS), _LARGEST_SCALE)


def open_source(source: SourceInput, options: Options) -> Source:
    """Open a path, glob, folder, list of these, hub name, `datasets` object or list of rows."""
    if options.columns:
        check_columns(options.columns)
    splits = parse_splits(options.split)
    if isinstance(source, Iterator):
        source = list(source)
    return Source([_Selection(_parts(source, split.name, options), split) for split in splits], options.limit)


def _parts(source: Any, split: str | None, options: Options, name: str = "dataset") -> list[Part]:
    if isinstance(source, str) and is_hub_name(source):
        return _parts(load_from_hub(source, split, options.streaming), split, options, full_name(source))
    if isinstance(source, str | os.PathLike):
        return _file_parts([source], split, options)
    # Whoever holds one of its objects has imported `datasets`; others are spared the wait.
    if datasets := sys.modules.get("datasets"):
        if isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
            chosen = choose_split(split, [str(key) for key in source], name)
            return _parts(source[chosen], None, options, name)
        if isinstance(source, datasets.Dataset) and source.format["type"] != "custom":
            return [DatasetPart(source, name)]
        if isinstance(source, datasets.Dataset | datasets.IterableDataset):
            return [StreamPart(source, name, _STREAM_ROWS_HASHED if options.streaming else None)]
    if isinstance(source, Mapping | bytes) or hasattr(source, "columns") or not isinstance(source, Iterable):
        raise OptionError(
            "A source is a path, glob, folder or hub name, a list of paths, a datasets.Dataset or a list of dicts, "
            f"not {type(source).__name__}. Put a single row in a list; convert a table to a datasets.Dataset."
        )
    items = list(source)
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return _file_parts(items, split, options)
    return [ListPart(items)]


def _file_parts(locations: Iterable[str | os.PathLike], split: str | None, options: Options) -> list[Part]:
    reading = FileOptions.of(options)
    return [FilePart(DataFile(path), reading) for each in locations for path in find_files(os.fspath(each), split)]
