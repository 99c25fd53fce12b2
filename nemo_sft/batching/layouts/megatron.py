"""Batches for Megatron-Bridge: every token of an example, with shifted labels and a loss mask."""

from itertools import chain

import numpy as np
from torch import Tensor

from nemo_sft.batching.layouts.base import Batch, BatchView, Layout
from nemo_sft.batching.placement import Placement
from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import IGNORE, Rows, label_weights, next_labels


class MegatronLayout(Layout):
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
