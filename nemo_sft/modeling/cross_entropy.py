"""A causal model's summed loss on one batch."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from nemo_sft.core.errors import OptionError
from nemo_sft.core.labels import IGNORE
from nemo_sft.modeling.logits import compute_logits, core_model
from nemo_sft.modeling.segments import known_boundaries
from nemo_sft.modeling.summed_loss import summed_cross_entropy
from nemo_sft.modeling.transfer import on_host, send

_OTHER_LAYOUT_KEYS = {"targets", "tokens", "qkv_format", "padding_mask", "loss_mask"}


class BatchLoss(NamedTuple):
    # Summed over the batch's targets.
    cross_entropy: Tensor
    # A mixture of experts' balancing loss, times its coefficient, times the targets; or 0.
    auxiliary: Tensor | float = 0.0
    outputs: Any = None


def targets_of(batch: Mapping[str, Any]) -> Tensor:
    """For each position of a batch in the "hf" layout, the token that it is trained to predict; on the host."""
    if found := _OTHER_LAYOUT_KEYS & batch.keys():
        raise OptionError(
            f"This batch has the keys {sorted(found)} of another layout, whose labels are already shifted. "
            'A Hugging Face model needs layout="hf".'
        )
    return functional.pad(on_host(batch["labels"])[:, 1:], (0, 1), value=IGNORE)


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
    targets, core = targets_of(batch), core_model(model)
    supervised = targets != IGNORE
    count = int(supervised.sum())
    with known_boundaries(batch):
        if not all_logits and _fuses_its_loss(core, label_smoothing):
            return _fused_loss(model, batch, count)
        if not count:  # The output layer needs some input.
            supervised[0, 0] = True
        logits = compute_logits(model, model_inputs(batch), None if all_logits else supervised)
    targets = targets.flatten() if logits.cells is None else targets.flatten()[logits.cells]
    total = summed_cross_entropy(logits.values, send(targets, logits.values.device), label_smoothing, logits.compact)
    auxiliary = _auxiliary_loss(core, logits.outputs)
    return BatchLoss(
        total, 0.0 if auxiliary is None else auxiliary.to(total.device) * count, logits.outputs if all_logits else None
    )


def _fuses_its_loss(model: Any, label_smoothing: float) -> bool:
    """Whether Liger has replaced the model's `forward` with one that can compute this loss without any logits."""
    if "skip_logits" not in inspect.signature(model.forward).parameters:
        return False
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or head.bias is not None:
        cause = "it reads only the output layer's weight, and would miss this layer's adapter or bias"
    elif label_smoothing:
        cause = "some of Liger's releases drop label smoothing from it without a word"
    else:
        return True
    warnings.warn(
        f"Liger's fused loss is not used: {cause}. Its other kernels are, and logits are made for the targets alone.",
        stacklevel=1,
    )
    return False


def _fused_loss(model: nn.Module, batch: Mapping[str, Any], count: int) -> BatchLoss:
    # Liger gives the mean, which needs a target. Those lent to a batch that has none weigh 0.
    labels = batch["labels"] if count else batch["input_ids"]
    outputs = model(**model_inputs(batch), labels=labels, skip_logits=True)
    auxiliary = _auxiliary_loss(core_model(model), outputs)
    if auxiliary is None:
        return BatchLoss(outputs.loss.float() * count)
    auxiliary = auxiliary.to(outputs.loss.device)
    return BatchLoss((outputs.loss.float() - auxiliary) * count, auxiliary * count)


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
