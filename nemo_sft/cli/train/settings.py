"""A run's settings: one flat mapping of plain values, from a YAML file and from flags.

The names and types are read from the option table, `PackedTrainer`, `TrainingArguments` and `LoraConfig`.
"""

import difflib
import glob
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_type_hints

import accelerate
from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, TypeAdapter, ValidationError
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig, TrainingArguments
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION
from transformers.trainer_pt_utils import AcceleratorConfig

from nemo_sft.cli.flags import flag_of
from nemo_sft.cli.train import yaml_file
from nemo_sft.cli.train.yaml_file import Bare, as_text, guessed
from nemo_sft.core.errors import OptionError, import_extra
from nemo_sft.core.options import TYPES, local_path
from nemo_sft.encoding.tasks.bridge import PromptCompletionSFTPreprocessingConfig
from nemo_sft.sources.urls import shown_name
from nemo_sft.trainers.huggingface.trainer import PackedTrainer

Settings = dict[str, Any]

_OWN: dict[str, Any] = {
    "model": str,
    "output": str,
    "tokenizer": str | None,
    "val_split": str | None,
    "weights": list[PositiveFloat] | dict[str, PositiveFloat] | None,
    "mix_by": Literal["examples", "tokens"],
    "mix_size": PositiveInt | None,
    "lora": bool | dict[str, Any] | None,
    "merge": bool,
    "longest_example": PositiveInt | None,
    "save_minutes": PositiveFloat | None,
    "trust_remote_code": bool,
    "hub_token": str | None,
    "model_init_kwargs": dict[str, Any] | None,
    "quantization_config": dict[str, Any] | None,
}
_OPTIONS = TYPES | {"transform": str | None, "preprocessing": dict[str, Any] | None}
_SOURCE = _OPTIONS | {"source": str | list[str], "weight": PositiveFloat | None}
TRAINER_ARGUMENTS = {
    name: get_type_hints(PackedTrainer.__init__)[name]
    for name, parameter in inspect.signature(PackedTrainer.__init__).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name not in (*_OWN, *TYPES, "peft_config", "formatting_func")
}
# Other names of a setting. The last three are those of some releases of transformers.
_SAME = {
    "output_dir": "output",
    "ray_address": "ray",
    "warmup_ratio": "warmup_steps",
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
}
TRAINING_ARGUMENTS: dict[str, Any] = {
    field.name: field.type for field in fields(TrainingArguments) if field.init and field.name not in (*_OWN, *_SAME)
} | {
    # TrainingArguments leaves these unchecked.
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), PositiveInt),
    **dict.fromkeys(("learning_rate", "weight_decay", "warmup_steps"), NonNegativeFloat),
    "gradient_accumulation_steps": PositiveInt,
    "num_train_epochs": PositiveFloat,
    "max_steps": PositiveInt | Literal[-1],
    "seed": Annotated[int, Field(ge=0, lt=2**32)],
    "fsdp": bool | str | None,  # transformers takes True, which its annotation leaves out.
    "parallelism_config": dict[str, Any] | None,
}
_TYPES = _OWN | _OPTIONS | TRAINER_ARGUMENTS | TRAINING_ARGUMENTS | {"data": Any, "val": Any}
_RESUMES = "The same command resumes its run, from whole checkpoints and at the same place in the data"
_REFUSED = {
    **dict.fromkeys(("resume_from_checkpoint", "save_only_model", "ignore_data_skip"), _RESUMES),
    "overwrite_output_dir": "A run's folder is never overwritten",
    "save_on_each_node": "All nodes must share the output folder",
    "do_predict": "The command predicts nothing",
    **{name: "Upload the finished folder with `hf upload NAME FOLDER`" for name in TRAINING_ARGUMENTS if "hub" in name},
}
# What TRL and Axolotl call some settings.
_CALLED_HERE = {
    **dict.fromkeys(("model_name_or_path", "base_model"), "model"),
    **dict.fromkeys(("dataset_name", "dataset", "datasets", "train"), "data"),
    **dict.fromkeys(("max_length", "max_seq_length", "sequence_len"), "seq_length"),
    **dict.fromkeys(("epochs", "num_epochs"), "num_train_epochs"),
    **dict.fromkeys(("batch_size", "micro_batch_size"), "per_device_train_batch_size"),
    **dict.fromkeys(("use_peft", "adapter"), "lora"),
    "lr": "learning_rate",
    "path": "source",
    "rank": "r",
    "lora_rank": "lora_r",
}
_PLACES = ("model", "tokenizer", "source", "chat_template", "image_root", "deepspeed", "fsdp_config")
_MOST_NAMES_LISTED = 20
_TOKENS = ("token", "hub_token", "proxies")


