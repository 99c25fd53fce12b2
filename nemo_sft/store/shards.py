"""A shard: some examples with their index and kept columns, as one Arrow record batch."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nemo_sft.core.examples import Examples
from nemo_sft.store.index import COLUMNS, Index
from nemo_sft.store.public_rows import arrow_array
from nemo_sft.store.sealed import mapped

_KEPT = "kept."


def shard_name(number: int) -> str:
    return f"{number:06d}.arrow"


class Shard(NamedTuple):
    examples: Examples
    example_index: Index
    kept_columns: pa.Table | None

    def to_table(self) -> pa.Table:
        ids, weights, offsets = self.examples.ids, self.examples.weights, arrow_array(self.examples.offsets)
        # Arrow would pack bools into bits, which cannot be sliced in place.
        tokens = {"ids": ids, "weights": weights.view(np.uint8) if weights.dtype == bool else weights}
        columns = {name: pa.LargeListArray.from_arrays(offsets, arrow_array(values)) for name, values in tokens.items()}
        columns |= {name: arrow_array(values) for name, values in self.example_index.items()}
        if (kept := self.kept_columns) is not None:
            columns |= {_KEPT + name: kept[name].combine_chunks() for name in kept.column_names}
        return pa.Table.from_batches([pa.RecordBatch.from_arrays(list(columns.values()), list(columns))])

    @classmethod
    def read(cls, path: Path) -> "Shard":
        """As views of the mapped file."""
        batch = pa.ipc.open_stream(mapped(path)).read_next_batch()
        ids, weights = batch["ids"], batch["weights"].values
        examples = Examples(
            _view(ids.values, "<i4"),
            _view(weights, "?" if weights.type == pa.uint8() else "<f4"),
            _view(ids.offsets, "<i8"),
        )
        kept = {name.removeprefix(_KEPT): batch[name] for name in batch.schema.names if name.startswith(_KEPT)}
        index = {name: _view(batch[name], kind) for name, kind in COLUMNS.items()}
        return cls(examples, index, pa.table(kept) if kept else None)


def _view(values: pa.Array, kind: str) -> np.ndarray:
    return np.frombuffer(values.buffers()[1], kind, len(values))
