"""A saved model's folder: the weights, and the files that decide how the model is prompted and where it stops."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import ProcessorMixin

from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.core.options import Options
from nemo_sft.modeling.models import embedding_count, is_sharded
from nemo_sft.modeling.quantised import is_quantised
from nemo_sft.modeling.towers import has_towers
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.serving_needs import ServingNeeds
from nemo_sft.serving.merging import merging_problem
from nemo_sft.serving.stops import id_list, stops_of, stored_settings, stored_stops, stored_vocabulary, trained_stops
from nemo_sft.serving.tokenizer_files import own_templates, write_tokenizer
from nemo_sft.serving.training_data import TrainingData
from nemo_sft.tokenization.loading import LoadError, declared, layers_of, load_tokenizer

# `apply_chat_template` always passes these, as None if it is not given them.
_ALWAYS_PASSED = ("tools", "documents")
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def write_serving_files(folder: Path, model: Any, tokenizer: Any, data: TrainingData, *, quiet: bool = False) -> None:
    """Add the tokenizer, template and stop ids to a folder of weights. Neither model nor tokenizer is changed.

    Without a `tokenizer`, the one stored with the model is taken, if it could have made the data. For token ids from
    elsewhere, the tokenizer's own template is saved.
    """
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _stored_tokenizer(model) if tokenizer is None else tokenizer
    needs = data.needs
    savable = hasattr(tokenizer, "save_pretrained") and _has_tokens(tokenizer, data)
    if not needs and savable:
        # Ids from elsewhere train with any tokenizer, even one that could prepare nothing.
        with suppress(SFTDataError):
            needs = [Pipeline(tokenizer, Options()).serving_needs]
    templates = served_templates(needs, declared(tokenizer, "special_tokens_map") or {} if savable else {})
    if savable:
        write_tokenizer(folder, tokenizer, templates, needs)
    elif "default" in templates:
        (folder / "chat_template.jinja").write_text(templates["default"], "utf-8")
    if has_towers(model) and not (savable and isinstance(tokenizer, ProcessorMixin)):
        _copy_processor(folder, model, has_template=bool(templates))
    stops = list(dict.fromkeys([*trained_stops(needs), *(stops_of(model) or ())]))
    _write_stops(folder, model, stops)
    if quiet:
        return
    problems = list(_unrecorded(needs))
    if not savable and (tokenizer is not None or needs):
        problems.append(
            f"{folder} has no tokenizer that fits the training data: none is at hand that has `save_pretrained` and "
            "the data's tokens. Pass the Hugging Face tokenizer that prepared the data, as PackedTrainer's "
            "processing_class or as save_pretrained's tokenizer."
        )
    if hasattr(model, "peft_config"):
        problems += _adapter_problems(folder, model, tokenizer if savable else None, templates, needs)
    for problem in problems:
        warnings.warn(problem, stacklevel=3)


def served_templates(needs: Sequence[ServingNeeds], tokenizers_variables: Mapping[str, object]) -> dict[str, str]:
    """The first templates that the data used, with the settings that all its sources agree on as their defaults."""
    written = [each for each in needs if each.templates]
    if not written:
        return {}
    first, *others = (each for each in written if each.templates == written[0].templates)
    lines = []
    for name, value in first.template_kwargs.items():
        if all(name in each.template_kwargs and each.template_kwargs[name] == value for each in others):
            # Python and Jinja spell the values of JSON alike.
            setting = f"{{%- set {name} = {value!r} %}}"
            unset = f"not {name}" if name in _ALWAYS_PASSED else f"{name} is not defined"
            lines.append(setting if name in tokenizers_variables else f"{{%- if {unset} %}}{setting}{{%- endif %}}")
    # Jinja drops the line break that follows a tag.
    return {name: "\n".join([*lines, text]) for name, text in first.templates.items()}


def _stored_tokenizer(model: Any) -> Any:
    name = getattr(model, "name_or_path", "")
    try:  # From a folder of weights alone, transformers may make an empty tokenizer.
        return None if stored_settings(name, "tokenizer_config.json") is None else load_tokenizer(name)
    except LoadError:
        return None


def _has_tokens(tokenizer: Any, data: TrainingData) -> bool:
    """Whether this tokenizer has all of the data's ids, and the same stop tokens."""
    inner = layers_of(tokenizer)[-1]
    named = {id_: text for id_, text in trained_stops(data.needs).items() if text != f"id {id_}"}
    return data.highest_id < len(inner) and all(
        id_ < len(inner) and text in (inner.convert_ids_to_tokens(id_), inner.decode([id_]).strip())
        for id_, text in named.items()
    )


