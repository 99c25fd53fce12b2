"""Preference rows, which have a chosen and a rejected side.

`preference` is the format's reader, and reads the chosen side. `read_both_sides` reads the row once for each side, and
then finds the prompt that the two have in common.

The sides may also be called `chosen_messages` and `rejected_messages`, or `chosen_response` and `rejected_response`.
If a context ends in a reply that is neither side, that reply is a prefill when it is flagged as one or stands in
`prompt`, `question` or `input`. In `messages` or `conversations` it is otherwise refused as ambiguous.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nemo_sft.core.conversation import Conversation, Message, Pair, PlainText
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.chats import (
    as_context,
    column_messages,
    holds_messages,
    holds_objects,
    join_context_and_reply,
    make_conversation,
)
from nemo_sft.formats.exchanges import alpaca, prompt_completion, question_answer
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.messages import PREFILL_KEYS, read_messages
from nemo_sft.formats.values import ClassIndex, fold_keys, outline, parsed_if_possible
from nemo_sft.formats.weights import as_bool

CHOSEN = ("chosen", "preferred_output", "chosen_messages", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
# Names for the two sides' columns that stay as they are while "chosen" is bound to the side that is being read.
_SIDES = ("chosen side", "rejected side")
# Elsewhere these hold whole conversations, so a last reply in them need not be a prefill, as it is in a prompt.
_CONVERSATIONS = ("messages", "conversations")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
# The start of a word, in scripts that have spaces: those before the CJK blocks.
_BEGUN_WORD = re.compile(r"[^\W\u2e80-\U0010ffff]{1,40}\Z")

ReadFields = Callable[[Fields], Conversation]


class _SideFields(Fields):
    """A row's fields, with the column `side` read as if it were the chosen one."""

    def __init__(self, row: Mapping[Any, Any], options: Options, side: str) -> None:
        super().__init__(row, options)
        self.side = side
        # How many messages the side's column holds. None if the column repeats the prompt.
        self.reply_length: int | None = None


# Both sides


def read_both_sides(row: Mapping[str, Any], options: Options, read: ReadFields) -> Pair:
    """A row's preference pair. `read` detects a side's format and reads it."""
    fields = _SideFields(row, options, "chosen")
    if (rejected := fields.first(REJECTED)) is None:
        raise RowError(
            f"it has no 'rejected' side, or that is null. The row is {outline(row)}. If the sides have other names, "
            'give them as in columns={"chosen": "best", "rejected": "worst"}; or make pairs with `transform`.',
            "missing_column",
        )
    if fields.first(CHOSEN) is None and set(fields.nulls).isdisjoint(CHOSEN):
        return _with_other_reply(fields, rejected, read)
    other = _SideFields(row, options, rejected)
    sides = read(fields), read(other)
    used = {own.spelling(column) for own in (fields, other) for column in own.taken}
    for side in sides:
        side.unused = {name: value for name, value in (side.unused or {}).items() if name not in used} or None
    if not (sides[0].messages and sides[1].messages):
        return _of_texts(*sides)
    stated = [
        len(side.messages) - own.reply_length
        for side, own in zip(sides, (fields, other), strict=True)
        if own.reply_length is not None
    ]
    return Pair(*sides, _prompt_length(sides[0].messages, sides[1].messages, min(stated, default=None)))


def _with_other_reply(fields: Fields, column: str, read: ReadFields) -> Pair:
    """Read ms-swift's form: an ordinary row, and a column that replaces its last reply or all its messages."""
    chosen = read(fields)
    if not chosen.messages or chosen.messages[-1].role != "assistant":
        raise RowError(
            f"it has {fields.spelling(column)!r}, but neither 'chosen' nor a last reply to prefer to it. Name the "
            'chosen side as in columns={"chosen": "best"}.',
            "missing_column",
        )
    *prompt, last = chosen.messages
    reply, plain, stated = column_messages(fields, column, "assistant"), None, None
    if _is_whole_conversation(reply):
        messages = make_conversation(reply, fields).messages
    else:
        messages, stated = [*prompt, *reply], len(prompt)
        if chosen.plain and len(reply) == 1 and not reply[0].tool_calls:
            separator = chosen.plain.completion.removesuffix(last.content)
            plain = chosen.plain._replace(completion=separator + reply[0].content)
    # A passage would be cut to a window around each side's own answer.
    chosen = replace(chosen, passage=None, plain=plain and chosen.plain, prefers_chat=chosen.prefers_chat or not plain)
    rejected = replace(chosen, messages=messages, plain=plain, unused=fields.unused())
    return Pair(chosen, rejected, _prompt_length(chosen.messages, messages, stated))


