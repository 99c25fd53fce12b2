"""What each token weighs in the loss.

A message's flag, or the flag of one of its parts, weighs its author's tokens. `prompt_weight`, the row's weight and
`weigh_by` then scale the finished example, so none of those three changes a token, a cut or a drop.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from nemo_sft.core.conversation import Conversation, FlaggedSpan, Message, Weight
from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import UNKNOWN_TOKEN, Example, compact
from nemo_sft.core.options import Options, token_ids
from nemo_sft.encoding.drafts import COMPLETION, CONTEXT, Author, Authored, AuthoredSpan, Draft
from nemo_sft.templates.anchors import find_places
from nemo_sft.templates.search import Rendered, TurnFinder
from nemo_sft.templates.serving import ReplyRender

_POWERS = {"token": 0.0, "sqrt": 0.5, "example": 1.0}
_AFTER_MESSAGES = attrgetter(*[field.name for field in fields(Conversation) if not field.kw_only][1:])


class FlaggedPiece(NamedTuple):
    """Text from `start` up to the next part."""

    start: int
    # None where the flag of the whole holds.
    train: Weight | None


def parts_of(spans: Sequence[FlaggedSpan], length: int) -> list[FlaggedPiece]:
    parts, done = [], 0
    for start, end, train in spans:
        parts += [FlaggedPiece(done, None)] * (done < start) + [FlaggedPiece(start, train)]
        done = end
    return parts + [FlaggedPiece(done, None)] * (done < length)


def clipped(spans: Sequence[FlaggedSpan], length: int) -> list[FlaggedSpan]:
    """The spans of a text that lost its end. An emptied last span stays, since the stop token follows its flag."""
    return [FlaggedSpan(min(start, length), min(end, length), train) for start, end, train in spans]


def divide(
    spans: Sequence[AuthoredSpan],
    conversation: Conversation,
    finder: TurnFinder,
    rendered: Rendered,
    sources: Mapping[int, ReplyRender],
) -> tuple[list[AuthoredSpan], dict[AuthoredSpan, Weight]]:
    """The messages' spans in the render, cut where their parts meet; and the flags of those that have one.

    What the template writes before a message's text goes with its first part, and what it writes after with the last.
    Reasoning and calls are no part of that text. `sources` has the replies that came from other renders.
    """
    messages, text = conversation.messages, rendered.own_text
    parts: dict[int, list[FlaggedPiece]] = {}
    for index, _, _ in spans:
        message = messages[index]
        if message.flagged_spans:
            own = parts_of(message.flagged_spans, len(message.content))
            before = [FlaggedPiece(0, None)] if message.reasoning else []
            parts[index] = before + own + ([FlaggedPiece(len(message.content), None)] if message.tool_calls else [])
    wanted = {index: [part.start for part in own[1:]] for index, own in parts.items() if own[1:]}
    in_place = {index: positions for index, positions in wanted.items() if index not in sources}
    places = find_places(finder, messages, conversation.tools, text, in_place) if in_place else {}
    for index in wanted.keys() & sources.keys():
        source, there = sources[index], sources[index].message
        found = find_places(
            finder, source.messages, conversation.tools, source.rendered.own_text, {there: wanted[index]}
        )
        places[index] = [place and place + source.shift for place in found[there]]
    divided, flags = [], {}
    for index, start, end in spans:
        edges = [start]
        for position, place in zip(wanted.get(index, ()), places.get(index, ()), strict=True):
            opening = messages[index].content[:position]
            trimmed = opening.isspace() and not messages[index].reasoning and not text.endswith(opening, 0, place)
            edges.append(start if trimmed else min(max(place, edges[-1]), end))
        for part, left, right in zip(parts.get(index, [FlaggedPiece(0, None)]), edges, [*edges[1:], end], strict=True):
            divided.append((index, left, right))
            if part.train is not None:
                flags[index, left, right] = part.train
    return divided, flags


def has_flagged_spans(messages: Sequence[Message]) -> bool:
    for message in messages:  # noqa: SIM110  # `any` takes three times as long.
        if message.flagged_spans:
            return True
    return False


def is_trained(message: Message) -> bool:
    """Whether a message is trained for its own sake, not just along with everything else."""
    whole = message.role == "assistant" if message.train is None else bool(message.train)
    if not message.flagged_spans:
        return whole
    parts = parts_of(message.flagged_spans, len(message.content))
    rest = bool(message.reasoning or message.tool_calls)
    return any(whole if part.train is None else part.train for part in parts) or (whole and rest)


def trained_replies(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "assistant" and is_trained(message)]


def untrained(conversation: Conversation, indices: Collection[int]) -> Conversation:
    """The conversation with these messages as context, whatever flags they or their parts have."""
    messages = list(conversation.messages)
    for index in indices:
        if (m := messages[index]).train is not False or m.flagged_spans:  # `replace` takes ten times as long.
            messages[index] = Message(m.role, m.content, m.reasoning, m.tool_calls, False, m.extra, (), m.excluded)
    return with_messages(conversation, messages)


def with_messages(conversation: Conversation, messages: Sequence[Message]) -> Conversation:
    """As `replace(conversation, messages=messages)`, in a fifth of the time."""
    return Conversation(messages, *_AFTER_MESSAGES(conversation), thinking_on=conversation.thinking_on)


class Weigher:
    def __init__(self, loss_on: str = "assistant", skipped_tokens: Iterable[int] | None = None) -> None:
        self._loss_on = loss_on
        self._skipped = [] if skipped_tokens is None else list(token_ids("skipped_tokens", skipped_tokens))

    def settle(self, conversation: Conversation) -> Conversation:
        """Turn what depends on a message's place into its flag, which holds when the conversation is split or cut."""
        if self._loss_on != "last_turn":
            return conversation
        messages = list(conversation.messages)
        for index in [index for index, message in enumerate(messages) if message.role == "assistant"][:-1]:
            messages[index] = replace(messages[index], train=messages[index].train or False)
        return replace(conversation, messages=messages)

    def chat_context(self, repeats_context: bool) -> bool:
        """What a chat's context weighs. Where that is nothing, its spans need not be marked."""
        return self._loss_on == "full" and not repeats_context

    def only_replies_differ(self, messages: Sequence[Message], repeats_context: bool) -> bool:
        """Whether every other message weighs what the context does, and so need not be found."""
        context = self.chat_context(repeats_context)
        for m in messages:
            if (m.flagged_spans or (m.train is not None and m.train != context)) and m.role != "assistant":
                return False
        return True

    def weigh(self, authored: Authored) -> tuple[Example, Sequence[str]]:
        """The example, in which a shared token weighs as its heaviest author; and the notes on what is trained."""
        draft, ids, authors = authored.draft, authored.ids, authored.authors
        context = self._context(draft)
        # The spans of a chat or of segments cover all that has weight. Elsewhere the context is whatever is left.
        flags = draft.flags
        weights = np.ones(len(ids), bool) if context and not (draft.chat or flags) else np.zeros(len(ids), bool)
        notes: list[str] = []
        fractional = False
        if draft.notes:
            partly = {authors[span] for span in flags if flags[span]} if flags else ()
            for by, note in draft.notes:
                if by is None or by in partly or _weight(by, draft, context):
                    notes.append(note)
        for span, (first, last, straddles) in enumerate(authored.ranges):
            if weight := flags[span] if flags and span in flags else _weight(authors[span], draft, context):
                if straddles and (flags or not context) and not weights[first]:
                    notes.append("straddling_token")
                if span in draft.escaped:
                    notes.append("escaped_in_reply")
                if weight is True and not fractional:
                    weights[first:last] = True
                else:
                    weights, fractional = weights.astype(np.float64, copy=False), True
                    weights[first:last] = np.maximum(weights[first:last], weight)
        for start, end, _ in authored.images:
            weights[start:end] = 0
        return Example(ids, weights, authored.images), notes

    def skip(self, example: Example) -> Example:
        """Apply `skipped_tokens`, which holds for rows that came with weights of their own too."""
        if not self._skipped:
            return example
        return example._replace(weights=example.weights * ~np.isin(example.ids, self._skipped))

    def may_be_empty(self, draft: Draft) -> bool:
        """Whether the row asks for nothing in particular to be trained, so that having no target is no fault."""
        if draft.flags:
            return False
        conversation = draft.conversation
        trained = [message for message in conversation.messages if is_trained(message)]
        if trained and not any(m.content.strip() or m.reasoning or m.tool_calls for m in trained):
            return True
        if draft.chat or conversation.plain is None:
            return self._loss_on == "full"
        completion = conversation.plain.completion
        return self._context(draft) or not (completion if draft.joining else completion.strip())

    def _context(self, draft: Draft) -> bool:
        if draft.chat:
            return self.chat_context(draft.repeats_context)
        if draft.joining:
            return draft.joining.loss_mode == "full"
        plain = draft.conversation.plain
        return self._loss_on == "full" or (plain is not None and plain.prompt is None)


