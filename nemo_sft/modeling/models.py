"""Loading a model, seeing through its wrappers, and adding adapters that also train its new tokens' embeddings."""

import copy
import dataclasses
import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel, TrainingArguments, set_seed
from transformers.utils import cached_file

from nemo_sft.core.errors import OptionError, import_extra
from nemo_sft.modeling.compat import peft_trains_rows_of_a_head, with_default_dtype
from nemo_sft.modeling.precision import (
    Precision,
    capability_of,
    choose_precision,
    slow_precision_warning,
    trains_only_adapters,
)
from nemo_sft.modeling.quantised import dequantising_config, forget_quantisation, require_trainable, sparing_towers
from nemo_sft.modeling.towers import are_of_text_alone, freeze_towers, media_parts
from nemo_sft.tokenization.loading import LoadError, load_tokenizer

_HUB_SETTINGS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# An attribute of the model and not of its configuration: once trained and saved, the tokens are new no longer.
_NEW_TOKEN_IDS = "_nemo_sft_new_token_ids"
# An attribute of an adapter's configuration: that configuration as the user gave it, before any rows were added.
_GIVEN_CONFIG = "_nemo_sft_given_adapter"
# PEFT's `trainable_token_indices`: ids for the input embeddings and a head that is tied to them, or ids by layer.
TokenRows = Sequence[int] | Mapping[str, Sequence[int]] | None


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


def pretrained_part(model: nn.Module) -> Any:
    """The outermost transformers model within `model`, or None."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def is_flat_or_partitioned(model: nn.Module) -> bool:
    """Whether FSDP1 or ZeRO-3 holds the weights. Both gather them only for the trainer's own passes."""
    marks = ("_is_flat_param", "_fsdp_flattened", "ds_id")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP, ZeRO-3 or tensor parallelism has left this rank only a part of the weights."""
    if any(hasattr(module, "reshard") for module in model.modules()):  # FSDP2 may leave weights gathered after a pass.
        return True
    return is_flat_or_partitioned(model) or any(hasattr(weight, "device_mesh") for weight in model.parameters())


def load_model(
    name: str | os.PathLike, *, text_alone: bool = False, bf16_if_stored: bool = False, **settings: Any
) -> nn.Module:
    """A model to train, in float32 unless `settings`, which are `from_pretrained`'s, give a type.

    A multimodal checkpoint is loaded whole, as the architecture that it names. `text_alone` leaves the choice to
    `AutoModelForCausalLM`, which drops the towers of some. One stored in FP8 or MXFP4 is dequantised.
    """
    config = _stored_config(name, settings)
    stored = {each.get("dtype") or each.get("torch_dtype") for each in (config, config.get("text_config") or {})}
    # In the half precision that most checkpoints are saved in, small updates round to nothing.
    dtype = torch.bfloat16 if bf16_if_stored and stored - {None} == {"bfloat16"} else torch.float32
    settings = with_default_dtype(settings, dtype)
    settings.setdefault("trust_remote_code", False)  # Left unset, transformers offers to run it.
    whole = None if text_alone else _multimodal_class(config, settings)
    if (quantisation := settings.get("quantization_config")) is None:
        if (dequantising := dequantising_config(name, config)) is not None:
            model = (whole or AutoModelForCausalLM).from_pretrained(name, **settings, quantization_config=dequantising)
            return _in_one_type(model)
    elif whole is not None and "quantization_config" not in config:
        with torch.device("meta"):
            skeleton = whole(whole.config_class.from_dict(copy.deepcopy(config)))
        settings["quantization_config"] = sparing_towers(quantisation, skeleton)
    return (whole or AutoModelForCausalLM).from_pretrained(name, **settings)


def load_adapter(name: str, **settings: Any) -> nn.Module:
    """A saved adapter on its base model, which is multimodal if the adapter's was, and has room for its tokens."""
    peft = import_extra("peft", "lora")
    if _multimodal_class(_stored_config(name, settings), settings) is None:
        return peft.AutoPeftModelForCausalLM.from_pretrained(name, **settings)
    config = peft.PeftConfig.from_pretrained(name)
    base: Any = load_model(config.base_model_name_or_path, **{"revision": config.revision} | settings)
    if are_of_text_alone(peft.utils.load_peft_weights(name, device="cpu"), base):
        return peft.AutoPeftModelForCausalLM.from_pretrained(name, **settings)
    with suppress(LoadError):
        if (size := len(load_tokenizer(name))) > (embedding_count(base) or size):  # type: ignore[arg-type]
            base.resize_token_embeddings(size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, name)


