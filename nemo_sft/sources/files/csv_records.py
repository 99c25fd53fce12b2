"""Delimited text, a record at a time."""

import csv
import re

from nemo_sft.formats.values import MAX_ROW_SIZE, too_large
from nemo_sft.sources.files.text import Lines

# The csv module sets aside up to eight bytes for each character of a cell, so a longer record is split here.
_LONG_RECORD = 1 << 20
_WITHIN_QUOTES = re.compile(r'(?:[^"]++|"")*+')


class _LongRecordError(Exception):
    pass


class Records:
    def __init__(self, lines: Lines, delimiter: str, spaced: bool) -> None:
        # The limit is the process's, and by default too low for a long document.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * _LONG_RECORD))
        self._lines, self._delimiter = lines, delimiter
        self._reader = csv.reader(iter(self._feed, ""), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        quoted, bare = f'"(?P<quoted>{_WITHIN_QUOTES.pattern})(?P<closed>"?)', f"(?P<bare>[^\n{delimiter}]*)"
        self._cell = re.compile(f"{' *' if spaced else ''}(?:{quoted}|{bare})")
        # The text of the latest record.
        self.pieces: list[str] = []
        self._size = 0

    def next_cells(self) -> list[str] | None:
        """None at the end. Raises csv.Error for a misplaced quote, and RowError for a record that is too large."""
        self.pieces, self._size = [], 0
        try:
            return next(self._reader, None)
        except _LongRecordError:
            return self._split_long()

    def _read(self) -> str:
        # More of a record is needed only within quotes, where many lines can be taken at once.
        text = (self._size and self._lines.read_run(_WITHIN_QUOTES)) or self._lines.readline()
        if text:
            self.pieces.append(text)
            self._size += len(text)
        if self._size > MAX_ROW_SIZE:
            raise too_large()
        return text

    def _feed(self) -> str:
        text = self._read()
        if self._size > _LONG_RECORD:
            raise _LongRecordError
        return text

    def _split_long(self) -> list[str]:
        cells, text, position = [], "".join(self.pieces), 0
        while cell := self._cell.match(text, position):
            if cell["closed"] == "":
                text, position = "".join([text[position:], *self._rest_of_cell()]), 0
                continue
            cells.append(cell["quoted"].replace('""', '"') if cell["closed"] else cell["bare"])
            following, position = text[cell.end() : cell.end() + 1], cell.end() + 1
            if following in ("", "\n"):
                break
            if following != self._delimiter:
                raise csv.Error(f"{self._delimiter!r} expected after a closing quote")
        return cells

    def _rest_of_cell(self) -> list[str]:
        start = len(self.pieces)
        while text := self._read():
            if not _WITHIN_QUOTES.fullmatch(text):
                return self.pieces[start:]
        raise csv.Error("unexpected end of data")
