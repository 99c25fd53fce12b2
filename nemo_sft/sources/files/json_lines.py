"""JSON Lines."""

import re
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import orjson

from nemo_sft.core.errors import RowError
from nemo_sft.formats.values import MAX_ROW_SIZE, parse_json, too_large
from nemo_sft.sources.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, NumberedRows
from nemo_sft.sources.files.data_file import DataFile
from nemo_sft.sources.files.text import undecodable

_BOM = "\ufeff".encode()
# Also the mark of a file that was appended to this one, and DOS's end of file.
_BLANK_RUN = re.compile(rb"\n*[\s\x1a%b]*" % _BOM)
# orjson sets aside over ten times a line's size, so a longer line goes to the standard parser.
_LONG_LINE = 1 << 20
# orjson reads an integer beyond 64 bits as a float, so rows that may hold one go to the standard parser.
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19


def line_blocks(file: DataFile, head: bytes, encoding: str, scale: int) -> Iterator[Block]:
    """Plain UTF-8 in a local file is left there for the worker to read; anything else is carried."""
    line_size = len(head) / max(head.count(b"\n"), 1)
    # Lines too short to be rows are blank, and say nothing of the rows' size.
    size = scale * (BLOCK_BYTES if line_size < 3 else min(BLOCK_BYTES, int(BLOCK_ROWS * line_size) + 1))
    is_plain = encoding in ("utf-8", "utf-8-sig") and not file.compression and (b"\n" in head or b"\r" not in head)
    in_place = is_plain and file.is_local
    line, start = 1, 0
    with file.open(None if is_plain else encoding) as (content, raw):
        while data := _read_whole_lines(content, size):
            rows, lines = _count(data)
            read = partial(_read_range, file, start, len(data), line) if in_place else partial(_parse_lines, data, line)
            yield Block(raw.tell() - start, rows, read)
            line, start = line + lines, raw.tell()


def _read_whole_lines(content: IO[Any], size: int) -> bytes:
    data = content.read(size) + (rest := content.readline(MAX_ROW_SIZE + 1))
    # Enough of an oversized line has been kept to refuse it.
    while len(rest) > MAX_ROW_SIZE and rest[-1:] not in ("\n", b"\n"):
        rest = content.readline(MAX_ROW_SIZE + 1)
    return data if isinstance(data, bytes) else data.encode(errors="surrogateescape")


def _count(data: bytes) -> tuple[int, int]:
    """Rows, and lines."""
    rows = blanks = expected = 0
    for start, end in _filled_lines(data):
        if start != expected:
            blanks += data.count(b"\n", expected, start)
        rows, expected = rows + 1, end + 1
    return rows, rows + blanks + data.count(b"\n", expected)


def _filled_lines(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each line that is not blank starts and ends. A run of blank lines is passed in one step."""
    start, size = 0, len(data)
    while start < size:
        if data[start] != 0x7B and (blank := _BLANK_RUN.match(data, start)):
            if blank.end() == size:
                return
            start = data.rfind(b"\n", start, blank.end()) + 1 or start
        end = data.find(b"\n", start)
        end = size if end < 0 else end
        yield start, end
        start = end + 1


def _read_range(file: DataFile, start: int, size: int, first_line: int) -> NumberedRows:
    with file.open() as (content, _):
        content.seek(start)
        data = content.read(size)
    file.require_unchanged()
    return _parse_lines(data, first_line)


def _parse_lines(data: bytes, first_line: int) -> NumberedRows:
    check_numbers = _may_hold_long_number(data)
    number, expected = first_line, 0
    for start, end in _filled_lines(data):
        if start != expected:
            number += data.count(b"\n", expected, start)
        if end - start > MAX_ROW_SIZE:
            row: Any = too_large()
        elif end - start > _LONG_LINE or (check_numbers and _LONG_NUMBER in data[start:end].translate(_DIGITS_AS_ZERO)):
            row = _parse_exactly(memoryview(data)[start:end])
        else:
            try:
                row = orjson.loads(data[start:end])
            except orjson.JSONDecodeError:
                row = _parse_exactly(memoryview(data)[start:end])
        yield number, row
        number, expected = number + 1, end + 1


def _may_hold_long_number(data: bytes) -> bool:
    """Such a number covers three of every sixth byte in a row, so most of the data need not be read."""
    sample = data[::6].translate(_DIGITS_AS_ZERO)
    at = sample.find(b"000")
    while at >= 0 and not data[6 * at : 6 * at + 13].isdigit():
        at = sample.find(b"000", at + 1)
    return at >= 0


def _parse_exactly(line: memoryview) -> Any:
    text = str(line, "utf-8-sig", "surrogateescape").rstrip("\r\x1a")
    try:
        return undecodable(text) or parse_json(text, "The line")
    except RowError as error:
        return error
