"""The examples of a tokenised Dataset that has no index, read straight from its Arrow buffers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from nemo_sft.core.arrays import offsets_of, sum_by_row
from nemo_sft.core.errors import Origin, Problem, SFTDataError, error_for
from nemo_sft.core.examples import UNKNOWN_TOKEN, Examples, Origins, PlacedImage, has_fractions, unusable
from nemo_sft.core.labels import IGNORE, MAX_ID, PAD_KEY, WEIGHTS_KEY, Rows
from nemo_sft.encoding.token_rows import (
    BOUNDARY_KEYS,
    MASK_KEYS,
    PADDING_INSIDE,
    TRAINED_PADDING,
    WEIGHTS_WANTED,
    import_rows,
    settle_doubt,
    which_are_shifted,
)
from nemo_sft.formats.values import fold_name
from nemo_sft.formats.weights import ROW_WEIGHTS
from nemo_sft.images.stored import IMAGES_KEY, ImageColumn, require_known_version
from nemo_sft.store.description import description_of, recorded_shifts
from nemo_sft.store.stored import digests_of
from nemo_sft.store.tables import ExampleTable

if TYPE_CHECKING:
    from datasets import Dataset

# Rows are checked about this many tokens at a time, which keeps the temporary arrays in the processor's cache.
_GROUP_TOKENS = 1 << 18
_COLUMNS = ("input_ids", "labels", "attention_mask", WEIGHTS_KEY)


class _RowGroup(NamedTuple):
    """Consecutive stored rows, padding included, as views of the Arrow buffers."""

    rows: Rows
    attention_mask: np.ndarray | None
    weights: np.ndarray | None


class ImportedTable(ExampleTable):
    """A dataset's rows as examples, each in its own convention. Every row is checked on construction.

    `shifted` settles the rows that fit both. Rows that were prepared without a `shift_labels` hide an untrained last
    token, as their source does, unless `keep_last` is set.
    """

    def __init__(
        self, dataset: "Dataset", shifted: bool | None = None, name: str = "dataset", *, keep_last: bool = False
    ) -> None:
        if not len(dataset):
            raise SFTDataError(f"{name} is empty.")
        if not self.accepts(dataset):
            raise SFTDataError(
                f"{name} has the columns {dataset.column_names}, not one sequence a row as input_ids and labels. "
                "Pass it through make_sft_dataset, which reads masks and weights, and keeps the boundaries of packs."
            )
        self._dataset, self.name = dataset, name
        self._stated, self._hides_last = shifted, not keep_last and None in recorded_shifts(dataset)
        # For each row: its group, its start and end in that group, whether it is shifted, and its example's last token.
        self._places = np.empty((len(dataset), 5), np.int32)
        self.lengths = np.empty(len(dataset), np.int32)
        self.known_lengths = np.empty(len(dataset), np.int32)
        self.target_counts = np.empty(len(dataset), np.int32)
        self._digests = np.empty(len(dataset), np.uint64)
        if IMAGES_KEY in dataset.column_names:
            require_known_version(description_of(dataset))
            self.image_slots = np.empty(len(dataset), np.int32)
        sums, fractional = np.empty(len(dataset), np.float32), False
        for group, numbers, rows, starts, weights in self._unpadded():
            examples = self._index(group, numbers, rows, starts, weights)
            if weights is not None:
                sums[numbers], fractional = examples.weight_sums, fractional or has_fractions(examples.weights)
        self.weight_sums = sums if fractional else None

    @cached_property
    def shifted(self) -> bool | None:
        """Whether to take the rows that fit both conventions as shifted; None if that cannot be known."""
        if self._stated is not None:
            return self._stated
        return settle_doubt((rows for _, _, rows, _, _ in self._unpadded()), recorded_shifts(self._dataset))

    @staticmethod
    def accepts(dataset: "Dataset") -> bool:
        """Whether the stored columns are the rows as they stand. Other tokenised datasets need make_sft_dataset."""
        schema = dataset.data.schema
        columns = {"input_ids", "labels"} | {"attention_mask"} & set(schema.names)
        return (
            dataset.format["type"] != "custom"
            and not set(schema.names) & {*BOUNDARY_KEYS, *MASK_KEYS} - {WEIGHTS_KEY}
            and ROW_WEIGHTS.isdisjoint(map(fold_name, schema.names))
            and (WEIGHTS_KEY not in schema.names or _is_list(schema.field(WEIGHTS_KEY).type, _is_wide_float))
            and ("attention_mask" in columns or PAD_KEY not in schema.names)
            and all(
                column in schema.names and _is_list(schema.field(column).type, pa.types.is_signed_integer)
                for column in columns
            )
        )

    def __getstate__(self) -> dict[str, Any]:
        """Pickling the views would copy the tokens, while a memory-mapped dataset pickles as its file names."""
        views = ("_groups", "_buffers", "_weight_columns")
        return {key: value for key, value in vars(self).items() if key not in views}

    def take(self, indices: np.ndarray, *, known_only: bool = False) -> Examples:
        if not len(indices):
            return Examples.join([])
        # Slicing and joining memoryviews costs half of what arrays do, and this runs for every batch.
        buffers = self._buffers
        id_type, label_type = (values.dtype for values in self._groups[0].rows[:2])
        spare_ids, no_label = (b"", bytes(id_type.itemsize)), label_type.type(IGNORE).tobytes()
        id_parts: list[bytes | memoryview] = []
        label_parts: list[bytes | memoryview] = []
        places, bounds = self._places.take(indices, axis=0), [0]
        for group, start, end, shifted, _ in places.tolist():
            input_ids, labels = buffers[group]
            id_parts += (input_ids[start:end], spare_ids[shifted])
            label_parts += (no_label, labels[start + 1 - shifted : end])
            bounds.append(bounds[-1] + end - start + shifted)
        ids = np.frombuffer(bytearray().join(id_parts), id_type).astype(np.int32, copy=False)
        offsets = np.array(bounds, np.int64)
        ids[offsets[1:] - 1] = places[:, 4]
        trained = np.frombuffer(b"".join(label_parts), label_type) != IGNORE
        if (columns := self._weight_columns) is None:
            return Examples(ids, trained, offsets, images=self._images_of(indices))
        weights = np.zeros(len(ids), np.float32)
        for (group, start, end, shifted, _), first, last in zip(places.tolist(), bounds, bounds[1:], strict=False):
            weights[first + 1 : last] = columns[group][start + 1 - shifted : end]
        weights[~trained] = 0
        kept = weights != 0 if self.weight_sums is None else weights
        return Examples(ids, kept, offsets, images=self._images_of(indices))

    def _images_of(self, indices: np.ndarray) -> list[Sequence[PlacedImage]] | None:
        if self.image_slots is None:
            return None
        column, chosen = ImageColumn(self._dataset.data.column(IMAGES_KEY)), chosen_rows(self._dataset, indices)
        return [column[index] for index in (indices if chosen is None else chosen).tolist()]

    def origins_of(self, indices: np.ndarray) -> Origins:
        return Origins([self.name], np.column_stack([np.zeros_like(indices), indices, np.full(len(indices), -1)]))

    def digests(self) -> np.ndarray:
        return self._digests

    @cached_property
    def _groups(self) -> list[_RowGroup]:
        table = self._dataset.data.table
        table = table.select([name for name in _COLUMNS if name in table.schema.names])
        return [group for batch in table.to_batches() if len(batch) for group in _split(batch)]

    @cached_property
    def _buffers(self) -> list[tuple[memoryview, memoryview]]:
        return [(rows.input_ids.data, rows.labels.data) for rows, _, _ in self._groups]

    @cached_property
    def _weight_columns(self) -> list[np.ndarray] | None:
        return [group.weights for group in self._groups if group.weights is not None] or None

    def _unpadded(self) -> Iterator[tuple[int, np.ndarray, Rows, np.ndarray, np.ndarray | None]]:
        """For each group in use: its index; its rows' numbers in the dataset; those rows, their starts and weights."""
        firsts = offsets_of([len(group.rows.offsets) - 1 for group in self._groups])
        chosen = chosen_rows(self._dataset)
        stored = np.arange(len(self._dataset)) if chosen is None else chosen
        order = np.argsort(stored, kind="stable")
        cuts = np.searchsorted(stored, firsts, sorter=order)
        for index, group in enumerate(self._groups):
            numbers = order[cuts[index] : cuts[index + 1]]
            if len(numbers):
                yield index, numbers, *self._strip(group, stored[numbers] - firsts[index], numbers)

    def _strip(
        self, group: _RowGroup, local: np.ndarray, numbers: np.ndarray
    ) -> tuple[Rows, np.ndarray, np.ndarray | None]:
        """Check a group's rows `local`, and return them without padding, with their starts and weights."""
        (input_ids, labels, offsets), mask, weights = group
        starts, lengths = offsets[local], offsets[local + 1] - offsets[local]
        if not np.array_equal(starts, offsets[:-1]) or lengths.sum() != offsets[-1]:
            offsets = offsets_of(lengths)
            cells = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
            input_ids, labels, mask = input_ids[cells], labels[cells], None if mask is None else mask[cells]
            weights = None if weights is None else weights[cells]
        too_large = any(values.itemsize > 4 and values.max(initial=0) > MAX_ID for values in (input_ids, labels))
        if too_large or input_ids.min(initial=0) < 0:
            detail = "its input_ids, labels and attention_mask must be equally long lists of ids, with no nulls."
            detail += "" if weights is None else f" Its {WEIGHTS_KEY} must be as long, and be cut along with them."
            self._refuse((input_ids < 0) | (input_ids > MAX_ID) | (labels > MAX_ID), offsets, numbers, detail)
        if weights is not None:
            self._refuse(unusable(weights), offsets, numbers, f"its {WEIGHTS_KEY} {WEIGHTS_WANTED}.")
            weights = weights.astype(np.float32)
        if mask is None or (mask == 1).all():
            return Rows(input_ids, labels, offsets), starts, weights

        detail = "its attention_mask numbers several sequences. Pass the dataset through make_sft_dataset."
        self._refuse((mask != 0) & (mask != 1), offsets, numbers, detail)
        real = mask == 1
        self._refuse(~real & (labels != IGNORE) & (labels != input_ids), offsets, numbers, TRAINED_PADDING)
        opens = real.copy()
        opens[1:] &= ~real[:-1]
        row_starts = offsets[:-1][lengths > 0]
        opens[row_starts] = real[row_starts]
        self._refuse(opens, offsets, numbers, PADDING_INSIDE, allowed=1)
        lengths = sum_by_row(real, offsets)
        starts[lengths > 0] += np.flatnonzero(opens) - offsets[:-1][lengths > 0]
        return (
            Rows(input_ids[real], labels[real], offsets_of(lengths)),
            starts,
            None if weights is None else weights[real],
        )

    def _refuse(self, cells: np.ndarray, offsets: np.ndarray, numbers: np.ndarray, why: str, allowed: int = 0) -> None:
        if cells.any() and len(bad := numbers[sum_by_row(cells, offsets) > allowed]):
            raise error_for([Problem(Origin(self.name, row), "invalid", why) for row in sorted(bad.tolist())])

    def _index(
        self, group: int, numbers: np.ndarray, rows: Rows, starts: np.ndarray, weights: np.ndarray | None
    ) -> Examples:
        def origin_of(row: int) -> Origin:
            return Origin(self.name, int(numbers[row]))

        shifted = which_are_shifted(rows, origin_of, lambda: self.shifted)
        examples = import_rows(rows, shifted=shifted, origin_of=origin_of, weights=weights)
        if self.image_slots is not None:
            examples = replace(examples, images=self._images_of(numbers))
            self.image_slots[numbers] = examples.image_slots
        lasts = examples.offsets[1:] - 1
        if self._hides_last:
            examples = replace(examples, ids=examples.ids.copy())
            examples.ids[lasts[examples.weights[lasts] == 0]] = UNKNOWN_TOKEN
        groups, ends = np.full(len(numbers), group), starts + np.diff(rows.offsets)
        self._places[numbers] = np.column_stack([groups, starts, ends, shifted, examples.ids[lasts]])
        self.lengths[numbers], self.known_lengths[numbers] = examples.lengths, examples.known_lengths
        self.target_counts[numbers], self._digests[numbers] = examples.target_counts, digests_of(examples)
        return examples


