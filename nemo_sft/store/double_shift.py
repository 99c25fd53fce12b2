"""Warns when a transformers Trainer is about to shift rows that are shifted already.

Such a trainer calls none of this package's code but the dataset's. So the dataset looks for it among its callers,
and tries its collator on one row.
"""

import copy
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial, wraps
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from datasets import Dataset, DatasetDict

from nemo_sft.core.labels import IGNORE, PAD_KEY

_LABELS_LOST = (
    "Its rows have lost their labels, as they do in the packing of older TRL, so prompts would be trained too. "
    "Use nemo_sft.PackedTrainer, or pass data_collator=nemo_sft.PackingCollator(tokenizer) with packing off."
)
_SHIFTED_AGAIN = (
    "Its rows are shifted (labels[i] follows input_ids[i]), and its "
    "collator does not undo that; a Hugging Face model shifts labels again, and learns to predict two tokens ahead. "
    "Pass data_collator=nemo_sft.PackingCollator(tokenizer), use nemo_sft.PackedTrainer, or make the dataset with "
    "shift_labels=False. If your own loss expects shifted labels, say so with shift_labels=True."
)
# The methods of a Dataset that return other datasets with the same labels.
_DERIVING = (
    *("select", "shuffle", "sort", "filter", "shard", "skip", "take", "repeat", "train_test_split", "flatten_indices"),
    *("map", "cast", "cast_column", "add_column", "add_item"),
)
_GO_BETWEENS = {
    *("nemo_sft", "datasets", "torch", "torchdata", "accelerate", "transformers"),
    *("multiprocessing", "threading", "concurrent", "queue"),
}
_WARNED = "warned"
# For each trainer, the datasets that its collator has been tried on.
_judged: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


class ShiftedDataset(Dataset):
    """Rows that are shifted by default, which their user may not know."""

    def __len__(self) -> int:
        # A Trainer asks for the length when it is built, and again for each sampler.
        self._watch()
        return super().__len__()

    def __getitem__(self, key: Any) -> Any:
        # Behind torch's Subset or ConcatDataset, only its rows are asked for.
        self._watch()
        return super().__getitem__(key)

    def to_iterable_dataset(self, *args: Any, **kwargs: Any) -> Any:
        return super().to_iterable_dataset(*args, **kwargs).filter(partial(_watch_row, self._fingerprint))

    def _watch(self) -> None:
        if self.num_rows:
            warn_if_shifted_again(self._fingerprint, lambda: self.data.slice(self._stored_first(), 1).to_pylist()[0])

    def _stored_first(self) -> int:
        return 0 if self._indices is None else self._indices.column(0)[0].as_py()


def _watch_row(dataset_key: str, row: Mapping[str, Any]) -> bool:
    warn_if_shifted_again(dataset_key, lambda: row)
    return True


def _keeping_the_class(method: Callable) -> Callable:
    @wraps(method)
    def derive(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        for dataset in result.values() if isinstance(result, DatasetDict) else [result]:
            dataset.__class__ = type(args[0])
        return result

    return derive


for _name in _DERIVING:
    setattr(ShiftedDataset, _name, _keeping_the_class(getattr(Dataset, _name)))


def warn_if_shifted_again(dataset_key: str, first_row: Callable[[], Mapping[str, Any]]) -> None:
    trainer = calling_trainer()
    if trainer is None or getattr(trainer, "_unshifts_labels", False):
        return
    judged = _judged.setdefault(trainer, set())
    if judged & {dataset_key, _WARNED}:
        return
    judged.add(dataset_key)
    row = {name: value for name, value in first_row().items() if name != PAD_KEY}
    unlabelled = row.keys() <= {"input_ids", "attention_mask", "seq_lengths"}
    if unlabelled or (_is_shifted(row) and not _restores_targets(trainer.data_collator, row)):
        judged.add(_WARNED)
        cause = _LABELS_LOST if unlabelled else _SHIFTED_AGAIN
        warnings.warn(f"This {type(trainer).__name__} will train on the wrong targets. {cause}", stacklevel=2)


def calling_trainer(also_through: Collection[str] = ()) -> Any:
    """The Trainer that is reading the data itself, and not through a callback of the user's."""
    trainer = _trainer_above(inspect.currentframe(), also_through)
    # A shuffled stream is read in another thread, for which the main one waits.
    if trainer is None and threading.current_thread() is not threading.main_thread():
        return _trainer_above(sys._current_frames().get(threading.main_thread().ident or 0), also_through)
    return trainer


def _trainer_above(frame: FrameType | None, also_through: Collection[str]) -> Any:
    """A trainer of the packages `also_through` counts even before it is built."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if (package := module.partition(".")[0]) in also_through:
            if hasattr(caller := frame.f_locals.get("self"), "compute_loss"):
                return caller
        elif package not in _GO_BETWEENS:
            break
        elif module == "transformers.trainer" and hasattr(caller := frame.f_locals.get("self"), "data_collator"):
            return caller
        frame = frame.f_back
    return None


def _is_shifted(row: Mapping[str, Any]) -> bool:
    """A `map` may have mended or removed the labels since."""
    pairs = zip(row.get("input_ids", ()), row.get("labels", ()), strict=False)
    return any(label not in (IGNORE, token) for token, label in pairs)


def _restores_targets(collator: Callable, row: Mapping[str, Any]) -> bool:
    """Whether a Hugging Face model, given the collator's batch, would learn each label after the row's own token."""
    try:
        batch = collator([copy.deepcopy(row)])
        tokens = np.ravel(batch["input_ids"])
        aligned = "weighted_labels" if "weighted_labels" in batch else "labels"
        targets = np.ravel(batch["shift_labels"]) if "shift_labels" in batch else np.ravel(batch[aligned])[1:]
    except Exception:  # Whatever it wanted of the row, it has not shown that it undoes the shift.
        return False
    return _taught(tokens.tolist(), targets.tolist()) == _taught(row["input_ids"], row["labels"])


def _taught(tokens: list[int], targets: list[int]) -> list[tuple[int, int]]:
    return [(token, target) for token, target in zip(tokens, targets, strict=False) if target != IGNORE]
