"""Redraws inspect.svg from the command's real output: python docs/images/draw_inspect.py"""

import contextlib
import io
import re
from pathlib import Path

from click.testing import CliRunner
from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

from nemo_sft.cli import main
from nemo_sft.samples import CHAT

COMMAND = "inspect chat.jsonl -t HuggingFaceTB/SmolLM2-135M-Instruct --row 4 --seq-length 60 --overflow truncate"
WIDTH = 98
TERMINAL = {"FORCE_COLOR": "1", "NO_COLOR": None, "TERM": "xterm-256color", "COLORTERM": None, "COLUMNS": str(WIDTH)}
FONTS = 'ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace'


def draw() -> str:
    with contextlib.chdir(CHAT.parent):
        result = CliRunner().invoke(main, COMMAND.split(), env=TERMINAL, catch_exceptions=False)
    console = Console(file=io.StringIO(), record=True, width=WIDTH)
    console.print(Text.assemble(("$ ", "dim"), (f"nemo-sft {COMMAND}\n", "bold")))
    console.print(Text.from_ansi(result.stdout.rstrip()))
    # Rich's own template fetches a web font.
    template = re.sub(r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    template = template.replace("Fira Code, monospace", FONTS)
    return console.export_svg(title="", code_format=template, unique_id="inspect", font_aspect_ratio=0.602)


if __name__ == "__main__":
    Path(__file__).with_name("inspect.svg").write_text(draw(), "utf-8")
