"""What the pipeline does with each row, found without stopping at the first bad one."""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_sft.core.errors import Origin, Problem, RowError, SFTDataError
from nemo_sft.core.examples import Examples
from nemo_sft.pipeline.pipeline import EncodedChunk, Pipeline, Row
from nemo_sft.pipeline.report import Report

SourceRow = tuple[Origin, Row | RowError]


class Outcomes(NamedTuple):
    # What is trained, once bad rows are mended or dropped.
    kept: EncodedChunk
    # Rows for which the factory raises, and rows that it leaves out.
    refused: list[Problem]
    dropped: list[Problem]
    noted: list[Problem]
    # The rows that `seq_length` may have changed, and their examples without it.
    shortened: set[Origin]
    uncut: EncodedChunk


class Rehearsal:
    """The user's pipeline, with one copy that drops bad rows and one that cuts nothing."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        overflow = "drop" if pipeline.options.overflow == "error" else pipeline.options.overflow
        self._lenient = pipeline.with_options(on_invalid="drop", on_unsupervised="drop", overflow=overflow)
        self._unlimited = self._lenient.with_options(seq_length=None)

    @property
    def fast_path_failed(self) -> bool:
        return self._lenient.fast_path_failed

    def run(self, rows: Sequence[SourceRow]) -> Outcomes:
        kept, undroppable = _encode_past_refusals(self._lenient, rows)
        dropped, noted = kept.report.dropped, kept.report.noted
        faults = [*undroppable, *dropped, *(note for note in noted if note.reason == "example_dropped")]
        suspects = {problem.origin for problem in faults}
        # The user's own pipeline judges these, so the verdict is the factory's.
        judged = [row for row in rows if row[0] in suspects]
        refused = undroppable if self._lenient.options == self.pipeline.options else _refusals(self.pipeline, judged)
        barred = {problem.origin for problem in refused}
        shortened = suspects | {note.origin for note in noted if note.reason == "truncated"}
        if self.pipeline.options.seq_length is None:
            shortened = set()
        uncut, _ = _encode_past_refusals(self._unlimited, [row for row in rows if row[0] in shortened])
        return Outcomes(
            kept,
            refused,
            [problem for problem in dropped if problem.origin not in barred],
            [note for note in noted if note.reason != "example_dropped" or note.origin not in barred],
            shortened,
            uncut,
        )


def _refusals(pipeline: Pipeline, rows: Sequence[SourceRow]) -> list[Problem]:
    try:
        if rows:
            pipeline.encode_rows(rows)
    except SFTDataError as error:
        if not error.problems:
            raise
        return list(error.problems)
    return []


def _encode_past_refusals(pipeline: Pipeline, rows: Sequence[SourceRow]) -> tuple[EncodedChunk, list[Problem]]:
    if not rows:  # Spares the pipeline from loading its encoder.
        return EncodedChunk(Examples.join([]), Report()), []
    try:
        return pipeline.encode_rows(rows), []
    except SFTDataError as error:
        if not error.problems:
            raise
        barred = {problem.origin for problem in error.problems}
        return pipeline.encode_rows(row for row in rows if row[0] not in barred), list(error.problems)
