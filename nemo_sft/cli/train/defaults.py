"""The settings that the user left open, chosen for the data, the model and the device."""

import math
import os
from typing import Any, NamedTuple

import psutil
import torch
from transformers import TrainingArguments

from nemo_sft.cli.train.settings import Settings
from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.precision import capability_of, choose_precision

SEED, USUAL_HELD_OUT = 42, 0.05
# The most tokens of an example, and of one in a stream, whose packs are all that wide.
_LONGEST, _LONGEST_IN_STREAM = 16_384, 2048
# Tokens that one device takes at once, and the most that a step needs.
_BATCH_TOKENS, _STEP_TOKENS = 4096, 32_768
_TOKENS_ON_CPU = 2048
# Steps shrink, down to one pack on each device, until an epoch has this many.
_STEPS_AN_EPOCH = 50
_TOKENS_FOR_ONE_EPOCH = 10_000_000
# In examples.
_FEWEST_TO_HOLD_OUT, _MOST_HELD_OUT = 20, 1000
# Roughly what a layer keeps for the backward pass, for each token and hidden unit.
_ACTIVATION_BYTES = 100


class DataSize(NamedTuple):
    """An epoch of the training data. Of a stream, only the width is known."""

    # Of a pack.
    width: int
    has_images: bool = False
    tokens: int | None = None
    # Without a mixture's repeats.
    examples: int = 0


def length_limit(config: Any, *, streams: bool) -> int:
    """The most tokens that an example may have, if the user sets no limit."""
    most = _LONGEST_IN_STREAM if streams else _LONGEST
    return min(getattr(config, "max_position_embeddings", None) or most, most)


def says_what_to_evaluate(given: Settings) -> bool:
    return "val_size" in given or bool(given.get("val") or given.get("val_split")) or given.get("eval_strategy") == "no"


def share_to_hold_out(given: Settings, size: DataSize) -> float | None:
    """None for tiny data, for a stream, and where the user has said what to evaluate."""
    if says_what_to_evaluate(given) or size.examples < _FEWEST_TO_HOLD_OUT:
        return None
    is_small = size.examples * USUAL_HELD_OUT < 10
    return 2 * USUAL_HELD_OUT if is_small else float(f"{min(USUAL_HELD_OUT, _MOST_HELD_OUT / size.examples):.1g}")


def with_defaults(given: Settings, size: DataSize, config: Any, device: TrainingArguments) -> Settings:
    """`config` is that of the language model. `device` knows the device and the number of processes."""
    if size.tokens is None and given.get("max_steps", -1) < 0:
        raise OptionError("A stream's length is not known, so the learning rate has no schedule. Pass --max-steps.")
    settings = _step_size(given, size, device)
    if given.get("max_steps", -1) < 0:
        settings["num_train_epochs"] = 2 if (size.tokens or 0) <= _TOKENS_FOR_ONE_EPOCH else 1
    settings |= given
    batch_tokens = size.width * settings["per_device_train_batch_size"]
    if (steps := settings.get("max_steps", -1)) < 0:
        step_tokens = (
            batch_tokens * settings["gradient_accumulation_steps"] * _data_parallel_ranks(given, device.world_size)
        )
        steps = math.ceil((size.tokens or 0) / step_tokens * settings["num_train_epochs"])
    hidden = getattr(config, "hidden_size", None) or 2048
    activations = batch_tokens * hidden * getattr(config, "num_hidden_layers", 32) * _ACTIVATION_BYTES
    evaluates = any(settings.get(name) for name in ("val", "val_split", "val_size"))
    # A wider model wants smaller updates: 2e-5 at a width of 2,048.
    full_rate = float(f"{min(max(0.04 / hidden, 1e-5), 1e-4):.0e}")
    defaults = {
        "learning_rate": 2e-4 if "lora" in given else full_rate,
        "lr_scheduler_type": "cosine",
        # A warm-up's first step learns nothing, which a very short run cannot spare.
        "warmup_steps": 0.05 if steps >= 20 and given.get("lr_scheduler_type") != "constant" else 0,
        "per_device_eval_batch_size": settings["per_device_train_batch_size"],
        "bf16": _precision(given, device) == "bf16",
        "gradient_checkpointing": activations > _memory_of(device.device) / 4,
        "logging_steps": min(max(steps // 20, 1), 10),
        "eval_strategy": "steps" if evaluates else "no",
        "report_to": "none",
        "seed": SEED,
    }
    if size.has_images and device.device.type != "cpu":  # The device should not wait while images are decoded.
        defaults["dataloader_num_workers"] = min(4, (os.cpu_count() or 1) // device.world_size)
    # A share of the run, which Trainer rounds up to whole steps.
    interval = 0.2 if steps >= 10 else 0.5
    if (defaults | given)["eval_strategy"] == "steps":
        defaults["eval_steps"] = given.get("save_steps", interval) if given.get("load_best_model_at_end") else interval
    if not given.keys() & {"save_strategy", "save_steps"}:
        defaults |= {"save_steps": interval, "save_minutes": 20, "save_total_limit": 1}
        if given.get("load_best_model_at_end"):
            defaults["save_strategy"] = (defaults | given)["eval_strategy"]
            defaults["save_steps"] = (defaults | given).get("eval_steps", interval)
    settings = given | {name: value for name, value in (defaults | settings).items() if name not in given}
    if "lora" in given:
        rank = given["lora"].get("r", 16)
        settings["lora"] = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"} | given["lora"]
    return settings


def _step_size(given: Settings, size: DataSize, device: TrainingArguments) -> Settings:
    on_cpu = device.device.type == "cpu"
    batch_tokens, step_tokens = (_TOKENS_ON_CPU, _TOKENS_ON_CPU) if on_cpu else (_BATCH_TOKENS, _STEP_TOKENS)
    step_tokens = min(step_tokens, (size.tokens or _STEPS_AN_EPOCH * step_tokens) // _STEPS_AN_EPOCH)
    ranks = _data_parallel_ranks(given, device.world_size)
    packs = max(step_tokens // size.width // ranks, 1)
    room = max(batch_tokens // size.width, 1)
    if "per_device_train_batch_size" in given:
        batch = given["per_device_train_batch_size"]
    else:
        batch = min(max(packs // given.get("gradient_accumulation_steps", 1), 1), room)
    return {"per_device_train_batch_size": batch, "gradient_accumulation_steps": max(packs // batch, 1)}


def _data_parallel_ranks(settings: Settings, processes: int) -> int:
    """The trainer refuses a number of processes that the groups do not divide."""
    return max(processes // (settings.get("sequence_parallel") or 1), 1)


def _precision(given: Settings, device: TrainingArguments) -> str:
    asked = "fp16" if given.get("fp16") else None
    return choose_precision(asked, capability_of(device.device), stored_in_bf16=True, sharded=False).mixed


def _memory_of(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).total_memory if is_gpu else psutil.virtual_memory().total


def for_processes(resolved: Settings, given: Settings, before: int, now: int) -> Settings:
    """A run's settings on another number of processes, with steps of the same packs where they can be."""
    before, now = _data_parallel_ranks(resolved, before), _data_parallel_ranks(given, now)
    resolved = {name: value for name, value in resolved.items() if name != "sequence_parallel"}
    names = batch_name, accumulation_name = "per_device_train_batch_size", "gradient_accumulation_steps"
    packs, left_over = divmod(resolved[batch_name] * resolved[accumulation_name] * before, now)
    if left_over or given.keys() & names:
        return resolved
    batch = math.gcd(resolved[batch_name], packs)
    return resolved | {batch_name: batch, accumulation_name: packs // batch}
