"""A chat template that renders the same text in less time."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, missing

from nemo_sft.templates.fast.checks import Checks
from nemo_sft.templates.fast.compiler import PlainLoops, QuickContext, QuickSandbox, Unchecked
from nemo_sft.templates.fast.memory import Memory
from nemo_sft.templates.fast.tool_lists import wrap_tool_lists
from nemo_sft.templates.rendering import ChatTemplate

# The compiled code's own names start with this. A template that spells it is left to Jinja.
_OWN = "nemo_sft_own_"
_JSON, _STATEMENT = _OWN + "json", _OWN + "statement"


class _Compiled(NamedTuple):
    run: Callable[[Context], Iterator[str]]
    environment: QuickSandbox
    defaults: dict[str, Any]


class QuickTemplate(ChatTemplate):
    def __init__(
        self, source: str, variables: Mapping[str, Any], date: datetime, memory: Memory, checks: Checks
    ) -> None:
        super().__init__(source, variables, date)
        self.memory, self._checks = memory, checks
        self._quick = quick = _compile(source)
        if quick and quick.environment.globals.keys().isdisjoint(variables):
            own = {_JSON: memory.json, _STATEMENT: Unchecked(memory.statement, source)}
            self._context = {**quick.defaults, "tools": None, **self.variables, **own}
        else:
            self._quick = None

    def with_variables(self, variables: Mapping[str, Any]) -> "QuickTemplate":
        return QuickTemplate(self.source, {**self._given, **variables}, self._date, self.memory, self._checks)

    def render(self, messages: list[dict[str, Any]], tools: Any = None, *, prompt: bool = False) -> str:
        quick, checks = self._quick, self._checks
        if quick is None or checks.disagreed:
            return super().render(messages, tools, prompt=prompt)
        context = self._context.copy()
        context["messages"], context["add_generation_prompt"] = messages, prompt
        if tools:
            context["tools"] = tools
        try:
            text = "".join(quick.run(QuickContext(quick.environment, context)))
        except Exception:  # Jinja's own run decides what a failure means.
            return super().render(messages, tools, prompt=prompt)
        if checks.render_is_due():
            checks.disagreed = True  # It stays so if Jinja raises.
            exact = super().render(messages, tools, prompt=prompt)
            checks.disagreed = exact != text
            return exact
        return text


@jinja2.pass_context
def _to_json(context: Context, value: Any, *args: Any, **kwargs: Any) -> str:
    return context.parent[_JSON](value, *args, **kwargs)


@lru_cache(maxsize=256)
def _compile(source: str) -> _Compiled | None:
    environment = QuickSandbox()
    environment.filters["tojson"] = _to_json
    try:
        tree = environment.parse(source)
        # The first changes how a macro is called, and the second what names a statement sees.
        if _OWN in source or tree.find(nodes.EvalContextModifier) or tree.find(nodes.Block):
            return None
        names = {each.name for each in tree.find_all(nodes.Name)} | {each.name for each in tree.find_all(nodes.NSRef)}
        wrap_tool_lists(tree, environment, _STATEMENT)
        tree = PlainLoops(_OWN).visit(tree)
        compiled = environment.from_string(tree.set_lineno(1).set_environment(environment))
        return _Compiled(compiled.root_render_func, environment, dict.fromkeys(names, missing) | environment.globals)
    except (jinja2.TemplateError, SyntaxError, RecursionError):
        return None
