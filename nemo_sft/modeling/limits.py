"""Lengths beyond which a model treats an example otherwise in a batch than alone.

These effects start thousands of tokens in, further than a trial can afford to go, so they are read from the model's
configuration. One table serves the choice of a form, before any batch exists, and the guard that looks at each batch.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView, is_tree
from nemo_sft.modeling import compat
from nemo_sft.modeling.models import text_config
from nemo_sft.modeling.terms import example_starts, on_host, terms_of

FormName = Literal["trees", "packs", "padded rows"]
_ALL_FORMS: tuple[FormName, ...] = get_args(FormName)


class Cells(NamedTuple):
    """The cells of a batch that its loss depends on."""

    # Of each cell: its place in its row, and its position in its example.
    places: Tensor
    positions: Tensor
    # Of each example that has a target.
    lengths: Tensor
    # One more than the batch's greatest position, padding included.
    reach: Tensor
    width: int


class Limit(NamedTuple):
    tokens: int
    # What may have up to `tokens` tokens.
    of: Literal["example", "row"]
    forms: tuple[FormName, ...]
    effect: str
    # True for each cell or example that the effect changes.
    changes: Callable[[Cells], Tensor]

    @property
    def cause(self) -> str:
        return f"{self.effect} beyond {self.tokens:,} tokens"


def length_limits(model: nn.Module, form: FormName) -> list[Limit]:
    """The model's limits in batches of this form, lowest first."""
    limits = (limit for limit in _limits(config_of(model)) if form in limit.forms)
    return sorted(limits, key=lambda limit: limit.tokens)


def limit_passed(model: nn.Module, form: FormName, width: int | None, longest: int) -> Limit | None:
    """A limit that rows of `width` cells (None: any number), with examples of up to `longest` tokens, may pass."""
    sizes = {"example": longest, "row": float("inf") if width is None else width}
    return next((limit for limit in length_limits(model, form) if sizes[limit.of] > limit.tokens), None)


def limit_broken(model: nn.Module, form: FormName, batch: BatchView) -> Limit | None:
    """A limit that makes this very batch inexact. Only the host's copy of the batch is read."""
    # A tree leaves out each example's last token.
    near = [limit for limit in length_limits(model, form) if batch["input_ids"].shape[-1] >= limit.tokens]
    cells = _cells(batch) if near else None
    return next((limit for limit in near if cells and limit.changes(cells).any()), None)


def forget_earlier_lengths(model: nn.Module) -> None:
    """A dynamic rotary embedding keeps the scale of the longest sequence so far, until it is given a short one."""
    config = config_of(model)
    if not any((compat.rescaling(config, rotary) or (0, False))[1] for rotary in compat.rotary_settings(config)):
        return
    for module in model.modules():
        if hasattr(module, "max_seq_len_cached") and (kinds := getattr(module, "rope_type", None)) is not None:
            start = torch.zeros(1, 1, device=next(module.buffers()).device)
            for settings in [{"layer_type": kind} for kind in kinds] if isinstance(kinds, dict) else [{}]:
                module(start, start.long(), **settings)


def config_of(model: nn.Module) -> object:
    """The text configuration of a model that may be inside any wrappers, or None."""
    configs = (text_config(module) for module in model.modules())
    return next((config for config in configs if hasattr(config, "to_dict")), None)


def _limits(config: object) -> Iterator[Limit]:
    for rotary in compat.rotary_settings(config):
        if (scaling := compat.rescaling(config, rotary)) is not None:
            yield _rotary_limit(*scaling)
    if chunk := getattr(config, "attention_chunk_size", None):
        yield Limit(chunk, "example", ("trees",), "its attention works in chunks", lambda c: c.positions >= chunk)
        if not compat.MASKS_FOLLOW_POSITIONS:
            effect = "its attention chunks count from the start of the row"
            yield Limit(chunk, "row", ("trees", "packs"), effect, lambda c: _chunk_starts_differ(c, chunk))
    if kept := getattr(config, "keep_window_size", None):
        # Equal tokens tie for a place among the keys that are kept.
        effect = "its choice of keys changes with the row's width"
        yield Limit(kept, "example", _ALL_FORMS, effect, lambda c: (c.lengths > kept) & (c.lengths != c.width))
    if getattr(config, "attn_temperature_tuning", False) and (step := int(getattr(config, "floor_scale", 0))):
        yield _place_limit(step - 1, lambda places: (places + 1) // step)
    if floor := int(getattr(config, "log_scaling_n_floor", None) or 0):
        yield _place_limit(floor, lambda places: (places + 1).clamp(min=floor))


def _rotary_limit(tokens: int, keeps_growing: bool) -> Limit:
    def scale(lengths: Tensor) -> Tensor:
        return lengths.clamp(tokens, None if keeps_growing else tokens + 1)

    effect = "its rotary embedding changes with a batch's longest sequence"
    return Limit(tokens, "example", _ALL_FORMS, effect, lambda cells: scale(cells.lengths) != scale(cells.reach))


def _place_limit(tokens: int, scale: Callable[[Tensor], Tensor]) -> Limit:
    effect = "its attention is scaled by a token's place in the row"
    return Limit(tokens, "row", ("trees", "packs"), effect, lambda cells: scale(cells.places) != scale(cells.positions))


def _chunk_starts_differ(cells: Cells, chunk: int) -> Tensor:
    return (cells.positions > 0) & ((cells.places % chunk == 0) != (cells.positions % chunk == 0))


def _cells(batch: BatchView) -> Cells | None:
    """None for a batch with no target."""
    shape = batch["input_ids"].shape
    numbers = torch.arange(shape.numel(), device="cpu")
    predicting = terms_of(batch).cells if is_tree(batch) or "labels" in batch else numbers
    if not len(predicting):
        return None
    places = numbers % shape[1]
    if is_tree(batch):
        positions, owners = on_host(batch["tree_depths"]).flatten(), on_host(batch["term_examples"])
        # An example ends with its last target, which follows its deepest cell.
        ends = positions[predicting] + 2
        lengths = ends.new_zeros(int(owners.max()) + 1).scatter_reduce(0, owners, ends, "amax")[owners]
    else:
        starts = example_starts(batch, shape, on_host)
        starts = places == 0 if starts is None else starts.flatten()
        positions, owners = numbers - (numbers * starts).cummax(0).values, starts.cumsum(0)
        mask = batch.get("attention_mask")
        real = on_host(mask).flatten() != 0 if mask is not None and mask.shape == shape else numbers >= 0
        lengths = owners[real].bincount(minlength=int(owners[-1]) + 1)[owners[predicting]]
    # A cell counts if the next cell that predicts is on a path through it.
    following = predicting[torch.searchsorted(predicting, numbers).clamp(max=len(predicting) - 1)]
    counts = (numbers <= following) & (following - positions[following] <= numbers)
    return Cells(places[counts], positions[counts], lengths, positions.max() + 1, shape[1])