def _of_texts(chosen: Conversation, rejected: Conversation) -> Pair:
    """Split two whole texts after their common words: "Mint likes shade" and "Mint likes sun" share "Mint likes"."""
    texts = [side.plain.completion for side in (chosen, rejected) if side.plain and not side.messages]
    if len(texts) < 2:
        raise RowError("one side is a conversation, and the other a plain text. Write both alike.", "ambiguous")
    if texts[0] == texts[1]:
        raise identical_sides()
    prompt = texts[0][: _common_length(*texts)]
    if any(text[len(prompt) : len(prompt) + 1].isalnum() for text in texts):
        prompt = prompt[:-40] + _BEGUN_WORD.sub("", prompt[-40:])
    # A space is tokenised with the word after it.
    prompt = prompt.removesuffix(" ")
    if not prompt.strip():
        raise RowError(
            "its sides are strings that do not start alike, and no 'prompt' says what they answer. Name that column in "
            "`columns`.",
            "missing_column",
        )
    chosen.plain, rejected.plain = (PlainText(prompt, text[len(prompt) :]) for text in texts)
    return Pair(chosen, rejected, 0)


def _prompt_length(chosen: Sequence[Message], rejected: Sequence[Message], stated: int | None) -> int:
    """The number of messages before the sides' first replies. Unless the row states it, all that are the same."""
    common = _common_length(list(map(_exact_content, chosen)), list(map(_exact_content, rejected)))
    if common == len(chosen) == len(rejected) and chosen[-1].role == "assistant":
        raise identical_sides()
    start = common if stated is None else min(stated, common)
    while start < common and chosen[start].role != "assistant":
        start += 1
    # Where one call got two results, the sides begin with the call.
    while start and any(side[start].role == "tool" for side in (chosen, rejected) if start < len(side)):
        start -= 1
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        if not any(message.role == "assistant" for message in side[start:]):
            raise RowError(
                f"its {name} side has no reply after the prompt, and so no supervised token. Give it one, or pass "
                'on_unsupervised="drop".',
                "no_supervision",
            )
    if {chosen[start].role, rejected[start].role} != {"assistant"}:
        raise RowError(
            f"its sides answer different prompts: they part at message {start}, which is no reply. Give both the same "
            "messages up to their first reply that differs.",
            "different_prompts",
        )
    return start


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _exact_content(message: Message) -> tuple[object, ...]:
    return message.role, message.content, message.reasoning or None, list(message.tool_calls)


def identical_sides(cause: str = "its chosen and rejected sides are the same", remedy: str = "Remove it") -> RowError:
    return RowError(f"{cause}, so it states no preference. {remedy}.", "identical_sides")


# One side


