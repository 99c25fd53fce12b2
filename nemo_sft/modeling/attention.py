"""Attention that costs what a pack's sequences cost, where sdpa would pay for the whole pack squared."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from nemo_sft.modeling import compat
from nemo_sft.modeling.probing import KERNEL_FAULT, is_about_the_model, probing, relative_error
from nemo_sft.modeling.segments import Segments, packed_mask

_Mask = Segments | Tensor | None

_NAME = "packed_sdpa"
_TRIAL = "packed_sdpa_trial"
_TRIAL_LENGTHS = (9, 7)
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
        kind in _current(model) for kind in ("flash", "flex")
    ):
        warnings.warn(
            f"packed_attention=True has no effect on this {type(model).__name__}: {obstacle}. It keeps the attention "
            "that it has, whose cost may grow with the square of a pack's length. Leave out packed_attention, or load "
            "the model with flash attention.",
            stacklevel=3,
        )


def pretrained_part(model: nn.Module) -> Any:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def _current(model: nn.Module) -> str:
    target = pretrained_part(model)
    return "" if target is None else target.config.get_text_config()._attn_implementation or ""


def has_packed_attention(model: nn.Module) -> bool:
    return _current(model) == _NAME


def switch_attention(model: nn.Module, *, from_any: bool = False) -> str | None:
    """Returns why the model was left as it is, if it was. Only `from_any` replaces flash or flex attention."""
    target, current = pretrained_part(model), _current(model)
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
    target, before = pretrained_part(model), _current(model)
    chosen = {}
    if target is not None:
        parts = {"": target.config, **{key: getattr(target.config, key) for key in target.config.sub_configs}}
        chosen = {key: part._attn_implementation for key, part in parts.items() if part is not None}
    try:
        yield
    finally:
        if target is not None and _current(model) != before:
            target.set_attn_implementation(chosen)
            del target._packed_attention


def _trial(model: nn.Module, switch: Callable[[], None]) -> str | None:
    """Every attention call must take the packed route and ask for nothing more, and the logits must stay the same."""
    served: list[bool] = []

    def observed(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask, **kw: Any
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
    """By way of float32, in which the backward pass then sums what a shared cell gets from its many branches."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return wide.index_select(0, cells.to(values.device)).to(values.dtype)


def _flash_serves(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """torch knows the kernel's limits on GPU, dtype and head size; only the padding of odd sizes is sdpa's own."""
    if not query.is_cuda or query.shape[-1] % 8 or query.shape[-1] != value.shape[-1]:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, True, query.shape[1] != key.shape[1]))


def _attend_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Tensor:
    if compat.varlen_kernel is None:
        warnings.warn(compat.NEWER_TORCH, stacklevel=1)
        return _attend_each(query, key, value, segments, scale, 0.0)
    key, value, grouping = compat.grouped_for_varlen(query, key, value)
    # The kernel counts the tokens to the left, leaving out the query's own. It aligns a run's last query and key.
    left = -1 if segments.window is None else segments.window - 1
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
