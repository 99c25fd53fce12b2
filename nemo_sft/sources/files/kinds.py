"""A file as a part of a source: which kind it is, by its content first and its name second."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.options import Options
from nemo_sft.sources.blocks import BLOCK_BYTES, BLOCK_ROWS, Block
from nemo_sft.sources.files import columnar
from nemo_sft.sources.files.data_file import HEAD_BYTES, DataFile
from nemo_sft.sources.files.delimited import Header, find_header, is_table, table_rows
from nemo_sft.sources.files.file_names import (
    DATA_SUFFIXES,
    MARKDOWN_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    data_suffix,
)
from nemo_sft.sources.files.hints import ColumnHints
from nemo_sft.sources.files.json_document import document_rows
from nemo_sft.sources.files.json_lines import line_blocks
from nemo_sft.sources.files.text import BLANK_RUN, first_lines, text_encoding, text_rows, whole_text
from nemo_sft.sources.files.workbook import workbook_rows

_BINARY_KINDS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"\x93NUMPY": "numpy"}
_ZIP = b"PK\x03\x04"
_UNREADABLE = {
    _ZIP: "a zip archive. Unpack it, or if it is a spreadsheet, save it as .xlsx or as CSV",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as plain .xlsx, or as CSV",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_LINE_SUFFIXES = (".jsonl", ".ndjson")
_NOT_TEXT = (*DATA_SUFFIXES, *WORKBOOK_SUFFIXES, ".tab")
_TABLE_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
# How a file of one line starts if it holds many rows: an array, a wrapper, or one of pandas' layouts.
_MANY_ROWS = re.compile(r'\[|\{\s*"data"\s*:\s*\[|\{"(columns":\[|schema":\{"fields"|\d+":\{|[^"]*":\{"\d+":)')
# Objects under a comment or a fence, or as Python prints them: rows to be refused, not prose to be trained on.
_BROKEN_JSON = re.compile(r"""(?:[^\r\n]*+\s++)?(?:\[\s*+)?\{\s*+["']""")
_NONBLANK_LINE = re.compile(r"\S[^\r\n]*")


@dataclass(frozen=True)
class FileOptions:
    """The only options that bear on how a file is read. They are part of its stamp."""

    encoding: str | None
    allow_pickle: bool
    hints: ColumnHints
    sheets: tuple[str, ...]
    sample_by: str | None

    @classmethod
    def of(cls, options: Options) -> "FileOptions":
        sheets = tuple(options.sheet or ())
        return cls(options.encoding, options.allow_pickle, ColumnHints.of(options), sheets, options.sample_by)

    @cached_property
    def spelling(self) -> str:
        return repr(self)


class _Identity(NamedTuple):
    kind: str
    encoding: str = "utf-8"
    header: Header | None = None


class FilePart:
    """A file, or one sheet of it. The file is not opened until its content is needed."""

    def __init__(self, file: DataFile, options: FileOptions, in_collection: bool, sheet: str | None = None) -> None:
        """`in_collection` says that the file is one of a folder's or glob's, where a text is a document."""
        self._file, self._options, self._sheet = file, options, sheet
        self._suffix, self.is_local = data_suffix(file.name), file.is_local
        self.name = f"{file.name}, sheet {sheet!r}" if sheet and len(options.sheets) > 1 else file.name
        self._identity: _Identity | None = None
        if options.sample_by:
            self._is_whole = options.sample_by == "document" and self._suffix not in _NOT_TEXT
        else:
            self._is_whole = self._suffix in (TEXT_SUFFIXES if in_collection else MARKDOWN_SUFFIXES)

    def by_sheet(self) -> list["FilePart"]:
        """A part for each sheet that was asked for, so that an origin tells them apart."""
        if not (self._options.sheets and self.is_workbook()):
            return [self]
        return [FilePart(self._file, self._options, False, sheet) for sheet in self._options.sheets]

    def is_workbook(self) -> bool:
        return self._is_of(WORKBOOK_SUFFIXES, ("workbook",))

    def is_text(self) -> bool:
        return self._is_of(TEXT_SUFFIXES, ("text", "whole text"))

    def _is_of(self, suffixes: tuple[str, ...], kinds: tuple[str, ...]) -> bool:
        """By its name, unless the name says nothing."""
        is_named = self._suffix in _NOT_TEXT + TEXT_SUFFIXES
        return self._suffix in suffixes if is_named else self.identify().kind in kinds

    @property
    def size(self) -> int | None:
        return self._file.size

    def identify(self) -> _Identity:
        if self._identity is None:
            self._identity = self._identify(self._file.head())
        return self._identity

    def _identify(self, head: bytes) -> _Identity:
        if head.startswith(_ZIP) and (self._suffix in WORKBOOK_SUFFIXES or b"xl/workbook.xml" in head):
            return _Identity("workbook")
        for magic, what in _UNREADABLE.items():
            if head.startswith(magic):
                raise SFTDataError(f"{self.name} is {what}.")
        kind = next((kind for magic, kind in _BINARY_KINDS.items() if head.startswith(magic)), None)
        if kind == "numpy" and not self._options.allow_pickle:
            raise SFTDataError(
                f"{self.name} is a .npy file of packs. It is a pickle, and loading a pickle can run any code. "
                "Pass allow_pickle=True if you trust it."
            )
        return _Identity(kind) if kind else self._identify_text(head)

    def _identify_text(self, head: bytes) -> _Identity:
        suffix, hints, sample_by = self._suffix, self._options.hints, self._options.sample_by
        encoding = text_encoding(head, self._options.encoding, self.name)
        prose = _Identity("whole text" if self._is_whole else "text", encoding)
        if self._is_whole and sample_by:
            return prose
        blank_lines, text = self._start(head, encoding, suffix)
        if not text.strip():
            return prose if self._is_whole else _Identity("lines", encoding)
        if suffix in (".json", *_LINE_SUFFIXES) or re.match(r'\s*(\[\s*){0,2}\{\s*"', text):
            return _Identity("lines" if _is_json_lines(text, suffix, hints) else "document", encoding)
        if suffix not in _TABLE_DELIMITERS:
            if suffix in MARKDOWN_SUFFIXES or (sample_by and suffix not in _NOT_TEXT):
                return prose
            raise SFTDataError(
                f"{self.name} is not a JSON, Parquet, Arrow or Excel file (or is damaged), and is not named .csv, "
                '.tsv, .txt or .md. If it is running text, pass sample_by="document" or "line".'
            )
        if suffix == ".txt" and not is_table(text, hints, among_documents=self._is_whole):
            return _Identity("lines", encoding) if _BROKEN_JSON.match(text) else prose
        encoding = text_encoding(head, self._options.encoding, self.name, is_table=True)
        blank_lines, text = self._start(head, encoding, suffix)
        return _Identity("table", encoding, find_header(text, blank_lines, self.name, _TABLE_DELIMITERS[suffix], hints))

    def _start(self, head: bytes, encoding: str, suffix: str) -> tuple[int, str]:
        """How many blank lines come first, and the text after them."""
        text = head.decode(encoding, errors="replace")
        if len(head) == HEAD_BYTES and suffix not in _LINE_SUFFIXES and BLANK_RUN.fullmatch(text):
            with self._file.open(encoding) as (content, _):
                return first_lines(content)
        blank = BLANK_RUN.match(text)
        start = max(text.rfind(end, 0, blank.end() if blank else 0) for end in "\r\n") + 1
        return text[:start].replace("\r\n", "\n").replace("\r", "\n").count("\n"), text[start:].lstrip("\ufeff")

    def digest(self) -> str:
        # A stream's checkpoint holds this, so an option shows only where it changes the rows.
        sheet = [self._sheet] if self._sheet else []
        if version := self._file.stream_digest():
            whole = [self._options.sample_by or "document, unless it holds rows"] if self._is_whole else []
            return repr((version, self._suffix, self._options.encoding, *whole, *sheet))
        return repr((*self.identify(), self._file.digest(), *sheet))

    def stamp(self) -> str | None:
        stamp = self._file.stamp()
        return stamp and f"{stamp}{self._options.spelling}{self._is_whole}"

    def blocks(self, scale: int) -> Iterator[Block]:
        self._file.require_unchanged()
        for block in self._blocks(scale):
            self._file.require_unchanged()
            yield block
        self._file.require_unchanged()

    def _blocks(self, scale: int) -> Iterator[Block]:
        file, (kind, encoding, header) = self._file, self.identify()
        match kind:
            case "parquet":
                yield from columnar.parquet_blocks(file, scale)
            case "arrow":
                yield from columnar.arrow_blocks(file, file.head(), scale)
            case "numpy":
                yield from columnar.numpy_blocks(file, scale)
            case "lines":
                yield from line_blocks(file, file.head(), encoding, scale)
            case "document":
                with file.open(encoding) as (content, raw):
                    yield from _gathered(document_rows(file, content, encoding, self._options.hints), raw, scale)
            case "text":
                with file.open(encoding) as (content, raw):
                    yield from _gathered(text_rows(content), raw, scale)
            case "whole text":
                with file.open(encoding) as (content, raw):
                    yield from _gathered(whole_text(content), raw, scale)
            case "workbook":
                with file.open() as (content, raw):
                    rows = workbook_rows(content, file.name, self._options.hints, self._sheet, self._options.sheets)
                    yield from _gathered(rows, raw, scale)
            case "table" if header:
                with file.open(encoding) as (content, raw):
                    yield from _gathered(table_rows(content, self.name, header), raw, scale)


def _is_json_lines(head: str, suffix: str, hints: ColumnHints) -> bool:
    """Either kind is often saved under the other's name. One broken line must not change the answer."""
    matches = _NONBLANK_LINE.finditer(head)
    first, second = (match[0].rstrip() if (match := next(matches, None)) else "" for _ in range(2))
    if re.search(r'(?<!\\)"qas"\s*:', first):
        return False
    if not second:
        return suffix in _LINE_SUFFIXES and not _MANY_ROWS.match(first)
    if re.match(r"\[\s*\{", first) and (_is_conversation(first, hints) or _is_conversation(second, hints)):
        return True
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        if first.startswith("[") or first.endswith(("[", "},")):
            return False
        if not first.startswith("{") and suffix in _LINE_SUFFIXES:
            return True
        return second.startswith("{") and (second.endswith("}") or suffix in _LINE_SUFFIXES)
    return not (first.startswith("[") and second.startswith("["))


def _is_conversation(line: str, hints: ColumnHints) -> bool:
    try:
        return hints.is_message(json.loads(line)[0])
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _gathered(rows: Iterable[tuple[int, Any, int]], raw: IO[bytes], scale: int) -> Iterator[Block]:
    """Blocks that carry their rows, for files in which a row's end is found only by parsing it."""
    held: list[tuple[int, Any]] = []
    size = start = 0
    for line, row, row_size in rows:
        if size >= scale * BLOCK_BYTES or len(held) >= scale * BLOCK_ROWS:
            yield Block(raw.tell() - start, len(held), partial(iter, held))
            held, size, start = [], 0, raw.tell()
        held.append((line, row))
        size += row_size
    if held:
        yield Block(raw.tell() - start, len(held), partial(iter, held))
