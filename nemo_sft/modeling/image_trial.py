"""Measuring whether a model gives each example with images what it gets alone, in a pack, a tree or a padded batch.

A wrong mask or position may move the loss by under 1%, so the trial compares what each layer's parts give for every
token, and the gradients that reach the first layer. Its two images differ in shape and in offset. A tower costs far
more than the text, so it too runs only one layer of each kind.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from nemo_sft.batching.layouts import Batch, HuggingFaceLayout, TreeLayout
from nemo_sft.batching.layouts.images import IMAGE_KEYS
from nemo_sft.core.errors import OptionError
from nemo_sft.core.examples import Example, Examples, ImageFile, PlacedImage
from nemo_sft.images.processor import ImageProcessor
from nemo_sft.modeling.attention import attention_name, has_packed_attention
from nemo_sft.modeling.images import rope_index_of, running, two_way_windows
from nemo_sft.modeling.limits import FormName, config_of
from nemo_sft.modeling.models import core_model, pretrained_part
from nemo_sft.modeling.probing import (
    fewer_layers,
    has_sharding_hooks,
    is_about_the_model,
    layer_lists,
    probing,
    without_repeats,
)
from nemo_sft.modeling.repeats import allow_copies
from nemo_sft.modeling.terms import move_batch, terms_of
from nemo_sft.modeling.towers import has_towers, language_model, media_parts
from nemo_sft.modeling.trials import CannotTry, LayerProbe, failure, logits_moved

_SIZES = ((160, 40), (48, 128))
# Shares of an example's gradient that rounding alone does not reach.
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.3
_faults: WeakKeyDictionary[nn.Module, dict[tuple, str | None]] = WeakKeyDictionary()


def image_fault(model: nn.Module, form: FormName, processor: ImageProcessor, *, afresh: bool = False) -> str | None:
    """What is wrong with the model's batches of this form when they have images, if anything.

    The answer is kept while the model has the same device, precision, attention and sharding, unless asked `afresh`.
    Every rank of a sharded model must call. A model that cannot run one example with an image gets padded rows, where
    it shows that fault by itself.
    """
    known = _faults.setdefault(core_model(model), {})
    with probing(model, _ImageProbe) as probe:
        attention = None if form == "padded rows" else attention_name(model)
        state = (form, processor.fingerprint, probe.device, probe.precise, attention, has_sharding_hooks(model))
        if afresh or state not in known:
            with probe.watching_layers(), torch.compiler.set_stance("force_eager"):
                try:
                    with _shorter_towers(probe.model), fewer_layers(probe):
                        known[state] = _find_fault(probe, form, processor)
                except CannotTry:  # The model may count on all its layers.
                    known[state] = _in_whole_model(probe, form, processor)
    # Autocast would go on using the weights that it cast while gradients were off.
    torch.clear_autocast_cache()
    return known[state]


def suits_a_plain_call(model: nn.Module, processor: ImageProcessor) -> bool:
    """Whether a pack with images has all that `model(**batch)` needs."""
    with probing(model, _ImageProbe) as probe:
        example = probe.example(probe.tokens(1), _picture(*_SIZES[0]), probe.tokens(1), processor=processor)
    batch = HuggingFaceLayout(0, processor=processor).packed(Examples.join([example]), [0, 1], None)
    return not (batch[IMAGE_KEYS].may_change_layout or rope_index_of(model))


@contextmanager
def _shorter_towers(model: nn.Module) -> Iterator[None]:
    """A sharded model stays whole, as in `fewer_layers`."""
    in_towers = set() if has_sharding_hooks(model) else set(map(id, media_parts(model).towers.values()))
    with ExitStack() as restore:
        for layers in list(layer_lists(model)):
            if id(next(layers.parameters(), None)) not in in_towers:
                continue
            kept = restore.enter_context(without_repeats(model, layers))
            # A model that takes its features from the last layer but one counts by the tower's configuration.
            config: Any = getattr(pretrained_part(model).config, "vision_config", None)
            if getattr(config, "num_hidden_layers", None) == len(layers):
                restore.callback(setattr, config, "num_hidden_layers", len(layers))
                config.num_hidden_layers = kept
        yield


class _Measured(NamedTuple):
    """For a batch: each example's outputs, each example's cells, and each cell's gradient where that can be had."""

    outputs: list[Tensor]
    cells: list[Tensor]
    gradient: Tensor | None


