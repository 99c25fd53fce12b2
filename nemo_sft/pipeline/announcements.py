"""What preparation tells its user unasked: whatever changes what is learned."""

import inspect
import warnings
from collections.abc import Iterator

from nemo_sft.core.errors import Problem, SFTDataError, printable
from nemo_sft.pipeline.field_rules import judge_fields
from nemo_sft.pipeline.notes import NOTES
from nemo_sft.pipeline.report import Report

# The user asked for these, or they are the right thing to do.
_UNANNOUNCED = {"truncated", "windowed", "example_dropped", "straddling_token", "escaped_control_token"}


def require_no_wrong_field(report: Report) -> None:
    if errors := judge_fields(report.unused, list(report.formats)).errors:
        lines = ["Using this data as it is would be wrong:", *map(str, errors)]
        raise SFTDataError("\n  ".join(lines), errors)


def is_expected(note: str, report: Report) -> bool:
    """Beside rows that reason, an empty block teaches the model when not to."""
    return note == "empty_reasoning" and report.rows_with_reasoning > 0


def warnings_of(report: Report) -> Iterator[str]:
    """At most one of each kind."""
    if unused := judge_fields(report.unused, list(report.formats)).warning:
        yield str(unused)
    firsts = {problem.reason: problem for problem in reversed(report.noted)}
    for note, count in report.notes.items():
        if note not in _UNANNOUNCED and not is_expected(note, report):
            origin, _, detail = firsts[note]
            yield f"In {count:,} of {report.rows_kept:,} rows, {NOTES[note]}. The first is {origin}. {detail}".rstrip()
    if "empty" in report.reasons:
        rows, first = f"{report.reasons['empty']:,} of {report.rows_read:,} rows", report.drops.first("empty").origin
        yield f"In {rows}, what would be trained is empty, so the row is dropped. The first is {first}."


def warn_of(problem: Problem | str) -> None:
    warnings.warn(printable(str(problem)), stacklevel=_callers_level())


def _callers_level() -> int:
    """Of the first frame outside this package, so that the warning shows the user's own line."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("nemo_sft."):
        level, frame = level + 1, frame.f_back
    return level
