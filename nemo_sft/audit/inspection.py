"""Chosen rows, token by token."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, Literal

from nemo_sft.audit.findings import describe_note
from nemo_sft.audit.outcomes import Rehearsal, SourceRow
from nemo_sft.audit.pieces import Piece, State, pieces_of, shared_ends
from nemo_sft.core.errors import OptionError, Origin, Problem, RowError
from nemo_sft.core.examples import Example, Examples
from nemo_sft.core.options import Options, require_count
from nemo_sft.encoding.control_tokens import control_tokens
from nemo_sft.pipeline.pipeline import Pipeline, Row
from nemo_sft.reading.sources import Chunk, Source, open_source
from nemo_sft.templates.rendering import choose_templates
from nemo_sft.tokenization.loading import TokenizerLike

_EXCERPT_LENGTH = 240


@dataclass(repr=False)
class InspectedRow:
    origin: Origin
    # "refused" means that the factory raises for this row.
    outcome: Literal["kept", "dropped", "refused"]
    # One list for each example that the row gives.
    examples: list[list[Piece]]
    problems: list[Problem]
    # The start of the row as it was read, for when it gives no tokens to show.
    excerpt: str

    def count(self, *states: State) -> int:
        return sum(len(piece.ids) for pieces in self.examples for piece in pieces if piece.state in states)

    @property
    def summary(self) -> str:
        if self.outcome != "kept":
            return self.outcome
        tokens, trained, cut = self.count("trained", "ignored"), self.count("trained"), self.count("cut")
        return f"{tokens:,} tokens, {trained:,} trained ({trained / tokens:.0%})" + (f", {cut:,} cut" if cut else "")

    def __repr__(self) -> str:
        from nemo_sft.audit.render.terminal import as_text
        from nemo_sft.audit.render.terminal_rows import print_row

        return as_text(lambda console: print_row(console, self))

    def _repr_html_(self) -> str:
        from nemo_sft.audit.render.page import render

        return render("row.html", row=self)


def inspect_row(
    source: Any, tokenizer: TokenizerLike, seq_length: int | None = None, *, row: int = 0, **options: Any
) -> InspectedRow:
    """Show which tokens of one row are trained, ignored and cut. The result displays as HTML in a notebook.

    The arguments are those of `make_sft_dataset`; `row` is the number that errors and reports give, counted from 0.
    """
    parsed = Options.parse(seq_length=seq_length, **options)
    [found] = find_rows(open_source(source, parsed), rows=[require_count("row", row, minimum=0)])
    return inspect(Rehearsal(Pipeline(tokenizer, parsed)), found)


def inspect(rehearsal: Rehearsal, row: SourceRow) -> InspectedRow:
    outcomes = rehearsal.run([row])
    pipeline = rehearsal.pipeline
    vocabulary = pipeline.tokenizer.vocabulary
    templates = choose_templates(vocabulary.chat_template, pipeline.options.chat_template)
    control = {vocabulary.added_tokens[text].id for text in control_tokens(vocabulary.added_tokens, templates.values())}
    pairs = _paired(outcomes.kept.examples, outcomes.uncut.examples)
    notes = [note._replace(detail=note.detail or describe_note(note.reason)) for note in outcomes.noted]
    return InspectedRow(
        origin=row[0],
        outcome="refused" if outcomes.refused else "dropped" if outcomes.dropped else "kept",
        examples=[pieces_of(kept, whole, pipeline.tokenizer, control) for kept, whole in pairs],
        problems=[*outcomes.refused, *outcomes.dropped, *notes],
        excerpt=excerpt(row[1]),
    )


def excerpt(row: Row | RowError) -> str:
    if isinstance(row, RowError):
        return ""
    try:
        text = json.dumps(dict(row), ensure_ascii=False, default=repr, skipkeys=True)
    except (ValueError, RecursionError):  # A row that holds itself, or is nested too deeply.
        return ""
    return text if len(text) <= _EXCERPT_LENGTH else text[:_EXCERPT_LENGTH] + "…"


def first_rows(source: Source, count: int) -> list[SourceRow]:
    return list(islice((row for chunk in source.chunks() for row in chunk.rows()), count))


def find_rows(source: Source, rows: Collection[int] = (), lines: Collection[int] = ()) -> list[SourceRow]:
    """The rows with these numbers, or that start on these lines, each from the first file that has it."""
    wanted: dict[str, set[int]] = {"row": set(rows), "line": set(lines)}
    found = []
    for chunk, start, end in _bounded_chunks(source):
        if any(_may_hold(numbers, getattr(start, unit), getattr(end, unit, None)) for unit, numbers in wanted.items()):
            for row in chunk.rows():
                if row[0].row in wanted["row"] or row[0].line in wanted["line"]:
                    found.append(row)
                    wanted["row"].discard(row[0].row)
                    wanted["line"].discard(row[0].line)
        if not any(wanted.values()):
            return found
    missing = f"row {min(wanted['row'])}" if wanted["row"] else f"row that starts on line {min(wanted['line'])}"
    *_, (last, _) = chunk.rows()
    raise OptionError(f"There is no {missing}. Rows count from 0 in each file, and the last is {last}.")


def _bounded_chunks(source: Source) -> Iterator[tuple[Chunk, Origin, Origin | None]]:
    """Each chunk with its first origin and the next one's in the same file, so that most need not be parsed."""
    starts = ((chunk, next(chunk.rows())[0]) for chunk in source.chunks())
    for this, following in pairwise(chain(starts, [None])):
        if this:
            yield *this, following[1] if following and following[0].part == this[0].part else None


def _may_hold(numbers: set[int], start: int | None, end: int | None) -> bool:
    return start is not None and any(start <= number and (end is None or number <= end) for number in numbers)


def _paired(kept: Examples, uncut: Examples) -> list[tuple[Example, Example]]:
    """Each example with what it was before truncation."""
    if not len(kept):
        return [(whole.cut(0), whole) for whole in uncut]
    if len(kept) == len(uncut):
        return list(zip(kept, uncut, strict=True))
    # Nothing was cut, or some of the row's examples were dropped.
    return [
        (example, max(uncut, key=lambda whole: sum(shared_ends(whole.ids, example.ids)), default=example))
        for example in kept
    ]
