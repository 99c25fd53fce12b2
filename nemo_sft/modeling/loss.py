"""A causal model's loss on a batch, and each example's log-probability.

The output layer sees only the cells that have a target. The cross entropy is in float32, with no float32 copy of all
the logits.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView, is_tree, require_no_pairs
from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.core.labels import IGNORE
from nemo_sft.modeling.attention import known_boundaries
from nemo_sft.modeling.isolation import IsolationGuard, prepare_for_trees
from nemo_sft.modeling.models import core_model, text_config
from nemo_sft.modeling.terms import LossTerms, model_inputs, send, terms_of

# Whatever a user's model returns: logits, or an object that has them.
ModelOutputs = Any
_guards: WeakKeyDictionary[nn.Module, IsolationGuard] = WeakKeyDictionary()
# Logits are cast to float32 this many at a time, in each direction.
_LOGITS_AT_ONCE = 2**24
# Few enough to stay in the cache. Larger blocks would also come fresh from the operating system each time.
_LOGITS_AT_ONCE_ON_CPU = 2**19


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
        prepare_for_trees(model, batch)
    with known_boundaries(batch):
        if by_labels and not all_logits and _fuses_its_loss(core, label_smoothing, tree, terms):
            return _fused_loss(model, batch, len(terms))
        logits = _compute_logits(model, model_inputs(batch), terms, every_cell=all_logits)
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
    _guards.setdefault(model, IsolationGuard())(model, batch)
    with known_boundaries(batch):
        logits = _compute_logits(model, model_inputs(batch), terms)
    logprobs = -term_losses(logits.values, logits.terms, compact=logits.compact)
    if not len(terms):
        return logprobs
    # Unlike `index_add`, this adds in the same order on every run, and rounds far less.
    in_order = logprobs[send(terms.examples.argsort(stable=True), logprobs.device)]
    return torch.stack([own.sum() for own in in_order.split(terms.examples.bincount().tolist())])


class _Logits(NamedTuple):
    # One row a cell.
    values: Tensor
    # The terms that were asked for, with rows of `values` as their cells.
    terms: LossTerms
    # The same numbers in less memory, where `values` is only an upcast of them.
    compact: Tensor
    outputs: ModelOutputs


def _compute_logits(model: nn.Module, inputs: BatchView, terms: LossTerms, *, every_cell: bool = False) -> _Logits:
    """Run the model so that its output layer sees at least, and if possible only, the cells that have a term."""
    core, (rows, width) = core_model(model), inputs["input_ids"].shape
    takes_columns = "logits_to_keep" in inspect.signature(core.forward).parameters
    # Other code may count on the shape of its output layer's result.
    known = takes_columns or type(core).__module__.startswith("transformers.")
    get_head = getattr(core, "get_output_embeddings", None)
    head = get_head() if known and get_head else None
    wanted = None if every_cell else _cells_of(terms)
    cells, projected = None, []

    def select(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        nonlocal cells
        if wanted is None or len(arguments) != 1 or arguments[0].shape[:-1] != (rows, width):
            return None
        cells = wanted
        # The layer may be on another device than the batch.
        return (arguments[0].flatten(0, 1).index_select(0, send(cells, arguments[0].device))[None],)

    with ExitStack() as hooks:
        if head is not None and not _is_compiled(model):
            hooks.enter_context(head.register_forward_pre_hook(select))
            hooks.enter_context(head.register_forward_hook(lambda _, __, result: projected.append(result)))
        elif wanted is not None and takes_columns:
            # Compiled code would be compiled again for each new hook. Indices on the host serve any device.
            columns = (wanted % width).unique()
            inputs = {**inputs, "logits_to_keep": columns}
            cells = (torch.arange(rows, device="cpu")[:, None] * width + columns).flatten()
        outputs = model(**inputs)
    values = outputs if isinstance(outputs, Tensor) else outputs.logits
    compact = projected[-1] if projected and _is_cast_of(values, projected[-1]) else values
    if cells is None and values.shape[1] > width:  # Prompt tuning puts its own positions first.
        values = compact = values[:, -width:]
    made, asked = values.shape[:-1].numel(), rows * width if cells is None else len(cells)
    if made != asked:
        raise ValueError(f"This {type(core).__name__} was asked for the logits of {asked} tokens, but gave {made}.")
    terms = terms if cells is None else terms.among(cells)
    return _Logits(values.flatten(0, -2), terms, compact.detach().flatten(0, -2), outputs)


def _cells_of(terms: LossTerms) -> Tensor:
    """The terms' distinct cells. The output layer needs some input, even from a batch with no terms."""
    return terms.cells.unique_consecutive() if len(terms) else terms.cells.new_zeros(1)


def _is_compiled(model: nn.Module) -> bool:
    wrappers = [model, *model.children(), core_model(model)]
    return _called_by_compiled_code() or any(
        "_orig_mod" in each._modules or each._compiled_call_impl is not None for each in wrappers
    )


def _called_by_compiled_code() -> bool:
    """A function of its own, because the compiler takes up each call even after giving up on its caller."""
    return torch.compiler.is_compiling()


def _is_cast_of(values: Tensor, original: object) -> bool:
    """Whether `values` is an upcast of `original`, as Accelerate and some models make of the output layer's result."""
    step = values.grad_fn
    return (
        step is not None
        and isinstance(original, Tensor)
        and step.name() == "ToCopyBackward0"
        and step.next_functions[0][0] is original.grad_fn
        and original.device == values.device
        and original.element_size() < values.element_size()
    )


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
