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
from nemo_sft.templates.fast.shortening import Find, Shortener
from nemo_sft.templates.fast.turn_scaffolds import TurnScaffolds
from nemo_sft.templates.reasoning import ReasoningForms
from nemo_sft.templates.rendering import ChatTemplate
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.turns import TurnFinder

# What learning costs, in searches. A row's own variables may never repay it.
_COST_OF_TURNS, _COST_OF_TRACING = 2, 256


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
        self._searches = 0 if is_rows_own else _COST_OF_TRACING
        if shared.fast:
            template = QuickTemplate(source, variables, shared.date, shared.memory, shared.checks)
            self.finder: TurnFinder = QuickFinder(template, shared.matcher, **self._settings)
        else:
            self.finder = self._reference
        self.reasoning = ReasoningForms(self.finder)
        self._turns = TurnScaffolds(self.finder)
        # By whether only the replies are wanted.
        self._quick_finds: dict[bool, Find] = {True: self._find_replies, False: self._search_quickly}
        if shared.as_served:
            self._quick_finds = {
                key: Shortener(self.finder, shared.memory, find).find for key, find in self._quick_finds.items()
            }

    @cached_property
    def _reference(self) -> TurnFinder:
        template = ChatTemplate(self._source, self._variables, self._shared.date)
        return TurnFinder(template, self._shared.matcher, **self._settings)

    @cached_property
    def _scaffolds(self) -> Scaffolds:
        return Scaffolds(self._reference, self.finder)

    def find(self, messages: Sequence[Message], tools: Any, *, replies_only: bool) -> Rendered:
        shared, checks = self._shared, self._shared.checks
        if not shared.fast or checks.disagreed:
            shared.paths["reference search"] += 1
            return self._search_exactly(messages, tools, replies_only)
        if replies_only and not tools and self._searches >= _COST_OF_TRACING:
            if found := self._scaffolds.find(messages):
                shared.paths["scaffold"] += 1
                return found
            checks.disagreed |= self._scaffolds.disagreed
        self._searches += 1
        found = self._quick_finds[replies_only](messages, tools)
        if not checks.search_is_due():
            return found
        try:
            exact = self._search_exactly(messages, tools, replies_only)
        except RowError:
            checks.disagreed = True
            raise
        checks.disagreed |= not exact.agrees_with(found)
        return exact

    def _find_replies(self, messages: Sequence[Message], tools: Any) -> Rendered:
        if found := self._turns.find(messages, tools):
            self._shared.paths["turn scaffold"] += 1
            return found
        found = _with_replies_only(self._search_quickly(messages, tools), messages)
        if self._searches >= _COST_OF_TURNS:
            self._turns.learn(messages, tools, found)
        return found

    def _search_quickly(self, messages: Sequence[Message], tools: Any) -> Rendered:
        self._shared.paths["quick search"] += 1
        return self.finder.find(messages, tools)

    def _search_exactly(self, messages: Sequence[Message], tools: Any, replies_only: bool) -> Rendered:
        found = self._reference.find(messages, tools)
        return _with_replies_only(found, messages) if replies_only else found


def _with_replies_only(found: Rendered, messages: Sequence[Message]) -> Rendered:
    return found._replace(spans=[span for span in found.spans if messages[span[0]].role == "assistant"])
