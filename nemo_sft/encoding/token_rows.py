"""Rows that were tokenised elsewhere, or changed since: their padding, loss masks, packs and label convention.

Most rows fit one label convention only. Two kinds fit both: a token-aligned row that trains only its last token, and a
shifted row whose targets all repeat the token before. Those follow the convention of the rest of their dataset.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nemo_sft.core.arrays import offsets_of, sum_by_row
from nemo_sft.core.errors import Origin, Problem, RowError, error_for
from nemo_sft.core.examples import LEAST_WEIGHT, MOST_WEIGHT, Example, Examples, compact, unusable
from nemo_sft.core.labels import IGNORE, MAX_ID, PAD_KEY, WEIGHTS_KEY, Rows, disagreements, from_rows
from nemo_sft.core.options import Options
from nemo_sft.encoding.weights import weightless
from nemo_sft.images.stored import IMAGES_KEY
from nemo_sft.tokenization.interface import Vocabulary

_BINARY_KEYS = ("completion_mask", "assistant_masks")
# `weights` is tinker's name, and `loss_scale` ms-swift's.
_IGNORABLE_KEYS = (WEIGHTS_KEY, "weights", "loss_scale")
MASK_KEYS = ("loss_mask", *_BINARY_KEYS, *_IGNORABLE_KEYS)
_UNREAD_BOUNDARY_KEYS = ("cu_seqlens", "cu_seqlens_q", "cu_seq_lens_q", "seq_idx")
BOUNDARY_KEYS = ("seq_start_id", "seq_lengths", "seq_lens", "position_ids", *_UNREAD_BOUNDARY_KEYS)
TOKEN_KEYS = ("input_ids", "labels", "attention_mask", PAD_KEY, IMAGES_KEY, *BOUNDARY_KEYS, *MASK_KEYS)
PADDING_INSIDE = "its attention_mask has zeros between real tokens. Pad at the ends only; mask the loss with labels."
WEIGHTS_WANTED = f"must hold weights, each 0 or from {LEAST_WEIGHT:g} to {MOST_WEIGHT:g}"
TRAINED_PADDING = f"it has labels where its attention_mask marks padding. Set them to {IGNORE}, or mend the mask."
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


class TokenRow(NamedTuple):
    """One row's sequences without their padding."""

    rows: Rows
    # Whether the labels are the row's own, in either convention. Those made from a mask are token-aligned.
    has_labels: bool
    # One for each label, if a mask holds more than 0 and 1.
    weights: np.ndarray | None = None


def read_examples(row: Mapping[str, Any], options: Options, *, shifted: bool) -> tuple[list[Example], bool]:
    """The examples of a row with `input_ids`: one, or several if it is a pack.

    `shifted` is its dataset's convention. Also returns whether nothing but that made the row count as shifted.
    """
    if options.ignore:
        row = {key: row[key] for key in row if key not in _IGNORABLE_KEYS or key not in options.ignore}
    full = options.loss_on == "full"
    rows, has_labels, weights = read_token_row(row, options.mask_alignment, train_unlabelled=full)
    shifted = shifted and has_labels
    doubtful = shifted and not any(disagreements(rows, shifted=way).any() for way in (False, True))
    return list(import_row(rows, shifted=shifted, weights=weights)), doubtful


def labelled_rows(rows: Iterable[Mapping[str, Any] | RowError]) -> Iterator[Rows]:
    """The sequences of the sound rows that have labels of their own."""
    for row in rows:
        if not isinstance(row, RowError) and row.get("labels") is not None:
            with suppress(RowError):
                yield read_token_row(row).rows


