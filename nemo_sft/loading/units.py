"""A unit is what the packer never splits: an example, or the two examples of a preference pair.

A unit knows the cells that it takes, and how rows of units become rows of examples. So a plan need not know whether its
packs hold pairs or trees.
"""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np

from nemo_sft.batching.layouts import Layout
from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.errors import OptionError, Problem, error_for
from nemo_sft.core.examples import Examples, Origins
from nemo_sft.core.labels import PAIRS_IN_STEP
from nemo_sft.loading.steps import ExampleSet, RowSpan, Step
from nemo_sft.packing.packer import Packs, require_fit
from nemo_sft.packing.schedule import Mix, PackingRules, Schedule, arrange
from nemo_sft.packing.tree_schedule import TreeSchedule, arrange_trees, path_lengths, work_of
from nemo_sft.packing.trees import PrefixOrder, SortedExamples, Trees
from nemo_sft.store.prefixes import prefix_order, shared_lengths, sort_by_prefix
from nemo_sft.store.tables import ExampleTable, TableSubset

_TOKENS_READ_TOGETHER = 1 << 19


class Units:
    """Single examples, side by side in packs or each in a padded row. A unit that no row can hold is refused."""

    # Unit i is the examples from `size * i` on.
    size = 1

    def __init__(self, examples: ExampleSet, rules: PackingRules, layout: Layout) -> None:
        self.examples, self._rules, self._layout = examples, rules, layout
        self.cells = self._padded_cells() if rules.packing == "by_length" else self._cells()

    def _cells(self) -> np.ndarray:
        cells = self._example_cells()
        return np.minimum(cells, self._rules.capacity or 0) if self._rules.soft_capacity else cells

    def _example_cells(self) -> np.ndarray:
        examples, rules = self.examples, self._rules
        # With packing=False, a batch is rounded up as a whole, and may then be wider than seq_length.
        layout = self._layout if rules.packing else replace(self._layout, pad_to_multiple_of=None)
        cells = layout.slots(examples.lengths, examples.known_lengths)
        if rules.capacity is not None and not rules.soft_capacity:
            require_fit(cells, rules.capacity, lambda index: examples.origins_of(np.array([index]))[0])
        return cells

    def _padded_cells(self) -> np.ndarray:
        """Each unit's cells in a batch of its like. One that must be alone takes the whole batch."""
        rules, longest = self._rules, self._example_cells().reshape(-1, self.size).max(axis=1)
        cells = self.size * rules.padded_widths(longest, self._layout.pad_to_multiple_of or 1)
        if rules.alone_beyond is None:
            return cells
        return np.where(
            longest > rules.alone_beyond, np.maximum(cells, (rules.capacity or 0) * rules.batch_size), cells
        )

    def totals(self, values: np.ndarray) -> np.ndarray:
        """From a value for each example to their sum for each unit."""
        return values

    def schedule(self, mix: Mix | None) -> Any:
        """The rows of units in every epoch of a table. `mix` draws the units, if they do not each come once."""
        return Schedule(self.cells, self._rules) if mix is None else Schedule(mix.lengths, self._rules, mix.examples)

    def epoch(self, schedule: Any, epoch: int, group: int) -> RowSpan:
        """One epoch of the `schedule`, as rows of examples."""
        return RowSpan(self.examples, schedule.epoch(epoch, group), 0)

    def arranged(self, rng: np.random.Generator | None, group: int, head: int) -> RowSpan:
        """The rows of a stream's buffer, which is planned only once. The arguments are those of `arrange`."""
        return RowSpan(self.examples, arrange(self.cells, self._rules, rng, group, head), 0)

    @staticmethod
    def order_fingerprint(lengths: np.ndarray, rules: PackingRules) -> str:
        """The fingerprint of a schedule for made-up examples of these lengths."""
        return Schedule(lengths, rules).fingerprint

    @staticmethod
    def step_keys(step: Step, replicas: int) -> dict[str, int]:
        """The keys that each batch of a step has beside the layout's."""
        return {}


