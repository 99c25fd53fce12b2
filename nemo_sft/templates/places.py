"""Where given characters of messages' content stand in the render, found with marks as anchors are."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError
from nemo_sft.templates.anchors import REASONING_TAG, anchor_prefix
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.turns import TurnFinder


class Source(NamedTuple):
    """The render that a message's text was taken from, and how far that text has moved since."""

    messages: Sequence[Message]
    message: int
    rendered: Rendered
    shift: int = 0


def find_places(
    finder: TurnFinder, messages: Sequence[Message], tools: Any, text: str, wanted: Mapping[int, Sequence[int]]
) -> dict[int, list[int]]:
    """For sorted positions in each `wanted` message, those in `text`. Reasoning that the template erases is at 0."""
    prefix = anchor_prefix(text, messages)
    spots = {index: _spots(messages[index], positions) for index, positions in wanted.items()}
    marked = list(messages)
    for index, own in spots.items():
        content, edges = messages[index].content, sorted(set(own))
        pieces = [f"{content[start:end]}{prefix}{index:09d}{end:09d}" for start, end in pairwise([0, *edges])]
        marked[index] = replace(messages[index], content="".join(pieces) + content[max(edges, default=0) :])
    pieces = re.split(prefix + r"([0-9]{18})", finder.render(marked, tools))
    found = dict(zip(pieces[1::2], accumulate(map(len, pieces[::2])), strict=False))
    if "".join(pieces[::2]) != text or len(found) < len(pieces) // 2:
        raise _unplaced(min(wanted))

    def place(index: int, position: int, spot: int) -> int:
        content, at = messages[index].content, found.get(f"{index:09d}{spot:09d}")
        if at is not None and position != spot:
            at = _walk(text, at, content[spot:position] or content[position:spot][::-1], 1 if position > spot else -1)
        if at is None and content.find("</think>", max(0, position - len("</think>"))) < 0:
            raise _unplaced(index)
        return at or 0

    return {index: [place(index, *each) for each in zip(wanted[index], spots[index], strict=True)] for index in wanted}


def _unplaced(index: int) -> RowError:
    return RowError(
        f"the chat template rewrites the text of message {index}, so the flags on its parts cannot be placed. "
        "Flag the whole message, or pass another chat_template.",
        "unclear_mask",
    )


def _spots(message: Message, positions: Sequence[int]) -> list[int]:
    """Where a mark may stand for each position: not in whitespace or tags that a template trims or cuts at."""
    content = message.content
    pieces = REASONING_TAG.split(content) if message.role == "assistant" and "</think>" in content else [content]
    cores = [
        (end - len(piece.lstrip()), end - len(piece) + len(piece.rstrip()))
        for piece, end in list(zip(pieces, accumulate(map(len, pieces)), strict=True))[::2]
        if piece.strip()
    ] or [(len(content), len(content))]

    def nearest(position: int) -> int:
        spots = [min(max(position, start), end) for start, end in cores]
        if position in spots:
            return position
        return min(spots, key=lambda spot: len(content[min(spot, position) : max(spot, position)].strip()))

    return list(map(nearest, positions))


def _walk(text: str, at: int, characters: str, step: int) -> int | None:
    """The place in `text` that lies past `characters`, whose whitespace the template may have changed."""

    def ahead() -> str:
        return text[at : at + 1] if step > 0 else text[at - 1 : at]

    for character in characters:
        while ahead().isspace() and not character.isspace():
            at += step
        if ahead() == character:
            at += step
        elif not character.isspace():
            return None
    return at
