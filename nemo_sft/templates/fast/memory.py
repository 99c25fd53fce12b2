"""Text that a template has made of a value before, as it does of the tools in every render of a conversation."""

import json.encoder
import marshal
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jinja2

from nemo_sft.templates.rendering import to_json

_MOST_CHARACTERS = 1 << 23
# `json` sets its encoder up anew for each value, which takes longer than to write a small one. This one refuses what
# is not JSON by calling None, and a circle by overflowing the stack.
_json_pieces = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, None, json.encoder.encode_basestring, None, ": ", ", ", False, False, True
)


class Memory:
    def __init__(self) -> None:
        # What was made of one row's objects, by their ids. An entry holds its objects, so that no others take those.
        self.of_row: dict[Hashable, tuple[Any, Any]] = {}
        self._by_value: dict[Hashable, str] = {}
        self._characters = 0

    def json(self, value: Any, /, *args: Any, **kwargs: Any) -> str:
        if args or kwargs:
            return self._styled_json(value, args, kwargs)
        if (known := self.of_row.get(id(value))) is None:
            known = self.of_row[id(value)] = "".join(_json_pieces(value, 0)), value
        return known[0]

    def _styled_json(self, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        found = self.recall(("json", *kwargs), value, *args, *kwargs.values())
        if isinstance(found, str):
            return found
        found(text := to_json(value, *args, **kwargs))
        return text

    def recall(self, writer: Hashable, *values: Any) -> str | Callable[[str], None]:
        """The text that this writer made of these values; or else a function to hand it to, once it is written."""
        if known := self.of_row.get(by_identity := (writer, *map(id, values))):
            return known[0]
        try:
            # It tells 1 from True and from 1.0, and is never read back. Equal values may differ, which costs only time.
            contents = marshal.dumps([... if type(each) is jinja2.Undefined else each for each in values])
        except ValueError:  # Only plain data is remembered. A namespace, for one, has a state.
            return _forget
        if (text := self._by_value.get((writer, contents))) is None:
            return partial(self._keep, writer, contents, by_identity, values)
        self.of_row[by_identity] = text, values
        return text

    def _keep(self, writer: Hashable, contents: bytes, by_identity: Hashable, values: Any, text: str) -> None:
        self._characters += len(text) + len(contents)
        if self._characters > _MOST_CHARACTERS:
            self._by_value, self._characters = {}, 0
        self._by_value[writer, contents] = text
        self.of_row[by_identity] = text, values


def _forget(text: str) -> None:
    pass
