"""One row's outcome as readable pieces of text, each of them trained, ignored or cut."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from nemo_sft.audit.findings import describe_note
from nemo_sft.core.errors import Origin, Problem, RowError
from nemo_sft.core.examples import UNKNOWN_TOKEN, ImageFile
from nemo_sft.encoding.fitting import Restored, has_target
from nemo_sft.encoding.tasks.base import Row
from nemo_sft.encoding.tasks.pairs import PairTask
from nemo_sft.images.files import COPY_SUFFIX
from nemo_sft.pipeline.outcomes import Fate, Outcome, SourceRow
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.templates.boundaries import shared_length
from nemo_sft.tokenization.interface import Tokenizer

State = Literal["trained", "ignored", "cut"]
_EXCERPT_LENGTH = 240
_MARGIN = 60
_LONGEST = 400
# Tokens that each end inside a character can chain; past this many they are shown apart.
_LONGEST_PIECE = 16


class Piece(NamedTuple):
    """One token, the few that spell a character between them, or all the slots of an image."""

    text: str
    ids: tuple[int, ...]
    state: State
    control: bool
    # Of each of its tokens in the loss.
    weight: float
    image: ImageFile | None = None


class Run(NamedTuple):
    """Consecutive pieces of one state and weight. `hidden` tokens are left out between `head` and `tail`."""

    state: State
    head: Sequence[Piece]
    hidden: int = 0
    tail: Sequence[Piece] = ()

    @property
    def weight(self) -> float:
        return self.head[0].weight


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
    """Run one row through the pipeline, which is the result of `for_source`."""
    [outcome] = pipeline.outcomes([row])
    shown = [pipeline.restore_cuts(fitted) for fitted in outcome.fitted if fitted.error is None]
    if not shown:  # What `seq_length` cost the row, if that is why it has no example.
        lost = [fitted.uncut for fitted in outcome.fitted if has_target(fitted.uncut)]
        shown = [Restored(ids, weights, np.ones(len(ids), bool), images) for ids, weights, images in lost]
    return InspectedRow(
        origin=outcome.origin,
        outcome=outcome.fate,
        examples=[_pieces_of(example, pipeline.tokenizer, pipeline.control_ids) for example in shown],
        problems=[each._replace(detail=_detail(each, outcome, pipeline)) for each in outcome.problems],
        excerpt=excerpt(outcome.row),
        is_pair=pipeline.task is PairTask,
    )


def _detail(problem: Problem, outcome: Outcome, pipeline: Pipeline) -> str:
    detail = problem.detail or describe_note(problem.reason)
    if problem.reason == "differs_from_serving":
        compared = (pipeline.beside_serving(each.draft) for each in outcome.fitted if each.draft)
        if found := next(filter(None, compared), None):
            return f"{detail}\n{_side_by_side(*found)}"
    return detail


def excerpt(row: Row | RowError) -> str:
    if isinstance(row, RowError):
        return ""
    try:
        text = json.dumps(dict(row), ensure_ascii=False, default=repr, skipkeys=True)
    except (ValueError, RecursionError):  # A row that holds itself, or is nested too deeply.
        return ""
    return text if len(text) <= _EXCERPT_LENGTH else text[:_EXCERPT_LENGTH] + "…"


def _side_by_side(message: int, trained: str, served: str) -> str:
    """A reply as it is trained above the same as it is served, without what they share far from the difference."""
    same_start = shared_length(trained, served)
    same_end = shared_length(trained[same_start:][::-1], served[same_start:][::-1])

    def shown(text: str) -> str:
        start, end = max(0, same_start - _MARGIN), len(text) - max(0, same_end - _MARGIN)
        part = text[start:end]
        if len(part) > _LONGEST:
            part = f"{part[: _LONGEST // 2]} … {part[-_LONGEST // 2 :]}"
        return "…" * (start > 0) + part.replace("\n", "↵") + "…" * (end < len(text))

    return f"Up to the end of message {message}:\n  trained: {shown(trained)}\n  served:  {shown(served)}"


def _pieces_of(example: Restored, tokenizer: Tokenizer, control_ids: Collection[int]) -> list[Piece]:
    pieces, done = [], 0
    ids, weights, cut, images = example
    for start, end, file in images:
        pieces += _text_pieces(Restored(ids[done:start], weights[done:start], cut[done:start]), tokenizer, control_ids)
        name = f"{os.path.basename(file.path)}, " if file.path and not file.path.endswith(COPY_SUFFIX) else ""
        text = f"image: {name}{file.width}×{file.height}, {end - start:,} tokens"
        pieces.append(Piece(text, tuple(ids[start:end].tolist()), "cut" if cut[start] else "ignored", True, 0.0, file))
        done = end
    return pieces + _text_pieces(Restored(ids[done:], weights[done:], cut[done:]), tokenizer, control_ids)


def _text_pieces(example: Restored, tokenizer: Tokenizer, control_ids: Collection[int]) -> list[Piece]:
    pieces: list[Piece] = []
    previous: list[int] = []
    states = np.select([example.cut, example.weights != 0], ["cut", "trained"], "ignored").tolist()
    # By way of text, a float32's 0.1 stays 0.1.
    weights = np.where(example.cut, 0, example.weights).astype(np.float32).astype(str).astype(float).tolist()
    known = (token for token in zip(example.ids.tolist(), states, weights, strict=True) if token[0] != UNKNOWN_TOKEN)
    for (state, weight, control), tokens in groupby(known, lambda token: (token[1], token[2], token[0] in control_ids)):
        ids, start = [id_ for id_, _, _ in tokens], 0
        while start < len(ids):
            text, size = _next_piece(tokenizer, previous, ids[start : start + _LONGEST_PIECE])
            group, start = ids[start : start + size], start + size
            pieces.append(Piece(text, tuple(group), state, control, weight))
            if not text.endswith("\ufffd"):
                previous = group
    return pieces


def runs_of(pieces: Sequence[Piece], longest: int | None = None, longest_cut: int | None = None) -> Iterator[Run]:
    """Group pieces by state and weight. A run of text that is longer than its limit loses its middle."""
    for (state, _), grouped in groupby(pieces, lambda piece: (piece.state, piece.weight)):
        run, limit = list(grouped), longest_cut if state == "cut" else longest
        if limit is None or len(run) <= limit or any(piece.image for piece in run):
            yield Run(state, run)
        else:
            end = limit // 3
            yield Run(state, run[:end], sum(len(piece.ids) for piece in run[end:-end]), run[-end:])


def _next_piece(tokenizer: Tokenizer, previous: list[int], ids: list[int]) -> tuple[str, int]:
    """The next piece's text and number of tokens. It is decoded after `previous`, to keep any leading space."""
    context = tokenizer.decode(previous)

    def text_of(size: int) -> str:
        text = tokenizer.decode(previous + ids[:size])
        return text[len(context) :] if text.startswith(context) else tokenizer.decode(ids[:size])

    for size in range(1, len(ids) + 1):
        if not (text := text_of(size)).endswith("\ufffd"):
            return text, size
    return text_of(1), 1
