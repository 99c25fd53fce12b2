"""Packed attention, which costs what a pack's sequences cost, where sdpa would pay for the whole pack squared.

Two functions are registered with transformers. `packed_mask` gives `Segments` in place of a dense mask, and
`packed_attention` attends within each segment. They have two names, for models that otherwise use sdpa and for those
that otherwise use eager attention. Padded batches and generation go on using that.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from nemo_sft.batching.layouts import BatchView, is_tree
from nemo_sft.core.errors import PackingLeakError
from nemo_sft.modeling import compat
from nemo_sft.modeling.kernels import Segments, attend, without_cudnn
from nemo_sft.modeling.models import pretrained_part
from nemo_sft.modeling.pieces import Piece, running_piece
from nemo_sft.modeling.probing import KERNEL_FAULT, Probe, is_about_the_model, probing, relative_error
from nemo_sft.modeling.terms import example_starts, on_host, send

# Each name of packed attention, by the attention that serves its other batches.
_NAMES = {"sdpa": "packed_sdpa", "eager": "packed_eager"}
_TRIAL = "packed_trial"
_TRIAL_LENGTHS = (9, 7)
_DENSE_MASKS = {kind: AttentionMaskInterface()[kind] for kind in _NAMES}
_sdpa_attention = AttentionInterface()["sdpa"]
_OTHER_RULE = (
    "This model's mask does not follow the batch's boundaries, so packed attention cannot serve it. "
    "Keep its position_ids and seq_idx in step, or call model.set_attn_implementation('eager')."
)
_NOT_IN_PIECES = "This model's attention cannot be shared between ranks. Leave out sequence_parallel."
_NO_BOUNDARIES = "its attention is not given the sequences' boundaries"
# Tensors that models hand to every attention function, and that tell it nothing the mask does not.
_BOOKKEEPING = {"position_ids", "cache_position", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"}
# The arguments for attention sinks and soft-capping, which sdpa lacks.
_BEYOND_SDPA = {"s_aux", "softcap"}


def use_packed_attention(model: nn.Module) -> bool:
    """Make a model attend within each packed sequence, with no dense mask. Returns whether it now does.

    Other batches, and generation, go through sdpa or eager attention as before. The switch is tried on a few tokens
    first: a model that it would change, or that has flash or flex attention already, is left as it is. A kernel's
    error is raised.

    >>> use_packed_attention(model)
    True
    """
    return switch_attention(model) is None


def prefer_packed_attention(model: nn.Module) -> None:
    """As `use_packed_attention`, with a warning if the model is left with a dense mask."""
    if (obstacle := switch_attention(model)) is not None and not any(
        kind in attention_name(model) for kind in ("flash", "flex")
    ):
        warnings.warn(
            f"packed_attention=True has no effect on this {type(model).__name__}: {obstacle}. It keeps the attention "
            "that it has, whose cost may grow with the square of a pack's length. Leave out packed_attention, or load "
            "the model with flash attention.",
            stacklevel=3,
        )


def attention_name(model: nn.Module) -> str:
    target = pretrained_part(model)
    return "" if target is None else target.config.get_text_config()._attn_implementation or ""


def has_packed_attention(model: nn.Module) -> bool:
    return attention_name(model) in _NAMES.values()


def switch_attention(model: nn.Module, *, from_any: bool = False) -> str | None:
    """Switch to packed attention, or return why not. Only `from_any` replaces flash or flex attention."""
    target, current = pretrained_part(model), attention_name(model)
    if has_packed_attention(model):
        return None
    if target is None:
        return "it is not a transformers model"
    if current not in _NAMES and not from_any:
        return f"it uses {current}"
    if not target._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if target.config.output_attentions or target.config.get_text_config().output_attentions:
        return "its configuration asks for attention weights"  # transformers would refuse to save it.
    undo = _undoing(target)
    try:
        obstacle = _try_switch(model, current)
        if obstacle == _NO_BOUNDARIES and _has_image_positions(target):
            undo()
            target._position_hook = target.get_decoder().register_forward_pre_hook(
                _add_text_positions, with_kwargs=True
            )
            obstacle = _try_switch(model, current)
    except BaseException:
        undo()
        raise
    if obstacle is not None:
        undo()
        return obstacle
    # Unpickling this attribute in a spawned process imports this module, which registers the names there.
    target._packed_attention = packed_attention
    return None


@contextmanager
def attention_restored(model: nn.Module) -> Iterator[None]:
    """Undo any switch to packed attention that is made meanwhile."""
    target, before = pretrained_part(model), attention_name(model)
    undo = None if target is None else _undoing(target)
    try:
        yield
    finally:
        if undo is not None and attention_name(model) != before:
            undo()


def _undoing(target: Any) -> Callable[[], None]:
    """A function that gives the model back the attention that it has now."""
    parts = {"": target.config, **{key: getattr(target.config, key) for key in target.config.sub_configs}}
    chosen = {key: part._attn_implementation for key, part in parts.items() if part is not None}

    def undo() -> None:
        target.set_attn_implementation(chosen)
        vars(target).pop("_packed_attention", None)
        if (hook := vars(target).pop("_position_hook", None)) is not None:
            hook.remove()

    return undo


def _set_text_attention(target: Any, name: str) -> None:
    """Vision and audio towers keep what they have."""
    config = target.config
    parts = ["", *(key for key in config.sub_configs if getattr(config, key) is config.get_text_config())]
    target.set_attn_implementation(dict.fromkeys(parts, name))


def _has_image_positions(target: Any) -> bool:
    return any("mrope_section" in rotary for rotary in compat.rotary_settings(target.config.get_text_config()))


def _add_text_positions(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A model with positions for time, height and width finds a pack's boundaries only in a fourth row, for text."""
    if (positions := kwargs.get("position_ids")) is not None and positions.ndim == 2:
        kwargs = kwargs | {"position_ids": positions.expand(4, -1, -1)}
    return args, kwargs


