"""A row's columns as a reader sees them, and the account of those that it leaves unused."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.paths import Path, follow, siblings, without
from nemo_sft.formats.shapes import outline
from nemo_sft.formats.values import (
    copy_json,
    describe,
    fold_keys,
    fold_name,
    has_value,
    parsed_if_possible,
    require_answer,
    require_text,
)

# The settings that leave the use of tools to the model, as a chat template does.
_FREE_CHOICE = {
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "toolchoice": {"auto": {}},
    "functioncallingconfig": {"mode": "AUTO"},
}

_NO_KEYS = frozenset[str]()


class Fields:
    """The columns that are neither null nor ignored, under lower-case names. One is used once it is taken."""

    def __init__(self, row: Mapping[Any, Any], options: Options) -> None:
        self.options = options
        # A reader that meets the marks of a narrower format than was detected puts its name here.
        self.format = ""
        self._ignored = _folded(options.ignore) if options.ignore else ()
        # The keys of messages, and of their parts, that are to be passed over.
        self.ignored_keys = _message_keys(row, self._ignored) if self._ignored else _NO_KEYS
        self._bound: Mapping[str, str] = {}
        self.taken: set[str] = set()
        self._left: dict[str, Any] = {}
        visible = without(row, self._ignored) if self._ignored else row
        if options.columns:
            visible = self._with_columns(row, visible, options.columns)
        self.values = fold_keys(visible)
        self.visible = visible
        self.nulls: tuple[str, ...] = ()
        self.blanks: tuple[str, ...] = ()
        if len(self.values) < len(visible):
            self.nulls = tuple(name for name in map(fold_name, visible) if name not in self.values)

    def _with_columns(
        self, row: Mapping[Any, Any], visible: Mapping[Any, Any], columns: Mapping[str, str]
    ) -> dict[Any, Any]:
        mapped = {}
        entered: dict[Any, list[Path]] = {}
        for ours, theirs in columns.items():
            if (found := follow(row, theirs)) is None:
                raise RowError(
                    f"The column {theirs!r}, which `columns` names for {ours!r}, is missing. "
                    f"The row is {outline(row)}.",
                    "missing_column",
                )
            path, mapped[ours] = found
            entered.setdefault(path[0], []).append(path[1:])
        others = {}
        for key, value in visible.items():
            if key in entered:
                self._leave(siblings(value, entered[key], key))
            elif fold_name(key) in columns:
                self._leave([(str(key), value)])
            else:
                others[key] = value
        return others | mapped

    def bind(self, names: Mapping[str, str]) -> None:
        """Let columns go by our names too."""
        self._bound = {**self._bound, **names} if self._bound else names

    def column(self, name: str) -> str:
        return self._bound.get(name, name)

    def spelling(self, name: str) -> str:
        """What the user calls a column."""
        return self._spelling(self.column(name))

    def _spelling(self, column: str) -> str:
        if self.options.columns and column in self.options.columns:
            return self.options.columns[column]
        if column in self.visible:
            return column
        return next((str(key) for key in self.visible if fold_name(key) == column), column)

    def __contains__(self, name: str) -> bool:
        return self._bound.get(name, name) in self.values

    def first(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self), None)

    def peek(self, name: str) -> Any:
        return self.values.get(self._bound.get(name, name))

    def take(self, name: str, default: Any = None) -> Any:
        column = self._bound.get(name, name)
        self.taken.add(column)
        return self.values.get(column, default)

    def is_taken(self, name: str) -> bool:
        return self._bound.get(name, name) in self.taken

    def answer(self, name: str) -> str:
        if isinstance(self.peek(name), str):
            return self.text(name)
        value = self.take(name)
        if choices := self.first(("choices", "options")):
            raise RowError(
                f"{self.spelling(name)!r} is {describe(value)}, which may be a place in {self.spelling(choices)!r}. "
                "Write the question with its choices, and the answer as text, with `transform`.",
                "wrong_type",
            )
        return require_answer(value, repr(self.spelling(name)))

    def do_without(self, *names: str) -> None:
        """Read on, on record, without columns that are null or empty."""
        self.blanks += tuple(map(self.spelling, names))
        self.nulls = tuple(name for name in self.nulls if name not in names)

    def null_error(self, name: str) -> RowError:
        column = self.spelling(name)
        return RowError(
            f"Missing or null: {column!r}, which a row of this format needs. Fill it in with `transform`. If the "
            f"other columns make a whole example, pass ignore=[{column!r}] to read every row without it.",
            "missing_column",
        )

    def text(self, name: str) -> str:
        value = self.take(name, "")
        return value if type(value) is str and value.isascii() else require_text(value, repr(self.spelling(name)))

    def unwrap(self, name: str, wrapper: Mapping[Any, Any], wanted: Collection[str]) -> None:
        """Put the `wanted` keys of a column's object in the column's place."""
        self.take(name)
        for key, value in wrapper.items():
            inner, path = fold_name(key), f"{self.spelling(name)}.{key}"
            if inner in wanted and has_value(value) and inner not in self and not self._ignores(path):
                self.values[path] = value
                self.bind({inner: path})
            elif inner in wanted and _as_json(value, path) == _as_json(self.peek(inner), path):
                continue
            elif inner not in _FREE_CHOICE or copy_json(value, path) != _FREE_CHOICE[inner]:
                self._leave([(path, value)])

    def leave(self, item: Mapping[Any, Any], names: Collection[str], within: str = "messages") -> None:
        """Note the keys of an object inside a column that go unread. `names` has them in lower case."""
        if names:
            left = (key for key in item if fold_name(key) in names and fold_name(key) not in self.ignored_keys)
            self._leave((f"{within}.{key}", item[key]) for key in left)

    def _leave(self, items: Iterable[tuple[str, Any]]) -> None:
        for name, value in items:
            if has_value(value) and not self._ignores(name):
                self._left.setdefault(name, value)

    def _ignores(self, path: str) -> bool:
        return any(f"{fold_name(path)}.".startswith(f"{name}.") for name in self._ignored)

    def unused(self) -> dict[str, Any] | None:
        left = self._left
        for name, value in self.values.items():
            if name not in self.taken and has_value(value):
                left[self._spelling(name)] = value
        return left or None


def _as_json(value: Any, what: str) -> Any:
    return copy_json(parsed_if_possible(value), what)


def _message_keys(row: Mapping[Any, Any], ignored: Collection[str]) -> frozenset[str]:
    """The names that stand alone, or after that of a column of messages."""

    def is_list(path: str) -> bool:
        return (found := follow(row, path)) is not None and isinstance(parsed_if_possible(found[1]), list)

    names = (name.rpartition(".") for name in ignored)
    return frozenset(key for column, _, key in names if column in ("", "messages") or is_list(column))


@lru_cache(maxsize=16)
def _folded(names: Sequence[str]) -> Collection[str]:
    return frozenset(map(fold_name, names))
