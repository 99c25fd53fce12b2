"""Tables: CSV, TSV and Excel workbooks. The header may follow a title, and every cell becomes text.

A workbook's number is the text that its format shows, with "." as the decimal point, and a date is in ISO form. A
formula gives its saved value. Hidden rows are read, and a cell that a merged one covers is empty.
"""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import IO, TYPE_CHECKING, NamedTuple

from xlfmt import format_value

from nemo_sft.core.errors import OptionError, RowError, SFTDataError
from nemo_sft.formats.values import MAX_ROW_SIZE, fold_name, too_large
from nemo_sft.sources.blocks import SizedRows
from nemo_sft.sources.files import undecodable
from nemo_sft.sources.hints import ColumnHints

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_HEADER_WITHIN = 30
_READ_SIZE = 1 << 16
_LINE = re.compile(".*\n|.+")
_DELIMITERS = ",;\t|"
# Cells with no space after their delimiter, or of one word each.
_LIKE_A_HEADER = re.compile(r'[^,;\t|]*+(?:[,;\t|](?! )[^,;\t|]*+)+(?<!,)|[\w"]++(?: ?[,;|] [\w"]++)+')
_LIKE_A_NAME = re.compile(r"[\w -]{0,30}")
_QUOTING = 'Put a cell that holds the delimiter, a quote or a line break in quotes, and double its own quotes ("").'

# Real sheets unpack to 5 to 30 times their size. The library holds all their distinct texts in memory.
_ALWAYS_UNPACKED, _MOST_UNPACKED, _MOST_GROWTH = 32 << 20, 1 << 30, 200
_LAST_ROW = 1 << 20
_ROWS_AT_ONCE = 64
_ESCAPE = re.compile("_x(00[01][0-9A-F])_")
# Number formats that lose digits or replace them with words: General, text, exponents, fractions and conditions.
_LOSSY_FORMAT = re.compile(r"General|@|[0#.][Ee][+-]|[?#0]/[?#\d]|\[[<>=]")


class Header(NamedTuple):
    """A table's line of column names. Its repr is part of a file's digest, which checkpoints store."""

    line: int
    names: list[str]
    delimiter: str = ""
    # The writer put a space after each delimiter.
    spaced: bool = False


def _choose_header(candidates: list[Header], name: str, hints: ColumnHints) -> Header:
    header = _likeliest_header(candidates, hints)
    for column in header.names:
        if header.names.count(column) > 1 and hints.is_used(column):
            raise SFTDataError(f"{name}, line {header.line}: the column {column!r} appears twice. Rename one.")
    return header


def _likeliest_header(candidates: list[Header], hints: ColumnHints) -> Header:
    """The first line with a format's columns, or else a test set's, or else the first line; split into most cells."""
    known = [header for header in candidates if hints.make_a_row(header.names)]
    known = known or [header for header in candidates if hints.make_a_request(header.names)] or candidates
    return max((each for each in known if each.line == known[0].line), key=lambda each: len(each.names))


def _warn_of_title(header: Header, first: Header, name: str) -> None:
    """Warn of lines above the header. Only the user knows whether they are a title or were meant to be trained."""
    if header.line > first.line:
        start = " ".join(filter(None, first.names))[:60]
        unread = f"the lines above it, which start {start!r}, are not read. If they are only a title, all is well"
        warnings.warn(f"{name}: the header is on line {header.line}; {unread}.", stacklevel=2)


def _named_row(cells: list[str], names: list[str]) -> dict[str, str] | RowError | None:
    """The cells under their names. None for a blank row, and for the header repeated where two files were joined."""
    if not "".join(cells).strip(" \t\xa0\x1a"):
        return None
    if [cell.lstrip("\ufeff").strip() for cell in cells] == names:
        return None
    width = max(index for index, name in enumerate(names, 1) if name)
    if len(cells) < width or (len(cells) != len(names) and any(cell.strip() for cell in cells[width:])):
        start = repr(cells[0][:30])
        return RowError(
            f"The header has {width} cells, but the row that starts {start} has {len(cells)}. {_QUOTING}", "bad_csv"
        )
    row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if len(row) < len(names):
        for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
            # pandas and R write their row numbers first, under no name.
            is_row_number = index == 0 and not name and cell.isdigit()
            if cell.strip() and not is_row_number and (not name or name in names[index + 1 :]):
                row.setdefault(f"column {index + 1}", cell)
    return row


