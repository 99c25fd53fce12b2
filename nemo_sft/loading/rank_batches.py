"""One rank's batches of a stretch of rows."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from torch.utils.data import Dataset

from nemo_sft.batching.layouts import Batch, Layout, split_hf
from nemo_sft.core.examples import Examples
from nemo_sft.loading.plans import Stretch
from nemo_sft.packing.schedule import Geometry, PackingRules, deal, select_rows

# In order, about this many tokens are read at once: few enough for the processor's cache, and fewer calls.
_TOKENS_READ_TOGETHER = 1 << 16


class RankBatches(Dataset):
    """Each item is a run of consecutive batches."""

    def __init__(
        self,
        stretch: Stretch,
        rules: PackingRules,
        layout: Layout,
        geometry: Geometry,
        *,
        whole_steps: bool,
        in_runs: bool,
    ) -> None:
        skip = stretch.first_row % geometry.step_rows(rules.batch_size)
        places = deal(stretch.packs, stretch.examples.lengths, rules, geometry, skip)
        self._members, self._offsets = select_rows(stretch.packs, places[places >= 0])
        fillers = -len(places) % geometry.accumulation if whole_steps else 0
        self.batches = len(places) + fillers
        # For each batch, and for the end: the rows before it.
        self._first_rows = np.concatenate([[0], np.cumsum(np.pad((places >= 0).sum(axis=1), (0, fillers)))])
        self._examples, self._rules, self._layout = stretch.examples, rules, layout
        batch_tokens = rules.batch_size * (rules.capacity or int(stretch.examples.lengths.max(initial=1)))
        self._run = max(_TOKENS_READ_TOGETHER // batch_tokens, 1) if in_runs else 1

    def __len__(self) -> int:
        return -(-self.batches // self._run)

    def __getitem__(self, index: int) -> list[Batch]:
        return list(self._batches(index * self._run, (index + 1) * self._run))

    def one_by_one(self) -> Iterator[Batch]:
        """The same batches, each made only when it is wanted."""
        for start in range(0, self.batches, self._run):
            yield from self._batches(start, start + self._run)

    def _batches(self, start: int, stop: int) -> Iterator[Batch]:
        rows = self._first_rows[start : stop + 1]
        offsets = self._offsets[rows[0] : rows[-1] + 1]
        read = self._examples.take(self._members[offsets[0] : offsets[-1]])
        firsts, bounds = (offsets - offsets[0]).tolist(), (rows - rows[0]).tolist()
        if self._rules.packing and self._layout.name == "hf" and len(bounds) > 2 and np.diff(rows).all():
            yield from split_hf(self._batch(read, firsts), bounds)
            return
        cells = read.offsets.tolist()
        for row, end_row in pairwise(bounds):
            if row == end_row:
                yield self._filler()
                continue
            first, end = firsts[row], firsts[end_row]
            tokens = slice(cells[first], cells[end])
            examples = Examples(read.ids[tokens], read.weights[tokens], read.offsets[first : end + 1] - cells[first])
            yield self._batch(examples, [offset - first for offset in firsts[row : end_row + 1]])

    def _filler(self) -> Batch:
        batch = self._batch(self._layout.filler(), [0, 1])
        # With a divisor of its own, a Hugging Face model gives 0 for no targets, rather than 0 / 0.
        return batch | {"num_items_in_batch": 1} if self._layout.name == "hf" else batch

    def _batch(self, examples: Examples, row_offsets: list[int]) -> Batch:
        rules, layout = self._rules, self._layout
        if not rules.packing:
            return layout.padded(examples)
        if layout.name == "maxtext":  # Compiled for one shape, so a short batch gets empty rows.
            row_offsets += row_offsets[-1:] * (rules.batch_size + 1 - len(row_offsets))
        return layout.packed(examples, row_offsets, rules.capacity)
