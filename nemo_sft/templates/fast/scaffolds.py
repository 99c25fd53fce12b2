"""The fast way to find turns: learn a conversation shape's scaffolding once, then check each row against it.

A row is accepted if the scaffolding, filled with its text, equals a real render of it and of its serving prompts.
A render is spared where tracing has shown that the template cannot tell this row's text from the stand-ins'.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError
from nemo_sft.core.marks import unused_mark
from nemo_sft.templates.fast.shapes import blanked, shape_and_fields
from nemo_sft.templates.fast.tracing import stand_in, tracer_of
from nemo_sft.templates.habits import Habits
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.turns import TurnFinder

_MOST_MESSAGES = 200
_MOST_SHAPES = 5000
# Learning a shape costs as much as finding this many rows by turn, so all but the first few must recur.
_SHAPES_LEARNED_AT_ONCE, _SIGHTINGS = 3, 40
_CHECK_EVERY = 64


class _Render(NamedTuple):
    """One of those that the search consulted: the whole conversation's, or a generation prompt."""

    messages: Sequence[int]
    prompt: bool
    # As in `_Scaffold`; None if the template refuses these messages.
    pieces: list[str] | None
    # What the template searches the fields for; None if it looks at them in other ways too.
    sought: list[str] | None


class _Scaffold(NamedTuple):
    # Literal text at even places, and a gap for a field at each odd one.
    pieces: list[str]
    slots: list[int]
    # (message, piece, offset, piece, offset): where each reply starts and ends.
    replies: list[tuple[int, int, int, int, int]]
    model: Rendered
    renders: list[_Render]
    # All that any of them searches for; and whether each does nothing else.
    sought: list[str]
    traced: bool


class Scaffolds:
    def __init__(self, finder: TurnFinder, quick: Habits) -> None:
        """`finder` teaches, and `quick` renders the rows."""
        self._finder, self._quick = finder, quick
        self._shapes: dict[Hashable, _Scaffold | None] = {}
        self._sightings: Counter[int] = Counter()
        self._rows_seen = 0
        # Set once a real render contradicts a trace. Whatever was served before then must be found again.
        self.disagreed = False

    def find(self, messages: Sequence[Message]) -> Rendered | None:
        """The text with the replies' spans, or None where only a search will do."""
        if (parts := shape_and_fields(messages)) is None:
            return None
        shape, fields = parts
        if (scaffold := self._shapes.get(shape)) is None:
            if shape in self._shapes or not self._is_worth_learning(shape, messages):
                return None
            if (scaffold := self._shapes.setdefault(shape, self._learn(messages))) is None:
                return None
        pieces = scaffold.pieces.copy()
        pieces[1::2] = [fields[slot] for slot in scaffold.slots]
        text = "".join(pieces)
        held = []
        if scaffold.sought:
            written = "\0".join(fields)
            # One character is found many times quicker than a word, and most text lacks it.
            held = [word for word in scaffold.sought if word[:1] in written and word in written]
        sampled = self.disagreed or self._rows_seen % _CHECK_EVERY == 0
        self._rows_seen += 1
        if sampled or held or not scaffold.traced:
            for render in scaffold.renders:
                traced = render.sought is not None and not set(held).intersection(render.sought)
                if (sampled or not traced) and not self._is_render(render, messages, fields):
                    self.disagreed |= traced
                    return None
        at = [0, *accumulate(map(len, pieces))]
        spans = [(index, at[first] + into, at[last] + upto) for index, first, into, last, upto in scaffold.replies]
        return Rendered(text, spans, *scaffold.model[2:])

    def _is_worth_learning(self, shape: Hashable, messages: Sequence[Message]) -> bool:
        if len(messages) > _MOST_MESSAGES or len(self._shapes) >= _MOST_SHAPES:
            return False
        if len(self._sightings) >= _MOST_SHAPES:
            self._sightings.clear()
        self._sightings[hash(shape)] += 1
        return len(self._shapes) < _SHAPES_LEARNED_AT_ONCE or self._sightings[hash(shape)] >= _SIGHTINGS

    def _is_render(self, render: _Render, messages: Sequence[Message], fields: list[str]) -> bool:
        some = [messages[index] for index in render.messages]
        text = render.pieces and _filled(render.pieces, fields.__getitem__)
        return self._quick.try_render(some, None, prompt=render.prompt) == text

    def _learn(self, messages: Sequence[Message]) -> _Scaffold | None:
        try:
            zeros = ("0" * 14).format
            prefix = unused_mark("6138405927", [self._finder.render(blanked(messages, zeros, zeros), None)])
            slotted = blanked(messages, (prefix + "{:04d}").format, (prefix + "x{:03d}").format)
            model = self._finder.find(slotted, None)
        except RowError:
            return None
        slots = re.compile(prefix + "([0-9]{4})")
        stand_ins = blanked(messages, stand_in, stand_in)

        def traced(indices: Sequence[int], prompt: bool) -> _Render:
            text = self._finder.try_render([slotted[index] for index in indices], None, prompt=prompt)
            if text is None:
                return _Render(indices, prompt, None, None)
            pieces, some = slots.split(text), self._finder.dialect.express([stand_ins[index] for index in indices])
            template = self._finder.template
            sought = tracer_of(template.source).trace(
                template.variables, some, _filled(pieces, stand_in), prompt=prompt
            )
            return _Render(indices, prompt, pieces, sought)

        renders = [traced(range(len(messages)), False), *(traced(each, True) for each in model.prompted if each)]
        # An extra value that is written may be part of a header, where its wording bears on a reply's start.
        if any(f"{prefix}x" in piece for render in renders for piece in render.pieces or ()):
            return None
        sought = sorted({word for render in renders for word in render.sought or ()})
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
        all_traced = all(render.sought is not None for render in renders)
        return _Scaffold(pieces, [int(slot) for slot in pieces[1::2]], replies, model, renders, sought, all_traced)


def _filled(pieces: list[str], field: Callable[[int], str]) -> str:
    filled = pieces.copy()
    filled[1::2] = [field(int(slot)) for slot in pieces[1::2]]
    return "".join(filled)
