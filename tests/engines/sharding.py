"""The real FSDP2 and DeepSpeed engines for both trainers, without their demand for a GPU."""

import os
from unittest.mock import patch

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

from nemo_sft.modeling.models import is_sharded
from nemo_sft.serving.folder import gathered_state
from tests.images import test_ranks
from tests.training import runs

# FSDP2 records events on its streams, which the CPU's lack in older releases of torch.
ENGINES = [*(["fsdp2"] if hasattr(torch.cpu.Stream, "record_event") else []), "zero2", "zero3"]


def strategy(engine):
    return test_ranks.STRATEGIES[engine]()


def arguments(engine, folder, settings=None, **changes):
    """`TrainingArguments` for plain descent. `settings` go to the engine."""
    if engine == "fsdp2":
        made = runs.training_arguments(folder, fsdp=True, fsdp_config={"version": 2} | (settings or {}), **changes)
        # Accelerate turns FSDP on only for this kind of run. The device stays the CPU.
        PartialState().distributed_type = DistributedType.MULTI_GPU
        return made
    import tests.training.deepspeed_runs  # noqa: F401

    # Left to itself, Accelerate finds no backend for DeepSpeed on a CPU, and takes each process for a run of its own.
    AcceleratorState._reset_state(reset_partial_state=True)
    with patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
        PartialState(backend="gloo")
    zero = {"stage": int(engine[-1]), "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    # By default, weights as small as these would stay whole on every rank.
    zero |= {"stage3_param_persistence_threshold": 0} | (settings or {})
    config = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    config |= {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    changes |= {"use_cpu": False, "accelerator_config": {"use_configured_state": True}}
    return runs.training_arguments(folder, deepspeed=config, **changes)


def whole_weights(model):
    """By name, on the first rank."""
    state = gathered_state(model, keep=True) if is_sharded(model) else model.state_dict()
    return {name: value.clone() for name, value in state.items()}
