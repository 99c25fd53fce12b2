"""What people watch in Lightning beside the loss: token accuracy, each source's loss, and sample replies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from nemo_sft.batching.layouts import BatchView
from nemo_sft.core.errors import OptionError
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.modeling.tiles import Observer
from nemo_sft.trainers.figures import LOSS, TARGETS, WEIGHT, Tally, accuracy, mention_few_steps
from nemo_sft.trainers.replies import Reply, ReplySampler, as_markdown, generating_part, no_evaluation_data, show


class _TrainingFigures:
    """The tally of the optimiser step in training, and the sums that the loggers have not been given yet."""

    def __init__(self) -> None:
        self.step, self.tally = -1, Tally()
        self.unlogged: Tensor | float = 0.0


_figures: WeakKeyDictionary[Trainer, _TrainingFigures] = WeakKeyDictionary()


@contextmanager
def watched(module: LightningModule, batch: BatchView, source: str | None = None) -> Iterator[Observer | None]:
    """Yields the observer for a batch's loss, and then logs what it saw. `source` names an evaluated batch's."""
    trainer = module._trainer
    if trainer is not None and (trainer.evaluating or trainer.sanity_checking):
        yield (tally := Tally()).observer(batch)
        _log_evaluation(module, source, tally)
    elif trainer is not None and module._current_fx_name == "training_step":
        yield _training_observer(module, batch)
        _log_training(module)
    else:
        yield None


@torch.compiler.disable
def _training_observer(module: LightningModule, batch: BatchView) -> Observer:
    trainer, loader = module.trainer, module.trainer.train_dataloader
    delivery = loader.unconfirmed if isinstance(loader, BatchLoader) else None
    names = loader.plan.source_names if isinstance(loader, BatchLoader) else ()
    figures = _figures.setdefault(trainer, _TrainingFigures())
    if figures.tally.source_names != names:
        figures.step, figures.unlogged = -1, 0.0
    if figures.step != trainer.global_step:
        figures.step, figures.tally = trainer.global_step, Tally(names)
    return figures.tally.observer(batch, None if delivery is None else delivery.sources)


@torch.compiler.disable
def _log_training(module: LightningModule) -> None:
    """After a step's last batch, log its accuracy and its sources' losses on all ranks."""
    trainer = module.trainer
    if trainer.fit_loop._should_accumulate():
        return
    figures, loader = _figures[trainer], trainer.train_dataloader
    sums = trainer.strategy.reduce(figures.tally.take(module.device), reduce_op="sum")
    module.log("train_token_accuracy", accuracy(sums), batch_size=1)
    if not isinstance(loader, BatchLoader) or not (names := loader.plan.source_names):
        return
    # The plan tells which sources a step has, unless the Trainer's steps are no longer the plan's.
    delivery, as_planned = loader.unconfirmed, loader.geometry.accumulation == trainer.accumulate_grad_batches
    present = delivery.step.sources if delivery and as_planned else sums[:-1, WEIGHT].nonzero().flatten().tolist()
    losses = sums[:, LOSS] / sums[:, WEIGHT]
    # Lightning would give its loggers a source's last value again in each step that lacks the source.
    module.log_dict({f"train_loss/{names[each]}": losses[each] for each in present}, logger=False, batch_size=1)
    figures.unlogged = figures.unlogged + sums
    if trainer.loggers and trainer._logger_connector.should_update_logs:
        since_last_log, figures.unlogged = figures.tally.source_losses(figures.unlogged, "train_loss"), 0.0
        for logger in trainer.loggers:
            logger.log_metrics(since_last_log, step=trainer.fit_loop.epoch_loop._batches_that_stepped)


@torch.compiler.disable
def _log_evaluation(module: LightningModule, source: str | None, tally: Tally) -> None:
    """Log a batch's accuracy on all ranks. Lightning averages the batches by their targets."""
    sums = module.trainer.strategy.reduce(tally.take(module.device), reduce_op="sum")
    name = "test_token_accuracy" if module.trainer.testing else "val_token_accuracy"
    names = [name] if source is None else [name, f"{name}/{source}"]
    module.log_dict(dict.fromkeys(names, accuracy(sums)), batch_size=int(sums[:, TARGETS].sum()), sync_dist=True)


def mention_a_short_fit(trainer: Trainer) -> None:
    """A user who has limited the steps or the batches knows how few they are."""
    loader, epochs, limit = trainer.train_dataloader, trainer.max_epochs or 0, trainer.limit_train_batches
    if isinstance(loader, BatchLoader) and loader.has_length and epochs > 0 and isinstance(limit, float) and limit == 1:
        steps = epochs * -(-len(loader) // trainer.accumulate_grad_batches)
        if not 0 <= trainer.max_steps <= steps:
            mention_few_steps(loader, epochs, "max_epochs")


class SampleReplies(Callback):
    """Answers held-out prompts after each validation. An `SFTModule` with `sample_replies` adds it to its Trainer."""

    def __init__(self, module: LightningModule, count: int) -> None:
        trainer: Any = module.trainer
        self._module: Any = module
        if not hasattr(data := trainer.datamodule, "_splits"):
            raise OptionError(
                "sample_replies takes its prompts and its tokenizer from an SFTDataModule. Pass one to the Trainer as "
                "datamodule=, or set sample_replies=0."
            )
        if (split := data._splits.get("val")) is None:
            raise no_evaluation_data("SFTDataModule(val=...)")
        generating_part(module.model)  # type: ignore[arg-type]
        data._data.plan(*data._running("val"))
        self._sampler = ReplySampler(count, [split], data.tokenizer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking or module is not self._module:
            return
        with trainer.precision_plugin.forward_context():
            root = trainer.strategy.model or module
            replies = self._sampler.replies(self._module.model, root, trainer.precision_plugin.convert_input)
        if trainer.is_global_zero:
            show(replies, trainer.global_step)
            for logger in trainer.loggers:
                _log_text(logger, replies, trainer.global_step)


def attach_sample_replies(module: LightningModule, count: int, stage: str) -> None:
    """Call it in `setup`. As a callback, it outlives a subclass's own validation hooks."""
    trainer: Any = module.trainer
    others = [callback for callback in trainer.callbacks if not isinstance(callback, SampleReplies)]
    trainer.callbacks = [SampleReplies(module, count), *others] if count and stage in ("fit", "validate") else others


def _log_text(logger: Any, replies: list[Reply], step: int) -> None:
    if hasattr(logger, "log_text"):  # Weights & Biases.
        logger.log_text("sample_replies", columns=list(Reply._fields), data=list(map(list, replies)), step=step)
    elif hasattr(getattr(logger, "experiment", None), "add_text"):  # TensorBoard.
        logger.experiment.add_text("sample_replies", as_markdown(replies), step)
