"""Stops a transformers Trainer or a DataLoader that would train weighted rows as if every weight were 1.

Such a trainer drops the columns that its model does not take, before any collator sees a row. So, as in
double_shift.py, the dataset looks for it among its callers.
"""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

from datasets import Dataset

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.labels import WEIGHTS_KEY
from nemo_sft.reading.formats.row_weights import ROW_WEIGHTS
from nemo_sft.reading.values import fold_name
from nemo_sft.store.applied_scaling import record_in, require_weights, without_record
from nemo_sft.store.double_shift import ShiftedDataset, calling_trainer

# Only a WeightedDataset can tell that its column was removed on purpose.
_REMOVE = "pass dataset.remove_columns({!r})"
_PREPARE_AGAIN = f'prepare this dataset again, by make_sft_dataset with ignore=["{WEIGHTS_KEY}"]'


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
        require_weights(self, rows[0] if rows else ())
        return rows

    def remove_columns(self, column_names: str | list[str], *args: Any, **kwargs: Any) -> Dataset:
        """To name the weights alone is to give them up. Among other columns, they may have been overlooked."""
        self._refuse_loss()
        result = super().remove_columns(column_names, *args, **kwargs)
        if column_names in (WEIGHTS_KEY, [WEIGHTS_KEY]):
            result.info.description = without_record(result.info.description)
        return result

    def to_iterable_dataset(self, *args: Any, **kwargs: Any) -> Any:
        if WEIGHTS_KEY in self.column_names:
            # In place of the watch for a second shift: some releases of `datasets` cannot filter a stream twice.
            stream = Dataset.to_iterable_dataset(self, *args, **kwargs).filter(_watch_row)
        else:
            stream = super().to_iterable_dataset(*args, **kwargs)
        # `datasets` leaves the description behind.
        stream.info.description = record_in(self.info.description)
        return stream

    def _watch(self) -> None:
        self._refuse_loss()
        super()._watch()

    def _refuse_loss(self) -> None:
        if WEIGHTS_KEY in self.data.schema.names:
            refuse_stock_trainer(_REMOVE.format(WEIGHTS_KEY))
        elif (trainer := calling_trainer()) is not None and not getattr(trainer, "_unshifts_labels", False):
            require_weights(self, self.data.schema.names)


def _watch_row(_: object) -> bool:
    refuse_stock_trainer()
    return True


def refuse_stock_trainer(way_out: str = _PREPARE_AGAIN) -> None:
    """For the code that hands out a weighted row."""
    if (trainer := calling_trainer(also_through=("trl",))) is not None and not _gets_weights(trainer):
        raise _lost(trainer, WEIGHTS_KEY, way_out)


def refuse_dropped_weights(columns: Collection[str]) -> None:
    """For a collator, whose rows may come from a dataset that cannot watch for itself, as after `load_from_disk`."""
    if (trainer := calling_trainer()) is None:
        datasets = _parts(_dataset_being_loaded())
        for dataset in datasets:
            require_weights(dataset, columns if len(datasets) == 1 else _columns(dataset))
        return
    for dataset in _parts(getattr(trainer, "train_dataset", None)):
        own = _columns(dataset)
        for name in () if _gets_weights(trainer) else own:
            if name == WEIGHTS_KEY or fold_name(name) in ROW_WEIGHTS:
                raise _lost(trainer, name, _PREPARE_AGAIN if name == WEIGHTS_KEY else _REMOVE.format(name))
        if not getattr(trainer, "_unshifts_labels", False):
            require_weights(dataset, own or columns)


def _dataset_being_loaded() -> Any:
    """That of the DataLoader that is calling, also in its worker."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.data._utils.fetch":
        frame = frame.f_back
    return None if frame is None else getattr(frame.f_locals.get("self"), "dataset", None)


def _parts(dataset: Any) -> list[Any]:
    """What is behind torch's Subset and ConcatDataset."""
    inner = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", ())
    if not isinstance(inner, list | tuple):  # A user's own class may mean anything by the name.
        return [dataset]
    return [part for each in inner for part in _parts(each)] or [dataset]


def _columns(dataset: object) -> Collection[str]:
    first_row = dataset[0] if isinstance(dataset, list | tuple) and dataset else ()
    return getattr(dataset, "column_names", None) or first_row


def _gets_weights(trainer: Any) -> bool:
    """This package's collators pass them on in a batch that no unweighted loss can read."""
    if getattr(trainer, "_unshifts_labels", False):
        return True
    collator = getattr(trainer, "data_collator", None)
    return getattr(collator, "_keeps_weights", False) and not trainer.args.remove_unused_columns


def _lost(trainer: Any, column: str, way_out: str) -> SFTDataError:
    return SFTDataError(
        f"These rows have loss weights, in the column {column!r}, which this {type(trainer).__name__} would ignore. "
        f"Use nemo_sft.PackedTrainer, which takes the same arguments. To train every target alike, {way_out}."
    )
