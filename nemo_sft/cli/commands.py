"""The `nemo-sft` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import io
import sys

import click

from nemo_sft.cli.cache import cache
from nemo_sft.cli.check import check
from nemo_sft.cli.inspect import inspect
from nemo_sft.cli.prepare import prepare
from nemo_sft.core.version import __version__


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


main.add_command(inspect)
main.add_command(check)
main.add_command(prepare)
main.add_command(cache)
