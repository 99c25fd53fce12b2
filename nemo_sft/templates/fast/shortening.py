"""A prefix that is rendered as the start of a longer conversation needs no search of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from nemo_sft.core.conversation import Message
from nemo_sft.templates.fast.memory import Memory
from nemo_sft.templates.habits import Habits
from nemo_sft.templates.search import Rendered

Find = Callable[[Sequence[Message], Any], Rendered]
_MOST_KINDS, _SEARCHES_REMEMBERED, _LONGEST_REMEMBERED = 512, 4, 1 << 16


class Shortener:
    def __init__(self, habits: Habits, memory: Memory, find: Find) -> None:
        self._habits, self._of_row, self._find = habits, memory.of_row, find
        # What follows such a reply as the last turn, where cutting a longer search short has given the right result.
        self._trailers: dict[object, str] = {}

    def find(self, messages: Sequence[Message], tools: Any) -> Rendered:
        ids, last = tuple(map(id, messages)), len(messages) - 1
        searches = self._of_row.setdefault((self, id(tools)), ([], tools))[0]
        shortened = None
        for longer_ids, longer, _ in searches:
            if len(longer_ids) > len(ids) > 1 and longer_ids[: len(ids)] == ids:
                shortened = shortened or self._shortened(longer, messages, tools)
        if shortened:
            kind = messages[last - 1].shape, messages[last].shape, *(n for by, n in shortened.notes if by == last)
            trailer = shortened.text[shortened.spans[-1][2] :]
            if self._trailers.get(kind) == trailer:
                return shortened
        found = self._find(messages, tools)
        if shortened and found.agrees_with(shortened) and len(self._trailers) < _MOST_KINDS:
            self._trailers[kind] = trailer
        if len(found.text) <= _LONGEST_REMEMBERED:
            searches[:] = [*searches[-_SEARCHES_REMEMBERED:], (ids, found, tuple(messages))]
        return found

    def _shortened(self, longer: Rendered, messages: Sequence[Message], tools: Any) -> Rendered | None:
        count, text = len(messages), self._habits.try_render(messages, tools)
        if not (text and longer.text.startswith(text)) or messages[-1].role != "assistant":
            return None
        if not (spans := longer.spans[: sum(span[0] < count for span in longer.spans)]):
            return None
        index, start, end = spans[-1]
        if index != count - 1 or end > len(text) or any(span[0] >= index for span in spans[:-1]):
            return None
        if self._habits.try_render(messages[:-1], tools, prompt=True) != text[:start]:
            return None
        notes = [note for note in longer.notes if note[0] is None or note[0] < count]
        return Rendered(text, spans, notes, 0, True)
