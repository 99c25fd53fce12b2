"""Formats whose columns hold messages. Each function takes a row's fields under our own names."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Conversation, Message
from nemo_sft.core.errors import RowError
from nemo_sft.formats.entries import RESPONSES
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.messages import continued, read_messages
from nemo_sft.formats.roles import ROLE_KEYS, role_of
from nemo_sft.formats.settings import chat
from nemo_sft.formats.shapes import outline
from nemo_sft.formats.tools import GEMINI, read_calls
from nemo_sft.formats.values import fold_name, has_value, parsed_if_possible

_REPLY_COLUMNS = ("completion", "response", "output", "solution", "answer", "target", "reply")
_LISTS_OF_MESSAGES = ("messages", "conversations", "conversation", "contents")
_OPENS_AN_OBJECT = re.compile(r"\s*(\[\s*)?\{")
_ENTRY_KEYS = frozenset({*ROLE_KEYS, "type"})


def openai(fields: Fields) -> Conversation:
    return chat(_whole(fields, "messages"), fields)


def sharegpt(fields: Fields) -> Conversation:
    return chat(_whole(fields, "conversations"), fields, wrap_tools=True)


def gemini(fields: Fields) -> Conversation | None:
    if not holds_objects(fields, "contents"):
        return None
    fields.format = GEMINI
    return chat(_whole(fields, "contents"), fields)


def responses_input(fields: Fields) -> Conversation | None:
    if not holds_objects(fields, "input") or "output" in fields.nulls:
        return None
    fields.format = RESPONSES
    return chat(_whole(fields, "input"), fields)


def xlam(fields: Fields) -> Conversation:
    calls = read_calls(fields.take("answers"), "'answers'", fields)
    messages = [Message("user", fields.text("query")), Message("assistant", "", tool_calls=calls)]
    return chat(messages, fields, wrap_tools=True)


def holds_objects(fields: Fields, column: str) -> bool:
    value = parsed_if_possible(fields.peek(column))
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def holds_messages(fields: Fields, column: str) -> bool:
    """Whether a column that may be text holds messages instead, perhaps written out in a table's cell."""
    value = fields.peek(column)
    if not isinstance(value, str):
        return not isinstance(value, Real)
    if not _OPENS_AN_OBJECT.match(value):
        return False
    parsed = parsed_if_possible(value)
    if isinstance(parsed, Mapping) and not (key := _messages_key(parsed)):
        # An answer in JSON may have a role too, so one message alone must show more.
        names = set(map(fold_name, parsed))
        return _has_role(parsed, fields) and not names.isdisjoint(("content", "value", "parts", "tool_calls"))
    items = parsed_if_possible(parsed[key]) if isinstance(parsed, Mapping) else parsed
    return isinstance(items, list) and any(_has_role(item, fields) for item in items)


def _has_role(item: Any, fields: Fields) -> bool:
    roles = (value for key, value in item.items() if fold_name(key) in ROLE_KEYS) if isinstance(item, dict) else ()
    return any(role_of(role, fields.options) for role in roles)


def _messages_key(value: Mapping[Any, Any]) -> Any:
    return next((key for key in value if fold_name(key) in _LISTS_OF_MESSAGES and has_value(value[key])), None)


def _take_messages(fields: Fields, column: str) -> Any:
    """A column's messages. If it holds a whole request, {"messages": ..., "tools": ...}, the rest joins the row."""
    parsed = parsed_if_possible(fields.take(column))
    if isinstance(parsed, Mapping) and (key := _messages_key(parsed)):
        fields.unwrap(column, {name: each for name, each in parsed.items() if name != key}, ("tools", "system"))
        parsed = fields.values[fields.column(column)] = parsed_if_possible(parsed[key])
    return parsed


def _are_messages(value: Any) -> bool:
    """Not pairs of turns, which in such a column are more likely data that is to be written as text."""
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, Mapping) and not _ENTRY_KEYS.isdisjoint(map(fold_name, item)) for item in items)


