"""Runs a model so that its output layer sees only the cells that have a target."""

import inspect
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView
from nemo_sft.modeling.terms import LossTerms
from nemo_sft.modeling.transfer import send

# Whatever a user's model returns: logits, or an object that has them.
ModelOutputs = Any


class Logits(NamedTuple):
    # One row a cell.
    values: Tensor
    # The terms that were asked for, with rows of `values` as their cells.
    terms: LossTerms
    # The same numbers in less memory, where `values` is only an upcast of them.
    compact: Tensor
    outputs: ModelOutputs


def core_model(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of DDP, FSDP, torch.compile and PEFT, which pass keyword arguments through."""
    for wrapped in ("module", "_fsdp_wrapped_module", "_orig_mod"):
        if (inner := model._modules.get(wrapped)) is not None:
            return core_model(inner)
    peft: Any = model
    if hasattr(peft, "get_base_model") and not peft.active_peft_config.is_prompt_learning:
        return core_model(peft.get_base_model())
    return model


def text_config(model: nn.Module | None) -> object:
    """The configuration of a model's text part, or None."""
    config = getattr(model, "config", None)
    return getattr(config, "get_text_config", lambda: config)()


def compute_logits(model: nn.Module, inputs: BatchView, terms: LossTerms, *, every_cell: bool = False) -> Logits:
    """Logits for at least the cells that have a term."""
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
    return Logits(values.flatten(0, -2), terms, compact.detach().flatten(0, -2), outputs)


def _cells_of(terms: LossTerms) -> Tensor:
    """Each once. The output layer needs some input, even from a batch with no terms."""
    return terms.cells.unique_consecutive() if len(terms) else terms.cells.new_zeros(1)


def _is_compiled(model: nn.Module) -> bool:
    wrappers = [model, *model.children(), core_model(model)]
    return _called_by_compiled_code() or any(
        "_orig_mod" in each._modules or each._compiled_call_impl is not None for each in wrappers
    )


def _called_by_compiled_code() -> bool:
    """A function of its own, because the compiler takes up each call even after giving up on its caller."""
    return torch.compiler.is_compiling()


def _is_cast_of(values: Tensor, source: object) -> bool:
    """Accelerate's mixed precision, and some models, hand back the output layer's result as float32."""
    step = values.grad_fn
    return (
        step is not None
        and isinstance(source, Tensor)
        and step.name() == "ToCopyBackward0"
        and step.next_functions[0][0] is source.grad_fn
        and source.device == values.device
        and source.element_size() < values.element_size()
    )
