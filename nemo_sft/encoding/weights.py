"""What each author's tokens weigh. No other module decides what is trained."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.examples import Example
from nemo_sft.encoding.drafts import COMPLETION, CONTEXT, Author, Authored, Draft


def is_lesson(message: Message) -> bool:
    """Whether a message is trained for its own sake, not just along with everything else."""
    return message.role == "assistant" if message.train is None else message.train


def flagged(conversation: Conversation, flags: Mapping[int, bool]) -> Conversation:
    messages = [replace(m, train=flags[i]) if i in flags else m for i, m in enumerate(conversation.messages)]
    return replace(conversation, messages=messages)


class Weigher:
    def __init__(self, loss_on: str = "assistant", skipped_tokens: Iterable[int] | None = None) -> None:
        self._loss_on = loss_on
        self._skipped = [] if skipped_tokens is None else [int(token) for token in skipped_tokens]

    def settle(self, conversation: Conversation) -> Conversation:
        """Turn what depends on a message's place into its flag, which holds when the conversation is split or cut."""
        if self._loss_on != "last_turn":
            return conversation
        replies = [index for index, message in enumerate(conversation.messages) if message.role == "assistant"]
        return flagged(conversation, {i: False for i in replies[:-1] if not conversation.messages[i].train})

    def chat_context(self, repeats_context: bool) -> bool:
        """What a chat's context weighs. Where that is nothing, its spans need not be marked."""
        return self._loss_on == "full" and not repeats_context

    def only_replies_differ(self, messages: Sequence[Message], repeats_context: bool) -> bool:
        """Whether every other message weighs what the context does, and so need not be found."""
        context = self.chat_context(repeats_context)
        for message in messages:
            if message.train is not None and message.train != context and message.role != "assistant":
                return False
        return True

    def weigh(self, authored: Authored) -> tuple[Example, Sequence[str]]:
        """The example, in which a shared token weighs as its heaviest author; and the notes on what is trained."""
        draft, ids, authors, ranges = authored
        context = self._context(draft)
        # A chat's spans cover all of its text that has weight. Elsewhere the context is whatever is left.
        weights = np.ones(len(ids), bool) if context and not draft.chat else np.zeros(len(ids), bool)
        notes: list[str] = []
        if draft.notes:
            notes += [note for author, note in draft.notes if author is None or _weight(author, draft, context)]
        for index, (first, last, straddles) in enumerate(ranges):
            if weight := _weight(authors[index], draft, context):
                weights[first:last] = weight
                if straddles and not context:
                    notes.append("straddling_token")
        if draft.escaped and any(_weight(authors[span], draft, context) for span in draft.escaped):
            notes.append("escaped_in_reply")
        return Example(ids, weights), notes

    def skip(self, example: Example) -> Example:
        """Apply `skipped_tokens`, which holds for rows that came with weights of their own too."""
        if not self._skipped:
            return example
        return Example(example.ids, example.weights * ~np.isin(example.ids, self._skipped))

    def may_be_empty(self, draft: Draft) -> bool:
        """Whether the row asks for nothing in particular to be trained, so that having no target is no fault."""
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


def _weight(author: Author, draft: Draft, context: bool) -> bool:
    if author == CONTEXT:
        return context
    if author == COMPLETION:
        return True
    message = draft.conversation.messages[author]
    return (context or message.role == "assistant") if message.train is None else message.train
