"""The pipeline for generation: each row's example is its prompt, with its references in a column beside it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.options import Options, defaults_of
from nemo_sft.encoding.drafts import Authored, Draft
from nemo_sft.encoding.prompts import PromptEncoder, has_untrained_reply, without_reply
from nemo_sft.formats.prompts import read_prompt
from nemo_sft.formats.values import fold_name, is_missing
from nemo_sft.pipeline.outcomes import Outcome, Reading, Row, SourceRow, judge
from nemo_sft.pipeline.pipeline import EncodedChunk, Pipeline
from nemo_sft.sources.sources import Source
from nemo_sft.tokenization.loading import TokenizerLike

REFERENCES = "references"
# Accepted, so that one set of options serves training and evaluation.
_ONLY_FOR_TRAINING = {
    *("loss_on", "history", "start_of_turn_token", "skipped_tokens", "on_unsupervised"),
    *("mask_alignment", "shift_labels", "pad", "prompt_weight", "weigh_by"),
}


def prompt_options(options: Options) -> Options:
    if options.streaming:
        raise OptionError("Prompts are not streamed. Leave out streaming=True; `limit` reads only a source's start.")
    if REFERENCES in (options.keep_columns or ()):
        raise OptionError(
            f"keep_columns cannot carry {REFERENCES!r}, which holds the gold answers. Rename it with a transform, or "
            f'pass columns={{"answer": "{REFERENCES}"}} if it holds them.'
        )
    return options.but(**defaults_of(*_ONLY_FOR_TRAINING))


class _Asked(NamedTuple):
    reading: Reading
    request: Conversation
    draft: Draft


class PromptPipeline(Pipeline):
    product = "prompt"

    def __init__(self, tokenizer: TokenizerLike, options: Options, read: Any = read_prompt) -> None:
        super().__init__(tokenizer, options, read)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_prompts"}

    @cached_property
    def _prompts(self) -> PromptEncoder:
        return PromptEncoder(self._encoder, self.tokenizer.vocabulary, self.options)

    def for_source(self, source: Source) -> Pipeline:
        """No labels are read, so there is no convention to settle."""
        return self

    def collect(self, outcomes: Sequence[Outcome]) -> EncodedChunk:
        examples, report, kept = super().collect(outcomes)
        texts = [reading.conversation.references for outcome in outcomes for reading in outcome.readings]
        columns = {REFERENCES: pa.array(texts, pa.list_(pa.string()))}
        if kept is not None:
            columns |= zip(kept.column_names, kept.columns, strict=True)
        return EncodedChunk(examples, report, pa.table(columns))

    def _outcomes(self, rows: list[SourceRow], with_uncut: bool) -> list[Outcome]:
        started = [self._ask(row) for _, row in rows]
        try:
            tokens = list(self._encoder.tokenize([each.draft for each in started if isinstance(each, _Asked)]))
        except RowError as error:
            if not (half := len(rows) // 2):
                return [judge(rows[0], error, None, self.options)]
            return self._outcomes(rows[:half], with_uncut) + self._outcomes(rows[half:], with_uncut)
        authored = iter(tokens)
        return [
            self._judge(row, each, next(authored)) if isinstance(each, _Asked) else judge(row, each, None, self.options)
            for row, each in zip(rows, started, strict=True)
        ]

    def _judge(self, row: SourceRow, asked: _Asked, authored: Authored) -> Outcome:
        notes = ["untrained_reply"] * has_untrained_reply(asked.reading.conversation)
        try:
            return judge(row, [self._prompts.fit(asked.request, authored, notes)], asked.reading, self.options)
        except RowError as error:
            return judge(row, error.with_traceback(None), None, self.options)

    def _ask(self, row: Row | RowError) -> _Asked | RowError:
        if isinstance(row, RowError):
            return row
        try:
            return self._ask_text(row) if self.options.preprocessing is None else self._ask_pair(row)
        except RowError as error:
            if error.reason == "missing_column" and row.get("input_ids") is not None:
                return RowError(
                    "it is tokenised already, and may have been cut around its answer. Pass the rows that it was made "
                    "from.",
                    "tokenised",
                )
            return error.with_traceback(None)

    def _ask_text(self, row: Row) -> _Asked:
        conversation = self._read(row, self.options)
        request = without_reply(self._encoder.with_thinking([conversation])[0])
        draft = self._prompts.draft(request)
        conversation.references = self._prompts.references(conversation)
        if not conversation.references:  # So that a column that looks like the missing reply is noticed.
            conversation.messages = conversation.messages if has_untrained_reply(conversation) else request.messages
        return _Asked(Reading(row, conversation, draft.chat), request, draft)

    def _ask_pair(self, row: Row) -> _Asked:
        """Megatron-Bridge tokenises the prompt apart, so its completion changes nothing in it."""
        columns = (self.options.preprocessing.prompt_column, self.options.preprocessing.completion_column)
        draft = self._pairs.draft({**row, columns[1]: ""} if is_missing(row.get(columns[1])) else row)
        reading = Reading.of_columns(row, "prompt and completion", list(map(fold_name, columns)))
        if (plain := draft.conversation.plain) and plain.completion.strip():
            reading.conversation.references = [plain.completion]
        return _Asked(reading, Conversation(), draft)
