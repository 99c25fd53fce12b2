"""What preparation read, kept, cut and dropped."""

import html
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from nemo_sft.errors import Origin, Problem, SFTDataError, printable

REPORT_VERSION = 1
_KEY = "nemo_sft_report"
_ROWS_KEPT_PER_NOTE = 100
_COUNTS = ("rows_read", "rows_kept", "examples", "tokens", "supervised_tokens")

NOTES = {
    "truncated": "cut to fit seq_length",
    "cut_inside_answer": "cut inside an answer, which is left with no stop token",
    "example_dropped": "gave several examples, of which some were dropped",
    "escaped_control_token": "a control token typed in a message was kept as text",
    "straddling_token": "a trained token also holds the end of the prompt",
    "no_stop_token": "the chat template gives a reply no stop token",
    "lost_reasoning": 'the chat template leaves out reasoning (history="split" keeps it where later turns erase it)',
    "lost_system_message": "the chat template leaves out the system message",
    "lost_tool_definitions": "the chat template leaves out the tool definitions",
    "lost_text_beside_calls": "the chat template leaves out a reply's text when it has tool calls",
}


@dataclass(repr=False)
class Report:
    rows_read: int = 0
    rows_kept: int = 0
    # More than `rows_kept` where a row is split or is a pack.
    examples: int = 0
    # Counted before the shift and without padding.
    tokens: int = 0
    supervised_tokens: int = 0
    # Every dropped row, with its origin and reason.
    dropped: list[Problem] = field(default_factory=list)
    # For each key of `NOTES`, how many kept rows it applies to; and the first of those rows.
    notes: dict[str, int] = field(default_factory=dict)
    noted: list[Problem] = field(default_factory=list)
    # How many texts each encoder tokenised, and how many conversations each way of finding turns served.
    paths: dict[str, int] = field(default_factory=dict)
    # The date given to a chat template that prints one.
    template_date: str | None = None

    @property
    def rows_dropped(self) -> int:
        return len(self.dropped)

    @property
    def rows_truncated(self) -> int:
        return self.notes.get("truncated", 0)

    @property
    def reasons(self) -> dict[str, int]:
        """How many rows were dropped for each reason."""
        return dict(Counter(problem.reason for problem in self.dropped))

    @classmethod
    def merge(cls, reports: Iterable["Report"]) -> "Report":
        total = cls()
        listed: Counter[str] = Counter()
        for report in reports:
            for name in _COUNTS:
                setattr(total, name, getattr(total, name) + getattr(report, name))
            total.dropped += report.dropped
            total.notes = dict(Counter(total.notes) + Counter(report.notes))
            total.paths = dict(Counter(total.paths) + Counter(report.paths))
            total.template_date = total.template_date or report.template_date
            for problem in report.noted:
                listed[problem.reason] += 1
                if listed[problem.reason] <= _ROWS_KEPT_PER_NOTE:
                    total.noted.append(problem)
        return total

    def from_source(self, name: str) -> "Report":
        """This report with every origin in `name`: a cached shard may have been built from a copy of the file."""

        def moved(problems: list[Problem]) -> list[Problem]:
            return [problem._replace(origin=problem.origin._replace(source=name)) for problem in problems]

        return replace(self, dropped=moved(self.dropped), noted=moved(self.noted))

    def to_json(self) -> str:
        return json.dumps({_KEY: REPORT_VERSION, **{item.name: getattr(self, item.name) for item in fields(self)}})

    @classmethod
    def from_json(cls, text: str) -> "Report":
        stored = json.loads(text)
        if (version := stored.pop(_KEY)) > REPORT_VERSION:
            raise SFTDataError(f"This report has format version {version}, from a newer nemo_sft. Upgrade to read it.")
        for name in ("dropped", "noted"):
            stored[name] = [Problem(Origin(*origin), reason, detail) for origin, reason, detail in stored[name]]
        return cls(**stored)

    def _lines(self) -> list[tuple[str, str]]:
        share = self.supervised_tokens / self.tokens if self.tokens else 0
        lines = [
            ("rows", f"{self.rows_read:,} read, {self.rows_kept:,} kept, {self.rows_dropped:,} dropped"),
            (
                "tokens",
                f"{self.tokens:,} in {self.examples:,} examples, {self.supervised_tokens:,} supervised ({share:.1%})",
            ),
            ("paths", ", ".join(f"{name} {count:,}" for name, count in self.paths.items())),
        ]
        for counts, problems, prefix in ((self.reasons, self.dropped, "dropped: "), (self.notes, self.noted, "")):
            for reason, count in counts.items():
                first = next(problem.origin for problem in problems if problem.reason == reason)
                lines.append((prefix + reason, printable(f"{count:,} rows, first at {first}")))
        return lines

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {value}" for name, value in self._lines())

    def _repr_html_(self) -> str:
        cell = '<t{0} style="text-align:left">{1}</t{0}>'
        rows = (
            cell.format("h", html.escape(name)) + cell.format("d", html.escape(text)) for name, text in self._lines()
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def read_report(dataset: Any) -> Report:
    """The report of the preparation that made `dataset`. It survives `select` and `save_to_disk` unchanged."""
    description = getattr(getattr(dataset, "info", None), "description", None) or ""
    # `concatenate_datasets` joins descriptions with blank lines.
    reports = [Report.from_json(line) for line in description.split("\n") if line.startswith(f'{{"{_KEY}"')]
    if not reports:
        raise SFTDataError(
            "This dataset has no report. Only those that make_sft_dataset and make_squad_dataset return have one, "
            "and streams do not."
        )
    return Report.merge(reports)
