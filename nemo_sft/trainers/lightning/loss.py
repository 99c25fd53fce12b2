"""Token-exact loss in Lightning: each target has the same share of a step's loss, however the step is split."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView, Layout, count_targets, require_hf_layout, require_no_pairs
from nemo_sft.core.errors import OptionError
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.modeling.compat import unsupported_release
from nemo_sft.modeling.isolation import guard_of
from nemo_sft.modeling.loss import BatchLoss, batch_loss
from nemo_sft.modeling.terms import divisor, has_weights, total_weight
from nemo_sft.trainers.lightning.watching import watched


def token_mean_loss(
    module: LightningModule, model: nn.Module | Tensor, batch: BatchView, *, label_smoothing: float = 0.0
) -> Tensor:
    """The loss to return from `training_step`, `validation_step` or `test_step`.

    In training, it is scaled so that, after Lightning's averaging over ranks and accumulated batches, the gradient is
    that of the weighted mean over all the step's targets. In validation and testing, it logs `val_loss` or
    `test_loss`, the plain mean over all the split's targets, and returns the mean of this batch on all ranks. If the
    split has named sources, it logs `val_loss/NAME` or `test_loss/NAME` for each too. Given a model, it also logs token
    accuracy, and in training on a `Mixture`, `train_loss/NAME`.

    >>> from lightning import LightningModule
    >>> class Tuner(LightningModule):
    ...     def training_step(self, batch, batch_idx):
    ...         return token_mean_loss(self, self.model, batch)

    Args:
        module: The LightningModule whose step this is.
        model: The causal model to run on `batch`, in the "hf" layout. For any other model or layout, compute the
            sum of the batch's token losses, each times its weight if it has one, and pass that instead.
        batch: The step's batch.
        label_smoothing: Applied in training, when a model is given.
    """
    require_no_pairs(batch)
    trainer = module._trainer
    evaluating = trainer is not None and (trainer.evaluating or trainer.sanity_checking)
    layout = None if trainer is None else _planned_layout(trainer)
    if isinstance(model, Tensor):
        if model.ndim:
            raise OptionError(f"Pass the model or the summed loss, not a tensor of shape {tuple(model.shape)}.")
        if evaluating:
            _require_unweighted(batch)
        loss = BatchLoss(model)
    else:
        require_hf_layout(batch, layout)
        trial = getattr(module, "_model_trial", None)
        (guard_of(model) if trial is None else trial.before_batch)(model, batch)
        with watched(module, batch, _source_in_hand(trainer) if trainer and evaluating else None) as observer:
            smoothing = 0.0 if evaluating else label_smoothing
            loss = batch_loss(model, batch, smoothing, weighted=not evaluating, observer=observer)
    if trainer is None:
        return (loss.cross_entropy + loss.auxiliary) / divisor(total_weight(batch))
    if evaluating:
        name = "test_loss" if trainer.testing else "val_loss"
        return _log_mean(module, name, _source_in_hand(trainer), loss.cross_entropy, count_targets(batch, layout))
    weight: Tensor | float | None = planned_weight(trainer)
    if weight is None:
        if trainer.accumulate_grad_batches > 1:
            raise OptionError(
                "With accumulate_grad_batches, token_mean_loss must know the targets of the batches still to come. "
                "Use Trainer.fit(..., datamodule=SFTDataModule(...)) with constant accumulation, or use SFTModule."
            )
        # Ranks that have the same batch count as often in this sum as in the world's size.
        weight = divisor(sum_over_ranks(total_weight(batch, layout)))
        return (loss.cross_entropy + loss.auxiliary) * trainer.world_size / weight
    _, world_size, accumulation, _ = trainer.train_dataloader.geometry  # type: ignore[union-attr]
    return _undo_second_division(trainer, (loss.cross_entropy + loss.auxiliary) * (world_size * accumulation / weight))


def uses_deepspeed(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DeepSpeedStrategy)


def _undo_second_division(trainer: Trainer, loss: Tensor) -> Tensor:
    """Lightning divides the loss by the accumulation, and so does DeepSpeed. Only the gradient is scaled back."""
    if not uses_deepspeed(trainer):
        return loss
    return loss + (loss - loss.detach()) * (trainer.accumulate_grad_batches - 1)


def _require_unweighted(batch: BatchView) -> None:
    mask = batch.get("loss_mask")
    if has_weights(batch) or (mask is not None and bool(((mask != 0) & (mask != 1)).any())):
        raise OptionError(
            "Validation loss is the plain token mean, but this batch has loss weights, which the sum may hold. "
            'Evaluate with SFTDataModule, which leaves them out, or on dataset.remove_columns("loss_weights").'
        )


def planned_weight(trainer: Trainer) -> float | None:
    """The total weight of the whole step now in training, if its batches come from an `SFTDataModule`."""
    loader = trainer.train_dataloader
    if not isinstance(loader, BatchLoader) or (delivery := loader.unconfirmed) is None:
        return None
    return delivery.step.weight if loader.geometry.accumulation == trainer.accumulate_grad_batches else None


def _running_loaders(trainer: Trainer) -> list[Any]:
    if trainer.training:
        given = trainer.train_dataloader
    elif trainer.evaluating or trainer.sanity_checking:
        given = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    else:
        return []
    return list(given.values() if isinstance(given, dict) else given if isinstance(given, list | tuple) else [given])


def _source_in_hand(trainer: Trainer) -> str | None:
    """The name of the evaluated batch's source. A key in the batch would reach the model."""
    loaders = _running_loaders(trainer)
    if len(loaders) != 1 or not isinstance(loader := loaders[0], BatchLoader) or not loader.sources_given:
        return None
    if loader.has_length:
        return loader.sources_given[-1]
    try:  # Lightning reads ahead in a loader that has no length.
        ahead = len(trainer._active_loop._data_fetcher.batches)  # type: ignore[union-attr]
    except AttributeError as error:
        raise unsupported_release("lightning", "it does not say how far it has read ahead in a stream") from error
    return loader.sources_given[-1 - ahead]


def _planned_layout(trainer: Trainer) -> Layout | None:
    """The layout of the batch in hand, if every loader that it may come from plans the same one."""
    loaders = _running_loaders(trainer)
    layouts = {loader.plan.layout if isinstance(loader, BatchLoader) else None for loader in loaders}
    return layouts.pop() if len(layouts) == 1 else None


def sum_over_ranks(values: Tensor) -> Tensor:
    values = values.detach().clone()
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(values)
    return values


@torch.compiler.disable
def _log_mean(module: LightningModule, name: str, source: str | None, total: Tensor, targets: Tensor) -> Tensor:
    # Summed here, because Lightning would average the ranks' counts as integers.
    total, targets = sum_over_ranks(torch.stack([total.float(), targets.to(total.device).float()]))
    mean = total / targets.clamp(min=1)
    module.log(name, mean, batch_size=int(targets), prog_bar=True, sync_dist=True)
    if source is not None:
        module.log(f"{name}/{source}", mean, batch_size=int(targets), sync_dist=True)
    return mean
