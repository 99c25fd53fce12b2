"""Reports and inspected rows in a terminal. Data stays text, and colour only repeats what the words and marks say."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from nemo_sft.audit.findings import Finding, severity_of
from nemo_sft.audit.inspected import InspectedRow, Piece, Run, runs_of
from nemo_sft.audit.result import (
    CheckReport,
    TextTable,
    lengths_table,
    packing_table,
    percent,
    sharing_sentence,
    sources_table,
    training_sentence,
)
from nemo_sft.core.errors import amount, printable
from nemo_sft.core.examples import ImageFile
from nemo_sft.images.files import thumbnail_of

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}
_FATE_STYLES = {"refused": "bold red", "dropped": "bold yellow", "kept": "dim"}
# These have no width, or end a line in some terminals.
_INVISIBLE = re.compile("[\u061c\u200b\u200e\u200f\u2028\u2029\u2060\ufeff]")
ROWS_LISTED = 5
_MARGINS = {"trained": ("TRAINED", "┃", "bold green"), "ignored": ("ignored", "│", "dim"), "cut": ("cut", "┆", "red")}
# Two shades tell neighbouring tokens apart. Each sets both colours, to suit light and dark terminals alike.
_SHADES = {
    "trained": ("color(16) on color(114)", "color(16) on color(157)"),
    "ignored": ("color(252) on color(236)", "color(252) on color(238)"),
    "cut": ("color(174) on color(234)", "color(174) on color(236)"),
}
_MARGIN_WIDTH, _WEIGHT_WIDTH = 11, 10
_LONGEST_CUT = 60
_THUMBNAIL = (40, 20)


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
    """The text with control and zero-width characters spelled out. Newlines stay."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], printable(text))


def one_line(value: object) -> str:
    return visible(str(value)).replace("\n", "\\n")


def print_indented(console: Console, text: Text, indent: int) -> None:
    for line in text.wrap(console, max(console.width - indent, 10)):
        line.rstrip()
        console.print(Text(" " * indent) + line, soft_wrap=True)


def print_report(
    console: Console, report: CheckReport, rows_listed: int | None = ROWS_LISTED, reword: Callable[[str], str] = str
) -> None:
    """Print a report, with the problems and the verdict last, where they stay on screen. `reword` is `print_row`'s."""
    totals = report.totals
    names = [source.name for source in report.sources if source.role == "train"]
    title = one_line(names[0]) if len(names) == 1 else amount(len(names), "source")
    console.print(Text.assemble((title, "bold"), (f"  with {one_line(report.tokenizer)}", "dim")), soft_wrap=True)
    fates = {
        "kept": totals.rows_kept,
        "refused": totals.rows_refused,
        "dropped": totals.rows_dropped,
        "truncated": totals.rows_truncated,
    }
    rows = ", ".join(f"{count:,} {fate}" for fate, count in fates.items() if count or fate == "kept")
    supervised = f"{totals.supervised_tokens:,} supervised ({percent(totals.supervised_share)})"
    print_indented(console, Text(f"{amount(totals.rows_read, 'row')}: {rows}"), 2)
    print_indented(
        console, Text(f"{amount(totals.tokens, 'token')} in {amount(totals.examples, 'example')}: {supervised}"), 2
    )
    for label, text in totals.accounts.accounts():
        print_indented(console, Text(one_line(f"{label}: {text}")), 2)
    if training := training_sentence(report):
        print_indented(console, Text(one_line(training)), 2)
    if len(report.sources) > 1:
        _print_table(console, "Sources", sources_table(report))
    if report.lengths:
        _print_table(console, "Lengths before truncation", lengths_table(report))
        _print_table(console, "Packing", packing_table(report))
    if report.sharing:
        print_indented(console, Text(sharing_sentence(report)), 2)
    for finding in report.findings:
        _print_finding(console, finding, rows_listed, reword)
    mark, style = ("✓", "bold green") if report.ok else ("✗", "bold red")
    console.print()
    console.print(Text.assemble((f"{mark} {report.verdict}", style), f": {report.grounds}."))


def _print_table(console: Console, title: str, table: TextTable) -> None:
    console.print()
    console.print(Text(title, "bold"))
    cells = [[one_line(cell) for cell in row] for row in table.rows]
    widths = [max(map(len, column)) + 2 for column in zip(table.header, *cells, strict=True)]
    if sum(widths[1:]) + min(widths[0], 16) > console.width:
        # A squeezed table would break its numbers across lines.
        for name, *values in cells:
            facts = ", ".join(
                f"{label} {value}" for label, value in zip(table.header[1:], values, strict=True) if value
            )
            print_indented(console, Text(f"{name}: {facts}"), 2)
        return
    drawn = Table(box=None, header_style="dim", pad_edge=False)
    drawn.add_column(table.header[0], overflow="fold")
    for label in table.header[1:]:
        drawn.add_column(label, justify="right", no_wrap=True)
    for index, row in enumerate(cells):
        drawn.add_row(*map(Text, row), style="bold" if index == table.marked else None)
    console.print(Padding(drawn, (0, 0, 0, 2), expand=False))


