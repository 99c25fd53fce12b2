"""What `check_dataset` says of a source's files."""

from typing import NamedTuple

from nemo_sft import check_dataset
from tests.encoding.encoded import snapshot


class Account(NamedTuple):
    # The files that gave a row, in order.
    names: list[str]
    left_out: list[str]
    # The warnings on files and splits, each with its `origin`, `reason` and `detail`.
    notices: list


def account_of(source, **options):
    # Every row is dropped, so that each is listed with its file.
    report = check_dataset(source, snapshot("gpt2"), transform=lambda row: None, on_invalid="drop", **options)
    rows = [row for each in report.findings if each.outcome for row in each.problems()]
    doubts = [each for each in report.findings if not each.outcome and each.severity == "warning"]
    return Account(
        list(dict.fromkeys(row.origin.source for row in rows)),
        [name for name, _ in report.totals.accounts.files_left_out],
        [notice for each in doubts for notice in each.problems()],
    )
