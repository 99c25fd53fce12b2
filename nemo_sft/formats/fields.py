"""A row's columns as a reader sees them, after the options `columns` and `ignore`, and which of them go unused."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.values import (
    Struct,
    copy_json,
    describe,
    fold_keys,
    fold_name,
    has_value,
    outline,
    parsed_if_possible,
    require_answer,
    require_text,
)
from nemo_sft.images.marks import mark_of
from nemo_sft.images.reading import Source

# The keys and indices that a dotted path such as "turns.0.text" leads through.
KeyPath = tuple[Any, ...]
_BRACKETS = re.compile(r"\[(-?\d+)\]")
_INDEX = re.compile(r"-?\d{1,9}")
# The settings that leave the use of tools to the model, as a chat template does.
_FREE_CHOICE = {
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "toolchoice": {"auto": {}},
    "functioncallingconfig": {"mode": "AUTO"},
}
_NO_KEYS = frozenset[str]()
CHOICE_COLUMNS = ("choices", "options")


class Fields:
    """The columns of a row that are neither null nor ignored, under folded names.

    A reader asks for a column by our name for it, such as "question", which `bind` may have tied to the row's "query".
    `take`, `text` and `answer` count the column as used, and `peek` does not.
    """

    # The images of the parts that have been read, which `add_image` numbers.
    images: tuple[Source, ...] = ()

    def __init__(self, row: Mapping[Any, Any], options: Options) -> None:
        self.row, self.options = row, options
        # A reader that meets the marks of a narrower format than was detected puts its name here.
        self.format = ""
        self._ignored = _folded(options.ignore) if options.ignore else ()
        # The keys of messages, and of their parts, that are to be passed over.
        self.ignored_keys = _message_keys(row, self._ignored) if self._ignored else _NO_KEYS
        self._bound: Mapping[str, str] = {}
        self.taken: set[str] = set()
        self._left: dict[str, Any] = {}
        visible = _without(row, self._ignored) if self._ignored else row
        if options.columns:
            visible = self._with_columns(visible, options.columns)
        self.values = fold_keys(visible)
        self.visible = visible
        # The names of the null columns; and of the null or empty ones that the row was read without.
        self.nulls: tuple[str, ...] = ()
        self.blanks: tuple[str, ...] = ()
        if len(self.values) < len(visible):
            self.nulls = tuple(name for name in map(fold_name, visible) if name not in self.values)

    def _with_columns(self, visible: Mapping[Any, Any], columns: Mapping[str, str]) -> dict[Any, Any]:
        """The visible columns, with those that the option `columns` names under our names."""
        mapped = {}
        entered: dict[Any, list[KeyPath]] = {}
        for ours, theirs in columns.items():
            if (found := follow_path(self.row, theirs)) is None:
                raise RowError(
                    f"The column {theirs!r}, which `columns` names for {ours!r}, is missing. "
                    f"The row is {outline(self.row)}.",
                    "missing_column",
                )
            path, mapped[ours] = found
            entered.setdefault(path[0], []).append(path[1:])
        others = {}
        for key, value in visible.items():
            if key in entered:
                self._leave(_siblings(value, entered[key], key))
            elif fold_name(key) in columns:
                self._leave([(str(key), value)])
            else:
                others[key] = value
        return others | mapped

    def bind(self, names: Mapping[str, str]) -> None:
        """Tie our names to the row's columns, as in `{"question": "query"}`."""
        self._bound = {**self._bound, **names} if self._bound else names

    def column(self, name: str) -> str:
        """The folded name of the column that one of our names is tied to."""
        return self._bound.get(name, name)

    def spelling(self, name: str) -> str:
        """A column's name as the user wrote it, for an error message."""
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
        """The first of `names` that the row has."""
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
        """Take a column as a reply's text. Unlike `text`, this accepts a whole number."""
        if isinstance(self.peek(name), str):
            return self.text(name)
        value = self.take(name)
        if choices := self.first(CHOICE_COLUMNS):
            raise RowError(
                f"{self.spelling(name)!r} is {describe(value)}, which may be a place in {self.spelling(choices)!r}. "
                "Write the question with its choices, and the answer as text, with `transform`.",
                "wrong_type",
            )
        return require_answer(value, repr(self.spelling(name)))

    def do_without(self, *names: str) -> None:
        """Record that the row is read without these null or empty columns, which the user is warned of."""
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
        """Take a column that must be a string. A column that the row lacks gives an empty string."""
        value = self.take(name, "")
        return value if type(value) is str and value.isascii() else require_text(value, repr(self.spelling(name)))

    def add_image(self, source: Source) -> str:
        """The mark that stands for this image in a message's text."""
        self.images += (source,)
        return mark_of(len(self.images) - 1)

    def unwrap(self, name: str, wrapper: Mapping[Any, Any], wanted: Collection[str]) -> None:
        """Treat the `wanted` keys of a column's object, such as a request's "tools", as columns of the row."""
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
        """Record unread keys of an object inside a column, as "messages.KEY". `names` are folded."""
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
        """Each column or inner key that has a value and was not taken, under the user's name for it."""
        left = self._left
        for name, value in self.values.items():
            if name not in self.taken and has_value(value):
                left[self._spelling(name)] = value
        return left or None


