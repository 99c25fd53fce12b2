"""Every difference between the supported releases of torch and transformers, found by feature where one shows."""

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import masking_utils

# Without this, attention chunks count from the start of the pack, and some models never learn its boundaries.
MASKS_FOLLOW_POSITIONS = hasattr(masking_utils, "remap_positions_for_packed_sequence")
_NEWER_TRANSFORMERS = (
    f"transformers 5.27 keeps packed sequences apart in more models than the installed {transformers.__version__}."
)
# What to add to a refusal of packs or trees.
UPGRADE_ADVICE = [] if MASKS_FOLLOW_POSITIONS else [_NEWER_TRANSFORMERS]
# Before this, sdpa on a CPU stores every score when heads are grouped.
CPU_KERNEL_TAKES_GROUPS = torch.__version__ >= "2.9"
# Before this, a compiled model of transformers 4 fails when it is asked for its hidden states.
COMPILES_HIDDEN_STATES = torch.__version__ >= "2.7"
NEWER_TORCH = (
    f"Packed attention runs one sequence at a time, because torch {torch.__version__} has no variable-length kernel "
    "that serves it. The results are the same; torch 2.11 or later runs a whole pack in one call."
)


def unsupported_release(library: str, observed: str) -> RuntimeError:
    """The error for a hook or counter of `library` that had no effect, after which training would be wrong."""
    return RuntimeError(
        f"Stopping, because training would not be exact with {library} {version(library)}: {observed}. Unless your own "
        f"code changes the training loop, install a release of {library} that docs/tested.md lists as tested."
    )


def _find_varlen_kernel() -> tuple[Callable[..., Tensor] | None, bool]:
    """The kernel, if it takes a scale and a sliding window; and whether it takes grouped heads."""
    name = "torch.nn.attention.varlen"
    kernel = import_module(name).varlen_attn if find_spec(name) else None
    parameters = inspect.signature(kernel).parameters if kernel else {}
    return kernel if {"scale", "window_size"} <= set(parameters) else None, "enable_gqa" in parameters


varlen_kernel, _VARLEN_TAKES_GROUPS = _find_varlen_kernel()


def heads_for_varlen(query: Tensor, shared: Tensor) -> Tensor:
    """Keys or values, repeated for each head of a group if the kernel needs that. Shapes are [tokens, heads, size]."""
    groups = query.shape[1] // shared.shape[1]
    return shared if groups == 1 or _VARLEN_TAKES_GROUPS else shared.repeat_interleave(groups, 1)


def varlen_grouping(query: Tensor, key: Tensor) -> dict[str, bool]:
    """The argument that makes the kernel accept fewer key heads than query heads."""
    return {} if query.shape[1] == key.shape[1] else {"enable_gqa": True}


def varlen_logsumexp() -> dict[str, object]:
    """The argument that makes the kernel also return each softmax's log-sum-exp, as [heads, tokens]."""
    return {"return_aux": import_module("torch.nn.attention.varlen").AuxRequest(lse=True)}


def varlen_backward(*arguments: Tensor | int, scale: float, window_size: tuple[int, int]) -> tuple[Tensor, ...]:
    """The kernel's backward pass, called as torch calls it. It has no public name.

    `arguments` are the output's gradient, the queries, keys and values, the output, the log-sum-exp, and the kernel's
    four bounds.
    """
    device, (left, right) = torch.as_tensor(arguments[0]).device, window_size
    # Without dropout, neither is read.
    random_state, unused = torch.zeros(2, dtype=torch.uint64, device=device), torch.empty(0, device=device)
    return torch.ops.aten._flash_attention_backward(
        *arguments, 0.0, left < 0, random_state, unused, scale=scale, window_size_left=left, window_size_right=right
    )


class MaskQueries(NamedTuple):
    length: int
    offset: int | Tensor
    device: torch.device


def mask_queries(request: Mapping[str, Any]) -> MaskQueries:
    """The queries that transformers asks a mask function about."""
    if "q_length" in request:
        return MaskQueries(request["q_length"], request.get("q_offset", 0), request["device"])
    # Reading these positions would wait for the device. They start at 0 whenever there are as many keys as queries.
    positions = request["cache_position"]
    return MaskQueries(len(positions), 0, positions.device)


def rotary_settings(config: object) -> list[Mapping[str, Any]]:
    """The settings of a model's rotary embeddings, of which each kind of layer may have its own."""
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, Mapping)]


def rescaling(config: object, rotary: Mapping[str, Any]) -> tuple[int, bool] | None:
    """The length beyond which one of `rotary_settings` depends on a batch's longest sequence, if it ever does.

    With it comes whether each further token changes the embedding again. Otherwise there is one long form.
    """
    kind = str(rotary.get("rope_type", rotary.get("type", "default")))
    longest = getattr(config, "max_position_embeddings", 0)
    if "dynamic" in kind:
        return longest, True
    if kind == "longrope" or (kind != "default" and rotary.get("long_mscale") != rotary.get("short_mscale")):
        name = "original_max_position_embeddings"
        # Releases before `rope_parameters` go by the configuration's own value.
        stated = [rotary.get(name), getattr(config, name, None)]
        if not hasattr(config, "rope_parameters") and "long_mscale" not in rotary:
            stated = stated[1:]
        return next(filter(None, [*stated, longest])), False
    return None


def with_default_dtype(settings: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """`from_pretrained`'s settings, with this type unless they give one under either of its names."""
    return dict(settings) if "torch_dtype" in settings else {"dtype": dtype, **settings}


def enable_checkpointing(model: Any) -> None:
    """Turn on gradient checkpointing, but not the reentrant kind, which leaves adapters without gradients."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def peft_trains_rows_of_a_head() -> bool:
    """Whether `trainable_token_indices` may name an output layer that is not tied to the embeddings."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    try:
        with torch.random.fork_rng(devices=[]):
            TrainableTokensLayer(torch.nn.Linear(1, 1), "probe", [0]).update_layer("probe", token_indices=[0])
    except AttributeError:
        return False
    return True


class StepsAnEpoch(int):
    """A number of steps that makes a transformers Trainer resume at a place of our choosing.

    Trainer resumes at epoch `global_step // steps`, after `global_step % steps` steps. That is wrong for a stream and
    after a change of ranks, and the earlier releases have no hook between that arithmetic and their loop.
    """

    def __new__(cls, steps: int, epoch: int, steps_done: int) -> "StepsAnEpoch":
        return super().__new__(cls, steps)

    def __init__(self, steps: int, epoch: int, steps_done: int) -> None:
        self._epoch, self._steps_done = epoch, steps_done
        self._gave_epoch = self._gave_steps = False

    def __rfloordiv__(self, global_step: int) -> int:
        self._gave_epoch = True
        return self._epoch

    def __rmod__(self, global_step: int) -> int:
        self._gave_steps = True
        return self._steps_done

    @property
    def was_used(self) -> bool:
        return self._gave_epoch and self._gave_steps
