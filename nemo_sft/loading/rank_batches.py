"""One rank's batches of a stretch of rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch.utils.data import Dataset

from nemo_sft.batching.layouts import Batch, Layout
from nemo_sft.loading.plans import Stretch
from nemo_sft.packing.schedule import Geometry, PackingRules, deal, select_rows
from nemo_sft.store.tables import ExampleTable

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
        costs = None if stretch.work is None else stretch.work["cost"]
        places = deal(stretch.packs, stretch.examples.lengths, rules, geometry, skip, costs)
        self._members, self._offsets = select_rows(stretch.packs, places[places >= 0])
        fillers = -len(places) % geometry.accumulation if whole_steps else 0
        self.batches = len(places) + fillers
        # For each batch, and for the end: the rows before it.
        self._first_rows = np.concatenate([[0], np.cumsum(np.pad((places >= 0).sum(axis=1), (0, fillers)))])
        self._take, self._rules, self._layout = stretch.examples.take, rules, layout
        if layout.last_token_takes_a_cell and isinstance(stretch.examples, ExampleTable):
            # The layout would remove the unknown tokens, at the cost of two more copies.
            self._take = partial(stretch.examples.take, known_only=True)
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
        read = self._take(self._members[offsets[0] : offsets[-1]])
        row_offsets, batch_offsets = (offsets - offsets[0]).tolist(), (rows - rows[0]).tolist()
        return self._layout.planned_batches(read, row_offsets, batch_offsets, self._rules)
