"""Rows read as preference pairs: each side by the usual readers, and then the prompt that the two have in common."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nemo_sft.core.conversation import Conversation, Message, PlainText
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.core.pairs import Pair
from nemo_sft.formats import read_fields
from nemo_sft.formats.chats import turns
from nemo_sft.formats.detection import CHOSEN, REJECTED
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.preference import SideFields
from nemo_sft.formats.settings import chat
from nemo_sft.formats.shapes import outline
from nemo_sft.formats.side_context import is_whole_conversation

# The start of a word, in scripts that have spaces: those before the CJK blocks.
_BEGUN_WORD = re.compile(r"[^\W\u2e80-\U0010ffff]{1,40}\Z")


def read_pair(row: Mapping[str, Any], options: Options) -> Pair:
    """Raises `RowError` for a row that is no pair, or whose sides answer different prompts."""
    fields = SideFields(row, options, "chosen")
    if (rejected := fields.first(REJECTED)) is None:
        raise RowError(
            f"it has no 'rejected' side, or that is null. The row is {outline(row)}. If the sides have other names, "
            'give them as in columns={"chosen": "best", "rejected": "worst"}; or make pairs with `transform`.',
            "missing_column",
        )
    if fields.first(CHOSEN) is None and set(fields.nulls).isdisjoint(CHOSEN):
        return _with_other_reply(row, fields, rejected)
    other = SideFields(row, options, rejected)
    sides = read_fields(row, fields), read_fields(row, other)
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


def _with_other_reply(row: Mapping[str, Any], fields: Fields, column: str) -> Pair:
    """ms-swift's form: an ordinary row, and a column that takes the place of its last reply or of all its messages."""
    chosen = read_fields(row, fields)
    if not chosen.messages or chosen.messages[-1].role != "assistant":
        raise RowError(
            f"it has {fields.spelling(column)!r}, but neither 'chosen' nor a last reply to prefer to it. Name the "
            'chosen side as in columns={"chosen": "best"}.',
            "missing_column",
        )
    *prompt, last = chosen.messages
    reply, plain, stated = turns(fields, column, "assistant"), None, None
    if is_whole_conversation(reply):
        messages = chat(reply, fields).messages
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
    """Two whole texts, whose prompt is the words that they both start with."""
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


def identical_sides(cause: str = "its chosen and rejected sides are the same", remedy: str = "Remove it") -> RowError:
    return RowError(f"{cause}, so it states no preference. {remedy}.", "identical_sides")


def _prompt_length(chosen: Sequence[Message], rejected: Sequence[Message], stated: int | None) -> int:
    """The messages before the sides' first replies. Where the row does not state that, all that are the same."""
    common = _common_length(list(map(_said, chosen)), list(map(_said, rejected)))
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


def _said(message: Message) -> tuple[object, ...]:
    return message.role, message.content, message.reasoning or None, list(message.tool_calls)
