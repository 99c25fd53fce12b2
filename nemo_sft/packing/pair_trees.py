"""Pairs in trees. To the planner a pair is one example, which it cannot cut: a stem, and both sides' own tokens.

Only stems are compared between pairs, so a batch may turn out to share more than was planned, and never less.
"""

from typing import NamedTuple

import numpy as np

from nemo_sft.packing.tries import PrefixOrder, Trees, Trie


class PairPaths(NamedTuple):
    """For each pair: the cells on the path of each of its examples, and those that both paths start with."""

    chosen: np.ndarray
    rejected: np.ndarray
    stems: np.ndarray

    @property
    def cells(self) -> np.ndarray:
        return self.chosen + self.rejected - self.stems

    def trie(self, order: PrefixOrder, targets: np.ndarray) -> Trie:
        """`order` is that of the stems, and `targets` are each pair's."""
        return Trie.of(order, self.cells, targets, tokens=self.chosen + self.rejected)

    def unpacked(self, trees: Trees) -> Trees:
        """From trees of pairs to the same trees of examples. A pair that is drawn twice shares all of itself."""
        pairs = trees.members
        first = np.minimum(trees.shared, self.chosen[pairs])
        shared = np.column_stack([first, self.stems[pairs] + trees.shared - first]).ravel()
        return Trees((2 * pairs[:, None] + np.arange(2)).ravel(), 2 * trees.offsets, shared)
