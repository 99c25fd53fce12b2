"""What people watch in a Trainer beside the loss: token accuracy, each source's loss, and sample replies."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Trainer

from nemo_sft.batching.layouts import BatchView
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.modeling.terms import terms_of
from nemo_sft.modeling.tiles import Observer, term_losses
from nemo_sft.trainers.figures import CORRECT, TARGETS, Tally, accuracy
from nemo_sft.trainers.replies import ReplySampler, as_markdown, show


class Figures:
    """The tallies of one call of `train`: since the last log, and over the whole call."""

    def __init__(self, source_names: Sequence[str] = ()) -> None:
        self._training, self._evaluation = Tally(source_names), Tally()
        self._logged = torch.zeros(len(source_names) + 1, 4, dtype=torch.float64, device="cpu")
        # The sources of the examples of each batch that the step has left, and of the batch in training.
        self._coming: deque[np.ndarray | None] = deque()
        self._sources: np.ndarray | None = None
        self._evaluating = self._ended = False

    def begin_step(self, loader: BatchLoader) -> None:
        self._coming, self._sources = deque(delivery.sources for delivery in loader.all_unconfirmed), None

    def begin_batch(self) -> None:
        self._sources = self._coming.popleft() if self._coming else None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around the loss of one evaluated batch, which `evaluated` then tells of."""
        self._evaluation, self._evaluating = Tally(), True
        try:
            yield
        finally:
            self._evaluating = False

    def evaluated(self, device: torch.device) -> Tensor:
        """The correct targets and all targets that this rank has scored of that batch."""
        return self._evaluation.take(device)[0, CORRECT:]

    def observer(self, batch: BatchView, *, training: bool) -> Observer | None:
        if self._evaluating:
            return self._evaluation.observer(batch)
        return self._training.observer(batch, self._sources) if training else None

    def for_log(self, trainer: Trainer, logs: Mapping[str, float]) -> dict[str, float]:
        """What to add to a log. Only Trainer's own two are made on all ranks, which adding up needs."""
        is_last = "train_runtime" in logs
        if self._ended or not (is_last or ("loss" in logs and trainer.control.should_log)):
            return {}
        self._ended = is_last
        sums = trainer.accelerator.reduce(self._training.take(trainer.args.device), "sum").cpu()
        self._logged += sums
        # The last log's `train_loss` is the mean over the whole call, and so are the figures beside it.
        sums, prefix = (self._logged, "train_") if is_last else (sums, "")
        figures = {f"{prefix}mean_token_accuracy": float(accuracy(sums))} if sums[:, TARGETS].any() else {}
        return figures | self._training.source_losses(sums, f"{prefix}loss")


def observe_outputs(observer: Observer | None, outputs: Any, batch: BatchView, shape: Sequence[int]) -> None:
    """Score the logits that a loss of the user's own is about to be given. `shape` is that of the labels."""
    logits = outputs if isinstance(outputs, Tensor) else getattr(outputs, "logits", None)
    if observer is not None and isinstance(logits, Tensor) and logits.ndim == 3 and logits.shape[1] >= shape[1]:
        term_losses(logits.detach()[:, -shape[1] :].flatten(0, 1), terms_of(batch), observer=observer)


def show_replies(trainer: Trainer, sampler: ReplySampler) -> None:
    """Every rank must call."""
    with trainer.accelerator.autocast():
        replies = sampler.replies(trainer.model, trainer.model_wrapped, trainer._prepare_input)
    if trainer.is_world_process_zero():
        show(replies, step := trainer.state.global_step)
        for callback in trainer.callback_handler.callbacks:
            if (tensorboard := getattr(callback, "tb_writer", None)) is not None:
                tensorboard.add_text("sample_replies", as_markdown(replies), step)
