"""Runs the isolation check once, ahead of a trainer's first packed batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nemo_sft.training.isolation import check_isolation


class IsolationGuard:
    """Call it within the step: there the model is on its device, in its precision, and gathered if it is sharded."""

    def __init__(self) -> None:
        self._checked: int | None = None

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> None:
        if self._checked != id(model) and "position_ids" in batch and batch.get("attention_mask") is None:
            check_isolation(model)
            # Autocast would go on using the weights that it cast while gradients were off.
            torch.clear_autocast_cache()
            self._checked = id(model)
