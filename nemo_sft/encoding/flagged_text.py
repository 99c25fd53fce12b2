"""Flags on part of a text, carried from the text as it was read to the text that is tokenised."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nemo_sft.core.conversation import Conversation, FlaggedSpan, Weight
from nemo_sft.encoding.drafts import AuthoredSpan
from nemo_sft.templates.places import Source, find_places
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.turns import TurnFinder


class FlaggedPiece(NamedTuple):
    """Text from `start` up to the next part."""

    start: int
    # None where the flag of the whole holds.
    train: Weight | None


def parts_of(spans: Sequence[FlaggedSpan], length: int) -> list[FlaggedPiece]:
    parts, done = [], 0
    for start, end, train in spans:
        parts += [FlaggedPiece(done, None)] * (done < start) + [FlaggedPiece(start, train)]
        done = end
    return parts + [FlaggedPiece(done, None)] * (done < length)


def clipped(spans: Sequence[FlaggedSpan], length: int) -> list[FlaggedSpan]:
    """For a text that lost its end. An emptied last span stays, since the stop token follows its flag."""
    return [FlaggedSpan(min(start, length), min(end, length), train) for start, end, train in spans]


def divide(
    spans: Sequence[AuthoredSpan],
    conversation: Conversation,
    finder: TurnFinder,
    rendered: Rendered,
    sources: Mapping[int, Source],
) -> tuple[list[AuthoredSpan], dict[AuthoredSpan, Weight]]:
    """The messages' spans in the render, cut where their parts meet; and the flags of those that have one.

    What the template writes before a message's text goes with its first part, and what it writes after with the last.
    Reasoning and calls are no part of that text. `sources` has the replies that came from other renders.
    """
    messages, text = conversation.messages, rendered.own_text
    parts: dict[int, list[FlaggedPiece]] = {}
    for index, _, _ in spans:
        message = messages[index]
        if message.flagged_spans:
            own = parts_of(message.flagged_spans, len(message.content))
            before = [FlaggedPiece(0, None)] if message.reasoning else []
            parts[index] = before + own + ([FlaggedPiece(len(message.content), None)] if message.tool_calls else [])
    wanted = {index: [part.start for part in own[1:]] for index, own in parts.items() if own[1:]}
    in_place = {index: positions for index, positions in wanted.items() if index not in sources}
    places = find_places(finder, messages, conversation.tools, text, in_place) if in_place else {}
    for index in wanted.keys() & sources.keys():
        others, there, other, shift = sources[index]
        found = find_places(finder, others, conversation.tools, other.own_text, {there: wanted[index]})
        places[index] = [place and place + shift for place in found[there]]
    divided, flags = [], {}
    for index, start, end in spans:
        edges = [start]
        for position, place in zip(wanted.get(index, ()), places.get(index, ()), strict=True):
            opening = messages[index].content[:position]
            trimmed = opening.isspace() and not messages[index].reasoning and not text.endswith(opening, 0, place)
            edges.append(start if trimmed else min(max(place, edges[-1]), end))
        for part, left, right in zip(parts.get(index, [FlaggedPiece(0, None)]), edges, [*edges[1:], end], strict=True):
            divided.append((index, left, right))
            if part.train is not None:
                flags[index, left, right] = part.train
    return divided, flags
