"""A conversation as its shape and its fields: the stretches of text that a template is expected only to copy."""

from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any

from nemo_sft.core.conversation import Message
from nemo_sft.templates.anchors import REASONING_TAG

_SCALARS = (bool, int, float, type(None))


def shape_and_fields(messages: Sequence[Message]) -> tuple[Hashable, list[str]] | None:
    """None if it has calls, or an extra key that holds more than one value. Those seldom repeat in shape."""
    shape: list[Any] = []
    fields: list[str] = []
    for message in messages:
        if message.tool_calls:
            return None
        content = message.content
        if "<" in content and "</think>" in content:
            pieces = REASONING_TAG.split(content)
            shape += (message.role, tuple(pieces[1::2]))
            texts = pieces[::2]
        elif message.reasoning is None and not message.extra and (core := content.strip()) == content and core:
            shape.append(message.role)
            fields.append(core)
            continue
        else:
            shape += (message.role, ())
            texts = [content]
        if message.reasoning is not None:
            texts.append(message.reasoning)
        if message.extra:
            for key, value in message.extra.items():
                if type(value) is str:
                    shape.append((key, str))
                    texts.append(value)
                elif type(value) in _SCALARS:
                    shape.append((key, type(value), value))
                else:
                    return None
        shape.append(len(texts))
        for text in texts:
            fields.append(core := text.strip())
            shape.append(None if core and len(core) == len(text) else _margins(text))
    return tuple(shape), fields


def blanked(messages: Sequence[Message], slot: Callable[[int], str], extra_slot: Callable[[int], str]) -> list[Message]:
    """The messages with a slot in place of each field, numbered as `shape_and_fields` lists them."""
    numbers = count()

    def blank(text: str, slot: Callable[[int], str] = slot) -> str:
        return slot(next(numbers)).join(_margins(text))

    def blank_message(message: Message) -> Message:
        pieces = REASONING_TAG.split(message.content) if "</think>" in message.content else [message.content]
        pieces[::2] = map(blank, pieces[::2])
        reasoning = None if message.reasoning is None else blank(message.reasoning)
        extra = {key: blank(v, extra_slot) if type(v) is str else v for key, v in (message.extra or {}).items()}
        return Message(message.role, "".join(pieces), reasoning, extra=extra)

    return list(map(blank_message, messages))


def _margins(text: str) -> tuple[str, ...]:
    """The whitespace before and after a field's text; a blank field is all margin."""
    if not (core := text.strip()):
        return (text,)
    start = text.index(core[0])
    return text[:start], text[start + len(core) :]
