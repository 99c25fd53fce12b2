"""Parts that are not files: lists of rows, Datasets and IterableDatasets."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import xxhash

from nemo_sft.reading.arrow import serialise, table_blocks
from nemo_sft.reading.blocks import BLOCK_ROWS, Block, unnumbered
from nemo_sft.reading.values import Struct, within_nesting

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset


class ListPart:
    def __init__(self, rows: Iterable[Any], name: str = "list") -> None:
        self._rows = list(rows)
        self.name = name
        self.size: int | None = len(self._rows)

    def digest(self) -> str:
        return _digest_rows(self._rows)

    def stamp(self) -> str | None:
        return None

    def blocks(self, scale: int) -> Iterator[Block]:
        return _row_blocks(map(within_nesting, self._rows), scale)


class DatasetPart:
    """A `datasets.Dataset`, read as Arrow so that no image is decoded and no JSON column is rounded."""

    def __init__(self, dataset: "Dataset", name: str, stamp: str | None = None) -> None:
        self._stamp = stamp
        self._dataset = dataset.with_format("arrow")
        self.name = name
        self.size: int | None = len(dataset)

    def digest(self) -> str:
        hasher = xxhash.xxh3_128(b"arrow")
        for table in self._dataset.iter(BLOCK_ROWS):
            hasher.update(serialise(table.combine_chunks()))
        return hasher.hexdigest()

    def stamp(self) -> str | None:
        return self._stamp

    def blocks(self, scale: int) -> Iterator[Block]:
        for table in self._dataset.iter(BLOCK_ROWS * scale):
            yield from table_blocks(table, scale)


class StreamPart:
    """Rows that a `datasets` object computes as it goes: an IterableDataset, or a Dataset with a transform."""

    size: int | None = None

    def __init__(self, dataset: "Dataset | IterableDataset", name: str, rows_hashed: int | None) -> None:
        self._dataset = dataset
        self._rows_hashed = rows_hashed
        self.name = name

    def digest(self) -> str:
        rows = (row for block in self.blocks(1) for _, row in block.read())
        return _digest_rows(islice(rows, self._rows_hashed))

    def stamp(self) -> str | None:
        return None

    def blocks(self, scale: int) -> Iterator[Block]:
        if hasattr(self._dataset, "__len__") or self._dataset.features is None:
            # There is no schema to tell whether these rows have been through Arrow, so assume that they have.
            yield from _row_blocks((_as_structs(within_nesting(row)) for row in self._dataset), scale)
        else:
            for table in self._dataset.with_format("arrow").iter(BLOCK_ROWS * scale):
                yield from table_blocks(table, scale)


def _row_blocks(rows: Iterable[Any], scale: int) -> Iterator[Block]:
    remaining = iter(rows)
    while batch := list(islice(remaining, BLOCK_ROWS * scale)):
        yield Block(len(batch), len(batch), partial(unnumbered, batch))


def _as_structs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Struct({key: _as_structs(item) for key, item in value.items()})
    return [_as_structs(item) for item in value] if isinstance(value, list) else value


def _digest_rows(rows: Iterable[Any]) -> str:
    hasher = xxhash.xxh3_128(b"rows")
    for row in rows:
        hasher.update(f"{_spell(row)}\n".encode())
    return hasher.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    # Other objects are refused wherever they would be read, so only their type can affect the result.
    return value.tolist() if hasattr(value, "tolist") else [None, type(value).__name__]


_ENCODER = json.JSONEncoder(default=_plain, skipkeys=True)


def _spell(row: Any) -> str:
    """JSON, which unlike a pickle depends on the values alone."""
    try:
        return _ENCODER.encode(row)
    except (ValueError, RecursionError):
        # A cyclic or bottomless row is refused, whatever else it holds.
        return "?"
