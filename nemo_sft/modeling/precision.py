"""The precision in which a named model computes and keeps its frozen weights, and the shapes that suit a GPU."""

from typing import Any, NamedTuple

import torch
from torch import nn


class Precision(NamedTuple):
    """Weights that are trained are always float32: in half precision, small updates round to nothing."""

    # As Accelerate names it: "no", "bf16" or "fp16".
    mixed: str
    # The type of the base model's weights under adapters.
    frozen: torch.dtype
    # Whether the run leaves a GPU's half precision unused, perhaps only because that is the framework's default.
    is_slow: bool


def choose_precision(asked: str | None, capability: int | None, *, stored_in_bf16: bool, sharded: bool) -> Precision:
    """Decide for a model given by name.

    Args:
        asked: The framework's setting, or None where there is none. Its default of "no" cannot be told from a choice.
        capability: The GPU's major compute capability, or None on any other device.
        stored_in_bf16: Whether frozen weights lose nothing in bfloat16.
        sharded: Whether FSDP or DeepSpeed runs the model. Both cast weights themselves, and want them of one type.
    """
    has_bf16 = capability is not None and capability >= 8
    mixed = asked or ("bf16" if has_bf16 else "no")
    narrow = has_bf16 and mixed == "bf16" and stored_in_bf16 and not sharded
    return Precision(mixed, torch.bfloat16 if narrow else torch.float32, has_bf16 and mixed == "no" and not sharded)


def slow_precision_warning(setting: str) -> str:
    return (
        f"The model will train in float32, which is several times slower on this GPU than mixed precision. Set "
        f"{setting}. To keep float32 without this warning, pass a loaded model in place of its name."
    )


def capability_of(device: torch.device | None) -> int | None:
    """The major compute capability of a GPU, or None. With no device, that of the GPU which a trainer would take."""
    is_gpu = torch.cuda.is_available() if device is None else device.type == "cuda"
    return torch.cuda.get_device_capability(device)[0] if is_gpu else None


def trains_only_adapters(peft_config: Any) -> bool:
    """Whether all of the base model stays frozen. PEFT trains biases and whole modules in the type that they have."""
    whole = getattr(peft_config, "modules_to_save", None) or getattr(peft_config, "bias", "none") != "none"
    return hasattr(peft_config, "r") and not whole


def frozen_weights(model: nn.Module) -> list[nn.Parameter]:
    """The floating-point weights under a model's adapters, if nothing else is trained."""
    configs = getattr(model, "peft_config", {})
    if not (configs and all(map(trains_only_adapters, configs.values()))):
        return []
    base = [weight for name, weight in model.named_parameters() if configs.keys().isdisjoint(name.split("."))]
    plain = [weight for weight in base if type(weight) is nn.Parameter and weight.is_floating_point()]
    return [] if any(weight.requires_grad for weight in plain) else plain


def fit_in_bf16(weights: list[nn.Parameter]) -> bool:
    return all(torch.equal(weight.detach().bfloat16().to(weight.dtype), weight) for weight in weights)


def auto_padding(capability: int | None, attention: str | None, pack_width: int | None) -> int | None:
    """What `pad_to_multiple_of="auto"` means, as in TRL: 128 where cuDNN serves sdpa, and plans for each new shape.

    `pack_width` is None for padded rows, and 0 for packs as wide as the longest example. Such packs, and those of a
    width that is no multiple, keep the one width that they have.
    """
    plans = capability in (9, 10) and attention == "sdpa"
    return 128 if plans and (pack_width is None or (pack_width and pack_width % 128 == 0)) else None
