"""transformers' Trainer, on the same schedule as the DataModule."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from nemo_sft.batching.collators import PackingCollator, PaddingCollator
from nemo_sft.batching.layouts import HuggingFaceLayout, Layout
from nemo_sft.core.errors import OptionError, Origin
from nemo_sft.core.options import Options
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.mixture import SourceShare, as_ingredient
from nemo_sft.loading.planner import BUFFER_SIZE, MissingTokenizerError, SplitInput, SplitPlanner
from nemo_sft.loading.plans import TablePlan
from nemo_sft.loading.prepared import PreparedSource
from nemo_sft.loading.provenance import loader_of_run, step_origins
from nemo_sft.loading.stream_plan import StreamPlan
from nemo_sft.loading.torch_loader import TorchLoader
from nemo_sft.modeling.compat import splits_the_model
from nemo_sft.modeling.models import trainers_model
from nemo_sft.packing.schedule import Geometry
from nemo_sft.packing.trees import DEFAULT_GROUP_SIZE
from nemo_sft.serving.training_data import TrainingData
from nemo_sft.tokenization.loading import LoadedTokenizer, TokenizerLike, load_tokenizer
from nemo_sft.trainers.huggingface.saving import SavingTrainer
from nemo_sft.trainers.huggingface.sft_config import SFTSettings
from nemo_sft.trainers.huggingface.trainer_loop import read_state


class PackedTrainer(SavingTrainer):
    """A Trainer whose batch sizes count packs, and whose loss, evaluation and resume are exact.

    `train_dataset` and `eval_dataset` take whatever `SFTDataModule`'s splits do. `data_collator` is not needed; a
    `PackingCollator` or `PaddingCollator` given there supplies the defaults of the arguments below. It also takes the
    arguments of TRL's `SFTTrainer`: each setting of an `SFTConfig` is honoured, or refused by name.

    >>> from transformers import TrainingArguments
    >>> args = TrainingArguments("tuned", max_steps=1, per_device_train_batch_size=1, report_to=[])
    >>> trainer = PackedTrainer(model, args, train_dataset="train.jsonl", processing_class=tokenizer)
    >>> result = trainer.train()
    {'train_runtime': ...}
    >>> trainer.save_model()

    Args:
        model: A causal model, or the name or folder to load one from, in float32.
        processing_class: The tokenizer or processor. By default, the one stored with the model.
        seq_length: The width of a pack. By default, the longest example's, so that no batch is larger than the
            largest padded one would be.
        packing: As for `SFTDataModule`, like `pad_to_multiple_of` and `buffer_size`.
        shuffle: Whether each epoch gets a new order. `train_sampling_strategy="sequential"` also turns it off.
        share_prefixes: As for `SFTDataModule`, like `max_group_size`: a common prefix is computed once a pack.
        peft_config: Adapters to add to the model, and to train alone.
        quantization_config: For loading a model given by name.
        formatting_func: Turns each row into running text, all of which is trained.
        **options: Trainer's other arguments, and options of `make_sft_dataset`.
    """

    _unshifts_labels = True

    def __init__(
        self,
        model: str | os.PathLike | nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: PackingCollator | PaddingCollator | None = None,
        train_dataset: SplitInput | None = None,
        eval_dataset: SplitInput | None = None,
        processing_class: TokenizerLike | None = None,
        *,
        seq_length: int | None = None,
        packing: bool | Literal["first_fit"] | None = None,
        shuffle: bool = True,
        pad_to_multiple_of: int | None = None,
        buffer_size: int = BUFFER_SIZE,
        share_prefixes: bool = False,
        max_group_size: int | None = DEFAULT_GROUP_SIZE,
        peft_config: Any = None,
        quantization_config: Any = None,
        formatting_func: Callable[[Mapping[str, Any]], str] | None = None,
        **options: Any,
    ) -> None:
        own = {name: options.pop(name) for name in inspect.signature(Trainer.__init__).parameters if name in options}
        tokenizer = load_tokenizer(options.pop("tokenizer", processing_class))
        Options(**options)
        self._settings = settings = SFTSettings(args, formatting_func)
        if data_collator is not None:
            seq_length = getattr(data_collator, "_seq_length", None) if seq_length is None else seq_length
            packing = not isinstance(data_collator, PaddingCollator) if packing is None else packing
        seq_length = settings.choose("max_length", "seq_length", seq_length)
        packing = settings.choose("packing", "packing", packing)
        multiple = settings.choose("pad_to_multiple_of", "pad_to_multiple_of", pad_to_multiple_of)

        network = trainers_model(model, args, settings.model_arguments(), quantization_config, peft_config)
        if tokenizer is None and (isinstance(model, str | os.PathLike) or settings.changes_tokens):
            tokenizer = self._stored_tokenizer(network)
        tokenizer = settings.apply_tokens(tokenizer, network)
        layout = _layout_of(data_collator, tokenizer, multiple)
        saved_with_model = tokenizer if hasattr(tokenizer, "save_pretrained") else None
        super().__init__(network, args, data_collator, None, _single(eval_dataset), saved_with_model, **own)
        if self.args.n_gpu > 1 or splits_the_model(self):
            raise OptionError(
                "PackedTrainer gives each device its own packs. Start one process a device, with torchrun or "
                "accelerate launch, and without tensor, context or sequence parallelism."
            )
        if self.args.dataloader_drop_last:
            raise OptionError(
                "PackedTrainer trains every example in each epoch, and gives all ranks as many batches without "
                "dropping any. Leave out dataloader_drop_last."
            )
        if getattr(self.args, "train_sampling_strategy", None) == "sequential":
            shuffle = False
        self._planner = SplitPlanner(
            tokenizer,
            seq_length=seq_length,
            packing=True if packing is None else packing,
            layout=layout,
            shuffle=shuffle,
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
            buffer_size=buffer_size,
            options=options,
            max_segments=getattr(data_collator, "_max_segments", None),
            share_prefixes=share_prefixes,
            max_group_size=max_group_size,
            adapt=settings.adapt,
            cut_token_rows=settings.cuts_prepared_rows,
        )
        self.train_dataset = train_dataset
        self._plans: dict[str, tuple[Any, TablePlan | StreamPlan]] = {}
        # Bad rows should stop the run now, not at its first evaluation.
        if train_dataset is not None:
            self._plan("train", train_dataset, self._train_batch_size)
        evaluated = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"eval": self.eval_dataset}
        for name, split in evaluated.items():
            if split is not None:
                self._plan(name, split, self.args.eval_batch_size, training=False)
        self._train_unlearned_tokens(self.model)

    def _stored_tokenizer(self, model: Any) -> Any:
        name, arguments = getattr(model, "name_or_path", None), self._settings.model_arguments()
        shared = {key: arguments[key] for key in arguments.keys() & {"revision", "token", "trust_remote_code"}}
        return load_tokenizer(name, **shared) if name else None

    def shares(self, epoch: int = 0) -> list[SourceShare]:
        """What each training source gives to an epoch."""
        if self.train_dataset is None:
            raise OptionError("shares needs a train_dataset.")
        return self._plan("train", self.train_dataset, self._train_batch_size).shares(epoch)

    def origins(self, step: int, *, checkpoint: str | os.PathLike | None = None) -> list[Origin]:
        """The `(source, row, line)` of each example in an optimiser step, on all ranks.

        Args:
            step: Counted from 0 over the whole run. Trainer logs a step's loss under the next number.
            checkpoint: Any checkpoint of the run, or its output folder, if this trainer did not train it.
        """
        if self.train_dataset is None:
            raise OptionError("origins needs the run's train_dataset.")
        plan_for = partial(self._plan, "train", self.train_dataset)
        if checkpoint is not None:
            folder = get_last_checkpoint(checkpoint) if os.path.isdir(checkpoint) else None
            return step_origins(loader_of_run(plan_for, read_state(Path(folder or checkpoint))["loader"]), step)
        loader = self._loader(plan_for(self._train_batch_size), training=True)
        loader.history = self._history
        return step_origins(loader, step)

    def get_train_dataloader(self) -> BatchLoader:
        if self.train_dataset is None:
            raise OptionError("Training needs a train_dataset.")
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise OptionError(
                "No weight of this model can be trained. To continue saved adapters, pass "
                "AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True)."
            )
        plan = self._plan("train", self.train_dataset, self._train_batch_size)
        self._check_model_against_data(plan)
        loader = self._loader(plan, training=True)
        # Some releases step only after a full count of batches: on a stream, and with DeepSpeed.
        loader.whole_steps = plan.rows is None or self.is_deepspeed_enabled
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        name, split = "eval", self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(split, str) and isinstance(self.eval_dataset, dict) and split in self.eval_dataset:
            name, split = split, self.eval_dataset[split]
        if split is None:
            raise OptionError("Evaluation needs an eval_dataset.")
        plan = self._plan(name, split, self.args.eval_batch_size, training=False)
        return self._loader(plan, training=False) if self.compute_metrics is None else self._unpacked(plan)

    def get_test_dataloader(self, test_dataset: SplitInput) -> DataLoader:
        return self._unpacked(self._plan("test", test_dataset, self.args.eval_batch_size, training=False))

    def _plan(self, name: str, split: SplitInput, batch_size: int, *, training: bool = True) -> TablePlan | StreamPlan:
        key = name if training else f"evaluated {name}"
        planned, plan = self._plans.get(key, (None, None))
        if plan is None or planned is not split or plan.rules.batch_size != batch_size:
            quiet = not self.is_world_process_zero()
            with self.args.main_process_first(desc="preparing data"):
                sources = self._prepare(split, name, quiet=quiet, training=training)
            plan = self._planner.plan(
                split,
                sources,
                batch_size,
                training=training,
                num_workers=self.args.dataloader_num_workers,
                quiet=quiet,
                packing=None if training else self._settings["eval_packing"],
            )
            self._loader(plan, training=training).require_same_data_on_all_ranks(all_ranks_call=True)
            self._plans[key] = split, plan
            if training:
                self._training_data, self._training_plan = TrainingData.of(split, sources), plan
        return plan

    def _prepare(self, split: SplitInput, name: str, *, quiet: bool, training: bool) -> dict[str, PreparedSource]:
        """A model's own tokenizer is loaded only if some data needs it."""
        try:
            return self._planner.prepare(split, name, quiet=quiet, training=training)
        except MissingTokenizerError:
            if (tokenizer := self._stored_tokenizer(self.model)) is None:
                raise
        self._planner.tokenizer = self.processing_class = tokenizer
        return self._planner.prepare(split, name, quiet=quiet, training=training)

    def _loader(self, plan: TablePlan | StreamPlan, *, training: bool) -> BatchLoader:
        # Not passed to Accelerate, which would shard it a second time.
        args = self.args
        geometry = Geometry(args.process_index, args.world_size, args.gradient_accumulation_steps if training else 1)
        pin_memory = args.dataloader_pin_memory and args.device.type == "cuda"
        kind = TorchLoader if training else BatchLoader
        return kind(
            plan, geometry, num_workers=args.dataloader_num_workers, pin_memory=pin_memory, evaluation=not training
        )

    def _unpacked(self, plan: TablePlan | StreamPlan) -> DataLoader:
        """Predictions are wanted one row an example, in order."""
        if not isinstance(plan, TablePlan):
            raise OptionError("Predictions and compute_metrics need prepared data, not a stream.")
        indices: Any = range(plan.size)
        loader = DataLoader(indices, self.args.eval_batch_size, collate_fn=plan.padded)
        return self.accelerator.prepare(loader)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        return super().evaluate(_single(eval_dataset), ignore_keys, metric_key_prefix)

    def num_examples(self, dataloader: Any) -> int:
        plan = getattr(dataloader, "plan", None)
        return plan.size if isinstance(plan, TablePlan) else super().num_examples(dataloader)


def _layout_of(collator: object, tokenizer: LoadedTokenizer | None, pad_to_multiple_of: int | None) -> Layout:
    if collator is None:
        # Nothing reads this layout's padding, so prepared data needs no tokenizer.
        padding = HuggingFaceLayout(0) if tokenizer is None else HuggingFaceLayout.for_tokenizer(tokenizer)
    elif isinstance(collator, PackingCollator | PaddingCollator) and isinstance(collator._layout, HuggingFaceLayout):
        padding = collator._layout
    else:
        raise OptionError(
            "PackedTrainer makes its own batches. Leave out data_collator, or pass a PackingCollator or "
            'PaddingCollator with layout="hf".'
        )
    return HuggingFaceLayout(padding.pad_id, pad_to_multiple_of or padding.pad_to_multiple_of)


def _single(split: Any) -> Any:
    """Trainer would take `{"source": ..., **options}` for several named data sets."""
    return as_ingredient(split) if isinstance(split, Mapping) and "source" in split else split
