"""The rows that the factories return: their formats for SFT, prompts and preference pairs, and streams of them."""

import warnings
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import (
    ID_KEYS,
    IGNORE,
    PAD_KEY,
    SIDE_MASK_KEYS,
    WEIGHTS_KEY,
    LabelsWithWeights,
    label_weights,
    to_rows,
)
from nemo_sft.encoding.tasks.pairs import prompt_length
from nemo_sft.images.stored import IMAGES_KEY, to_column
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.stream import Stream
from nemo_sft.store.description import shift_record
from nemo_sft.store.guard import guard_rows

if TYPE_CHECKING:
    pass

if TYPE_CHECKING:
    from datasets import IterableDataset

# List offsets are 32-bit, and padding can multiply a chunk's size.
_CELLS_PER_BATCH = 1 << 24
# Datasets derived by `map`, `take` and the like do not inherit it, and so are read as the rows that they yield.
_STREAM_ATTRIBUTE = "_nemo_sft_stream"


class RowFormat(NamedTuple):
    """SFT rows: `input_ids`, `labels`, `attention_mask`, any weights, and NeMo's column of pad values."""

    shifted: bool
    # The length that rows are padded to; 0 for none.
    width: int
    pad_id: int
    # Whether rows have a column of weights. If one row of a dataset needs it, all have it.
    weighted: bool = False
    # The same for a column of images.
    has_images: bool = False

    @classmethod
    def of(cls, pipeline: Pipeline) -> "RowFormat":
        options = pipeline.options
        width = options.seq_length if options.pad and options.seq_length else 0
        return cls(bool(options.shift_labels), width, pipeline.tokenizer.vocabulary.pad_id)

    @property
    def name(self) -> str:
        traits = "-padded" * bool(self.width) + "-weighted" * self.weighted + "-images" * self.has_images
        return ("shifted" if self.shifted else "aligned") + traits

    @property
    def examples_per_row(self) -> int:
        return 1

    @property
    def token_columns(self) -> tuple[str, ...]:
        """The columns that must all be present for a row to be the cache's example."""
        optional = {"attention_mask": self.width, WEIGHTS_KEY: self.weighted, IMAGES_KEY: self.has_images}
        return ("input_ids", "labels", *filter(optional.get, optional))

    def file_name(self, shard: int) -> str:
        return f"{shard:06d}.{self.name}.arrow"

    def table(self, examples: Examples, kept_columns: pa.Table | None = None) -> pa.Table:
        input_ids, labels, offsets = to_rows(examples, shifted=self.shifted)
        columns = {"input_ids": input_ids, "labels": labels, "attention_mask": np.ones(len(input_ids), np.int8)}
        if self.weighted:
            columns[WEIGHTS_KEY] = label_weights(examples, labels)
        step = max(1, _CELLS_PER_BATCH // max(self.width, 1))
        batches = []
        for first in range(0, max(len(examples), 1), step):
            edges = offsets[first : first + step + 1]
            own = {name: values[edges[0] : edges[-1]] for name, values in columns.items()}
            batches.append(_batch(own, np.diff(edges), self.width, self.pad_id))
        table = pa.Table.from_batches(batches)
        if self.has_images:
            table = table.append_column(IMAGES_KEY, to_column(examples.images or [()] * len(examples)))
        if kept_columns is None:
            return table
        return pa.table(table.columns + kept_columns.columns, table.column_names + kept_columns.column_names)


def _batch(columns: dict[str, np.ndarray], lengths: np.ndarray, width: int, pad_id: int) -> pa.RecordBatch:
    pads = {"input_ids": pad_id, "labels": IGNORE, "attention_mask": 0}
    offsets = offsets_of(np.maximum(lengths, width))
    if width:
        runs = np.column_stack([lengths, np.diff(offsets) - lengths]).ravel()
        real = np.repeat(np.tile([True, False], len(lengths)), runs)
        for name, values in columns.items():
            columns[name] = np.full(len(real), pads.get(name, 0), values.dtype)
            columns[name][real] = values
    edges = arrow_array(offsets.astype(np.int32))
    arrays = {name: pa.ListArray.from_arrays(edges, arrow_array(values)) for name, values in columns.items()}
    pad_columns = [arrow_array(np.full(len(lengths), value, np.int64)) for value in pads.values()]
    return pa.record_batch([*arrays.values(), pa.StructArray.from_arrays(pad_columns, list(pads))], [*arrays, PAD_KEY])


def arrow_array(values: np.ndarray) -> pa.Array:
    """An Arrow view of an array. `pa.array` would import pandas, which costs each worker a third of a second."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


class PromptFormat(RowFormat):
    """Prompts for generation: every token, with no labels and no padding."""

    __slots__ = ()

    @classmethod
    def of(cls, pipeline: Pipeline) -> "PromptFormat":
        return cls(False, 0, pipeline.tokenizer.vocabulary.pad_id)

    @property
    def name(self) -> str:
        return "prompts" + "-images" * self.has_images

    def table(self, examples: Examples, kept_columns: pa.Table | None = None) -> pa.Table:
        return super().table(examples, kept_columns).drop_columns(["labels", PAD_KEY])


class PairFormat(RowFormat):
    """Preference pairs: one row for two examples, with their common prompt and what follows it in each."""

    __slots__ = ()

    @staticmethod
    def for_report(report: Report) -> "PairFormat":
        return (_MaskedPairFormat if has_side_masks(report) else PairFormat)(False, 0, 0)

    @property
    def name(self) -> str:
        return "pairs"

    @property
    def examples_per_row(self) -> int:
        return 2

    @property
    def token_columns(self) -> tuple[str, ...]:
        return ID_KEYS

    def table(self, examples: Examples, kept_columns: pa.Table | None = None) -> pa.Table:
        sides = [[examples[index] for index in range(side, len(examples), 2)] for side in (0, 1)]
        prompts = list(map(prompt_length, *sides))
        own = [list(zip(side, prompts, strict=True)) for side in sides]
        parts = [[example.ids[:start] for example, start in own[0]]]
        parts += [[example.ids[start:] for example, start in side] for side in own]
        if len(self.token_columns) > len(parts):
            parts += [[example.trained[start:].view(np.int8) for example, start in side] for side in own]
        columns = dict(zip(self.token_columns, map(_lists, parts), strict=True))
        if kept_columns is not None:
            kept = kept_columns.take(np.arange(0, len(examples), 2))
            columns |= zip(kept.column_names, kept.columns, strict=True)
        return pa.table(columns)


class _MaskedPairFormat(PairFormat):
    __slots__ = ()

    @property
    def token_columns(self) -> tuple[str, ...]:
        return (*ID_KEYS, *SIDE_MASK_KEYS)


def has_side_masks(report: Report) -> bool:
    return "masked_side" in report.notes


def _lists(rows: list[np.ndarray]) -> pa.Array:
    offsets = offsets_of(list(map(len, rows))).astype(np.int32)
    return pa.ListArray.from_arrays(arrow_array(offsets), arrow_array(np.concatenate(rows)))


def stream_dataset(stream: Stream) -> "IterableDataset":
    """A stream's public rows, in the source's order. The trainers find the stream again with `stream_of`."""
    from datasets import DatasetInfo, IterableDataset
    from datasets.iterable_dataset import ExamplesIterable

    # `IterableDataset.from_generator` would create a cache folder and hash the whole tokenizer.
    rows = ExamplesIterable(_public_rows, {"stream": stream})
    records = [stream.pipeline.serving_needs.to_line(), shift_record(stream.pipeline.options.shift_labels)]
    dataset = IterableDataset(rows, DatasetInfo(description="\n".join(records)))
    setattr(dataset, _STREAM_ATTRIBUTE, stream)
    return dataset


def stream_of(dataset: object) -> Stream | None:
    return getattr(dataset, _STREAM_ATTRIBUTE, None)


def _public_rows(stream: Stream) -> Iterator[tuple[int, dict[str, Any]]]:
    tables: Iterator = _tables(stream)
    first = next(tables)
    for name in stream.pipeline.options.keep_columns or ():
        if first[name].null_count == len(first):
            warnings.warn(
                f"keep_columns names {name!r}, but the stream's first rows have no value there.", stacklevel=2
            )
    for number, row in enumerate(row for table in chain([first], tables) for row in _guarded_rows(stream, table)):
        if WEIGHTS_KEY in row:
            row["labels"] = LabelsWithWeights(row["labels"])
        yield number, row


def _guarded_rows(stream: Stream, table: pa.Table) -> Iterator[dict[str, Any]]:
    key = repr((stream.pipeline.options.shift_labels, table.column_names))
    guard_rows(key, lambda: table.slice(0, 1).to_pylist()[0])
    return (row for rows in table.to_batches(256) for row in rows.to_pylist())


def _tables(stream: Stream) -> Iterator[pa.Table]:
    """A table of rows for each chunk. Rows have weights, or images, from the first chunk that needs them."""
    row_format = RowFormat.of(stream.pipeline)._replace(weighted=stream.pipeline.options.reweighs)
    for examples, _, columns in stream.watched(stream.encode()):
        if examples.weights.dtype != bool:
            row_format = row_format._replace(weighted=True)
        if examples.images:
            row_format = row_format._replace(has_images=True)
        if len(examples):
            yield row_format.table(examples, columns)
