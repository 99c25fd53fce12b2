"""Attention that costs what a pack's sequences cost, where sdpa would pay for the whole pack squared."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from nemo_sft.training.probing import probing, relative_error

_NAME = "packed_sdpa"
_TRIAL = "packed_sdpa_trial"
_sdpa_attention = AttentionInterface()["sdpa"]
_sdpa_mask = AttentionMaskInterface()["sdpa"]
_UNSUPPORTED = {"s_aux": "attention sinks", "softcap": "soft-capping", "position_bias": "a position bias"}
# Tensors that models hand to every attention function, and that tell it nothing the mask does not.
_BOOKKEEPING = {"position_ids", "cache_position", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"}


def use_packed_attention(model: nn.Module) -> bool:
    """Make a model attend within each packed sequence, with no dense mask. Returns whether it now does.

    Other batches, and generation, go through sdpa. The switch is tried on a few tokens first: a model that it would
    change, or that has flash or flex attention already, is left as it is.
    """
    target: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if target is None:
        return False
    config = target.config
    current = config.get_text_config()._attn_implementation
    if current not in ("sdpa", "eager") or not (target._supports_sdpa and target._can_set_attn_implementation()):
        return current == _NAME
    # Vision and audio towers keep what they have.
    parts = ["", *(key for key in config.sub_configs if getattr(config, key) is config.get_text_config())]
    original = {key: (getattr(config, key) if key else config)._attn_implementation for key in parts}
    chosen = original
    try:
        if _survives_trial(model, lambda: target.set_attn_implementation(dict.fromkeys(parts, _TRIAL))):
            chosen = dict.fromkeys(parts, _NAME)
            # Unpickling this attribute in a spawned process imports this module, which registers the name there.
            target._packed_attention = packed_attention
    finally:
        target.set_attn_implementation(chosen)
    return chosen is not original


def _survives_trial(model: nn.Module, switch: Callable[[], None]) -> bool:
    """Whether every attention call takes the packed route, asks for nothing more, and the logits stay the same."""
    served: list[bool] = []

    def observed(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kw: Any) -> Any:
        extras = {name for name, extra in kw.items() if isinstance(extra, Tensor)} - _BOOKKEEPING
        served.append(isinstance(attention_mask, Segments) and not extras)
        return packed_attention(module, query, key, value, attention_mask, **kw)

    AttentionInterface.register(_TRIAL, observed)
    AttentionMaskInterface.register(_TRIAL, packed_mask)
    with probing(model) as probe:
        rows = [[probe.tokens(9), probe.tokens(7)]]
        try:
            expected = probe.packed(rows)
            switch()
            error = relative_error(probe.packed(rows), expected)
            return bool(served) and all(served) and bool(error.median() < (1e-3 if probe.precise else 0.1))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # The model takes no packs, or computes with its mask: `check_isolation` judges the first.
            return False


class Segments:
    """Stands in for a dense mask: runs of the flattened batch, each causal within itself."""

    def __init__(self, offsets: Tensor, window: int | None) -> None:
        self.offsets = offsets
        self.lengths = [end - start for start, end in pairwise(offsets.tolist())]
        self.longest = max(self.lengths)
        # How many tokens a token sees, itself included, where that is a limit.
        self.window = window if window is not None and window < self.longest else None


def packed_mask(**request: Any) -> Segments | Tensor | None:
    """`Segments` for a packed batch, else sdpa's mask."""
    offsets = request.get("q_offset", 0), request.get("kv_offset", 0)
    maybe_packed = (
        request.get("attention_mask") is None
        and not request.get("allow_is_causal_skip", True)
        and not request.get("use_vmap")  # The model laid a pattern of its own over the mask.
        and request["q_length"] == request["kv_length"] > 1
        and all(isinstance(offset, int) and offset == 0 for offset in offsets)
    )
    return (_find_segments(**request) if maybe_packed else None) or _sdpa_mask(**request)


@torch.compiler.disable
def _find_segments(
    batch_size: int,
    q_length: int,
    mask_function: Callable,
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> Segments | None:
    """Read the runs off the model's own mask rule, in linear time. Attention chunks thus come out as runs too."""
    rows = torch.arange(batch_size, device=device)[:, None]
    slots = torch.arange(q_length, device=device).expand(batch_size, -1)

    def sees(keys: Tensor) -> Tensor:
        allowed = mask_function(rows, rows.new_zeros(()), slots, keys.clamp(0, q_length - 1))
        return allowed & (keys >= 0) & (keys < q_length)

    starts = ~sees(slots - 1)
    first = torch.where(starts, slots, 0).cummax(1).values
    if local_size is not None:
        first = torch.maximum(first, slots - local_size + 1)
    if not (sees(slots) & sees(first) & ~sees(first - 1) & ~sees(slots + 1)).all():
        return None
    boundaries = nn.functional.pad(starts.flatten(), (0, 1), value=True)
    return Segments(boundaries.nonzero().flatten().int(), local_size)


def packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, size] and returns [batch, tokens, heads, size], as transformers expects."""
    for name, feature in _UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise ValueError(f"Packed attention does not implement {feature}. Use attn_implementation='eager'.")
    if not isinstance(attention_mask, Segments):
        return _sdpa_attention(module, query, key, value, attention_mask, **kwargs)
    device = query.device.type
    # Rotary embeddings leave queries and keys in float32, and autocast does not reach `varlen_attn`.
    if torch.is_autocast_enabled(device):
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    dropout, scale = kwargs.get("dropout", 0.0), kwargs.get("scaling")
    flat = [each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)]
    if not dropout and _flash_serves(query, key, value):
        output = _attend_varlen(flat[0], flat[1], flat[2], attention_mask, scale)
    else:
        output = _attend_each(flat[0], flat[1], flat[2], attention_mask, scale, dropout)
    return output.unflatten(0, (query.shape[0], query.shape[2])), None


def _flash_serves(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """torch knows the kernel's limits on GPU, dtype and head size; only the padding of odd sizes is sdpa's own."""
    if not query.is_cuda or query.shape[-1] % 8 or query.shape[-1] != value.shape[-1]:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, True, query.shape[1] != key.shape[1]))


def _attend_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Any:
    offsets = segments.offsets.to(query.device)
    # The kernel counts the tokens to the left, leaving out the query's own.
    left = -1 if segments.window is None else segments.window - 1
    return varlen_attn(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        offsets,
        offsets,
        segments.longest,
        segments.longest,
        scale=scale,
        window_size=(left, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )


@torch.compiler.disable  # Every pack has other lengths, and each would be compiled afresh.
def _attend_each(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, dropout: float
) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and query.device.type != "cpu":
        # Short of flash attention, a GPU's grouped kernel is the one that stores every score.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    window, band = segments.window, None
    if window is not None:
        band = torch.ones(segments.longest, segments.longest, dtype=torch.bool, device=query.device)
        band = band.tril_().triu_(1 - window)
    outputs = []
    # `split` has one backward step for all its pieces; slices would each fill a tensor of the pack's size.
    for pieces in zip(*(each.split(segments.lengths) for each in (query, key, value)), strict=True):
        length = len(pieces[0])
        mask = band[:length, :length] if band is not None and length > (window or 0) else None
        queries, keys, values = (piece.transpose(0, 1)[None] for piece in pieces)
        output = nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


AttentionInterface.register(_NAME, packed_attention)
AttentionMaskInterface.register(_NAME, packed_mask)
