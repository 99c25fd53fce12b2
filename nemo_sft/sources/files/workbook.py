"""Excel workbooks. A cell becomes the text that the sheet shows, except that a weight keeps all its digits."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from typing import IO, TYPE_CHECKING

from nemo_sft.core.errors import OptionError, RowError, SFTDataError
from nemo_sft.formats.values import fold_name
from nemo_sft.sources.files.delimited import HEADER_WITHIN, Header, choose_header, named_row, warn_of_title
from nemo_sft.sources.files.hints import ColumnHints

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

# Real sheets unpack to 5 to 30 times their size. The library holds all their distinct texts in memory.
_ALWAYS_UNPACKED, _MOST_UNPACKED, _MOST_GROWTH = 32 << 20, 1 << 30, 200
_LAST_ROW = 1 << 20
_ROWS_AT_ONCE = 64
_ESCAPE = re.compile("_x(00[01][0-9A-F])_")
# Digits with text around them, as in 0.00%, 000 and "$"#,##0. Fractions and exponents are not among them.
_LITERAL = r'(?:"[^"]*"|\\.|_.|\*.|\[[^\]<>=]*\]|[ $€£¥%()+-])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*[0,]*0)(?:\.(0*)(#*))?({_LITERAL})")
_MARKUP = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].')
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


def workbook_rows(
    content: IO[bytes], name: str, hints: ColumnHints, title: str | None, all_wanted: Sequence[str]
) -> Iterator[tuple[int, object, int]]:
    """Each row of the sheet `title`, or else of the only sheet of data, with its number and its size."""
    with _reporting(name):
        stored = content.read()
        _require_bounded(stored, name)
        with closing(_load(stored, cached_values=True)) as book:
            _require_sheets(book, name, all_wanted)
            if not (found := _choose_sheet(book, name, hints, title)):
                return
            sheet, header = found
            formulas = _Formulas(stored, sheet.title, name)
            numeric = {index for index, column in enumerate(header.names) if fold_name(column) in hints.numeric}
            for number, cells in islice(_numbered(sheet, name), header.line, None):
                texts = [_shown(cell, exact=index in numeric) for index, cell in enumerate(cells)]
                error = _unusable_cell(cells, formulas, header, hints) if cells else None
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


@contextmanager
def _quietly() -> Iterator[None]:
    """openpyxl warns of the styles and extensions that it would lose in saving."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        yield


def _load(stored: bytes, *, cached_values: bool) -> "Workbook":
    from openpyxl import load_workbook

    with _quietly():
        return load_workbook(io.BytesIO(stored), read_only=True, data_only=cached_values, keep_links=False)


def _numbered(sheet: "ReadOnlyWorksheet", name: str) -> Iterator[tuple[int, tuple["ReadOnlyCell", ...]]]:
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


def _require_sheets(book: "Workbook", name: str, wanted: Sequence[str]) -> None:
    titles = [sheet.title for sheet in book.worksheets]
    for title in wanted:
        if title not in titles:
            raise OptionError(f"{name} has no sheet {title!r}. Pass sheet= one or more of {titles}.")


def _choose_sheet(
    book: "Workbook", name: str, hints: ColumnHints, title: str | None
) -> tuple["ReadOnlyWorksheet", Header] | None:
    filled = []
    for sheet in [book[title]] if title else book.worksheets:
        rows = ((number, [_shown(cell).strip() for cell in cells]) for number, cells in _numbered(sheet, name))
        if lines := list(islice((Header(number, names) for number, names in rows if any(names)), HEADER_WITHIN)):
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
    header = choose_header(
        lines if any(hints.make_a_row(each.names) for each in lines) else _widest(lines), place, hints
    )
    warn_of_title(header, lines[0], place)
    return sheet, header


def _widest(lines: list[Header]) -> list[Header]:
    return [line for line in lines if sum(map(bool, line.names)) > 1] or lines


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
        with closing(_load(stored, cached_values=False)) as book:
            yield from _numbered(book[title], name)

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
    """A formula that failed or was never calculated, in a column that is used."""
    for column, cell in zip(header.names, cells, strict=False):
        if cell.data_type == "e" and hints.is_used(column):
            return RowError(f"The cell {cell.coordinate} shows the error {cell.value}. Mend its formula.", "bad_cell")
        if not cell.value and hints.may_be_used(column) and formulas.is_uncalculated(cell):
            remedy = "Open the workbook in a spreadsheet program, recalculate it and save it."
            return RowError(f"The formula in {cell.coordinate} has no saved value. {remedy}", "bad_cell")
    return None


def _shown(cell: "ReadOnlyCell", *, exact: bool = False) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return str(value) if exact else _shown_number(value, cell.number_format)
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
