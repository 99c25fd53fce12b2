"""Why a row is of no known format, and the option that would read it."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from nemo_sft.core.errors import RowError
from nemo_sft.core.pairs import ID_KEYS
from nemo_sft.reading.formats.detection import beside_text, list_formats, nearest_missing
from nemo_sft.reading.formats.fields import Fields
from nemo_sft.reading.formats.roles import ROLE_KEYS, ROLES, role_of
from nemo_sft.reading.formats.shapes import outline
from nemo_sft.reading.formats.training_flags import truth
from nemo_sft.reading.values import fold_name, parsed_if_possible

_ONE_MESSAGE = "If each row is one message, group them into 'messages' first; `columns` and `transform` see one row"
_MOST_VALUES = 200
_ASKS = re.compile(r"(\b|_)(q|question|prompt|instruction|query|ask|request|input|problem|src|text)s?$")
_ANSWERS = re.compile(r"(\b|_)(a|answer|completion|response|reply|output|target|tgt|solution|best|result|summary)s?$")
_BOOKKEEPING = re.compile(r"(\b|_)(id|uuid|url|source|lang|language|date|split|name|type|system)$")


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
        remedy = f"{_text_remedy(fields, others)}; to train on the whole text alone, pass ignore={_written(names)}."
    elif any(role_of(fields.peek(key), fields.options) for key in ROLE_KEYS):
        remedy = f"{_ONE_MESSAGE}."
    elif columns := _columns_for(row):
        remedy = f"If that is what they hold, pass columns={_written(columns)}; or rewrite rows with `transform`."
    else:
        remedy = "Rewrite it with `transform`, or name its parts in `columns`."
    known = "" if passages_only or "text" in fields else f" {list_formats()}"
    return RowError(f"{cause} {shape} {remedy}{known}", "missing_column")


def _text_remedy(fields: Fields, others: list[str]) -> str:
    text, other = fields.spelling("text"), fields.spelling(others[0])
    if any(name.endswith("role") or name in ROLE_KEYS for name in others):
        return _ONE_MESSAGE
    is_request = _ASKS.search(others[0]) or others[0] in ("context", "human")
    pair = (other, text) if is_request else (text, other)
    return f"To train one on the other, pass columns={_written(dict(zip(('question', 'answer'), pair, strict=True)))}"


def _columns_for(row: Mapping[str, Any]) -> dict[str, str]:
    values = dict(islice(_values(row, "", 4), _MOST_VALUES))
    for path, value in values.items():
        if isinstance(value, list):
            return {"messages": path}
    texts = {path: value for path, value in values.items() if not _BOOKKEEPING.search(fold_name(path))}
    longest = sorted(texts, key=lambda path: -len(texts[path]))
    if len(longest) < 2:
        # Half of a known format is no running text.
        return {"text": longest[0]} if longest and not beside_text([fold_name(longest[0])]) else {}
    question = next((path for path in texts if _ASKS.search(fold_name(path))), None)
    answer = next((path for path in texts if _ANSWERS.search(fold_name(path))), None)
    spare = [path for path in longest if path not in (question, answer)][: [question, answer].count(None)]
    spare.sort(key=list(texts).index)
    return {"question": question or spare[0], "answer": answer or spare[-1]}


def _values(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each text and each list of messages, by its dotted path."""
    value = parsed_if_possible(value)
    if isinstance(value, str):
        if value and truth(value) is None:
            yield path, value
    elif isinstance(value, list | tuple) and value and _is_message(value[0]):
        yield path, list(value)
    elif depth and (isinstance(value, Mapping) or (isinstance(value, list | tuple) and len(value) <= 2)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _values(item, f"{path}.{key}" if path else str(key), depth - 1)


def _is_message(item: Any) -> bool:
    keys = set(map(fold_name, item)) if isinstance(item, Mapping) else set()
    return not keys.isdisjoint(ROLE_KEYS) or len(keys.intersection(ROLES)) > 1


def _written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:400]
