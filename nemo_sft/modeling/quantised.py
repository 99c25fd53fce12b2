"""Quantised models: which can be trained, and their layers in floating point."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.towers import has_towers, media_parts

# Formats for serving, in which no weight can be trained, and the configurations that load them as floats.
_DEQUANTISERS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_BITSANDBYTES = ("Params4bit", "Int8Params")
_MARKS = ("hf_quantizer", "quantization_method", "is_quantized", "is_loaded_in_4bit", "is_loaded_in_8bit")
# A layer of another library is read by giving it this many rows of the identity at a time.
_ROWS = 1024


def dequantising_config(name: object, config: Mapping[str, Any]) -> Any:
    """The `quantization_config` that loads a checkpoint stored in FP8 or MXFP4 as floats. None for any other."""
    if (method := (config.get("quantization_config") or {}).get("quant_method")) not in _DEQUANTISERS:
        return None
    settings = getattr(transformers, _DEQUANTISERS[method])(dequantize=True)
    if not getattr(settings, "dequantize", False):
        raise OptionError(
            f"{name} is stored in {method.upper()}, which cannot be trained, and transformers "
            f"{transformers.__version__} cannot dequantise it. Install transformers 5, or name an unquantised model."
        )
    return settings


def sparing_towers(quantization_config: Any, skeleton: Any) -> Any:
    """bitsandbytes' settings, such that they leave the towers as they are. `skeleton` is the model with no weights."""
    if getattr(quantization_config, "llm_int8_skip_modules", ()) is not None or not has_towers(skeleton):
        return quantization_config
    layers = {name.rpartition(".")[0] for part in media_parts(skeleton) for name in part}
    # A list replaces the default, which is the head.
    head = skeleton.get_output_embeddings()
    spared = copy.deepcopy(quantization_config)
    spared.llm_int8_skip_modules = [
        name
        for name, module in skeleton.named_modules()
        if module is head or (name in layers and isinstance(module, nn.Linear))
    ]
    return spared


def require_trainable(model: Any) -> None:
    """Refuse a quantised model that no gradient passes through, or of which only norms and embeddings would learn."""
    quantiser = getattr(model, "hf_quantizer", None)
    if quantiser is None or getattr(quantiser, "is_qat_trainable", False) or not _quantised_layers(model):
        return
    method = quantiser.quantization_config.quant_method
    if not quantiser.is_trainable:
        raise OptionError(
            f"This model is quantised with {getattr(method, 'value', method)}, which cannot be trained. Give the name "
            "of its unquantised release; the name of one stored in FP8 or MXFP4 serves too."
        )
    if not hasattr(model, "peft_config"):
        raise OptionError("Quantised weights cannot be trained. Add LoRA adapters, or load the model unquantised.")


def why_not_dequantisable(model: nn.Module) -> str | None:
    other = [name for name, layer in _quantised_layers(model).items() if _width(layer) is None]
    return f"{other[0]} is quantised and is no linear layer" if other else None


def dequantised_layers(model: nn.Module, dtype: torch.dtype) -> dict[int, nn.Linear]:
    """A plain layer on the host for each quantised one, by the latter's `id`. Each is read on its own device."""
    plain = {}
    for layer in _quantised_layers(model).values():
        weight, bias = _weight_of(layer, dtype), getattr(layer, "bias", None)
        plain[id(layer)] = linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        linear.weight = nn.Parameter(weight.to("cpu", dtype).contiguous(), requires_grad=False)
        if bias is not None:
            linear.bias = nn.Parameter(bias.detach().to("cpu", dtype, copy=True), requires_grad=False)
    return plain


def forget_quantisation(model: Any) -> None:
    """Remove what says that a model is quantised, once its layers no longer are."""
    for module in model.modules():
        # The conversions that unpacked the checkpoint would be run backwards on saving.
        for name in (*_MARKS, "_weight_conversions"):
            vars(module).pop(name, None)
        if isinstance(module, transformers.PreTrainedModel):
            for name in ("quantization_config", "_pre_quantization_dtype"):
                vars(module.config).pop(name, None)


@contextmanager
def tokens_rounded_apart(model: nn.Module) -> Iterator[None]:
    """LLM.int8 chooses its outlier columns over a whole batch. In a trial, that rounding would pass for a leak."""
    states = (vars(module).get("state") for module in model.modules())
    with ExitStack() as restore:
        for state in states:
            if state is not None and (threshold := getattr(state, "threshold", 0)):
                restore.callback(setattr, state, "threshold", threshold)
                state.threshold = 0.0
        yield


def is_quantised(weight: Tensor) -> bool:
    kind = type(weight)
    packed = not weight.is_floating_point() or weight.element_size() == 1
    return packed or kind.__name__ in _BITSANDBYTES or kind.__module__.startswith("torchao.")


def _quantised_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Some libraries keep a linear layer's weights as buffers. Other modules' whole-number buffers are no weights."""
    return {
        name: module
        for name, module in model.named_modules()
        if any(is_quantised(weight) and weight.ndim > 1 for weight in module.parameters(recurse=False))
        or (_width(module) and "weight" not in module._parameters and _has_packed_buffers(module))
    }


def _has_packed_buffers(module: nn.Module) -> bool:
    return any(map(is_quantised, module.buffers(recurse=False)))


def _width(layer: nn.Module) -> int | None:
    return getattr(layer, "in_features", None) or getattr(layer, "infeatures", None)


def _weight_of(layer: Any, dtype: torch.dtype) -> Tensor:
    if type(getattr(layer, "weight", None)).__name__ in _BITSANDBYTES:
        from peft.utils.integrations import dequantize_bnb_weight

        layer.state_dict()  # This undoes the repacking for a CPU's kernel, which evaluation may have left.
        return dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    device = next(iter([*layer.parameters(), *layer.buffers()])).device
    identity = torch.eye(_width(layer) or 0, dtype=dtype, device=device)
    bias = layer(torch.zeros_like(identity[:1])).float()
    return torch.cat([(layer(rows).float() - bias).cpu() for rows in identity.split(_ROWS)]).T
