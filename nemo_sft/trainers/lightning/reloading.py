"""What a checkpoint records of its module, so that it loads without arguments and never into other adapters."""

import inspect
import os
import re
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Integral, Real
from typing import Any, NoReturn, Self

import torch
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.modeling.models import load_model, train_rows_as_saved
from nemo_sft.modeling.towers import are_of_text_alone, optimised_parameters
from nemo_sft.trainers.tower import TowerSetting

# Not Lightning's "hyper_parameters": given a ckpt_path, LightningCLI would put those in place of the YAML's settings.
_RECORD = "nemo_sft_module"
_VERSION = 1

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


class ReloadableModule(LightningModule):
    """The part of `SFTModule` that saves its arguments in a checkpoint, and checks them on loading."""

    model: nn.Module
    _tower: TowerSetting

    def _remember(self, *, optimizer: Any, **arguments: Any) -> None:
        """Keep the constructor's arguments for checkpoints, except objects such as a loaded model."""
        self._arguments, self._given_optimizer = _plain_items(arguments), optimizer

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        *more: Any,
        **kwargs: Any,
    ) -> Self:
        """As Lightning's, with the saved arguments as defaults: `SFTModule.load_from_checkpoint("last.ckpt")`."""
        if hparams_file is None and (accepted := _arguments_to_fill(cls, kwargs)):
            checkpoint = _peek(checkpoint_path, more, kwargs)
            # A subclass that saves hyperparameters of its own has the last word on those.
            given = {**checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}), **kwargs}
            kwargs = _saved_arguments(_record_in(checkpoint), given, accepted) | kwargs
        return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, strict, *more, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning's tuner, for one, changes `lr` after construction.
        changed = _plain_items({name: vars(self)[name] for name in self._arguments if name in vars(self)})
        checkpoint[_RECORD] = {
            "version": _VERSION,
            "arguments": self._arguments | changed,
            "optimizer": self._optimizer_record(),
            "adapters": _adapters_of(self.model),
            "vocab_size": _vocab_size(self.model),
            "tower_without_adapters": self._tower.removed_adapters,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = _record_in(checkpoint)
        self._take_architecture_of(checkpoint.get("state_dict") or {})
        if not self._is_wrapped:
            if record and record.get("tower_without_adapters"):
                self._tower.remove_adapters(self.model)
            train_rows_as_saved(self.model, record["adapters"] if record else {})
        if record is not None:
            _require_same_adapters(record["adapters"], self.model)
            self._resize_embeddings(record["vocab_size"])
        elif checkpoint.get("state_dict") and not self._is_wrapped:
            _require_same_lora_weights(checkpoint["state_dict"], self)

    def _take_architecture_of(self, weights: Mapping[str, Tensor]) -> None:
        """A run that began on a multimodal checkpoint's language model alone goes on with that."""
        names = [name.removeprefix("model.") for name in weights if name.startswith("model.")]
        if not are_of_text_alone(names, self.model):
            return
        if "model" not in self._arguments or self._is_wrapped:
            raise OptionError(
                "The checkpoint is of the language model alone, and this model has its towers too. Load the model "
                "with AutoModelForCausalLM, and pass that as model=."
            )
        network = load_model(self._arguments["model"], text_alone=True)
        self.model = _concrete_class(type(self))(**self._arguments | {"model": network}).model

    @property
    def _is_wrapped(self) -> bool:
        return self._trainer is not None and self._trainer.strategy.restore_checkpoint_after_setup

    def _resize_embeddings(self, saved: int | None) -> None:
        current = _vocab_size(self.model)
        if saved is None or current in (None, saved):
            return
        refusal = OptionError(
            f"The checkpoint's model has embeddings for {saved:,} tokens, and this one for {current:,}. If it is the "
            f"same model, load it yourself, call its resize_token_embeddings({saved}), and pass it as model=."
        )
        if "model" not in self._arguments or self._is_wrapped:
            raise refusal
        try:
            self.model.resize_token_embeddings(saved, mean_resizing=False)  # type: ignore[operator]
        except TypeError as error:  # An adapter has wrapped the embeddings.
            raise refusal from error

    def _optimizer_record(self) -> dict[str, Any] | None:
        """How to make the optimiser again, or None for the default. Only torch's own classes are named."""
        if (given := self._given_optimizer) is None:
            return None
        if isinstance(given, type):
            return {"name": given.__name__} if _torch_optimizer(given.__name__) is given else {}
        # A function is known by what it made, if one call of a class makes the same.
        made = self._trainer.optimizers if self._trainer else []
        trainable = len(optimised_parameters(self))
        if [len(group["params"]) for each in made for group in each.param_groups] != [trainable]:
            return {}
        kind = type(made[0])
        settings = {key: value for key, value in made[0].defaults.items() if key in inspect.signature(kind).parameters}
        saved = _plain_items(settings)
        is_whole = _torch_optimizer(kind.__name__) is kind and saved.keys() == settings.keys()
        return {"name": kind.__name__, "settings": saved} if is_whole else {}


def _concrete_class(cls: type) -> type:
    """`SFTModule`, which this file cannot import."""
    return next(each for each in cls.__mro__ if ReloadableModule in each.__bases__)


def _arguments_to_fill(cls: type, given: Mapping[str, Any]) -> set[str]:
    """A subclass with a constructor of its own may fix any argument, so it is helped only where it lacks a model."""
    base = _concrete_class(cls)
    names = set(inspect.signature(base).parameters)
    if inspect.getattr_static(cls, "__init__") is inspect.getattr_static(base, "__init__"):
        return names
    own = inspect.signature(cls).parameters
    kinds = {parameter.kind for parameter in own.values()}
    passes_keywords = inspect.Parameter.VAR_KEYWORD in kinds
    if "model" in own:
        needs_model = own["model"].default is inspect.Parameter.empty
    else:
        needs_model = passes_keywords and inspect.Parameter.VAR_POSITIONAL in kinds
    if "model" in given or not needs_model:
        return set()
    return names if passes_keywords else names & own.keys()


def _peek(path: Any, positional: tuple[Any, ...], keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """The checkpoint without its tensors' values, opened with the caller's `weights_only`."""
    start = path.tell() if hasattr(path, "seek") else None
    trust = {
        key: keywords[key] for key in keywords.keys() & {"weights_only"} & inspect.signature(_load).parameters.keys()
    }
    checkpoint = _load(path, "meta", *positional, **trust)
    if start is not None:
        path.seek(start)
    return checkpoint


def _record_in(checkpoint: Mapping[str, Any]) -> Mapping[str, Any] | None:
    record = checkpoint.get(_RECORD)
    if record is not None and record["version"] > _VERSION:
        raise SFTDataError("This checkpoint was written by a later release of nemo_sft. Upgrade to load it.")
    return record


def _saved_arguments(record: Mapping[str, Any] | None, given: Mapping[str, Any], accepted: set[str]) -> dict[str, Any]:
    wanted = accepted - given.keys()
    saved = {name: value for name, value in (record["arguments"] if record else {}).items() if name in wanted}
    if "model" in wanted - saved.keys():
        why = "its model was given as an object" if record else "it holds no arguments, so pass any lora= again too"
        raise OptionError(
            f"This checkpoint does not name its model: {why}. Call load_from_checkpoint(path, model=...) with a "
            "model built as that one was, or with its name or folder. The weights come from the checkpoint."
        )
    if hasattr(given.get("model"), "peft_config"):
        saved.pop("lora", None)
    if record and record["optimizer"] is not None and "optimizer" in wanted:
        if kind := _torch_optimizer(record["optimizer"].get("name", "")):
            settings = record["optimizer"].get("settings")
            saved["optimizer"] = kind if settings is None else partial(kind, **settings)
        else:
            saved["optimizer"] = _unrecorded_optimizer
    return saved


def _unrecorded_optimizer(parameters: object) -> NoReturn:
    """Stops only a module that trains on. One that is loaded to evaluate or to save needs no optimiser."""
    raise OptionError(
        "The checkpoint could not record how its optimiser was made. To train on, pass optimizer= to "
        "load_from_checkpoint; optimizer=None gives AdamW."
    )


def _torch_optimizer(name: str) -> type | None:
    kind = getattr(torch.optim, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) else None


def _vocab_size(model: nn.Module) -> int | None:
    """The size in the model's configuration, since a sharded embedding has another shape."""
    text_config = getattr(getattr(model, "config", None), "get_text_config", None)
    size = getattr(text_config(), "vocab_size", None) if text_config else None
    return None if size is None else int(size)


def _adapters_of(model: nn.Module) -> Adapters:
    targets = _targets(name for name, _ in model.named_modules())
    return {
        name: _plain_items({key: value for key, value in vars(config).items() if key not in _NOT_COMPARED}) | targets
        for name, config in getattr(model, "peft_config", {}).items()
    }


def _require_same_adapters(saved: Adapters, model: nn.Module) -> None:
    current = _adapters_of(model)
    if saved.keys() != current.keys():
        _refuse_adapters([f"it has {_adapters_summary(saved)}, and this module has {_adapters_summary(current)}"])
    for name, settings in saved.items():
        # A setting that only one release of PEFT knows is not compared.
        _refuse_adapters(_differences(settings, current[name]))


def _require_same_lora_weights(saved: Mapping[str, Tensor], model: nn.Module) -> None:
    """For a checkpoint that records no settings. Its weights show the rank and the targets, but not alpha."""
    theirs, ours = _settings_shown_by(saved), _settings_shown_by(model.state_dict())
    if bool(theirs) != bool(ours):
        has = [_adapters_summary({"default": shown} if shown else {}) for shown in (theirs, ours)]
        _refuse_adapters([f"it has {has[0]}, and this module has {has[1]}"])
    _refuse_adapters(_differences(theirs, ours))


def _settings_shown_by(weights: Mapping[str, Tensor]) -> dict[str, Any]:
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


def _adapters_summary(adapters: Adapters) -> str:
    if list(adapters) != ["default"]:
        return f"the adapters {list(adapters)}" if adapters else "lora=None"
    main = {key: value for key, value in adapters["default"].items() if key in ("r", "lora_alpha", "target_modules")}
    return f"lora={main}"


def _refuse_adapters(differences: list[str]) -> None:
    if differences:
        raise OptionError(
            f"The checkpoint was trained with other LoRA settings: {'; '.join(differences)}. Use the checkpoint's. "
            "To go on with others, load it as it is, save its model with any adapters merged, and train that."
        )


def _plain(value: Any) -> Any:
    """A copy in the types that `torch.load(..., weights_only=True)` opens. Raises TypeError if there is none."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, list | Set):
        return [_plain(item) for item in (sorted(value) if isinstance(value, Set) else value)]
    raise TypeError(f"{type(value).__name__} is not a plain value.")


def _plain_items(values: Mapping[str, Any]) -> dict[str, Any]:
    """The items that have a plain form, in that form."""
    kept = {}
    for name, value in values.items():
        with suppress(TypeError):
            kept[name] = _plain(value)
    return kept
