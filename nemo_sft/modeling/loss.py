"""A causal model's loss on a batch, and each example's log-probability.

Only the cells that have a target get logits (`logits.py`), and only a tile of them at a time (`tiles.py`).
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView, is_tree, require_no_pairs
from nemo_sft.modeling.balancing import balancing_loss, routed
from nemo_sft.modeling.isolation import guard_of, prepare_for_trees
from nemo_sft.modeling.logits import ModelOutputs, compute_logits
from nemo_sft.modeling.models import core_model
from nemo_sft.modeling.terms import LossTerms, send, terms_of
from nemo_sft.modeling.tiles import Observer, summed_cross_entropy, term_losses

__all__ = ["BatchLoss", "batch_loss", "example_logprobs", "term_losses"]


class BatchLoss(NamedTuple):
    # Weight x loss, summed over the batch's terms.
    cross_entropy: Tensor
    # A mixture of experts' balancing loss, times its coefficient, times the terms' total weight; or 0.
    auxiliary: Tensor | float = 0.0
    outputs: ModelOutputs = None


def batch_loss(
    model: nn.Module,
    batch: BatchView,
    label_smoothing: float = 0.0,
    *,
    terms: LossTerms | None = None,
    all_logits: bool = False,
    weighted: bool = True,
    observer: Observer | None = None,
) -> BatchLoss:
    """Run the model for `terms`, by default the batch's own. Unless `weighted`, as in evaluation, each weighs 1.

    A batch with no terms gives 0, still tied to every weight, as DDP and FSDP require. `observer` is given the scores
    of the terms that this rank has computed.
    """
    require_no_pairs(batch)
    core, terms = core_model(model), terms_of(batch) if terms is None else terms
    if is_tree(batch):
        prepare_for_trees(model, batch)
    given = routed(core, batch, terms if weighted else replace(terms, weights=None))
    logits = compute_logits(model, given.batch, given.terms, every_cell=all_logits)
    own = summed_cross_entropy(logits.values, logits.terms, label_smoothing, logits.compact, observer)
    total = logits.for_whole_batch(own)
    balancing = balancing_loss(core, logits.outputs, given, logits.piece)
    auxiliary = 0.0 if balancing is None else balancing.to(total.device) * given.terms.total_weight
    if all_logits and given.places is not None:
        logits.outputs.logits = logits.outputs.logits.flatten(0, 1)[given.places]
    return BatchLoss(total, auxiliary, logits.outputs if all_logits else None)


def example_logprobs(model: nn.Module, batch: BatchView) -> Tensor:
    """Each example's summed log-probability of its targets, in float32 and with gradients.

    `batch` is in the "hf" layout: packed, padded or a tree. Examples are counted row by row, from left to right. A pair
    is two in a row, so `[0::2]` are the chosen sides and `[1::2]` the rejected ones. Loss weights are not applied.
    A sequence with no target, such as padding, has no entry. So a filler batch gives an empty tensor, whose sum is
    still tied to every weight, as DDP requires. The first packed batch sets off the model's isolation check.

    >>> rows = [{"prompt": "Two and two make", "chosen": " four.", "rejected": " five."}]
    >>> data = SFTDataModule(make_preference_dataset(rows, tokenizer), tokenizer=tokenizer, seq_length=128)
    >>> chosen, rejected = example_logprobs(model, next(iter(data.train_dataloader()))).view(-1, 2).T
    >>> chosen.shape
    torch.Size([1])
    """
    terms = terms_of(batch)
    guard_of(model)(model, batch)
    logits = compute_logits(model, batch, terms)
    logprobs = -term_losses(logits.values, logits.terms, compact=logits.compact)
    if not len(terms):
        return logprobs
    # Unlike `index_add`, this adds in the same order on every run, and rounds far less.
    examples = logits.terms.examples
    in_order = logprobs[send(examples.argsort(stable=True), logprobs.device)]
    counts = examples.bincount(minlength=int(terms.examples.max()) + 1).tolist()
    return logits.for_whole_batch(torch.stack([own.sum() for own in in_order.split(counts)]))
