"""The LightningDataModule."""

import os
import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, Unpack

import torch
from datasets import Dataset, IterableDataset
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from nemo_sft.batching.layouts import layout_named
from nemo_sft.core.errors import OptionError, Origin, SFTDataError
from nemo_sft.core.options import FactoryOptions, Options, require_count
from nemo_sft.loading.by_source import as_evaluated
from nemo_sft.loading.history import History
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.mixture import Mixture, SourceShare
from nemo_sft.loading.planner import BUFFER_SIZE, SplitPlanner
from nemo_sft.loading.plans import TablePlan
from nemo_sft.loading.prepared import PreparedSource
from nemo_sft.loading.provenance import loader_of_run, step_origins
from nemo_sft.loading.stream_plan import StreamPlan
from nemo_sft.loading.torch_loader import TorchLoader
from nemo_sft.modeling.transfer import move_batch
from nemo_sft.packing.schedule import Geometry
from nemo_sft.packing.trees import DEFAULT_GROUP_SIZE
from nemo_sft.pipeline.report import Report
from nemo_sft.serving.training_data import TrainingData
from nemo_sft.tokenization.loading import load_tokenizer
from nemo_sft.trainers.lightning.deepspeed import uses_deepspeed
from nemo_sft.trainers.lightning.loader_sync import LoaderSync, PendingState
from nemo_sft.trainers.lightning.saving import DATA_OF_LOADER, SavingModule

# LightningCLI parses a configuration by these annotations, so they hold only types that YAML can spell.
_Split: TypeAlias = str | Mixture | list[Any] | dict[str, Any] | Dataset | IterableDataset | os.PathLike

