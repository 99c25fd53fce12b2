"""Files that a command writes."""

import os
from collections.abc import Iterable
from pathlib import Path

import click

from nemo_sft.core.destinations import local_path
from nemo_sft.core.errors import OptionError

# Text, since a `Path` would change a URL before it is refused.
OUTPUT = click.Path(dir_okay=False, writable=True)


def make_room(flag: str, given: str | None, sources: Iterable[str]) -> Path | None:
    """Find out before the work, not after it, that its result cannot be written."""
    if given is None:
        return None
    output = local_path(flag, given)
    paths = (os.path.expanduser(source.removeprefix("file://")) for source in sources)
    if output.exists() and any(os.path.exists(path) and output.samefile(path) for path in paths):
        raise OptionError(f"{output} is a source, and would be overwritten. Choose another name.")
    output.parent.mkdir(parents=True, exist_ok=True)
    if not output.exists() and not os.access(output.parent, os.W_OK):
        raise OptionError(f"Cannot write to the folder {output.parent}.")
    return output
