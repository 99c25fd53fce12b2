"""The one pipeline: raw rows in; each row's outcome, or the checked examples and their report, out."""

import copy
import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from nemo_sft.core.errors import OptionError, Problem, RowError, error_for
from nemo_sft.core.examples import Examples
from nemo_sft.core.options import Options, Stage, local_path
from nemo_sft.encoding.control_tokens import control_tokens
from nemo_sft.encoding.drafts import Draft
from nemo_sft.encoding.encoder import Encoder
from nemo_sft.encoding.fitting import Fitted, Restored, restore_cuts
from nemo_sft.encoding.tasks.base import TOKEN_IDS, Drafted, Task
from nemo_sft.encoding.tasks.bridge import BridgeTask
from nemo_sft.encoding.tasks.sft import SFTTask
from nemo_sft.encoding.token_rows import labelled_rows, settle_shift
from nemo_sft.images.files import ImageOpener, Stamp
from nemo_sft.pipeline.accounting import FieldAccountant
from nemo_sft.pipeline.identity import fingerprint_of
from nemo_sft.pipeline.kept_columns import check_kept_names, kept_columns
from nemo_sft.pipeline.outcomes import Outcome, SourceRow, combined, gather, judge
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.serving_needs import ServingNeeds
from nemo_sft.pipeline.transforms import Transform, Transformed, results_of
from nemo_sft.sources.sources import Chunk, Source
from nemo_sft.templates.rendering import choose_templates
from nemo_sft.tokenization.fast import FastTokenizer
from nemo_sft.tokenization.huggingface import RustTokenizer
from nemo_sft.tokenization.interface import Tokenizer
from nemo_sft.tokenization.loading import TokenizerLike, adapt, load_tokenizer, name_of

Given = TypeVar("Given")
Made = TypeVar("Made")

_MADE_IN_EACH_PROCESS = ("_task", "_encoder", "_running_tokenizer", "_accountant")
# A shifted source shows itself within a few rows, and a token-aligned stream may never do so, or end.
_MOST_ROWS_TO_SETTLE_LABELS = 10_000
# Rows are taken few enough at once that their objects stay in the processor's cache from parsing to joining, and that
# rows which give many long examples do not fill the memory. The pace depends on a chunk's own rows alone, so that any
# process reports a chunk alike.
_FIRST_ROWS, _MOST_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 8, 256, 1 << 17


class EncodedChunk(NamedTuple):
    examples: Examples
    report: Report
    # The task's own and those of `keep_columns`, one row for each example.
    columns: pa.Table | None = None


