"""Makes a pass without an image like one with an image, as far as other ranks and the optimiser can tell.

Where each rank has the whole model, every trained weight of the tower and projector gets a gradient, if only of zeros.
Where weights are sharded, ranks must also run the same layers in the same order, so the tower is run on a blank image.
Either way, the language model's input is unchanged.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView, is_tree
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.examples import PlacedImage
from nemo_sft.core.options import Options
from nemo_sft.images.files import ImageOpener
from nemo_sft.images.processor import ImageProcessor
from nemo_sft.modeling.models import pretrained_part
from nemo_sft.modeling.probing import has_sharding_hooks
from nemo_sft.modeling.towers import image_modules, language_model

# Some processors scale any image up, and give a narrow one the fewest tiles.
_BLANK_SIZES = ((64, 64), (256, 64))
# Outputs of `get_image_features` that the language model is not given.
_NOT_FEATURES = ("last_hidden_state", "hidden_states", "attentions")


@dataclass
class _ImagePath:
    """The modules that an image goes through, and what is known of the run."""

    towers: list[nn.Module]
    projectors: list[nn.Module]
    language: nn.Module
    processor: ImageProcessor | None
    sharded: bool
    certain: bool

    @cached_property
    def blank(self) -> dict[str, Any]:
        """The processor's tensors for a white image."""
        from PIL import Image

        if self.processor is None:
            raise OptionError("A sharded model needs its processor for a batch without images. Pass it to the trainer.")
        blanks = []
        for size in _BLANK_SIZES:
            with suppress(RowError):
                file = ImageOpener(Options()).open(Image.new("RGB", size, "white"))
                blanks.append((self.processor.expansions([file])[0].slots, file))
        slots, file = min(blanks, key=lambda blank: len(blank[0]))
        return self.processor.inputs(slots[None], [[PlacedImage(0, len(slots), file)]])


_paths: WeakKeyDictionary[nn.Module, _ImagePath] = WeakKeyDictionary()
# During a pass: for its language model, what gives the extra tensors from that model's keyword arguments.
_extras: dict[nn.Module, Callable[[Mapping[str, Any]], Sequence[Tensor]]] = {}


def expect_images(model: nn.Module, processor: ImageProcessor | None, *, sharded: bool, certain: bool) -> None:
    """Turn `even_pass` on for a model that has a tower. Every rank must call.

    Args:
        sharded: Whether FSDP or DeepSpeed will run the model.
        certain: Whether the data is known to have images. A stream may have none.
    """
    towers, projectors = image_modules(model)
    if towers and (language := language_model(model)) is not None:
        whole = pretrained_part(model)
        certain = certain or (whole in _paths and _paths[whole].certain)
        _paths[whole] = _ImagePath(towers, projectors, language, processor, sharded, certain)


@contextmanager
def even_pass(model: nn.Module, batch: BatchView) -> Iterator[None]:
    """Wraps the model's pass over this batch, and no trial of the model."""
    if _paths:
        _begin(model, batch)
    try:
        yield
    finally:
        _extras.clear()


@torch.compiler.disable
def _begin(model: nn.Module, batch: BatchView) -> None:
    if (whole := pretrained_part(model)) is None or (path := _paths.get(whole)) is None:
        return
    trained = _trained([*path.towers, *path.projectors])
    if len(trained) == len(_trained(path.projectors)):
        _keep_no_activations(path.towers)
    # The models of transformers all take their images under such a name.
    has_image = any(key.startswith("pixel_values") and batch[key] is not None for key in batch)
    if path.sharded or has_sharding_hooks(model):
        if (path.certain or trained or _on_any_rank(has_image, batch)) and not has_image:
            _extras[path.language] = partial(_blank_features, whole, path)
    elif trained and torch.is_grad_enabled():
        _extras[path.language] = partial(_unreached, trained)
    # The hook stays, or a compiled model would be compiled again for each batch. It runs where the tower would have:
    # after the embeddings, and before the language model's weights are gathered.
    if _extras and next(iter(path.language._forward_pre_hooks.values()), None) is not _tied:
        _remove_hooks(path.language._forward_pre_hooks, _tied.__name__)
        path.language.register_forward_pre_hook(_tied, with_kwargs=True, prepend=True)


def _keep_no_activations(towers: list[nn.Module]) -> None:
    """For checkpointing, transformers makes every embedding's output need a gradient, even in a frozen tower."""
    for module in (module for tower in towers for module in tower.modules()):
        _remove_hooks(module._forward_hooks, "make_inputs_require_grad")


def _remove_hooks(hooks: dict[int, Any], name: str) -> None:
    for key in [key for key, hook in hooks.items() if getattr(hook, "__name__", "").startswith(name)]:
        del hooks[key]


@torch.compiler.disable
def _tied(language: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> Any:
    """Make the embeddings depend on the pass's extra tensors, by a sum over none of their values."""
    if (extra := _extras.get(language)) is None or (embeddings := keywords.get("inputs_embeds")) is None:
        return None
    zeros = [each.flatten()[:0].sum().to(embeddings) for each in extra(keywords) if each.requires_grad]
    return (arguments, keywords | {"inputs_embeds": embeddings + torch.stack(zeros).sum()}) if zeros else None


def _blank_features(whole: nn.Module, path: _ImagePath, keywords: Mapping[str, Any]) -> list[Tensor]:
    owners: list[Any] = [each for each in whole.modules() if hasattr(type(each), "get_image_features")]
    if not owners:
        raise OptionError(
            f"This {type(whole).__name__} has no get_image_features, so when it is sharded, every batch needs an "
            "image. Train it with DDP."
        )
    encode, like = owners[-1].get_image_features, keywords["inputs_embeds"]
    given = {
        key: value.to(like if value.is_floating_point() else like.device) if isinstance(value, Tensor) else value
        for key, value in path.blank.items()
        if key in inspect.signature(encode).parameters
    }
    return list(_tensors(encode(**given)))


def _unreached(trained: list[nn.Parameter], keywords: Mapping[str, Any]) -> list[nn.Parameter]:
    """The weights that the language model's inputs do not depend on. An image too skips some, as LLaVA's last layer."""
    unreached = {id(weight): weight for weight in trained}
    pending, seen = [each.grad_fn for each in _tensors(keywords)], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        if node.name() == "CheckpointFunctionBackward":  # It hides its weights, and DDP refuses a second gradient.
            return []
        seen.add(node)
        unreached.pop(id(getattr(node, "variable", None)), None)
        pending += (following for following, _ in node.next_functions)
    return list(unreached.values())


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors([each for key, each in value.items() if key not in _NOT_FEATURES])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def _trained(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return list({id(each): each for module in modules for each in module.parameters() if each.requires_grad}.values())


def _on_any_rank(flag: bool, batch: BatchView) -> bool:
    count = batch["tree_ids" if is_tree(batch) else "input_ids"].new_tensor(int(flag))
    if dist.is_initialized():
        dist.all_reduce(count)
    return bool(count)
