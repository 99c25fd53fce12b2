"""Going through every row before training does."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any, Literal, Unpack

import numpy as np

from nemo_sft.audit.displays import DisplayedReport
from nemo_sft.audit.findings import SEVERITIES, Finding, severity_of
from nemo_sft.audit.inspected import excerpt, inspect
from nemo_sft.audit.lengths import candidate_lengths, distribution, packings
from nemo_sft.audit.model import examine
from nemo_sft.audit.result import Counts
from nemo_sft.audit.scan import Tally, scan
from nemo_sft.audit.serving import serving_findings
from nemo_sft.audit.sharing import TokenSpool, sharing
from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError
from nemo_sft.core.options import FactoryOptions, Options, require_count
from nemo_sft.core.origins import Origins
from nemo_sft.pipeline.announcements import great_loss
from nemo_sft.pipeline.field_rules import judge_fields
from nemo_sft.pipeline.kept_columns import require_filled
from nemo_sft.pipeline.outcomes import SourceRow
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.report import MOST_FILES_LISTED
from nemo_sft.sources.sources import Source, SourceInput, open_source
from nemo_sft.sources.urls import shown_name
from nemo_sft.tokenization.loading import TokenizerLike, load_tokenizer

_MOST_SAMPLES = 12


def check_dataset(
    source: SourceInput,
    tokenizer: TokenizerLike,
    seq_length: int | None = None,
    *,
    val: SourceInput | None = None,
    val_split: str | None = None,
    model: Any = None,
    candidates: Sequence[int] = (),
    strict: bool = False,
    **options: Unpack[FactoryOptions],
) -> DisplayedReport:
    """Go through every row as `make_sft_dataset` would, and report every problem instead of raising.

    The result displays as HTML in a notebook, and its `ok` says whether the data is fit to train on. `val` (or
    `val_split`, of the same source) is checked too and searched for training rows; `model` gets the isolation check;
    `candidates` are the lengths to compare; `strict` makes warnings fail.

    >>> check_dataset("train.jsonl", tokenizer, seq_length=512, val="val.jsonl").ok
    True
    """
    return check_sources(
        [source],
        tokenizer,
        Options(seq_length=seq_length, **options),
        val=[] if val is None else [val],
        val_split=val_split,
        model=model,
        candidates=candidates,
        strict=strict,
    )


def check_sources(
    sources: Sequence[SourceInput],
    tokenizer: TokenizerLike,
    options: Options,
    *,
    val: Sequence[SourceInput],
    val_split: str | None,
    model: Any,
    candidates: Sequence[int],
    strict: bool,
    trust_remote_code: bool = False,
) -> DisplayedReport:
    """Each source is judged as one call of the factory; lengths and duplicates are taken over them all."""
    candidates = [require_count("candidates", length) for length in candidates]
    # A mistyped path should not have to wait for a model to load.
    entries = [_CheckedSource(source, "train", options) for source in sources]
    held_out = val or (sources if val_split else [])
    entries += [_CheckedSource(source, "validation", options.but(split=val_split)) for source in held_out]
    pipeline = Pipeline(load_tokenizer(tokenizer, trust_remote_code=trust_remote_code), options)
    facts = None if model is None else examine(model, trust_remote_code, options.seq_length)

    with closing(TokenSpool()) as spool:
        for entry in entries:
            entry.read(pipeline, spool)
        ids = spool.ids()
    everything = Tally.merge(entry.tally for entry in entries)
    train = Tally.merge(entry.tally for entry in entries[: len(sources)])
    validation = Tally.merge(entry.tally for entry in entries[len(sources) :])
    kept, uncut, rows = np.concatenate(train.kept), np.concatenate(train.uncut), np.concatenate(train.rows)

    findings = [Finding.about(entry.name, "unusable_source", entry.fault) for entry in entries if entry.fault]
    findings += [finding for entry in entries for finding in entry.findings()]
    findings += _pipeline_findings(everything)
    findings += _row_findings(train, validation, options)
    findings += serving_findings(train.accounts.serving, everything.highest_id, pipeline, facts, tokenizer)
    if facts:
        findings += facts.findings(everything.highest_id, int(kept["length"].max(initial=0)))
    lengths = distribution(uncut["length"]) if len(uncut) else None
    samples = _samples(entries[: len(sources)])
    return DisplayedReport(
        tokenizer=pipeline.tokenizer_name,
        seq_length=options.seq_length,
        strict=strict,
        totals=_counts("total", "train", train),
        sources=[_counts(entry.name, entry.role, entry.tally) for entry in entries],
        findings=sorted(findings, key=lambda finding: (SEVERITIES.index(finding.severity), -len(finding))),
        lengths=lengths,
        supervised_lengths=distribution(uncut["targets"]) if lengths else None,
        packings=packings(
            candidates or candidate_lengths(lengths), options, kept, uncut, rows["longest"], train.accounts.tokens_cut
        )
        if lengths
        else [],
        sharing=sharing(ids, kept, options.seq_length),
        model=facts,
        _inspect_samples=lambda: [inspect(settled, row) for settled, row in samples],
    )


class _CheckedSource:
    """One source. A fault in its content is a finding; a wrong call is raised."""

    def __init__(self, source: SourceInput, role: Literal["train", "validation"], options: Options) -> None:
        self.role = role
        self.tally = Tally()
        self.fault: str | None = None
        self.pipeline: Pipeline | None = None
        self._source: Source | None = None
        try:
            self._source = open_source(source, options)
        except SFTDataError as error:
            self._record(error)
        names = self._source.names if self._source else ["source"]
        name = shown_name(os.fspath(source)) if isinstance(source, str | os.PathLike) else ", ".join(names[:3])
        self.name = f"{name} ({options.split})" if options.split else name

    def read(self, pipeline: Pipeline, spool: TokenSpool) -> None:
        if self._source is None:
            return
        try:
            self.pipeline = pipeline.for_source(self._source)
            self.tally = tally = scan(self._source, self.pipeline, spool)
        except SFTDataError as error:
            self._record(error)
            return
        tally.accounts.files_left_out = self._source.left_out[:MOST_FILES_LISTED]
        if tally.count("refused"):
            return
        if not tally.rows_kept:
            self.fault = f"It has no supervised token: all {tally.rows_read:,} rows are dropped."
        elif not pipeline.options.streaming:
            require_filled(pipeline.options.keep_columns or (), tally.filled_columns, self._source.names[0])

    def findings(self) -> list[Finding]:
        """Of files and fields that are not read, and of cuts."""
        accounts = self.tally.accounts
        errors, warning = judge_fields(accounts.unused, list(accounts.formats), accounts.shapes)
        doubts = [*(self._source.notices if self._source else ()), *filter(None, [warning])]
        found = [Finding.of(each, "error") for each in errors] + [Finding.of(each, "warning") for each in doubts]
        loss = great_loss(accounts)
        return [*found, Finding.about(self.name, "targets_cut", loss)] if loss else found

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
        accounts=tally.accounts,
    )


def _pipeline_findings(tally: Tally) -> list[Finding]:
    return [
        Finding(
            kind,
            severity_of(kind, outcome),
            outcome,
            Origins.concatenate(origins),
            details,
            excerpts={origin: excerpt(row) for origin, row in specimens},
        )
        for (outcome, kind), (origins, details, specimens) in tally.groups.items()
    ]


def _row_findings(train: Tally, validation: Tally, options: Options) -> list[Finding]:
    """What the pipeline lets pass: rows that repeat another, and rows kept too long to pack."""
    (rows, origins), (held_out, held_out_origins) = _kept_rows(train), _kept_rows(validation)

    def finding(kind: str, chosen: np.ndarray, twins: Origins | None = None) -> Finding:
        return Finding(kind, severity_of(kind, "kept"), "kept", origins.take(np.flatnonzero(chosen)), twins=twins)

    earliest = _first_match(rows["weighted_digest"], rows["weighted_digest"])
    repeats = earliest < np.arange(len(rows))
    leaked = _first_match(rows["digest"], held_out["digest"])
    findings = [
        finding("duplicate", repeats, origins.take(earliest[repeats])),
        finding("validation_overlap", leaked >= 0, held_out_origins.take(leaked[leaked >= 0])),
    ]
    if options.seq_length and options.overflow == "keep":
        findings.append(finding("too_long", rows["longest"] > options.seq_length))
    return [finding for finding in findings if len(finding)]


def _kept_rows(tally: Tally) -> tuple[np.ndarray, Origins]:
    rows = np.concatenate(tally.rows)
    return rows[rows["kept"]], Origins.concatenate(tally.row_origins).take(np.flatnonzero(rows["kept"]))


def _first_match(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each value first occurs in `among`, or -1."""
    if not len(among):
        return np.full(len(values), -1)
    distinct, first = np.unique(among, return_index=True)
    nearest = np.minimum(distinct.searchsorted(values), len(distinct) - 1)
    return np.where(distinct[nearest] == values, first[nearest], -1)


def _samples(entries: list[_CheckedSource]) -> list[tuple[Pipeline, SourceRow]]:
    """The first rows of each source, and the first with each note."""
    read = [(entry.pipeline, entry.tally) for entry in entries if entry.pipeline]
    ordinary = [
        (pipeline, row) for pipeline, tally in read for row in tally.specimens[: 1 if len(entries) > 2 else None]
    ]
    noted: dict[str, tuple[Pipeline, SourceRow]] = {}
    for pipeline, tally in read:
        for (fate, kind), group in tally.groups.items():
            if fate == "kept":
                noted.setdefault(kind, (pipeline, group.specimens[0]))
    return list({row[0]: (pipeline, row) for pipeline, row in [*ordinary[:_MOST_SAMPLES], *noted.values()]}.values())