def _as_json(value: Any, what: str) -> Any:
    return copy_json(parsed_if_possible(value), what)


def _message_keys(row: Mapping[Any, Any], ignored: Collection[str]) -> frozenset[str]:
    """The ignored names that apply to keys of messages: "weight" and "messages.weight" both give "weight"."""

    def is_list(path: str) -> bool:
        return (found := follow_path(row, path)) is not None and isinstance(parsed_if_possible(found[1]), list)

    names = (name.rpartition(".") for name in ignored)
    return frozenset(key for column, _, key in names if column in ("", "messages") or is_list(column))


@lru_cache(maxsize=16)
def _folded(names: Sequence[str]) -> Collection[str]:
    return frozenset(map(fold_name, names))


# Dotted paths


def follow_path(value: Any, path: str) -> tuple[KeyPath, Any] | None:
    """The keys along a dotted path and the value at its end, or None. A key that has a dot in it wins over a path."""
    if value is None:
        return (), None
    value = parsed_if_possible(value)
    steps = path.split(".")
    for count in range(len(steps), 0, -1):
        if (key := _key_at(value, ".".join(steps[:count]))) is not None:
            if count == len(steps):
                return (key,), value[key]
            if below := follow_path(value[key], ".".join(steps[count:])):
                return (key, *below[0]), below[1]
    return follow_path(value, _BRACKETS.sub(r".\1", path)) if _BRACKETS.search(path) else None


def _key_at(value: Any, step: str) -> Any:
    if isinstance(value, Mapping):
        keys = [step] if step in value else [key for key in value if fold_name(key) == fold_name(step)]
        return keys[0] if len(keys) == 1 else None
    if isinstance(value, list | tuple) and _INDEX.fullmatch(step) and -len(value) <= int(step) < len(value):
        return int(step) % len(value)
    return None


def _siblings(value: Any, paths: Collection[KeyPath], prefix: str) -> Iterator[tuple[str, Any]]:
    """The dotted name and the value of everything inside `value` that is on none of the paths."""
    if () in paths:
        return
    value = parsed_if_possible(value)
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if below := [path[1:] for path in paths if path[0] == key]:
            yield from _siblings(item, below, f"{prefix}.{key}")
        else:
            yield f"{prefix}.{key}", item


def _without(mapping: Mapping[Any, Any], names: Collection[str]) -> dict[Any, Any]:
    """A copy of a mapping without the folded keys and dotted paths in `names`."""
    kept = Struct() if isinstance(mapping, Struct) else {}
    for key, value in mapping.items():
        if (name := fold_name(key)) not in names:
            below = [each.removeprefix(f"{name}.") for each in names if each.startswith(f"{name}.")]
            kept[key] = _without(value, below) if below and isinstance(value, Mapping) else value
    return kept
