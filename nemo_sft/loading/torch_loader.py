"""The loader for code that accepts only a `DataLoader`: Fabric, and a resuming transformers Trainer."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nemo_sft.core.errors import OptionError
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.plans import Plan
from nemo_sft.packing.schedule import Geometry


class TorchLoader(BatchLoader, DataLoader):  # type: ignore[misc]
    """Looks like a loader of an iterable dataset, to which no framework adds a sampler."""

    # It is sharded already, so `accelerator.prepare` must hand it back as it is.
    _is_accelerate_prepared = True

    def __init__(
        self,
        plan: Plan,
        geometry: Geometry | None = None,
        *,
        num_workers: int = 0,
        pin_memory: bool = False,
        evaluation: bool = False,
        # Lightning's `predict` makes a copy, and passes it the arguments of a DataLoader.
        **_: Any,
    ) -> None:
        BatchLoader.__init__(
            self, plan, geometry, num_workers=num_workers, pin_memory=pin_memory, evaluation=evaluation
        )
        # All that DataLoader's own constructor sets, except what the line above has.
        for name, value in vars(DataLoader(_NotToBeRead(), batch_size=None)).items():
            vars(self).setdefault(name, value)
        # Fabric's wrapper copies the attributes, and has no other way to these.
        vars(self).update(set_epoch=self.set_epoch, state_dict=self.state_dict, load_state_dict=self.load_state_dict)
        self._epoch_was_stated = False
        # Fabric counts passes from 0, even after a resume: its count for the coming pass, and the epochs before.
        self._counted_pass: int | None = None
        self._epochs_uncounted = 0

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._epoch_was_stated, self._counted_pass = True, None

    def _take_trainers_epoch(self, epoch: int) -> None:
        """A stated epoch comes first."""
        if not self._epoch_was_stated:
            self._counted_pass = epoch
            super().set_epoch(epoch + self._epochs_uncounted)

    def _choose_epoch(self) -> None:
        counted, self._counted_pass = self._counted_pass, None
        if counted is not None and self._resume is not None:
            self.epoch = max(self.epoch, self._resume.epoch)
            self._epochs_uncounted = self.epoch - counted
        super()._choose_epoch()

    def __iter__(self) -> Iterator[dict[str, Any]]:  # type: ignore[override]
        self._epoch_was_stated = False
        return super().__iter__()


class _NotToBeRead(IterableDataset):
    def __iter__(self) -> Iterator[Any]:
        raise OptionError(
            "A new DataLoader was made from this loader's `dataset`, which would shard or skip its batches a second "
            "time. Iterate over the loader itself, and resume it with load_state_dict."
        )
