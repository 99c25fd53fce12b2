"""A message's content as a list of parts: OpenAI's parts, Anthropic's blocks, Gemini's and Bedrock's.

To read a new kind of part, add a function to `_PARTS`.

| Owner | Reasoning | Call | Result |
| --- | --- | --- | --- |
| OpenAI, LLaMA-Factory | `reasoning` | `tool_call` | a `tool` message |
| Anthropic | `thinking` | `tool_use` | `tool_result` |
| Gemini, also in snake case | `text` with `thought` | `functionCall` | `functionResponse` |
| Bedrock Converse | `reasoningContent` | `toolUse` | `toolResult` |

Whatever the order of its parts, a message is its reasoning, then its text, then its calls.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from nemo_sft.core.conversation import Message, ToolCall, Weight
from nemo_sft.core.errors import RowError
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.tools import read_calls, unfilled_json
from nemo_sft.formats.values import (
    copy_json,
    describe,
    fold_keys,
    fold_name,
    has_value,
    is_missing,
    outline,
    parsed_if_possible,
    require_mapping,
    require_text,
    take_first,
)
from nemo_sft.formats.weights import as_bool, refuse_nan, take_flag
from nemo_sft.images.marks import MARK
from nemo_sft.images.reading import IMAGE_PARTS, PAYLOAD_KEYS, InColumn, Source, source_of, unsupported_media

TEXT_KEYS = ("content", "value", "text", "refusal")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
AUDIO_AND_VIDEO = frozenset({"audio", "audios", "video", "videos"})
MEDIA_KEYS = AUDIO_AND_VIDEO | {"image", "images", "image_url"}
_REFUSED_PARTS = AUDIO_AND_VIDEO | {"images", "input_audio", "audio_url", "video_url", "file", "input_file", "document"}
ANTHROPIC, BEDROCK = "Anthropic messages", "Bedrock Converse"
# What stands between parts: Vertex makes each system part a paragraph, and vLLM each part of a request a line.
PARAGRAPH, LINE = "\n\n", "\n"
# Defined by the APIs, and no part of what a model reads or writes.
_STRUCTURE = frozenset(
    {"signature", "thoughtsignature", "thought_signature", "annotations", "citations", "logprobs", "cache_control"}
    | {"index", "id", "type", "cachepoint", "prompt_cache_breakpoint"}
)
# The keys of a message or a part, folded. A reader removes each key that it uses.
Keys = dict[str, Any]


class ContentPart(NamedTuple):
    kind: Literal["text", "reasoning", "calls", "result"]
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    result: Message | None = None
    train: Weight | None = None


def read_parts(content: Any, where: str, fields: Fields, is_reply: bool = False) -> list[ContentPart]:
    if not isinstance(content, Mapping | list | tuple) and getattr(content, "ndim", 0) != 1:
        raise RowError(f"{where}: the content must be a string or a list, not {describe(content)}.", "wrong_type")
    parts = []
    for index, item in enumerate([content] if isinstance(content, Mapping) else content):
        what = f"{where}, part {index}"
        item = {"text": item} if isinstance(item, str) else require_mapping(item, what)
        if len(keys := fold_keys(item)) < len(item):
            refuse_nan(item, what, but=fields.ignored_keys)
        kind = fold_name(keys["type"]) if "type" in keys else next((key for key in keys if key in _UNTYPED), "text")
        for key in fields.ignored_keys.intersection(keys).difference((kind, "type"), _PAYLOAD):
            del keys[key]
        refuse_media(keys, what, AUDIO_AND_VIDEO if kind in IMAGE_PARTS else MEDIA_KEYS)
        if kind in _REFUSED_PARTS:
            raise unsupported_media(what, kind)
        if kind not in _PARTS:
            raise RowError(
                f"{what} has the type {kind[:50]!r}. Make it text, reasoning or a tool's call or result "
                "with `transform`.",
                "wrong_type",
            )
        flag = take_flag(keys, what, is_reply)
        if part := _PARTS[kind](keys, kind, what, fields):
            parts.append(part if flag is None else part._replace(train=flag))
        fields.leave(item, keys.keys() - _STRUCTURE)
        fields.format = fields.format or _FORMAT_OF_PART.get("cache_control" if "cache_control" in keys else kind, "")
    return parts


def read_text(content: Any, where: str, fields: Fields, separator: str = PARAGRAPH) -> str:
    """The text of content that must be a string, or parts that are all plain text."""
    if isinstance(content, str):
        return require_text(content, where)
    parts = read_parts(content, where, fields)
    if any(part.kind != "text" or part.train is not None for part in parts):
        raise RowError(f"{where} can hold only text, with no flags on its parts.", "wrong_type")
    return "".join(part.text for part in with_separators(parts, separator))


def with_separators(parts: list[ContentPart], separator: str, is_reply: bool = False) -> list[ContentPart]:
    """The parts, with a separator put before each text that follows another text of its kind.

    Flags, citations and streaming divide one text anywhere, even inside a word. So flagged parts get no separator, and
    neighbours in a reply get one only between two sentences: "Yes." and "Mint" do, but "Mi" and "nt" do not.
    """
    if len(parts) < 2 or any(part.train is not None for part in parts):
        return parts
    separated: list[ContentPart] = []
    latest = {"text": "", "reasoning": ""}
    for part in parts:
        text = part.text
        if text and (before := latest[part.kind]):
            runs_on = is_reply and separated[-1].kind == part.kind and not (before[-1] in ".!?" and text[0].isupper())
            if not runs_on:
                text = needed_separator(before, text, PARAGRAPH if part.kind == "reasoning" else separator) + text
        if text:
            latest[part.kind] = text
        separated.append(part._replace(text=text))
    return separated


def needed_separator(before: str, after: str, separator: str) -> str:
    """The separator, unless whitespace stands between the two texts already, or an image does."""
    return separator if before[-1:].strip() and after[:1].strip() and not MARK.search(before[-1] + after[0]) else ""


def split_reasoning(text: str) -> tuple[str, str]:
    """The inside of the `<think>` block that a text starts with, if any, and the rest of the text."""
    before, _, after = text.partition("<think>")
    reasoning, closed, rest = after.partition("</think>")
    return (reasoning.strip("\n"), rest) if closed and not before.strip() else ("", text)


def refuse_media(keys: Mapping[str, Any], where: str, names: frozenset[str] = MEDIA_KEYS) -> None:
    """Raise if a row, a message or a part has a value under one of these names, where nothing reads an image."""
    if not names.isdisjoint(keys):
        for key in sorted(names.intersection(keys)):
            if has_value(keys[key]) and key in AUDIO_AND_VIDEO:
                raise unsupported_media(where, key)
            if has_value(keys[key]):
                raise RowError(
                    f'{where} has {key!r} where no image is read. Give it a part of the type "image".', "media"
                )


def listed_images(value: Any, what: str) -> list[Source]:
    """The images of a column or a message's key, which holds one or a list."""
    value = parsed_if_possible(value)
    items = value if isinstance(value, list | tuple) else [value]
    return [source_of(item, what) for item in items if not is_missing(item)]


