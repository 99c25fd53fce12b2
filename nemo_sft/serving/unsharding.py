"""Merging the adapters of a model that FSDP or ZeRO-3 has sharded."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def merged_from(model: nn.Module, state: dict[str, Tensor]) -> Any:
    """A whole model on the host, with its adapters merged in. `state` is the gathered weights, and is emptied.

    It runs on one rank, and leaves `model` as it is. A deep copy would take the engine along, and a model that is built
    anew would make PEFT wait for the other ranks. So the modules are copied one by one, without their hooks.
    """
    names = defaultdict(list)
    for name in state:
        owner, _, leaf = name.rpartition(".")
        names[owner].append(leaf)
    # By the id of the original, so that what is tied or shared stays so.
    copies: dict[int, Any] = {}

    def whole(module: Any, path: str) -> nn.Module:
        while inner := next((name for name in _WRAPPED if name in module._modules), None):
            module = module._modules[inner]
        if id(module) in copies:
            return copies[id(module)]
        copies[id(module)] = made = _bare_copy(module)
        for leaf in names[path]:
            value = state.pop(f"{path}.{leaf}".removeprefix("."))
            if leaf in module._buffers:
                made._buffers[leaf] = value.to("cpu", copy=True)
                continue
            weight = nn.Parameter(value.to("cpu", copy=True), requires_grad=False)
            original = module._parameters.get(leaf)
            # FSDP1 may have left a view of its flat weights under this name.
            vars(made).pop(leaf, None)
            made._parameters[leaf] = weight if original is None else copies.setdefault(id(original), weight)
        for name, child in module._modules.items():
            made._modules[name] = None if child is None else whole(child, f"{path}.{name}".removeprefix("."))
        return made

    with torch.no_grad():
        return whole(model, "").merge_and_unload()  # type: ignore[operator]


def _bare_copy(module: nn.Module) -> Any:
    """A module's settings, without its weights, children and hooks."""
    # FSDP2 gives a module a subclass of its own.
    made: Any = object.__new__(next(kind for kind in type(module).__mro__ if not hasattr(kind, "reshard")))
    nn.Module.__init__(made)
    for name, value in vars(module).items():
        if name not in vars(made):
            vars(made)[name] = copy.copy(value) if isinstance(value, list | dict | set | PretrainedConfig) else value
    made._parameters = {name: None for name, weight in module._parameters.items() if weight is None}
    made._buffers, made._non_persistent_buffers_set = dict(module._buffers), set(module._non_persistent_buffers_set)
    return made
