"""Bytes to text."""

import codecs
import json
import warnings

import charset_normalizer

from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.reading.files.data_file import HEAD_BYTES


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
        text.encode()
    except UnicodeEncodeError as error:
        byte, near = ord(text[error.start]) & 0xFF, text[max(error.start - 20, 0) : error.start]
        return RowError(
            f"The byte 0x{byte:02x} after {near!r} is not valid UTF-8 or the encoding given. "
            'Save the file as UTF-8, or name its encoding, such as encoding="cp1252" for Windows-1252.',
            "bad_encoding",
        )
    return None
