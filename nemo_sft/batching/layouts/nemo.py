"""Batches for NeMo Automodel: shifted rows, and THD packs."""

from itertools import chain

import numpy as np

from nemo_sft.batching.layouts.base import Batch, Layout
from nemo_sft.batching.placement import Placement

_NO_SEQUENCE = -1000


class NemoLayout(Layout):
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
