"""`nemo-sft inspect`."""

import sys
from typing import Any

import click

from nemo_sft.cli.exits import NOT_FIT, explained
from nemo_sft.cli.flags import NUMBERS, chosen_options, data_command, in_flags
from nemo_sft.core.options import Options

_ROWS_INSPECTED = 3


@data_command
@click.option("-r", "--row", "--rows", "rows", help="Rows to show, from 0, as in 7 or 0,10-12.", **NUMBERS)
@click.option("-l", "--line", "lines", help="Show the rows that start on these lines of the file.", **NUMBERS)
@click.option("--ids", is_flag=True, help="Show one token a line, with its index and id.")
@click.option("--full", is_flag=True, help="Show all of a long stretch that is cut.")
def inspect(
    sources: tuple[str, ...],
    tokenizer: str,
    trust_remote_code: bool,
    as_json: bool,
    rows: list[int],
    lines: list[int],
    ids: bool,
    full: bool,
    **flags: Any,
) -> None:
    """Show rows token by token: trained, ignored, control, cut.

    Shows the first three rows of each SOURCE unless others are chosen. Exits with 1 if one would be refused.
    """
    from nemo_sft.audit.inspection import find_rows, first_rows, inspect_rows
    from nemo_sft.audit.render import terminal, terminal_rows
    from nemo_sft.audit.render.json_output import row_document, write_json
    from nemo_sft.sources.sources import open_source
    from nemo_sft.tokenization.loading import load_tokenizer

    with explained(as_json, flags["token"]):
        options = Options(**chosen_options(flags))
        opened = [open_source(name, options) for name in sources]
        chosen = [
            find_rows(each, rows, lines) if rows or lines else first_rows(each, _ROWS_INSPECTED) for each in opened
        ]
        loaded = load_tokenizer(tokenizer, trust_remote_code=trust_remote_code)
        found = zip(opened, chosen, strict=True)
        inspected = [row for source, own in found for row in inspect_rows(source, loaded, options, own)]
    ok = all(row.outcome != "refused" for row in inspected)
    if as_json:
        write_json(sys.stdout, {"ok": ok, "rows": map(row_document, inspected)})
    else:
        console = terminal.open_console(sys.stdout)
        for row in inspected:
            terminal_rows.print_row(console, row, table=ids, full=full, word=in_flags)
            console.print()
        terminal_rows.print_legend(console)
    sys.exit(0 if ok else NOT_FIT)
