"""Bin packing on the histogram of lengths.

A pattern is a list of lengths that fit one pack, with the number of packs that use it, so the work follows the number
of distinct lengths rather than of examples. Sets of lengths are bits of Python integers: one shift adds a length to
every subset sum at once.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np

# How many examples the search for an exact fit may choose among.
_CANDIDATES = 24
# Examples are taken blindly while a pack has room for this many average ones after them.
_SEARCH_ROOM = 4


class Pattern(NamedTuple):
    lengths: list[int]
    repeats: int


class _Stock:
    """The lengths not yet packed."""

    def __init__(self, histogram: np.ndarray, seed: int) -> None:
        self.counts: list[int] = histogram.tolist()
        self.present = int.from_bytes(np.packbits(histogram > 0, bitorder="little").tobytes(), "little")
        self.examples = int(histogram.sum())
        self.tokens = int(histogram @ np.arange(len(histogram)))
        self._random = Random(seed).random
        self._lengths: list[int] = np.flatnonzero(histogram).tolist()
        self._reweigh()

    def _reweigh(self) -> None:
        self._lengths = [length for length in self._lengths if self.counts[length]]
        self._cumulative: list[int] = np.cumsum([self.counts[length] for length in self._lengths]).tolist()
        self._patience = 4 + len(self._lengths) // 8

    def add(self, length: int, count: int) -> None:
        before = self.counts[length]
        self.counts[length] = after = before + count
        self.examples += count
        self.tokens += count * length
        if (before == 0) != (after == 0):
            self.present ^= 1 << length

    def longest(self, limit: int) -> int:
        """The longest length of at most `limit`, or 0."""
        fitting = self.present if limit >= len(self.counts) else self.present & ((2 << limit) - 1)
        return max(fitting.bit_length() - 1, 0)

    def shortest(self, least: int = 1) -> int:
        """The shortest length of at least `least`, or 0."""
        longer = self.present >> least
        return least + (longer & -longer).bit_length() - 1 if longer else 0

    def draw(self, limit: int) -> int:
        """The length of a random example of at most `limit`, or 0. The weights are renewed once they miss often."""
        fitting = bisect_right(self._lengths, limit)
        if fitting:
            length = self._lengths[bisect_right(self._cumulative, self._random() * self._cumulative[fitting - 1])]
            if self.counts[length]:
                return length
            self._patience -= 1
            if not self._patience:
                self._reweigh()
        return self.longest(limit)


Fill = Callable[[_Stock, int], list[int]]


def find_patterns(histogram: np.ndarray, capacity: int, seed: int, max_segments: int | None = None) -> list[Pattern]:
    """Patterns that use up `histogram[length]` examples of each positive length, in as few packs as can be found."""
    whole = _Stock(histogram, seed)
    fewest_possible = max(
        -(-whole.tokens // capacity),
        -(-whole.examples // (max_segments or capacity)),
        int(histogram[capacity // 2 + 1 :].sum()),
    )

    def best_of(*ways: tuple[Fill, int]) -> list[Pattern]:
        plans = []
        for fill, spare in ways:
            plans.append(_use_up(_Stock(histogram, seed), capacity, fill, spare))
            if _pack_count(plans[-1]) <= fewest_possible:
                break
        return min(plans, key=_pack_count)

    # Where short examples are scarce, exact fits spend them too early and first-fit decreasing does better.
    patterns = best_of((_fill_exactly, 2), (_fill_longest_first, 1))
    if max_segments is None or all(len(pattern.lengths) <= max_segments for pattern in patterns):
        return patterns
    paced = partial(_fill_at_pace, capacity=capacity, max_segments=max_segments)
    return best_of((paced, 2), (partial(_fill_longest_first, places=max_segments - 1), 1))


def _pack_count(patterns: list[Pattern]) -> int:
    return sum(pattern.repeats for pattern in patterns)


def _use_up(stock: _Stock, capacity: int, fill: Fill, spare: int) -> list[Pattern]:
    """Open each pack with the longest example left, while the short ones that it needs are still plentiful.

    Exact fits need a choice of lengths to the very end, so one pattern takes at most 1 / `spare` of a filler.
    """
    patterns = []
    while stock.examples:
        opener = stock.longest(capacity)
        stock.add(opener, -1)
        lengths = [opener, *fill(stock, capacity - opener)]
        more = 0
        if all(map(stock.counts.__getitem__, lengths)):
            uses = Counter(lengths).items()
            more = min(stock.counts[length] // (used if length == opener else used * spare) for length, used in uses)
            for length, used in uses:
                stock.add(length, -used * more)
        patterns.append(Pattern(lengths, 1 + more))
    return patterns


def _fill_longest_first(stock: _Stock, room: int, places: int | None = None) -> list[int]:
    taken: list[int] = []
    places = room if places is None else places
    while len(taken) < places and (length := stock.longest(room)):
        count = min(stock.counts[length], room // length, places - len(taken))
        stock.add(length, -count)
        taken += [length] * count
        room -= length * count
    return taken


def _fill_at_pace(stock: _Stock, room: int, *, capacity: int, max_segments: int) -> list[int]:
    """Take this pack's share of both the examples and the tokens that are left.

    Under a cap, filling by tokens alone would leave the short examples for the end, in packs that are mostly empty.
    """
    opener = capacity - room
    examples, tokens = stock.examples + 1, stock.tokens + opener
    packs = max(-(-tokens // capacity), -(-examples // max_segments))
    # The shortest examples hold the places, and then each gives way to one that the room left allows.
    holders: list[int] = []
    while len(holders) + 1 < examples / packs and 0 < (length := stock.shortest()) <= room:
        stock.add(length, -1)
        holders.append(length)
        room -= length
    taken = []
    owed, longest = -(-tokens // packs) - opener, stock.longest(capacity)
    while holders:
        holder = holders.pop()
        stock.add(holder, 1)
        length = _draw_between(stock, owed - len(holders) * longest, room + holder)
        stock.add(length, -1)
        taken.append(length)
        room, owed = room + holder - length, owed - length
    return taken + _fill_longest_first(stock, room, max_segments - 1 - len(taken))


def _draw_between(stock: _Stock, least: int, most: int) -> int:
    """A random length of at most `most`, raised to `least` or as near to it as there is."""
    length = stock.draw(most)
    if length < least:
        length = stock.shortest(least)
    return length if 0 < length <= most else stock.longest(most)


def _fill_exactly(stock: _Stock, room: int) -> list[int]:
    """Random examples, then a subset-sum search for the few that close the pack."""
    taken = []
    reserve = _SEARCH_ROOM * stock.tokens // max(stock.examples, 1)
    while stock.tokens > room > reserve and (length := stock.draw(room)) <= room - reserve:
        stock.add(length, -1)
        taken.append(length)
        room -= length
    if stock.tokens > room:
        subset = _closing_subset(stock, room)
        taken += subset
        room -= sum(subset)
    return taken + _fill_longest_first(stock, room)


def _closing_subset(stock: _Stock, room: int) -> list[int]:
    """Take random examples that leave no room, or room for exactly one more example; failing that, little room."""
    candidates: list[int] = []
    # Bit r of rooms[k] is set when some subset of the first k candidates leaves room r.
    rooms = [1 << room]
    while not (closable := rooms[-1] & (stock.present | 1)) and len(candidates) < _CANDIDATES:
        if not (length := stock.draw(room)):
            break
        stock.add(length, -1)
        candidates.append(length)
        rooms.append(rooms[-1] | rooms[-1] >> length)
    left = (closable or rooms[-1] & -rooms[-1]).bit_length() - 1
    subset = []
    for length, before in zip(candidates[::-1], rooms[-2::-1], strict=True):
        if before >> left & 1:
            stock.add(length, 1)
        else:
            subset.append(length)
            left += length
    return subset
