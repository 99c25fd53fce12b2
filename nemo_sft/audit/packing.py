"""A check's figures on lengths: their distribution, the packs at each `seq_length`, and what sharing prefixes saves."""

import mmap
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.examples import Examples
from nemo_sft.core.options import Options
from nemo_sft.packing.packer import plan_packs
from nemo_sft.packing.schedule import PackingRules, Schedule
from nemo_sft.packing.tree_schedule import TreeSchedule, path_lengths
from nemo_sft.packing.trees import DEFAULT_GROUP_SIZE, SortedExamples
from nemo_sft.store.prefixes import sort_by_prefix

_PERCENTILES = {"min": 0, "p25": 25, "p50": 50, "p75": 75, "p90": 90, "p99": 99, "max": 100}
_MOST_BINS = 40
_MOST_CANDIDATES = 6
_LONGEST_CANDIDATE = 1 << 17
_PACKS_DRAWN = 20
_EXAMPLES_DRAWN = 2000
_NOT_SPOOLED = -1
_MOST_TOKENS_SPOOLED = 1 << 26
# With no seq_length, packs are this wide, or as wide as the longest example needs.
_USUAL_WIDTH = 2048
_BRANCHES_DRAWN = 48


class Distribution(NamedTuple):
    percentiles: dict[str, int]
    mean: float
    # Bin i counts the values above i * bin_width, up to the next edge. The last also counts all that are higher.
    bin_width: int
    bins: list[int]


class Packing(NamedTuple):
    seq_length: int
    packs: int
    # The share of cells that hold a token: when packed, and with one padded example a row.
    fill: float
    padded_fill: float
    rows_cut: int
    tokens_cut: int
    # The (cells, supervised tokens) of each example in the first packs.
    first_packs: list[list[tuple[int, int]]]


