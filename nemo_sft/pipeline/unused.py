"""A column or message key that had a value, and that nothing used."""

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


def merge_unused(fields: Iterable[UnusedField]) -> list[UnusedField]:
    merged: dict[tuple[str, str], UnusedField] = {}
    for field in fields:
        if known := merged.get(field[:2]):
            field = known._replace(rows=known.rows + field.rows, traits=tuple(sorted({*known.traits, *field.traits})))
        if known or len(merged) < MOST_FIELDS:
            merged[field[:2]] = field
    return list(merged.values())
