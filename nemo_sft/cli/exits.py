"""Mistakes as messages and exit codes."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import click

from nemo_sft.cli.flags import in_flags
from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError, printable

NOT_FIT, _WRONG_CALL, _INTERRUPTED = 1, 2, 130


@contextmanager
def explained(as_json: bool, token: str | None = None) -> Iterator[None]:
    """Turn mistakes into messages and exit codes, and keep libraries' chatter off standard output."""

    def without_token(message: object) -> str:
        """The hub's client may quote a header that it refuses, with its white space escaped."""
        text = str(message)
        for word in (token or "").split():
            text = text.replace(word, "***")
        return text

    def say(label: str, message: object) -> None:
        click.echo(f"{label}: {printable(in_flags(without_token(message)))}", err=True)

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
            from nemo_sft.audit.render.json_output import write_json

            write_json(sys.stdout, {"ok": False, "error": without_token(error)})
        bad_data = isinstance(error, SFTDataError) and not isinstance(error, OptionError | SourceNotFoundError)
        sys.exit(NOT_FIT if bad_data else _WRONG_CALL)
