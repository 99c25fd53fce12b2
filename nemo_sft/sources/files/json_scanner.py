"""Stepping through JSON text of any size."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from nemo_sft.core.errors import SFTDataError
from nemo_sft.formats.values import MAX_ROW_SIZE, too_deep, too_large
from nemo_sft.sources.files.json_layouts import AS_RECORDS

_READ_SIZE = 1 << 18
# A value that stops this near the end of the buffer may only have been cut off by it.
_MARGIN = 32
_SPACE = re.compile("\n*[ \t\n\ufeff\x1a]*")
_DECODER = json.JSONDecoder()


class Scanner:
    """Holds one value at a time."""

    def __init__(self, content: IO[str], name: str) -> None:
        self._content, self.name = content, name
        self._text, self._position = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def expect(self, character: str) -> None:
        if not self.accept(character):
            found = repr(self.peek()) if self.peek() else "the end of the file"
            raise self.broken(f"This is not valid JSON: expected {character!r}, found {found}.")

    def value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut_off = error.pos + _MARGIN > len(self._text) or error.msg.startswith("Unterminated string")
                if cut_off and self._read_more():
                    continue
                near = self._text[max(error.pos - 20, 0) : error.pos + 20]
                self._advance(error.pos)
                cause = error.msg.removesuffix(" at")
                raise self.broken(f"This is not valid JSON: {cause} near {near!r}.") from None
            except RecursionError:
                raise self.broken(str(too_deep("The row"))) from None
            except ValueError as error:
                raise self.broken(f"This cannot be read as JSON: {error}.") from None
            if end + _MARGIN <= len(self._text) or not self._read_more():
                text = self._text[self._position : end]
                self._advance(end)
                return value, text

    def members(self, closer: str) -> Iterator[None]:
        """Stops before each member of the array or object that has just been opened."""
        while not self.accept(closer):
            yield
            if not self.accept(","):
                self.expect(closer)
                return

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        if held > MAX_ROW_SIZE:
            raise self.broken(f"{too_large()} {AS_RECORDS}")
        # Doubling keeps the time spent on a long value linear.
        more = self._content.read(min(max(held, _READ_SIZE), MAX_ROW_SIZE + 1 - held))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def broken(self, detail: str) -> SFTDataError:
        """Never a RowError: what follows cannot be told apart into rows, so it cannot be dropped and counted."""
        return SFTDataError(f"{self.name}, line {self.line}: {detail}")
