"""The LightningDataModule, and the callback that keeps Lightning's loops and the training loader in step."""

import math
import os
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, TypeAlias, Unpack

import torch
import torch.distributed as dist
from datasets import Dataset, IterableDataset
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from lightning.pytorch.utilities.model_helpers import is_overridden

from nemo_sft.batching.layouts import HuggingFaceLayout, layout_named
from nemo_sft.core.errors import OptionError, Origin, SFTDataError
from nemo_sft.core.options import FactoryOptions, Options, require_count
from nemo_sft.loading.data import BUFFER_SIZE, Loop, RunData, Split
from nemo_sft.loading.form import Form
from nemo_sft.loading.holdout import Holdout
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.mixture import Mixture, SourceShare, as_evaluated
from nemo_sft.loading.steps import Throughput
from nemo_sft.modeling.compat import unsupported_release
from nemo_sft.modeling.pieces import NOT_WITH_TENSOR_PARALLELISM, require_whole_groups
from nemo_sft.modeling.terms import move_batch
from nemo_sft.packing.schedule import Geometry
from nemo_sft.packing.trees import DEFAULT_GROUP_SIZE
from nemo_sft.pipeline.report import Report
from nemo_sft.serving.training_data import TrainingData
from nemo_sft.tokenization.loading import load_tokenizer
from nemo_sft.trainers.lightning.loss import uses_deepspeed
from nemo_sft.trainers.lightning.module import SFTModule
from nemo_sft.trainers.lightning.saving import DATA_OF_LOADER, SavingModule, shards_weights
from nemo_sft.trainers.lightning.watching import mention_a_short_fit
from nemo_sft.trainers.tower import prepare_for_images
from nemo_sft.trainers.trial import announce, own_method
from nemo_sft.trainers.waiting import prepare_on_all_ranks, with_all_ranks

# LightningCLI parses a configuration by these annotations, so they hold only types that YAML can spell.
_Split: TypeAlias = str | Mixture | list[Any] | dict[str, Any] | Dataset | IterableDataset | os.PathLike
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ()}
_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

_RANDOM_STATES = "nemo_sft_random_states"


