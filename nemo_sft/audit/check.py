"""Going through every row before training does."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from nemo_sft.audit.findings import SEVERITIES, Finding, severity_of
from nemo_sft.audit.inspection import excerpt, inspect
from nemo_sft.audit.lengths import candidate_lengths, distribution, packings
from nemo_sft.audit.model import examine
from nemo_sft.audit.outcomes import Rehearsal, SourceRow
from nemo_sft.audit.result import CheckReport, Counts
from nemo_sft.audit.scan import Tally, scan
from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError
from nemo_sft.core.options import Options, require_count
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.reading.sources import Source, open_source
from nemo_sft.tokenization.loading import TokenizerLike, load_tokenizer

_MOST_SAMPLES = 12


def check_dataset(
    source: Any,
    tokenizer: TokenizerLike,
    seq_length: int | None = None,
    *,
    val: Any = None,
    val_split: str | None = None,
    model: Any = None,
    candidates: Sequence[int] = (),
    strict: bool = False,
    **options: Any,
) -> CheckReport:
    """Go through every row as `make_sft_dataset` would, and report every problem instead of raising.

    The result displays as HTML in a notebook, and its `ok` says whether the data is fit to train on. `val` (or
    `val_split`, of the same source) is checked too and searched for training rows; `model` gets the isolation check;
    `candidates` are the lengths to compare; `strict` makes warnings fail.
    """
    return check_sources(
        [source],
        tokenizer,
        Options.parse(seq_length=seq_length, **options),
        val=[] if val is None else [val],
        val_split=val_split,
        model=model,
        candidates=candidates,
        strict=strict,
    )


def check_sources(
    sources: Sequence[Any],
    tokenizer: TokenizerLike,
    options: Options,
    *,
    val: Sequence[Any],
    val_split: str | None,
    model: Any,
    candidates: Sequence[int],
    strict: bool,
    trust_remote_code: bool = False,
) -> CheckReport:
    """Each source is judged as one call of the factory; lengths and duplicates are taken over them all."""
    candidates = [require_count("candidates", length) for length in candidates]
    # A mistyped path should not have to wait for a model to load.
    entries = [_Entry(source, "train", options) for source in sources]
    held_out = val or (sources if val_split else [])
    entries += [_Entry(source, "validation", replace(options, split=val_split)) for source in held_out]
    tokenizer = load_tokenizer(tokenizer, trust_remote_code=trust_remote_code)
    rehearsal = Rehearsal(Pipeline(tokenizer, options))
    facts = None if model is None else examine(model, trust_remote_code)

    files: list[str] = []
    for entry in entries:
        entry.read(rehearsal, files)
    everything = Tally.merge(entry.tally for entry in entries)
    train = Tally.merge(entry.tally for entry in entries[: len(sources)])
    validation = Tally.merge(entry.tally for entry in entries[len(sources) :])
    kept, uncut, rows = np.concatenate(train.kept), np.concatenate(train.uncut), np.concatenate(train.rows)

    findings = [Finding.about(entry.name, "unusable_source", entry.fault) for entry in entries if entry.fault]
    findings += _pipeline_findings(everything, files)
    findings += _row_findings(rows, np.concatenate(validation.rows), options, files)
    if facts:
        findings += facts.findings(everything.highest_id, int(kept["length"].max(initial=0)))
    lengths = distribution(uncut["length"]) if len(uncut) else None
    samples = _samples([entry.tally for entry in entries[: len(sources)]], train)
    return CheckReport(
        tokenizer=getattr(tokenizer, "name_or_path", None) or type(tokenizer).__name__,
        seq_length=options.seq_length,
        strict=strict,
        totals=_counts("total", "train", train),
        sources=[_counts(entry.name, entry.role, entry.tally) for entry in entries],
        findings=sorted(findings, key=lambda finding: (SEVERITIES.index(finding.severity), -len(finding))),
        lengths=lengths,
        supervised_lengths=distribution(uncut["targets"]) if lengths else None,
        packings=packings(candidates or candidate_lengths(lengths), options, kept, uncut, rows["longest"])
        if lengths
        else [],
        model=facts,
        _inspect_samples=lambda: [inspect(rehearsal, row) for row in samples],
    )


class _Entry:
    """One source. A fault in its content is a finding; a wrong call is raised."""

    def __init__(self, source: Any, role: Literal["train", "validation"], options: Options) -> None:
        self.role = role
        self.tally = Tally()
        self.fault: str | None = None
        self._source: Source | None = None
        try:
            self._source = open_source(source, options)
        except SFTDataError as error:
            self._record(error)
        names = self._source.names if self._source else ["source"]
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else ", ".join(names[:3])
        self.name = f"{name} ({options.split})" if options.split else name

    def read(self, rehearsal: Rehearsal, files: list[str]) -> None:
        """Adds the source's files to `files`."""
        if self._source is None:
            return
        try:
            self.tally = scan(self._source, rehearsal, len(files))
        except SFTDataError as error:
            self._record(error)
            return
        files += self._source.names
        if not self.tally.rows_kept and not self.tally.count("refused"):
            self.fault = f"It has no supervised token: all {self.tally.rows_read:,} rows are dropped."

    def _record(self, error: SFTDataError) -> None:
        if isinstance(error, OptionError | SourceNotFoundError):
            raise error
        self.fault = str(error)


