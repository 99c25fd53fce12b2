"""A conversation's exchanges: each a request, the replies to it, and their tool results."""

from collections.abc import Sequence

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message

_ANSWERING = ("assistant", "tool")


def exchange_starts(messages: Sequence[Message]) -> list[int]:
    """Leading system messages come before the first; later ones go with the request that follows them."""
    first = next((i for i, m in enumerate(messages) if m.role not in INSTRUCTING_ROLES), len(messages))
    starts, asked = [first], False
    for index in range(first, len(messages)):
        role = messages[index].role
        if asked and role not in _ANSWERING and messages[index - 1].role in _ANSWERING:
            starts.append(index)
        asked = asked or role == "user"
    return starts


def likely_characters(message: Message) -> int:
    """A guess at its length as history, with what a template writes around it. It decides only what is tried first."""
    return len(message.content) + 25
