"""Running a model for the logits of the cells that have a loss term, and deferring those where the model allows.

Whether it does is tried once: the deferred logits of a few tokens must be the model's own.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView
from nemo_sft.core.errors import OptionError
from nemo_sft.modeling import compat
from nemo_sft.modeling.images import running
from nemo_sft.modeling.models import core_model, is_flat_or_partitioned
from nemo_sft.modeling.pieces import Piece
from nemo_sft.modeling.probing import Probe, is_about_the_model, probing, relative_error
from nemo_sft.modeling.recording import Recipe, Recording, autocast_to, autocast_type
from nemo_sft.modeling.terms import LossTerms, send
from nemo_sft.modeling.tiles import DeferredLogits
from nemo_sft.modeling.tower_passes import even_pass

# Whatever a user's model returns: logits, or an object that has them.
ModelOutputs = Any


class Logits(NamedTuple):
    # One row a cell.
    values: Tensor | DeferredLogits
    # The terms that were asked for, with rows of `values` as their cells.
    terms: LossTerms
    # The same numbers in less memory, where `values` is only an upcast of them.
    compact: Tensor | None
    outputs: ModelOutputs
    # Set if the logits and terms are only those of this rank's piece of the batch.
    piece: Piece | None = None

    def for_whole_batch(self, sums: Tensor) -> Tensor:
        """Sums over `terms`, as sums over all the batch's."""
        return sums if self.piece is None else self.piece.summed(sums)


@dataclass(frozen=True)
class _Route:
    """How a model's logits are deferred."""

    # That of the output layer's result.
    width: int
    sharded: bool
    # Whether the output layer is called for each tile.
    whole: bool = False
    # For a compiled model, whose calls cannot be recorded: what it does after its output layer.
    ending: Recipe | None = None
    # The autocast that such a model turns on by itself.
    autocast: torch.dtype | None = None


# For each model, and each way in which it has been wrapped: its route, or None if it has none.
_routes: WeakKeyDictionary[nn.Module, dict[tuple, _Route | None]] = WeakKeyDictionary()


def compute_logits(model: nn.Module, batch: BatchView, terms: LossTerms, *, every_cell: bool = False) -> Logits:
    """Run the model for the logits of at least, and if possible only, the cells that have a term."""
    if (piece := Piece.of(batch)) is not None:
        if every_cell:
            raise OptionError(
                "With sequence_parallel, no rank has all of a batch's logits. Do not ask for its outputs."
            )
        _route_of(model, _is_compiled(model))  # Its trial is of whole rows.
        with piece.running():
            return compute_logits(model, piece.batch(batch), piece.terms(terms))._replace(piece=piece)
    compiled = _is_compiled(model)
    # The output layer needs some input, even from a batch with no terms.
    cells = terms.cells.unique_consecutive() if len(terms) else terms.cells.new_zeros(1)
    route = None if every_cell else _route_of(model, compiled)
    with running(model, batch) as inputs, even_pass(model, batch):
        if route is not None:
            values, outputs = _defer(model, inputs, cells, route)
            if values is not None:
                return Logits(values, terms.among(cells), None, outputs)
            del outputs
            # This call went another way than the trial, as it may in training mode.
            _routes[core_model(model)][_wrapping(model, compiled)] = None
        return _own_logits(model, inputs, terms, None if every_cell else cells)


def _head_of(model: nn.Module) -> nn.Module | None:
    """The output layer, unless the model's code may count on the shape of its result."""
    core = core_model(model)
    known = _takes_columns(core) or type(core).__module__.startswith("transformers.")
    get_head = getattr(core, "get_output_embeddings", None)
    head = get_head() if known and get_head else None
    return getattr(head, "_orig_mod", head)


def _takes_columns(core: nn.Module) -> bool:
    return "logits_to_keep" in inspect.signature(core.forward).parameters


def _logits_in(outputs: ModelOutputs) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs.logits


