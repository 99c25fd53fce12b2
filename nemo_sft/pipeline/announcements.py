"""What preparation tells its user unasked: whatever changes what is learned."""

import inspect
import warnings

from nemo_sft.core.errors import OptionError, Problem, SFTDataError, printable
from nemo_sft.core.options import Options
from nemo_sft.encoding.tasks.base import TOKEN_IDS
from nemo_sft.formats.unused import judge_fields
from nemo_sft.pipeline.report import CUTS, NOTES, ROUTINE, Report

_MOST_TARGETS_LOST = 0.05
# `loss_on` trains tokenised rows that have no labels. The pair task sets `preference`.
_FOR_TOKEN_IDS_TOO = {"loss_on", "preference"}


def require_right_run(report: Report, options: Options, name: str) -> None:
    """Stop where going on would teach something that the user has not asked for."""
    if errors := judge_fields(report.unused, list(report.formats), report.shapes).errors:
        lines = ["Using this data as it is would be wrong:", *map(str, errors)]
        raise SFTDataError("\n  ".join(lines), errors)
    require_options_applied(report, options, name)
    if options.overflow is None and options.overflow_rule == "fit" and (loss := great_loss(report)):
        cut = [problem for problem in report.noted if problem.reason == "truncated"]
        raise SFTDataError(
            f'{name}: {loss} Or pass overflow="fit" to accept the loss, or overflow="drop" to leave out long rows. '
            f"The first is {cut[0].origin}.",
            cut,
        )


def require_options_applied(report: Report, options: Options, name: str) -> None:
    is_tokenised = set(report.formats) == {TOKEN_IDS} and not options.streaming  # A stream may yet hold text.
    if is_tokenised and (unused := options.only_for_text - _FOR_TOKEN_IDS_TOO):
        raise OptionError(f"{min(unused)} applies to text, and the rows of {name} are tokenised already. Leave it out.")


def great_loss(report: Report) -> str | None:
    """The amount and the remedy, if cuts remove more than a small share of the targets."""
    if (share := _share_lost(report)) <= _MOST_TARGETS_LOST:
        return None
    return (
        f"{report.rows_truncated:,} of {report.rows_kept:,} rows are too long, and cutting them loses {share:.1%} of "
        f"the supervised tokens. Pass seq_length={report.longest_cut}, which holds them."
    )


def _share_lost(report: Report) -> float:
    return report.targets_cut / max(report.supervised_tokens + report.targets_cut, 1)


def warnings_of(report: Report) -> dict[str, str]:
    """One for each kind of thing that only the user can judge."""
    found = {}
    if unused := judge_fields(report.unused, list(report.formats)).warning:
        found["unused_field"] = str(unused)
    firsts = {problem.reason: problem for problem in reversed(report.noted)}
    if cuts := [note for note in CUTS if note in report.notes]:
        found["cut"] = f"{_cuts_said(report, cuts)} The first is {firsts[cuts[0]].origin}."
    for note, count in report.notes.items():
        if note not in ROUTINE and note not in CUTS and note != "example_dropped":
            origin, _, detail = firsts[note]
            said = f"In {count:,} of {report.rows_kept:,} rows, {NOTES[note]}. The first is {origin}. {detail}"
            found[note] = said.rstrip()
    if "empty" in report.reasons:
        rows, first = f"{report.reasons['empty']:,} of {report.rows_read:,} rows", report.drops.first("empty").origin
        found["empty"] = f"In {rows}, what would be trained is empty, so the row is dropped. The first is {first}."
    return found


def _cuts_said(report: Report, cuts: list[str]) -> str:
    rows = max(report.notes[note] for note in cuts)
    targets = f"{report.targets_cut:,} of them supervised ({_share_lost(report):.1%} of all that are)"
    amount = f"{report.tokens_cut:,} tokens" + (f", {targets}" if report.targets_cut else "")
    kinds = "".join(f" In {report.notes[note]:,}, {NOTES[note]}." for note in cuts if note != "truncated")
    remedy = f" Pass seq_length={report.longest_cut} to keep those tokens." if report.longest_cut else ""
    return f"In {rows:,} of {report.rows_kept:,} rows, text is cut to fit seq_length: {amount}.{kinds}{remedy}"


def warn_of(problem: Problem | str) -> None:
    warnings.warn(printable(str(problem)), stacklevel=_callers_level())


def _callers_level() -> int:
    """Of the first frame outside this package, so that the warning shows the user's own line."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("nemo_sft."):
        level, frame = level + 1, frame.f_back
    return level
