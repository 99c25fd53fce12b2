"""Rows read for generation: by the usual readers, but with any number of gold answers, none included."""

from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.options import Options
from nemo_sft.formats import read_fields
from nemo_sft.formats.chats import holds_objects, responses_input
from nemo_sft.formats.detection import detect, own_nulls, singular
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.paths import follow
from nemo_sft.formats.references import listed_answers, reply_text
from nemo_sft.formats.training_flags import VERDICTS
from nemo_sft.formats.values import has_value, require_answer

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
    """A test set may lack the answer column that `columns` names for the training set."""

    absent: tuple[str, ...] = ()
    # The name under which the readers are shown `answers`.
    answers_as = ""

    def _spelling(self, column: str) -> str:
        return super()._spelling("answers" if column == self.answers_as else column)

    def _with_columns(
        self, row: Mapping[Any, Any], visible: Mapping[Any, Any], columns: Mapping[str, str]
    ) -> dict[Any, Any]:
        absent = {ours: theirs for ours, theirs in columns.items() if ours in _ANSWERS and follow(row, theirs) is None}
        self.absent = tuple(absent.values())
        present = {ours: theirs for ours, theirs in columns.items() if ours not in absent}
        return dict.fromkeys(absent) | super()._with_columns(row, visible, present)


def read_prompt(row: Mapping[str, Any], options: Options) -> Conversation:
    """The row with its `references`. Its last message, if that is the assistant's, is the reply to be generated."""
    fields = _PromptFields(row, options)
    fields.nulls = own_nulls(fields.nulls)
    lists = _take_lists(fields)
    is_answered = any(has_value(fields.values.get(name)) for name in _ANSWERS)
    is_supplied = _supply_answer(fields, lists, is_answered)
    # With no reply to judge, a label may be the answer itself.
    unjudged = {name: fields.values.pop(name) for name in VERDICTS if name in fields.values and is_supplied}
    conversation = read_fields(row, fields)
    unused = {**(conversation.unused or {}), **{fields.spelling(name): value for name, value in unjudged.items()}}
    conversation.unused = unused or None
    answers = set(map(fields.spelling, _ANSWERS))
    conversation.blanks = [*fields.absent, *(name for name in conversation.blanks if name not in answers)]
    conversation.references = _references(conversation, fields, lists)
    return conversation


def _take_lists(fields: Fields) -> dict[str, list[str]]:
    """The columns that list answers. Each is left with its first, which is all that the readers expect."""
    lists = {}
    for name in _ANSWERS:
        if name in fields.values and (texts := listed_answers(fields.values[name], name, fields)) is not None:
            lists[name] = texts
            fields.values[name] = texts[:1] if name == "answers" else "".join(texts[:1])
    return lists


def _supply_answer(fields: _PromptFields, lists: dict[str, list[str]], is_answered: bool) -> bool:
    """Fill the answer's column where the row's format would be refused for want of it. True if that left it blank."""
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
    elif _is_whole(fields):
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


def _is_whole(fields: Fields) -> bool:
    match = detect(tuple(fields.values), tuple(fields.options.columns or ()), False, fields.nulls)
    return match is not None and (match.format.read is not responses_input or holds_objects(fields, "input"))


def _references(conversation: Conversation, fields: Fields, lists: Mapping[str, list[str]]) -> list[str]:
    messages = conversation.messages
    if not messages or messages[-1].role != "assistant":
        return []
    texts = [reply_text(messages[-1])]
    for name, listed in lists.items():
        if name in fields.taken and listed:
            texts = [text.strip() for text in listed] if conversation.passage else listed
    if fields.column("answer") == "solution" and has_value(result := fields.values.get("answer")):
        # Training takes the worked solution. Its result is the likelier one to be scored.
        texts = [*texts, *(lists.get("answer") or [require_answer(result, "'answer'")])]
        conversation.unused = {k: v for k, v in (conversation.unused or {}).items() if v is not result} or None
    return [text for text in texts if text.strip()]
