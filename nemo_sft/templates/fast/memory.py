"""Text that a template has made of a value before, as it does of the tools in every render of a conversation."""

import marshal
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jinja2
from jinja2.runtime import Macro

from nemo_sft.templates.rendering import to_json

_MOST_CHARACTERS = 1 << 23


class Memory:
    def __init__(self) -> None:
        # What was made of one row's objects, by their ids. An entry holds its objects, so that no others take those.
        self.of_row: dict[Hashable, tuple[Any, Any]] = {}
        self._by_value: dict[Hashable, str] = {}
        self._characters = 0

    def json(self, value: Any, *args: Any, **kwargs: Any) -> str:
        style = (*args, *kwargs.items()) if args or kwargs else ()
        if (known := self.of_row.get(key := ("json", id(value), style))) is None:
            # Only indented JSON is much slower to write than to recognise.
            text = kwargs.get("indent") and self._recall(style, value, partial(to_json, value, *args, **kwargs))
            known = self.of_row[key] = text or to_json(value, *args, **kwargs), value
        return known[0]

    def statement(self, source: str, number: int, macros: Sequence[Any], values: list[Any], caller: Macro) -> str:
        """The output of a statement that reads only these macros and values."""
        if macros and any(type(each) is not Macro for each in macros):
            return caller()
        values = [... if type(value) is jinja2.Undefined else value for value in values]
        if (known := self.of_row.get(key := (source, number, *map(id, values)))) is None:
            if (text := self._recall((source, number), values, caller)) is None:
                return caller()
            known = self.of_row[key] = text, values
        return known[0]

    def _recall(self, kind: Hashable, value: Any, write: Callable[[], str]) -> str | None:
        """None unless the value is plain data. A namespace, for one, has a state."""
        try:
            contents = marshal.dumps(value, 2)  # It tells 1 from True and from 1.0. It is never read back.
        except ValueError:
            return None
        if (text := self._by_value.get((kind, contents))) is None:
            text = write()
            self._characters += len(text) + len(contents)
            if self._characters > _MOST_CHARACTERS:
                self._by_value, self._characters = {}, 0
            self._by_value[kind, contents] = text
        return text
