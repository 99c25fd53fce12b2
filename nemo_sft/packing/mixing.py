"""Which examples of several sources make up each epoch."""

from collections.abc import Sequence

import numpy as np


def draw_counts(sizes: Sequence[int], weights: Sequence[float], total: int | None) -> list[int]:
    """Examples an epoch from each source, in proportion to `weights`.

    With no `total`, the epoch is just long enough to hold every example of every source.
    """
    shares = np.asarray(weights, float) / np.sum(weights)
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
