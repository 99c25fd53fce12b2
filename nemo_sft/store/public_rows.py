"""Examples as an Arrow table of public rows."""

import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import IGNORE, PAD_KEY, WEIGHTS_KEY, label_weights, to_rows
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.store.applied_scaling import description_of

# List offsets are 32-bit, and padding can multiply a chunk's size.
_CELLS_PER_BATCH = 1 << 24
_RECORD_KEY, _RECORD_VERSION = "nemo_sft_rows", 1


def shift_record(shift_labels: bool | None) -> str:
    """A line for a dataset's description."""
    return json.dumps({_RECORD_KEY: _RECORD_VERSION, "shift_labels": shift_labels})


def recorded_shifts(*datasets: object) -> set[bool | None]:
    """The `shift_labels` of each preparation whose rows they hold. Releases before 0.3.0 did not record it."""
    lines = (line for dataset in datasets for line in description_of(dataset).split("\n"))
    return {json.loads(line)["shift_labels"] for line in lines if line.startswith(f'{{"{_RECORD_KEY}"')}


class RowFormat(NamedTuple):
    shifted: bool
    # The length that rows are padded to; 0 for none.
    width: int
    pad_id: int
    # Whether rows have a column of weights. If one row of a dataset needs it, all have it.
    weighted: bool = False

    @classmethod
    def of(cls, pipeline: Pipeline) -> "RowFormat":
        options = pipeline.options
        width = options.seq_length if options.pad and options.seq_length else 0
        return cls(bool(options.shift_labels), width, pipeline.tokenizer.vocabulary.pad_id)

    @property
    def name(self) -> str:
        return ("shifted" if self.shifted else "aligned") + "-padded" * bool(self.width) + "-weighted" * self.weighted

    @property
    def examples_per_row(self) -> int:
        return 1

    @property
    def token_columns(self) -> tuple[str, ...]:
        """Those without which the rows would show other examples."""
        return ("input_ids", "labels", *["attention_mask"] * bool(self.width), *[WEIGHTS_KEY] * self.weighted)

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
    """`pa.array` would import pandas, which costs each worker a third of a second."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])
