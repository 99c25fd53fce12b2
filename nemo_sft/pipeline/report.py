"""What preparation read, kept, cut and dropped, and what may be noted of a kept row."""

import base64
import html
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, overload

import numpy as np

from nemo_sft.core.errors import Origin, Problem, SFTDataError, amount, printable
from nemo_sft.core.examples import Origins
from nemo_sft.formats.unused import RowShape, UnusedField, merge_shapes, merge_unused
from nemo_sft.pipeline.serving_needs import ServingNeeds, merge_needs

# Version 1 lists each dropped row, and version 2 lacks the amounts that were cut.
REPORT_VERSION = 3
_KEY = "nemo_sft_report"
_ROWS_KEPT_PER_NOTE = MOST_FILES_LISTED = 100
_NAMES_SHOWN = 20
_MOST_DROPS_LISTED = 100_000
_COUNTS: tuple[str, ...] = ("rows_read", "rows_kept", "rows_with_reasoning", "examples", "tokens", "supervised_tokens")
_COUNTS += ("tokens_cut", "targets_cut", "rows_of_strings", "rows_held_out")

# What may be noted of a kept row, with any remedy.
NOTES = {
    "split": "the chat template rewrites earlier turns, so replies are trained in examples of their own, as served",
    "thinking_on": "a reply reasons, so the chat template's thinking is switched on; serve such requests with it on",
    "already_templated": "the prompt holds control tokens, so it is taken as written, without the chat template",
    "windowed": "divided into several examples that fit seq_length",
    "continued": "running text goes on in further examples that fit seq_length",
    "truncated": "cut to fit seq_length",
    "cut_inside_answer": "an answer is cut short, and left with no stop token",
    "cut_inside_reasoning": "a reply is cut within its reasoning, so its answer is never trained",
    "cut_question": "the last request is cut",
    "replies_cut_off": 'whole replies are left out (overflow="fit" trains them all)',
    "cut_tool_result": "a reply is trained on only part of the tool's result that it answers",
    "lost_image": "a reply is trained without the last image before it, for which seq_length has no room "
    '(raise seq_length, give the processor a smaller size, or pass overflow="drop")',
    "untrained_reply": "the last reply is flagged as not to be trained, so it is neither prompt nor reference "
    "(remove the reply or its flag with a transform)",
    "example_dropped": "gave several examples, of which some were dropped",
    "escaped_control_token": "a control token typed in a message was kept as text",
    "escaped_in_reply": "a control token in trained text was spelt out, so the model learns its letters "
    '(remove it, or pass special_tokens_in_text="keep" to train it as a token)',
    "empty_reply": "a trained reply or completion is empty, so the model learns to say nothing "
    "(fill it in, or leave the row out)",
    "empty_reasoning": "a reply does not reason, so the chat template's empty reasoning block is trained",
    "blank_column": "a column that may have been meant to hold part of the example is null or empty, and the row is "
    "read without it (fill it in, or leave the row out, with a transform)",
    "straddling_token": "a trained token also holds the end of the prompt",
    "uneven_opening": "the chat template opens one side's reply with text that the other lacks, which is scored so "
    'that both have one prompt (pass history="split" to give both the prompt that is served)',
    "empty_rejected": "a rejected reply is empty, so the pair teaches only not to stop at once "
    "(fill it in, or leave the row out)",
    "masked_side": "a side holds tokens that are not scored, such as a tool's result, so the rows have chosen_mask and "
    "rejected_mask (SFTDataModule obeys them; a trainer that reads only the ids would score those tokens)",
    "ambiguous_labels": "labels that fit both conventions were read as shifted, like those of the other rows",
    "no_stop_token": "the chat template gives a reply no stop token, or a row's segments hold none",
    "differs_from_serving": "the chat template gives a reply another context or stop token than it has when served "
    '(pass history="split" to train each reply as it is served; `nemo-sft inspect` shows the two texts)',
    "doubled_reasoning": "the chat template opens a reasoning block ahead of the one that a reply has "
    '(pass history="split" to train one block)',
    "lost_reasoning": 'the chat template leaves out reasoning (pass history="split" to train it)',
    "lost_reasoning_thinking_off": "the chat template leaves out reasoning, since its serving prompt closes the "
    'reasoning block (switch thinking on, as with chat_template_kwargs={"enable_thinking": True}, '
    "or remove the reasoning)",
    "think_tags_added": "the chat template has no form for reasoning, so it is trained between <think> tags "
    "(to say that this is meant, write those tags into the replies; or pass a chat_template that has reasoning)",
    "lost_reply_text": "the chat template leaves out part of a reply's text "
    "(remove that part, or pass a chat_template that writes it)",
    "lost_arguments": "the chat template leaves out a tool call's arguments, or part of them "
    "(pass a chat_template that writes them)",
    "lost_system_message": "the chat template leaves out the system message "
    "(put it into the first request with a transform, or pass a chat_template that writes it)",
    "lost_tool_definitions": "the chat template leaves out the tool definitions",
    "lost_text_beside_calls": "the chat template leaves out a reply's text when it has tool calls",
}

# What the user asked for, or was the right thing to do. These are lines in the report, and never warnings.
ROUTINE = {
    *("split", "thinking_on", "already_templated", "windowed", "continued"),
    *("empty_reasoning", "straddling_token", "escaped_control_token"),
}
# One warning covers them all.
CUTS = ("truncated", "cut_inside_answer", "cut_inside_reasoning", "cut_question", "replies_cut_off", "cut_tool_result")


# A detail may quote its row, so that no two are alike. Rows beyond this many for one reason keep the reason alone.
_DETAILS_PER_REASON = 100


