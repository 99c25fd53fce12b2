"""Examples as an Arrow table of public rows."""

import numpy as np
import pyarrow as pa

from nemo_sft.encoding.rows import IGNORE, PAD_KEY, to_rows
from nemo_sft.examples import Examples, offsets_of
from nemo_sft.options import Options

# List offsets are 32-bit, and padding can multiply a chunk's size.
_CELLS_PER_BATCH = 1 << 24


def rows_table(examples: Examples, options: Options, pad_id: int) -> pa.Table:
    input_ids, labels, offsets = to_rows(examples, shifted=options.shift_labels)
    width = options.seq_length if options.pad and options.seq_length else 0
    step = max(1, _CELLS_PER_BATCH // max(width, 1))
    batches = []
    for first in range(0, max(len(examples), 1), step):
        edges = offsets[first : first + step + 1]
        cells = slice(edges[0], edges[-1])
        batches.append(_batch(input_ids[cells], labels[cells], np.diff(edges), width, pad_id))
    return pa.Table.from_batches(batches)


def _batch(input_ids: np.ndarray, labels: np.ndarray, lengths: np.ndarray, width: int, pad_id: int) -> pa.RecordBatch:
    columns = {"input_ids": input_ids, "labels": labels, "attention_mask": np.ones(len(input_ids), np.int8)}
    pads = {"input_ids": pad_id, "labels": IGNORE, "attention_mask": 0}
    offsets = offsets_of(np.maximum(lengths, width))
    if width:
        runs = np.column_stack([lengths, np.diff(offsets) - lengths]).ravel()
        real = np.repeat(np.tile([True, False], len(lengths)), runs)
        for name, values in columns.items():
            columns[name] = np.full(len(real), pads[name], values.dtype)
            columns[name][real] = values
    edges = _arrow(offsets.astype(np.int32))
    arrays = {name: pa.ListArray.from_arrays(edges, _arrow(values)) for name, values in columns.items()}
    pad_columns = [_arrow(np.full(len(lengths), value, np.int64)) for value in pads.values()]
    return pa.record_batch([*arrays.values(), pa.StructArray.from_arrays(pad_columns, list(pads))], [*arrays, PAD_KEY])


def _arrow(values: np.ndarray) -> pa.Array:
    """`pa.array` would import pandas, which costs each worker a third of a second."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])
