"""Resuming from a loader state of version 1 or 2, whose run prepared its rows with other defaults."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

from nemo_sft.core.options import Options
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.stream import Stream

LAST_VERSION = 2
_DEFAULTS = {"history": "template", "overflow": "truncate", "special_tokens_in_text": "escape"}


class AnyOf:
    """Equal to each of the values that an earlier state may hold for the same run; with none, to any."""

    def __init__(self, *values: object) -> None:
        self._values = values

    def __eq__(self, other: object) -> bool:
        return not self._values or other in self._values

    def __repr__(self) -> str:
        return repr(self._values[0])


def earlier_fingerprint(stream: Stream) -> object:
    """Of the pipeline, as the earlier state has it if its rows were today's. Only the first can be compared here."""
    now = stream.pipeline
    then = now.with_options(**_earlier_defaults(now.options))
    first, earlier = (next(replace(stream, pipeline=each).encode()) for each in (now, then))
    chooses_template = now.options.chat is None and now.options.chat_template is None
    if first.examples.checksum() != earlier.examples.checksum() or (chooses_template and first.report.rows_of_strings):
        return "that of other rows"
    if now.transform:  # It covered a hash of the transform's code.
        return AnyOf()
    # Two of the options that `advice` names say what needed no option then.
    given = now.options.chat_template_kwargs or {}
    variables = given, {name: value for name, value in given.items() if (name, value) != ("enable_thinking", False)}
    settings = product((now.options.chat, now.options.chat or None), variables)
    return AnyOf(*(then.with_options(chat=chat, chat_template_kwargs=own).fingerprint for chat, own in settings))


def _earlier_defaults(options: Options) -> dict[str, str]:
    """What the options that are not set meant then."""
    return {name: value for name, value in _DEFAULTS.items() if getattr(options, name) is None}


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
