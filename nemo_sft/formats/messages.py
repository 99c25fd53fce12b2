"""A list of messages in any spelling, read into `Message`s.

Each entry is read alone. Then the entries that make one turn together, such as a text and its calls, are joined.

Reasoning is read from `reasoning_content`, `reasoning` or `thinking`. Calls are read from `tool_calls` or
`function_call`, and from `function_calls`, `toolCalls` or `calls` if those hold JSON calls. A `system` or
`anthropic_version` column beside `messages` marks Anthropic's format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from nemo_sft.core.conversation import INSTRUCTING_ROLES, FlaggedSpan, Message, ToolCall, Weight
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.content import (
    ANTHROPIC,
    BEDROCK,
    LINE,
    PARAGRAPH,
    REASONING_KEYS,
    TEXT_KEYS,
    ContentPart,
    Keys,
    listed_images,
    needed_separator,
    read_parts,
    refuse_media,
    split_reasoning,
    with_separators,
)
from nemo_sft.formats.entries import CALL, ROLE_KEYS, ROLES, as_messages, require_role
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.tools import (
    TOOL_KEYS,
    are_calls,
    has_anthropic_tools,
    read_calls,
    remove_repeated_calls,
    split_tagged,
    unfilled_json,
)
from nemo_sft.formats.values import (
    ClassIndex,
    copy_json,
    describe,
    fold_keys,
    fold_name,
    has_value,
    is_plain_json,
    outline,
    require_list,
    require_mapping,
    require_text,
    take_first,
)
from nemo_sft.formats.weights import as_bool, multiply_weights, read_train_detail, refuse_nan, spans_of, take_flag
from nemo_sft.images.reading import with_marks

# Flags on a prefill: the start of a reply, which the next message continues.
PREFILL_KEYS = ("prefix", "partial")
_CONTENT_KEYS = (*TEXT_KEYS, "parts")
_CALL_KEYS = ("tool_calls", "function_call")
# Some templates read these themselves, as text. They are taken for calls only if they hold JSON calls.
OTHER_CALL_KEYS = ("function_calls", "functioncall", "functioncalls", "tool_call", "toolcalls", "tool_uses", "calls")
_SPEAKERS = {name: role for name, role in ROLES.items() if role != CALL}
_KEYS_OF_A_CALL = frozenset({"id", "type", "index", "function"})


class _Entry(NamedTuple):
    """A message as it was read from one entry, with what decides whether it joins its neighbours."""

    message: Message
    # Whether it is written as a call alone, which belongs to the assistant's turn before it.
    is_call: bool = False
    # Whether the next entry goes on with its turn.
    is_open: bool = False
    # Whether it has one of ms-swift's flags, which may differ between a turn's text and its calls.
    has_piece_flag: bool = False


def read_messages(value: Any, column: str, fields: Fields) -> list[Message]:
    """The messages in `value`, which came from `column`."""
    items = value if type(value) is list else require_list(value, repr(fields.spelling(column)))
    messages = None if fields.options.roles else _usual_messages(items, fields)
    if messages is None:
        messages = _read_items(items, fields)
    return _join_by_role(messages) if _is_anthropic(messages, column, fields) else messages


def _is_anthropic(messages: list[Message], column: str, fields: Fields) -> bool:
    """Whether the row is Anthropic's or Bedrock's, judged by its blocks or else by the columns beside `messages`."""
    if fields.format:
        return fields.format in (ANTHROPIC, BEDROCK)
    has_own_column = "system" in fields.values or "anthropic_version" in fields
    if column != "messages" or not (has_own_column or "tools" in fields):
        return False
    is_plain = all(m.role in ("user", "assistant") and not m.tool_calls for m in messages)
    return is_plain and (has_own_column or has_anthropic_tools(fields.peek("tools")))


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


# One entry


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
        content = take_first(keys, _CONTENT_KEYS)
        for key in fields.ignored_keys:
            keys.pop(key, None)
        found = _read_message(role, content, keys, where, fields)
        message = found[-1].message
        is_bare = content is None and not (message.tool_calls or message.reasoning)
        if is_bare and not any(fold_name(key) in _CONTENT_KEYS for key in item):
            raise RowError(
                f"{where} has no 'content'. It is {outline(item)}; rename its keys with `transform`.", "missing_column"
            )
        entries += found
    return entries


def _read_message(role: str, content: Any, keys: Keys, where: str, fields: Fields) -> list[_Entry]:
    """The entry's message, preceded by a tool message for each result among its parts."""
    attached = take_first(keys, ("images", "image"))  # As Ollama has them.
    refuse_media(keys, where)
    is_call, is_reply = role == CALL, role in (CALL, "assistant")
    has_piece_flag = "loss" in keys or "loss_scale" in keys
    message = Message("assistant" if is_call else role, "", train=take_flag(keys, where, is_reply))
    for key in PREFILL_KEYS:
        if key in keys and as_bool(keys[key]) is False:
            del keys[key]
    is_open = False
    if (ends_turn := as_bool(keys.get("eot"))) is not None:
        del keys["eot"]
        is_open = not ends_turn and role != "tool"
    if (runs_tool := as_bool(keys.get("ipython"))) is False or (runs_tool and role == "tool"):
        del keys["ipython"]
    elif runs_tool and is_reply and are_calls(content):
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
        parts += with_separators(read_parts(content, where, fields, is_reply), separator, is_reply)
    if has_value(attached):
        parts = _with_images(parts, list(map(fields.add_image, listed_images(attached, where))), where)
    own = [part for part in parts if not part.result]
    _fill(message, own, keys.pop("train_detail", None), where)
    if (message.tool_calls or message.reasoning) and not is_reply:
        raise RowError(f"{where}: only an assistant has tool calls or reasoning, not a {role}.", "bad_role")
    for key in TOOL_KEYS:
        if isinstance(keys.get(key), list):
            keys[key] = [unfilled_json(tool, f"{where}: {key}", fields.options) for tool in keys[key]]
    message.extra = copy_json(keys, where) or None
    if (message.extra and message.extra.get("tool_responses")) or (is_reply and 0 < len(own) < len(parts)):
        raise RowError(
            f"{where} holds 'tool_responses' or other results, which would be trained as part of it. "
            "Give each result its own message, with the role 'tool'.",
            "bad_role",
        )
    results = [_Entry(_result_within(message, part.result, part.train)) for part in parts if part.result]
    return results if results and not message.content else [*results, _Entry(message, is_call, is_open, has_piece_flag)]


