"""Stored examples as the `datasets.Dataset` that the factories return, and the way back from it to the index.

The way back survives `select`, `shuffle` and `concatenate_datasets`, so training on such a dataset reads no token in
advance.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, DatasetInfo, Features
from datasets.table import ConcatenationTable, MemoryMappedTable
from loky import cpu_count

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.labels import PROMPT_KEY, SIDE_MASK_KEYS, WEIGHTS_KEY
from nemo_sft.images.stored import IMAGES_KEY, IMAGES_LINE, column_feature
from nemo_sft.pipeline.kept_columns import require_filled
from nemo_sft.pipeline.report import Report
from nemo_sft.store.build import write_rows
from nemo_sft.store.cache import Checksum, cache_key
from nemo_sft.store.description import (
    description_of,
    only_scaling_lines,
    recorded_shifts,
    require_weights,
    without_scaling_lines,
)
from nemo_sft.store.guard import Row, guard_rows
from nemo_sft.store.imported import ImportedTable, chosen_rows
from nemo_sft.store.public_rows import RowFormat, has_side_masks
from nemo_sft.store.stored import StoredTable, digests_of
from nemo_sft.store.tables import ExampleTable, TableSubset, joined

_UNKNOWN_ROW = -1
# What `datasets` may have done to a file's table without changing any value that is left in it.
_HARMLESS_REPLAYS = {"slice", "replace_schema_metadata", "drop", "remove_column", "select"}
_READ_EACH = "Call read_report on each prepared dataset before joining them, or train on a Mixture of them."


def _keeping_order(method: Callable) -> Callable:
    """Wrap a Dataset method that writes a new table, so that the result still knows its source rows."""

    @wraps(method)
    def derive(self: "PreparedDataset", *args: Any, **kwargs: Any) -> "PreparedDataset":
        result, stored = method(self, *args, **kwargs), None
        if (groups := self.source_rows()) is not None:
            stored = np.full(result.data.num_rows, _UNKNOWN_ROW)
            if result.num_rows == self.num_rows:
                stored[slice(None) if (chosen := chosen_rows(result)) is None else chosen] = groups
        return result if result is self else PreparedDataset.adopt(result, stored)

    return derive


class PreparedDataset(Dataset):
    """The factories' Dataset. It shows its rows to the guard, and knows which come from one source row.

    `datasets` makes plain Datasets of a subclass's rows, so each of its ways to do that is overridden.
    """

    # A number for the source row of each row of the Arrow table; None if no two share one.
    _stored_source_rows: np.ndarray | None = None

    @classmethod
    def adopt(cls, dataset: Any, stored_source_rows: np.ndarray | None) -> "PreparedDataset":
        dataset.__class__, dataset._stored_source_rows = cls, stored_source_rows
        return dataset

    def source_rows(self) -> np.ndarray | None:
        """For each row, a number that all examples of its source row share; None if no row gave several."""
        stored = self._stored_source_rows
        return stored if stored is None or (chosen := chosen_rows(self)) is None else stored[chosen]

    map, repeat = _keeping_order(Dataset.map), _keeping_order(Dataset.repeat)
    add_column, add_item = _keeping_order(Dataset.add_column), _keeping_order(Dataset.add_item)

    def _new_dataset_with_indices(self, *args: Any, **kwargs: Any) -> "PreparedDataset":
        return self.adopt(super()._new_dataset_with_indices(*args, **kwargs), self._stored_source_rows)

    def _select_contiguous(self, start: int, length: int, **kwargs: Any) -> "PreparedDataset":
        result, stored = super()._select_contiguous(start, length, **kwargs), self._stored_source_rows
        if stored is not None and result._indices is None:
            stored = stored[start : start + length]
        return self.adopt(result, stored)

    def train_test_split(
        self,
        test_size: float | None = None,
        train_size: float | None = None,
        shuffle: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> DatasetDict:
        """As in `datasets`, but the examples of one source row stay on one side.

        Sizes count examples. The test side takes whole source rows until it has as many as were asked for.
        """
        groups = self.source_rows()
        if groups is not None and _UNKNOWN_ROW in groups:
            raise SFTDataError(
                "Some source rows of this dataset gave several examples, which must stay on one side, but rows were "
                "added or removed in a way that hides which. Call train_test_split before the map, repeat or add_item."
            )
        if groups is None or len(firsts := np.sort(np.unique(groups, return_index=True)[1])) == len(groups):
            return super().train_test_split(test_size, train_size, shuffle, *args, **kwargs)
        if len(firsts) == 1:
            raise SFTDataError("All these examples are of one source row, which must stay on one side. Add more rows.")

        wanted = super().train_test_split(test_size, train_size, shuffle=False).num_rows
        placing = {
            side: {name: kwargs.pop(f"{side}_{name}", None) for name in ("indices_cache_file_name", "new_fingerprint")}
            for side in wanted
        }
        # `datasets` orders the source rows, so that its seed, generator and strata mean what they always do.
        count = min(-(-len(firsts) * wanted["test"] // len(groups)), len(firsts) - 1)
        ordered = Dataset.train_test_split(self.select(firsts), count, None, shuffle, *args, **kwargs)
        first, second = ("test", "train") if shuffle else ("train", "test")
        order = np.concatenate([ordered[side].source_rows() for side in (first, second)])
        ranks = np.argsort(order)[np.sort(order).searchsorted(groups)]
        ends = np.bincount(ranks).cumsum()
        cut = np.clip(ends.searchsorted(wanted[first] + (not shuffle)) + shuffle, 1, len(order) - 1)
        end = max(ends.searchsorted(sum(wanted.values())), cut) + 1
        rows = np.random.default_rng(order[:8]).permutation(len(groups)) if shuffle else np.arange(len(groups))
        taken = {first: ranks[rows] < cut, second: (ranks[rows] >= cut) & (ranks[rows] < end)}
        in_memory = kwargs.get("keep_in_memory", False)
        return DatasetDict({side: self.select(rows[taken[side]], in_memory, **placing[side]) for side in wanted})

    def __len__(self) -> int:
        # A Trainer asks for the length when it is built, and again for each sampler.
        self._guard()
        return super().__len__()

    def __getitem__(self, key: Any) -> Any:
        # Behind torch's Subset or ConcatDataset, only its rows are asked for.
        self._guard()
        return super().__getitem__(key)

    def __getitems__(self, keys: list) -> list:
        """The rows of one batch, as a DataLoader asks for them."""
        rows = super().__getitems__(keys)
        if rows and "labels" in rows[0] and WEIGHTS_KEY not in rows[0] and WEIGHTS_KEY in self.data.schema.names:
            raise SFTDataError(
                f"This dataset's format or transform gives labels without their loss weights. Let it give "
                f"{WEIGHTS_KEY!r} too; or, to train every target alike, pass dataset.remove_columns({WEIGHTS_KEY!r})."
            )
        require_weights(self, rows[0] if rows else ())
        return rows

    def remove_columns(self, column_names: str | list[str], *args: Any, **kwargs: Any) -> Dataset:
        """Removing the weights' column alone gives them up. Removed among others, they are missed later."""
        self._guard()
        result = super().remove_columns(column_names, *args, **kwargs)
        if column_names in (WEIGHTS_KEY, [WEIGHTS_KEY]):
            result.info.description = without_scaling_lines(result.info.description)
        return result

    def to_iterable_dataset(self, *args: Any, **kwargs: Any) -> Any:
        stream, description = super().to_iterable_dataset(*args, **kwargs), self.info.description
        if WEIGHTS_KEY in self.column_names or True in recorded_shifts(self):
            stream = stream.filter(partial(_guarded, self._fingerprint))
        # `datasets` leaves the description behind.
        stream.info.description = only_scaling_lines(description)
        return stream

    def _guard(self) -> None:
        if self.num_rows:
            guard_rows(self._fingerprint, self._first_stored_row, self)

    def _first_stored_row(self) -> Row:
        first = 0 if self._indices is None else self._indices.column(0)[0].as_py()
        return self.data.slice(first, 1).to_pylist()[0]


