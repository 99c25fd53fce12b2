"""One row's outcome, token by token."""

import json
from dataclasses import dataclass

import numpy as np

from nemo_sft.audit.differences import side_by_side
from nemo_sft.audit.findings import describe_note
from nemo_sft.audit.pieces import Piece, State, pieces_of
from nemo_sft.core.errors import Origin, Problem, RowError
from nemo_sft.encoding.cuts import Restored
from nemo_sft.encoding.encoder import has_target
from nemo_sft.pipeline.outcomes import Fate, Outcome, Row, SourceRow
from nemo_sft.pipeline.pairs import PairPipeline
from nemo_sft.pipeline.pipeline import Pipeline

_EXCERPT_LENGTH = 240


@dataclass
class InspectedRow:
    origin: Origin
    outcome: Fate
    # One list for each example that the row gives.
    examples: list[list[Piece]]
    problems: list[Problem]
    # The start of the row as it was read, for when it gives no tokens to show.
    excerpt: str
    # Its examples are the chosen side and the rejected one.
    is_pair: bool = False

    def count(self, *states: State) -> int:
        return sum(len(piece.ids) for pieces in self.examples for piece in pieces if piece.state in states)

    @property
    def is_weighted(self) -> bool:
        return any(piece.weight not in (0, 1) for pieces in self.examples for piece in pieces)

    @property
    def summary(self) -> str:
        if self.outcome != "kept":
            return self.outcome
        tokens, trained, cut = self.count("trained", "ignored"), self.count("trained"), self.count("cut")
        summary = f"{tokens:,} tokens, {trained:,} trained ({trained / tokens:.0%})"
        if self.is_weighted:
            total = sum(len(piece.ids) * piece.weight for pieces in self.examples for piece in pieces)
            summary += f", total weight {total:,.6g}"
        if self.is_pair:
            summary = f"a pair, the chosen side first: {summary}"
        return summary + (f", {cut:,} cut" if cut else "")


def inspect(pipeline: Pipeline, row: SourceRow) -> InspectedRow:
    """`pipeline` is settled for the row's source."""
    [outcome] = pipeline.outcomes([row])
    shown = [pipeline.restore_cuts(fitted) for fitted in outcome.fitted if fitted.error is None]
    if not shown:  # What `seq_length` cost the row, if that is why it has no example.
        lost = [fitted.uncut for fitted in outcome.fitted if has_target(fitted.uncut)]
        shown = [Restored(*example, np.ones(len(example.ids), bool)) for example in lost]
    return InspectedRow(
        origin=outcome.origin,
        outcome=outcome.fate,
        examples=[pieces_of(example, pipeline.tokenizer, pipeline.control_ids) for example in shown],
        problems=[each._replace(detail=_detail(each, outcome, pipeline)) for each in outcome.problems],
        excerpt=excerpt(outcome.row),
        is_pair=isinstance(pipeline, PairPipeline),
    )


def _detail(problem: Problem, outcome: Outcome, pipeline: Pipeline) -> str:
    detail = problem.detail or describe_note(problem.reason)
    if problem.reason == "differs_from_serving":
        compared = (pipeline.beside_serving(each.draft) for each in outcome.fitted if each.draft)
        if found := next(filter(None, compared), None):
            return f"{detail}\n{side_by_side(*found)}"
    return detail


def excerpt(row: Row | RowError) -> str:
    if isinstance(row, RowError):
        return ""
    try:
        text = json.dumps(dict(row), ensure_ascii=False, default=repr, skipkeys=True)
    except (ValueError, RecursionError):  # A row that holds itself, or is nested too deeply.
        return ""
    return text if len(text) <= _EXCERPT_LENGTH else text[:_EXCERPT_LENGTH] + "…"
