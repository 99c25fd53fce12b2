"""Parts that are not files: lists of rows, Datasets and IterableDatasets."""

import json
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import xxhash

from nemo_sft.core.labels import WEIGHTS_KEY, with_its_weights
from nemo_sft.core.options import Options
from nemo_sft.formats.values import Struct, within_nesting
from nemo_sft.images.files import identity_of
from nemo_sft.sources.arrow import class_metadata, class_namers, serialise, table_blocks
from nemo_sft.sources.blocks import BLOCK_ROWS, Block, unnumbered

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

# A stream may be endless, or larger than the disk, so it is identified by its first rows.
_STREAM_ROWS_HASHED = 1000


class ListPart:
    name = "list"

    def __init__(self, rows: Iterable[Any], options: Options) -> None:
        self._rows = list(map(with_its_weights, rows) if _needs_weights(options) else rows)
        self._shows_objects, self._is_cached = _shows_objects(options), not options.streaming
        self.size: int | None = len(self._rows)

    def digest(self) -> str:
        return _digest_rows(self._rows, self._shows_objects, self._is_cached)

    def stamp(self) -> str | None:
        return None

    def blocks(self, scale: int) -> Iterator[Block]:
        return _row_blocks(map(within_nesting, self._rows), scale)


class DatasetPart:
    """A `datasets.Dataset`, read as Arrow so that no image is decoded and no JSON column is rounded."""

    def __init__(self, dataset: "Dataset", name: str, stamp: str | None, *, is_cached: bool) -> None:
        self._stamp, self._is_cached = stamp, is_cached
        self._dataset = dataset.with_format("arrow")
        self.name = name
        self.size: int | None = len(dataset)

    def digest(self) -> str:
        hasher = xxhash.xxh3_128(b"arrow")
        for table in self._dataset.iter(BLOCK_ROWS):
            hasher.update(serialise(table.combine_chunks().replace_schema_metadata()))
        return hasher.hexdigest() + _digest_classes(self._dataset, self._is_cached)

    def stamp(self) -> str | None:
        return self._stamp

    def blocks(self, scale: int) -> Iterator[Block]:
        return _arrow_blocks(self._dataset, scale)


class ComputedPart:
    """Rows that a `datasets` object computes as it goes: an IterableDataset, or a Dataset with a transform."""

    size: int | None = None

    def __init__(self, dataset: "Dataset | IterableDataset", name: str, options: Options) -> None:
        self._dataset, self.name = dataset, name
        self._needs_weights, self._shows_objects = _needs_weights(options), _shows_objects(options)
        self._rows_hashed = _STREAM_ROWS_HASHED if options.streaming else None

    def digest(self) -> str:
        rows = (row for block in self.blocks(1) for _, row in block.read())
        digest = _digest_rows(islice(rows, self._rows_hashed), self._shows_objects, self._rows_hashed is None)
        return digest + _digest_classes(self._dataset, is_cached=self._rows_hashed is None)

    def stamp(self) -> str | None:
        return None

    def blocks(self, scale: int) -> Iterator[Block]:
        if hasattr(self._dataset, "__len__") or self._dataset.features is None:
            rows = map(with_its_weights, self._dataset) if self._needs_weights else self._dataset
            if self._dataset.features and (namers := class_namers(self._dataset.features.arrow_schema)):
                rows = map(partial(_with_class_names, namers), rows)
            # There is no schema to tell whether these rows have been through Arrow, so assume that they have.
            yield from _row_blocks((_as_structs(within_nesting(row)) for row in rows), scale)
        else:
            yield from _arrow_blocks(self._dataset.with_format("arrow"), scale)


def _needs_weights(options: Options) -> bool:
    return WEIGHTS_KEY not in (options.ignore or ())


def _shows_objects(options: Options) -> bool:
    """Whether a value that is not plain data can reach the examples. Any format refuses one."""
    return bool(options.transform or options.keep_columns)


def _arrow_blocks(dataset: "Dataset | IterableDataset", scale: int) -> Iterator[Block]:
    # A table's own metadata may be older than a cast of its columns.
    metadata = class_metadata(dataset.features.arrow_schema)
    for table in dataset.iter(BLOCK_ROWS * scale):
        yield from table_blocks(table.replace_schema_metadata(metadata), scale)


def _with_class_names(namers: Mapping[str, Callable[[int], int]], row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: namers[key](value) if key in namers and type(value) is int else value for key, value in row.items()}


def _digest_classes(dataset: "Dataset | IterableDataset", is_cached: bool) -> str:
    """A hash of the names of classes, which change the tokens. Streams' checkpoints were stored without it."""
    metadata = class_metadata(dataset.features.arrow_schema) if is_cached and dataset.features else None
    return xxhash.xxh3_128_hexdigest(b"".join(metadata.values())) if metadata else ""


def _row_blocks(rows: Iterable[Any], scale: int) -> Iterator[Block]:
    remaining = iter(rows)
    while batch := list(islice(remaining, BLOCK_ROWS * scale)):
        yield Block(len(batch), len(batch), partial(unnumbered, batch))


def _as_structs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Struct({key: _as_structs(item) for key, item in value.items()})
    return [_as_structs(item) for item in value] if isinstance(value, list) else value


def _digest_rows(rows: Iterable[Any], shows_objects: bool, is_cached: bool) -> str:
    """A hash of the rows' JSON, which unlike a pickle depends on the values alone.

    An object that JSON cannot hold counts only by its type, unless `shows_objects`. One that may be an image counts
    by its content in the cache's key; streams' checkpoints were stored without that.
    """
    hasher = xxhash.xxh3_128(b"rows")
    encoder = json.JSONEncoder(default=partial(_plain, shows_objects, is_cached), skipkeys=True)
    for row in rows:
        try:
            text = encoder.encode(row)
        except (ValueError, RecursionError):  # A cyclic or bottomless row is refused, whatever else it holds.
            text = "?"
        hasher.update(f"{text}\n".encode())
    return hasher.hexdigest()


def _plain(shows_objects: bool, is_cached: bool, value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if is_cached and (identity := identity_of(value)) is not None:
        return [None, identity]
    if not shows_objects:
        return [None, type(value).__name__]
    try:
        return [None, xxhash.xxh3_128_hexdigest(pickle.dumps(value))]
    except (pickle.PicklingError, AttributeError, TypeError):  # It cannot be known again, so it is always new.
        return [None, uuid.uuid4().hex]