# One reader for each kind of part


def _text(keys: Keys, kind: str, what: str, fields: Fields) -> ContentPart:
    if keys.keys().isdisjoint(TEXT_KEYS) and "type" not in keys:
        raise RowError(f"{what} has no 'text'. It is {outline(keys)}; rewrite it with `transform`.", "wrong_type")
    text = require_text(take_first(keys, TEXT_KEYS), f"{what}: the text")
    is_thought = as_bool(keys.get("thought"))
    if is_thought is not None:
        del keys["thought"]
    return ContentPart("reasoning" if is_thought else "text", text)


def _reasoning(keys: Keys, kind: str, what: str, fields: Fields) -> ContentPart:
    return ContentPart(
        "reasoning", read_text(take_first(keys, REASONING_KEYS + TEXT_KEYS), f"{what}: the reasoning", fields)
    )


def _bedrock_reasoning(keys: Keys, kind: str, what: str, fields: Fields) -> ContentPart | None:
    written = require_mapping(keys.pop(kind, None), what)
    inner = fold_keys(written)
    thought = inner.pop("reasoningtext", None)
    fields.leave(written, inner)
    return None if thought is None else ContentPart("reasoning", read_text(thought, what, fields))


def _call(keys: Keys, kind: str, what: str, fields: Fields) -> ContentPart:
    written = take_first(keys, ("value", kind))
    if written is None:
        written = dict(keys)
        keys.clear()
    return ContentPart("calls", calls=tuple(read_calls(written, what, fields)))


