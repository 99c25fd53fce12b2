"""Rows with a chosen and a rejected side."""

import re
from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import Conversation, Message, PlainText
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.chats import holds_messages, holds_objects, turns, untrained
from nemo_sft.formats.exchanges import alpaca, prompt_completion, question_answer
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.messages import read_messages
from nemo_sft.formats.settings import chat
from nemo_sft.formats.side_context import SIDES, context_and_side, is_whole_conversation
from nemo_sft.formats.values import ClassIndex, fold_keys, parsed_if_possible

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


class SideFields(Fields):
    """For reading one side of a pair as if it were the chosen one. Its prompt is found later, beside the other side."""

    def __init__(self, row: Mapping[Any, Any], options: Options, side: str) -> None:
        super().__init__(row, options)
        self.side = side
        # The side's own messages, unless it repeats its prompt.
        self.reply_length: int | None = None


def preference(fields: Fields) -> Conversation:
    if fields.options.preference is None:
        raise RowError(
            "This is preference data, with a 'chosen' and a 'rejected' side. "
            'Pass preference="chosen" to train on the chosen side, or to check it. For both sides, prepare pairs with '
            "make_preference_dataset; `nemo-sft inspect` shows them.",
            "preference",
        )
    fields.bind(dict(zip(SIDES, map(fields.column, ("chosen", "rejected")), strict=True)))
    if isinstance(fields, SideFields):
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
        reply = turns(fields, "chosen", "assistant")
        # With no prompt beside it, a conversation may also open with a greeting.
        is_alone = context is None and "instruction" not in fields and any(m.role == "user" for m in reply)
        if is_alone or is_whole_conversation(reply):
            return _after_last_request(reply, fields)
        if isinstance(fields, SideFields):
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
    return context_and_side(fields, context)


def _only_repeats_the_request(fields: Fields) -> bool:
    """Whether a 'prompt' string is the last request of the 'messages' beside it, which then say more than it does."""
    if not isinstance(prompt := fields.peek("prompt"), str) or not holds_objects(fields, "messages"):
        return False
    if fields.options.chat is False or (
        holds_messages(fields, "chosen") and is_whole_conversation(turns(fields, "chosen", "assistant"))
    ):
        return False
    requests = [
        m.content.strip() for m in read_messages(fields.peek("messages"), "messages", fields) if m.role == "user"
    ]
    return requests[-1:] == [prompt.strip()]


def _after_messages(fields: Fields) -> Conversation:
    if isinstance(fields, SideFields):
        fields.reply_length = len(turns(fields, "chosen", "assistant"))
    prompt, conversation = fields.text("prompt"), context_and_side(fields, "messages")
    if len(conversation.messages) == 2 and not holds_messages(fields, "chosen"):
        # For a tokenizer with no template.
        conversation.plain = PlainText(prompt, conversation.messages[-1].content)
    return conversation


def _after_instruction(reply: list[Message], fields: Fields) -> Conversation:
    """Alpaca's prompt, and a reply that only a chat template can write."""
    fields.bind({"output": fields.column("instruction")})
    asked = alpaca(fields)
    return Conversation([*untrained(list(asked.messages[:-1]), fields), *reply], asked.tools)


def _transcript(fields: Fields) -> Conversation:
    """hh-rlhf's whole conversation in one string."""
    before, *pieces = _SPEAKER.split(fields.text("chosen"))
    if before or pieces[:1] != ["Human"]:
        if isinstance(fields, SideFields):
            return Conversation(plain=PlainText(None, fields.text("chosen")), prefers_chat=False)
        raise RowError(
            "'chosen' is a string, and no 'prompt' says where its reply starts. Name that column in `columns`.",
            "missing_column",
        )
    fields.format = "hh-rlhf"
    spoken = zip(pieces[::2], pieces[1::2], strict=True)
    messages = [Message("user" if speaker == "Human" else "assistant", text.strip()) for speaker, text in spoken]
    return _after_last_request(messages, fields)


def _take_repeats(fields: Fields) -> None:
    """The columns of messages that a side starts with."""
    side = parsed_if_possible(fields.peek("chosen"))
    for name in ("conversations", "prompt", "messages"):
        start = parsed_if_possible(fields.peek(name))
        if isinstance(side, list) and isinstance(start, list) and side[: len(start)] == start:
            fields.take(name)


def _after_last_request(messages: list[Message], fields: Fields) -> Conversation:
    """The chosen side repeats its prompt: only what follows the last user turn was chosen."""
    if isinstance(fields, SideFields):
        fields.reply_length = None
        _take_repeats(fields)
        return chat(messages, fields)
    last = max(index for index, message in enumerate(messages) if message.role == "user")
    return chat(untrained(messages[:last], fields) + messages[last:], fields)
