"""JSON files of any size: JSON Lines, arrays, wrappers such as {"data": [...]}, SQuAD's articles and pandas' frames.

JSON Lines is cut into blocks without being parsed, so that workers do the parsing. The other layouts have to be parsed
here, a row at a time, to find where each row ends.

A wrapper's rows are under `data`, `rows`, `records`, `examples`, `instances` or `items`. A frame that pandas wrote by
`columns` or `index` can only be parsed whole, so the limit on one row bounds it.
"""

import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import IO, Any, NamedTuple

import orjson

from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.formats.values import (
    MAX_NESTING,
    MAX_ROW_SIZE,
    fold_keys,
    fold_name,
    parse_json,
    too_deep,
    too_large,
    within_nesting,
)
from nemo_sft.sources.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, NumberedRows, SizedRows
from nemo_sft.sources.files import DataFile, undecodable
from nemo_sft.sources.hints import ColumnHints
from nemo_sft.sources.splits import standard_name

LINE_SUFFIXES = (".jsonl", ".ndjson")
# How a file of one line starts if it holds many rows: an array, a wrapper, or one of pandas' layouts.
_MANY_ROWS = re.compile(r'\[|\{\s*"data"\s*:\s*\[|\{"(columns":\[|schema":\{"fields"|\d+":\{|[^"]*":\{"\d+":)')
_NONBLANK_LINE = re.compile(r"\S[^\r\n]*")
# White space, DOS's end of file, and the byte-order mark of a file that was appended to this one.
_BLANK = " \t\n\r\f\v\x1a\ufeff".encode()
# orjson sets aside over ten times a line's size, so a longer line goes to the standard parser.
_LONG_LINE = 1 << 20
# orjson reads an integer beyond 64 bits as a float, so rows that may hold one go to the standard parser.
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19

_READ_SIZE = 1 << 18
# A value that stops this near the end of the buffer may only have been cut off by it.
_MARGIN = 32
_SPACE = re.compile("\n*[ \t\n\ufeff\x1a]*")
_DECODER = json.JSONDecoder()
_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items")
# An object whose list is longer than this is taken for a wrapper without a look at what follows the list.
_LOOK_AHEAD = 4 << 20
_ROW_NUMBER = re.compile(r"-?\d+")
_AS_RECORDS = 'If pandas wrote it, write it again with to_json(orient="records").'


def is_json_lines(head: str, suffix: str, hints: ColumnHints) -> bool:
    """Whether a file that starts with `head` has a row on each line. One broken line must not change the answer.

    The extension is only a hint, since JSON and JSON Lines are often saved under each other's.
    """
    matches = _NONBLANK_LINE.finditer(head)
    first, second = (match[0].rstrip() if (match := next(matches, None)) else "" for _ in range(2))
    if re.search(r'(?<!\\)"qas"\s*:', first):
        return False
    if not second:
        return suffix in LINE_SUFFIXES and not _MANY_ROWS.match(first)
    if re.match(r"\[\s*\{", first) and (_is_conversation(first, hints) or _is_conversation(second, hints)):
        return True
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        if first.startswith("[") or first.endswith(("[", "},")):
            return False
        if not first.startswith("{") and suffix in LINE_SUFFIXES:
            return True
        return second.startswith("{") and (second.endswith("}") or suffix in LINE_SUFFIXES)
    return not (first.startswith("[") and second.startswith("["))


def _is_conversation(line: str, hints: ColumnHints) -> bool:
    try:
        return hints.is_message(json.loads(line)[0])
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def line_blocks(file: DataFile, head: bytes, encoding: str, scale: int) -> Iterator[Block]:
    """The blocks of JSON Lines. A worker reads plain UTF-8 from a local file itself; other blocks carry their bytes."""
    line_size = len(head) / max(head.count(b"\n"), 1)
    # Lines too short to be rows are blank, and say nothing of the rows' size.
    size = scale * (BLOCK_BYTES if line_size < 3 else min(BLOCK_BYTES, int(BLOCK_ROWS * line_size) + 1))
    is_plain = encoding in ("utf-8", "utf-8-sig") and not file.compression and (b"\n" in head or b"\r" not in head)
    in_place = is_plain and file.is_local
    line, start = 1, 0
    with file.open(None if is_plain else encoding) as (content, raw):
        while data := _read_whole_lines(content, size):
            are_rows = [bool(each.lstrip(_BLANK)) for each in io.BytesIO(data)]
            read = partial(_read_range, file, start, len(data), line) if in_place else partial(_parse_lines, data, line)
            stored = partial(_stored_lines, file, start, len(data), line) if in_place else None
            yield Block(raw.tell() - start, sum(are_rows), read, stored)
            line, start = line + len(are_rows), raw.tell()


def _read_whole_lines(content: IO[Any], size: int) -> bytes:
    data = content.read(size) + (rest := content.readline(MAX_ROW_SIZE + 1))
    # Enough of an oversized line has been kept to refuse it.
    while len(rest) > MAX_ROW_SIZE and rest[-1:] not in ("\n", b"\n"):
        rest = content.readline(MAX_ROW_SIZE + 1)
    return data if isinstance(data, bytes) else data.encode(errors="surrogateescape")


