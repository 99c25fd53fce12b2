"""The mask of packed attention: where a batch's sequences start and end, in place of a dense matrix."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface

from nemo_sft.batching.layouts import BatchView
from nemo_sft.modeling.compat import mask_queries
from nemo_sft.modeling.transfer import host_copy, send

_sdpa_mask = AttentionMaskInterface()["sdpa"]
_host_positions: ContextVar[Tensor | None] = ContextVar("host_positions", default=None)
_OTHER_RULE = (
    "This model's mask does not follow the batch's position_ids, so packed attention cannot serve it. "
    "Call model.set_attn_implementation('sdpa')."
)


class Segments:
    """Stands in for a dense mask: runs of the flattened batch, each causal within itself."""

    def __init__(self, starts: Tensor, window: int | None, device: torch.device) -> None:
        """`starts` is on the host, and true at each run's first cell."""
        offsets = nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()
        self.offsets = send(offsets, device)
        self.lengths = [end - start for start, end in pairwise(offsets.tolist())]
        self.longest = max(self.lengths)
        # How many tokens a token sees, itself included, where that is a limit.
        self.window = window if window is not None and window < self.longest else None


@contextmanager
def known_boundaries(batch: BatchView) -> Iterator[None]:
    """Lets the masks made meanwhile take the boundaries from the host's copy of `batch`."""
    positions = batch.get("position_ids")
    previous = _host_positions.set(None if positions is None else host_copy(positions))
    try:
        yield
    finally:
        _host_positions.reset(previous)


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
    positions = _host_positions.get()
    chunked = window is not None and window == getattr(request.get("config"), "attention_chunk_size", None)
    # Attention chunks start runs of their own, as does a window of one token.
    if positions is None or positions.shape != shape or chunked or window == 1:
        answer = torch.cat([regular[None], starts.flatten()]).cpu()
        return Segments(answer[1:], window, device) if answer[0] else None
    expected = nn.functional.pad(positions.diff() != 1, (1, 0), value=True)
    # The device checks this in its own time.
    torch._assert_async(regular & (starts == send(expected, device)).all(), _OTHER_RULE)
    return Segments(expected, window, device)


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
