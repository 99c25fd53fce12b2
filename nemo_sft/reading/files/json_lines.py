"""JSON Lines."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import orjson

from nemo_sft.core.errors import RowError
from nemo_sft.reading.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, NumberedRows
from nemo_sft.reading.files.data_file import DataFile
from nemo_sft.reading.files.text import undecodable
from nemo_sft.reading.values import MAX_ROW_SIZE, parse_json, too_large

_BOM = "\ufeff".encode()
# Also the mark of a file that was appended to this one, and DOS's end of file.
_BLANK = b" \t\r\x0b\x0c\x1a" + _BOM
# orjson reads an integer beyond 64 bits as a float, so rows that may hold one go to the standard parser.
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19


def line_blocks(file: DataFile, head: bytes, encoding: str, scale: int) -> Iterator[Block]:
    """Plain UTF-8 in a local file is left there for the worker to read; anything else is carried."""
    line_size = len(head) / max(head.count(b"\n"), 1)
    size = scale * min(BLOCK_BYTES, int(BLOCK_ROWS * line_size) + 1)
    is_plain = encoding in ("utf-8", "utf-8-sig") and not file.compression and (b"\n" in head or b"\r" not in head)
    in_place = is_plain and file.is_local
    line, start = 1, 0
    with file.open(None if is_plain else encoding) as (content, raw):
        while data := _read_whole_lines(content, size):
            lines, rows = _count(data)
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
    """Lines, and those of them that are not blank."""
    lines = rows = start = 0
    while start < len(data):
        end = data.find(b"\n", start) + 1 or len(data)
        rows += data[start] == 0x7B or bool(data[start:end].strip(_BLANK + b"\n"))
        lines, start = lines + 1, end
    return lines, rows


def _read_range(file: DataFile, start: int, size: int, first_line: int) -> NumberedRows:
    with file.open() as (content, _):
        content.seek(start)
        data = content.read(size)
    file.require_unchanged()
    return _parse_lines(data, first_line)


def _parse_lines(data: bytes, first_line: int) -> NumberedRows:
    check_numbers = _LONG_NUMBER in data.translate(_DIGITS_AS_ZERO)
    for number, line in enumerate(data.split(b"\n"), first_line):
        if len(line) > MAX_ROW_SIZE:
            yield number, too_large()
        elif check_numbers and _LONG_NUMBER in line.translate(_DIGITS_AS_ZERO):
            yield number, _parse_exactly(line)
        elif line.startswith(b"{") or line.strip(_BLANK):
            try:
                row = orjson.loads(line)
            except orjson.JSONDecodeError:
                row = _parse_exactly(line)
            yield number, row


def _parse_exactly(line: bytes) -> Any:
    text = line.removeprefix(_BOM).rstrip(b"\r\x1a").decode(errors="surrogateescape")
    try:
        return undecodable(text) or parse_json(text, "The line")
    except RowError as error:
        return error