def find_header(head: str, blank_lines: int, name: str, usual_delimiter: str, hints: ColumnHints) -> Header | None:
    """The header of a CSV file, where `head` is the text that follows its first `blank_lines` lines."""
    if not (candidates := _header_candidates(head, blank_lines, usual_delimiter)):
        return None
    header = _choose_header(candidates, name, hints)
    if not re.match(r'"?sep=', head):
        _warn_of_title(header, candidates[0], name)
    return header


def _header_candidates(head: str, blank_lines: int, usual_delimiter: str) -> list[Header]:
    """Each of the first lines, split at each delimiter."""
    candidates = []
    for number, line in enumerate(islice(io.StringIO(head, newline=None), _HEADER_WITHIN), blank_lines + 1):
        for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS) if line.strip() else ():
            names = [
                cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            ]
            if any(names):
                spaced = delimiter != "\t" and 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                candidates.append(Header(number, names, delimiter, spaced))
    return candidates


def is_table(head: str, hints: ColumnHints, *, among_documents: bool) -> bool:
    """Whether a .txt file is a table and not prose: it has a header, and the lines below have as many cells.

    Among documents, the header must also look like one, since a line of prose may have tabs or commas too.
    """
    first, *rest = list(islice(io.StringIO(head, newline=None), _HEADER_WITHIN)) or [""]
    if among_documents:
        rest = [line if _LIKE_A_HEADER.fullmatch(line[:1000].rstrip()) else "\n" for line in rest]
    if not (candidates := _header_candidates("".join([first, *rest]), 0, "\t")):
        return False
    header = _likeliest_header(candidates, hints)
    is_known, is_first = hints.make_a_row(header.names), header.line == candidates[0].line
    if among_documents and not (is_known or hints.has_transform or all(map(_LIKE_A_NAME.fullmatch, header.names))):
        return False
    if sum(map(bool, header.names)) == 1:
        return is_known and is_first
    # Prose has a space after each comma, and few lines that are only names.
    is_terse = not header.spaced and not any(" " in name for name in header.names)
    if is_known and is_terse and (is_first or all(header.names[1:])):
        return True
    if not (is_known or is_terse or header.delimiter == "\t"):
        return False
    below = islice(io.StringIO(head[:100_000], newline=None), header.line, None)
    rows = islice(filter(None, csv.reader(below, delimiter=header.delimiter, skipinitialspace=header.spaced)), 20)
    fits = [len(row) == len(header.names) for row in rows]
    return 2 * sum(fits) > len(fits) if is_known else bool(fits) and all(fits) and all(header.names[1:])


def csv_rows(content: IO[str], name: str, header: Header) -> SizedRows:
    # The limit is the process's, and by default too low for a long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    # The record that is being read: its first line's number, its line breaks and size so far, and its latest text.
    line, breaks, size, text = header.line + 1, 0, 0, ""

    def lines() -> Iterator[str]:
        nonlocal breaks, size, text
        for _ in range(header.line):
            content.readline(MAX_ROW_SIZE + 1)
        while batch := content.read(_READ_SIZE) + content.readline(MAX_ROW_SIZE + 1):
            # Only a quote can end a record that spans lines, so one left open soon reaches the limit.
            for text in [batch] if size and '"' not in batch else _LINE.findall(batch):
                breaks, size = breaks + text.count("\n"), size + len(text)
                if size > MAX_ROW_SIZE:
                    raise SFTDataError(f"{name}, line {line}: {too_large()} Or is a quote left open?")
                yield text

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        try:
            cells = next(reader)
            row = _named_row(cells, header.names) if cells else None
        except StopIteration:
            return
        except csv.Error as error:
            detail = f"A quote is misplaced or never closed ({error}). {_QUOTING}"
            if size > len(text):
                # The rows that the quote swallowed cannot be counted, so this one cannot just be dropped.
                raise SFTDataError(f"{name}, line {line}: {detail}") from None
            # Many TSV writers never quote, and a cell may then begin with a quotation.
            cells = text.removesuffix("\n").split("\t")
            row = _named_row(cells, header.names) if header.delimiter == "\t" else RowError(detail, "bad_csv")
        if row is not None:
            yield line, undecodable(text if size == len(text) else header.delimiter.join(cells)) or row, size
        line, breaks, size = line + breaks, 0, 0