def read_token_row(
    row: Mapping[str, Any], mask_alignment: str | None = None, *, train_unlabelled: bool = False, weight: float = 1
) -> TokenRow:
    """Beside labels, a mask covers the same cells. Alone it is token-aligned, but shifted in Bridge's packs.

    `weight` is the row's own, which multiplies those of its mask.
    """
    if not weight:
        raise weightless()
    input_ids = read_integers(row, "input_ids")
    if input_ids is None:
        raise RowError("it has no input_ids. Tokenise the rows with make_sft_dataset.")
    if not len(input_ids):
        raise RowError("it is empty, and so has no supervised token. Remove it.", "no_supervision")
    if input_ids.min() < 0:
        raise RowError(f"its input_ids hold {input_ids.min()}, which is no token id.")
    labels, mask = read_integers(row, "labels", len(input_ids)), _loss_mask(row, len(input_ids))
    if labels is None and mask is None and not train_unlabelled:
        raise RowError(
            "it has neither labels nor a loss_mask; Hugging Face's Trainer removes a loss_mask before collating. "
            'Pass the rows through make_sft_dataset, with loss_on="full" to train every token.'
        )
    if weight != 1:
        mask = np.full(len(input_ids), float(weight)) if mask is None else mask * float(weight)
    mask = None if mask is None else compact(mask)
    weighted = mask is not None and mask.dtype != bool
    if labels is not None and mask is not None:
        labels = np.where(mask, labels, IGNORE)
    cells, offsets = _sequences(row, input_ids, labels)
    input_ids = input_ids[cells]
    trained = np.ones(len(input_ids), bool) if mask is None else mask[cells]
    if labels is not None:
        return TokenRow(Rows(input_ids, labels[cells], offsets), True, trained if weighted else None)

    if (mask_alignment or ("aligned" if row.get("seq_start_id") is None else "shifted")) == "shifted":
        # Each sequence's unused last slot lands on the next one's first token, which is never trained.
        trained = np.roll(trained, 1)
    rows = Rows(input_ids, np.where(trained, input_ids, IGNORE), offsets)
    return TokenRow(rows, False, trained if weighted else None)


def declared_pad_id(row: Mapping[str, Any]) -> int | None:
    pads = row.get(PAD_KEY)
    pad_id = pads.get("input_ids") if isinstance(pads, Mapping) else None
    return None if pad_id is None else int(pad_id)


def _numbers(row: Mapping[str, Any], key: str, length: int | None, kind: str) -> np.ndarray | None:
    if (value := row.get(key)) is None:
        return None
    try:
        values = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise RowError(f"its {key} must be a flat list of {kind} ({error}).") from None
    if values.ndim == 2 and len(values) == 1:  # As a tokenizer gives with return_tensors.
        values = values[0]
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise RowError(f"its {key} must be a flat list of {kind}, not {value!r:.60}.")
    if length is not None and len(values) != length:
        raise RowError(f"it has {length} input_ids but {len(values)} values in {key}.")
    return values


def read_integers(row: Mapping[str, Any], key: str, length: int | None = None) -> np.ndarray | None:
    """A list, array or tensor as a new int32 array."""
    if row.get(key) is None or (values := _numbers(row, key, length, "integers")) is None:
        return None
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int32)
    if values.dtype != np.int32 and (inexact := integers != values).any():
        raise RowError(f"its {key} must hold whole numbers up to {MAX_ID}, not {values[inexact][0]}.")
    return integers


def _loss_mask(row: Mapping[str, Any], length: int) -> np.ndarray | None:
    """The product of all its masks."""
    combined = None
    for key in MASK_KEYS:
        if row.get(key) is None or (mask := _numbers(row, key, length, "numbers")) is None:
            continue
        if not len(others := mask[(mask != 0) & (mask != 1)].astype(np.float64)):
            mask = mask == 1
        elif key in _BINARY_KEYS:
            raise RowError(f"its {key} must hold only 0 and 1, not {others[0]:g}. Put weights in {WEIGHTS_KEY}.")
        elif len(wrong := others[unusable(others)]):
            raise RowError(f"its {key} {WEIGHTS_WANTED}, not {wrong[0]:g}.", "bad_weight")
        else:
            mask = mask.astype(np.float64)
        combined = mask if combined is None else combined * mask
    return combined


