"""Anchors: numbered marks put into a conversation's fields, to see where the template writes each field.

The reply "Hi" is rendered as "<mark 1>Hi<mark 2>". Marks are digits, which trimming, case changes and JSON escaping
leave alone. They are trusted only when the render without them is exactly that of the unmarked conversation.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.core.marks import unused_mark
from nemo_sft.templates.traits import TemplateTraits

# A mark here splits no keyword or tag.
_WORD_END = re.compile(r"\S(?=\s)|\w(?=<)")
REASONING_TAG = re.compile("(</?think>)")
# Each group of messages costs a render for every style, so this bounds the work on a row.
_MOST_GROUPS = 128


def anchor_prefix(render: str, messages: Sequence[Message]) -> str:
    """Digits to start marks with, which stand neither in the render nor in any message's text."""
    fields = [text for message in messages for text in (message.content, message.reasoning) if text]
    return unused_mark("70539182641958302461", [render, "\0".join(fields)])


class MarkStyle(NamedTuple):
    """Where marks go in a field. A template may test a field's start, end or emptiness, so styles are tried in turn."""

    where: Literal["edges", "middle", "end", "start"]
    # Whether an empty message gets a mark.
    blanks: bool
    # For templates that treat some functions specially, by name.
    in_arguments: bool = False


_TEXT_STYLES = (MarkStyle("edges", True), *(MarkStyle(where, False) for where in ("edges", "middle", "end", "start")))
STYLES = (*_TEXT_STYLES, *(style._replace(in_arguments=True) for style in _TEXT_STYLES))


FieldKind = Literal["content", "reasoning", "call", "blank"]
_DIGITS = 7


class MarkedField(NamedTuple):
    """A field of a message. `part` numbers its calls, or the pieces between its inline reasoning tags."""

    message: int
    kind: FieldKind
    part: int = 0


_field = lru_cache(1024)(MarkedField)


@dataclass(slots=True)
class Anchor:
    """A mark, and its position in the render without marks."""

    position: int
    mark: str
    field: MarkedField