def _stored_config(name: str | os.PathLike, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.json` of a model, or of an adapter's base. Where there is none, `from_pretrained` says why."""
    if hasattr(given := settings.get("config"), "to_dict"):
        return given.to_dict()  # type: ignore[union-attr]
    place = {key: settings[key] for key in _HUB_SETTINGS if key in settings}
    for file in ("config.json", "adapter_config.json"):
        with suppress(OSError, ValueError):
            config = json.loads(Path(cached_file(given or name, file, **place) or "").read_text("utf-8"))
            base = config.get("base_model_name_or_path") if file != "config.json" else None
            if base in (None, os.fspath(name)):
                return config
            return _stored_config(base, place | {"revision": config.get("revision"), "subfolder": ""})
    return {}


def _multimodal_class(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """The class that a checkpoint names, if that writes text and has a language model as one of its parts."""
    if settings.get("trust_remote_code") and "AutoModelForCausalLM" in config.get("auto_map", ()):
        return None
    # transformers 4.57 saves Qwen2.5-VL's name with its text part.
    names = config.get("architectures") or (config.get("text_config") or {}).get("architectures") or [""]
    named = getattr(transformers, names[0], None)
    generates = isinstance(named, type) and issubclass(named, GenerationMixin) and not config.get("is_encoder_decoder")
    kind = getattr(named, "config_class", None)
    fits = generates and kind is not None and kind.model_type == config.get("model_type")
    return named if fits and "text_config" in kind.sub_configs else None  # type: ignore[union-attr]


def _in_one_type(model: Any) -> Any:
    """A dequantised model, whose unpacked weights may have come in half precision whatever was asked."""
    forget_quantisation(model)
    dtype = model.get_input_embeddings().weight.dtype
    for weight in model.parameters():
        if weight.is_floating_point() and weight.dtype != torch.float32:
            weight.data = weight.data.to(dtype)
    return model


def trainers_model(
    model: nn.Module | str | os.PathLike | None,
    args: TrainingArguments | None,
    settings: dict[str, Any],
    quantization_config: object,
    peft_config: object,
    *,
    text_alone: bool = False,
) -> nn.Module | None:
    """The model that `SFTTrainer` would train, given the same arguments, with any towers frozen."""
    named = isinstance(model, str | os.PathLike)
    if quantization_config is not None:
        settings = settings | {"quantization_config": quantization_config}
    if not named and (unused := sorted(settings.keys() - {"trust_remote_code"})):
        raise OptionError(
            "model_init_kwargs and quantization_config apply to a model given by name, and this one is loaded. "
            f"Give its name, or pass {', '.join(unused)} to from_pretrained yourself."
        )
    if args is not None and (named or peft_config is not None):
        set_seed(args.seed)  # New weights must be the same on every rank and in every run.
    if isinstance(model, str | os.PathLike):
        precision = _precision_of(args)
        if precision.is_slow and args is not None and args.should_log and args.tf32 is None:
            warnings.warn(slow_precision_warning("bf16=True in the TrainingArguments"), stacklevel=3)
        narrow = precision.frozen == torch.bfloat16 and trains_only_adapters(peft_config)
        model = load_model(model, text_alone=text_alone, bf16_if_stored=narrow, **settings)
    if peft_config is not None:
        model = _adapted(model, copy.deepcopy(peft_config), args)
    if model is not None:
        require_trainable(model)
        freeze_towers(model)
    return model


def default_arguments(model: object) -> TrainingArguments | None:
    """The arguments of a trainer that was given none: Trainer's own, but bf16 for a named model on a recent GPU."""
    is_open = isinstance(model, str | os.PathLike) and "ACCELERATE_MIXED_PRECISION" not in os.environ
    return TrainingArguments("tmp_trainer", bf16=True) if is_open and _precision_of(None).mixed == "bf16" else None


def _precision_of(args: TrainingArguments | None) -> Precision:
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION")
    sharded = any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
    if args is not None:
        asked = "fp16" if args.fp16 else "bf16" if args.bf16 else asked or "no"
        sharded = sharded or bool(args.fsdp or args.deepspeed)
    return choose_precision(asked, capability_of(getattr(args, "device", None)), stored_in_bf16=True, sharded=sharded)


def _adapted(model: nn.Module | None, peft_config: object, args: TrainingArguments | None) -> nn.Module:
    peft = import_extra("peft", "lora")
    if not isinstance(peft_config, peft.PeftConfig):
        raise OptionError(f"peft_config must be a PEFT configuration, such as LoraConfig(), not {peft_config!r:.80}.")
    if model is None or isinstance(model, peft.PeftModel):
        raise OptionError("peft_config needs a model that has no adapters yet. Leave it out, or pass the base model.")
    if getattr(args, "gradient_checkpointing", False):
        # Reentrant checkpointing, an old default, passes over a layer whose input needs no gradient.
        model.enable_input_require_grads()  # type: ignore[operator]
    # ZeRO-3 gathers weights of one type together.
    one_type = getattr(getattr(args, "deepspeed_plugin", None), "zero_stage", None) == 3
    return with_adapters(model, peft_config, autocast_adapter_dtype=not one_type)


def embedding_count(model: Any) -> int | None:
    """The number of input embeddings, or None. The layer's own count holds while its weight is sharded."""
    try:
        layer = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    # Adapters wrap the layer.
    inner = layer.modules() if isinstance(layer, nn.Module) else ()
    return next((each.num_embeddings for each in inner if isinstance(each, nn.Embedding)), None)


def mark_new_tokens(model: nn.Module, ids: Sequence[int]) -> None:
    """Note that the model has yet to learn these tokens, so that adapters train their rows too."""
    setattr(_base_model(model), _NEW_TOKEN_IDS, sorted({*new_token_ids(model), *ids}))


def new_token_ids(model: nn.Module) -> list[int]:
    return getattr(model, _NEW_TOKEN_IDS, [])


def with_adapters(model: nn.Module, peft_config: Any, **settings: Any) -> nn.Module:
    """`get_peft_model`, with the new tokens' rows. An empty `trainable_token_indices` declines those and all others."""
    from peft import get_peft_model

    if declines := _declines_rows(peft_config):  # PEFT would wrap the layers all the same.
        peft_config = copy.deepcopy(peft_config)
        peft_config.trainable_token_indices = None
    adapted = get_peft_model(model, _past_tower_blocks(peft_config, model), **settings)
    if declines:
        config = adapted.peft_config["default"]
        setattr(config, _GIVEN_CONFIG, dataclasses.replace(config, trainable_token_indices=[]))
    train_new_tokens(adapted)
    return adapted


def _past_tower_blocks(peft_config: Any, model: nn.Module) -> Any:
    """A target such as "q_proj" may also name a block of several layers in a tower, on which PEFT would stop."""
    from peft.tuners.tuners_utils import check_target_module_exists

    if not (getattr(peft_config, "target_modules", None) and hasattr(peft_config, "exclude_modules")):
        return peft_config
    unused = {id(weight) for part in media_parts(model) for weight in part.values()}
    blocks = [
        name
        for name, module in (model.named_modules() if unused else ())
        if module._modules
        and not isinstance(module, nn.MultiheadAttention)
        and all(id(weight) in unused for weight in module.parameters())
        and check_target_module_exists(peft_config, name)
    ]
    if not blocks:
        return peft_config
    _exclude(config := copy.copy(peft_config), blocks)
    return config


def remove_fresh_adapters(model: Any, weights: Iterable[nn.Parameter]) -> None:
    """Take LoRA off the layers that consist of these weights, wherever it changes nothing yet."""
    base, among = _base_model(model), set(map(id, weights))
    fresh = {
        name: layer
        for name, layer in base.named_modules()
        if getattr(layer, "lora_B", None)
        and all(id(weight) in among for weight in layer.parameters())
        and not any(not weight.is_meta and weight.any() for weight in layer.lora_B.parameters())
    }
    for name, layer in fresh.items():
        base.set_submodule(name, layer.get_base_layer())
    for config in model.peft_config.values() if fresh else ():
        for each in {id(each): each for each in (config, _given(config))}.values():
            _exclude(each, list(fresh))


def _exclude(peft_config: Any, names: list[str]) -> None:
    own = peft_config.exclude_modules
    peft_config.exclude_modules = (
        "|".join([own, *map(re.escape, names)]) if isinstance(own, str) else {*(own or ()), *names}
    )


def token_layers(model: Any) -> dict[str, Any]:
    """The input embeddings and the head, by their names in the base model, with any adapters' wrappers."""
    base = _base_model(model)
    layers = [] if embedding_count(base) is None else [base.get_input_embeddings(), base.get_output_embeddings()]
    return {name: module for layer in layers for name, module in base.named_modules() if module is layer}


def has_frozen_rows(layer: nn.Module) -> bool:
    """Whether training leaves some token's row as it is. FSDP may have moved a layer's parameters elsewhere."""
    weights = list(layer.parameters())
    return _trains_rows(layer) or (bool(weights) and not any(weight.requires_grad for weight in weights))


def train_new_tokens(model: Any) -> None:
    """Make the model's adapter train and save the new tokens' rows too, in each layer that it would leave frozen."""
    ids, name = new_token_ids(model), _adapter_name(model)
    if ids and name is not None and any(weight.requires_grad for weight in model.parameters()):
        current = _by_layer(model.peft_config[name].trainable_token_indices, token_layers(model))
        _set_rows(model, name, {layer: [*own, *ids] for layer, own in current.items()})


def train_rows_as_saved(model: Any, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """Add or remove rows, so that the weights and the optimiser's state of a checkpoint fit.

    `saved` has the checkpoint's settings for each adapter. Rows that the user asked for are never removed.
    """
    if (name := _adapter_name(model)) is not None:
        _set_rows(model, name, _by_layer(saved.get(name, {}).get("trainable_token_indices"), token_layers(model)))


def frozen_new_tokens(model: Any) -> str | None:
    """The warning for a model whose new tokens cannot be learned, or None."""
    layers = list(token_layers(model).values()) if new_token_ids(model) else []
    declined = any(_declines_rows(_given(config)) for config in getattr(model, "peft_config", {}).values())
    if not layers or not has_frozen_rows(head := layers[-1]) or declined:
        return None
    trained = head.token_adapter.token_indices.values() if _trains_rows(head) else ()
    if not (ids := sorted(set(new_token_ids(model)).difference(*trained))):
        return None
    return (
        f"The model never learned the tokens {ids}, and their rows in its output layer are frozen, so it may never "
        "write them, or stop. Train that layer too. With LoRA, the trainers do so in a run that starts afresh, unless "
        "the adapter changes only one of two tied layers; a resumed run trains what its checkpoint did."
    )


def _base_model(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _adapter_name(model: Any) -> str | None:
    """The name of the one adapter that is trained, if it is of a kind that can hold rows."""
    configs = getattr(model, "peft_config", {})
    names = list(configs)
    if len(names) > 1:
        trained = {part for name, value in model.named_parameters() if value.requires_grad for part in name.split(".")}
        names = [name for name in names if name in trained]
    return names[0] if len(names) == 1 and hasattr(configs[names[0]], "trainable_token_indices") else None


def _given(peft_config: Any) -> Any:
    return getattr(peft_config, _GIVEN_CONFIG, peft_config)


def _declines_rows(peft_config: Any) -> bool:
    rows = getattr(peft_config, "trainable_token_indices", None)
    return rows is not None and not rows


def _trains_rows(layer: nn.Module) -> bool:
    return "token_adapter" in layer._modules


def _unwrapped(layer: Any) -> Any:
    return getattr(layer, "original_module", layer)


def _by_layer(rows: TokenRows, layers: Mapping[str, Any]) -> dict[str, list[int]]:
    by_name = rows if isinstance(rows, Mapping) else dict.fromkeys(list(layers)[:1], rows or ())
    return {name: [id_ for key, ids in by_name.items() if name.endswith(key) for id_ in ids] for name in layers}


def _set_rows(model: Any, adapter: str, wanted: Mapping[str, Sequence[int]]) -> None:
    """Make the adapter train the rows that the user named and those `wanted`, and no others."""
    from peft.utils.other import set_additional_trainable_modules

    base, layers, current = _base_model(model), token_layers(model), model.peft_config[adapter]
    given = _given(current)
    if not layers or _declines_rows(given):
        return
    first, head = next(iter(layers)), next(reversed(layers))
    tied = _unwrapped(layers[first]).weight is _unwrapped(layers[head]).weight
    config = _with_rows(given, wanted, layers, adapter, tied=tied)
    before, after = (_by_layer(each.trainable_token_indices, layers) for each in (current, config))
    changed = [name for name in layers if before[first if tied else name] != after[first if tied else name]]
    whole_before, whole_after = (head in (each.modules_to_save or ()) for each in (current, config))
    if not changed and whole_before == whole_after:
        return
    setattr(config, _GIVEN_CONFIG, given)
    dtype = next((value.dtype for name, value in model.named_parameters() if adapter in name.split(".")), None)
    learned = {name: _delta(layers[name], adapter) for name in changed if before[name]}
    for name in {*changed, *([head] if whole_before > whole_after else [])}:
        base.set_submodule(name, _unwrapped(layers[name]))

    # PEFT wraps only the layers that this configuration names.
    step = copy.copy(config)
    step.modules_to_save, step.modules_to_tie = [head] if whole_after > whole_before else None, None
    fresh = {name: after[name] for name in changed if after[name]}
    step.trainable_token_indices = (after[first] if tied else fresh) if fresh else None
    set_additional_trainable_modules(base, step, {"tie_word_embeddings": tied}, adapter)
    model.peft_config[adapter] = config
    for name, ids in fresh.items():
        delta = _delta(base.get_submodule(name), adapter)
        delta.data = delta.data.to(dtype)  # As precise as the adapter's other weights.
        with torch.no_grad():
            for id_ in set(ids) & set(before[name]):
                delta[ids.index(id_)] = learned[name][before[name].index(id_)]


def _with_rows(
    given: Any, wanted: Mapping[str, Sequence[int]], layers: Mapping[str, Any], adapter: str, *, tied: bool
) -> Any:
    """A copy of the configuration with the `wanted` rows, for each layer that has no other kind of adapter."""
    free = [name for name, layer in layers.items() if _takes_rows(layer, adapter)]
    if tied:  # PEFT ties the head's rows to those of the input embeddings.
        free = free[:1] if len(free) == len(layers) else []
    own = _by_layer(given.trainable_token_indices, layers)
    more = {name: ids for name in free if (ids := sorted(set(wanted[name]) - set(own[name])))}
    config, head = copy.copy(given), list(layers)[-1]
    if more and not tied and not peft_trains_rows_of_a_head():
        more.pop(head, None)
        config.modules_to_save = list(dict.fromkeys([*(given.modules_to_save or ()), head]))
    if more:
        rows = {name: ids for name in layers if (ids := [*own[name], *more.get(name, ())])}
        config.trainable_token_indices = rows[free[0]] if tied else rows
    return config


def _takes_rows(layer: Any, adapter: str) -> bool:
    if _trains_rows(layer):
        return set(layer.token_adapter.token_indices) == {adapter}
    is_plain = isinstance(layer, nn.Embedding | nn.Linear) and layer.weight.is_floating_point()
    return is_plain and not layer.weight.requires_grad


def _delta(layer: Any, adapter: str) -> nn.Parameter:
    return layer.token_adapter.trainable_tokens_delta[adapter]
