"""The one way in for rows that were tokenised elsewhere, or changed since: labels to examples.

Most rows fit one label convention only. Two kinds fit both: a token-aligned row that trains only its last token, and a
shifted row whose targets all repeat the token before. Those follow the convention of the rest of their dataset.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Set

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
_DOUBTFUL = (
    "its labels can be read both as shifted and as token-aligned, and the rows around it are of both kinds. Prepare "
    'them all with one shift_labels; or pass them to make_sft_dataset with mask_alignment="aligned" or "shifted", '
    "which says how to read such a row."
)
_READ_AS_SHIFTED = (
    "Some rows' labels fit both conventions, and were read as shifted, like those of the other rows. To say which they "
    'are, pass the rows to make_sft_dataset with mask_alignment="aligned" or "shifted".'
)


def settle_shift(dataset: Iterable[Rows]) -> bool:
    """Whether a dataset is shifted, by its first row that fits one convention only. With none, it is token-aligned."""
    return next(_shown_conventions(dataset), False)


def settle_doubt(neighbours: Iterable[Rows], recorded: Set[bool | None]) -> bool | None:
    """Whether rows that fit both conventions are shifted, or None if that cannot be known.

    `recorded` holds the `shift_labels` of each preparation that they may come from.
    """
    known = {*_shown_conventions(neighbours), *map(bool, recorded)}
    if known == {True} and not recorded:
        warnings.warn(_READ_AS_SHIFTED, stacklevel=2)
    return None if len(known) > 1 else True in known


def _shown_conventions(dataset: Iterable[Rows]) -> Iterator[bool]:
    for rows in dataset:
        not_shifted, not_aligned = (disagreements(rows, shifted=shifted) > 0 for shifted in (True, False))
        yield from dict.fromkeys(not_aligned[not_shifted != not_aligned].tolist())


def import_row(rows: Rows, *, shifted: bool, weights: np.ndarray | None = None) -> Examples:
    """One row's sequences, in the dataset's convention unless only the other fits."""
    for convention in (shifted, not shifted):
        if not disagreements(rows, shifted=convention).any():
            return from_rows(rows, shifted=convention, weights=weights)
    raise RowError(_NEITHER)


def which_are_shifted(
    rows: Rows, origin_of: Callable[[int], Origin], in_doubt: Callable[[], bool | None]
) -> np.ndarray:
    """Each row's own convention. `in_doubt` is asked only if some row fits both."""
    not_shifted, not_aligned = (disagreements(rows, shifted=shifted) > 0 for shifted in (True, False))
    _refuse(not_shifted & not_aligned, origin_of, "invalid", _NEITHER)
    if (doubtful := ~(not_shifted | not_aligned)).any():
        doubtful &= sum_by_row(rows.labels != IGNORE, rows.offsets) > 0
    shifted = doubtful.any() and in_doubt()
    if shifted is None:
        _refuse(doubtful, origin_of, "invalid", _DOUBTFUL)
    return not_aligned | doubtful if shifted else not_aligned


def require_convention(rows: Rows, origin_of: Callable[[int], Origin], *, shifted: bool) -> None:
    """For a collator that was told its rows' convention."""
    found = which_are_shifted(rows, origin_of, lambda: shifted)
    other = (found != shifted) & (sum_by_row(rows.labels != IGNORE, rows.offsets) > 0)
    detail = f"its labels are {_CONVENTIONS[not shifted]}, but were expected to be {_CONVENTIONS[shifted]}. "
    _refuse(other, origin_of, "invalid", detail + f"Pass shifted={not shifted}, or leave it out.")


def import_rows(
    rows: Rows, *, shifted: np.ndarray, origin_of: Callable[[int], Origin], weights: np.ndarray | None = None
) -> Examples:
    """Rows that go to training as they are, and so must all have a target. `shifted` is each one's convention."""
    supervised = rows.labels != IGNORE
    if weights is not None:
        supervised &= weights != 0
    supervised[rows.offsets[:-1][~shifted & (np.diff(rows.offsets) > 0)]] = False
    _refuse(sum_by_row(supervised, rows.offsets) == 0, origin_of, "no_supervision", _NO_TARGET)
    return from_rows(rows, shifted=shifted, weights=weights)


def _refuse(wrong: np.ndarray, origin_of: Callable[[int], Origin], reason: str, detail: str) -> None:
    if wrong.any():
        raise error_for([Problem(origin_of(row), reason, detail) for row in np.flatnonzero(wrong)])