def _stored_lines(file: DataFile, start: int, size: int, first_line: int) -> tuple[bytes, int]:
    data = file.bytes_at(start, size)
    file.require_unchanged()
    return data, first_line


def _read_range(file: DataFile, start: int, size: int, first_line: int) -> NumberedRows:
    return _parse_lines(*_stored_lines(file, start, size, first_line))


def _parse_lines(data: bytes, first_line: int) -> NumberedRows:
    check_numbers = _may_hold_long_number(data)
    for number, line in enumerate(io.BytesIO(data), first_line):
        if not line.lstrip(_BLANK):
            continue
        if len(line) > _LONG_LINE or (check_numbers and _LONG_NUMBER in line.translate(_DIGITS_AS_ZERO)):
            row = _parse_exactly(line)
        else:
            try:
                row = orjson.loads(line)
            except orjson.JSONDecodeError:
                row = _parse_exactly(line)
        yield number, row


def _may_hold_long_number(data: bytes) -> bool:
    """A quick test on every sixth byte: a number of 19 digits covers three of those in a row."""
    sample = data[::6].translate(_DIGITS_AS_ZERO)
    at = sample.find(b"000")
    while at >= 0 and not data[6 * at : 6 * at + 13].isdigit():
        at = sample.find(b"000", at + 1)
    return at >= 0


def _parse_exactly(line: bytes) -> Any:
    """A line through the standard parser, which is slower than orjson but reads any number. Or its RowError."""
    content = memoryview(line)[: len(line) - line.endswith(b"\n")]
    if len(content) > MAX_ROW_SIZE:
        return too_large()
    text = str(content, "utf-8-sig", "surrogateescape").rstrip("\r\x1a")
    try:
        return undecodable(text) or parse_json(text, "The line")
    except RowError as error:
        return error


class _Scanner:
    """Steps through JSON text, holding one value at a time."""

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
            raise self.broken(f"{too_large()} {_AS_RECORDS}")
        # Doubling keeps the time spent on a long value linear.
        more = self._content.read(min(max(held, _READ_SIZE), MAX_ROW_SIZE + 1 - held))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def broken(self, detail: str) -> SFTDataError:
        """The error for bad syntax. It is no RowError, since what follows cannot be told apart into rows."""
        return SFTDataError(f"{self.name}, line {self.line}: {detail}")


class _Member(NamedTuple):
    """A key and value of an object that may be a wrapper."""

    key: str
    # Of a list, only the first element is kept, except under `columns`.
    value: Any

    @property
    def holds_rows(self) -> bool:
        return isinstance(self.value, list) and any(isinstance(each, dict | list) for each in self.value)


