"""Files that a command writes."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from nemo_sft.cli.exits import NOT_FIT, explained
from nemo_sft.cli.flags import NUMBERS, chosen_options, data_command, in_flags
from nemo_sft.core.paths import local_path
from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError, printable
from nemo_sft.core.options import Options

# Text, since a `Path` would change a URL before it is refused.
OUTPUT = click.Path(dir_okay=False, writable=True)


def make_room(flag: str, given: str | None, sources: Iterable[str]) -> Path | None:
    """Find out before the work, not after it, that its result cannot be written."""
    if given is None:
        return None
    output = local_path(flag, given)
    if output.exists() and any(os.path.exists(source) and output.samefile(source) for source in sources):
        raise OptionError(f"{output} is a source, and would be overwritten. Choose another name.")
    output.parent.mkdir(parents=True, exist_ok=True)
    if not output.exists() and not os.access(output.parent, os.W_OK):
        raise OptionError(f"Cannot write to the folder {output.parent}.")
    return output


