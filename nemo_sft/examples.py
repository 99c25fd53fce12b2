"""Examples: unshifted token ids, and for each token whether it is trained."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A shifted row does not record its last token unless that token is trained. This id, never trained, holds its place.
UNKNOWN_TOKEN = -1


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


class Example(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray

    def cut(self, length: int) -> "Example":
        return Example(self.ids[:length], self.trained[:length])


@dataclass(frozen=True, slots=True)
class Examples:
    """Many examples end to end: example i is `ids[offsets[i]:offsets[i + 1]]`.

    Nothing predicts an example's first token, so that token is never trained.
    """

    ids: np.ndarray  # int32
    trained: np.ndarray  # bool
    offsets: np.ndarray  # int64, from 0

    @classmethod
    def join(cls, examples: Sequence[Example]) -> "Examples":
        offsets = offsets_of([len(example.ids) for example in examples])
        if not examples:
            return cls(np.zeros(0, np.int32), np.zeros(0, bool), offsets)
        ids, trained = zip(*examples, strict=True)
        joined = cls(np.concatenate(ids).astype(np.int32, copy=False), np.concatenate(trained), offsets)
        joined.trained[offsets[:-1][joined.lengths > 0]] = False
        return joined

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        start, end = self.offsets[index], self.offsets[index + 1]
        return Example(self.ids[start:end], self.trained[start:end])

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def known_lengths(self) -> np.ndarray:
        return self.lengths - (self.ids[self.offsets[1:] - 1] == UNKNOWN_TOKEN)

    @property
    def target_counts(self) -> np.ndarray:
        return sum_by_row(self.trained, self.offsets)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Examples":
        return Examples.join([self[index] for index in indices])


def sum_by_row(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each row's sum. `reduceat` alone gives an empty row its neighbour's first value."""
    sums = np.zeros(len(offsets) - 1, np.int64)
    filled = offsets[1:] > offsets[:-1]
    if filled.any():
        sums[filled] = np.add.reduceat(values, offsets[:-1][filled], dtype=np.int64)
    return sums
