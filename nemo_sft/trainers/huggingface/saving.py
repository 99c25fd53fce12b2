"""Holds the Trainer's model against its data, and makes each saved folder one that serves as it was trained."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nemo_sft.serving.folder import write_serving_files
from nemo_sft.serving.known_ids import require_known_ids
from nemo_sft.serving.training_data import TrainingData
from nemo_sft.serving.weights import has_adapters, merged, require_mergeable
from nemo_sft.trainers.huggingface.exact_loss import ExactLossTrainer


class SavingTrainer(ExactLossTrainer):
    _training_data = TrainingData({})

    def _check_model_against_data(self, plan: object) -> None:
        model = self._unwrapped_model()
        self._training_data.require_embeddings(model, plan)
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
        if merge and has_adapters(model):
            require_mergeable(model, folder)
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