def flag_types() -> dict[str, Any]:
    """Every name that the top of a file, or a flag, may have."""
    return _TYPES | {other: _TYPES[name] for other, name in _SAME.items()} | _lora_flags()


def is_switch(kind: Any) -> bool:
    return kind is bool or set(get_args(kind)) == {bool, type(None)}


def read_settings(config: str | None, flags: Mapping[str, Any]) -> Settings:
    """The file's settings, and the flags' over them. Local paths are made absolute."""
    settings: Settings = {}
    if config is not None:
        if not (path := local_path("--config", config)).is_file():
            raise OptionError(f"--config names {config!r}, and there is no such file.")
        settings = _Reader(f"{path}: ", str, path.parent).settings(yaml_file.read(path))
    typed = {name: value if name in TYPES else _flag_value(name, value) for name, value in flags.items()}
    given = _Reader("", flag_of, Path()).settings(typed)
    if isinstance(given.get("lora"), dict):
        given["lora"] = (settings.get("lora") or {}) | given["lora"]
    for name, replaced in (("val", "val_size"), ("val_size", "val"), ("num_train_epochs", "max_steps")):
        if name in given:
            settings.pop(replaced, None)
    settings = {name: value for name, value in (settings | given).items() if name != "lora" or value is not None}
    for name, wanted in (("data", "DATA"), ("model", "--model NAME"), ("output", "--output FOLDER")):
        if not settings.get(name):
            raise OptionError(f"Give {wanted}, or set `{name}` in the file of --config.")
    _require_known_keys(settings)
    return settings


