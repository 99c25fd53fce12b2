"""A trie of examples, known without its tokens: the examples in sorted order, and what each shares with the last.

Any two then share the least of the counts between them, so every subset's size as a tree follows from these.
"""

from typing import NamedTuple

import numpy as np

from nemo_sft.core.arrays import offsets_of
from nemo_sft.packing.packer import Packs
from nemo_sft.packing.schedule import select_rows

# The columns of a load. A tree gathers at most as many keys as its examples have tokens.
CELLS, TOKENS, TARGETS, EXAMPLES = range(4)


class PrefixOrder(NamedTuple):
    """`examples[k]` starts with `shared[k]` of the tokens of `examples[k - 1]`."""

    examples: np.ndarray
    shared: np.ndarray


class Trees(NamedTuple):
    """Tree i holds `members[offsets[i]:offsets[i + 1]]`, each with `shared` tokens of the one before it there."""

    members: np.ndarray
    offsets: np.ndarray
    shared: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def packs(self) -> Packs:
        return Packs(self.members, self.offsets)

    def select(self, rows: np.ndarray) -> "Trees":
        places, offsets = select_rows(Packs(np.arange(len(self.members)), self.offsets), rows)
        return Trees(self.members[places], offsets, self.shared[places])

    def cut(self, rows: np.ndarray, costs: np.ndarray) -> "Trees":
        """Each of `rows`, which have several members, as two trees. The second starts with its cheapest member."""
        places, offsets = select_rows(Packs(np.arange(len(self.members)), self.offsets), rows)
        costs = costs[places].astype(float)
        costs[offsets[:-1]] = np.inf
        cheapest = np.flatnonzero(costs == np.minimum.reduceat(costs, offsets[:-1]).repeat(np.diff(offsets)))
        cuts = places[cheapest[cheapest.searchsorted(offsets[:-1])]]
        shared = self.shared.copy()
        shared[cuts] = 0
        return Trees(self.members, np.sort(np.concatenate([self.offsets, cuts])), shared)


class Trie(NamedTuple):
    """Each array has a value for each place in the sorted order. `lengths` counts the tokens that take a cell."""

    examples: np.ndarray
    shared: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray
    # Where a place stands for several examples: the tokens of all, which are more than their cells.
    unshared: np.ndarray | None = None

    @classmethod
    def of(
        cls, order: PrefixOrder, lengths: np.ndarray, targets: np.ndarray, tokens: np.ndarray | None = None
    ) -> "Trie":
        places = order.examples
        return cls(*order, lengths[places], targets[places], None if tokens is None else tokens[places])

    @property
    def tokens(self) -> np.ndarray:
        return self.lengths if self.unshared is None else self.unshared

    def drawn(self, examples: np.ndarray) -> "Trie":
        """Of these examples alone. One that is drawn twice shares all of itself."""
        times = np.bincount(examples, minlength=len(self.examples))
        places = np.arange(len(self.examples)).repeat(times[self.examples])
        shared = self.trees(places, np.zeros(len(places), np.int32)).shared
        unshared = None if self.unshared is None else self.unshared[places]
        return Trie(self.examples[places], shared, self.lengths[places], self.targets[places], unshared)

    def trees(self, places: np.ndarray, labels: np.ndarray) -> Trees:
        """One tree of places for each label, in the labels' order. `places` ascend."""
        order = np.argsort(labels, kind="stable")
        members, follows = places[order], np.diff(labels[order], prepend=-1) == 0
        later = np.flatnonzero(follows)
        shared = np.zeros(len(members), np.int32)
        shared[later] = self._shared_by(members[later - 1], members[later])
        return Trees(members, np.append(np.flatnonzero(~follows), len(members)), shared)

    def loads(self, trees: Trees) -> np.ndarray:
        """For each tree of places: its cells, tokens, targets and examples."""
        lengths = self.lengths[trees.members]
        columns = (lengths - trees.shared, self.tokens[trees.members], self.targets[trees.members])
        sums = [np.diff(offsets_of(values)[trees.offsets]) for values in columns]
        return np.column_stack([*sums, np.diff(trees.offsets)])

    def common_depth(self) -> int:
        """The length of the longest prefix that more than half of the examples have. The middle one is among them."""
        middle = len(self.examples) // 2
        before, after = self.shared[middle:0:-1], self.shared[middle + 1 :]
        with_middle = np.concatenate([*map(np.minimum.accumulate, (before, after)), self.lengths[[middle]]])
        return int(np.sort(with_middle)[-middle - 1])

    def _shared_by(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Range minima from a sparse table, of which one level is held at a time."""
        shared = self.lengths[later].astype(np.int32)
        levels = np.frexp(later - earlier)[1] - 1
        least = self.shared
        for level in range(levels.max(initial=-1) + 1):
            width, asked = 1 << level, np.flatnonzero(levels == level)
            shared[asked] = np.minimum(least[earlier[asked] + 1], least[later[asked] + 1 - width])
            least = np.minimum(least[:-width], least[width:])
        return shared
