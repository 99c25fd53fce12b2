"""Stops a transformers Trainer that would shift shifted rows again, or train weighted rows as if every weight were 1.

Such a trainer runs none of this package's code but a dataset's or a collator's, so those find it among their callers.
"""

import copy
import inspect
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.labels import IGNORE, PAD_KEY, WEIGHTS_KEY
from nemo_sft.formats.values import fold_name
from nemo_sft.formats.weights import ROW_WEIGHTS
from nemo_sft.images.stored import IMAGES_KEY
from nemo_sft.store.description import require_weights

Row = Mapping[str, Any]

# Any other caller, such as a user's callback, reads the rows for a purpose of its own.
_PLUMBING_PACKAGES = {
    *("nemo_sft", "datasets", "torch", "torchdata", "accelerate", "transformers"),
    *("multiprocessing", "threading", "concurrent", "queue"),
}
# For each trainer, the data that it has been found to train rightly.
_approved: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def guard_rows(key: str, sample: Callable[[], Row], dataset: object = None) -> None:
    """Raise if the calling Trainer would mistrain these rows. `key` identifies all rows that are like `sample()`."""
    if (trainer := _foreign_trainer()) is None or key in _approved.setdefault(trainer, set()):
        return
    row = {name: value for name, value in sample().items() if name != PAD_KEY}
    if IMAGES_KEY in row and (trainer.args.remove_unused_columns or _is_stock(trainer.data_collator)):
        raise _refusal(
            trainer,
            "would train these rows without their images. Pass remove_unused_columns=False and "
            "data_collator=nemo_sft.PaddingCollator(processor).",
        )
    if "labels" in row:
        _require_weights_used(trainer, dataset, row, lambda: any(map(_is_float, _collated(trainer, row).values())))
    elif "seq_lengths" in row:
        raise _refusal(trainer, "has dropped these rows' labels in packing, and would train prompts too. Turn it off.")
    if _is_shifted(row) and not (_has_own_loss(trainer) or _restores_targets(_collated(trainer, row), row)):
        raise _refusal(
            trainer,
            "would shift these rows' labels a second time, and learn to predict two tokens ahead. Make the dataset "
            "with shift_labels=False, or pass data_collator=nemo_sft.PackingCollator(tokenizer).",
        )
    if _has_mask(row) and not _has_own_loss(trainer) and _targets(_collated(trainer, row)) > _targets(row):
        raise _refusal(
            trainer,
            "has a collator that replaces these rows' labels, so it would train the prompts too. Pass "
            "data_collator=nemo_sft.PackingCollator(tokenizer), or transformers' DataCollatorForSeq2Seq.",
        )
    _approved[trainer].add(key)


def guard_batch(columns: Collection[str]) -> None:
    """The guard for a collator, whose dataset may have no guard of its own, as after `load_from_disk`."""
    if (trainer := _foreign_trainer()) is not None:
        for dataset in _parts(trainer.train_dataset):
            _require_weights_used(trainer, dataset, _columns(dataset) or columns, lambda: True)
    else:
        for dataset in (datasets := datasets_being_loaded()):
            require_weights(dataset, columns if len(datasets) == 1 else _columns(dataset))


def datasets_being_loaded() -> list[Any]:
    """The datasets of the DataLoader that is calling, also inside its worker."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.data._utils.fetch":
        frame = frame.f_back
    return [] if frame is None else _parts(getattr(frame.f_locals.get("self"), "dataset", None))


def _foreign_trainer() -> Any:
    """The transformers Trainer that is calling, unless that is PackedTrainer."""
    # A shuffled stream is read in another thread, for which the main one waits.
    for thread in dict.fromkeys([threading.get_ident(), threading.main_thread().ident or 0]):
        frame = sys._current_frames().get(thread)
        while frame is not None and (module := frame.f_globals.get("__name__", "")).split(".")[0] in _PLUMBING_PACKAGES:
            if module == "transformers.trainer" and hasattr(trainer := frame.f_locals.get("self"), "train_dataset"):
                return None if getattr(trainer, "_unshifts_labels", False) else trainer
            frame = frame.f_back
    return None


def _has_own_loss(trainer: Any, *, from_inputs: bool = False) -> bool:
    """Whether the user has replaced the loss. A `compute_loss_func` sees only labels, so not `from_inputs`."""
    packages = {method.__module__.split(".")[0] for method in (trainer.compute_loss, trainer.training_step)}
    return not packages <= {"transformers", "trl"} or (not from_inputs and trainer.compute_loss_func is not None)


def _require_weights_used(trainer: Any, dataset: object, columns: Collection[str], collated: Callable) -> None:
    require_weights(dataset, columns)
    names = [name for name in columns if name == WEIGHTS_KEY or fold_name(name) in ROW_WEIGHTS]
    if names and (trainer.args.remove_unused_columns or not _has_own_loss(trainer, from_inputs=True) or not collated()):
        raise _refusal(
            trainer,
            f"would ignore these rows' loss weights, in the column {names[0]!r}. A compute_loss of your own needs "
            "remove_unused_columns=False and a collator that passes them on. To train every target alike, pass the "
            f'rows to make_sft_dataset with ignore=["{names[0]}"].',
        )


def _is_stock(collator: Any) -> bool:
    """Whether it is transformers' or TRL's. A function of the user's may call ours, or read the images itself."""
    return getattr(collator, "__module__", "").split(".")[0] in ("transformers", "trl")


def _refusal(trainer: Any, fault: str) -> SFTDataError:
    return SFTDataError(f"This {type(trainer).__name__} {fault} Or use nemo_sft.PackedTrainer in its place.")


def _collated(trainer: Any, row: Row) -> Row:
    try:
        return dict(trainer.data_collator([copy.deepcopy(row)]))
    except Exception:  # Whatever it wanted of the row, it has not shown that it does the right thing.
        return {}


def _is_float(values: Any) -> bool:
    return "float" in str(getattr(values, "dtype", ""))


def _is_shifted(row: Row) -> bool:
    """Whether a row's labels are shifted now. A `map` may have realigned or removed them."""
    positions = zip(row.get("input_ids", ()), row.get("labels", ()), strict=False)
    return any(label not in (IGNORE, token) for token, label in positions)


def _has_mask(row: Row) -> bool:
    return "labels" in row and _targets(row) < int(np.count_nonzero(row.get("attention_mask", ()))) - 1


def _targets(rows: Row) -> int:
    return int(np.count_nonzero(np.ravel(rows.get("labels", ())) != IGNORE))


def _restores_targets(batch: Row, row: Row) -> bool:
    """Whether a Hugging Face model, given the batch, would learn each label after the row's own token."""
    targets = np.ravel(batch["shift_labels"]) if "shift_labels" in batch else np.ravel(batch.get("labels", ()))[1:]
    return _taught(np.ravel(batch.get("input_ids", ())), targets) == _taught(row["input_ids"], row["labels"])


def _taught(tokens: Any, targets: Any) -> list[tuple[int, int]]:
    return [(int(token), int(target)) for token, target in zip(tokens, targets, strict=False) if target != IGNORE]


def _parts(dataset: Any) -> list[Any]:
    """The datasets behind torch's Subset and ConcatDataset."""
    inner = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", ())
    if not isinstance(inner, list | tuple):  # A user's own class may mean anything by the name.
        return [dataset]
    return [part for each in inner for part in _parts(each)] or [dataset]


def _columns(dataset: object) -> Collection[str]:
    first_row = dataset[0] if isinstance(dataset, list | tuple) and dataset else ()
    return getattr(dataset, "column_names", None) or first_row
