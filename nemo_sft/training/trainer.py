"""transformers' Trainer, on the same schedule as the DataModule."""

import inspect
import json
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from nemo_sft.batching.collators import PackingCollator, PaddingCollator
from nemo_sft.batching.layouts import Layout
from nemo_sft.errors import OptionError, SFTDataError
from nemo_sft.options import Options
from nemo_sft.packing.schedule import Geometry
from nemo_sft.training.cross_entropy import batch_loss, count_targets, model_inputs, summed_cross_entropy, targets_of
from nemo_sft.training.feed import BUFFER_SIZE, Feed, load_tokenizer
from nemo_sft.training.isolation_guard import IsolationGuard
from nemo_sft.training.loader import BatchLoader, EvaluationLoader
from nemo_sft.training.mixture import SourceShare, as_part
from nemo_sft.training.plans import TablePlan
from nemo_sft.training.stream_plan import StreamPlan
from nemo_sft.training.throughput import Throughput

_STATE_FILE = "data_position.json"


class PackedTrainer(Trainer):
    """A Trainer whose batch sizes count packs, and whose loss, evaluation and resume are exact.

    `train_dataset` and `eval_dataset` take whatever `SFTDataModule`'s splits do. `data_collator` is not needed; a
    `PackingCollator` or `PaddingCollator` given there supplies the defaults of the arguments below.

    Args:
        seq_length: The width of a pack. By default, the longest example's, so that no batch is larger than the
            largest padded one would be.
        packing: As for `SFTDataModule`, like `shuffle`, `pad_to_multiple_of` and `buffer_size`.
        **options: Trainer's other arguments, and options of `make_sft_dataset`.
    """

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: PackingCollator | PaddingCollator | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        seq_length: int | None = None,
        packing: bool | Literal["first_fit"] | None = None,
        shuffle: bool = True,
        pad_to_multiple_of: int | None = None,
        buffer_size: int = BUFFER_SIZE,
        **options: Any,
    ) -> None:
        own = {name: options.pop(name) for name in inspect.signature(Trainer.__init__).parameters if name in options}
        tokenizer = load_tokenizer(options.pop("tokenizer", processing_class))
        Options.parse(**options)
        layout = _layout_of(data_collator, tokenizer, pad_to_multiple_of)
        saved_with_model = tokenizer if hasattr(tokenizer, "save_pretrained") else None
        super().__init__(model, args, data_collator, None, _single(eval_dataset), saved_with_model, **own)
        if self.args.n_gpu > 1 or self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise OptionError(
                "PackedTrainer gives each device its own packs. Start one process a device, with torchrun or "
                "accelerate launch, and without tensor, context or sequence parallelism."
            )
        self._feed = Feed(
            tokenizer,
            seq_length=getattr(data_collator, "_seq_length", None) if seq_length is None else seq_length,
            packing=not isinstance(data_collator, PaddingCollator) if packing is None else packing,
            layout=layout,
            shuffle=shuffle,
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
            buffer_size=buffer_size,
            options=options,
        )
        self.train_dataset = train_dataset
        self._plans: dict[str, tuple[Any, TablePlan | StreamPlan]] = {}
        self._guard = IsolationGuard()
        self._throughput = Throughput()
        self._checkpoint: Path | None = None
        self._fetched_at_step: int | None = None
        # Summed loss and targets of the evaluation in progress.
        self._evaluated = torch.zeros(2, dtype=torch.float64)
        # Bad rows should stop the run now, not at its first evaluation.
        if train_dataset is not None:
            self._plan("train", train_dataset, self._train_batch_size)
        evaluated = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"eval": self.eval_dataset}
        for name, split in evaluated.items():
            if split is not None:
                self._plan(name, split, self.args.eval_batch_size, training=False)

    def shares(self, epoch: int = 0) -> list[SourceShare]:
        """What each training source gives to an epoch."""
        return self._plan("train", self.train_dataset, self._train_batch_size).shares(epoch)

    def get_train_dataloader(self) -> BatchLoader:
        if self.train_dataset is None:
            raise OptionError("Training needs a train_dataset.")
        plan = self._plan("train", self.train_dataset, self._train_batch_size)
        return self._loader(BatchLoader, plan, self.args.gradient_accumulation_steps)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        name, split = "eval", self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(split, str) and isinstance(self.eval_dataset, dict) and split in self.eval_dataset:
            name, split = split, self.eval_dataset[split]
        if split is None:
            raise OptionError("Evaluation needs an eval_dataset.")
        plan = self._plan(name, split, self.args.eval_batch_size, training=False)
        return self._loader(EvaluationLoader, plan, 1) if self.compute_metrics is None else self._unpacked(plan)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        return self._unpacked(self._plan("test", test_dataset, self.args.eval_batch_size, training=False))

    def _plan(self, name: str, split: Any, batch_size: int, *, training: bool = True) -> TablePlan | StreamPlan:
        key = name if training else f"evaluated {name}"
        planned, plan = self._plans.get(key, (None, None))
        if plan is None or planned is not split or plan.rules.batch_size != batch_size:
            quiet = not self.is_world_process_zero()
            with self.args.main_process_first(desc="preparing data"):
                datasets = self._feed.prepare(split, name, quiet=quiet)
            workers = self.args.dataloader_num_workers
            plan = self._feed.plan(split, datasets, batch_size, training=training, num_workers=workers, quiet=quiet)
            self._plans[key] = split, plan
        return plan

    def _loader(self, kind: type[BatchLoader], plan: TablePlan | StreamPlan, accumulation: int) -> BatchLoader:
        # Not passed to Accelerate, which would shard it a second time.
        args = self.args
        geometry = Geometry(args.process_index, args.world_size, accumulation)
        pin_memory = args.dataloader_pin_memory and args.device.type == "cuda"
        return kind(plan, geometry, num_workers=args.dataloader_num_workers, pin_memory=pin_memory)

    def _unpacked(self, plan: TablePlan | StreamPlan) -> DataLoader:
        """Predictions are wanted one row an example, in order."""
        if not isinstance(plan, TablePlan):
            raise OptionError("Predictions and compute_metrics need prepared data, not a stream.")
        indices: Any = range(plan.size)
        loader = DataLoader(indices, self.args.eval_batch_size, collate_fn=plan.padded)
        return self.accelerator.prepare(loader)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        self._confirm_step()
        self._fetched_at_step = self.state.global_step
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        in_flight = self._training_loader.in_flight
        return batches, torch.tensor(in_flight[0].step.targets, device=device) if in_flight else None

    def _confirm_step(self) -> None:
        """Batches count as trained once the weights have moved. A checkpoint on SIGTERM may come just before that."""
        if self._fetched_at_step not in (None, self.state.global_step):
            while (delivery := self._training_loader.confirm()) is not None:
                if delivery.ends_step:
                    self._throughput.add(delivery.step)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This batch's part of the mean over `num_items_in_batch` targets, which counts those of all ranks."""
        self._guard(self.model, inputs)
        ranks = 1 if num_items_in_batch is None else self.args.world_size
        targets = count_targets(inputs).clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        if self.compute_loss_func is not None:
            outputs = model(**model_inputs(inputs))
            loss = self.compute_loss_func(outputs, inputs["labels"], num_items_in_batch=targets) * ranks
        else:
            smoothing = self.args.label_smoothing_factor
            summed, auxiliary, outputs = batch_loss(model, inputs, smoothing, all_logits=return_outputs)
            loss = (summed + auxiliary if model.training else summed) * ranks / targets
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._confirm_step()
            logs |= self._throughput.take()
        super().log(logs, start_time)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        return super().evaluate(_single(eval_dataset), ignore_keys, metric_key_prefix)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Trainer averages its batches' losses. This gives the mean over all targets instead."""
        self._evaluated, began = torch.zeros(2, dtype=torch.float64), time.perf_counter()
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        output.metrics[f"{metric_key_prefix}_loss"] = float(self._evaluated[0] / self._evaluated[1])
        self._throughput.exclude(time.perf_counter() - began)
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        inputs = self._prepare_inputs(inputs)
        packed_loader = isinstance(self.callback_handler.eval_dataloader, BatchLoader)
        with torch.no_grad(), self.compute_loss_context_manager():
            if packed_loader:
                loss, logits, counts = self.compute_loss(model, inputs), None, count_targets(inputs)
                sums = self.accelerator.gather(torch.stack([loss * counts, counts])[None])
            else:
                loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
                logits = outputs.logits
                # By row, so that Accelerate can drop the rows that it repeats to even out the ranks.
                sums = self.accelerator.gather_for_metrics(self._row_sums(logits, inputs, loss))
        self._evaluated += sums.cpu().double().sum(dim=0)
        return (loss, None, None) if prediction_loss_only or packed_loader else (loss, logits, inputs["labels"])

    def _row_sums(self, logits: Tensor, inputs: Mapping[str, Any], mean: Tensor) -> Tensor:
        targets = targets_of(inputs)
        counts = (targets >= 0).sum(dim=1)
        if self.compute_loss_func is not None:
            return torch.stack([mean * counts, counts], dim=1)
        row_loss = partial(summed_cross_entropy, label_smoothing=self.args.label_smoothing_factor)
        return torch.stack([torch.stack(list(map(row_loss, logits[:, -targets.shape[1] :], targets))), counts], dim=1)

    def num_examples(self, dataloader: Any) -> int:
        plan = getattr(dataloader, "plan", None)
        return plan.size if isinstance(plan, TablePlan) else super().num_examples(dataloader)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._checkpoint = Path(folder) if folder and not self.args.ignore_data_skip else None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: BatchLoader) -> tuple:
        self._training_loader, dataloader.in_flight = dataloader, deque()
        self._throughput = Throughput()
        epochs, epoch_steps, *totals, max_steps = super().set_initial_training_values(args, dataloader)
        if self._checkpoint is not None:
            saved = _read_state(self._checkpoint)
            dataloader.load_state_dict(saved["loader"])
            if dataloader.plan.rows is not None:
                # On another number of ranks, the same data takes another number of steps.
                position = dataloader.position
                extra = saved["global_step"] - position.epoch * epoch_steps - position.rows // dataloader.step_rows
                if args.max_steps > 0:
                    epochs = math.ceil((max_steps - extra) / epoch_steps)
                else:
                    max_steps += extra
        return epochs, epoch_steps, *totals, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Trainer derives the place from its step count, which is wrong for streams and after a change of ranks."""
        derived, loader = super()._init_training_state(*args, **kwargs), self._training_loader
        return derived if self._checkpoint is None else (loader.position.epoch, loader.batches_done)

    def get_resumed_dataloader(self, dataloader: BatchLoader, num_batches: int) -> BatchLoader:
        return dataloader

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            self._confirm_step()
            state = {"global_step": self.state.global_step, "loader": self._training_loader.state_dict()}
            Path(output_dir, _STATE_FILE).write_text(json.dumps(state, indent=2))


def _layout_of(collator: Any, tokenizer: Any, pad_to_multiple_of: int | None) -> Layout:
    if collator is None:
        # Nothing reads this layout's padding, so prepared data needs no tokenizer.
        padding = Layout("hf", 0) if tokenizer is None else Layout.for_tokenizer("hf", tokenizer)
    elif isinstance(collator, PackingCollator | PaddingCollator) and collator._layout.name == "hf":
        padding = collator._layout
    else:
        raise OptionError(
            "PackedTrainer makes its own batches. Leave out data_collator, or pass a PackingCollator or "
            'PaddingCollator with layout="hf".'
        )
    return Layout("hf", padding.pad_id, pad_to_multiple_of or padding.pad_to_multiple_of)


def _single(split: Any) -> Any:
    """Trainer would take `{"source": ..., **options}` for several named data sets."""
    return as_part(split) if isinstance(split, Mapping) and "source" in split else split


def _read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / _STATE_FILE).read_text())
    except FileNotFoundError:
        raise SFTDataError(
            f"{checkpoint} has no {_STATE_FILE}, so the place in the data is unknown: PackedTrainer did not write it, "
            "or wrote it with save_only_model. Set ignore_data_skip=True to start the epoch afresh."
        ) from None