def _counts(name: str, role: Literal["train", "validation"], tally: Tally) -> Counts:
    return Counts(
        name=name,
        role=role,
        rows_read=tally.rows_read,
        rows_kept=tally.rows_kept,
        rows_refused=tally.count("refused"),
        rows_dropped=tally.count("dropped"),
        rows_truncated=tally.count("kept", "truncated"),
        examples=sum(map(len, tally.kept)),
        tokens=sum(int(examples["length"].sum()) for examples in tally.kept),
        supervised_tokens=sum(int(examples["targets"].sum()) for examples in tally.kept),
    )


def _pipeline_findings(tally: Tally, files: list[str]) -> list[Finding]:
    return [
        Finding(
            kind,
            severity_of(kind, outcome),
            outcome,
            files,
            np.concatenate(places),
            details,
            excerpts={origin: excerpt(row) for origin, row in specimens},
        )
        for (outcome, kind), (places, details, specimens) in tally.groups.items()
    ]


def _row_findings(train: np.ndarray, validation: np.ndarray, options: Options, files: list[str]) -> list[Finding]:
    """What the pipeline lets pass: rows that repeat another, and rows kept too long to pack."""
    train, validation = train[train["kept"]], validation[validation["kept"]]

    def finding(kind: str, rows: np.ndarray, twins: np.ndarray | None = None) -> Finding:
        return Finding(kind, severity_of(kind, "kept"), "kept", files, train["place"][rows], twins=twins)

    earliest = _first_match(train["digest"], train["digest"])
    repeats = earliest < np.arange(len(train))
    held_out = _first_match(train["digest"], validation["digest"])
    findings = [
        finding("duplicate", repeats, train["place"][earliest[repeats]]),
        finding("validation_overlap", held_out >= 0, validation["place"][held_out[held_out >= 0]]),
    ]
    if options.seq_length and options.overflow == "keep":
        findings.append(finding("too_long", train["longest"] > options.seq_length))
    return [finding for finding in findings if len(finding)]


def _first_match(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each value first occurs in `among`, or -1."""
    if not len(among):
        return np.full(len(values), -1)
    distinct, first = np.unique(among, return_index=True)
    nearest = np.minimum(distinct.searchsorted(values), len(distinct) - 1)
    return np.where(distinct[nearest] == values, first[nearest], -1)


def _samples(sources: list[Tally], total: Tally) -> list[SourceRow]:
    """The first rows of each source, and the first with each note."""
    ordinary = [row for tally in sources for row in tally.specimens[: 1 if len(sources) > 2 else None]]
    noted = [group.specimens[0] for (outcome, _), group in total.groups.items() if outcome == "kept"]
    return list(dict([*ordinary[:_MOST_SAMPLES], *noted]).items())
