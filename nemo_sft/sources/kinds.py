"""A file as a part of a source: its kind, by its content first and its name second, and the reader for that kind."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.core.options import Options
from nemo_sft.formats.values import MAX_ROW_SIZE, too_large
from nemo_sft.sources.arrow import arrow_file_blocks, numpy_blocks, parquet_blocks
from nemo_sft.sources.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, SizedRows
from nemo_sft.sources.files import (
    DATA_SUFFIXES,
    HEAD_BYTES,
    MARKDOWN_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    DataFile,
    bounded_lines,
    data_suffix,
    text_encoding,
    undecodable,
)
from nemo_sft.sources.hints import ColumnHints
from nemo_sft.sources.json_files import LINE_SUFFIXES, is_json_lines, json_rows, line_blocks
from nemo_sft.sources.tables import Header, csv_rows, find_header, is_table, workbook_rows

_BINARY_KINDS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"\x93NUMPY": "numpy"}
_ZIP = b"PK\x03\x04"
_UNREADABLE = {
    _ZIP: "a zip archive. Unpack it, or if it is a spreadsheet, save it as .xlsx or as CSV",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as plain .xlsx, or as CSV",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_ROW_SUFFIXES = (*DATA_SUFFIXES, *WORKBOOK_SUFFIXES, ".tab")
_TABLE_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
# Objects under a comment or a fence, or as Python prints them: rows to be refused, not prose to be trained on.
_BROKEN_JSON = re.compile(r"""(?:[^\r\n]*+\s++)?(?:\[\s*+)?\{\s*+["']""")
_BLANK = re.compile(r"[\s\ufeff\x1a]*")
# The files that each option applies to: their extensions, and their kinds for a file whose name says nothing.
_FILES_FOR_OPTION = {
    "encoding": (
        (".json", *LINE_SUFFIXES, *_TABLE_DELIMITERS, *TEXT_SUFFIXES),
        ("lines", "document", "table", "text", "whole text"),
    ),
    "sheet": (WORKBOOK_SUFFIXES, ("workbook",)),
    "sample_by": (TEXT_SUFFIXES, ("text", "whole text")),
    "allow_pickle": ((".npy",), ("numpy",)),
}


@dataclass(frozen=True)
class FileOptions:
    """The options that bear on how a file is read. They are part of its stamp."""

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


class _FileKind(NamedTuple):
    """How a file is read. These values are part of its digest, which checkpoints store, so they cannot be renamed."""

    # "parquet", "arrow", "numpy", "workbook", "table" (CSV), "lines" (JSON Lines), "document" (other JSON), "text"
    # (a row a line) or "whole text".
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
        self._kind: _FileKind | None = None
        if options.sample_by:
            self._is_whole = options.sample_by == "document" and self._suffix not in _ROW_SUFFIXES
        else:
            self._is_whole = self._suffix in (TEXT_SUFFIXES if in_collection else MARKDOWN_SUFFIXES)

    def by_sheet(self) -> list["FilePart"]:
        """A part for each sheet that was asked for, so that an origin tells them apart."""
        if not (self._options.sheets and self.takes("sheet")):
            return [self]
        return [FilePart(self._file, self._options, False, sheet) for sheet in self._options.sheets]

    def takes(self, option: str) -> bool:
        """Whether an option of reading files applies to this one."""
        suffixes, kinds = _FILES_FOR_OPTION[option]
        return (
            self._suffix in suffixes if self._suffix in _ROW_SUFFIXES + TEXT_SUFFIXES else self.identify().kind in kinds
        )

    @property
    def size(self) -> int | None:
        return self._file.size

    def identify(self) -> _FileKind:
        if self._kind is None:
            self._kind = self._identify(self._file.head())
        return self._kind

    def _identify(self, head: bytes) -> _FileKind:
        if head.startswith(_ZIP) and (self._suffix in WORKBOOK_SUFFIXES or b"xl/workbook.xml" in head):
            return _FileKind("workbook")
        for magic, what in _UNREADABLE.items():
            if head.startswith(magic):
                raise SFTDataError(f"{self.name} is {what}.")
        kind = next((kind for magic, kind in _BINARY_KINDS.items() if head.startswith(magic)), None)
        if kind == "numpy" and not self._options.allow_pickle:
            raise SFTDataError(
                f"{self.name} is a .npy file of packs. It is a pickle, and loading a pickle can run any code. "
                "Pass allow_pickle=True if you trust it."
            )
        return _FileKind(kind) if kind else self._identify_text(head)

    def _identify_text(self, head: bytes) -> _FileKind:
        suffix, hints, sample_by = self._suffix, self._options.hints, self._options.sample_by
        encoding = text_encoding(head, self._options.encoding, self.name)
        prose = _FileKind("whole text" if self._is_whole else "text", encoding)
        if self._is_whole and sample_by:
            return prose
        blank_lines, text = self._start(head, encoding, suffix)
        if not text.strip():
            return prose if self._is_whole else _FileKind("lines", encoding)
        if suffix in (".json", *LINE_SUFFIXES) or re.match(r'\s*(\[\s*){0,2}\{\s*"', text):
            return _FileKind("lines" if is_json_lines(text, suffix, hints) else "document", encoding)
        if suffix not in _TABLE_DELIMITERS:
            if suffix in MARKDOWN_SUFFIXES or (sample_by and suffix not in _ROW_SUFFIXES):
                return prose
            raise SFTDataError(
                f"{self.name} is not a JSON, Parquet, Arrow or Excel file (or is damaged), and is not named .csv, "
                '.tsv, .txt or .md. If it is running text, pass sample_by="document" or "line".'
            )
        if suffix == ".txt" and not is_table(text, hints, among_documents=self._is_whole):
            return _FileKind("lines", encoding) if _BROKEN_JSON.match(text) else prose
        encoding = text_encoding(head, self._options.encoding, self.name, is_table=True)
        blank_lines, text = self._start(head, encoding, suffix)
        return _FileKind("table", encoding, find_header(text, blank_lines, self.name, _TABLE_DELIMITERS[suffix], hints))

    def _start(self, head: bytes, encoding: str, suffix: str) -> tuple[int, str]:
        """The number of blank lines at the start of the file, and the first text after them."""
        text = head.decode(encoding, errors="replace")
        if len(head) == HEAD_BYTES and suffix not in LINE_SUFFIXES and _BLANK.fullmatch(text):
            with self._file.open(encoding) as (content, _):
                for count, line in enumerate(bounded_lines(content)):
                    if not (line.isspace() or _BLANK.fullmatch(line)):
                        return count, line[:HEAD_BYTES] + content.read(HEAD_BYTES)
        blank = _BLANK.match(text)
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
        file, (kind, encoding, _) = self._file, self.identify()
        match kind:
            case "parquet":
                yield from parquet_blocks(file, scale)
            case "arrow":
                yield from arrow_file_blocks(file, file.head(), scale)
            case "numpy":
                yield from numpy_blocks(file, scale)
            case "lines":
                yield from line_blocks(file, file.head(), encoding, scale)
            case _:
                with file.open(None if kind == "workbook" else encoding) as (content, raw):
                    yield from _parsed_blocks(self._parsed_rows(content), raw, scale)

    def _parsed_rows(self, content: IO[Any]) -> SizedRows:
        (kind, encoding, header), options = self.identify(), self._options
        match kind:
            case "document":
                return json_rows(self._file, content, encoding, options.hints)
            case "table":
                return csv_rows(content, self.name, header) if header else iter(())
            case "workbook":
                return workbook_rows(content, self._file.name, options.hints, self._sheet, options.sheets)
        return _text_lines(content) if kind == "text" else _whole_text(content)


def _parsed_blocks(rows: SizedRows, raw: IO[bytes], scale: int) -> Iterator[Block]:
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


def _text_lines(content: IO[str]) -> SizedRows:
    """A row for each line that is not blank."""
    lines = bounded_lines(content)
    for number, text in enumerate(lines, 1):
        if len(text) > MAX_ROW_SIZE:
            yield number, too_large(), 0
            while text and not text.endswith("\n"):
                text = next(lines, "")
        elif not (text.isspace() or _BLANK.fullmatch(text)):
            text = text.removesuffix("\n").lstrip("\ufeff")
            yield number, undecodable(text) or {"text": text}, len(text)


def _whole_text(content: IO[str]) -> SizedRows:
    """One row for the whole file, unless it is blank."""
    text = content.read(MAX_ROW_SIZE + 1)
    if len(text) > MAX_ROW_SIZE:
        limit = f"The file is over {MAX_ROW_SIZE >> 20} MiB, the limit of one row."
        yield 1, RowError(f'{limit} Split it into several files, or pass sample_by="line".', "too_large"), 0
    elif not _BLANK.fullmatch(text):
        yield 1, undecodable(text) or {"text": text.lstrip("\ufeff")}, len(text)
