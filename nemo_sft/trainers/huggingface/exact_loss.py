"""The Trainer's loss in training and evaluation: a mean over targets, however they fall into batches."""

import time
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import count_targets, is_tree
from nemo_sft.batching.layouts.huggingface import labels_of
from nemo_sft.core.errors import OptionError
from nemo_sft.loading.by_source import parts_of
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.modeling.cross_entropy import batch_loss, model_inputs
from nemo_sft.modeling.isolation_guard import IsolationGuard
from nemo_sft.modeling.summed_loss import term_losses
from nemo_sft.modeling.terms import divisor, has_weights, terms_of, total_weight
from nemo_sft.modeling.transfer import move_batch
from nemo_sft.trainers.huggingface.trainer_loop import ScheduledTrainer, require_undivided

_LOSS_HOOKS = ("compute_loss", "training_step")


class ExactLossTrainer(ScheduledTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._guard = IsolationGuard()
        self._scaling_checked = False
        # Summed loss and targets of the evaluation in progress: for each batch, a row for each rank or example.
        self._evaluated: list[Tensor] = []

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This batch's part of the weighted mean. `num_items_in_batch` is the total weight on all ranks."""
        self._guard(self.model, inputs)
        ranks = 1 if num_items_in_batch is None else self.args.world_size
        targets = divisor(total_weight(inputs)) if num_items_in_batch is None else num_items_in_batch
        if self.compute_loss_func is not None:
            if is_tree(inputs):
                raise OptionError(
                    "compute_loss_func takes one label a token, and with share_prefixes=True a token may have several. "
                    "Leave out one of the two."
                )
            if has_weights(inputs):
                raise OptionError(
                    "compute_loss_func is given labels but not their loss weights, which this data has. Leave it out, "
                    "or use only the weights 0 and 1."
                )
            outputs = model(**model_inputs(inputs))
            loss = self.compute_loss_func(outputs, labels_of(inputs), num_items_in_batch=targets) * ranks
        else:
            smoothing = self.args.label_smoothing_factor
            summed, auxiliary, outputs = batch_loss(model, inputs, smoothing, all_logits=return_outputs)
            # A model spread over devices ends on the last, and Trainer wants the loss on the first.
            loss = (summed + auxiliary if model.training else summed).to(self.args.device) * ranks / targets
        if num_items_in_batch is not None and loss.requires_grad:
            self._check_scaling(loss)
        return (loss, outputs) if return_outputs else loss

    def _check_scaling(self, loss: Tensor) -> None:
        """Once. In float16 the loss is scaled on purpose, as it may be by a subclass or a caller."""
        ours = all(getattr(type(self), name) is getattr(ExactLossTrainer, name) for name in _LOSS_HOOKS)
        if ours and self.is_in_train and not self._scaling_checked and self.accelerator.mixed_precision != "fp16":
            loss.register_hook(require_undivided)
            self._scaling_checked = True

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
        output.metrics[f"{metric_key_prefix}_loss"] = _mean(self._evaluated)
        for name, sums in _by_source(dataloader, self._evaluated).items():
            output.metrics[f"{metric_key_prefix}_{name}_loss"] = _mean(sums)
        self._throughput.exclude(time.perf_counter() - began)
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        inputs = move_batch(inputs, self.args.device)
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
        self._evaluated.append(sums.cpu().double())
        return (loss, None, None) if prediction_loss_only or packed_loader else (loss, logits, labels_of(inputs))

    def _row_sums(self, logits: Tensor, inputs: Mapping[str, Any], mean: Tensor) -> Tensor:
        terms, (rows, width) = terms_of(inputs), labels_of(inputs).shape
        counts = terms.count_by_row(rows, width).to(logits.device)
        if self.compute_loss_func is not None:
            return torch.stack([mean * counts, counts], dim=1)
        losses = term_losses(logits[:, -width:].flatten(0, 1), terms, self.args.label_smoothing_factor)
        return torch.stack([torch.stack([row.sum() for row in losses.split(counts.tolist())]), counts], dim=1)


def _by_source(loader: Any, sums: list[Tensor]) -> dict[str, list[Tensor]]:
    if isinstance(loader, BatchLoader):
        named = list(zip(loader.sources_given, sums, strict=False))
        return {name: [each for source, each in named if source == name] for name in dict(named)}
    # Predictions come a row an example, in the order of the plan that collates them.
    parts = parts_of(getattr(getattr(loader, "collate_fn", None), "__self__", None))
    if not (parts and sums):
        return {}
    # The last piece holds any rows that Accelerate repeated and did not drop.
    pieces = torch.cat(sums).tensor_split(list(accumulate(plan.size for plan in parts.values())))
    return {name: [piece] for name, piece in zip(parts, pieces, strict=False)}


def _mean(sums: list[Tensor]) -> float:
    total, targets = sum((each.sum(dim=0) for each in sums), torch.zeros(2, dtype=torch.float64))
    return float(total / targets)
