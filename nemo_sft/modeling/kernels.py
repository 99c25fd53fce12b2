"""Causal attention within the runs of a flattened batch. Tensors are [tokens, heads, size].

| Kernel | Serves |
| --- | --- |
| Flash attention, one call | A GPU in half precision, unless there is dropout or soft-capping |
| sdpa, one call a run | Otherwise, runs that see all of themselves and nothing else |
| Tiles of scores | The rest: trees, sliding windows, sinks and soft-capping |

None of them keeps scores, masks or a tree's gathered keys for the backward pass.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cuda

from nemo_sft.modeling import compat
from nemo_sft.modeling.terms import send

# The most queries and scores in a tile. A CPU's should stay in its cache; a GPU's should be worth their launches.
_CPU_TILE, _GPU_TILE = (64, 2**21), (1024, 2**26)
_FEWEST_QUERIES = 16


class Segments:
    """Runs of the flattened batch, each causal within itself.

    In a tree, a run also sees its ancestors. Its keys are then theirs and its own, and its queries meet the last keys.
    """

    def __init__(
        self, starts: Tensor, sliding_window: int | None, device: torch.device, depths: Tensor | None = None
    ) -> None:
        """`starts` is true at each run's first cell. `depths` are those of a tree's cells. Both are on the host."""
        offsets = nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()
        self.offsets = send(offsets, device)
        self.lengths = [end - start for start, end in pairwise(offsets.tolist())]
        self.longest = max(self.lengths)
        # The cell of each key, run after run, unless those are the runs' own cells.
        self.key_cells: Tensor | None = None
        self.key_offsets, self.key_lengths = self.offsets, self.lengths
        if depths is not None and (first_depths := depths.flatten()[offsets[:-1]]).any():
            seen = list(_cells_seen(self.lengths, first_depths.tolist(), sliding_window))
            self.key_cells = send(torch.from_numpy(np.concatenate(seen)), device)
            self.key_lengths = list(map(len, seen))
            self.key_offsets = send(offsets.new_tensor([0, *accumulate(self.key_lengths)]), device)
        self.most_keys = max(self.key_lengths)
        # How many tokens a token sees, itself included, where that is a limit.
        self.sliding_window = sliding_window if sliding_window is not None and sliding_window < self.most_keys else None


def _cells_seen(lengths: list[int], depths: list[int], sliding_window: int | None) -> Iterator[np.ndarray]:
    """For each run of a tree in depth-first order: its path from the root, within any sliding window."""
    path = np.zeros(0, np.int64)
    for (start, end), depth in zip(pairwise([0, *accumulate(lengths)]), depths, strict=True):
        path = np.concatenate([path[:depth], np.arange(start, end)])
        yield path if sliding_window is None else path[max(depth - sliding_window + 1, 0) :]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`sinks` holds a score for each head, which joins every softmax and has no value. `softcap` bounds the scores."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    plain = segments.key_cells is None and sinks is None and softcap is None
    # ROCm's kernel lays out its log-sum-exp, which sinks need, in another way.
    beyond_flash = dropout or softcap is not None or (sinks is not None and torch.version.hip)
    if not beyond_flash and _flash_serves(query, key, value):
        if compat.varlen_kernel is not None:
            flash = _Flash(segments, scale)
            return flash.call(query, key, value) if plain else _attend_by(flash, query, key, value, sinks)
        warnings.warn(compat.NEWER_TORCH, stacklevel=1)
    if plain and segments.sliding_window is None:
        return _attend_each(query, key, value, segments.lengths, scale, dropout)
    return _attend_by(_Tiles(segments, scale, softcap, dropout), query, key, value, sinks)


def _flash_serves(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the flash kernel takes these tensors. torch knows its limits, except that sdpa pads odd sizes."""
    if not query.is_cuda or query.shape[-1] % 8 or query.shape[-1] != value.shape[-1]:
        return False
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    grouped = query.shape[1] != key.shape[1]
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, True, grouped))


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keep sdpa from cuDNN, which plans for about a second at each new length, unless no other fused kernel is on."""
    if not (cuda.cudnn_sdp_enabled() and (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled())):
        yield
        return
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(True)


@torch.compiler.disable  # Every pack has other lengths, and each would be compiled afresh.
def _attend_each(query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float, dropout: float) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and not (query.is_cpu and compat.CPU_KERNEL_TAKES_GROUPS):
        # Short of flash attention, a GPU's grouped kernel is the one that stores every score.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    settings = {"dropout_p": dropout, "is_causal": True, "scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    # `split` has one backward step for all its pieces; slices would each fill a tensor of the pack's size.
    runs = zip(*(each[None].split(lengths, 1) for each in (query, key, value)), strict=True)
    with without_cudnn():
        outputs = [
            nn.functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in run), **settings)  # type: ignore[arg-type]
            for run in runs
        ]
    return torch.cat([output.transpose(1, 2) for output in outputs], 1).squeeze(0)


@torch.compiler.disable
def _attend_by(kernel: "_Flash | _Tiles", query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    return _Attention.apply(kernel, query, key, value, sinks)


class _Attention(torch.autograd.Function):
    """Keeps its inputs, its output and each softmax's log-sum-exp, from which a kernel works out the gradients.

    A sink only enlarges the softmax's denominator. So a kernel that is given the output and the log-sum-exp with the
    sink counted in returns the right gradients, without knowing of it.
    """

    @staticmethod
    def forward(
        ctx: Any, kernel: "_Flash | _Tiles", query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        with _without_autocast(query):
            output, logsumexp = kernel.forward(query, key, value)
            if sinks is not None:
                output = output * (logsumexp - sinks).sigmoid()[..., None]
                logsumexp = torch.logaddexp(logsumexp, sinks.to(logsumexp.dtype))
        output = output.to(query.dtype)
        ctx.kernel = kernel
        ctx.save_for_backward(query, key, value, output, logsumexp, sinks)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp, sinks = ctx.saved_tensors
        with _without_autocast(query):
            gradients = ctx.kernel.backward(gradient, query, key, value, output, logsumexp)
            to_sinks = None if sinks is None else -((sinks - logsumexp).exp() * _dot(gradient, output)).sum(0)
        return None, *gradients, to_sinks


def _without_autocast(like: Tensor) -> AbstractContextManager:
    device = like.device.type
    return torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext()


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (_wide(first) * second).sum(-1)


@dataclass
class _Flash:
    """torch's variable-length flash kernel. It aligns a run's last query with its last key."""

    segments: Segments
    scale: float

    def call(self, query: Tensor, key: Tensor, value: Tensor, **extra: Any) -> Any:
        tensors = self._tensors(query, key, value)
        extra |= compat.varlen_grouping(*tensors[:2])
        return compat.varlen_kernel(*tensors, *self._bounds(query), scale=self.scale, window_size=self._window, **extra)  # type: ignore[misc]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp = self.call(query, key, value, **compat.varlen_logsumexp())
        return output, logsumexp.T

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> tuple[Tensor, ...]:
        to_query, *to_gathered = compat.varlen_backward(
            gradient.contiguous(),
            *self._tensors(query, key, value),
            output.contiguous(),
            logsumexp.T.contiguous(),
            *self._bounds(query),
            scale=self.scale,
            window_size=self._window,
        )
        return to_query, *(self._summed(each, key.shape) for each in to_gathered)

    def _tensors(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if (cells := self.segments.key_cells) is not None:
            key, value = (each.index_select(0, cells.to(key.device)) for each in (key, value))
        key, value = (compat.heads_for_varlen(query, each).contiguous() for each in (key, value))
        return query.contiguous(), key, value

    def _summed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """The gradient of keys or values of this shape, from that of the copies that `_tensors` made."""
        if gradient.shape[1] != shape[1]:
            gradient = _wide(gradient).unflatten(1, (shape[1], -1)).sum(2)
        if (cells := self.segments.key_cells) is None:
            return gradient
        gradient = _wide(gradient)  # A shared cell sums many branches.
        return gradient.new_zeros(shape).index_add_(0, cells.to(gradient.device), gradient)

    def _bounds(self, like: Tensor) -> tuple[Tensor, Tensor, int, int]:
        runs = self.segments
        return runs.offsets.to(like.device), runs.key_offsets.to(like.device), runs.longest, runs.most_keys

    @property
    def _window(self) -> tuple[int, int]:
        # The kernel counts the tokens to the left, leaving out the query's own.
        return -1 if self.segments.sliding_window is None else self.segments.sliding_window - 1, 0


class _Tiles:
    """Attention by matrix products, for a few queries at a time. The backward pass computes the scores again.

    Within this class, keys are [key heads, tokens, size]. Queries are [key heads, tokens * group, size], so the heads
    that share a key take one product.
    """

    def __init__(self, segments: Segments, scale: float, softcap: float | None, dropout: float) -> None:
        self.segments, self.scale, self.softcap, self.dropout = segments, scale, softcap, dropout
        self.seed = int(torch.randint(2**62, (), device="cpu")) if dropout else None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        queries, key, value = self._operands(query, key, value)
        output = queries.new_empty(*queries.shape[:2], value.shape[2])
        peaks, sums = (_wide(queries.new_empty(*queries.shape[:2], 1)) for _ in range(2))
        for tile in self._tiles(queries, key, value):
            weights = tile.hide(self._scores(queries[:, tile.rows], tile.keys))
            peaks[:, tile.rows] = peak = weights.amax(-1, keepdim=True)
            sums[:, tile.rows] = total = weights.sub_(peak).exp_().sum(-1, keepdim=True)
            if tile.kept is not None:
                weights *= tile.kept
            output[:, tile.rows] = torch.bmm(weights.div_(total).to(value.dtype), tile.values)
        return _by_token(output, len(query)), _by_token(peaks + sums.log(), len(query)).squeeze(2)

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> tuple[Tensor, ...]:
        queries, key, value = self._operands(query, key, value)
        # The softmax takes this weighted mean from the gradient of each of a query's weights.
        mean, logsumexp = (_by_key_head(each[..., None], len(key)) for each in (_dot(gradient, output), logsumexp))
        gradient = _by_key_head(gradient, len(key)).to(queries.dtype)
        to_queries = torch.empty_like(queries)
        to_key, to_value = (_wide(each.new_zeros(each.shape)) for each in (key, value))
        for tile in self._tiles(queries, key, value):
            scores = self._scores(queries[:, tile.rows], tile.keys)
            slope = None if self.softcap is None else 1 - (scores / self.softcap).square_()
            weights = tile.hide(scores).sub_(logsumexp[:, tile.rows]).exp_()
            to_scores = _wide(torch.bmm(gradient[:, tile.rows], tile.values.mT))
            if tile.kept is not None:
                to_scores *= tile.kept
            to_scores.sub_(mean[:, tile.rows]).mul_(weights)
            to_scores = (to_scores if slope is None else to_scores.mul_(slope)).to(key.dtype)
            weights = (weights if tile.kept is None else weights.mul_(tile.kept)).to(key.dtype)
            to_queries[:, tile.rows] = torch.bmm(to_scores, tile.keys)
            tile.add(to_key, torch.bmm(to_scores.mT, queries[:, tile.rows]))
            tile.add(to_value, torch.bmm(weights.mT, gradient[:, tile.rows]))
        return _by_token(to_queries.mul_(self.scale), len(query)), to_key.transpose(0, 1), to_value.transpose(0, 1)

    def _operands(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # As in eager attention, a GPU multiplies in the inputs' type. Half precision is no quicker on most CPUs.
        query, key, value = (_wide(each) if each.is_cpu else each for each in (query, key, value))
        key, value = (each.transpose(0, 1).contiguous() for each in (key, value))
        return _by_key_head(query * self.scale, len(key)), key, value

    def _scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        scores = _wide(torch.bmm(queries, keys.mT))
        return scores if self.softcap is None else scores.div_(self.softcap).tanh_().mul_(self.softcap)

    def _tiles(self, queries: Tensor, key: Tensor, value: Tensor) -> Iterator["_Tile"]:
        segments, device = self.segments, key.device
        heads, group = len(key), queries.shape[1] // key.shape[1]
        most_queries, most_scores = _CPU_TILE if key.is_cpu else _GPU_TILE
        future = torch.ones(most_queries, most_queries, dtype=torch.bool, device=device).triu_(1)
        # Both passes drop the same weights.
        generator = None if self.seed is None else torch.Generator(device).manual_seed(self.seed)
        key_cells = None if segments.key_cells is None else segments.key_cells.to(device)
        ends = accumulate(segments.lengths), accumulate(segments.key_lengths)
        for length, key_length, end, key_end in zip(segments.lengths, segments.key_lengths, *ends, strict=True):
            start, ancestors, window = end - length, key_length - length, segments.sliding_window or key_length
            cells = key_cells[key_end - key_length : key_end] if key_cells is not None and ancestors else None
            keys, values = (
                each[:, start:end] if cells is None else each.index_select(1, cells) for each in (key, value)
            )
            step = min(max(most_scores // (heads * group * min(window, key_length)), _FEWEST_QUERIES), most_queries)
            for first, last in pairwise([*range(0, length, step), length]):
                low, high = max(ancestors + first - window + 1, 0), ancestors + last
                kept = None
                if generator is not None:
                    draws = torch.rand(heads, (last - first) * group, high - low, generator=generator, device=device)
                    kept = (draws >= self.dropout) / (1 - self.dropout or 1)
                yield _Tile(
                    rows=slice((start + first) * group, (start + last) * group),
                    cells=slice(start + low, start + high) if cells is None else cells[low:high],
                    keys=keys[:, low:high],
                    values=values[:, low:high],
                    future=future[: last - first, : last - first],
                    window=window,
                    kept=kept,
                )


@dataclass
class _Tile:
    """Consecutive queries of one run, with every key that one of them sees."""

    rows: slice
    # Where the keys and values are in the batch.
    cells: slice | Tensor
    keys: Tensor
    values: Tensor
    # For each pair of the tile's tokens, whether the second comes after the first.
    future: Tensor
    window: int
    # Dropout's factor for each weight.
    kept: Tensor | None

    def hide(self, scores: Tensor) -> Tensor:
        """Set to minus infinity the scores of keys that follow their query, or lie before its window."""
        tokens = len(self.future)
        by_token = scores.unflatten(1, (tokens, -1))
        by_token[..., -tokens:].masked_fill_(self.future[:, None], -torch.inf)
        if (beyond := scores.shape[2] - self.window) > 0:
            by_token[:, -beyond:, :, :beyond].masked_fill_(~self.future[:beyond, None, :beyond], -torch.inf)
        return scores

    def add(self, total: Tensor, gradient: Tensor) -> None:
        """Add the gradient of this tile's keys or values to that of the batch's."""
        if isinstance(self.cells, slice):
            total[:, self.cells].add_(gradient)
        else:
            total.index_add_(1, self.cells, gradient.to(total.dtype))


def _by_key_head(tokens: Tensor, key_heads: int) -> Tensor:
    return tokens.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_token(rows: Tensor, tokens: int) -> Tensor:
    return rows.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)
