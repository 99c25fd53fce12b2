"""A shortcut for messages in their usual spelling, which nearly all have. messages.py reads any list declined here."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.content import REASONING_KEYS, TEXT_KEYS
from nemo_sft.formats.media import MEDIA_KEYS
from nemo_sft.formats.roles import CALL, ROLE_KEYS, ROLES
from nemo_sft.formats.tools import TOOL_KEYS, as_written
from nemo_sft.formats.training_flags import FLAG_KEYS
from nemo_sft.formats.values import copy_json, fold_name, is_missing, is_plain_json, require_mapping, require_text

PREFILL_KEYS = ("prefix", "partial")
CONTENT_KEYS = (*TEXT_KEYS, "parts")
CALL_KEYS = ("tool_calls", "function_call")
# Some templates read these themselves, as text. They are taken for calls only if they hold JSON calls.
OTHER_CALL_KEYS = ("function_calls", "functioncall", "functioncalls", "tool_call", "toolcalls", "tool_uses", "calls")
# Every key that messages.py may act on. It hands any other to the template.
_MEANINGFUL_KEYS = MEDIA_KEYS.union(
    (*ROLE_KEYS, *CONTENT_KEYS, *REASONING_KEYS, *CALL_KEYS, *OTHER_CALL_KEYS, *PREFILL_KEYS, *FLAG_KEYS),
    ("type", "eot", "ipython", "train_detail", "tool_responses", *TOOL_KEYS),
)
_SPEAKERS = {name: role for name, role in ROLES.items() if role != CALL}
_KEYS_OF_A_CALL = frozenset({"id", "type", "index", "function"})


def usual_messages(
    items: list[Any] | tuple[Any, ...], options: Options, ignored: Collection[str] = ()
) -> list[Message] | None:
    """The messages, if each is a known role and a string, with at most reasoning, OpenAI's calls and unknown keys."""
    messages: list[Message] = []
    try:
        for item in items:
            if not isinstance(item, dict):
                return None
            if "role" in item:
                role, content, spelling = item["role"], item.get("content"), ("role", "content")
            else:
                role, content, spelling = item.get("from"), item.get("value"), ("from", "value")
            if type(role) is not str or role not in _SPEAKERS:
                return None
            if type(content) is not str:
                if content is not None:
                    return None
            elif not content.isascii():
                require_text(content, "")
            message = Message(_SPEAKERS[role], content or "")
            if len(item) > 2 and not _add_the_rest(message, item, spelling, options, ignored):
                return None
            if content is None and not (message.tool_calls or message.reasoning):
                return None
            messages.append(message)
    except RowError:  # The full reader says where.
        return None
    return messages


def _add_the_rest(
    message: Message, item: dict[Any, Any], taken: Collection[str], options: Options, ignored: Collection[str]
) -> bool:
    """False if any of it is unusual."""
    extra = {}
    for key, value in item.items():
        if key in taken or value is None:
            continue
        if key in REASONING_KEYS:
            if type(value) is not str or key in ignored or message.reasoning:
                return False
            message.reasoning = require_text(value, "") or None
        elif key == "tool_calls":
            if type(value) is not list or key in ignored or "<tool_call>" in message.content:
                return False
            message.tool_calls = [_usual_call(call, options) for call in value] or ()
        elif not _is_passed_on(key) or (type(value) is not str and is_missing(value)):
            return False
        elif key not in ignored:
            extra[key] = value if type(value) is str and value.isascii() else copy_json(value, "", 1)
    message.extra = extra or None
    return message.role == "assistant" or not (message.reasoning or message.tool_calls)


@lru_cache(maxsize=256)
def _is_passed_on(key: Any) -> bool:
    return type(key) is str and key.isascii() and key == fold_name(key) and key not in _MEANINGFUL_KEYS


def _usual_call(call: Any, options: Options) -> ToolCall:
    function = call.get("function") if isinstance(call, dict) and _KEYS_OF_A_CALL.issuperset(call) else None
    if not (isinstance(function, dict) and len(function) == 2 and (name := require_text(function.get("name"), ""))):
        raise RowError("It is no call in OpenAI's shape.", "bad_tool_call")
    arguments, call_id = function.get("arguments"), call.get("id")
    if type(arguments) is not dict:
        arguments = require_mapping(arguments, "")
    if not is_plain_json(arguments):
        arguments = as_written(arguments, "", options)
    return ToolCall(name, arguments, None if call_id is None else require_text(call_id, ""))
