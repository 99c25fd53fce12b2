"""A function of the user's, named on the command line."""

import os
import sys
from collections.abc import Callable
from importlib import import_module, util

import click


def load_function(ctx: click.Context, param: click.Parameter, given: str | None) -> Callable | None:
    """Load FILE.py:FUNCTION or MODULE:FUNCTION. As when Python runs a script, its neighbours can be imported."""
    if given is None:
        return None
    place, _, name = given.rpartition(":")
    if not place:
        raise click.BadParameter(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, not {given!r}.")
    spec = util.spec_from_file_location("nemo_sft_transform", place) if place.endswith(".py") else None
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)))
    try:
        module = util.module_from_spec(spec) if spec else import_module(place)
        if spec and spec.loader:
            spec.loader.exec_module(module)
        return getattr(module, name)
    except Exception as error:  # The user's code can raise anything.
        raise click.BadParameter(f"cannot load {given!r}: {type(error).__name__}: {error}") from error
