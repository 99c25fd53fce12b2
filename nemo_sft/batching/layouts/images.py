"""The note that a pack or a tree carries about its images, for the code that runs a model on it."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

from nemo_sft.core.examples import PlacedImage
from nemo_sft.images.processor import ImageProcessor

IMAGE_KEYS = "image_keys"
# Keys that describe only the pixels. With any other, a model may lay out positions or masks by where its images are.
_OF_PIXELS_ALONE = frozenset({"pixel_values", "pixel_attention_mask", "image_sizes"})
# For each image, in the flattened batch: its start, its end, and where the same image first starts.
_Places = tuple[tuple[int, int, int], ...]
_processors: WeakSet[ImageProcessor] = WeakSet()


class ImageKeys:
    """Which keys of a batch are the processor's. Every pack and tree of data with images has one, even with no image.

    It leads to the processor too, which the isolation check needs. A loader's worker sends only the processor's
    fingerprint, and the main process finds its own copy by that.
    """

    def __init__(
        self,
        tensors: tuple[str, ...],
        per_cell: tuple[str, ...],
        processor: ImageProcessor | None,
        places: _Places = (),
    ) -> None:
        self.tensors, self.per_cell, self.processor, self.places = tensors, per_cell, processor, places

    @classmethod
    def of(
        cls, inputs: Mapping[str, Any], shape: tuple[int, ...], processor: ImageProcessor, images: Sequence[PlacedImage]
    ) -> "ImageKeys":
        """For the processor's `inputs` to a batch of this shape, which has these images."""
        firsts = {image.file.digest: image.start for image in reversed(images)}
        places = tuple((int(start), int(end), int(firsts[file.digest])) for start, end, file in images)
        per_cell = tuple(key for key, each in inputs.items() if getattr(each, "shape", None) == shape)
        return cls(tuple(key for key in inputs if key not in per_cell), per_cell, processor, places)

    @property
    def names(self) -> tuple[str, ...]:
        return *self.tensors, *self.per_cell

    @property
    def may_change_layout(self) -> bool:
        """Whether the batch has images for which restarting positions and causal masks may be wrong."""
        return bool(self.tensors) and not _OF_PIXELS_ALONE.issuperset(self.names)

    def __reduce__(self) -> tuple:
        return _arrived, (self.tensors, self.per_cell, self.processor and self.processor.fingerprint, self.places)

    def __repr__(self) -> str:
        return f"ImageKeys{self.names}"


def make_findable(processor: ImageProcessor | None) -> None:
    """Let the batches that workers make with a copy of this processor lead to it, for as long as it lives."""
    if processor is not None:
        _processors.add(processor)


def _arrived(
    tensors: tuple[str, ...], per_cell: tuple[str, ...], fingerprint: str | None, places: _Places
) -> ImageKeys:
    processor = next((each for each in _processors if each.fingerprint == fingerprint), None)
    return ImageKeys(tensors, per_cell, processor, places)
