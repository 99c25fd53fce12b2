"""A template with its variables and all that has been found out about it, used in the quickest way that is safe."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError
from nemo_sft.templates.boundaries import ScaffoldMatcher
from nemo_sft.templates.fast.checks import Checks
from nemo_sft.templates.fast.memory import Memory
from nemo_sft.templates.fast.quick_search import QuickFinder
from nemo_sft.templates.fast.quick_template import QuickTemplate
from nemo_sft.templates.fast.scaffolds import Scaffolds
from nemo_sft.templates.reasoning import ReasoningForms
from nemo_sft.templates.rendering import ChatTemplate
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.turns import TurnFinder

# Tracing costs as much as this many searches, which a row's own variables may never repay.
_SEARCHES_BEFORE_TRACING = 256


class Workshop:
    """What all the templates of one pipeline share."""

    def __init__(self, matcher: ScaffoldMatcher, date: datetime, paths: Counter[str], *, fast: bool, as_served: bool):
        self.matcher, self.date, self.paths, self.fast, self.as_served = matcher, date, paths, fast, as_served
        self.memory, self.checks = Memory(), Checks()


class LearnedTemplate:
    def __init__(
        self, source: str, variables: Mapping[str, Any], shared: Workshop, *, with_tools: bool, is_rows_own: bool
    ) -> None:
        self._source, self._variables, self._shared = source, variables, shared
        self._settings = {"with_tools": with_tools, "as_served": shared.as_served}
        self._searches_to_go = _SEARCHES_BEFORE_TRACING if is_rows_own else 0
        if shared.fast:
            template = QuickTemplate(source, variables, shared.date, shared.memory, shared.checks)
            self.finder: TurnFinder = QuickFinder(template, shared.matcher, **self._settings)
        else:
            self.finder = self._reference
        self.reasoning = ReasoningForms(self.finder)

    @cached_property
    def _reference(self) -> TurnFinder:
        template = ChatTemplate(self._source, self._variables, self._shared.date)
        return TurnFinder(template, self._shared.matcher, **self._settings)

    @cached_property
    def _scaffolds(self) -> Scaffolds:
        return Scaffolds(self._reference)

    def find(self, messages: Sequence[Message], tools: Any, *, replies_only: bool) -> Rendered:
        shared = self._shared
        is_fast = shared.fast and not shared.checks.disagreed
        if is_fast and replies_only and not tools and self._searches_to_go <= 0:
            if found := self._scaffolds.find(messages):
                shared.paths[self._scaffolds.name] += 1
                return found
            shared.checks.disagreed |= self._scaffolds.disagreed
        shared.paths["quick search" if is_fast else "reference search"] += 1
        found = self._search_quickly(messages, tools) if is_fast else self._reference.find(messages, tools)
        if not replies_only:
            return found
        return Rendered(found.text, [span for span in found.spans if messages[span[0]].role == "assistant"], *found[2:])

    def _search_quickly(self, messages: Sequence[Message], tools: Any) -> Rendered:
        self._searches_to_go -= 1
        found, checks = self.finder.find(messages, tools), self._shared.checks
        if not checks.search_is_due():
            return found
        try:
            exact = self._reference.find(messages, tools)
        except RowError:
            checks.disagreed = True
            raise
        checks.disagreed |= not exact.agrees_with(found)
        return exact
