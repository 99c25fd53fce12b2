"""Batches for the frameworks that take shifted labels: NeMo Automodel, Megatron-Bridge and MaxText."""

from itertools import chain

import numpy as np
from torch import Tensor

from nemo_sft.batching.layouts.base import Batch, BatchView, Layout, Placement
from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import IGNORE, Rows, label_weights, next_labels
from nemo_sft.packing.schedule import PackingRules
from nemo_sft.tokenization.loading import LoadedTokenizer, pad_id_of, special_id

_NO_SEQUENCE = -1000


class NemoLayout(Layout):
    """For NeMo Automodel: shifted rows, and THD packs."""

    name = "nemo"
    marks = frozenset({"qkv_format", "padding_mask"})
    last_token_takes_a_cell = False
    pads_each_sequence = True

    def _padded_keys(self, placement: Placement) -> Batch:
        padding = placement.is_padding()
        return {"attention_mask": (~padding).astype(np.int64), "padding_mask": padding}

    def _packed_keys(self, placement: Placement) -> Batch:
        """A row's unused cells count as padding of its last sequence."""
        spans = [[*row[:-1], sum(row[-1:]) + tail] for row, tail in zip(placement.spans, placement.tails, strict=True)]
        most = max(map(len, spans))
        lengths = [row or [0] for row in placement.lengths]
        return {
            "position_ids": placement.positions(chain.from_iterable(spans)),
            "seq_lens": np.array([row + [_NO_SEQUENCE] * (most - len(row)) for row in lengths], np.int64),
            "seq_lens_padded": np.array([row + [_NO_SEQUENCE] * (most - len(row)) for row in spans], np.int64),
            "qkv_format": "thd",
        }


class MegatronLayout(Layout):
    """For Megatron-Bridge: every token of an example, with shifted labels and a loss mask."""

    name = "megatron"
    marks = frozenset({"loss_mask"})
    hints = frozenset({"tokens"})
    needs_untrained_last_token = True
    pads_each_sequence = True
    carries_weights = True

    @classmethod
    def count_targets(cls, batch: BatchView) -> Tensor:
        return batch["loss_mask"].count_nonzero() if "loss_mask" in batch else super().count_targets(batch)

    def _token_keys(self, examples: Examples, rows: Rows, placement: Placement) -> Batch:
        batch = super()._token_keys(examples, rows._replace(labels=next_labels(rows.labels)), placement)
        labels, plain = batch["labels"], examples.weights.dtype == bool
        loss_mask = (labels != IGNORE).astype(np.float32) if plain else label_weights(examples, labels)
        return batch | {"tokens": batch["input_ids"], "loss_mask": loss_mask}

    def _padded_keys(self, placement: Placement) -> Batch:
        rows, width = placement.shape
        return super()._padded_keys(placement) | {"position_ids": placement.positions([width] * rows)}

    def _packed_keys(self, placement: Placement) -> Batch:
        """A row's unused cells are a segment of their own. Rows with fewer segments repeat their last boundary.

        A `flat` batch is one micro-batch. Bridge cuts any other into micro-batches by row, so each tensor has one
        entry a row, and each plain value holds for every row.
        """
        aligned, flat = self._alignment > 1, not placement.has_fixed_width and placement.shape[0] == 1
        spans = [[*row, tail] if tail else row for row, tail in zip(placement.spans, placement.tails, strict=True)]
        most = max(map(len, spans))

        def boundaries(rows: list[list[int]]) -> np.ndarray:
            table = np.cumsum([[0, *row] + [0] * (most - len(row)) for row in rows], axis=1, dtype=np.int32)
            return table[0] if flat else table

        padded = boundaries(spans)
        # With a second set of boundaries to cover the row, its unused cells are a segment with no real token.
        real = boundaries(placement.lengths) if aligned else padded
        longest = np.array(max(spans[0]) if flat else [[max(row)] for row in spans], np.int32)
        batch = {
            "position_ids": placement.positions(chain.from_iterable(spans)),
            "attention_mask": None,
            "cu_seqlens_q": real,
            "cu_seqlens_kv": real,
            "max_seqlen_q": longest,
            "max_seqlen_kv": longest,
            "total_tokens": placement.width,
        }
        if aligned:
            batch |= {"cu_seqlens_q_padded": padded, "cu_seqlens_kv_padded": padded}
        if aligned or not flat:
            batch["padding_mask"] = placement.is_padding()
        if not flat:
            batch["pad_between_seqs"] = not np.array_equal(real, padded)
        return batch


class MaxTextLayout(Layout):
    """For MaxText: inputs and targets, each with its segmentation and positions."""

    name = "maxtext"
    marks = frozenset({"targets_segmentation"})
    hints = frozenset({"targets"})
    needs_untrained_last_token = True
    # Its pad id is part of its format.
    takes_pad_id_from_rows = False

    @classmethod
    def count_targets(cls, batch: BatchView) -> Tensor:
        if "targets_segmentation" in batch:
            return batch["targets_segmentation"].count_nonzero()
        return super().count_targets(batch)

    @staticmethod
    def _pad_id_of(tokenizer: LoadedTokenizer) -> int:
        """With no pad token, MaxText takes the unknown token before EOS."""
        for role in ("pad", "unk"):
            if (pad_id := special_id(tokenizer, role)) is not None:
                return pad_id
        return pad_id_of(tokenizer)

    def _planned_batch(self, examples: Examples, row_offsets: list[int], rules: PackingRules) -> Batch:
        """MaxText is compiled for one shape, so a short batch of packs gets empty rows."""
        empty_rows = row_offsets[-1:] * (rules.batch_size + 1 - len(row_offsets))
        return super()._planned_batch(examples, row_offsets + empty_rows, rules)

    def _packed_keys(self, placement: Placement) -> Batch:
        """The segmentation marks both sequences and padding."""
        return {}

    _padded_keys = _packed_keys

    def _token_keys(self, examples: Examples, rows: Rows, placement: Placement) -> Batch:
        lengths, place = np.diff(rows.offsets), placement.place
        numbers = np.array([number for row in placement.lengths for number in range(1, len(row) + 1)], np.int32)
        segmentation = place(np.repeat(numbers, lengths), 0, np.int32)
        position = place(np.arange(rows.offsets[-1]) - np.repeat(rows.offsets[:-1], lengths), 0, np.int32)
        # Unused cells hold 0 and untrained ones the pad id. Neither id marks anything: only the segmentation does.
        targets = next_labels(place(rows.labels, 0, np.int32))
        trained = next_labels(place(rows.labels, IGNORE, np.int32)) != IGNORE
        targets[targets == IGNORE] = self.pad_id
        return {
            "inputs": place(rows.input_ids, 0, np.int32),
            "inputs_segmentation": segmentation,
            "inputs_position": position,
            "targets": targets,
            "targets_segmentation": segmentation * trained,
            "targets_position": position.copy(),
        }
