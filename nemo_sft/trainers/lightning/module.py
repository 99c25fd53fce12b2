"""A LightningModule that fine-tunes a Hugging Face causal model."""

import copy
import math
import os
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from nemo_sft.batching.layouts import BatchView
from nemo_sft.core.errors import OptionError, import_extra
from nemo_sft.core.options import require_choice, require_count
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.modeling.compat import enable_checkpointing
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.models import load_model, with_adapters
from nemo_sft.modeling.terms import total_weight
from nemo_sft.modeling.towers import freeze_towers, optimised_parameters
from nemo_sft.serving.embeddings import require_known_ids
from nemo_sft.trainers.lightning.loss import planned_weight, sum_over_ranks, token_mean_loss, uses_deepspeed
from nemo_sft.trainers.lightning.reloading import ReloadableModule
from nemo_sft.trainers.lightning.saving import SavingModule
from nemo_sft.trainers.lightning.watching import attach_sample_replies, watched
from nemo_sft.trainers.tower import TowerSetting
from nemo_sft.trainers.trial import ModelTrial


class SFTModule(SavingModule, ReloadableModule):
    """Trains `model` with a token-exact loss, and logs `train_loss`, `val_loss`, `test_loss` and token accuracy.

    Its checkpoints hold these arguments, so `load_from_checkpoint` needs none if the model was given by name.

    >>> from lightning import Trainer
    >>> module = SFTModule(model, lr=1e-4)
    >>> data = SFTDataModule("train.jsonl", tokenizer=tokenizer, seq_length=256)
    >>> Trainer(max_steps=1, enable_progress_bar=False, enable_model_summary=False).fit(module, datamodule=data)
    >>> module.save_pretrained("tuned")

    Args:
        model: A causal language model, or the name or folder to load one from, in float32.
        lr: The peak learning rate.
        weight_decay: AdamW's decay, which spares biases and norms.
        optimizer: Makes the optimiser from the trainable parameters, in place of AdamW. A bare class gets `lr`.
        schedule: What the learning rate does after warm-up. "linear" and "cosine" reach 0 at the last step.
        warmup_steps: Optimiser steps of linear warm-up, or below 1, a share of all steps.
        label_smoothing: Applied in training only.
        lora: Arguments of PEFT's `LoraConfig`, to train adapters only. A model that has adapters already needs none.
            The rows of tokens that the data holds and the model never learned are trained too.
        train_tower: Whether images train the vision tower too, or the adapters on it. They do train its projector.
        gradient_checkpointing: Recompute activations in the backward pass.
        packed_attention: By default, the model gets packed attention at its first pack, if that is exact for it.
            True warns if it is not, and False keeps the attention that the model has.
        sample_replies: How many held-out prompts are answered at each validation, and shown beside their references.
    """

    def __init__(
        self,
        model: str | nn.Module,
        lr: float = 2e-5,
        *,
        weight_decay: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        schedule: Literal["constant", "linear", "cosine"] = "constant",
        warmup_steps: float = 0,
        label_smoothing: float = 0.0,
        lora: dict[str, Any] | None = None,
        train_tower: bool = False,
        gradient_checkpointing: bool = False,
        packed_attention: bool | None = None,
        sample_replies: int = 0,
    ) -> None:
        super().__init__()
        require_choice("schedule", schedule, ("constant", "linear", "cosine"))
        for name, value in {"lr": lr, "weight_decay": weight_decay, "warmup_steps": warmup_steps}.items():
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise OptionError(f"{name} must be a number of at least 0, not {value!r}.")
        if not 0 <= label_smoothing < 1:
            raise OptionError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing!r}.")
        self.sample_replies = require_count("sample_replies", sample_replies, minimum=0)
        self._remember(
            model=model,
            lr=lr,
            weight_decay=weight_decay,
            optimizer=optimizer,
            schedule=schedule,
            warmup_steps=warmup_steps,
            label_smoothing=label_smoothing,
            lora=lora,
            train_tower=train_tower,
            gradient_checkpointing=gradient_checkpointing,
            packed_attention=packed_attention,
            sample_replies=sample_replies,
        )
        network: nn.Module = load_model(model) if isinstance(model, str | os.PathLike) else model
        if gradient_checkpointing:
            enable_checkpointing(network)
        config = None if lora is None else import_extra("peft", "lora").LoraConfig(**{"task_type": "CAUSAL_LM"} | lora)
        self._tower = TowerSetting(train_tower, copy.deepcopy(config))
        if config is not None:
            network = with_adapters(network, config)
        freeze_towers(network)
        self._tower.apply(network)
        self.model = network
        self.lr, self.weight_decay, self.label_smoothing = lr, weight_decay, label_smoothing
        self.schedule, self.warmup_steps, self._make_optimizer = schedule, warmup_steps, optimizer
        self._model_trial = ModelTrial(network, packed_attention)
        self._last_step: int | None = None
        self._step_loss: Tensor | float = 0.0
        # For loaders that cannot tell a step's total weight in advance: that seen so far, and the guess used meanwhile.
        self._weight_seen = self._weight_guessed = 0.0
        self._gradient_correction = 1.0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        attach_sample_replies(self, self.sample_replies, stage)

    def on_fit_start(self) -> None:
        # `from_pretrained` leaves a model in eval mode, and Lightning would train it so, without checkpointing.
        self.model.train()
        self._step_loss, self._weight_seen, self._weight_guessed = 0.0, 0, 0
        if uses_deepspeed(self.trainer) and type(self).backward is SFTModule.backward:
            # DeepSpeed never calls this hook, and Lightning would warn of an override that it has no need of.
            vars(self)["backward"] = partial(LightningModule.backward, self)
        elif isinstance(vars(self).get("backward"), partial):
            del vars(self)["backward"]

    def on_train_start(self) -> None:
        """A resumed run may take another number of steps: it has a later end, or another number of ranks."""
        self._check_model_against_data()
        trainer, loader = self.trainer, self.trainer.train_dataloader
        if isinstance(loader, BatchLoader) and loader.has_length and (trainer.max_epochs or 0) > 0:
            epoch_steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            done = loader.batches_done // trainer.accumulate_grad_batches
            last = trainer.global_step + ((trainer.max_epochs or 0) - trainer.current_epoch) * epoch_steps - done
            self._last_step = min(last, trainer.max_steps) if trainer.max_steps > 0 else last
        if trainer.global_step and isinstance(scheduler := self.lr_schedulers(), LambdaLR):
            # The checkpoint holds the old schedule's next rate, which is 0 if that schedule had ended.
            groups = scheduler.optimizer.param_groups
            for group, peak, rate in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
                group["lr"] = peak * rate(scheduler.last_epoch)

    def training_step(self, batch: BatchView, batch_idx: int) -> Tensor:
        require_known_ids(self.model, batch)
        if self._trainer is None:
            return token_mean_loss(self, self.model, batch, label_smoothing=self.label_smoothing)
        if planned_weight(self.trainer) is None:
            loss = self._provisional_loss(batch)
        else:
            loss = token_mean_loss(self, self.model, batch, label_smoothing=self.label_smoothing)
        self._add_to_step(loss, batch_idx)
        return loss

    @torch.compiler.disable  # The compiler fails on Lightning's logging.
    def _add_to_step(self, loss: Tensor, batch_idx: int) -> None:
        accumulation = self.trainer.accumulate_grad_batches
        self._step_loss = self._step_loss + loss.detach() / accumulation
        if (batch_idx + 1) % accumulation == 0 or self.trainer.is_last_batch:
            self._gradient_correction = correction = self._correction()
            self.log("train_loss", self._step_loss * correction, prog_bar=True, sync_dist=True, batch_size=1)
            self._step_loss, self._weight_seen, self._weight_guessed = 0.0, 0, 0

    def validation_step(self, batch: BatchView, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        require_known_ids(self.model, batch)
        return token_mean_loss(self, self.model, batch)

    def test_step(self, batch: BatchView, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.validation_step(batch, batch_idx)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Gradients are corrected here, ahead of the hooks in which callbacks and subclasses read them."""
        super().backward(loss, *args, **kwargs)
        if self._gradient_correction != 1:
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(self._gradient_correction)
        self._gradient_correction = 1.0

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self._last_step = None
        optimizer = self._optimizer(optimised_parameters(self))
        if self.schedule == "constant" and not self.warmup_steps:
            return optimizer
        total = self._total_steps() if self.schedule != "constant" or self.warmup_steps < 1 else 0
        warmup = math.ceil(self.warmup_steps * total if self.warmup_steps < 1 else self.warmup_steps)

        # A function is left out of the scheduler's state, so a resumed run may lengthen the schedule.
        def rate(step: int) -> float:
            return _rate(step, self.schedule, warmup, self._last_step or total)

        scheduler = LambdaLR(optimizer, rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if isinstance(self._make_optimizer, type):
            return self._make_optimizer(parameters, lr=self.lr)
        if self._make_optimizer is not None:
            return self._make_optimizer(parameters)
        # By name, because FSDP flattens parameters.
        spared = {id(value) for name, value in self.named_parameters() if _spared_from_decay(name)}
        groups = [
            {"params": [value for value in parameters if id(value) not in spared], "weight_decay": self.weight_decay},
            {"params": [value for value in parameters if id(value) in spared], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW([group for group in groups if group["params"]], lr=self.lr)

    def _total_steps(self) -> int:
        trainer = self.trainer
        by_steps_alone = trainer.max_epochs == -1 and trainer.max_steps > 0
        total = trainer.max_steps if by_steps_alone else trainer.estimated_stepping_batches
        if not 0 <= total < math.inf:
            raise OptionError("This schedule needs the number of steps, and that is unknown. Set Trainer(max_steps=).")
        return int(total)

    def _provisional_loss(self, batch: BatchView) -> Tensor:
        """Scaled as if all the step's batches weighed as much as its first; `_correction` mends that."""
        if uses_deepspeed(self.trainer) and self.trainer.accumulate_grad_batches > 1:
            raise OptionError(
                "With DeepSpeed and accumulate_grad_batches, the loss must know the targets of the batches still to "
                "come. Use Trainer.fit(..., datamodule=SFTDataModule(...)), or accumulate_grad_batches=1."
            )
        self._model_trial.before_batch(self.model, batch)
        with watched(self, batch) as observer:
            loss = batch_loss(self.model, batch, self.label_smoothing, observer=observer)
        accumulation, weight = self.trainer.accumulate_grad_batches, float(sum_over_ranks(total_weight(batch)))
        self._weight_seen += weight
        self._weight_guessed = self._weight_guessed or (weight or 1) * accumulation
        return (loss.cross_entropy + loss.auxiliary) * (self.trainer.world_size * accumulation / self._weight_guessed)

    def _correction(self) -> float:
        return self._weight_guessed / self._weight_seen if self._weight_seen else 1.0


def _spared_from_decay(name: str) -> bool:
    owner, _, kind = name.lower().rpartition(".")
    return kind == "bias" or "norm" in owner.rpartition(".")[2] or owner.rpartition(".")[2].startswith("ln")


def _rate(step: int, schedule: str, warmup: int, total: int) -> float:
    """The share of the peak learning rate. No step gets 0."""
    if step < warmup:
        return (step + 1) / warmup
    if schedule == "constant":
        return 1.0
    progress = min((step - warmup) / max(total - warmup, 1), 1.0)
    return 1 - progress if schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
