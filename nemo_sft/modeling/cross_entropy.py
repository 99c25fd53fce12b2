"""A causal model's summed loss on one batch."""

import inspect
import warnings
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from nemo_sft.batching.layouts import Batch, BatchView, is_tree, require_no_pairs
from nemo_sft.batching.layouts.huggingface import WEIGHTED_LABELS
from nemo_sft.batching.layouts.tree import tree_inputs
from nemo_sft.core.errors import OptionError
from nemo_sft.core.labels import WEIGHTS_KEY
from nemo_sft.core.pairs import PAIRS_IN_STEP
from nemo_sft.modeling.logits import ModelOutputs, compute_logits, core_model, text_config
from nemo_sft.modeling.segments import known_boundaries, known_tree
from nemo_sft.modeling.summed_loss import summed_cross_entropy
from nemo_sft.modeling.terms import LossTerms, terms_of
from nemo_sft.modeling.transfer import on_host
from nemo_sft.modeling.tree_check import prepare_for_trees

_FOR_THE_LOSS = ("labels", "num_items_in_batch", PAIRS_IN_STEP, WEIGHTED_LABELS, WEIGHTS_KEY)


class BatchLoss(NamedTuple):
    # Weight x loss, summed over the batch's terms.
    cross_entropy: Tensor
    # A mixture of experts' balancing loss, times its coefficient, times the terms' total weight; or 0.
    auxiliary: Tensor | float = 0.0
    outputs: ModelOutputs = None


def model_inputs(batch: BatchView) -> Batch:
    """The batch without what would make the model compute a loss of its own."""
    return {"use_cache": False} | {key: batch[key] for key in batch if key not in _FOR_THE_LOSS}


def batch_loss(
    model: nn.Module,
    batch: BatchView,
    label_smoothing: float = 0.0,
    *,
    terms: LossTerms | None = None,
    all_logits: bool = False,
    weighted: bool = True,
) -> BatchLoss:
    """Run the model for `terms`, by default the batch's own. Unless `weighted`, as in evaluation, each weighs 1.

    A batch with no terms gives 0, still tied to every weight, as DDP and FSDP require.
    """
    require_no_pairs(batch)
    core, by_labels = core_model(model), terms is None
    terms = terms_of(batch) if terms is None else terms
    by_labels &= weighted or terms.weights is None
    terms = terms if weighted else replace(terms, weights=None)
    if tree := is_tree(batch):
        prepare_for_trees(model, batch["seq_length"])
    with known_tree(on_host(batch["tree_depths"])) if tree else known_boundaries(batch):
        if by_labels and not all_logits and _fuses_its_loss(core, label_smoothing, tree, terms):
            return _fused_loss(model, batch, len(terms))
        inputs = tree_inputs(batch) if tree else model_inputs(batch)
        logits = compute_logits(model, inputs, terms, every_cell=all_logits)
    total = summed_cross_entropy(logits.values, logits.terms, label_smoothing, logits.compact)
    balancing = _auxiliary_loss(core, logits.outputs)
    auxiliary = 0.0 if balancing is None else balancing.to(total.device) * terms.total_weight
    return BatchLoss(total, auxiliary, logits.outputs if all_logits else None)


def _fuses_its_loss(model: nn.Module, label_smoothing: float, tree: bool, terms: LossTerms) -> bool:
    """Whether Liger has replaced the model's `forward` with one that can compute this loss without any logits."""
    if "skip_logits" not in inspect.signature(model.forward).parameters:
        return False
    head = model.get_output_embeddings()  # type: ignore[operator]
    if not isinstance(head, nn.Linear) or head.bias is not None:
        cause = "it reads only the output layer's weight, and would miss this layer's adapter or bias"
    elif tree:
        cause = "it takes one target a token, and a shared token may have several"
    elif terms.weights is not None:
        cause = "it has no weight for each token"
    elif label_smoothing:
        cause = "some of Liger's releases drop label smoothing from it without a word"
    else:
        return True
    warnings.warn(
        f"Liger's fused loss is not used: {cause}. Its other kernels are, and logits are made for the targets alone.",
        stacklevel=1,
    )
    return False


def _fused_loss(model: nn.Module, batch: BatchView, count: int) -> BatchLoss:
    # Liger gives the mean, which needs a target. Those lent to a batch that has none weigh 0.
    labels = batch["labels"] if count else batch["input_ids"]
    outputs = model(**model_inputs(batch), labels=labels, skip_logits=True)
    auxiliary = _auxiliary_loss(core_model(model), outputs)
    if auxiliary is None:
        return BatchLoss(outputs.loss.float() * count)
    auxiliary = auxiliary.to(outputs.loss.device)
    return BatchLoss((outputs.loss.float() - auxiliary) * count, auxiliary * count)


def _auxiliary_loss(model: nn.Module, outputs: ModelOutputs) -> Tensor | None:
    """What the model would add to its own loss. It has one only when configured with `output_router_logits`."""
    loss = getattr(outputs, "aux_loss", None)
    if not isinstance(loss, Tensor):
        return None
    for owner in (model, text_config(model)):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if (coefficient := getattr(owner, name, None)) is not None:
                return coefficient * loss
    raise OptionError(
        f"This {type(model).__name__} returns an `aux_loss`, but not its weight. Set `model.router_aux_loss_coef`."
    )
