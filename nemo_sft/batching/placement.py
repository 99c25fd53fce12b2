"""Where sequences and padding lie in a batch's `[rows, width]` cells.

A batch holds tens of sequences and thousands of tokens, so segments are Python lists and only cells are arrays.
"""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import pairwise
from operator import sub

import numpy as np

from nemo_sft.core.arrays import round_up


class Placement:
    """Sequences laid out row by row, each followed by padding up to a multiple of `align`."""

    def __init__(self, offsets: np.ndarray, row_offsets: Sequence[int], width: int | None, align: int, multiple: int):
        """Without `width`, rows are as wide as the fullest, rounded up to `multiple`."""
        bounds = offsets.tolist()
        lengths = list(map(sub, bounds[1:], bounds))
        # For each row: its sequences' lengths, the cells that they take, and the unused cells at its end.
        self.lengths = [lengths[start:end] for start, end in pairwise(row_offsets)]
        self.spans = self.lengths if align == 1 else [[round_up(n, align) for n in row] for row in self.lengths]
        used = list(map(sum, self.spans))
        self.width = width or round_up(max(used, default=0) or 1, multiple)
        self.has_fixed_width = width is not None
        self.tails = [self.width - cells for cells in used]
        self.shape = (len(used), self.width)
        self._bounds, self._row_offsets = bounds, row_offsets

    @cached_property
    def _runs(self) -> list[tuple[int, int, int]]:
        """Tokens that move in one piece: (first token, end token, first cell)."""
        bounds, runs = self._bounds, []
        for row, (first, last) in enumerate(pairwise(self._row_offsets)):
            cell = row * self.width
            if self.spans[row] == self.lengths[row]:
                runs.append((bounds[first], bounds[last], cell))
                continue
            for index, span in enumerate(self.spans[row], first):
                runs.append((bounds[index], bounds[index + 1], cell))
                cell += span
        return runs

    def place(self, values: np.ndarray, fill: int, dtype: type = np.int64) -> np.ndarray:
        """One value a token, end to end, as a new `[rows, width]` array."""
        size = self.shape[0] * self.width
        if len(values) == size:  # Most planned packs are exactly full.
            return values.astype(dtype).reshape(self.shape)
        cells: np.ndarray = np.full(size, fill, dtype)
        for start, end, cell in self._runs:
            cells[cell : cell + end - start] = values[start:end]
        return cells.reshape(self.shape)

    def is_padding(self) -> np.ndarray:
        padding = np.ones(self.shape[0] * self.width, bool)
        for start, end, cell in self._runs:
            padding[cell : cell + end - start] = False
        return padding.reshape(self.shape)

    def positions(self, segments: Iterable[int]) -> np.ndarray:
        """Positions that restart with each segment. The segments cover every cell, row after row."""
        ramp = _ramp(self.width.bit_length())
        return np.ndarray(self.shape, np.int64, bytearray().join([ramp[:length] for length in segments]))


@cache
def _ramp(bits: int) -> memoryview:
    return np.arange(1 << bits, dtype=np.int64).data
