"""Reading a batch: the model's inputs, the examples' boundaries and the loss terms. Labels become terms only here.

All of that is read from the host's copy of the batch, since reading the device's would wait for its queued work.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from nemo_sft.batching.layouts import Batch, BatchView, Layout, count_targets, is_tree, require_hf_layout
from nemo_sft.batching.layouts.huggingface import SEQUENCE_PARALLEL, WEIGHTED_LABELS, labels_of, unrounded
from nemo_sft.batching.layouts.images import IMAGE_KEYS
from nemo_sft.batching.layouts.tree import tree_inputs
from nemo_sft.core.errors import OptionError
from nemo_sft.core.labels import IGNORE, PAIRS_IN_STEP, WEIGHTS_KEY

# For each moved tensor: its copy on the host, and its count of in-place changes on arrival.
_HOST_COPIES = WeakIdKeyDictionary()
_FOR_THE_LOSS = ("labels", "num_items_in_batch", PAIRS_IN_STEP, WEIGHTED_LABELS, WEIGHTS_KEY)
_NOT_FOR_THE_MODEL = (*_FOR_THE_LOSS, IMAGE_KEYS, SEQUENCE_PARALLEL)


def move_batch(batch: BatchView, device: torch.device) -> Batch:
    """Move a batch's tensors, and remember the host's copies. Kernels want the maximum lengths as Python ints."""
    # Tensors made in inference mode do not count their changes.
    with torch.inference_mode(False):
        return {key: _move(value, device) if isinstance(value, Tensor) else value for key, value in batch.items()}


def _move(tensor: Tensor, device: torch.device) -> Tensor:
    moved = tensor.to(device, non_blocking=torch.device(device).type == "cuda")
    if tensor.is_cpu and moved is not tensor:
        _HOST_COPIES[moved] = tensor, moved._version
    return moved


@torch.compiler.disable
def host_copy(tensor: Tensor) -> Tensor | None:
    """The tensor's values, if the host has them already."""
    if tensor.is_cpu:
        return tensor
    original, version = _HOST_COPIES.get(tensor, (None, None))
    return original if original is not None and tensor._version == version else None


def on_host(tensor: Tensor) -> Tensor:
    """The tensor's values on the host, copied back from the device only if need be."""
    known = host_copy(tensor)
    return tensor.cpu() if known is None else known


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`. Only a copy from pinned memory is sure not to wait for the work queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def model_inputs(batch: BatchView) -> Batch:
    """The batch without what would make the model compute a loss of its own."""
    if is_tree(batch):
        return tree_inputs(batch)
    return {"use_cache": False} | {key: batch[key] for key in batch if key not in _NOT_FOR_THE_MODEL}


def example_starts(
    batch: BatchView, shape: tuple[int, ...], read: Callable[[Tensor], Tensor | None] = host_copy
) -> Tensor | None:
    """Whether an example starts at each cell; None if the batch has no boundaries of this shape that `read` gives.

    This package's packs number their examples in `seq_idx`. Another collator's may have only positions that restart.
    """
    for key, step in (("seq_idx", 0), ("position_ids", 1)):
        if isinstance(held := batch.get(key), Tensor) and held.shape == shape and (values := read(held)) is not None:
            return functional.pad(values.diff() != step, (1, 0), value=True)
    return None


def depths_of(batch: BatchView) -> Tensor:
    """Each cell's position in its example, for a pack or a tree. It is on the host."""
    if is_tree(batch):
        return on_host(batch["tree_depths"])
    starts: Any = example_starts(batch, batch["input_ids"].shape, on_host)
    places = torch.arange(starts.shape[1], device="cpu")
    return places - (places * starts).cummax(1).values


@dataclass(frozen=True)
class LossTerms:
    """Term i asks the cell `cells[i]` to predict the token `targets[i]`. A cell may have any number of terms.

    All are on the host, so choosing logits and counting never wait for the device.
    """

    # Places in the flattened batch, in order.
    cells: Tensor
    targets: Tensor
    # None where every term weighs 1.
    weights: Tensor | None
    # Whose term each is, counted from 0 within the batch.
    examples: Tensor

    def __post_init__(self) -> None:
        if (self.cells.diff() < 0).any():
            raise ValueError("Loss terms must be sorted by cell.")

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    def count_by_row(self, rows: int, width: int) -> Tensor:
        return (self.cells // width).bincount(minlength=rows)

    def among(self, cells: Tensor) -> "LossTerms":
        """The same terms, for logits that were made only for the sorted `cells`, which hold all of theirs."""
        return replace(self, cells=torch.searchsorted(cells, self.cells))


@torch.compiler.disable  # Every batch has another number of terms.
def terms_of(batch: BatchView) -> LossTerms:
    """A batch's loss terms. A tree lists them. In the "hf" layout, each label is a term on the cell before its own.

    The labels [-100, -100, 7, 8] give two terms: cell 1 predicts 7, and cell 2 predicts 8.
    """
    if is_tree(batch):
        cells, targets, examples = (on_host(batch[key]) for key in ("term_cells", "term_targets", "term_examples"))
        return LossTerms(cells, targets, _weights(batch, "term_weights"), examples)
    require_hf_layout(batch)
    labels = on_host(labels_of(batch))
    targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORE).flatten()
    cells = (targets != IGNORE).nonzero().flatten()
    starts = example_starts(batch, labels.shape, on_host)
    numbers = cells // labels.shape[1] if starts is None else starts.flatten().cumsum(0)[cells + 1]
    if (weights := _weights(batch, WEIGHTS_KEY)) is not None:
        if weights.shape != labels.shape:
            raise OptionError(f"This batch's {WEIGHTS_KEY} must have its labels' shape. Change both alike, or neither.")
        weights = weights.flatten()[cells + 1]
    # Padding has no terms, so it gets no number.
    return LossTerms(cells, targets[cells], weights, numbers.unique_consecutive(return_inverse=True)[1])


def has_weights(batch: BatchView) -> bool:
    """Whether a tree or a batch in the "hf" layout has loss weights."""
    return WEIGHTS_KEY in batch or "term_weights" in batch


def total_weight(batch: BatchView, planned: Layout | None = None) -> Tensor:
    """The summed weight of the targets of a batch in any layout. Always float32, since ranks add theirs up."""
    if "loss_mask" in batch:
        return batch["loss_mask"].sum(dtype=torch.float32)
    count = count_targets(batch, planned).float()
    return count.new_full((), terms_of(batch).total_weight) if has_weights(batch) else count


def divisor(total: Tensor) -> Tensor:
    """What to divide a summed loss by: the total weight, which may be far below 1; or 1 if there is no target."""
    return total.where(total > 0, 1)


def _weights(batch: BatchView, key: str) -> Tensor | None:
    return unrounded(batch, on_host(batch[key])) if key in batch else None
