"""The columns that any conversation may have beside its messages: system text, tools, reasoning, template variables."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Conversation, Message
from nemo_sft.core.errors import RowError
from nemo_sft.formats.content import BEDROCK, read_text
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.tags import lists_tools, split_reasoning
from nemo_sft.formats.tools import TOOL_KEYS, defined_tools, read_tools
from nemo_sft.formats.training_flags import truth
from nemo_sft.formats.turn_order import order_results
from nemo_sft.formats.values import (
    copy_json,
    fold_keys,
    fold_name,
    has_value,
    parsed_if_possible,
    require_mapping,
    require_text,
)

# A reasoning column that holds one of these is a switch or a level.
_NOT_REASONING = {"on", "off", "true", "false", "yes", "no", "none", "minimal", "low", "medium", "high", "0", "1"}
_BLOCK_KEYS = {"text", "guardContent"}


def chat(messages: list[Message], fields: Fields, wrap_tools: bool = False) -> Conversation:
    """The messages, with the row's system text and tools."""
    if not messages:
        raise RowError(
            "The conversation is empty: it has no messages, and so no prompt and no supervised token.", "no_messages"
        )
    if "system" in fields and (system := _own_system(fields)):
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
    if not fields.options.allow_late_system:
        for index, message in enumerate(messages):
            if index and message.role == "system":
                raise RowError(
                    f"System messages must be at index 0, but there is one at index {index}. "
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
    if len(messages) > 2:
        order_results(messages)
    if tools and messages[0].role == "system" and lists_tools(messages[0].content, tools):
        tools = None
    return Conversation(messages, tools, tools_key=tools_key)


def tools_on_messages(messages: Sequence[Message]) -> Iterator[tuple[int, str, list[Any]]]:
    """The index, the key and the definitions of each message that carries tools ahead of the first reply.

    The key also stays on its message, since some templates look for the tools only there.
    """
    for index, message in enumerate(messages):
        if message.role == "assistant":
            return
        if message.extra:
            yield from ((index, key, tools) for key in TOOL_KEYS if (tools := defined_tools(message.extra.get(key))))


def _is_among(tool: Mapping[str, Any], tools: list[Any]) -> bool:
    return tool in tools or tool.get("function") in tools


def _own_system(fields: Fields) -> str:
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


def add_reasoning(conversation: Conversation, fields: Fields) -> None:
    """Give the reasoning column to the reply. Where it has no sure place, it stays unused."""
    text, options = fields.peek("reasoning"), fields.options
    if not isinstance(text, str) or not text.strip() or fold_name(text) in _NOT_REASONING:
        return
    if re.fullmatch("[a-z_-]{1,30}", text) and "reasoning" not in (options.columns or ()):
        return  # One word names a kind of reasoning, such as "multi-hop".
    if options.chat is False:
        return
    *earlier, reply = conversation.messages
    if reply.role != "assistant" or reply.reasoning or "</think>" in reply.content or text.strip() in reply.content:
        return
    if not conversation.plain and any(each.role == "assistant" and each.train is not False for each in earlier):
        return
    inside, rest = split_reasoning(fields.text("reasoning"))
    reply.reasoning = (text if rest.strip() else inside) or None


def add_template_kwargs(conversation: Conversation, fields: Fields) -> None:
    given: dict[str, Any] = {}
    if has_value(kwargs := fields.take("chat_template_kwargs")):
        written = require_mapping(kwargs, "'chat_template_kwargs'")
        given = {name: value for name, value in written.items() if value is not None}
    documents = parsed_if_possible(fields.peek("documents"))
    columns = {
        "enable_thinking": truth(fields.peek("enable_thinking")),
        "documents": documents if isinstance(documents, list | tuple) and documents else None,
    }
    for name, value in columns.items():
        if value is not None and given.setdefault(name, value) == value:
            fields.take(name)
    conversation.template_kwargs = copy_json(given, "The template's variables") or None
