"""Anchors: numbered marks put into a conversation's fields, to see where the template writes each.

Marks are digits, which trimming, case changes and JSON escaping leave alone. They are trusted only when
taking them out of the render gives exactly the text of the unmarked conversation.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.marks import unused_mark

# A mark here splits no keyword or tag.
_WORD_END = re.compile(r"\S(?=\s)|\w(?=<)")
REASONING_TAG = re.compile("(</?think>)")


def anchor_prefix(render: str, messages: Sequence[Message]) -> str:
    """One that is neither in the conversation's render, nor in text that a render of its first turns may show."""
    fields = [text for message in messages for text in (message.content, message.reasoning) if text]
    return unused_mark("70539182641958302461", [render, "\0".join(fields)])


class Style(NamedTuple):
    """A template may test a field's start, end or emptiness, so the less intrusive styles are tried in turn."""

    where: Literal["edges", "middle", "end", "start"]
    blanks: bool
    # For templates that treat some functions specially, by name.
    in_arguments: bool = False


_TEXT_STYLES = (Style("edges", True), *(Style(where, False) for where in ("edges", "middle", "end", "start")))
STYLES = (*_TEXT_STYLES, *(style._replace(in_arguments=True) for style in _TEXT_STYLES))


Kind = Literal["content", "reasoning", "call", "blank"]
_DIGITS = 7


class Field(NamedTuple):
    message: int
    kind: Kind
    part: int = 0


_field = lru_cache(1024)(Field)


@dataclass(slots=True)
class Anchor:
    position: int
    mark: str
    field: Field


class MarkedMessages:
    """Each message is marked in its own style, or not at all."""

    def __init__(self, messages: Sequence[Message], styles: Sequence[Style | None], mark_ids: bool, prefix: str):
        self.originals, self.styles = messages, styles
        self._prefix = prefix
        # By the digits that follow the prefix.
        self.fields: dict[str, Field] = {}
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

    def _new_mark(self, field: Field) -> str:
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

    def _mark_call(self, call: ToolCall, field: Field) -> ToolCall:
        if self._mark_ids and call.id is not None:
            self._marked_ids[call.id] = call.id + self._new_mark(field)
            return call._replace(id=self._marked_ids[call.id])
        if self._style.in_arguments and call.arguments:
            (key, value), *others = call.arguments.items()
            if isinstance(value, str) and value.strip():
                return call._replace(arguments={key: self._mark_text(value, field), **dict(others)})
            return call._replace(arguments={f"{key}{self._new_mark(field)}": value, **dict(others)})
        return ToolCall(call.name + self._new_mark(field), call.arguments, call.id)

    def _mark_text(self, text: str, field: Field) -> str:
        if not (core := text.strip()):
            return text
        start = 0 if len(core) == len(text) else len(text) - len(text.lstrip())
        end, where = start + len(core), self._style.where
        if where == "edges":
            return f"{text[:start]}{self._new_mark(field)}{core}{self._new_mark(field)}{text[end:]}"
        inside = _WORD_END.search(text, (start + end) // 2, end) if where == "middle" else None
        at = inside.end() if inside else start if where == "start" else end
        return text[:at] + self._new_mark(field) + text[at:]
