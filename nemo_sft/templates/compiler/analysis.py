"""What the compiler must know of a template: how it uses its names, and which Python variable each name means."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from jinja2 import idtracking, nodes

# Jinja adds these to a call, and takes them out again.
JINJAS_KEYWORDS = {"_loop_vars", "_block_vars"}
_SPECIAL_NAMES = {"caller", "varargs", "kwargs", "self"}
_LAZY_FILTERS = {"map", "select", "reject", "selectattr", "rejectattr", "unique", "reverse", "batch", "slice", "items"}
# What is known of a value before it is computed: its exact type, or nothing.
Kind = type | None


class Unsupported(Exception):
    """A construct or a value that is left to Jinja."""


class Survey:
    """How a whole template uses its names, found before any of it is compiled."""

    def __init__(self, tree: nodes.Template) -> None:
        # How often each macro is defined. Macros are only ever called by name, so they can be plain functions.
        self.macros: Counter[str] = Counter()
        # Every name that the template gives a value to.
        self.bound: set[str] = set()
        # The functions, macros among them, that are handed the tools.
        self.given_tools: set[str] = set()
        self._lazy_names: set[str] = set()
        uses: dict[str, list[tuple[nodes.Node, nodes.Node]]] = defaultdict(list)
        for parent, node in _family(tree):
            if isinstance(node, nodes.Name | nodes.NSRef):
                uses[node.name].append((parent, node))
                if isinstance(node, nodes.Name) and node.ctx != "load":
                    self.bound.add(node.name)
                    if isinstance(parent, nodes.Assign) and self.may_be_lazy(parent.node):
                        self._lazy_names.add(node.name)
            elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Name) and mentions_tools(node):
                self.given_tools.add(node.node.name)
            elif isinstance(node, nodes.Macro):
                self.macros[node.name] += 1
            elif isinstance(node, nodes.Keyword) and (node.key in JINJAS_KEYWORDS or not node.key.isascii()):
                raise Unsupported(node.key)
        self.bound.update(self.macros)
        # Jinja's code has the template's names in its own, where Python takes some different letters for the same.
        names = {*uses, *self.macros}
        if names & _SPECIAL_NAMES or "loop" in self.bound or not all(map(str.isascii, names)):
            raise Unsupported("a special name")
        if not all(isinstance(by, nodes.Call) and by.node is use for name in self.macros for by, use in uses[name]):
            raise Unsupported("a macro as a value")
        # The attributes of each namespace that is never handed on whole. Such a one can be a list of their values.
        self.namespaces: dict[str, list[str]] = {}
        for name in self.bound - self.macros.keys() if "namespace" not in self.bound else ():
            if attributes := _namespace_attributes(uses[name]):
                self.namespaces[name] = attributes

    def is_global(self, node: nodes.Node, *names: str) -> bool:
        return isinstance(node, nodes.Name) and node.name in names and node.name not in self.bound

    def may_be_lazy(self, node: nodes.Node) -> bool:
        """A guess at whether this is an iterator. A wrong one costs only time."""
        if isinstance(node, nodes.Name):
            return node.name in self._lazy_names
        return isinstance(node, nodes.Filter) and node.name in _LAZY_FILTERS


def key_of(node: nodes.Node) -> str | None:
    """The name in `a.name` or `a["name"]`."""
    if isinstance(node, nodes.Getitem):
        return node.arg.value if is_text(node.arg) else None  # type: ignore[attr-defined]
    return node.attr if isinstance(node, nodes.Getattr) else None


def mentions_tools(node: nodes.Node) -> bool:
    name = node.name if isinstance(node, nodes.Name) else key_of(node)
    return name == "tools" or any(map(mentions_tools, node.iter_child_nodes()))


def is_text(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Const) and type(node.value) is str


def is_spread(node: nodes.Call | nodes.Filter | nodes.Test) -> bool:
    return bool(node.dyn_args or node.dyn_kwargs)


def uses_of_loop(node: nodes.For) -> set[str | None]:
    """The attributes that a loop's body reads of its own `loop`, with None for any other use."""
    uses, pending = set(), [(node, child) for child in node.body]
    while pending:
        parent, child = pending.pop()
        if isinstance(child, nodes.Name) and child.name == "loop":
            uses.add(key_of(parent))
        children = child.iter_child_nodes(exclude=("body",) if isinstance(child, nodes.For) else None)
        pending += [(child, each) for each in children]  # type: ignore[misc]
    return uses


def _family(tree: nodes.Node) -> Iterator[tuple[nodes.Node, nodes.Node]]:
    parents = [tree]
    for parent in parents:
        for child in parent.iter_child_nodes():
            parents.append(child)
            yield parent, child