class _ImageProbe(LayerProbe):
    def example(self, *parts: Tensor | ImageFile, processor: ImageProcessor) -> Example:
        """Every token but the first is a target, so the loss terms say which cells the example has in any batch."""
        ids, images, whole = list[Any](), [], pretrained_part(self.model)
        for part in parts:
            if isinstance(part, Tensor):
                ids += part.tolist()
                continue
            slots = processor.expansions([part])[0].slots.tolist()
            # Some templates write this token before the slots, and their model finds an image by it.
            if (opening := getattr(getattr(whole, "config", None), "vision_start_token_id", None)) not in (
                None,
                *slots,
            ):
                ids.append(opening)
            images.append(PlacedImage(len(ids), len(ids) + len(slots), part))
            ids += slots
        return Example(np.array(ids, np.int32), np.arange(len(ids)) > 0, tuple(images))

    def measure(self, batch: Batch) -> _Measured:
        terms, entering = terms_of(batch), list[Tensor]()
        cells = [terms.cells[terms.examples == number] for number in terms.examples.unique()]
        shape = (*batch["input_ids"].shape, getattr(config_of(self.model), "hidden_size", None))

        def watch(layer: nn.Module, inputs: tuple) -> tuple | None:
            """The first layer's input holds the images' features, where the token embeddings hold only their slots."""
            if entering or not inputs or getattr(inputs[0], "shape", None) != shape:
                return None
            entering.append(inputs[0].detach().requires_grad_())
            torch.set_grad_enabled(True)
            return entering[0].clone(), *inputs[1:]

        # Gradients are turned on only behind the tower, and off again when this context ends.
        with ExitStack() as hooks, torch.no_grad():
            lists = layer_lists(language_model(self.model) or self.model)  # A tower's input may have that shape too.
            for layer in (each for layers in lists for each in layers if self.has_gradients):
                hooks.enter_context(layer.register_forward_pre_hook(watch, prepend=True))
            with running(self.model, move_batch(batch, self.device)) as inputs:
                found = self.logits(inputs).flatten(0, 1)
            outputs, gradient = [found[own] for own in cells], None
            if entering and found.requires_grad:
                with suppress(NotImplementedError):  # A kernel with no backward pass on this device.
                    (gradient,) = torch.autograd.grad(outputs, entering, list(map(_direction, outputs)))
                    gradient = gradient.flatten(0, 1).float().cpu()
        return _Measured([each.detach() for each in outputs], cells, gradient)


def _direction(outputs: Tensor) -> Tensor:
    """A made-up gradient, which is the same for an example wherever it stands."""
    return torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(outputs)


def _picture(width: int, height: int) -> ImageFile:
    from PIL import Image

    pixels = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := BytesIO(), "PNG")
    return ImageFile(xxhash.xxh3_128_hexdigest(file.getvalue()), width, height, None, file.getvalue())


def _in_whole_model(probe: _ImageProbe, form: FormName, processor: ImageProcessor) -> str | None:
    try:
        return _find_fault(probe, form, processor)
    except CannotTry as error:
        return None if form == "padded rows" else str(error)


def _find_fault(probe: _ImageProbe, form: FormName, processor: ImageProcessor) -> str | None:
    (wide, tall), text = (_picture(*size) for size in _SIZES), probe.tokens
    # The text after the first image stands where a mask that ignores boundaries would put that image again.
    parts: list[list[Tensor | ImageFile]] = [
        [text(9)],
        [opening := text(2), wide, text(6)],
        [text(12)],
        [text(5), tall, text(4)],
    ]
    if form == "trees":
        # One branch starts after an image, and one with an image. The first image also stands in a second place.
        parts[3:] = [opening, wide, text(5)], [opening, tall, text(4)], [text(3), wide, text(3)]
    listed = [probe.example(*each, processor=processor) for each in parts]
    examples, layout = (
        Examples.join(listed),
        (TreeLayout if form == "trees" else HuggingFaceLayout)(0, processor=processor),
    )
    batch = layout.padded(examples) if form == "padded rows" else layout.packed(examples, [0, 1, len(listed)], None)
    _require_taken(probe.model, processor, batch)
    try:
        alone = [probe.measure(layout.padded(Examples.join([example]))) for example in listed]
    except Exception as error:
        raise CannotTry(failure(error, "one example with an image")) from error

    def fault_in(batch: Batch) -> str | None:
        try:
            return _difference(probe, probe.measure(batch), alone)
        except Exception as error:
            # Whether a model needs its packs in one row is for the trial of text to say.
            if form == "packs" and len(batch["input_ids"]) > 1 and is_about_the_model(error):
                return fault_in(layout.packed(examples, [0, len(listed)], None))
            return failure(error, f"{form} with images")

    if form != "padded rows" and has_packed_attention(probe.model) and (per_cell := batch[IMAGE_KEYS].per_cell):
        two_way_windows(probe.model, per_cell)
    if form == "trees":
        allow_copies(probe.model, True)
        if fault_in(batch) is None:
            return None
        allow_copies(probe.model, False)
    return fault_in(batch)


def _difference(probe: _ImageProbe, together: _Measured, alone: list[_Measured]) -> str | None:
    for outputs, own in zip(together.outputs, alone, strict=True):
        if (moved := logits_moved(probe, outputs, own.outputs[0])) is not None:
            return f"with images, the rest of a batch moves what is computed for an example by {moved:.1%}"
    if together.gradient is None or any(own.gradient is None for own in alone):
        return None
    expected = torch.zeros_like(together.gradient)
    for cells, own in zip(together.cells, alone, strict=True):
        expected.index_add_(0, cells, own.gradient[own.cells[0]])  # type: ignore[index]
    wrong = together.gradient - expected
    moved = max(float(wrong[cells].norm() / expected[cells].norm().clamp_min(1e-30)) for cells in together.cells)
    if moved <= (_FLOAT32_TOLERANCE if probe.precise else _HALF_TOLERANCE):
        return None
    return f"with images, the rest of a batch moves an example's gradients by {moved:.1%}"


def _require_taken(model: nn.Module, processor: ImageProcessor, batch: dict[str, Any]) -> None:
    """A model of text takes any keyword, and would learn the answers without their images."""
    whole = pretrained_part(model)
    if whole is None or "pixel_values" not in batch or has_towers(model):
        return
    if not any("pixel_values" in inspect.signature(each.forward).parameters for each in (whole, whole.base_model)):
        raise OptionError(
            f"The data has images, but this {type(whole).__name__} takes none. Load the whole model that the "
            f"{processor.name} belongs to, by its name or with AutoModelForImageTextToText."
        )