def _flag_value(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.startswith(("{", "[")):
        return yaml_file.parse(value, flag_of(name))
    return [Bare(part) for part in value.split(",")] if name == "weights" else Bare(value)


class _Reader:
    """Checks the settings of a file or of the flags. `spell` writes a name as it was typed there."""

    def __init__(self, place: str, spell: Callable[[str], str], folder: Path) -> None:
        self._place, self._spell, self._folder = place, spell, folder

    def settings(self, typed: Mapping[str, Any]) -> Settings:
        settings: Settings = {}
        lora: Settings = {}
        names = [_SAME.get(name, name) for name in (key.replace("-", "_") for key in typed)]
        known = _TYPES | (_lora_flags() if any(name.startswith("lora_") for name in names) else {})
        require_known(names, known, self._place)
        for name, (key, value) in zip(names, typed.items(), strict=True):
            if name.startswith("lora_"):
                lora[name if name in _lora_types() else name.removeprefix("lora_")] = value
                continue
            if name in settings:
                raise OptionError(f"{self._place}{self._spell(name)} is set twice, once as {self._spell(key)}.")
            if name in ("data", "val"):
                settings[name] = self._sources(name, value)
            elif name == "lora" and isinstance(value, dict):
                settings[name] = self._lora(value)
            else:
                settings[name] = self._value(name, value, _TYPES[name])
            if settings[name] and (reason := _REFUSED.get(name)):
                raise OptionError(f"{self._place}{self._spell(name)} does not apply. {reason}. Leave it out.")
        if lora and settings.get("lora") is False:
            raise OptionError(f"{self._place}LoRA is turned off, but has settings. Leave out one or the other.")
        if lora or "lora" in settings:
            own = settings.get("lora", True)
            settings["lora"] = (
                {**own, **self._lora(lora)} if isinstance(own, dict) else self._lora(lora) if own else None
            )
        if "output" in settings:
            settings["output"] = os.path.abspath(local_path("--output", settings["output"]))
        return settings

    def _value(self, name: str, value: Any, kind: Any, within: str = "") -> Any:
        """A bare word is what it looks like if the type allows that, and otherwise text."""
        adapter = TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
        try:
            adapter.validate_python(checked := guessed(value), strict=True)
        except ValidationError as error:
            try:
                checked = adapter.dump_python(adapter.validate_python(as_text(value)), mode="json")
            except ValidationError:
                wanted = " or ".join(
                    dict.fromkeys(each["msg"].removeprefix("Input should be ") for each in error.errors())
                )
                label, shown = (
                    f"{within}.{name}" if within else self._spell(name),
                    without_secrets({name: as_text(value)}),
                )
                raise OptionError(f"{self._place}{label} must be {wanted}, not {shown.get(name, '***')!r}.") from None
        if name == "transform" and checked:
            file, colon, function = checked.rpartition(":")
            return (self._located(file) if file.endswith(".py") else file) + colon + function
        return self._located(checked) if name in _PLACES else checked

    def _located(self, name: Any) -> Any:
        """A path starts at the working folder or, if nothing is there, at the file's. Other text stays as it is."""
        if isinstance(name, list):
            return list(map(self._located, name))
        if isinstance(name, str) and name and "://" not in name and "{" not in name:
            for start in ("", self._folder):
                path = os.path.join(start, os.path.expanduser(name))
                if os.path.exists(path) or next(glob.iglob(path, recursive=True), None):
                    return os.path.abspath(path)
        return name

    def _sources(self, name: str, value: Any) -> Any:
        """A list of sources or a mapping from their names, each as `{"source": ..., **options}`."""
        if not guessed(value):
            return None
        if isinstance(value, dict) and not _is_one_source(value):
            return {key: self._source(f"{name}.{key}", entry) for key, entry in value.items()}
        return [self._source(name, entry) for entry in (value if isinstance(value, list) else [value])]

    def _source(self, within: str, entry: Any) -> Settings:
        entry = entry if isinstance(entry, dict) else {"source": entry}
        require_known(entry, _SOURCE, self._place, within)
        if not guessed(entry.get("source")):
            raise OptionError(f"{self._place}{within} needs a `source`: a file, folder, URL or hub name.")
        return {key: self._value(key, value, _SOURCE[key], within) for key, value in entry.items()}

    def _lora(self, typed: Mapping[str, Any]) -> Settings:
        lora = {}
        for key, value in typed.items():
            name = f"lora_{key}" if key in ("alpha", "dropout") else key
            require_known([name], _lora_types(), self._place, "lora")
            # PEFT would take "q_proj,v_proj" for a pattern that a layer's whole name must match.
            if "modules" in name and isinstance(guessed(value), str) and re.fullmatch(r"\w+(, ?\w+)*", value):
                value = re.split(", ?", value)
            lora[name] = self._value(name, value, _lora_types()[name], "lora")
        return lora


def _is_one_source(mapping: Mapping[str, Any]) -> bool:
    """Whether the keys are options, and not names of sources. A misspelt `source` must not become a name."""
    is_plain = {key for key, value in mapping.items() if not isinstance(value, dict)}
    return "source" in mapping or bool(is_plain & {*_SOURCE, "path"} - {"chat", "system", "preference"})


@cache
def _lora_types() -> dict[str, Any]:
    config = import_extra("peft", "lora").LoraConfig
    types = {field.name: get_type_hints(config)[field.name] for field in fields(config) if field.init}
    return types | {"r": PositiveInt, "lora_alpha": PositiveFloat}


def _lora_flags() -> dict[str, Any]:
    # Without PEFT, the usual ones lead to the message that says how to install it.
    types = _lora_types() if find_spec("peft") else dict.fromkeys(("r", "alpha", "dropout", "target_modules"), Any)
    return {f"lora_{name.removeprefix('lora_')}": kind for name, kind in types.items()}


def require_known(keys: Iterable[str], known: Collection[str], place: str = "", within: str = "") -> None:
    if faults := [place + _unknown(key, known, within) for key in keys if key not in known]:
        raise OptionError("\n".join(faults))


def _unknown(key: str, known: Collection[str], within: str) -> str:
    close = [name for name in [_CALLED_HERE.get(key)] if name in known] or difflib.get_close_matches(key, known, n=1)
    listed = f" It takes: {', '.join(known) or 'none'}." if len(known) <= _MOST_NAMES_LISTED else ""
    hint = f" Did you mean {close[0]!r}?" if close else listed
    return f"{within or 'There'} {'has' if within else 'is'} no setting {key!r}.{hint}"


def _require_known_keys(settings: Settings) -> None:
    """Check the mappings that their libraries would take with any keys, or refuse only with a traceback."""

    def parameters(function: Callable) -> list[str]:
        return [name for name in inspect.signature(function).parameters if name != "kwargs"]

    known: dict[str, Collection[str]] = {
        "preprocessing": parameters(PromptCompletionSFTPreprocessingConfig),
        "quantization_config": parameters(BitsAndBytesConfig),
        "accelerator_config": parameters(AcceleratorConfig),
    }
    # Trainer reads some keys itself, and lists those only in its documentation.
    documented = re.findall(r"(?:- |`|\")(\w+)", TrainingArguments.__doc__ or "")
    known["gradient_checkpointing_kwargs"] = [*parameters(checkpoint), "preserve_rng_state", *documented]
    sharding = [*parameters(accelerate.FullyShardedDataParallelPlugin), *documented]
    known["fsdp_config"] = [*sharding, *(f"fsdp_{name}" for name in sharding)]
    if hasattr(accelerate, "ParallelismConfig"):
        known["parallelism_config"] = parameters(accelerate.ParallelismConfig)
    with suppress(KeyError):  # TrainingArguments refuses an unknown type.
        schedule = TYPE_TO_SCHEDULER_FUNCTION[settings.get("lr_scheduler_type", "cosine")]
        if "kwargs" not in inspect.signature(schedule).parameters:
            known["lr_scheduler_kwargs"] = [name for name in parameters(schedule) if name != "optimizer"]
    for name, keys in known.items():
        if isinstance(settings.get(name), dict):
            require_known(settings[name], keys, within=name)


def each_source(sources: Any) -> list[Settings]:
    return list(sources.values() if isinstance(sources, dict) else sources or ())


def _holders(settings: Settings) -> Iterator[Settings]:
    """The mappings that may hold a token or a URL."""
    yield from (settings, settings.get("model_init_kwargs") or {})
    yield from (*each_source(settings.get("data")), *each_source(settings.get("val")))


def tokens_in(settings: Settings) -> list[str]:
    return [token for holder in _holders(settings) for name in _TOKENS if isinstance(token := holder.get(name), str)]


def without_secrets(settings: Settings) -> Settings:
    """A copy without tokens, and without the passwords and queries of the URLs that name data."""

    def shown(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shown(item) for key, item in value.items()}
        return (
            list(map(shown, value))
            if isinstance(value, list)
            else shown_name(value)
            if isinstance(value, str)
            else value
        )

    copied = as_text(settings)
    for holder in _holders(copied):
        for name in holder.keys() & _TOKENS:
            del holder[name]
        holder.update(
            {name: shown(holder[name]) for name in holder.keys() & {"source", "data_files", "image_root", "ray"}}
        )
    return copied