def _namespace_attributes(uses: list[tuple[nodes.Node, nodes.Node]]) -> list[str] | None:
    """None unless the name is only given new namespaces, and only their attributes are read and set."""
    attributes: list[str] = []
    for parent, use in uses:
        if isinstance(use, nodes.NSRef):
            attributes.append(use.attr)
        elif isinstance(parent, nodes.Assign) and parent.target is use and isinstance(call := parent.node, nodes.Call):
            if call.node != nodes.Name("namespace", "load") or call.args or is_spread(call):
                return None
            attributes += [each.key for each in call.kwargs]
        elif (key := key_of(parent)) is not None:
            attributes.append(key)
        else:
            return None
    return None if any(each.startswith("_") for each in attributes) else list(dict.fromkeys(attributes))


@dataclass(eq=False)
class Variable:
    code: str
    # How deep its scope is. The template's own is 0, and what the caller gives is above that.
    level: int
    name: str = ""
    # Whether it has its value before its scope's first statement.
    is_parameter: bool = True
    # Whether it can change while it stays the same object.
    has_state: bool = False
    # The variable whose value it has until it is assigned.
    source: "Variable | None" = None
    is_read_unassigned: bool = False
    # For a `loop` that has no object: what stands for each of its attributes.
    attributes: "dict[str, Variable]" = field(default_factory=dict)


class Scopes:
    """Which Python variable each name of a template means, by Jinja's own analysis of its scopes."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._numbers = count()
        self._keywords: dict[str, str] = {}
        self._variables: dict[str, Variable] = {}
        self._symbols: idtracking.Symbols | None = None
        self.level = -1
        # The names that the template takes from its caller.
        self.given: dict[str, Variable] = {}
        # The variables that are surely assigned by now. No scope can assign to one outside it, so loops change none.
        self.assigned: dict[Variable, Kind] = {}
        # Every read so far, in order.
        self.reads: list[Variable] = []

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def keyword(self, name: str) -> str:
        """What a macro's parameter is called, the same in every macro, since a call may name it."""
        return self._keywords.setdefault(name, self.new_name())

    def new_symbols(self) -> idtracking.Symbols:
        return idtracking.Symbols(self._symbols)

    @contextmanager
    def inside(self, symbols: idtracking.Symbols, *, is_macro: bool = False) -> Iterator[list[str]]:
        """Gives a list which, on leaving, holds the statements that must open the scope."""
        outer = self._symbols, self._variables, self.level, self.assigned
        # A macro sees the variables around it as they are when it is called.
        self.assigned = {} if is_macro else dict(self.assigned)
        self._symbols, self._variables, self.level = symbols, dict(self._variables), symbols.level
        own = []
        for name, reference in symbols.refs.items():
            action, source = symbols.loads[reference]
            is_parameter = action == idtracking.VAR_LOAD_PARAMETER
            code = self.keyword(name) if is_parameter and is_macro else self.new_name()
            variable = Variable(code, self.level, name, is_parameter, name in self._survey.namespaces)
            if action == idtracking.VAR_LOAD_ALIAS:
                variable.source = self._variables[source]
            # A macro or a namespace is never the caller's. It is undefined instead, so that any use raises.
            elif action == idtracking.VAR_LOAD_RESOLVE and not variable.has_state and name not in self._survey.macros:
                variable.source = self.from_caller(name)
            self._variables[reference] = variable if name in symbols.stores else variable.source or variable
            own.append(variable)
        opening: list[str] = []
        yield opening
        opening += [f"{v.code} = {v.source.code if v.source else 'UNDEFINED'}" for v in own if v.is_read_unassigned]
        self._symbols, self._variables, self.level, self.assigned = outer

    def from_caller(self, name: str) -> Variable:
        if name not in self.given:
            self.given[name] = Variable(self.new_name(), -1, name)
        return self.given[name]

    def find(self, name: str) -> Variable:
        return self._variables[self._symbols.ref(name)]  # type: ignore[union-attr]

    def read(self, variable: Variable) -> str:
        self.reads.append(variable)
        if not variable.is_parameter and variable not in self.assigned:
            variable.is_read_unassigned = True
            if variable.source:
                self.read(variable.source)
        return variable.code

    def assign(self, name: str, kind: Kind = None) -> str:
        self.assigned[variable := self.find(name)] = kind
        return variable.code

    def join(self, branches: list[dict[Variable, Kind]]) -> None:
        """Goes on with what holds after every one of these branches."""
        self.assigned = {
            variable: kind if all(each[variable] is kind for each in branches) else None
            for variable, kind in branches[0].items()
            if all(variable in each for each in branches)
        }