def _result(keys: Keys, kind: str, what: str, fields: Fields) -> ContentPart:
    written = require_mapping(keys.pop(kind), what) if kind in keys else None
    inner = keys if written is None else fold_keys(written)
    links = {"tool_call_id": take_first(inner, ("tool_use_id", "tooluseid", "id")), "name": inner.pop("name", None)}
    if "response" in inner:
        content = _json_text(inner.pop("response"), what, fields)
    else:
        content = read_text(take_first(inner, TEXT_KEYS, ""), what, fields, LINE)
    if has_value(attached := inner.pop("parts", None)):  # Gemini attaches images to a result here.
        content += read_text(attached, what, fields, LINE)
    # No template has a place for the mark of a failed call, so only that stays behind.
    if as_bool(inner.get("is_error")) is False or str(inner.get("status")) in ("success", "completed"):
        take_first(inner, ("is_error", "status"))
    if written is not None:
        fields.leave(written, inner.keys() - _STRUCTURE)
    extra = {key: copy_json(value, what) for key, value in links.items() if value is not None}
    return ContentPart("result", result=Message("tool", content, extra=extra or None))


def _image(keys: Keys, kind: str, what: str, fields: Fields) -> ContentPart:
    payload = {key: value for key in PAYLOAD_KEYS if has_value(value := keys.pop(key, None))}
    keys.pop("detail", None)  # How finely an API is to look, which is the processor's to decide here.
    place = keys.get("index") if isinstance(keys.get("index"), int) else None
    return ContentPart("text", fields.add_image(source_of(payload, what) if payload else InColumn(place)))


def _json(keys: Keys, kind: str, what: str, fields: Fields) -> ContentPart:
    return ContentPart("text", _json_text(keys.pop(kind, None), what, fields))


def _json_text(value: Any, what: str, fields: Fields) -> str:
    if isinstance(value, str):
        return require_text(value, what)
    return json.dumps(unfilled_json(value, what, fields.options), ensure_ascii=False)


def _nothing(keys: Keys, kind: str, what: str, fields: Fields) -> None:
    """A part with no text, such as encrypted reasoning. Its other keys are reported as unused."""


# Gemini and Bedrock name a part by its key, and the others by its `type`.
_PARTS: dict[str, Callable[[Keys, str, str, Fields], ContentPart | None]] = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text"), _text),
    **dict.fromkeys(REASONING_KEYS, _reasoning),
    "reasoningcontent": _bedrock_reasoning,
    **dict.fromkeys(("tool_call", "tool_use", "tooluse", "function_call", "functioncall"), _call),
    **dict.fromkeys(("tool_result", "toolresult", "function_response", "functionresponse"), _result),
    "json": _json,
    **dict.fromkeys(IMAGE_PARTS, _image),
    **dict.fromkeys(("redacted_thinking", "cachepoint"), _nothing),
}
_UNTYPED = _REFUSED_PARTS.union(_PARTS).difference(REASONING_KEYS)
# Ignoring a column of one of these names must not empty the parts.
_PAYLOAD = (*TEXT_KEYS, *REASONING_KEYS, "thought", "id", "name", "input", "arguments", "response")
# The format that a kind of part gives away.
_FORMAT_OF_PART = {
    **dict.fromkeys(("tool_use", "tool_result", "thinking", "redacted_thinking", "cache_control"), ANTHROPIC),
    **dict.fromkeys(("tooluse", "toolresult", "reasoningcontent"), BEDROCK),
}
