"""Arithmetic on rows of unequal length that lie end to end in one array."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

Count = TypeVar("Count", int, np.ndarray)


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def sum_by_row(values: np.ndarray, offsets: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    """Each row's sum. `reduceat` alone gives an empty row its neighbour's first value."""
    sums: np.ndarray = np.zeros(len(offsets) - 1, dtype)
    filled = offsets[1:] > offsets[:-1]
    if filled.any():
        sums[filled] = np.add.reduceat(values, offsets[:-1][filled], dtype=dtype)
    return sums


def round_up(value: Count, multiple: int) -> Count:
    return -(-value // multiple) * multiple
