"""Finding the statements of a template that write out the tools, and all that each of them reads."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

import jinja2.meta
from jinja2 import nodes

# The last three would mean something else inside a call block.
_UNREMEMBERED = {"messages", "caller", "varargs", "kwargs"}


def wrap_tool_lists(tree: nodes.Template, environment: jinja2.Environment, function: str) -> None:
    """Puts each in a call block of `function`, which gets the statement's number, its macros and its other values."""
    definitions = list(tree.find_all(nodes.Macro))
    bound = Counter(each.name for each in definitions)
    bound.update(name.name for name in tree.find_all(nodes.Name) if name.ctx == "store")
    if bound.keys() & environment.globals.keys():  # Jinja lists no global among the names that are read.
        return
    macros = {each.name: each for each in definitions if bound[each.name] == 1}

    @cache
    def read_by(macro: str) -> set[str]:
        return _free_names(macros[macro], environment)

    for number, (block, at) in enumerate(list(_outermost(tree.body))):
        statement = block[at]
        mentioned = {name.name for name in statement.find_all(nodes.Name)}
        if "tools" not in mentioned or mentioned & _UNREMEMBERED:
            continue
        names = _free_names(statement, environment)
        while more := set[str]().union(*map(read_by, names & macros.keys())) - names:
            names |= more
        if not names & _UNREMEMBERED:
            lists = (sorted(names & macros.keys()), sorted(names - macros.keys()))
            given = [nodes.Const(number), *(nodes.List([nodes.Name(name, "load") for name in each]) for each in lists)]
            call = nodes.Call(nodes.Name(function, "load"), given, [], None, None)
            block[at] = nodes.CallBlock(call, [], [], [statement])


def _free_names(statement: nodes.Node, environment: jinja2.Environment) -> set[str]:
    return jinja2.meta.find_undeclared_variables(nodes.Template([statement], environment=environment))


def _outermost(block: list[nodes.Node]) -> Iterator[tuple[list[nodes.Node], int]]:
    """The loops and outputs in the template's own scope. Neither kind assigns a name that outlives it."""
    for at, node in enumerate(block):
        if isinstance(node, nodes.For | nodes.Output):
            yield block, at
        elif isinstance(node, nodes.If):
            for branch in (node.body, *(each.body for each in node.elif_), node.else_):
                yield from _outermost(branch)
