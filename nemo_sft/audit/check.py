"""`check_dataset`: one pass over every row, which keeps a few numbers for each and no tokens in memory."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain, islice, starmap
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
import pyarrow as pa
import xxhash

from nemo_sft.audit.findings import SEVERITIES, Finding, severity_of
from nemo_sft.audit.inspected import excerpt, inspect
from nemo_sft.audit.model import examine, loaded, serving_findings
from nemo_sft.audit.overlap import overlap_findings
from nemo_sft.audit.packing import TokenSpool, candidate_lengths, distribution, packings, sharing
from nemo_sft.audit.render.page import DisplayedReport
from nemo_sft.audit.result import Batching, Counts
from nemo_sft.audit.row_texts import RowText, TextSpool
from nemo_sft.core.errors import OptionError, SFTDataError, SourceNotFoundError
from nemo_sft.core.examples import Example, Examples, Origins, has_fractions
from nemo_sft.core.labels import from_rows, to_rows
from nemo_sft.core.options import FactoryOptions, Options, require_count
from nemo_sft.encoding.fitting import has_target
from nemo_sft.encoding.tasks.prompts import PromptTask
from nemo_sft.formats.unused import judge_fields
from nemo_sft.pipeline.announcements import great_loss, require_options_applied
from nemo_sft.pipeline.first_pass import chunks_to_encode, transformed_first
from nemo_sft.pipeline.kept_columns import require_filled
from nemo_sft.pipeline.outcomes import Fate, Outcome, SourceRow
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.report import MOST_FILES_LISTED, Drops, Report
from nemo_sft.pipeline.workers import map_chunks
from nemo_sft.sources.sources import Chunk, Source, SourceInput, open_source
from nemo_sft.sources.urls import shown_name
from nemo_sft.tokenization.loading import TokenizerLike, load_tokenizer

# `slots` are the cells that an example takes in a pack. `start` is the place of its ids in the check's spool.
_EXAMPLE = np.dtype(
    [*((name, np.int32) for name in ("length", "slots", "targets", "image_slots")), ("start", np.int64)]
)
# These describe the row before truncation. `digest` covers its tokens, targets and weights.
_ROW = np.dtype([("digest", np.uint64), ("longest", np.int32), ("kept", bool)])
_MOST_SAMPLES = 12
_FIRST_ROWS_KEPT = 3
_FATES = ("refused", "dropped", "kept")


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
    batch_size: int | None = None,
    accumulation: int | None = None,
    ranks: int | None = None,
    seed: int | None = None,
    **options: Unpack[FactoryOptions],
) -> DisplayedReport:
    """Go through every row as `make_sft_dataset` would, and report every problem instead of raising.

    The result displays as HTML in a notebook, and its `ok` says whether the data is fit to train on. `val` (or
    `val_split`, of the same source) is checked too, and its prompts are looked for in the training rows; it need have
    no answers. `model` is tried as the trainers try it. `batch_size`, `accumulation`, `ranks` and `seed` give the steps
    of an epoch. `candidates` are the lengths to compare; `strict` makes warnings fail.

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
        batching=batching_of(batch_size=batch_size, accumulation=accumulation, ranks=ranks, seed=seed),
    )


