"""A check's report in a terminal."""

from collections.abc import Callable

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from nemo_sft.audit.findings import Finding
from nemo_sft.audit.render.terminal import SEVERITY_STYLES, one_line, print_indented, visible
from nemo_sft.audit.render.text_tables import (
    TextTable,
    amount,
    lengths_table,
    packing_table,
    percent,
    sharing_sentence,
    sources_table,
)
from nemo_sft.audit.result import CheckReport

ROWS_LISTED = 5


def print_report(
    console: Console, report: CheckReport, rows_listed: int | None = ROWS_LISTED, word: Callable[[str], str] = str
) -> None:
    """The problems and the verdict come last, where they stay on screen. `word` rewords the pipeline's advice."""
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
    if report.model and not report.model.leak:
        print_indented(console, Text(f"{one_line(report.model.name)} keeps packed sequences isolated"), 2)
    if len(report.sources) > 1:
        _print_table(console, "Sources", sources_table(report))
    if report.lengths:
        _print_table(console, "Lengths before truncation", lengths_table(report))
        _print_table(console, "Packing", packing_table(report))
    if report.sharing:
        print_indented(console, Text(sharing_sentence(report)), 2)
    for finding in report.findings:
        _print_finding(console, finding, rows_listed, word)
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


def _print_finding(console: Console, finding: Finding, rows_listed: int | None, word: Callable[[str], str]) -> None:
    console.print()
    label = (f"{finding.severity}: ", SEVERITY_STYLES[finding.severity])
    count = f"  {amount(len(finding), 'row')}" if finding.outcome else ""
    console.print(Text.assemble(label, (word(finding.title), "bold"), count))
    if finding.advice:
        print_indented(console, Text(word(finding.advice), "dim"), 2)
    previous = None
    for origin, _, detail in finding.problems(rows_listed if finding.outcome else None):
        # A place is never wrapped, so that it can be searched for and copied.
        place = Text(f"  {one_line(origin)}", "cyan")
        beside = finding.outcome == "kept" and finding.kind != "example_dropped"
        console.print(Text.assemble(place, f"  {one_line(detail)}" if beside and detail else ""), soft_wrap=True)
        if not beside:
            print_indented(console, Text("the same", "dim") if detail == previous else Text(visible(word(detail))), 4)
        previous = detail
    if finding.outcome and rows_listed is not None and len(finding) > rows_listed:
        console.print(Text(f"  … and {len(finding) - rows_listed:,} more", "dim"))