def _print_finding(console: Console, finding: Finding, rows_listed: int | None, reword: Callable[[str], str]) -> None:
    console.print()
    label = (f"{finding.severity}: ", _SEVERITY_STYLES[finding.severity])
    count = f"  {finding.extent}" if finding.outcome else ""
    console.print(Text.assemble(label, (reword(finding.title), "bold"), count))
    if finding.advice:
        print_indented(console, Text(reword(finding.advice), "dim"), 2)
    previous = None
    for origin, _, detail in finding.problems(rows_listed if finding.outcome else None):
        # A place is never wrapped, so that it can be searched for and copied.
        place = Text(f"  {one_line(origin)}", "cyan")
        beside = finding.outcome == "kept" and finding.kind != "example_dropped"
        console.print(Text.assemble(place, f"  {one_line(detail)}" if beside and detail else ""), soft_wrap=True)
        if not beside:
            print_indented(console, Text("the same", "dim") if detail == previous else Text(visible(reword(detail))), 4)
        previous = detail
    if finding.outcome and rows_listed is not None and len(finding) > rows_listed:
        console.print(Text(f"  … and {len(finding) - rows_listed:,} more", "dim"))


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
    console: Console, row: InspectedRow, *, table: bool = False, full: bool = False, reword: Callable[[str], str] = str
) -> None:
    """Print a row's tokens and problems. `reword` turns the pipeline's advice into the command's flags."""
    console.print(
        Text.assemble((one_line(row.origin), "bold"), "  ", (row.summary, _FATE_STYLES[row.outcome])), soft_wrap=True
    )
    for number, pieces in enumerate(row.examples, 1):
        if len(row.examples) > 1:
            console.print(Text(f" example {number} of {len(row.examples)}", "italic"))
        if table:
            lines = _table_lines(pieces, row.is_weighted)
        else:
            runs = runs_of(pieces, longest_cut=None if full else _LONGEST_CUT)
            width = max(console.width - _MARGIN_WIDTH - _WEIGHT_WIDTH * row.is_weighted, 10)
            lines = (line for run in runs for line in _run_lines(run, width, row.is_weighted, console))
        console.print(Text("\n").join(lines), soft_wrap=True)
    if not row.examples and row.excerpt:
        print_indented(console, Text(one_line(row.excerpt), "dim"), 1)
    for problem in row.problems:
        severity = severity_of(problem.reason, row.outcome)
        label = (f"{severity}: ", _SEVERITY_STYLES[severity])
        print_indented(console, Text.assemble(label, visible(reword(problem.detail))), 1)


def _shown(piece: Piece) -> str:
    text = visible(piece.text.replace("\t", "⇥")).replace("\n", "↵\n")
    return f"⟦{text}⟧" if piece.control else text


def _style(piece: Piece, index: int) -> str:
    return _SHADES[piece.state][index % 2] + (" bold" if piece.control else "")


def _weight(weight: float, shown: bool) -> str:
    return (f"×{weight:.3g}" if weight else "").ljust(_WEIGHT_WIDTH) if shown else ""


def _thumbnail(file: ImageFile, width: int) -> Text:
    """An image on lines of its own. A half block shows two pixels, by its colour and its background."""
    text, image = Text(), thumbnail_of(file, (min(width, _THUMBNAIL[0]), _THUMBNAIL[1]))
    for top in range(0, image.height, 2) if image else ():
        text.append("\n")
        for left in range(image.width):
            above, below = (bytes(image.getpixel((left, min(y, image.height - 1)))).hex() for y in (top, top + 1))
            text.append("▀", f"#{above} on #{below}")
    return text + "\n" if image else text


def _run_lines(run: Run, width: int, weighted: bool, console: Console) -> Iterator[Text]:
    text = Text()
    for index, piece in enumerate(run.head):
        text.append(_shown(piece), _style(piece, index))
        if piece.image and console.color_system in ("256", "truecolor"):
            text.append(_thumbnail(piece.image, width))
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
        # An image's slots are folded into the line of its first.
        for id_ in piece.ids[: 1 if piece.image else None]:
            index = "" if piece.state == "cut" else position
            margin = f" {label:>7} {_weight(piece.weight, weighted)}{bar} "
            yield Text.assemble((margin, style), f"{index:>6} {id_:>7}  ", text)
            position += (piece.state != "cut") * (len(piece.ids) if piece.image else 1)
            text = Text("(continued)", "dim")
