"""Prompts for generation: a row gives the tokens that a model is served before its last reply, and its references.

The answer is removed before anything is cut, so a cut cannot favour the text that holds it.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from nemo_sft.core.conversation import (
    INSTRUCTING_ROLES,
    Conversation,
    FlaggedSpan,
    Message,
    Passage,
    PlainText,
    exchange_starts,
)
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.examples import Example
from nemo_sft.core.options import Options, defaults_of
from nemo_sft.encoding.control_tokens import split_stop, text_ends
from nemo_sft.encoding.drafts import Authored, Draft
from nemo_sft.encoding.fitting import Fitted
from nemo_sft.encoding.search import growing, most_that_fits
from nemo_sft.encoding.tasks.base import Drafted, Reading, Row, Task
from nemo_sft.encoding.tasks.bridge import FORMAT as BRIDGE_FORMAT
from nemo_sft.encoding.tasks.bridge import BridgeTask
from nemo_sft.encoding.weights import is_trained, parts_of
from nemo_sft.formats.prompts import read_prompt
from nemo_sft.formats.values import is_missing
from nemo_sft.images.marks import MARK, numbers_in

# Whitespace that ends a plain prompt is tokenised by what follows it. This stands for any completion.
_ANY_COMPLETION = "the"
REFERENCES = "references"
# Accepted, so that one set of options serves training and evaluation.
_ONLY_FOR_TRAINING = (
    *("loss_on", "history", "start_of_turn_token", "skipped_tokens", "on_unsupervised"),
    *("mask_alignment", "shift_labels", "pad", "prompt_weight", "weigh_by"),
)
# The part of a word at either end of a text, in scripts that have spaces: those before the CJK blocks.
_LAST_WORD = re.compile(r"\s[!-\u2e7f]{0,24}\Z")
_FIRST_WORD = re.compile(r"[!-\u2e7f]{0,24}\s")
# While it is being cut, a passage's context is a message of this role.
_CONTEXT = "context"

Messages = Sequence[Message]
# The messages with only this many of something left: exchanges, steps or characters.
Keep = Callable[[int], Messages]


def _without_reply(conversation: Conversation) -> Conversation:
    """The conversation with nothing of its answer left in it."""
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
    """The range of the last trained segment of a row that is one text. Running text has none, and is all prompt."""
    starts = parts_of(conversation.flagged_spans, length)
    ends = [*(start for start, _ in starts[1:]), length]
    trained = [(start, end) for (start, train), end in zip(starts, ends, strict=True) if train and start]
    return trained[-1] if trained else (length, length)


def _has_untrained_reply(conversation: Conversation) -> bool:
    last = conversation.messages[-1] if conversation.messages else None
    return last is not None and last.role == "assistant" and not is_trained(last)


class PromptTask(Task):
    stored_name = "read_prompt"
    product = "prompt"

    @classmethod
    def settled(cls, options: Options) -> Options:
        if options.streaming:
            raise OptionError(
                "Prompts are not streamed. Leave out streaming=True; `limit` reads only a source's start."
            )
        if REFERENCES in (options.keep_columns or ()):
            raise OptionError(
                f"keep_columns cannot carry {REFERENCES!r}, which holds the gold answers. Rename it with a transform, "
                f'or pass columns={{"answer": "{REFERENCES}"}} if it holds them.'
            )
        options = options.but(**defaults_of(*_ONLY_FOR_TRAINING))
        return options if options.preprocessing is None else BridgeTask.settled(options)

    def draft(self, row: Row, *, with_uncut: bool) -> Drafted:
        """Its `state` is the conversation without the reply."""
        try:
            return self._from_text(row) if self.options.preprocessing is None else self._from_bridge_columns(row)
        except RowError as error:
            if error.reason == "missing_column" and row.get("input_ids") is not None:
                raise RowError(
                    "it is tokenised already, and may have been cut around its answer. Pass the rows that it was made "
                    "from.",
                    "tokenised",
                ) from None
            raise

    def columns(self, readings: Sequence[Reading]) -> dict[str, pa.Array]:
        return {REFERENCES: pa.array([each.conversation.references for each in readings], pa.list_(pa.string()))}

    def _from_text(self, row: Row) -> Drafted:
        conversation = read_prompt(row, self.options)
        if conversation.images:
            conversation.images = self.encoder.opened(conversation.images)
        request = _without_reply(self.encoder.with_thinking([conversation])[0])
        draft = self._draft_request(request)
        conversation.references = self._references(conversation)
        if not conversation.references:  # So that a column that looks like the missing reply is noticed.
            conversation.messages = conversation.messages if _has_untrained_reply(conversation) else request.messages
        return Drafted([Reading(row, conversation, draft.chat)], [draft], state=request)

    @cached_property
    def _bridge(self) -> BridgeTask:
        return BridgeTask(self.encoder, shifted_labels=False)

    def _from_bridge_columns(self, row: Row) -> Drafted:
        """Megatron-Bridge tokenises the prompt apart, so its completion changes nothing in it."""
        completion = self.options.preprocessing.completion_column
        draft, used = self._bridge.draft_columns({**row, completion: ""} if is_missing(row.get(completion)) else row)
        reading = Reading.of_columns(row, BRIDGE_FORMAT, used)
        if (plain := draft.conversation.plain) and plain.completion.strip():
            reading.conversation.references = [plain.completion]
        return Drafted([reading], [draft], state=Conversation())

    def _references(self, conversation: Conversation) -> list[str]:
        """The gold answers. A stop token at their end goes, as it does when a generated reply is decoded."""
        texts = [] if _has_untrained_reply(conversation) else conversation.references
        if conversation.flagged_spans and (plain := conversation.plain):
            text = (plain.prompt or "") + plain.completion
            texts = [text[slice(*_last_trained(conversation, len(text)))]]
        return [said for text in texts if (said := split_stop(text, self._stops)[0]).strip()]

    @cached_property
    def _stops(self) -> list[str]:
        added = self.encoder.tokenizer.vocabulary.added_tokens
        eos = [text for text, token in added.items() if token.id == self.encoder.tokenizer.vocabulary.eos_id]
        return [
            *eos,
            *text_ends(self.encoder.tokenizer.vocabulary),
            *(stop for stop in self.encoder.stop_texts() if stop in added),
        ]

    def _draft_request(self, request: Conversation) -> Draft:
        if request.plain is None and not request.messages:
            raise RowError("it has no message before its reply, and so no prompt. Give it a request.", "no_messages")
        if self.encoder.wants_template(request):
            return self.encoder.draft_prompt(request)
        plain = request.plain
        if plain and (plain.prompt or "")[-1:].isspace():
            plain = plain._replace(completion=_ANY_COMPLETION)
        spans = request.flagged_spans
        if plain and spans and plain.completion:
            spans = [*spans, FlaggedSpan(spans[-1].end, spans[-1].end + len(plain.completion), True)]
        return self.encoder.draft(replace(request, plain=plain, flagged_spans=spans))[0]

    def fit(self, drafted: Drafted, tokens: Sequence[Authored]) -> Sequence[Fitted]:
        request, authored = drafted.state, tokens[0]
        notes = ["untrained_reply"] * _has_untrained_reply(drafted.readings[0].conversation)
        whole = prompt = _prompt(authored)
        limit, draft = self.options.seq_length, authored.draft
        notes = [*notes, *(note for by, note in draft.notes if by is None and draft.chat)]
        if draft.chat and draft.conversation.tools and not self.encoder.template_has_variable("tools"):
            notes.append("lost_tool_definitions")
        if not len(whole.ids):
            raise RowError("its prompt is empty, so there is nothing to generate from. Fill it in.", "empty_prompt")
        if limit and len(whole.ids) > limit and self.options.overflow != "keep":
            prompt, cut_question = self._cut(request, authored, limit)
            notes += ["truncated", *["cut_question"] * cut_question]
        return [Fitted(prompt, whole, notes, tokens_cut=len(whole.ids) - len(prompt.ids))]

    def _cut(self, request: Conversation, authored: Authored, limit: int) -> tuple[Example, bool]:
        ids, draft = _prompt(authored).ids, authored.draft
        too_long = f"its prompt has {len(ids)} tokens, more than seq_length={limit}"
        if self.options.overflow in ("drop", "error"):
            raise RowError(f'{too_long}. Raise seq_length, or pass overflow="fit".', "too_long")
        if draft.chat or request.passage or request.write_prompt:
            if found := _shortened(request, limit, self._encode):
                return found
        else:
            # The row worded this prompt itself, so all that is known is that its end leads into the answer.
            prefix = tuple(draft.joining.head) if draft.joining else self.encoder.tokenizer.vocabulary.prefix_ids
            head = len(prefix) if tuple(ids[: len(prefix)].tolist()) == prefix else 0
            if limit > head + (len(draft.joining.middle) if draft.joining else 0):
                return _untrained(np.concatenate([ids[:head], ids[len(ids) - (limit - head) :]])), False
        raise RowError(
            f"{too_long}, and what cannot be cut (the template's own text, images, tools and calls) leaves no room "
            "for the request. Raise seq_length.",
            "no_room",
        )

    def _encode(self, request: Conversation) -> Example:
        return _prompt(next(self.encoder.tokenize([self._draft_request(request)])))


def _prompt(authored: Authored) -> Example:
    ids = authored.ids if authored.draft.chat else authored.ids[: authored.completion_start]
    return _untrained(ids)._replace(images=authored.images)


def _untrained(ids: np.ndarray) -> Example:
    return Example(ids, np.zeros(len(ids), bool))


def _shortened(
    request: Conversation, limit: int, encode: Callable[[Conversation], Example]
) -> tuple[Example, bool] | None:
    """The tokens of as much as fits, and whether the question was cut. None if nothing fits.

    Each of these gives way only if the one before was not enough: the earliest exchanges; the earliest steps of a tool
    loop; the passage or the tools' results; the system message; the question.
    """

    def longest_that_fits(keep: Keep, least: int, most: int) -> Example | None:
        tokens = cache(lambda count: encode(_rebuilt(request, keep(count))))
        if len(tokens(least).ids) > limit:
            return None
        return tokens(most_that_fits(lambda count: len(tokens(count).ids) <= limit, least, most, growing(limit)))

    messages = _parts(request)
    for edges_of in (exchange_starts, _step_starts):
        if len(edges := edges_of(messages)) > 1:
            latest = partial(_latest, messages, edges)
            if (ids := longest_that_fits(latest, 1, len(edges) - 1)) is not None:
                return ids, False
            messages = latest(1)
    for roles in ((_CONTEXT, "tool", "assistant"), INSTRUCTING_ROLES):
        if longest := _longest(messages, roles):
            capped = partial(_capped, messages, roles)
            if (ids := longest_that_fits(capped, 0, longest - 1)) is not None:
                return ids, False
            # If the question must be cut anyway, a short system message need not go for it.
            messages = messages if roles is INSTRUCTING_ROLES else capped(0)
    roles = (*INSTRUCTING_ROLES, "user")
    ids = longest_that_fits(partial(_capped, messages, roles), 1, _longest(messages, roles))
    return None if ids is None else (ids, True)


def _parts(request: Conversation) -> Messages:
    if not (passage := request.passage):
        return request.messages
    return [Message("system", passage.system), Message(_CONTEXT, passage.context), Message("user", passage.question)]


def _rebuilt(request: Conversation, parts: Messages) -> Conversation:
    if request.passage:
        system, context, question = (part.content for part in parts)
        whole = Conversation.from_passage(Passage(context, question, "", None, system))
        # An emptied system message stays, or the template might write one of its own.
        messages = [Message("system", system)] * bool(request.passage.system) + [whole.messages[-2]]
        return replace(request, messages=messages, plain=whole.plain and whole.plain._replace(completion=""))
    if not request.write_prompt:
        return replace(request, messages=parts)
    system = "".join(f"{part.content}\n\n" for part in parts if part.role == "system" and part.content)
    texts = [*(part.content for part in parts if part.role != "system"), ""]
    prompt = request.write_prompt(list(zip(texts[::2], texts[1::2], strict=True)))
    return replace(request, messages=parts, plain=PlainText(system + prompt, ""))


def _step_starts(messages: Messages) -> list[int]:
    """In the last exchange, where each call begins, with its results after it."""
    asked = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    roles = enumerate(pairwise(message.role for message in messages), 1)
    return [index for index, (before, role) in roles if index > asked and role == "assistant" != before]


def _latest(messages: Messages, edges: Sequence[int], count: int) -> Messages:
    """The opening, the last `count` of the parts that start at `edges`, and the part that has the last image."""
    parts = [messages[start:end] for start, end in pairwise([*edges, len(messages)])]
    shown = max((number for number, part in enumerate(parts) if numbers_in(part)), default=None)
    kept = (part for number, part in enumerate(parts) if number >= len(parts) - count or number == shown)
    return [*messages[: edges[0]], *chain.from_iterable(kept)]


def _longest(messages: Messages, roles: Collection[str]) -> int:
    return max((max(len(m.content), len(m.reasoning or "")) for m in messages if m.role in roles), default=0)


def _capped(messages: Messages, roles: Collection[str], width: int) -> Messages:
    def capped(message: Message) -> Message:
        cut = _both_ends if message.role == "user" else _start
        reasoning = message.reasoning and _start(message.reasoning, width)
        # An image's mark stays, and the text on each side of it is cut.
        content = "".join(each if at % 2 else cut(each, width) for at, each in enumerate(MARK.split(message.content)))
        return replace(message, content=content, reasoning=reasoning, flagged_spans=())

    return [capped(message) if message.role in roles else message for message in messages]


def _start(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    broken = _LAST_WORD.search(text, max(0, width - 24), width + 1)
    return text[: broken.start() if broken else width]


def _both_ends(text: str, width: int) -> str:
    """A long request asks its question at the start or at the end."""
    if len(text) <= width:
        return text
    start = len(text) - (width + 1) // 2
    broken = _FIRST_WORD.match(text, start - 1, len(text.rstrip()))
    return " ".join(filter(None, (_start(text, width // 2), text[broken.end() if broken else start :])))