def _with_images(parts: list[ContentPart], marks: list[str], where: str) -> list[ContentPart]:
    parts = [ContentPart("text", train=parts[0].train if parts else None), *parts]
    texts = with_marks([part.text for part in parts], marks, where.lower())
    return [part._replace(text=text) for part, text in zip(parts, texts, strict=True)]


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
            parts = with_separators(parts, PARAGRAPH, is_reply=True)
            if not all(part.kind in ("text", "reasoning") for part in parts):
                raise RowError(f"{what} can hold only text.", "wrong_type")
            thoughts["".join(part.text for part in parts)] = [part._replace(kind="reasoning") for part in parts]
    if len(thoughts) > 1:
        raise RowError(f"{where} has two different reasoning fields. Keep one.", "ambiguous")
    return next(iter(thoughts.values()), [])


def _take_calls(keys: Keys, is_reply: bool, where: str, fields: Fields) -> tuple[ToolCall, ...]:
    groups = [keys.pop(key) for key in _CALL_KEYS if key in keys]
    # A table leaves an empty string where a message makes no call.
    groups = [group for group in groups if has_value(group) and not (isinstance(group, str) and group == "null")]
    if is_reply and keys and not groups:
        groups = [keys.pop(key) for key in OTHER_CALL_KEYS if key in keys and are_calls(keys[key])]
    return tuple(call for group in groups for call in read_calls(group, where, fields))


def _written_calls(content: Any, where: str, fields: Fields) -> list[ContentPart]:
    """The parts of a call entry's content: JSON, perhaps between tags, and perhaps after a reasoning block."""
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