def batching_of(**settings: int | None) -> Batching | None:
    """The settings that were given, with defaults for the others; or None if there are none."""
    given = {
        name: require_count(name, value, minimum=0 if name == "seed" else 1)
        for name, value in settings.items()
        if value is not None
    }
    return Batching(**given) if given else None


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
    batching: Batching | None = None,
    trust_remote_code: bool = False,
) -> DisplayedReport:
    """Check several sources. Each is judged as one call of the factory; lengths and duplicates cover them all."""
    candidates = [require_count("candidates", length) for length in candidates]
    if batching and options.streaming:
        raise OptionError("A stream's steps are not known in advance. Leave out streaming=True, or the batch size.")
    # A mistyped path should not have to wait for a model to load.
    entries = [_CheckedSource(source, "train", options) for source in sources]
    held_out = val or (sources if val_split else [])
    entries += [_CheckedSource(source, "validation", options.but(split=val_split)) for source in held_out]
    pipeline = Pipeline(load_tokenizer(tokenizer, trust_remote_code=trust_remote_code), options)
    model = loaded(model, trust_remote_code)
    facts = None if model is None else examine(model, trust_remote_code, options.seq_length, pipeline.tokenizer.images)

    plans = bool(facts or batching)
    with ExitStack() as stack:
        spool = stack.enter_context(closing(TokenSpool(all_ids=plans)))
        for entry in entries:
            entry.read(pipeline, spool, stack.enter_context(closing(TextSpool())) if held_out else None)
        ids = spool.ids()
        findings = _overlap(entries[: len(sources)], entries[len(sources) :]) if held_out else []
    everything = _Totals.merge(entry.totals for entry in entries)
    train = _Totals.merge(entry.totals for entry in entries[: len(sources)])
    kept, uncut, rows = np.concatenate(train.kept), np.concatenate(train.uncut), np.concatenate(train.rows)

    findings += [Finding.about(entry.name, "unusable_source", entry.fault) for entry in entries if entry.fault]
    findings += [finding for entry in entries for finding in entry.findings()]
    findings += _pipeline_findings(everything)
    findings += _row_findings(train, options)
    findings += serving_findings(train.accounts.serving, everything.highest_id, pipeline, facts, tokenizer)
    training = None
    if plans and len(kept):
        from nemo_sft.audit.training import CheckedTable, plan_training, training_findings

        table = CheckedTable(ids, kept, Origins.concatenate(train.example_origins))
        training = plan_training(table, options.seq_length, pipeline.tokenizer.images, model, batching)
        data_name = ", ".join(entry.name for entry in entries[: len(sources)])
        findings += training_findings(training, data_name, facts.name if facts else "")
    if facts:
        facts = facts.with_images() if everything.has_images else facts
        longest = int(kept["length"].max(initial=0))
        findings += facts.findings(everything.highest_id, longest, training.form if training else None)
    lengths = distribution(uncut["length"]) if len(uncut) else None
    samples = _samples(entries[: len(sources)])
    return DisplayedReport(
        tokenizer=pipeline.tokenizer_name,
        seq_length=options.seq_length,
        strict=strict,
        totals=_counts("total", "train", train),
        sources=[_counts(entry.name, entry.role, entry.totals) for entry in entries],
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
        training=training,
        _inspect_samples=lambda: [inspect(settled, row) for settled, row in samples],
    )


class _RowsWithProblem(NamedTuple):
    """The rows that share a fate and a kind of problem."""

    origins: list[Origins]
    details: list[str]
    first_rows: list[SourceRow]


@dataclass
class _Totals:
    """What was found in a chunk, or in any number of chunks."""

    rows_read: int = 0
    rows_kept: int = 0
    # Of rows that are read as prompts, those that have an answer.
    rows_answered: int = 0
    highest_id: int = 0
    has_images: bool = False
    # The reports, without their lists of rows.
    accounts: Report = field(default_factory=Report)
    fast_path_failed: bool = False
    kept: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, _EXAMPLE)])
    uncut: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, _EXAMPLE)])
    rows: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, _ROW)])
    row_origins: list[Origins] = field(default_factory=list)
    example_origins: list[Origins] = field(default_factory=list)
    # Those of `keep_columns` in which some row has a value.
    filled_columns: set[str] = field(default_factory=set)
    groups: dict[tuple[Fate, str], _RowsWithProblem] = field(default_factory=dict)
    # The first rows that are kept.
    first_rows: list[SourceRow] = field(default_factory=list)

    @classmethod
    def merge(cls, parts: Iterable["_Totals"]) -> "_Totals":
        total = cls()
        for part in parts:
            total.rows_read += part.rows_read
            total.rows_kept += part.rows_kept
            total.rows_answered += part.rows_answered
            total.highest_id = max(total.highest_id, part.highest_id)
            total.has_images |= part.has_images
            total.accounts = Report.merge([total.accounts, part.accounts])
            total.fast_path_failed |= part.fast_path_failed
            total.kept += part.kept
            total.uncut += part.uncut
            total.rows += part.rows
            total.row_origins += part.row_origins
            total.example_origins += part.example_origins
            total.filled_columns |= part.filled_columns
            total.first_rows += part.first_rows[: _FIRST_ROWS_KEPT - len(total.first_rows)]
            for key, (origins, details, first_rows) in part.groups.items():
                group = total.groups.setdefault(key, _RowsWithProblem([], [], []))
                group.origins.extend(origins)
                group.details.extend(map(sys.intern, details))
                group.first_rows.extend(first_rows[: _FIRST_ROWS_KEPT - len(group.first_rows)])
        return total

    def count(self, fate: Fate, kind: str | None = None) -> int:
        matching = (group for key, group in self.groups.items() if key[0] == fate and kind in (None, key[1]))
        return sum(len(group.details) for group in matching)


