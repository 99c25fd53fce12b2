"""Holds the Trainer's model against its data, and makes each saved folder one that serves as it was trained."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nemo_sft.modeling.new_tokens import train_new_tokens, train_rows_as_saved
from nemo_sft.serving.folder import write_serving_files
from nemo_sft.serving.known_ids import require_known_ids
from nemo_sft.serving.training_data import TrainingData
from nemo_sft.serving.unlearned import has_frozen_embeddings, mark_unlearned_tokens
from nemo_sft.serving.weights import has_adapters, merged, require_mergeable, require_one_kind
from nemo_sft.trainers.huggingface.exact_loss import ExactLossTrainer


class SavingTrainer(ExactLossTrainer):
    _training_data = TrainingData({})
    _training_plan: object = None

    def _train_unlearned_tokens(self, model: Any) -> None:
        if self._training_plan is not None and has_frozen_embeddings(model):
            mark_unlearned_tokens(model, self._training_plan, on_all_ranks=self.args.world_size > 1)
            train_new_tokens(model)

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        self._train_unlearned_tokens(model)
        return model

    def _prepare_model(self, checkpoint: Path | None) -> None:
        if checkpoint is not None and hasattr(self.model, "peft_config"):
            files = {name: checkpoint / name / "adapter_config.json" for name in self.model.peft_config}
            files["default"] = checkpoint / "adapter_config.json"
            if saved := {name: json.loads(file.read_text("utf-8")) for name, file in files.items() if file.exists()}:
                train_rows_as_saved(self.model, saved)
        if self.optimizer is not None:  # The user may have made it before the rows were added.
            held = {id(weight) for group in self.optimizer.param_groups for weight in group["params"]}
            rows = [weight for name, weight in self.model.named_parameters() if "trainable_tokens_delta" in name]
            self.optimizer.param_groups[0]["params"] += [weight for weight in rows if id(weight) not in held]

    def _check_model_against_data(self, plan: object) -> None:
        model = self._unwrapped_model()
        self._training_data.require_embeddings(model, plan)
        self._training_data.teach_stops(model)
        if self.is_world_process_zero():
            self._training_data.warn_of_serving(model, "save_model()")

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        batches, targets = super().get_batch_samples(epoch_iterator, num_batches, device)
        for batch in batches:
            require_known_ids(self.model, batch)
        return batches, targets

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        require_known_ids(self.model, inputs)
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def save_model(
        self, output_dir: str | os.PathLike | None = None, _internal_call: bool = False, *, merge: bool = False
    ) -> None:
        """Save the weights, the tokenizer, the chat template that was trained and its stop tokens. Call on all ranks.

        With adapters, only they are saved, unless `merge` asks for a whole model. That is never pushed to the hub.
        """
        folder, model = Path(self.args.output_dir if output_dir is None else output_dir), self._unwrapped_model()
        if not _internal_call:
            require_one_kind(folder, model, merge=merge and has_adapters(model))
        if merge and has_adapters(model):
            require_mergeable(model)
            if self.args.should_save:
                model = merged(model)
                model.save_pretrained(folder)
        else:
            # As an internal call, it pushes nothing before the folder is whole.
            super().save_model(str(folder), _internal_call=True)
        if self.args.should_save:
            write_serving_files(folder, model, self.processing_class, self._training_data, quiet=_internal_call)
        if self.args.push_to_hub and not _internal_call and not merge:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _unwrapped_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
