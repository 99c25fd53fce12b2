"""A chat template that renders the same text in less time."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from nemo_sft.templates.fast.checks import Checks
from nemo_sft.templates.fast.compiler.program import compiled
from nemo_sft.templates.fast.memory import Memory
from nemo_sft.templates.rendering import ChatTemplate


class QuickTemplate(ChatTemplate):
    def __init__(
        self, source: str, variables: Mapping[str, Any], date: datetime, memory: Memory, checks: Checks
    ) -> None:
        super().__init__(source, variables, date)
        self.memory, self._checks = memory, checks
        program, own = compiled(source), {**self.variables, "strftime_now": _dates(date), **variables}
        self._quick = program.bind(own, memory) if program else None

    def with_variables(self, variables: Mapping[str, Any]) -> "QuickTemplate":
        return QuickTemplate(self.source, {**self._given, **variables}, self._date, self.memory, self._checks)

    def render(self, messages: list[dict[str, Any]], tools: Any = None, *, prompt: bool = False) -> str:
        quick, checks = self._quick, self._checks
        if quick is None or checks.disagreed:
            return super().render(messages, tools, prompt=prompt)
        try:
            text = quick(messages, tools or self.variables.get("tools"), prompt)
        except Exception:  # Jinja's own run decides what a failure means.
            return super().render(messages, tools, prompt=prompt)
        if checks.render_is_due():
            checks.disagreed = True  # It stays so if Jinja raises.
            exact = super().render(messages, tools, prompt=prompt)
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
