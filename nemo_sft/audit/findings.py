"""Kinds of problem: what each means, whether it fails a check, and the rows that have it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from nemo_sft.core.errors import Origin, Problem, amount
from nemo_sft.core.examples import Origins
from nemo_sft.pipeline.outcomes import Fate
from nemo_sft.pipeline.report import NOTES, ROUTINE

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

_TITLES = {
    "no_supervision": "No supervised token",
    "too_long": "Longer than seq_length",
    "empty": "Empty",
    "truncated": "Truncated",
    "cut_inside_answer": "Answer cut short, with no stop token",
    "replies_cut_off": "Replies cut off",
    "windowed": "Divided into windows",
    "split": "Replies trained apart, as served",
    "continued": "Text continued in further examples",
    "thinking_on": "Thinking switched on",
    "already_templated": "Prompt taken as written",
    "targets_cut": "Too much of what is trained is cut",
    "cut_tool_result": "Tool result cut short",
    "lost_image": "Reply trained without its image",
    "missing_image": "Missing image",
    "bad_image": "Unusable image",
    "image_count": "Images and their marks differ in number",
    "image_too_large": "Image too large",
    "image_url": "Image at a URL",
    "lost_reasoning_thinking_off": "Lost reasoning, since thinking is off",
    "example_dropped": "Partly dropped",
    "escaped_control_token": "Typed control token",
    "control_token": "Typed control token",
    "straddling_token": "Token shared by prompt and answer",
    "ambiguous_labels": "Labels that fit both conventions",
    "no_stop_token": "Answer with no stop token",
    "duplicate": "Exact duplicate",
    "validation_overlap": "Validation prompts are in the training data",
    "similar_prompt": "Validation prompts are nearly the same as training prompts",
    "shared_passage": "Validation rows share a long passage or an image with training rows",
    "no_answers": "A test set with no answers",
    "few_steps": "Only a handful of steps",
    "model_refused": "The trainers would refuse the model",
    "unused_field": "Unused column or key",
    "undesirable": "Labelled undesirable",
    "transform": "Left out by the transform",
    "blank_column": "Read without a blank column",
    "empty_reply": "Empty reply",
    "escaped_in_reply": "Control token spelt out in a reply",
    "empty_reasoning": "Empty reasoning block is trained",
    "unusable_source": "Unusable source",
    "packing_leak": "PackingCollator would be wrong for the model",
    "outside_vocabulary": "Token ids outside the model's vocabulary",
    "split_stop_token": "The stop token is not one token",
    "will_not_stop": "The model lacks a stop token, which PackedTrainer and SFTModule add",
    "beyond_context": "Longer than the model's context",
}
# Preparation goes on with these, where the options ask for it. But such a run does not train the replies as written.
_UNFIT = {
    *("validation_overlap", "replies_cut_off", "lost_reasoning", "lost_reasoning_thinking_off"),
    *("cut_inside_reasoning", "lost_reply_text", "lost_text_beside_calls", "lost_arguments"),
}
_ADVICE = {
    "refused": "Preparing the data stops with an error at such a row.",
    "dropped": "Such a row is left out, and counted.",
    "duplicate": "An earlier row gives the same tokens and mask, so they are trained more than once an epoch.",
    "validation_overlap": "They make the model look better than it is. Remove these rows from one side.",
    "similar_prompt": "Only a few letters or words differ. If they ask the same, remove these rows from one side.",
    "shared_passage": "Unless the model is meant to know it, split the data by passage or image, and not by row.",
    "too_long": 'overflow="keep" leaves such a row whole, and no pack can hold it.',
}
# How a row stands to its twin, where they are not the same.
_RELATIONS = {"similar_prompt": "nearly the same as", "shared_passage": "shares it with"}


class Overlap(NamedTuple):
    """How many rows of each side a finding about the validation data covers."""

    validation_rows: int
    validation_rows_searched: int
    training_rows: int


@dataclass
class Finding:
    """All rows with one kind of problem. There may be millions, so they are held as arrays."""

    kind: str
    severity: Severity
    # What the factory does with these rows; None for what is not about rows.
    outcome: Fate | None
    origins: Origins
    details: Sequence[str] = ()
    # The row that each repeats, or the validation row that it matches. A row that matches several may come again.
    twins: Origins | None = None
    # The start of the first few rows.
    excerpts: dict[Origin, str] = field(default_factory=dict)
    overlap: Overlap | None = None

    @classmethod
    def about(cls, name: str, kind: str, detail: str, severity: Severity = "error") -> "Finding":
        """A finding about a whole source or model."""
        return cls(kind, severity, None, Origins.of([Origin(name)]), [detail])

    @classmethod
    def of(cls, problem: Problem, severity: Severity) -> "Finding":
        """A finding about a source's fields or files, with the place where it first shows."""
        return cls(problem.reason, severity, None, Origins.of([problem.origin]), [problem.detail])

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def title(self) -> str:
        if self.outcome in ("kept", None) or self.kind in _TITLES:
            return _TITLES.get(self.kind, self.kind.replace("_", " ").capitalize())
        return "Invalid row" + ("" if self.kind == "invalid" else f" ({self.kind})")

    @property
    def extent(self) -> str:
        """How many rows have the problem, in words."""
        if self.overlap is None:
            return amount(len(self), "row") if self.outcome else ""
        found, searched, trained = self.overlap
        return f"{found:,} of {amount(searched, 'validation row')}, in {amount(trained, 'training row')}"

    @property
    def advice(self) -> str:
        if self.outcome == "kept":
            return describe_note(self.kind)
        return _ADVICE[self.outcome] if self.outcome else ""

    def problems(self, limit: int | None = None) -> Iterator[Problem]:
        for index, origin in enumerate(islice(self.origins, limit)):
            detail = self.details[index] if self.details else ""
            if self.twins is not None:
                detail = f"{_RELATIONS.get(self.kind, 'same as')} {self.twins[index]}"
            yield Problem(origin, self.kind, detail)


def severity_of(kind: str, outcome: str) -> Severity:
    if outcome == "refused" or kind in _UNFIT:
        return "error"
    if outcome == "dropped" and kind in ("undesirable", "duplicate", "transform"):  # As the options ask.
        return "note"
    return "note" if kind in ROUTINE else "warning"


def describe_note(kind: str) -> str:
    text = NOTES.get(kind)
    return f"{text[0].upper()}{text[1:]}." if text else _ADVICE.get(kind, "")
