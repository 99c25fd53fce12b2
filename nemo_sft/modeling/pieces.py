"""Sequence parallelism: several ranks hold one batch, and each runs the model on a piece of every row.

Tokens meet only in attention. There the ranks trade tokens for heads, attend over whole rows, and trade back, as in
DeepSpeed-Ulysses. Each rank then scores the loss terms of its own cells, and the group adds those up. So to a trainer
the ranks of a group are replicas: they have the same batch and the same loss, and DDP or FSDP averages their gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

from nemo_sft.batching.layouts import Batch, BatchView
from nemo_sft.batching.layouts.huggingface import SEQUENCE_PARALLEL
from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.terms import LossTerms, depths_of, model_inputs, move_batch

NOT_WITH_TENSOR_PARALLELISM = (
    "sequence_parallel has not been shown exact together with tensor parallelism. Use one of them, with FSDP to shard "
    "the weights over all ranks."
)
# A piece is described as a tree is, by its depths alone.
_LAYOUT = {"input_ids", "position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
# For each default process group: this rank's group of each size.
_groups: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()
_running: ContextVar["Piece | None"] = ContextVar("piece", default=None)
# Compiled code can read this, but not a context variable.
_any_has_run = False


def require_whole_groups(size: int, ranks: int) -> None:
    if ranks % size:
        raise OptionError(
            f"sequence_parallel={size} needs a multiple of {size} processes, and this run has {ranks}. Start one a "
            f"device, as with torchrun --nproc-per-node {size} or Lightning's devices={size}, or change the option. "
            "On CPUs, TrainingArguments joins the processes only with use_cpu=True."
        )


def group_of(size: int, device: torch.device) -> Any:
    """The `size` consecutive ranks that this one is among. Every rank must make the first call."""
    require_whole_groups(size, dist.get_world_size() if dist.is_initialized() else 1)
    known = _groups.setdefault(dist.group.WORLD, {})
    if size not in known:
        known[size] = init_device_mesh(device.type, (dist.get_world_size() // size, size)).get_group(1)
    return known[size]


def running_piece() -> "Piece | None":
    return _running.get() if _any_has_run else None


class Piece:
    """This rank's columns of rows whose cells have these `depths`, which are on the host."""

    def __init__(self, depths: Tensor, ranks: int, device: torch.device) -> None:
        self.group, self._ranks, self._device = group_of(ranks, device), ranks, device
        self._rank, self._whole_width = dist.get_rank(self.group), depths.shape[1]
        self.width = piece_width(self._whole_width, ranks)
        # Those of the whole rows. Each cell that evens out the pieces is a sequence of its own.
        self.depths = self._evened(depths)

    @classmethod
    @torch.compiler.disable
    def of(cls, batch: BatchView) -> "Piece | None":
        if SEQUENCE_PARALLEL not in batch:
            return None
        return cls(depths_of(batch), batch[SEQUENCE_PARALLEL], model_inputs(batch)["input_ids"].device)

    @torch.compiler.disable
    def batch(self, whole: BatchView) -> Batch:
        """This piece as a tree, whose first cells may have their ancestors on another rank."""
        inputs = model_inputs(whole)
        added = {key: value for key, value in inputs.items() if key not in _LAYOUT}
        if tensors := [key for key, value in added.items() if torch.is_tensor(value) and value.ndim > 1]:
            raise OptionError(
                f"This batch has {', '.join(tensors)}, which cannot be cut into pieces for sequence_parallel. Leave "
                "out one or the other."
            )
        depths = move_batch({"tree_depths": self.own(self.depths)}, self._device)
        return added | depths | {"tree_ids": self.own(self._evened(inputs["input_ids"]))}

    @torch.compiler.disable
    def terms(self, whole: LossTerms) -> LossTerms:
        """Those of this piece's cells. A term names its target, so nothing is shifted across ranks."""
        rows, columns = whole.cells // self._whole_width, whole.cells % self._whole_width
        own = columns // self.width == self._rank
        cells, weights = rows * self.width + columns % self.width, whole.weights
        return LossTerms(cells[own], whole.targets[own], None if weights is None else weights[own], whole.examples[own])

    def own(self, rows: Tensor) -> Tensor:
        return rows[:, self._rank * self.width : (self._rank + 1) * self.width].contiguous()

    def _evened(self, rows: Tensor) -> Tensor:
        return functional.pad(rows, (0, self._ranks * self.width - self._whole_width))

    @contextmanager
    def running(self) -> Iterator[None]:
        """The masks that are made meanwhile hold this piece, so a checkpointed layer finds it again."""
        global _any_has_run
        _any_has_run, previous = True, _running.set(self)
        try:
            yield
        finally:
            _running.reset(previous)

    @torch.compiler.disable
    def summed(self, own: Tensor) -> Tensor:
        """The group's sum. Its gradient is multiplied by the group's size, since the ranks' will be averaged."""
        total = own.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (own - own.detach()) * self._ranks if own.requires_grad else total

    def joined(self, own: Tensor) -> Tensor:
        """From a row of values for each of this piece's cells, one for each of the batch's."""
        before, after = self._rank * self.width, (self._ranks - 1 - self._rank) * self.width
        placed = functional.pad(own.view(len(self.depths), self.width, -1), (0, 0, before, after))
        return self.summed(placed)[:, : self._whole_width].flatten(0, 1)

    @torch.compiler.disable
    def attend(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *, sinks: Tensor | None
    ) -> Tensor:
        """`attend` runs on whole rows, for this rank's share of the heads. Tensors are [tokens, heads, size]."""
        ranks, rows, heads = self._ranks, len(self.depths), query.shape[1]
        copies, key_share = _head_shares(heads, key.shape[1], ranks)
        share = key_share * heads // (key.shape[1] * copies)
        if copies > 1:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        shares = list(zip((query, key, value), (share, key_share, key_share), strict=True))
        # One exchange carries all three, as [ranks, rows, cells, numbers].
        parts = [_with_heads(each, count * ranks).reshape(rows, self.width, ranks, -1) for each, count in shares]
        arrived = _Exchange.apply(torch.cat([each.permute(2, 0, 1, 3) for each in parts], 3), self.group)
        whole = arrived.transpose(0, 1).flatten(0, 2).split([each.shape[3] for each in parts], 1)
        query, key, value = (each.unflatten(1, (count, -1)) for each, (_, count) in zip(whole, shares, strict=True))
        if sinks is not None:
            sinks = functional.pad(sinks, (0, share * ranks - heads)).view(ranks, share)[self._rank]
        output = attend(query, key, value, sinks=sinks).unflatten(0, (rows, ranks, self.width))
        returned = _Exchange.apply(output.transpose(0, 1), self.group)
        return returned.movedim(0, 2).flatten(0, 1).flatten(1, 2)[:, :heads]


def piece_width(width: int, ranks: int) -> int:
    """A model takes one token alone for a step of generation."""
    return max(-(-width // ranks), 2)


def _head_shares(heads: int, key_heads: int, ranks: int) -> tuple[int, int]:
    """How often each key head is repeated, and how many a rank then takes, for the fewest added heads of zeros."""
    group = heads // key_heads
    shares = {copies: -(-key_heads * copies // ranks) for copies in range(1, group + 1) if group % copies == 0}
    return min(shares.items(), key=lambda each: each[1] * group // each[0])


def _with_heads(tensor: Tensor, count: int) -> Tensor:
    return tensor if tensor.shape[1] == count else functional.pad(tensor, (0, 0, 0, count - tensor.shape[1]))


class _Exchange(torch.autograd.Function):
    """Sends part i to rank i. The same exchange returns the gradients."""

    @staticmethod
    def forward(context: Any, parts: Tensor, group: Any) -> Tensor:
        context.group, parts = group, parts.contiguous()
        dist.all_to_all_single(arrived := torch.empty_like(parts), parts, group=group)
        return arrived

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, context.group), None
