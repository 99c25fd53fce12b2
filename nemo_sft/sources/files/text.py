"""Bytes to text, and text to lines."""

import codecs
import json
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import IO

import charset_normalizer

from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.formats.values import MAX_ROW_SIZE, too_large
from nemo_sft.sources.files.data_file import HEAD_BYTES

# A run of one character is matched several times as fast as a run of a class.
BLANK_RUN = re.compile(r"\n*[\s\ufeff\x1a]*")
_ANYTHING = re.compile(".*", re.DOTALL)
_READ_AHEAD = 1 << 16


def text_encoding(head: bytes, given: str | None, name: str, *, is_table: bool = False) -> str:
    """A byte-order mark overrules the caller. Only a table, which Excel may have saved, can be Windows-1252."""
    if given is not None and not head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            "".encode(given)
        except LookupError:
            raise OptionError(f"encoding={given!r} is not a text encoding. Try 'utf-8' or 'cp1252'.") from None
        return codecs.lookup(given).name
    unicode = json.detect_encoding(head)
    if not is_table or unicode != "utf-8":
        return unicode
    # The head may end in the middle of a character.
    lines = head.rpartition(b"\n")[0] if len(head) == HEAD_BYTES else head
    # Left to choose, detectors take UTF-8 with one bad byte for Windows-1252, which would garble every other row.
    has_no_utf8 = not lines.isascii() and lines.decode(errors="ignore").isascii()
    if has_no_utf8 and charset_normalizer.from_bytes(lines, cp_isolation=["cp1252"]):
        warnings.warn(f"{name} is not UTF-8 and is read as Windows-1252. Pass encoding= to choose.", stacklevel=2)
        return "cp1252"
    return unicode


def undecodable(text: str) -> RowError | None:
    """The error for text that `DataFile.open` could not decode."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        byte, near = ord(text[error.start]) & 0xFF, text[max(error.start - 20, 0) : error.start]
        return RowError(
            f"The byte 0x{byte:02x} after {near!r} is not valid UTF-8 or the encoding given. "
            'Save the file as UTF-8, or name its encoding, such as encoding="cp1252" for Windows-1252.',
            "bad_encoding",
        )
    return None


class Lines:
    """A text's lines, where a long run of them that needs no attention costs no work for each."""

    def __init__(self, content: IO[str]) -> None:
        self._content = content
        # Whole lines that were read ahead.
        self._held, self._position = "", 0

    def readline(self) -> str:
        """Longer than the limit on a row only if it is cut off there."""
        if self._position == len(self._held):
            return self._content.readline(MAX_ROW_SIZE + 1)
        return self._take(self._held.find("\n", self._position) + 1 or len(self._held))

    def read_run(self, run: re.Pattern[str]) -> str:
        """Some of the next whole lines, as far as the pattern matches; empty once it does not cover a line."""
        if self._position == len(self._held):
            self._held, self._position = self._content.read(_READ_AHEAD) + self._content.readline(MAX_ROW_SIZE + 1), 0
        match = run.match(self._held, self._position)
        return self._take(self._held.rfind("\n", self._position, match.end() if match else 0) + 1 or self._position)

    def skip(self, run: re.Pattern[str]) -> int:
        """Pass over all such lines, and count them."""
        return sum(text.count("\n") for text in iter(partial(self.read_run, run), ""))

    def _take(self, end: int) -> str:
        text, self._position = self._held[self._position : end], end
        if end == len(self._held):
            self._held, self._position = "", 0
        return text


def first_lines(content: IO[str]) -> tuple[int, str]:
    """How many blank lines a text begins with, and its head after them."""
    lines = Lines(content)
    return lines.skip(BLANK_RUN), lines.read_run(_ANYTHING) or lines.readline()[:HEAD_BYTES]


def text_rows(content: IO[str]) -> Iterator[tuple[int, dict[str, str] | RowError, int]]:
    """Running text: each line that is not blank is a row. Each comes with its line and its size."""
    lines, number = Lines(content), 0
    while text := lines.readline():
        number += 1
        if len(text) > MAX_ROW_SIZE:
            yield number, too_large(), 0
            while text and not text.endswith("\n"):
                text = lines.readline()
        elif BLANK_RUN.fullmatch(text):
            number += lines.skip(BLANK_RUN)
        else:
            text = text.removesuffix("\n").lstrip("\ufeff")
            yield number, undecodable(text) or {"text": text}, len(text)


def whole_text(content: IO[str]) -> Iterator[tuple[int, dict[str, str] | RowError, int]]:
    """A document: one row, unless it is blank."""
    text = content.read(MAX_ROW_SIZE + 1)
    if len(text) > MAX_ROW_SIZE:
        limit = f"The file is over {MAX_ROW_SIZE >> 20} MiB, the limit of one row."
        yield 1, RowError(f'{limit} Split it into several files, or pass sample_by="line".', "too_large"), 0
    elif not BLANK_RUN.fullmatch(text):
        yield 1, undecodable(text) or {"text": text.lstrip("\ufeff")}, len(text)
