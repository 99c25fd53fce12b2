"""The `nemo-sft` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from nemo_sft import __version__
from nemo_sft.audit.render.json_output import report_document, row_document, write_json
from nemo_sft.cli.flags import Numbers, SectionedCommand, chosen_options, in_flags, joined, pipeline_flags
from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError, printable
from nemo_sft.core.options import Options

_NOT_FIT, _WRONG_CALL, _INTERRUPTED = 1, 2, 130
_ROWS_INSPECTED = 3
_NUMBERS: dict[str, Any] = {"type": Numbers(), "multiple": True, "callback": joined, "metavar": "N"}
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="nemo-sft")
def main() -> None:
    """See exactly what a model will be taught, before training it.

    \b
      nemo-sft inspect train.jsonl --tokenizer Qwen/Qwen3-8B
      nemo-sft check train.jsonl --tokenizer Qwen/Qwen3-8B --seq-length 4096

    A SOURCE is a file, a folder, a quoted glob or a hub name.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _command(function: Callable[..., None]) -> click.Command:
    """Add what every command takes."""
    shared = [
        click.argument("sources", metavar="SOURCE...", nargs=-1, required=True),
        click.option(
            "-t", "--tokenizer", metavar="NAME", required=True, help="A hub name, a folder, or a tiktoken .json file."
        ),
        click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the tokenizer or model."),
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else."),
    ]
    function = pipeline_flags(function)
    for decorate in reversed(shared):
        function = decorate(function)
    return main.command(cls=SectionedCommand)(function)


@_command
@click.option("-r", "--row", "--rows", "rows", help="Rows to show, from 0, as in 7 or 0,10-12.", **_NUMBERS)
@click.option("-l", "--line", "lines", help="Show the rows that start on these lines of the file.", **_NUMBERS)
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
    from nemo_sft.audit import inspection
    from nemo_sft.audit.outcomes import Rehearsal
    from nemo_sft.audit.render import terminal, terminal_rows
    from nemo_sft.pipeline.pipeline import Pipeline
    from nemo_sft.reading.sources import open_source
    from nemo_sft.tokenization.loading import load_tokenizer

    with _explained(as_json):
        options = Options.parse(**chosen_options(flags))
        chosen = []
        for source in (open_source(name, options) for name in sources):
            if rows or lines:
                chosen += inspection.find_rows(source, rows, lines)
            else:
                chosen += inspection.first_rows(source, _ROWS_INSPECTED)
        rehearsal = Rehearsal(Pipeline(load_tokenizer(tokenizer, trust_remote_code=trust_remote_code), options))
        inspected = [inspection.inspect(rehearsal, row) for row in chosen]
    ok = all(row.outcome != "refused" for row in inspected)
    if as_json:
        write_json(sys.stdout, {"ok": ok, "rows": map(row_document, inspected)})
    else:
        console = terminal.open_console(sys.stdout)
        for row in inspected:
            terminal_rows.print_row(console, row, table=ids, full=full, word=in_flags)
            console.print()
        terminal_rows.print_legend(console)
    sys.exit(0 if ok else _NOT_FIT)


@_command
@click.option("--val", "--validation", "val", metavar="SOURCE", multiple=True, help="Look for training rows in this.")
@click.option("--val-split", metavar="SPLIT", help="The split to take of --val, or else of each SOURCE.")
@click.option("--model", metavar="NAME", help="Load this model, and check that it keeps packed sequences apart.")
@click.option("--candidates", help="The lengths to compare, as in 2048,4096.", **_NUMBERS)
@click.option("--html", type=_OUTPUT, help="Also write the report as one self-contained page.")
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
    html: Path | None,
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

    def listed(default: int | None) -> int | None:
        return None if show_all else default if show is None else show

    with _explained(as_json):
        _make_room(html, [*sources, *val])
        report = check_sources(
            sources,
            tokenizer,
            Options.parse(**chosen_options(flags)),
            val=val,
            val_split=val_split,
            model=model,
            candidates=candidates,
            strict=strict,
            trust_remote_code=trust_remote_code,
        )
        if html:
            html.write_text(page.render("page.html", listed(page.ROWS_LISTED), report=report), "utf-8")
    if as_json:
        write_json(sys.stdout, report_document(report, listed(None)))
    else:
        console = terminal.open_console(sys.stdout)
        terminal_report.print_report(console, report, listed(terminal_report.ROWS_LISTED), in_flags)
        if html:
            console.print(f"  The page is at {terminal.one_line(html)}", soft_wrap=True)
    sys.exit(0 if report.ok else _NOT_FIT)


@_command
@click.option("--export", "--parquet", "export", type=_OUTPUT, help="Also write all sources as packed Parquet.")
@click.option(
    "--export-mask",
    type=click.Choice(["shifted", "aligned"]),
    default="shifted",
    help="The exported loss_mask: shifted for Megatron-Bridge (the default), aligned for older NeMo.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Decides the exported packs' order.")
def prepare(
    sources: tuple[str, ...],
    tokenizer: str,
    trust_remote_code: bool,
    as_json: bool,
    export: Path | None,
    export_mask: str,
    seed: int,
    **flags: Any,
) -> None:
    """Fill the cache ahead of a job, here or on Ray.

    Training with the same SOURCE, tokenizer and options then starts at once. Each SOURCE gets its own entry.
    """
    from nemo_sft.audit.render import terminal
    from nemo_sft.cli import preparation

    with _explained(as_json):
        options = chosen_options(flags)
        if options.get("streaming"):
            raise OptionError("A stream is never cached, so there is nothing to prepare. Leave out --streaming.")
        if export and "seq_length" not in options:
            raise OptionError("--export needs --seq-length, the width of a pack.")
        _make_room(export, sources)
        datasets = preparation.prepare_sources(sources, tokenizer, trust_remote_code, options)
        prepared = list(map(preparation.describe_prepared, sources, datasets))
        packs = preparation.export_packs(datasets, export, options["seq_length"], export_mask, seed) if export else None
    if as_json:
        write_json(sys.stdout, {"ok": True, "sources": prepared, "export": packs})
    else:
        preparation.print_prepared(terminal.open_console(sys.stdout), prepared, packs)


def _make_room(output: Path | None, sources: Iterable[str]) -> None:
    """Find out before the work, not after it, that its result cannot be written."""
    if output is None:
        return
    if output.exists() and any(os.path.exists(source) and output.samefile(source) for source in sources):
        raise OptionError(f"{output} is a source, and would be overwritten. Choose another name.")
    output.parent.mkdir(parents=True, exist_ok=True)
    if not output.exists() and not os.access(output.parent, os.W_OK):
        raise OptionError(f"Cannot write to the folder {output.parent}.")


@contextmanager
def _explained(as_json: bool) -> Iterator[None]:
    """Turn mistakes into messages and exit codes, and keep libraries' chatter off standard output."""

    def say(label: str, message: object) -> None:
        click.echo(f"{label}: {printable(in_flags(str(message)))}", err=True)

    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.showwarning = lambda message, *_, **__: say("Warning", message)
            yield
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(_INTERRUPTED)
    except (SFTDataError, OSError, ImportError) as error:
        say("Error", error)
        if as_json:
            write_json(sys.stdout, {"ok": False, "error": str(error)})
        bad_data = isinstance(error, SFTDataError) and not isinstance(error, OptionError | SourceNotFoundError)
        sys.exit(_NOT_FIT if bad_data else _WRONG_CALL)