def preference(fields: Fields) -> Conversation:
    """Read the chosen side after its prompt, in whichever columns the row has one."""
    if fields.options.preference is None:
        raise RowError(
            "This is preference data, with a 'chosen' and a 'rejected' side. "
            'Pass preference="chosen" to train on the chosen side, or to check it. For both sides, prepare pairs with '
            "make_preference_dataset; `nemo-sft inspect` shows them.",
            "preference",
        )
    fields.bind(dict(zip(_SIDES, map(fields.column, ("chosen", "rejected")), strict=True)))
    if isinstance(fields, _SideFields):
        fields.take("chosen")
        fields.bind({"chosen": fields.column(fields.side)})
        fields.reply_length = 1
    if isinstance(fields.peek("chosen"), ClassIndex):
        raise RowError(
            f"{fields.spelling('chosen')!r} is a class, which names a reply and is none. Put the reply itself there "
            "with `transform`.",
            "wrong_type",
        )
    request = parsed_if_possible(fields.peek("input"))
    if isinstance(request, Mapping) and "messages" in fold_keys(request):
        fields.unwrap("input", request, ("messages", "tools"))
        fields.format = "OpenAI preference"
    context = fields.first(("conversations", "prompt", "messages", "question", "input"))
    if context == "prompt" and _only_repeats_the_request(fields):
        return _after_messages(fields)
    if holds_messages(fields, "chosen"):
        reply = column_messages(fields, "chosen", "assistant")
        # With no prompt beside it, a conversation may also open with a greeting.
        is_alone = context is None and "instruction" not in fields and any(m.role == "user" for m in reply)
        if is_alone or _is_whole_conversation(reply):
            return _after_last_request(reply, fields)
        if isinstance(fields, _SideFields):
            fields.reply_length = len(reply)
        if "instruction" in fields and (
            context is None or (context == "input" and not holds_messages(fields, context))
        ):
            return _after_instruction(reply, fields)
    elif "instruction" in fields:
        fields.text("chosen")
        fields.bind({"output": fields.column("chosen")})
        return alpaca(fields)
    elif context is None:
        return _transcript(fields)
    else:
        # A number here is the index of a reply, not a reply.
        fields.text("chosen")
        if not holds_messages(fields, context):
            chosen = fields.column("chosen")
            fields.bind({"question": fields.column(context), "answer": chosen, "completion": chosen})
            return prompt_completion(fields) if context == "prompt" else question_answer(fields)
    if context is None:
        raise RowError("'chosen' holds a reply, but the row has no 'prompt' that it answers.", "missing_column")
    return _context_and_side(fields, context)


def _only_repeats_the_request(fields: Fields) -> bool:
    """Whether a 'prompt' string is the last request of the 'messages' beside it, which then say more than it does."""
    if not isinstance(prompt := fields.peek("prompt"), str) or not holds_objects(fields, "messages"):
        return False
    if fields.options.chat is False or (
        holds_messages(fields, "chosen") and _is_whole_conversation(column_messages(fields, "chosen", "assistant"))
    ):
        return False
    requests = [
        m.content.strip() for m in read_messages(fields.peek("messages"), "messages", fields) if m.role == "user"
    ]
    return requests[-1:] == [prompt.strip()]


def _after_messages(fields: Fields) -> Conversation:
    """Read a side whose context is 'messages', beside a 'prompt' that repeats their last request."""
    if isinstance(fields, _SideFields):
        fields.reply_length = len(column_messages(fields, "chosen", "assistant"))
    prompt, conversation = fields.text("prompt"), _context_and_side(fields, "messages")
    if len(conversation.messages) == 2 and not holds_messages(fields, "chosen"):
        # For a tokenizer with no template.
        conversation.plain = PlainText(prompt, conversation.messages[-1].content)
    return conversation


def _after_instruction(reply: list[Message], fields: Fields) -> Conversation:
    """Read a side of messages after Alpaca's instruction. Only a chat template can write such a reply."""
    fields.bind({"output": fields.column("instruction")})
    asked = alpaca(fields)
    return Conversation([*as_context(list(asked.messages[:-1]), fields), *reply], asked.tools)


def _transcript(fields: Fields) -> Conversation:
    """Read hh-rlhf's whole conversation from one string, with "Human:" and "Assistant:" before its turns."""
    before, *pieces = _SPEAKER.split(fields.text("chosen"))
    if before or pieces[:1] != ["Human"]:
        if isinstance(fields, _SideFields):
            return Conversation(plain=PlainText(None, fields.text("chosen")), prefers_chat=False)
        raise RowError(
            "'chosen' is a string, and no 'prompt' says where its reply starts. Name that column in `columns`.",
            "missing_column",
        )
    fields.format = "hh-rlhf"
    spoken = zip(pieces[::2], pieces[1::2], strict=True)
    messages = [Message("user" if speaker == "Human" else "assistant", text.strip()) for speaker, text in spoken]
    return _after_last_request(messages, fields)


