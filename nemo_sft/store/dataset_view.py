"""Stored examples as a `datasets.Dataset` of public rows, and the way back from such a Dataset to its index."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo
from datasets.table import ConcatenationTable, MemoryMappedTable
from loky import cpu_count

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.labels import WEIGHTS_KEY
from nemo_sft.pipeline.kept_columns import require_filled
from nemo_sft.store.build import write_rows
from nemo_sft.store.cache import cache_key
from nemo_sft.store.imported import ImportedTable, chosen_rows
from nemo_sft.store.index import digests_of
from nemo_sft.store.prepared_dataset import PreparedDataset
from nemo_sft.store.public_rows import RowFormat
from nemo_sft.store.sealed import Seal
from nemo_sft.store.stored import StoredTable
from nemo_sft.store.tables import ExampleTable, Selection, joined

# What `datasets` may have done to a file's table without changing any value that is left in it.
_HARMLESS_REPLAYS = {"slice", "replace_schema_metadata", "drop", "remove_column", "select"}


class _Shown(tuple):
    """A replay that changes nothing, and knows which examples its file's rows show.

    `datasets` hands a table's replays on to every table that it derives from it, and pickles them with it.
    """

    table: StoredTable
    first: int
    # The columns without which the rows would show other examples.
    columns: set[str]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Shown":
        return self


class HeldRows(NamedTuple):
    """Consecutive rows of a Dataset's table: a stored table's rows from `first` on, or rows from elsewhere."""

    table: StoredTable | None
    first: int
    rows: int


def open_dataset(table: StoredTable, rows: RowFormat, source: object, records: Sequence[str] = ()) -> Dataset:
    """`source` is what the user gave to be prepared. `records` are lines for the description, after the report."""
    rows = rows._replace(weighted=table.weight_sums is not None)
    entry, shards = table.entry, np.flatnonzero(np.diff(table.shard_starts)).tolist()
    if entry.listing(rows.name) is None:
        with entry.locked():
            if entry.listing(rows.name) is None:
                entry.write_listing(rows.name, _write_missing_rows(table, rows, shards))
    blocks = []
    for number in shards:
        first, end = (table.shard_starts[number : number + 2] // rows.examples_per_row).tolist()
        shown = _Shown(("slice", (0, end - first), {}))
        shown.table, shown.first = table, first
        shown.columns = set(rows.token_columns)
        blocks.append([MemoryMappedTable.from_file(str(entry.path / rows.file_name(number)), [shown])])
    preparation = cache_key(entry.key, rows.name, ascii(table.names))
    info = DatasetInfo(description="\n".join([table.report.to_json(preparation), *records]))
    dataset = Dataset(ConcatenationTable.from_blocks(blocks), info=info, fingerprint=cache_key(entry.key, rows.name))
    return PreparedDataset.adopt(dataset, _source_rows(table, rows.examples_per_row, source))


def _source_rows(table: StoredTable, per_row: int, source: object) -> np.ndarray | None:
    """As `PreparedDataset.source_rows`. The rows of a source that was prepared itself go back to its own source's."""
    earlier = source.source_rows() if isinstance(source, PreparedDataset) else None
    if earlier is None and len(table) == table.report.rows_kept * per_row:
        return None
    places = table.origins_of(np.arange(0, len(table), per_row)).places
    return np.append(0, np.diff(places, axis=0).any(axis=1).cumsum()) if earlier is None else earlier[places[:, 1]]


def _write_missing_rows(table: StoredTable, rows: RowFormat, shards: list[int]) -> dict[str, Seal]:
    kept_types = _kept_types(table, shards)

    def sealed(number: int) -> Seal:
        name = rows.file_name(number)
        record = table.entry.read_record(name)
        if record and (seal := table.entry.intact(name, Seal(*record["seal"]))):
            return seal
        examples, index, kept = table.shard(number)
        if (digests_of(examples) != index["digest"]).any():
            raise table.damaged(number)
        return write_rows(table.entry, name, rows.table(examples, None if kept is None else kept.cast(kept_types)))

    with ThreadPoolExecutor(cpu_count()) as threads:
        return dict(zip(map(rows.file_name, shards), threads.map(sealed, shards), strict=True))


def _kept_types(table: StoredTable, shards: list[int]) -> pa.Schema | None:
    """Each shard found its own, and one may have seen only nulls, or only whole numbers."""
    schema = None
    for number in shards:
        if (kept := table.shard(number).kept_columns) is None:
            return None
        try:
            schema = pa.unify_schemas([schema or kept.schema, kept.schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise SFTDataError(
                f"From {table.origins_of(table.shard_starts[[number]])[0]} on, a column of keep_columns has another "
                f"type than above ({error}). Give it one type in every row, such as text, or leave it out."
            ) from None
    if schema is not None:
        require_filled(schema.names, [each.name for each in schema if each.type != pa.null()], table.names[0])
    return schema


def table_of(dataset: Dataset, name: str = "dataset", *, keep_last: bool = False) -> ExampleTable:
    """From the index, if the rows are still those of the cache. Otherwise every row is read and checked.

    `keep_last` is for a format that gives an untrained last token a cell.
    """
    return indexed_table(dataset, keep_last=keep_last) or ImportedTable(dataset, name=name, keep_last=keep_last)


def indexed_table(dataset: Dataset, *, keep_last: bool = False) -> ExampleTable | None:
    return shown_examples(dataset, keep_last=keep_last) if ImportedTable.accepts(dataset) else None


def shown_examples(dataset: Dataset, per_row: int = 1, *, keep_last: bool = False) -> ExampleTable | None:
    """None unless every row is one of the cache's, each of which shows `per_row` examples."""
    runs = list(runs_of(dataset))
    tables = list(dict.fromkeys(run.table for run in runs if run.table is not None))
    if not len(dataset) or any(run.table is None for run in runs):
        return None
    whole = joined([table.with_last_tokens() if keep_last else table for table in tables])
    starts = dict(zip(tables, offsets_of([len(table) // per_row for table in tables]).tolist(), strict=False))
    firsts = np.array([starts[run.table] + run.first for run in runs if run.table is not None])
    sizes = np.array([run.rows for run in runs])
    jumps = firsts - offsets_of(sizes)[:-1]
    chosen = chosen_rows(dataset)
    if chosen is None and not jumps.any() and len(dataset) * per_row == len(whole):
        return whole
    rows = np.repeat(jumps, sizes) + np.arange(sizes.sum())
    rows = rows if chosen is None else rows[chosen]
    return Selection(whole, (rows[:, None] * per_row + np.arange(per_row)).ravel())


def runs_of(dataset: Dataset) -> Iterator[HeldRows]:
    for side_by_side in getattr(dataset.data, "blocks", [[dataset.data]]):
        # `add_column` puts a second table beside ours.
        block = next((each for each in side_by_side if "input_ids" in each.column_names), side_by_side[0])
        shown, *replays = getattr(block, "replays", None) or [("", (), {})]
        unchanged = all(replay[0] in _HARMLESS_REPLAYS for replay in replays)
        unchanged &= not any(WEIGHTS_KEY in each.column_names for each in side_by_side if each is not block)
        if isinstance(shown, _Shown) and unchanged and shown.columns.issubset(block.column_names):
            skipped = sum(arguments[0] for action, arguments, _ in replays if action == "slice")
            yield HeldRows(shown.table, shown.first + skipped, len(block))
        elif len(block):
            yield HeldRows(None, 0, len(block))
