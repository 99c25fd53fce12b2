"""The rows of an epoch, for data that is prepared on disk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from nemo_sft.batching.layouts import Layout
from nemo_sft.core.errors import OptionError
from nemo_sft.core.examples import Examples
from nemo_sft.core.origins import Origins
from nemo_sft.loading.earlier_defaults import advice
from nemo_sft.loading.mixture import Mixture, SourceShare
from nemo_sft.loading.pairs import pair_paths, require_room
from nemo_sft.loading.position import ORDER, Position
from nemo_sft.packing.mixing import Mix, draw_counts
from nemo_sft.packing.packer import Packs, require_fit
from nemo_sft.packing.pair_trees import PairPaths
from nemo_sft.packing.schedule import PackingRules, Schedule
from nemo_sft.packing.tree_schedule import TreeSchedule, path_lengths, work_of
from nemo_sft.packing.tries import Trie
from nemo_sft.packing.units import Units
from nemo_sft.store.prefixes import prefix_order
from nemo_sft.store.stored import StoredTable
from nemo_sft.store.tables import ExampleTable, Selection, joined


class ExampleSet(Protocol):
    @property
    def lengths(self) -> np.ndarray: ...

    @property
    def known_lengths(self) -> np.ndarray: ...

    @property
    def target_counts(self) -> np.ndarray: ...

    @property
    def weight_sums(self) -> np.ndarray | None: ...

    def take(self, indices: np.ndarray) -> Examples: ...

    def origins_of(self, indices: np.ndarray) -> Origins: ...


class Stretch(NamedTuple):
    """Consecutive rows of an epoch. A stretch ends where a step does."""

    examples: ExampleSet
    packs: Packs
    # Rows of the epoch before these.
    first_row: int
    ends_epoch: bool = True
    # As in `Position`, for the steps that follow those of this stretch.
    chunk: int = 0
    rows_before_chunk: int = 0
    buffer: int = 0
    # Where prefixes are shared, each row's `WORK`, which then does not follow from its examples' lengths.
    work: np.ndarray | None = None

    def rows_between(self, start: int, end: int | None = None) -> "Stretch":
        members, offsets = self.packs
        offsets = offsets[start : None if end is None else end + 1]
        return self._replace(
            packs=Packs(members[offsets[0] : offsets[-1]], offsets - offsets[0]),
            first_row=self.first_row + start,
            work=None if self.work is None else self.work[start:end],
        )


class Plan(Protocol):
    rules: PackingRules
    layout: Layout
    holds_pairs: bool

    @property
    def rows(self) -> int | None:
        """Rows an epoch, if that is known."""

    def identity(self, version: int) -> dict[str, Any]:
        """What, besides the rules, must be unchanged for a position to mean the same, in that format of the state."""

    def advice_on_defaults(self) -> str:
        """The options that give the rows of a release with other defaults."""

    def stretches(self, start: Position, step_rows: int) -> Iterator[Stretch]:
        """The rest of the epoch."""


def fitted_slots(examples: ExampleSet, units: Units, rules: PackingRules, layout: Layout) -> np.ndarray:
    """The cells that each unit takes, refusing any that no row can hold."""
    if not rules.packing:  # Padded rows are rounded up as a batch, which may then be wider than seq_length.
        layout = replace(layout, pad_to_multiple_of=None)
    slots = units.totals(layout.slots(examples.lengths, examples.known_lengths))
    if rules.capacity is not None:
        require_fit(slots, rules.capacity, lambda unit: examples.origins_of(np.array([units.first_example(unit)]))[0])
    return slots


class TablePlan:
    """One table or several. Each example comes once an epoch, unless a `mixture` sets shares."""

    def __init__(
        self, tables: Mapping[str, ExampleTable], rules: PackingRules, layout: Layout, mixture: Mixture | None = None
    ) -> None:
        self.rules, self.layout, self._tables = rules, layout, tables
        self.examples = joined(list(tables.values()))
        self._units = self.examples.units
        self.holds_pairs = self._units.are_pairs
        self._pair_paths: PairPaths | None = None
        if self.holds_pairs:
            ends = np.cumsum([len(table) // 2 for table in tables.values()])
            slots, rules = np.split(self._pair_slots(), ends[:-1]), _counting_pairs(rules)
        else:
            slots = [fitted_slots(table, table.units, rules, layout) for table in tables.values()]
        self._counts = _epoch_counts(tables, list(map(len, slots)), mixture)
        self._mix = None if self._counts == list(map(len, slots)) else Mix(slots, self._counts, rules.seed)
        if self._mix is not None:
            slots = [self._mix.lengths]
        self._schedule: Schedule | TreeSchedule
        if rules.share_prefixes:
            self._schedule = TreeSchedule(self._trie(), rules, None if self._mix is None else self._mix.examples)
        else:
            self._schedule = Schedule(slots[0] if len(slots) == 1 else np.concatenate(slots), rules)
        self.rows = self._schedule.rows
        self.size = sum(self._counts)
        self._latest: tuple[tuple[int, int], Stretch] | None = None

    def _pair_slots(self) -> np.ndarray:
        """The cells of each pair in a pack. Padded, a pair is two rows, as wide as its longer side."""
        examples, rules = self.examples, self.rules
        if not rules.packing:
            return fitted_slots(examples, Units(len(examples)), rules, self.layout).reshape(-1, 2).max(axis=1)
        if rules.share_prefixes:
            self._pair_paths = pair_paths(examples)
        cells = self._units.totals(examples.known_lengths) if self._pair_paths is None else self._pair_paths.cells
        if rules.capacity is not None:
            require_room(examples, cells, rules.capacity, shared=rules.share_prefixes)
        return cells

    def _trie(self) -> Trie:
        examples = self.examples
        if (pairs := self._pair_paths) is not None:
            order = prefix_order(Selection(examples, np.arange(0, len(examples), 2)), pairs.stems)
            return pairs.trie(order, self._units.totals(examples.target_counts))
        paths = path_lengths(examples.known_lengths)
        return Trie.of(prefix_order(examples, paths), paths, examples.target_counts)

    def identity(self, version: int) -> dict[str, Any]:
        tables = self._tables.values()
        return {
            "data fingerprint": [table.fingerprint if version > 1 else table.fingerprint_of_tokens for table in tables],
            "number of examples": [len(table) for table in tables],
            "mixture shares, in examples an epoch": None if self._mix is None else self._counts,
            ORDER: self._schedule.fingerprint,
        }

    def advice_on_defaults(self) -> str:
        stored = [table for table in self.examples.holders() if isinstance(table, StoredTable)]
        files = (name for table in stored for name in table.origins_of(np.arange(1)).names)
        return advice([table.report for table in stored], files, shifts=self.layout.needs_untrained_last_token)

    def stretches(self, start: Position, step_rows: int) -> Iterator[Stretch]:
        whole = self._epoch(start.epoch, start.group)
        yield whole.rows_between(start.rows) if start.rows else whole

    def _epoch(self, epoch: int, group: int) -> Stretch:
        """The latest is kept, since the origins of many of its steps may be asked for."""
        if self._latest is None or self._latest[0] != (epoch, group):
            self._latest = None
            self._latest = (epoch, group), self._planned(epoch, group)
        return self._latest[1]

    def _planned(self, epoch: int, group: int) -> Stretch:
        examples = self.examples
        if isinstance(self._schedule, TreeSchedule):
            trees = self._schedule.epoch(epoch)
            trees = trees if self._pair_paths is None else self._pair_paths.unpacked(trees)
            work = work_of(trees, path_lengths(examples.known_lengths), examples.target_counts)
            return Stretch(examples, trees.packs, 0, work=work)
        packs = self._schedule.epoch(epoch, group)
        if self._mix is not None:
            packs = packs._replace(members=self._mix.examples(epoch)[packs.members])
        return Stretch(examples, self._units.unpacked(packs), 0)

    def padded(self, indices: Sequence[int]) -> dict[str, Any]:
        return self.layout.padded(self.examples.take(np.asarray(indices)))

    def shares(self, epoch: int) -> list[SourceShare]:
        drawn = np.arange(self.size) if self._mix is None else self._mix.examples(epoch)
        if self._mix is not None and isinstance(self._schedule, TreeSchedule):  # Draws may have been replaced.
            drawn = np.sort(self._schedule.epoch(epoch).members)
        lengths, targets = map(self._units.totals, (self.examples.lengths, self.examples.target_counts))
        per_unit = 2 if self.holds_pairs else 1
        by_source = np.split(drawn, np.cumsum(self._counts)[:-1])
        return [
            SourceShare(
                name=name,
                examples_available=len(table) // per_unit,
                examples=len(draws),
                repeats=max(len(draws) - len(table) // per_unit, 0),
                tokens=int(lengths[draws].sum()),
                supervised_tokens=int(targets[draws].sum()),
                example_share=len(draws) / len(drawn),
                supervised_share=float(targets[draws].sum() / targets[drawn].sum()),
            )
            for (name, table), draws in zip(self._tables.items(), by_source, strict=True)
        ]


def _counting_pairs(rules: PackingRules) -> PackingRules:
    """The packer takes a pair for one example."""
    if rules.max_segments == 1:
        raise OptionError("max_segments=1 leaves no room for the two examples of a pair. Raise it, or leave it out.")
    return replace(rules, max_segments=rules.max_segments and rules.max_segments // 2)


def _epoch_counts(tables: Mapping[str, ExampleTable], sizes: list[int], mixture: Mixture | None) -> list[int]:
    if mixture is None:
        return sizes
    weights = [
        size
        if (weight := mixture.parts[name].weight) is None
        else weight / (1 if mixture.by == "examples" else table.units.totals(table.target_counts).mean())
        for (name, table), size in zip(tables.items(), sizes, strict=True)
    ]
    counts = draw_counts(sizes, weights, mixture.size)
    if not all(counts):
        raise OptionError(
            f"With size={mixture.size}, {list(tables)[counts.index(0)]!r} would never be trained on. "
            "Raise the Mixture's size, or that source's weight."
        )
    return counts
