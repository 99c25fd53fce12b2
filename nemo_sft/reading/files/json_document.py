"""JSON that is not one row a line: an array, an object that wraps one, SQuAD's nesting, or indented objects."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any

from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.reading.files.data_file import DataFile
from nemo_sft.reading.files.text import undecodable
from nemo_sft.reading.values import MAX_NESTING, MAX_ROW_SIZE, fold_keys, fold_name, too_deep, too_large, within_nesting

_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items")
_READ_SIZE = 1 << 18
# A value that stops this near the end of the buffer may only have been cut off by it.
_MARGIN = 32
_SPACE = re.compile("[ \t\n\ufeff\x1a]*")
_DECODER = json.JSONDecoder()


class _Scanner:
    """Steps through JSON text of any size, holding one value at a time."""

    def __init__(self, content: IO[str], name: str) -> None:
        self._content, self._name = content, name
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
            raise self._broken(f"This is not valid JSON: expected {character!r}, found {found}.")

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
                raise self._broken(f"This is not valid JSON: {cause} near {near!r}.") from None
            except RecursionError:
                raise self._broken(str(too_deep("The row"))) from None
            except ValueError as error:
                raise self._broken(f"This cannot be read as JSON: {error}.") from None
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
            raise self._broken(str(too_large()))
        # Doubling keeps the time spent on a long value linear.
        more = self._content.read(min(max(held, _READ_SIZE), MAX_ROW_SIZE + 1 - held))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _broken(self, detail: str) -> SFTDataError:
        """Never a RowError: what follows cannot be told apart into rows, so it cannot be dropped and counted."""
        return SFTDataError(f"{self._name}, line {self.line}: {detail}")


def document_rows(file: DataFile, content: IO[str], encoding: str) -> Iterator[tuple[int, Any, int]]:
    """Each row with its line and its size."""
    wrapped = _is_wrapped(file, encoding)
    scanner = _Scanner(content, file.name)
    while scanner.peek():
        if scanner.accept("["):
            yield from _elements(scanner)
        elif wrapped:
            scanner.expect("{")
            for _ in scanner.members("}"):
                if _enter_rows(scanner):
                    yield from _elements(scanner)
        else:
            yield from _rows(scanner)
            scanner.accept(",")


def _is_wrapped(file: DataFile, encoding: str) -> bool:
    """Whether the file's first object holds the rows, as in {"version": 1, "data": [...]}, or is itself a row."""
    with file.open(encoding) as (content, _):
        scanner = _Scanner(content, file.name)
        if not scanner.accept("{"):
            return False
        return any(_enter_rows(scanner) for _ in scanner.members("}")) and scanner.peek() in ("{", "]")


def _enter_rows(scanner: _Scanner) -> bool:
    """Step into an object's next member if it is the array of rows, else over it."""
    key, _ = scanner.value()
    scanner.expect(":")
    if fold_name(key) in _WRAPPERS and scanner.accept("["):
        return True
    scanner.value()
    return False


def _elements(scanner: _Scanner) -> Iterator[tuple[int, Any, int]]:
    for _ in scanner.members("]"):
        yield from _rows(scanner)


def _rows(scanner: _Scanner) -> Iterator[tuple[int, Any, int]]:
    scanner.peek()
    line = scanner.line
    value, text = scanner.value()
    error = undecodable(text)
    if text.count("[") + text.count("{") > MAX_NESTING:
        value = within_nesting(value)
    if not (isinstance(value, dict) and _is_article(value)):
        yield line, error or value, len(text)
        return
    try:
        questions = list(_questions(value))
    except RowError as malformed:
        yield line, malformed, len(text)
        return
    starts = [match.start() for match in re.finditer(r'(?<!\\)"question"\s*:', text, re.IGNORECASE)]
    if len(starts) != len(questions):
        starts = [0] * len(questions)
    previous = 0
    for question, start in zip(questions, starts, strict=True):
        line, previous = line + text.count("\n", previous, start), start
        yield line, error or question, len(text) // len(questions)


def _is_article(value: Mapping[str, Any]) -> bool:
    """Other formats have a `paragraphs` column too, but no `qas` in it."""
    for key, paragraphs in value.items():
        if fold_name(key) == "paragraphs" and isinstance(paragraphs, list):
            names = (name for paragraph in paragraphs if isinstance(paragraph, dict) for name in paragraph)
            return "qas" in map(fold_name, names) or (not paragraphs and len(value) <= 2)
    return False


def _questions(article: Mapping[str, Any]) -> Iterator[Any]:
    """One flat row for each question of a SQuAD article."""
    for item in fold_keys(article)["paragraphs"]:
        paragraph = fold_keys(item) if isinstance(item, dict) else {}
        if not isinstance(paragraph.get("qas"), list):
            yield RowError("A SQuAD paragraph needs a list of questions under 'qas'.", "missing_column")
            continue
        for question in paragraph["qas"]:
            if isinstance(question, dict):
                question = {"context": paragraph.get("context"), **fold_keys(question)}
                if question.get("is_impossible") is True:
                    question["answers"] = []
            yield question
