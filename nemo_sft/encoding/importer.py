"""The one way in for rows that were tokenised elsewhere, or changed since: labels to examples.

Most rows fit one label convention only. Two kinds fit both: a token-aligned row that trains only its last token, and a
shifted row whose targets all repeat the token before. Those follow the convention of the rest of their dataset.
"""

from collections.abc import Callable, Iterable

import numpy as np

from nemo_sft.core.arrays import sum_by_row
from nemo_sft.core.errors import Origin, Problem, RowError, error_for
from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import IGNORE, Rows, disagreements, from_rows

_CONVENTIONS = {True: "shifted (labels[i] is input_ids[i + 1])", False: "token-aligned (labels[i] is input_ids[i])"}
_NEITHER = (
    f"its labels are neither {_CONVENTIONS[True]} nor {_CONVENTIONS[False]}. "
    f"Use {IGNORE} for ignored tokens, attention_mask for padding, and position_ids for the boundaries of a pack."
)
_NO_TARGET = (
    f"it has no supervised token: every label that has a token before it is {IGNORE}. "
    'Mend its mask, or pass the rows through make_sft_dataset(..., on_unsupervised="drop").'
)


def settle_shift(dataset: Iterable[Rows]) -> bool:
    """Whether a dataset is shifted, by its first row that fits one convention only. With none, it is token-aligned."""
    for rows in dataset:
        not_shifted, not_aligned = (disagreements(rows, shifted=shifted) > 0 for shifted in (True, False))
        if len(telling := np.flatnonzero(not_shifted != not_aligned)):
            return bool(not_aligned[telling[0]])
    return False


def import_row(rows: Rows, *, shifted: bool, weights: np.ndarray | None = None) -> Examples:
    """One row's sequences, in the dataset's convention unless only the other fits."""
    for convention in (shifted, not shifted):
        if not disagreements(rows, shifted=convention).any():
            return from_rows(rows, shifted=convention, weights=weights)
    raise RowError(_NEITHER)


def import_rows(
    rows: Rows, *, shifted: bool, origin_of: Callable[[int], Origin], remedy: str, weights: np.ndarray | None = None
) -> Examples:
    """Rows that go to training as they are, and so must all be in that convention and have a target.

    `remedy` tells how this caller's user selects the other convention.
    """
    if len(wrong := np.flatnonzero(disagreements(rows, shifted=shifted))):
        other = disagreements(rows, shifted=not shifted)
        found, expected = _CONVENTIONS[not shifted], _CONVENTIONS[shifted]
        mismatch = f"its labels are {found}, but were expected to be {expected}. {remedy}"
        raise error_for([Problem(origin_of(row), "invalid", _NEITHER if other[row] else mismatch) for row in wrong])
    supervised = rows.labels != IGNORE
    if weights is not None:
        supervised &= weights != 0
    if not shifted:
        supervised[rows.offsets[:-1][np.diff(rows.offsets) > 0]] = False
    if len(idle := np.flatnonzero(sum_by_row(supervised, rows.offsets) == 0)):
        raise error_for([Problem(origin_of(row), "no_supervision", _NO_TARGET) for row in idle])
    return from_rows(rows, shifted=shifted, weights=weights)
