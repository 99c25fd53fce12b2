"""Making a prompt fit. It is given no answer, so it cannot favour the text that holds one."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Conversation, Message, Passage, PlainText
from nemo_sft.encoding.exchanges import exchange_starts

# The part of a word at either end of a text, in scripts that have spaces: those before the CJK blocks.
_LAST_WORD = re.compile(r"\s[!-\u2e7f]{0,24}\Z")
_FIRST_WORD = re.compile(r"[!-\u2e7f]{0,24}\s")
# While it is being cut, a passage's context is a message of this role.
_CONTEXT = "context"

Messages = Sequence[Message]
# The messages with only this many of something left: exchanges, steps or characters.
Keep = Callable[[int], Messages]


def shorten(
    request: Conversation, limit: int, encode: Callable[[Conversation], np.ndarray]
) -> tuple[np.ndarray, bool] | None:
    """The tokens of as much as fits, and whether the question was cut. None if nothing fits.

    Each of these gives way only if the one before was not enough: the earliest exchanges; the earliest steps of a tool
    loop; the passage or the tools' results; the system message; the question.
    """

    def most_that_fits(keep: Keep, least: int, most: int) -> np.ndarray | None:
        return _search(lambda count: encode(_rebuilt(request, keep(count))), least, most, limit)

    messages = _parts(request)
    for edges_of in (exchange_starts, _step_starts):
        if len(edges := edges_of(messages)) > 1:
            latest = partial(_latest, messages, edges)
            if (ids := most_that_fits(latest, 1, len(edges) - 1)) is not None:
                return ids, False
            messages = latest(1)
    for roles in ((_CONTEXT, "tool", "assistant"), INSTRUCTING_ROLES):
        if longest := _longest(messages, roles):
            capped = partial(_capped, messages, roles)
            if (ids := most_that_fits(capped, 0, longest - 1)) is not None:
                return ids, False
            # If the question must be cut anyway, a short system message need not go for it.
            messages = messages if roles is INSTRUCTING_ROLES else capped(0)
    roles = (*INSTRUCTING_ROLES, "user")
    ids = most_that_fits(partial(_capped, messages, roles), 1, _longest(messages, roles))
    return None if ids is None else (ids, True)


def _search(encode: Callable[[int], np.ndarray], least: int, most: int, limit: int) -> np.ndarray | None:
    """The tokens for the greatest count that fits. Counts grow from below, so a huge row is never encoded again."""
    best = encode(least)
    if len(best) > limit:
        return None
    fits, overflows = least, most + 1
    while overflows - fits > 1:
        count = min(2 * fits + limit, (fits + overflows) // 2)
        if len(ids := encode(count)) <= limit:
            fits, best = count, ids
        else:
            overflows = count
    return best


def _parts(request: Conversation) -> Messages:
    if not (passage := request.passage):
        return request.messages
    return [Message("system", passage.system), Message(_CONTEXT, passage.context), Message("user", passage.question)]


def _rebuilt(request: Conversation, parts: Messages) -> Conversation:
    if request.passage:
        system, context, question = (part.content for part in parts)
        whole = Conversation.from_passage(Passage(context, question, "", None, system))
        # An emptied system message stays, or the template might write one of its own.
        messages = [Message("system", system)] * bool(request.passage.system) + [whole.messages[-2]]
        return replace(request, messages=messages, plain=whole.plain and whole.plain._replace(completion=""))
    if not request.write_prompt:
        return replace(request, messages=parts)
    system = "".join(f"{part.content}\n\n" for part in parts if part.role == "system" and part.content)
    texts = [*(part.content for part in parts if part.role != "system"), ""]
    prompt = request.write_prompt(list(zip(texts[::2], texts[1::2], strict=True)))
    return replace(request, messages=parts, plain=PlainText(system + prompt, ""))


def _step_starts(messages: Messages) -> list[int]:
    """In the last exchange, where each call begins, with its results after it."""
    asked = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    roles = enumerate(pairwise(message.role for message in messages), 1)
    return [index for index, (before, role) in roles if index > asked and role == "assistant" != before]


def _latest(messages: Messages, edges: Sequence[int], count: int) -> Messages:
    return [*messages[: edges[0]], *messages[edges[-count] :]]


def _longest(messages: Messages, roles: Collection[str]) -> int:
    return max((max(len(m.content), len(m.reasoning or "")) for m in messages if m.role in roles), default=0)


def _capped(messages: Messages, roles: Collection[str], width: int) -> Messages:
    def capped(message: Message) -> Message:
        cut = _both_ends if message.role == "user" else _start
        reasoning = message.reasoning and _start(message.reasoning, width)
        return replace(message, content=cut(message.content, width), reasoning=reasoning, flagged_spans=())

    return [capped(message) if message.role in roles else message for message in messages]


def _start(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    broken = _LAST_WORD.search(text, max(0, width - 24), width + 1)
    return text[: broken.start() if broken else width]


def _both_ends(text: str, width: int) -> str:
    """A long request asks its question at the start or at the end."""
    if len(text) <= width:
        return text
    start = len(text) - (width + 1) // 2
    broken = _FIRST_WORD.match(text, start - 1, len(text.rstrip()))
    return " ".join(filter(None, (_start(text, width // 2), text[broken.end() if broken else start :])))