def workbook_rows(
    content: IO[bytes], name: str, hints: ColumnHints, title: str | None, all_wanted: Sequence[str]
) -> SizedRows:
    """The rows of the sheet `title`, or else of the only sheet of data. The workbook must have `all_wanted`."""
    with _reporting_damage(name):
        stored = content.read()
        _require_bounded(stored, name)
        with closing(_load_workbook(stored, cached_values=True)) as book:
            titles = [sheet.title for sheet in book.worksheets]
            if missing := [wanted for wanted in all_wanted if wanted not in titles]:
                raise OptionError(f"{name} has no sheet {missing[0]!r}. Pass sheet= one or more of {titles}.")
            if not (found := _choose_sheet(book, name, hints, title)):
                return
            sheet, header = found
            formulas = _Formulas(stored, sheet.title, name)
            numeric = {index for index, column in enumerate(header.names) if fold_name(column) in hints.numeric}
            for number, cells in islice(_sheet_rows(sheet, name), header.line, None):
                texts = [_cell_text(cell, exact=index in numeric) for index, cell in enumerate(cells)]
                error = _unusable_cell(cells, formulas, header, hints) if cells else None
                if error or any(texts):
                    names = header.names + [""] * (len(texts) - len(header.names))
                    row = error or _named_row(texts + [""] * (len(names) - len(texts)), names)
                    if row is not None:
                        yield number, row, sum(map(len, texts))


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (SFTDataError, ImportError, MemoryError, Warning):
        raise
    except Exception as error:  # The errors of zip, XML and openpyxl have no common base.
        raise SFTDataError(
            f"{name} cannot be read as an Excel workbook ({type(error).__name__}: {error}). Save it again, or as CSV."
        ) from error


def _require_bounded(stored: bytes, name: str) -> None:
    """Refuse a workbook that would unpack too far. `zipfile` unpacks no more than an entry declares."""
    with zipfile.ZipFile(io.BytesIO(stored)) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    if size > min(max(_ALWAYS_UNPACKED, _MOST_GROWTH * len(stored)), _MOST_UNPACKED):
        raise SFTDataError(f"{name} would unpack to {size >> 20:,} MiB, too much for its size. Save the sheet as CSV.")


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence openpyxl's warnings about styles and extensions that it would lose in saving."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        yield


def _load_workbook(stored: bytes, *, cached_values: bool) -> "Workbook":
    from openpyxl import load_workbook

    with _quietly():
        return load_workbook(io.BytesIO(stored), read_only=True, data_only=cached_values, keep_links=False)


def _sheet_rows(sheet: "ReadOnlyWorksheet", name: str) -> Iterator[tuple[int, tuple["ReadOnlyCell", ...]]]:
    # Some writers declare too small a sheet, and the rest would be skipped.
    sheet.reset_dimensions()
    rows = enumerate(sheet.iter_rows(), 1)
    while True:
        # The filter must not last while the caller runs.
        with _quietly():
            parsed = list(islice(rows, _ROWS_AT_ONCE))
        if not parsed:
            return
        if parsed[-1][0] > _LAST_ROW:
            raise SFTDataError(f"{name} has a row beyond the last that Excel allows. Save the sheet as CSV.")
        yield from parsed