class _CheckedSource:
    """One source. A fault in its content is a finding; a wrong call is raised."""

    def __init__(self, source: SourceInput, role: Literal["train", "validation"], options: Options) -> None:
        self.role = role
        self.totals = _Totals()
        self.fault: str | None = None
        self.pipeline: Pipeline | None = None
        # Where there is validation data: the rows' texts, and their origins.
        self.texts: Iterable[RowText] = ()
        self.text_origins = Origins.of([])
        self._is_test_set = False
        self._source: Source | None = None
        try:
            self._source = open_source(source, options)
        except SFTDataError as error:
            self._record(error)
        names = self._source.names if self._source else ["source"]
        name = shown_name(os.fspath(source)) if isinstance(source, str | os.PathLike) else ", ".join(names[:3])
        self.name = f"{name} ({options.split})" if options.split else name

    def read(self, pipeline: Pipeline, spool: TokenSpool, texts: TextSpool | None) -> None:
        if self._source is None:
            return
        try:
            self.pipeline = pipeline.for_source(self._source)
            self.totals = _scan(self._source, self.pipeline, spool if self.role == "train" else None, texts)
            self.texts, self.text_origins = texts or (), _kept_rows(self.totals)[1]
            answered = self.totals.rows_kept - self.totals.count("kept", "empty_reply")
            if self.role == "validation" and answered < self.totals.rows_read:
                self._read_prompts(self._source, pipeline)
        except SFTDataError as error:
            self._record(error)
            return
        totals = self.totals
        totals.accounts.files_left_out = self._source.left_out[:MOST_FILES_LISTED]
        if totals.count("refused") or self._is_test_set:
            return
        if not totals.rows_kept:
            self.fault = f"It has no supervised token: all {totals.rows_read:,} rows are dropped."
        elif not pipeline.options.streaming:
            require_options_applied(totals.accounts, pipeline.options, self.name)
            require_filled(pipeline.options.keep_columns or (), totals.filled_columns, self._source.names[0])

    def _read_prompts(self, source: Source, pipeline: Pipeline) -> None:
        """Search the rows that lack an answer too. If all do, the source is a test set, and that is no fault."""
        prompts = Pipeline(pipeline.tokenizer, pipeline.options.but(seq_length=None, streaming=False), PromptTask)
        # Running text has no answer either, but it has a loss.
        has_text = any(row.is_running_text for row in self.texts)
        with closing(TextSpool()) as texts:
            totals = _scan(source, prompts, None, texts)
            self._is_test_set = bool(totals.rows_kept) and not totals.rows_answered and not has_text
            if self._is_test_set or totals.rows_kept > self.totals.rows_kept:
                self.texts, self.text_origins = list(texts), _kept_rows(totals)[1]
            if self._is_test_set:
                self.totals = totals

    def findings(self) -> list[Finding]:
        """The findings about files and fields that are not read, and about cuts."""
        accounts = self.totals.accounts
        errors, warning = judge_fields(accounts.unused, list(accounts.formats), accounts.shapes)
        doubts = [*(self._source.notices if self._source else ()), *filter(None, [warning])]
        found = [Finding.of(each, "error") for each in errors] + [Finding.of(each, "warning") for each in doubts]
        if self._is_test_set:
            detail = "Its prompts are looked for in the training data. A trainer cannot compute a loss on it."
            found.append(Finding.about(self.name, "no_answers", detail, "note"))
        loss = great_loss(accounts)
        return [*found, Finding.about(self.name, "targets_cut", loss)] if loss else found

    def _record(self, error: SFTDataError) -> None:
        if isinstance(error, OptionError | SourceNotFoundError):
            raise error
        self.fault = str(error)


