"""One rank's batches, and its place among them."""

import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from nemo_sft.core.arrays import sum_by_row
from nemo_sft.core.options import require_count
from nemo_sft.core.pairs import PAIRS_IN_STEP
from nemo_sft.loading.agreement import Agreement
from nemo_sft.loading.by_source import interleaved, parts_of
from nemo_sft.loading.history import History, RowRange
from nemo_sft.loading.plans import Plan, Stretch
from nemo_sft.loading.position import ORDER, STATE_VERSION, Position, dump_state, parse_state
from nemo_sft.loading.rank_batches import RankBatches
from nemo_sft.loading.stream_plan import StreamPlan
from nemo_sft.packing.schedule import Geometry, row_sums

# A pass of fewer batches is taken for a look at the data, after which the same epoch is expected again.
_BATCHES_OF_A_LOOK = 10


class Step(NamedTuple):
    """One optimiser step, over all ranks and accumulated batches."""

    targets: int
    # The sum of their weights: an int if each is 1.
    weight: float
    tokens: int
    # The share of its packs' cells that hold tokens; None for padded rows.
    fill: float | None
    # Where training stands once it is done.
    end: Position
    rows: RowRange
    # Where prefixes are shared: the cells that are computed for `tokens`.
    cells: int | None = None
    examples: int = 0


class Delivery(NamedTuple):
    step: Step
    ends_step: bool


@dataclass
class _Pass:
    batches: int = 0
    is_whole: bool = False


