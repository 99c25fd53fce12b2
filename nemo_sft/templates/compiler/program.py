"""A whole template as a Python function. That function, and each macro, gathers its text in a list.

The statements that write out the tools are found too, so that their text can be reused by later renders.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

from jinja2 import nodes

from nemo_sft.templates.compiler.analysis import (
    Kind,
    Scopes,
    Survey,
    Unsupported,
    Variable,
    is_spread,
    is_text,
    mentions_tools,
    uses_of_loop,
)
from nemo_sft.templates.compiler.expressions import Expressions, Messages
from nemo_sft.templates.compiler.runtime import SANDBOX, UNDEFINED, TextCache

# The attributes of `loop`, from the position, the last position and the items.
_PLACES: dict[str | None, tuple[str, Kind]] = {
    "index0": ("{at}", int),
    "index": ("({at} + 1)", int),
    "first": ("({at} == 0)", bool),
    "last": ("({at} == {end})", bool),
    "length": ("({end} + 1)", int),
    "revindex0": ("({end} - {at})", int),
    "revindex": ("({end} - {at} + 1)", int),
    "previtem": ("({items}[{at} - 1] if {at} else UNDEFINED)", None),
    "nextitem": ("({items}[{at} + 1] if {at} < {end} else UNDEFINED)", None),
}
_ITEM_KINDS: dict[Kind, Kind] = {range: int, Messages: dict}
_FROM_POSITION = {"index0", "index", "first"}
_OF_EACH_RENDER = ("messages", "tools", "add_generation_prompt")
Render = Callable[[list[dict[str, Any]], Any, bool], str]


@dataclass
class ToolBlock:
    """Statements that write out tools, and assign to no variable outside themselves."""

    body: "Lines"
    # The list that they write to.
    output: str
    # The variables from outside that they read.
    reads: list[Variable]
    # Whether it is one pass of a loop. That is worth remembering even within another block, as lists share tools.
    is_pass: bool


# Statements, with each block as a list after its heading.
Lines = list["str | Lines | ToolBlock"]


class Dependencies:
    """The values on which the text of a tool block depends."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        # The variables from outside that each macro reads.
        self.of_macro: dict[str, list[Variable]] = defaultdict(list)

    def inputs(self, block: ToolBlock) -> list[str] | None:
        """Code for the values that settle a block's text. None if it may do more than write, or is not worth it."""
        inputs, found = [], list(dict.fromkeys(block.reads))
        for variable in found:
            # The messages differ in every render, so remembering would only cost.
            if variable.has_state or "messages" in variable.name:
                return None
            if variable.name not in self._survey.macros:
                inputs.append(variable.code)
                continue
            # Only then is it sure which code is called, and that the block can see what that reads.
            if self._survey.macros[variable.name] > 1 or variable.level > 0:
                return None
            inputs.append(f"{variable.code} is UNDEFINED")
            found += [each for each in dict.fromkeys(self.of_macro[variable.name]) if each not in found]
        return inputs


