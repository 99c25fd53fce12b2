"""Finding the report of a Dataset, which may have been cut up or joined to others since it was prepared."""

import warnings
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.pairs import PROMPT_KEY
from nemo_sft.pipeline.report import Report

if TYPE_CHECKING:
    from datasets import Dataset

_READ_EACH = "Call read_report on each prepared dataset before joining them, or train on a Mixture of them."


def read_report(dataset: "Dataset") -> Report:
    """The report of the preparation that made `dataset`, or of all that were joined to make it.

    It survives `select` and `save_to_disk` unchanged. Where joined rows cannot be accounted for, this raises.

    >>> report = read_report(make_sft_dataset("train.jsonl", tokenizer, limit=3))
    >>> report.rows_kept, report.rows_dropped
    (3, 0)
    """
    reports = Report.all_in(getattr(getattr(dataset, "info", None), "description", None) or "")
    if not reports:
        raise SFTDataError(
            "This dataset has no report. Only those that make_sft_dataset and the other factories return have one, "
            "and streams do not."
        )
    if not hasattr(dataset, "data"):
        return Report.merge(reports)
    counted, others = _count_rows(dataset)
    if counted and others:
        raise SFTDataError(
            f"{others:,} of this dataset's rows were added or changed since it was prepared, so no report can "
            f"be sure to cover them. {_READ_EACH}"
        )
    total, per_row = Report.merge(reports), 2 if PROMPT_KEY in dataset.column_names else 1
    counted, held = [(report, rows * per_row) for report, rows in counted], len(dataset) * per_row
    joins_a_copy = dataset.data.num_rows * per_row > total.examples
    if counted and joins_a_copy and all(rows % report.examples == 0 for report, rows in counted):
        return Report.merge(report for report, rows in counted for _ in range(rows // report.examples))
    repeats = any(rows > report.examples for report, rows in counted) or held > total.examples
    if repeats and joins_a_copy:
        raise SFTDataError(
            f"This dataset has {len(dataset):,} rows, but its report covers {total.examples:,} examples: some were "
            f"repeated or added. {_READ_EACH}"
        )
    if len(reports) > 1 and held != total.examples:
        warnings.warn(
            f"This dataset holds {len(dataset):,} rows. The report describes its {len(reports)} preparations whole, "
            f"with {total.examples:,} examples.",
            stacklevel=2,
        )
    return total


def _count_rows(dataset: "Dataset") -> tuple[list[tuple[Report, int]], int]:
    """Each cached preparation with the number of the dataset's rows that show it, and the number that show none."""
    from nemo_sft.store.dataset_view import runs_of
    from nemo_sft.store.imported import chosen_rows

    runs = list(runs_of(dataset))
    sizes = np.array([run.rows for run in runs], np.int64)
    if (chosen := chosen_rows(dataset)) is not None:
        sizes = np.bincount(sizes.cumsum().searchsorted(chosen, "right"), minlength=len(runs))
    counts: Counter = Counter()
    for run, size in zip(runs, sizes.tolist(), strict=True):
        counts[run.table] += size
    return [(table.report, rows) for table, rows in counts.items() if table is not None and rows], counts[None]