class BatchLoader:
    """Batches of a plan for one rank. Without a `geometry`, it follows `torch.distributed`.

    The pass that follows a whole pass is the next epoch, unless `set_epoch` names another. A loader for
    `evaluation` gives the same batches in every pass.
    """

    def __init__(
        self,
        plan: Plan,
        geometry: Geometry | None = None,
        *,
        num_workers: int = 0,
        pin_memory: bool = False,
        evaluation: bool = False,
    ) -> None:
        self.plan, self.num_workers, self.pin_memory = plan, num_workers, pin_memory
        self.evaluation = evaluation
        # Trainers look for `set_epoch` on the first, and DeepSpeed for the batch size on the second.
        self.sampler = _EpochRelay(self)
        self.batch_sampler = BatchSampler(self.sampler, plan.rules.batch_size, drop_last=False)
        self.epoch = 0
        self.position = Position()
        # A trainer's loaders share one.
        self.history = History()
        # A trainer that fetches ahead sets this. Batches then wait here, and count as trained on `confirm`.
        self.in_flight: deque[Delivery] | None = None
        # A trainer that ends its epochs early sets this, so that the last step counts only the batches that it runs.
        self.batch_limit: int | None = None
        # An engine that cannot step after fewer batches than usual sets this. Fillers then complete a short step.
        self.whole_steps = False
        # Where sources are evaluated apart: the source of each batch that this pass has given.
        self.sources_given: list[str] = []
        self._geometry = geometry
        # Of the pass that was begun last. Naming an epoch replaces it, so that the pass no longer counts.
        self._pass = _Pass()
        self._resume: Position | None = None

    @property
    def geometry(self) -> Geometry:
        # Never remembered: a script may ask for the length before its ranks have started.
        if self._geometry is None and dist.is_available() and dist.is_initialized():
            return Geometry(dist.get_rank(), dist.get_world_size())
        return self._geometry or Geometry()

    @property
    def step_rows(self) -> int:
        return self.geometry.step_rows(self.plan.rules.batch_size)

    @property
    def batches_done(self) -> int:
        """Batches of this rank that come before `position`, in its epoch."""
        return self.position.rows // self.step_rows * self.geometry.accumulation

    def __len__(self) -> int:
        if self.plan.rows is None:
            raise TypeError("A stream's length is not known.")
        if loaders := self._source_loaders():
            return sum(map(len, loaders.values()))
        batches = -(-self.plan.rows // (self.geometry.world_size * self.plan.rules.batch_size))
        return batches + -batches % self.geometry.accumulation if self.whole_steps else batches

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        if self.evaluation:
            return
        self.epoch, self._pass = require_count("epoch", epoch, minimum=0), _Pass()
        if self._resume is None and epoch != self.position.epoch:
            self.position = Position(self.epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A generator, because Lightning makes the iterator before it sets the epoch or restores the state.
        self.require_same_data_on_all_ranks()
        if loaders := self._source_loaders():
            self.sources_given.clear()
            for name, batch in interleaved(loaders, sized=self.plan.rows is not None):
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
        if self.in_flight is not None:
            self.in_flight.clear()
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

    def _batches(self, start: Position) -> Iterator[dict[str, Any]]:
        accumulation = self.geometry.accumulation
        for stretch in self._stretches(start):
            self._require_same_stretch(stretch, start.epoch)
            # Between processes, each tensor of a run would take a file descriptor.
            sizes = {"whole_steps": self.whole_steps, "in_runs": not self._collating_workers}
            share = RankBatches(stretch, self.plan.rules, self.plan.layout, self.geometry, **sizes)
            steps = self._steps(stretch, start)
            for index, batch in enumerate(self._collate(share)):
                if index % accumulation == 0:
                    step = next(steps)
                ends_step = (index + 1) % accumulation == 0 or index + 1 == share.batches
                if self.in_flight is not None:
                    self.in_flight.append(Delivery(step, ends_step))
                elif ends_step:
                    self.position = step.end
                    self.history.record(step.rows)
                yield batch | {PAIRS_IN_STEP: step.examples // 2} if self.plan.holds_pairs else batch

    def _source_loaders(self) -> dict[str, "BatchLoader"]:
        """They are all open at once, so they share the workers."""
        parts = parts_of(self.plan)
        settings: dict[str, Any] = {"pin_memory": self.pin_memory, "evaluation": True}
        return {
            name: BatchLoader(plan, self.geometry, num_workers=self.num_workers // len(parts), **settings)
            for name, plan in parts.items()
        }

    def _choose_epoch(self) -> None:
        """A trainer that confirms its batches names each epoch itself."""
        if self._pass.is_whole and not self.evaluation and self.in_flight is None:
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

    def require_same_data_on_all_ranks(self, *, all_ranks_call: bool = False) -> None:
        """Every pass begins with this. A trainer calls it sooner, and can wait for a slow rank."""
        if (agreement := self._agreement()) is None or agreement.is_reached("plan"):
            return
        agreement.require("plan", self._facts(), all_ranks_call=all_ranks_call)
        for loader in self._source_loaders().values():
            loader.require_same_data_on_all_ranks(all_ranks_call=all_ranks_call)

    def _agreement(self) -> Agreement | None:
        if self.geometry.world_size > 1 and dist.is_available() and dist.is_initialized():
            return Agreement.of(self.plan, "evaluation" if self.evaluation else "training")
        return None

    def _facts(self) -> dict[str, Any]:
        """All that decides the steps."""
        if parts := parts_of(self.plan):
            return {"the list of sources": list(parts)}
        facts = self._packing_settings() | self._step_shape()
        if isinstance(self.plan, StreamPlan):  # Its identity would hash whole files.
            first = [chunk.examples.checksum() for chunk in islice(self.plan.stream.encode(), 1)]
            facts["the checksum of the stream's first rows"] = first
        else:
            facts |= self.plan.identity(STATE_VERSION)
            facts["the checksum of the packs"] = facts.pop(ORDER)
        if not self.plan.rules.shuffle and not facts.get("mixture shares, in examples an epoch"):
            del facts["seed"]
        return facts

    def _require_same_stretch(self, stretch: Stretch, epoch: int) -> None:
        """A stream's later rows are known only once they are read."""
        topic = f"{epoch}/{self.step_rows}/{stretch.first_row}"
        if self.plan.rows is None and (agreement := self._agreement()) and not agreement.is_reached(topic):
            rows = f"the checksum of the stream from pack {stretch.first_row:,} of epoch {epoch}"
            facts = {rows: stretch.examples.take(stretch.packs.members).checksum(), "its end": stretch.ends_epoch}
            agreement.require(topic, facts)

    def begin_step(self, number: int, *, batch: int = 0, accumulation: int | None = None) -> None:
        """Put on record that the oldest batch in flight belongs to the trainer's step of this number.

        A trainer whose `accumulation` is no longer this loader's also says which `batch` of the epoch that is.
        """
        if not self.in_flight:
            return
        rows, (_, world_size, own) = self.in_flight[0].step.rows, self.geometry
        if accumulation and accumulation != own:
            if world_size > 1 and accumulation % own:  # Its rows are not consecutive, so the step has no record.
                self.history.skip(number)
                return
            size = self.step_rows // own
            first, end = (batch - batch % accumulation) * size, min(rows.end, (batch + 1) * size)
            rows = RowRange(
                rows.epoch, rows.group, accumulation * size, first, end, rows.ends_epoch and end == rows.end
            )
        self.history.record(rows, number)

    def steps_from(self, start: Position) -> Iterator[Step]:
        """The rest of an epoch's steps, without their batches."""
        start = start._replace(group=start.group or self.step_rows)
        return (step for stretch in self._stretches(start) for step in self._steps(stretch, start))

    def confirm(self) -> Delivery | None:
        """Count the oldest batch in flight as trained. The position moves by whole steps, as the weights do."""
        delivery = self.in_flight.popleft() if self.in_flight else None
        if delivery is not None and delivery.ends_step:
            self.position = delivery.step.end
        return delivery

    def state_dict(self) -> dict[str, Any]:
        return dump_state(self.position, self._settings(STATE_VERSION), self._step_shape(), self.history.to_plain())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resume = self.position = parse_state(
            state, self._settings, self._step_shape(), self.plan.advice_on_defaults
        )
        self.epoch, self._pass = self.position.epoch, _Pass()
        if "history" in state:
            self.history.restore(state["history"], self.position)
        else:
            self.history.assume(self.position, self.plan.rows, math.prod(state["step"].values()))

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
        if rules.packing == "first_fit":
            settings["batch_size"] = rules.batch_size
        if rules.max_segments is not None:
            settings["max_segments"] = rules.max_segments
        if rules.share_prefixes:
            settings |= {"share_prefixes": True, "max_group_size": rules.max_group_size}
        return settings

    def _step_shape(self) -> dict[str, int]:
        _, world_size, accumulation = self.geometry
        return {"world_size": world_size, "batch_size": self.plan.rules.batch_size, "accumulation": accumulation}

    def _stretches(self, start: Position) -> Iterator[Stretch]:
        batch_rows = self.geometry.world_size * self.plan.rules.batch_size
        for stretch in self.plan.stretches(start, self.step_rows):
            room = None if self.batch_limit is None else self.batch_limit * batch_rows - stretch.first_row
            if room is not None and room < len(stretch.packs.offsets):
                if room > 0:
                    yield stretch.rows_between(0, room)._replace(ends_epoch=True)
                return
            yield stretch

    def _steps(self, stretch: Stretch, start: Position) -> Iterator[Step]:
        rules, step_rows, rows = self.plan.rules, self.step_rows, len(stretch.packs.offsets) - 1
        firsts = np.maximum(np.arange(-(stretch.first_row % step_rows), rows, step_rows), 0)
        examples, (members, offsets) = stretch.examples, stretch.packs
        cells = self.plan.layout.slots(examples.lengths, examples.known_lengths)
        targets, tokens = (
            np.add.reduceat(row_sums(stretch.packs, values), firsts).tolist()
            for values in (examples.target_counts, cells)
        )
        weights = targets
        if (sums := examples.weight_sums) is not None:
            weights = np.add.reduceat(sum_by_row(sums[members], offsets, np.float64), firsts).tolist()
        used = tokens if stretch.work is None else np.add.reduceat(stretch.work["cells"], firsts).tolist()
        bounds = [*firsts.tolist(), rows]
        for index, end in enumerate(bounds[1:]):
            fill = used[index] / ((end - bounds[index]) * rules.capacity) if rules.packing and rules.capacity else None
            if stretch.ends_epoch and end == rows:
                position = Position(start.epoch + 1)
            else:
                position = Position(
                    start.epoch,
                    stretch.first_row + end,
                    start.group,
                    stretch.chunk,
                    stretch.rows_before_chunk,
                    stretch.buffer,
                )
            edges = stretch.first_row + bounds[index], stretch.first_row + end
            taken = RowRange(start.epoch, start.group, step_rows, *edges, position.epoch > start.epoch)
            count = int(stretch.packs.offsets[end] - stretch.packs.offsets[bounds[index]])
            computed = None if used is tokens else used[index]
            yield Step(targets[index], weights[index], tokens[index], fill, position, taken, computed, examples=count)

    @property
    def _collating_workers(self) -> int:
        """A stream's workers are busy encoding."""
        return 0 if self.plan.rows is None else self.num_workers

    def _collate(self, share: RankBatches) -> Iterable[dict[str, Any]]:
        if not (self._collating_workers or self.pin_memory):
            return share.one_by_one()
        # With no generator of its own, the loader would draw from the one that dropout uses.
        runs = DataLoader(
            share,
            batch_size=None,
            collate_fn=list,
            num_workers=self._collating_workers,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),
        )
        return chain.from_iterable(runs)

    def _take_trainers_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)


class _EpochRelay(SequentialSampler):
    def __init__(self, loader: BatchLoader) -> None:
        super().__init__(loader)
        self.set_epoch = loader._take_trainers_epoch