def _counts(name: str, role: Literal["train", "validation"], totals: _Totals) -> Counts:
    return Counts(
        name=name,
        role=role,
        rows_read=totals.rows_read,
        rows_kept=totals.rows_kept,
        rows_refused=totals.count("refused"),
        rows_dropped=totals.count("dropped"),
        rows_truncated=totals.count("kept", "truncated"),
        examples=sum(map(len, totals.kept)),
        tokens=sum(int(examples["length"].sum()) for examples in totals.kept),
        supervised_tokens=sum(int(examples["targets"].sum()) for examples in totals.kept),
        accounts=totals.accounts,
    )


def _pipeline_findings(totals: _Totals) -> list[Finding]:
    return [
        Finding(
            kind,
            severity_of(kind, outcome),
            outcome,
            Origins.concatenate(origins),
            details,
            excerpts={origin: excerpt(row) for origin, row in first_rows},
        )
        for (outcome, kind), (origins, details, first_rows) in totals.groups.items()
    ]


def _overlap(train: Sequence[_CheckedSource], validation: Sequence[_CheckedSource]) -> list[Finding]:
    return overlap_findings(
        lambda: chain.from_iterable(entry.texts for entry in train),
        Origins.concatenate(entry.text_origins for entry in train),
        [row for entry in validation for row in entry.texts],
        Origins.concatenate(entry.text_origins for entry in validation),
    )


def _row_findings(train: _Totals, options: Options) -> list[Finding]:
    """What the pipeline lets pass: rows that repeat another, and rows kept too long to pack."""
    rows, origins = _kept_rows(train)

    def finding(kind: str, chosen: np.ndarray, twins: Origins | None = None) -> Finding:
        return Finding(kind, severity_of(kind, "kept"), "kept", origins.take(np.flatnonzero(chosen)), twins=twins)

    _, firsts, groups = np.unique(rows["digest"], return_index=True, return_inverse=True)
    earliest = firsts[groups]
    repeats = earliest < np.arange(len(rows))
    findings = [finding("duplicate", repeats, origins.take(earliest[repeats]))]
    if options.seq_length and options.overflow == "keep":
        findings.append(finding("too_long", rows["longest"] > options.seq_length))
    return [finding for finding in findings if len(finding)]


def _kept_rows(totals: _Totals) -> tuple[np.ndarray, Origins]:
    rows = np.concatenate(totals.rows)
    return rows[rows["kept"]], Origins.concatenate(totals.row_origins).take(np.flatnonzero(rows["kept"]))


def _samples(entries: list[_CheckedSource]) -> list[tuple[Pipeline, SourceRow]]:
    """The first rows of each source, and the first with each note."""
    read = [(entry.pipeline, entry.totals) for entry in entries if entry.pipeline]
    ordinary = [
        (pipeline, row) for pipeline, totals in read for row in totals.first_rows[: 1 if len(entries) > 2 else None]
    ]
    noted: dict[str, tuple[Pipeline, SourceRow]] = {}
    for pipeline, totals in read:
        for (fate, kind), group in totals.groups.items():
            if fate == "kept":
                noted.setdefault(kind, (pipeline, group.first_rows[0]))
    return list({row[0]: (pipeline, row) for pipeline, row in [*ordinary[:_MOST_SAMPLES], *noted.values()]}.values())


def _scan(source: Source, pipeline: Pipeline, spool: TokenSpool | None, texts: TextSpool | None) -> _Totals:
    """Go through a source's rows. `pipeline` is the result of `for_source`."""

    def spooled(totals: _Totals, ids: np.ndarray, rows: list[RowText]) -> _Totals:
        if spool:
            totals.kept[0]["start"] = spool.add(ids, totals.kept[0]["length"])
        if texts:
            texts.add(rows)
        return totals

    if texts:
        texts.clear()
    if pipeline.transform:
        source, pipeline = transformed_first(source, pipeline, for_audit=True)
        pipeline = pipeline.for_source(source)  # Until now, only its first rows could be seen.
    chunks = chunks_to_encode(source, pipeline)
    results = map_chunks(_ChunkTask(pipeline, texts is not None), chunks, source.size, pipeline.options, "Checking")
    totals = _Totals.merge(starmap(spooled, results))
    return _scan(source, pipeline.with_options(fast=False), spool, texts) if totals.fast_path_failed else totals


