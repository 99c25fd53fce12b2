"""Running a model on a pack or a tree that has images, so that each example is laid out as it is alone.

Most models need only the batch. Some lay a sequence out by its images, which they would do for a whole row:

| The model | Is given |
| --- | --- |
| Has `get_rope_index`, as Qwen-VL | Four rows of positions: the text's, then each example's time, height and width |
| Lets an image's slots see each other, as Gemma 3 | No marks, which go to packed attention instead |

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
from nemo_sft.modeling.attention import TwoWay, has_packed_attention, known_boundaries, path_to, window_of
from nemo_sft.modeling.models import core_model, pretrained_part
from nemo_sft.modeling.probing import fewer_layers, has_sharding_hooks, is_about_the_model, probing
from nemo_sft.modeling.repeats import encoded_once
from nemo_sft.modeling.terms import depths_of, model_inputs, on_host, send

_two_way: WeakKeyDictionary[nn.Module, dict[tuple, frozenset[int | None]]] = WeakKeyDictionary()


@contextmanager
def running(model: nn.Module, batch: BatchView) -> Iterator[Batch]:
    """The inputs of `model` for any batch. Call the model within, where its masks know the batch's boundaries."""
    if IMAGE_KEYS not in batch:
        with known_boundaries(batch):
            yield model_inputs(batch)
        return
    inputs, boundaries, two_way = _laid_out(model, batch, model_inputs(batch))
    with known_boundaries(boundaries, two_way), ExitStack() as hooks:
        yield inputs | (encoded_once(model, inputs, batch[IMAGE_KEYS], hooks) if is_tree(batch) else {})


@torch.compiler.disable
def _laid_out(model: nn.Module, batch: BatchView, inputs: Batch) -> tuple[Batch, BatchView, TwoWay | None]:
    keys: ImageKeys = batch[IMAGE_KEYS]
    device, unmarked = inputs["input_ids"].device, {key: inputs[key] for key in inputs if key not in keys.per_cell}
    if not keys.tensors:
        return unmarked, batch, None
    depths = depths_of(batch)
    if (rope_index := rope_index_of(model)) is not None:
        return inputs | {"position_ids": send(_positions(rope_index, inputs, keys, depths), device)}, batch, None
    positions = {} if isinstance(inputs.get("position_ids"), Tensor) else {"position_ids": send(depths, device)}
    if not (keys.per_cell and has_packed_attention(model) and (windows := two_way_windows(model, keys.per_cell))):
        return inputs | positions, batch, None
    if (depths.diff() == 1).all():  # Each row is one sequence, for which the model's own mask is right.
        return inputs | positions, {}, None
    slots = torch.stack([on_host(inputs[key]) == 1 for key in keys.per_cell]).any(0)
    return unmarked | positions, batch, TwoWay(slots, depths, windows)


# Positions in time, height and width


def rope_index_of(model: nn.Module) -> Callable[..., Any] | None:
    whole = pretrained_part(model)
    owners = () if whole is None else (whole, whole.base_model)
    return next((owner.get_rope_index for owner in owners if hasattr(owner, "get_rope_index")), None)


def _positions(rope_index: Callable[..., Any], inputs: BatchView, keys: ImageKeys, depths: Tensor) -> Tensor:
    """The positions of text, and then the model's own three for each example that has an image."""
    taken = [name for name in ("input_ids", *keys.names) if name in inspect.signature(rope_index).parameters]
    given, width = {name: on_host(inputs[name]) for name in taken}, depths.shape[1]
    image_starts = torch.tensor([start for start, _, _ in keys.places], device="cpu")
    positions = depths.flatten().repeat(4, 1)
    # An example ends where the next cell is not its child. In a tree, shorter ones lie on the paths to those ends.
    for row, last in nn.functional.pad(depths.diff() != 1, (0, 1), value=True).nonzero().tolist():
        path = row * width + path_to(depths[row], last)
        if (images := torch.isin(image_starts, path)).any():
            own = {
                name: each[images] if name in keys.tensors else each.flatten()[path][None]
                for name, each in given.items()
            }
            positions[1:, path] = rope_index(**own)[0][:, 0].to(positions)
    return positions.view(4, *depths.shape)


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
        mask = kwargs.get("attention_mask")
        # A cell always sees itself, whatever value the mask has for that.
        if isinstance(mask, Tensor) and mask.ndim == 4 and mask[0, 0, 1, 2] == mask[0, 0, 1, 1]:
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
