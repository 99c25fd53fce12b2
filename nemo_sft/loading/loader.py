"""One rank's batches of a plan, its place among them, and the rows of any step."""

import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from nemo_sft.core.errors import OptionError, Origin
from nemo_sft.core.options import require_count
from nemo_sft.loading.agreement import Agreement
from nemo_sft.loading.plans import Plan
from nemo_sft.loading.position import STATE_VERSION, History, Position, RowRange, dump_state, parse_state
from nemo_sft.loading.steps import RankBatches, RowSpan, Step
from nemo_sft.packing.schedule import Geometry

# A pass of fewer batches is taken for a look at the data, after which the same epoch is expected again.
_BATCHES_OF_A_LOOK = 10


class Delivery(NamedTuple):
    """A batch that was given to a trainer: its step, and whether it is that step's last."""

    step: Step
    ends_step: bool
    # In a Mixture, the number of the source of each of its examples.
    sources: np.ndarray | None = None


@dataclass
class _Pass:
    batches: int = 0
    is_whole: bool = False


class BatchLoader:
    """Batches of a plan for one rank.

    The pass that follows a whole pass is the next epoch, unless `set_epoch` names another.

    Args:
        geometry: By default, that of `torch.distributed`.
        evaluation: Give the same batches in every pass.
        whole_steps: Complete a short step with filler batches, for an engine that cannot step after fewer than usual.
        batch_limit: Where the trainer ends an epoch, so that the last step counts only the batches that run. An int
            is a number of batches, and a float a share of them.
        history: The record of a run's steps, which its loaders share.
    """

    def __init__(
        self,
        plan: Plan,
        geometry: Geometry | None = None,
        *,
        num_workers: int = 0,
        pin_memory: bool = False,
        evaluation: bool = False,
        whole_steps: bool = False,
        batch_limit: float = 1.0,
        history: History | None = None,
    ) -> None:
        self.plan, self.num_workers, self.pin_memory = plan, num_workers, pin_memory
        self.evaluation = evaluation
        # Trainers look for `set_epoch` on the first, and DeepSpeed for the batch size on the second.
        self.sampler = _EpochRelay(self)
        self.batch_sampler = BatchSampler(self.sampler, plan.rules.batch_size, drop_last=False)
        self.epoch = 0
        self.position = Position()
        # Where sources are evaluated apart: the source of each batch that this pass has given.
        self.sources_given: list[str] = []
        self._geometry, self._whole_steps, self._batch_limit = geometry, whole_steps, batch_limit
        self._history = History() if history is None else history
        # After `await_confirmations`: the batches that were given, and are not trained yet.
        self._in_flight: deque[Delivery] | None = None
        # The pass that was begun last. Naming an epoch replaces it, so that the pass no longer counts.
        self._pass = _Pass()
        self._resume: Position | None = None

    @property
    def geometry(self) -> Geometry:
        # Never remembered: a script may ask for the length before its ranks have started.
        if self._geometry is None and dist.is_available() and dist.is_initialized():
            return Geometry.in_groups(dist.get_rank(), dist.get_world_size(), self.plan.layout.sequence_parallel)
        return self._geometry or Geometry()

    @property
    def step_rows(self) -> int:
        return self.geometry.step_rows(self.plan.rules.batch_size)

    @property
    def batches_done(self) -> int:
        """Batches of this rank that come before `position`, in its epoch."""
        return self.position.rows // self.step_rows * self.geometry.accumulation

    @property
    def has_length(self) -> bool:
        return self.plan.rows is not None

    def __len__(self) -> int:
        if self.plan.rows is None:
            raise TypeError("A stream's length is not known.")
        if loaders := self._source_loaders():
            return sum(map(len, loaders.values()))
        batches = -(-self.plan.rows // (self.geometry.world_size * self.plan.rules.batch_size))
        return batches + -batches % self.geometry.accumulation if self._whole_steps else batches

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        if self.evaluation:
            return
        self.epoch, self._pass = require_count("epoch", epoch, minimum=0), _Pass()
        if self._resume is None and epoch != self.position.epoch:
            self.position = Position(self.epoch)

    def _take_trainers_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A generator, because Lightning makes the iterator before it sets the epoch or restores the state.
        self.require_same_data_on_all_ranks()
        if loaders := self._source_loaders():
            self.sources_given.clear()
            for name, batch in _interleaved(loaders, sized=self.has_length):
                self.sources_given.append(name)
                yield batch
            return
        self._warn_of_a_repeat()
        self._choose_epoch()
        start, self._pass = Position(self.epoch), (this_pass := _Pass())
        if (resume := self._resume) is not None:
            if self.epoch < resume.epoch:
                return
            start = max(start, resume)
        self.position = start = start._replace(group=start.group or self.step_rows)
        if self._in_flight is not None:
            self._in_flight.clear()
            self._resume = None
        for batch in self._batches(start):
            this_pass.batches += 1
            # A loop may count the batches and never ask for one more. One batch alone may be a look at the data.
            this_pass.is_whole = this_pass.batches > 1 and self.position.epoch > start.epoch
            yield batch
            if self._resume is resume:  # Not sooner, or a look at the first batch would lose the saved place.
                self._resume = None
        this_pass.is_whole = True
        if self._resume is resume:
            self._resume = None

    @property
    def next_epoch(self) -> int:
        return self.epoch + self._pass.is_whole

    def _choose_epoch(self) -> None:
        """A trainer that confirms its batches names each epoch itself."""
        if self._pass.is_whole and not self.evaluation and self._in_flight is None:
            self.epoch += 1

    def _warn_of_a_repeat(self) -> None:
        broken_off = self._pass.batches >= _BATCHES_OF_A_LOOK and not self._pass.is_whole
        if broken_off and self.plan.rules.shuffle and not self.evaluation:
            warnings.warn(
                f"The last pass was broken off, so this one repeats the batches of epoch {self.epoch}, in the same "
                "order. Call loader.set_epoch(epoch) before each pass: with a new number for new batches, or the same "
                "one to repeat them on purpose.",
                stacklevel=3,
            )

    def _batches(self, start: Position) -> Iterator[dict[str, Any]]:
        plan, accumulation = self.plan, self.geometry.accumulation
        for span in self._spans(start):
            self._require_same_span(span, start.epoch)
            has_images = span.examples.image_slots is not None
            workers = self.num_workers if plan.collates_in_workers or has_images else 0
            # Between processes, each tensor of a run would take a file descriptor. A run's pixels would fill memory.
            sizes = {"whole_steps": self._whole_steps, "in_runs": not (workers or has_images)}
            share = RankBatches(span, plan.rules, plan.layout, self.geometry, **sizes)
            steps = span.steps(start, self.step_rows, plan.rules, plan.layout)
            for index, batch in enumerate(_collated(share, workers, self.pin_memory)):
                if index % accumulation == 0:
                    step = next(steps)
                    step_keys = plan.unit_type.step_keys(step, self.geometry.replicas)
                ends_step = (index + 1) % accumulation == 0 or index + 1 == share.batches
                if self._in_flight is not None:
                    self._in_flight.append(Delivery(step, ends_step, share.sources_in(index)))
                elif ends_step:
                    self.position = step.end
                    self._history.record(step.rows)
                yield batch | step_keys if step_keys else batch

    def _spans(self, start: Position) -> Iterator[RowSpan]:
        limit: float = self._batch_limit
        if not isinstance(limit, int):
            limit = int(len(self) * limit) if limit != 1 and self.has_length else math.inf
        for span in self.plan.spans(start, self.step_rows):
            room = limit * self.geometry.world_size * self.plan.rules.batch_size - span.first_row
            if room <= span.rows:
                if room > 0:
                    yield span.rows_between(0, int(room))._replace(ends_epoch=True)
                return
            yield span

    def _source_loaders(self) -> dict[str, "BatchLoader"]:
        """A loader for each source that is evaluated apart. All are open at once, so they share the workers."""
        parts = self.plan.parts
        settings: dict[str, Any] = {"pin_memory": self.pin_memory, "evaluation": True}
        return {
            name: BatchLoader(plan, self.geometry, num_workers=self.num_workers // len(parts), **settings)
            for name, plan in parts.items()
        }

    def await_confirmations(self) -> None:
        """From now on, a batch counts as trained only on `confirm`. This is for a trainer, which fetches ahead."""
        self._in_flight = deque()

    @property
    def unconfirmed(self) -> Delivery | None:
        """The oldest batch that awaits confirmation, which is the one in training."""
        return self._in_flight[0] if self._in_flight else None

    @property
    def all_unconfirmed(self) -> list[Delivery]:
        return list(self._in_flight or ())

    def begin_step(self, number: int, *, batch: int = 0, accumulation: int | None = None) -> None:
        """Put on record that the oldest unconfirmed batch belongs to the trainer's step of this number.

        A trainer whose `accumulation` is no longer this loader's also says which `batch` of the epoch that is.
        """
        if (delivery := self.unconfirmed) is None:
            return
        rows, (_, world_size, own, _) = delivery.step.rows, self.geometry
        if accumulation and accumulation != own:
            if world_size > 1 and accumulation % own:  # Its rows are not consecutive, so the step has no record.
                self._history.skip(number)
                return
            size = self.step_rows // own
            first, end = (batch - batch % accumulation) * size, min(rows.end, (batch + 1) * size)
            rows = RowRange(
                rows.epoch, rows.group, accumulation * size, first, end, rows.ends_epoch and end == rows.end
            )
        self._history.record(rows, number)

    def confirm(self) -> Delivery | None:
        """Count the oldest unconfirmed batch as trained. The position moves by whole steps, as the weights do."""
        delivery = self._in_flight.popleft() if self._in_flight else None
        if delivery is not None and delivery.ends_step:
            self.position = delivery.step.end
        return delivery

    def end_epoch(self) -> None:
        """Move the position to the next epoch, for a trainer that stops this one early."""
        self.position = Position(self.epoch + 1)

    def steps_from(self, start: Position) -> Iterator[Step]:
        """The rest of an epoch's steps, without their batches."""
        start = start._replace(group=start.group or self.step_rows)
        for span in self._spans(start):
            yield from span.steps(start, self.step_rows, self.plan.rules, self.plan.layout)

    def origins(self, step: int) -> list[Origin]:
        """The origins of a step's examples on all ranks. A step that is not trained yet is the one that would come."""
        step = require_count("step", step, minimum=0)
        rows = self._history.find(step) or self._future_step(step)
        span = next(self.plan.spans(rows.start, rows.step_rows))
        members, offsets = span.packs
        return list(span.examples.origins_of(members[: offsets[rows.end - rows.first]]))

    def _future_step(self, step: int) -> RowRange:
        number, start = self._history.next_step
        if step < number:
            raise OptionError(
                f"Step {step:,} is not on record: the run changed its accumulation then, or was resumed later from a "
                "checkpoint that does not tell it. Try checkpoint= with one from the run that trained that step."
            )
        while True:
            before = number
            for planned in self.steps_from(start):
                if number == step:
                    return planned.rows
                number += 1
            if number == before and not start.rows:
                raise OptionError(f"There is no step {step:,}: this run trains no batch.")
            # The epochs of prepared data are equally long, so most need not be planned.
            epochs = (step - number) // (number - before) if self.has_length and not start.rows else 0
            number, start = number + epochs * (number - before), Position(start.epoch + 1 + epochs)

    def state_dict(self) -> dict[str, Any]:
        return dump_state(self.position, self._settings(STATE_VERSION), self._step_shape(), self._history.to_plain())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resume = self.position = parse_state(
            state, self._settings, self._step_shape(), self.plan.advice_on_defaults
        )
        self.epoch, self._pass = self.position.epoch, _Pass()
        if "history" in state:
            self._history.restore(state["history"], self.position)
        else:
            self._history.assume(self.position, self.plan.rows, math.prod(state["step"].values()))

    def _settings(self, version: int) -> dict[str, Any]:
        return self._packing_settings() | self.plan.identity(version)

    def _packing_settings(self) -> dict[str, Any]:
        rules, layout = self.plan.rules, self.plan.layout
        settings = {
            "seq_length": rules.capacity,
            "packing": rules.packing,
            "shuffle": rules.shuffle,
            "seed": rules.seed,
            "layout": layout.name,
            "pad_to_multiple_of": layout.pad_to_multiple_of,
        }
        if rules.plans_batches:
            settings["batch_size"] = rules.batch_size
        if rules.max_segments is not None:
            settings["max_segments"] = rules.max_segments
        if rules.alone_beyond is not None:
            settings["alone_beyond"] = rules.alone_beyond
        if rules.share_prefixes:
            settings |= {"share_prefixes": rules.share_prefixes, "max_group_size": rules.max_group_size}
        return settings

    def _step_shape(self) -> dict[str, int]:
        _, world_size, accumulation, _ = self.geometry
        return {"world_size": world_size, "batch_size": self.plan.rules.batch_size, "accumulation": accumulation}

    def require_same_data_on_all_ranks(self, *, all_ranks_call: bool = False) -> None:
        """Every pass begins with this. A trainer calls it sooner, and can wait for a slow rank."""
        if (agreement := self._agreement()) is None or agreement.is_reached("plan"):
            return
        facts = self._packing_settings() | self._step_shape() | self.plan.facts()
        if not self.plan.uses_seed:
            del facts["seed"]
        agreement.require("plan", facts, all_ranks_call=all_ranks_call)
        for loader in self._source_loaders().values():
            loader.require_same_data_on_all_ranks(all_ranks_call=all_ranks_call)

    def _require_same_span(self, span: RowSpan, epoch: int) -> None:
        topic, agreement = f"{epoch}/{self.step_rows}/{span.first_row}", self._agreement()
        if agreement and not agreement.is_reached(topic) and (facts := self.plan.facts_of(span, epoch)):
            agreement.require(topic, facts)

    def _agreement(self) -> Agreement | None:
        if self.geometry.world_size * self.geometry.replicas > 1 and dist.is_available() and dist.is_initialized():
            return Agreement.of(self.plan, "evaluation" if self.evaluation else "training")
        return None


class TorchLoader(BatchLoader, DataLoader):  # type: ignore[misc]
    """The loader for code that accepts only a `DataLoader`: Fabric, and a resuming transformers Trainer.

    It looks like the loader of an iterable dataset, to which no framework adds a sampler.
    """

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
        whole_steps: bool = False,
        batch_limit: float = 1.0,
        history: History | None = None,
        # Lightning's `predict` makes a copy, and passes it the arguments of a DataLoader.
        **_: Any,
    ) -> None:
        BatchLoader.__init__(
            self,
            plan,
            geometry,
            num_workers=num_workers,
            pin_memory=pin_memory,
            evaluation=evaluation,
            whole_steps=whole_steps,
            batch_limit=batch_limit,
            history=history,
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
        """An epoch that the user has stated takes precedence over Fabric's count."""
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


class _EpochRelay(SequentialSampler):
    def __init__(self, loader: BatchLoader) -> None:
        super().__init__(loader)
        self.set_epoch = loader._take_trainers_epoch


def _collated(share: RankBatches, workers: int, pin_memory: bool) -> Iterable[dict[str, Any]]:
    if not (workers or pin_memory):
        return share.one_by_one()
    # With no generator of its own, the loader would draw from the one that dropout uses.
    settings: dict[str, Any] = {"num_workers": workers, "pin_memory": pin_memory, "generator": torch.Generator()}
    return chain.from_iterable(DataLoader(share, batch_size=None, collate_fn=list, **settings))


def _interleaved(loaders: Mapping[str, Any], *, sized: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every source's first batch, then each source at a rate that fits its size, so a short pass samples them all."""
    batches = {name: iter(loader) for name, loader in loaders.items()}
    taken = dict.fromkeys(loaders, 0)
    sizes = {name: len(loader) if sized else 1 for name, loader in loaders.items()}
    while taken:
        name = min(taken, key=lambda each: taken[each] / sizes[each])
        if (batch := next(batches[name], None)) is None:
            del taken[name]
        else:
            taken[name] += 1
            yield name, batch
