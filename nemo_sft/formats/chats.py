"""The readers of formats whose columns hold messages, and `make_conversation`, which every reader of a chat ends with.

A reader takes a row's `Fields` and returns a `Conversation`. The table in detection.py says which rows it gets.
"""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Conversation, Message
from nemo_sft.core.errors import RowError
from nemo_sft.formats.content import BEDROCK, read_text
from nemo_sft.formats.entries import RESPONSES, ROLE_KEYS, role_of
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.messages import join_continuation, read_messages
from nemo_sft.formats.tools import GEMINI, lists_tools, order_results, read_calls, read_tools, tools_on_messages
from nemo_sft.formats.values import fold_keys, fold_name, has_value, outline, parsed_if_possible, require_text

_REPLY_COLUMNS = ("completion", "response", "output", "solution", "answer", "target", "reply")
_LISTS_OF_MESSAGES = ("messages", "conversations", "conversation", "contents")
_OPENS_AN_OBJECT = re.compile(r"\s*(\[\s*)?\{")
_ENTRY_KEYS = frozenset({*ROLE_KEYS, "type"})
_BLOCK_KEYS = {"text", "guardContent"}


def openai(fields: Fields) -> Conversation:
    return make_conversation(_whole_chat(fields, "messages"), fields)


def sharegpt(fields: Fields) -> Conversation:
    return make_conversation(_whole_chat(fields, "conversations"), fields, wrap_tools=True)


def gemini(fields: Fields) -> Conversation | None:
    if not holds_objects(fields, "contents"):
        return None
    fields.format = GEMINI
    return make_conversation(_whole_chat(fields, "contents"), fields)


def responses_input(fields: Fields) -> Conversation | None:
    if not holds_objects(fields, "input") or "output" in fields.nulls:
        return None
    fields.format = RESPONSES
    return make_conversation(_whole_chat(fields, "input"), fields)


def xlam(fields: Fields) -> Conversation:
    calls = read_calls(fields.take("answers"), "'answers'", fields)
    messages = [Message("user", fields.text("query")), Message("assistant", "", tool_calls=calls)]
    return make_conversation(messages, fields, wrap_tools=True)


def _whole_chat(fields: Fields, column: str) -> list[Message]:
    """A column's messages. If they end in a request, a column such as "response" holds the last reply."""
    messages = read_messages(_take_messages(fields, column), column, fields)
    if "mask" in fields.values or "type" in fields.values:
        _apply_nemo_columns(messages, fields)
    if messages and messages[-1].role in ("user", "tool"):
        if reply := fields.first(_REPLY_COLUMNS):
            if isinstance(value := fields.peek(reply), str | Real) or _are_messages(parsed_if_possible(value)):
                messages += column_messages(fields, reply, "assistant")
        elif null := next((name for name in _REPLY_COLUMNS if name in fields.nulls), None):
            raise fields.null_error(null)
    return messages


def _apply_nemo_columns(messages: list[Message], fields: Fields) -> None:
    """Apply NeMo's `mask`, which names the untrained speakers. Other speakers are trained, except in the first turn."""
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


# A context in one column and its reply in another


def context_and_reply(fields: Fields, context_column: str, reply_column: str) -> Conversation:
    context = column_messages(fields, context_column, "user")
    return join_context_and_reply(
        context, column_messages(fields, reply_column, "assistant"), fields, context_column, reply_column
    )


def join_context_and_reply(
    context: list[Message], reply: list[Message], fields: Fields, context_column: str, reply_column: str
) -> Conversation:
    """The conversation of a context and its reply, which continues any prefill that the context ends in."""
    system = [message for message in context[:1] if message.role in INSTRUCTING_ROLES]
    asked = context[len(system) :]
    is_parallel = len(reply) > 1 and {m.role for m in reply} == {"assistant"} and {m.role for m in asked} == {"user"}
    if is_parallel and fields.format != RESPONSES:
        # MaxText lists all the requests in one column, and all the replies in the other.
        if len(asked) != len(reply):
            raise RowError(
                f"{context_column!r} has {len(asked)} user messages and {reply_column!r} has {len(reply)} replies, "
                "so they cannot be interleaved. Give one reply for each, or write the row as 'messages'.",
                "ambiguous",
            )
        messages = system + [message for exchange in zip(asked, reply, strict=True) for message in exchange]
    elif prefilled := join_continuation(as_context(context, fields)[-1], reply[0]):
        messages = [*context[:-1], prefilled, *reply[1:]]
    else:
        messages = context + reply
    return make_conversation(messages, fields, wrap_tools=context_column == "conversations")


