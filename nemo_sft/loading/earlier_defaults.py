"""Resuming from a loader state of version 1 or 2, whose run prepared its rows with other defaults."""

from collections.abc import Iterable, Sequence

from nemo_sft.core.options import Options
from nemo_sft.pipeline.report import Report

LAST_VERSION = 2
_DEFAULTS = {"history": "template", "overflow": "truncate", "special_tokens_in_text": "escape"}


def earlier_defaults(options: Options) -> dict[str, str]:
    """What the options that are not set meant then."""
    return {name: value for name, value in _DEFAULTS.items() if getattr(options, name) is None}


def is_newly_templated(report: Report, options: Options) -> bool:
    return options.chat is None and options.chat_template is None and report.rows_of_strings > 0


def advice(reports: Sequence[Report], files: Iterable[str], *, shifts: bool = False) -> str:
    """The options that give the checkpoint's rows, as far as today's reports and files show a need for them.

    `shifts` says that the layout holds an untrained last token, which a dataset of shifted rows lacked.
    """
    needed = [f'{name}="{value}"' for name, value in _DEFAULTS.items()]
    if any(report.rows_of_strings for report in reports):
        needed.append("chat=False")
    if any(name.lower().endswith(".txt") for name in files):
        needed.append('sample_by="line"')
    if any("thinking_on" in report.notes for report in reports):
        needed.append('chat_template_kwargs={"enable_thinking": False}')
    needed += ["shift_labels=True"] * shifts
    return (
        "The checkpoint is from a release of nemo_sft with other defaults. For the same rows, add those of these "
        f"options that you have not set, where the data is prepared: {', '.join(needed)}."
    )