def _copy_processor(folder: Path, model: Any, *, has_template: bool) -> None:
    """Copy the settings of the processor that is stored with the model. Loading it could need torchvision."""
    revision = getattr(model.config, "_commit_hash", None)
    # A processor prefers a template in these files to the trained one.
    for file in _PROCESSOR_FILES if has_template else (*_PROCESSOR_FILES, "chat_template.json"):
        if (settings := stored_settings(model.name_or_path, file, revision=revision)) is not None:
            if has_template:
                settings.pop("chat_template", None)
            (folder / file).write_text(json.dumps(settings, indent=2) + "\n", "utf-8")


def _write_stops(folder: Path, model: Any, stops: list[int]) -> None:
    if (generation := getattr(model, "generation_config", None)) is None or not stops:
        return
    path = folder / "generation_config.json"
    # PEFT writes none, so one that lies beside an adapter is from an earlier save.
    saved = path.exists() and not hasattr(model, "peft_config")
    settings = json.loads(path.read_text("utf-8") if saved else generation.to_json_string())
    if sorted(id_list(settings.get("eos_token_id"))) != sorted(stops):
        settings["eos_token_id"] = stops
    # With this mark, transformers 4 may make the settings anew from config.json.
    settings.pop("_from_model_config", None)
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", "utf-8")


def _unrecorded(needs: Sequence[ServingNeeds]) -> Iterator[str]:
    if names := sorted({name for each in needs for name in each.unrecorded_kwargs}):
        yield (
            f"The saved chat template has no default for {', '.join(names)} of chat_template_kwargs, since JSON cannot "
            "hold the value. Pass it with each request, or train with text, numbers, lists and dicts."
        )


def _adapter_problems(
    folder: Path, model: Any, tokenizer: Any, templates: dict[str, str], needs: Sequence[ServingNeeds]
) -> Iterator[str]:
    base = stored_stops(getattr(model, "name_or_path", None))
    stops = (stops_of(model) or ()) if base is None else base
    own = templates if tokenizer is None else own_templates(tokenizer)
    if stored_vocabulary(getattr(model, "name_or_path", None)) not in (None, embedding_count(model)):
        yield (
            f"The adapter in {folder} has tokens of its own, which `pipeline` cannot load onto its base model. Save "
            "with merge=True for a folder that serves as it is, or load it with AutoPeftModelForCausalLM, and "
            "AutoTokenizer and GenerationConfig from the adapter's folder."
        )
    elif trained_stops(needs).keys() - set(stops) or (templates and templates != own):
        yield (
            f"The adapter in {folder} needs its own template or stop tokens, but loaders take those from its base "
            "model. Save with merge=True for a folder that serves as it is, or load AutoTokenizer and GenerationConfig "
            "from the adapter's folder and pass them on."
        )
    if _changes_images(model, tokenizer):
        yield (
            f"The adapter in {folder} was trained with other image settings than its base model's, which `pipeline` "
            "would use. Save with merge=True, or pass it processor=AutoProcessor.from_pretrained(folder)."
        )


def _changes_images(model: Any, processor: Any) -> bool:
    if (own := getattr(processor, "image_processor", None)) is None:
        return False
    stored = getattr(_stored_tokenizer(model), "image_processor", None)
    return stored is not None and stored.to_json_string() != own.to_json_string()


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
    if is_sharded(model) and any(map(is_quantised, model.parameters())):
        raise OptionError(
            "merge=True needs a quantised model whole in one process, and this is sharded. Save the adapter, then run "
            "SFTModule(PeftModel.from_pretrained(base_model, adapter)).save_pretrained(folder, tokenizer=adapter, "
            "merge=True)."
        )
    if problem := merging_problem(model):
        raise OptionError(problem)


def require_one_kind(folder: Path, model: nn.Module, *, merge: bool) -> None:
    """Refuse to mix an adapter and a whole model in one folder: transformers would put the one on the other."""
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


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "merge_and_unload")


def without_wrappers(model: nn.Module) -> Any:
    """The model inside FSDP and torch.compile, with any adapters."""
    inner = next(filter(None, map(model._modules.get, ("_fsdp_wrapped_module", "_orig_mod"))), None)
    return model if inner is None else without_wrappers(inner)
