"""A stream of examples as an IterableDataset of public rows."""

import warnings
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from nemo_sft.core.labels import WEIGHTS_KEY, LabelsWithWeights
from nemo_sft.pipeline.stream import Stream
from nemo_sft.store.guard import guard_rows
from nemo_sft.store.public_rows import RowFormat, shift_record

if TYPE_CHECKING:
    from datasets import IterableDataset

# Datasets derived by `map`, `take` and the like do not inherit it, and so are read as the rows that they yield.
_STREAM_ATTRIBUTE = "_nemo_sft_stream"


def stream_dataset(stream: Stream) -> "IterableDataset":
    """Public rows in the source's order. The trainers find the stream behind them with `stream_of`."""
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
    """Rows have weights from the first chunk that needs them."""
    row_format = RowFormat.of(stream.pipeline)._replace(weighted=stream.pipeline.options.reweighs)
    for examples, _, columns in stream.watched(stream.encode()):
        if examples.weights.dtype != bool:
            row_format = row_format._replace(weighted=True)
        if len(examples):
            yield row_format.table(examples, columns)