def _after_last_request(messages: list[Message], fields: Fields) -> Conversation:
    """Read a side that repeats its prompt. Only what follows the last user turn was chosen."""
    if isinstance(fields, _SideFields):
        fields.reply_length = None
        _take_repeats(fields)
        return make_conversation(messages, fields)
    last = max(index for index, message in enumerate(messages) if message.role == "user")
    return make_conversation(as_context(messages[:last], fields) + messages[last:], fields)


def _take_repeats(fields: Fields) -> None:
    """Count as used the columns of messages that the side starts with."""
    side = parsed_if_possible(fields.peek("chosen"))
    for name in ("conversations", "prompt", "messages"):
        start = parsed_if_possible(fields.peek(name))
        if isinstance(side, list) and isinstance(start, list) and side[: len(start)] == start:
            fields.take(name)


def _is_whole_conversation(side: Sequence[Message]) -> bool:
    return side[0].role != "assistant" and any(message.role == "user" for message in side)


# A context that may end in one of the sides


def _context_and_side(fields: Fields, column: str) -> Conversation:
    """Read a side after the context in `column`. If the context ends in a copy of either side, that copy is removed."""
    context, reply = column_messages(fields, column, "user"), column_messages(fields, "chosen", "assistant")
    if context[-1].role != "assistant" or _ends_open(fields, column):
        return join_context_and_reply(context, reply, fields, column, "chosen")
    sides = list(_sides(fields))
    for side in sides:
        if len(context) > len(side) and _stripped_content(context[-len(side) :]) == _stripped_content(side):
            context, repeated = context[: -len(side)], context[-len(side) :]
            if _stripped_content(repeated) == _stripped_content(reply):
                # Either copy may carry the flags.
                reply = [
                    own if _is_flagged(own) or not _is_flagged(other) else other
                    for own, other in zip(reply, repeated, strict=True)
                ]
            return join_context_and_reply(context, reply, fields, column, "chosen")
    text = (last := context[-1]).content.strip()
    is_like_a_side = text and any(text == side[-1].content.strip() for side in sides)
    is_blank = not (text or last.reasoning or last.tool_calls)
    if reply[0].role == "assistant" and (is_like_a_side or (column in _CONVERSATIONS and not is_blank)):
        raise RowError(
            f"{fields.spelling(column)!r} ends in a reply that equals neither side, so it may be a third reply or the "
            'start of both. With a transform, remove it; or give it "partial": true if the sides continue it.',
            "ambiguous",
        )
    return join_context_and_reply(context, reply, fields, column, "chosen")


def _ends_open(fields: Fields, column: str) -> bool:
    """Whether the last message is flagged as a prefill."""
    value = parsed_if_possible(fields.peek(column))
    keys = fold_keys(value if isinstance(value, Mapping) else value[-1])
    return any(as_bool(keys.get(key)) for key in PREFILL_KEYS) or as_bool(keys.get("eot")) is False


def _sides(fields: Fields) -> Iterator[list[Message]]:
    """Each side's messages without its prompt. A string comes twice: as written, and as `read_messages` reads it."""
    for name in filter(fields.__contains__, _SIDES):
        # A fault in a side is named where that side is used.
        with suppress(RowError):
            side = column_messages(fields, name, "assistant")
            if _is_whole_conversation(side):
                side = side[max(index for index, message in enumerate(side) if message.role == "user") + 1 :]
            if side:
                yield side
            if not holds_messages(fields, name):
                yield read_messages([{"role": "assistant", "content": side[0].content}], name, fields)


def _stripped_content(messages: Sequence[Message]) -> list[tuple[object, ...]]:
    return [(m.role, m.content.strip(), (m.reasoning or "").strip(), list(m.tool_calls)) for m in messages]


def _is_flagged(message: Message) -> bool:
    return message.train is not None or bool(message.flagged_spans)
