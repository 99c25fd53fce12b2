"""Which Python variable each name of a template means, by Jinja's own analysis of its scopes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from jinja2 import idtracking

from nemo_sft.templates.fast.compiler.survey import Survey

# What is known of a value before it is computed: its exact type, or nothing.
Kind = type | None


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
