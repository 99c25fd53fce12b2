"""Keeps transformers' training loop and the training loader in step, across epochs and resumes."""

import json
import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from nemo_sft.core.errors import SFTDataError
from nemo_sft.loading.history import History
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.position import Position
from nemo_sft.loading.throughput import Throughput
from nemo_sft.modeling.compat import StepsAnEpoch, unsupported_release
from nemo_sft.modeling.terms import divisor, has_weights, total_weight
from nemo_sft.modeling.transfer import move_batch

_STATE_FILE = "data_position.json"


class ScheduledTrainer(Trainer):
    """A Trainer for a `BatchLoader`, whose `compute_loss` divides by the total weight of the whole step."""

    loss_is_scaled_for_ga = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Releases that ignore the attribute above go by this one, and would divide by the accumulation again.
        self.model_accepts_loss_kwargs = True
        self._throughput = Throughput()
        self._history = History()
        # None where a subclass brings a loader of its own, which Trainer then runs as usual.
        self._training_loader: Any = None
        # Steps that changes in the number of ranks have added to the run.
        self._extra_steps = 0
        self._checkpoint: Path | None = None
        # From the checkpoint, until the first step is fetched.
        self._resuming: tuple[dict[str, Any], StepsAnEpoch] | None = None
        self._trainers_iterator: Iterator | None = None
        self._batches: Iterator[dict[str, Any]] = iter(())
        self._fetched_at_step: int | None = None
        self._save_check = _SaveCheck()
        self.add_callback(self._save_check)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._checkpoint = Path(folder) if folder and not self.args.ignore_data_skip else None
        self._prepare_model(Path(folder) if folder else None)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:  # An unfinished epoch would keep its workers alive.
            self._trainers_iterator, self._batches = None, iter(())

    def _prepare_model(self, checkpoint: Path | None) -> None:
        """The last chance to change the model's parameters, before Trainer wraps it and reads the checkpoint."""

    def set_initial_training_values(self, args: TrainingArguments, dataloader: BatchLoader, *more: Any) -> tuple:
        self._training_loader = dataloader if isinstance(dataloader, BatchLoader) else None
        self._throughput, self._resuming, self._fetched_at_step, self._extra_steps = Throughput(), None, None, 0
        dataloader.in_flight = deque()
        dataloader.history = self._history = History()
        epochs, epoch_steps, *totals, max_steps = super().set_initial_training_values(args, dataloader, *more)
        if self._checkpoint is None or self._training_loader is None:
            return epochs, epoch_steps, *totals, max_steps
        saved = read_state(self._checkpoint)
        dataloader.load_state_dict(saved["loader"])
        epoch, steps_done = dataloader.position.epoch, dataloader.position.rows // dataloader.step_rows
        if dataloader.plan.rows is not None:
            # On another number of ranks, the same data takes another number of steps.
            extra = saved["global_step"] - epoch * epoch_steps - steps_done
            # An epoch that a callback stopped has fewer steps too, but shortens no schedule.
            if math.prod(saved["loader"]["step"].values()) == dataloader.step_rows:
                extra = saved.get("extra_steps", extra)
            self._extra_steps = extra
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - extra) / epoch_steps)
            else:
                max_steps += extra
        self._resuming = saved["loader"], StepsAnEpoch(epoch_steps, epoch, steps_done)
        return epochs, self._resuming[1], *totals, max_steps

    def get_resumed_dataloader(self, dataloader: BatchLoader, num_batches: int) -> BatchLoader:
        return dataloader if self._training_loader else super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        if (loader := self._training_loader) is None:
            batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
            if any(map(has_weights, batches)):  # Trainer counts labels.
                own = sum(total_weight(batch).to(device) for batch in batches)
                count = divisor(self.accelerator.gather(own).sum())
            return batches, count
        if self._resuming is not None:
            (state, steps), self._resuming = self._resuming, None
            if not steps.was_used:
                raise unsupported_release("transformers", "its Trainer did not resume at the saved place in the data")
            # Again, as Trainer may have read the loader since, to count its tokens.
            loader.load_state_dict(state)
        if self._fetched_at_step == self.state.global_step and epoch_iterator is self._trainers_iterator:
            raise unsupported_release("transformers", "its Trainer took no optimiser step after a step's last batch")
        self._confirm_step()
        if epoch_iterator is not self._trainers_iterator:
            # After a resume, an earlier Trainer's iterator would skip batches that the loader has skipped already.
            self._trainers_iterator, self._batches = epoch_iterator, iter(loader)
        batches = list(islice(self._batches, loader.geometry.accumulation))
        self._fetched_at_step = self.state.global_step if batches else None
        if not (batches and loader.in_flight):
            self.control.should_epoch_stop = True
            return [], None
        loader.begin_step(self.state.global_step)
        return batches, torch.full((), loader.in_flight[0].step.weight, device=device)

    def _confirm_step(self) -> None:
        """Batches count as trained once the weights have moved. A checkpoint on SIGTERM may come just before that."""
        if self._fetched_at_step not in (None, self.state.global_step):
            while (delivery := self._training_loader.confirm()) is not None:
                if delivery.ends_step:
                    self._throughput.add(delivery.step)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        return super().training_step(model, move_batch(inputs, self.args.device), num_items_in_batch)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._confirm_step()
            logs |= self._throughput.take()
        super().log(logs, start_time)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self._save_check.saved_step = self.state.global_step
        if self.args.should_save and (loader := self._training_loader) is not None:
            self._confirm_step()
            if self.control.should_epoch_stop:
                loader.position = Position(loader.epoch + 1)
            steps = {"global_step": self.state.global_step, "extra_steps": self._extra_steps}
            state = steps | {"loader": loader.state_dict()}
            Path(output_dir, _STATE_FILE).write_text(json.dumps(state, indent=2))


class _SaveCheck(TrainerCallback):
    """The place in the data is saved by a private hook, so its absence must show now and not at a resume."""

    saved_step: int | None = None

    def on_save(self, args: TrainingArguments, state: Any, control: Any, **_: Any) -> None:
        if not args.save_only_model and self.saved_step != state.global_step:
            raise unsupported_release("transformers", "its Trainer saved a checkpoint without the place in the data")


def require_undivided(gradient: Tensor) -> None:
    """A hook for a loss that is already its batch's part of the step's mean."""
    if gradient.item() != 1:
        raise unsupported_release("transformers", f"Trainer or Accelerate multiplied the loss by {gradient.item():g}")


def read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / _STATE_FILE).read_text())
    except FileNotFoundError:
        raise SFTDataError(
            f"{checkpoint} has no {_STATE_FILE}, so the place in the data is unknown: PackedTrainer did not write it, "
            "or wrote it with save_only_model. Set ignore_data_skip=True to start the epoch afresh."
        ) from None
