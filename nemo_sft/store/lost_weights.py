"""Stops a transformers Trainer that would train weighted rows as if every weight were 1.

Such a trainer drops the columns that its model does not take, before any collator sees a row. So, as in
double_shift.py, the dataset looks for it among its callers.
"""

from collections.abc import Iterator
from typing import Any

from datasets import Dataset

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.labels import WEIGHTS_KEY
from nemo_sft.reading.formats.row_weights import ROW_WEIGHTS
from nemo_sft.reading.values import fold_name
from nemo_sft.store.double_shift import ShiftedDataset, calling_trainer


class WeightedDataset(ShiftedDataset):
    def __iter__(self) -> Iterator[Any]:
        # TRL's trainers read a row before they are built, and may then leave out the column.
        self._refuse_loss()
        return super().__iter__()

    def __getitems__(self, keys: list) -> list:
        """How a DataLoader reads."""
        rows = super().__getitems__(keys)
        if rows and "labels" in rows[0] and WEIGHTS_KEY not in rows[0] and WEIGHTS_KEY in self.data.schema.names:
            raise SFTDataError(
                f"This dataset's format or transform gives labels without their loss weights. Let it give "
                f"{WEIGHTS_KEY!r} too; or, to train every target alike, pass dataset.remove_columns({WEIGHTS_KEY!r})."
            )
        return rows

    def to_iterable_dataset(self, *args: Any, **kwargs: Any) -> Any:
        if WEIGHTS_KEY not in self.column_names:
            return super().to_iterable_dataset(*args, **kwargs)
        # In place of the watch for a second shift: some releases of `datasets` cannot filter a stream twice.
        return Dataset.to_iterable_dataset(self, *args, **kwargs).filter(_watch_row)

    def _watch(self) -> None:
        self._refuse_loss()
        super()._watch()

    def _refuse_loss(self) -> None:
        if WEIGHTS_KEY in self.data.schema.names:
            refuse_stock_trainer()


def _watch_row(_: object) -> bool:
    refuse_stock_trainer()
    return True


def refuse_stock_trainer() -> None:
    """For the code that hands out a weighted row."""
    if (trainer := calling_trainer(also_through=("trl",))) is not None and not _gets_weights(trainer):
        raise _lost(trainer, WEIGHTS_KEY)


def refuse_dropped_weights() -> None:
    """For a collator, whose rows may come from a dataset that cannot watch for itself, as after `load_from_disk`."""
    if (trainer := calling_trainer()) is None or _gets_weights(trainer):
        return
    pending: list[Any] = [getattr(trainer, "train_dataset", None)]
    while pending:
        dataset = pending.pop()
        # torch's Subset and ConcatDataset.
        pending += [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", ())
        for name in getattr(dataset, "column_names", None) or _first_row(dataset):
            if name == WEIGHTS_KEY or fold_name(name) in ROW_WEIGHTS:
                raise _lost(trainer, name)


def _first_row(dataset: object) -> Any:
    return dataset[0] if isinstance(dataset, list | tuple) and dataset else ()


def _gets_weights(trainer: Any) -> bool:
    """This package's collators pass them on in a batch that no unweighted loss can read."""
    if getattr(trainer, "_unshifts_labels", False):
        return True
    collator = getattr(trainer, "data_collator", None)
    return getattr(collator, "_keeps_weights", False) and not trainer.args.remove_unused_columns


def _lost(trainer: Any, column: str) -> SFTDataError:
    return SFTDataError(
        f"These rows have loss weights, in the column {column!r}, which this {type(trainer).__name__} would ignore. "
        "Use nemo_sft.PackedTrainer, which takes the same arguments. To train every target alike, pass "
        f"dataset.remove_columns({column!r})."
    )