@dataclass
class _ChunkTask:
    pipeline: Pipeline
    with_texts: bool

    def __call__(self, number: int, chunk: Chunk) -> tuple[_Totals, np.ndarray, list[RowText]]:
        """A chunk's totals, and the keys of the examples and the texts of the rows that are kept."""
        outcomes = self.pipeline.outcomes(chunk.rows())
        examples, report, columns = self.pipeline.collect(outcomes)
        wholes = [(outcome, whole) for outcome in outcomes if (whole := _uncut(outcome))]
        uncut = Examples.join([example for _, whole in wholes for example in whole])
        # Taken from the joined examples, whose first tokens have no weight.
        joined = iter(uncut)
        rows = [
            (_digest(list(islice(joined, len(whole)))), _longest(whole), outcome.fate == "kept")
            for outcome, whole in wholes
        ]
        totals = _Totals(
            rows_read=report.rows_read,
            rows_kept=report.rows_kept,
            rows_answered=sum(any(each.conversation.references for each in outcome.readings) for outcome in outcomes),
            highest_id=int(examples.ids.max(initial=0)),
            accounts=replace(report, drops=Drops.of(), noted=[]),
            fast_path_failed=self.pipeline.fast_path_failed,
            kept=[self._measure(examples)],
            uncut=[self._measure(uncut)],
            rows=[np.array(rows, _ROW)],
            row_origins=[Origins.of(outcome.origin for outcome, _ in wholes)],
            example_origins=[examples.origins_of(np.arange(len(examples)))],
            filled_columns={
                each.name for each in (() if columns is None else columns.schema) if each.type != pa.null()
            },
            groups=_groups(outcomes),
            first_rows=list(islice(((each.origin, each.row) for each in outcomes if each.kept), _FIRST_ROWS_KEPT)),
        )
        totals.has_images = any(examples.images or ())
        searched = (each for each in wholes if self.with_texts and each[0].fate == "kept")
        return totals, examples.keys, [RowText.of(*each, self.pipeline.tokenizer) for each in searched]

    def _measure(self, examples: Examples) -> np.ndarray:
        measured = np.zeros(len(examples), _EXAMPLE)
        if len(examples):
            # The packer sees an example without an untrained last token, unless that is asked for.
            shifted = self.pipeline.options.shift_labels is not False
            measured["slots"] = from_rows(to_rows(examples, shifted=shifted), shifted=shifted).known_lengths
            measured["length"], measured["targets"] = examples.lengths, examples.target_counts
            measured["image_slots"] = 0 if examples.images is None else examples.image_slots
        return measured


def _uncut(outcome: Outcome) -> list[Example]:
    """The examples that the row would give with no `seq_length`."""
    if outcome.fitted and outcome.fitted[0].undivided:
        return [example for each in outcome.fitted for example in each.undivided]
    return [each.uncut for each in outcome.fitted if not (each.error or each.cut) or has_target(each.uncut)]


def _longest(examples: Sequence[Example]) -> int:
    return max(len(example.ids) for example in examples)


def _digest(examples: Sequence[Example]) -> int:
    """A row's hash, whatever type its weights have taken from the chunk's other rows."""
    digest = xxhash.xxh3_64_intdigest(b"".join([each.keys.tobytes() + each.trained.tobytes() for each in examples]))
    weights = [each.weights.astype(np.float32).tobytes() for each in examples if has_fractions(each.weights)]
    return xxhash.xxh3_64_intdigest(b"".join(weights), digest) if weights else digest


def _groups(outcomes: Sequence[Outcome]) -> dict[tuple[Fate, str], _RowsWithProblem]:
    grouped: dict[tuple[Fate, str], list[tuple[Outcome, str]]] = defaultdict(list)
    for outcome in outcomes:
        for _, reason, detail in outcome.problems:
            if reason == "truncated":
                detail = f"{_longest([each.uncut for each in outcome.fitted]):,} tokens"
            grouped[outcome.fate, reason].append((outcome, detail))
    return {
        key: _RowsWithProblem(
            [Origins.of(outcome.origin for outcome, _ in found)],
            [detail for _, detail in found],
            [(outcome.origin, outcome.row) for outcome, _ in found[:_FIRST_ROWS_KEPT]],
        )
        for key, found in sorted(grouped.items(), key=lambda item: _FATES.index(item[0][0]))
    }