def _try_switch(model: nn.Module, current: str) -> str | None:
    """Switch, and return any obstacle that a few tokens show. The caller undoes a switch that has one.

    Every attention call on a pack must take the packed route and ask for nothing more. The logits of the pack and of
    a padded batch must stay the same.
    """
    target = pretrained_part(model)
    other = "sdpa" if current != "eager" and target._supports_sdpa else "eager"
    divided: list[bool] = []
    arguments: list[tuple[str, object]] = []

    def observed(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: "_Mask", **kw: Any
    ) -> tuple[Tensor, Tensor | None]:
        arguments.extend(kw.items())
        divided.append(isinstance(attention_mask, Segments) and _TRIAL_LENGTHS[0] in accumulate(attention_mask.lengths))
        return packed_attention(other, module, query, key, value, attention_mask, **kw)

    AttentionInterface.register(_TRIAL, observed)
    AttentionMaskInterface.register(_TRIAL, partial(packed_mask, other))
    with probing(model) as probe:
        sequences = [probe.tokens(length) for length in _TRIAL_LENGTHS]
        try:
            _set_text_attention(target, _TRIAL)
            packed = probe.packed([sequences])
            if not divided:
                return "its attention cannot be replaced"
            if extras := {name for name, each in arguments if isinstance(each, Tensor)} - _BOOKKEEPING - _BEYOND_SDPA:
                return f"its attention needs more than the sequences' boundaries ({', '.join(sorted(extras))})"
            if not all(divided):
                return _NO_BOUNDARIES
            beyond_sdpa = [each for name, each in arguments if name in _BEYOND_SDPA]
            if any(each is not None for each in beyond_sdpa):
                # Older releases of transformers let sdpa drop the soft-capping that the model is served with.
                current, other = "eager" if current == "sdpa" else current, "eager"
            elif not (target._supports_sdpa or beyond_sdpa):
                return "its attention is of a kind that sdpa cannot compute"
            _set_text_attention(target, current)
            expected = probe.packed([sequences]), _padded_logits(probe, sequences[0])
            _set_text_attention(target, _NAMES[other])
            found = packed, _padded_logits(probe, sequences[0])
        except Exception as error:
            if not is_about_the_model(error):
                raise
            return f"it fails with packed attention ({type(error).__name__}: {error})"
        tolerance = 1e-3 if probe.precise else 0.1
        same = all(relative_error(*pair).median() < tolerance for pair in zip(found, expected, strict=True))
        return None if same else "its logits would change"