class Pipeline:
    """Runs a task over rows. It can be pickled, and builds its encoder anew in each process."""

    def __init__(self, tokenizer: TokenizerLike, options: Options, task: type[Task] = SFTTask) -> None:
        self.task = task
        options = check_options(options, task)
        tokenizer = load_tokenizer(tokenizer)
        self.tokenizer = adapt(tokenizer)
        self.tokenizer_name = name_of(tokenizer)
        self.options = options
        self.opener = ImageOpener(options) if self.tokenizer.images else None
        if not self.opener and (idle := [name for name in options.changed(Stage.TEXT) if "image" in name]):
            raise OptionError(
                f"{idle[0]} applies to images, which need the model's processor in the tokenizer's place."
            )
        self._templates = choose_templates(self.tokenizer.vocabulary.chat_template, options.chat_template)
        if options.chat and not self._templates:
            raise OptionError("chat=True needs a chat template, and the tokenizer has none. Pass chat_template.")
        prints_date = any("strftime_now" in source for source in self._templates.values())
        # Fixed here, so that all rows and workers agree. May be set until the first row is encoded.
        self.date = (options.template_date or date.today().isoformat()) if prints_date else None
        self.transform = None if options.transform is None else Transform(options.transform)
        # The label convention of the source's token rows.
        self._shifted_labels = options.mask_alignment == "shifted"

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _MADE_IN_EACH_PROCESS}
        # Workers read it from a file, and only a source needs the token. `transform` holds the function.
        return state | {"options": self.options.but(token=None, transform=None)}

    def with_options(self, **changes: Any) -> "Pipeline":
        changed = Pipeline(self.tokenizer, self.options.but(**changes), self.task)
        changed.tokenizer_name, changed._shifted_labels = self.tokenizer_name, self._shifted_labels
        changed.transform = self.transform
        return changed

    def without_transform(self) -> "Pipeline":
        """A copy for rows that have been transformed already, which can be sent to a worker."""
        bare = copy.copy(self)
        bare.transform = None
        return bare

    def for_source(self, source: Source) -> "Pipeline":
        """A copy with the label convention settled for the whole source, so that all its chunks are read alike."""
        if not self.task.reads_labels or (shifted := _has_shifted_labels(source, self.options, self.transform)) is None:
            return self
        settled = copy.copy(self)
        settled._shifted_labels = shifted
        return settled

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides a row's tokens, except the row itself and an unstated date."""
        return fingerprint_of(self.tokenizer, self._templates, self.options, self.task.stored_name)

    @cached_property
    def control_ids(self) -> set[int]:
        added = self.tokenizer.vocabulary.added_tokens
        return {added[text].id for text in control_tokens(added, self._templates.values())}

    @cached_property
    def stop_texts(self) -> list[str]:
        """The tags with which the chat template ends a reply. Each should be one token."""
        return self._encoder.stop_texts()

    @cached_property
    def serving_needs(self) -> ServingNeeds:
        """The template and stop tokens that any row may need. A report holds those that its own rows do."""
        options = self.options
        templates = {} if options.chat is False or options.preprocessing is not None else self._templates
        return ServingNeeds.of(self.tokenizer, templates, options.chat_template_kwargs, self.stop_texts)

    @property
    def fast_path_failed(self) -> bool:
        tokenizer = self._running_tokenizer
        return self._encoder.fast_path_failed or (isinstance(tokenizer, FastTokenizer) and tokenizer.disagreed)

    @cached_property
    def _running_tokenizer(self) -> Tokenizer:
        accelerate = self.options.fast and isinstance(self.tokenizer, RustTokenizer)
        return FastTokenizer(self.tokenizer) if accelerate else self.tokenizer  # type: ignore[arg-type]

    @cached_property
    def _encoder(self) -> Encoder:
        pinned = datetime.fromisoformat(self.date) if self.date else datetime.now()
        return Encoder(self._running_tokenizer, self._templates, self.options, pinned, self.opener)

    @cached_property
    def _accountant(self) -> FieldAccountant:
        return FieldAccountant(self._encoder, self.options)

    @cached_property
    def _task(self) -> Task:
        return _chosen(self.task, self.options)(self._encoder, shifted_labels=self._shifted_labels)

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        return self.encode_rows(chunk.rows())

    def encode_rows(self, rows: Iterable[SourceRow]) -> EncodedChunk:
        """The rows' examples and report. Bad rows raise one error that lists them, unless the options drop them."""
        before = self._paths()
        self.take_stamps()
        # Kept columns get one type a chunk.
        step = None if self.options.keep_columns else _FIRST_ROWS
        # The first chunk is counted, so that its first few rows can show whether the fast encoder is worth loading.
        counted = [] if before.total() else list(rows)
        rows, parts, refused = iter(counted or rows), [], []
        with _collection_paused():
            while outcomes := self.outcomes(islice(rows, step), with_uncut=False):
                refused += [outcome.problems[0] for outcome in outcomes if outcome.fate == "refused"]
                parts.append(self.collect(outcomes))
                if counted and len(parts) == 1 and isinstance(self._running_tokenizer, FastTokenizer):
                    self._running_tokenizer.expect(len(counted) / len(outcomes))
                step = step and _rows_after(outcomes)
                del outcomes  # Before the next are made, or the collector wakes and walks them.
        if refused:
            raise refusal(refused)
        examples, report, columns = parts[0] if parts else self.collect([])
        if len(parts) > 1:
            examples, report = Examples.concatenate([p.examples for p in parts]), Report.merge(p.report for p in parts)
            columns = None if columns is None else pa.concat_tables(part.columns for part in parts)
        report.paths, report.fast_path_failed = dict(self._paths() - before), self.fast_path_failed
        return EncodedChunk(examples, report, columns)

    def outcomes(self, rows: Iterable[SourceRow], *, with_uncut: bool = True) -> list[Outcome]:
        """What becomes of each row. Only a wrong call raises. Without `with_uncut`, what a cut removed may be lost."""
        with _collection_paused():
            rows = [(origin, self.transform(origin, row)) for origin, row in rows] if self.transform else list(rows)
            if not any(isinstance(row, Transformed) for _, row in rows):
                return self._outcomes(rows, with_uncut)
            results = [[(origin, new) for new in results_of(row)] for origin, row in rows]
            parts = iter(self._outcomes(list(chain.from_iterable(results)), with_uncut))
            return [combined(row, list(islice(parts, len(new)))) for row, new in zip(rows, results, strict=True)]

    def _outcomes(self, rows: list[SourceRow], with_uncut: bool) -> list[Outcome]:
        task = self._task
        if self.opener and rows:  # A relative path starts at its own file's folder.
            runs = [list(own) for _, own in groupby(rows, lambda row: row[0].source)]
            if len(runs) > 1:
                return [outcome for own in runs for outcome in self._outcomes(own, with_uncut)]
            self.opener.source = rows[0][0].source
        read = _attempted(task.read, [row for _, row in rows])
        return self._finished(rows, _attempted(lambda each: task.draft(each, with_uncut=with_uncut), read))

    def _finished(self, rows: list[SourceRow], drafted: list[Drafted | RowError]) -> list[Outcome]:
        """Tokenise all drafts in one batch, and fit each row. If the batch fails, halve it to find the row."""
        task, options = self._task, self.options
        drafts = [draft for each in drafted if isinstance(each, Drafted) for draft in each.drafts]
        try:
            tokens = self._encoder.tokenize(drafts)
        except RowError as error:
            if not (half := len(rows) // 2):
                return [judge(rows[0], error, (), options)]
            return self._finished(rows[:half], drafted[:half]) + self._finished(rows[half:], drafted[half:])
        fitted = _attempted(lambda each: task.fit(each, list(islice(tokens, len(each.drafts)))), drafted)
        return [
            judge(row, made, () if isinstance(made, RowError) else each.readings, options)  # type: ignore[union-attr]
            for row, each, made in zip(rows, drafted, fitted, strict=True)
        ]

    def collect(self, outcomes: Sequence[Outcome]) -> EncodedChunk:
        """The examples of the kept rows, and the report."""
        examples, report = gather(outcomes)
        report.template_date, report.highest_id = self.date, int(examples.ids.max(initial=0))
        readings = [reading for each in outcomes for reading in each.readings]
        if len(examples):
            # Token ids are taken to be written with a template that is given along with them.
            stated = self.options.chat_template is not None
            used = any(each.uses_template or (stated and each.conversation.format == TOKEN_IDS) for each in readings)
            report.serving = [self.serving_needs.trained_in(examples, with_template=used)]
        self._accountant.account(outcomes, report)
        columns = self._task.columns(readings)
        if not (names := self.options.keep_columns):
            return EncodedChunk(examples, report, pa.table(columns) if columns else None)
        # A transform need not carry them over.
        sources = [
            (each.origin, reading.row if reading.row is each.row else {**each.row, **reading.row})
            for each in outcomes
            if not isinstance(each.row, RowError)
            for reading in each.readings
        ]
        return EncodedChunk(examples, report, pa.table(columns | kept_columns(names, sources)))

    def take_stamps(self) -> dict[str, Stamp]:
        """The stamps of the images that rows have named since the last call, or since `encode_rows` began."""
        if self.opener is None:
            return {}
        stamps, self.opener.stamps = self.opener.stamps, {}
        return stamps

    def restore_cuts(self, fitted: Fitted) -> Restored:
        return restore_cuts(fitted, self._encoder)

    def beside_serving(self, draft: Draft) -> tuple[int, str, str] | None:
        return self._encoder.beside_serving(draft)

    def _paths(self) -> Counter[str]:
        paths = Counter(self._encoder.paths)
        if isinstance(self._running_tokenizer, FastTokenizer):
            paths["texts for the fast encoder"] = self._running_tokenizer.texts_served
            paths["texts for the tokenizer"] -= paths["texts for the fast encoder"]
        return paths


def _attempted(step: Callable[[Given], Made], batch: Iterable[Given | RowError]) -> list[Made | RowError]:
    """The step's result or error for each row that has no error yet.

    A whole batch takes one step before the next, since a short loop keeps its code in the processor's caches.
    """
    results: list[Made | RowError] = []
    for each in batch:
        try:
            results.append(each if isinstance(each, RowError) else step(each))
        except RowError as error:
            results.append(error.with_traceback(None))
    return results


def _chosen(task: type[Task], options: Options) -> type[Task]:
    return BridgeTask if options.preprocessing is not None and issubclass(task, SFTTask) else task


def check_options(options: Options, task: type[Task] = SFTTask) -> Options:
    """The options as the task takes them. Those that are wrong for any tokenizer and any rows are refused."""
    options = _chosen(task, options).settled(options)
    check_kept_names(options.keep_columns or ())
    if options.dedupe and options.streaming:
        raise OptionError("dedupe=True needs a pass over all rows first, so it cannot stream. Leave out one of them.")
    if options.cache_dir and not options.streaming:
        local_path("cache_dir", options.cache_dir)
    return options


def refusal(problems: list[Problem]) -> Exception:
    invalid = any(problem.reason not in ("no_supervision", "too_long") for problem in problems)
    return error_for(problems, 'To leave such rows out, counted, pass on_invalid="drop".' if invalid else "")


def _has_shifted_labels(source: Source, options: Options, transform: Transform | None) -> bool | None:
    """The label convention of a source. None if the options say, or the source does not start with token ids."""
    found = (row for chunk in source.chunks() for row in chunk.rows())
    if transform:
        found = ((origin, transform.peek(origin, row)) for origin, row in islice(found, _MOST_ROWS_TO_SETTLE_LABELS))
    rows: Iterator = (new for _, row in found for new in results_of(row) if not isinstance(new, RowError))
    first = None if options.mask_alignment else next(rows, None)
    if not isinstance(first, Mapping) or first.get("input_ids") is None:
        return None
    most = _MOST_ROWS_TO_SETTLE_LABELS if options.streaming else None
    return settle_shift(labelled_rows(islice(chain([first], rows), most)))


def _rows_after(outcomes: Sequence[Outcome]) -> int:
    """How many rows to take next, if they are like these."""
    tokens = sum([len(each.uncut.ids) for outcome in outcomes for each in outcome.fitted])
    return min(_MOST_ROWS_AT_ONCE, 1 + _TOKENS_AT_ONCE * len(outcomes) // max(tokens, 1))


@contextmanager
def _collection_paused() -> Iterator[None]:
    """A chunk makes many short-lived objects and no cycles; each collection would also walk torch's and Lightning's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