class Statements:
    """Python for a template's statements."""

    def __init__(self, survey: Survey, scopes: Scopes, expressions: Expressions, dependencies: Dependencies) -> None:
        self._survey, self._scopes, self._expressions, self._dependencies = survey, scopes, expressions, dependencies
        self._output = "out"
        # For each loop that is open, what `break` and `continue` count as changing.
        self._loops: list[Variable] = []

    def template(self, node: nodes.Template) -> Lines:
        return ["out = []", *self._scoped(node, node.body), "return ''.join(out)"]

    def _block(self, body: Iterable[nodes.Node]) -> Lines:
        return [line for node in body for line in self._statement(node)]

    def _scoped(self, node: nodes.Node, body: list[nodes.Node], **analysis: str) -> Lines:
        (symbols := self._scopes.new_symbols()).analyze_node(node, **analysis)
        with self._scopes.inside(symbols) as opening:
            lines = self._block(body)
        return [*opening, *lines]

    def _statement(self, node: nodes.Node) -> Lines:
        start = len(self._scopes.reads)
        match node:
            case nodes.Output():
                lines = self._write(node)
                calls_macro = any(each.name in self._survey.macros for each in self._scopes.reads[start:])
                return [self._tool_block(lines, start)] if mentions_tools(node) and not calls_macro else lines
            case nodes.If():
                return self._if(node)
            case nodes.For(recursive=False):
                lines = self._for(node)
                return [self._tool_block(lines, start)] if mentions_tools(node.iter) else lines
            case nodes.Assign(target=nodes.Name(name=name)) if name in self._survey.namespaces:
                return self._new_namespace(name, node.node)  # type: ignore[arg-type]
            case nodes.Assign():
                value = self._expressions.value(node.node)
                return [f"{self._target(node.target, value.kind)} = {value.text}"]
            case nodes.AssignBlock(filter=None, target=nodes.Name()):
                with self._writing_to(self._scopes.new_name()) as output:
                    lines = self._scoped(node, node.body)
                return [f"{output} = []", *lines, f"{self._target(node.target, str)} = ''.join({output})"]
            case nodes.Macro():
                return self._macro(node)
            case nodes.Scope():
                return self._scoped(node, node.body)
            case nodes.With():
                return self._with(node)
            case nodes.Break() | nodes.Continue():
                self._scopes.read(self._loops[-1])
                return ["break" if isinstance(node, nodes.Break) else "continue"]
        raise Unsupported(type(node).__name__)

    @contextmanager
    def _writing_to(self, output: str) -> Iterator[str]:
        outer, self._output = self._output, output
        yield output
        self._output = outer

    def _tool_block(self, lines: Lines, start: int) -> ToolBlock:
        """A statement of this scope, whose reads begin at `start`."""
        reads = [v for v in self._scopes.reads[start:] if v.level <= self._scopes.level]
        return ToolBlock(lines, self._output, reads, is_pass=False)

    def _inner_tool_block(self, lines: Lines, start: int, output: str, *, is_pass: bool) -> ToolBlock:
        """All of a scope just inside this one."""
        inner = self._scopes.level + 1
        reads = [v for v in self._scopes.reads[start:] if v.level < inner or (v.level == inner and v.is_parameter)]
        return ToolBlock(lines, output, reads, is_pass)

    def _write(self, node: nodes.Output) -> Lines:
        pieces: list[str] = []
        for is_fixed, run in groupby(node.nodes, lambda each: isinstance(each, nodes.TemplateData) or is_text(each)):
            if is_fixed:
                pieces.append(repr("".join(each.as_const() for each in run)))
            else:
                pieces += map(self._expressions.text, run)
        return [f"{self._output}.append({piece})" for piece in pieces]

    def _target(self, node: nodes.Node, kind: Kind = None) -> str:
        match node:
            case nodes.Name():
                return self._scopes.assign(node.name, kind)
            case nodes.Tuple():
                return f"({''.join(self._target(each) + ', ' for each in node.items)})"
            case nodes.NSRef() if node.name in self._survey.namespaces:
                return self._expressions.slot(node.name, node.attr)
            case nodes.NSRef():
                return f"as_namespace({self._scopes.read(self._scopes.find(node.name))})[{node.attr!r}]"
        raise Unsupported(type(node).__name__)

    def _new_namespace(self, name: str, call: nodes.Call) -> Lines:
        lines: Lines = []
        values = dict.fromkeys(self._survey.namespaces[name], "UNDEFINED")
        for each in call.kwargs:
            values[each.key] = self._expressions.value(each.value).text
            if not isinstance(each.value, nodes.Const):  # These are evaluated in the order in which they are written.
                lines.append(f"{(held := self._scopes.new_name())} = {values[each.key]}")
                values[each.key] = held
        return [*lines, f"{self._scopes.assign(name)} = [{', '.join(values.values())}]"]

    def _if(self, node: nodes.If) -> Lines:
        before, branches = self._scopes.assigned, []
        lines: Lines = []
        for branch in (node, *node.elif_, None):
            self._scopes.assigned = dict(before)
            heading = f"{'elif' if lines else 'if'} {self._expressions.truth(branch.test)}:" if branch else "else:"
            if branch or node.else_:
                lines += [heading, self._block(branch.body if branch else node.else_)]
            branches.append(self._scopes.assigned)
        self._scopes.join(branches)
        return lines

    def _with(self, node: nodes.With) -> Lines:
        values = [self._expressions.value(each).text for each in node.values]
        (symbols := self._scopes.new_symbols()).analyze_node(node)
        with self._scopes.inside(symbols) as opening:
            lines = [f"{self._target(target)} = {value}" for target, value in zip(node.targets, values, strict=True)]
            body = self._block(node.body)
        return [*opening, *lines, *body]

    def _macro(self, node: nodes.Macro) -> Lines:
        scopes, start = self._scopes, len(self._scopes.reads)
        (symbols := scopes.new_symbols()).analyze_node(node)
        names = [each.name for each in node.args]
        parameters: list[str] = []
        lines: Lines = []
        with scopes.inside(symbols, is_macro=True) as opening, self._writing_to("out"):
            for at, default in enumerate([None] * (len(names) - len(node.defaults)) + node.defaults):
                code = scopes.keyword(names[at])
                if default is None or isinstance(default, nodes.Const):
                    parameters.append(f"{code}={self._expressions.value(default).text if default else 'UNDEFINED'}")
                    continue
                if any(each.name in names[at:] for each in nodes.List([default]).find_all(nodes.Name)):
                    raise Unsupported("a default that reads a later parameter")
                parameters.append(f"{code}=OMITTED")
                lines += [f"if {code} is OMITTED:", [f"{code} = {self._expressions.value(default).text}"]]
            body = self._block(node.body)
        if node.name in self._survey.given_tools:
            body = [self._inner_tool_block(body, start, "out", is_pass=False)]
        lines += ["out = []", *body, "return ''.join(out)"]
        self._dependencies.of_macro[node.name] += [each for each in scopes.reads[start:] if each.level <= scopes.level]
        return [f"def {scopes.assign(node.name)}({', '.join(parameters)}):", [*opening, *lines]]

    def _for(self, node: nodes.For) -> Lines:
        scopes, uses = self._scopes, uses_of_loop(node)
        lines, items, kind = self._items(node, uses)
        symbols = scopes.new_symbols()
        if uses:
            symbols.declare_parameter("loop")
        symbols.analyze_node(node, for_branch="body")
        start = len(scopes.reads)
        with scopes.inside(symbols) as opening:
            target = self._target(node.target, _ITEM_KINDS.get(kind))
            is_lazy = node.test or (kind is not list and self._survey.may_be_lazy(node.iter))
            if not uses:
                lines.append(f"for {target} in {items}:")
            elif uses <= _FROM_POSITION or (uses <= _PLACES.keys() and not is_lazy):
                lines += self._counting(target, items, uses)
            else:
                lines.append(f"for {target}, {scopes.assign('loop')} in LoopContext({items}, Undefined):")
            self._loops.append(Variable("", scopes.level, has_state=True))
            body = self._block(node.body)
            self._loops.pop()
        body = [*opening, *body]
        if mentions_tools(node.iter):
            body = [self._inner_tool_block(body, start, self._output, is_pass=True)]
        if not node.else_:
            return [*lines, body]
        # As in Jinja, only a pass that reaches its end counts.
        is_empty = scopes.new_name()
        otherwise = self._scoped(node, node.else_, for_branch="else")
        return [f"{is_empty} = True", *lines, [*body, f"{is_empty} = False"], f"if {is_empty}:", otherwise]

    def _items(self, node: nodes.For, uses: set[str | None]) -> tuple[Lines, str, Kind]:
        """Statements that must come first, then what to loop over, and its kind."""
        scopes, source = self._scopes, node.iter
        match source:
            case nodes.Filter(name="items", node=nodes.Expr() as mapping, args=[], kwargs=[]) if not is_spread(source):
                items, kind = f"pairs({self._expressions.value(mapping).text})", list
            case _:
                items, kind = self._expressions.value(source)  # type: ignore[assignment]
        if not node.test:
            return [], items, kind
        if None in uses:  # A test such as `loop is sequence` would run the filter, and hide what it raises.
            raise Unsupported("a filtered loop as a value")
        (symbols := scopes.new_symbols()).analyze_node(node, for_branch="test")
        with scopes.inside(symbols) as opening:
            target, test = self._target(node.target), self._expressions.truth(node.test)
        body: Lines = [*opening, f"for {target} in items:", [f"if {test}:", [f"yield {target}"]]]
        return [f"def {(name := scopes.new_name())}(items):", body], f"{name}({items})", kind

    def _counting(self, target: str, source: str, uses: set[str | None]) -> Lines:
        """The heading of a loop that needs no `loop` object."""
        scopes = self._scopes
        at, end, items = (scopes.new_name() for _ in range(3))
        for name in filter(None, uses):
            code, kind = _PLACES[name]
            place = Variable(code.format(at=at, end=end, items=items), scopes.level)
            scopes.find("loop").attributes[name], scopes.assigned[place] = place, kind
        if uses <= _FROM_POSITION:
            return [f"for {at}, {target} in enumerate({source}):"]
        return [
            f"{items} = t if type(t := {source}) is list else as_sequence(t)",
            f"{end} = len({items}) - 1",
            f"for {at}, {target} in enumerate({items}):",
        ]