def _sequences(
    row: Mapping[str, Any], input_ids: np.ndarray, labels: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Which cells hold real tokens, and the sequences' offsets among those."""
    length = len(input_ids)
    attention = read_integers(row, "attention_mask", length)
    real = np.ones(length, bool) if attention is None else attention != 0
    spans = _declared_spans(row, length, real)
    if spans is None and attention is None and labels is not None and (pad_id := declared_pad_id(row)) is not None:
        real = np.logical_or.accumulate(((input_ids != pad_id) | (labels != IGNORE))[::-1])[::-1]

    cells = np.zeros(length, bool)
    lengths = []
    for start, end in spans or _implied_spans(row, real, attention):
        kept = np.flatnonzero(real[start:end])
        if len(kept) and kept[-1] - kept[0] >= len(kept):
            raise RowError(PADDING_INSIDE)
        cells[start:end] = real[start:end]
        lengths += [len(kept)] if len(kept) else []
    if not lengths:
        raise RowError("it is all padding, and so has no supervised token.", "no_supervision")
    # Labels copied from padded inputs repeat the padding; any other label there would be a target lost.
    if labels is not None and not cells.all() and (~cells & (labels != IGNORE) & (labels != input_ids)).any():
        raise RowError(TRAINED_PADDING)
    return cells, offsets_of(lengths)


def _declared_spans(row: Mapping[str, Any], length: int, real: np.ndarray) -> list[tuple[int, int]] | None:
    """The boundaries of Megatron-Bridge's, TRL's and NeMo Automodel's packs."""
    if (starts := read_integers(row, "seq_start_id")) is not None:
        bounds = [*starts.tolist(), length]
        if bounds[0] != 0 or any(start >= end for start, end in pairwise(bounds)):
            raise RowError(f"its seq_start_id must start at 0 and rise, staying below its {length} tokens.")
        if (lengths := read_integers(row, "seq_lens")) is None:
            return list(pairwise(bounds))
        # An aligned pack, in which padding follows each sequence.
        if len(lengths) != len(starts) or (lengths < 1).any() or (lengths > np.diff(bounds)).any():
            raise RowError("its seq_lens must give each sequence a length that fits before the next seq_start_id.")
        return list(zip(starts.tolist(), (starts + lengths).tolist(), strict=True))
    for key in ("seq_lengths", "seq_lens"):
        if (lengths := read_integers(row, key)) is None:
            continue
        padded = read_integers(row, "seq_lens_padded")
        # Automodel fills these lists up with a negative number.
        lengths, spans = lengths[lengths >= 0], lengths[lengths >= 0] if padded is None else padded[padded >= 0]
        offsets = offsets_of(spans) + (real.argmax() if padded is None else 0)
        if len(spans) != len(lengths) or (lengths > spans).any() or offsets[-1] > length or real[offsets[-1] :].any():
            raise RowError(f"its {key} do not add up to its {length} tokens.")
        return list(zip(offsets[:-1].tolist(), (offsets[:-1] + lengths).tolist(), strict=True))
    return None


def _implied_spans(row: Mapping[str, Any], real: np.ndarray, attention: np.ndarray | None) -> list[tuple[int, int]]:
    """Sequences also end where positions restart, or where an attention mask that numbers them changes."""
    positions = read_integers(row, "position_ids", len(real))
    cells = np.flatnonzero(real)
    restarts = np.zeros(max(len(cells) - 1, 0), bool)
    if positions is not None:
        restarts |= np.diff(positions[cells]) <= 0
    elif unread := [key for key in _UNREAD_BOUNDARY_KEYS if row.get(key) is not None]:
        raise RowError(f"it is a pack marked only by {unread[0]}. Give its boundaries as seq_lengths or position_ids.")
    if attention is not None:
        restarts |= np.diff(attention[cells]) != 0
    return list(pairwise([0, *cells[1:][restarts].tolist(), len(real)]))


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


def in_vocabulary(examples: list[Example], vocabulary: Vocabulary) -> list[Example]:
    for example in examples:
        if len(example.ids) and example.ids.max() >= vocabulary.size:
            raise RowError(
                f"it holds token id {example.ids.max()}, but the tokenizer has only {vocabulary.size} tokens. "
                "Pass the tokenizer that made these rows."
            )
    return examples
