"""Running a model on a pack or a tree that has images, so that each example is laid out as it is alone.

Most models need only the batch. Some lay a sequence out by its images, which they would do for a whole row:

| The model | Is given |
| --- | --- |
| Has `get_rope_index`, as Qwen-VL | Four rows of positions: the text's, then time, height and width within each example |
| Lets an image's slots see each other, as Gemma 3 | No marks for its own mask. Packed attention gets them instead |

`image_trial` then measures whether that is enough.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import Batch, BatchView, is_tree
from nemo_sft.batching.layouts.images import IMAGE_KEYS, ImageKeys
from nemo_sft.modeling.attention import TwoWay, has_packed_attention, known_boundaries, window_of
from nemo_sft.modeling.models import core_model, pretrained_part
from nemo_sft.modeling.probing import fewer_layers, has_sharding_hooks, is_about_the_model, probing
from nemo_sft.modeling.terms import example_starts, model_inputs, on_host, send

_two_way: WeakKeyDictionary[nn.Module, dict[tuple, frozenset[int | None]]] = WeakKeyDictionary()


@contextmanager
def running(model: nn.Module, batch: BatchView) -> Iterator[Batch]:
    """The inputs of `model` for any batch. Call the model within, where its masks know the batch's boundaries."""
    inputs, boundaries, two_way = model_inputs(batch), batch, None
    if IMAGE_KEYS in batch:
        inputs, boundaries, two_way = _laid_out(model, batch, inputs)
    with known_boundaries(boundaries, two_way):
        yield inputs


@torch.compiler.disable
def _laid_out(model: nn.Module, batch: BatchView, inputs: Batch) -> tuple[Batch, BatchView, TwoWay | None]:
    keys: ImageKeys = batch[IMAGE_KEYS]
    device, unmarked = inputs["input_ids"].device, {key: inputs[key] for key in inputs if key not in keys.per_cell}
    if not keys.tensors:
        return unmarked, batch, None
    depths = _depths(batch)
    if (rope_index := rope_index_of(model)) is not None:
        return inputs | {"position_ids": send(_positions(rope_index, inputs, depths), device)}, batch, None
    positions = {} if isinstance(inputs.get("position_ids"), Tensor) else {"position_ids": send(depths, device)}
    if not (keys.per_cell and has_packed_attention(model) and (windows := two_way_windows(model, keys.per_cell))):
        return inputs | positions, batch, None
    if (depths.diff() == 1).all():  # Each row is one sequence, for which the model's own mask is right.
        return inputs | positions, {}, None
    slots = torch.stack([on_host(inputs[key]) == 1 for key in keys.per_cell]).any(0)
    return unmarked | positions, batch, TwoWay(slots, depths, windows)


def _depths(batch: BatchView) -> Tensor:
    """Each cell's position in its example, on the host."""
    if is_tree(batch):
        return on_host(batch["tree_depths"])
    starts: Any = example_starts(batch, batch["input_ids"].shape, on_host)
    places = torch.arange(starts.shape[1], device="cpu")
    return places - (places * starts).cummax(1).values


# Positions in time, height and width


def rope_index_of(model: nn.Module) -> Callable[..., Any] | None:
    whole = pretrained_part(model)
    owners = () if whole is None else (whole, whole.base_model)
    return next((owner.get_rope_index for owner in owners if hasattr(owner, "get_rope_index")), None)


def _positions(rope_index: Callable[..., Any], inputs: BatchView, depths: Tensor) -> Tensor:
    """The model's positions for each row as one sequence, with each run moved to where its own example has it."""
    names = inspect.signature(rope_index).parameters
    whole = rope_index(**{name: on_host(inputs[name]) for name in names if isinstance(inputs.get(name), Tensor)})[0]
    shifts = torch.empty_like(depths, dtype=whole.dtype)
    for row, own in enumerate(depths):
        starts = [0, *((own.diff() != 1).nonzero().flatten() + 1).tolist()]
        # For each depth: the position of the cell that follows a path of so many cells.
        following = whole.new_zeros(int(own.max()) + 2)
        for start, end in zip(starts, [*starts[1:], len(own)], strict=True):
            depth = int(own[start])
            shifts[row, start:end] = shift = following[depth] - whole[0, row, start]
            # No run starts within an image, and beside images all three positions are equal.
            after = whole[0, row, start + 1 : end + 1] + shift
            following[depth + 1 : depth + 1 + len(after)] = after
    return torch.cat([depths[None].to(whole.dtype), whole + shifts])


# Attention in both directions


def two_way_windows(model: nn.Module, per_cell: tuple[str, ...]) -> frozenset[int | None]:
    """The sliding windows (None: no window) of the layers in which a cell that these arrays mark sees the next one.

    The first call reads the model's own masks for a few tokens, so every rank of a sharded model must make it.
    """
    known, state = _two_way.setdefault(core_model(model), {}), (per_cell, has_sharding_hooks(model))
    if state not in known:
        with torch.compiler.set_stance("force_eager"):
            known[state] = _read_masks(model, per_cell)
        # Autocast would go on using the weights that it cast while gradients were off.
        torch.clear_autocast_cache()
    return known[state]


def _read_masks(model: nn.Module, per_cell: tuple[str, ...]) -> frozenset[int | None]:
    found: set[int | None] = set()

    def read(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if isinstance(mask := kwargs.get("attention_mask"), Tensor) and mask.ndim == 4:
            if mask[0, 0, 1, 2] if mask.dtype == torch.bool else mask[0, 0, 1, 2] == 0:
                found.add(window_of(module))

    with probing(model) as probe, fewer_layers(probe), ExitStack() as hooks:
        for module in probe.model.modules():
            if hasattr(module, "is_causal"):
                hooks.enter_context(module.register_forward_pre_hook(read, with_kwargs=True))
        marks = dict.fromkeys(per_cell, torch.tensor([[0, 1, 1, 0]], device="cpu"))
        try:
            probe.logits({"input_ids": probe.tokens(4)[None], "use_cache": False, **marks})
        except Exception as error:  # A model that needs pixels with its marks keeps its own masks.
            if not is_about_the_model(error):
                raise
    return frozenset(found)
