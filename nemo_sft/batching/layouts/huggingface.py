"""Batches for transformers' models, which shift the token-aligned labels themselves."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor

from nemo_sft.batching.layouts.base import Batch, BatchView, Layout, Placement
from nemo_sft.batching.layouts.images import IMAGE_KEYS
from nemo_sft.core.errors import OptionError
from nemo_sft.core.examples import Examples, has_fractions
from nemo_sft.core.labels import IGNORE, WEIGHTS_KEY, Rows, label_weights
from nemo_sft.packing.schedule import PackingRules

WEIGHTED_LABELS = "weighted_labels"
# In a batch of which each rank runs a piece: how many ranks.
SEQUENCE_PARALLEL = "sequence_parallel"


class HuggingFaceLayout(Layout):
    """A pack of the examples [5, 6, 7] and [8, 9] states their boundaries in three ways, for different kernels.

    position_ids   0 1 2 0 1
    seq_idx        0 0 0 1 1
    cu_seq_lens_q  0 3 5
    """

    name = "hf"
    marks = frozenset()
    carries_weights = carries_images = can_be_shared = True

    @classmethod
    def count_targets(cls, batch: BatchView) -> torch.Tensor:
        return (labels_of(batch)[:, 1:] != IGNORE).sum()

    def packed(self, examples: Examples, row_offsets: Sequence[int] | np.ndarray, width: int | None) -> Batch:
        batch = super().packed(examples, row_offsets, width)
        if IMAGE_KEYS in batch and batch[IMAGE_KEYS].may_change_layout:
            batch["position_ids"] = _ImagePositions("position_ids", batch["input_ids"].shape)
        return batch

    def planned_batches(
        self, examples: Examples, row_offsets: list[int], batch_offsets: list[int], rules: PackingRules
    ) -> Iterator[Batch]:
        batches = self._whole_batches(examples, row_offsets, batch_offsets, rules)
        return batches if self.sequence_parallel == 1 or rules.pads else map(self._shared, batches)

    def _shared(self, batch: Batch) -> Batch:
        if "position_ids" in batch:
            batch["position_ids"] = _SharedPositions("position_ids", batch["input_ids"].shape)
        return batch | {SEQUENCE_PARALLEL: self.sequence_parallel}

    def _whole_batches(
        self, examples: Examples, row_offsets: list[int], batch_offsets: list[int], rules: PackingRules
    ) -> Iterator[Batch]:
        plain = self.weighted is False or not (self.weighted or has_fractions(examples.weights))
        even = not (rules.pads or self._has_uneven_packs(examples, rules))
        if plain and examples.images is None and even and len(batch_offsets) > 2 and np.diff(batch_offsets).all():
            return _split(self.packed(examples, row_offsets, rules.capacity), batch_offsets)
        return super().planned_batches(examples, row_offsets, batch_offsets, rules)

    def _token_keys(self, examples: Examples, rows: Rows, placement: Placement) -> Batch:
        batch = super()._token_keys(examples, rows, placement)
        if examples.weights.dtype == bool:
            return batch
        labels = batch["labels"]
        weights = torch.from_numpy(label_weights(examples, labels))
        withheld = _WeightedLabels("labels", labels.shape, weights)
        return batch | {"labels": withheld, WEIGHTED_LABELS: labels, WEIGHTS_KEY: weights}

    def _filler_batch(self, rules: PackingRules) -> Batch:
        # With a divisor of its own, a model gives 0 for no targets, rather than 0 / 0.
        return super()._filler_batch(rules) | {"num_items_in_batch": 1}

    def _packed_keys(self, placement: Placement) -> Batch:
        """No attention mask and no cache: with either, transformers ignores the restarting positions."""
        segments: list[int] = []
        for lengths, tail in zip(placement.lengths, placement.tails, strict=True):
            segments += lengths
            while tail > 0:
                segments.append(min(tail, self.padding_run))
                tail -= self.padding_run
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


class _MisreadError(OptionError, AttributeError):
    """An AttributeError too, since frameworks use `hasattr` to ask what each value of a batch can do."""


class Withheld:
    """A batch's placeholder for a tensor that other code would misread. Using it as one raises, and says why."""

    _batch: ClassVar[str]
    _refusal: ClassVar[str]

    def __init__(self, key: str, shape: tuple[int, ...], weights: Tensor | None = None) -> None:
        self._key, self.shape, self._weights = key, torch.Size(shape), weights

    def unrounded(self, weights: Tensor) -> Tensor:
        """The batch's weights as they were made, if they have since only been cast, as true half precision does."""
        exact = self._weights
        if exact is None or weights.element_size() >= exact.element_size():
            return weights
        return exact if torch.equal(exact.to(weights.dtype), weights) else weights

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<no {self._key}: this batch is {self._batch}>"

    @classmethod
    def _refuse(cls, *_: object, **__: object) -> NoReturn:
        raise _MisreadError(cls._refusal)

    __torch_function__ = __getattr__ = __getitem__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __array__ = _refuse
    __hash__ = object.__hash__


class _WeightedLabels(Withheld):
    _batch = "weighted"
    _refusal = (
        "This batch has loss weights, which a model's own loss would ignore, so its labels are withheld. Train it with "
        "SFTModule, PackedTrainer or token_mean_loss(module, model, batch). A loss of your own can read "
        f"batch[{WEIGHTED_LABELS!r}] and batch[{WEIGHTS_KEY!r}]."
    )


class _ImagePositions(Withheld):
    _batch = "a pack of images"
    _refusal = (
        "This pack has images, and their model lays out its positions or masks by them, which it would do for the "
        "whole row and not for each example. So its position_ids are withheld. Train it with SFTModule, PackedTrainer "
        "or token_mean_loss(module, model, batch), or use PaddingCollator."
    )


class _SharedPositions(Withheld):
    _batch = "shared between ranks"
    _refusal = (
        "With sequence_parallel, each rank runs a piece of this batch, but a plain call of the model would run all of "
        "it. So its position_ids are withheld. Train it with SFTModule, PackedTrainer, "
        "token_mean_loss(module, model, batch) or example_logprobs(model, batch)."
    )


def labels_of(batch: BatchView) -> torch.Tensor:
    """A batch's labels. A weighted batch holds them under another key, unless a program has put in its own."""
    labels = batch.get("labels")
    return batch[WEIGHTED_LABELS] if WEIGHTED_LABELS in batch and not torch.is_tensor(labels) else batch["labels"]


def unrounded(batch: BatchView, weights: torch.Tensor) -> torch.Tensor:
    """The batch's `weights`, which are on the host, without any rounding that a trainer's cast gave them."""
    labels = batch.get("labels")
    return (labels.unrounded(weights) if isinstance(labels, Withheld) else weights).float()
