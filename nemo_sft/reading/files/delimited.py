"""CSV and TSV, as programs and spreadsheets write them. Every cell is text."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.core.options import Options
from nemo_sft.reading.files.text import undecodable
from nemo_sft.reading.formats.detection import KNOWN_COLUMNS, detect
from nemo_sft.reading.values import MAX_ROW_SIZE, fold_name, too_large

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30
_QUOTING = 'Put a cell that holds the delimiter, a quote or a line break in quotes, and double its own quotes ("").'


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    # The writer put a space after each delimiter.
    spaced: bool


class HeaderHints(NamedTuple):
    """All that the options say about a header."""

    mapped: tuple[str, ...]
    wanted: tuple[str, ...]

    @classmethod
    def of(cls, options: Options) -> "HeaderHints":
        mapped = tuple(map(fold_name, (options.columns or {}).values()))
        if mapped or options.preprocessing is None:
            return cls(mapped, mapped)
        names = (getattr(options.preprocessing, name, None) for name in ("prompt_column", "completion_column"))
        return cls(mapped, tuple(map(fold_name, names)))


def find_header(head: str, name: str, usual_delimiter: str, hints: HeaderHints) -> Header | None:
    """The first line that names a format's columns; failing that, the first with the most cells."""
    candidates = []
    for number, line in enumerate(islice(io.StringIO(head, newline=None), _HEADER_WITHIN), 1):
        for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS):
            names = [
                cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            ]
            if any(names):
                spaced = delimiter != "\t" and 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                candidates.append(Header(number, names, delimiter, spaced))
    if not candidates:
        return None
    known = [header for header in candidates if _names_a_format(header.names, hints.wanted)]
    first = min(header.line for header in known or candidates)
    header = max((each for each in known or candidates if each.line == first), key=lambda each: len(each.names))
    used = KNOWN_COLUMNS.union(hints.mapped)
    for column in header.names:
        if header.names.count(column) > 1 and fold_name(column) in used:
            raise SFTDataError(f"{name}, line {header.line}: the column {column!r} appears twice. Rename one.")
    if header.line > candidates[0].line and not re.match(r'"?sep=', head):
        warnings.warn(f"{name}: the header is on line {header.line}; the lines above it are not read.", stacklevel=2)
    return header


def _names_a_format(names: list[str], wanted: tuple[str, ...]) -> bool:
    folded = tuple(map(fold_name, names))
    return all(column in folded for column in wanted) if wanted else detect(folded) is not None


def table_rows(content: IO[str], name: str, header: Header) -> Iterator[tuple[int, Any, int]]:
    """Each row with its line and its size."""
    # The limit is the process's, and by default too low for a long document.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))
    for _ in range(header.line):
        content.readline()
    line = header.line + 1
    record: list[str] = []

    def lines() -> Iterator[str]:
        size = 0
        while text := content.readline(MAX_ROW_SIZE + 1):
            size = size + len(text) if record else len(text)
            if size > MAX_ROW_SIZE:
                raise SFTDataError(f"{name}, line {line}: {too_large()} Or is a quote left open?")
            record.append(text)
            yield text

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        try:
            row = _row(next(reader), header)
        except StopIteration:
            return
        except csv.Error as error:
            detail = f"A quote is misplaced or never closed ({error}). {_QUOTING}"
            if len(record) > 1:
                # The rows that it swallowed cannot be counted, so this one cannot just be dropped.
                raise SFTDataError(f"{name}, line {line}: {detail}") from None
            # Many TSV writers never quote, and a cell may then begin with a quotation.
            unquoted = header.delimiter == "\t"
            row = _row(record[0].removesuffix("\n").split("\t"), header) if unquoted else RowError(detail, "bad_csv")
        if row is not None:
            text = "".join(record)
            yield line, undecodable(text) or row, len(text)
        line += len(record)
        record.clear()


def _row(cells: list[str], header: Header) -> dict[str, str] | RowError | None:
    """None for a blank row, and for the header repeated where two files were joined."""
    if not any(cell.strip(" \t\xa0\x1a") for cell in cells):
        return None
    if [cell.lstrip("\ufeff").strip() for cell in cells] == header.names:
        return None
    width = max(index for index, name in enumerate(header.names, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        start = repr(cells[0][:30])
        return RowError(
            f"The header has {width} cells, but the row that starts {start} has {len(cells)}. {_QUOTING}", "bad_csv"
        )
    return {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
