"""transformers' Trainer, on the same schedule as the DataModule."""

import inspect
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from nemo_sft.batching.collators import PackingCollator, PaddingCollator
from nemo_sft.batching.layouts import HuggingFaceLayout, Layout, count_targets, is_tree
from nemo_sft.batching.layouts.huggingface import SEQUENCE_PARALLEL, labels_of
from nemo_sft.core.errors import OptionError, Origin, SFTDataError
from nemo_sft.core.options import Options, require_count
from nemo_sft.loading.data import BUFFER_SIZE, Loop, RunData, Split, SplitInput
from nemo_sft.loading.form import Form
from nemo_sft.loading.holdout import Holdout
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.mixture import SourceShare, as_source_spec
from nemo_sft.loading.plans import Plan
from nemo_sft.loading.steps import Throughput
from nemo_sft.modeling.compat import StepsAnEpoch, unsupported_release
from nemo_sft.modeling.images import running
from nemo_sft.modeling.loss import batch_loss, term_losses
from nemo_sft.modeling.models import default_arguments, train_new_tokens, train_rows_as_saved, trainers_model
from nemo_sft.modeling.pieces import piece_width
from nemo_sft.modeling.terms import depths_of, divisor, has_weights, move_batch, terms_of, total_weight
from nemo_sft.modeling.tiles import Scores
from nemo_sft.modeling.tower_passes import even_pass
from nemo_sft.modeling.towers import freeze_towers, has_towers
from nemo_sft.packing.schedule import Geometry
from nemo_sft.packing.trees import DEFAULT_GROUP_SIZE
from nemo_sft.serving.embeddings import has_frozen_embeddings, mark_unlearned_tokens, require_known_ids
from nemo_sft.serving.folder import has_adapters, require_one_kind, write_serving_files
from nemo_sft.serving.training_data import TrainingData
from nemo_sft.tokenization.loading import LoadedTokenizer, LoadError, TokenizerLike, images_of, load_tokenizer
from nemo_sft.trainers.figures import mention_few_steps
from nemo_sft.trainers.huggingface.parallelism import (
    NO_PREDICTIONS,
    forget_evaluation,
    refuse_stock_splitting,
    replicas_of,
    require_averaging,
)
from nemo_sft.trainers.huggingface.reloading import ReloadingTrainer
from nemo_sft.trainers.huggingface.sft_config import SFTSettings, resolve_padding
from nemo_sft.trainers.huggingface.watching import Figures, observe_outputs, show_replies
from nemo_sft.trainers.replies import ReplySampler, generating_part, no_evaluation_data
from nemo_sft.trainers.tower import TowerSetting, prepare_for_images
from nemo_sft.trainers.trial import ModelTrial, announce, own_method
from nemo_sft.trainers.waiting import prepare_on_all_ranks, with_all_ranks

_STATE_FILE = "data_position.json"
_LOSS_HOOKS = ("compute_loss", "training_step")
_BATCH_HOOKS = (*_LOSS_HOOKS, "prediction_step", "get_batch_samples", "_prepare_inputs")


