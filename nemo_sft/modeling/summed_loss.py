"""Cross entropy, summed in float32, with no float32 copy of all the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nemo_sft.core.labels import IGNORE

# Logits are cast to float32 this many at a time, in each direction.
_CELLS_AT_ONCE = 2**24


def summed_cross_entropy(
    logits: Tensor, targets: Tensor, label_smoothing: float = 0.0, compact: Tensor | None = None
) -> Tensor:
    """`compact` holds the logits' values in a narrower type, and is kept for the backward pass in their place."""
    return _SummedCrossEntropy.apply(logits, compact, targets.to(logits.device), label_smoothing)


def _slices(logits: Tensor) -> list[slice]:
    rows = max(_CELLS_AT_ONCE // logits.shape[-1], 1)
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _SummedCrossEntropy(torch.autograd.Function):
    """Autograd would keep every slice's log-probabilities. This keeps the logits, and computes those again."""

    @staticmethod
    def forward(context: Any, logits: Tensor, compact: Tensor | None, targets: Tensor, smoothing: float) -> Tensor:
        context.save_for_backward(logits if compact is None else compact, targets)
        context.smoothing, context.dtype = smoothing, logits.dtype
        wide = torch.promote_types(logits.dtype, torch.float32)
        parts = [
            functional.cross_entropy(logits[rows].to(wide), targets[rows], reduction="sum", label_smoothing=smoothing)
            for rows in _slices(logits)
        ]
        return torch.stack(parts).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (logits, targets), smoothing = context.saved_tensors, context.smoothing
        gradient = torch.empty_like(logits, dtype=context.dtype)
        for rows in _slices(logits):
            part, wanted = logits[rows].softmax(-1, dtype=upstream.dtype), targets[rows, None]
            part.scatter_add_(-1, wanted.clamp(min=0), part.new_full(wanted.shape, smoothing - 1))
            if smoothing:
                part -= smoothing / part.shape[-1]
            gradient[rows] = part.mul_(upstream * (wanted != IGNORE))
        return gradient, None, None, None
