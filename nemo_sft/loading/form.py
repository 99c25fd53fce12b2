"""A split's form: trees, packs or padded rows, and how wide. This is the data's side of that choice."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, cast

import numpy as np

from nemo_sft.batching.layouts import Layout, TreeLayout
from nemo_sft.core.arrays import round_up
from nemo_sft.core.errors import OptionError
from nemo_sft.images.processor import ImageProcessor
from nemo_sft.loading.steps import ExampleSet
from nemo_sft.loading.units import TreeUnits, unit_type
from nemo_sft.packing.schedule import Packing, PackingRules, Sharing
from nemo_sft.packing.trees import CELLS, SortedExamples, plan_trees
from nemo_sft.pipeline.stream import Stream
from nemo_sft.store.tables import ExampleTable, TableSubset, joined

# With no seq_length, an example does not set the packs' width if it is longer than both of these:
# a number of tokens, and a multiple of the length that nine in ten examples stay within.
_USUAL_WIDTH, _OUTLIER_FACTOR = 2048, 4
# What sharing between rows would save is measured on the first examples, with this many tokens in all.
_TOKENS_MEASURED = 1 << 24


@dataclass(frozen=True)
class Form:
    packing: Packing
    share_prefixes: Sharing
    # The length beyond which the model computes an example rightly only alone in a batch.
    length_limit: int | None = None
    # The packs' width, where a checkpoint gives it.
    width: int | None = None
    # A sentence for the user.
    reason: str = field(default="", compare=False)

    def __str__(self) -> str:
        if self.share_prefixes:
            return "trees"
        return "padded rows" if self.packing in (False, "by_length") else "packs"


@dataclass(frozen=True, eq=False)
class SplitFacts:
    """A split's sources, and what the user asked of its form. `packing` and `share_prefixes` are None where open."""

    tables: Mapping[str, ExampleTable]
    streams: Mapping[str, Stream]
    holds_pairs: bool
    layout: Layout
    rules: PackingRules
    packing: Packing | None
    share_prefixes: Sharing | None

    @property
    def plain_form(self) -> Form:
        """The form for a model of which nothing is known."""
        return Form(True if self.packing is None else self.packing, self.share_prefixes or False)

    def resumed_form(self, form: Form, saved: Mapping[str, Any]) -> Form:
        """`form`, with the choices that a checkpoint's settings record. What only a user sets must be set again."""
        resumed = form
        if self.packing is None and saved.get("packing") in (True, "by_length"):
            resumed = replace(resumed, packing=saved["packing"])
        if self.share_prefixes is None:
            shares_rows = resumed.packing is True and saved.get("share_prefixes") == "rows"
            resumed = replace(resumed, share_prefixes="rows" if shares_rows else False)
        if resumed.packing == "by_length":
            resumed = replace(resumed, length_limit=saved.get("alone_beyond"))
        if resumed != form:
            resumed = replace(resumed, reason="The checkpoint was trained so.")
        return replace(resumed, width=saved.get("seq_length")) if self.rules.capacity is None else resumed

    def rules_and_layout(self, form: Form) -> tuple[PackingRules, Layout]:
        rules = replace(
            self.rules,
            packing=form.packing,
            share_prefixes=form.share_prefixes,
            max_group_size=None if form.share_prefixes == "rows" else self.rules.max_group_size,
            alone_beyond=form.length_limit if form.packing == "by_length" else None,
        )
        if form.packing and rules.capacity is None:
            rules = replace(rules, capacity=form.width or self._fitting_width(form), soft_capacity=True)
        layout = TreeLayout.of(self.layout) if form.share_prefixes else self.layout
        # Positions in the padding count towards a model's limit as an example's do.
        return rules, replace(layout, padding_run=min(layout.padding_run, form.length_limit or layout.padding_run))

    @property
    def longest(self) -> int | None:
        """The cells of the longest example. In a stream, any may be as long as `seq_length`."""
        return self.rules.capacity if self.streams else int(self._lengths.max())

    @property
    def processor(self) -> ImageProcessor | None:
        """The layout's, if the data has images. Of a stream, only the first rows are known."""
        given = self.layout.processor
        return given if given is not None and any(each.image_slots is not None for each in self._samples) else None

    def has_examples_on_both_sides_of(self, length: int) -> bool:
        """Of a stream, that is not known."""
        return bool(self.tables) and self._lengths.min() <= length < self._lengths.max()

    def widest_row(self, form: Form, batch_size: int) -> int:
        """The most cells that a row of packs can have."""
        rules, _ = self.rules_and_layout(form)
        width, longest = rules.capacity or 0, self.longest or 0
        joins_packs = form.share_prefixes == "rows" or (rules.soft_capacity and longest > width)
        return max(width, longest) * batch_size if joins_packs else width

    @cached_property
    def saving_within_rows(self) -> float:
        """How many times fewer tokens are computed if the examples of each row share their prefix."""
        ordered = self._sorted_by_row
        return sum(int(each.tokens.sum()) for each in ordered) / max(sum(each.tree_sizes.sum() for each in ordered), 1)

    def saving_between_rows(self, form: Form, at_least: float) -> float | None:
        """How many times fewer tokens `share_prefixes=True` would compute than `form`, if it is `at_least` that."""
        if not self._samples:
            return None
        _, ordered, rules = self._measured
        now = ordered.tokens.sum() / (self.saving_within_rows if form.share_prefixes else 1)
        # Packs of any size save no less than real ones, and need no planning.
        if now < at_least * ordered.tree_sizes.sum():
            return None
        saving = float(now / ordered.loads(plan_trees(ordered, rules, None))[:, CELLS].sum())
        return saving if saving >= at_least else None

    def tower_saving_between_rows(self, form: Form) -> float:
        """How many times less a tower would encode with `share_prefixes=True` than in `form`, by the images' slots."""
        if self.processor is None or (measured := self._measured)[0].image_slots is None:
            return 1.0
        sample, ordered, rules = measured
        images = sample.take(np.arange(len(sample.lengths))).images or [()] * len(sample.lengths)

        def encoded(examples: np.ndarray, shared: np.ndarray) -> int:
            each = zip(examples.tolist(), shared.tolist(), strict=True)
            return sum(end - start for example, known in each for start, end, _ in images[example] if end > known)

        trees = plan_trees(ordered, rules, None)
        now = self._sorted(sample, "rows") if form.share_prefixes else ordered._replace(shared=0 * ordered.shared)
        return encoded(now.examples, now.shared) / max(encoded(ordered.examples[trees.members], trees.shared), 1)

    @cached_property
    def _measured(self) -> tuple[ExampleSet, SortedExamples, PackingRules]:
        """The examples on which sharing between rows is measured, their order then, and its rules."""
        sample, (rules, _) = self._samples[0], self.rules_and_layout(Form(True, True))
        if isinstance(sample, ExampleTable):
            count = round_up(int(sample.lengths.cumsum(dtype=np.int64).searchsorted(_TOKENS_MEASURED)) + 1, 2)
            sample = TableSubset(sample, np.arange(count)) if count < len(sample) else sample
        return sample, self._sorted(sample, True).within(rules.capacity or 0), rules

    def _fitting_width(self, form: Form) -> int:
        """The longest example's cells, or the largest tree's of one row, leaving out outliers."""
        if self.streams:
            raise OptionError("Packing a stream needs a seq_length.")
        sizes = self._lengths
        bound = max(_USUAL_WIDTH, _OUTLIER_FACTOR * int(np.percentile(sizes, 90, method="lower")))
        if form.share_prefixes == "rows":
            sizes = np.concatenate([sizes, *(each.tree_sizes for each in self._sorted_by_row)])
        return round_up(int(sizes[sizes <= bound].max()), self.layout.pad_to_multiple_of or 1)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.concatenate([self.layout.slots(each.lengths, each.known_lengths) for each in self.tables.values()])

    @cached_property
    def _samples(self) -> list[ExampleSet]:
        """The tables as one, and the first rows of each stream."""
        firsts = [chunk.examples for stream in self.streams.values() for chunk in islice(stream.encode(), 1)]
        return [*([joined(list(self.tables.values()))] if self.tables else ()), *filter(len, firsts)]

    @cached_property
    def _sorted_by_row(self) -> list[SortedExamples]:
        return [self._sorted(sample, "rows") for sample in self._samples]

    def _sorted(self, examples: ExampleSet, sharing: Sharing) -> SortedExamples:
        rules = PackingRules(capacity=None, share_prefixes=sharing)
        return cast(TreeUnits, unit_type(rules, pairs=self.holds_pairs)(examples, rules, self.layout)).sorted()
