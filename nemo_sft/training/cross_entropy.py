"""A causal model's summed loss on one batch."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nemo_sft.encoding.rows import IGNORE
from nemo_sft.errors import OptionError

# Logits are cast to float32 this many at a time, so that no second full-size copy exists.
_CELLS_AT_ONCE = 2**25
_OTHER_LAYOUT_KEYS = {"targets", "tokens", "qkv_format", "padding_mask", "loss_mask"}


class BatchLoss(NamedTuple):
    # Summed over the batch's targets.
    cross_entropy: Tensor
    # A mixture of experts' balancing loss, times its coefficient, times the targets; or 0.
    auxiliary: Tensor | float = 0.0
    outputs: Any = None


def targets_of(batch: Mapping[str, Any]) -> Tensor:
    """For each position of a batch in the "hf" layout, the token that it is trained to predict."""
    if found := _OTHER_LAYOUT_KEYS & batch.keys():
        raise OptionError(
            f"This batch has the keys {sorted(found)} of another layout, whose labels are already shifted. "
            'A Hugging Face model needs layout="hf".'
        )
    return functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)


def model_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch without what would make the model compute a loss of its own."""
    return {"use_cache": False} | {key: batch[key] for key in batch if key not in ("labels", "num_items_in_batch")}


def count_targets(batch: Mapping[str, Any]) -> Tensor:
    """Targets in a batch of any layout."""
    if "targets_segmentation" in batch:
        return batch["targets_segmentation"].count_nonzero()
    if "loss_mask" in batch:
        return batch["loss_mask"].count_nonzero()
    shifted = "qkv_format" in batch or "padding_mask" in batch
    return (batch["labels"][:, 0 if shifted else 1 :] != IGNORE).sum()


def batch_loss(
    model: nn.Module, batch: Mapping[str, Any], label_smoothing: float = 0.0, *, all_logits: bool = False
) -> BatchLoss:
    """Run the model. A batch with no target gives 0, still tied to every weight, as DDP and FSDP require."""
    targets = targets_of(batch)
    supervised = targets != IGNORE
    inputs = model_inputs(batch)
    core = _core(model)
    if not all_logits and _projects_chosen_positions(core):
        # One more position keeps the head's input from being empty.
        supervised[0, 0] = True
        outputs = model(**inputs, logits_to_keep=supervised)
        logits, targets = outputs.logits, targets[supervised]
    else:
        outputs = model(**inputs)
        logits = outputs if isinstance(outputs, Tensor) else outputs.logits
    # Prompt tuning puts its own positions first.
    logits = logits[:, -supervised.shape[1] :] if targets.ndim == 2 else logits
    total = summed_cross_entropy(logits.flatten(0, -2), targets.flatten(), label_smoothing)
    auxiliary = _auxiliary_loss(core, outputs)
    return BatchLoss(
        total, 0.0 if auxiliary is None else auxiliary * (targets != IGNORE).sum(), outputs if all_logits else None
    )


def summed_cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    rows = max(_CELLS_AT_ONCE // logits.shape[-1], 1)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    parts = zip(logits.split(rows), targets.to(logits.device).split(rows), strict=True)
    return torch.stack(
        [
            functional.cross_entropy(part.to(dtype), wanted, reduction="sum", label_smoothing=label_smoothing)
            for part, wanted in parts
        ]
    ).sum()


def _core(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of DDP, FSDP, torch.compile and PEFT, which pass keyword arguments through."""
    for wrapped in ("module", "_fsdp_wrapped_module", "_orig_mod"):
        if (inner := model._modules.get(wrapped)) is not None:
            return _core(inner)
    peft: Any = model
    if hasattr(peft, "get_base_model") and not peft.active_peft_config.is_prompt_learning:
        return _core(peft.get_base_model())
    return model


def _projects_chosen_positions(model: nn.Module) -> bool:
    """Whether `logits_to_keep` may be a mask. Model code that slices for itself takes only a count or columns."""
    forward = type(model).forward
    return "logits_to_keep" in inspect.signature(forward).parameters and hasattr(
        sys.modules.get(forward.__module__), "slice_logits_to_keep"
    )


def _auxiliary_loss(model: nn.Module, outputs: Any) -> Tensor | None:
    """What the model would add to its own loss. It has one only when configured with `output_router_logits`."""
    loss = getattr(outputs, "aux_loss", None)
    if not isinstance(loss, Tensor):
        return None
    config: Any = getattr(model, "config", None)
    for owner in (model, config.get_text_config() if hasattr(config, "get_text_config") else config):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if (coefficient := getattr(owner, name, None)) is not None:
                return coefficient * loss
    raise OptionError(
        f"This {type(model).__name__} returns an `aux_loss`, but not its weight. Set `model.router_aux_loss_coef`."
    )
