"""What both trainers report beside the loss: token accuracy, each source's loss, and a run that has too few steps."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nemo_sft.batching.layouts import BatchView
from nemo_sft.core.errors import amount
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.modeling.terms import send, terms_of
from nemo_sft.modeling.tiles import Observer, Scores
from nemo_sft.trainers.trial import say

# The columns of a tally.
LOSS, WEIGHT, CORRECT, TARGETS = range(4)
_ENOUGH_STEPS = 20


class Tally:
    """Sums over the loss terms of some batches. They stay on the device, so adding a batch never waits for it.

    There is a row for each source, and a last one for terms of no known source. Every figure is a ratio of these sums.
    So it is right once they are added over all ranks, whether ranks have other batches, parts of one, or the same.
    """

    def __init__(self, source_names: Sequence[str] = ()) -> None:
        self.source_names = source_names
        self._sums: Tensor | None = None

    @torch.compiler.disable
    def observer(self, batch: BatchView, sources: np.ndarray | None = None) -> Observer:
        """Adds the scores of `batch`. `sources` has the number of each example's source, as the loader made it."""
        # A program may since have taken all of an example's labels away, which renumbers the examples after it.
        if sources is not None and len(terms_of(batch).examples.unique()) != len(sources):
            sources = None
        return partial(self._add, sources)

    def _add(self, sources: np.ndarray | None, scores: Scores) -> None:
        terms, losses, rows = scores.terms, scores.losses.float(), len(self.source_names) + 1
        ones = torch.ones_like(losses)
        weights = ones if terms.weights is None else send(terms.weights, losses.device).float()
        columns = torch.stack([losses * weights, weights, scores.correct.float(), ones], dim=1)
        sums = columns.new_zeros(rows, 4)
        if sources is None:
            sums[-1] = columns.sum(0)
        else:
            sums.index_add_(0, send(torch.from_numpy(sources).long()[terms.examples], losses.device), columns)
        self._sums = sums if self._sums is None else self._sums + sums

    def take(self, device: torch.device) -> Tensor:
        """This rank's sums since the last call."""
        sums, self._sums = self._sums, None
        return torch.zeros(len(self.source_names) + 1, 4, device=device) if sums is None else sums.to(device)

    def source_losses(self, sums: Tensor, prefix: str) -> dict[str, float]:
        """The weighted mean loss of each source that has a term in `sums`. This waits for the device."""
        rows = zip(self.source_names, sums.tolist(), strict=False)
        return {f"{prefix}/{name}": row[LOSS] / row[WEIGHT] for name, row in rows if row[WEIGHT]}


def accuracy(sums: Tensor) -> Tensor:
    return sums[:, CORRECT].sum() / sums[:, TARGETS].sum().clamp(min=1)


def mention_few_steps(loader: BatchLoader, epochs: float, epochs_option: str) -> None:
    """Say so if packing has left a whole run only a handful of steps. Their number alone is the user's to judge."""
    plan = loader.plan
    if plan.rows is None or plan.size is None or not plan.rules.packing:
        return
    steps, unpacked = (int(np.ceil(-(-count // loader.step_rows) * epochs)) for count in (plan.rows, plan.size))
    if 0 < steps < _ENOUGH_STEPS and unpacked >= 2 * steps:
        others = [name for name in ("share_prefixes", "max_segments") if getattr(plan.rules, name)]
        without = f", with no {' or '.join(others)}," if others else ""
        say(
            f"This run has only {amount(steps, 'optimiser step')}, since a step holds about "
            f"{plan.size / -(-plan.rows // loader.step_rows):,.0f} of its {plan.size:,} examples. That may be too few "
            f"to learn from. packing=False{without} gives {unpacked:,} steps; or raise {epochs_option}."
        )
