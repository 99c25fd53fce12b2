"""What a batch is trained on: loss terms. Labels become terms here and nowhere else."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from nemo_sft.batching.layouts import BatchView, Layout, count_targets, is_tree, require_hf_layout
from nemo_sft.batching.layouts.huggingface import labels_of, unrounded
from nemo_sft.core.errors import OptionError
from nemo_sft.core.labels import IGNORE, WEIGHTS_KEY
from nemo_sft.modeling.transfer import on_host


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
    """A tree lists its terms. In the "hf" layout, each label is one term, on the cell before its own."""
    if is_tree(batch):
        cells, targets, examples = (on_host(batch[key]) for key in ("term_cells", "term_targets", "term_examples"))
        return LossTerms(cells, targets, _weights(batch, "term_weights"), examples)
    require_hf_layout(batch)
    labels = on_host(labels_of(batch))
    targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORE).flatten()
    cells = (targets != IGNORE).nonzero().flatten()
    sequences = _sequence_starts(batch, labels).flatten().cumsum(0)[cells + 1]
    if (weights := _weights(batch, WEIGHTS_KEY)) is not None:
        if weights.shape != labels.shape:
            raise OptionError(f"This batch's {WEIGHTS_KEY} must have its labels' shape. Change both alike, or neither.")
        weights = weights.flatten()[cells + 1]
    # Padding has no terms, so it gets no number.
    return LossTerms(cells, targets[cells], weights, sequences.unique_consecutive(return_inverse=True)[1])


def has_weights(batch: BatchView) -> bool:
    """For the "hf" layout and trees."""
    return WEIGHTS_KEY in batch or "term_weights" in batch


def total_weight(batch: BatchView, planned: Layout | None = None) -> Tensor:
    """Of the targets of a batch in any layout. Always float32, as ranks add theirs up."""
    if "loss_mask" in batch:
        return batch["loss_mask"].sum(dtype=torch.float32)
    count = count_targets(batch, planned).float()
    return count.new_full((), terms_of(batch).total_weight) if has_weights(batch) else count


def divisor(total: Tensor) -> Tensor:
    """A total weight, which may be far below 1; or 1 if there is no target."""
    return total.where(total > 0, 1)


def _weights(batch: BatchView, key: str) -> Tensor | None:
    return unrounded(batch, on_host(batch[key])) if key in batch else None


def _sequence_starts(batch: BatchView, labels: Tensor) -> Tensor:
    starts, positions = torch.ones_like(labels, dtype=torch.bool), batch.get("position_ids")
    starts[:, 1:] = positions is not None and positions.shape == labels.shape and on_host(positions).diff() != 1
    return starts
