"""A conversation to the tokens that a model is served before its last reply."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nemo_sft.core.conversation import Conversation, FlaggedSpan, PlainText
from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import Example
from nemo_sft.core.options import Options
from nemo_sft.encoding.control_tokens import split_stop, text_ends
from nemo_sft.encoding.drafts import Authored, Draft
from nemo_sft.encoding.encoder import Encoder, Fitted
from nemo_sft.encoding.flagged_text import parts_of
from nemo_sft.encoding.prompt_truncation import shorten
from nemo_sft.encoding.weights import is_lesson
from nemo_sft.tokenization.interface import Vocabulary

# Whitespace that ends a plain prompt is tokenised by what follows it. This stands for any completion.
_ANY_COMPLETION = "the"


def without_reply(conversation: Conversation) -> Conversation:
    """All that a prompt may be made from. Nothing of the answer is left in it."""
    messages, plain, passage = conversation.messages, conversation.plain, conversation.passage
    if messages and messages[-1].role == "assistant":
        messages = messages[:-1]
    spans: list[FlaggedSpan] = []
    if plain and not conversation.messages:
        text = (plain.prompt or "") + plain.completion
        start, _ = _last_trained(conversation, len(text))
        plain = PlainText(text[:start], "")
        spans = [FlaggedSpan(0, start, False)] if conversation.flagged_spans else []
    return replace(
        conversation,
        messages=messages,
        plain=plain and PlainText(plain.prompt, ""),
        passage=passage and passage._replace(answer="", answer_start=None),
        flagged_spans=spans,
        references=(),
    )


def _last_trained(conversation: Conversation, length: int) -> tuple[int, int]:
    """Of a row that is one text: its last trained segment. Running text has none, and is all prompt."""
    starts = parts_of(conversation.flagged_spans, length)
    ends = [*(start for start, _ in starts[1:]), length]
    trained = [(start, end) for (start, train), end in zip(starts, ends, strict=True) if train and start]
    return trained[-1] if trained else (length, length)


def has_untrained_reply(conversation: Conversation) -> bool:
    last = conversation.messages[-1] if conversation.messages else None
    return last is not None and last.role == "assistant" and not is_lesson(last)


class PromptEncoder:
    def __init__(self, encoder: Encoder, vocabulary: Vocabulary, options: Options) -> None:
        self._encoder, self._vocabulary, self._options = encoder, vocabulary, options

    def references(self, conversation: Conversation) -> list[str]:
        """Without any stop token typed at their end, which decoding leaves out of a generated reply."""
        texts = [] if has_untrained_reply(conversation) else conversation.references
        if conversation.flagged_spans and (plain := conversation.plain):
            text = (plain.prompt or "") + plain.completion
            texts = [text[slice(*_last_trained(conversation, len(text)))]]
        return [said for text in texts if (said := split_stop(text, self._stops)[0]).strip()]

    @cached_property
    def _stops(self) -> list[str]:
        added = self._vocabulary.added_tokens
        eos = [text for text, token in added.items() if token.id == self._vocabulary.eos_id]
        return [*eos, *text_ends(self._vocabulary), *(stop for stop in self._encoder.stop_texts() if stop in added)]

    def draft(self, request: Conversation) -> Draft:
        """`request` has no reply."""
        if request.plain is None and not request.messages:
            raise RowError("it has no message before its reply, and so no prompt. Give it a request.", "no_messages")
        if self._encoder.wants_template(request):
            return self._encoder.draft_prompt(request)
        plain = request.plain
        if plain and (plain.prompt or "")[-1:].isspace():
            plain = plain._replace(completion=_ANY_COMPLETION)
        spans = request.flagged_spans
        if plain and spans and plain.completion:
            spans = [*spans, FlaggedSpan(spans[-1].end, spans[-1].end + len(plain.completion), True)]
        return self._encoder.draft(replace(request, plain=plain, flagged_spans=spans))[0]

    def fit(self, request: Conversation, authored: Authored, notes: Sequence[str] = ()) -> Fitted:
        """Apply `overflow` to the tokens of `request`."""
        whole = ids = _prompt_ids(authored)
        limit, draft = self._options.seq_length, authored.draft
        notes = [*notes, *(note for by, note in draft.notes if by is None and draft.chat)]
        if draft.chat and draft.conversation.tools and not self._encoder.template_has_variable("tools"):
            notes.append("lost_tool_definitions")
        if not len(ids):
            raise RowError("its prompt is empty, so there is nothing to generate from. Fill it in.", "empty_prompt")
        if limit and len(ids) > limit and self._options.overflow != "keep":
            ids, cut_question = self._cut(request, authored, limit)
            notes += ["truncated", *["cut_question"] * cut_question]
        return Fitted(_untrained(ids), _untrained(whole), notes, tokens_cut=len(whole) - len(ids))

    def _cut(self, request: Conversation, authored: Authored, limit: int) -> tuple[np.ndarray, bool]:
        ids, draft = _prompt_ids(authored), authored.draft
        too_long = f"its prompt has {len(ids)} tokens, more than seq_length={limit}"
        if self._options.overflow in ("drop", "error"):
            raise RowError(f'{too_long}. Raise seq_length, or pass overflow="fit".', "too_long")
        if draft.chat or request.passage or request.write_prompt:
            if found := shorten(request, limit, self._encode):
                return found
        else:
            # The row worded this prompt itself, so all that is known is that its end leads into the answer.
            prefix = tuple(draft.pairing.head) if draft.pairing else self._vocabulary.prefix_ids
            head = len(prefix) if tuple(ids[: len(prefix)].tolist()) == prefix else 0
            if limit > head + (len(draft.pairing.middle) if draft.pairing else 0):
                return np.concatenate([ids[:head], ids[len(ids) - (limit - head) :]]), False
        raise RowError(
            f"{too_long}, and what cannot be cut (the template's own text, tools and calls) leaves no room for the "
            "request. Raise seq_length.",
            "no_room",
        )

    def _encode(self, request: Conversation) -> np.ndarray:
        return _prompt_ids(next(self._encoder.tokenize([self.draft(request)])))


def _prompt_ids(authored: Authored) -> np.ndarray:
    return authored.ids if authored.draft.chat else authored.ids[: authored.completion_start]


def _untrained(ids: np.ndarray) -> Example:
    return Example(ids, np.zeros(len(ids), bool))
