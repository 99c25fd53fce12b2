"""`nemo-sft check`."""

import sys
from typing import Any

import click

from nemo_sft.cli.exits import NOT_FIT, explained
from nemo_sft.cli.flags import NUMBERS, chosen_options, data_command, in_flags
from nemo_sft.cli.outputs import OUTPUT, make_room
from nemo_sft.core.options import Options


@data_command
@click.option("--val", "--validation", "val", metavar="SOURCE", multiple=True, help="Look for training rows in this.")
@click.option("--val-split", metavar="SPLIT", help="The split to take of --val, or else of each SOURCE.")
@click.option("--model", metavar="NAME", help="Load this model, and check that it keeps packed sequences apart.")
@click.option("--candidates", help="The lengths to compare, as in 2048,4096.", **NUMBERS)
@click.option("--html", type=OUTPUT, help="Also write the report as one self-contained page.")
@click.option("--show", type=click.IntRange(0), metavar="N", help="List this many rows of each problem.")
@click.option("--all", "show_all", is_flag=True, help="List every row of each problem.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
def check(
    sources: tuple[str, ...],
    tokenizer: str,
    trust_remote_code: bool,
    as_json: bool,
    val: tuple[str, ...],
    val_split: str | None,
    model: str | None,
    candidates: list[int],
    html: str | None,
    show: int | None,
    show_all: bool,
    strict: bool,
    **flags: Any,
) -> None:
    """Go through all rows and list every problem.

    Exits with 0 if the data is fit to train on, 1 if it is not, and 2 if the call is wrong.
    """
    from nemo_sft.audit.check import check_sources
    from nemo_sft.audit.render import page, terminal, terminal_report
    from nemo_sft.audit.render.json_output import report_document, write_json
    from nemo_sft.pipeline.pipeline import check_options

    def listed(default: int | None) -> int | None:
        return None if show_all else default if show is None else show

    with explained(as_json, flags["token"]):
        options = Options(**chosen_options(flags))
        check_options(options)
        path = make_room("--html", html, [*sources, *val])
        report = check_sources(
            sources,
            tokenizer,
            options,
            val=val,
            val_split=val_split,
            model=model,
            candidates=candidates,
            strict=strict,
            trust_remote_code=trust_remote_code,
        )
        if path:
            path.write_text(page.render("page.html", listed(page.ROWS_LISTED), report=report), "utf-8")
    if as_json:
        write_json(sys.stdout, report_document(report, listed(None)))
    else:
        console = terminal.open_console(sys.stdout)
        terminal_report.print_report(console, report, listed(terminal_report.ROWS_LISTED), in_flags)
        if path:
            console.print(f"  The page is at {terminal.one_line(path)}", soft_wrap=True)
    sys.exit(0 if report.ok else NOT_FIT)
