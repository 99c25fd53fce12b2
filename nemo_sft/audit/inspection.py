"""`inspect_row`, and finding the rows to inspect in a source."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Unpack

from nemo_sft.audit.inspected import InspectedRow, inspect
from nemo_sft.audit.render.page import DisplayedRow
from nemo_sft.core.errors import OptionError, Origin
from nemo_sft.core.options import FactoryOptions, Options, require_count
from nemo_sft.encoding.tasks.pairs import PairTask
from nemo_sft.pipeline.first_pass import chunks_to_encode, transformed_first
from nemo_sft.pipeline.outcomes import SourceRow
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.sources.sources import Chunk, Source, SourceInput, open_source
from nemo_sft.tokenization.loading import TokenizerLike


def inspect_row(
    source: SourceInput,
    tokenizer: TokenizerLike,
    seq_length: int | None = None,
    *,
    row: int = 0,
    **options: Unpack[FactoryOptions],
) -> DisplayedRow:
    """Show which tokens of one row are trained, ignored and cut. The result displays as HTML in a notebook.

    The arguments are those of `make_sft_dataset`; `row` is the number that errors and reports give, counted from 0.
    Of a preference pair it shows both sides, as `make_preference_dataset` gives them, unless `preference` is set.

    >>> "The first ferry leaves" in str(inspect_row("train.jsonl", tokenizer, row=0))
    True
    """
    parsed = Options(seq_length=seq_length, **options)
    opened = open_source(source, parsed)
    found = find_rows(opened, rows=[require_count("row", row, minimum=0)])
    return DisplayedRow(**vars(inspect_rows(opened, tokenizer, parsed, found)[0]))


def inspect_rows(
    source: Source, tokenizer: TokenizerLike, options: Options, rows: Sequence[SourceRow]
) -> list[InspectedRow]:
    """Inspect rows as SFT takes them, or as preference pairs where SFT refuses them for being those."""
    pipeline = Pipeline(tokenizer, options)
    if options.dedupe:
        source, pipeline = transformed_first(source, pipeline, for_audit=True)
    elif transform := pipeline.transform:
        rows = [(origin, transform.peek(origin, row)) for origin, row in rows]
    alone = _inspect_among_others(source, pipeline, rows)
    if not any(_has_problem(row, "preference") for row in alone):
        return alone
    paired = _inspect_among_others(source, Pipeline(tokenizer, options, PairTask).without_transform(), rows)
    return [
        pair if _has_problem(row, "preference") and not _has_problem(pair, "missing_column") else row
        for row, pair in zip(alone, paired, strict=True)
    ]


def _has_problem(row: InspectedRow, reason: str) -> bool:
    return any(problem.reason == reason for problem in row.problems)


def _inspect_among_others(source: Source, pipeline: Pipeline, rows: Sequence[SourceRow]) -> list[InspectedRow]:
    """Inspect rows as they fare among the source's other rows, which `dedupe` compares them with."""
    pipeline = pipeline.for_source(source)
    if pipeline.options.dedupe:
        wanted = {origin for origin, _ in rows}
        everything = (row for chunk in chunks_to_encode(source, pipeline) for row in chunk.rows())
        rows = [row for row in everything if row[0] in wanted]
    return [inspect(pipeline, row) for row in rows]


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
