"""What each author's tokens weigh. Only `prompt_weight`, in scaling.py, trains anything more."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from nemo_sft.core.conversation import Conversation, Message, Weight
from nemo_sft.core.examples import Example
from nemo_sft.encoding.drafts import COMPLETION, CONTEXT, Author, Authored, Draft
from nemo_sft.encoding.flagged_text import parts_of


def is_lesson(message: Message) -> bool:
    """Whether a message is trained for its own sake, not just along with everything else."""
    whole = message.role == "assistant" if message.train is None else bool(message.train)
    if not message.flagged_spans:
        return whole
    parts = parts_of(message.flagged_spans, len(message.content))
    rest = bool(message.reasoning or message.tool_calls)
    return any(whole if part.train is None else part.train for part in parts) or (whole and rest)


def lesson_replies(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "assistant" and is_lesson(message)]


def untrained(conversation: Conversation, indices: Collection[int]) -> Conversation:
    """With nothing of these messages trained, whatever flags they or their parts have."""
    messages = list(conversation.messages)
    for index in indices:
        if (m := messages[index]).train is not False or m.flagged_spans:  # `replace` takes ten times as long.
            messages[index] = Message(m.role, m.content, m.reasoning, m.tool_calls, False, m.extra, (), m.excluded)
    return replace(conversation, messages=messages)


class Weigher:
    def __init__(self, loss_on: str = "assistant", skipped_tokens: Iterable[int] | None = None) -> None:
        self._loss_on = loss_on
        self._skipped = [] if skipped_tokens is None else [int(token) for token in skipped_tokens]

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
        draft, ids, authors, ranges = authored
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
        for span, (first, last, straddles) in enumerate(ranges):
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
        return Example(ids, weights), notes

    def skip(self, example: Example) -> Example:
        """Apply `skipped_tokens`, which holds for rows that came with weights of their own too."""
        if not self._skipped:
            return example
        return Example(example.ids, example.weights * ~np.isin(example.ids, self._skipped))

    def may_be_empty(self, draft: Draft) -> bool:
        """Whether the row asks for nothing in particular to be trained, so that having no target is no fault."""
        if draft.flags:
            return False
        conversation = draft.conversation
        lessons = [message for message in conversation.messages if is_lesson(message)]
        if lessons and not any(m.content.strip() or m.reasoning or m.tool_calls for m in lessons):
            return True
        if draft.chat or conversation.plain is None:
            return self._loss_on == "full"
        completion = conversation.plain.completion
        return self._context(draft) or not (completion if draft.pairing else completion.strip())

    def _context(self, draft: Draft) -> bool:
        if draft.chat:
            return self.chat_context(draft.repeats_context)
        if draft.pairing:
            return draft.pairing.loss_mode == "full"
        plain = draft.conversation.plain
        return self._loss_on == "full" or (plain is not None and plain.prompt is None)


def _weight(author: Author, draft: Draft, context: bool) -> Weight:
    if author == CONTEXT:
        return context
    if author == COMPLETION:
        return True
    message = draft.conversation.messages[author]
    return (context or message.role == "assistant") if message.train is None else message.train