def as_context(context: list[Message], fields: Fields) -> list[Message]:
    """Flag the replies in a context as untrained, unless the data or `loss_on` says otherwise. Return the context."""
    for message in context:
        if message.role == "assistant" and message.train is None and fields.options.loss_on != "full":
            message.train = False
    return context


# A column that holds either text or messages


def column_messages(fields: Fields, column: str, role: str) -> list[Message]:
    """Take a column as messages. If it holds text, that is one message of `role`."""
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


def holds_objects(fields: Fields, column: str) -> bool:
    """Whether a column holds a list of objects."""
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
    if type(value := fields.take(column)) is list:
        return value
    parsed = parsed_if_possible(value)
    if isinstance(parsed, Mapping) and (key := _messages_key(parsed)):
        fields.unwrap(column, {name: each for name, each in parsed.items() if name != key}, ("tools", "system"))
        parsed = fields.values[fields.column(column)] = parsed_if_possible(parsed[key])
    return parsed


def _are_messages(value: Any) -> bool:
    """Whether each item has a role or a type. An exchange has neither, and in such a column is more likely data."""
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, Mapping) and not _ENTRY_KEYS.isdisjoint(map(fold_name, item)) for item in items)


# The system text and the tools beside the messages


def make_conversation(messages: list[Message], fields: Fields, wrap_tools: bool = False) -> Conversation:
    """A conversation of the messages, with the row's system text and tools.

    With `wrap_tools`, a bare function schema is put in OpenAI's envelope, `{"type": "function", "function": ...}`.
    """
    if not messages:
        raise RowError(
            "The conversation is empty: it has no messages, and so no prompt and no supervised token.", "no_messages"
        )
    _add_system(messages, fields)
    roles = [message.role for message in messages]
    if "system" in roles[1:] and not fields.options.allow_late_system:
        raise RowError(
            f"System messages must be at index 0, but there is one at index {roles.index('system', 1)}. "
            "Pass allow_late_system=True if the chat template renders it there.",
            "late_system",
        )
    columns = fields.values
    if "toolconfig" in columns and isinstance(config := parsed_if_possible(columns["toolconfig"]), Mapping):
        fields.unwrap("toolconfig", config, ("tools",))
    if "schemaversion" in columns and str(columns["schemaversion"]).startswith("bedrock-conversation"):
        fields.take("schemaversion")
        fields.format = BEDROCK
    tools = read_tools(fields.take("tools"), fields, wrap=wrap_tools) if "tools" in fields else None
    tools_key = None
    for index, key, carried in tools_on_messages(messages):
        known, tools_key = tools or [], None if tools else (index, key)
        tools = known + [tool for tool in read_tools(carried, fields, wrap=True) or () if not _is_among(tool, known)]
    if "tool" in roles:
        order_results(messages)
    if tools and messages[0].role == "system" and lists_tools(messages[0].content, tools):
        tools = None
    return Conversation(messages, tools, tools_key=tools_key)


def _add_system(messages: list[Message], fields: Fields) -> None:
    """Put the row's system column first, or else the option `system`."""
    if "system" in fields and (system := _system_column(fields)):
        if messages[0].role != "system":
            messages.insert(0, Message("system", system))
        elif messages[0].content != system:
            column = fields.spelling("system")
            raise RowError(
                f"The {column!r} column and the system message differ. Keep one of them, or pass ignore=[{column!r}].",
                "ambiguous",
            )
    elif fields.options.system and not any(message.role in INSTRUCTING_ROLES for message in messages):
        messages.insert(0, Message("system", fields.options.system))


def _system_column(fields: Fields) -> str:
    value, what = fields.take("system"), repr(fields.spelling("system"))
    parsed = parsed_if_possible(value)
    if isinstance(parsed, Mapping) and "parts" in (keys := fold_keys(parsed)):
        fields.leave(parsed, keys.keys() - {"role", "parts"})
        return read_text(keys["parts"], what, fields)
    if isinstance(parsed, list | tuple) and any(
        isinstance(each, Mapping) and _BLOCK_KEYS & set(each) for each in parsed
    ):
        return read_text(parsed, what, fields)
    return read_text(value, what, fields) if isinstance(value, list | tuple | Mapping) else require_text(value, what)


def _is_among(tool: Mapping[str, Any], tools: list[Any]) -> bool:
    return tool in tools or tool.get("function") in tools
