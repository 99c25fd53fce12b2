"""Examples to the batches that Hugging Face, NeMo Automodel, Megatron-Bridge and MaxText expect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch

from nemo_sft.batching.grid import Grid
from nemo_sft.core.arrays import round_up
from nemo_sft.core.errors import OptionError
from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import IGNORE, Rows, next_labels, to_rows
from nemo_sft.core.options import require_choice, require_count
from nemo_sft.tokenization.adapters import pad_id_of
from nemo_sft.tokenization.wrappers import special_id

Batch = dict[str, Any]

LAYOUTS = ("hf", "nemo", "megatron", "maxtext")
_NO_SEQUENCE = -1000
# Learned position tables have at least this many entries, so padding may count this far on any model.
_SAFE_POSITIONS = 512


@dataclass(frozen=True)
class Layout:
    """A batch format. It checks nothing: its callers have checked the examples and that they fit."""

    name: str
    pad_id: int
    pad_to_multiple_of: int | None = None

    def __post_init__(self) -> None:
        require_choice("layout", self.name, LAYOUTS)
        if self.pad_to_multiple_of is not None:
            object.__setattr__(self, "pad_to_multiple_of", require_count("pad_to_multiple_of", self.pad_to_multiple_of))

    @classmethod
    def for_tokenizer(cls, name: str, tokenizer: Any, pad_to_multiple_of: int | None = None) -> "Layout":
        """Pad as the layout's own system does: with no pad token, MaxText takes the unknown token before EOS."""
        if name == "maxtext":
            for role in ("pad", "unk"):
                if (pad_id := special_id(tokenizer, role)) is not None:
                    return cls(name, pad_id, pad_to_multiple_of)
        return cls(name, pad_id_of(tokenizer), pad_to_multiple_of)

    def require_width(self, seq_length: int) -> int:
        """Refuse a pack width that contradicts `pad_to_multiple_of`."""
        seq_length = require_count("seq_length", seq_length)
        if seq_length % self._multiple:
            raise OptionError(f"seq_length={seq_length} must be a multiple of pad_to_multiple_of={self._multiple}.")
        return seq_length

    def slots(self, lengths: np.ndarray, known_lengths: np.ndarray) -> np.ndarray:
        """The cells that each example takes in a pack."""
        cells = lengths - 1 if self.name == "nemo" else known_lengths
        return cells if self._alignment == 1 else round_up(cells, self._alignment)

    def filler(self) -> Examples:
        """One tiny example with no target."""
        return Examples(np.full(2, self.pad_id, np.int32), np.zeros(2, bool), np.array([0, 2], np.int64))

    def packed(self, examples: Examples, row_offsets: Sequence[int] | np.ndarray, width: int | None) -> Batch:
        """Row i holds the examples from `row_offsets[i]` to `row_offsets[i + 1]`."""
        rows = self._rows(examples)
        grid = Grid(rows.offsets, np.asarray(row_offsets).tolist(), width, self._alignment, self._multiple)
        if self.name == "maxtext":
            return _tensors(self._maxtext(rows, grid))
        batch = self._tokens(rows, grid)
        if self.name == "hf":
            batch |= _hf_boundaries(grid)
        elif self.name == "nemo":
            batch |= _nemo_boundaries(grid)
        else:
            batch |= _megatron_boundaries(grid, aligned=self._alignment > 1, flat=width is None and grid.shape[0] == 1)
        return _tensors(batch)

    def padded(self, examples: Examples) -> Batch:
        """One example a row, padded on the right."""
        rows = self._rows(examples)
        grid = Grid(rows.offsets, range(len(examples) + 1), None, 1, self._multiple)
        if self.name == "maxtext":
            return _tensors(self._maxtext(rows, grid))
        padding = grid.is_padding()
        batch = self._tokens(rows, grid) | {"attention_mask": (~padding).astype(np.int64)}
        if self.name == "nemo":
            batch["padding_mask"] = padding
        elif self.name == "megatron":
            batch["position_ids"] = grid.positions([grid.width] * len(examples))
        return _tensors(batch)

    @property
    def _multiple(self) -> int:
        return self.pad_to_multiple_of or 1

    @property
    def _alignment(self) -> int:
        """Context parallelism splits every sequence evenly, so these layouts pad each one rather than the row."""
        return self._multiple if self.name in ("nemo", "megatron") else 1

    def _rows(self, examples: Examples) -> Rows:
        rows = to_rows(examples, shifted=self.name == "nemo")
        return rows._replace(labels=next_labels(rows.labels)) if self.name == "megatron" else rows

    def _tokens(self, rows: Rows, grid: Grid) -> Batch:
        batch = {"input_ids": grid.place(rows.input_ids, self.pad_id), "labels": grid.place(rows.labels, IGNORE)}
        if self.name == "megatron":
            batch |= {"tokens": batch["input_ids"], "loss_mask": (batch["labels"] != IGNORE).astype(np.float32)}
        return batch

    def _maxtext(self, rows: Rows, grid: Grid) -> Batch:
        lengths = np.diff(rows.offsets)
        numbers = np.array([number for row in grid.lengths for number in range(1, len(row) + 1)], np.int32)
        segmentation = grid.place(np.repeat(numbers, lengths), 0, np.int32)
        position = grid.place(np.arange(rows.offsets[-1]) - np.repeat(rows.offsets[:-1], lengths), 0, np.int32)
        # Unused cells hold 0 and untrained ones the pad id. Neither id marks anything: only the segmentation does.
        targets = next_labels(grid.place(rows.labels, 0, np.int32))
        trained = next_labels(grid.place(rows.labels, IGNORE, np.int32)) != IGNORE
        targets[targets == IGNORE] = self.pad_id
        return {
            "inputs": grid.place(rows.input_ids, 0, np.int32),
            "inputs_segmentation": segmentation,
            "inputs_position": position,
            "targets": targets,
            "targets_segmentation": segmentation * trained,
            "targets_position": position.copy(),
        }


