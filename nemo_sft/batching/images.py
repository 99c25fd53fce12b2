"""The keys that a batch has for its images. This is where pixels are made, in a collator or a loader's worker."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nemo_sft.core.errors import OptionError
from nemo_sft.core.examples import PlacedImage
from nemo_sft.images.processor import ImageProcessor


def require_processor(processor: ImageProcessor | None) -> ImageProcessor:
    if processor is None:
        raise OptionError("These rows have images, whose pixels only a processor can make. Pass it as the tokenizer.")
    return processor


def image_keys(
    processor: ImageProcessor | None, input_ids: np.ndarray, groups: Sequence[Sequence[PlacedImage]] | None
) -> dict[str, Any]:
    """The processor's image tensors for a batch, and its arrays with a value for each cell, such as `token_type_ids`.

    The images are in token order, and placed in the flattened `input_ids`. Each group is one sample to the processor: a
    padded row's images, or one image of a pack. Data without images has None, and gets no key.
    """
    if processor is None and not any(groups or ()):
        return {}
    processor = require_processor(processor)
    processor.require_images(input_ids.ravel(), [image for group in groups or () for image in group])
    inputs = {} if groups is None else processor.inputs(input_ids, groups)
    return {key: torch.from_numpy(each) if isinstance(each, np.ndarray) else each for key, each in inputs.items()}