class Drops(Sequence[Problem]):
    """Every dropped row's origin and reason, held as arrays, since there may be millions."""

    def __init__(self, origins: Origins, causes: Sequence[tuple[str, str]], cause_of: np.ndarray) -> None:
        """`cause_of` gives each row's place in `causes`, which are (reason, detail)."""
        self._origins, self._causes, self._cause_of = origins, causes, cause_of

    @classmethod
    def of(cls, problems: Sequence[Problem] = ()) -> "Drops":
        origins = Origins.of(problem.origin for problem in problems)
        return cls.concatenate([cls(origins, [problem[1:] for problem in problems], np.arange(len(problems)))])

    @classmethod
    def concatenate(cls, parts: Sequence["Drops"]) -> "Drops":
        numbers: dict[tuple[str, str], int] = {}
        details: Counter[str] = Counter()

        def number(reason: str, detail: str) -> int:
            details[reason] += (reason, detail) not in numbers
            kept = (reason, detail) in numbers or details[reason] <= _DETAILS_PER_REASON
            return numbers.setdefault((reason, detail if kept else ""), len(numbers))

        renumbered = [np.array([number(*cause) for cause in part._causes], np.int32)[part._cause_of] for part in parts]
        cause_of = np.concatenate([np.zeros(0, np.int32), *renumbered])
        return cls(Origins.concatenate(part._origins for part in parts), list(numbers), cause_of)

    def __len__(self) -> int:
        return len(self._cause_of)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: int | slice) -> Problem | list[Problem]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return Problem(self._origins[index], *self._causes[self._cause_of[index]])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(tuple.__eq__, self, other))

    def __add__(self, other: Iterable[Problem]) -> list[Problem]:
        return [*self, *other]

    def __repr__(self) -> str:
        return f"<{len(self):,} dropped rows: {self.counts()}>"

    def counts(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for (reason, _), count in zip(self._causes, np.bincount(self._cause_of).tolist(), strict=True):
            counts[reason] += count
        return dict(counts)

    def first(self, reason: str) -> Problem:
        has_it = np.array([cause[0] == reason for cause in self._causes])
        return self[int(has_it[self._cause_of].argmax())]

    def renamed(self, new_name: Callable[[str], str]) -> "Drops":
        origins = Origins(list(map(new_name, self._origins.names)), self._origins.places)
        return Drops(origins, self._causes, self._cause_of)

    def to_plain(self) -> dict[str, Any]:
        """Columns of differences between neighbours, which deflate to a byte or two a row."""
        columns = (*self._origins.places.T, self._cause_of)
        steps = b"".join(np.diff(column, prepend=0).astype("<i8").tobytes() for column in columns)
        packed = base64.b64encode(zlib.compress(steps)).decode()
        return {"sources": self._origins.names, "causes": self._causes, "rows": packed}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Drops":
        columns = np.frombuffer(zlib.decompress(base64.b64decode(plain["rows"])), "<i8").reshape(4, -1).cumsum(axis=1)
        return cls(Origins(plain["sources"], columns[:3].T), list(map(tuple, plain["causes"])), columns[3])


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
    fast_path_failed: bool = False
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
    # Rows that a trainer's `val_size` took. They count neither as kept nor as dropped.
    rows_held_out: int = 0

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
            total.fast_path_failed |= report.fast_path_failed
            total.longest_cut = max(total.longest_cut, report.longest_cut)
            total.template_date = total.template_date or report.template_date
            for problem in report.noted:
                if listed[problem.reason] < _ROWS_KEPT_PER_NOTE:
                    listed[problem.reason] += 1
                    total.noted.append(problem)
        return total

    def renamed(self, new_name: Callable[[str], str]) -> "Report":
        """The report with other names for its sources. A cached one may have been made from a copy of the file."""
        noted = [each._replace(origin=each.origin._replace(source=new_name(each.origin.source))) for each in self.noted]
        unused = [each._replace(first=each.first._replace(source=new_name(each.first.source))) for each in self.unused]
        shapes = [each._replace(first=each.first._replace(source=new_name(each.first.source))) for each in self.shapes]
        return replace(self, drops=self.drops.renamed(new_name), noted=noted, unused=unused, shapes=shapes)

    def to_json(self, preparation: str = "") -> str:
        """One line. `datasets` merges equal descriptions, so `preparation` tells apart two with the same counts."""
        values = {item.name: getattr(self, item.name) for item in fields(self)} | {"drops": self.drops.to_plain()}
        if not self.rows_held_out:  # No stored report has any.
            del values["rows_held_out"]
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
        share, examples = self.supervised_tokens / self.tokens if self.tokens else 0, amount(self.examples, "example")
        lines = [
            ("rows", f"{self.rows_read:,} read, {self.rows_kept:,} kept, {self.rows_dropped:,} dropped"),
            ("tokens", f"{self.tokens:,} in {examples}, {self.supervised_tokens:,} supervised ({share:.1%})"),
        ]
        lines += [("held out", f"{amount(self.rows_held_out, 'row')}, for validation")] * bool(self.rows_held_out)
        lines += [("fast path", "it disagreed with the reference, so it was not used")] * self.fast_path_failed
        lines += [("cut", f"{self.tokens_cut:,} tokens, {self.targets_cut:,} supervised")] * bool(self.tokens_cut)
        lines += [(name, printable(text)) for name, text in self.accounts()]
        found = [(f"dropped: {reason}", count, self.drops.first(reason)) for reason, count in self.reasons.items()]
        firsts = {problem.reason: problem for problem in reversed(self.noted)}
        found += [(note, count, firsts[note]) for note, count in self.notes.items()]
        return lines + [
            (name, printable(f"{amount(count, 'row')}, first at {first.origin}")) for name, count, first in found
        ]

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
