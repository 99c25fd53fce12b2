"""Examples: unshifted token ids, a weight for each token, and where each example came from.

A weight of 0 leaves its token untrained. Weights are bool while all are 0 or 1, which takes a quarter of the room,
and float32 otherwise; NumPy promotes where the two meet.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nemo_sft.core.arrays import offsets_of, sum_by_row
from nemo_sft.core.origins import Origins

# A shifted row does not record its last token unless that token is trained. This id, never trained, holds its place.
UNKNOWN_TOKEN = -1


class Example(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray

    @property
    def trained(self) -> np.ndarray:
        return self.weights.astype(bool, copy=False)

    def cut(self, length: int) -> "Example":
        return Example(self.ids[:length], self.weights[:length])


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

    @classmethod
    def join(cls, examples: Sequence[Example], origins: Origins | None = None) -> "Examples":
        offsets = offsets_of([len(example.ids) for example in examples])
        if not examples:
            return cls(np.zeros(0, np.int32), np.zeros(0, bool), offsets, Origins.of([]))
        ids, weights = zip(*examples, strict=True)
        joined = cls(np.concatenate(ids).astype(np.int32, copy=False), np.concatenate(weights), offsets, origins)
        joined.weights[offsets[:-1][joined.lengths > 0]] = 0
        return joined

    @classmethod
    def concatenate(cls, parts: Sequence["Examples"]) -> "Examples":
        origins = [part.origins for part in parts if part.origins is not None]
        return cls(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.weights for part in parts]),
            offsets_of(np.concatenate([part.lengths for part in parts])),
            Origins.concatenate(origins) if len(origins) == len(parts) else None,
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        start, end = self.offsets[index], self.offsets[index + 1]
        return Example(self.ids[start:end], self.weights[start:end])

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def trained(self) -> np.ndarray:
        return self.weights.astype(bool, copy=False)

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def known_lengths(self) -> np.ndarray:
        return self.lengths - (self.ids[self.offsets[1:] - 1] == UNKNOWN_TOKEN)

    @property
    def target_counts(self) -> np.ndarray:
        return sum_by_row(self.trained, self.offsets)

    def origins_of(self, indices: np.ndarray) -> Origins:
        if self.origins is None:
            raise ValueError("These examples were read without their origins.")
        return self.origins.take(indices)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Examples":
        origins = None if self.origins is None else self.origins.take(indices)
        return Examples.join([self[index] for index in indices], origins)
