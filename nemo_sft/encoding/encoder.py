"""The one road from a conversation to examples: draft, tokenise, fit, check."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import Example
from nemo_sft.core.options import Options
from nemo_sft.encoding.chat import ChatDrafter
from nemo_sft.encoding.drafts import Draft
from nemo_sft.encoding.plain import draft_plain, frame
from nemo_sft.encoding.truncation import truncate
from nemo_sft.templates.rendering import Templates
from nemo_sft.tokenization.interface import Encoded, Tokenizer


class Candidate(NamedTuple):
    """An example that has yet to be fitted and checked."""

    example: Example
    notes: Sequence[str] = ()
    may_be_empty: bool = False
    draft: Draft | None = None


class Encoder:
    def __init__(self, tokenizer: Tokenizer, templates: Templates, options: Options, date: datetime) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._literal_plain = tokenizer.vocabulary.names_are_text and options.special_tokens_in_text != "keep"
        self.paths: Counter[str] = Counter()
        self._chat = ChatDrafter(tokenizer.vocabulary, templates, options, date, self.paths) if templates else None

    @property
    def fast_path_failed(self) -> bool:
        return self._chat is not None and self._chat.fast_path_failed

    def draft(self, conversation: Conversation) -> list[Draft]:
        wanted = self._options.chat
        if wanted is None:
            wanted = self._chat is not None and (conversation.prefers_chat or self._options.chat_template is not None)
        if self._chat and wanted and conversation.messages:
            return self._chat.drafts(conversation)
        if conversation.plain is None:
            raise RowError(
                "it is a conversation, which needs a chat template. "
                + ("Leave out chat=False." if self._chat else "The tokenizer has none: pass chat_template."),
                "no_chat_template",
            )
        return [draft_plain(conversation, conversation.plain, self._options.loss_on == "full", self._literal_plain)]

    def tokenize(self, drafts: Sequence[Draft]) -> list[Candidate]:
        texts = [text for draft in drafts for text in draft.texts]
        encoded = iter(self._tokenizer.encode(texts))
        self.paths["reference tokenizer"] += len(texts)
        return [self._assemble(draft, [next(encoded) for _ in draft.texts]) for draft in drafts]

    def _assemble(self, draft: Draft, parts: list[Encoded]) -> Candidate:
        example, straddles = parts[0]
        if len(parts) > 1:
            example = Example(*map(np.concatenate, zip(*(part.example for part in parts), strict=True)))
            straddles = sum(part.straddles for part in parts)
        if not draft.chat:
            example = frame(example, self._tokenizer.vocabulary)
        else:
            example = self._tokenizer.vocabulary.frame_chat(example)
        notes = [*draft.notes, "straddling_token"] if straddles and not draft.full else draft.notes
        return Candidate(example, notes, draft.may_be_empty, draft)

    def finish(self, candidate: Candidate) -> tuple[Example, Sequence[str]]:
        """Apply `overflow` and `skipped_tokens`, and refuse an example that is left with no target."""
        example, notes, may_be_empty, draft = candidate
        options = self._options
        length = len(example.ids)
        if options.seq_length and length > options.seq_length and options.overflow != "keep":
            example, notes = self._fit(candidate, options.seq_length)
        fitted = example
        if draft and draft.full and not draft.chat:
            example = Example(example.ids, np.ones(len(example.ids), bool))
        if options.skipped_tokens:
            example = Example(example.ids, example.trained & ~np.isin(example.ids, options.skipped_tokens))
        if np.count_nonzero(example.trained[1:]):
            return example, notes
        if may_be_empty or (draft and _replies_are_empty(draft.conversation)):
            raise RowError("it is empty, so there is nothing to train.", "empty")
        if fitted.trained[1:].any():
            cause = "every target is in skipped_tokens. Skip fewer tokens"
        elif "truncated" in notes:
            cause = f"no target is left when it is cut to seq_length={options.seq_length}. Raise seq_length"
        else:
            cause = "nothing after its first token is marked for training. Give it a reply to train"
        raise RowError(f'it has no supervised token: {cause}, or pass on_unsupervised="drop".', "no_supervision")

    def _fit(self, candidate: Candidate, limit: int) -> tuple[Example, Sequence[str]]:
        example, notes, _, draft = candidate
        if self._options.overflow in ("drop", "error"):
            raise RowError(
                f"it has {len(example.ids)} tokens, more than seq_length={limit}. "
                'Raise seq_length, or pass overflow="truncate".',
                "too_long",
            )
        if self._options.overflow == "truncate" and draft:
            tried: list[Candidate] = []

            def encode(conversation: Conversation) -> Example:
                shorter = [self._chat.draft(conversation, draft.full)] if self._chat and draft.chat else None
                tried.extend(self.tokenize(shorter or self.draft(conversation)))
                return tried[-1].example

            example = truncate(draft, example, limit, encode, len(self._tokenizer.vocabulary.prefix_ids))
            notes = next((other.notes for other in tried if other.example is example), notes)
        cut_short = example.trained[limit - 1 : limit + 1].sum() == 2
        return example.cut(limit), [*notes, "truncated", *(["cut_inside_answer"] if cut_short else [])]


def _replies_are_empty(conversation: Conversation) -> bool:
    replies = [m for m in conversation.messages if (m.role == "assistant" if m.train is None else m.train)]
    return bool(replies) and not any(m.content.strip() or m.reasoning or m.tool_calls for m in replies)
