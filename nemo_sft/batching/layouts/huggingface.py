"""Batches for transformers' models, which shift the token-aligned labels themselves."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch

from nemo_sft.batching.layouts.base import Batch, BatchView, Layout
from nemo_sft.batching.placement import Placement
from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import IGNORE
from nemo_sft.packing.schedule import PackingRules

# Learned position tables have at least this many entries, so padding may count this far on any model.
SAFE_POSITIONS = 512


class HuggingFaceLayout(Layout):
    name = "hf"
    marks = frozenset()

    @classmethod
    def count_targets(cls, batch: BatchView) -> torch.Tensor:
        return (batch["labels"][:, 1:] != IGNORE).sum()

    def planned_batches(
        self, examples: Examples, row_offsets: list[int], batch_offsets: list[int], rules: PackingRules
    ) -> Iterator[Batch]:
        if rules.packing and len(batch_offsets) > 2 and np.diff(batch_offsets).all():
            return _split(self.packed(examples, row_offsets, rules.capacity), batch_offsets)
        return super().planned_batches(examples, row_offsets, batch_offsets, rules)

    def _filler_batch(self, rules: PackingRules) -> Batch:
        # With a divisor of its own, a model gives 0 for no targets, rather than 0 / 0.
        return super()._filler_batch(rules) | {"num_items_in_batch": 1}

    def _packed_keys(self, placement: Placement) -> Batch:
        """No attention mask and no cache: with either, transformers ignores the restarting positions."""
        segments: list[int] = []
        for lengths, tail in zip(placement.lengths, placement.tails, strict=True):
            segments += lengths
            while tail > 0:
                segments.append(min(tail, SAFE_POSITIONS))
                tail -= SAFE_POSITIONS
        boundaries, longest = np.array([0, *accumulate(segments)], np.int32), max(segments)
        return {
            "position_ids": placement.positions(segments),
            "cu_seq_lens_q": boundaries,
            "cu_seq_lens_k": boundaries,
            "max_length_q": longest,
            "max_length_k": longest,
            "seq_idx": np.arange(len(segments), dtype=np.int32).repeat(segments).reshape(placement.shape),
            "use_cache": False,
        }


def _split(batch: Batch, bounds: Sequence[int]) -> Iterator[Batch]:
    """Cut a packed batch at the rows `bounds`. Making small batches this way saves most of their NumPy calls."""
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
