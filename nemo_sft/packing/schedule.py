"""From lengths to rows, from rows to global steps, and from steps to ranks.

The order is a pure function of the seed, the epoch and the position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import xxhash

from nemo_sft.core.arrays import offsets_of, round_up, sum_by_row
from nemo_sft.packing.packer import Packs, first_fit, plan_packs, select_rows

# Padded rows are sorted within this many steps: wide enough to pad little, narrow enough to stay shuffled.
_STEPS_SORTED_TOGETHER = 32
_PLANNING_ATTEMPTS = 4
# Between two powers of two there are 2 ** this many padded widths: little padding, and few shapes for a GPU to plan.
_WIDTH_BITS = 3
_LEAST_WIDTH_STEP = 8
_LEAST_SHARE = 1e-200

Packing: TypeAlias = bool | Literal["first_fit", "by_length"]
Sharing: TypeAlias = bool | Literal["rows"]


@dataclass(frozen=True, kw_only=True)
class PackingRules:
    """How examples become rows. A row is a pack, or one example when `packing` is False.

    With "by_length", a batch is padded examples that take at most the cells of `batch_size` packs. It counts as that
    many rows, of which the first lists its examples.
    """

    capacity: int | None
    # Whether the capacity was worked out from the data. A longer example is then a pack of its own, and not an error.
    soft_capacity: bool = False
    packing: Packing = True
    batch_size: int = 1
    shuffle: bool = True
    seed: int = 0
    # The most examples in a pack.
    max_segments: int | None = None
    # Whether packs are trees, and the most examples that are brought together for a prefix that they share.
    # With "rows", only the examples that were made of one row of the data are.
    share_prefixes: Sharing = False
    max_group_size: int | None = None
    # With "by_length", a longer example has a batch to itself, and no padding.
    alone_beyond: int | None = None

    @property
    def pads(self) -> bool:
        """Whether a batch has one example a row."""
        return self.packing in (False, "by_length")

    @property
    def plans_batches(self) -> bool:
        """Whether `batch_size` consecutive rows belong together."""
        return self.packing in ("first_fit", "by_length")

    def padded_widths(self, lengths: np.ndarray, multiple: int) -> np.ndarray:
        """With "by_length": the width of a batch whose longest example has each of these lengths."""
        lengths = np.asarray(lengths, np.int64)
        steps = np.maximum(2 ** np.maximum(np.frexp(lengths)[1] - 1 - _WIDTH_BITS, 0), _LEAST_WIDTH_STEP)
        widths = round_up(-(-lengths // steps) * steps, multiple)
        if self.capacity is not None:
            widths = np.minimum(widths, np.maximum(round_up(lengths, multiple), self.capacity))
        return widths if self.alone_beyond is None else np.minimum(widths, np.maximum(lengths, self.alone_beyond))

    def rng(self, *key: int) -> np.random.Generator | None:
        # A spawn key, unlike a sum or a plain tuple, gives (1, 0) and (0, 1) and (1,) streams of their own.
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key)) if self.shuffle else None


class Geometry(NamedTuple):
    """Who trains: this process is one of `world_size`, and each runs `accumulation` batches a step."""

    rank: int = 0
    world_size: int = 1
    accumulation: int = 1
    # The processes that each rank stands for. Under sequence or tensor parallelism, a group gets the same batches.
    replicas: int = 1

    @classmethod
    def in_groups(cls, process: int, processes: int, replicas: int, accumulation: int = 1) -> "Geometry":
        """That of a process, where each `replicas` consecutive ones are a rank."""
        return cls(process // replicas, max(processes // replicas, 1), accumulation, replicas)

    def step_rows(self, batch_size: int) -> int:
        return self.world_size * self.accumulation * batch_size


def normalised(weights: Sequence[float] | np.ndarray) -> np.ndarray:
    """Shares that sum to 1. None is so small that a size divided by it would overflow."""
    values = np.asarray(weights, float)
    # Scaling by a power of two is exact, and keeps the sum finite.
    values = np.ldexp(values, -np.frexp(values.max())[1])
    return np.maximum(values / values.sum(), _LEAST_SHARE)


def draw_counts(sizes: Sequence[int], weights: Sequence[float], total: int | None) -> list[int]:
    """Examples an epoch from each source, in proportion to `weights`.

    With no `total`, the epoch is just long enough to hold every example of every source.
    """
    shares = normalised(weights)
    if total is None:
        wanted = np.rint(shares * np.max(np.asarray(sizes) / shares))
        return [int(count) for count in wanted]
    counts = np.floor(shares * total).astype(np.int64)
    counts[np.argsort(counts - shares * total, kind="stable")[: total - counts.sum()]] += 1
    return counts.tolist()


class Mix:
    """A fixed list of places, each filled every epoch by an example of about the same length from the same source.

    Packs are planned over the places, so every epoch takes the same number of steps. Within a source, the examples
    take turns: at any epoch's end, their numbers of draws differ by at most one.
    """

    def __init__(self, lengths: Sequence[np.ndarray], counts: Sequence[int], seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._counts = counts
        self._ranked: list[np.ndarray] = []
        self._phases: list[int] = []
        start = 0
        for source in lengths:
            shuffled = rng.permutation(len(source))
            self._ranked.append(start + shuffled[np.argsort(source[shuffled], kind="stable")])
            self._phases.append(int(rng.integers(len(source))))
            start += len(source)
        longest = self._pick([len(ranked) - 1 for ranked in self._ranked])
        # The most that each place ever has to hold.
        self.lengths = np.concatenate(lengths)[longest]

    def examples(self, epoch: int) -> np.ndarray:
        """For each place, the index of its example among all the sources' examples, end to end."""
        sources = zip(self._phases, self._counts, self._ranked, strict=True)
        return self._pick([(phase + epoch * count) % len(ranked) for phase, count, ranked in sources])

    def _pick(self, phases: Sequence[int]) -> np.ndarray:
        """Systematic sampling: evenly spaced picks from each source, sorted by length."""
        sources = zip(phases, self._counts, self._ranked, strict=True)
        return np.concatenate(
            [ranked[(np.arange(count) * len(ranked) + phase) // count] for phase, count, ranked in sources]
        )


def arrange(
    lengths: np.ndarray, rules: PackingRules, rng: np.random.Generator | None, group: int, head: int = 0
) -> Packs:
    """Rows in training order. Padded rows of similar length come `group` together, after `head` ungrouped ones."""
    if rules.packing is True and rules.capacity:
        return plan_packs(lengths, rules.capacity, rng, rules.max_segments)
    order = np.arange(len(lengths)) if rng is None else rng.permutation(len(lengths))
    if rules.packing == "by_length" and rules.capacity:
        batches = _padded_batches(order[np.argsort(-lengths[order], kind="stable")], lengths, rules)
        earliest = np.minimum.reduceat(batches.members, batches.offsets[:-1])
        members, offsets = select_rows(batches, np.argsort(earliest) if rng is None else rng.permutation(len(earliest)))
        return Packs(members, offsets.repeat(rules.batch_size)[rules.batch_size - 1 :])
    if rules.packing and rules.capacity:
        members, offsets = first_fit(lengths[order], rules.capacity, rules.batch_size, rules.max_segments)
        return Packs(order[members], offsets)
    if rng is not None:
        grouped = order[head : head + max(len(order) - head, 0) // group * group]
        window = np.arange(len(grouped)) // (group * _STEPS_SORTED_TOGETHER)
        by_length = grouped[np.lexsort((-lengths[grouped], window))]
        grouped[:] = rng.permutation(by_length.reshape(-1, group)).ravel()
    return Packs(order, np.arange(len(order) + 1))


def _padded_batches(widest_first: np.ndarray, widths: np.ndarray, rules: PackingRules) -> Packs:
    """Runs of these examples, each as many as fit in a batch at the width of its first."""
    distinct, counts = np.unique(widths, return_counts=True)
    offsets = [np.zeros(1, np.int64)]
    for width, end in zip(distinct[::-1].tolist(), offsets_of(counts[::-1])[1:].tolist(), strict=True):
        size = max((rules.capacity or 0) * rules.batch_size // width, 1)
        if (start := int(offsets[-1][-1])) < end:
            offsets.append(np.arange(start, end, size) + size)
    return Packs(widest_first, np.minimum(np.concatenate(offsets), len(widths)))


class Schedule:
    """Every epoch's rows. All epochs have the same number, since trainers ask for the length only once.

    For a mixture, `lengths` are those of the places of a `Mix`, and `draws` gives the example in each place.
    """

    def __init__(
        self, lengths: np.ndarray, rules: PackingRules, draws: Callable[[int], np.ndarray] | None = None
    ) -> None:
        self._lengths, self._rules, self._draws = lengths, rules, draws
        self._first = arrange(lengths, rules, rules.rng(0, 0), group=1) if rules.packing else None
        self.rows = len(lengths) if self._first is None else len(self._first.offsets) - 1

    def epoch(self, epoch: int, group: int) -> Packs:
        """`group` is the size of a step, for which padded rows of similar length are put together."""
        packs = self._places(epoch, group)
        return packs if self._draws is None else packs._replace(members=self._draws(epoch)[packs.members])

    def drawn(self, epoch: int) -> np.ndarray:
        """The examples of an epoch, source by source."""
        return np.arange(len(self._lengths)) if self._draws is None else self._draws(epoch)

    def _places(self, epoch: int, group: int) -> Packs:
        if self._first is None:
            return arrange(self._lengths, self._rules, self._rules.rng(epoch, 0), group)
        rng = self._rules.rng(epoch, 0)
        if epoch == 0 or rng is None:
            return self._first
        for _ in range(_PLANNING_ATTEMPTS):
            packs = arrange(self._lengths, self._rules, rng, group)
            if len(packs.offsets) - 1 == self.rows:
                return packs
        return self._refill(self._first, rng)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the first epoch, which shows when another release of this package or NumPy changes the order."""
        return xxhash.xxh3_64_hexdigest(np.concatenate(self._places(0, group=2), dtype="<i8").data)

    def _refill(self, packs: Packs, rng: np.random.Generator) -> Packs:
        """The same pack shapes in a new order, each place going to a random example of the same length."""
        shuffled = rng.permutation(len(self._lengths))
        substitute = np.empty_like(shuffled)
        substitute[np.argsort(self._lengths, kind="stable")] = shuffled[
            np.argsort(self._lengths[shuffled], kind="stable")
        ]
        together = self._rules.batch_size if self._rules.plans_batches else 1
        rows = rng.permutation(np.arange(self.rows).reshape(-1, together)).ravel()
        return select_rows(Packs(substitute[packs.members], packs.offsets), rows)


def deal(
    packs: Packs,
    lengths: np.ndarray,
    rules: PackingRules,
    geometry: Geometry,
    skip: int = 0,
    costs: np.ndarray | None = None,
    steps_before: int = 0,
) -> np.ndarray:
    """This rank's rows, as [batches, batch_size], -1 marking an empty place. Every rank gets as many batches.

    A step is a run of consecutive rows, whatever the geometry. The first `skip` places of the first step are taken
    by rows trained earlier, which `packs` leaves out. Without `costs` for the rows, their attention is what differs.
    A resumed run says how many `steps_before` an unbroken one would have dealt with these, to give each rank its rows.
    """
    rank, world_size, *_ = geometry
    batch_size, count = rules.batch_size, len(packs.offsets) - 1
    step_rows = geometry.step_rows(batch_size)
    places = np.full(-(-(skip + count) // step_rows) * step_rows, -1)
    first_step = min(count, step_rows - skip)
    places[:first_step] = np.arange(first_step)
    places[step_rows : skip + count] = np.arange(first_step, count)
    batches = -(-(skip + count) // (world_size * batch_size))
    if world_size == 1 or (rules.plans_batches and costs is None):
        return places.reshape(-1, world_size, batch_size)[:batches, rank]
    if costs is None:
        costs = sum_by_row(np.square(lengths[packs.members], dtype=np.int64), packs.offsets)
    # The costliest row first, dealt back and forth, so that ranks finish each batch and each step together.
    together = batch_size if rules.plans_batches else 1
    steps = places.reshape(-1, step_rows // together, together)
    order = np.argsort(-np.append(costs, -1)[steps].sum(axis=2), axis=1, kind="stable")
    rounds = np.take_along_axis(steps, order[:, :, None], axis=1).reshape(-1, world_size, together)
    rounds_before = steps_before * (step_rows // together // world_size)
    seats = np.where((np.arange(len(rounds)) + rounds_before) % 2, world_size - 1 - rank, rank)
    return rounds[np.arange(len(rounds)), seats].reshape(-1, batch_size)[:batches]
