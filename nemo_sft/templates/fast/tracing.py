"""What a template looks for in the messages' text, found by watching it render stand-ins.

If all that it does with a field is copy it, trim it and search it for fixed strings, then every row of the same shape
that holds none of those strings is rendered alike. Any operation not known to be of that kind voids the finding.
"""

import operator
import re
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from itertools import pairwise
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Macro
from jinja2.visitor import NodeTransformer

from nemo_sft.templates.rendering import Sandbox

# No row's text is traced. A variable that holds this is taken for a field, which can only void the finding.
_PREFIX = "61384059274093857201"
# Escaping or a change of case would show in the output.
_STAND_IN = _PREFIX + "{:04d}\\\"'&éÉ0"
_FIELD = re.compile(rf"({_PREFIX}\S{{11}})")
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "gt": operator.gt},
    **{"lteq": operator.le, "gteq": operator.ge, "in": lambda a, b: a in b, "notin": lambda a, b: a not in b},
}
_BLIND = {"string", "none", "defined", "undefined", "mapping", "iterable", "sequence", "number", "boolean", "true"}
_BLIND |= {"false", "default", "d", "safe"}
_BLIND_ON_CONTAINERS = {"length", "count", "first", "last", "list", "reverse", "items", "map", "get", "keys", "values"}
_BLIND_ON_CONTAINERS |= {"select", "reject", "selectattr", "rejectattr"}
_TRIMS = {"trim", "strip", "lstrip", "rstrip"}
# With the most arguments that each may have: more would be positions in the text.
_SEARCHES = {"startswith": 1, "endswith": 1, "split": 2, "rsplit": 2, "replace": 3}


def stand_in(number: int) -> str:
    return _STAND_IN.format(number)


def _holds_field(value: Any) -> bool:
    if isinstance(value, str):
        return _PREFIX in value
    if isinstance(value, Mapping):
        return _holds_field([*value, *value.values()])
    if isinstance(value, list | tuple):
        return any(map(_holds_field, value))
    return not isinstance(value, int | float | jinja2.Undefined | None)


class _Unknown(Exception):
    """The template does something whose result may depend on a field in another way."""


class _Watch(NodeTransformer):
    """Routes through the tracer what Jinja would compile to bare Python operations."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        names = nodes.Const(tuple(operand.op for operand in node.ops))
        return nodes.Filter(node.expr, "_compare", [names, *(operand.expr for operand in node.ops)], [], None, None)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        node.node = self._through("_opened", node.node)
        if not isinstance(node.arg, nodes.Slice):
            node.arg = self._through("_fixed", node.arg)
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = self._through("_opened", node.iter)
        return node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = self._through("_fixed", node.key)
        return node

    def visit_Mod(self, node: nodes.Mod) -> nodes.Node:
        self.generic_visit(node)
        node.left, node.right = self._through("_fixed", node.left), self._through("_fixed", node.right)
        return node

    @staticmethod
    def _through(name: str, node: Any) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None)


class Tracer:
    def __init__(self, source: str) -> None:
        self._in_use = threading.Lock()
        self._sought: set[str] = set()
        environment = Sandbox()
        for table in (environment.filters, environment.tests):
            table.update({name: self._watched(name, function) for name, function in table.items()})
        environment.filters.update(_compare=self._compare, _opened=self._opened, _fixed=self._fixed)
        call = environment.call

        def watched_call(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = [*args, *(value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars"))]
            if hasattr(function, "__self__"):
                self._check(function.__name__, function.__self__, given)
            elif hasattr(function, "__code__"):
                self._fixed(given)
            elif not isinstance(function, Macro):  # `dict` and `namespace` make keys of what they are given by place.
                self._fixed(args)
            return call(context, function, *args, **kwargs)

        environment.call = watched_call  # type: ignore[method-assign]
        tree = _Watch().visit(environment.parse(source)).set_lineno(1).set_environment(environment)
        self._compiled = environment.from_string(tree)

    def trace(
        self, variables: Mapping[str, Any], messages: list[dict[str, Any]], expected: str, *, prompt: bool = False
    ) -> list[str] | None:
        """The strings sought in messages made of `stand_in`s; None if more is done, or the render is unexpected."""
        with self._in_use:
            self._sought = set()
            try:
                text = self._compiled.render(
                    {"tools": None, **variables}, messages=messages, add_generation_prompt=prompt
                )
            except Exception:  # `_Unknown`, or anything that the template raises.
                return None
            return sorted(self._sought) if text == expected else None

    def _watched(self, name: str, function: Any) -> Any:
        skipped = int(hasattr(function, "jinja_pass_arg"))

        @wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            subject, *others = args[skipped:]
            # `map(attribute="content.0")` and the like reach into a field by a path.
            if name in _BLIND_ON_CONTAINERS and re.search(r"\d", repr([others, kwargs])):
                raise _Unknown
            self._check(name, subject, [*others, *kwargs.values()])
            return function(*args, **kwargs)

        return watched

    def _check(self, name: str, subject: Any, arguments: list[Any]) -> None:
        if name in _BLIND:
            return
        self._fixed(arguments)
        if not _holds_field(subject):
            return
        if name in ("eq", "equalto", "==", "ne", "!="):
            self._compare(subject, ("eq",), *arguments)
        elif not isinstance(subject, str):
            if name not in _BLIND_ON_CONTAINERS:
                raise _Unknown
        elif name in _SEARCHES and 0 < len(arguments) <= _SEARCHES[name]:
            self._seek(subject, arguments[0])
        elif name not in _TRIMS or any(characters and characters.strip() for characters in arguments):
            raise _Unknown

    def _seek(self, text: str, sought: Any) -> None:
        """A row that lacks `sought` in its fields must have it wherever the stand-ins do, and nowhere else."""
        if not isinstance(sought, str):
            raise _Unknown
        word, pieces = sought.strip() or sought, _FIELD.split(text.strip())
        between = pieces[::2]
        if any(word in field for field in pieces[1::2]) or _PREFIX in "".join(between) or "" in between[1:-1]:
            raise _Unknown
        # It could begin beside a field and end within it, or the reverse. No field has whitespace at its edge.
        if word.strip() and any(
            (before and before[-1] in word[:-1]) or (after and after[0] in word[1:])
            for before, after in pairwise(between)
        ):
            raise _Unknown
        self._sought.add(word)

    def _compare(self, left: Any, names: tuple[str, ...], *others: Any) -> Any:
        for name, right in zip(names, others, strict=True):
            if name in ("in", "notin"):
                self._fixed(left)
                if isinstance(right, str) and _holds_field(right):
                    self._seek(right, left)
                else:
                    self._fixed(list(right) if isinstance(right, Mapping) else right)
            elif _holds_field(left) or _holds_field(right):
                field, fixed = (left, right) if _holds_field(left) else (right, left)
                if name not in ("eq", "ne") or _holds_field(fixed) or (fixed and not isinstance(fixed, str)):
                    raise _Unknown
                if fixed and fixed.strip():
                    self._seek(field, fixed)
            if not _COMPARISONS[name](left, right):
                return False
            left = right
        return True

    def _opened(self, value: Any) -> Any:
        return self._fixed(value) if isinstance(value, str) else value

    @staticmethod
    def _fixed(value: Any) -> Any:
        if _holds_field(value):
            raise _Unknown
        return value


tracer_of = lru_cache(maxsize=256)(Tracer)