class PackedTrainer(ReloadingTrainer):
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
        seq_length: The width of a pack. By default, the longest example's or the largest tree's of one row. An
            outlier does not count, and is a pack of its own.
        val_size: As for `SFTDataModule`, like `val_groups`: rows of `train_dataset` take the place of `eval_dataset`.
        packing: As for `SFTDataModule`, like `pad_to_multiple_of` and `buffer_size`.
        shuffle: Whether each epoch gets a new order. `train_sampling_strategy="sequential"` also turns it off.
        share_prefixes: As for `SFTDataModule`, like `max_group_size`: a common prefix is computed once a pack.
        packed_attention: As for `SFTModule`, like `train_tower` and `sample_replies`.
        sequence_parallel: How many ranks share each pack. Each runs a piece of it, and batch sizes are then a group's.
        peft_config: Adapters to add to the model, and to train alone.
        quantization_config: For loading a model given by name.
        formatting_func: Turns each row into running text, all of which is trained.
        **options: Trainer's other arguments, and options of `make_sft_dataset`.
    """

    # `compute_loss` divides by the total weight of the whole step.
    loss_is_scaled_for_ga = True
    _unshifts_labels = True
    # Trainer's constructor may call `call_model_init`, before there is any data.
    _training_data = TrainingData({})
    _training_plan: Plan | None = None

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
        val_size: int | float | None = None,
        val_groups: str | None = None,
        packing: bool | Literal["first_fit", "by_length"] | None = None,
        shuffle: bool = True,
        pad_to_multiple_of: int | Literal["auto"] | None = None,
        buffer_size: int = BUFFER_SIZE,
        share_prefixes: bool | Literal["rows"] | None = None,
        max_group_size: int | None = DEFAULT_GROUP_SIZE,
        packed_attention: bool | None = None,
        train_tower: bool = False,
        sequence_parallel: int = 1,
        sample_replies: int = 0,
        peft_config: Any = None,
        quantization_config: Any = None,
        formatting_func: Callable[[Mapping[str, Any]], str] | None = None,
        **options: Any,
    ) -> None:
        own = {name: options.pop(name) for name in inspect.signature(Trainer.__init__).parameters if name in options}
        tokenizer = load_tokenizer(options.pop("tokenizer", processing_class))
        Options(**options)
        holdout = Holdout.of(val_size, val_groups, train=train_dataset, val=eval_dataset, val_name="eval_dataset")
        self._sample_replies, self._in_evaluate = require_count("sample_replies", sample_replies, minimum=0), False
        args = args or default_arguments(model)
        refuse_stock_splitting(args)
        self._settings = settings = SFTSettings(args, formatting_func)
        if data_collator is not None:
            seq_length = getattr(data_collator, "_seq_length", None) if seq_length is None else seq_length
            packing = not isinstance(data_collator, PaddingCollator) if packing is None else packing
        seq_length = settings.choose("max_length", "seq_length", seq_length)
        packing = settings.choose("packing", "packing", packing)
        multiple = settings.choose("pad_to_multiple_of", "pad_to_multiple_of", pad_to_multiple_of)

        self._tower = TowerSetting(train_tower, peft_config)
        load = partial(trainers_model, model, args, settings.model_arguments(), quantization_config, peft_config)
        network = load()
        self._load_text_alone = partial(load, text_alone=True) if isinstance(model, str | os.PathLike) else None
        multiple = resolve_padding(multiple, args, network, data_collator, packing, seq_length)
        if tokenizer is None and (isinstance(model, str | os.PathLike) or settings.changes_tokens):
            tokenizer = self._stored_tokenizer(network)
        elif tokenizer is None and network is not None and has_towers(network):
            with suppress(LoadError):  # Even prepared rows need the processor, if they have images.
                tokenizer = stored if images_of(stored := self._stored_tokenizer(network)) else None
        tokenizer = settings.apply_tokens(tokenizer, network)
        layout = _layout_of(data_collator, tokenizer, multiple).shared_by(sequence_parallel)
        saved_with_model = tokenizer if hasattr(tokenizer, "save_pretrained") else None
        self._serves_with_cache = getattr(getattr(network, "config", None), "use_cache", True)
        super().__init__(network, args, data_collator, None, holdout or _single(eval_dataset), saved_with_model, **own)
        self._replicas = replicas_of(self, sequence_parallel)
        if self.args.dataloader_drop_last:
            raise OptionError(
                "PackedTrainer trains every example in each epoch, and gives all ranks as many batches without "
                "dropping any. Leave out dataloader_drop_last."
            )
        if getattr(self.args, "train_sampling_strategy", None) == "sequential":
            shuffle = False
        self._tokenizer = tokenizer
        self._data = RunData(
            self._tokenizer_for_data,
            options,
            seq_length=seq_length,
            packing=packing,
            layout=layout,
            shuffle=shuffle,
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
            buffer_size=buffer_size,
            max_segments=getattr(data_collator, "_max_segments", None),
            share_prefixes=share_prefixes,
            max_group_size=max_group_size,
            eval_packing=settings["eval_packing"],
            adapter=settings.adapt,
            holdout=holdout,
        )
        # Releases that ignore `loss_is_scaled_for_ga` go by this, and would divide by the accumulation again.
        self.model_accepts_loss_kwargs = True
        self._model_trial, self._scaling_checked = ModelTrial(self.model, packed_attention), False
        self._chosen_form: Form | None = None
        # For each batch of the evaluation in progress, a row for each rank or example: its summed loss and targets,
        # then its correct and its scored targets.
        self._evaluated: list[Tensor] = []
        # The checkpoint whose place in the data the coming run resumes.
        self._checkpoint: Path | None = None
        self._run = _Run()
        self._save_check = _SaveCheck()
        self.add_callback(self._save_check)

        self._tower.apply(self.model)
        self.train_dataset = train_dataset
        evaluated = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"eval": self.eval_dataset}
        given = [("train", train_dataset, True), *((name, split, False) for name, split in evaluated.items())]
        splits = [self._data.split(name, split, training=trains) for name, split, trains in given if split is not None]
        # Bad rows should stop the run now, not at its first evaluation.
        for split in splits:
            self._running(split)
        self._train_unlearned_tokens(self.model)
        if sample_replies:
            self._reply_sampler(self.eval_dataset)

    # The data

    def _stored_tokenizer(self, model: Any) -> Any:
        name, arguments = getattr(model, "name_or_path", None), self._settings.model_arguments()
        shared = {key: arguments[key] for key in arguments.keys() & {"revision", "token", "trust_remote_code"}}
        return load_tokenizer(name, **shared) if name else None

    def _tokenizer_for_data(self) -> LoadedTokenizer:
        """A model's own tokenizer is loaded only if some data needs it."""
        if self._tokenizer is None:
            if (stored := self._stored_tokenizer(self.model)) is None:
                raise OptionError("This data is not prepared yet, so it needs a tokenizer (processing_class).")
            self._tokenizer = self.processing_class = stored
        return self._tokenizer

    def _running(self, split: Split) -> tuple[Split, Loop]:
        """A split, and how this trainer now runs it. A new split is first prepared, and compared between the ranks."""
        args, training = self.args, split.training
        accumulation = args.gradient_accumulation_steps if training else 1
        loop = Loop(
            self._train_batch_size if training else args.eval_batch_size,
            Geometry.in_groups(args.process_index, args.world_size, self._replicas, accumulation),
            args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            quiet=not self.is_world_process_zero(),
            needs_data_loader=training,
        )
        if split.form is None:
            prepare_on_all_ranks(self._data, split, args.world_size, args.local_process_index == 0, quiet=loop.quiet)
            prepared = self._data.prepare(split, quiet=loop.quiet)
            no_trees = own_method(self, PackedTrainer, *_BATCH_HOOKS)
            if self.compute_loss_func is not None:
                no_trees = "compute_loss_func takes one label a token"
            facts, settings = self._data.facts(split, quiet=loop.quiet), {"hints": training, "ranks": args.world_size}
            split.take_form(self._model_trial.choose(self.model, facts, loop.batch_size, no_trees=no_trees, **settings))
            with with_all_ranks(args.world_size):
                self._data.plan(split, loop)
            self._data.loader(split, loop).require_same_data_on_all_ranks(all_ranks_call=True)
            if training:
                self._training_data, self._training_plan = TrainingData.of(split.given, prepared), split.plan
                self._chosen_form = split.form
            self._fit_to_images(self.model, [split])
        return split, loop

    def _fit_to_images(self, model: nn.Module, splits: Iterable[Split]) -> None:
        for split in splits:
            if (plan := split.plan) is not None:
                prepare_for_images(model, plan, sharded=self.is_fsdp_enabled or self.is_deepspeed_enabled)
                if split.training:
                    self._tower.apply(model, plan.has_images)

    def _training(self, purpose: str) -> tuple[Split, Loop]:
        if self.train_dataset is None:
            raise OptionError(f"{purpose} needs a train_dataset.")
        return self._running(self._data.split("train", self.train_dataset, training=True))

    def shares(self, epoch: int = 0) -> list[SourceShare]:
        """What each training source gives to an epoch."""
        return self._data.shares(*self._training("shares"), epoch)

    def held_out(self) -> list[Origin]:
        """The `(source, row, line)` of each row that `val_size` holds out, in the sources' order."""
        split, loop = self._training("held_out")
        return self._data.held_out(split, quiet=loop.quiet)

    def origins(self, step: int, *, checkpoint: str | os.PathLike | None = None) -> list[Origin]:
        """The `(source, row, line)` of each example in an optimiser step, on all ranks.

        Args:
            step: Counted from 0 over the whole run. Trainer logs a step's loss under the next number.
            checkpoint: Any checkpoint of the run, or its output folder, if this trainer did not train it.
        """
        running, state = self._training("origins"), None
        if checkpoint is not None:
            folder = get_last_checkpoint(checkpoint) if os.path.isdir(checkpoint) else None
            state = _read_state(Path(folder or checkpoint))["loader"]
        return self._data.origins(*running, step, state)

    def get_train_dataloader(self) -> BatchLoader:
        # The loaders are not passed to Accelerate, which would shard them a second time.
        split, loop = self._training("Training")
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise OptionError(
                "No weight of this model can be trained. To continue saved adapters, pass "
                "AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True)."
            )
        plan, model = self._data.plan(split, loop), self._unwrapped_model()
        self._training_data.require_embeddings(model, plan)
        self._training_data.teach_stops(model)
        if self.is_world_process_zero():
            self._training_data.warn_of_serving(model, "save_model()")
        # Some releases step only after a full count of batches: in an epoch of unknown length, and with DeepSpeed.
        return self._data.loader(split, loop._replace(whole_steps=plan.rows is None or self.is_deepspeed_enabled))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        running = self._evaluation(eval_dataset)
        return self._data.loader(*running) if self.compute_metrics is None else self._unpacked(*running)

    def _evaluation(self, eval_dataset: Any) -> tuple[Split, Loop]:
        name, given = "eval", self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(given, str) and isinstance(self.eval_dataset, dict) and given in self.eval_dataset:
            name, given = given, self.eval_dataset[given]
        if given is None:
            raise OptionError("Evaluation needs an eval_dataset.")
        return self._running(self._data.split(name, given, training=False))

    def _reply_sampler(self, evaluated: Any) -> ReplySampler:
        if evaluated is None:
            raise no_evaluation_data("eval_dataset=")
        generating_part(self.model)
        if isinstance(evaluated, dict):
            splits = [self._running(self._data.split(*each, training=False))[0] for each in evaluated.items()]
        else:
            splits = [self._evaluation(evaluated)[0]]
        return ReplySampler(self._sample_replies, splits, self._tokenizer_for_data())

    def get_test_dataloader(self, test_dataset: SplitInput) -> DataLoader:
        return self._unpacked(*self._running(self._data.split("test", test_dataset, training=False)))

    def _unpacked(self, split: Split, loop: Loop) -> DataLoader:
        """The loader for predictions, which are wanted one row an example, in order."""
        rows = _PaddedRows(self._data.plan(split, loop))
        if self._replicas > rows.plan.layout.sequence_parallel:
            raise OptionError(NO_PREDICTIONS)
        indices: Any = range(len(rows.table))
        limit = rows.plan.rules.alone_beyond
        alone = limit is not None and rows.table.known_lengths.max() > limit
        size, workers = 1 if alone else loop.batch_size, loop.num_workers if rows.plan.has_images else 0
        return self.accelerator.prepare(DataLoader(indices, size, collate_fn=rows, num_workers=workers))

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * (args.world_size // self._replicas)

    def floating_point_ops(self, inputs: dict[str, Any]) -> Any:
        return super().floating_point_ops(inputs) / self._replicas

    def num_examples(self, dataloader: Any) -> int:
        size = dataloader.plan.size if isinstance(dataloader, BatchLoader) else None
        return super().num_examples(dataloader) if size is None else size

    # The training loop

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._checkpoint = Path(folder) if folder and not self.args.ignore_data_skip else None
        if self.train_dataset is not None:
            split, loop = self._training("Training")
            split.take_form(self._chosen_form)
            if self._checkpoint is not None and (self._checkpoint / _STATE_FILE).exists():
                self._data.resume_form(split, loop, _read_state(self._checkpoint)["loader"])
                self._training_data = TrainingData.of(split.given, split.prepared)  # The rows may have been made anew.
        # This is the last chance to change the parameters, before Trainer wraps the model and reads the checkpoint.
        if folder:
            self._take_architecture_of(Path(folder))
            _train_rows_of_checkpoint(self.model, Path(folder))
        forget_evaluation(self)
        if self.optimizer is not None:
            _add_token_rows(self.optimizer, self.model)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:  # An unfinished epoch would keep its workers alive.
            self._run.trainers_iterator, self._run.batches = None, ()

    def set_initial_training_values(self, args: TrainingArguments, dataloader: BatchLoader, *more: Any) -> tuple:
        self._run = run = _Run()
        self._data.forget_steps()
        if isinstance(dataloader, BatchLoader):
            run.loader, run.figures = dataloader, Figures(dataloader.plan.source_names)
            dataloader.await_confirmations()
            if self.is_world_process_zero():
                announce(self._training("Training")[0])
                if args.max_steps <= 0:
                    mention_few_steps(dataloader, args.num_train_epochs, "num_train_epochs")
        epochs, epoch_steps, *totals, max_steps = super().set_initial_training_values(args, dataloader, *more)
        if self._checkpoint is None or run.loader is None:
            return epochs, epoch_steps, *totals, max_steps
        saved = _read_state(self._checkpoint)
        dataloader.load_state_dict(saved["loader"])
        epoch, steps_done = dataloader.position.epoch, dataloader.position.rows // dataloader.step_rows
        if dataloader.has_length:
            # On another number of ranks, the same data takes another number of steps.
            run.extra_steps = saved["global_step"] - epoch * epoch_steps - steps_done
            # An epoch that a callback stopped has fewer steps too, but shortens no schedule.
            if math.prod(saved["loader"]["step"].values()) == dataloader.step_rows:
                run.extra_steps = saved.get("extra_steps", run.extra_steps)
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - run.extra_steps) / epoch_steps)
            else:
                max_steps += run.extra_steps
        run.resuming = saved["loader"], StepsAnEpoch(epoch_steps, epoch, steps_done)
        return epochs, run.resuming[1], *totals, max_steps

    def get_resumed_dataloader(self, dataloader: BatchLoader, num_batches: int) -> BatchLoader:
        return dataloader if self._run.loader else super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """The batches of the next step, and their total weight on all ranks."""
        if (loader := self._run.loader) is not None:
            batches, weight = self._next_step(loader, epoch_iterator, device)
        elif self._replicas > 1:
            raise OptionError(
                "With sequence or tensor parallelism, a group of ranks must get the same batches, so PackedTrainer "
                "must make them. Do not override get_train_dataloader."
            )
        else:
            batches, weight = super().get_batch_samples(epoch_iterator, num_batches, device)
            if any(map(has_weights, batches)):  # Trainer counts labels.
                own = sum(total_weight(batch).to(device) for batch in batches)
                weight = divisor(self.accelerator.gather(own).sum())
        for batch in batches:
            require_known_ids(self.model, batch)
        return batches, weight

    def _next_step(self, loader: BatchLoader, epoch_iterator: Iterator, device: torch.device) -> tuple[list, Any]:
        run, step = self._run, self.state.global_step
        if run.resuming is not None:
            (state, steps), run.resuming = run.resuming, None
            if not steps.was_used:
                raise unsupported_release("transformers", "its Trainer did not resume at the saved place in the data")
            # Again, as Trainer may have read the loader since, to count its tokens.
            loader.load_state_dict(state)
        if run.fetched_at_step == step and epoch_iterator is run.trainers_iterator:
            raise unsupported_release("transformers", "its Trainer took no optimiser step after a step's last batch")
        self._confirm_step()
        if epoch_iterator is not run.trainers_iterator:
            # After a resume, an earlier Trainer's iterator would skip batches that the loader has skipped already.
            run.trainers_iterator, run.batches = epoch_iterator, iter(loader)
        batches = list(islice(run.batches, loader.geometry.accumulation))
        run.fetched_at_step = step if batches else None
        if not batches or (delivery := loader.unconfirmed) is None:
            self.control.should_epoch_stop = True
            return [], None
        loader.begin_step(step)
        run.figures.begin_step(loader)
        return batches, torch.full((), delivery.step.weight, device=device)

    def _confirm_step(self) -> None:
        """Batches count as trained once the weights have moved. A checkpoint on SIGTERM may come just before that."""
        run, state = self._run, self.state
        if run.tokens_seen is not None:  # Trainer adds up all ranks' tokens, and so counts a shared pack several times.
            state.num_input_tokens_seen = (
                run.tokens_seen + (state.num_input_tokens_seen - run.tokens_seen) // self._replicas
            )
        run.tokens_seen = state.num_input_tokens_seen
        if run.loader is not None and run.fetched_at_step not in (None, self.state.global_step):
            while (delivery := run.loader.confirm()) is not None:
                if delivery.ends_step:
                    run.throughput.add(delivery.step)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self._run.figures.begin_batch()
        if self.is_in_train and not self._run.is_averaged:
            require_averaging(self, model)
            self._run.is_averaged = True
        if self.args.neftune_noise_alpha:
            _scale_neftune(self.model, inputs, self.args.neftune_noise_alpha)
        return super().training_step(model, move_batch(inputs, self.args.device), num_items_in_batch)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.is_in_train:
            self._confirm_step()
        if "loss" in logs:
            logs |= self._run.throughput.take()
        logs |= self._run.figures.for_log(self, logs)
        super().log(logs, start_time)

    # The loss

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This batch's part of the weighted mean. `num_items_in_batch` is the total weight on all ranks."""
        self._model_trial.before_batch(self.model, inputs)
        ranks = 1 if num_items_in_batch is None else self.args.world_size // self._replicas
        targets = divisor(total_weight(inputs)) if num_items_in_batch is None else num_items_in_batch
        observer = self._run.figures.observer(inputs, training=model.training)
        if self.compute_loss_func is not None:
            if is_tree(inputs):
                raise OptionError(
                    "compute_loss_func takes one label a token, and in a tree a token may have several. "
                    "Leave it out, or pass share_prefixes=False."
                )
            if has_weights(inputs):
                raise OptionError(
                    "compute_loss_func is given labels but not their loss weights, which this data has. Leave it out, "
                    "or use only the weights 0 and 1."
                )
            with running(model, inputs) as given, even_pass(model, inputs):
                outputs = model(**given)
            observe_outputs(observer, outputs, inputs, labels_of(inputs).shape)
            loss = self.compute_loss_func(outputs, labels_of(inputs), num_items_in_batch=targets) * ranks
        else:
            smoothing = self.args.label_smoothing_factor
            summed, auxiliary, outputs = batch_loss(
                model, inputs, smoothing, all_logits=return_outputs, observer=observer
            )
            # A model spread over devices ends on the last, and Trainer wants the loss on the first.
            loss = (summed + auxiliary if model.training else summed).to(self.args.device) * ranks / targets
        if num_items_in_batch is not None and loss.requires_grad:
            self._check_scaling(loss)
        return (loss, outputs) if return_outputs else loss

    def _check_scaling(self, loss: Tensor) -> None:
        """Check once that nothing rescales the loss. Float16 does so on purpose, as a subclass or a caller may."""
        ours = all(getattr(type(self), name) is getattr(PackedTrainer, name) for name in _LOSS_HOOKS)
        if ours and self.is_in_train and not self._scaling_checked and self.accelerator.mixed_precision != "fp16":
            loss.register_hook(_require_undivided)
            self._scaling_checked = True

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        # Trainer calls this again for each data set of a dict.
        nested, self._in_evaluate = self._in_evaluate, True
        try:
            metrics = super().evaluate(_single(eval_dataset), ignore_keys, metric_key_prefix)
        finally:
            self._in_evaluate = nested
        if self._sample_replies and not nested:
            began = time.perf_counter()
            show_replies(
                self, self._reply_sampler(self.eval_dataset if eval_dataset is None else _single(eval_dataset))
            )
            self._run.throughput.exclude(time.perf_counter() - began)
        return metrics

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Trainer averages its batches' losses. This gives the mean over all targets, and over each source's."""
        self._evaluated, began = [], time.perf_counter()
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        output.metrics.update(_means(self._evaluated, metric_key_prefix))
        for name, sums in _by_source(dataloader, self._evaluated).items():
            output.metrics.update(_means(sums, f"{metric_key_prefix}_{name}"))
        self._run.throughput.exclude(time.perf_counter() - began)
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        require_known_ids(self.model, inputs)
        inputs = move_batch(inputs, self.args.device)
        packed_loader = isinstance(self.callback_handler.eval_dataloader, BatchLoader)
        with torch.no_grad(), self.compute_loss_context_manager():
            if packed_loader:
                with self._run.figures.evaluating():
                    loss, logits, counts = self.compute_loss(model, inputs), None, count_targets(inputs)
                scored = self._run.figures.evaluated(self.args.device)
                sums = self.accelerator.gather(torch.stack([loss * counts, counts, *scored])[None])
            else:
                loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
                logits = outputs.logits
                # By row, so that Accelerate can drop the rows that it repeats to even out the ranks.
                sums = self.accelerator.gather_for_metrics(self._row_sums(logits, inputs, loss))
        self._evaluated.append(sums.cpu().double())
        return (loss, None, None) if prediction_loss_only or packed_loader else (loss, logits, labels_of(inputs))

    def _row_sums(self, logits: Tensor, inputs: Mapping[str, Any], mean: Tensor) -> Tensor:
        terms, (rows, width) = terms_of(inputs), labels_of(inputs).shape
        counts = terms.count_by_row(rows, width).to(logits.device)
        scores: list[Scores] = []
        term_losses(logits[:, -width:].flatten(0, 1), terms, self.args.label_smoothing_factor, observer=scores.append)
        losses, correct = (torch.stack([row.sum() for row in each.split(counts.tolist())]) for each in scores[0][1:])
        return torch.stack(
            [losses if self.compute_loss_func is None else mean * counts, counts, correct, counts], dim=1
        )

    # The model, and saving

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        freeze_towers(model)
        if hasattr(self, "_data"):
            self._tower.apply(model)
            self._fit_to_images(model, self._data.splits)
        self._train_unlearned_tokens(model)
        return model

    def _train_unlearned_tokens(self, model: Any) -> None:
        if self._training_plan is not None and has_frozen_embeddings(model):
            mark_unlearned_tokens(model, self._training_plan, on_all_ranks=self.args.world_size > 1)
            train_new_tokens(model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self._save_check.saved_step = self.state.global_step
        if self.args.should_save and (loader := self._run.loader) is not None:
            self._confirm_step()
            if self.control.should_epoch_stop:
                loader.end_epoch()
            steps = {"global_step": self.state.global_step, "extra_steps": self._run.extra_steps}
            state = steps | {"loader": loader.state_dict()}
            Path(output_dir, _STATE_FILE).write_text(json.dumps(state, indent=2))

    def save_model(
        self, output_dir: str | os.PathLike | None = None, _internal_call: bool = False, *, merge: bool = False
    ) -> None:
        """Save the weights, the tokenizer, the chat template that was trained and its stop tokens. Call on all ranks.

        With adapters, only they are saved, unless `merge` asks for a whole model. That is never pushed to the hub.
        """
        folder, model = Path(self.args.output_dir if output_dir is None else output_dir), self._unwrapped_model()
        if not _internal_call:
            require_one_kind(folder, model, merge=merge and has_adapters(model))
        # `push_to_hub` makes an internal call too, but names no folder.
        with _caching(model, self._serves_with_cache):
            model = self._save_weights(folder, merge=merge, is_checkpoint=_internal_call and output_dir is not None)
            if self.args.should_save:
                write_serving_files(folder, model, self.processing_class, self._training_data, quiet=_internal_call)
        if self.args.push_to_hub and not _internal_call and not merge:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _unwrapped_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)


@dataclass
class _Run:
    """The state of one call of `train`."""

    # None where a subclass brings a loader of its own, which Trainer then runs as usual.
    loader: BatchLoader | None = None
    throughput: Throughput = field(default_factory=Throughput)
    figures: Figures = field(default_factory=Figures)
    # Steps that changes in the number of ranks have added to the run.
    extra_steps: int = 0
    # From the checkpoint, until the first step is fetched.
    resuming: tuple[dict[str, Any], StepsAnEpoch] | None = None
    # Trainer's iterator only shows when an epoch begins. The batches come from the second.
    trainers_iterator: Iterator | None = None
    batches: Iterable[dict[str, Any]] = ()
    fetched_at_step: int | None = None
    # Whether the ranks are known to average their gradients.
    is_averaged: bool = False
    # Trainer's count, as it stood when last put right.
    tokens_seen: int | None = None


class _SaveCheck(TrainerCallback):
    """The place in the data is saved by a private hook, so its absence must show now and not at a resume."""

    saved_step: int | None = None

    def on_save(self, args: TrainingArguments, state: Any, control: Any, **_: Any) -> None:
        if not args.save_only_model and self.saved_step != state.global_step:
            raise unsupported_release("transformers", "its Trainer saved a checkpoint without the place in the data")


class _PaddedRows:
    """Collates a plan's examples by their numbers."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.table = plan, plan.table()

    def __call__(self, indices: Sequence[int]) -> dict[str, Any]:
        return self.plan.layout.planned_padding(self.table.take(np.asarray(indices)), self.plan.rules)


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
    processor = padding.processor or (None if tokenizer is None else images_of(tokenizer))
    return HuggingFaceLayout(padding.pad_id, pad_to_multiple_of or padding.pad_to_multiple_of, processor=processor)


