"""Why a row is of no known format, and the option that would read it."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from nemo_sft.core.errors import RowError
from nemo_sft.core.pairs import ID_KEYS
from nemo_sft.formats.detection import beside_text, list_formats, nearest_missing
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.roles import ROLE_KEYS, ROLES, role_of
from nemo_sft.formats.shapes import outline
from nemo_sft.formats.values import fold_name, parsed_if_possible

_ONE_MESSAGE = "If each row is one message, group them into 'messages' first; `columns` and `transform` see one row"
_MOST_VALUES = 200
# Only the user knows which column is the answer. A guess that is followed would train on the wrong one.
_NAME_THEM = 'name its request and its answer, as in columns={"question": "COLUMN", "answer": "COLUMN"}'


def unrecognised(row: Mapping[str, Any], fields: Fields, passages_only: bool) -> RowError:
    if all(key in fields for key in ID_KEYS):
        return RowError(
            "it is a tokenised preference pair. An SFTDataModule takes these, as make_preference_dataset returns them, "
            "and inspect_row shows them. "
            'For SFT on the chosen sides, pass the original rows and preference="chosen".',
            "preference",
        )
    shape = f"The row is {outline(row)}."
    missing = " and ".join(map(repr, nearest_missing(fields.values, passages_only)))
    cause = f"Missing or null: {missing}." if missing else "The format is not recognised."
    if passages_only:
        remedy = "SQuAD rows have context, question and answers; make_sft_dataset reads other formats."
    elif "text" in fields and (others := beside_text([*fields.values, *fields.nulls])):
        names = list(map(fields.spelling, others))
        cause = f"'text' is not read as running text, because {names[0]!r} beside it looks like its other side or role."
        is_message = any(name.endswith("role") or name in ROLE_KEYS for name in others)
        pairing = _ONE_MESSAGE if is_message else f"To train one column on another, {_NAME_THEM}"
        remedy = f"{pairing}; to train on the whole text alone, pass ignore={_written(names)}."
    elif any(role_of(fields.peek(key), fields.options) for key in ROLE_KEYS):
        remedy = f"{_ONE_MESSAGE}."
    elif len(lists := [path for path, value in islice(_values(row, "", 4), _MOST_VALUES) if _are_messages(value)]) == 1:
        remedy = f"To read its one list of messages, pass columns={_written({'messages': lists[0]})}."
    else:
        remedy = f"Rewrite it with `transform`, or {_NAME_THEM}. Running text is named under the key 'text'."
    known = "" if passages_only or "text" in fields else f" {list_formats()}"
    return RowError(f"{cause} {shape} {remedy}{known}", "missing_column")


def _values(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each value within objects and short lists, by its dotted path."""
    yield path, (value := parsed_if_possible(value))
    is_short_list = isinstance(value, list | tuple) and len(value) <= 2 and not _are_messages(value)
    if depth and (isinstance(value, Mapping) or is_short_list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _values(item, f"{path}.{key}" if path else str(key), depth - 1)


def _are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    keys = set(map(fold_name, first)) if isinstance(first, Mapping) else set()
    return not keys.isdisjoint(ROLE_KEYS) or len(keys.intersection(ROLES)) > 1


def _written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:400]