def _fill(message: Message, parts: list[ContentPart], train_detail: Any, where: str) -> None:
    """Set a message's text, reasoning, calls and flagged spans from its parts."""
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
    """Apply the parts' weights, times the message's. Only text has spans: reasoning and calls go by `message.train`."""
    whole = message.train
    flags = [None if part.train is None else multiply_weights(whole, part.train) for part in parts]
    if len(set(flags)) == 1:
        message.train = flags[0]
        return
    if set(flags) <= {None, whole}:
        return
    others = {multiply_weights(whole, part.train) for part in parts if part.kind != "text"}
    if False in others or len(others) > 1:
        raise RowError(
            f"{where} flags its reasoning or a tool call apart from the rest, which only text can be. Give its "
            "reasoning and calls one weight above 0, flag the whole message, or put the call in a message of its own.",
            "bad_flag",
        )
    if others - {multiply_weights(whole)}:
        message.train, flags = others.pop(), [multiply_weights(whole, part.train) for part in parts]
    texts = ((part.text, flag) for part, flag in zip(parts, flags, strict=True) if part.kind == "text")
    message.flagged_spans = spans_of(texts)


def _result_within(message: Message, result: Message, flag: Weight | None) -> Message:
    """A tool result that was a part of `message`, as a message of its own."""
    extra = {**(message.extra or {}), **(result.extra or {})}
    train = message.train if flag is None else multiply_weights(flag, message.train or None)
    return replace(result, train=train, extra=extra or None, excluded=train is False)


# Several entries that are one turn


def _joined(before: _Entry, entry: _Entry) -> Message | None:
    """The one turn that two neighbouring entries make, or None if they stay apart."""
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
        if joined := join_continuation(previous, message):
            return joined
        raise RowError(
            "The calls and the reasoning of one turn have different weights, which only its text can. "
            "Give them the same weight.",
            "bad_weight",
        )
    if entry.is_call and (before.has_piece_flag or entry.has_piece_flag):
        return join_continuation(previous, message)
    if previous.extra and any(as_bool(previous.extra.get(key)) for key in PREFILL_KEYS):
        return join_continuation(replace(previous, train=previous.train or False), message)
    # torchtune keeps two texts of one turn as two messages, so they have no space between them to be joined by.
    return (
        join_continuation(previous, message) if before.is_open and not (previous.content and message.content) else None
    )


def join_continuation(first: Message, second: Message) -> Message | None:
    """One reply from its start and its continuation, or None unless reasoning, text and calls stay in that order."""
    if first.role != "assistant" or second.role != "assistant" or first.tool_calls:
        return None
    if (first.content and second.reasoning) or (first.reasoning and first.train not in (None, second.train)):
        return None
    extra = dict(first.extra or {})
    marks = [key for key in PREFILL_KEYS if as_bool(extra.get(key)) and extra.pop(key)]
    if "prefix" in marks and not second.flagged_spans:
        # Mistral's reply repeats its prefix.
        second = replace(second, content=second.content.removeprefix(first.content))
    start = list(first.flagged_spans)
    if first.content and not start and first.train != second.train:
        start = [FlaggedSpan(0, len(first.content), multiply_weights(first.train))]
    elif start and float in (type(first.train), type(second.train)):
        start = _without_gaps(start, len(first.content), multiply_weights(first.train))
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


def _join_by_role(messages: Sequence[Message]) -> list[Message]:
    """Apply Anthropic's rule: consecutive messages of one role are one turn, and a user's turn starts with results."""
    joined: list[Message] = []
    for _, run in groupby(messages, lambda message: "user" if message.role == "tool" else message.role):
        ordered = sorted(run, key=lambda message: message.role != "tool")
        for (role, _), group in groupby(ordered, lambda message: (message.role, (message.extra or {}).get("name"))):
            turn = list(group)
            joined += [_one_turn(turn)] if len(turn) > 1 and role in ("user", "assistant") else turn
    return joined