def _single(split: Any) -> Any:
    """Trainer would take `{"source": ..., **options}` for several named data sets."""
    return as_source_spec(split) if isinstance(split, Mapping) and "source" in split else split


@contextmanager
def _caching(model: Any, use_cache: bool) -> Iterator[None]:
    """Trainer turns the model's cache off for training, and would save it so."""
    config = getattr(model, "config", None)
    with ExitStack() as restore:
        if config is not None and hasattr(config, "use_cache"):
            restore.callback(setattr, config, "use_cache", config.use_cache)
            config.use_cache = use_cache
        yield


def _scale_neftune(model: nn.Module, batch: Mapping[str, Any], alpha: float) -> None:
    """NEFTune's noise falls with a row's width. A pack gets the noise that its examples would as padded rows."""
    if (is_tree(batch) or "position_ids" in batch) and len(terms := terms_of(batch)):
        depths = depths_of(batch)
        width = piece_width(depths.shape[1], batch.get(SEQUENCE_PARALLEL, 1))
        alpha *= math.sqrt(width / (int(depths.flatten()[terms.cells].max()) + 2))
    for module in model.modules():
        if "neftune_noise_alpha" in vars(module):
            module.neftune_noise_alpha = alpha  # type: ignore[assignment]


def _train_rows_of_checkpoint(model: Any, checkpoint: Path) -> None:
    """Give a model with adapters the trainable token rows that the checkpoint's has."""
    if hasattr(model, "peft_config"):
        files = {name: checkpoint / name / "adapter_config.json" for name in model.peft_config}
        files["default"] = checkpoint / "adapter_config.json"
        if saved := {name: json.loads(file.read_text("utf-8")) for name, file in files.items() if file.exists()}:
            train_rows_as_saved(model, saved)


