"""The search, with a quicker renderer and without the probes whose answer an earlier turn of the same kind gave.

The text and every serving prompt are real renders of the row. A remembered answer is used only where they bear it out.
"""

from collections.abc import Sequence
from typing import Any

from nemo_sft.core.conversation import Message
from nemo_sft.templates.anchors import Anchor
from nemo_sft.templates.boundaries import ScaffoldMatcher
from nemo_sft.templates.fast.quick_template import QuickTemplate
from nemo_sft.templates.marking import MarkedRender, marked_render
from nemo_sft.templates.search import Rendered, Search
from nemo_sft.templates.turns import TurnFinder

# Entries in any one table, and characters of one render.
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 512, 1 << 16


class QuickFinder(TurnFinder):
    def __init__(
        self, template: QuickTemplate, matcher: ScaffoldMatcher, *, with_tools: bool, as_served: bool = False
    ) -> None:
        super().__init__(template, matcher, with_tools=with_tools, as_served=as_served)
        self._of_row = template.memory.of_row
        # What a prompt has after its last message, by that message's shape; and which tag ends a reply, by its
        # shape and all the tags that follow its text.
        self.prompt_endings: dict[object, str] = {}
        self.stops: dict[object, str] = {}

    def render(self, messages: Sequence[Message], tools: Any, *, prompt: bool = False) -> str:
        of_row, ids = self._of_row, tuple(map(id, messages))
        if known := of_row.get(key := (self, prompt, id(tools), ids)):
            return known[0]
        if len(of_row) > _MOST_REMEMBERED:
            of_row.clear()
        text = self.template.render(self._express(messages, ids), tools, prompt=prompt)
        if len(text) <= _LONGEST_REMEMBERED:
            of_row[key] = text, (tools, *messages)
        return text

    def _express(self, messages: Sequence[Message], ids: Sequence[int]) -> list[dict[str, Any]]:
        if self.dialect.links_results:  # A message's form then depends on the others.
            return self.dialect.express(messages)
        if (known := self._of_row.get(self)) is None:
            known = self._of_row[self] = {}, []
        forms, owners = known
        expressed: list[Any] = list(map(forms.get, ids))
        if not all(expressed):
            expressed = self.dialect.express(messages)
            forms.update(zip(ids, expressed, strict=True))
            owners.extend(messages)
        return expressed

    def _search(self, messages: Sequence[Message], tools: Any) -> Rendered:
        return _QuickSearch(self, marked_render(self, messages, tools), tools).run()


class _QuickSearch(Search):
    def __init__(self, finder: QuickFinder, render: MarkedRender, tools: Any) -> None:
        super().__init__(finder, render, tools)
        self._prompt_endings, self._stops = finder.prompt_endings, finder.stops

    def _probe_prompt(self, anchor: Anchor | None, history: Sequence[int], prompt: str) -> str | None:
        index, start, _ = self._spans[-1] if self._spans else (None, 0, 0)
        if anchor is None or index != history[-1] or start >= anchor.position:
            return super()._probe_prompt(anchor, history, prompt)
        kind, own = self._messages[index].shape, self._text[start : anchor.position]
        ending = self._prompt_endings.get(kind)
        if ending is None or not prompt.endswith(own + ending):
            ending = super()._probe_prompt(anchor, history, prompt)
            if ending is not None:
                self._prompt_endings[kind] = ending
        return ending

    def _probe_end(
        self, index: int, anchor: Anchor | None, previous: Anchor | None, start: int, gap: str
    ) -> tuple[int, bool]:
        if anchor is None:
            return super()._probe_end(index, anchor, previous, start, gap)
        kind = self._messages[index].shape, *self._habits.matcher.tags_in(gap)
        stop = self._stops.get(kind)
        if stop and gap.count(stop) == 1:
            return gap.index(stop) + len(stop), True
        end, stopped = super()._probe_end(index, anchor, previous, start, gap)
        stop = self._habits.matcher.last_tag(gap[:end])
        if stopped and gap.count(stop) == 1 and gap.endswith(stop, 0, end) and len(self._stops) < _MOST_REMEMBERED:
            self._stops[kind] = stop
        return end, stopped
