"""Lists of messages, in any spelling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nemo_sft.core.conversation import INSTRUCTING_ROLES, FlaggedSpan, Message, ToolCall, Weight
from nemo_sft.core.errors import RowError
from nemo_sft.formats.content import (
    ANTHROPIC,
    BEDROCK,
    LINE,
    PARAGRAPH,
    REASONING_KEYS,
    ContentPart,
    Keys,
    read_parts,
    set_apart,
)
from nemo_sft.formats.entries import as_messages
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.media import refuse_media
from nemo_sft.formats.roles import CALL, ROLE_KEYS, require_role
from nemo_sft.formats.shapes import outline
from nemo_sft.formats.tags import remove_repeated_calls, split_reasoning, split_tagged
from nemo_sft.formats.tools import TOOL_KEYS, as_written, has_anthropic_tools, read_calls
from nemo_sft.formats.training_flags import product, read_train_detail, refuse_nan, spans_of, take_flag, truth
from nemo_sft.formats.turn_order import join_turns
from nemo_sft.formats.usual_messages import (
    CALL_KEYS,
    CONTENT_KEYS,
    OTHER_CALL_KEYS,
    PREFILL_KEYS,
    usual_messages,
)
from nemo_sft.formats.values import (
    ClassIndex,
    copy_json,
    describe,
    fold_keys,
    fold_name,
    has_value,
    parsed_if_possible,
    require_list,
    require_text,
    take_first,
)


class _Entry(NamedTuple):
    message: Message
    # Whether it is written as a call alone, which belongs to the assistant's turn before it.
    is_call: bool = False
    # Whether the next entry goes on with its turn.
    is_open: bool = False
    # Whether it has one of ms-swift's flags, which may differ between a turn's text and its calls.
    has_piece_flag: bool = False


def read_messages(value: Any, column: str, fields: Fields) -> list[Message]:
    items = value if type(value) is list else require_list(value, repr(fields.spelling(column)))
    messages = None if fields.options.roles else usual_messages(items, fields.options, fields.ignored_keys)
    if messages is None:
        messages = _read_items(items, fields)
    return join_turns(messages) if _is_anthropics(messages, column, fields) else messages


def _is_anthropics(messages: list[Message], column: str, fields: Fields) -> bool:
    """Known by its blocks; or, where all content is text, by the columns of its request beside `messages`."""
    if fields.format:
        return fields.format in (ANTHROPIC, BEDROCK)
    if column != "messages" or not all(m.role in ("user", "assistant") and not m.tool_calls for m in messages):
        return False
    return "system" in fields.values or "anthropic_version" in fields or has_anthropic_tools(fields.peek("tools"))


def _read_items(items: Sequence[Any], fields: Fields) -> list[Message]:
    entries: list[_Entry] = []
    for index, item in enumerate(items):
        for entry in _read_item(item, f"Message {index}", fields):
            if entries and (joined := _joined(entries[-1], entry)):
                entries[-1] = entry._replace(message=joined)
            else:
                entries.append(entry)
    for message, _, is_open, _ in entries:
        if is_open and message.content and not message.tool_calls:
            fields.leave({"eot": False}, ["eot"])
    return [entry.message for entry in entries]


def continued(first: Message, second: Message) -> Message | None:
    """One reply from its start and its continuation, if their reasoning, text and calls stay in that order."""
    if first.role != "assistant" or second.role != "assistant" or first.tool_calls:
        return None
    if (first.content and second.reasoning) or (first.reasoning and first.train not in (None, second.train)):
        return None
    extra = dict(first.extra or {})
    marks = [key for key in PREFILL_KEYS if truth(extra.get(key)) and extra.pop(key)]
    if "prefix" in marks and not second.flagged_spans:
        # Mistral's reply repeats its prefix.
        second = replace(second, content=second.content.removeprefix(first.content))
    start = list(first.flagged_spans)
    if first.content and not start and first.train != second.train:
        start = [FlaggedSpan(0, len(first.content), product(first.train))]
    elif start and float in (type(first.train), type(second.train)):
        start = _without_gaps(start, len(first.content), product(first.train))
    shift = len(first.content)
    return replace(
        second,
        content=first.content + second.content,
        reasoning="\n\n".join(filter(None, (first.reasoning, second.reasoning))) or None,
        extra={**extra, **(second.extra or {})} or None,
        flagged_spans=start + [FlaggedSpan(a + shift, b + shift, flag) for a, b, flag in second.flagged_spans] or (),
        excluded=first.excluded or second.excluded,
    )


def _without_gaps(spans: list[FlaggedSpan], length: int, weight: Weight) -> list[FlaggedSpan]:
    gaps = zip([0, *(span.end for span in spans)], [*(span.start for span in spans), length], strict=True)
    return sorted([*spans, *(FlaggedSpan(start, end, weight) for start, end in gaps if start < end)])


def _joined(before: _Entry, entry: _Entry) -> Message | None:
    """The one turn that two entries make, if they do."""
    previous, message = before.message, entry.message
    if previous.role != "assistant" or message.role != "assistant":
        return None
    # ms-swift flags only the first of several calls.
    same_flag = previous.train == message.train or (before.is_call and message.train is None)
    is_bare_call = entry.is_call and not (message.content or message.reasoning or message.extra)
    if is_bare_call and same_flag:
        previous.tool_calls = [*previous.tool_calls, *message.tool_calls]
        return previous
    if is_bare_call and previous.train and message.train:
        # With equal weights they would be one turn, and a weight must not change the text.
        if joined := continued(previous, message):
            return joined
        raise RowError(
            "The calls and the reasoning of one turn have different weights, which only its text can. "
            "Give them the same weight.",
            "bad_weight",
        )
    if entry.is_call and (before.has_piece_flag or entry.has_piece_flag):
        return continued(previous, message)
    if previous.extra and any(truth(previous.extra.get(key)) for key in PREFILL_KEYS):
        return continued(replace(previous, train=previous.train or False), message)
    # torchtune keeps two texts of one turn as two messages, so they have no space between them to be joined by.
    return continued(previous, message) if before.is_open and not (previous.content and message.content) else None


def _read_item(item: Any, where: str, fields: Fields) -> list[_Entry]:
    if not isinstance(item, Mapping):
        raise RowError(
            f"{where} must be an object with a role and content, not {describe(item)}. Make it one with `transform`.",
            "wrong_type",
        )
    entries = []
    if len(folded := fold_keys(item)) < len(item):
        refuse_nan(item, where, but=fields.ignored_keys)
    for keys in as_messages(folded, item, where, fields):
        role = require_role(take_first(keys, ROLE_KEYS), where, fields.options)
        content = take_first(keys, CONTENT_KEYS)
        for key in fields.ignored_keys:
            keys.pop(key, None)
        found = _read_message(role, content, keys, where, fields)
        message = found[-1].message
        is_bare = content is None and not (message.tool_calls or message.reasoning)
        if is_bare and not any(fold_name(key) in CONTENT_KEYS for key in item):
            raise RowError(
                f"{where} has no 'content'. It is {outline(item)}; rename its keys with `transform`.", "missing_column"
            )
        entries += found
    return entries


def _read_message(role: str, content: Any, keys: Keys, where: str, fields: Fields) -> list[_Entry]:
    """The message, after any tool results that it carries."""
    refuse_media(keys, where)
    is_call, is_reply = role == CALL, role in (CALL, "assistant")
    has_piece_flag = "loss" in keys or "loss_scale" in keys
    message = Message("assistant" if is_call else role, "", train=take_flag(keys, where, is_reply))
    for key in PREFILL_KEYS:
        if key in keys and truth(keys[key]) is False:
            del keys[key]
    is_open = False
    if (ends_turn := truth(keys.get("eot"))) is not None:
        del keys["eot"]
        is_open = not ends_turn and role != "tool"
    if (runs_tool := truth(keys.get("ipython"))) is False or (runs_tool and role == "tool"):
        del keys["ipython"]
    elif runs_tool and is_reply and _are_calls(content):
        is_call = bool(keys.pop("ipython"))

    parts = _take_reasoning(keys, where, fields)
    if calls := _take_calls(keys, is_reply, where, fields):
        parts.append(ContentPart("calls", calls=calls))
    if is_call and content is not None:
        parts += _written_calls(content, where, fields)
    elif isinstance(content, str | ClassIndex):
        parts.append(ContentPart("text", require_text(content, f"{where}: the content")))
    elif role == "tool" and isinstance(content, Mapping) and "type" not in content:
        raise RowError(f"{where}: a tool's result must be a string. Write the object as JSON text.", "wrong_type")
    elif content is not None:
        separator = PARAGRAPH if role in INSTRUCTING_ROLES else LINE
        parts += set_apart(read_parts(content, where, fields, is_reply), separator, is_reply)
    own = [part for part in parts if not part.result]
    _fill(message, own, keys.pop("train_detail", None), where)
    if (message.tool_calls or message.reasoning) and not is_reply:
        raise RowError(f"{where}: only an assistant has tool calls or reasoning, not a {role}.", "bad_role")
    for key in TOOL_KEYS:
        if isinstance(keys.get(key), list):
            keys[key] = [as_written(tool, f"{where}: {key}", fields.options) for tool in keys[key]]
    message.extra = copy_json(keys, where) or None
    if (message.extra and message.extra.get("tool_responses")) or (is_reply and 0 < len(own) < len(parts)):
        raise RowError(
            f"{where} holds 'tool_responses' or other results, which would be trained as part of it. "
            "Give each result its own message, with the role 'tool'.",
            "bad_role",
        )
    results = [_Entry(_result_within(message, part.result, part.train)) for part in parts if part.result]
    return results if results and not message.content else [*results, _Entry(message, is_call, is_open, has_piece_flag)]


def _result_within(message: Message, result: Message, flag: Weight | None) -> Message:
    extra = {**(message.extra or {}), **(result.extra or {})}
    train = message.train if flag is None else product(flag, message.train or None)
    return replace(result, train=train, extra=extra or None, excluded=train is False)


def _fill(message: Message, parts: list[ContentPart], train_detail: Any, where: str) -> None:
    message.content = "".join(part.text for part in parts if part.kind == "text")
    message.reasoning = "".join(part.text for part in parts if part.kind == "reasoning") or None
    message.tool_calls = [call for part in parts for call in part.calls] or ()
    # As in Axolotl, no part of a message that is flagged 0 is trained.
    if message.train is not False and any(part.train is not None for part in parts):
        _weigh_parts(message, parts, where)
    if isinstance(train_detail, list | tuple) and not train_detail:
        message.train = message.train or False
    elif has_value(train_detail) and message.train is not False:
        if message.flagged_spans:
            raise RowError(f"{where} has both train_detail and flags on its parts. Keep one.", "bad_flag")
        message.flagged_spans = read_train_detail(train_detail, message.content, where, message.train)
        if not any(span.train for span in message.flagged_spans):
            message.train, message.flagged_spans = False, ()
        elif message.reasoning or message.tool_calls:
            raise RowError(
                f"{where} has train_detail, which leaves out its reasoning and tool calls, and only text can be left "
                "out. To train them, put the flags on parts of its content, or pass ignore=['train_detail'].",
                "bad_flag",
            )
    if message.train is False or message.flagged_spans:
        message.excluded = message.train is False or not all(span.train for span in message.flagged_spans)
    if message.tool_calls and "<tool_call>" in message.content:
        remove_repeated_calls(message)


def _weigh_parts(message: Message, parts: list[ContentPart], where: str) -> None:
    """A part's weight multiplies its message's. Only text has spans: reasoning and calls go by `message.train`."""
    whole = message.train
    flags = [None if part.train is None else product(whole, part.train) for part in parts]
    if len(set(flags)) == 1:
        message.train = flags[0]
        return
    if set(flags) <= {None, whole}:
        return
    others = {product(whole, part.train) for part in parts if part.kind != "text"}
    if False in others or len(others) > 1:
        raise RowError(
            f"{where} flags its reasoning or a tool call apart from the rest, which only text can be. Give its "
            "reasoning and calls one weight above 0, flag the whole message, or put the call in a message of its own.",
            "bad_flag",
        )
    if others - {product(whole)}:
        message.train, flags = others.pop(), [product(whole, part.train) for part in parts]
    texts = ((part.text, flag) for part, flag in zip(parts, flags, strict=True) if part.kind == "text")
    message.flagged_spans = spans_of(texts)


def _take_reasoning(keys: Keys, where: str, fields: Fields) -> list[ContentPart]:
    # Some exports repeat the reasoning under a second name, or leave one of the names empty.
    thoughts = {}
    for key in REASONING_KEYS:
        if has_value(value := keys.pop(key, None)):
            what = f"{where}: {key}"
            is_list = isinstance(value, list | tuple)
            parts = (
                read_parts(value, what, fields, True) if is_list else [ContentPart("text", require_text(value, what))]
            )
            parts = set_apart(parts, PARAGRAPH, is_reply=True)
            if not all(part.kind in ("text", "reasoning") for part in parts):
                raise RowError(f"{what} can hold only text.", "wrong_type")
            thoughts["".join(part.text for part in parts)] = [part._replace(kind="reasoning") for part in parts]
    if len(thoughts) > 1:
        raise RowError(f"{where} has two different reasoning fields. Keep one.", "ambiguous")
    return next(iter(thoughts.values()), [])


def _take_calls(keys: Keys, is_reply: bool, where: str, fields: Fields) -> tuple[ToolCall, ...]:
    groups = [keys.pop(key) for key in CALL_KEYS if key in keys]
    # A table leaves an empty string where a message makes no call.
    groups = [group for group in groups if has_value(group) and not (isinstance(group, str) and group == "null")]
    if is_reply and keys and not groups:
        groups = [keys.pop(key) for key in OTHER_CALL_KEYS if key in keys and _are_calls(keys[key])]
    return tuple(call for group in groups for call in read_calls(group, where, fields))


def _are_calls(value: Any) -> bool:
    value = parsed_if_possible(value)
    calls = value if isinstance(value, list | tuple) else [value]
    return bool(calls) and all(isinstance(call, Mapping) and ("name" in call or "function" in call) for call in calls)


def _written_calls(content: Any, where: str, fields: Fields) -> list[ContentPart]:
    """The content of a call's entry: JSON, perhaps between tags, and perhaps after a reasoning block."""
    groups, parts = [content], []
    if isinstance(content, str):
        if content in ("", "null"):
            return []
        reasoning, rest = split_reasoning(require_text(content, where))
        parts = [ContentPart("reasoning", reasoning)] if reasoning else []
        groups = [rest]
        if not rest.lstrip().startswith(("{", "[", '"')) and (tagged := split_tagged("tool_call", rest))[0]:
            groups, text = tagged
            parts.append(ContentPart("text", text))
    return [
        *parts,
        ContentPart("calls", calls=tuple(call for group in groups for call in read_calls(group, where, fields))),
    ]