class Pairs(Units):
    """Preference pairs. The chosen side comes first, and each side has its own copy of the prompt."""

    size = 2

    def __init__(self, examples: ExampleSet, rules: PackingRules, layout: Layout) -> None:
        if rules.max_segments == 1:
            raise OptionError(
                "max_segments=1 leaves no room for the two examples of a pair. Raise it, or leave it out."
            )
        super().__init__(examples, replace(rules, max_segments=rules.max_segments and rules.max_segments // 2), layout)

    def _cells(self) -> np.ndarray:
        if not self._rules.packing:  # A pair is then two rows, as wide as its longer side.
            return super()._cells().reshape(-1, 2).max(axis=1)
        return self._fitted(self.totals(self.examples.known_lengths), prompt="before each")

    def _fitted(self, cells: np.ndarray, prompt: str) -> np.ndarray:
        if (capacity := self._rules.capacity) is None or not len(pairs := np.flatnonzero(cells > capacity)):
            return cells
        detail = (
            f"its two sides, with the prompt {prompt}, take {{}} tokens, longer than a pack of seq_length={capacity}."
        )
        long_pairs = zip(self.examples.origins_of(2 * pairs), cells[pairs], strict=True)
        raise error_for(
            [Problem(origin, "too_long", detail.format(count)) for origin, count in long_pairs],
            f"A pair is never split between packs. Raise the packs' seq_length to {cells.max()}, or prepare the pairs "
            f"with make_preference_dataset(..., seq_length={capacity // 2}), which bounds the prompt and one side.",
        )

    def totals(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, 2).sum(axis=1, dtype=np.int64)

    def epoch(self, schedule: Any, epoch: int, group: int) -> RowSpan:
        pairs, offsets = schedule.epoch(epoch, group)
        return RowSpan(self.examples, Packs(_sides(pairs), 2 * offsets), 0)

    @staticmethod
    def step_keys(step: Step, replicas: int) -> dict[str, int]:
        """A pair counts on each process that has it, so a loss that is scaled by the world's size stays right."""
        return {PAIRS_IN_STEP: step.examples // 2 * replicas}


class TreeUnits(Units):
    """Single examples in packs that are trees, where a common prefix takes its cells only once."""

    @cached_property
    def _paths(self) -> np.ndarray:
        return path_lengths(self.examples.known_lengths)

    def sorted(self) -> SortedExamples:
        """The units in an order in which each follows the one that it shares the most with."""
        paths, targets, numbers = self._paths, self.examples.target_counts, np.arange(len(self._paths))
        if self._rules.share_prefixes is True:
            return SortedExamples.of(self._prefix_order(None), paths, targets)
        # Only the examples of rows that have several need to be read.
        rows = _first_of_row(self.examples.origins_of(numbers))
        has_others = np.bincount(rows)[rows] > 1
        order = PrefixOrder(numbers[~has_others], np.zeros(len(numbers) - has_others.sum(), np.int32))
        if len(chosen := numbers[has_others]):
            found = self._prefix_order(chosen)
            order = PrefixOrder(
                np.append(order.examples, chosen[found.examples]), np.append(order.shared, found.shared)
            )
        return SortedExamples.of(order, paths, targets).grouped(numbers, rows[order.examples]).with_repeats_apart()

    def _prefix_order(self, chosen: np.ndarray | None) -> PrefixOrder:
        """The order of the chosen examples, or of all, by their tokens."""
        examples, paths = self.examples, self._paths if chosen is None else self._paths[chosen]
        if isinstance(examples, ExampleTable):
            return prefix_order(examples if chosen is None else TableSubset(examples, chosen), paths)
        examples = replace(cast(Examples, examples), origins=None)
        return sort_by_prefix(examples if chosen is None else examples.take(chosen), paths)

    def _planned(self) -> SortedExamples:
        return self.sorted().within(self._rules.capacity or 0) if self._rules.soft_capacity else self.sorted()

    def _span(self, trees: Trees) -> RowSpan:
        work = work_of(trees, self._paths, self.examples.target_counts, self.examples.image_slots)
        return RowSpan(self.examples, trees.packs, 0, work=work)

    def schedule(self, mix: Mix | None) -> Any:
        return TreeSchedule(self._planned(), self._rules, None if mix is None else mix.examples)

    def epoch(self, schedule: Any, epoch: int, group: int) -> RowSpan:
        return self._span(schedule.epoch(epoch))

    def arranged(self, rng: np.random.Generator | None, group: int, head: int) -> RowSpan:
        return self._span(arrange_trees(self._planned(), self._rules, rng))

    @staticmethod
    def order_fingerprint(lengths: np.ndarray, rules: PackingRules) -> str:
        places = np.arange(len(lengths))
        shared = np.minimum(lengths, np.roll(lengths, 1)) * (places % 5) // 4
        return TreeSchedule(SortedExamples(places, shared, lengths, lengths), rules).fingerprint


class TreePairs(TreeUnits, Pairs):
    """Pairs in trees. The planner sees a pair as one example: a stem that both sides share, then the rest of each.

    Only stems are compared between pairs, so a batch may turn out to share more than was planned, and never less.
    """

    @cached_property
    def _stems(self) -> np.ndarray:
        """The cells of each pair's stem. This reads every token once."""
        before, shared = offsets_of(self.examples.lengths)[::2], []
        edges = np.unique([*before.searchsorted(np.arange(0, before[-1], _TOKENS_READ_TOGETHER)), len(before) - 1])
        for first, end in pairwise(edges):
            read = self.examples.take(np.arange(2 * first, 2 * end))
            shared.append(shared_lengths(read.ids, read.offsets)[1::2])
        return np.minimum(np.concatenate(shared), self._paths.reshape(-1, 2).min(axis=1))

    def _cells(self) -> np.ndarray:
        return self._fitted(self.totals(self._paths) - self._stems, prompt="once")

    def sorted(self) -> SortedExamples:
        pairs = np.arange(len(self._stems))
        order = PrefixOrder(pairs, np.zeros(len(pairs), np.int32))
        if self._rules.share_prefixes is True:
            order = prefix_order(TableSubset(cast(ExampleTable, self.examples), 2 * pairs), self._stems)
        return SortedExamples.of(order, self.cells, self.totals(self.examples.target_counts), self.totals(self._paths))

    def _span(self, trees: Trees) -> RowSpan:
        pairs = trees.members
        # A pair that is drawn twice shares both its sides.
        first = np.minimum(trees.shared, self._paths[2 * pairs])
        shared = np.column_stack([first, self._stems[pairs] + trees.shared - first]).ravel()
        return super()._span(Trees(_sides(pairs), 2 * trees.offsets, shared))


def unit_type(rules: PackingRules, *, pairs: bool = False) -> type[Units]:
    if rules.share_prefixes:
        return TreePairs if pairs else TreeUnits
    return Pairs if pairs else Units


def _first_of_row(origins: Origins) -> np.ndarray:
    """For each example, the number of the first that was made of the same row."""
    source, row, _ = origins.places.T
    keys = np.where(row < 0, -1 - np.arange(len(row)), row * len(origins.names) + source)
    _, firsts, rows = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[rows]


def _sides(pairs: np.ndarray) -> np.ndarray:
    """The numbers of the pairs' examples."""
    return (2 * pairs[:, None].astype(np.int64) + np.arange(2)).ravel()
