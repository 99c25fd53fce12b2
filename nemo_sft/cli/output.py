"""What the commands give back: error messages and exit codes, files, and JSON.

docs/command.md describes the JSON's fields.
"""

import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from nemo_sft.cli.flags import in_flags
from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError, printable
from nemo_sft.core.options import local_path

# Not at run time, so that `--help` loads no NumPy.
if TYPE_CHECKING:
    from nemo_sft.audit.findings import Finding
    from nemo_sft.audit.inspected import InspectedRow, Piece
    from nemo_sft.audit.packing import Distribution
    from nemo_sft.audit.result import CheckReport, Counts, Training

NOT_FIT, _WRONG_CALL, _INTERRUPTED = 1, 2, 130
# Text, since a `Path` would change a URL before it is refused.
OUTPUT = click.Path(dir_okay=False, writable=True)
FORMAT_VERSION = 1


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
            write_json(sys.stdout, {"ok": False, "error": without_token(error)})
        bad_data = isinstance(error, SFTDataError) and not isinstance(error, OptionError | SourceNotFoundError)
        sys.exit(NOT_FIT if bad_data else _WRONG_CALL)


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


def write_json(stream: IO[str], document: dict[str, Any]) -> None:
    stream.writelines(_encode({"format_version": FORMAT_VERSION, **document}))
    stream.write("\n")


def report_document(report: "CheckReport", rows_listed: int | None) -> dict[str, Any]:
    totals = _counts(report.totals)
    del totals["name"], totals["role"]
    return {
        "ok": report.ok,
        "tokenizer": report.tokenizer,
        "seq_length": report.seq_length,
        **totals,
        "sources": [_counts(source) for source in report.sources],
        "lengths": _distribution(report.lengths),
        "supervised_lengths": _distribution(report.supervised_lengths),
        "packing": [
            {name: value for name, value in packing._asdict().items() if name != "first_packs"}
            for packing in report.packings
        ],
        "sharing": report.sharing
        and {name: value for name, value in report.sharing._asdict().items() if name != "typical_pack"},
        "model": report.model
        and {
            "name": report.model.name,
            "isolated": report.model.leak is None,
            "shares_prefixes": report.model.no_trees is None,
        },
        "training": report.training and _training(report.training),
        "findings": (
            {
                "kind": finding.kind,
                "title": finding.title,
                "severity": finding.severity,
                "outcome": finding.outcome,
                "count": len(finding),
                **(finding.overlap._asdict() if finding.overlap else {}),
                "rows": _rows(finding, rows_listed),
            }
            for finding in report.findings
        ),
    }


def _training(training: "Training") -> dict[str, Any]:
    sizes = training.batching._asdict() if training.batching else {}
    return {"form": training.form, "reason": training.reason, "steps": training.steps, **sizes}


def _rows(finding: "Finding", rows_listed: int | None) -> Iterator[dict[str, Any]]:
    for index, (origin, _, detail) in enumerate(finding.problems(rows_listed)):
        twin = {} if finding.twins is None else {"matches": finding.twins[index]._asdict()}
        yield {**origin._asdict(), "detail": detail, **twin}


def row_document(row: "InspectedRow") -> dict[str, Any]:
    return {
        **row.origin._asdict(),
        "outcome": row.outcome,
        "problems": [{"kind": problem.reason, "detail": problem.detail} for problem in row.problems],
        "examples": [list(map(_piece, pieces)) for pieces in row.examples],
    }


def _piece(piece: "Piece") -> dict[str, Any]:
    fields = piece._asdict()
    if image := fields.pop("image"):
        fields["image"] = {name: getattr(image, name) for name in ("path", "digest", "width", "height")}
    return fields


def _counts(counts: "Counts") -> dict[str, Any]:
    numbers = counts._asdict()
    accounts = numbers.pop("accounts")
    return numbers | {
        "supervised_share": counts.supervised_share,
        "formats": accounts.formats,
        "unused": [{"name": each.name, "place": each.place, "rows": each.rows} for each in accounts.unused],
        "files_left_out": [{"name": name, "why": why} for name, why in accounts.files_left_out],
    }


def _distribution(found: "Distribution | None") -> dict[str, float] | None:
    return {**found.percentiles, "mean": found.mean} if found else None


def _encode(value: Any) -> Iterator[str]:
    """`json.dumps`, except that an iterator is written as it is read: a finding may list millions of rows."""
    if isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield ",\n" if index else "\n"
            yield from _encode(item)
        yield "]"
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        for index, (name, item) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(name)}: "
            yield from _encode(item)
        yield "}"
    else:
        yield json.dumps(value)
