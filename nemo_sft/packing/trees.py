"""Packs of trees, in which a prefix that several examples start with is computed once.

The planner sees no tokens. It is given the examples in sorted order, and the tokens that each shares with the last:

    example   tokens      shared
    2         A B C D     0
    0         A B C E F   3
    1         A G         1

Any two examples share the least of the counts between them, so the size of any subset's tree follows from the counts.

From the root down, the tree of all examples is divided until each branch fits a pack. From the leaves up, the branches
of each fork are then joined at random into as few trees as fit, paying once a tree for the tokens above the fork. The
root's trees are the packs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nemo_sft.core.arrays import offsets_of
from nemo_sft.packing.packer import Packs, plan_packs, select_rows
from nemo_sft.packing.schedule import PackingRules

# The columns of a load. A tree gathers at most as many keys as its examples have tokens.
CELLS, TOKENS, TARGETS, EXAMPLES = range(4)


DEFAULT_GROUP_SIZE = 16
# A pack's bounds, as multiples of its cells. Its examples' tokens are the most keys that attention gathers for it.
TOKENS_PER_CELL = 16
TARGETS_PER_CELL = 4

# Examples that merely open with the same few words are not worth bringing together.
_LEAST_GAIN = 8
# Small groups with so widespread a prefix would often meet again by chance, and leave their packs part empty.
_WIDESPREAD_EXAMPLES = 256
_WIDESPREAD_SHARE = 1 / 32
# An exact fit is searched for at forks that fill this many packs, and at only so many of those on one level.
_PACKS_WORTH_A_SEARCH = 3
_MOST_SEARCHES = 2000
# That search counts only cells, so the other bounds must be this far from binding.
_SLACK_FOR_A_SEARCH = 0.8
_FULL = 0.99
_TOLERATED_WASTE = 0.003
_CUTTING_ROUNDS = 8


class PrefixOrder(NamedTuple):
    """`examples[k]` starts with `shared[k]` of the tokens of `examples[k - 1]`."""

    examples: np.ndarray
    shared: np.ndarray


class Trees(NamedTuple):
    """Tree i holds `members[offsets[i]:offsets[i + 1]]`, each with `shared` tokens of the one before it there."""

    members: np.ndarray
    offsets: np.ndarray
    shared: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def packs(self) -> Packs:
        return Packs(self.members, self.offsets)

    def select(self, rows: np.ndarray) -> "Trees":
        places, offsets = select_rows(Packs(np.arange(len(self.members)), self.offsets), rows)
        return Trees(self.members[places], offsets, self.shared[places])

    def cut(self, rows: np.ndarray, costs: np.ndarray) -> "Trees":
        """Each of `rows`, which have several members, as two trees. The second starts with its cheapest member."""
        places, offsets = select_rows(Packs(np.arange(len(self.members)), self.offsets), rows)
        costs = costs[places].astype(float)
        costs[offsets[:-1]] = np.inf
        cheapest = np.flatnonzero(costs == np.minimum.reduceat(costs, offsets[:-1]).repeat(np.diff(offsets)))
        cuts = places[cheapest[cheapest.searchsorted(offsets[:-1])]]
        shared = self.shared.copy()
        shared[cuts] = 0
        return Trees(self.members, np.sort(np.concatenate([self.offsets, cuts])), shared)


class SortedExamples(NamedTuple):
    """Examples sorted by their tokens. Each array has a value for each place in that order.

    `lengths` counts the tokens that take a cell.
    """

    examples: np.ndarray
    shared: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray
    # Where a place stands for several examples: the tokens of all, which are more than their cells.
    unshared: np.ndarray | None = None

    @classmethod
    def of(
        cls, order: PrefixOrder, lengths: np.ndarray, targets: np.ndarray, tokens: np.ndarray | None = None
    ) -> "SortedExamples":
        places = order.examples
        return cls(*order, lengths[places], targets[places], None if tokens is None else tokens[places])

    @property
    def tokens(self) -> np.ndarray:
        return self.lengths if self.unshared is None else self.unshared

    @property
    def tree_sizes(self) -> np.ndarray:
        """The cells of each run of examples that share a prefix."""
        return np.add.reduceat(self.lengths - self.shared, np.flatnonzero(self.shared == 0), dtype=np.int64)

    def drawn(self, examples: np.ndarray) -> "SortedExamples":
        """The sorted order of these examples alone. An example that is drawn twice shares all its tokens."""
        times = np.bincount(examples, minlength=len(self.examples))[self.examples]
        places = np.arange(len(self.examples)).repeat(times)
        return self.grouped(places, np.zeros_like(places))

    def with_repeats_apart(self) -> "SortedExamples":
        """Second copies follow all first ones, and share only with each other. So copies meet only by chance."""
        places = np.arange(len(self.examples))
        is_copy = (self.shared == self.lengths) & (self.lengths == np.roll(self.lengths, 1))
        return self.grouped(places, places - np.maximum.accumulate(places * ~is_copy)) if is_copy.any() else self

    def within(self, capacity: int) -> "SortedExamples":
        """The same, with each longer example taken to fill a pack, and to share nothing."""
        longer = self.lengths > capacity
        shared = np.where(longer | np.roll(longer, 1), 0, self.shared)
        return self._replace(shared=shared, lengths=np.minimum(self.lengths, capacity))

    def grouped(self, places: np.ndarray, labels: np.ndarray) -> "SortedExamples":
        """These places, ordered by their labels. Examples with different labels share nothing."""
        places, _, shared = self.trees(places, labels)
        unshared = None if self.unshared is None else self.unshared[places]
        return SortedExamples(self.examples[places], shared, self.lengths[places], self.targets[places], unshared)

    def trees(self, places: np.ndarray, labels: np.ndarray) -> Trees:
        """One tree of places for each label, in the labels' order. `places` ascend."""
        order = np.argsort(labels, kind="stable")
        members, follows = places[order], np.diff(labels[order], prepend=-1) == 0
        later = np.flatnonzero(follows)
        shared = np.zeros(len(members), np.int32)
        shared[later] = self._shared_by(members[later - 1], members[later])
        return Trees(members, np.append(np.flatnonzero(~follows), len(members)), shared)

    def loads(self, trees: Trees) -> np.ndarray:
        """For each tree of places: its cells, tokens, targets and examples."""
        lengths = self.lengths[trees.members]
        columns = (lengths - trees.shared, self.tokens[trees.members], self.targets[trees.members])
        sums = [np.diff(offsets_of(values)[trees.offsets]) for values in columns]
        return np.column_stack([*sums, np.diff(trees.offsets)])

    def common_depth(self) -> int:
        """The length of the longest prefix that more than half of the examples have. The middle one is among them."""
        middle = len(self.examples) // 2
        before, after = self.shared[middle:0:-1], self.shared[middle + 1 :]
        with_middle = np.concatenate([*map(np.minimum.accumulate, (before, after)), self.lengths[[middle]]])
        return int(np.sort(with_middle)[-middle - 1])

    def _shared_by(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Range minima from a sparse table, of which one level is held at a time."""
        shared = self.lengths[later].astype(np.int32)
        levels = np.frexp(later - earlier)[1] - 1
        least = self.shared
        for level in range(levels.max(initial=-1) + 1):
            width, asked = 1 << level, np.flatnonzero(levels == level)
            shared[asked] = np.minimum(least[earlier[asked] + 1], least[later[asked] + 1 - width])
            least = np.minimum(least[:-width], least[width:])
        return shared


class _Branches(NamedTuple):
    """Trees that hang from the forks of one level. A tree is known by the place of one of its examples."""

    places: np.ndarray
    forks: np.ndarray
    loads: np.ndarray


class _Level(NamedTuple):
    """Forks too large for one tree. Fork i holds the places from `starts[i]` to `ends[i]`."""

    starts: np.ndarray
    ends: np.ndarray
    # The tokens that all of a fork's examples share.
    depths: np.ndarray
    # The most load of each of its trees.
    limits: np.ndarray
    # Its fork on the level above.
    parents: np.ndarray
    # The branches that fit whole.
    leaves: _Branches


def plan_trees(ordered: SortedExamples, rules: PackingRules, rng: np.random.Generator | None) -> Trees:
    """Packs of places in the sorted order. Without `rng`, the plan depends on the examples alone."""
    return _Planner(ordered, rules, rng or np.random.default_rng(0)).packs()


class _Planner:
    def __init__(self, ordered: SortedExamples, rules: PackingRules, rng: np.random.Generator) -> None:
        self._ordered, self._rng, self._count = ordered, rng, len(ordered.examples)
        cells, most = rules.capacity or 0, rules.max_segments or self._count
        self._pack_limits = np.array([cells, cells * TOKENS_PER_CELL, cells * TARGETS_PER_CELL, most])
        self._group_size = min(rules.max_group_size or most, most)
        # A cut fills packs better, and computes a prefix twice. That is not worth it for the long prefix of one row.
        self._cutting_rounds = 1 if rules.share_prefixes == "rows" else _CUTTING_ROUNDS
        self._common_depth = ordered.common_depth()
        # For each place, a place in the same tree. Following these leads to the one by which the tree is known.
        self._owners = np.zeros(self._count, np.int64)

    def packs(self) -> Trees:
        risen = _Branches(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, 4), np.int64))
        for level in reversed(list(self._levels())):
            branches = _Branches(*map(np.concatenate, zip(level.leaves, risen, strict=True)))
            # Nearly every pack is made at the root or below the common prefix, so it pays to cut trees there.
            main = (level.parents < 0) | (
                self._is_common(level.starts, level.ends) & (level.depths == self._common_depth)
            )
            others = _Branches(*(values[~main[branches.forks]] for values in branches))
            joined = [self._fill(level, fork) for fork in np.flatnonzero(main)]
            joined += [self._join(others, level)] if len(others.places) else []
            risen = _Branches(*map(np.concatenate, zip(*joined, strict=True)))
            risen = risen._replace(forks=level.parents[risen.forks])
        return self._trees(0, self._count)

    def _is_common(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return 2 * (ends - starts) > self._count

    def _limits(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """A prefix of very many examples, such as a system prompt, is not bounded by `max_group_size`."""
        limits = np.tile(self._pack_limits, (len(starts), 1))
        is_widespread = ends - starts > max(_WIDESPREAD_EXAMPLES, _WIDESPREAD_SHARE * self._count)
        limits[~(self._is_common(starts, ends) | is_widespread), EXAMPLES] = self._group_size
        return limits

    def _levels(self) -> Iterator[_Level]:
        """The levels from the root down. This also sets the owner of each leaf's places."""
        ordered = self._ordered
        totals = [offsets_of(values) for values in (ordered.lengths - ordered.shared, ordered.tokens, ordered.targets)]
        starts, ends, parents = np.array([0]), np.array([self._count]), np.array([-1])
        while (ends - starts > 1).any():
            edges, bounds = _ranges(starts + 1, ends)
            depths = np.minimum.reduceat(ordered.shared[edges], bounds[:-1]).astype(np.int64)
            reach = depths + _LEAST_GAIN
            above_common = self._is_common(starts, ends) & (depths < self._common_depth)
            reach[above_common] = np.minimum(reach[above_common], self._common_depth)
            firsts = np.sort(np.concatenate([starts, edges[ordered.shared[edges] < reach.repeat(np.diff(bounds))]]))
            forks = starts.searchsorted(firsts, "right") - 1
            lasts = np.minimum(np.append(firsts[1:], self._count), ends[forks])

            loads = np.column_stack([*(total[lasts] - total[firsts] for total in totals), lasts - firsts])
            loads[:, CELLS] += ordered.shared[firsts]
            fit = (loads <= self._limits(firsts, lasts)).all(axis=1) | (lasts - firsts == 1)
            places, bounds = _ranges(firsts[fit], lasts[fit])
            self._owners[places] = firsts[fit].repeat(np.diff(bounds))
            leaves = _Branches(firsts[fit], forks[fit], loads[fit])
            yield _Level(starts, ends, depths, self._limits(starts, ends), parents, leaves)
            starts, ends, parents = firsts[~fit], lasts[~fit], forks[~fit]

    def _trees(self, start: int, end: int) -> Trees:
        owners = self._owners[start:end]
        while not np.array_equal(further := self._owners[owners], owners):
            owners[:] = further
        return self._ordered.trees(np.arange(start, end), owners)

    def _join(self, branches: _Branches, level: _Level) -> _Branches:
        into, joined = _joined(branches, level, self._rng, _PACKS_WORTH_A_SEARCH)
        self._owners[branches.places] = joined.places[into]
        return joined

    def _fill(self, level: _Level, fork: int) -> _Branches:
        """Join one fork's branches. Where they are too large to fill packs, cut some in two, if that saves packs."""
        start, end = level.starts[fork], level.ends[fork]
        trees, owners = self._trees(start, end), self._owners.copy()
        full: list[_Branches] = []
        best: list[_Branches] = []
        fewest, failures = self._count + 1, 0
        for _ in range(self._cutting_rounds):
            branches = _Branches(
                trees.members[trees.offsets[:-1]], np.full(trees.rows, fork), self._ordered.loads(trees)
            )
            into, joined = _joined(branches, level, self._rng, 0)
            owners[trees.members] = joined.places[into].repeat(np.diff(trees.offsets))
            packs = sum(len(each.places) for each in (*full, joined))
            if packs < fewest:
                best, fewest, failures = [*full, joined], packs, 0
                self._owners[start:end] = owners[start:end]
            else:
                failures += 1
            used = (joined.loads / level.limits[fork]).max(axis=1)
            loose = used < _FULL
            if failures > 1 or (1 - used[loose]).sum() < max(1, _TOLERATED_WASTE * packs):
                break
            full.append(_Branches(*(values[~loose] for values in joined)))
            trees = trees.select(np.flatnonzero(loose[into]))
            if not len(several := np.flatnonzero(np.diff(trees.offsets) > 1)):
                break
            chosen = self._rng.permutation(several)[: -(-len(several) // 2)]
            trees = trees.cut(chosen, trees.shared + _LEAST_GAIN * self._rng.random(len(trees.shared)))
        return _Branches(*map(np.concatenate, zip(*best, strict=True)))


def _joined(
    branches: _Branches, level: _Level, rng: np.random.Generator, worth_a_search: int
) -> tuple[np.ndarray, _Branches]:
    """For each branch the tree that it joins, and those trees. Whatever else they turn out to share is a saving."""
    above = np.zeros_like(level.limits)
    above[:, CELLS] = level.depths
    rooms, sizes = level.limits - above, branches.loads - above[branches.forks]
    shares = sizes / np.maximum(rooms, 1)[branches.forks]
    # Large branches come last, lest they stand between small ones that fit together.
    largest = shares.max(axis=1)
    order = np.argsort(
        2 * branches.forks + np.where(largest > 0.5, largest, rng.random(len(largest)) / 2), kind="stable"
    )
    forks = branches.forks[order]
    opens = np.diff(forks, prepend=-1) != 0
    bounds = np.append(np.flatnonzero(opens), len(order))

    needs = np.add.reduceat(shares[order], bounds[:-1])
    worthwhile = (needs[:, CELLS] > worth_a_search) & (needs[:, 1:].max(axis=1) < _SLACK_FOR_A_SEARCH * needs[:, CELLS])
    for each in np.argsort(-needs[:, CELLS] * worthwhile, kind="stable")[: min(worthwhile.sum(), _MOST_SEARCHES)]:
        own = order[bounds[each] : bounds[each + 1]]
        members, offsets = plan_packs(np.maximum(sizes[own, CELLS], 1), rooms[forks[bounds[each]], CELLS], rng)
        own[:] = own[members]
        opens[bounds[each] + offsets[:-1]] = True

    firsts = _next_fit(sizes[order], rooms[forks], opens)
    into = np.empty_like(order)
    into[order] = np.arange(len(firsts)).repeat(np.diff(firsts, append=len(order)))
    loads = np.add.reduceat(sizes[order], firsts) + above[forks[firsts]]
    return into, _Branches(branches.places[order[firsts]], forks[firsts], loads)


def _next_fit(sizes: np.ndarray, rooms: np.ndarray, opens: np.ndarray) -> np.ndarray:
    """Where trees start: wherever `opens` says, and at each branch that would exceed a bound of the tree before."""
    reach = np.append(np.flatnonzero(opens)[1:], len(opens))[opens.cumsum() - 1]
    for size, room in zip(sizes.T, rooms.T, strict=True):
        before = offsets_of(size)
        reach = np.minimum(reach, before.searchsorted(before[:-1] + room, "right") - 1)
    following, firsts = np.maximum(reach, np.arange(1, len(reach) + 1)).data, [0]
    while (first := following[firsts[-1]]) < len(reach):
        firsts.append(first)
    return np.array(firsts)


def _ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every number of every range, end to end, and the ranges' offsets among them."""
    offsets = offsets_of(ends - starts)
    return np.repeat(starts - offsets[:-1], ends - starts) + np.arange(offsets[-1]), offsets
