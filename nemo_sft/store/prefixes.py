"""Examples sorted by their tokens, which puts common prefixes side by side wherever their rows stand.

That takes two readings of the tokens, so the result is kept in the cache, and only runs that share prefixes make it.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Protocol

import numpy as np
import xxhash

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.examples import Examples, is_inside_image
from nemo_sft.packing.trees import PrefixOrder
from nemo_sft.store.cache import Entry, cache_key, mapped
from nemo_sft.store.stored import StoredTable
from nemo_sft.store.tables import ExampleTable

# About this many tokens are in memory at once; or this many long examples, so that the sample stays a small part.
_TOKENS_SORTED_TOGETHER = 1 << 19
_EXAMPLES_SORTED_TOGETHER = 256
# Fewer are sorted too quickly to be worth a file.
_TOKENS_WORTH_CACHING = 1 << 22
_SAMPLES_A_BUCKET = 4

# An example's keys, and its number, which orders exact copies.
_Key = tuple[bytes, int]


class _Readable(Protocol):
    def take(self, indices: np.ndarray) -> Examples: ...


def prefix_order(table: ExampleTable, lengths: np.ndarray) -> PrefixOrder:
    """The result of `sort_by_prefix`, which is kept in the cache if the table's examples come from there."""
    entry = next((each.entry for each in table.holders() if isinstance(each, StoredTable)), None)
    if entry is None or lengths.sum(dtype=np.int64) < _TOKENS_WORTH_CACHING:
        return sort_by_prefix(table, lengths)
    name = "prefixes-" + cache_key(table.fingerprint, xxhash.xxh3_128_hexdigest(lengths.astype("<i4").data))
    # One rank sorts, while the others wait.
    with entry.locked():
        if (order := _read(entry, name, len(table))) is None:
            order = sort_by_prefix(table, lengths)
            with suppress(OSError):  # A cache may be read-only.
                with entry.publishing(name) as file:
                    file.write(order.examples.astype("<i8").data)
                    file.write(order.shared.astype("<i4").data)
                entry.record_file(name, file.checksum)
    return order


def sort_by_prefix(examples: _Readable, lengths: np.ndarray) -> PrefixOrder:
    """Sort examples by the first `lengths` ids of each. The result does not depend on how they are stored."""
    order, shared, last = [], [], b""
    for bucket in _buckets(examples, lengths):
        paths, numbers = zip(*sorted(_keys(examples, lengths, bucket)), strict=True)
        order.append(np.array(numbers, np.int64))
        offsets = offsets_of(np.append(len(last) // 4, lengths[order[-1]]))
        shared.append(shared_lengths(np.frombuffer(b"".join([last, *paths]), "<i4"), offsets)[1:])
        last = paths[-1]
    return PrefixOrder(np.concatenate(order), np.concatenate(shared))


def shared_lengths(ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """How many tokens each sequence has in common with the start of the one before it.

    Most neighbours part early, so all are compared over one short span, and only the rest over the next.
    """
    starts, lengths = offsets[:-1], np.diff(offsets)
    shared, most = np.zeros(len(lengths), np.int32), np.minimum(lengths, np.roll(lengths, 1))
    padded = np.append(ids, np.zeros(1024, ids.dtype))
    undecided, width = np.arange(1, len(lengths)), 32
    while len(undecided):
        spans, done = np.lib.stride_tricks.sliding_window_view(padded, width), shared[undecided]
        differs = spans[starts[undecided] + done] != spans[starts[undecided - 1] + done]
        equal = np.where(differs.any(axis=1), differs.argmax(axis=1), width)
        shared[undecided] = np.minimum(done + equal, most[undecided])
        undecided, width = undecided[shared[undecided] == done + width], min(2 * width, 1024)
    # Two images' first keys may be equal by chance, and no prefix ends inside an image.
    return shared - ((shared > 0) & (shared < most) & is_inside_image(padded[starts + shared]))


def _buckets(examples: _Readable, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """A sample sort: runs of the sorted order, each small enough to be sorted in memory."""
    before = offsets_of(lengths)
    typical = int(np.square(lengths, dtype=float).sum() / before[-1])
    wanted = -(-int(before[-1]) // max(_TOKENS_SORTED_TOGETHER, _EXAMPLES_SORTED_TOGETHER * typical))
    if wanted == 1:
        yield np.arange(len(lengths))
        return
    # Drawn by tokens, so that the buckets are alike in tokens.
    tokens = np.random.default_rng(0).integers(before[-1], size=wanted * _SAMPLES_A_BUCKET)
    sample = before.searchsorted(np.sort(tokens), "right") - 1
    splitters = sorted(_keys(examples, lengths, sample))[_SAMPLES_A_BUCKET::_SAMPLES_A_BUCKET]
    bucket_of = np.empty(len(lengths), np.int32)
    edges = np.unique(before.searchsorted(np.linspace(0, before[-1], wanted + 1)))
    for start, end in pairwise(edges):
        bucket_of[start:end] = [bisect_right(splitters, key) for key in _keys(examples, lengths, np.arange(start, end))]
    buckets = np.split(np.argsort(bucket_of, kind="stable"), np.bincount(bucket_of).cumsum()[:-1])
    yield from filter(len, buckets)


def _keys(examples: _Readable, lengths: np.ndarray, numbers: np.ndarray) -> list[_Key]:
    read = examples.take(numbers)
    starts = 4 * read.offsets[:-1]
    ids = read.keys.astype("<i4", copy=False).data.cast("B")
    spans = map(slice, starts.tolist(), (starts + 4 * lengths[numbers].astype(np.int64)).tolist())
    return list(zip(map(bytes, map(ids.__getitem__, spans)), numbers.tolist(), strict=True))


def _read(entry: Entry, name: str, count: int) -> PrefixOrder | None:
    if not entry.finished_file(name):
        return None
    content = mapped(entry.path / name)
    return PrefixOrder(np.frombuffer(content, "<i8", count), np.frombuffer(content, "<i4", count, 8 * count))