def _weight(author: Author, draft: Draft, context: bool) -> Weight:
    if author == CONTEXT:
        return context
    if author == COMPLETION:
        return True
    message = draft.conversation.messages[author]
    return (context or message.role == "assistant") if message.train is None else message.train


def scaled(example: Example, row_weight: float, options: Options, spared: np.ndarray | None = None) -> Example:
    """Apply `prompt_weight`, the row's weight and `weigh_by`. `spared` marks tokens that get no `prompt_weight`."""
    ids, weights = example.ids, example.weights.astype(np.float64)
    if options.prompt_weight:
        prompt = (weights == 0) & ~np.isin(ids, [UNKNOWN_TOKEN, *(options.skipped_tokens or ())])
        if spared is not None:
            prompt &= ~spared
        for start, end, _ in example.images:
            prompt[start:end] = False
        # What a template writes after the last reply prompts nothing.
        prompt[np.flatnonzero(weights).max(initial=0) :] = False
        weights[prompt] = options.prompt_weight
    weights[:1] = 0
    targets = int(np.count_nonzero(weights)) or 1
    with np.errstate(over="ignore", invalid="ignore"):
        return example._replace(weights=compact(weights * (row_weight / targets ** _POWERS[options.weigh_by])))


def weightless() -> RowError:
    return RowError(
        'its weight is 0, so it has no supervised token. Remove it, or pass on_unsupervised="drop".', "no_supervision"
    )


def excluded_tokens(authored: Authored, ids: np.ndarray) -> np.ndarray:
    """Which of `ids` belong to messages that the data flags 0. `authored` is their draft, with every author found."""
    excluded = np.zeros(len(authored.ids), bool)
    messages = authored.draft.conversation.messages
    for author, (first, last, _) in zip(authored.authors, authored.ranges, strict=True):
        if author >= 0 and messages[author].excluded:
            excluded[first:last] = True
    found, text = set(authored.authors), "".join(each.text for each in authored.draft.texts)
    unplaced = (m.content.strip() for index, m in enumerate(messages) if m.excluded and index not in found)
    if not np.array_equal(authored.ids, ids) or any(said and said in text for said in unplaced):
        raise RowError(
            "a message that is flagged 0 cannot be told from the prompt around it, which prompt_weight would train. "
            'Leave out prompt_weight, or pass history="template".',
            "unclear_mask",
        )
    return excluded