def _whole(fields: Fields, column: str) -> list[Message]:
    messages = read_messages(_take_messages(fields, column), column, fields)
    if "mask" in fields.values or "type" in fields.values:
        _apply_nemo_columns(messages, fields)
    if messages and messages[-1].role in ("user", "tool"):
        if reply := fields.first(_REPLY_COLUMNS):
            if isinstance(value := fields.peek(reply), str | Real) or _are_messages(parsed_if_possible(value)):
                messages += turns(fields, reply, "assistant")
        elif null := next((name for name in _REPLY_COLUMNS if name in fields.nulls), None):
            raise fields.null_error(null)
    return messages


def _apply_nemo_columns(messages: list[Message], fields: Fields) -> None:
    """`mask` names the speakers that are not trained. All others are, but for the first turn and the system text."""
    kind, mask = str(fields.peek("type")), fields.peek("mask")
    if kind in ("VALUE_TO_TEXT", "TEXT_TO_VALUE"):
        fields.take("type")
        if kind == "TEXT_TO_VALUE" and any((message.extra or {}).get("label") for message in messages):
            raise RowError(
                "'type' is TEXT_TO_VALUE, which trains each message's 'label' and not its text. Write the labels as "
                "replies with `transform`, or pass ignore=['label'] to train on the text.",
                "bad_flag",
            )
    masked = {role_of(name, fields.options) for name in mask.split(",")} if isinstance(mask, str) else {None}
    if None in masked:
        return
    fields.take("mask")
    spoken = [message for message in messages if message.role in ("user", "assistant")]
    for index, message in enumerate(spoken):
        trained = index > 0 and message.role not in masked
        # The usual mask leaves `loss_on` to decide, as for any other chat.
        if message.train is None and trained != (message.role == "assistant"):
            message.train = trained


def context_and_reply(fields: Fields, context_column: str, reply_column: str) -> Conversation:
    context = turns(fields, context_column, "user")
    return answered(context, turns(fields, reply_column, "assistant"), fields, context_column, reply_column)


def answered(
    context: list[Message], reply: list[Message], fields: Fields, context_column: str, reply_column: str
) -> Conversation:
    system = [message for message in context[:1] if message.role in INSTRUCTING_ROLES]
    asked = context[len(system) :]
    is_pairwise = len(reply) > 1 and {m.role for m in reply} == {"assistant"} and {m.role for m in asked} == {"user"}
    if is_pairwise and fields.format != RESPONSES:
        # MaxText's lists.
        if len(asked) != len(reply):
            raise RowError(
                f"{context_column!r} has {len(asked)} user messages and {reply_column!r} has {len(reply)} replies, "
                "so they cannot be paired. Give one reply for each, or write the row as 'messages'.",
                "ambiguous",
            )
        messages = system + [message for pair in zip(asked, reply, strict=True) for message in pair]
    elif prefilled := continued(untrained(context, fields)[-1], reply[0]):
        messages = [*context[:-1], prefilled, *reply[1:]]
    else:
        messages = context + reply
    return chat(messages, fields, wrap_tools=context_column == "conversations")


def turns(fields: Fields, column: str, role: str) -> list[Message]:
    if not holds_messages(fields, column):
        return [Message(role, fields.answer(column) if role == "assistant" else fields.text(column))]
    value, name = _take_messages(fields, column), fields.spelling(column)
    if not _are_messages(value):
        raise RowError(
            f"{name!r} must be a string or a list of messages, not {outline(value)}. Name a part of it in `columns`, "
            "with a dotted path, or write it as text with `transform`.",
            "wrong_type",
        )
    messages = read_messages([value] if isinstance(value, Mapping) else value, column, fields)
    if not messages:
        raise RowError(f"{name!r} is an empty list.", "no_messages")
    return messages


def untrained(context: list[Message], fields: Fields) -> list[Message]:
    for message in context:
        if message.role == "assistant" and message.train is None and fields.options.loss_on != "full":
            message.train = False
    return context
