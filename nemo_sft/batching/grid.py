"""Where sequences and padding lie in a batch's `[rows, width]` cells.

A batch holds tens of sequences and thousands of tokens, so segments are Python lists and only cells are arrays.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Grid:
    """Sequences laid out row by row, each followed by padding up to a multiple of `align`."""

    def __init__(self, offsets: np.ndarray, row_offsets: Sequence[int], width: int | None, align: int, multiple: int):
        """Without `width`, rows are as wide as the fullest, rounded up to `multiple`."""
        bounds = offsets.tolist()
        lengths = [end - start for start, end in pairwise(bounds)]
        # For each row: its sequences' lengths, the cells that they take, and the unused cells at its end.
        self.lengths = [lengths[start:end] for start, end in pairwise(row_offsets)]
        self.spans = self.lengths if align == 1 else [[round_up(n, align) for n in row] for row in self.lengths]
        used = [sum(row) for row in self.spans]
        self.width = width or round_up(max(used, default=0) or 1, multiple)
        self.tails = [self.width - cells for cells in used]
        self.shape = (len(used), self.width)

        # Runs of tokens that move in one piece: (first token, end token, first cell).
        self._runs: list[tuple[int, int, int]] = []
        for row, (first, last) in enumerate(pairwise(row_offsets)):
            cell = row * self.width
            if align == 1:
                self._runs.append((bounds[first], bounds[last], cell))
                continue
            for index, span in enumerate(self.spans[row], first):
                self._runs.append((bounds[index], bounds[index + 1], cell))
                cell += span

    def place(self, values: np.ndarray, fill: int, dtype: type = np.int64) -> np.ndarray:
        """One value a token, end to end, as `[rows, width]`."""
        cells: np.ndarray = np.empty(self.shape[0] * self.width, dtype)
        done = 0
        for start, end, cell in self._runs:
            if done < cell:
                cells[done:cell] = fill
            done = cell + end - start
            cells[cell:done] = values[start:end]
        if done < len(cells):
            cells[done:] = fill
        return cells.reshape(self.shape)

    def is_padding(self) -> np.ndarray:
        padding = np.ones(self.shape[0] * self.width, bool)
        for start, end, cell in self._runs:
            padding[cell : cell + end - start] = False
        return padding.reshape(self.shape)

    def positions(self, segments: Iterable[int]) -> np.ndarray:
        """Positions that restart with each segment. The segments cover the grid, row after row."""
        ramp = _ramp(self.width.bit_length())
        return np.concatenate([ramp[:length] for length in segments]).reshape(self.shape)


@cache
def _ramp(bits: int) -> np.ndarray:
    return np.arange(1 << bits, dtype=np.int64)
