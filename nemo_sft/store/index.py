"""The index: what planning needs to know of each example, so that opening a dataset reads no tokens."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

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
    # How many tokens it has in common with the start of the example before it in its shard.
    "shared": "<i4",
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
        "shared": _shared_lengths(examples),
    }
    return {name: np.ascontiguousarray(columns[name], kind) for name, kind in COLUMNS.items()}


def digests_of(examples: Examples) -> np.ndarray:
    """Of each example's needed ids and its weights: the same whether or not it has been through a shifted row."""
    ids, trained = examples.ids.data, examples.trained.data
    bounds = examples.offsets.tolist()
    digests = [
        xxh3_64_intdigest(ids[start:needed]) ^ xxh3_64_intdigest(trained[start:end])
        for start, needed, end in zip(bounds, _needed_ends(examples).tolist(), bounds[1:], strict=False)
    ]
    if examples.weights.dtype != bool:
        for number, example in enumerate(examples):
            if (example.weights != example.trained).any():
                digests[number] ^= xxh3_64_intdigest(example.weights.data)
    return np.array(digests, np.uint64)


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


def _shared_lengths(examples: Examples) -> np.ndarray:
    ids, shared = examples.ids, [0] * min(len(examples), 1)
    for (before, start), (_, end) in pairwise(pairwise(examples.offsets.tolist())):
        size = min(start - before, end - start)
        first = (ids[before : before + size] != ids[start : start + size]).tobytes().find(1)
        shared.append(size if first < 0 else first)
    return np.array(shared)
