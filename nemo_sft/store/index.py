"""The index: what planning needs to know of each example, so that opening a dataset reads no tokens."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from nemo_sft.core.arrays import sum_by_row
from nemo_sft.core.examples import Examples
from nemo_sft.store.sealed import SealingWriter

Index = Mapping[str, np.ndarray]

# The widest first, so that all stay aligned in one file.
COLUMNS = {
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
    "weight": "<f4",
}


def index_of(examples: Examples, places: np.ndarray) -> Index:
    """`places` holds each example's (part, row, line)."""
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
        "weight": targets if plain else sum_by_row(examples.weights, examples.offsets, np.float64),
    }
    return {name: np.ascontiguousarray(columns[name], kind) for name, kind in COLUMNS.items()}


def digests_of(examples: Examples, needed_lengths: np.ndarray | None = None) -> np.ndarray:
    """Of each example's needed ids and weights: the same whether or not it has been through a shifted row."""
    starts = examples.offsets[:-1]
    ends = _needed_ends(examples) if needed_lengths is None else starts + needed_lengths
    spans = list(map(slice, starts.tolist(), ends.tolist()))
    digests = plain_digests(*(map(values.data.__getitem__, spans) for values in (examples.ids, examples.trained)))
    if examples.weights.dtype != bool:
        for number, weights in enumerate(map(examples.weights.__getitem__, spans)):
            if (weights != weights.astype(bool)).any():
                digests[number] ^= np.uint64(xxh3_64_intdigest(weights.data))
    return digests


def plain_digests(ids: Iterable[memoryview], trained: Iterable[memoryview]) -> np.ndarray:
    """`digests_of` for examples whose weights are all 0 or 1, and whose needed parts are at hand."""
    return np.fromiter(map(xxh3_64_intdigest, ids, map(xxh3_64_intdigest, trained)), np.uint64)


def write_index(file: SealingWriter, shards: Iterable[Index]) -> None:
    """The shards' indexes as one, column after column. Mapped, it is shared by all the processes of a machine."""
    shards = list(shards)
    for name in COLUMNS:
        for shard in shards:
            file.write(shard[name].data)


def read_index(content: pa.Buffer, count: int) -> Index:
    index, offset = {}, 0
    for name, kind in COLUMNS.items():
        index[name] = np.frombuffer(content, kind, count, offset)
        offset += index[name].nbytes
    return index


def _needed_ends(examples: Examples) -> np.ndarray:
    ends = examples.offsets[1:]
    return ends - (examples.weights[ends - 1] == 0)
