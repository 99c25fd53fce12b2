"""What Lightning's DeepSpeed strategy does differently from the others."""

import math
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor

from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.compat import unsupported_release


def uses_deepspeed(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DeepSpeedStrategy)


def undo_second_division(trainer: Trainer, loss: Tensor) -> Tensor:
    """Lightning divides the loss by the accumulation, and so does DeepSpeed. Only the gradient is scaled back."""
    if not uses_deepspeed(trainer):
        return loss
    return loss + (loss - loss.detach()) * (trainer.accumulate_grad_batches - 1)


def require_whole_windows(trainer: Trainer) -> None:
    """DeepSpeed steps after a fixed number of batches, so a short window would run into the next epoch's first."""
    batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
    if math.isinf(batches) and isinstance(trainer.limit_train_batches, int):
        batches = trainer.limit_train_batches
    if uses_deepspeed(trainer) and not math.isinf(batches) and batches % accumulation and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        raise OptionError(
            f"With DeepSpeed, an epoch must hold whole steps, but it has {batches} batches and accumulate_grad_batches "
            f"is {accumulation}. Make limit_train_batches a multiple of {accumulation}, or leave it out."
        )


def check_deepspeed_step(trainer: Trainer, ends_step: bool) -> None:
    """Before a batch: DeepSpeed keeps a count of its own, and must step where the data's step ends."""
    engine: Any = trainer.strategy.model
    if uses_deepspeed(trainer) and not trainer.fast_dev_run and engine.is_gradient_accumulation_boundary() != ends_step:  # type: ignore[attr-defined]
        raise unsupported_release("deepspeed", "its optimiser steps do not fall where the data's steps end")