@contextmanager
def _selecting(head: nn.Module, shape: torch.Size, cells: Tensor) -> Iterator[list[bool]]:
    """Give the output layer only these cells. Yields, for each of its calls, whether that could be done."""
    calls: list[bool] = []

    def select(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        # Tensor parallelism may have split the hidden states between ranks.
        calls.append(len(arguments) == 1 and arguments[0].shape[:-1] == shape and not _is_split(arguments[0]))
        # The layer may be on another device than the batch.
        return (
            (arguments[0].flatten(0, 1).index_select(0, send(cells, arguments[0].device))[None],) if calls[-1] else None
        )

    with head.register_forward_pre_hook(select, prepend=True):
        yield calls


def _is_split(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def _defer(
    model: nn.Module, inputs: BatchView, cells: Tensor, route: _Route
) -> tuple[DeferredLogits | None, ModelOutputs]:
    """The deferred logits of these cells, if the recording could follow the model; and the model's outputs."""
    if route.ending is None:
        with _recording(model, inputs, cells, route) as (recording, calls):
            outputs = model(**inputs)
        return _deferred(recording, calls, _logits_in(outputs)), outputs
    outputs = model(**{**inputs, "logits_to_keep": 1, "output_hidden_states": True})
    return _defer_after(model, inputs, cells, route, route.ending, outputs.hidden_states[-1]), outputs


@torch.compiler.disable
def _defer_after(
    model: nn.Module, inputs: BatchView, cells: Tensor, route: _Route, ending: Recipe, hidden: Tensor
) -> DeferredLogits | None:
    """Record the output layer outside the compiled model."""
    head: Any = _head_of(model)
    autocast = route.autocast or autocast_type(hidden.device)
    with _recording(model, inputs, cells, route) as (recording, calls), autocast_to(autocast, hidden.device):
        stand_in = replace(ending, autocast=autocast).finish([head(hidden)], [])
    return _deferred(recording, calls, stand_in)


@contextmanager
def _recording(
    model: nn.Module, inputs: BatchView, cells: Tensor, route: _Route
) -> Iterator[tuple[Recording, list[bool]]]:
    head: Any = _head_of(model)
    recording = Recording(route.width, copies_weights=route.sharded)
    # The hook that is added last runs first.
    with recording.watching(head, whole=route.whole), _selecting(head, inputs["input_ids"].shape, cells) as calls:
        yield recording, calls


def _deferred(recording: Recording, calls: list[bool], stand_in: Tensor) -> DeferredLogits | None:
    followed = calls == [True] and recording.leads_to(stand_in)
    return DeferredLogits(recording.recipe, recording.tensors, stand_in) if followed else None


def _wrapping(model: nn.Module, compiled: bool) -> tuple:
    """Whatever calls for a new trial when it changes."""
    head = _head_of(model)
    layers = [] if head is None else [(type(each), getattr(each, "out_features", None)) for each in head.modules()]
    return compiled, _is_sharded(model), id(head), "forward" in vars(model), *layers


def _is_sharded(model: nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 gathers some of the model's weights only while their layer runs."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    return any(hasattr(each, "reshard") for each in model.modules()) or is_flat_or_partitioned(model)


@torch.compiler.disable
def _route_of(model: nn.Module, compiled: bool) -> _Route | None:
    """The first call tries the model, so every rank of a sharded model must make it."""
    # DataParallel runs copies of the model, in threads that a recording does not reach.
    if (head := _head_of(model)) is None or isinstance(model, nn.DataParallel):
        return None
    known, wrapping = _routes.setdefault(core_model(model), {}), _wrapping(model, compiled)
    if wrapping not in known:
        with probing(model) as probe, torch.compiler.set_stance("force_eager"):
            known[wrapping] = _find_route(probe, head, compiled, _is_sharded(model))
        # Autocast would go on using the weights that it cast while gradients were off.
        torch.clear_autocast_cache()
    return known[wrapping]


def _find_route(probe: Probe, head: nn.Module, compiled: bool, sharded: bool) -> _Route | None:
    """The quickest route that gives the model's own logits for a few tokens."""
    # A compiled model's output layer is recorded outside the model, where sharded weights are not gathered.
    if compiled and (sharded or not compat.COMPILES_HIDDEN_STATES):
        return None
    inputs, cells = {"input_ids": probe.tokens(8)[None].to(probe.device), "use_cache": False}, torch.arange(1, 8).cpu()
    seen: list[tuple[int, torch.dtype | None]] = []

    def deferred(route: _Route) -> DeferredLogits | None:
        # Only with gradients does a kernel show that it has its own backward pass. Sharding would wait for that pass.
        with torch.set_grad_enabled(not sharded), _model_faults_ignored():
            found, _ = _defer(probe.model, inputs, cells, route)
            with torch.no_grad(), autocast_to(None, probe.device):
                return found if found is not None and _agree(found.made(3), own, probe.precise) else None
        return None

    own = None
    with (
        _model_faults_ignored(),
        head.register_forward_hook(lambda _, __, result: seen.append((result.shape[-1], autocast_type(result.device)))),
    ):
        own = _logits_in(probe.model(**inputs))[0, 1:].float()
    if own is None or len(seen) != 1:
        return None
    (width, autocast), route = seen[0], _Route(seen[0][0], sharded)
    if compiled:
        if (found := deferred(replace(route, whole=True))) is None or found.recipe.constants:
            return None
        # The routes of a model must not keep it alive.
        ending = replace(found.recipe, products=[replace(found.recipe.products[0], layer=None)])
        route = _Route(width, sharded, False, ending, None if autocast_type(probe.device) else autocast)
    # Ranks have different numbers of tiles, so a layer that gathers its weights cannot be called for each.
    routes = [route] if sharded else [route, replace(route, whole=True)]
    return next((each for each in routes if deferred(each) is not None), None)


@contextmanager
def _model_faults_ignored() -> Iterator[None]:
    """A model that fails a trial makes its own logits, and so shows any fault that it has by itself."""
    try:
        yield
    except Exception as error:
        if not is_about_the_model(error):
            raise


def _agree(logits: Tensor, own: Any, precise: bool) -> bool:
    if logits.shape != own.shape:
        return False
    error = relative_error(logits.to(own), own)
    # Rounding can send a token to another expert, so single tokens prove nothing.
    return bool(error.max() < 1e-4 if precise else error.median() < 0.02)


def _own_logits(model: nn.Module, inputs: BatchView, terms: LossTerms, wanted: Tensor | None) -> Logits:
    """The logits that the model makes itself: of the `wanted` cells if it can be told so, and else of all."""
    core, head, (rows, width) = core_model(model), _head_of(model), inputs["input_ids"].shape
    cells, calls, projected = None, list[bool](), list[Tensor]()
    with ExitStack() as hooks:
        if head is not None and not _is_compiled(model):
            hooks.enter_context(head.register_forward_hook(lambda _, __, result: projected.append(result)))
            if wanted is not None:
                calls = hooks.enter_context(_selecting(head, inputs["input_ids"].shape, wanted))
        elif wanted is not None and _takes_columns(core):
            # Compiled code would be compiled again for each new hook. Indices on the host serve any device.
            columns = (wanted % width).unique()
            inputs = {**inputs, "logits_to_keep": columns}
            cells = (torch.arange(rows, device="cpu")[:, None] * width + columns).flatten()
        outputs = model(**inputs)
    cells, values = wanted if any(calls) else cells, _logits_in(outputs)
    compact = projected[-1] if projected and _is_cast_of(values, projected[-1]) else values
    if cells is None and values.shape[1] > width:  # Prompt tuning puts its own positions first.
        values = compact = values[:, -width:]
    made, asked = values.shape[:-1].numel(), rows * width if cells is None else len(cells)
    if made != asked:
        raise ValueError(f"This {type(core).__name__} was asked for the logits of {asked} tokens, but gave {made}.")
    terms = terms if cells is None else terms.among(cells)
    return Logits(values.flatten(0, -2), terms, compact.detach().flatten(0, -2), outputs)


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