class MarkedMessages:
    """A copy of the messages with marks. Each message is marked in its own style, or not at all."""

    def __init__(self, messages: Sequence[Message], styles: Sequence[MarkStyle | None], mark_ids: bool, prefix: str):
        self.originals, self.styles = messages, styles
        self._prefix = prefix
        # By the digits that follow the prefix.
        self.fields: dict[str, MarkedField] = {}
        self._mark_ids = mark_ids
        self._marked_ids: dict[str | None, str] = {}
        self.messages = list(messages)
        for index, style in enumerate(styles):
            if style:
                self._style = style
                self.messages[index] = self._mark_message(index, messages[index])

    def read(self, rendered: str) -> tuple[str, list[Anchor]]:
        """The text without its marks, and where they stood."""
        first, *pieces = rendered.split(self._prefix)
        texts, anchors, calls_seen, position = [first], [], set(), len(first)
        for piece in pieces:
            if (field := self.fields.get(mark := piece[:_DIGITS])) is None:
                text = self._prefix + piece
            else:
                text = piece[_DIGITS:]
                if mark not in calls_seen:  # A call's name returns in the header of its result.
                    anchors.append(Anchor(position, mark, field))
                    if field.kind == "call":
                        calls_seen.add(mark)
            texts.append(text)
            position += len(text)
        return "".join(texts), anchors

    def _new_mark(self, field: MarkedField) -> str:
        self.fields[digits := str(len(self.fields)).zfill(_DIGITS)] = field
        return self._prefix + digits

    def _mark_message(self, index: int, message: Message) -> Message:
        content, calls, extra = message.content, message.tool_calls, message.extra
        reasoning = message.reasoning and self._mark_text(message.reasoning, _field(index, "reasoning"))
        if message.role == "assistant" and "</think>" in content:
            pieces = REASONING_TAG.split(content)
            answer, said = len(pieces) - pieces[::-1].index("</think>"), pieces[-1]
            for at in range(0, len(pieces), 2):
                field = _field(index, "content" if at >= answer else "reasoning", at + 1)
                pieces[at] = self._mark_text(pieces[at], field)
            content = "".join(pieces)
        else:
            said, content = content, content and self._mark_text(content, _field(index, "content"))
        if calls:
            calls = [self._mark_call(call, _field(index, "call", part)) for part, call in enumerate(calls)]
        elif self._style.blanks and not said.strip():
            content += self._new_mark(_field(index, "blank"))
        if self._marked_ids and extra and extra.get("tool_call_id") in self._marked_ids:
            extra = {**extra, "tool_call_id": self._marked_ids[extra["tool_call_id"]]}
        return Message(message.role, content, reasoning, calls, None, extra)

    def _mark_call(self, call: ToolCall, field: MarkedField) -> ToolCall:
        if self._mark_ids and call.id is not None:
            self._marked_ids[call.id] = call.id + self._new_mark(field)
            return call._replace(id=self._marked_ids[call.id])
        if self._style.in_arguments and call.arguments:
            (key, value), *others = call.arguments.items()
            if isinstance(value, str) and value.strip():
                return call._replace(arguments={key: self._mark_text(value, field), **dict(others)})
            return call._replace(arguments={f"{key}{self._new_mark(field)}": value, **dict(others)})
        return ToolCall(call.name + self._new_mark(field), call.arguments, call.id)

    def _mark_text(self, text: str, field: MarkedField) -> str:
        if not (core := text.strip()):
            return text
        start = 0 if len(core) == len(text) else len(text) - len(text.lstrip())
        end, where = start + len(core), self._style.where
        if where == "edges":
            return f"{text[:start]}{self._new_mark(field)}{core}{self._new_mark(field)}{text[end:]}"
        inside = _WORD_END.search(text, (start + end) // 2, end) if where == "middle" else None
        at = inside.end() if inside else start if where == "start" else end
        return text[:at] + self._new_mark(field) + text[at:]


class MarkedRender(NamedTuple):
    text: str
    marked: MarkedMessages
    anchors: list[Anchor]
    # The fields that the template leaves out.
    missing: set[MarkedField]


def marked_render(traits: TemplateTraits, messages: Sequence[Message], tools: Any, text: str) -> MarkedRender:
    """The anchors in `text`, which is the render of these messages.

    One style is tried for all messages, then one for each half, and so on. A message that is only context may go
    unmarked.
    """
    prefix = anchor_prefix(text, messages)
    styles: list[MarkStyle | None] = [None] * len(messages)
    found = None

    def attempt(group: range, style: MarkStyle) -> MarkedRender | None:
        tried = [*styles[: group.start], *[style] * len(group), *styles[group.stop :]]
        marked = MarkedMessages(messages, tried, traits.dialect.shows_only_ids, prefix)
        unmarked, anchors = marked.read(traits.try_render(marked.messages, tools) or "")
        if unmarked != text:
            return None
        return MarkedRender(text, marked, anchors, set(marked.fields.values()) - {each.field for each in anchors})

    def best(group: range) -> MarkedRender | None:
        """The first style that loses no reply. A template that keeps only a reply's middle drops marks at its edges."""
        first = None
        for render in filter(None, (attempt(group, style) for style in STYLES)):
            first = first or render
            lost = (messages[index] for index, kind, _ in render.missing if kind == "content")
            if not any(message.role == "assistant" and not message.tool_calls for message in lost):
                return render
        return first

    groups = [range(len(messages))]
    for _ in range(_MOST_GROUPS):
        group = groups.pop()
        if done := best(group):
            found, styles[:] = done, done.marked.styles
        elif half := len(group) // 2:
            groups += [group[half:], group[:half]]
        elif any(_needs_a_span(messages[index]) for index in group):
            break
        if found and not groups:
            return found
        if not groups:
            break
    raise RowError(
        "cannot tell which text the assistant wrote: the chat template's output depends on the messages' "
        "exact length or wording. Pass another chat_template.",
        "unclear_mask",
    )


def _needs_a_span(message: Message) -> bool:
    return message.role == "assistant" or bool(message.train or message.flagged_spans)


def find_places(
    traits: TemplateTraits, messages: Sequence[Message], tools: Any, text: str, wanted: Mapping[int, Sequence[int]]
) -> dict[int, list[int]]:
    """Where given characters of messages' content stand in the render `text`, for flags on part of a message.

    `wanted` has sorted positions for each message's index. Reasoning that the template erases is placed at 0.
    """
    prefix = anchor_prefix(text, messages)
    spots = {index: _spots(messages[index], positions) for index, positions in wanted.items()}
    marked = list(messages)
    for index, own in spots.items():
        content, edges = messages[index].content, sorted(set(own))
        pieces = [f"{content[start:end]}{prefix}{index:09d}{end:09d}" for start, end in pairwise([0, *edges])]
        marked[index] = replace(messages[index], content="".join(pieces) + content[max(edges, default=0) :])
    pieces = re.split(prefix + r"([0-9]{18})", traits.render(marked, tools))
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
