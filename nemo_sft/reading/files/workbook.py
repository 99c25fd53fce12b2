"""Excel workbooks. Every cell becomes the text that the sheet shows."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from typing import IO, TYPE_CHECKING

from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.reading.files.delimited import HEADER_WITHIN, Header, choose_header, named_row, warn_of_title
from nemo_sft.reading.files.hints import ColumnHints

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

# Real sheets unpack to 5 to 30 times their size. The library holds all their distinct texts in memory.
_ALWAYS_UNPACKED, _MOST_UNPACKED, _MOST_GROWTH = 32 << 20, 1 << 30, 200
_LAST_ROW = 1 << 20
_ESCAPE = re.compile("_x(00[01][0-9A-F])_")
# Digits with text around them, as in 0.00%, 000 and "$"#,##0. Fractions and exponents are not among them.
_LITERAL = r'(?:"[^"]*"|\\.|_.|\*.|\[[^\]<>=]*\]|[ $€£¥%()+-])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*[0,]*0)(?:\.(0*)(#*))?({_LITERAL})")
_MARKUP = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].')
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


def workbook_rows(content: IO[bytes], name: str, hints: ColumnHints) -> Iterator[tuple[int, object, int]]:
    """Each row with its number in the sheet and its size."""
    with _reporting(name):
        stored = content.read()
        _require_bounded(stored, name)
        with closing(_load(stored, cached_values=True)) as book:
            if not (found := _choose_sheet(book, name, hints)):
                return
            sheet, header = found
            # Not started until a cell has no value.
            formulas = _formula_rows(stored, sheet.title, name)
            for number, cells in islice(_numbered(sheet, name), header.line, None):
                texts = list(map(_shown, cells))
                error = _unusable_cell(number, cells, formulas, header, hints) if cells else None
                if error or any(texts):
                    names = header.names + [""] * (len(texts) - len(header.names))
                    row = error or named_row(texts + [""] * (len(names) - len(texts)), names)
                    if row is not None:
                        yield number, row, sum(map(len, texts))


@contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    except (SFTDataError, ImportError, MemoryError, Warning):
        raise
    except Exception as error:  # The errors of zip, XML and openpyxl have no common base.
        raise SFTDataError(
            f"{name} cannot be read as an Excel workbook ({type(error).__name__}: {error}). Save it again, or as CSV."
        ) from error


def _require_bounded(stored: bytes, name: str) -> None:
    """`zipfile` unpacks no more than an entry declares."""
    with zipfile.ZipFile(io.BytesIO(stored)) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    if size > min(max(_ALWAYS_UNPACKED, _MOST_GROWTH * len(stored)), _MOST_UNPACKED):
        raise SFTDataError(f"{name} would unpack to {size >> 20:,} MiB, too much for its size. Save the sheet as CSV.")


def _load(stored: bytes, *, cached_values: bool) -> "Workbook":
    from openpyxl import load_workbook

    with warnings.catch_warnings():
        # They are about styles and extensions.
        warnings.filterwarnings("ignore", module="openpyxl")
        return load_workbook(io.BytesIO(stored), read_only=True, data_only=cached_values, keep_links=False)


def _numbered(sheet: "ReadOnlyWorksheet", name: str) -> Iterator[tuple[int, tuple["ReadOnlyCell", ...]]]:
    # Some writers declare too small a sheet, and the rest would be skipped.
    sheet.reset_dimensions()
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > _LAST_ROW:
            raise SFTDataError(f"{name} has a row beyond the last that Excel allows. Save the sheet as CSV.")
        yield number, cells


def _choose_sheet(book: "Workbook", name: str, hints: ColumnHints) -> tuple["ReadOnlyWorksheet", Header] | None:
    filled = []
    for sheet in book.worksheets:
        rows = ((number, [_shown(cell).strip() for cell in cells]) for number, cells in _numbered(sheet, name))
        if lines := list(islice((Header(number, names) for number, names in rows if any(names)), HEADER_WITHIN)):
            filled.append((sheet, lines))
    tables = [each for each in filled if any(hints.make_a_row(line.names) for line in each[1])] or filled
    if len(tables) > 1:
        titles = ", ".join(repr(sheet.title) for sheet, _ in tables)
        raise SFTDataError(f"{name} has several sheets of data: {titles}. Save each that you want as its own file.")
    if not tables:
        return None
    [(sheet, lines)] = tables
    if others := ", ".join(repr(other.title) for other, _ in filled if other is not sheet):
        warnings.warn(f"{name}: only the sheet {sheet.title!r} is read, not {others}.", stacklevel=2)
    # A title is one cell, so it is no header while a longer line follows.
    header = choose_header(
        lines if any(hints.make_a_row(each.names) for each in lines) else _widest(lines), name, hints
    )
    warn_of_title(header, lines[0].line, name)
    return sheet, header


def _widest(lines: list[Header]) -> list[Header]:
    return [line for line in lines if sum(map(bool, line.names)) > 1] or lines


def _formula_rows(stored: bytes, title: str, name: str) -> Iterator[tuple[int, tuple["ReadOnlyCell", ...]]]:
    with closing(_load(stored, cached_values=False)) as book:
        yield from _numbered(book[title], name)


def _unusable_cell(
    number: int,
    cells: tuple["ReadOnlyCell", ...],
    formulas: Iterator[tuple[int, tuple["ReadOnlyCell", ...]]],
    header: Header,
    hints: ColumnHints,
) -> RowError | None:
    """A formula that failed or was never calculated, in a column that is trained on."""
    written = None
    for index, (column, cell) in enumerate(zip(header.names, cells, strict=False)):
        if cell.data_type == "e" and hints.is_used(column):
            return RowError(f"The cell {cell.coordinate} shows the error {cell.value}. Mend its formula.", "bad_cell")
        # A cell that the file does not mention has no coordinate.
        if cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate") and hints.is_used(column):
            written = written or next(row for at, row in formulas if at == number)
            if written[index].data_type == "f":
                remedy = "Open the workbook in a spreadsheet program and save it."
                return RowError(f"The formula in {cell.coordinate} has no saved value. {remedy}", "bad_cell")
    return None


def _shown(cell: "ReadOnlyCell") -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _shown_number(value, cell.number_format)
        case datetime() if value.time() == time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case date() | time():
            return str(value)
    return re.sub("\r\n?", "\n", _ESCAPE.sub(lambda match: chr(int(match[1], 16)), str(value)))


def _shown_number(value: float, number_format: str) -> str:
    # Excel shows 15 digits, so 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    sections = number_format.split(";")
    has_own_sign = number < 0 and len(sections) > 1
    if not (match := _NUMBER_FORMAT.fullmatch(sections[has_own_sign])):
        return f"{number:f}"
    before, whole, zeros, optional, after = match.groups("")
    scale = 100 if "%" in _MARKUP.sub("", before + after) else 1
    rounded = (abs(number) * scale).quantize(Decimal(1).scaleb(-len(zeros + optional)), context=_ROUNDING)
    digits, _, decimals = format(rounded, ",f" if "," in whole else "f").partition(".")
    decimals = decimals.rstrip("0").ljust(len(zeros), "0")
    before, after = (_MARKUP.sub(r"\1\2\3", text) for text in (before, after))
    sign = "-" if number < 0 and rounded and not has_own_sign else ""
    return f"{sign}{before}{digits.zfill(whole.count('0'))}{'.' if decimals else ''}{decimals}{after}".strip()