def _one_turn(pieces: Sequence[Message]) -> Message:
    # Only text has spans, so the reasoning and the calls decide the flag of the whole.
    flags = {piece.train for piece in pieces if piece.reasoning or piece.tool_calls} or {pieces[-1].train}
    if len(flags) > 1:
        raise RowError(
            "Consecutive assistant messages are one turn in this format, but their reasoning and calls are flagged "
            "differently, which only text can be. Give them the same flag.",
            "bad_flag",
        )
    whole = flags.pop()
    texts, thoughts, spans, length = [""], [""], [], 0
    for piece in pieces:
        if piece.reasoning:
            thoughts.append(needed_separator(thoughts[-1], piece.reasoning, PARAGRAPH) + piece.reasoning)
        if piece.content:
            texts.append(needed_separator(texts[-1], piece.content, LINE) + piece.content)
            start, length = length, length + len(texts[-1])
            shift = length - len(piece.content)
            if piece.flagged_spans:
                spans += [FlaggedSpan(a + shift, b + shift, flag) for a, b, flag in piece.flagged_spans]
            elif piece.train != whole:
                unflagged = piece.role == "assistant"
                spans.append(
                    FlaggedSpan(start, length, unflagged if piece.train is None else multiply_weights(piece.train))
                )
    return replace(
        pieces[-1],
        content="".join(texts),
        reasoning="".join(thoughts) or None,
        tool_calls=[call for piece in pieces for call in piece.tool_calls] or (),
        train=whole,
        extra={key: value for piece in pieces for key, value in (piece.extra or {}).items()} or None,
        flagged_spans=spans or (),
        excluded=any(piece.excluded for piece in pieces),
    )


# A shortcut for the usual spelling


def _usual_messages(items: Sequence[Any], fields: Fields) -> list[Message] | None:
    """What `_read_items` would return, five times as fast; or None if any entry is more than a role and a string.

    An entry may also have the few keys of `_add_usual_key`. Any other key sends the whole list to `_read_items`, so
    a key that the full reader learns to act on needs no change here.
    """
    messages = []
    try:
        for item in items:
            if not isinstance(item, dict):
                return None
            role_key, content_key = spelling = ("role", "content") if "role" in item else ("from", "value")
            role, content = item.get(role_key), item.get(content_key)
            if type(role) is not str or role not in _SPEAKERS or not (content is None or type(content) is str):
                return None
            if content and not content.isascii():
                require_text(content, "")
            message = Message(_SPEAKERS[role], content or "")
            if len(item) > 2:
                for key, value in item.items():
                    if not (key in spelling or value is None or _add_usual_key(message, key, value, fields)):
                        return None
            if content is None and not (message.tool_calls or message.reasoning):
                return None
            messages.append(message)
    except RowError:  # The full reader says where.
        return None
    return messages


def _add_usual_key(message: Message, key: Any, value: Any, fields: Fields) -> bool:
    """Add a name, a call's id, reasoning or OpenAI's calls to a message. Return False for anything else."""
    if key in fields.ignored_keys:
        return False
    if key in ("name", "tool_call_id") and type(value) is str:
        message.extra = {**(message.extra or {}), key: require_text(value, "")}
    elif message.role != "assistant":
        return False
    elif key in REASONING_KEYS and type(value) is str and not message.reasoning:
        message.reasoning = require_text(value, "") or None
    elif key == "tool_calls" and type(value) is list and "<tool_call>" not in message.content:
        message.tool_calls = [_usual_call(call, fields.options) for call in value] or ()
    else:
        return False
    return True


def _usual_call(call: Any, options: Options) -> ToolCall:
    function = call.get("function") if isinstance(call, dict) and _KEYS_OF_A_CALL.issuperset(call) else None
    if not (isinstance(function, dict) and len(function) == 2 and (name := require_text(function.get("name"), ""))):
        raise RowError("It is no call in OpenAI's shape.", "bad_tool_call")
    arguments, call_id = function.get("arguments"), call.get("id")
    if type(arguments) is not dict:
        arguments = require_mapping(arguments, "")
    if not is_plain_json(arguments):
        arguments = unfilled_json(arguments, "", options)
    return ToolCall(name, arguments, None if call_id is None else require_text(call_id, ""))
