"""A console on which data stays text."""

import io
import os
import re
from collections.abc import Callable
from typing import IO

from rich.console import Console
from rich.text import Text

from nemo_sft.core.errors import printable

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}

# These have no width, or end a line in some terminals.
_INVISIBLE = re.compile("[\u061c\u200b\u200e\u200f\u2028\u2029\u2060\ufeff]")


def open_console(stream: IO[str]) -> Console:
    """Markup and emoji codes are off, so no string that is printed can be taken for either."""
    plain = bool(os.environ.get("NO_COLOR"))
    return Console(
        file=stream,
        color_system=None if plain else "auto",
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
    )


def as_text(draw: Callable[[Console], None]) -> str:
    stream = io.StringIO()
    draw(Console(file=stream, width=100, color_system=None, markup=False, emoji=False, force_jupyter=False))
    return stream.getvalue().rstrip()


def visible(text: str) -> str:
    """With control and zero-width characters spelled out. Newlines stay."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], printable(text))


def one_line(value: object) -> str:
    return visible(str(value)).replace("\n", "\\n")


def print_indented(console: Console, text: Text, indent: int) -> None:
    for line in text.wrap(console, max(console.width - indent, 10)):
        line.rstrip()
        console.print(Text(" " * indent) + line, soft_wrap=True)
