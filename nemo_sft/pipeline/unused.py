"""What a report keeps about fields: those that nothing used, and the columns that rows of strings came with."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from nemo_sft.core.errors import Origin

Place = Literal["column", "message key", "template variable"]
# Keys may be data themselves, and so without end.
MOST_FIELDS = 200


class UnusedField(NamedTuple):
    name: str
    place: Place
    rows: int
    first: Origin
    # What its values were seen to be like: see `_traits` in accounting.py.
    traits: tuple[str, ...]
    # In how many of the rows the reply seems to rest on it.
    needed: int = 0


class RowShape(NamedTuple):
    """The rows of one file that have the same `Conversation.columns`."""

    columns: tuple[str, ...]
    rows: int
    first: Origin


def merge_unused(fields: Iterable[UnusedField]) -> list[UnusedField]:
    merged: dict[tuple[str, str], UnusedField] = {}
    for field in fields:
        if known := merged.get(field[:2]):
            traits = tuple(sorted({*known.traits, *field.traits}))
            field = known._replace(rows=known.rows + field.rows, traits=traits, needed=known.needed + field.needed)
        if known or len(merged) < MOST_FIELDS:
            merged[field[:2]] = field
    return list(merged.values())


def merge_shapes(shapes: Iterable[RowShape]) -> list[RowShape]:
    merged: dict[tuple[str, tuple[str, ...]], RowShape] = {}
    for shape in shapes:
        known = merged.get(key := (shape.first.source, shape.columns))
        merged[key] = known._replace(rows=known.rows + shape.rows) if known else shape
    return list(merged.values())
