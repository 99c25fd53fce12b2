"""JSON that is not one row a line: an array, an object that wraps one, a frame, or indented objects."""

import re
import warnings
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from nemo_sft.core.errors import RowError
from nemo_sft.formats.values import MAX_NESTING, MAX_ROW_SIZE, fold_name, too_large, within_nesting
from nemo_sft.sources.files.data_file import DataFile
from nemo_sft.sources.files.hints import ColumnHints
from nemo_sft.sources.files.json_layouts import article_questions, frame_rows, is_article, named_cells
from nemo_sft.sources.files.json_scanner import Scanner
from nemo_sft.sources.files.text import undecodable
from nemo_sft.sources.splits import standard_name

_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items")
# An object whose list is longer than this is taken for a wrapper without a look at what follows the list.
_SURVEYED = 4 << 20

# A row or its RowError, with its line and its size.
_Sized = tuple[int, Any, int]


class _Member(NamedTuple):
    key: str
    # Of a list, only the first element is kept, except under `columns`.
    value: Any

    @property
    def holds_rows(self) -> bool:
        return isinstance(self.value, list) and any(isinstance(each, dict | list) for each in self.value)


def document_rows(file: DataFile, content: IO[str], encoding: str, hints: ColumnHints) -> Iterator[_Sized]:
    scanner = Scanner(content, file.name)
    wrapped = scanner.peek() == "{" and _is_wrapped(file, encoding, hints)
    while scanner.peek():
        if scanner.accept("["):
            yield from _elements(scanner, hints)
        elif wrapped:
            yield from _wrapped_rows(scanner, hints)
        else:
            for line, row, size in _rows(scanner):
                rows = frame_rows(row, hints) or [row]
                yield from ((line, each, size // len(rows)) for each in rows)
            scanner.accept(",")


def _is_wrapped(file: DataFile, encoding: str, hints: ColumnHints) -> bool:
    """Whether the file's first object holds the rows, as in {"version": 1, "data": [...]}, or is itself a row."""
    members: list[_Member] = []
    found = False
    with file.open(encoding) as (content, _):
        scanner = Scanner(content, file.name)
        scanner.expect("{")
        for key in _keys(scanner):
            if not _enters_rows(scanner, key, members):
                continue
            found, size = True, 0
            for _ in scanner.members("]"):
                value, text = scanner.value()
                if not size:
                    members.append(_Member(key, [value]))
                if (size := size + len(text)) > _SURVEYED:
                    return not _is_row(members, hints)
    return found and not _is_row(members, hints)


def _is_row(members: list[_Member], hints: ColumnHints) -> bool:
    own = [member for member in members if member.value is not None]
    rows = [each.value[0] for each in own if fold_name(each.key) in _WRAPPERS and each.holds_rows]
    if any(isinstance(row, dict) and hints.make_a_row(row) for row in rows):
        # Beside real rows, a lone `text` describes them.
        own = [member for member in own if fold_name(member.key) != "text"]
    lists = (member.key for member in own if member.holds_rows)
    return hints.make_a_row(member.key for member in own) or hints.make_a_row(lists, are_lists=True)


def _keys(scanner: Scanner) -> Iterator[str]:
    for _ in scanner.members("}"):
        key, _ = scanner.value()
        scanner.expect(":")
        yield str(key)


def _enters_rows(scanner: Scanner, key: str, passed: list[_Member]) -> bool:
    """Step into a member's value if it is the array of rows; else over it, and note it."""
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


def _wrapped_rows(scanner: Scanner, hints: ColumnHints) -> Iterator[_Sized]:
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
            yield line, named_cells(row, list(map(str, columns))) if columns else row, size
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
    """Unlike a version, a licence or a list of tags."""
    is_collection = isinstance(member.value, list | dict)
    is_named_as_data = is_collection and (standard_name(member.key) or fold_name(member.key) in _WRAPPERS)
    return bool(member.value) and bool(member.holds_rows or is_named_as_data or hints.is_used(member.key))


def _elements(scanner: Scanner, hints: ColumnHints) -> Iterator[_Sized]:
    """The rows of the array that has just been opened. An array of messages is one row."""
    start = scanner.line
    rows = (row for _ in scanner.members("]") for row in _rows(scanner))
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


def _rows(scanner: Scanner) -> Iterator[_Sized]:
    scanner.peek()
    line = scanner.line
    value, text = scanner.value()
    error = undecodable(text)
    if text.count("[") + text.count("{") > MAX_NESTING:
        value = within_nesting(value)
    if not (isinstance(value, dict) and is_article(value)):
        yield line, error or value, len(text)
        return
    try:
        questions = list(article_questions(value))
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