_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ()}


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
        packing: True packs tightest; "first_fit" packs in arrival order; False pads one example a row.
        layout: Whose batch keys to give.
        shuffle: Whether each training epoch gets new packs in a new order.
        seed: Decides that order.
        num_workers: Processes that collate batches, or that encode a stream.
        pad_to_multiple_of: As for the collators.
        pin_memory: By default, batches are pinned when they go to a CUDA device.
        buffer_size: The least number of a stream's examples that are shuffled and packed together.
        max_segments: The most examples in a pack, as MaxText's `max_segments_per_seq`.
        share_prefixes: Whether packs are trees, in which tokens that several examples start with are computed once.
        max_group_size: The most examples that are brought together for such a prefix, or None for as many as fit.
        **options: Passed to `make_sft_dataset` for each source.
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
        packing: bool | Literal["first_fit"] = True,
        layout: Literal["hf", "nemo", "megatron", "maxtext"] = "hf",
        shuffle: bool = True,
        seed: int = 0,
        num_workers: int = 0,
        pad_to_multiple_of: int | None = None,
        pin_memory: bool | None = None,
        buffer_size: int = BUFFER_SIZE,
        max_segments: int | None = None,
        share_prefixes: bool = False,
        max_group_size: int | None = DEFAULT_GROUP_SIZE,
        **options: Unpack[FactoryOptions],
    ) -> None:
        super().__init__()
        Options(**options)
        if packing and seq_length is None:
            raise OptionError("Packing needs a seq_length. Give one, or pass packing=False.")
        self.tokenizer = tokenizer = load_tokenizer(tokenizer)
        self._planner = SplitPlanner(
            tokenizer,
            seq_length=seq_length,
            packing=packing,
            layout=layout_named(layout).for_tokenizer(tokenizer, pad_to_multiple_of),
            shuffle=shuffle,
            seed=seed,
            buffer_size=buffer_size,
            options=options,
            max_segments=max_segments,
            share_prefixes=share_prefixes,
            max_group_size=max_group_size,
            takes_pairs=True,
        )
        self.batch_size = require_count("batch_size", batch_size)
        self.num_workers = require_count("num_workers", num_workers, minimum=0)
        self.pin_memory = pin_memory
        given = {"train": train, "val": as_evaluated(val, "val"), "test": as_evaluated(test, "test")}
        self._splits = {name: split for name, split in given.items() if split is not None}
        self._sources: dict[str, dict[str, PreparedSource]] = {}
        self._plans: dict[str, TablePlan | StreamPlan] = {}
        self._latest_loader: BatchLoader | None = None
        self._pending = PendingState()
        self._history = History()

    def prepare_data(self) -> None:
        """Fill the cache. Lightning calls this in one process of each node."""
        stage = self.trainer.state.fn if self.trainer else None
        for name in self._names(stage):
            self._prepared(name)

    def setup(self, stage: str | None = None) -> None:
        """Open the stage's splits, and refuse any row that cannot be trained on."""
        trainer: Any = self.trainer
        for name in self._names(stage):
            self._plan(name)
            if trainer is not None and trainer.world_size > 1:
                self._loader(name).require_same_data_on_all_ranks(all_ranks_call=True)
        if trainer is not None and stage == "fit":
            others = [callback for callback in trainer.callbacks if not isinstance(callback, LoaderSync)]
            trainer.callbacks = [LoaderSync(self, self._pending), *others]
            if isinstance(module := trainer.lightning_module, SavingModule) and "train" in self._splits:
                module._train_unlearned_tokens(self._plan("train"))
            if isinstance(self._splits.get("train"), Mixture):
                rank_zero_info("\n".join(map(str, self.shares())))

    def train_dataloader(self) -> BatchLoader:
        trainer = self.trainer
        self._latest_loader = loader = self._loader("train")
        DATA_OF_LOADER[loader] = self._training_data(), self.tokenizer
        if trainer is not None:
            # Lightning fetches a stream's first batch before it sets the epoch.
            loader.set_epoch(trainer.current_epoch)
            if trainer.state.fn == "fit" and not trainer.state.finished:
                loader.in_flight, loader.batch_limit = deque(), _batch_limit(trainer.limit_train_batches, loader)
        if self._pending.state is not None:
            loader.load_state_dict(self._pending.state)
            if loader.in_flight is None:
                self._pending.state = None
        return loader

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        if "val" not in self._splits and not (self.trainer and self.trainer.state.fn == "validate"):
            return []
        return self._loader("val")

    def test_dataloader(self) -> BatchLoader:
        return self._loader("test")

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not isinstance(batch, dict):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return move_batch(batch, device)

    def state_dict(self) -> dict[str, Any]:
        if self._pending.state is not None:
            return dict(self._pending.state)
        in_use = self.trainer.train_dataloader if self.trainer else None
        loader = in_use if isinstance(in_use, BatchLoader) else self._latest_loader
        return {} if loader is None else loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next training loader continues from there. Evaluating a checkpoint does not need the same data."""
        trainer = self.trainer
        running = trainer is not None and not trainer.state.stopped
        if not state_dict or (trainer is not None and running and trainer.state.fn != "fit"):
            return
        self._loader("train").load_state_dict(state_dict)
        self._pending.state = state_dict

    def shares(self, epoch: int = 0) -> list[SourceShare]:
        """What each training source gives to an epoch."""
        return self._plan("train").shares(epoch)

    def report(self, split: str = "train") -> Report:
        """What preparing a split read, kept, cut and dropped."""
        return Report.merge(source.report() for source in self._prepared(split).values())

    def origins(self, step: int, *, checkpoint: str | os.PathLike | Mapping[str, Any] | None = None) -> list[Origin]:
        """The `(source, row, line)` of each example in an optimiser step, on all ranks.

        Args:
            step: Counted from 0 over the whole run, as `trainer.global_step` stands while the step trains.
            checkpoint: Any checkpoint of the run, as a path or loaded, if this DataModule did not train it.
        """
        if checkpoint is not None:
            return step_origins(loader_of_run(lambda size: self._plan("train", size), _state_in(checkpoint)), step)
        if self.trainer is None and not self._history:
            warnings.warn(
                "This DataModule has not trained, so origins assumes steps of one batch on each rank now running. "
                "For the steps of an earlier run, pass checkpoint=.",
                stacklevel=2,
            )
        loader = self._loader("train")
        if self.trainer is not None:
            loader.batch_limit = _batch_limit(self.trainer.limit_train_batches, loader)
        return step_origins(loader, step)

    def _names(self, stage: str | None) -> list[str]:
        return [name for name in self._splits if stage is None or name in _SPLITS_OF_STAGE[stage]]

    def _prepared(self, name: str) -> dict[str, PreparedSource]:
        if name not in self._splits:
            raise OptionError(f"This SFTDataModule has no {name} split.")
        if name not in self._sources:
            self._sources[name] = self._planner.prepare(
                self._splits[name], name, quiet=self._quiet, training=name == "train"
            )
        return self._sources[name]

    def _training_data(self) -> TrainingData:
        split = self._splits.get("train")
        return TrainingData({}) if split is None else TrainingData.of(split, self._prepared("train"))

    def _plan(self, name: str, batch_size: int | None = None) -> TablePlan | StreamPlan:
        sources, batch_size = self._prepared(name), batch_size or self.batch_size
        # Lightning's batch-size finder changes the attribute.
        if name not in self._plans or self._plans[name].rules.batch_size != batch_size:
            self._plans[name] = self._planner.plan(
                self._splits[name],
                sources,
                batch_size,
                training=name == "train",
                num_workers=self.num_workers,
                quiet=self._quiet,
            )
        return self._plans[name]

    def _loader(self, name: str) -> BatchLoader:
        loader = self._new_loader(name)
        if name == "train":
            loader.history = self._history
        return loader

    def _new_loader(self, name: str) -> BatchLoader:
        trainer, training = self.trainer, name == "train"
        on_cuda = torch.cuda.is_available() if trainer is None else trainer.strategy.root_device.type == "cuda"
        pin_memory = on_cuda if self.pin_memory is None else self.pin_memory
        settings: dict[str, Any] = {"num_workers": self.num_workers, "pin_memory": pin_memory}
        if trainer is None:
            return TorchLoader(self._plan(name), evaluation=not training, **settings)
        # These count data-parallel ranks only.
        ranks = trainer.distributed_sampler_kwargs or {}
        accumulation = trainer.accumulate_grad_batches if training else 1
        geometry = Geometry(ranks.get("rank", 0), ranks.get("num_replicas", 1), accumulation)
        repeats = not training or bool(trainer.overfit_batches)  # type: ignore[attr-defined]
        loader = BatchLoader(self._plan(name), geometry, evaluation=repeats, **settings)
        loader.whole_steps = uses_deepspeed(trainer)
        return loader

    @property
    def _quiet(self) -> bool:
        return (self.trainer.global_rank if self.trainer else getattr(rank_zero_only, "rank", 0)) != 0


def _state_in(checkpoint: str | os.PathLike | Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(checkpoint, Mapping):
        return _state_in(torch.load(checkpoint, map_location="meta", weights_only=True))
    # Lightning stores a DataModule's state under the name of its class, which may be a subclass.
    for state in (checkpoint, *checkpoint.values()):
        if isinstance(state, Mapping) and {"version", "position", "settings", "step"} <= state.keys():
            return state
    raise SFTDataError("This checkpoint has no place in the data. Pass one saved by fit(..., datamodule=...), in full.")


def _batch_limit(limit: float, loader: BatchLoader) -> int | None:
    """Lightning takes an int as a number of batches, and a float as a share of them."""
    if isinstance(limit, int):
        return limit
    return None if limit == 1 or loader.plan.rows is None else int(len(loader) * limit)
