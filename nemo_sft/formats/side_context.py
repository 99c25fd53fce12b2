"""The messages that a preference row's sides answer. Their column may go on to hold one of the sides too."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.errors import RowError
from nemo_sft.formats.chats import answered, holds_messages, turns
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.messages import read_messages
from nemo_sft.formats.training_flags import truth
from nemo_sft.formats.usual_messages import PREFILL_KEYS
from nemo_sft.formats.values import fold_keys, parsed_if_possible

# Names for the two sides' columns that stay as they are while "chosen" is bound to the side that is being read.
SIDES = ("chosen side", "rejected side")
# Elsewhere these hold whole conversations, so a last reply in them need not be a prefill, as it is in a prompt.
_CONVERSATIONS = ("messages", "conversations")


def is_whole_conversation(side: Sequence[Message]) -> bool:
    return side[0].role != "assistant" and any(message.role == "user" for message in side)


def context_and_side(fields: Fields, column: str) -> Conversation:
    context, reply = turns(fields, column, "user"), turns(fields, "chosen", "assistant")
    if context[-1].role != "assistant" or _ends_open(fields, column):
        return answered(context, reply, fields, column, "chosen")
    sides = list(_sides(fields))
    for side in sides:
        if len(context) > len(side) and _said(context[-len(side) :]) == _said(side):
            context, repeated = context[: -len(side)], context[-len(side) :]
            if _said(repeated) == _said(reply):
                # Either copy may carry the flags.
                reply = [
                    own if _is_flagged(own) or not _is_flagged(other) else other
                    for own, other in zip(reply, repeated, strict=True)
                ]
            return answered(context, reply, fields, column, "chosen")
    text = (last := context[-1]).content.strip()
    is_like_a_side = text and any(text == side[-1].content.strip() for side in sides)
    is_blank = not (text or last.reasoning or last.tool_calls)
    if reply[0].role == "assistant" and (is_like_a_side or (column in _CONVERSATIONS and not is_blank)):
        raise RowError(
            f"{fields.spelling(column)!r} ends in a reply that equals neither side, so it may be a third reply or the "
            'start of both. With a transform, remove it; or give it "partial": true if the sides continue it.',
            "ambiguous",
        )
    return answered(context, reply, fields, column, "chosen")


def _ends_open(fields: Fields, column: str) -> bool:
    """Whether the last message is flagged as a prefill."""
    value = parsed_if_possible(fields.peek(column))
    keys = fold_keys(value if isinstance(value, Mapping) else value[-1])
    return any(truth(keys.get(key)) for key in PREFILL_KEYS) or truth(keys.get("eot")) is False


def _sides(fields: Fields) -> Iterator[list[Message]]:
    """Each side without its prompt. A string comes also as it would be read in a message, reasoning apart."""
    for name in filter(fields.__contains__, SIDES):
        # A fault in a side is named where that side is used.
        with suppress(RowError):
            side = turns(fields, name, "assistant")
            if is_whole_conversation(side):
                side = side[max(index for index, message in enumerate(side) if message.role == "user") + 1 :]
            if side:
                yield side
            if not holds_messages(fields, name):
                yield read_messages([{"role": "assistant", "content": side[0].content}], name, fields)


def _said(messages: Sequence[Message]) -> list[tuple[object, ...]]:
    return [(m.role, m.content.strip(), (m.reasoning or "").strip(), list(m.tool_calls)) for m in messages]


def _is_flagged(message: Message) -> bool:
    return message.train is not None or bool(message.flagged_spans)