def json_rows(file: DataFile, content: IO[str], encoding: str, hints: ColumnHints) -> SizedRows:
    """The rows of JSON that is not one row a line."""
    scanner = _Scanner(content, file.name)
    wrapped = scanner.peek() == "{" and _is_wrapped(file, encoding, hints)
    while scanner.peek():
        if scanner.accept("["):
            yield from _elements(scanner, hints)
        elif wrapped:
            yield from _wrapped_rows(scanner, hints)
        else:
            for line, row, size in _next_rows(scanner):
                rows = _frame_rows(row, hints) or [row]
                yield from ((line, each, size // len(rows)) for each in rows)
            scanner.accept(",")


def _is_wrapped(file: DataFile, encoding: str, hints: ColumnHints) -> bool:
    """Whether the file's first object holds the rows, as in {"version": 1, "data": [...]}, or is itself a row."""
    members: list[_Member] = []
    found = False
    with file.open(encoding) as (content, _):
        scanner = _Scanner(content, file.name)
        scanner.expect("{")
        for key in _keys(scanner):
            if not _enters_rows(scanner, key, members):
                continue
            found, size = True, 0
            for _ in scanner.members("]"):
                value, text = scanner.value()
                if not size:
                    members.append(_Member(key, [value]))
                if (size := size + len(text)) > _LOOK_AHEAD:
                    return not _is_row(members, hints)
    return found and not _is_row(members, hints)


def _is_row(members: list[_Member], hints: ColumnHints) -> bool:
    """Whether an object with these members is a row itself, and no wrapper."""
    own = [member for member in members if member.value is not None]
    rows = [each.value[0] for each in own if fold_name(each.key) in _WRAPPERS and each.holds_rows]
    if any(isinstance(row, dict) and hints.make_a_row(row) for row in rows):
        # Beside real rows, a lone `text` describes them.
        own = [member for member in own if fold_name(member.key) != "text"]
    lists = (member.key for member in own if member.holds_rows)
    return hints.make_a_row(member.key for member in own) or hints.make_a_row(lists, are_lists=True)


def _keys(scanner: _Scanner) -> Iterator[str]:
    for _ in scanner.members("}"):
        key, _ = scanner.value()
        scanner.expect(":")
        yield str(key)


def _enters_rows(scanner: _Scanner, key: str, passed: list[_Member]) -> bool:
    """Step into a member's value if it is the array of rows. Otherwise step over it, and add it to `passed`."""
    if key == "columns" or not scanner.accept("["):
        passed.append(_Member(key, scanner.value()[0]))
        return False
    if fold_name(key) in _WRAPPERS and scanner.peek() in ("{", "[", "]"):
        return True
    first: list[Any] = []
    for _ in scanner.members("]"):
        value, _ = scanner.value()
        first = first or [value]
    passed.append(_Member(key, first))
    return False


def _wrapped_rows(scanner: _Scanner, hints: ColumnHints) -> SizedRows:
    scanner.expect("{")
    others: list[_Member] = []
    read, found = None, False
    for key in _keys(scanner):
        if not _enters_rows(scanner, key, others):
            continue
        found = True
        if scanner.accept("]"):
            continue
        if read:
            raise scanner.broken(f"Both {read!r} and {key!r} hold rows. Save each list that you want as its own file.")
        read = key
        columns = next((each.value for each in others if each.key == "columns" and isinstance(each.value, list)), [])
        for line, row, size in _elements(scanner, hints):
            yield line, _named_cells(row, list(map(str, columns))) if columns else row, size
    if not found or _is_row([member for member in others if fold_name(member.key) != "text"], hints):
        raise scanner.broken(
            "This object is a row, but the file was taken for lists of rows under a key such as 'data'. "
            "Put the rows in one array, or one on each line."
        )
    if unread := ", ".join(repr(member.key) for member in others if _may_matter(member, hints)):
        warnings.warn(
            f"{scanner.name}: only the rows under {read!r} are read, not {unread}. To use that too, move it into the "
            "rows or to a file of its own.",
            stacklevel=2,
        )


def _may_matter(member: _Member, hints: ColumnHints) -> bool:
    """Whether a wrapper's member may be meant for training, unlike a version, a licence or a list of tags."""
    is_collection = isinstance(member.value, list | dict)
    is_named_as_data = is_collection and (standard_name(member.key) or fold_name(member.key) in _WRAPPERS)
    return bool(member.value) and bool(member.holds_rows or is_named_as_data or hints.is_used(member.key))


def _elements(scanner: _Scanner, hints: ColumnHints) -> SizedRows:
    """The rows of the array that has just been opened. An array of messages is one row."""
    start = scanner.line
    rows = (row for _ in scanner.members("]") for row in _next_rows(scanner))
    if not (first := next(rows, None)):
        return
    if not hints.is_message(first[1]):
        yield first
        yield from rows
        return
    messages, total = [first[1]], first[2]
    for _, message, size in rows:
        messages.append(message)
        if (total := total + size) > MAX_ROW_SIZE:
            raise scanner.broken(str(too_large()))
    yield start, next((each for each in messages if isinstance(each, RowError)), messages), total


def _next_rows(scanner: _Scanner) -> SizedRows:
    """The next value as a row, or as a row for each question if it is a SQuAD article."""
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
        questions = list(_article_questions(value))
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
    """Whether a value is a SQuAD article. Other formats have a `paragraphs` column too, but no `qas` in it."""
    for key, paragraphs in value.items():
        if fold_name(key) == "paragraphs" and isinstance(paragraphs, list):
            names = (name for paragraph in paragraphs if isinstance(paragraph, dict) for name in paragraph)
            return "qas" in map(fold_name, names) or (not paragraphs and len(value) <= 2)
    return False


def _article_questions(article: Mapping[str, Any]) -> Iterator[Any]:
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


def _frame_rows(value: Any, hints: ColumnHints) -> list[Any] | None:
    """The rows of what `to_json` writes by default (orient="columns") or with orient="index"; else None."""
    if not (isinstance(value, dict) and value and all(isinstance(each, dict | list) for each in value.values())):
        return None
    if all(map(_ROW_NUMBER.fullmatch, value)):
        return list(value.values())
    first = next(iter(value.values()))
    if not (first and all(isinstance(each, dict) and each.keys() == first.keys() for each in value.values())):
        return None
    if all(map(_ROW_NUMBER.fullmatch, first)):
        return [{name: column[label] for name, column in value.items()} for label in first]
    # With other labels than numbers, it could be one nested row.
    is_frame = hints.make_a_row(first) or (hints.make_a_row(value) and not hints.is_message(first))
    if is_frame and len(first) > 1 < len(value) and not (hints.mapped or hints.has_transform):
        return [RowError(f"This object looks like a whole table, with named rows. {_AS_RECORDS}", "wrong_type")]
    return None


def _named_cells(cells: Any, columns: list[str]) -> Any:
    """A row of pandas' orient="split", which is a list of cells, as a dict."""
    if not isinstance(cells, list):
        return cells
    if len(cells) != len(columns) or len(set(columns)) < len(columns):
        return RowError(f"The row's {len(cells)} cells need one distinct name each in 'columns'.", "wrong_type")
    return dict(zip(columns, cells, strict=True))
