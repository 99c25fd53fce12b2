"""Lists of messages, in OpenAI's spelling or ShareGPT's."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.reading.formats.tools import read_calls
from nemo_sft.reading.values import (
    copy_json,
    describe,
    fold_keys,
    fold_name,
    require_list,
    require_mapping,
    require_text,
)

# A turn whose whole content is a tool call.
_CALL = "function_call"
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
}
_PLAIN_ROLES = {name: role for name, role in _ROLES.items() if role != _CALL}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_FLAG_KEYS = ("train", "weight", "loss_weight", "training", "loss")
_FLAG_WORDS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
MEDIA_KEYS = frozenset({"image", "images", "image_url", "audio", "audios", "video", "videos"})
_MEDIA_PARTS = MEDIA_KEYS | {"input_image", "input_audio", "audio_url", "video_url", "file", "input_file", "document"}


def read_messages(value: Any, column: str, options: Options) -> list[Message]:
    messages: list[Message] = []
    for index, item in enumerate(value if type(value) is list else require_list(value, repr(column))):
        # Nearly every message is just a role and a string; it is worth not asking it for anything else.
        if isinstance(item, dict) and len(item) == 2:
            role, content = item.get("role"), item.get("content")
            if type(content) is str and type(role) is str and role in _PLAIN_ROLES:
                if not content.isascii():
                    require_text(content, f"Message {index}: the content")
                messages.append(Message(_PLAIN_ROLES[role], content))
                continue
        message = _read_message(item, f"Message {index}", options)
        if message.role == _CALL:
            message.role = "assistant"
            if messages and _takes_calls(messages[-1], message):
                messages[-1].tool_calls = [*messages[-1].tool_calls, *message.tool_calls]
                continue
        messages.append(message)
    return messages


def _takes_calls(previous: Message, calls: Message) -> bool:
    """ShareGPT spreads one assistant turn, its text and then its calls, over several entries."""
    return previous.role == "assistant" and previous.train == calls.train and not (calls.reasoning or calls.extra)


def _read_message(item: Any, where: str, options: Options) -> Message:
    if not isinstance(item, Mapping):
        raise RowError(f"{where} must be an object with a role and content, not {describe(item)}.", "wrong_type")
    fields = fold_keys(item)
    for name in options.ignore or ():
        if (key := fold_name(name).removeprefix("messages.")) not in _ROLE_KEYS + _CONTENT_KEYS:
            fields.pop(key, None)
    refuse_media(fields, where)
    message = Message(_read_role(_take(fields, _ROLE_KEYS), item, where), "", train=_read_flag(fields, where))
    content = _take(fields, _CONTENT_KEYS)
    # Some exports repeat the reasoning under a second name, or leave one of the names empty.
    thoughts = [require_text(fields.pop(key), f"{where}: {key}") for key in _REASONING_KEYS if key in fields]
    if len(set(thoughts) - {""}) > 1:
        raise RowError(f"{where} has two different reasoning fields. Keep one.", "ambiguous")
    message.reasoning = max(thoughts, default="") or None
    calls = [fields.pop(key) for key in ("tool_calls", "function_call") if key in fields]
    if message.role == _CALL and content is not None:
        calls, content = [*calls, content], None
    message.tool_calls = [call for group in calls for call in _read_call_field(group, where, options)] or ()

    if isinstance(content, str):
        message.content = require_text(content, f"{where}: the content")
    elif content is not None:
        _read_parts(content, message, where, options)
    elif not (message.tool_calls or message.reasoning or any(fold_name(key) in _CONTENT_KEYS for key in item)):
        raise RowError(f"{where} has no 'content'. Its keys are {list(item)}.", "missing_column")
    if (message.tool_calls or message.reasoning) and message.role not in ("assistant", _CALL):
        raise RowError(f"{where}: only an assistant has tool calls or reasoning, not a {message.role}.", "bad_role")
    if "train_detail" in fields:
        raise _partial_flag(where)
    message.extra = copy_json(fields, where) or None
    if message.extra and message.extra.get("tool_responses"):
        raise RowError(
            f"{where} holds 'tool_responses', which would be trained as part of it. "
            "Give each result its own message, with the role 'tool'.",
            "bad_role",
        )
    return message


def _take(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if name in fields:
            return fields.pop(name)
    return None


def _read_call_field(value: Any, where: str, options: Options) -> list[ToolCall]:
    """A table leaves an empty string where a message makes no call."""
    return [] if isinstance(value, str) and value in ("", "null") else read_calls(value, where, options)


def _read_role(role: Any, item: Mapping[str, Any], where: str) -> str:
    if role is None:
        raise RowError(f"{where} has no 'role'. Its keys are {list(item)}.", "bad_role")
    if not isinstance(role, str) or fold_name(role) not in _ROLES:
        shown = repr(role[:50]) if isinstance(role, str) else describe(role)
        raise RowError(
            f"{where} has the unknown role {shown}. Use system, developer, user, assistant or tool.", "bad_role"
        )
    return _ROLES[fold_name(role)]


def _read_flag(fields: dict[str, Any], where: str) -> bool | None:
    flags = {key: copy_json(fields.pop(key), where) for key in _FLAG_KEYS if key in fields}
    flags |= {key: _FLAG_WORDS.get(fold_name(value), value) for key, value in flags.items() if isinstance(value, str)}
    for key, value in flags.items():
        if not isinstance(value, Real) or value not in (0, 1):
            raise RowError(
                f"{where}: {key} must be 0 or 1 (false or true), not {describe(value)}. "
                "A message is trained or it is not; fractional weights are not supported.",
                "bad_flag",
            )
    if len(set(flags.values())) > 1:
        raise RowError(f"{where} has flags that disagree: {flags}.", "bad_flag")
    return any(flags.values()) if flags else None


def _read_parts(content: Any, message: Message, where: str, options: Options) -> None:
    """Typed content parts: text, reasoning and tool calls."""
    if message.role == "tool" and isinstance(content, Mapping) and "type" not in content:
        raise RowError(f"{where}: a tool's result must be a string. Write the object as JSON text.", "wrong_type")
    if not isinstance(content, Mapping | list | tuple) and getattr(content, "ndim", 0) != 1:
        raise RowError(f"{where}: the content must be a string or a list, not {describe(content)}.", "wrong_type")
    texts, thoughts, calls = [], [message.reasoning or ""], list(message.tool_calls)
    for index, item in enumerate([content] if isinstance(content, Mapping) else content):
        what = f"{where}, part {index}"
        part = {"text": item} if isinstance(item, str) else fold_keys(require_mapping(item, what))
        refuse_media(part, what)
        if _read_flag(part, what) not in (None, message.train):
            raise _partial_flag(what)
        kind = fold_name(part.pop("type", "text"))
        if kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(require_text(_take(part, _CONTENT_KEYS), f"{what}: the text"))
        elif kind in _REASONING_KEYS:
            thoughts.append(require_text(_take(part, _REASONING_KEYS + _CONTENT_KEYS), f"{what}: the reasoning"))
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += read_calls(part.get("value", part.get(kind, part)), what, options)
        elif kind in _MEDIA_PARTS:
            raise _media(what, kind)
        else:
            raise RowError(f"{what} has the type {kind[:50]!r}. Use text, reasoning or tool_call.", "wrong_type")
    message.content, message.reasoning, message.tool_calls = "".join(texts), "".join(thoughts) or None, calls or ()


def refuse_media(fields: Mapping[str, Any], where: str) -> None:
    for key in sorted(MEDIA_KEYS.intersection(fields)):
        if not hasattr(fields[key], "__len__") or len(fields[key]):
            raise _media(where, key)


def _media(where: str, kind: str) -> RowError:
    return RowError(
        f"{where} holds {kind!r} content. Only text is supported, not images, audio or video; "
        "remove it to train on the text alone.",
        "media",
    )


def _partial_flag(where: str) -> RowError:
    return RowError(f"{where} flags part of a message for training. Flag the whole message instead.", "bad_flag")
