"""Write options.md from the option table. Run this after changing the table."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from nemo_sft.core.options import TYPES, Stage, described, names_at

PAGE = Path(__file__).with_name("options.md")
_OPENING = """\
# Options

<!-- Written by docs/write_options.py. Edit nemo_sft/core/options.py instead. -->

The factories and both trainers take these as keywords, and the command takes them as flags. A trainer gives each
option to every source that can take it. An option that applies to no source is refused, never ignored.
"""


def _entry(name: str) -> str:
    choices = get_args(TYPES[name]) if get_origin(TYPES[name]) is Literal else ()
    values = ", ".join(f"`{choice}`" for choice in choices if choice)
    return f"- `{name}`{f' ({values})' if values else ''}: {described(name)}\n"


def text() -> str:
    return _OPENING + "".join(f"\n## {stage.value}\n\n" + "".join(map(_entry, names_at(stage))) for stage in Stage)


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
