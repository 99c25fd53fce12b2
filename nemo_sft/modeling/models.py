"""Loading a model by name, and adding adapters to it."""

import os
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, TrainingArguments, set_seed

from nemo_sft.core.errors import OptionError, import_extra
from nemo_sft.modeling.new_tokens import with_adapters


def load_model(name: str | os.PathLike, **settings: Any) -> nn.Module:
    # In the half precision that most checkpoints are saved in, small updates round to nothing.
    if "torch_dtype" not in settings:
        settings.setdefault("dtype", torch.float32)
    settings.setdefault("trust_remote_code", False)  # Left unset, transformers offers to run it.
    return AutoModelForCausalLM.from_pretrained(name, **settings)


def trainers_model(
    model: nn.Module | str | os.PathLike | None,
    args: TrainingArguments | None,
    settings: dict[str, Any],
    quantization_config: object,
    peft_config: object,
) -> nn.Module | None:
    """The model that `SFTTrainer` would train, given the same arguments."""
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
    loaded = load_model(model, **settings) if isinstance(model, str | os.PathLike) else model
    return loaded if peft_config is None else _adapted(loaded, peft_config, args)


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
