"""A whole template as a Python function."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from nemo_sft.templates.fast.compiler.expressions import Expressions
from nemo_sft.templates.fast.compiler.runtime import SANDBOX, UNDEFINED
from nemo_sft.templates.fast.compiler.scopes import Scopes
from nemo_sft.templates.fast.compiler.statements import Statements
from nemo_sft.templates.fast.compiler.survey import Survey, Unsupported
from nemo_sft.templates.fast.compiler.tool_lists import Dependencies, Lines, Part
from nemo_sft.templates.fast.memory import Memory

_OF_EACH_RENDER = ("messages", "tools", "add_generation_prompt")
Render = Callable[[list[dict[str, Any]], Any, bool], str]


class Program:
    def __init__(self, source: str) -> None:
        tree = SANDBOX.parse(source)
        survey = Survey(tree)
        self._scopes, self._dependencies = Scopes(survey), Dependencies(survey)
        self._expressions = Expressions(survey, self._scopes)
        parameters = ", ".join(self._scopes.from_caller(name).code for name in _OF_EACH_RENDER)
        body = Statements(survey, self._scopes, self._expressions, self._dependencies).template(tree)
        given = {name: each.code for name, each in self._scopes.given.items() if name not in _OF_EACH_RENDER}
        lines: Lines = [
            f"def bind(json, recall, {', '.join(given.values())}):",
            [f"def render({parameters}):", body, "return render"],
        ]
        self.code = "\n".join(self._indented(lines, ""))
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # For the likes of `1 is none`.
            exec(compile(self.code, "<chat template>", "exec"), self._expressions.names)
        self._bind = self._expressions.names["bind"]
        self._defaults = {name: SANDBOX.globals.get(name, UNDEFINED) for name in given}

    def bind(self, variables: Mapping[str, Any], memory: Memory) -> Render | None:
        """A function of the messages, the tools and whether to add a prompt. None if a variable hides a global."""
        if not SANDBOX.globals.keys().isdisjoint(variables):
            return None
        return self._bind(memory.json, memory.recall, *map(variables.get, self._defaults, self._defaults.values()))

    def _indented(self, lines: Lines, indent: str, is_remembered: bool = False) -> Iterator[str]:
        for line in lines or ["pass"]:
            if isinstance(line, str):
                yield indent + line
            elif not isinstance(line, Part):
                yield from self._indented(line, indent + " ", is_remembered)
            elif (is_remembered and not line.is_pass) or (inputs := self._dependencies.inputs(line)) is None:
                yield from self._indented(line.body, indent, is_remembered)
            else:
                yield from self._indented(self._remembered(line, inputs), indent, True)

    def _remembered(self, part: Part, inputs: list[str]) -> Lines:
        found, start, output = self._scopes.new_name(), self._scopes.new_name(), part.output
        return [
            f"if type({found} := recall({self._expressions.constant(object())}, {', '.join(inputs)})) is str:",
            [f"{output}.append({found})"],
            "else:",
            [f"{start} = len({output})", *part.body, f"{found}(''.join({output}[{start}:]))"],
        ]


@lru_cache(maxsize=256)
def compiled(source: str) -> Program | None:
    """None for a template that is left to Jinja."""
    try:
        return Program(source)
    except (Unsupported, SyntaxError, RecursionError, MemoryError):  # The last three are Python's limits on nesting.
        return None
