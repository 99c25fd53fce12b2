"""Examples in the cache. Shards hold the tokens, and one index holds what planning needs to know of each example.

Opening a table maps the index and reads no token. A shard is mapped when it is first read.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from nemo_sft.core.arrays import offsets_of, sum_by_row
from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.examples import UNKNOWN_TOKEN, Examples, Origins, PlacedImage
from nemo_sft.images.stored import IMAGES_KEY, ImageColumn, to_column
from nemo_sft.pipeline.report import Report
from nemo_sft.store.cache import Entry, HashingWriter, Lease, mapped
from nemo_sft.store.public_rows import arrow_array
from nemo_sft.store.tables import ExampleTable

Index = Mapping[str, np.ndarray]
# The widest first, so that all stay aligned in one file.
_COLUMNS = {
    "digest": "<u8",
    # Where its tokens start in its shard.
    "start": "<i8",
    # Its origin, with "part" numbering the source's files.
    "row": "<i8",
    "line": "<i8",
    "part": "<i4",
    "length": "<i4",
    # Without a last token that an imported row did not record.
    "known_length": "<i4",
    # Without a last token that is not trained, and so is neither a target nor the context of one.
    "needed_length": "<i4",
    "targets": "<i4",
    "slots": "<i4",
    "weight": "<f4",
}
_KEPT = "kept."
INDEX_FILE = "index"


def index_of(examples: Examples, places: np.ndarray) -> Index:
    """The index of some examples. `places` holds each one's (part, row, line)."""
    targets = examples.target_counts
    plain = examples.weights.dtype == bool
    columns = {
        "digest": digests_of(examples),
        "start": examples.offsets[:-1],
        **dict(zip(("part", "row", "line"), places.T, strict=True)),
        "length": examples.lengths,
        "known_length": examples.known_lengths,
        "needed_length": _needed_ends(examples) - examples.offsets[:-1],
        "targets": targets,
        "slots": examples.image_slots if examples.images else np.zeros(len(examples), np.int32),
        "weight": targets if plain else sum_by_row(examples.weights, examples.offsets, np.float64),
    }
    return {name: np.ascontiguousarray(columns[name], kind) for name, kind in _COLUMNS.items()}


def digests_of(examples: Examples, needed_lengths: np.ndarray | None = None) -> np.ndarray:
    """A hash of each example's needed keys and weights, which a round trip through a shifted row leaves the same."""
    starts = examples.offsets[:-1]
    ends = _needed_ends(examples) if needed_lengths is None else starts + needed_lengths
    spans = list(map(slice, starts.tolist(), ends.tolist()))
    digests = _plain_digests(*(map(values.data.__getitem__, spans) for values in (examples.keys, examples.trained)))
    if examples.weights.dtype != bool:
        for number, weights in enumerate(map(examples.weights.__getitem__, spans)):
            if (weights != weights.astype(bool)).any():
                digests[number] ^= np.uint64(xxh3_64_intdigest(weights.data))
    return digests


def _plain_digests(ids: Iterable[memoryview], trained: Iterable[memoryview]) -> np.ndarray:
    """`digests_of` for examples whose weights are all 0 or 1, and whose needed parts are at hand."""
    return np.fromiter(map(xxh3_64_intdigest, ids, map(xxh3_64_intdigest, trained)), np.uint64)


def write_index(file: HashingWriter, shards: Iterable[Index]) -> None:
    """The shards' indexes as one, column after column. Mapped, it is shared by all the processes of a machine."""
    shards = list(shards)
    for name in _COLUMNS:
        for shard in shards:
            file.write(shard[name].data)


def _read_index(content: pa.Buffer, count: int) -> Index:
    index, offset = {}, 0
    for name, kind in _COLUMNS.items():
        index[name] = np.frombuffer(content, kind, count, offset)
        offset += index[name].nbytes
    return index


def _needed_ends(examples: Examples) -> np.ndarray:
    ends = examples.offsets[1:]
    return ends - (examples.weights[ends - 1] == 0)


def shard_name(number: int) -> str:
    return f"{number:06d}.arrow"


class Shard(NamedTuple):
    """Some examples with their index and kept columns, stored as one Arrow record batch."""

    examples: Examples
    example_index: Index
    kept_columns: pa.Table | None

    def to_table(self) -> pa.Table:
        ids, weights, offsets = self.examples.ids, self.examples.weights, arrow_array(self.examples.offsets)
        # Arrow would pack bools into bits, which cannot be sliced in place.
        tokens = {"ids": ids, "weights": weights.view(np.uint8) if weights.dtype == bool else weights}
        columns = {name: pa.LargeListArray.from_arrays(offsets, arrow_array(values)) for name, values in tokens.items()}
        columns |= {name: arrow_array(values) for name, values in self.example_index.items()}
        if self.examples.images:
            columns[IMAGES_KEY] = to_column(self.examples.images)
        if (kept := self.kept_columns) is not None:
            columns |= {_KEPT + name: kept[name].combine_chunks() for name in kept.column_names}
        return pa.Table.from_batches([pa.RecordBatch.from_arrays(list(columns.values()), list(columns))])

    @classmethod
    def read(cls, path: Path) -> "Shard":
        """The shard in a file, as views of the mapped memory."""
        batch = pa.ipc.open_stream(mapped(path)).read_next_batch()
        ids, weights = batch["ids"], batch["weights"].values
        examples = Examples(
            _view(ids.values, "<i4"),
            _view(weights, "?" if weights.type == pa.uint8() else "<f4"),
            _view(ids.offsets, "<i8"),
            images=ImageColumn(batch[IMAGES_KEY]) if IMAGES_KEY in batch.schema.names else None,
        )
        kept = {name.removeprefix(_KEPT): batch[name] for name in batch.schema.names if name.startswith(_KEPT)}
        index = {name: _view(batch[name], kind) for name, kind in _COLUMNS.items()}
        return cls(examples, index, pa.table(kept) if kept else None)


