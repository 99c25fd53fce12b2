"""Python for a template's expressions, with the common lookups, methods, filters and tests written inline.

A guard such as `type(t := x) is str` keeps its operand in `t`. One name is enough, since nothing else is evaluated
between a guard and its last use.
"""

from enum import Enum
from typing import Any, NamedTuple

from jinja2 import nodes
from jinja2.compiler import operators

from nemo_sft.templates.compiler.analysis import Kind, Scopes, Survey, Unsupported, is_spread, is_text, key_of
from nemo_sft.templates.compiler.runtime import NAMES, SANDBOX


class Text:
    """The kind of a value that can be written as it is, but may be markup, which `+` treats differently."""


class Messages:
    """The kind of the caller's messages, or a slice of them: a list whose items are all dictionaries."""


class Code(NamedTuple):
    """An expression that needs no brackets around it."""

    text: str
    kind: Kind = None


class Absent(Enum):
    """What a lookup may give for a key that is not there. Jinja's undefined value is slow to test."""

    UNDEFINED = ".get({}, UNDEFINED)"
    NONE = ".get({})"  # Where the two would be treated alike.
    ERROR = "[{}]"  # Where an undefined value would raise.


# None of these changes its object or reaches into another, so the sandbox allows them all.
METHODS = {
    **dict.fromkeys(("strip", "lstrip", "rstrip", "split", "startswith", "endswith", "replace"), "str"),
    **dict.fromkeys(("lower", "upper", "capitalize"), "str"),
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}
DICT_ATTRIBUTES = frozenset(dir(dict))
# For filters and tests without arguments. Each has its operand once, as `x`, and Jinja's own function as `f`.
FILTERS = {
    "length": Code("len({x})", int),
    "list": Code("list({x})", list),
    "dictsort": Code("sorted_pairs({x})", list),
    "tojson": Code("json({x})", str),
    "string": Code("(t if type(t := {x}) is str else {f}(t))"),
    "trim": Code("(t.strip() if type(t := {x}) is str else {f}(t))", Text),
    "upper": Code("(t.upper() if type(t := {x}) is str else {f}(t))", Text),
    "lower": Code("(t.lower() if type(t := {x}) is str else {f}(t))", Text),
}
TESTS = {
    "defined": ("(type({x}) is not Undefined)", Absent.UNDEFINED),
    "undefined": ("(type({x}) is Undefined)", Absent.UNDEFINED),
    "none": ("({x} is None)", Absent.UNDEFINED),
    "true": ("({x} is True)", Absent.NONE),
    "false": ("({x} is False)", Absent.NONE),
    "boolean": ("((t := {x}) is True or t is False)", Absent.NONE),
    "string": ("isinstance({x}, str)", Absent.NONE),
    "mapping": ("(type(t := {x}) is dict or type(t) is not str and isinstance(t, Mapping))", Absent.NONE),
    "iterable": ("(type(t := {x}) is list or type(t) is str or type(t) not in SCALARS and {f}(t))", Absent.UNDEFINED),
    "sequence": ("(type(t := {x}) is list or type(t) is str or type(t) not in SCALARS and {f}(t))", Absent.UNDEFINED),
}


