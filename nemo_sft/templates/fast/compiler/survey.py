"""What must be known of a whole template before any of it is compiled."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from jinja2 import nodes

# Jinja adds these to a call, and takes them out again.
JINJAS_KEYWORDS = {"_loop_vars", "_block_vars"}
_SPECIAL_NAMES = {"caller", "varargs", "kwargs", "self"}
_LAZY_FILTERS = {"map", "select", "reject", "selectattr", "rejectattr", "unique", "reverse", "batch", "slice", "items"}


class Unsupported(Exception):
    """This is left to Jinja."""


class Survey:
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
