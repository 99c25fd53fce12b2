"""Lengths to packs. No example is ever split."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from nemo_sft.core.arrays import sum_by_row
from nemo_sft.core.errors import Origin, Problem, SFTDataError, error_for
from nemo_sft.packing.patterns import find_patterns

# Examples are planned this many at a time. That bounds the working memory, and wastes at most one pack a block.
_PLANNED_TOGETHER = 1 << 21


class Packs(NamedTuple):
    """Pack i holds the examples `members[offsets[i]:offsets[i + 1]]`."""

    members: np.ndarray
    offsets: np.ndarray


def select_rows(packs: Packs, rows: np.ndarray) -> Packs:
    """The packs with these numbers, in this order."""
    starts = packs.offsets[rows]
    sizes = packs.offsets[rows + 1] - starts
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    places = np.repeat((starts - offsets[:-1]).astype(packs.members.dtype), sizes)
    places += np.arange(offsets[-1], dtype=places.dtype)
    return Packs(packs.members[places], offsets)


def row_sums(packs: Packs, values: np.ndarray) -> np.ndarray:
    """For each row, the sum of its members' values."""
    return sum_by_row(values[packs.members], packs.offsets)


def plan_packs(
    lengths: np.ndarray, capacity: int, rng: np.random.Generator | None, max_segments: int | None = None
) -> Packs:
    """Pack as tightly as possible, with at most `max_segments` examples in a pack.

    With `rng`, both the packs' members and their order are random. Without, the plan depends on the lengths alone.
    """
    lengths = _checked(lengths, capacity)
    members = np.arange(len(lengths), dtype=np.int32 if len(lengths) < 2**31 else np.int64)
    blocks = -(-len(lengths) // _PLANNED_TOGETHER)
    if rng is not None:
        rng.shuffle(members)
    elif blocks > 1:
        # Data sorted by length must not give a block only long examples.
        np.random.default_rng(0).shuffle(members)
    sizes = [np.zeros(1, np.int32)]
    for block in np.array_split(members, blocks) if blocks else ():
        order, block_sizes = _plan_block(lengths[block], capacity, rng, max_segments)
        block[:] = block[order]
        sizes.append(block_sizes)
    return Packs(members, np.cumsum(np.concatenate(sizes), dtype=np.int64))


def first_fit(lengths: np.ndarray, capacity: int, open_rows: int, max_segments: int | None = None) -> Packs:
    """Put each example, in order, in the first of `open_rows` packs with room; when none has, open as many new ones."""
    lengths = _checked(lengths, capacity)
    pack_of = np.empty(len(lengths), np.int64)
    rooms: list[int] = []
    sizes: list[int] = []
    opened = 0
    for index, length in enumerate(map(int, lengths)):
        row = next((row for row, room in enumerate(rooms) if room >= length), None)
        if row is None:
            row, rooms, sizes = 0, [capacity] * open_rows, [0] * open_rows
            opened += open_rows
        sizes[row] += 1
        rooms[row] = 0 if sizes[row] == max_segments else rooms[row] - length
        pack_of[index] = opened - open_rows + row
    return Packs(np.argsort(pack_of, kind="stable"), np.cumsum(np.bincount(pack_of + 1, minlength=opened + 1)))


def require_fit(lengths: np.ndarray, capacity: int, origin_of: Callable[[int], Origin]) -> None:
    """Name the rows that are longer than a pack."""
    if len(rows := np.flatnonzero(lengths > capacity).tolist()):
        detail = "it takes {} tokens, which is longer than a pack of seq_length={}."
        problems = [Problem(origin_of(row), "too_long", detail.format(lengths[row], capacity)) for row in rows]
        raise error_for(problems, "Raise seq_length, or prepare the rows with make_sft_dataset(..., seq_length=...).")


def _checked(lengths: np.ndarray, capacity: int) -> np.ndarray:
    lengths = np.asarray(lengths)
    if len(lengths) and not 0 < lengths.min() <= lengths.max() <= capacity:
        index = np.argmax((lengths < 1) | (lengths > capacity))
        raise SFTDataError(f"Example {index} has {lengths[index]} tokens, but a pack takes from 1 to {capacity}.")
    return lengths


def _plan_block(
    lengths: np.ndarray, capacity: int, rng: np.random.Generator | None, max_segments: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The examples in pack order, and each pack's number of members."""
    # When every length is a multiple of 8, say, a pack that is 7 short is as full as it gets.
    unit = int(np.gcd.reduce(np.flatnonzero(np.bincount(lengths))))
    capacity = int(capacity) // unit
    # NumPy sorts 16-bit keys in linear time.
    lengths = (lengths // unit).astype(np.min_scalar_type(lengths.max()))
    seed = 0 if rng is None else int(rng.integers(2**63))
    patterns = find_patterns(np.bincount(lengths), capacity, seed, max_segments)

    pattern_sizes = np.array([len(pattern.lengths) for pattern in patterns], np.int32)
    pattern_slots = np.fromiter(chain.from_iterable(pattern.lengths for pattern in patterns), lengths.dtype)
    pattern_of = np.repeat(np.arange(len(patterns)), [pattern.repeats for pattern in patterns])
    if rng is not None:
        rng.shuffle(pattern_of)
    sizes = pattern_sizes[pattern_of]
    jumps = np.cumsum(pattern_sizes)[pattern_of] - np.cumsum(sizes)
    slots = pattern_slots[np.repeat(jumps.astype(np.int32), sizes) + np.arange(len(lengths), dtype=np.int32)]

    # The k-th slot of a length goes to the k-th example of that length.
    places = np.argsort(slots, kind="stable").astype(np.int32)
    order = np.empty_like(places)
    order[places] = np.argsort(lengths, kind="stable")
    return (order, sizes) if rng is not None else _in_arrival_order(order, sizes)


def _in_arrival_order(order: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    earliest = np.minimum.reduceat(order, np.cumsum(sizes) - sizes)
    return order[np.lexsort((order, np.repeat(earliest, sizes)))], sizes[np.argsort(earliest)]
