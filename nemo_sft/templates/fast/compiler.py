"""Jinja's own compiler, with what chat templates do most written inline for plain dictionaries and strings.

Each shortcut tests its operand's exact type, and leaves anything else to the sandbox.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, Macro
from jinja2.visitor import NodeTransformer

from nemo_sft.templates.rendering import Sandbox, check_namespace_name

# None of these changes its object or reaches into another, so the sandbox allows them all.
_PLAIN_METHODS = {
    **dict.fromkeys(("strip", "lstrip", "rstrip", "split", "startswith", "endswith", "replace", "lower"), "str"),
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}
_PLAIN_TESTS = {
    "string": "isinstance({}, str)",
    "defined": "(not isinstance({}, Undefined))",
    "undefined": "isinstance({}, Undefined)",
    "none": "isinstance({}, type(None))",
}
_LONGEST_REMEMBERED = 512
_PLACES: dict[str, Callable[[int, int], int]] = {
    "index0": lambda at, count: at,
    "index": lambda at, count: at + 1,
    "first": lambda at, count: at == 0,
    "last": lambda at, count: at == count - 1,
    "length": lambda at, count: count,
    "revindex0": lambda at, count: count - at - 1,
    "revindex": lambda at, count: count - at,
}


class _Namespace(jinja2.utils.Namespace):
    """Keeps its values as ordinary attributes. Their names are checked here and when the template is compiled."""

    __getattribute__ = object.__getattribute__
    __setitem__ = object.__setattr__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.__dict__ = dict(*args, **kwargs)
        for name in self.__dict__:
            check_namespace_name(name)

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class Unchecked(partial[str]):
    """A function of the package's own, which the sandbox need not examine at each call."""


class _Generator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._namespaces = {target.name for target in node.find_all(nodes.NSRef)}
        super().visit_Template(node, frame)

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:
        check_namespace_name(node.attr)
        super().visit_NSRef(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        self._look_up(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
            self._look_up(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method = node.node
        has_keywords = forward_caller or node.kwargs or node.dyn_args or node.dyn_kwargs
        if has_keywords or not isinstance(method, nodes.Getattr) or method.attr not in _PLAIN_METHODS:
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        owner = self.temporary_identifier()
        self.write(f"({owner}.{method.attr} if type({owner} := ")
        self.visit(method.node, frame)
        self.write(f") is {_PLAIN_METHODS[method.attr]} else environment.method(context, {owner}, {method.attr!r}))(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _PLAIN_TESTS or node.args or node.kwargs or node.dyn_args or node.dyn_kwargs:
            super().visit_Test(node, frame)
            return
        before, after = _PLAIN_TESTS[node.name].split("{}")
        self.write(before)
        self.visit(node.node, frame)
        self.write(after)

    def _look_up(self, subject: nodes.Expr, name: str, otherwise: str, frame: Frame) -> None:
        owner, key = self.temporary_identifier(), repr(name)
        usual = f"environment.{otherwise}({owner}, {key})"
        if isinstance(subject, nodes.Name) and subject.name in self._namespaces:
            kind, values, absent = "environment.namespace", f"{owner}.__dict__", usual
        else:
            kind, values, absent = "dict", owner, f"environment.absent({key})"
        quick = usual if hasattr(dict, name) else f"({values}[{key}] if {key} in {values} else {absent})"
        self.write(f"({quick} if type({owner} := ")
        self.visit(subject, frame)
        self.write(f") is {kind} else {usual})")


class QuickContext(Context):
    """For variables that list every name of the template, as `missing` where it has no value.

    What a template assigns, its compiled code keeps in variables of its own, and never looks up.
    """

    def __init__(self, environment: "QuickSandbox", variables: dict[str, Any]) -> None:
        self.environment, self.eval_ctx, self.parent = environment, environment.evaluation, variables
        self.vars, self.exported_vars = {}, set()
        self.resolve_or_missing = variables.__getitem__  # type: ignore[method-assign, assignment]


class QuickSandbox(Sandbox):
    code_generator_class = _Generator
    namespace = _Namespace

    def __init__(self) -> None:
        super().__init__()
        self.absent = lru_cache(None)(partial(self.undefined, None, {}))
        self.evaluation = nodes.EvalContext(self)
        self.globals["namespace"] = _Namespace
        self.filters["with places"] = _with_places

    def method(self, context: Context, owner: Any, name: str) -> Callable[..., Any]:
        return partial(self.call, context, self.getattr(owner, name))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) not in (Macro, Unchecked) and function is not _Namespace:
            return super().call(context, function, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        return function(*args, **kwargs)


class PlainLoops(NodeTransformer):
    """Turns `loop.index` and its kin into variables that the loop assigns, which spares it Jinja's loop object."""

    def __init__(self, unused_name: str) -> None:
        self._prefix = unused_name

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        body = nodes.Scope(node.body)
        uses = _uses_of_loop(body)
        places = [each for each in body.find_all(nodes.Getattr) if _is_place(each)]
        inner = (nodes.Scope(each.body) for each in body.find_all(nodes.For))
        if not uses or len(places) < uses or node.test or node.recursive or any(map(_uses_of_loop, inner)):
            return node
        self._prefix += "0"
        used = tuple(sorted({each.attr for each in places}))
        names = [nodes.Name(self._prefix + place, "store") for place in used]
        node.body = _PlaceNames(self._prefix).visit(body).body
        node.target = nodes.Tuple([nodes.Tuple(names, "store"), node.target], "store")
        node.iter = nodes.Filter(node.iter, "with places", [nodes.Const(used)], [], None, None)
        return node


class _PlaceNames(NodeTransformer):
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        return nodes.Name(self._prefix + node.attr, "load") if _is_place(node) else self.generic_visit(node)


def _uses_of_loop(node: nodes.Node) -> int:
    return sum(name.name == "loop" for name in node.find_all(nodes.Name))


def _is_place(node: nodes.Getattr) -> bool:
    return isinstance(node.node, nodes.Name) and node.node.name == "loop" and node.attr in _PLACES


def _with_places(items: Any, names: tuple[str, ...]) -> Any:
    items = items if type(items) is list else list(items)
    places = _places if len(items) < _LONGEST_REMEMBERED else _places.__wrapped__
    return zip(places(len(items), names), items)  # noqa: B905


@lru_cache(512)
def _places(count: int, names: tuple[str, ...]) -> list[tuple[int, ...]]:
    return [tuple(_PLACES[name](at, count) for name in names) for at in range(count)]
