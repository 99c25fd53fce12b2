"""`nemo-sft prepare`."""

import sys
from typing import Any

import click
from click.core import ParameterSource

from nemo_sft.cli.exits import explained
from nemo_sft.cli.flags import chosen_options, data_command
from nemo_sft.cli.outputs import OUTPUT, make_room
from nemo_sft.core.errors import OptionError
from nemo_sft.core.options import Options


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
    from nemo_sft.audit.render import terminal
    from nemo_sft.audit.render.json_output import write_json
    from nemo_sft.cli import preparation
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
        datasets = preparation.prepare_sources(sources, tokenizer, trust_remote_code, options)
        prepared = list(map(preparation.describe_prepared, sources, datasets))
        packs = preparation.export_packs(datasets, path, options["seq_length"], export_mask, seed) if path else None
    if as_json:
        write_json(sys.stdout, {"ok": True, "sources": prepared, "export": packs})
    else:
        preparation.print_prepared(terminal.open_console(sys.stdout), prepared, packs)