def _padded_logits(probe: Probe, sequence: Tensor) -> Tensor:
    """The logits of a sequence whose first token is masked as padding."""
    mask = (torch.arange(len(sequence), device="cpu") > 0).long()
    return probe.logits({"input_ids": sequence[None], "attention_mask": mask[None], "use_cache": False})[:, 1:]


class TwoWay(NamedTuple):
    """Attention in both directions within each image. The tensors are on the host, and have the batch's shape."""

    slots: Tensor
    depths: Tensor
    # It holds in the layers that have one of these as `window_of`.
    windows: frozenset[int | None]


def path_to(depths: Tensor, cell: int) -> Tensor:
    """The cells of a row from a root to `cell`. Going back, each ancestor is less deep than all the cells since."""
    least = depths[: cell + 1].flip(0).cummin(0).values
    return nn.functional.pad(least.diff() < 0, (1, 0), value=True).flip(0).nonzero().flatten()


def window_of(attention: nn.Module) -> int | None:
    return getattr(attention, "sliding_window", None)


@dataclass
class _Running:
    """The batch that a model is running, whose boundaries the host knows without waiting for the device."""

    batch: BatchView
    two_way: TwoWay | None = None
    mask_was_made: bool = False


_running: ContextVar[_Running | None] = ContextVar("running", default=None)


@contextmanager
def known_boundaries(batch: BatchView, two_way: TwoWay | None = None) -> Iterator[None]:
    """Let the masks that are made meanwhile take their boundaries from `batch`, which may be a tree."""
    previous = _running.set(running := _Running(batch, two_way))
    try:
        yield
    finally:
        _running.reset(previous)
    if running_piece() and not running.mask_was_made:
        raise PackingLeakError(_NOT_IN_PIECES)
    if is_tree(batch) and not running.mask_was_made and (on_host(batch["tree_depths"]).diff() != 1).any():
        raise PackingLeakError("The model ran a tree without asking for its mask. Pass share_prefixes=False.")
    if two_way is not None and not running.mask_was_made:
        raise PackingLeakError("The model ran a pack of images without asking for its mask. Pass packing=False.")


class _PackedMask(Segments):
    """Stands in for a dense mask, which `dense` makes for the few uses that need one."""

    dense: Callable[[], Tensor]
    # Whether each row is one sequence, and no trainer is running it.
    ordinary = False
    images: "_TwoWayImages | None" = None
    # Set if the model runs only a piece of the rows that these segments are of.
    piece: Piece | None = None

    def __getitem__(self, index: Any) -> "_PackedMask | Tensor":
        """A model may cut from its mask the queries whose logits are not wanted."""
        whole = (slice(None), slice(0, None))
        if isinstance(index, tuple) and all(isinstance(part, slice) and part in whole for part in index):
            return self
        return self.dense()[index]