def chosen_rows(dataset: "Dataset", among: np.ndarray | slice = slice(None)) -> np.ndarray | None:
    """The table's rows that `select`, `shuffle` or `filter` chose, since those leave the table itself as it is."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()[among].astype(np.int64)


def _is_list(kind: pa.DataType, of: Callable[[pa.DataType], bool]) -> bool:
    return (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and of(kind.value_type)


def _is_wide_float(kind: pa.DataType) -> bool:
    return kind in (pa.float32(), pa.float64())


def _split(batch: pa.RecordBatch) -> Iterator[_RowGroup]:
    """Cut a record batch into groups at row boundaries."""
    if WEIGHTS_KEY in batch.schema.names and batch[WEIGHTS_KEY].null_count:
        batch = _with_ones_for_null_weights(batch)
    if not _is_regular(batch):
        batch = _with_bad_rows_marked(batch)
    values, offsets = [column.flatten().to_numpy() for column in batch.columns], _offsets(batch.column(0))
    cuts = np.searchsorted(offsets[:-1], np.arange(0, offsets[-1] + 1, _GROUP_TOKENS))
    cuts = np.unique(np.append(cuts, len(batch)))
    for first, last in pairwise(cuts):
        own = {
            name: each[offsets[first] : offsets[last]] for name, each in zip(batch.schema.names, values, strict=True)
        }
        rows = Rows(own["input_ids"], own["labels"], offsets[first : last + 1] - offsets[first])
        yield _RowGroup(rows, own.get("attention_mask"), own.get(WEIGHTS_KEY))


def _with_ones_for_null_weights(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Give the weight 1 to unweighted rows, which get nulls when they are joined to weighted ones."""
    weights, offsets = batch[WEIGHTS_KEY], _offsets(batch.column(0))
    ones = (
        type(weights).from_arrays(offsets, pa.array(np.ones(offsets[-1]), weights.type.value_type)).cast(weights.type)
    )
    return pa.RecordBatch.from_arrays([*batch.columns[:-1], weights.fill_null(ones)], schema=batch.schema)


def _offsets(column: pa.Array) -> np.ndarray:
    offsets = column.offsets.to_numpy().astype(np.int64)
    return offsets - offsets[0]


def _is_regular(batch: pa.RecordBatch) -> bool:
    if any(column.null_count or column.flatten().null_count for column in batch.columns):
        return False
    first, *others = map(_offsets, batch.columns)
    return all(np.array_equal(first, other) for other in others)


def _with_bad_rows_marked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Replace ragged or null rows with an id that no check accepts: they are errors only if the dataset uses them."""
    rows = batch.to_pylist()
    for row in rows:
        if any(values is None or None in values for values in row.values()) or len(set(map(len, row.values()))) > 1:
            row.update(dict.fromkeys(row, (-1,)))
    return pa.RecordBatch.from_pylist(rows, schema=batch.schema)