def _add_token_rows(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """The user may have made the optimiser before the model got its trainable token rows."""
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    rows = [weight for name, weight in model.named_parameters() if "trainable_tokens_delta" in name]
    optimizer.param_groups[0]["params"] += [weight for weight in rows if id(weight) not in held]


def _read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / _STATE_FILE).read_text())
    except FileNotFoundError:
        raise SFTDataError(
            f"{checkpoint} has no {_STATE_FILE}, so the place in the data is unknown: PackedTrainer did not write it, "
            "or wrote it with save_only_model. Set ignore_data_skip=True to start the epoch afresh."
        ) from None


def _require_undivided(gradient: Tensor) -> None:
    """A hook for a loss that is already its batch's part of the step's mean."""
    if gradient.item() != 1:
        raise unsupported_release("transformers", f"Trainer or Accelerate multiplied the loss by {gradient.item():g}")


def _by_source(loader: Any, sums: list[Tensor]) -> dict[str, list[Tensor]]:
    """An evaluation's sums, by the name of their source, if the sources are evaluated apart."""
    if isinstance(loader, BatchLoader):
        named = list(zip(loader.sources_given, sums, strict=False))
        return {name: [each for source, each in named if source == name] for name in dict(named)}
    # Predictions come a row an example, in the order of the plan that collates them.
    rows = getattr(loader, "collate_fn", None)
    parts = rows.plan.parts if isinstance(rows, _PaddedRows) else {}
    if not (parts and sums):
        return {}
    # The last piece holds any rows that Accelerate repeated and did not drop.
    pieces = torch.cat(sums).tensor_split(list(accumulate(len(plan.table()) for plan in parts.values())))
    return {name: [piece] for name, piece in zip(parts, pieces, strict=False)}


def _means(sums: list[Tensor], prefix: str) -> dict[str, float]:
    """A subclass with a loss of its own may have had no target scored."""
    total, targets, correct, scored = sum((each.sum(dim=0) for each in sums), torch.zeros(4, dtype=torch.float64))
    accuracy = {f"{prefix}_mean_token_accuracy": float(correct / scored)} if scored else {}
    return {f"{prefix}_loss": float(total / targets)} | accuracy
