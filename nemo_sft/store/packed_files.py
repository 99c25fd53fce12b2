"""Megatron-Bridge's packed Parquet files. `make_sft_dataset` reads them back."""

import os
import uuid
from collections import Counter
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from nemo_sft.core.arrays import offsets_of, round_up
from nemo_sft.core.errors import OptionError, Origin
from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import IGNORE, next_labels, to_rows
from nemo_sft.core.options import local_path, require_choice, require_count
from nemo_sft.packing.packer import plan_packs, require_fit
from nemo_sft.store.dataset_view import table_of
from nemo_sft.store.description import require_weights
from nemo_sft.store.tables import ExampleTable
from nemo_sft.tokenization.loading import LoadedTokenizer, TokenizerLike, load_tokenizer, special_id

_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.int8()), "seq_start_id": pa.list_(pa.int32())}
)
# Bridge reads only its own columns. This one lets make_sft_dataset tell padding from tokens by position.
_ALIGNED_SCHEMA = _SCHEMA.append(pa.field("seq_lens", pa.list_(pa.int32())))
_ROW_GROUP_TOKENS = 1 << 21
_SAMPLED_FOR_EOS = 1000


def write_packed_parquet(
    dataset: Dataset,
    path: str | os.PathLike,
    seq_length: int,
    *,
    mask_alignment: Literal["shifted", "aligned"] = "shifted",
    seed: int = 0,
    pad_to_multiple_of: int | None = None,
    tokenizer: TokenizerLike | None = None,
) -> int:
    """Pack a prepared dataset into one Parquet file, a pack a row, and return the number of packs.

    Megatron-Bridge drops one token of each sequence on reading, and `seq_length` is counted after that. It expects
    `loss_mask` already shifted; older NeMo readers expect `mask_alignment="aligned"`.

    `pad_to_multiple_of` is Bridge's `pad_seq_to_mult`. Bridge knows the padding by its being EOS, which is taken from
    `tokenizer`; without one, the padding is the token that most examples end their loss on.

    >>> write_packed_parquet(make_sft_dataset("train.jsonl", tokenizer, limit=2), "packs.parquet", seq_length=512)
    1
    """
    path = local_path("path", path)
    seq_length = require_count("seq_length", seq_length)
    require_choice("mask_alignment", mask_alignment, ("shifted", "aligned"))
    multiple = 1 if pad_to_multiple_of is None else require_count("pad_to_multiple_of", pad_to_multiple_of)
    if seq_length % multiple:
        raise OptionError(f"seq_length={seq_length} must be a multiple of pad_to_multiple_of={multiple}.")
    if not isinstance(dataset, Dataset):
        raise OptionError(f"Expected a datasets.Dataset, as make_sft_dataset returns, not a {type(dataset).__name__}.")
    require_weights(dataset, dataset.column_names)
    table = table_of(dataset, keep_last=True)
    if table.image_slots is not None:
        raise OptionError("These rows have images, and a packed file holds only tokens. Train on the dataset itself.")
    if table.weight_sums is not None:
        raise OptionError(
            "These rows have loss weights, and a packed file's loss_mask holds only 0 and 1. Train on the dataset "
            'with layout="megatron", whose batches hold them, or use only the weights 0 and 1.'
        )
    slots = round_up(table.known_lengths - 1, multiple)
    pad_id = 0 if multiple == 1 else _eos_id(table, None if tokenizer is None else load_tokenizer(tokenizer))
    require_fit(slots, seq_length, lambda row: Origin("dataset", row))
    members, offsets = plan_packs(slots, seq_length, np.random.default_rng(require_count("seed", seed, 0)))

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    step = max(_ROW_GROUP_TOKENS // seq_length, 1)
    schema = _SCHEMA if multiple == 1 else _ALIGNED_SCHEMA
    try:
        with pq.ParquetWriter(draft, schema) as writer:
            for first in range(0, len(offsets) - 1, step):
                group = offsets[first : first + step + 1]
                examples = table.take(members[group[0] : group[-1]])
                columns = _columns(examples, group - group[0], mask_alignment == "shifted", multiple, pad_id)
                writer.write_table(pa.Table.from_pydict(columns, schema))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return len(offsets) - 1


def _eos_id(table: ExampleTable, tokenizer: LoadedTokenizer | None) -> int:
    if tokenizer is None:
        sample = table.take(np.arange(0, len(table), -(-len(table) // _SAMPLED_FOR_EOS)))
        return Counter(int(ids[weights > 0][-1]) for ids, weights, _ in sample).most_common(1)[0][0]
    if (eos_id := special_id(tokenizer, "eos")) is None:
        raise OptionError(f"Bridge pads with EOS, and this {type(tokenizer).__name__} has none. Set its `eos_token`.")
    return eos_id


def _columns(examples: Examples, pack_offsets: np.ndarray, shifted: bool, multiple: int, pad_id: int) -> dict[str, Any]:
    input_ids, labels, offsets = to_rows(examples, shifted=False)
    loss_mask = ((next_labels(labels) if shifted else labels) != IGNORE).astype(np.int8)
    lengths = np.diff(offsets)
    # What is left after Bridge drops a token must be the multiple.
    stored = round_up(lengths - 1, multiple) + 1
    gaps, offsets = np.repeat(offsets[1:], stored - lengths), offsets_of(stored)
    token_offsets = offsets[pack_offsets]
    starts = offsets[:-1] - np.repeat(token_offsets[:-1], np.diff(pack_offsets))
    return {
        "input_ids": pa.ListArray.from_arrays(token_offsets, np.insert(input_ids, gaps, pad_id)),
        "loss_mask": pa.ListArray.from_arrays(token_offsets, np.insert(loss_mask, gaps, 0)),
        "seq_start_id": pa.ListArray.from_arrays(pack_offsets, starts.astype(np.int32)),
        "seq_lens": pa.ListArray.from_arrays(pack_offsets, lengths.astype(np.int32)),
    }
