"""Consecutive rows of an epoch: the optimiser steps that they make, and one rank's batches of them."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from torch.utils.data import Dataset

from nemo_sft.batching.layouts import Batch, Layout
from nemo_sft.core.arrays import sum_by_row
from nemo_sft.core.examples import Examples, Origins
from nemo_sft.loading.position import Position, RowRange
from nemo_sft.packing.packer import Packs, row_sums, select_rows
from nemo_sft.packing.schedule import Geometry, PackingRules, deal
from nemo_sft.packing.tree_schedule import costs_with_images
from nemo_sft.store.tables import ExampleTable

# In order, about this many tokens are read at once: few enough for the processor's cache, and fewer calls.
_TOKENS_READ_TOGETHER = 1 << 16


class ExampleSet(Protocol):
    """A table on disk, or a stream's buffer in memory."""

    @property
    def lengths(self) -> np.ndarray: ...

    @property
    def known_lengths(self) -> np.ndarray: ...

    @property
    def target_counts(self) -> np.ndarray: ...

    @property
    def weight_sums(self) -> np.ndarray | None: ...

    @property
    def image_slots(self) -> np.ndarray | None: ...

    def take(self, indices: np.ndarray) -> Examples: ...

    def origins_of(self, indices: np.ndarray) -> Origins: ...


class Step(NamedTuple):
    """One optimiser step, over all ranks and accumulated batches."""

    targets: int
    # The sum of their weights: an int if each is 1.
    weight: float
    tokens: int
    # The share of its packs' cells that hold tokens; None with packing=False.
    fill: float | None
    # Where training stands once it is done.
    end: Position
    rows: RowRange
    # Where prefixes are shared: the cells that are computed for `tokens`.
    cells: int | None = None
    examples: int = 0
    # The numbers of a Mixture's sources that have an example in it.
    sources: tuple[int, ...] = ()


class RowSpan(NamedTuple):
    """Consecutive rows of an epoch. A span ends where a step does."""

    examples: ExampleSet
    packs: Packs
    # Rows of the epoch before these.
    first_row: int
    ends_epoch: bool = True
    # As in `Position`, for the steps that follow those of this span.
    chunk: int = 0
    rows_before_chunk: int = 0
    buffer: int = 0
    cursors: tuple[tuple[int, ...], ...] = ()
    # Where prefixes are shared, each row's `WORK`, which then does not follow from its examples' lengths.
    work: np.ndarray | None = None
    # In a Mixture, the number of each example's source.
    sources: np.ndarray | None = None

    # The row at which this span starts in an unbroken run.
    whole_from: int = 0

    @property
    def rows(self) -> int:
        return len(self.packs.offsets) - 1

    def rows_between(self, start: int, end: int | None = None) -> "RowSpan":
        members, offsets = self.packs
        offsets = offsets[start : None if end is None else end + 1]
        return self._replace(
            packs=Packs(members[offsets[0] : offsets[-1]], offsets - offsets[0]),
            first_row=self.first_row + start,
            work=None if self.work is None else self.work[start:end],
        )

    def steps(self, start: Position, step_rows: int, rules: PackingRules, layout: Layout) -> Iterator[Step]:
        """`start` gives the epoch, and `step_rows` the rows of a step on all ranks."""
        examples, (members, offsets), rows = self.examples, self.packs, self.rows
        firsts = np.maximum(np.arange(-(self.first_row % step_rows), rows, step_rows), 0)
        cells = layout.slots(examples.lengths, examples.known_lengths)
        targets, tokens = (
            np.add.reduceat(row_sums(self.packs, values), firsts).tolist() for values in (examples.target_counts, cells)
        )
        weights = targets
        if (sums := examples.weight_sums) is not None:
            weights = np.add.reduceat(sum_by_row(sums[members], offsets, np.float64), firsts).tolist()
        used = tokens if self.work is None else np.add.reduceat(self.work["cells"], firsts).tolist()
        for index, (first, end) in enumerate(pairwise([*firsts.tolist(), rows])):
            fill = min(used[index] / ((end - first) * rules.capacity), 1) if rules.packing and rules.capacity else None
            ends_epoch = self.ends_epoch and end == rows
            if ends_epoch:
                position = Position(start.epoch + 1)
            else:
                in_stream = self.chunk, self.rows_before_chunk, self.buffer, self.cursors
                position = Position(start.epoch, self.first_row + end, start.group, *in_stream)
            edges = self.first_row + first, self.first_row + end
            taken = RowRange(start.epoch, start.group, step_rows, *edges, ends_epoch)
            computed, count = None if self.work is None else used[index], int(offsets[end] - offsets[first])
            drawn = members[offsets[first] : offsets[end]]
            sources = () if self.sources is None else tuple(np.unique(self.sources[drawn]).tolist())
            yield Step(targets[index], weights[index], tokens[index], fill, position, taken, computed, count, sources)


