"""The result of a check, with its tables as text for the terminal and the page alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from nemo_sft.audit.findings import Finding
from nemo_sft.audit.inspected import InspectedRow
from nemo_sft.audit.model import ModelFacts
from nemo_sft.audit.packing import Distribution, Packing, Sharing
from nemo_sft.core.errors import amount
from nemo_sft.pipeline.report import Report

# Below this ratio of tokens, sharing prefixes gains less than timings vary.
WORTH_SHARING = 1.05


class Counts(NamedTuple):
    name: str
    role: Literal["train", "validation"]
    rows_read: int
    rows_kept: int
    rows_refused: int
    rows_dropped: int
    rows_truncated: int
    examples: int
    tokens: int
    supervised_tokens: int
    # Its `formats`, `unused` and `files_left_out`.
    accounts: Report

    @property
    def supervised_share(self) -> float:
        return self.supervised_tokens / max(self.tokens, 1)


class Batching(NamedTuple):
    """The trainer's settings that decide the number of steps."""

    batch_size: int = 1
    accumulation: int = 1
    ranks: int = 1
    # TrainingArguments' default. Another seed may give a pack more or less.
    seed: int = 42


class Training(NamedTuple):
    """What a trainer does with the training sources by default."""

    # "trees", "packs" or "padded rows"; None if it refuses the model.
    form: str | None
    reason: str
    batching: Batching | None
    # The optimiser steps of an epoch, if a batch size was given.
    steps: int | None


@dataclass(repr=False)
class CheckReport:
    tokenizer: str
    seq_length: int | None
    # Whether warnings fail too.
    strict: bool
    # Totals, lengths and packing cover the training sources only.
    totals: Counts
    sources: list[Counts]
    findings: list[Finding]
    # Tokens and supervised tokens an example, before truncation. None when there is no example.
    lengths: Distribution | None
    supervised_lengths: Distribution | None
    packings: list[Packing]
    # What share_prefixes=True would save.
    sharing: Sharing | None
    model: ModelFacts | None
    # None unless a model or a batch size was given.
    training: Training | None
    _inspect_samples: Callable[[], list[InspectedRow]]

    @property
    def ok(self) -> bool:
        """Whether the data is fit to train on."""
        failing = ("error", "warning") if self.strict else ("error",)
        return not any(finding.severity in failing for finding in self.findings)

    @property
    def verdict(self) -> str:
        return "Fit to train" if self.ok else "Not fit to train"

    @property
    def grounds(self) -> str:
        counts = {name: sum(finding.severity == name for finding in self.findings) for name in ("error", "warning")}
        found = " and ".join(amount(count, name) for name, count in counts.items() if count)
        if not found:
            return "no problems found"
        return f"{found}, and the check is strict" if self.strict else found

    @cached_property
    def samples(self) -> list[InspectedRow]:
        return self._inspect_samples()


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    # The row to stress.
    marked: int | None = None


def percent(share: float) -> str:
    """A share as text, which never rounds to 0% or 100%."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def sources_table(report: CheckReport) -> TextTable:
    rows = [
        [
            source.name + ("" if source.role == "train" else " [validation]"),
            f"{source.rows_read:,}",
            f"{source.rows_read - source.rows_kept:,}",
            f"{source.rows_truncated:,}",
            f"{source.tokens:,}",
            percent(source.supervised_share),
            percent(source.supervised_tokens / max(report.totals.supervised_tokens, 1)) * (source.role == "train"),
        ]
        for source in report.sources
    ]
    return TextTable(["source", "rows", "bad", "cut", "tokens", "supervised", "of loss"], rows)


def lengths_table(report: CheckReport) -> TextTable:
    found = {"tokens": report.lengths, "supervised": report.supervised_lengths}
    rows = [[name, *(f"{value:,}" for value in each.percentiles.values())] for name, each in found.items() if each]
    return TextTable(["", *(report.lengths.percentiles if report.lengths else ())], rows)


def packing_table(report: CheckReport) -> TextTable:
    rows = [
        [
            f"{packing.seq_length:,}" + " (yours)" * (packing.seq_length == report.seq_length),
            f"{packing.packs:,}",
            percent(packing.fill),
            percent(packing.padded_fill),
            f"{packing.rows_cut:,}",
            f"{packing.tokens_cut:,}",
        ]
        for packing in report.packings
    ]
    marked = next((i for i, packing in enumerate(report.packings) if packing.seq_length == report.seq_length), None)
    return TextTable(["seq_length", "packs", "fill", "if padded", "rows cut", "tokens cut"], rows, marked)


def training_sentence(report: CheckReport) -> str:
    if (training := report.training) is None or training.form is None:
        return ""
    form = f"The trainers will train on {training.form}. {training.reason}"
    if report.model is None:
        form = f"That is on {training.form}. A model that cannot take them has another count: pass it to see."
    if training.steps is None or (sizes := training.batching) is None:
        return form if report.model else ""
    return (
        f"An epoch takes {amount(training.steps, 'step')} at a batch size of {sizes.batch_size:,} and an accumulation "
        f"of {sizes.accumulation:,}, on {amount(sizes.ranks, 'rank')}. {form}"
    )


def sharing_sentence(report: CheckReport) -> str:
    if (found := report.sharing) is None:
        return ""
    scope = ""
    if found.examples < report.totals.examples:
        scope = f" That is for the first {amount(found.examples, 'example')}; all of them may share more."
    if found.ratio < WORTH_SHARING:
        saved = percent(1 - found.cells / found.plain_cells)
        return f"share_prefixes=True would save little: {saved} of the tokens computed.{scope}"
    refusal = f" {report.model.no_trees}" if report.model and report.model.no_trees else ""
    return (
        f"share_prefixes=True would compute {found.ratio:.2f} times fewer tokens: {found.cells:,} instead of "
        f"{found.plain_cells:,}, in {amount(found.packs, 'pack')} of {found.seq_length:,} instead of "
        f"{found.plain_packs:,}.{scope}{refusal}"
    )
