"""Inspected rows in a terminal. Colour only repeats what the margin and the brackets say."""

from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from nemo_sft.audit.findings import severity_of
from nemo_sft.audit.inspected import InspectedRow
from nemo_sft.audit.pieces import Piece, Run, runs_of
from nemo_sft.audit.render.terminal import SEVERITY_STYLES, one_line, print_indented, visible

_MARGINS = {"trained": ("TRAINED", "┃", "bold green"), "ignored": ("ignored", "│", "dim"), "cut": ("cut", "┆", "red")}
# Two shades tell neighbouring tokens apart. Each sets both colours, to suit light and dark terminals alike.
_SHADES = {
    "trained": ("color(16) on color(114)", "color(16) on color(157)"),
    "ignored": ("color(252) on color(236)", "color(252) on color(238)"),
    "cut": ("color(174) on color(234)", "color(174) on color(236)"),
}
_MARGIN_WIDTH, _WEIGHT_WIDTH = 11, 10
_LONGEST_CUT = 60


def print_legend(console: Console) -> None:
    legend = Text.assemble(
        ("TRAINED", _SHADES["trained"][0]),
        " the model writes it   ",
        ("ignored", _SHADES["ignored"][1]),
        " only reads it   ",
        ("cut", _SHADES["cut"][0]),
        " never sees it\n",
        ("⟦…⟧ control token   ↵ newline   ⇥ tab   · space at an edge", "dim"),
    )
    print_indented(console, legend, 0)


def print_row(
    console: Console, row: InspectedRow, *, table: bool = False, full: bool = False, word: Callable[[str], str] = str
) -> None:
    """`word` rewords the pipeline's advice."""
    summary_style = {"refused": SEVERITY_STYLES["error"], "dropped": SEVERITY_STYLES["warning"], "kept": "dim"}[
        row.outcome
    ]
    console.print(Text.assemble((one_line(row.origin), "bold"), "  ", (row.summary, summary_style)), soft_wrap=True)
    for number, pieces in enumerate(row.examples, 1):
        if len(row.examples) > 1:
            console.print(Text(f" example {number} of {len(row.examples)}", "italic"))
        if table:
            lines = _table_lines(pieces, row.is_weighted)
        else:
            runs = runs_of(pieces, longest_cut=None if full else _LONGEST_CUT)
            width = max(console.width - _MARGIN_WIDTH - _WEIGHT_WIDTH * row.is_weighted, 10)
            lines = (line for run in runs for line in _run_lines(run, width, row.is_weighted))
        console.print(Text("\n").join(lines), soft_wrap=True)
    if not row.examples and row.excerpt:
        print_indented(console, Text(one_line(row.excerpt), "dim"), 1)
    for problem in row.problems:
        severity = severity_of(problem.reason, row.outcome)
        label = (f"{severity}: ", SEVERITY_STYLES[severity])
        print_indented(console, Text.assemble(label, visible(word(problem.detail))), 1)


def _shown(piece: Piece) -> str:
    text = visible(piece.text.replace("\t", "⇥")).replace("\n", "↵\n")
    return f"⟦{text}⟧" if piece.control else text


def _style(piece: Piece, index: int) -> str:
    return _SHADES[piece.state][index % 2] + (" bold" if piece.control else "")


def _weight(weight: float, shown: bool) -> str:
    return (f"×{weight:.3g}" if weight else "").ljust(_WEIGHT_WIDTH) if shown else ""


def _run_lines(run: Run, width: int, weighted: bool) -> Iterator[Text]:
    text = Text()
    for index, piece in enumerate(run.head):
        text.append(_shown(piece), _style(piece, index))
    if run.hidden:
        text.append(f" … {run.hidden:,} more tokens … ", "italic")
    for index, piece in enumerate(run.tail):
        text.append(_shown(piece), _style(piece, index))
    # Which side of a boundary a space falls on matters, and would not show.
    plain = text.plain
    plain = plain.lstrip(" ").rjust(len(plain), "·")
    text.plain = plain.rstrip(" ").ljust(len(plain), "·")
    label, bar, style = _MARGINS[run.state]
    for line in text.divide(_breaks(text.plain, width)):
        line.remove_suffix("\n")
        yield Text.assemble((f" {label:>7} {_weight(run.weight if label else 0, weighted)}{bar} ", style), line)
        label = ""


def _breaks(text: str, width: int) -> list[int]:
    """Where lines start. Rich's own wrapping would swallow the spaces at a break."""
    starts, cells, space = [0], 0, 0
    for index, character in enumerate(text[:-1] if text.endswith("\n") else text):
        if character == "\n":
            starts.append(index + 1)
            cells = 0
            continue
        cells += cell_len(character)
        if cells > width:
            starts.append(space if space > starts[-1] + width // 2 else index)
            cells = cell_len(text[starts[-1] : index + 1])
        if character == " ":
            space = index + 1
    return starts[1:]


def _table_lines(pieces: Sequence[Piece], weighted: bool) -> Iterator[Text]:
    yield Text(f" {'':>7} {'weight'.ljust(_WEIGHT_WIDTH) * weighted}  {'index':>6} {'id':>7}  text", "dim")
    position = 0
    for piece in pieces:
        label, bar, style = _MARGINS[piece.state]
        text = Text(_shown(piece).replace("\n", "").replace(" ", "·"), _style(piece, 0))
        for id_ in piece.ids:
            index = "" if piece.state == "cut" else position
            margin = f" {label:>7} {_weight(piece.weight, weighted)}{bar} "
            yield Text.assemble((margin, style), f"{index:>6} {id_:>7}  ", text)
            position += piece.state != "cut"
            text = Text("(continued)", "dim")