def _guarded(key: str, row: Row) -> bool:
    guard_rows(key, lambda: row)
    return True


class _CachedRows(tuple):
    """A marker on a file's Arrow table, which says which of the cache's examples its rows are.

    `datasets` logs the operations on a table as "replays", hands them on to derived tables, and pickles them. This is a
    replay that changes nothing.
    """

    table: StoredTable
    first: int
    # The columns without which the rows would show other examples.
    columns: set[str]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CachedRows":
        return self


class _HeldRows(NamedTuple):
    """Consecutive rows of a Dataset's table: a stored table's rows from `first` on, or rows from elsewhere."""

    table: StoredTable | None
    first: int
    rows: int


def open_dataset(table: StoredTable, rows: RowFormat, source: object, records: Sequence[str] = ()) -> Dataset:
    """Return the table's public rows, after writing any that the cache lacks.

    `source` is what the user gave to be prepared. `records` are lines for the description, after the report.
    """
    rows = rows._replace(weighted=table.weight_sums is not None, has_images=table.image_slots is not None)
    entry, shards = table.entry, np.flatnonzero(np.diff(table.shard_starts)).tolist()
    if entry.listing(rows.name) is None:
        with entry.locked():
            if entry.listing(rows.name) is None:
                entry.write_listing(rows.name, _write_missing_rows(table, rows, shards))
    blocks = []
    for number in shards:
        first, end = (table.shard_starts[number : number + 2] // rows.examples_per_row).tolist()
        cached = _CachedRows(("slice", (0, end - first), {}))
        cached.table, cached.first = table, first
        cached.columns = set(rows.token_columns)
        blocks.append([MemoryMappedTable.from_file(str(entry.path / rows.file_name(number)), [cached])])
    preparation = cache_key(entry.key, rows.name, ascii(table.names))
    lines = [table.report.to_json(preparation), *records, *[IMAGES_LINE] * rows.has_images]
    info = DatasetInfo(description="\n".join(lines))
    if rows.has_images:
        info.features = Features({**Features.from_arrow_schema(blocks[0][0].schema), IMAGES_KEY: column_feature()})
    dataset = Dataset(ConcatenationTable.from_blocks(blocks), info=info, fingerprint=cache_key(entry.key, rows.name))
    return PreparedDataset.adopt(dataset, _source_rows(table, rows.examples_per_row, source))


def _source_rows(table: StoredTable, per_row: int, source: object) -> np.ndarray | None:
    """The numbers for `PreparedDataset.source_rows`. A source that was prepared itself passes on its own."""
    earlier = source.source_rows() if isinstance(source, PreparedDataset) else None
    if earlier is None and len(table) == table.report.rows_kept * per_row:
        return None
    places = table.origins_of(np.arange(0, len(table), per_row)).places
    return np.append(0, np.diff(places, axis=0).any(axis=1).cumsum()) if earlier is None else earlier[places[:, 1]]


def _write_missing_rows(table: StoredTable, rows: RowFormat, shards: list[int]) -> dict[str, Checksum]:
    kept_types = _kept_types(table, shards)

    def write(number: int) -> Checksum:
        name = rows.file_name(number)
        if finished := table.entry.finished_file(name, trust_stamp=True):
            return finished[0]
        examples, index, kept = table.shard(number)
        if (digests_of(examples) != index["digest"]).any():
            raise table.damaged(number)
        return write_rows(table.entry, name, rows.table(examples, None if kept is None else kept.cast(kept_types)))

    with ThreadPoolExecutor(cpu_count()) as threads:
        return dict(zip(map(rows.file_name, shards), threads.map(write, shards), strict=True))


def _kept_types(table: StoredTable, shards: list[int]) -> pa.Schema | None:
    """One type for each kept column. A single shard may have seen only nulls, or only whole numbers."""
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
    """A dataset's examples: from the index if its rows are still the cache's, else by reading every row.

    `keep_last` is for a format that gives an untrained last token a cell.
    """
    return indexed_table(dataset, keep_last=keep_last) or ImportedTable(dataset, name=name, keep_last=keep_last)


def indexed_table(dataset: Dataset, *, keep_last: bool = False) -> ExampleTable | None:
    return _indexed_examples(dataset, keep_last=keep_last) if ImportedTable.accepts(dataset) else None


def _indexed_examples(dataset: Dataset, per_row: int = 1, *, keep_last: bool = False) -> ExampleTable | None:
    """A dataset's examples, `per_row` for each row, from the index; None unless every row is the cache's."""
    runs = list(_held_rows(dataset))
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
    return TableSubset(whole, (rows[:, None] * per_row + np.arange(per_row)).ravel())


def _held_rows(dataset: Dataset) -> Iterator[_HeldRows]:
    """Divide a dataset's Arrow table into runs of rows, by where they come from."""
    for side_by_side in getattr(dataset.data, "blocks", [[dataset.data]]):
        # `add_column` puts a second table beside ours.
        block = next((each for each in side_by_side if "input_ids" in each.column_names), side_by_side[0])
        cached, *replays = getattr(block, "replays", None) or [("", (), {})]
        unchanged = all(replay[0] in _HARMLESS_REPLAYS for replay in replays)
        unchanged &= not any(WEIGHTS_KEY in each.column_names for each in side_by_side if each is not block)
        if isinstance(cached, _CachedRows) and unchanged and cached.columns.issubset(block.column_names):
            skipped = sum(arguments[0] for action, arguments, _ in replays if action == "slice")
            yield _HeldRows(cached.table, cached.first + skipped, len(block))
        elif len(block):
            yield _HeldRows(None, 0, len(block))


def indexed_pairs(dataset: Dataset) -> ExampleTable | None:
    """The examples of a dataset of pairs, if its rows are still those of the cache."""

    if dataset.format["type"] == "custom" or (table := _indexed_examples(dataset, per_row=2)) is None:
        return None
    masked = any(isinstance(each, StoredTable) and has_side_masks(each.report) for each in table.holders())
    # A mask that was added since would not be in the index.
    return table if masked or set(SIDE_MASK_KEYS).isdisjoint(dataset.column_names) else None


def read_report(dataset: Dataset) -> Report:
    """The report of the preparation that made `dataset`, or of all that were joined to make it.

    It survives `select` and `save_to_disk` unchanged. Where joined rows cannot be accounted for, this raises.

    >>> report = read_report(make_sft_dataset("train.jsonl", tokenizer, limit=3))
    >>> report.rows_kept, report.rows_dropped
    (3, 0)
    """
    reports = Report.all_in(description_of(dataset))
    if not reports:
        raise SFTDataError(
            "This dataset has no report. Only those that make_sft_dataset and the other factories return have one, "
            "and streams do not."
        )
    if not hasattr(dataset, "data"):
        return Report.merge(reports)
    counted, others = _count_rows(dataset)
    if counted and others:
        raise SFTDataError(
            f"{others:,} of this dataset's rows were added or changed since it was prepared, so no report can "
            f"be sure to cover them. {_READ_EACH}"
        )
    total, per_row = Report.merge(reports), 2 if PROMPT_KEY in dataset.column_names else 1
    counted, held = [(report, rows * per_row) for report, rows in counted], len(dataset) * per_row
    joins_a_copy = dataset.data.num_rows * per_row > total.examples
    if counted and joins_a_copy and all(rows % report.examples == 0 for report, rows in counted):
        return Report.merge(report for report, rows in counted for _ in range(rows // report.examples))
    repeats = any(rows > report.examples for report, rows in counted) or held > total.examples
    if repeats and joins_a_copy:
        raise SFTDataError(
            f"This dataset has {len(dataset):,} rows, but its report covers {total.examples:,} examples: some were "
            f"repeated or added. {_READ_EACH}"
        )
    if len(reports) > 1 and held != total.examples:
        warnings.warn(
            f"This dataset holds {len(dataset):,} rows. The report describes its {len(reports)} preparations whole, "
            f"with {total.examples:,} examples.",
            stacklevel=2,
        )
    return total


def _count_rows(dataset: Dataset) -> tuple[list[tuple[Report, int]], int]:
    """Each cached preparation with the number of the dataset's rows that show it, and the number that show none."""

    runs = list(_held_rows(dataset))
    sizes = np.array([run.rows for run in runs], np.int64)
    if (chosen := chosen_rows(dataset)) is not None:
        sizes = np.bincount(sizes.cumsum().searchsorted(chosen, "right"), minlength=len(runs))
    counts: Counter = Counter()
    for run, size in zip(runs, sizes.tolist(), strict=True):
        counts[run.table] += size
    return [(table.report, rows) for table, rows in counts.items() if table is not None and rows], counts[None]
