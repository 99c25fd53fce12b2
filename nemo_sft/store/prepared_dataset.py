"""The Dataset that the factories return. It shows its rows to the guard, and knows which share a source row."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.labels import WEIGHTS_KEY
from nemo_sft.store.applied_scaling import record_in, require_weights, without_record
from nemo_sft.store.guard import Row, guard_rows
from nemo_sft.store.imported import chosen_rows
from nemo_sft.store.public_rows import recorded_shifts

_UNKNOWN = -1


def _keeping_order(method: Callable) -> Callable:
    """For a method of Dataset that writes a new table, with a row for each of the old rows if it has as many."""

    @wraps(method)
    def derive(self: "PreparedDataset", *args: Any, **kwargs: Any) -> "PreparedDataset":
        result, stored = method(self, *args, **kwargs), None
        if (groups := self.source_rows()) is not None:
            stored = np.full(result.data.num_rows, _UNKNOWN)
            if result.num_rows == self.num_rows:
                stored[slice(None) if (chosen := chosen_rows(result)) is None else chosen] = groups
        return result if result is self else PreparedDataset.adopt(result, stored)

    return derive


class PreparedDataset(Dataset):
    """`datasets` makes plain Datasets of a subclass's rows, so each of its ways to do that is overridden."""

    # A number for the source row of each row of the Arrow table; None if no two share one.
    _stored_source_rows: np.ndarray | None = None

    @classmethod
    def adopt(cls, dataset: Any, stored_source_rows: np.ndarray | None) -> "PreparedDataset":
        dataset.__class__, dataset._stored_source_rows = cls, stored_source_rows
        return dataset

    def source_rows(self) -> np.ndarray | None:
        """For each row, a number that it shares with the other examples of its source row; None if there are none."""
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
        if groups is not None and _UNKNOWN in groups:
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
        """How a DataLoader reads."""
        rows = super().__getitems__(keys)
        if rows and "labels" in rows[0] and WEIGHTS_KEY not in rows[0] and WEIGHTS_KEY in self.data.schema.names:
            raise SFTDataError(
                f"This dataset's format or transform gives labels without their loss weights. Let it give "
                f"{WEIGHTS_KEY!r} too; or, to train every target alike, pass dataset.remove_columns({WEIGHTS_KEY!r})."
            )
        require_weights(self, rows[0] if rows else ())
        return rows

    def remove_columns(self, column_names: str | list[str], *args: Any, **kwargs: Any) -> Dataset:
        """To name the weights alone is to give them up. Among other columns, they may have been overlooked."""
        self._guard()
        result = super().remove_columns(column_names, *args, **kwargs)
        if column_names in (WEIGHTS_KEY, [WEIGHTS_KEY]):
            result.info.description = without_record(result.info.description)
        return result

    def to_iterable_dataset(self, *args: Any, **kwargs: Any) -> Any:
        stream, description = super().to_iterable_dataset(*args, **kwargs), self.info.description
        if WEIGHTS_KEY in self.column_names or True in recorded_shifts(self):
            stream = stream.filter(partial(_guarded, self._fingerprint))
        # `datasets` leaves the description behind.
        stream.info.description = record_in(description)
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
