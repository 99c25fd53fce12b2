"""The mask of packed attention: where a batch's sequences start and end, in place of a dense matrix."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface

from nemo_sft.batching.layouts import BatchView
from nemo_sft.core.errors import PackingLeakError
from nemo_sft.modeling.compat import mask_queries
from nemo_sft.modeling.transfer import host_copy, send

_sdpa_mask = AttentionMaskInterface()["sdpa"]
_OTHER_RULE = (
    "This model's mask does not follow the batch's position_ids, so packed attention cannot serve it. "
    "Call model.set_attn_implementation('sdpa')."
)


class Segments:
    """Stands in for a dense mask: runs of the flattened batch, each causal within itself.

    In a tree, a run also sees its ancestors. Its keys are then theirs and its own, and its queries meet the last keys.
    """

    def __init__(self, starts: Tensor, window: int | None, device: torch.device, depths: Tensor | None = None) -> None:
        """`starts` is true at each run's first cell. `depths` are those of a tree's cells. Both are on the host."""
        offsets = nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()
        self.offsets = send(offsets, device)
        self.lengths = [end - start for start, end in pairwise(offsets.tolist())]
        self.longest = max(self.lengths)
        # The cell of each key, run after run, unless those are the runs' own cells.
        self.key_cells: Tensor | None = None
        self.key_offsets, self.key_lengths = self.offsets, self.lengths
        if depths is not None and (first_depths := depths.flatten()[offsets[:-1]]).any():
            seen = list(_cells_seen(self.lengths, first_depths.tolist(), window))
            self.key_cells, self.key_lengths = (
                send(torch.from_numpy(np.concatenate(seen)), device),
                list(map(len, seen)),
            )
            self.key_offsets = send(offsets.new_tensor([0, *accumulate(self.key_lengths)]), device)
        self.most_keys = max(self.key_lengths)
        # How many tokens a token sees, itself included, where that is a limit.
        self.window = window if window is not None and window < self.most_keys else None
        self._band: Tensor | None = None

    def mask(self, queries: int, keys: int, like: Tensor) -> Tensor | None:
        """What sdpa must add to one run's scores; None where causal attention over all its keys serves, for less."""
        if not self._needs_mask(queries, keys):
            return None
        if self._band is None or (self._band.dtype, self._band.device) != (like.dtype, like.device):
            # Each run's mask is the last rows and columns of this one, in every layer.
            runs = [run for run in zip(self.lengths, self.key_lengths, strict=True) if self._needs_mask(*run)]
            rows, columns = map(max, zip(*runs, strict=True))
            seen = torch.ones(rows, columns, dtype=torch.bool, device=like.device).tril_(columns - rows)
            if self.window is not None:
                seen.triu_(columns - rows + 1 - self.window)
            self._band = torch.zeros_like(seen, dtype=like.dtype).masked_fill_(~seen, -torch.inf)
        mask = self._band[-queries:, -keys:]
        # A GPU's kernels want aligned memory.
        return mask if mask.is_cpu else mask.clone()

    def _needs_mask(self, queries: int, keys: int) -> bool:
        return keys > min(self.window or keys, queries + queries // 4)


def _cells_seen(lengths: list[int], depths: list[int], window: int | None) -> Iterator[np.ndarray]:
    """For each run of a tree in depth-first order: its path from the root, less what its window leaves out."""
    path = np.zeros(0, np.int64)
    for (start, end), depth in zip(pairwise([0, *accumulate(lengths)]), depths, strict=True):
        path = np.concatenate([path[:depth], np.arange(start, end)])
        yield path if window is None else path[max(depth - window + 1, 0) :]


@dataclass
class _Running:
    """What the host knows of the batch that a model is running."""

    positions: Tensor | None = None
    is_tree: bool = False
    was_asked_for: bool = False


_running: ContextVar[_Running | None] = ContextVar("running", default=None)


@contextmanager
def known_boundaries(batch: BatchView) -> Iterator[None]:
    """Lets the masks made meanwhile take the boundaries from the host's copy of `batch`."""
    positions = batch.get("position_ids")
    previous = _running.set(_Running(None if positions is None else host_copy(positions)))
    try:
        yield
    finally:
        _running.reset(previous)


@contextmanager
def known_tree(depths: Tensor) -> Iterator[None]:
    """Makes the masks meanwhile those of the tree with these `depths`, which are on the host."""
    previous = _running.set(running := _Running(depths, is_tree=True))
    try:
        yield
    finally:
        _running.reset(previous)
    if not running.was_asked_for and (depths.diff() != 1).any():
        raise PackingLeakError("The model ran a tree without asking for its mask. Leave out share_prefixes.")


def packed_mask(**request: Any) -> Segments | Tensor | None:
    """`Segments` for a packed batch, else sdpa's mask."""
    queries = mask_queries(request)
    maybe_packed = (
        request.get("attention_mask") is None
        and not request.get("allow_is_causal_skip", True)
        and not request.get("use_vmap")  # The model laid a pattern of its own over the mask.
        and queries.length == request["kv_length"] > 1
        and all(isinstance(offset, int) and offset == 0 for offset in (queries.offset, request.get("kv_offset", 0)))
    )
    shape = request["batch_size"], queries.length
    return (_find_segments(request, shape, queries.device) if maybe_packed else None) or _sdpa_mask(**request)


@torch.compiler.disable
def _find_segments(request: Mapping[str, Any], shape: tuple[int, int], device: torch.device) -> Segments | None:
    window = request.get("local_size")
    starts, regular = _read_rule(request["mask_function"], shape, window, device)
    running = _running.get() or _Running()
    running.was_asked_for, positions = True, running.positions
    chunked = window is not None and window == getattr(request.get("config"), "attention_chunk_size", None)
    if running.is_tree and positions is not None and positions.shape != shape:
        raise PackingLeakError("The model adds tokens of its own to a tree. Leave out share_prefixes.")
    # Attention chunks start runs of their own, as does a window of one token. A tree lies within the first chunk.
    if positions is None or positions.shape != shape or (chunked and not running.is_tree) or window == 1:
        answer = torch.cat([regular[None], starts.flatten()]).cpu()
        return Segments(answer[1:], window, device) if answer[0] else None
    expected = nn.functional.pad(positions.diff() != 1, (1, 0), value=True)
    # The device checks this in its own time.
    torch._assert_async(regular & (starts == send(expected, device)).all(), _OTHER_RULE)
    return Segments(expected, window, device, positions if running.is_tree else None)


def _read_rule(
    rule: Callable[..., Tensor], shape: tuple[int, int], window: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Where runs start under the model's own mask rule, and whether the rule is no more than those runs."""
    length = shape[1]
    rows = torch.arange(shape[0], device=device)[:, None]
    slots = torch.arange(length, device=device).expand(shape)

    def sees(keys: Tensor) -> Tensor:
        return rule(rows, rows.new_zeros(()), slots, keys.clamp(0, length - 1)) & (keys >= 0) & (keys < length)

    starts = ~sees(slots - 1)
    first = (slots * starts).cummax(1).values
    if window is not None:
        first = torch.maximum(first, slots - window + 1)
    return starts, (sees(slots) & sees(first) & ~sees(first - 1) & ~sees(slots + 1)).all()
