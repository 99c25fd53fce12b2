"""Packed attention, which costs what a pack's sequences cost, where sdpa would pay for the whole pack squared.

Two functions are registered with transformers. `packed_mask` gives `Segments` in place of a dense mask, and
`packed_attention` attends within each segment.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from transformers import AttentionInterface, AttentionMaskInterface

from nemo_sft.batching.layouts import BatchView, is_tree
from nemo_sft.core.errors import PackingLeakError
from nemo_sft.modeling import compat
from nemo_sft.modeling.models import pretrained_part
from nemo_sft.modeling.probing import KERNEL_FAULT, is_about_the_model, probing, relative_error
from nemo_sft.modeling.terms import example_starts, on_host, send

_NAME = "packed_sdpa"
_TRIAL = "packed_sdpa_trial"
_TRIAL_LENGTHS = (9, 7)
_sdpa_mask = AttentionMaskInterface()["sdpa"]
_OTHER_RULE = (
    "This model's mask does not follow the batch's boundaries, so packed attention cannot serve it. "
    "Keep its position_ids and seq_idx in step, or call model.set_attn_implementation('sdpa')."
)
_sdpa_attention = AttentionInterface()["sdpa"]
_UNSUPPORTED = {"s_aux": "attention sinks", "softcap": "soft-capping", "position_bias": "a position bias"}
# Tensors that models hand to every attention function, and that tell it nothing the mask does not.
_BOOKKEEPING = {"position_ids", "cache_position", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"}


def use_packed_attention(model: nn.Module) -> bool:
    """Make a model attend within each packed sequence, with no dense mask. Returns whether it now does.

    Other batches, and generation, go through sdpa. The switch is tried on a few tokens first: a model that it would
    change, or that has flash or flex attention already, is left as it is. A kernel's error is raised.

    >>> use_packed_attention(model)
    True
    """
    return switch_attention(model) is None


def prefer_packed_attention(model: nn.Module) -> None:
    """As `use_packed_attention`, with a warning if the model is left with a dense mask."""
    if (obstacle := switch_attention(model)) is not None and not any(
        kind in _implementation(model) for kind in ("flash", "flex")
    ):
        warnings.warn(
            f"packed_attention=True has no effect on this {type(model).__name__}: {obstacle}. It keeps the attention "
            "that it has, whose cost may grow with the square of a pack's length. Leave out packed_attention, or load "
            "the model with flash attention.",
            stacklevel=3,
        )


def _implementation(model: nn.Module) -> str:
    target = pretrained_part(model)
    return "" if target is None else target.config.get_text_config()._attn_implementation or ""


def has_packed_attention(model: nn.Module) -> bool:
    return _implementation(model) == _NAME


def switch_attention(model: nn.Module, *, from_any: bool = False) -> str | None:
    """Switch to packed attention, or return why not. Only `from_any` replaces flash or flex attention."""
    target, current = pretrained_part(model), _implementation(model)
    if current == _NAME:
        return None
    if target is None:
        return "it is not a transformers model"
    if current not in ("sdpa", "eager") and not from_any:
        return f"it uses {current}"
    if not (target._supports_sdpa and target._can_set_attn_implementation()):
        return "its attention cannot be replaced by sdpa"
    config = target.config
    # Vision and audio towers keep what they have.
    parts = ["", *(key for key in config.sub_configs if getattr(config, key) is config.get_text_config())]
    chosen = {key: (getattr(config, key) if key else config)._attn_implementation for key in parts}
    try:
        obstacle = _trial(model, lambda: target.set_attn_implementation(dict.fromkeys(parts, _TRIAL)))
        if obstacle is None:
            chosen = dict.fromkeys(parts, _NAME)
            # Unpickling this attribute in a spawned process imports this module, which registers the name there.
            target._packed_attention = packed_attention
    finally:
        target.set_attn_implementation(chosen)
    return obstacle


@contextmanager
def attention_restored(model: nn.Module) -> Iterator[None]:
    """Undo any switch to packed attention that is made meanwhile."""
    target, before = pretrained_part(model), _implementation(model)
    chosen = {}
    if target is not None:
        parts = {"": target.config, **{key: getattr(target.config, key) for key in target.config.sub_configs}}
        chosen = {key: part._attn_implementation for key, part in parts.items() if part is not None}
    try:
        yield
    finally:
        if target is not None and _implementation(model) != before:
            target.set_attn_implementation(chosen)
            del target._packed_attention


def _trial(model: nn.Module, switch: Callable[[], None]) -> str | None:
    """Try packed attention on a few tokens, and return any obstacle.

    Every attention call must take the packed route and ask for nothing more, and the logits must stay the same.
    """
    served: list[bool] = []

    def observed(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: "_Mask", **kw: Any
    ) -> tuple[Tensor, None]:
        extras = {name for name, extra in kw.items() if isinstance(extra, Tensor)} - _BOOKKEEPING
        divided = isinstance(attention_mask, Segments) and _TRIAL_LENGTHS[0] in accumulate(attention_mask.lengths)
        served.append(divided and not extras)
        return packed_attention(module, query, key, value, attention_mask, **kw)

    AttentionInterface.register(_TRIAL, observed)
    AttentionMaskInterface.register(_TRIAL, packed_mask)
    with probing(model) as probe:
        rows = [[probe.tokens(length) for length in _TRIAL_LENGTHS]]
        try:
            expected = probe.packed(rows)
            switch()
            difference = relative_error(probe.packed(rows), expected).median()
        except Exception as error:
            if not is_about_the_model(error):
                raise
            return f"it fails with packed attention ({type(error).__name__}: {error})"
        if not (served and all(served)):
            return "its attention needs more than the sequences' boundaries, or is not given them"
        return None if difference < (1e-3 if probe.precise else 0.1) else "its logits would change"


class Segments:
    """Stands in for a dense mask: runs of the flattened batch, each causal within itself.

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
            if self.sliding_window is not None:
                seen.triu_(columns - rows + 1 - self.sliding_window)
            self._band = torch.zeros_like(seen, dtype=like.dtype).masked_fill_(~seen, -torch.inf)
        mask = self._band[-queries:, -keys:]
        # A GPU's kernels want aligned memory.
        return mask if mask.is_cpu else mask.clone()

    def _needs_mask(self, queries: int, keys: int) -> bool:
        return keys > min(self.sliding_window or keys, queries + queries // 4)


def _cells_seen(lengths: list[int], depths: list[int], sliding_window: int | None) -> Iterator[np.ndarray]:
    """For each run of a tree in depth-first order: its path from the root, within any sliding window."""
    path = np.zeros(0, np.int64)
    for (start, end), depth in zip(pairwise([0, *accumulate(lengths)]), depths, strict=True):
        path = np.concatenate([path[:depth], np.arange(start, end)])
        yield path if sliding_window is None else path[max(depth - sliding_window + 1, 0) :]


@dataclass
class _Running:
    """The batch that a model is running, whose boundaries the host knows without waiting for the device."""

    batch: BatchView
    mask_was_made: bool = False


_running: ContextVar[_Running | None] = ContextVar("running", default=None)


@contextmanager
def known_boundaries(batch: BatchView) -> Iterator[None]:
    """Let the masks that are made meanwhile take their boundaries from `batch`, which may be a tree."""
    previous = _running.set(running := _Running(batch))
    try:
        yield
    finally:
        _running.reset(previous)
    if is_tree(batch) and not running.mask_was_made and (on_host(batch["tree_depths"]).diff() != 1).any():
        raise PackingLeakError("The model ran a tree without asking for its mask. Leave out share_prefixes.")


def packed_mask(**request: Any) -> Segments | Tensor | None:
    """`Segments` for a packed batch, else sdpa's mask."""
    queries = compat.mask_queries(request)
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
    """The batch's stated boundaries, checked against the model's own mask rule; else that rule's runs, if any."""
    sliding_window = request.get("local_size")
    starts, regular = _read_rule(request["mask_function"], shape, sliding_window, device)
    running = _running.get() or _Running({})
    running.mask_was_made, stated, depths = True, None, None
    if is_tree(running.batch):  # A tree lies within the first attention chunk.
        if (depths := on_host(running.batch["tree_depths"])).shape != shape:
            raise PackingLeakError("The model adds tokens of its own to a tree. Leave out share_prefixes.")
        stated = nn.functional.pad(depths.diff() != 1, (1, 0), value=True)
    elif sliding_window is None or sliding_window != getattr(request.get("config"), "attention_chunk_size", None):
        stated = example_starts(running.batch, shape)
    # Attention chunks start runs of their own, as does a sliding window of one token.
    if stated is None or sliding_window == 1:
        answer = torch.cat([regular[None], starts.flatten()]).cpu()
        return Segments(answer[1:], sliding_window, device) if answer[0] else None
    # The device checks this in its own time.
    torch._assert_async(regular & (starts == send(stated, device)).all(), _OTHER_RULE)
    return Segments(stated, sliding_window, device, depths)


def _read_rule(
    rule: Callable[..., Tensor], shape: tuple[int, int], sliding_window: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Where runs start under the model's own mask rule, and whether the rule is no more than those runs."""
    length = shape[1]
    rows = torch.arange(shape[0], device=device)[:, None]
    slots = torch.arange(length, device=device).expand(shape)

    def sees(keys: Tensor) -> Tensor:
        return rule(rows, rows.new_zeros(()), slots, keys.clamp(0, length - 1)) & (keys >= 0) & (keys < length)

    starts = ~sees(slots - 1)
    first = (slots * starts).cummax(1).values
    if sliding_window is not None:
        first = torch.maximum(first, slots - sliding_window + 1)
    return starts, (sees(slots) & sees(first) & ~sees(first - 1) & ~sees(slots + 1)).all()


_Mask = Segments | Tensor | None


def packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask, **kwargs: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, size] and returns [batch, tokens, heads, size], as transformers expects."""
    for name, feature in _UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise ValueError(f"Packed attention does not implement {feature}. Use attn_implementation='eager'.")
    if not isinstance(attention_mask, Segments):
        return _sdpa_attention(module, query, key, value, attention_mask, **kwargs)
    device = query.device.type
    # Rotary embeddings leave queries and keys in float32, and autocast does not reach `varlen_attn`.
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    dropout, scale = kwargs.get("dropout", 0.0), kwargs.get("scaling")
    flat = [each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)]
    if attention_mask.key_cells is not None:
        flat[1:] = (_gather(each, attention_mask.key_cells) for each in flat[1:])
    try:
        if not dropout and _flash_serves(query, key, value):
            output = _attend_varlen(flat[0], flat[1], flat[2], attention_mask, scale)
        else:
            output = _attend_each(flat[0], flat[1], flat[2], attention_mask, scale, dropout)
    except Exception as error:
        error.add_note(KERNEL_FAULT)
        raise
    return output.unflatten(0, (query.shape[0], query.shape[2])), None


def _gather(values: Tensor, cells: Tensor) -> Tensor:
    """The keys or values of these cells. Via float32, in which the backward pass sums a shared cell's branches."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return wide.index_select(0, cells.to(values.device)).to(values.dtype)


def _flash_serves(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the flash kernel takes these tensors. torch knows its limits, except that sdpa pads odd sizes."""
    if not query.is_cuda or query.shape[-1] % 8 or query.shape[-1] != value.shape[-1]:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, True, query.shape[1] != key.shape[1]))


def _attend_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Tensor:
    if compat.varlen_kernel is None:
        warnings.warn(compat.NEWER_TORCH, stacklevel=1)
        return _attend_each(query, key, value, segments, scale, 0.0)
    key, value, grouping = compat.grouped_for_varlen(query, key, value)
    # The kernel counts the tokens to the left, leaving out the query's own. It aligns a run's last query and key.
    left = -1 if segments.sliding_window is None else segments.sliding_window - 1
    return compat.varlen_kernel(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        segments.offsets.to(query.device),
        segments.key_offsets.to(query.device),
        segments.longest,
        segments.most_keys,
        scale=scale,
        window_size=(left, 0),
        **grouping,
    )


@torch.compiler.disable  # Every pack has other lengths, and each would be compiled afresh.
def _attend_each(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, dropout: float
) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and query.device.type != "cpu":
        # Short of flash attention, a GPU's grouped kernel is the one that stores every score.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    # `split` has one backward step for all its pieces; slices would each fill a tensor of the pack's size.
    pieces = query.split(segments.lengths), key.split(segments.key_lengths), value.split(segments.key_lengths)
    outputs = []
    for piece in zip(*pieces, strict=True):
        queries, keys, values = (each.transpose(0, 1)[None] for each in piece)
        length, ancestors = len(piece[0]), len(piece[1]) - len(piece[0])
        mask = segments.mask(length, length + ancestors, query)
        if mask is None and ancestors:
            # sdpa's causality counts from the first key, so the ancestors need queries too.
            queries = nn.functional.pad(queries, (0, 0, ancestors, 0))
        output = nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        )
        output = output.squeeze(0).transpose(0, 1)
        outputs.append(output if len(output) == length else output[ancestors:])
    return torch.cat(outputs)


AttentionInterface.register(_NAME, packed_attention)

AttentionMaskInterface.register(_NAME, packed_mask)