def _view(values: pa.Array, kind: str) -> np.ndarray:
    return np.frombuffer(values.buffers()[1], kind, len(values))


class StoredTable(ExampleTable):
    """The examples of a finished cache entry. Each example is checked against its digest as it is read."""

    def __init__(
        self, entry: Entry, lease: Lease, listing: dict[str, Any], names: Sequence[str], shift_labels: bool | None
    ) -> None:
        """`names` are the source's file names.

        An example's untrained last token is hidden, unless `shift_labels` is False. That token is no target and no
        target's context, and a shifted row cannot hold it. So a source gives the same batches as the Dataset that is
        prepared from it, shifted or not.
        """
        self.entry, self.names, self._shift_labels = entry, names, shift_labels
        self.shard_starts = offsets_of(listing["shard_sizes"])
        self._report, self._weighted = listing["report"], listing["weighted"]
        self._has_images = listing["has_images"]
        self._open(lease)

    def _open(self, lease: Lease) -> None:
        self._lease = lease
        self._tokens: dict[int, tuple[memoryview, memoryview]] = {}
        self._images: dict[int, Sequence[Sequence[PlacedImage]] | None] = {}
        self._index: Index = _read_index(mapped(self.entry.path / INDEX_FILE), int(self.shard_starts[-1]))
        sizes = ("known_length", "known_length") if self._shift_labels is False else ("length", "needed_length")
        self.lengths, self.known_lengths, self.target_counts = map(self._index.__getitem__, (*sizes, "targets"))
        self.weight_sums = self._index["weight"] if self._weighted else None
        self.image_slots = self._index["slots"] if self._has_images else None

    def __getstate__(self) -> dict[str, Any]:
        """Pickling the views would copy the files."""
        own = ("entry", "names", "shard_starts", "_shift_labels", "_report", "_weighted", "_has_images")
        return {key: vars(self)[key] for key in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(self.entry.lease())

    def with_last_tokens(self) -> "StoredTable":
        """The same table with every token that its public rows hold."""
        if self._shift_labels is not None:
            return self
        whole = object.__new__(StoredTable)
        whole.__setstate__(self.__getstate__() | {"_shift_labels": False})
        return whole

    @cached_property
    def report(self) -> Report:
        return Report.from_json(self._report).renamed(lambda part: self.names[int(part)])

    def shard(self, number: int) -> Shard:
        try:
            return Shard.read(self.entry.path / shard_name(number))
        except (OSError, KeyError, ValueError, StopIteration, pa.ArrowException) as error:
            raise self.damaged(number) from error

    def take(self, indices: np.ndarray, *, known_only: bool = False) -> Examples:
        if not len(indices):
            return Examples.join([])
        shards, starts = self.shard_starts.searchsorted(indices, "right") - 1, self._index["start"][indices]
        needed, known = self._index["needed_length"][indices], self.known_lengths[indices]
        lengths, tokens = known if known_only else self.lengths[indices], self._tokens
        # Slicing and joining memoryviews costs half of what arrays do, and this runs for every batch.
        id_parts, weight_parts = [], []
        for shard, span in zip(shards.tolist(), map(slice, starts.tolist(), (starts + lengths).tolist()), strict=True):
            ids, weights = tokens.get(shard) or self._map(shard)
            id_parts.append(ids[span])
            weight_parts.append(weights[span])
        examples = Examples(
            np.frombuffer(bytearray().join(id_parts), np.int32),
            np.concatenate(weight_parts) if self._weighted else np.frombuffer(bytearray().join(weight_parts), bool),
            offsets_of(lengths),
            images=list(map(self._images_of, shards.tolist(), indices.tolist())) if self._has_images else None,
        )
        # A failing disk, or a power cut, damages a file without changing its size or times.
        plain = not (self._weighted or self._has_images) and np.array_equal(lengths, needed)
        digests = _plain_digests(id_parts, weight_parts) if plain else digests_of(examples, needed)
        if (wrong := digests != self._index["digest"][indices]).any():
            raise self.damaged(*shards[wrong].tolist())
        if not known_only:
            examples.ids[examples.offsets[1:][known < lengths] - 1] = UNKNOWN_TOKEN
        return examples

    def _images_of(self, shard: int, index: int) -> Sequence[PlacedImage]:
        return images[index - int(self.shard_starts[shard])] if (images := self._images[shard]) else ()

    def origins_of(self, indices: np.ndarray) -> Origins:
        return Origins(self.names, np.column_stack([self._index[name][indices] for name in ("part", "row", "line")]))

    def digests(self) -> np.ndarray:
        return self._index["digest"]

    def damaged(self, *shards: int) -> SFTDataError:
        """The error for damaged shards. Their files are touched, so that the next opening checks and rebuilds them."""
        for name in {*map(shard_name, shards), INDEX_FILE}:
            with suppress(OSError):
                os.utime(self.entry.path / name)
        return SFTDataError(
            f"The cache file {self.entry.path / shard_name(shards[0])} is damaged or gone, so its examples are not "
            "used. Run again, or resume from a checkpoint: it is then built again from the source."
        )

    def _map(self, shard: int) -> tuple[memoryview, memoryview]:
        examples = self.shard(shard).examples
        self._images[shard] = examples.images
        self._tokens[shard] = examples.ids.data, examples.weights.data
        return self._tokens[shard]
