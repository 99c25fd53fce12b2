"""Rows read for generation, whose gold answers become references. A row may have one answer, several or none.

The formats' readers expect exactly one. So a list of answers is cut to its first, and a missing answer is supplied as
an empty one, before the row is read.
"""

import json
from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.options import Options
from nemo_sft.formats.chats import holds_objects, responses_input
from nemo_sft.formats.detection import detect, singular, without_foreign_nulls
from nemo_sft.formats.fields import CHOICE_COLUMNS, Fields, follow_path
from nemo_sft.formats.rows import read_fields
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
from nemo_sft.formats.weights import VERDICTS

_ANSWERS = (
    *("completion", "output", "answer", "response", "solution", "answers"),
    *("assistant", "gpt", "bot", "target", "reply"),
)
# The column in which a row that has only its request would have had its answer. The first that applies is taken.
_ANSWER_TO = {
    "instruction": "output",
    **dict.fromkeys(("question", "query", "problem"), "answer"),
    "input": "output",
    "context": "answer",
    "prompt": "completion",
    **dict.fromkeys(("human", "user"), "assistant"),
}


class _PromptFields(Fields):
    """Fields that may lack an answer column which the option `columns` names, as a test set's do."""

    absent: tuple[str, ...] = ()
    # The name under which the readers are shown `answers`.
    answers_as = ""

    def _spelling(self, column: str) -> str:
        return super()._spelling("answers" if column == self.answers_as else column)

    def _with_columns(self, visible: Mapping[Any, Any], columns: Mapping[str, str]) -> dict[Any, Any]:
        absent = {
            ours: theirs for ours, theirs in columns.items() if ours in _ANSWERS and not follow_path(self.row, theirs)
        }
        self.absent = tuple(absent.values())
        present = {ours: theirs for ours, theirs in columns.items() if ours not in absent}
        return dict.fromkeys(absent) | super()._with_columns(visible, present)


def read_prompt(row: Mapping[str, Any], options: Options) -> Conversation:
    """A row's conversation with its `references`. A last message of the assistant's is the reply to be generated."""
    fields = _PromptFields(row, options)
    fields.nulls = without_foreign_nulls(fields.nulls)
    lists = _take_lists(fields)
    is_answered = any(has_value(fields.values.get(name)) for name in _ANSWERS)
    is_supplied = _supply_answer(fields, lists, is_answered)
    # With no reply to judge, a label may be the answer itself.
    unjudged = {name: fields.values.pop(name) for name in VERDICTS if name in fields.values and is_supplied}
    conversation = read_fields(fields)
    unused = {**(conversation.unused or {}), **{fields.spelling(name): value for name, value in unjudged.items()}}
    conversation.unused = unused or None
    answers = set(map(fields.spelling, _ANSWERS))
    conversation.blanks = [*fields.absent, *(name for name in conversation.blanks if name not in answers)]
    conversation.references = _references(conversation, fields, lists)
    return conversation


def _take_lists(fields: Fields) -> dict[str, list[str]]:
    """The texts of each column that lists answers. The column itself is cut to its first answer."""
    lists = {}
    for name in _ANSWERS:
        if name in fields.values and (texts := _listed_answers(fields.values[name], name, fields)) is not None:
            lists[name] = texts
            fields.values[name] = texts[:1] if name == "answers" else "".join(texts[:1])
    return lists


def _listed_answers(value: Any, column: str, fields: Fields) -> list[str] | None:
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
    elif fields.first(CHOICE_COLUMNS) and not all(isinstance(item, str) for item in value):
        return None  # Numbers may be places in those.
    texts = (require_answer(item, f"Each answer in {what}") for item in value if not is_missing(item))
    return [text for text in texts if text.strip()]


def _text_of(answer: Mapping[str, Any]) -> Any:
    return fold_keys(answer).get("text")


def _supply_answer(fields: _PromptFields, lists: dict[str, list[str]], is_answered: bool) -> bool:
    """Fill the answer's column if the row's format needs one. Return whether the answer is left blank."""
    values = fields.values
    nulls = [name for name in fields.nulls if name in _ANSWERS]
    fields.nulls = tuple(name for name in fields.nulls if name not in nulls)
    if not is_answered:
        for name in nulls:
            values[name], lists[name] = [] if name == "answers" else "", []
    texts = []
    if "answers" in lists and "context" not in values and _has_one_answer_column(fields):
        # Only SQuAD's reader knows this name for texts.
        texts = lists.pop("answers")
        del values["answers"]
        name = fields.answers_as = _answer_column(values) or "answer"
    elif _has_a_format(fields):
        return not is_answered and bool(lists)
    else:
        name = _answer_column(values)
    if name and not has_value(values.get(name)):
        values[name], lists[name] = "".join(texts[:1]), texts
    return not texts


def _answer_column(columns: Mapping[str, Any]) -> str:
    names = {*columns, *map(singular, columns)}
    return next((answer for request, answer in _ANSWER_TO.items() if request in names), "")


def _has_one_answer_column(fields: Fields) -> bool:
    return not any(has_value(fields.values.get(name)) for name in _ANSWERS if name != "answers")


def _has_a_format(fields: Fields) -> bool:
    match = detect(tuple(fields.values), tuple(fields.options.columns or ()), False, fields.nulls)
    return match is not None and (match.format.read is not responses_input or holds_objects(fields, "input"))


def _references(conversation: Conversation, fields: Fields, lists: Mapping[str, list[str]]) -> list[str]:
    """The texts that a generated reply is compared with: the listed answers, or else the row's last reply."""
    messages = conversation.messages
    if not messages or messages[-1].role != "assistant":
        return []
    texts = [_reply_text(messages[-1])]
    for name, listed in lists.items():
        if name in fields.taken and listed:
            texts = [text.strip() for text in listed] if conversation.passage else listed
    if fields.column("answer") == "solution" and has_value(result := fields.values.get("answer")):
        # Training takes the worked solution. Its result is the likelier one to be scored.
        texts = [*texts, *(lists.get("answer") or [require_answer(result, "'answer'")])]
        conversation.unused = {k: v for k, v in (conversation.unused or {}).items() if v is not result} or None
    return [text for text in texts if text.strip()]


def _reply_text(reply: Message) -> str:
    """A reply's text without its reasoning, followed by each of its calls as a line of JSON."""
    said = reply.content
    thought, closed, rest = said.partition("</think>")
    # Some models leave the opening tag to the prompt.
    is_unopened = not reply.reasoning and (thought.endswith("\n") or rest.startswith("\n"))
    if closed and (is_unopened or thought.lstrip().startswith("<think>")):
        said = rest.lstrip()
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    return "\n".join(filter(None, [said, *(json.dumps(call, ensure_ascii=False) for call in calls)]))
