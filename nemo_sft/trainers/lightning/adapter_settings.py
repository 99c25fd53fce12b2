"""A model's LoRA settings as plain values, and the refusal of a checkpoint that was trained with others."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from nemo_sft.core.errors import OptionError
from nemo_sft.trainers.lightning.plain_values import plain_items

# These say where adapters came from or how they began, not what they compute.
_NOT_COMPARED = {
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "init_lora_weights",
    "peft_version",
    "revision",
    "runtime_config",
    "task_type",
}
_ADAPTED_MODULE = re.compile(r"(.+?)(?:\._fsdp_wrapped_module)?\.lora_(?:embedding_)?A(?:\.|$)")

# By the adapter's name. Empty for a model without adapters.
Adapters = dict[str, dict[str, Any]]


def adapters_of(model: nn.Module) -> Adapters:
    targets = _targets(name for name, _ in model.named_modules())
    return {
        name: plain_items({key: value for key, value in vars(config).items() if key not in _NOT_COMPARED}) | targets
        for name, config in getattr(model, "peft_config", {}).items()
    }


def require_same_adapters(saved: Adapters, model: nn.Module) -> None:
    current = adapters_of(model)
    if saved.keys() != current.keys():
        _refuse([f"it has {_summary(saved)}, and this module has {_summary(current)}"])
    for name, settings in saved.items():
        # A setting that only one release of PEFT knows is not compared.
        _refuse(_differences(settings, current[name]))


def require_same_lora_weights(saved: Mapping[str, Tensor], model: nn.Module) -> None:
    """For a checkpoint that records no settings. Its weights show the rank and the targets, but not alpha."""
    theirs, ours = _shown_by(saved), _shown_by(model.state_dict())
    if bool(theirs) != bool(ours):
        has = [_summary({"default": shown} if shown else {}) for shown in (theirs, ours)]
        _refuse([f"it has {has[0]}, and this module has {has[1]}"])
    _refuse(_differences(theirs, ours))


def _shown_by(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    ranks = sorted({len(weight) for name, weight in weights.items() if _ADAPTED_MODULE.match(name)})
    return {"r": ranks[0] if len(ranks) == 1 else ranks} | _targets(weights) if ranks else {}


def _targets(names: Iterable[str]) -> dict[str, Any]:
    """The modules that did get adapters, since a list, a pattern and "all-linear" may mean the same ones."""
    adapted = {found[1] for name in names if (found := _ADAPTED_MODULE.match(name))}
    kinds = sorted({name.rpartition(".")[2] for name in adapted})
    return {"target_modules": kinds, "the number of adapted modules": len(adapted)} if adapted else {}


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} is {value!r} there and {current[key]!r} here"
        for key, value in saved.items()
        if key in current and _comparable(value) != _comparable(current[key])
    ]


def _comparable(value: Any) -> Any:
    return sorted(value, key=repr) if isinstance(value, list) and value else value or None


def _summary(adapters: Adapters) -> str:
    if list(adapters) != ["default"]:
        return f"the adapters {list(adapters)}" if adapters else "lora=None"
    main = {key: value for key, value in adapters["default"].items() if key in ("r", "lora_alpha", "target_modules")}
    return f"lora={main}"


def _refuse(differences: list[str]) -> None:
    if differences:
        raise OptionError(
            f"The checkpoint was trained with other LoRA settings: {'; '.join(differences)}. Use the checkpoint's. "
            "To go on with others, load it as it is, save its model with any adapters merged, and train that."
        )
