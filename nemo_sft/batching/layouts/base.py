"""The base type of all layouts, and the placement of sequences in a batch's `[rows, width]` cells."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from operator import sub
from typing import Any, ClassVar, Self

import numpy as np
import torch

from nemo_sft.batching.images import image_keys, require_processor
from nemo_sft.batching.layouts.images import IMAGE_KEYS, ImageKeys, make_findable
from nemo_sft.core.arrays import round_up
from nemo_sft.core.errors import OptionError
from nemo_sft.core.examples import Examples, PlacedImage, has_fractions
from nemo_sft.core.labels import IGNORE, Rows, to_rows
from nemo_sft.core.options import require_count
from nemo_sft.images.processor import ImageProcessor
from nemo_sft.packing.schedule import PackingRules
from nemo_sft.tokenization.loading import LoadedTokenizer, images_of, pad_id_of

# A model's keyword arguments: tensors, and a few plain values. Always a plain dict, which every framework can move.
Batch = dict[str, Any]
BatchView = Mapping[str, Any]


class Placement:
    """Sequences laid out row by row, each followed by padding up to a multiple of `align`.

    A batch holds tens of sequences and thousands of tokens, so lengths are Python lists and only cells are arrays.
    """

    def __init__(self, offsets: np.ndarray, row_offsets: Sequence[int], width: int | None, align: int, multiple: int):
        """Without `width`, rows are as wide as the fullest, rounded up to `multiple`."""
        bounds = offsets.tolist()
        lengths = list(map(sub, bounds[1:], bounds))
        # For each row: its sequences' lengths, the cells that they take, and the unused cells at its end.
        self.lengths = [lengths[start:end] for start, end in pairwise(row_offsets)]
        self.spans = self.lengths if align == 1 else [[round_up(n, align) for n in row] for row in self.lengths]
        used = list(map(sum, self.spans))
        self.width = width or round_up(max(used, default=0) or 1, multiple)
        self.has_fixed_width = width is not None
        self.tails = [self.width - cells for cells in used]
        self.shape = (len(used), self.width)
        self._bounds, self._row_offsets = bounds, row_offsets

    @cached_property
    def _runs(self) -> list[tuple[int, int, int]]:
        """Tokens that move in one piece: (first token, end token, first cell)."""
        bounds, runs = self._bounds, []
        for row, (first, last) in enumerate(pairwise(self._row_offsets)):
            cell = row * self.width
            if self.spans[row] == self.lengths[row]:
                runs.append((bounds[first], bounds[last], cell))
                continue
            for index, span in enumerate(self.spans[row], first):
                runs.append((bounds[index], bounds[index + 1], cell))
                cell += span
        return runs

    def place(self, values: np.ndarray, fill: int, dtype: type = np.int64) -> np.ndarray:
        """One value a token, end to end, as a new `[rows, width]` array."""
        size = self.shape[0] * self.width
        if len(values) == size:  # Most planned packs are exactly full.
            return values.astype(dtype).reshape(self.shape)
        cells: np.ndarray = np.full(size, fill, dtype)
        for start, end, cell in self._runs:
            cells[cell : cell + end - start] = values[start:end]
        return cells.reshape(self.shape)

    def first_cells(self) -> list[int]:
        """Where each sequence starts in the flattened batch."""
        starts = (accumulate(spans, initial=row * self.width) for row, spans in enumerate(self.spans))
        return [cell for own in starts for cell in list(own)[:-1]]

    def is_padding(self) -> np.ndarray:
        padding = np.ones(self.shape[0] * self.width, bool)
        for start, end, cell in self._runs:
            padding[cell : cell + end - start] = False
        return padding.reshape(self.shape)

    def positions(self, segments: Iterable[int]) -> np.ndarray:
        """Positions that restart with each segment. The segments cover every cell, row after row."""
        ramp = _ramp(self.width.bit_length())
        return np.ndarray(self.shape, np.int64, bytearray().join([ramp[:length] for length in segments]))


@cache
def _ramp(bits: int) -> memoryview:
    return np.arange(1 << bits, dtype=np.int64).data


@dataclass(frozen=True)
class Layout(ABC):
    """A batch format. Its callers have checked the examples, and that they fit."""

    # What users ask for, and checkpoints store.
    name: ClassVar[str]
    # Any of these keys shows that a batch is in this layout.
    marks: ClassVar[frozenset[str]]
    # Its other keys that a batch with token-aligned labels should not have.
    hints: ClassVar[frozenset[str]] = frozenset()
    # An example's last token predicts nothing, so a layout may leave it out.
    last_token_takes_a_cell: ClassVar[bool] = True
    # Whether the data must keep that token even when it is untrained, which a shifted row does not.
    needs_untrained_last_token: ClassVar[bool] = False
    # Context parallelism splits every sequence evenly, so `pad_to_multiple_of` then pads each one, not just the row.
    pads_each_sequence: ClassVar[bool] = False
    takes_pad_id_from_rows: ClassVar[bool] = True
    carries_weights: ClassVar[bool] = False
    carries_images: ClassVar[bool] = False
    can_be_shared: ClassVar[bool] = False

    pad_id: int
    pad_to_multiple_of: int | None = None
    # Whether every batch has weights, or none, as in evaluation. By default, those whose examples need them.
    weighted: bool | None = None
    # The longest sequence that a pack's padding forms. Learned position tables have at least this many entries.
    padding_run: int = 512
    # How many ranks share each planned batch of packs.
    sequence_parallel: int = 1
    # Set if the tokenizer is a processor's.
    processor: ImageProcessor | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        make_findable(self.processor)
        if self.pad_to_multiple_of is not None:
            object.__setattr__(self, "pad_to_multiple_of", require_count("pad_to_multiple_of", self.pad_to_multiple_of))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        make_findable(self.processor)

    @classmethod
    def for_tokenizer(cls, tokenizer: LoadedTokenizer, pad_to_multiple_of: int | None = None) -> Self:
        return cls(cls._pad_id_of(tokenizer), pad_to_multiple_of, processor=images_of(tokenizer))

    @classmethod
    def count_targets(cls, batch: BatchView) -> torch.Tensor:
        return (batch["labels"] != IGNORE).sum()

    def for_weights(self) -> Self:
        """This layout for weighted data, so that all its batches have the same keys."""
        if not self.carries_weights:
            raise self._no_room("These rows have loss weights")
        return replace(self, weighted=True)

    def shared_by(self, ranks: int) -> Self:
        """This layout for a trainer's `sequence_parallel`."""
        if require_count("sequence_parallel", ranks) > 1 and not self.can_be_shared:
            raise OptionError(
                f'sequence_parallel needs layout="hf". The engine that reads layout="{self.name}" cuts a row by '
                "itself: leave the option out, and give data_parallel_rank and data_parallel_size."
            )
        return replace(self, sequence_parallel=ranks)

    def require_room_for_images(self) -> None:
        if not self.carries_images:
            raise OptionError(f'These rows have images, which layout="{self.name}" has no room for. Use layout="hf".')
        require_processor(self.processor)

    def require_width(self, seq_length: int) -> int:
        """Refuse a pack width that contradicts `pad_to_multiple_of`."""
        seq_length = require_count("seq_length", seq_length)
        if seq_length % self._multiple:
            raise OptionError(f"seq_length={seq_length} must be a multiple of pad_to_multiple_of={self._multiple}.")
        return seq_length

    def slots(self, lengths: np.ndarray, known_lengths: np.ndarray) -> np.ndarray:
        """The cells that each example takes in a pack."""
        cells = known_lengths if self.last_token_takes_a_cell else lengths - 1
        return cells if self._alignment == 1 else round_up(cells, self._alignment)

    def filler(self) -> Examples:
        """One tiny example with no target."""
        return Examples(np.full(2, self.pad_id, np.int32), np.zeros(2, bool), np.array([0, 2], np.int64))

    def packed(self, examples: Examples, row_offsets: Sequence[int] | np.ndarray, width: int | None) -> Batch:
        """A batch of packs. Row i holds the examples from `row_offsets[i]` to `row_offsets[i + 1]`."""
        examples = self._weighed(examples)
        rows = self._rows(examples)
        placement = Placement(rows.offsets, np.asarray(row_offsets).tolist(), width, self._alignment, self._multiple)
        batch = self._token_keys(examples, rows, placement) | self._packed_keys(placement)
        return _tensors(batch | self._image_keys(examples, rows, placement, by_example=False))

    def padded(self, examples: Examples, width: int | None = None) -> Batch:
        """One example a row, padded on the right."""
        examples = self._weighed(examples)
        rows = self._rows(examples)
        placement = Placement(rows.offsets, range(len(examples) + 1), width, 1, self._multiple)
        batch = self._token_keys(examples, rows, placement) | self._padded_keys(placement)
        return _tensors(batch | self._image_keys(examples, rows, placement, by_example=True))

    def planned_padding(self, examples: Examples, rules: PackingRules) -> Batch:
        """One example a row, at the width that the rules give."""
        if rules.packing != "by_length":
            return self.padded(examples)
        return self.padded(examples, int(rules.padded_widths(np.array(self._longest(examples)), self._multiple)))

    def planned_batches(
        self, examples: Examples, row_offsets: list[int], batch_offsets: list[int], rules: PackingRules
    ) -> Iterator[Batch]:
        """Batch i holds the rows from `batch_offsets[i]` to `batch_offsets[i + 1]`, or a filler if there are none."""
        cells = examples.offsets.tolist()
        for row, end_row in pairwise(batch_offsets):
            if row == end_row:
                yield self._filler_batch(rules)
                continue
            first, end = row_offsets[row], row_offsets[end_row]
            tokens, offsets = slice(cells[first], cells[end]), examples.offsets[first : end + 1] - cells[first]
            images = examples.images and examples.images[first:end]
            own = Examples(examples.ids[tokens], examples.weights[tokens], offsets, images=images)
            yield self._planned_batch(own, [offset - first for offset in row_offsets[row : end_row + 1]], rules)

    @abstractmethod
    def _packed_keys(self, placement: Placement) -> Batch:
        """The keys that state the examples' boundaries in a packed batch."""

    def _padded_keys(self, placement: Placement) -> Batch:
        """The keys that mark the padding of a padded batch."""
        return {"attention_mask": (~placement.is_padding()).astype(np.int64)}

    def _token_keys(self, examples: Examples, rows: Rows, placement: Placement) -> Batch:
        """The tokens and their targets. `rows` are token-aligned if the last token takes a cell, else shifted."""
        return {
            "input_ids": placement.place(rows.input_ids, self.pad_id),
            "labels": placement.place(rows.labels, IGNORE),
        }

    def _image_keys(self, examples: Examples, rows: Rows, placement: Placement, *, by_example: bool) -> Batch:
        """With `by_example`, the tensors are those of the processor's own padded batch. Else each image is a sample."""
        if self.processor is None and examples.images is None:
            return {}
        groups = None
        if examples.images is not None:
            if any(examples.images):
                self.require_room_for_images()
            placed = zip(examples.images, placement.first_cells(), strict=True)
            groups = [[image.moved(cell) for image in own] for own, cell in placed]
            groups = groups if by_example else [[image] for own in groups for image in own]
        inputs = image_keys(self.processor, placement.place(rows.input_ids, self.pad_id), groups)
        return inputs if by_example or groups is None else self._noted(inputs, placement.shape, groups)

    def _noted(self, inputs: Batch, shape: tuple[int, int], groups: Sequence[Sequence[PlacedImage]]) -> Batch:
        """The processor's inputs for a pack or a tree, with the note that names them."""
        if self.processor is None or not self.carries_images:
            return inputs
        return inputs | {IMAGE_KEYS: ImageKeys.of(inputs, shape, self.processor, [image for (image,) in groups])}

    def _planned_batch(self, examples: Examples, row_offsets: list[int], rules: PackingRules) -> Batch:
        if rules.pads:
            return self.planned_padding(examples, rules)
        if self._has_uneven_packs(examples, rules):  # Joined in one row, they need no padding.
            return self.packed(examples, [0, len(examples)], None)
        return self.packed(examples, row_offsets, rules.capacity)

    def _has_uneven_packs(self, examples: Examples, rules: PackingRules) -> bool:
        """Whether packs hold whole rows' trees, which leave room over, or one holds an outlier."""
        return rules.share_prefixes == "rows" or (
            rules.soft_capacity and self._longest(examples) > (rules.capacity or 0)
        )

    def _longest(self, examples: Examples) -> int:
        return int(self.slots(examples.lengths, examples.known_lengths).max(initial=1))

    def _filler_batch(self, rules: PackingRules) -> Batch:
        return self._planned_batch(self.filler(), [0, 1], rules)

    @staticmethod
    def _pad_id_of(tokenizer: LoadedTokenizer) -> int:
        return pad_id_of(tokenizer)

    def _rows(self, examples: Examples) -> Rows:
        return to_rows(examples, shifted=not self.last_token_takes_a_cell)

    def _weighed(self, examples: Examples) -> Examples:
        """The examples with float weights if the batch is to have weights, and bool ones otherwise."""
        weights = examples.weights
        weighted = has_fractions(weights) if self.weighted is None else self.weighted
        if weighted and not self.carries_weights:
            raise self._no_room(f"A token has the weight {weights[(weights != 0) & (weights != 1)][0]:g}")
        kind = np.float32 if weighted else bool
        return examples if weights.dtype == kind else replace(examples, weights=weights.astype(kind))

    def _no_room(self, what: str) -> OptionError:
        return OptionError(
            f'{what}, which layout="{self.name}" has no room for. Use layout="hf", or layout="megatron", whose '
            "loss_mask holds weights; or use only the weights 0 and 1."
        )

    @property
    def _multiple(self) -> int:
        return self.pad_to_multiple_of or 1

    @property
    def _alignment(self) -> int:
        return self._multiple if self.pads_each_sequence else 1


def _tensors(batch: Batch) -> Batch:
    return {key: torch.from_numpy(value) if type(value) is np.ndarray else value for key, value in batch.items()}
