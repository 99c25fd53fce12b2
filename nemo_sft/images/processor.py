"""What a transformers processor makes of an image, found by trying it.

A chat template writes one token for an image, and the processor expands that to the image's slots. The expansion
depends only on the image's size, so it is learned once for each size, from a blank. Each batch checks it on the pixels.
"""

import copy
import pickle
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nemo_sft.core.errors import OptionError, RowError, SFTDataError
from nemo_sft.core.examples import ImageFile, PlacedImage
from nemo_sft.images.files import pixels_of

_NAMES_AN_IMAGE_TOKEN = re.compile(r".*(image|img|vision|^boi|^eoi).*_(token|tag)")
# These change no shape, and with one channel they make a blank some forty times quicker.
_QUICK = {"do_convert_rgb": False, "do_rescale": False, "do_normalize": False, "do_pad": False, "resample": 0}
_PROBE_SIZE = (96, 64)
_MOST_SIZES = 100_000


class Expansion(NamedTuple):
    """What stands for an image. The text around its slots may merge with its neighbours, so it stays text."""

    before: str
    slots: np.ndarray
    after: str


class _Traits(NamedTuple):
    # The token that a chat template writes for an image.
    token: str
    # The outputs that have a value for each token, such as `token_type_ids`.
    per_token: tuple[str, ...]


