"""Every epoch's packs of trees, and what each pack costs."""

import warnings
from collections.abc import Callable
from functools import cached_property

import numpy as np
import xxhash

from nemo_sft.core.arrays import offsets_of, sum_by_row
from nemo_sft.packing.packer import Packs
from nemo_sft.packing.schedule import PackingRules
from nemo_sft.packing.trees import SortedExamples, Trees, plan_trees

# What a pack computes, and its cost beside other packs.
WORK = np.dtype([("cells", np.int64), ("cost", np.int64)])

# The number of packs is settled by planning some first epochs: as many as hold this many examples in all.
_EXAMPLES_TRIED = 200_000
_EPOCHS_TRIED, _EPOCHS_TRIED_OF_DRAWS = 3, 16
# And this share is added for the later ones.
_SPARE, _SPARE_FOR_DRAWS = 0.001, 0.005
_PLANNING_ATTEMPTS = 8
# In units of half a query's attention to one key, for a model about 1,500 wide.
_CELL_COST, _TARGET_COST, _KEY_COST = 16384, 2048, 256
# What the tower adds for one slot of an image. It is less beside a large language model, and more beside a small one.
_SLOT_COST = 2 * _CELL_COST


def arrange_trees(ordered: SortedExamples, rules: PackingRules, rng: np.random.Generator | None) -> Trees:
    """Packs of examples, in training order."""
    return _in_order(plan_trees(ordered, rules, rng), ordered, rng)


def path_lengths(known_lengths: np.ndarray) -> np.ndarray:
    """The cells of each example's path through a tree. Its last token is at most a target."""
    return np.maximum(known_lengths - 1, 1)


def work_of(trees: Trees, paths: np.ndarray, targets: np.ndarray, image_slots: np.ndarray | None = None) -> np.ndarray:
    """The `WORK` of each pack. Only the tokens that an example adds are computed, but they attend to all of it."""
    whole, shared = paths[trees.members].astype(np.int64), trees.shared.astype(np.int64)
    costs = (whole - shared) * (_CELL_COST + whole + shared) + _KEY_COST * whole * (whole > shared)
    costs += _TARGET_COST * targets[trees.members].astype(np.int64)
    if image_slots is not None:  # An image is shared whole, so slots that the added tokens cannot hold are shared.
        slots = image_slots[trees.members].astype(np.int64)
        costs += _SLOT_COST * slots * (slots <= whole - shared)
    work = np.empty(trees.rows, WORK)
    work["cells"], work["cost"] = sum_by_row(whole - shared, trees.offsets), sum_by_row(costs, trees.offsets)
    return work


def costs_with_images(packs: Packs, lengths: np.ndarray, image_slots: np.ndarray) -> np.ndarray:
    """The cost of each row that shares nothing, with that of its pixels."""
    lengths, slots = (each[packs.members].astype(np.int64) for each in (lengths, image_slots))
    return sum_by_row(lengths * (_CELL_COST + lengths) + _SLOT_COST * slots, packs.offsets)


class TreeSchedule:
    """All epochs have as many packs, since trainers ask for the length only once.

    `draws` gives an epoch's examples, if those are not all of the examples, once each.
    """

    def __init__(
        self, ordered: SortedExamples, rules: PackingRules, draws: Callable[[int], np.ndarray] | None = None
    ) -> None:
        self._ordered, self._rules, self._draws = ordered, rules, draws
        first = self._ordered_of(0)
        self._first = plan_trees(first, rules, rules.rng(0, 0))
        size = len(first.examples)
        epochs, spare = (_EPOCHS_TRIED_OF_DRAWS, _SPARE_FOR_DRAWS) if draws else (_EPOCHS_TRIED, _SPARE)
        if not (draws or rules.shuffle):
            epochs, spare = 1, 0
        tried = range(1, min(epochs, _EXAMPLES_TRIED // size))
        most = max([self._first.rows, *(plan_trees(self._ordered_of(e), rules, rules.rng(e, 0)).rows for e in tried)])
        self.rows = min(most + int(most * spare), size)

    def drawn(self, epoch: int) -> np.ndarray:
        """The examples of an epoch, source by source. They are not its draws if those did not fit."""
        return np.arange(len(self._ordered.examples)) if self._draws is None else np.sort(self.epoch(epoch).members)

    def epoch(self, epoch: int) -> Trees:
        rng = self._rules.rng(epoch, 0)
        if epoch and (rng or self._draws):
            ordered = self._ordered_of(epoch)
            for _ in range(_PLANNING_ATTEMPTS if rng else 1):
                if (trees := plan_trees(ordered, self._rules, rng)).rows <= self.rows:
                    return _in_order(_spread(trees, ordered, self.rows), ordered, rng)
            if self._draws:
                warnings.warn(
                    f"The examples drawn for epoch {epoch} share too little to fit its {self.rows:,} packs, so it "
                    "trains those of epoch 0 again, in a new order. A larger Mixture size makes this rarer.",
                    stacklevel=2,
                )
        ordered = self._ordered_of(0)
        return _in_order(_spread(self._first, ordered, self.rows), ordered, rng)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the first epoch, which shows when another release of this package or NumPy changes the order."""
        return xxhash.xxh3_64_hexdigest(np.concatenate(self.epoch(0).packs, dtype="<i8").data)

    def _ordered_of(self, epoch: int) -> SortedExamples:
        if self._draws is None:
            return self._ordered
        drawn = self._ordered.drawn(self._draws(epoch))
        return drawn.with_repeats_apart() if self._rules.share_prefixes == "rows" else drawn


def _spread(trees: Trees, ordered: SortedExamples, rows: int) -> Trees:
    """Make exactly `rows` packs, by cutting the packs with the most examples near their middle."""
    while trees.rows < rows:
        sizes, before = np.diff(trees.offsets), offsets_of(ordered.lengths[trees.members] - trees.shared)
        middles = (before[trees.offsets[:-1]] + before[trees.offsets[1:]]) // 2
        chosen = np.argsort(-sizes, kind="stable")[: min(rows - trees.rows, (sizes > 1).sum())]
        trees = trees.cut(chosen, trees.shared + np.abs(before[:-1] - middles.repeat(sizes)))
    return trees


def _in_order(trees: Trees, ordered: SortedExamples, rng: np.random.Generator | None) -> Trees:
    """Replace places by examples, and order the packs: at random, or else by their earliest examples."""
    trees = trees._replace(members=ordered.examples[trees.members])
    if rng is not None:
        return trees.select(rng.permutation(trees.rows))
    return trees.select(np.argsort(np.minimum.reduceat(trees.members, trees.offsets[:-1]), kind="stable"))
