"""Gold answers as text: a column that lists them, and a reply."""

import json
from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import Message
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.values import (
    ClassIndex,
    fold_keys,
    has_value,
    is_bare_text,
    is_missing,
    parse_cell,
    parsed_if_possible,
    require_answer,
)


def listed_answers(value: Any, column: str, fields: Fields) -> list[str] | None:
    """The texts of a list of answers, in any of SQuAD's layouts. None for one answer, or for messages or calls."""
    what = repr(fields.spelling(column))
    if not has_value(value):
        return []
    if isinstance(value, ClassIndex):
        return None if value.name is not None else []
    if is_bare_text(value):
        return None
    if not isinstance(value, str):
        value = parsed_if_possible(value)
    elif column == "answers":  # Under another name, text that looks like a list may be the answer itself.
        value = parse_cell(value, what)
    if column == "answers" and isinstance(value, Mapping):
        if "text" not in map(str.lower, map(str, value)):
            return None
        value = _text_of(value)
        value = [value] if isinstance(value, str) or value is None else parsed_if_possible(value)
    if not isinstance(value, list | tuple):
        return None
    if any(isinstance(item, Mapping) for item in value):
        if column != "answers" or not all(isinstance(item, Mapping) and "text" in fold_keys(item) for item in value):
            return None
        value = list(map(_text_of, value))
    elif fields.first(("choices", "options")) and not all(isinstance(item, str) for item in value):
        return None  # Numbers may be places in those.
    texts = (require_answer(item, f"Each answer in {what}") for item in value if not is_missing(item))
    return [text for text in texts if text.strip()]


def _text_of(answer: Mapping[str, Any]) -> Any:
    return fold_keys(answer).get("text")


def reply_text(reply: Message) -> str:
    """What it says, without its reasoning; then each of its calls as a line of JSON."""
    said = reply.content
    thought, closed, rest = said.partition("</think>")
    # Some models leave the opening tag to the prompt.
    is_unopened = not reply.reasoning and (thought.endswith("\n") or rest.startswith("\n"))
    if closed and (is_unopened or thought.lstrip().startswith("<think>")):
        said = rest.lstrip()
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    return "\n".join(filter(None, [said, *(json.dumps(call, ensure_ascii=False) for call in calls)]))
