"""Parts that are not files: lists of rows, Datasets and IterableDatasets."""

import json
import pickle
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import xxhash

from nemo_sft.core.labels import with_its_weights
from nemo_sft.reading.arrow import serialise, table_blocks
from nemo_sft.reading.blocks import BLOCK_ROWS, Block, unnumbered
from nemo_sft.reading.values import Struct, within_nesting

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset


class ListPart:
    def __init__(
        self, rows: Iterable[Any], shows_objects: bool, name: str = "list", *, needs_weights: bool = True
    ) -> None:
        self._rows, self._shows_objects = list(map(with_its_weights, rows) if needs_weights else rows), shows_objects
        self.name = name
        self.size: int | None = len(self._rows)

    def digest(self) -> str:
        return _digest_rows(self._rows, self._shows_objects)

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

    def __init__(
        self,
        dataset: "Dataset | IterableDataset",
        name: str,
        rows_hashed: int | None,
        shows_objects: bool,
        *,
        needs_weights: bool = True,
    ) -> None:
        self._dataset, self._needs_weights = dataset, needs_weights
        self._rows_hashed, self._shows_objects = rows_hashed, shows_objects
        self.name = name

    def digest(self) -> str:
        rows = (row for block in self.blocks(1) for _, row in block.read())
        return _digest_rows(islice(rows, self._rows_hashed), self._shows_objects)

    def stamp(self) -> str | None:
        return None

    def blocks(self, scale: int) -> Iterator[Block]:
        if hasattr(self._dataset, "__len__") or self._dataset.features is None:
            rows = map(with_its_weights, self._dataset) if self._needs_weights else self._dataset
            # There is no schema to tell whether these rows have been through Arrow, so assume that they have.
            yield from _row_blocks((_as_structs(within_nesting(row)) for row in rows), scale)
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


def _digest_rows(rows: Iterable[Any], shows_objects: bool) -> str:
    """Of their JSON, which unlike a pickle depends on the values alone.

    Other objects are refused wherever they would be read, so only their type counts, unless a transform or
    `keep_columns` may show them.
    """
    hasher = xxhash.xxh3_128(b"rows")
    encoder = json.JSONEncoder(default=partial(_plain, shows_objects), skipkeys=True)
    for row in rows:
        try:
            text = encoder.encode(row)
        except (ValueError, RecursionError):  # A cyclic or bottomless row is refused, whatever else it holds.
            text = "?"
        hasher.update(f"{text}\n".encode())
    return hasher.hexdigest()


def _plain(shows_objects: bool, value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if not shows_objects:
        return [None, type(value).__name__]
    try:
        return [None, xxhash.xxh3_128_hexdigest(pickle.dumps(value))]
    except (pickle.PicklingError, AttributeError, TypeError):  # It cannot be known again, so it is always new.
        return [None, uuid.uuid4().hex]
