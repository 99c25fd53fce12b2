"""CSV and TSV, as programs and spreadsheets write them. Every cell is text."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.sources.files.csv_records import Records
from nemo_sft.sources.files.hints import ColumnHints
from nemo_sft.sources.files.text import BLANK_RUN, Lines, undecodable

HEADER_WITHIN = 30
_DELIMITERS = ",;\t|"
# Cells with no space after their delimiter, or of one word each.
_LIKE_A_HEADER = re.compile(r'[^,;\t|]*+(?:[,;\t|](?! )[^,;\t|]*+)+(?<!,)|[\w"]++(?: ?[,;|] [\w"]++)+')
_LIKE_A_NAME = re.compile(r"[\w -]{0,30}")
_QUOTING = 'Put a cell that holds the delimiter, a quote or a line break in quotes, and double its own quotes ("").'


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str = ""
    # The writer put a space after each delimiter.
    spaced: bool = False


def find_header(head: str, blank_lines: int, name: str, usual_delimiter: str, hints: ColumnHints) -> Header | None:
    """`head` is the text that follows the file's first `blank_lines` lines."""
    if not (candidates := _candidates(head, blank_lines, usual_delimiter)):
        return None
    header = choose_header(candidates, name, hints)
    if not re.match(r'"?sep=', head):
        warn_of_title(header, candidates[0], name)
    return header


def _candidates(head: str, blank_lines: int, usual_delimiter: str) -> list[Header]:
    candidates = []
    for number, line in enumerate(islice(io.StringIO(head, newline=None), HEADER_WITHIN), blank_lines + 1):
        for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS) if line.strip() else ():
            names = [
                cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            ]
            if any(names):
                spaced = delimiter != "\t" and 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                candidates.append(Header(number, names, delimiter, spaced))
    return candidates


def _likeliest(candidates: list[Header], hints: ColumnHints) -> Header:
    """The first line that names a format's columns, or else a request's, or else the first; in the most cells."""
    known = [header for header in candidates if hints.make_a_row(header.names)]
    known = known or [header for header in candidates if hints.make_a_request(header.names)] or candidates
    return max((each for each in known if each.line == known[0].line), key=lambda each: len(each.names))


def choose_header(candidates: list[Header], name: str, hints: ColumnHints) -> Header:
    header = _likeliest(candidates, hints)
    for column in header.names:
        if header.names.count(column) > 1 and hints.is_used(column):
            raise SFTDataError(f"{name}, line {header.line}: the column {column!r} appears twice. Rename one.")
    return header


def warn_of_title(header: Header, first: Header, name: str) -> None:
    """Only the user knows whether those lines are a title, or rows and instructions that were meant to be trained."""
    if header.line > first.line:
        start = " ".join(filter(None, first.names))[:60]
        unread = f"the lines above it, which start {start!r}, are not read. If they are only a title, all is well"
        warnings.warn(f"{name}: the header is on line {header.line}; {unread}.", stacklevel=2)


def is_table(head: str, hints: ColumnHints, *, among_documents: bool) -> bool:
    """Whether a .txt file is a table and not prose: it has a header, and the lines below have as many cells.

    Among documents, the header must also look like one, since a line of prose may have tabs or commas too.
    """
    first, *rest = list(islice(io.StringIO(head, newline=None), HEADER_WITHIN)) or [""]
    if among_documents:
        rest = [line if _LIKE_A_HEADER.fullmatch(line[:1000].rstrip()) else "\n" for line in rest]
    if not (candidates := _candidates("".join([first, *rest]), 0, "\t")):
        return False
    header = _likeliest(candidates, hints)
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


def table_rows(content: IO[str], name: str, header: Header) -> Iterator[tuple[int, Any, int]]:
    """Each row with its line and its size."""
    source = Lines(content)
    for _ in range(header.line - source.skip(BLANK_RUN)):
        source.readline()
    empty_rows = re.compile(rf"\n*[\n \t\xa0\x1a{header.delimiter}]*")
    records = Records(source, header.delimiter, header.spaced)
    line = header.line + 1
    while True:
        try:
            if (cells := records.next_cells()) is None:
                return
            row = named_row(cells, header.names)
        except RowError as error:
            raise SFTDataError(f"{name}, line {line}: {error} Or is a quote left open?") from None
        except csv.Error as error:
            detail = f"A quote is misplaced or never closed ({error}). {_QUOTING}"
            if len(records.pieces) > 1:
                # The rows that it swallowed cannot be counted, so this one cannot just be dropped.
                raise SFTDataError(f"{name}, line {line}: {detail}") from None
            # Many TSV writers never quote, and a cell may then begin with a quotation.
            cells = records.pieces[0].removesuffix("\n").split("\t")
            row = named_row(cells, header.names) if header.delimiter == "\t" else RowError(detail, "bad_csv")
        text = "".join(records.pieces)
        if row is None:
            line += source.skip(empty_rows)
        else:
            yield line, undecodable(text) or row, len(text)
        line += text.count("\n")


def named_row(cells: list[str], names: list[str]) -> dict[str, str] | RowError | None:
    """None for a blank row, and for the header repeated where two files were joined."""
    if not any(cell.strip(" \t\xa0\x1a") for cell in cells):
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
