"""Runs the isolation check once, ahead of a trainer's first packed batch."""

import torch
from torch import nn

from nemo_sft.batching.layouts import BatchView, is_tree
from nemo_sft.core.errors import PackingLeakError
from nemo_sft.modeling import compat
from nemo_sft.modeling.cross_entropy import model_inputs
from nemo_sft.modeling.isolation import check_isolation_with
from nemo_sft.modeling.logits import text_config
from nemo_sft.modeling.transfer import on_host
from nemo_sft.modeling.tree_check import prepare_for_trees


class IsolationGuard:
    """Call it within the step: there the model is on its device, in its precision, and gathered if it is sharded."""

    def __init__(self) -> None:
        self._checked: int | None = None

    def __call__(self, model: nn.Module, batch: BatchView) -> None:
        if is_tree(batch):
            prepare_for_trees(model, batch["seq_length"])
        elif self._checked != id(model) and _is_packed(batch):
            _check_attention_chunks(model, batch["input_ids"].shape[1])
            check_isolation_with(model, [key for key, value in model_inputs(batch).items() if value is not None])
            # Autocast would go on using the weights that it cast while gradients were off.
            torch.clear_autocast_cache()
            self._checked = id(model)


def _is_packed(batch: BatchView) -> bool:
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if positions is None or mask is None:
        return positions is not None
    if mask.shape != positions.shape:  # A mask of the user's own, which may well hold the boundaries.
        return False
    real = on_host(mask) == 1
    return bool(((on_host(positions).diff() < 0) & real[:, 1:] & real[:, :-1]).any())


def _check_attention_chunks(model: nn.Module, width: int) -> None:
    """A real model's chunks are too long for the probe to meet."""
    configured = next((module for module in model.modules() if hasattr(module, "config")), None)
    chunk = getattr(text_config(configured), "attention_chunk_size", None)
    if chunk and chunk < width and not compat.MASKS_FOLLOW_POSITIONS:
        raise PackingLeakError(
            f"This {type(model).__name__} cannot train on packs of {width:,}: its attention chunks would count from "
            f"the start of the pack.\nUse a seq_length of at most {chunk:,}, or packing=False. "
            + compat.NEWER_TRANSFORMERS
        )
