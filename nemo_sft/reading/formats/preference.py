"""Rows with a chosen and a rejected side."""

import re
from collections.abc import Mapping

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.errors import RowError
from nemo_sft.reading.formats.chats import context_and_reply, holds_messages, turns, untrained
from nemo_sft.reading.formats.exchanges import alpaca, prompt_completion, question_answer
from nemo_sft.reading.formats.fields import Fields
from nemo_sft.reading.formats.settings import chat
from nemo_sft.reading.values import fold_keys, parsed_if_possible

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def preference(fields: Fields) -> Conversation:
    if fields.options.preference is None:
        raise RowError(
            "This is preference data, with a 'chosen' and a 'rejected' side. "
            'Pass preference="chosen" to train on the chosen side.',
            "preference",
        )
    request = parsed_if_possible(fields.peek("input"))
    if isinstance(request, Mapping) and "messages" in fold_keys(request):
        fields.unwrap("input", request, ("messages", "tools"))
        fields.format = "OpenAI preference"
    context = fields.first(("conversations", "prompt", "messages", "question", "input"))
    if holds_messages(fields, "chosen"):
        reply = turns(fields, "chosen", "assistant")
        if any(message.role == "user" for message in reply) and reply[0].role != "assistant":
            return _after_last_request(reply, fields)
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
    return context_and_reply(fields, context, "chosen")


def _transcript(fields: Fields) -> Conversation:
    """hh-rlhf's whole conversation in one string."""
    before, *pieces = _SPEAKER.split(fields.text("chosen"))
    if before or pieces[:1] != ["Human"]:
        raise RowError(
            "'chosen' is a string, and no 'prompt' says where its reply starts. Name that column in `columns`.",
            "missing_column",
        )
    fields.format = "hh-rlhf"
    spoken = zip(pieces[::2], pieces[1::2], strict=True)
    messages = [Message("user" if speaker == "Human" else "assistant", text.strip()) for speaker, text in spoken]
    return _after_last_request(messages, fields)


def _after_last_request(messages: list[Message], fields: Fields) -> Conversation:
    """The chosen side repeats its prompt: only what follows the last user turn was chosen."""
    last = max(index for index, message in enumerate(messages) if message.role == "user")
    return chat(untrained(messages[:last], fields) + messages[last:], fields)