def _choose_sheet(
    book: "Workbook", name: str, hints: ColumnHints, title: str | None
) -> tuple["ReadOnlyWorksheet", Header] | None:
    filled = []
    for sheet in [book[title]] if title else book.worksheets:
        rows = ((number, [_cell_text(cell).strip() for cell in cells]) for number, cells in _sheet_rows(sheet, name))
        if lines := list(islice((Header(number, names) for number, names in rows if any(names)), _HEADER_WITHIN)):
            filled.append((sheet, lines))
    tables = [each for each in filled if any(hints.make_a_row(line.names) for line in each[1])] or filled
    if len(tables) > 1:
        titles = [sheet.title for sheet, _ in tables]
        raise SFTDataError(
            f"{name} has several sheets of data: {', '.join(map(repr, titles))}. "
            f"Pass sheet={titles[0]!r} to read one, or a list to read several."
        )
    if title and not tables:
        raise SFTDataError(f"{name}: the sheet {title!r} is empty. Pass sheet= the ones that hold rows.")
    if not tables:
        return None
    [(sheet, lines)] = tables
    if others := ", ".join(repr(other.title) for other, _ in filled if other is not sheet):
        remedy = f"Pass sheet={sheet.title!r} to confirm, or a list to read several."
        warnings.warn(f"{name}: only the sheet {sheet.title!r} is read, not {others}. {remedy}", stacklevel=2)
    place = f"{name}, sheet {title!r}" if title else name
    # A title is one cell, so it is no header while a longer line follows.
    wide = [line for line in lines if sum(map(bool, line.names)) > 1]
    header = _choose_header(
        wide if wide and not any(hints.make_a_row(each.names) for each in lines) else lines, place, hints
    )
    _warn_of_title(header, lines[0], place)
    return sheet, header


class _Formulas:
    """A second reading of a sheet, for its formulas. It does not start until a cell is in doubt."""

    def __init__(self, stored: bytes, title: str, name: str) -> None:
        self._rows = self._read(stored, title, name)
        self._latest: tuple[int, tuple[ReadOnlyCell, ...]] = 0, ()
        # A library that cannot calculate asks for this, and may save 0 as each formula's value, as XlsxWriter does.
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:
            settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
        self._no_values = (None, 0) if b'fullCalcOnLoad="1"' in settings else (None,)

    @staticmethod
    def _read(stored: bytes, title: str, name: str) -> Iterator[tuple[int, tuple["ReadOnlyCell", ...]]]:
        with closing(_load_workbook(stored, cached_values=False)) as book:
            yield from _sheet_rows(book[title], name)

    def is_uncalculated(self, cell: "ReadOnlyCell") -> bool:
        # A cell that the file does not mention has no row.
        if not (cell.data_type == "n" and cell.value in self._no_values and hasattr(cell, "row")):
            return False
        while self._latest[0] < cell.row:
            self._latest = next(self._rows)
        return self._latest[1][cell.column - 1].data_type == "f"


def _unusable_cell(
    cells: tuple["ReadOnlyCell", ...], formulas: _Formulas, header: Header, hints: ColumnHints
) -> RowError | None:
    """The error for a formula that failed or was never calculated, in a column that is used."""
    for column, cell in zip(header.names, cells, strict=False):
        if cell.data_type == "e" and hints.is_used(column):
            return RowError(f"The cell {cell.coordinate} shows the error {cell.value}. Mend its formula.", "bad_cell")
        if not cell.value and hints.may_be_used(column) and formulas.is_uncalculated(cell):
            remedy = "Open the workbook in a spreadsheet program, recalculate it and save it."
            return RowError(f"The formula in {cell.coordinate} has no saved value. {remedy}", "bad_cell")
    return None


def _cell_text(cell: "ReadOnlyCell", *, exact: bool = False) -> str:
    """A cell as the text that the sheet shows. An `exact` number, such as a weight, keeps all its digits."""
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return str(value) if exact else _number_text(value, cell.number_format)
        case datetime() if value.time() == time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case date() | time():
            return str(value)
    return re.sub("\r\n?", "\n", _ESCAPE.sub(lambda match: chr(int(match[1], 16)), str(value)))


def _number_text(value: float, number_format: str) -> str:
    # The sections are for positive numbers, negative ones and zero. The third often shows a dash, so it is left out.
    signed = ";".join(number_format.split(";")[:2])
    if "0" in signed and not _LOSSY_FORMAT.search(signed) and abs(value) < 1e15:
        return format_value(value, signed).strip()
    # Excel keeps 15 digits, so 0.1 + 0.2 is 0.3.
    return f"{Decimal(value if isinstance(value, int) else f'{value:.15g}'):f}"
