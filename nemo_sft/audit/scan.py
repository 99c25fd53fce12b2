"""One pass over the sources, which keeps a few numbers for each row, and no tokens in memory."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from nemo_sft.audit.sharing import TokenSpool
from nemo_sft.core.examples import Example, Examples, has_fractions
from nemo_sft.core.labels import from_rows, to_rows
from nemo_sft.core.origins import Origins
from nemo_sft.encoding.encoder import has_target
from nemo_sft.pipeline.dedupe import chunks_to_encode
from nemo_sft.pipeline.drops import Drops
from nemo_sft.pipeline.outcomes import Fate, Outcome, SourceRow
from nemo_sft.pipeline.parallel import map_chunks
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.spool import transformed_first
from nemo_sft.sources.sources import Chunk, Source

# `slots` are the cells that an example takes in a pack. `start` is the place of its ids in the check's spool.
EXAMPLE = np.dtype([("length", np.int32), ("slots", np.int32), ("targets", np.int32), ("start", np.int32)])
# These describe the row before truncation. `digest` covers its tokens and targets, but not their weights.
ROW = np.dtype([("digest", np.uint64), ("weighted_digest", np.uint64), ("longest", np.int32), ("kept", bool)])

_SPECIMENS = 3
_FATES = ("refused", "dropped", "kept")


class Group(NamedTuple):
    """The rows that share a fate and a kind of problem."""

    origins: list[Origins]
    details: list[str]
    specimens: list[SourceRow]


@dataclass
class Tally:
    """What was found in a chunk, or in any number of chunks."""

    rows_read: int = 0
    rows_kept: int = 0
    highest_id: int = 0
    # The reports, without their lists of rows.
    accounts: Report = field(default_factory=Report)
    fast_path_failed: bool = False
    kept: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, EXAMPLE)])
    uncut: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, EXAMPLE)])
    rows: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, ROW)])
    row_origins: list[Origins] = field(default_factory=list)
    # Those of `keep_columns` in which some row has a value.
    filled_columns: set[str] = field(default_factory=set)
    groups: dict[tuple[Fate, str], Group] = field(default_factory=dict)
    # The first rows that are kept.
    specimens: list[SourceRow] = field(default_factory=list)

    @classmethod
    def merge(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.rows_read += tally.rows_read
            total.rows_kept += tally.rows_kept
            total.highest_id = max(total.highest_id, tally.highest_id)
            total.accounts = Report.merge([total.accounts, tally.accounts])
            total.fast_path_failed |= tally.fast_path_failed
            total.kept += tally.kept
            total.uncut += tally.uncut
            total.rows += tally.rows
            total.row_origins += tally.row_origins
            total.filled_columns |= tally.filled_columns
            total.specimens += tally.specimens[: _SPECIMENS - len(total.specimens)]
            for key, (origins, details, specimens) in tally.groups.items():
                group = total.groups.setdefault(key, Group([], [], []))
                group.origins.extend(origins)
                group.details.extend(map(sys.intern, details))
                group.specimens.extend(specimens[: _SPECIMENS - len(group.specimens)])
        return total

    def count(self, fate: Fate, kind: str | None = None) -> int:
        matching = (group for key, group in self.groups.items() if key[0] == fate and kind in (None, key[1]))
        return sum(len(group.details) for group in matching)


def scan(source: Source, pipeline: Pipeline, spool: TokenSpool) -> Tally:
    """`pipeline` is settled for this source."""

    def spooled(tally: Tally, ids: np.ndarray) -> Tally:
        tally.kept[0]["start"] = spool.add(ids, tally.kept[0]["length"])
        return tally

    if pipeline.transform:
        source, pipeline = transformed_first(source, pipeline, for_audit=True)
        pipeline = pipeline.for_source(source)  # Until now, only its first rows could be seen.
    chunks = chunks_to_encode(source, pipeline)
    results = map_chunks(_ChunkTask(pipeline), chunks, source.size, pipeline.options, "Checking")
    tally = Tally.merge(starmap(spooled, results))
    return scan(source, pipeline.with_options(fast=False), spool) if tally.fast_path_failed else tally


@dataclass
class _ChunkTask:
    pipeline: Pipeline

    def __call__(self, number: int, chunk: Chunk) -> tuple[Tally, np.ndarray]:
        """With the ids of the examples that are kept."""
        outcomes = self.pipeline.outcomes(chunk.rows())
        examples, report, columns = self.pipeline.collect(outcomes)
        wholes = [(outcome, whole) for outcome in outcomes if (whole := _uncut(outcome))]
        uncut = Examples.join([example for _, whole in wholes for example in whole])
        # Taken from the joined examples, whose first tokens have no weight.
        joined = iter(uncut)
        rows = [
            (*_digests(list(islice(joined, len(whole)))), _longest(whole), outcome.fate == "kept")
            for outcome, whole in wholes
        ]
        tally = Tally(
            rows_read=report.rows_read,
            rows_kept=report.rows_kept,
            highest_id=int(examples.ids.max(initial=0)),
            accounts=replace(report, drops=Drops.of(), noted=[]),
            fast_path_failed=self.pipeline.fast_path_failed,
            kept=[self._measure(examples)],
            uncut=[self._measure(uncut)],
            rows=[np.array(rows, ROW)],
            row_origins=[Origins.of(outcome.origin for outcome, _ in wholes)],
            filled_columns={
                each.name for each in (() if columns is None else columns.schema) if each.type != pa.null()
            },
            groups=_groups(outcomes),
            specimens=list(islice(((each.origin, each.row) for each in outcomes if each.kept), _SPECIMENS)),
        )
        return tally, examples.ids

    def _measure(self, examples: Examples) -> np.ndarray:
        measured = np.zeros(len(examples), EXAMPLE)
        if len(examples):
            # The packer sees an example without an untrained last token, unless that is asked for.
            shifted = self.pipeline.options.shift_labels is not False
            measured["slots"] = from_rows(to_rows(examples, shifted=shifted), shifted=shifted).known_lengths
            measured["length"], measured["targets"] = examples.lengths, examples.target_counts
        return measured


def _uncut(outcome: Outcome) -> list[Example]:
    """The examples that the row would give with no `seq_length`."""
    if outcome.fitted and outcome.fitted[0].undivided:
        return [example for each in outcome.fitted for example in each.undivided]
    return [each.uncut for each in outcome.fitted if not (each.error or each.cut) or has_target(each.uncut)]


def _longest(examples: Sequence[Example]) -> int:
    return max(len(example.ids) for example in examples)


def _digests(examples: Sequence[Example]) -> tuple[int, int]:
    """The same whatever type the weights have taken from the other rows of the chunk."""
    digest = xxhash.xxh3_64_intdigest(b"".join([each.ids.tobytes() + each.trained.tobytes() for each in examples]))
    weights = [each.weights.astype(np.float32).tobytes() for each in examples if has_fractions(each.weights)]
    return digest, xxhash.xxh3_64_intdigest(b"".join(weights), digest) if weights else digest


def _groups(outcomes: Sequence[Outcome]) -> dict[tuple[Fate, str], Group]:
    grouped: dict[tuple[Fate, str], list[tuple[Outcome, str]]] = defaultdict(list)
    for outcome in outcomes:
        for _, reason, detail in outcome.problems:
            if reason == "truncated":
                detail = f"{_longest([each.uncut for each in outcome.fitted]):,} tokens"
            grouped[outcome.fate, reason].append((outcome, detail))
    return {
        key: Group(
            [Origins.of(outcome.origin for outcome, _ in found)],
            [detail for _, detail in found],
            [(outcome.origin, outcome.row) for outcome, _ in found[:_SPECIMENS]],
        )
        for key, found in sorted(grouped.items(), key=lambda item: _FATES.index(item[0][0]))
    }
