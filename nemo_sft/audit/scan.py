"""One pass over the sources, which keeps a few numbers for each row and no tokens."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nemo_sft.audit.findings import places_of
from nemo_sft.audit.outcomes import Outcomes, Rehearsal, SourceRow
from nemo_sft.core.errors import Origin, Problem
from nemo_sft.core.examples import Example, Examples
from nemo_sft.core.labels import from_rows, to_rows
from nemo_sft.pipeline.parallel import map_chunks
from nemo_sft.reading.sources import Chunk, Source

# `slots` are the cells that an example takes in a pack.
EXAMPLE = np.dtype([("length", np.int32), ("slots", np.int32), ("targets", np.int32)])
# `digest` and `longest` describe the row before truncation.
ROW = np.dtype([("place", np.int64, 3), ("digest", np.uint64), ("longest", np.int32), ("kept", bool)])

_SPECIMENS = 3


class Group(NamedTuple):
    """The rows that share an outcome and a kind of problem."""

    places: list[np.ndarray]
    details: list[str]
    specimens: list[SourceRow]


@dataclass
class Tally:
    """What was found in a chunk, or in any number of chunks."""

    rows_read: int = 0
    rows_kept: int = 0
    highest_id: int = 0
    fast_path_failed: bool = False
    kept: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, EXAMPLE)])
    uncut: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, EXAMPLE)])
    rows: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, ROW)])
    groups: dict[tuple[Any, str], Group] = field(default_factory=dict)
    # The first rows that are kept.
    specimens: list[SourceRow] = field(default_factory=list)

    @classmethod
    def merge(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.rows_read += tally.rows_read
            total.rows_kept += tally.rows_kept
            total.highest_id = max(total.highest_id, tally.highest_id)
            total.fast_path_failed |= tally.fast_path_failed
            total.kept += tally.kept
            total.uncut += tally.uncut
            total.rows += tally.rows
            total.specimens += tally.specimens[: _SPECIMENS - len(total.specimens)]
            for key, (places, details, specimens) in tally.groups.items():
                group = total.groups.setdefault(key, Group([], [], []))
                group.places.extend(places)
                group.details.extend(map(sys.intern, details))
                group.specimens.extend(specimens[: _SPECIMENS - len(group.specimens)])
        return total

    def count(self, outcome: str, kind: str | None = None) -> int:
        matching = (group for key, group in self.groups.items() if key[0] == outcome and kind in (None, key[1]))
        return sum(len(group.details) for group in matching)


def scan(source: Source, rehearsal: Rehearsal, first_file: int) -> Tally:
    """Places in the result number the source's files from `first_file`."""
    pipeline = rehearsal.pipeline
    tally = Tally.merge(
        map_chunks(_ChunkTask(rehearsal, first_file), source.chunks(), source.size, pipeline.options, "Checking")
    )
    if tally.fast_path_failed:
        return scan(source, Rehearsal(pipeline.with_options(fast=False)), first_file)
    return tally


@dataclass
class _ChunkTask:
    rehearsal: Rehearsal
    first_file: int

    def __call__(self, number: int, chunk: Chunk) -> Tally:
        rows = dict(chunk.rows())
        file = self.first_file + chunk.part
        outcomes = self.rehearsal.run(list(rows.items()))
        examples, report, _ = outcomes.kept
        origins = list(examples.origins or ())
        kept = self._measure(examples)
        untouched = np.array([origin not in outcomes.shortened for origin in origins], bool)
        return Tally(
            rows_read=len(rows),
            rows_kept=report.rows_kept,
            highest_id=int(examples.ids.max(initial=0)),
            fast_path_failed=self.rehearsal.fast_path_failed,
            kept=[kept],
            uncut=[kept[untouched], self._measure(outcomes.uncut.examples)],
            rows=[_describe_rows(outcomes, file)],
            groups=_groups(outcomes, rows, file),
            specimens=[(origin, rows[origin]) for origin in dict.fromkeys(origins[:_SPECIMENS])],
        )

    def _measure(self, examples: Examples) -> np.ndarray:
        measured = np.zeros(len(examples), EXAMPLE)
        if len(examples):
            # The packer sees an example as its stored row gives it back.
            shifted = self.rehearsal.pipeline.options.shift_labels
            measured["slots"] = from_rows(to_rows(examples, shifted=shifted), shifted=shifted).known_lengths
            measured["length"], measured["targets"] = examples.lengths, examples.target_counts
        return measured


def _describe_rows(outcomes: Outcomes, file: int) -> np.ndarray:
    whole: dict[Origin, list[Example]] = defaultdict(list)
    for origin, example in zip(outcomes.kept.examples.origins or (), outcomes.kept.examples, strict=True):
        if origin not in outcomes.shortened:
            whole[origin].append(example)
    for origin, example in zip(outcomes.uncut.examples.origins or (), outcomes.uncut.examples, strict=True):
        whole[origin].append(example)
    origins, kept = sorted(whole), set(outcomes.kept.examples.origins or ())
    rows = np.zeros(len(origins), ROW)
    rows["place"] = places_of(origins, file)
    rows["digest"] = np.fromiter((_digest(whole[origin]) for origin in origins), np.uint64)
    rows["longest"] = [max(len(example.ids) for example in whole[origin]) for origin in origins]
    rows["kept"] = [origin in kept for origin in origins]
    return rows


def _digest(examples: list[Example]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join([part.tobytes() for example in examples for part in example]))


def _groups(outcomes: Outcomes, rows: dict[Origin, Any], file: int) -> dict[tuple[Any, str], Group]:
    grouped: dict[tuple[Any, str], list[Problem]] = defaultdict(list)
    for outcome, problems in (("refused", outcomes.refused), ("dropped", outcomes.dropped), ("kept", outcomes.noted)):
        for problem in problems:
            grouped[outcome, problem.reason].append(problem)
    # Sorted, so that a row's longest example comes last and stays.
    lengths = dict(
        sorted(zip(outcomes.uncut.examples.origins or (), outcomes.uncut.examples.lengths.tolist(), strict=True))
    )

    def detail(problem: Problem) -> str:
        if problem.reason == "truncated" and problem.origin in lengths:
            return f"{lengths[problem.origin]:,} tokens"
        return problem.detail

    return {
        key: Group(
            [places_of([problem.origin for problem in problems], file)],
            [detail(problem) for problem in problems],
            [(problem.origin, rows[problem.origin]) for problem in problems[:_SPECIMENS]],
        )
        for key, problems in grouped.items()
    }
