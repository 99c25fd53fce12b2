"""Keeps Lightning's loops and the training loader in step, and logs what each step trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from nemo_sft.core.errors import OptionError
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.throughput import Throughput
from nemo_sft.modeling.compat import unsupported_release
from nemo_sft.trainers.lightning.deepspeed import check_deepspeed_step, require_whole_windows

_RANDOM_STATES = "nemo_sft_random_states"


@dataclass
class PendingState:
    """A checkpoint's loader state, until training has taken it up."""

    state: Mapping[str, Any] | None = None


class LoaderSync(Callback):
    """`SFTDataModule` adds this to its Trainer, ahead of the callbacks that save checkpoints."""

    def __init__(self, data: LightningDataModule, pending: PendingState) -> None:
        self._data, self._pending = data, pending
        self._random_state: list[torch.Tensor] | None = None
        self._restore_random_state = False
        # The epoch and batch at which the loops were told to resume, until they are seen to.
        self._resumed_place: tuple[int, int] | None = None
        self._limit_val_batches: float | None = None
        self._throughput: Throughput | None = None

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning warns both of a missing validation loader and of an empty one, unless validation is off.
        if getattr(trainer, "datamodule", None) is self._data and self._data.val_dataloader() == []:
            self._limit_val_batches, trainer.limit_val_batches = trainer.limit_val_batches, 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        require_whole_windows(trainer)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._pending.state = None
        if self._limit_val_batches is not None:
            trainer.limit_val_batches, self._limit_val_batches = self._limit_val_batches, None

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._pending.state = None
        self._check_resumed_place(trainer, batch_idx)
        if isinstance(trainer.train_dataloader, BatchLoader) and trainer.train_dataloader.in_flight:
            trainer.train_dataloader.begin_step(
                trainer.global_step, batch=batch_idx, accumulation=trainer.accumulate_grad_batches
            )
            check_deepspeed_step(trainer, trainer.train_dataloader.in_flight[0].ends_step)
        if self._restore_random_state and self._random_state:
            torch.set_rng_state(self._random_state[0].cpu())
            if module.device.type == "cuda" and self._random_state[1:]:
                torch.cuda.set_rng_state(self._random_state[1].cpu(), module.device)
        self._restore_random_state = False
        self._throughput = self._throughput or Throughput()

    def _check_resumed_place(self, trainer: Trainer, batch_idx: int) -> None:
        wanted, self._resumed_place = self._resumed_place, None
        # A lowered limit_train_batches may leave nothing of the interrupted epoch.
        if wanted is not None and wanted[1] >= trainer.num_training_batches:
            return
        if wanted not in (None, found := (trainer.current_epoch, batch_idx)):
            raise unsupported_release("lightning", f"it resumed at epoch and batch {found}, and the data at {wanted}")

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loader = trainer.train_dataloader
        if not isinstance(loader, BatchLoader) or (delivery := loader.confirm()) is None or not delivery.ends_step:
            return
        self._random_state = [torch.get_rng_state()]
        if module.device.type == "cuda":
            self._random_state.append(torch.cuda.get_rng_state(module.device))
        if self._throughput is not None:
            self._throughput.add(delivery.step)
            module.log_dict(self._throughput.take(), batch_size=1)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._throughput = None

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Lightning saves no random state, and dropout needs each rank's."""
        states: list[Any] = [self._random_state] * trainer.world_size
        if trainer.world_size > 1 and dist.is_initialized():
            dist.all_gather_object(states, self._random_state)
        checkpoint[_RANDOM_STATES] = states

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._pending.state is None or "loops" not in checkpoint:
            return
        # Strategies that restore late may have made the loader already, to count the steps.
        loader = trainer.train_dataloader
        if not isinstance(loader, BatchLoader):
            loader = self._data.train_dataloader()
        elif loader.in_flight:
            raise OptionError(
                "The stream was started before the checkpoint was read. In configure_optimizers, use "
                "trainer.max_steps instead of trainer.estimated_stepping_batches."
            )
        loader.load_state_dict(self._pending.state)
        self._resumed_place = loader.position.epoch, loader.batches_done
        try:
            _move_loops(checkpoint["loops"]["fit_loop"], *self._resumed_place)
        except KeyError as error:
            raise unsupported_release("lightning", f"its checkpoint has no counter {error}") from error
        states = checkpoint.get(_RANDOM_STATES, [])
        if len(states) == trainer.world_size:
            self._random_state, self._restore_random_state = states[trainer.global_rank], True


def _move_loops(fit_loop: dict[str, Any], epoch: int, batches: int) -> None:
    """Rewrite Lightning's saved counters to say: `batches` batches into `epoch`, and nothing half done.

    As saved, they depend on the hook that saved them and on the number of ranks, and a run stopped by `max_steps`
    counts its unfinished epoch as finished. Lightning would then skip or repeat part of an epoch.
    """
    begun = epoch + (batches > 0)
    for scope in ("total", "current"):
        fit_loop["epoch_progress"][scope].update(ready=begun, started=begun, processed=epoch, completed=epoch)
    progress = fit_loop["epoch_loop.batch_progress"]
    # Gradients are not saved, so the batches of an unfinished step are trained again.
    progress["total"] = dict.fromkeys(progress["total"], progress["total"]["processed"])
    progress["current"] = dict.fromkeys(progress["current"], batches)
    progress["is_last_batch"] = False
    optimizer_steps = fit_loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]
    if optimizer_steps["completed"]:
        fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"] = optimizer_steps["completed"]
