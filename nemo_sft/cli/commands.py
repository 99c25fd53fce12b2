"""The `nemo-sft` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from nemo_sft.cli.cache import cache
from nemo_sft.cli.flags import NUMBERS, chosen_options, data_command, in_flags
from nemo_sft.cli.output import NOT_FIT, OUTPUT, explained, make_room, report_document, row_document, write_json
from nemo_sft.cli.train.command import train
from nemo_sft.core.errors import OptionError, amount
from nemo_sft.core.options import Options
from nemo_sft.core.version import __version__

_ROWS_INSPECTED = 3
_COUNTS = ("rows_read", "rows_kept", "rows_dropped", "rows_truncated", "examples", "tokens", "supervised_tokens")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="nemo-sft")
def main() -> None:
    """See exactly what a model will be taught, and train it.

    \b
      nemo-sft inspect train.jsonl --tokenizer Qwen/Qwen3-8B
      nemo-sft check train.jsonl --tokenizer Qwen/Qwen3-8B --seq-length 4096
      nemo-sft train train.jsonl --model Qwen/Qwen3-8B --output tuned --lora

    A SOURCE is a file, a folder, a quoted glob or a hub name.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


@data_command
@click.option("-r", "--row", "--rows", "rows", help="Rows to show, from 0, as in 7 or 0,10-12.", **NUMBERS)
@click.option("-l", "--line", "lines", help="Show the rows that start on these lines of the file.", **NUMBERS)
@click.option("--ids", is_flag=True, help="Show one token a line, with its index and id.")
@click.option("--full", is_flag=True, help="Show all of a long span that is cut.")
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
    from nemo_sft.audit.render import terminal
    from nemo_sft.sources.sources import open_source
    from nemo_sft.tokenization.loading import adapt, load_tokenizer

    with explained(as_json, flags["token"]):
        options = Options(**chosen_options(flags))
        opened = [open_source(name, options) for name in sources]
        chosen = [
            find_rows(each, rows, lines) if rows or lines else first_rows(each, _ROWS_INSPECTED) for each in opened
        ]
        snapshot = adapt(load_tokenizer(tokenizer, trust_remote_code=trust_remote_code))
        found = zip(opened, chosen, strict=True)
        inspected = [row for source, own in found for row in inspect_rows(source, snapshot, options, own)]
    ok = all(row.outcome != "refused" for row in inspected)
    if as_json:
        write_json(sys.stdout, {"ok": ok, "rows": map(row_document, inspected)})
    else:
        console = terminal.open_console(sys.stdout)
        for row in inspected:
            terminal.print_row(console, row, table=ids, full=full, reword=in_flags)
            console.print()
        terminal.print_legend(console)
    sys.exit(0 if ok else NOT_FIT)


@data_command
@click.option("--val", "--validation", "val", metavar="SOURCE", multiple=True, help="Look for its prompts in the data.")
@click.option("--val-split", metavar="SPLIT", help="The split to take of --val, or else of each SOURCE.")
@click.option("--model", metavar="NAME", help="Load this model, and try it as the trainers will.")
@click.option("--batch-size", type=int, metavar="N", help="Count the steps of an epoch, with N packs a batch.")
@click.option("--accumulation", type=int, metavar="N", help="For that count: the batches of a step on one rank.")
@click.option("--ranks", type=int, metavar="N", help="For that count: the data-parallel ranks.")
@click.option("--seed", type=int, metavar="N", help="For that count: the trainer's seed.")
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
    batch_size: int | None,
    accumulation: int | None,
    ranks: int | None,
    seed: int | None,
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
    from nemo_sft.audit.check import batching_of, check_sources
    from nemo_sft.audit.render import page, terminal
    from nemo_sft.pipeline.pipeline import check_options
    from nemo_sft.sources.sources import has_validation_folder

    def listed(default: int | None) -> int | None:
        return None if show_all else default if show is None else show

    with explained(as_json, flags["token"]):
        options = Options(**(given := chosen_options(flags)))
        check_options(options)
        path = make_room("--html", html, [*sources, *val])
        shared = given | ({"split": None} if val else {})
        if not val_split and all(has_validation_folder(each, shared) for each in val or sources):
            val_split = "validation"  # As `train` takes it.
        report = check_sources(
            sources,
            tokenizer,
            options,
            val=val,
            val_split=val_split,
            model=model,
            candidates=candidates,
            strict=strict,
            batching=batching_of(batch_size=batch_size, accumulation=accumulation, ranks=ranks, seed=seed),
            trust_remote_code=trust_remote_code,
        )
        if path:
            path.write_text(page.render("page.html", listed(page.ROWS_LISTED), report=report), "utf-8")
    if as_json:
        write_json(sys.stdout, report_document(report, listed(None)))
    else:
        console = terminal.open_console(sys.stdout)
        terminal.print_report(console, report, listed(terminal.ROWS_LISTED), in_flags)
        if path:
            console.print(f"  The page is at {terminal.one_line(path)}", soft_wrap=True)
    sys.exit(0 if report.ok else NOT_FIT)


