"""What becomes of each row: kept, cut, dropped or refused, and why. Reports and audits only present this."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nemo_sft.core.errors import Origin, Problem, RowError
from nemo_sft.core.examples import Example, Examples, Origins
from nemo_sft.core.options import Options
from nemo_sft.encoding.fitting import Fitted
from nemo_sft.encoding.tasks.base import Reading, Row
from nemo_sft.pipeline.report import Drops, Report

SourceRow = tuple[Origin, Row | RowError]
# Preparation stops with an error at a refused row, and counts a dropped one.
Fate = Literal["kept", "dropped", "refused"]
# An empty row holds nothing to lose, and the user asked for the others to go.
_ALWAYS_DROPPED = ("empty", "undesirable", "duplicate", "transform")


@dataclass(slots=True)
class Outcome:
    origin: Origin
    row: Row | RowError
    fate: Fate
    # Every example that the row gave, also those that cannot be trained on.
    fitted: Sequence[Fitted]
    # The examples that go to training.
    kept: Sequence[Example]
    # The notes on a kept row, or the one reason why it is not kept.
    problems: Sequence[Problem]
    # One for each of `kept`.
    readings: Sequence[Reading] = ()


def judge(
    source_row: SourceRow,
    fitted: Sequence[Fitted] | RowError,
    read: Sequence[Reading],
    options: Options,
) -> Outcome:
    """A row's outcome, from its examples or its error. `read` has one reading, or one for each example."""
    (origin, row), reading = source_row, read[0] if read else None
    errors: list[RowError] = []
    if isinstance(fitted, RowError):
        errors, fitted = [fitted], ()
    kept: list[Example] = []
    notes: list[str] = []
    for each in fitted:
        if each.error is None:
            kept.append(each.example)
            notes += each.notes
        else:
            errors.append(each.error)
    problems = []
    for note in dict.fromkeys(notes) if len(notes) > 1 else notes:
        problems.append(Problem(origin, note))
    readings = read if len(read) == len(kept) else [*read[:1]] * len(kept)
    if reading and (blanks := reading.conversation.blanks):
        problems.append(Problem(origin, "blank_column", f"It is read without {blanks[0]!r}."))
    if not errors:
        return Outcome(origin, row, "kept", fitted, kept, problems, readings)
    faults = [Problem(origin, error.reason, str(error) + _left_behind(error, reading)) for error in errors]
    if refusals := [fault for fault in faults if not _may_drop(fault.reason, options)]:
        return Outcome(origin, row, "refused", fitted, (), refusals[:1])
    if not kept:
        return Outcome(origin, row, "dropped", fitted, (), faults[:1])
    return Outcome(
        origin, row, "kept", fitted, kept, [faults[0]._replace(reason="example_dropped"), *problems], readings
    )


def _left_behind(error: RowError, reading: Reading | None) -> str:
    """A row that ends with a request may have its reply in a column that no format knows."""
    if error.reason != "no_supervision" or reading is None:
        return ""
    messages, unused = reading.conversation.messages, reading.conversation.unused or {}
    texts = [name for name, value in unused.items() if isinstance(value, str)]
    if not texts or not messages or messages[-1].role == "assistant":
        return ""
    return f" If its reply is in one of the unused columns {texts[:10]}, append it to the messages with a transform."


def combined(source_row: SourceRow, parts: Sequence[Outcome]) -> Outcome:
    """A row's outcome, from those of the rows that a transform made of it."""
    fitted = [each for part in parts for each in part.fitted]
    refused, dropped, kept = ([part for part in parts if part.fate == fate] for fate in ("refused", "dropped", "kept"))
    if refused or not kept:
        return replace((refused or dropped)[0], row=source_row[1], fitted=fitted)
    problems = [part.problems[0]._replace(reason="example_dropped") for part in dropped]
    firsts = {problem.reason: problem for part in reversed(kept) for problem in part.problems}
    notes = list((firsts | {problem.reason: problem for problem in problems[:1]}).values())
    examples, readings = (
        [each for part in kept for each in part.kept],
        [each for part in kept for each in part.readings],
    )
    return Outcome(*source_row, "kept", fitted, examples, notes, readings)


def _may_drop(reason: str, options: Options) -> bool:
    policies = {"no_supervision": options.on_unsupervised, "too_long": options.overflow}
    return reason in _ALWAYS_DROPPED or policies.get(reason, options.on_invalid) == "drop"


def gather(outcomes: Sequence[Outcome]) -> tuple[Examples, Report]:
    kept = [outcome for outcome in outcomes if outcome.kept]
    origins = Origins.of([outcome.origin for outcome in kept for _ in outcome.kept])
    examples = Examples.join([example for outcome in kept for example in outcome.kept], origins)
    noted = [problem for outcome in kept for problem in outcome.problems]
    cut = [each for outcome in kept if outcome.problems for each in outcome.fitted if each.tokens_cut]
    return examples, Report(
        rows_read=len(outcomes),
        rows_kept=len(kept),
        examples=len(examples),
        tokens=len(examples.ids),
        supervised_tokens=int(np.count_nonzero(examples.weights)),
        tokens_cut=sum(each.tokens_cut for each in cut),
        targets_cut=sum(each.targets_cut for each in cut),
        longest_cut=max((len(each.example.ids) + each.tokens_cut for each in cut), default=0),
        drops=Drops.of([outcome.problems[0] for outcome in outcomes if outcome.fate == "dropped"]),
        notes=dict(Counter(problem.reason for problem in noted)),
        noted=noted,
    )
