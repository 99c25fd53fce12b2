"""Where an image stands in a message's text, until the chat template is given the message.

A mark is one character that numbers an image of `Conversation.images`. It is a lone surrogate, which every reader
refuses in a row's own text. So nobody can type a mark, no cut can halve one, and whatever joins, reorders or drops
messages does the same to their images.
"""

import re
from collections.abc import Iterable
from typing import Any

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError

_FIRST, MOST_IMAGES = 0xD800, 2048
MARK = re.compile("([\ud800-\udfff])")
# Put ahead of a chat template's source, with `with_image_parts` as this variable.
PARTS_VARIABLE = "nemo_sft_image_parts"
PARTS_PRELUDE = f"{{% set messages = {PARTS_VARIABLE}(messages) %}}\n"


def mark_of(number: int) -> str:
    if number >= MOST_IMAGES:
        raise RowError(f"it has over {MOST_IMAGES:,} images. Divide it into several rows.", "too_large")
    return chr(_FIRST + number)


def numbers_in(messages: Iterable[Message]) -> list[int]:
    """The number of each image in these messages, in order."""
    return [ord(mark) - _FIRST for message in messages for mark in MARK.findall(message.content)]


def with_image_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A template's messages, with the content of each one that has a mark as transformers' typed parts."""
    return [_with_parts(message) for message in messages]


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    text = content[0].get("text") if isinstance(content, list) and len(content) == 1 else content
    if not isinstance(text, str) or text.isascii() or len(pieces := MARK.split(text)) == 1:
        return message
    parts = [{"type": "image"} if at % 2 else {"type": "text", "text": each} for at, each in enumerate(pieces) if each]
    return {**message, "content": parts}