def distribution(values: np.ndarray) -> Distribution:
    found = np.percentile(values, list(_PERCENTILES.values()), method="inverted_cdf").astype(int).tolist()
    percentiles = dict(zip(_PERCENTILES, found, strict=True))
    # A few very long rows must not squeeze all the others into one bin.
    top = min(percentiles["max"], percentiles["p99"] * 3 // 2)
    width = _power_of_two(-(-top // _MOST_BINS))
    bins = np.bincount((np.minimum(values, top) - 1) // width)
    return Distribution(percentiles, float(values.mean()), width, bins.tolist())


def candidate_lengths(lengths: Distribution) -> list[int]:
    """Powers of two, from the one that holds the median example to the one that holds the longest."""
    first = min(_power_of_two(lengths.percentiles["p50"]), _LONGEST_CANDIDATE // 8)
    last = min(max(_power_of_two(lengths.percentiles["max"]), 8 * first), _LONGEST_CANDIDATE)
    powers = [first << step for step in range((last // first).bit_length())]
    return [*powers[:-1][: _MOST_CANDIDATES - 1], last]


def packings(
    candidates: Sequence[int],
    options: Options,
    kept: np.ndarray,
    uncut: np.ndarray,
    longest_of_row: np.ndarray,
    tokens_cut: int,
) -> list[Packing]:
    """How the examples pack at each length: exactly at the options' own, and elsewhere as if long ones were cut."""
    results = []
    for limit in sorted({*candidates, *filter(None, [options.seq_length])}):
        if limit == options.seq_length:
            examples = kept
        else:
            examples = uncut[uncut["length"] <= limit] if options.overflow in ("drop", "error") else uncut
        slots = np.minimum(examples["slots"], limit)
        members, offsets = plan_packs(slots, limit, np.random.default_rng(0))
        packs, cells = len(offsets) - 1, int(slots.sum())
        over = int(uncut["length"].sum() - np.minimum(examples["length"], limit).sum())
        is_own = limit == options.seq_length and options.overflow_rule in ("fit", "windows")
        drawn = [members[offsets[pack] : offsets[pack + 1]] for pack in range(min(packs, _PACKS_DRAWN))]
        targets = np.minimum(examples["targets"], slots)
        results.append(
            Packing(
                seq_length=limit,
                packs=packs,
                fill=cells / max(packs * limit, 1),
                padded_fill=cells / max(len(slots) * limit, 1),
                rows_cut=int(np.count_nonzero(longest_of_row > limit)),
                tokens_cut=tokens_cut if is_own else over,
                first_packs=[
                    list(zip(slots[pack].tolist(), targets[pack].tolist(), strict=True))
                    for pack, start in zip(drawn, offsets, strict=False)
                    if start < _EXAMPLES_DRAWN
                ],
            )
        )
    return results


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Branch(NamedTuple):
    """An example in a pack: the tokens that it takes from the examples above it, those it adds, and its targets."""

    shared: int
    added: int
    targets: int

    @property
    def length(self) -> int:
        return self.shared + self.added


class Sharing(NamedTuple):
    seq_length: int
    # All that are kept, or the first of very many. The other figures cover these.
    examples: int
    # What an epoch computes, and in how many packs: without sharing, and with it.
    plain_cells: int
    cells: int
    plain_packs: int
    packs: int
    # The first examples of a pack whose saving is the median one.
    typical_pack: list[Branch]

    @property
    def ratio(self) -> float:
        return self.plain_cells / self.cells


class TokenSpool:
    """A temporary file of the examples' ids, which takes `all_ids` or enough for `sharing`, until the disk is full."""

    def __init__(self, *, all_ids: bool) -> None:
        self._all_ids = all_ids
        self._file: BinaryIO | None = None
        self._tokens, self._full = 0, False

    def add(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray | int:
        """Append some examples' ids, and return where each one starts in the file."""
        if not self._full:
            self._full = True
            with suppress(OSError):
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                if self._file.write(ids.data) == ids.nbytes:
                    starts, self._tokens = self._tokens + offsets_of(lengths)[:-1], self._tokens + len(ids)
                    self._full = self._tokens >= _MOST_TOKENS_SPOOLED and not self._all_ids
                    return starts
        return _NOT_SPOOLED

    def ids(self) -> memoryview:
        if self._file is None or not self._tokens:
            return np.zeros(0, np.int32).data
        return memoryview(mmap.mmap(self._file.fileno(), 4 * self._tokens, access=mmap.ACCESS_READ)).cast("i")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class Spooled(NamedTuple):
    ids: memoryview
    starts: np.ndarray
    lengths: np.ndarray

    def take(self, indices: np.ndarray) -> Examples:
        starts, lengths = self.starts[indices], self.lengths[indices]
        spans = map(slice, starts.tolist(), (starts + lengths).tolist())
        ids = np.frombuffer(b"".join(map(self.ids.__getitem__, spans)), np.int32)
        return Examples(ids, np.zeros(len(ids), bool), offsets_of(lengths))


def sharing(ids: memoryview, kept: np.ndarray, seq_length: int | None) -> Sharing | None:
    """What `share_prefixes=True` would save, by training's planner. An overlong example counts as cut."""
    kept = kept[kept["start"] != _NOT_SPOOLED]
    if not len(kept):
        return None
    width = seq_length or max(_USUAL_WIDTH, 1 << int(kept["slots"].max() - 1).bit_length())
    slots = np.minimum(kept["slots"], width)
    lengths = path_lengths(slots)
    targets = np.minimum(kept["targets"], lengths)
    order = sort_by_prefix(Spooled(ids, kept["start"], lengths), lengths)
    plain = PackingRules(capacity=width)
    rules = replace(plain, share_prefixes=True, max_group_size=DEFAULT_GROUP_SIZE)
    trees = TreeSchedule(SortedExamples.of(order, lengths, targets), rules).epoch(0)
    added = lengths[trees.members] - trees.shared
    cells, tokens = (np.add.reduceat(values, trees.offsets[:-1]) for values in (added, slots[trees.members]))
    typical = np.argsort(tokens / cells, kind="stable")[trees.rows // 2]
    drawn = np.arange(*trees.offsets[typical : typical + 2])[:_BRANCHES_DRAWN]
    return Sharing(
        seq_length=width,
        examples=len(kept),
        plain_cells=int(tokens.sum()),
        cells=int(cells.sum()),
        plain_packs=Schedule(slots, plain).rows,
        packs=trees.rows,
        typical_pack=list(
            map(Branch, trees.shared[drawn].tolist(), added[drawn].tolist(), targets[trees.members[drawn]].tolist())
        ),
    )
