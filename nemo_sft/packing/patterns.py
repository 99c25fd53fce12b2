"""Bin packing on the histogram of lengths.

A pattern is a list of lengths that fit one pack, with the number of packs that use it, so the work follows the number
of distinct lengths rather than of examples. Sets of lengths are bits of Python integers: one shift adds a length to
every subset sum at once.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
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


def find_patterns(histogram: np.ndarray, capacity: int, seed: int) -> list[Pattern]:
    """Patterns that use up `histogram[length]` examples of each positive length, in as few packs as can be found."""
    stock = _Stock(histogram, seed)
    fewest_possible = max(-(-stock.tokens // capacity), int(histogram[capacity // 2 + 1 :].sum()))
    exact = _use_up(stock, capacity, _fill_exactly)
    if _pack_count(exact) == fewest_possible:
        return exact
    # Where short examples are scarce, exact fits spend them too early and first-fit decreasing does better.
    return min(exact, _use_up(_Stock(histogram, seed), capacity, _fill_longest_first), key=_pack_count)


def _pack_count(patterns: list[Pattern]) -> int:
    return sum(pattern.repeats for pattern in patterns)


def _use_up(stock: _Stock, capacity: int, fill: Callable[[_Stock, int], list[int]]) -> list[Pattern]:
    """Open each pack with the longest example left, while the short ones that it needs are still plentiful."""
    patterns = []
    while stock.examples:
        opener = stock.longest(capacity)
        stock.add(opener, -1)
        lengths = [opener, *fill(stock, capacity - opener)]
        more = 0
        if all(map(stock.counts.__getitem__, lengths)):
            uses = Counter(lengths).items()
            # Exact fits need a choice of lengths to the very end, so one pattern may take only half of a filler.
            spare = 2 if fill is _fill_exactly else 1
            more = min(stock.counts[length] // (used if length == opener else used * spare) for length, used in uses)
            for length, used in uses:
                stock.add(length, -used * more)
        patterns.append(Pattern(lengths, 1 + more))
    return patterns


def _fill_longest_first(stock: _Stock, room: int) -> list[int]:
    taken = []
    while length := stock.longest(room):
        count = min(stock.counts[length], room // length)
        stock.add(length, -count)
        taken += [length] * count
        room -= length * count
    return taken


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
