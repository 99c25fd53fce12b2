"""Which of a transformers Trainer's ranks get the same batches, and which kinds of parallelism it is refused."""

import os

from transformers import Trainer, TrainingArguments

from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.pieces import NOT_WITH_TENSOR_PARALLELISM, require_whole_groups

NO_PREDICTIONS = (
    "Under tensor parallelism, Accelerate would gather each prediction from every rank of a group. Leave out "
    "compute_metrics and predict, or use them on the saved model."
)
_STOCK_SPLITS = {
    "cp_size": "accelerate's context parallelism lets a pack's examples see each other",
    "sp_size": "DeepSpeed's sequence parallelism bypasses the loss weights, and cannot read trees",
}


def refuse_stock_splitting(args: TrainingArguments) -> None:
    """This comes before Trainer's constructor, which may refuse them for a reason that would mislead."""
    config = getattr(args, "parallelism_config", None)
    for name, fault in _STOCK_SPLITS.items():
        # `accelerate launch` passes its configuration on in the environment.
        size = getattr(config, name, None) or int(os.environ.get(f"PARALLELISM_CONFIG_{name.upper()}", 1))
        if size > 1:
            raise OptionError(f"{name}={size}: {fault}. Leave it out, and pass PackedTrainer sequence_parallel={size}.")


def replicas_of(trainer: Trainer, sequence_parallel: int) -> int:
    """How many consecutive ranks get the same batches."""
    if trainer.args.n_gpu > 1:
        raise OptionError(
            "PackedTrainer gives each device its own packs. Start one process a device, with torchrun or accelerate "
            "launch."
        )
    distributed = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(distributed, "pp_size", None) or 1) > 1:
        raise OptionError("PackedTrainer cannot run a pipeline's stages. Leave out pp_size, and use FSDP.")
    config = getattr(trainer.accelerator, "parallelism_config", None)
    tensor_parallel = max(trainer.get_tp_size(), getattr(config, "tp_size", 1))
    if tensor_parallel > 1 and trainer.compute_metrics is not None:
        raise OptionError(NO_PREDICTIONS)
    if sequence_parallel == 1:
        return tensor_parallel
    if tensor_parallel > 1:
        raise OptionError(NOT_WITH_TENSOR_PARALLELISM)
    if trainer.compute_loss_func is not None:
        raise OptionError("compute_loss_func takes all of a batch's logits, which no rank has with sequence_parallel.")
    require_whole_groups(sequence_parallel, trainer.args.world_size)
    return sequence_parallel