class Program:
    """One template's code, which is yet to be given its variables."""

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

    def bind(self, variables: Mapping[str, Any], texts: TextCache) -> Render | None:
        """A function of the messages, the tools and whether to add a prompt. None if a variable hides a global."""
        if not SANDBOX.globals.keys().isdisjoint(variables):
            return None
        return self._bind(texts.json, texts.recall, *map(variables.get, self._defaults, self._defaults.values()))

    def _indented(self, lines: Lines, indent: str, is_remembered: bool = False) -> Iterator[str]:
        for line in lines or ["pass"]:
            if isinstance(line, str):
                yield indent + line
            elif not isinstance(line, ToolBlock):
                yield from self._indented(line, indent + " ", is_remembered)
            elif (is_remembered and not line.is_pass) or (inputs := self._dependencies.inputs(line)) is None:
                yield from self._indented(line.body, indent, is_remembered)
            else:
                yield from self._indented(self._remembered(line, inputs), indent, True)

    def _remembered(self, block: ToolBlock, inputs: list[str]) -> Lines:
        found, start, output = self._scopes.new_name(), self._scopes.new_name(), block.output
        return [
            f"if type({found} := recall({self._expressions.constant(object())}, {', '.join(inputs)})) is str:",
            [f"{output}.append({found})"],
            "else:",
            [f"{start} = len({output})", *block.body, f"{found}(''.join({output}[{start}:]))"],
        ]


@lru_cache(maxsize=256)
def compiled(source: str) -> Program | None:
    """None for a template that is left to Jinja."""
    try:
        return Program(source)
    except Exception:  # `Unsupported`, Python's limits on nesting, or a change in Jinja's private names.
        return None


class Compiler:
    """One pipeline's compiled templates, which share the text that they have made of tools."""

    def __init__(self) -> None:
        self.texts = TextCache()

    def function(self, source: str, variables: Mapping[str, Any]) -> Render | None:
        """None where the template, or one of these variables, is left to Jinja."""
        program = compiled(source)
        return program.bind(variables, self.texts) if program else None
