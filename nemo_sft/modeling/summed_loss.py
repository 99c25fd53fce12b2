"""The cross entropy of loss terms, in float32, with no float32 copy of all the logits."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.labels import IGNORE
from nemo_sft.modeling.terms import LossTerms
from nemo_sft.modeling.transfer import send

# Logits are cast to float32 this many at a time, in each direction.
_LOGITS_AT_ONCE = 2**24
# Few enough to stay in the cache. Larger blocks would also come fresh from the operating system each time.
_LOGITS_AT_ONCE_ON_CPU = 2**19


def summed_cross_entropy(
    logits: Tensor, terms: LossTerms, label_smoothing: float = 0.0, compact: Tensor | None = None
) -> Tensor:
    """The sum of weight x loss. Arguments are those of `term_losses`."""
    losses = term_losses(logits, terms, label_smoothing, compact)
    return (losses if terms.weights is None else losses * send(terms.weights, losses.device)).sum()


@torch.compiler.disable  # Every batch divides its terms otherwise, and each would be compiled afresh.
def term_losses(
    logits: Tensor, terms: LossTerms, label_smoothing: float = 0.0, compact: Tensor | None = None
) -> Tensor:
    """Each term's loss, unweighted. `logits` has one row a cell.

    `compact` holds the logits' values in a narrower type, and is kept for the backward pass in their place.
    """
    cells, vocabulary = logits.shape
    if ((terms.cells < 0) | (terms.cells >= cells)).any():
        raise ValueError(f"A loss term lies outside the {cells} cells that have logits.")
    # Such an id would pick a logit of another cell.
    if len(strays := terms.targets[(terms.targets < 0) | (terms.targets >= vocabulary)]):
        raise SFTDataError(
            f"This batch has the label {int(strays[0])}, but the model predicts ids from 0 to {vocabulary - 1}. "
            f"Use the model's own tokenizer, or call model.resize_token_embeddings. Untrained labels must be {IGNORE}."
        )
    return _TermLosses.apply(logits, compact, terms, label_smoothing)


def _slices(logits: Tensor, terms: LossTerms) -> Iterator[tuple[slice, slice, Tensor]]:
    """A few rows of the logits, the terms on those rows, and those terms' places in the flattened rows."""
    cells, vocabulary = logits.shape
    step = max((_LOGITS_AT_ONCE_ON_CPU if logits.is_cpu else _LOGITS_AT_ONCE) // vocabulary, 1)
    starts = torch.arange(0, cells + step, step, device="cpu")
    places = send(terms.cells % step * vocabulary + terms.targets, logits.device)
    for index, (first, end) in enumerate(pairwise(torch.searchsorted(terms.cells, starts).tolist())):
        yield slice(index * step, (index + 1) * step), slice(first, end), places[first:end]


class _TermLosses(torch.autograd.Function):
    """Autograd would keep every slice's log-probabilities. This keeps the logits, and computes those again."""

    @staticmethod
    def forward(context: Any, logits: Tensor, compact: Tensor | None, terms: LossTerms, smoothing: float) -> Tensor:
        context.save_for_backward(logits if compact is None else compact)
        context.terms, context.smoothing, context.dtype = terms, smoothing, logits.dtype
        losses = logits.new_empty(len(terms), dtype=torch.promote_types(logits.dtype, torch.float32))
        for rows, own, places in _slices(logits, terms):
            part = logits[rows].log_softmax(-1, dtype=losses.dtype)
            losses[own] = part.view(-1).gather(0, places) * (smoothing - 1)
            if smoothing:
                losses[own] -= smoothing * part.mean(-1).gather(0, places // part.shape[1])
            del part  # Before the next is made.
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (logits,), smoothing = context.saved_tensors, context.smoothing
        gradient = torch.empty_like(logits, dtype=context.dtype)
        for rows, own, places in _slices(logits, context.terms):
            part = logits[rows].softmax(-1, dtype=upstream.dtype)
            if smoothing:
                part -= smoothing / part.shape[1]
            part *= part.new_zeros(len(part)).scatter_add_(0, places // part.shape[1], upstream[own])[:, None]
            part.view(-1).scatter_add_(0, places, upstream[own] * (smoothing - 1))
            gradient[rows] = part
        return gradient, None, None, None