@data_command
@click.option("--export", "--parquet", "export", type=OUTPUT, help="Also write all sources as packed Parquet.")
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
    export: str | None,
    export_mask: str,
    seed: int,
    **flags: Any,
) -> None:
    """Fill the cache ahead of a job, here or on Ray.

    Training with the same SOURCE, tokenizer and options then starts at once. Each SOURCE gets its own entry.
    """
    from nemo_sft.pipeline.pipeline import check_options

    with explained(as_json, flags["token"]):
        options = chosen_options(flags)
        if options.get("streaming"):
            raise OptionError("A stream is never cached, so there is nothing to prepare. Leave out --streaming.")
        if export and "seq_length" not in options:
            raise OptionError("--export needs --seq-length, the width of a pack.")
        for name in () if export else ("export_mask", "seed"):
            if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
                raise OptionError(f"--{name.replace('_', '-')} applies only to --export. Add that, or leave it out.")
        check_options(Options(**options))
        path = make_room("--export", export, sources)
        datasets = _prepare_sources(sources, tokenizer, trust_remote_code, options)
        prepared = list(map(_describe_prepared, sources, datasets))
        packs = _export_packs(datasets, path, options["seq_length"], export_mask, seed) if path else None
    if as_json:
        write_json(sys.stdout, {"ok": True, "sources": prepared, "export": packs})
    else:
        _print_prepared(prepared, packs)


def _prepare_sources(sources: Sequence[str], tokenizer: str, trust_remote_code: bool, options: dict[str, Any]) -> list:
    """One dataset, and so one cache entry, for each source."""
    from nemo_sft.factories import make_sft_dataset
    from nemo_sft.sources.sources import open_source
    from nemo_sft.tokenization.loading import adapt, load_tokenizer

    parsed = Options(**options)
    # A mistyped last source should not have to wait for the others to be built.
    for source in sources:
        open_source(source, parsed)
    snapshot = adapt(load_tokenizer(tokenizer, trust_remote_code=trust_remote_code))
    return [make_sft_dataset(source, snapshot, **options) for source in sources]


def _describe_prepared(source: str, dataset: Any) -> dict[str, Any]:
    from nemo_sft.sources.urls import shown_name
    from nemo_sft.store.dataset_view import read_report

    report = read_report(dataset)
    return {
        "name": shown_name(source),
        "cache": str(Path(dataset.cache_files[0]["filename"]).parent),
        **{name: getattr(report, name) for name in _COUNTS},
        "dropped": report.reasons,
        "notes": report.notes,
    }


def _export_packs(datasets: list, path: Path, seq_length: int, mask_alignment: Any, seed: int) -> dict[str, Any]:
    from datasets import concatenate_datasets

    from nemo_sft.store.packed_files import write_packed_parquet

    joined = concatenate_datasets(datasets)
    packs = write_packed_parquet(joined, path, seq_length, mask_alignment=mask_alignment, seed=seed)
    return {"path": str(path), "packs": packs}


def _print_prepared(sources: list[dict[str, Any]], export: dict[str, Any] | None) -> None:
    from rich.text import Text

    from nemo_sft.audit.render.terminal import one_line, open_console, print_indented
    from nemo_sft.audit.result import percent

    console = open_console(sys.stdout)
    for source in sources:
        console.print(Text.assemble(("✓ Prepared ", "bold green"), (one_line(source["name"]), "bold")), soft_wrap=True)
        counts = {f"dropped ({reason})": count for reason, count in source["dropped"].items()} | source["notes"]
        fates = "".join(f", {count:,} {name.replace('_', ' ')}" for name, count in counts.items())
        print_indented(console, Text(f"{amount(source['rows_read'], 'row')}: {source['rows_kept']:,} kept{fates}"), 2)
        tokens, supervised = source["tokens"], source["supervised_tokens"]
        console.print(f"  {amount(tokens, 'token')}: {supervised:,} supervised ({percent(supervised / tokens)})")
        console.print(Text(f"  {one_line(source['cache'])}", "dim"), soft_wrap=True)
    if export:
        done = f"{amount(export['packs'], 'pack')} to {one_line(export['path'])}"
        console.print(Text.assemble(("✓ Exported ", "bold green"), done), soft_wrap=True)


for command in (inspect, check, train, prepare, cache):
    main.add_command(command)
