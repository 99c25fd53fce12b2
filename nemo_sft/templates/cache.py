"""Each template with all that has been learned about it, and the choice between the search and the fast path.

The fast path has two parts: the template compiled to Python, and a cache of turns that spares most searches. Both are
held against the reference, which is Jinja and the search, on a sample of the work.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.templates.boundaries import TagMatcher
from nemo_sft.templates.reasoning import ReasoningForms
from nemo_sft.templates.rendering import ChatTemplate, Templates, variables_of
from nemo_sft.templates.search import Rendered, TurnFinder
from nemo_sft.templates.traits import PrefixRenders
from nemo_sft.templates.turn_cache import TurnCache

if TYPE_CHECKING:
    from nemo_sft.templates.compiler.program import Compiler

# The keys of `report.paths`.
FROM_KNOWN_TURNS = "chats matched to known turns"
SEARCHED = "chats searched for replies"
SEARCHED_BY_REFERENCE = "chats searched without the fast path"

_MOST_TEMPLATES = 64
# Primes, so that rows which each take the same number of steps are not all checked at the same step.
_RENDERS_APART, _SEARCHES_APART, _LATER_SEARCHES_APART = 251, 127, 509
_EARLY_SEARCHES = 2048


class SpotChecks:
    """When a result of the fast path is held against the reference's, and whether one ever differed."""

    def __init__(self) -> None:
        # Whatever the fast path gave before this was set must be made again.
        self.disagreed = False
        self._renders, self._searches = count(), count()

    def render_is_due(self) -> bool:
        return next(self._renders) % _RENDERS_APART == 0

    def search_is_due(self) -> bool:
        """Also at each power of two, so that a small dataset is checked more closely."""
        number = next(self._searches)
        if number >= _EARLY_SEARCHES:
            return number % _LATER_SEARCHES_APART == 0
        return number % _SEARCHES_APART == 0 or (2 < number < _SEARCHES_APART and number.bit_count() == 1)


class CompiledTemplate(ChatTemplate):
    """A chat template that renders the same text in less time."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], date: datetime, compiler: "Compiler", checks: SpotChecks
    ) -> None:
        super().__init__(source, variables, date)
        self._compiler, self._checks = compiler, checks
        self._function = compiler.function(source, {**self.variables, "strftime_now": _dates(date), **variables})

    def with_variables(self, variables: Mapping[str, Any]) -> "CompiledTemplate":
        return CompiledTemplate(self.source, {**self._given, **variables}, self._date, self._compiler, self._checks)

    def render(self, messages: list[dict[str, Any]], tools: Any = None, prompt: bool = False) -> str:
        function, checks = self._function, self._checks
        if function is None or checks.disagreed:
            return super().render(messages, tools, prompt)
        try:
            text = function(messages, tools or self._own_tools, prompt)
        except Exception:  # Jinja's own run decides what a failure means.
            return super().render(messages, tools, prompt)
        if checks.render_is_due():
            checks.disagreed = True  # It stays so if Jinja raises.
            exact = super().render(messages, tools, prompt)
            checks.disagreed = exact != text
            return exact
        return text


def _dates(date: datetime) -> Callable[[str], str]:
    """`strftime_now` with its last answer kept, since formatting a date takes as long as writing several messages."""
    last: tuple[object, str] = object(), ""

    def strftime_now(pattern: str) -> str:
        nonlocal last
        if pattern is not last[0]:
            last = pattern, date.strftime(pattern)
        return last[1]

    return strftime_now


def _load_compiler() -> "Compiler | None":
    try:
        from nemo_sft.templates.compiler.program import Compiler
    except Exception:  # A private name of Jinja or `json` has changed. Jinja renders the same text, more slowly.
        return None
    return Compiler()


class TemplateCache:
    """One pipeline's templates. Rows share what is learned unless they differ in a variable that a template reads."""

    def __init__(
        self,
        templates: Templates,
        variables: Mapping[str, Any],
        matcher: TagMatcher,
        date: datetime,
        paths: defaultdict[str, int],
        *,
        fast: bool,
        as_served: bool,
    ) -> None:
        self._templates, self._variables = templates, variables
        self.matcher, self.date, self.paths, self.fast, self.as_served = matcher, date, paths, fast, as_served
        # The search reads the two tokens.
        self.names_read = {"bos_token", "eos_token"}.union(*map(variables_of, templates.values()))
        self.compiler = _load_compiler() if fast else None
        self.checks = SpotChecks()
        self._learned: dict[tuple[bool, str], LearnedTemplate] = {}

    def template_for(self, conversation: Conversation) -> "LearnedTemplate":
        if own := conversation.template_kwargs:
            own = {name: value for name, value in own.items() if name in self.names_read}
        key = (bool(conversation.tools), repr(own) if own else "")
        if (learned := self._learned.get(key)) is None:
            name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
            if name not in self._templates:
                raise OptionError(f"The tokenizer has no default chat template. Pass one of {list(self._templates)}.")
            if len(self._learned) >= _MOST_TEMPLATES:
                self._learned.clear()
            variables = {**self._variables, **(own or {})}
            learned = self._learned[key] = LearnedTemplate(
                self._templates[name], variables, self, with_tools=key[0], is_rows_own=bool(own)
            )
        return learned

    def start_row(self) -> None:
        """Forget the text made of the last row's objects, which the caller may have changed in place since."""
        if self.compiler:
            self.compiler.texts.of_row.clear()


class LearnedTemplate:
    """One template with one set of variables, for conversations with tools or for those without."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], cache: TemplateCache, *, with_tools: bool, is_rows_own: bool
    ) -> None:
        self._source, self._variables, self._cache, self._with_tools = source, variables, cache, with_tools
        if cache.compiler:
            self.finder = self._finder_of(CompiledTemplate(source, variables, cache.date, cache.compiler, cache.checks))
        else:
            self.finder = self._reference
        self.reasoning = ReasoningForms(self.finder)
        self._turns = TurnCache(self.finder)
        # Variables that only one row has would not repay the learning.
        self._is_worth_learning = not is_rows_own

    def _finder_of(self, template: ChatTemplate) -> TurnFinder:
        return TurnFinder(template, self._cache.matcher, with_tools=self._with_tools, as_served=self._cache.as_served)

    @cached_property
    def _reference(self) -> TurnFinder:
        return self._finder_of(ChatTemplate(self._source, self._variables, self._cache.date))

    def find(self, renders: PrefixRenders, length: int, replies_only: bool) -> Rendered:
        """The render of the first `length` messages, with the span of each, or with `replies_only` of each reply."""
        cache, checks = self._cache, self._cache.checks
        if not cache.fast or checks.disagreed:
            cache.paths[SEARCHED_BY_REFERENCE] += 1
            return self._search_by_reference(renders, length, replies_only)
        if replies_only and (found := self._turns.find(renders, length)):
            cache.paths[FROM_KNOWN_TURNS] += 1
        else:
            cache.paths[SEARCHED] += 1
            found = self.finder.find(renders, length, replies_only)
            if replies_only and self._is_worth_learning:
                self._turns.learn(renders, length, found)
            self._is_worth_learning = True
        if not checks.search_is_due():
            return found
        try:
            exact = self._search_by_reference(renders, length, replies_only)
        except RowError:
            checks.disagreed = True
            raise
        checks.disagreed |= exact != found
        return exact

    def _search_by_reference(self, renders: PrefixRenders, length: int, replies_only: bool) -> Rendered:
        if self.finder is not self._reference:
            renders = PrefixRenders(self._reference, renders.messages[:length], renders.tools)
        return self._reference.find(renders, length, replies_only)