class Expressions:
    def __init__(self, survey: Survey, scopes: Scopes) -> None:
        self._survey, self._scopes = survey, scopes
        # The globals of the compiled code.
        self.names = dict(NAMES)

    def constant(self, value: Any) -> str:
        self.names[name := self._scopes.new_name()] = value
        return name

    def truth(self, node: nodes.Node) -> str:
        """For a value of which only its truth matters."""
        if isinstance(node, nodes.And | nodes.Or):
            return f"({self.truth(node.left)} {node.operator} {self.truth(node.right)})"
        return self.value(node, Absent.NONE).text

    def text(self, node: nodes.Node) -> str:
        code = self.value(node)
        return code.text if code.kind in (str, Text) else f"str({code.text})"

    def value(self, node: nodes.Node, absent: Absent = Absent.UNDEFINED) -> Code:
        match node:
            case nodes.Const(value=value):
                return Code(repr(value) if type(value) is str else f"({value!r})", type(value))
            case nodes.Name():
                variable = self._scopes.find(node.name)
                is_messages = variable is self._scopes.given["messages"]
                return Code(
                    self._scopes.read(variable), Messages if is_messages else self._scopes.assigned.get(variable)
                )
            case nodes.Getattr() | nodes.Getitem():
                return self._lookup(node, absent)
            case nodes.Compare():
                return self._comparison(node)
            case nodes.Call():
                return self._call(node)
            case nodes.Filter():
                return self._filter(node)
            case nodes.Test():
                return self._test(node)
            case nodes.Not():
                return Code(f"(not {self.truth(node.node)})", bool)
            case nodes.And():
                return Code(f"({self.value(node.left).text} and {self.value(node.right).text})")
            case nodes.Or():
                return Code(f"({self.value(node.left, Absent.NONE).text} or {self.value(node.right).text})")
            case nodes.BinExpr():
                return self._arithmetic(node)
            case nodes.UnaryExpr():
                operand = self.value(node.node)
                return Code(f"({node.operator}{operand.text})", int if operand.kind is int else None)
            case nodes.CondExpr():
                one, other = self.value(node.expr1), self.value(node.expr2) if node.expr2 else Code("UNDEFINED")
                kind = one.kind if one.kind is other.kind else None
                return Code(f"({one.text} if {self.truth(node.test)} else {other.text})", kind)
            case nodes.Concat():
                return Code(f"''.join(({''.join(self.text(each) + ', ' for each in node.nodes)}))", str)
            case nodes.List():
                return Code(f"[{self._listed(node.items)}]", list)
            case nodes.Tuple():
                return Code(f"({self._listed(node.items)})")
            case nodes.Dict():
                items = (f"{self.value(pair.key).text}: {self.value(pair.value).text}" for pair in node.items)
                return Code(f"{{{', '.join(items)}}}", dict)
        raise Unsupported(type(node).__name__)

    def slot(self, namespace: str, attribute: str) -> str:
        position = self._survey.namespaces[namespace].index(attribute)
        return f"{self._scopes.read(self._scopes.find(namespace))}[{position}]"

    def _listed(self, items: list[nodes.Expr]) -> str:
        return "".join(self.value(each).text + ", " for each in items)

    def _arguments(self, node: nodes.Call | nodes.Filter | nodes.Test) -> str:
        text = self._listed(node.args)
        if node.dyn_args:
            text += f"*{self.value(node.dyn_args).text}, "
        if node.kwargs:
            text += f"**{{{', '.join(f'{each.key!r}: {self.value(each.value).text}' for each in node.kwargs)}}}, "
        return text + (f"**{self.value(node.dyn_kwargs).text}" if node.dyn_kwargs else "")

    def _lookup(self, node: nodes.Getattr | nodes.Getitem, absent: Absent) -> Code:
        key = key_of(node)
        if key is not None and isinstance(node.node, nodes.Name):
            if node.node.name in self._survey.namespaces:
                return Code(self.slot(node.node.name, key))
            if place := self._scopes.find(node.node.name).attributes.get(key):
                return Code(self._scopes.read(place), self._scopes.assigned.get(place))
        owner, kind = self.value(node.node, Absent.ERROR)
        if key is None:
            return self._element(owner, kind is Messages, node.arg, absent)  # type: ignore[union-attr]
        usual = "attribute" if isinstance(node, nodes.Getattr) else "item"
        if key in DICT_ATTRIBUTES:
            return Code(f"{usual}({owner}, {key!r})")
        if kind is dict:
            return Code(owner + absent.value.format(repr(key)))
        held, test = _held(owner)
        return Code(f"({held}{absent.value.format(repr(key))} if type({test}) is dict else {usual}({held}, {key!r}))")

    def _element(self, owner: str, is_messages: bool, index: nodes.Expr, absent: Absent) -> Code:
        if isinstance(index, nodes.Slice):
            bounds = (self.value(each).text if each else "" for each in (index.start, index.stop, index.step))
            return Code(f"{owner}[{':'.join(bounds)}]", Messages if is_messages else None)
        at = self.value(index)
        if at.kind is int and absent is Absent.ERROR:
            return Code(f"{owner}[{at.text}]", dict if is_messages else None)
        return Code(f"item({owner}, {at.text})")

    def _comparison(self, node: nodes.Compare) -> Code:
        first = node.ops[0]
        is_with_text = first.op in ("eq", "ne") and is_text(first.expr)
        left = self.value(node.expr, Absent.NONE if is_with_text else Absent.UNDEFINED).text
        return Code(f"({left}{''.join(f' {operators[each.op]} {self.value(each.expr).text}' for each in node.ops)})")

    def _arithmetic(self, node: nodes.BinExpr) -> Code:
        match node:
            case nodes.Add(left=nodes.Add() as inner, right=last) if is_text(inner.right) and is_text(last):
                # Two fixed texts as one, which spares a copy of all before them.
                return self._arithmetic(nodes.Add(inner.left, nodes.Const(inner.right.as_const() + last.as_const())))
        is_sum = isinstance(node, nodes.Add | nodes.Sub)
        left, right = (
            self.value(each, Absent.ERROR if is_sum else Absent.UNDEFINED) for each in (node.left, node.right)
        )
        kind: Kind = None
        if is_sum and left.kind is right.kind and left.kind in (int, str):
            kind = left.kind
        elif isinstance(node, nodes.Add) and {left.kind, right.kind} & {str, Text}:
            kind = Text
        return Code(f"({left.text} {node.operator} {right.text})", kind)

    def _call(self, node: nodes.Call) -> Code:
        function = node.node
        if isinstance(function, nodes.Name) and function.name in self._survey.macros:
            if is_spread(node):
                raise Unsupported("a macro with unpacked arguments")
            named = "".join(f"{self._scopes.keyword(each.key)}={self.value(each.value).text}, " for each in node.kwargs)
            return Code(f"{self.value(function).text}({self._listed(node.args)}{named})", str)
        arguments = self._arguments(node)
        if self._survey.is_global(function, "range"):
            return Code(f"(t if len(t := range({arguments})) <= MAX_RANGE else give_up())", range)
        if self._survey.is_global(function, "dict") and not node.dyn_kwargs:
            return Code(f"dict({arguments})", dict)
        if self._survey.is_global(function, "raise_exception", "dict", "namespace"):
            return Code(f"call({self.constant(SANDBOX.globals[function.name])}, {arguments})")  # type: ignore[attr-defined]
        if isinstance(function, nodes.Getattr) and function.attr in METHODS and not self._is_bare(function.node):
            held, test = _held(self.value(function.node, Absent.ERROR).text)
            owner = f"({held} if type({test}) is {METHODS[function.attr]} else Methods({held}))"
            return Code(f"{owner}.{function.attr}({arguments})")
        return Code(f"call({self.value(function).text}, {arguments})")

    def _is_bare(self, node: nodes.Node) -> bool:
        """Whether this is a namespace with no object to stand for it."""
        return isinstance(node, nodes.Name) and node.name in self._survey.namespaces

    def _filter(self, node: nodes.Filter) -> Code:
        if node.node is None:
            raise Unsupported("a filtered block")
        operand, function = self.value(node.node).text, SANDBOX.filters.get(node.name)
        if node.name == "tojson" and not is_spread(node):
            named = [each for each in node.kwargs if each != nodes.Keyword("ensure_ascii", nodes.Const(False))]
            if node.args or named:
                return Code(f"json({operand}, {self._arguments(node)})", str)
            return Code(f"json({operand})", str)
        if not node.kwargs and not is_spread(node):
            if not node.args and (code := FILTERS.get(node.name)):
                return Code(code.text.format(x=operand, f=self.constant(function)), code.kind)
            if node.name == "default" and len(node.args) == 1 and _is_literal(node.args[0]):
                return Code(f"({self.value(node.args[0]).text} if type(t := {operand}) is Undefined else t)")
            if node.name == "replace" and len(node.args) == 2 and all(map(is_text, node.args)):
                return Code(f"str({operand}).replace({self._listed(node.args)})", Text)
            if node.name == "join" and len(node.args) == 1 and is_text(node.args[0]):
                return Code(f"{self.text(node.args[0])}.join(map(str, {operand}))", str)
        return self._applied(function, operand, node)

    def _test(self, node: nodes.Test) -> Code:
        function = SANDBOX.tests.get(node.name)
        if node.name in TESTS and not (node.args or node.kwargs or is_spread(node)):
            text, absent = TESTS[node.name]
            return Code(text.format(x=self.value(node.node, absent).text, f=self.constant(function)), bool)
        return self._applied(function, self.value(node.node).text, node)

    def _applied(self, function: Any, operand: str, node: nodes.Filter | nodes.Test) -> Code:
        if function is None:
            return Code("give_up()")
        wanted = getattr(function, "jinja_pass_arg", None)
        first = f"{wanted.name}, " if wanted else ""
        return Code(f"{self.constant(function)}({first}{operand}, {self._arguments(node)})")


def _held(operand: str) -> tuple[str, str]:
    """How a guard names its operand after the test, and in it."""
    return (operand, operand) if operand.isidentifier() else ("t", f"t := {operand}")


def _is_literal(node: nodes.Node) -> bool:
    """Whether it cannot fail, so that it need only be evaluated where it is used."""
    return isinstance(node, nodes.Const) or (isinstance(node, nodes.List | nodes.Dict) and not node.items)
