"""Examples: unshifted token ids, a weight for each token, and where each example came from.

A weight of 0 leaves its token untrained. Weights are bool while all are 0 or 1, which takes a quarter of the room,
and float32 otherwise; NumPy promotes where the two meet.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash

from nemo_sft.core.arrays import offsets_of, sum_by_row
from nemo_sft.core.errors import Origin, RowError

# A shifted row does not record its last token unless that token is trained. This id, never trained, holds its place.
UNKNOWN_TOKEN = -1
# Within these, float32 also holds a step's sum of weights, and its reciprocal.
LEAST_WEIGHT, MOST_WEIGHT = 1e-30, 1e30
# The keys of an image's slots start here, and that of its first slot at twice this.
_SLOT, _HASH = -(1 << 30), (1 << 29) - 1


def unusable(weights: np.ndarray) -> np.ndarray:
    return (weights != 0) & ~((weights >= LEAST_WEIGHT) & (weights <= MOST_WEIGHT))


def compact(weights: np.ndarray) -> np.ndarray:
    """One row's weights, checked, in the type in which they are kept."""
    if weights.dtype == bool:
        return weights
    if len(wrong := weights[unusable(weights)]):
        raise RowError(
            f"a token's weight comes to {wrong[0]:g}, but must be 0 or from {LEAST_WEIGHT:g} to {MOST_WEIGHT:g}. "
            "Rescale the weights: only their ratios matter.",
            "bad_weight",
        )
    weights = weights.astype(np.float32)
    return weights if has_fractions(weights) else weights.astype(bool)


def has_fractions(weights: np.ndarray) -> bool:
    """Whether any weight is neither 0 nor 1."""
    return weights.dtype != bool and bool(((weights != 0) & (weights != 1)).any())


@dataclass(frozen=True, slots=True, eq=False)
class Origins:
    """Where many rows came from, at 24 bytes each."""

    names: Sequence[str]
    # (index into `names`, row, line) for each, with -1 for none.
    places: np.ndarray

    @classmethod
    def of(cls, origins: Iterable[Origin]) -> "Origins":
        numbers: dict[str, int] = {}
        places = [
            (numbers.setdefault(name, len(numbers)), -1 if row is None else row, -1 if line is None else line)
            for name, row, line in origins
        ]
        return cls(list(numbers), np.array(places, np.int64).reshape(-1, 3))

    @classmethod
    def concatenate(cls, parts: Iterable["Origins"]) -> "Origins":
        numbers: dict[str, int] = {}
        places = [np.zeros((0, 3), np.int64)]
        for part in filter(len, parts):
            renumbered = np.array([numbers.setdefault(name, len(numbers)) for name in part.names])
            places.append(np.column_stack([renumbered[part.places[:, 0]], part.places[:, 1:]]))
        return cls(list(numbers), np.concatenate(places))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Origin:
        name, row, line = self.places[index].tolist()
        return Origin(self.names[name], None if row < 0 else row, None if line < 0 else line)

    def __iter__(self) -> Iterator[Origin]:
        return map(self.__getitem__, range(len(self)))

    def take(self, indices: Sequence[int] | np.ndarray) -> "Origins":
        return Origins(self.names, self.places[np.asarray(indices, np.int64)])


class ImageFile(NamedTuple):
    """An image, known by the digest of its file. The size is that of the upright picture."""

    digest: str
    width: int
    height: int
    # One of the two. The cache gives a path to an image that came without one.
    path: str | None
    content: bytes | None = None


class PlacedImage(NamedTuple):
    """An image whose slots are the tokens from `start` to `end`. They are never trained, and never parted."""

    start: int
    end: int
    file: ImageFile

    def moved(self, by: int) -> "PlacedImage":
        return PlacedImage(self.start + by, self.end + by, self.file)


def keys_of(ids: np.ndarray, images: Iterable[PlacedImage]) -> np.ndarray:
    """The ids, with a negative hash of its image in each slot. Different images have equal ids, but not equal keys."""
    keys = ids
    for start, end, file in images:
        keys = ids.copy() if keys is ids else keys
        slots = keys[start:end]
        slots[:] = ((slots ^ np.resize(np.frombuffer(bytes.fromhex(file.digest), "<i4"), len(slots))) & _HASH) + _SLOT
        slots[:1] += _SLOT
    return keys


def is_inside_image(keys: np.ndarray) -> np.ndarray:
    """Whether each key is of a slot other than its image's first."""
    return (keys >= _SLOT) & (keys < UNKNOWN_TOKEN)