class _TwoWayImages:
    """For each image of a batch: its slots as queries, and as keys its path from the root, to the image's end."""

    def __init__(self, two_way: TwoWay, sliding_window: int | None, device: torch.device) -> None:
        slots, depths, self.windows = two_way
        edges = nn.functional.pad(slots.int(), (1, 1)).diff().nonzero().view(-1, 2, 2).tolist()
        queries, keys = [], []
        for (row, start), (_, end) in edges:
            first, path = row * slots.shape[1], path_to(depths[row], end - 1)
            keys.append(first + (path if sliding_window is None else path[-(sliding_window - 1 + end - start) :]))
            queries.append(first + torch.arange(start, end, device="cpu"))
        self.queries, self.keys = send(torch.cat(queries), device), send(torch.cat(keys), device)
        self.sizes, self.key_sizes, self.sliding_window = list(map(len, queries)), list(map(len, keys)), sliding_window

    @torch.compiler.disable
    def redo(self, attention: Callable[..., Any], output: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The causal `output`, with that of the slots computed again. Tensors are [tokens, heads, size]."""
        queries, keys = self.queries.to(query.device), self.keys.to(query.device)
        gathered = (each.index_select(0, keys).split(self.key_sizes) for each in (key, value))
        outputs = []
        for tensors in zip(query.index_select(0, queries).split(self.sizes), *gathered, strict=True):
            size, key_size = len(tensors[0]), len(tensors[1])
            # The last query meets the last key, and a window reaches only backwards.
            mask = query.new_full((1, 1, size, key_size), -torch.inf)
            mask.tril_(key_size - size - (self.sliding_window or key_size))
            outputs.append(attention(*(each.transpose(0, 1)[None] for each in tensors), mask)[0][0])
        return output.index_copy(0, queries, torch.cat(outputs).to(output.dtype))


def packed_mask(other: str, /, **request: Any) -> Segments | Tensor | None:
    """`Segments` for a packed batch, else the mask of the `other` attention."""
    queries = compat.mask_queries(request)
    square, piece = queries.length == request["kv_length"], running_piece()
    if (
        request.get("attention_mask") is None
        and not request.get("use_vmap")  # The model laid a pattern of its own over the mask.
        and square
        and queries.length > 1
        and all(isinstance(offset, int) and offset == 0 for offset in (queries.offset, request.get("kv_offset", 0)))
        and (piece or not request.get("allow_is_causal_skip", True) or _would_train_on_a_square(other, request))
        and (segments := _find_segments(request, (request["batch_size"], queries.length), queries.device))
    ):
        segments.dense = partial(_dense_mask, other, request, _why_not_dense(segments))
        segments.ordinary &= request.get("allow_is_causal_skip", True)
        return segments
    if piece:
        raise PackingLeakError(_NOT_IN_PIECES)
    if not square and queries.length > 1:
        # So that no mask always means that the last query meets the last key.
        request["allow_is_causal_skip"] = False
    return _DENSE_MASKS[other](**request)


def _would_train_on_a_square(other: str, request: Mapping[str, Any]) -> bool:
    """Whether the other attention would take a dense mask for one sequence that fills its pack."""
    if other == "sdpa" and (request.get("local_size") or torch.inf) > request["kv_length"]:
        return False
    return torch.is_grad_enabled() or (not torch.compiler.is_compiling() and _running.get() is not None)


def _why_not_dense(mask: _PackedMask) -> str | None:
    if mask.piece is not None:
        return _NOT_IN_PIECES
    if mask.images is not None:
        return "This pack of images has no dense mask and no attention weights. Pass packing=False."
    if mask.key_cells is not None:
        return "A tree has no dense mask and no attention weights. Pass share_prefixes=False."
    return None


def _dense_mask(other: str, request: Mapping[str, Any], refusal: str | None) -> Tensor:
    if refusal is not None:
        raise PackingLeakError(refusal)
    return _DENSE_MASKS[other](**{**request, "allow_is_causal_skip": False})


@torch.compiler.disable
def _find_segments(request: Mapping[str, Any], shape: tuple[int, int], device: torch.device) -> _PackedMask | None:
    """The batch's stated boundaries, checked against the model's own mask rule; else that rule's runs, if any."""
    sliding_window = request.get("local_size")
    starts, regular = _read_rule(request["mask_function"], shape, sliding_window, device)
    running = _running.get() or _Running({})
    running.mask_was_made, stated, depths = True, None, None
    if is_tree(running.batch):  # A tree lies within the first attention chunk.
        if (depths := on_host(running.batch["tree_depths"])).shape != shape:
            raise PackingLeakError("The model adds tokens of its own to a tree. Pass share_prefixes=False.")
        stated = nn.functional.pad(depths.diff() != 1, (1, 0), value=True)
    elif running.two_way is not None:
        stated = running.two_way.depths == 0
    elif sliding_window is None or sliding_window != getattr(request.get("config"), "attention_chunk_size", None):
        stated = example_starts(running.batch, shape)
    # Attention chunks start runs of their own, as does a sliding window of one token.
    piece = running_piece()
    if stated is None or (sliding_window == 1 and not piece):
        answer = torch.cat([regular[None], starts.flatten()]).cpu()
        if not answer[0]:
            return None
        segments = _PackedMask(answer[1:], sliding_window, device)
        segments.ordinary = not running.batch
        return segments
    if sliding_window == 0:  # Qwen2-MoE makes such a mask when no layer has a window, and never uses it.
        return _PackedMask(stated, None, device)
    if sliding_window != 1:  # The device checks this in its own time.
        torch._assert_async(regular & (starts == send(stated, device)).all(), _OTHER_RULE)
    if piece:
        depths, stated = piece.depths, nn.functional.pad(piece.depths.diff() != 1, (1, 0), value=True)
    segments = _PackedMask(stated, sliding_window, device, depths)
    segments.piece = piece
    if running.two_way is not None and running.two_way.slots.any():
        segments.images = _TwoWayImages(running.two_way, sliding_window, device)
    return segments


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


_Mask = _PackedMask | Tensor | None


def packed_attention(
    other: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, /, attention_mask: _Mask, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, size] and returns [batch, tokens, heads, size], as transformers expects."""
    if not isinstance(attention_mask, _PackedMask):
        return _OTHER_ATTENTION[other](module, query, key, value, attention_mask, **kwargs)
    # Some models do not pass `output_attentions` on, so an ordinary call outside training gets its weights too.
    if other == "eager" and (kwargs.get("output_attentions") or (attention_mask.ordinary and not module.training)):
        return _eager(module, query, key, value, attention_mask.dense(), **kwargs)
    if kwargs.get("position_bias") is not None:
        raise ValueError("Packed attention does not implement a position bias. Use attn_implementation='eager'.")
    device = query.device.type
    # Rotary embeddings leave queries and keys in float32, and autocast does not reach the kernels.
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    rows = query.shape[0]
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    settings = {"scale": kwargs.get("scaling"), "softcap": kwargs.get("softcap"), "dropout": kwargs.get("dropout", 0.0)}
    kernel: Callable[..., Tensor] = partial(attend, segments=attention_mask, **settings)
    if (piece := attention_mask.piece) is not None:
        kernel = partial(piece.attend, kernel)
    try:
        output = kernel(query, key, value, sinks=kwargs.get("s_aux"))
    except Exception as error:
        error.add_note(KERNEL_FAULT)
        raise
    if (images := attention_mask.images) is not None and window_of(module) in images.windows:
        output = images.redo(partial(_OTHER_ATTENTION[other], module, **kwargs), output, query, key, value)
    # Some models view the result, which transformers' own functions make contiguous.
    return output.unflatten(0, (rows, -1)).contiguous(), None


def _sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, /, **kwargs: Any
) -> tuple[Tensor, None]:
    if any(kwargs.get(name) is not None for name in _BEYOND_SDPA):
        raise ValueError(f"sdpa has no attention sinks or soft-capping. Use attn_implementation={_NAMES['eager']!r}.")
    queries, keys, causal = query.shape[2], key.shape[2], kwargs.get("is_causal")
    if mask is None and 1 < queries < keys and (getattr(module, "is_causal", True) if causal is None else causal):
        # The model has dropped its first queries, which it does not do under the name "sdpa".
        mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
    with nullcontext() if torch.compiler.is_compiling() else without_cudnn():
        return _sdpa_attention(module, query, key, value, mask, **kwargs)


def _eager(module: nn.Module, /, *inputs: Tensor | None, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """The model's own eager attention, which transformers keeps beside each attention class."""
    for owner in type(module).__mro__:
        if (eager := getattr(sys.modules[owner.__module__], "eager_attention_forward", None)) is not None:
            return eager(module, *inputs, **kwargs)
    raise NotImplementedError(f"{type(module).__name__} has no eager_attention_forward beside it.")


_OTHER_ATTENTION: dict[str, Callable[..., tuple[Tensor, Tensor | None]]] = {"sdpa": _sdpa, "eager": _eager}

for _other, _name in _NAMES.items():
    AttentionInterface.register(_name, partial(packed_attention, _other))
    AttentionMaskInterface.register(_name, partial(packed_mask, _other))
