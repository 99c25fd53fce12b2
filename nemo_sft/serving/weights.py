"""Writing a model's weights: whole, as an adapter, or merged; from one rank, wherever the others hold theirs."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nemo_sft.core.errors import OptionError


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP, ZeRO-3 or tensor parallelism has left this rank only a part of the weights."""
    marks = ("ds_id", "_fsdp_flattened", "_is_flat_param", "device_mesh")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def gathered_state(root: nn.Module, *, keep: bool) -> dict[str, Tensor]:
    """A sharded module's whole weights on the host, for the one rank that is to `keep` them. Every rank must call."""
    if not any(hasattr(weight, "ds_id") for weight in root.parameters()):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        # Told to offload from the host to the host, FSDP1 hands out memory that it has freed.
        on_host = getattr(root, "compute_device", None) == torch.device("cpu")
        options = StateDictOptions(full_state_dict=True, cpu_offload=not on_host)
        return get_model_state_dict(root, options=options)  # type: ignore[return-value]
    import deepspeed

    copies: dict[int, Tensor] = {}
    for weight in root.parameters():
        with deepspeed.zero.GatheredParameters([weight]):
            if keep:
                copies[id(weight)] = weight.detach().to("cpu", copy=True)
    # By identity, so that tied weights stay one tensor.
    held = root.state_dict(keep_vars=True) if keep else {}
    return {name: copies.get(id(value), value) for name, value in held.items()}


def require_mergeable(model: nn.Module) -> None:
    if is_sharded(model):
        raise OptionError(
            "merge=True needs the whole model in one process, and this one is sharded. Save the adapter, then run "
            "SFTModule(AutoPeftModelForCausalLM.from_pretrained(adapter)).save_pretrained(folder, tokenizer=adapter, "
            "merge=True)."
        )


def require_one_kind(folder: Path, model: nn.Module, *, merge: bool) -> None:
    """transformers puts a folder's adapter on the whole model that lies beside it."""
    if merge or not hasattr(model, "peft_config"):
        if (folder / "adapter_config.json").exists():
            raise OptionError(
                f"{folder} holds an adapter, which transformers would apply to the {'merged ' if merge else ''}model "
                f"{'a second time' if merge else 'too'}. Save the model to another folder."
            )
    elif (folder / "config.json").exists() and folder.resolve() != Path(getattr(model, "name_or_path", "")).resolve():
        raise OptionError(
            f"{folder} holds a whole model, on which transformers would put this adapter in place of its base model. "
            "Save the adapter to another folder."
        )


def merged(model: Any) -> Any:
    """A copy on the host with the adapters merged in, so that the model itself can train on."""
    copies = {
        id(weight): nn.Parameter(weight.detach().to("cpu", copy=True), requires_grad=False)
        for weight in model.parameters()
        if type(weight) is nn.Parameter  # Quantised weights copy themselves.
    }
    with torch.no_grad():
        return copy.deepcopy(model, copies).merge_and_unload()


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "merge_and_unload")


def without_wrappers(model: nn.Module) -> Any:
    """The model inside FSDP and torch.compile, with any adapters."""
    inner = next(filter(None, map(model._modules.get, ("_fsdp_wrapped_module", "_orig_mod"))), None)
    return model if inner is None else without_wrappers(inner)
