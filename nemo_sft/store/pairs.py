"""Stored examples as preference pairs: their public rows, and the way back from those to the index."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.examples import Examples
from nemo_sft.core.origins import Origins
from nemo_sft.core.pairs import ID_KEYS, SIDE_MASK_KEYS
from nemo_sft.encoding.pairs import prompt_length
from nemo_sft.packing.units import Units
from nemo_sft.pipeline.report import Report
from nemo_sft.store.public_rows import RowFormat, arrow_array
from nemo_sft.store.stored import StoredTable
from nemo_sft.store.tables import ExampleTable, Relabelled

if TYPE_CHECKING:
    from datasets import Dataset


class PairFormat(RowFormat):
    """A row for every two examples: the prompt, and what follows it in each."""

    __slots__ = ()

    @staticmethod
    def for_report(report: Report) -> "PairFormat":
        return (_MaskedPairFormat if _has_masks(report) else PairFormat)(False, 0, 0)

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


def _has_masks(report: Report) -> bool:
    return "masked_side" in report.notes


def _lists(rows: list[np.ndarray]) -> pa.Array:
    offsets = offsets_of(list(map(len, rows))).astype(np.int32)
    return pa.ListArray.from_arrays(arrow_array(offsets), arrow_array(np.concatenate(rows)))


class PairTable(Relabelled):
    """A table whose examples 2i and 2i + 1 are one unit."""

    def __init__(self, table: ExampleTable) -> None:
        super().__init__(table, _unchanged)

    @property
    def units(self) -> Units:
        return Units.pairs(len(self))


def _unchanged(origins: Origins) -> Origins:
    return origins


def indexed_pairs(dataset: "Dataset") -> ExampleTable | None:
    """The examples of a dataset of pairs, if its rows are still those of the cache."""
    from nemo_sft.store.dataset_view import shown_examples

    if dataset.format["type"] == "custom" or (table := shown_examples(dataset, per_row=2)) is None:
        return None
    masked = any(isinstance(each, StoredTable) and _has_masks(each.report) for each in table.holders())
    # A mask that was added since would not be in the index.
    return table if masked or set(SIDE_MASK_KEYS).isdisjoint(dataset.column_names) else None