def _hf_boundaries(grid: Grid) -> Batch:
    """No attention mask and no cache: with either, transformers ignores the restarting positions."""
    segments: list[int] = []
    for lengths, tail in zip(grid.lengths, grid.tails, strict=True):
        segments += lengths
        while tail > 0:
            segments.append(min(tail, _SAFE_POSITIONS))
            tail -= _SAFE_POSITIONS
    boundaries, longest = np.array([0, *accumulate(segments)], np.int32), max(segments)
    return {
        "position_ids": grid.positions(segments),
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": np.arange(len(segments), dtype=np.int32).repeat(segments).reshape(grid.shape),
        "use_cache": False,
    }


def split_hf(batch: Batch, bounds: Sequence[int]) -> Iterator[Batch]:
    """Cut a packed "hf" batch at the rows `bounds`. Making small batches this way saves most of their NumPy calls."""
    keys = ("input_ids", "labels", "position_ids", "seq_idx", "cu_seq_lens_q")
    input_ids, labels, positions, seq_idx, boundaries = (batch[key].numpy() for key in keys)
    segments = np.diff(boundaries).tolist()
    firsts, width = [*seq_idx[:, 0].tolist(), len(segments)], input_ids.shape[1]
    for row, end_row in pairwise(bounds):
        first, end = firsts[row], firsts[end_row]
        own, longest = torch.from_numpy(boundaries[first : end + 1] - row * width), max(segments[first:end])
        yield {
            "input_ids": torch.from_numpy(input_ids[row:end_row]),
            "labels": torch.from_numpy(labels[row:end_row]),
            "position_ids": torch.from_numpy(positions[row:end_row]),
            "cu_seq_lens_q": own,
            "cu_seq_lens_k": own,
            "max_length_q": longest,
            "max_length_k": longest,
            "seq_idx": torch.from_numpy(seq_idx[row:end_row] - first),
            "use_cache": False,
        }


def _nemo_boundaries(grid: Grid) -> Batch:
    """A row's unused cells count as padding of its last sequence."""
    spans = [[*row[:-1], sum(row[-1:]) + tail] for row, tail in zip(grid.spans, grid.tails, strict=True)]
    most = max(map(len, spans))
    lengths = [row or [0] for row in grid.lengths]
    return {
        "position_ids": grid.positions(chain.from_iterable(spans)),
        "seq_lens": np.array([row + [_NO_SEQUENCE] * (most - len(row)) for row in lengths], np.int64),
        "seq_lens_padded": np.array([row + [_NO_SEQUENCE] * (most - len(row)) for row in spans], np.int64),
        "qkv_format": "thd",
    }


def _megatron_boundaries(grid: Grid, *, aligned: bool, flat: bool) -> Batch:
    """A row's unused cells are a segment of their own, and rows with fewer segments repeat their last boundary.

    A `flat` batch is one micro-batch. Bridge cuts any other into micro-batches by row, so each tensor has one entry
    a row, and each plain value holds for every row.
    """
    spans = [[*row, tail] if tail else row for row, tail in zip(grid.spans, grid.tails, strict=True)]
    most = max(map(len, spans))

    def boundaries(rows: list[list[int]]) -> np.ndarray:
        table = np.cumsum([[0, *row] + [0] * (most - len(row)) for row in rows], axis=1, dtype=np.int32)
        return table[0] if flat else table

    padded = boundaries(spans)
    # With a second set of boundaries to cover the row, its unused cells are a segment with no real token.
    real = boundaries(grid.lengths) if aligned else padded
    longest = np.array(max(spans[0]) if flat else [[max(row)] for row in spans], np.int32)
    batch = {
        "position_ids": grid.positions(chain.from_iterable(spans)),
        "attention_mask": None,
        "cu_seqlens_q": real,
        "cu_seqlens_kv": real,
        "max_seqlen_q": longest,
        "max_seqlen_kv": longest,
        "total_tokens": grid.width,
    }
    if aligned:
        batch |= {"cu_seqlens_q_padded": padded, "cu_seqlens_kv_padded": padded}
    if aligned or not flat:
        batch["padding_mask"] = grid.is_padding()
    if not flat:
        batch["pad_between_seqs"] = not np.array_equal(real, padded)
    return batch


def _tensors(batch: Batch) -> Batch:
    return {key: torch.from_numpy(value) if type(value) is np.ndarray else value for key, value in batch.items()}