class Example(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray
    images: Sequence[PlacedImage] = ()

    @property
    def keys(self) -> np.ndarray:
        """What examples are compared by."""
        return keys_of(self.ids, self.images)

    @property
    def trained(self) -> np.ndarray:
        return self.weights.astype(bool, copy=False)

    def cut(self, length: int) -> "Example":
        return Example(self.ids[:length], self.weights[:length], [each for each in self.images if each.end <= length])

    def only(self, tokens: np.ndarray) -> "Example":
        """The tokens at these sorted places, which hold all of an image's slots or none."""
        starts = [int(tokens.searchsorted(image.start)) for image in self.images]
        placed = zip(self.images, starts, strict=True)
        images = [each.moved(at - each.start) for each, at in placed if each.start in tokens[at : at + 1]]
        return Example(self.ids[tokens], self.weights[tokens], images)


@dataclass(frozen=True, slots=True)
class Examples:
    """Many examples end to end: example i is `ids[offsets[i]:offsets[i + 1]]`.

    Nothing predicts an example's first token, so its weight is 0.
    """

    ids: np.ndarray  # int32
    weights: np.ndarray
    offsets: np.ndarray  # int64, from 0
    # Left out where examples are read only to fill a batch.
    origins: Origins | None = None
    # For each example, as `Example` has them; None for data that has no image.
    images: Sequence[Sequence[PlacedImage]] | None = None

    @classmethod
    def join(cls, examples: Sequence[Example], origins: Origins | None = None) -> "Examples":
        offsets = offsets_of([len(example.ids) for example in examples])
        if not examples:
            return cls(np.zeros(0, np.int32), np.zeros(0, bool), offsets, Origins.of([]))
        ids, weights, images = zip(*examples, strict=True)
        tokens = np.concatenate(ids).astype(np.int32, copy=False), np.concatenate(weights)
        joined = cls(*tokens, offsets, origins, images if any(images) else None)
        joined.weights[offsets[:-1][joined.lengths > 0]] = 0
        return joined

    @classmethod
    def concatenate(cls, parts: Sequence["Examples"]) -> "Examples":
        origins = [part.origins for part in parts if part.origins is not None]
        has_images = any(part.images is not None for part in parts)
        return cls(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.weights for part in parts]),
            offsets_of(np.concatenate([part.lengths for part in parts])),
            Origins.concatenate(origins) if len(origins) == len(parts) else None,
            [own for part in parts for own in part.images or [()] * len(part)] if has_images else None,
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        start, end = self.offsets[index], self.offsets[index + 1]
        return Example(self.ids[start:end], self.weights[start:end], self.images[index] if self.images else ())

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def trained(self) -> np.ndarray:
        return self.weights.astype(bool, copy=False)

    @property
    def keys(self) -> np.ndarray:
        """Each example's `keys`, end to end."""
        if not self.images:
            return self.ids
        placed = zip(self.images, self.offsets.tolist(), strict=False)
        return keys_of(self.ids, (image.moved(start) for own, start in placed for image in own))

    @property
    def image_slots(self) -> np.ndarray | None:
        """How many of each example's tokens are slots, which is a measure of its pixels."""
        if self.images is None:
            return None
        return np.array([sum(end - start for start, end, _ in own) for own in self.images], np.int32)

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def known_lengths(self) -> np.ndarray:
        return self.lengths - (self.ids[self.offsets[1:] - 1] == UNKNOWN_TOKEN)

    @property
    def target_counts(self) -> np.ndarray:
        return sum_by_row(self.trained, self.offsets, np.int32).astype(np.int64)  # Thrice as quick as in int64.

    @property
    def weight_sums(self) -> np.ndarray | None:
        """None where they are the target counts."""
        return None if self.weights.dtype == bool else sum_by_row(self.weights, self.offsets, np.float64)

    def checksum(self) -> str:
        parts = (np.ascontiguousarray(part).data for part in (self.lengths, self.keys, self.weights))
        return xxhash.xxh3_64_hexdigest(b"".join(map(xxhash.xxh3_64_digest, parts)))

    def origins_of(self, indices: np.ndarray) -> Origins:
        if self.origins is None:
            raise ValueError("These examples were read without their origins.")
        return self.origins.take(indices)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Examples":
        origins = None if self.origins is None else self.origins.take(indices)
        taken = Examples.join([self[index] for index in indices], origins)
        return taken if self.images is None else replace(taken, images=[self.images[index] for index in indices])
