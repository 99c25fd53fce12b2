"""Each example's log-probability, from which a preference loss or a score is made."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView, is_tree
from nemo_sft.batching.layouts.tree import tree_inputs
from nemo_sft.modeling.cross_entropy import model_inputs
from nemo_sft.modeling.isolation_guard import IsolationGuard
from nemo_sft.modeling.logits import compute_logits
from nemo_sft.modeling.segments import known_boundaries, known_tree
from nemo_sft.modeling.summed_loss import term_losses
from nemo_sft.modeling.terms import terms_of
from nemo_sft.modeling.transfer import on_host, send

_guards: WeakKeyDictionary[nn.Module, IsolationGuard] = WeakKeyDictionary()


def example_logprobs(model: nn.Module, batch: BatchView) -> Tensor:
    """Each example's summed log-probability of its targets, in float32 and with gradients.

    `batch` is in the "hf" layout: packed, padded or a tree. Examples are counted row by row, from left to right. A pair
    is two in a row, so `[0::2]` are the chosen sides and `[1::2]` the rejected ones. Loss weights are not applied.
    A sequence with no target, such as padding, has no entry. So a filler batch gives an empty tensor, whose sum is
    still tied to every weight, as DDP requires. The first packed batch sets off the model's isolation check.

    >>> rows = [{"prompt": "Two and two make", "chosen": " four.", "rejected": " five."}]
    >>> data = SFTDataModule(make_preference_dataset(rows, tokenizer), tokenizer=tokenizer, seq_length=32)
    >>> chosen, rejected = example_logprobs(model, next(iter(data.train_dataloader()))).view(-1, 2).T
    >>> chosen.shape
    torch.Size([1])
    """
    terms = terms_of(batch)
    _guards.setdefault(model, IsolationGuard())(model, batch)
    tree = is_tree(batch)
    with known_tree(on_host(batch["tree_depths"])) if tree else known_boundaries(batch):
        logits = compute_logits(model, tree_inputs(batch) if tree else model_inputs(batch), terms)
    logprobs = -term_losses(logits.values, logits.terms, compact=logits.compact)
    if not len(terms):
        return logprobs
    # Unlike `index_add`, this adds in the same order on every run, and rounds far less.
    in_order = logprobs[send(terms.examples.argsort(stable=True), logprobs.device)]
    return torch.stack([own.sum() for own in in_order.split(terms.examples.bincount().tolist())])
