"""Megatron-Bridge's packed Parquet files. `make_sft_dataset` reads them back."""

import os
import uuid
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from nemo_sft.batching.table import ExampleTable
from nemo_sft.encoding.rows import IGNORE, next_labels, to_rows
from nemo_sft.errors import OptionError, Origin
from nemo_sft.examples import Examples
from nemo_sft.options import require_choice, require_count
from nemo_sft.packing.packer import plan_packs, require_fit

_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.int8()), "seq_start_id": pa.list_(pa.int32())}
)
_ROW_GROUP_TOKENS = 1 << 21


def write_packed_parquet(
    dataset: Dataset,
    path: str | os.PathLike,
    seq_length: int,
    *,
    mask_alignment: Literal["shifted", "aligned"] = "shifted",
    seed: int = 0,
) -> int:
    """Pack a prepared dataset into one Parquet file, a pack a row, and return the number of packs.

    Megatron-Bridge drops one token of each sequence on reading, and `seq_length` is counted after that. It expects
    `loss_mask` already shifted; older NeMo readers expect `mask_alignment="aligned"`.
    """
    seq_length = require_count("seq_length", seq_length)
    require_choice("mask_alignment", mask_alignment, ("shifted", "aligned"))
    if not isinstance(dataset, Dataset):
        raise OptionError(f"Expected a datasets.Dataset, as make_sft_dataset returns, not a {type(dataset).__name__}.")
    table = ExampleTable(dataset)
    slots = table.known_lengths - 1
    require_fit(slots, seq_length, lambda row: Origin(table.name, row))
    members, offsets = plan_packs(slots, seq_length, np.random.default_rng(require_count("seed", seed, 0)))

    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    step = max(_ROW_GROUP_TOKENS // seq_length, 1)
    try:
        with pq.ParquetWriter(draft, _SCHEMA) as writer:
            for first in range(0, len(offsets) - 1, step):
                group = offsets[first : first + step + 1]
                examples = table.take(members[group[0] : group[-1]])
                writer.write_table(_packs_table(examples, group - group[0], mask_alignment == "shifted"))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return len(offsets) - 1


def _packs_table(examples: Examples, pack_offsets: np.ndarray, shifted: bool) -> pa.Table:
    input_ids, labels, offsets = to_rows(examples, shifted=False)
    loss_mask = (next_labels(labels) if shifted else labels) != IGNORE
    token_offsets = offsets[pack_offsets]
    starts = offsets[:-1] - np.repeat(token_offsets[:-1], np.diff(pack_offsets))
    columns = [
        pa.ListArray.from_arrays(token_offsets, input_ids),
        pa.ListArray.from_arrays(token_offsets, loss_mask.astype(np.int8)),
        pa.ListArray.from_arrays(pack_offsets, starts.astype(np.int32)),
    ]
    return pa.Table.from_arrays(columns, schema=_SCHEMA)