class RankBatches(Dataset):
    """One rank's batches of a span. Each item is a run of consecutive batches."""

    def __init__(
        self,
        span: RowSpan,
        rules: PackingRules,
        layout: Layout,
        geometry: Geometry,
        *,
        whole_steps: bool,
        in_runs: bool,
    ) -> None:
        steps, skip = divmod(span.first_row, step_rows := geometry.step_rows(rules.batch_size))
        costs = None if span.work is None else span.work["cost"]
        if costs is None and (slots := span.examples.image_slots) is not None:
            costs = costs_with_images(span.packs, span.examples.lengths, slots)
        places = deal(
            span.packs, span.examples.lengths, rules, geometry, skip, costs, steps - span.whole_from // step_rows
        )
        self._members, self._offsets = select_rows(span.packs, places[places >= 0])
        fillers = -len(places) % geometry.accumulation if whole_steps else 0
        self.batches = len(places) + fillers
        # For each batch, and for the end: the rows before it.
        self._first_rows = np.concatenate([[0], np.cumsum(np.pad((places >= 0).sum(axis=1), (0, fillers)))])
        self._take, self._rules, self._layout = span.examples.take, rules, layout
        self._sources = span.sources
        if layout.last_token_takes_a_cell and isinstance(span.examples, ExampleTable):
            # The layout would remove the unknown tokens, at the cost of two more copies.
            self._take = partial(span.examples.take, known_only=True)
        batch_tokens = rules.batch_size * (rules.capacity or int(span.examples.lengths.max(initial=1)))
        self._run = max(_TOKENS_READ_TOGETHER // batch_tokens, 1) if in_runs else 1

    def __len__(self) -> int:
        return -(-self.batches // self._run)

    def __getitem__(self, index: int) -> list[Batch]:
        return list(self._batches(index * self._run, (index + 1) * self._run))

    def sources_in(self, batch: int) -> np.ndarray | None:
        """In a Mixture, the number of the source of each example in a batch. A filler has no example."""
        first, end = self._offsets[self._first_rows[batch : batch + 2]]
        return None if self._sources is None else self._sources[self._members[first:end]]

    def one_by_one(self) -> Iterator[Batch]:
        """The same batches, each made only when it is wanted."""
        for start in range(0, self.batches, self._run):
            yield from self._batches(start, start + self._run)

    def _batches(self, start: int, stop: int) -> Iterator[Batch]:
        rows = self._first_rows[start : stop + 1]
        offsets = self._offsets[rows[0] : rows[-1] + 1]
        read = self._take(self._members[offsets[0] : offsets[-1]])
        row_offsets, batch_offsets = (offsets - offsets[0]).tolist(), (rows - rows[0]).tolist()
        return self._layout.planned_batches(read, row_offsets, batch_offsets, self._rules)


class Throughput:
    """The figures that both trainers log: averages over all ranks, and over the steps since the last `take`."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._since = time.perf_counter()

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def exclude(self, seconds: float) -> None:
        self._since += seconds

    def take(self) -> dict[str, float]:
        steps, since = self._steps, self._since
        self._steps, self._since = [], time.perf_counter()
        if not steps:
            return {}
        figures = {
            "tokens_per_second": sum(step.tokens for step in steps) / (self._since - since),
            "supervised_tokens": sum(step.targets for step in steps) / len(steps),
        }
        if fills := [step.fill for step in steps if step.fill is not None]:
            figures["fill"] = sum(fills) / len(fills)
        if cells := sum(step.cells or 0 for step in steps):
            figures["sharing"] = sum(step.tokens for step in steps) / cells
        return figures
