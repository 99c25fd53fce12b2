"""Batches for MaxText: inputs and targets, each with its segmentation and positions."""

import numpy as np
from torch import Tensor

from nemo_sft.batching.layouts.base import Batch, BatchView, Layout
from nemo_sft.batching.placement import Placement
from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import IGNORE, Rows, next_labels
from nemo_sft.packing.schedule import PackingRules
from nemo_sft.tokenization.adapters import pad_id_of
from nemo_sft.tokenization.loading import LoadedTokenizer
from nemo_sft.tokenization.wrappers import special_id


class MaxTextLayout(Layout):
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
