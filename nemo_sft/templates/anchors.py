"""Anchors: numbered marks put into a conversation's fields, to see where the template writes each.

Marks are digits, which trimming, case changes and JSON escaping leave alone. They are trusted only when
taking them out of the render gives exactly the text of the unmarked conversation.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.marks import unused_mark

# A mark here splits no keyword or tag.
_WORD_END = re.compile(r"\S(?=\s)|\w(?=<)")
REASONING_TAG = re.compile("(</?think>)")


def anchor_prefix(render: str, messages: Sequence[Message]) -> str:
    """One that is neither in the conversation's render, nor in text that a render of its first turns may show."""
    fields = [text for message in messages for text in (message.content, message.reasoning) if text]
    return unused_mark("70539182641958302461", [render, *fields])


class Style(NamedTuple):
    """A template may test a field's start, end or emptiness, so the less intrusive styles are tried in turn."""

    where: Literal["edges", "middle", "end", "start"]
    blanks: bool
    # For templates that treat some functions specially, by name.
    in_arguments: bool = False


_TEXT_STYLES = (Style("edges", True), *(Style(where, False) for where in ("edges", "middle", "end", "start")))
STYLES = (*_TEXT_STYLES, *(style._replace(in_arguments=True) for style in _TEXT_STYLES))


class Field(NamedTuple):
    message: int
    kind: Literal["content", "reasoning", "call", "blank"]
    part: int = 0


class Anchor(NamedTuple):
    position: int
    mark: int
    field: Field


class MarkedMessages:
    """Each message is marked in its own style, or not at all."""

    def __init__(self, messages: Sequence[Message], styles: Sequence[Style | None], mark_ids: bool, prefix: str):
        self.originals, self.styles = messages, styles
        self._prefix = prefix
        self.fields: list[Field] = []
        self._mark_ids = mark_ids
        self._marked_ids: dict[str | None, str] = {}
        self.messages = list(messages)
        for index, style in enumerate(styles):
            if style:
                self._style = style
                self.messages[index] = self._mark_message(index, messages[index])

    def read(self, rendered: str) -> tuple[str, list[Anchor]]:
        """The text without its marks, and where they stood."""
        pieces = re.split(self._prefix + "([0-9]{7})", rendered)
        anchors = []
        calls_seen = set()
        position = 0
        for text, number in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
            position += len(text)
            # A call's name returns in the header of its result.
            if number < len(self.fields) and number not in calls_seen:
                anchors.append(Anchor(position, number, self.fields[number]))
                if self.fields[number].kind == "call":
                    calls_seen.add(number)
        return "".join(pieces[::2]), anchors

    def _new_mark(self, field: Field) -> str:
        self.fields.append(field)
        return f"{self._prefix}{len(self.fields) - 1:07d}"

    def _mark_message(self, index: int, message: Message) -> Message:
        reasoning = message.reasoning and self._mark_text(message.reasoning, Field(index, "reasoning"))
        if message.role == "assistant" and "</think>" in message.content:
            pieces = REASONING_TAG.split(message.content)
            answer = len(pieces) - pieces[::-1].index("</think>")
            for at in range(0, len(pieces), 2):
                field = Field(index, "content" if at >= answer else "reasoning", at + 1)
                pieces[at] = self._mark_text(pieces[at], field)
            content = "".join(pieces)
        else:
            pieces = [message.content]
            content = self._mark_text(message.content, Field(index, "content"))
        if self._style.blanks and not message.tool_calls and not pieces[-1].strip():
            content += self._new_mark(Field(index, "blank"))
        calls = [self._mark_call(call, Field(index, "call", part)) for part, call in enumerate(message.tool_calls)]
        extra = message.extra
        if self._marked_ids and extra and extra.get("tool_call_id") in self._marked_ids:
            extra = {**extra, "tool_call_id": self._marked_ids[extra["tool_call_id"]]}
        return replace(message, content=content, reasoning=reasoning, tool_calls=calls, extra=extra)

    def _mark_call(self, call: ToolCall, field: Field) -> ToolCall:
        if self._mark_ids and call.id is not None:
            self._marked_ids[call.id] = call.id + self._new_mark(field)
            return call._replace(id=self._marked_ids[call.id])
        if self._style.in_arguments and call.arguments:
            (key, value), *others = call.arguments.items()
            if isinstance(value, str) and value.strip():
                return call._replace(arguments={key: self._mark_text(value, field), **dict(others)})
            return call._replace(arguments={f"{key}{self._new_mark(field)}": value, **dict(others)})
        return call._replace(name=call.name + self._new_mark(field))

    def _mark_text(self, text: str, field: Field) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if start >= end:
            return text
        if self._style.where == "edges":
            return text[:start] + self._new_mark(field) + text[start:end] + self._new_mark(field) + text[end:]
        inside = _WORD_END.search(text, (start + end) // 2, end) if self._style.where == "middle" else None
        at = inside.end() if inside else start if self._style.where == "start" else end
        return text[:at] + self._new_mark(field) + text[at:]
