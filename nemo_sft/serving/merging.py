"""A whole model in floating point, made of a model and its adapters."""

import copy
from typing import Any

import torch
from torch import nn

from nemo_sft.modeling.quantised import dequantised_layers, forget_quantisation, is_quantised, why_not_dequantisable


def merging_problem(model: nn.Module) -> str | None:
    """Why a quantised model's adapters can never be merged, or None. The trainers say so before they train."""
    if (reason := why_not_dequantisable(model)) is None:
        return None
    return (
        f"This model cannot be saved with merge=True, because {reason}. Save the adapter alone, and serve it on this "
        "base model or merge it into an unquantised one; or train the unquantised model."
    )


def merged(model: Any) -> Any:
    """A copy of the model on the host with its adapters merged in, so that the model itself can train on.

    Quantised weights are merged as the floats on which the adapters were trained, and the sum is not rounded again.
    This is tested with bitsandbytes on a CPU, and with no other library.
    """
    with torch.no_grad():
        dtype = next(weight.dtype for weight in model.parameters() if not is_quantised(weight))
        layers = dequantised_layers(model, dtype)
        copies: dict[int, Any] = {
            id(weight): nn.Parameter(weight.detach().to("cpu", copy=True), requires_grad=False)
            for weight in model.parameters()
            if not is_quantised(weight)
        }
        copies |= {id(buffer): buffer.to("cpu", copy=True) for buffer in model.buffers()}
        on_host = copy.deepcopy(model, copies | layers)
        return (_adapted_again(on_host) if layers else on_host).merge_and_unload()


def _adapted_again(model: Any) -> Any:
    """The same adapters, of the kind for plain layers. The kind for quantised layers would round the sum again."""
    import peft

    names = model.active_adapters
    states = [peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False) for name in names]
    configs = [model.peft_config[name] for name in names]
    for config in configs:
        if hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # Some other beginnings change the base weights.
    plain = model.unload()
    forget_quantisation(plain)
    with torch.random.fork_rng(devices=[]):  # Training may go on.
        again = peft.get_peft_model(plain, configs[0], names[0])
        for name, config in zip(names[1:], configs[1:], strict=True):
            again.add_adapter(name, config)
    for name, state in zip(names, states, strict=True):
        peft.set_peft_model_state_dict(again, state, name)
    again.base_model.set_adapter(names)
    return again
