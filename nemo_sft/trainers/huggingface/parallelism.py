"""How a transformers Trainer's ranks work together: which get the same batches, and that their gradients meet."""

import os

from torch import nn
from transformers import Trainer, TrainingArguments

from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.compat import unsupported_release
from nemo_sft.modeling.models import is_sharded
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


def forget_evaluation(trainer: Trainer) -> None:
    """Accelerate marks a model that it has readied for evaluation, and would then train it with no DDP around it."""
    if _needs_ddp(trainer) and trainer.model_wrapped is trainer.model:
        trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        for module in trainer.model.modules():
            vars(module).pop("_is_accelerate_prepared", None)


def require_averaging(trainer: Trainer, wrapped: nn.Module) -> None:
    """Without it, each rank would train a model of its own on its share of the data."""
    has_ddp = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in wrapped.modules())
    if _needs_ddp(trainer) and not has_ddp:
        raise unsupported_release("accelerate", "the model is not wrapped in DDP, so no gradients would be averaged")


def _needs_ddp(trainer: Trainer) -> bool:
    # XLA averages gradients in the optimiser's step.
    has_engine = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.device.type == "xla"
    return trainer.args.world_size > 1 and not has_engine and not is_sharded(trainer.model)
