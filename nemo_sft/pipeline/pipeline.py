"""The one pipeline: raw rows in; each row's outcome, or the checked examples and their report, out."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.destinations import local_path
from nemo_sft.core.errors import OptionError, Problem, RowError, error_for
from nemo_sft.core.examples import Examples
from nemo_sft.core.options import Options
from nemo_sft.encoding.bridge import PairDrafter, check_preprocessing, own_config
from nemo_sft.encoding.control_tokens import control_tokens
from nemo_sft.encoding.cuts import Restored, restore_cuts
from nemo_sft.encoding.drafts import Draft
from nemo_sft.encoding.encoder import Candidate, Encoder, Fitted
from nemo_sft.formats import read_conversation
from nemo_sft.formats.row_weights import row_weight
from nemo_sft.formats.values import fold_name
from nemo_sft.pipeline.accounting import FieldAccountant
from nemo_sft.pipeline.identity import fingerprint_of
from nemo_sft.pipeline.kept_columns import check_kept_names, kept_columns
from nemo_sft.pipeline.outcomes import Outcome, Reading, Row, SourceRow, combined, gather, judge
from nemo_sft.pipeline.pacing import FIRST_ROWS, collection_paused, rows_after
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.serving_needs import ServingNeeds
from nemo_sft.pipeline.token_rows import has_shifted_labels, read_token_row
from nemo_sft.pipeline.transforms import Transform, Transformed, results_of
from nemo_sft.sources.sources import Chunk, Source
from nemo_sft.templates.rendering import choose_templates
from nemo_sft.tokenization.adapters import adapt
from nemo_sft.tokenization.fast import FastTokenizer
from nemo_sft.tokenization.huggingface import RustTokenizer
from nemo_sft.tokenization.interface import Tokenizer
from nemo_sft.tokenization.loading import TokenizerLike, load_tokenizer

# A row's drafts; or its examples, if it came as tokens; or why it has neither. Then what was read from it.
_Started = tuple[list[Draft] | tuple[Candidate, ...] | RowError, Reading | None]
_MADE_IN_EACH_PROCESS = ("_encoder", "_running_tokenizer", "_accountant")


class EncodedChunk(NamedTuple):
    examples: Examples
    report: Report
    # Those of `keep_columns`, one row for each example.
    columns: pa.Table | None = None


class Pipeline:
    # What a source lacks if all its rows are dropped.
    product = "supervised token"

    def __init__(
        self,
        tokenizer: TokenizerLike,
        options: Options,
        read: Callable[[Row, Options], Conversation] = read_conversation,
    ) -> None:
        check_options(options)
        tokenizer = load_tokenizer(tokenizer)
        self.tokenizer = adapt(tokenizer)
        self.tokenizer_name = getattr(tokenizer, "name_or_path", None) or type(tokenizer).__name__
        self.options = options
        self._read = read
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
        changed = type(self)(self.tokenizer, self.options.but(**changes), self._read)
        changed.tokenizer_name, changed._shifted_labels = self.tokenizer_name, self._shifted_labels
        changed.transform = self.transform
        return changed

    def without_transform(self) -> "Pipeline":
        """For rows that have been through it. This one can be sent to a worker."""
        bare = copy.copy(self)
        bare.transform = None
        return bare

    def for_source(self, source: Source) -> "Pipeline":
        """With the label convention settled for the whole source, so that all its chunks are read alike."""
        if (shifted := has_shifted_labels(source, self.options, self.transform)) is None:
            return self
        settled = copy.copy(self)
        settled._shifted_labels = shifted
        return settled

    @cached_property
    def fingerprint(self) -> str:
        """Covers all that decides a row's tokens, except the row as any transform leaves it, and an unstated date."""
        return fingerprint_of(self.tokenizer, self._templates, self.options, self._read.__name__)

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
        """What any rows may need. A report holds what its own do."""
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
        return Encoder(self._running_tokenizer, self._templates, self.options, pinned)

    @cached_property
    def _accountant(self) -> FieldAccountant:
        return FieldAccountant(self._encoder, self.options)

    @cached_property
    def _pairs(self) -> PairDrafter:
        literal = self.tokenizer.vocabulary.names_are_text
        return PairDrafter(own_config(self.options.preprocessing), self.tokenizer, literal=literal)

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        return self.encode_rows(chunk.rows())

    def encode_rows(self, rows: Iterable[SourceRow]) -> EncodedChunk:
        """Raises for bad rows, listing them all, unless the options say to drop them."""
        before = self._paths()
        # Kept columns get one type a chunk.
        step = None if self.options.keep_columns else FIRST_ROWS
        # The first chunk is counted, so that its first few rows can show whether the fast encoder is worth loading.
        counted = [] if before.total() else list(rows)
        rows, parts, refused = iter(counted or rows), [], []
        with collection_paused():
            while outcomes := self.outcomes(islice(rows, step), with_uncut=False):
                refused += [outcome.problems[0] for outcome in outcomes if outcome.fate == "refused"]
                parts.append(self.collect(outcomes))
                if counted and len(parts) == 1 and isinstance(self._running_tokenizer, FastTokenizer):
                    self._running_tokenizer.expect(len(counted) / len(outcomes))
                step = step and rows_after(outcomes)
                del outcomes  # Before the next are made, or the collector wakes and walks them.
        if refused:
            raise refusal(refused)
        examples, report, columns = parts[0] if parts else self.collect([])
        if len(parts) > 1:
            examples, report = Examples.concatenate([p.examples for p in parts]), Report.merge(p.report for p in parts)
            columns = None if columns is None else pa.concat_tables(part.columns for part in parts)
        report.paths = dict(self._paths() - before)
        return EncodedChunk(examples, report, columns)

    def outcomes(self, rows: Iterable[SourceRow], *, with_uncut: bool = True) -> list[Outcome]:
        """What becomes of each row. Only a wrong call raises. Without `with_uncut`, what a cut removed may be lost."""
        with collection_paused():
            rows = [(origin, self.transform(origin, row)) for origin, row in rows] if self.transform else list(rows)
            if not any(isinstance(row, Transformed) for _, row in rows):
                return self._outcomes(rows, with_uncut)
            results = [[(origin, new) for new in results_of(row)] for origin, row in rows]
            parts = iter(self._outcomes(list(chain.from_iterable(results)), with_uncut))
            return [combined(row, list(islice(parts, len(new)))) for row, new in zip(rows, results, strict=True)]

    def _outcomes(self, rows: list[SourceRow], with_uncut: bool) -> list[Outcome]:
        return self._finish(rows, [self._start(row, with_uncut) for _, row in rows])

    def collect(self, outcomes: Sequence[Outcome]) -> EncodedChunk:
        """The examples of the kept rows, and the report."""
        examples, report = gather(outcomes)
        report.template_date, report.highest_id = self.date, int(examples.ids.max(initial=0))
        if len(examples):
            # Token ids are taken to be written with a template that is given along with them.
            stated = self.options.chat_template is not None
            readings = (reading for each in outcomes for reading in each.readings)
            used = any(each.uses_template or (stated and each.conversation.format == "token ids") for each in readings)
            report.serving = [self.serving_needs.trained_in(examples, with_template=used)]
        self._accountant.account(outcomes, report)
        if not (names := self.options.keep_columns):
            return EncodedChunk(examples, report)
        # A transform need not carry them over.
        sources = [
            (each.origin, reading.row if reading.row is each.row else {**each.row, **reading.row})
            for each in outcomes
            if not isinstance(each.row, RowError)
            for reading in each.readings
        ]
        return EncodedChunk(examples, report, kept_columns(names, sources))

    def restore_cuts(self, fitted: Fitted) -> Restored:
        return restore_cuts(fitted, self._encoder)

    def beside_serving(self, draft: Draft) -> tuple[int, str, str] | None:
        return self._encoder.beside_serving(draft)

    def _paths(self) -> Counter[str]:
        paths = Counter(self._encoder.paths)
        if isinstance(self._running_tokenizer, FastTokenizer):
            paths["fastokens"] = self._running_tokenizer.texts_served
            paths["reference tokenizer"] -= paths["fastokens"]
        return paths

    def _start(self, row: Row | RowError, with_uncut: bool) -> _Started:
        if isinstance(row, RowError):
            return row, None
        options = self.options
        try:
            if row.get("input_ids") is not None:
                return read_token_row(row, options, self.tokenizer.vocabulary, shifted=self._shifted_labels)
            if (config := options.preprocessing) is not None:
                draft = self._pairs.draft(row)
                used = {fold_name(config.prompt_column), fold_name(config.completion_column)}
                others = {name: row[name] for name in row if fold_name(name) not in used}
                draft.conversation.weight, taken = row_weight(others, options)
                return [draft], Reading.of_columns(row, "prompt and completion", used | taken)
            conversation = self._read(row, options)
            drafts = self._encoder.draft(conversation, with_uncut=with_uncut)
            return drafts, Reading(row, conversation, drafts[0].chat)
        except RowError as error:
            return error.with_traceback(None), None

    def _finish(self, rows: list[SourceRow], started: list[_Started]) -> list[Outcome]:
        """Tokenises all drafts in one batch, unless some row makes that fail."""
        encoder, options = self._encoder, self.options
        try:
            authored = encoder.tokenize([draft for row, _ in started if isinstance(row, list) for draft in row])
        except RowError as error:
            if not (half := len(rows) // 2):
                return [judge(rows[0], error, None, options)]
            return self._finish(rows[:half], started[:half]) + self._finish(rows[half:], started[half:])
        candidates, outcomes = map(encoder.weigh, authored), []
        for row, (found, reading) in zip(rows, started, strict=True):
            if isinstance(found, RowError):
                outcomes.append(judge(row, found, None, options))
            else:
                own = islice(candidates, len(found)) if isinstance(found, list) else found
                fitted = encoder.fit_row(list(own), reading.conversation if reading else None)
                outcomes.append(judge(row, fitted, reading, options))
        return outcomes


def check_options(options: Options) -> None:
    """Refuse the settings that are wrong for any tokenizer and any rows."""
    check_preprocessing(options)
    check_kept_names(options.keep_columns or ())
    if options.dedupe and options.streaming:
        raise OptionError("dedupe=True needs a pass over all rows first, so it cannot stream. Leave out one of them.")
    if options.cache_dir and not options.streaming:
        local_path("cache_dir", options.cache_dir)


def refusal(problems: list[Problem]) -> Exception:
    invalid = any(problem.reason not in ("no_supervision", "too_long") for problem in problems)
    return error_for(problems, 'To leave such rows out, counted, pass on_invalid="drop".' if invalid else "")
