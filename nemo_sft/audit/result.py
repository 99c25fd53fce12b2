"""The result of a check."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from nemo_sft.audit.findings import Finding
from nemo_sft.audit.inspected import InspectedRow
from nemo_sft.audit.lengths import Distribution, Packing
from nemo_sft.audit.model import ModelFacts
from nemo_sft.audit.sharing import Sharing
from nemo_sft.pipeline.report import Report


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
        found = " and ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)
        if not found:
            return "no problems found"
        return f"{found}, and the check is strict" if self.strict else found

    @cached_property
    def samples(self) -> list[InspectedRow]:
        return self._inspect_samples()
