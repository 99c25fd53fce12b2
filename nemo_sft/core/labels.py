"""The public rows' keys, and examples to `input_ids` / `labels` and back. Only this file shifts and unshifts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nemo_sft.core.arrays import offsets_of, sum_by_row
from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.examples import UNKNOWN_TOKEN, Examples

IGNORE = -100
MAX_ID = 2**31 - 1
PAD_KEY = "___PAD_TOKEN_IDS___"
# In weighted rows and batches: the weight of the label in the same cell.
WEIGHTS_KEY = "loss_weights"
# A preference pair's public row. Inside, a pair is two consecutive examples: chosen, then rejected.
PROMPT_KEY = "prompt_ids"
SIDE_KEYS = ("chosen_ids", "rejected_ids")
ID_KEYS = (PROMPT_KEY, *SIDE_KEYS)
# Only where some side holds a token that is not scored, such as a tool's result.
SIDE_MASK_KEYS = ("chosen_mask", "rejected_mask")
# In a batch: the pairs of its whole optimiser step. It also shows that the batch holds pairs.
PAIRS_IN_STEP = "pairs_in_step"
WOULD_TRAIN_REJECTED = (
    "would learn the rejected sides as it does the chosen ones. Make a preference loss from example_logprobs, on the "
    'batches of an SFTDataModule; or, for SFT on the chosen sides, pass the original rows and preference="chosen".'
)
WEIGHTS_LOST = (
    f"This dataset was prepared with loss weights, but has lost their column, {WEIGHTS_KEY!r}. Keep it when you map or "
    f'select columns; or, to train every target alike, pass ignore=["{WEIGHTS_KEY}"] to make_sft_dataset along with '
    "this dataset, or to PackedTrainer or SFTDataModule."
)


class LabelsWithWeights(list[int]):
    """A weighted stream's labels. Only its rows show that it has weights, and this mark outlasts their column."""


def with_its_weights(row: Any) -> Any:
    if isinstance(row, dict) and isinstance(row.get("labels"), LabelsWithWeights) and WEIGHTS_KEY not in row:
        raise SFTDataError(WEIGHTS_LOST)
    return row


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
    lasts = offsets[1:][offsets[1:] > offsets[:-1]] - 1
    if not len(unknown := lasts[ids[lasts] == UNKNOWN_TOKEN]):
        return Rows(ids, labels, offsets)
    return Rows(_without(ids, unknown), _without(labels, unknown), offsets - unknown.searchsorted(offsets))


def label_weights(examples: Examples, labels: np.ndarray) -> np.ndarray:
    """The weight of each of `labels`, which hold the examples' targets in order, however shifted or padded."""
    weights = np.zeros(labels.shape, np.float32)
    weights[labels != IGNORE] = examples.weights[examples.trained]
    return weights


def from_rows(rows: Rows, *, shifted: bool | np.ndarray, weights: np.ndarray | None = None) -> Examples:
    """The inverse of `to_rows`. `shifted` is the convention of all rows, or of each. `weights` are the labels'."""
    input_ids, labels, offsets = rows
    input_ids, shifted = input_ids.astype(np.int32, copy=False), np.full(len(offsets) - 1, shifted)
    trained = labels != IGNORE if weights is None else np.where(labels != IGNORE, weights, weights.dtype.type(0))
    trained[offsets[:-1][~shifted]] = False
    if not shifted.any():
        return Examples(input_ids, trained, offsets)
    starts, ends = offsets[:-1][shifted], offsets[1:][shifted]
    ids = np.insert(input_ids, ends, np.where(trained[ends - 1], labels[ends - 1], UNKNOWN_TOKEN))
    return Examples(ids, np.insert(trained, starts, False), offsets + offsets_of(shifted))


def next_labels(labels: np.ndarray) -> np.ndarray:
    """Token-aligned labels moved one cell left. No target crosses a boundary, as first labels are always ignored."""
    moved = np.full_like(labels, IGNORE)
    moved[..., :-1] = labels[..., 1:]
    return moved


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


def _without(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    keep = np.ones(len(values), bool)
    keep[positions] = False
    return values[keep]