class SFTDataModule(LightningDataModule):
    """Packed or padded batches for any number of ranks, resumable at any step.

    >>> data = SFTDataModule("train.jsonl", "val.jsonl", tokenizer=tokenizer, seq_length=256, batch_size=2)
    >>> next(iter(data.train_dataloader()))["input_ids"].shape
    torch.Size([2, 256])

    Args:
        train: A source, a prepared dataset, a `Mixture`, or `{"source": ..., **options}`. The pairs of
            `make_preference_dataset` are never split between packs, and are scored with `example_logprobs`.
        val: The same, or a mapping from names to sources. Those, and a Mixture's, each get `val_loss/NAME` too.
        test: The same, for testing.
        tokenizer: A tokenizer, or the name or folder to load one from.
        seq_length: The width of a pack, and the most tokens that an example may have.
        batch_size: Rows a batch, on each rank.
        val_size: A share or a count of each training source's rows, held out in place of `val` and chosen by `seed`.
            Rows with the same prompt, long passage or image stay on one side.
        val_groups: A column whose values say which rows stay on one side, in place of that rule.
        packing: True packs tightest; "first_fit" packs in arrival order; "by_length" pads as many examples of like
            length as `batch_size` packs would hold; False pads `batch_size` examples. By default True, or
            "by_length" for an `SFTModule` whose model cannot keep a pack's examples apart.
        layout: Whose batch keys to give.
        shuffle: Whether each training epoch gets new packs in a new order.
        seed: Decides that order.
        num_workers: Processes that collate batches, or that encode a stream.
        pad_to_multiple_of: As for the collators.
        pin_memory: By default, batches are pinned when they go to a CUDA device.
        buffer_size: The least number of a stream's examples that are shuffled and packed together.
        max_segments: The most examples in a pack, as MaxText's `max_segments_per_seq`.
        share_prefixes: Whether packs are trees, in which tokens that several examples start with are computed once.
            "rows" brings together only the examples of one row, and is the default for an `SFTModule` where it saves.
        max_group_size: The most examples that are brought together for such a prefix, or None for as many as fit.
        sequence_parallel: How many ranks share each pack. Each runs a piece of it, and `batch_size` is then a group's.
        data_parallel_rank: With `data_parallel_size`, which share of each step this process takes. Give both where
            ranks also split the model in a way that Lightning does not know of, as Megatron's do.
        **options: Those of `make_sft_dataset`. Each goes to the sources that it applies to, and must apply to one.
    """

    def __init__(
        self,
        train: _Split | None,
        val: _Split | None = None,
        test: _Split | None = None,
        *,
        tokenizer: Any,
        seq_length: int | None,
        batch_size: int = 1,
        val_size: int | float | None = None,
        val_groups: str | None = None,
        packing: bool | Literal["first_fit", "by_length"] | None = None,
        layout: Literal["hf", "nemo", "megatron", "maxtext"] = "hf",
        shuffle: bool = True,
        seed: int = 0,
        num_workers: int = 0,
        pad_to_multiple_of: int | None = None,
        pin_memory: bool | None = None,
        buffer_size: int = BUFFER_SIZE,
        max_segments: int | None = None,
        share_prefixes: bool | Literal["rows"] | None = None,
        max_group_size: int | None = DEFAULT_GROUP_SIZE,
        sequence_parallel: int = 1,
        data_parallel_rank: int | None = None,
        data_parallel_size: int | None = None,
        **options: Unpack[FactoryOptions],
    ) -> None:
        super().__init__()
        Options(**options)
        if packing is not False and seq_length is None:
            raise OptionError("Packing needs a seq_length. Give one, or pass packing=False.")
        holdout = Holdout.of(val_size, val_groups, train=train, val=val, val_name="val")
        self.tokenizer = load_tokenizer(tokenizer)
        self._data = RunData(
            partial(load_tokenizer, self.tokenizer),
            options,
            seq_length=seq_length,
            packing=packing,
            layout=layout_named(layout).for_tokenizer(self.tokenizer, pad_to_multiple_of).shared_by(sequence_parallel),
            shuffle=shuffle,
            seed=seed,
            buffer_size=buffer_size,
            max_segments=max_segments,
            share_prefixes=share_prefixes,
            max_group_size=max_group_size,
            takes_pairs=True,
            holdout=holdout,
        )
        self.batch_size = require_count("batch_size", batch_size)
        self.num_workers = require_count("num_workers", num_workers, minimum=0)
        self.pin_memory = pin_memory
        self._sequence_parallel = sequence_parallel
        self._stated = _stated_geometry(data_parallel_rank, data_parallel_size, sequence_parallel)
        given = {"train": train, "val": holdout or as_evaluated(val, "val"), "test": as_evaluated(test, "test")}
        self._splits = {
            name: self._data.split(name, split, training=name == "train")
            for name, split in given.items()
            if split is not None
        }

    def prepare_data(self) -> None:
        """Fill the cache. With several ranks `setup` does, where one's error can reach the others."""
        if self.trainer is not None and self.trainer.world_size > 1:
            return
        for name in self._names(self.trainer.state.fn if self.trainer else None):
            self._data.prepare(self._splits[name], quiet=self._quiet)

    def setup(self, stage: str | None = None) -> None:
        """Open the stage's splits, and refuse any row that cannot be trained on."""
        trainer: Any = self.trainer
        if trainer is not None and self._sequence_parallel > 1:
            _require_ranks_to_share(trainer, self._sequence_parallel)
        ranks = 1 if trainer is None else trainer.world_size
        if trainer is not None and self._stated is not None:
            _require_even_shares(self._stated, ranks)
        for name in self._names(stage):
            if trainer is not None:
                goes_first = trainer.local_rank == 0 if self.prepare_data_per_node else trainer.is_global_zero
                prepare_on_all_ranks(self._data, self._splits[name], ranks, goes_first, quiet=self._quiet)
                self._splits[name].take_form(self._chosen_form(self._splits[name]))
            with with_all_ranks(ranks):
                plan = self._data.plan(*self._running(name))
            if trainer is not None and trainer.lightning_module is not None:
                prepare_for_images(trainer.lightning_module, plan, sharded=shards_weights(trainer))
            if trainer is not None and trainer.world_size > 1:
                self._data.loader(*self._running(name)).require_same_data_on_all_ranks(all_ranks_call=True)
        if trainer is not None and stage == "fit":
            others = [callback for callback in trainer.callbacks if not isinstance(callback, LoaderSync)]
            trainer.callbacks = [LoaderSync(self, self._data, self._splits.get("train")), *others]
            if "train" in self._splits:
                if isinstance(module := trainer.lightning_module, SavingModule):
                    module._fit_to_data(self._data.plan(*self._running("train")))
                if isinstance(self._splits["train"].given, Mixture):
                    rank_zero_info("\n".join(map(str, self.shares())))

    def _chosen_form(self, split: Split) -> Form | None:
        """The form that suits the model of an `SFTModule`. Any other module is known to take only what was asked."""
        trainer: Any = self.trainer
        module, strategy = trainer.lightning_module, trainer.strategy
        facts = self._data.facts(split, quiet=self._quiet)
        if not isinstance(module, SFTModule) or not isinstance(facts.layout, HuggingFaceLayout):
            return None
        if type(strategy) in (SingleDeviceStrategy, DDPStrategy) and not is_overridden("configure_model", module):
            # Lightning is about to do the same. Other strategies move only a part of the model to each device.
            strategy.precision_plugin.convert_module(module)
            strategy.model_to_device()
        # Pairs need a step of the user's own, which scores them with `example_logprobs`, and that reads trees.
        steps = () if facts.holds_pairs else ("training_step", "validation_step", "test_step")
        no_trees = own_method(module, SFTModule, *steps, *_BATCH_HOOKS) or own_method(
            self, SFTDataModule, *_BATCH_HOOKS
        )
        settings: dict[str, Any] = {"no_trees": no_trees, "hints": split.training, "ranks": trainer.world_size}
        return module._model_trial.choose(module.model, facts, self.batch_size, **settings)

    def train_dataloader(self) -> BatchLoader:
        trainer, (split, loop) = self.trainer, self._running("train")
        is_fitting = trainer is not None and trainer.state.fn == "fit" and not trainer.state.finished
        loop = loop if is_fitting else loop._replace(batch_limit=1.0)
        # Lightning fetches a stream's first batch before it sets the epoch.
        epoch = None if trainer is None else trainer.current_epoch
        loader = self._data.training_loader(split, loop, epoch=epoch, confirms=is_fitting)
        DATA_OF_LOADER[loader] = self._training_data(), self.tokenizer
        return loader

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        if "val" not in self._splits and not (self.trainer and self.trainer.state.fn == "validate"):
            return []
        return self._data.loader(*self._running("val"))

    def test_dataloader(self) -> BatchLoader:
        return self._data.loader(*self._running("test"))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not isinstance(batch, dict):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return move_batch(batch, device)

    def state_dict(self) -> dict[str, Any]:
        return self._data.state_dict(self.trainer.train_dataloader if self.trainer else None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next training loader continues from there. Evaluating a checkpoint does not need the same data."""
        trainer = self.trainer
        if state_dict and (trainer is None or trainer.state.stopped or trainer.state.fn == "fit"):
            self._data.load_state_dict(*self._running("train"), state_dict)

    def shares(self, epoch: int = 0) -> list[SourceShare]:
        """What each training source gives to an epoch."""
        return self._data.shares(*self._running("train"), epoch)

    def report(self, split: str = "train") -> Report:
        """What preparing a split read, kept, cut and dropped."""
        return self._data.report(self._split(split), quiet=self._quiet)

    def held_out(self) -> list[Origin]:
        """The `(source, row, line)` of each row that `val_size` holds out, in the sources' order."""
        return self._data.held_out(self._split("train"), quiet=self._quiet)

    def origins(self, step: int, *, checkpoint: str | os.PathLike | Mapping[str, Any] | None = None) -> list[Origin]:
        """The `(source, row, line)` of each example in an optimiser step, on all ranks.

        Args:
            step: Counted from 0 over the whole run, as `trainer.global_step` stands while the step trains.
            checkpoint: Any checkpoint of the run, as a path or loaded, if this DataModule did not train it.
        """
        if checkpoint is None and self.trainer is None and not self._data.has_trained:
            warnings.warn(
                "This DataModule has not trained, so origins assumes steps of one batch on each rank now running. "
                "For the steps of an earlier run, pass checkpoint=.",
                stacklevel=2,
            )
        return self._data.origins(*self._running("train"), step, None if checkpoint is None else _state_in(checkpoint))

    def _names(self, stage: str | None) -> list[str]:
        return [name for name in self._splits if stage is None or name in _SPLITS_OF_STAGE[stage]]

    def _split(self, name: str) -> Split:
        if name not in self._splits:
            raise OptionError(f"This SFTDataModule has no {name} split.")
        return self._splits[name]

    def _running(self, name: str) -> tuple[Split, Loop]:
        """A split, and how the Trainer now runs it."""
        trainer: Any = self.trainer
        on_cuda = torch.cuda.is_available() if trainer is None else trainer.strategy.root_device.type == "cuda"
        pin_memory = on_cuda if self.pin_memory is None else self.pin_memory
        split, loop = self._split(name), Loop(self.batch_size, self._stated, self.num_workers, pin_memory, self._quiet)
        if trainer is None:
            return split, loop._replace(needs_data_loader=True)
        accumulation = trainer.accumulate_grad_batches if split.training else 1
        return split, loop._replace(
            geometry=(self._stated or _geometry_of(trainer, self._sequence_parallel))._replace(
                accumulation=accumulation
            ),
            repeats=bool(trainer.overfit_batches),
            whole_steps=uses_deepspeed(trainer),
            batch_limit=trainer.limit_train_batches if split.training else 1.0,
        )

    def _training_data(self) -> TrainingData:
        if (split := self._splits.get("train")) is None:
            return TrainingData({})
        return TrainingData.of(split.given, self._data.prepare(split, quiet=self._quiet))

    @property
    def _quiet(self) -> bool:
        return (self.trainer.global_rank if self.trainer else getattr(rank_zero_only, "rank", 0)) != 0


class LoaderSync(Callback):
    """Confirms each batch to the loader, logs what each step trained, and makes Lightning resume where the data does.

    `SFTDataModule` adds this callback to its Trainer, ahead of those that save checkpoints.
    """

    def __init__(self, datamodule: LightningDataModule, data: RunData, split: Split | None) -> None:
        self._datamodule, self._data, self._split = datamodule, data, split
        self._random_state: list[torch.Tensor] | None = None
        self._restore_random_state = False
        # The epoch and batch at which the loops were told to resume, until they are seen to.
        self._resumed_place: tuple[int, int] | None = None
        self._limit_val_batches: float | None = None
        self._throughput: Throughput | None = None

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning warns both of a missing validation loader and of an empty one, unless validation is off.
        if getattr(trainer, "datamodule", None) is self._datamodule and self._datamodule.val_dataloader() == []:
            self._limit_val_batches, trainer.limit_val_batches = trainer.limit_val_batches, 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        _require_whole_steps(trainer)
        if trainer.is_global_zero and self._split is not None:
            announce(self._split)
            mention_a_short_fit(trainer)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._data.drop_saved_state()
        if self._limit_val_batches is not None:
            trainer.limit_val_batches, self._limit_val_batches = self._limit_val_batches, None

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._data.drop_saved_state()
        self._check_resumed_place(trainer, batch_idx)
        if isinstance(loader := trainer.train_dataloader, BatchLoader) and (delivery := loader.unconfirmed):
            loader.begin_step(trainer.global_step, batch=batch_idx, accumulation=trainer.accumulate_grad_batches)
            _check_deepspeed_step(trainer, delivery.ends_step)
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
        if self._data.saved_state is None or "loops" not in checkpoint:
            return
        # Strategies that restore late may have made the loader already, to count the steps.
        loader = trainer.train_dataloader
        if isinstance(loader, BatchLoader) and loader.unconfirmed:
            raise OptionError(
                "The stream was started before the checkpoint was read. In configure_optimizers, use "
                "trainer.max_steps instead of trainer.estimated_stepping_batches."
            )
        if isinstance(loader, BatchLoader) and self._split is not None and loader.plan is not self._split.plan:
            # The checkpoint's batches have another form than that loader's, so Lightning must ask for a new one.
            loader = trainer.fit_loop._combined_loader = None
        if not isinstance(loader, BatchLoader):
            loader = self._datamodule.train_dataloader()
        loader.load_state_dict(self._data.saved_state)
        self._resumed_place = loader.position.epoch, loader.batches_done
        try:
            _move_loops(checkpoint["loops"]["fit_loop"], *self._resumed_place)
        except KeyError as error:
            raise unsupported_release("lightning", f"its checkpoint has no counter {error}") from error
        states = checkpoint.get(_RANDOM_STATES, [])
        if len(states) == trainer.world_size:
            self._random_state, self._restore_random_state = states[trainer.global_rank], True


def _geometry_of(trainer: Any, sequence_parallel: int) -> Geometry:
    ranks = trainer.distributed_sampler_kwargs or {}
    rank, size = ranks.get("rank", 0), ranks.get("num_replicas", 1)
    if sequence_parallel > 1:
        return Geometry.in_groups(rank, size, sequence_parallel)
    # Those count data-parallel ranks only.
    return Geometry(rank, size, replicas=trainer.world_size // size)


def _stated_geometry(rank: int | None, size: int | None, sequence_parallel: int) -> Geometry | None:
    if rank is None and size is None:
        return None
    if rank is None or size is None:
        raise OptionError("Give both data_parallel_rank and data_parallel_size, or neither.")
    if require_count("data_parallel_rank", rank, minimum=0) >= require_count("data_parallel_size", size):
        raise OptionError(
            f"data_parallel_rank counts from 0, so it must be below data_parallel_size={size}, not {rank}."
        )
    if sequence_parallel > 1:
        raise OptionError("sequence_parallel groups the ranks itself. Leave out data_parallel_rank and its size.")
    return Geometry(int(rank), int(size))


def _require_even_shares(stated: Geometry, ranks: int) -> None:
    """A Trainer averages all its processes' gradients, so each share of a step must be taken by as many of them."""
    taken: list[Any] = [stated.rank] * ranks
    if ranks > 1:
        dist.all_gather_object(taken, stated.rank)
    if len({taken.count(rank) for rank in range(stated.world_size)}) > 1:
        raise OptionError(
            f"With data_parallel_size={stated.world_size}, the Trainer's processes state the data_parallel_rank values "
            f"{taken}, so some examples would count more than others, or not at all. Give each process its own rank, "
            "or leave out both settings."
        )


def _require_ranks_to_share(trainer: Any, sequence_parallel: int) -> None:
    if (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1) != trainer.world_size:
        raise OptionError(NOT_WITH_TENSOR_PARALLELISM)
    require_whole_groups(sequence_parallel, trainer.world_size)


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


def _state_in(checkpoint: str | os.PathLike | Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(checkpoint, Mapping):
        return _state_in(torch.load(checkpoint, map_location="meta", weights_only=True))
    # Lightning stores a DataModule's state under the name of its class, which may be a subclass.
    for state in (checkpoint, *checkpoint.values()):
        if isinstance(state, Mapping) and {"version", "position", "settings", "step"} <= state.keys():
            return state
    raise SFTDataError("This checkpoint has no place in the data. Pass one saved by fit(..., datamodule=...), in full.")


def _require_whole_steps(trainer: Trainer) -> None:
    """DeepSpeed steps after a fixed number of batches, so a short step would run into the next epoch's first."""
    batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
    if math.isinf(batches) and isinstance(trainer.limit_train_batches, int):
        batches = trainer.limit_train_batches
    if uses_deepspeed(trainer) and not math.isinf(batches) and batches % accumulation and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        raise OptionError(
            f"With DeepSpeed, an epoch must hold whole steps, but it has {batches} batches and accumulate_grad_batches "
            f"is {accumulation}. Make limit_train_batches a multiple of {accumulation}, or leave it out."
        )


def _check_deepspeed_step(trainer: Trainer, ends_step: bool) -> None:
    """Before a batch: DeepSpeed keeps a count of its own, and must step where the data's step ends."""
    engine: Any = trainer.strategy.model
    if uses_deepspeed(trainer) and not trainer.fast_dev_run and engine.is_gradient_accumulation_boundary() != ends_step:  # type: ignore[attr-defined]
        raise unsupported_release("deepspeed", "its optimiser steps do not fall where the data's steps end")
