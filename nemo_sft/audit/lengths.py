"""How long the examples are, and how they pack at each `seq_length`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nemo_sft.core.options import Options
from nemo_sft.packing.packer import plan_packs

_PERCENTILES = {"min": 0, "p25": 25, "p50": 50, "p75": 75, "p90": 90, "p99": 99, "max": 100}
_MOST_BINS = 40
_MOST_CANDIDATES = 6
_LONGEST_CANDIDATE = 1 << 17
_PACKS_DRAWN = 20
_EXAMPLES_DRAWN = 2000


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
    """Exact at the options' own `seq_length`. At the others, a long example counts as cut to exactly that length."""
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
