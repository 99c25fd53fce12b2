"""The fast way to find turns: learn a conversation shape's scaffolding once, then check each row against it.

A row is accepted if the scaffolding, filled with its text, equals a real render of it. That render is spared where
tracing has shown that the template cannot tell this row's text from the stand-ins'.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, count
from typing import Any, NamedTuple

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError
from nemo_sft.core.marks import unused_mark
from nemo_sft.templates.fast.tracing import Tracer, stand_in
from nemo_sft.templates.rendering import raise_exception, to_json
from nemo_sft.templates.turns import Rendered, TurnFinder

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_MOST_MESSAGES = 200
_MOST_SHAPES = 5000
_CHECK_EVERY = 64


class _Scaffold(NamedTuple):
    # Literal text at even places, and a gap for a field at each odd one.
    pieces: list[str]
    slots: list[int]
    # (message, piece, offset, piece, offset): where each reply starts and ends.
    replies: list[tuple[int, int, int, int, int]]
    model: Rendered
    # What the template searches the fields for; None if it looks at them in other ways too.
    sought: list[str] | None


class Scaffolds:
    def __init__(self, finder: TurnFinder) -> None:
        self._finder = finder
        self._shapes: dict[tuple[Any, ...], _Scaffold | None] = {}
        self._quick_render = _minijinja_renderer(finder)
        self._rows_seen = 0
        # Set once a real render contradicts a trace. Whatever was served before then must be found again.
        self.disagreed = False

    @property
    def name(self) -> str:
        return "scaffold with minijinja" if self._quick_render else "scaffold with jinja2"

    def find(self, messages: Sequence[Message]) -> Rendered | None:
        """The text with the replies' spans, or None where only the full search will do."""
        shape: list[Any] = []
        fields: list[str] = []
        for message in messages:
            content = message.content
            if message.tool_calls or message.extra or ("<" in content and "</think>" in content):
                return None
            core = content.strip()
            fields.append(core)
            if message.reasoning is None and core and len(core) == len(content):
                shape.append(message.role)
                continue
            shape.append((message.role, _margins(content), _margins(message.reasoning)))
            if message.reasoning is not None:
                fields.append(message.reasoning.strip())
        key = tuple(shape)
        if key not in self._shapes:
            if len(key) > _MOST_MESSAGES or len(self._shapes) >= _MOST_SHAPES:
                return None
            self._shapes[key] = self._learn(messages)
        scaffold = self._shapes[key]
        if scaffold is None:
            return None
        pieces = scaffold.pieces.copy()
        pieces[1::2] = [fields[slot] for slot in scaffold.slots]
        text = "".join(pieces)
        _, _, notes, appended = scaffold.model
        traced = scaffold.sought is not None and not self.disagreed
        if scaffold.sought:
            written = "\0".join(fields)
            for word in scaffold.sought:
                # One character is found many times quicker than a word, and most text lacks it.
                if word[:1] in written and word in written:
                    traced = False
        check = not traced or self._rows_seen % _CHECK_EVERY == 0
        self._rows_seen += 1
        if check and not self._is_render(text[: len(text) - appended], messages):
            self.disagreed |= traced
            return None
        at = [0, *accumulate(map(len, pieces))]
        spans = [(index, at[first] + into, at[last] + upto) for index, first, into, last, upto in scaffold.replies]
        return Rendered(text, spans, notes, appended)

    def _is_render(self, text: str, messages: Sequence[Message]) -> bool:
        expressed = self._finder.dialect.express(messages)
        if self._quick_render and self._quick_render(expressed) == text:
            return True
        try:
            agrees = self._finder.template.render(expressed) == text
        except RowError:
            return False
        if agrees:  # minijinja reads this template differently from Jinja2.
            self._quick_render = None
        return agrees

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._finder.template)

    def _learn(self, messages: Sequence[Message]) -> _Scaffold | None:
        try:
            prefix = unused_mark("6138405927", [self._finder.render(_blanked(messages, lambda _: "0" * 14), None)])
            model = self._finder.find(_blanked(messages, (prefix + "{:04d}").format), None)
        except RowError:
            return None
        slots = re.compile(prefix + "([0-9]{4})")
        expected = slots.sub(lambda slot: stand_in(int(slot[1])), model.text[: len(model.text) - model.appended])
        sought = self._tracer.trace(self._finder.dialect.express(_blanked(messages, stand_in)), expected)
        pieces = slots.split(model.text)
        literal_ends = [*(match.start() for match in slots.finditer(model.text)), len(model.text)]

        def place(position: int) -> tuple[int, int]:
            literal = bisect_left(literal_ends, position)
            return 2 * literal, position - literal_ends[literal] + len(pieces[2 * literal])

        replies = [
            (index, *place(start), *place(end))
            for index, start, end in model.spans
            if messages[index].role == "assistant"
        ]
        return _Scaffold(pieces, [int(slot) for slot in pieces[1::2]], replies, model, sought)


def _blanked(messages: Sequence[Message], slot: Callable[[int], str]) -> list[Message]:
    """The messages with a numbered slot in place of each field's text."""
    numbers = count()

    def blank(text: str) -> str:
        return slot(next(numbers)).join(_margins(text) or ())

    return [Message(m.role, blank(m.content), None if m.reasoning is None else blank(m.reasoning)) for m in messages]


def _margins(text: str | None) -> tuple[str, ...] | None:
    """The whitespace before and after a field's text; a blank field is all margin."""
    if text is None:
        return None
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    return (text[:start], text[end:]) if end else (text,)


def _minijinja_renderer(finder: TurnFinder) -> Callable[[list[dict[str, Any]]], str | None] | None:
    try:
        import minijinja
    except ImportError:
        return None
    source = _GENERATION_TAG.sub(
        lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", finder.template.source
    )
    environment = minijinja.Environment(
        templates={"chat": source},
        filters={"tojson": to_json},
        globals={"raise_exception": raise_exception, "tools": None, **finder.template.variables},
        trim_blocks=True,
        lstrip_blocks=True,
        debug=False,
    )

    def render(messages: list[dict[str, Any]]) -> str | None:
        try:
            return environment.render_template("chat", messages=messages, add_generation_prompt=False)
        except Exception:  # Jinja2 decides what a failure means.
            return None

    return render
