"""The commands' results as JSON. docs/command.md describes the fields."""

import json
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

# Not at run time, so that `--help` loads no NumPy.
if TYPE_CHECKING:
    from nemo_sft.audit.inspected import InspectedRow
    from nemo_sft.audit.lengths import Distribution
    from nemo_sft.audit.result import CheckReport, Counts

FORMAT_VERSION = 1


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
        "findings": (
            {
                "kind": finding.kind,
                "title": finding.title,
                "severity": finding.severity,
                "outcome": finding.outcome,
                "count": len(finding),
                "rows": ({**origin._asdict(), "detail": detail} for origin, _, detail in finding.problems(rows_listed)),
            }
            for finding in report.findings
        ),
    }


def row_document(row: "InspectedRow") -> dict[str, Any]:
    return {
        **row.origin._asdict(),
        "outcome": row.outcome,
        "problems": [{"kind": problem.reason, "detail": problem.detail} for problem in row.problems],
        "examples": [[piece._asdict() for piece in pieces] for pieces in row.examples],
    }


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
