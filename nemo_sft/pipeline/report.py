"""What preparation read, kept, cut and dropped."""

import html
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from nemo_sft.core.errors import Origin, Problem, SFTDataError, printable
from nemo_sft.pipeline.drops import Drops
from nemo_sft.pipeline.serving_needs import ServingNeeds, merge_needs
from nemo_sft.pipeline.unused import RowShape, UnusedField, merge_shapes, merge_unused

# Version 1 lists each dropped row, and version 2 lacks the amounts that were cut.
REPORT_VERSION = 3
_KEY = "nemo_sft_report"
_ROWS_KEPT_PER_NOTE = MOST_FILES_LISTED = 100
_NAMES_SHOWN = 20
_MOST_DROPS_LISTED = 100_000
_COUNTS: tuple[str, ...] = ("rows_read", "rows_kept", "rows_with_reasoning", "examples", "tokens", "supervised_tokens")
_COUNTS += ("tokens_cut", "targets_cut", "rows_of_strings")


@dataclass(repr=False)
class Report:
    rows_read: int = 0
    rows_kept: int = 0
    # More than `rows_kept` where a row is split or is a pack.
    examples: int = 0
    # Counted before the shift and without padding.
    tokens: int = 0
    supervised_tokens: int = 0
    # What cuts removed from the kept rows, and the seq_length at which none of them would be cut.
    tokens_cut: int = 0
    targets_cut: int = 0
    longest_cut: int = 0
    drops: Drops = field(default_factory=Drops.of)
    # For each key of `NOTES`, how many kept rows it applies to; and the first of those rows.
    notes: dict[str, int] = field(default_factory=dict)
    noted: list[Problem] = field(default_factory=list)
    # How many texts each encoder tokenised, and how many conversations each way of finding turns served.
    paths: dict[str, int] = field(default_factory=dict)
    # The date given to a chat template that prints one.
    template_date: str | None = None
    # Of the kept rows: how many were read in each format, how many hold reasoning, and what they hold unused.
    formats: dict[str, int] = field(default_factory=dict)
    rows_with_reasoning: int = 0
    # Rows of a prompt string and a completion that were written with the chat template.
    rows_of_strings: int = 0
    unused: list[UnusedField] = field(default_factory=list)
    shapes: list[RowShape] = field(default_factory=list)
    # (file, why) for the first of a folder's files that were not read.
    files_left_out: list[tuple[str, str]] = field(default_factory=list)
    # The template and the trained stop tokens of each way in which rows were written.
    serving: list[ServingNeeds] = field(default_factory=list)
    highest_id: int = 0

    @property
    def dropped(self) -> Sequence[Problem]:
        """Every dropped row, with its origin and reason: a list, unless that would be very large."""
        return self._listed_drops if len(self.drops) <= _MOST_DROPS_LISTED else self.drops

    @cached_property
    def _listed_drops(self) -> list[Problem]:
        return list(self.drops)

    @property
    def rows_dropped(self) -> int:
        return len(self.drops)

    @property
    def rows_truncated(self) -> int:
        return self.notes.get("truncated", 0)

    @property
    def reasons(self) -> dict[str, int]:
        """How many rows were dropped for each reason."""
        return self.drops.counts()

    @classmethod
    def merge(cls, reports: Iterable["Report"]) -> "Report":
        reports = list(reports)
        total = cls(drops=Drops.concatenate([report.drops for report in reports]))
        total.shapes = merge_shapes(shape for report in reports for shape in report.shapes)
        listed: Counter[str] = Counter()
        for report in reports:
            for name in _COUNTS:
                setattr(total, name, getattr(total, name) + getattr(report, name))
            total.notes = dict(Counter(total.notes) + Counter(report.notes))
            total.paths = dict(Counter(total.paths) + Counter(report.paths))
            total.formats = dict(Counter(total.formats) + Counter(report.formats))
            total.unused = merge_unused([*total.unused, *report.unused])
            total.files_left_out += report.files_left_out[: MOST_FILES_LISTED - len(total.files_left_out)]
            total.serving = merge_needs([*total.serving, *report.serving])
            total.highest_id = max(total.highest_id, report.highest_id)
            total.longest_cut = max(total.longest_cut, report.longest_cut)
            total.template_date = total.template_date or report.template_date
            for problem in report.noted:
                listed[problem.reason] += 1
                if listed[problem.reason] <= _ROWS_KEPT_PER_NOTE:
                    total.noted.append(problem)
        return total

    def renamed(self, new_name: Callable[[str], str]) -> "Report":
        """With other names for the sources: a cached report may have been made from a copy of the file."""
        noted = [each._replace(origin=each.origin._replace(source=new_name(each.origin.source))) for each in self.noted]
        unused = [each._replace(first=each.first._replace(source=new_name(each.first.source))) for each in self.unused]
        shapes = [each._replace(first=each.first._replace(source=new_name(each.first.source))) for each in self.shapes]
        return replace(self, drops=self.drops.renamed(new_name), noted=noted, unused=unused, shapes=shapes)

    def to_json(self, preparation: str = "") -> str:
        """One line. `datasets` merges equal descriptions, so `preparation` tells apart two with the same counts."""
        values = {item.name: getattr(self, item.name) for item in fields(self)} | {"drops": self.drops.to_plain()}
        values["serving"] = [each._asdict() for each in self.serving]
        return json.dumps({_KEY: REPORT_VERSION, "preparation": preparation, **values})

    @classmethod
    def from_json(cls, text: str) -> "Report":
        stored = json.loads(text)
        if (version := stored.pop(_KEY)) > REPORT_VERSION:
            raise SFTDataError(f"This report has format version {version}, from a newer nemo_sft. Upgrade to read it.")
        stored.pop("preparation", None)
        drops = Drops.of(_problems(stored.pop("dropped"))) if version == 1 else Drops.from_plain(stored["drops"])
        stored["unused"] = [
            UnusedField(name, place, rows, Origin(*first), tuple(traits), *needed)
            for name, place, rows, first, traits, *needed in stored.get("unused", ())
        ]
        stored["shapes"] = [RowShape(tuple(names), rows, Origin(*at)) for names, rows, at in stored.get("shapes", ())]
        stored["files_left_out"] = list(map(tuple, stored.get("files_left_out", ())))
        stored["serving"] = list(map(ServingNeeds.from_plain, stored.get("serving", ())))
        return cls(**stored | {"drops": drops, "noted": _problems(stored["noted"])})

    @classmethod
    def all_in(cls, description: str) -> list["Report"]:
        """`concatenate_datasets` joins descriptions with blank lines."""
        return [cls.from_json(line) for line in description.split("\n") if line.startswith(f'{{"{_KEY}"')]

    def accounts(self) -> list[tuple[str, str]]:
        """How the rows were read, and what was not, as labelled lines."""
        lines = {
            "format": [f"{name} ({rows:,})" if len(self.formats) > 1 else name for name, rows in self.formats.items()],
            "unused": [each.name if each.place == "column" else f"{each.name} ({each.place})" for each in self.unused],
            "files left out": [f"{name} ({why})" for name, why in self.files_left_out],
        }
        return [
            (label, ", ".join(items[:_NAMES_SHOWN]) + (", ..." if items[_NAMES_SHOWN:] else ""))
            for label, items in lines.items()
            if items
        ]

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
        lines += [("cut", f"{self.tokens_cut:,} tokens, {self.targets_cut:,} supervised")] * bool(self.tokens_cut)
        lines += [(name, printable(text)) for name, text in self.accounts()]
        found = [(f"dropped: {reason}", count, self.drops.first(reason)) for reason, count in self.reasons.items()]
        firsts = {problem.reason: problem for problem in reversed(self.noted)}
        found += [(note, count, firsts[note]) for note, count in self.notes.items()]
        lines += [(name, printable(f"{count:,} rows, first at {first.origin}")) for name, count, first in found]
        return lines

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {value}" for name, value in self._lines())

    def _repr_html_(self) -> str:
        cell = '<t{0} style="text-align:left">{1}</t{0}>'
        rows = (
            cell.format("h", html.escape(name)) + cell.format("d", html.escape(text)) for name, text in self._lines()
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _problems(stored: list[list]) -> list[Problem]:
    return [Problem(Origin(*origin), reason, detail) for origin, reason, detail in stored]
