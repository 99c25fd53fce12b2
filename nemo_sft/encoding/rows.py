"""Examples to `input_ids` / `labels` rows and back. Rows are shifted and unshifted here and nowhere else."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nemo_sft.errors import Origin, Problem, error_for
from nemo_sft.examples import UNKNOWN_TOKEN, Examples, offsets_of, sum_by_row

IGNORE = -100
MAX_ID = 2**31 - 1
PAD_KEY = "___PAD_TOKEN_IDS___"

_CONVENTIONS = {True: "shifted (labels[i] is input_ids[i + 1])", False: "token-aligned (labels[i] is input_ids[i])"}
NEITHER_CONVENTION = (
    f"its labels are neither {_CONVENTIONS[True]} nor {_CONVENTIONS[False]}. "
    f"Use {IGNORE} for ignored tokens, attention_mask for padding, and position_ids for the boundaries of a pack."
)


class Rows(NamedTuple):
    """Unpadded rows end to end: row i is `input_ids[offsets[i]:offsets[i + 1]]`."""

    input_ids: np.ndarray
    labels: np.ndarray
    offsets: np.ndarray

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        input_ids, labels, offsets = zip(*parts, strict=True)
        lengths = np.concatenate([part[1:] - part[:-1] for part in offsets])
        return cls(np.concatenate(input_ids), np.concatenate(labels), offsets_of(lengths))


def to_rows(examples: Examples, *, shifted: bool) -> Rows:
    """Shifted rows hold n - 1 tokens, `labels[i]` being the target of `input_ids[i]`; aligned rows hold all known."""
    ids, offsets = examples.ids, examples.offsets
    labels = np.where(examples.trained, ids, IGNORE)
    if shifted:
        ids, labels = _without(ids, offsets[1:] - 1), _without(labels, offsets[:-1])
        return Rows(ids, labels, offsets - np.arange(len(offsets)))
    known = ids != UNKNOWN_TOKEN
    (unknown,) = (~known).nonzero()
    if not len(unknown):
        return Rows(ids, labels, offsets)
    return Rows(ids[known], labels[known], offsets - unknown.searchsorted(offsets))


def from_rows(rows: Rows, *, shifted: bool) -> Examples:
    """The inverse of `to_rows`, for rows that `check_rows` accepts."""
    input_ids, labels, offsets = rows
    if not shifted:
        trained = labels != IGNORE
        trained[offsets[:-1]] = False
        return Examples(input_ids.astype(np.int32, copy=False), trained, offsets)
    last_labels = labels[offsets[1:] - 1]
    ids = np.insert(input_ids, offsets[1:], np.where(last_labels == IGNORE, UNKNOWN_TOKEN, last_labels))
    trained = np.insert(labels != IGNORE, offsets[:-1], False)
    return Examples(ids.astype(np.int32, copy=False), trained, offsets + np.arange(len(offsets)))


def next_labels(labels: np.ndarray) -> np.ndarray:
    """Token-aligned labels moved one cell left. No target crosses a boundary, as first labels are always ignored."""
    moved = np.full_like(labels, IGNORE)
    moved[..., :-1] = labels[..., 1:]
    return moved


def looks_shifted(rows: Rows) -> bool | None:
    """Which convention fits more rows, or None if they fit equally.

    Token-aligned rows that train only their last token fit both; shifted rows do only if their targets all repeat
    the token before.
    """
    misfits = [np.count_nonzero(disagreements(rows, shifted=shifted)) for shifted in (True, False)]
    return None if misfits[0] == misfits[1] else bool(misfits[0] < misfits[1])


def disagreements(rows: Rows, *, shifted: bool) -> np.ndarray:
    """For each row, how many labels are not the token that this convention says they are."""
    input_ids, labels, offsets = rows
    wrong = labels != IGNORE
    if shifted:
        wrong[:-1] &= labels[:-1] != input_ids[1:]
        last = offsets[1:][offsets[1:] > offsets[:-1]] - 1
        wrong[last] = (labels[last] < 0) & (labels[last] != IGNORE)
    else:
        wrong &= labels != input_ids
    return sum_by_row(wrong, offsets) if wrong.any() else np.zeros(len(offsets) - 1, np.int64)


def target_counts(rows: Rows, *, shifted: bool) -> np.ndarray:
    supervised = rows.labels != IGNORE
    if not shifted:
        supervised[rows.offsets[:-1][rows.offsets[1:] > rows.offsets[:-1]]] = False
    return sum_by_row(supervised, rows.offsets)


def check_rows(rows: Rows, *, shifted: bool, origin_of: Callable[[int], Origin], remedy: str) -> np.ndarray:
    """Refuse rows in another label convention or with no target; return each row's target count.

    `remedy` tells how this caller's user selects the other convention.
    """
    wrong = np.flatnonzero(disagreements(rows, shifted=shifted))
    if len(wrong):
        other = disagreements(rows, shifted=not shifted)
        found, expected = _CONVENTIONS[not shifted], _CONVENTIONS[shifted]
        mismatch = f"its labels are {found}, but were expected to be {expected}. {remedy}"
        details = (NEITHER_CONVENTION if other[row] else mismatch for row in wrong)
        raise error_for([Problem(origin_of(row), "invalid", why) for row, why in zip(wrong, details, strict=True)])
    counts = target_counts(rows, shifted=shifted)
    if not counts.all():
        detail = (
            f"it has no supervised token: every label that has a token before it is {IGNORE}. "
            'Mend its mask, or pass the rows through make_sft_dataset(..., on_unsupervised="drop").'
        )
        raise error_for([Problem(origin_of(row), "no_supervision", detail) for row in np.flatnonzero(counts == 0)])
    return counts


def _without(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    keep = np.ones(len(values), bool)
    keep[positions] = False
    return values[keep]