class ImageProcessor:
    """A private, picklable copy of a processor. A worker loads it, and so transformers, only for its first image."""

    def __init__(self, processor: Any) -> None:
        self.name = type(processor).__name__
        self._given: Any = copy.copy(processor)
        self._given.image_processor = copy.deepcopy(processor.image_processor)
        added = processor.tokenizer.get_added_vocab()
        named = [*vars(processor).items(), *getattr(processor.tokenizer, "special_tokens_map", {}).items()]
        tokens = {str(value) for name, value in named if _NAMES_AN_IMAGE_TOKEN.fullmatch(name)}
        # The ids of the tokens that only an image may give, by their text.
        self.tokens: dict[str, int] = {token: added[token] for token in sorted(tokens.intersection(added))}
        # Some processors have the template's token under one of these names, and the slots' under the other.
        fillers = (str(getattr(processor, name, "")) for name in ("image_token", "boi_token"))
        self._candidates = [token for token in fillers if token in self.tokens]
        # Whitespace may be an added token too, but merges with its neighbours.
        self._whole_tokens = np.array([id_ for token, id_ in added.items() if token.strip()])
        self._sizes: dict[tuple[int, int], Expansion] = {}
        self._is_quick = True

    @classmethod
    def of(cls, holder: Any) -> "ImageProcessor | None":
        """None for anything but a processor of images and text."""
        has_both = getattr(holder, "image_processor", None) is not None and hasattr(holder, "tokenizer")
        return cls(holder) if has_both and hasattr(holder.tokenizer, "get_added_vocab") else None

    def __getstate__(self) -> dict[str, Any]:
        from loky.backend.reduction import dumps

        given = self._given if isinstance(self._given, bytes) else bytes(dumps(self._given))
        return {name: value for name, value in vars(self).items() if name != "_processor"} | {"_given": given}

    def __deepcopy__(self, memo: dict[int, Any]) -> "ImageProcessor":
        """`datasets` copies a stream to iterate over it."""
        return self

    @cached_property
    def _processor(self) -> Any:
        if isinstance(self._given, bytes):
            processor = pickle.loads(self._given)
        else:  # A call changes its tokenizer's padding.
            processor = copy.copy(self._given)
            processor.tokenizer = copy.deepcopy(processor.tokenizer)
        if processor.tokenizer.pad_token is None:
            processor.tokenizer.pad_token = processor.tokenizer.eos_token
        return processor

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever some image would get other slots."""
        processor = self._processor if isinstance(self._given, bytes) else self._given
        settings = {name: each for name, each in vars(processor).items() if isinstance(each, int | float | str | dict)}
        identity = (self.name, version("transformers"), settings, repr(processor.image_processor))
        return xxhash.xxh3_128_hexdigest(ascii(identity).encode())

    @property
    def token(self) -> str:
        return self._traits.token

    # Slots, from blanks

    def expansions(self, files: Sequence[ImageFile]) -> list[Expansion]:
        """One for each of an example's images."""
        return [self._sizes.get((file.width, file.height)) or self._learned(file) for file in files]

    def _learned(self, file: ImageFile) -> Expansion:
        token, size, count = self.token, (file.width, file.height), len(self._sizes) + 1
        try:
            # The quick way is held against the plain one for the 1st size, the 16th, the 256th and so on.
            ids = self._blank(token, [size], check=count.bit_count() == 1 and count.bit_length() % 4 == 1)["input_ids"]
        except Exception as error:  # A processor can raise anything.
            what = f"its image {f'{file.path!r} ' if file.path else ''}of {file.width:,} x {file.height:,} pixels"
            raise RowError(f"{self.name} refuses {what} ({error}). Crop or pad it.", "bad_image") from None
        if count > _MOST_SIZES:
            self._sizes.clear()
        self._sizes[size] = expansion = self._expansion(ids)
        return expansion

    def _expansion(self, ids: np.ndarray) -> Expansion:
        (whole,) = np.isin(ids, self._whole_tokens).nonzero()
        start, end, decode = whole[0], whole[-1] + 1, self._processor.tokenizer.decode
        return Expansion(decode(ids[:start].tolist()), ids[start:end].astype(np.int32), decode(ids[end:].tolist()))

    def _blank(self, text: str, sizes: Sequence[tuple[int, int]], *, check: bool = False) -> dict[str, np.ndarray]:
        """The processor's outputs that are as long as the ids, for a text with blank images."""
        from PIL import Image

        def run(blanks: list[Any], **settings: Any) -> dict[str, np.ndarray]:
            output = self._processor(text=[text], images=[blanks], add_special_tokens=False, **settings)
            shape = (len(output["input_ids"][0]),)
            return {key: np.asarray(each[0]) for key, each in output.items() if np.shape(each[0])[:1] == shape}

        quick = None
        if self._is_quick:
            settings = {name: value for name, value in _QUICK.items() if hasattr(self._processor.image_processor, name)}
            with suppress(Exception):  # The plain way decides what a failure means.
                blanks = [np.zeros((1, height, width), np.uint8) for width, height in sizes]
                quick = run(blanks, input_data_format="channels_first", **settings)
        if quick and not check:
            return quick
        plain = run([Image.new("RGB", size) for size in sizes])
        self._is_quick = quick is not None and np.array_equal(quick["input_ids"], plain["input_ids"])
        return plain

    @cached_property
    def _traits(self) -> _Traits:
        cause = "it names no image token"
        for token in self._candidates:
            try:
                return self._tried(token)
            except Exception as error:  # As in `_learned`.
                cause = str(error)
        raise OptionError(f"Images cannot be prepared with this {self.name}: {cause}. Leave them out with `ignore`.")

    def _tried(self, token: str) -> _Traits:
        if len(alone := self._blank(token, [_PROBE_SIZE])["input_ids"]) < 2:
            raise ValueError(f"it does not expand {token} to an image's slots")
        before, slots, after = self._expansion(alone)

        def in_context(*texts: str) -> dict[str, np.ndarray] | None:
            """The outputs for these texts with an image between each two, if the expansion predicts their ids."""
            output = self._blank(token.join(texts), [_PROBE_SIZE] * (len(texts) - 1))
            ids = np.array(
                self._processor.tokenizer.encode((before + token + after).join(texts), add_special_tokens=False)
            )
            ids, starts = spliced(ids, self.tokens[token], [slots] * (len(texts) - 1))
            if not np.array_equal(ids, output["input_ids"]):
                return None
            return {key: np.delete(each, starts[:, None] + np.arange(len(slots)), 0) for key, each in output.items()}

        first, second = in_context("a", "b"), in_context("a b \n", "", "\n a b")
        if first is None or second is None:
            raise ValueError("an image changes the tokens of what stands beside it")
        per_token = sorted(first.keys() & second.keys() - {"input_ids", "attention_mask"})
        if odd := [key for key in per_token if second[key].ndim > 1 or second[key].any()]:
            raise ValueError(f"its {odd[0]} has values for the text too")
        return _Traits(token, tuple(per_token))

    # Pixels

    def inputs(self, input_ids: np.ndarray, groups: Sequence[Sequence[PlacedImage]]) -> dict[str, Any]:
        """As batching's `image_keys`. The processor itself joins tensors on the first axis, and pads the others."""
        images, cells = [image for group in groups for image in group], input_ids.ravel()
        per_token = {key: np.zeros(len(cells), np.int64) for key in self._traits.per_token}
        tensors = {}
        if images:
            pixels = {file.digest: pixels_of(file) for file in {image.file for image in images}}
            output = self._processor(
                # A word after each image sets its slots apart.
                text=[f"{self.token}a" * len(group) or "a" for group in groups],
                images=[[pixels[image.file.digest] for image in group] for group in groups],
                add_special_tokens=False,
                padding=True,
                return_tensors="pt",
            )
            places = self._found(np.ravel(output["input_ids"].numpy()), cells, images)
            for key, values in per_token.items():
                own = np.ravel(output[key].numpy())
                for (start, end, _), at in zip(images, places, strict=True):
                    values[start:end] = own[at : at + end - start]
            tensors = {key: output[key] for key in output if key not in ("input_ids", "attention_mask", *per_token)}
        return tensors | {key: values.reshape(input_ids.shape) for key, values in per_token.items()}

    def require_images(self, ids: np.ndarray, images: Sequence[PlacedImage]) -> None:
        """Refuse slots that no image fills."""
        stray = np.isin(ids, [self.tokens[token] for token in self._candidates])
        for start, end, _ in images:
            stray[start:end] = False
        if stray.any():
            raise SFTDataError(
                "A row has image tokens without their image. Keep the column 'image_slots' of a prepared dataset (a "
                "Trainer needs remove_unused_columns=False), and do not cut or move its rows' tokens."
            )

    def _found(self, ids: np.ndarray, cells: np.ndarray, images: Sequence[PlacedImage]) -> list[int]:
        """Where each image's slots start in the processor's own `ids`, which must be those in the batch's `cells`."""
        is_whole = np.isin(ids, self._whole_tokens) & (ids != self._processor.tokenizer.pad_token_id)
        places, done = [], 0
        for number, (start, end, file) in enumerate(images, 1):
            places.append(at := done + int(is_whole[done:].argmax()))
            done = at + end - start
            goes_on = is_whole[done : None if number == len(images) else done + 1].any()
            if goes_on or not np.array_equal(ids[at:done], cells[start:end]):
                raise SFTDataError(
                    f"This {self.name} gives the image {file.path or file.digest!r} other tokens than its row has. "
                    "Prepare the data again with this processor as it is set now, and do not cut or move rows' tokens."
                )
        return places


def spliced(ids: np.ndarray, token: int, slots: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The ids with the next of `slots` in place of each `token`, and where each of those starts."""
    (places,) = (ids == token).nonzero()
    pieces: list[np.ndarray] = []
    done = 0
    for place, own in zip(places.tolist(), slots, strict=True):
        pieces += ids[done:place], own
        done = place + 1
    growth = np.cumsum([0, *(len(own) - 1 for own in slots[:-1])])
    return np.concatenate([*pieces, ids[done:]]), places + growth
