"""For history="split": which prefixes of a conversation become examples, and how much of each is drafted.

Drafting every prefix whole takes time in the square of the turns. But truncation keeps only the last exchanges of a
prefix that trains nothing earlier, so an ending that is itself too long is cut to the same example. The prefix is then
only rendered, to see that it does train nothing earlier, which costs far less than searching and tokenising it.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import RowError
from nemo_sft.encoding.drafts import Draft
from nemo_sft.encoding.exchanges import exchange_starts, likely_characters
from nemo_sft.encoding.weights import lesson_replies, untrained

# This bounds a row's memory where its size does not.
_MOST_CHARACTERS = 1 << 26
_SAMPLES = 6
_FIRST_GUESS_AT_CHARACTERS_A_TOKEN = 4.5
# An ending that is only just too long saves truncation a try, and one that is too short costs one.
_FIRST_MARGIN = 1.02
# With fewer replies than this to go, the whole prefixes cost less than finding their endings would.
FEW_REPLIES = 8
# A prefix with more messages than this is rendered once for each kind of last exchange.
_EACH_RENDERED = 256


class Truncation(NamedTuple):
    limit: int
    length_of: Callable[[Draft], int]
    # Whether the prefix through one message writes the replies before another as the whole conversation does.
    keeps_history: Callable[[int, int], bool]
    # Whether nobody needs the uncut examples. If somebody does, endings serve only where memory would not hold those.
    is_early: bool


def _require_bounded(characters: float) -> None:
    if characters > _MOST_CHARACTERS:
        raise RowError(
            f"the chat template rewrites earlier turns, so training each reply as it is served takes over "
            f"{_MOST_CHARACTERS:,} characters of examples. Divide it into several rows, or bound each example "
            "with a seq_length of a few thousand.",
            "too_large",
        )


class Prefixes:
    def __init__(self, conversation: Conversation, truncation: Truncation | None) -> None:
        self._conversation, self._truncation = conversation, truncation
        self._endings_tried = 0
        self._characters_a_token = _FIRST_GUESS_AT_CHARACTERS_A_TOKEN
        self._kinds_rendered: set[object] = set()

    def drafts(
        self,
        waiting: Sequence[int],
        size: int,
        draft_prefix: Callable[[Conversation], Draft],
        draft_ending: Callable[[Conversation], Draft],
    ) -> Iterator[Draft]:
        """Ever shorter prefixes, until each waiting reply is trained. Earlier drafts have `size` characters."""
        left = set(waiting)
        if not self._truncation and size * len(waiting) > _MOST_CHARACTERS:
            _require_bounded(size + self._likely_size(waiting, draft_prefix))
        for last in reversed(waiting):
            if last not in left:
                continue
            truncation, found = self._truncation, None
            if truncation and len(waiting) > FEW_REPLIES and (truncation.is_early or 2 * size > _MOST_CHARACTERS):
                found = self._ending(last, left, truncation, draft_ending)
            # Endings are held against their prefixes at the start, and ever more seldom.
            if found is None or self._endings_tried.bit_count() == 1:
                draft = draft_prefix(self._part(range(last + 1), left))
                trained = lesson_replies(draft.conversation.messages)
                if found and found[1] != trained:
                    self._truncation = None
                found = draft, trained
            left.difference_update(found[1])
            size += len(found[0].texts[0].text)
            _require_bounded(size)
            yield found[0]

    def _likely_size(self, waiting: Sequence[int], draft_prefix: Callable[[Conversation], Draft]) -> float:
        """From the middle prefix of each of a few runs of replies, so that a row far too large is refused at once."""
        size, run = 0.0, -(-len(waiting) // _SAMPLES)
        for start in range(0, len(waiting), run):
            replies = waiting[start : start + run]
            draft = draft_prefix(self._part(range(replies[len(replies) // 2] + 1), set(waiting)))
            size += len(draft.texts[0].text) * len(replies) / max(len(lesson_replies(draft.conversation.messages)), 1)
            if size > _MOST_CHARACTERS:
                break
        return size

    def _part(self, indices: Sequence[int], waiting: set[int]) -> Conversation:
        part = replace(self._conversation, messages=[self._conversation.messages[index] for index in indices])
        return untrained(part, [at for at, index in enumerate(indices) if index not in waiting])

    @cached_property
    def _starts(self) -> list[int]:
        return exchange_starts(self._conversation.messages)

    def _ending(
        self, last: int, waiting: set[int], truncation: Truncation, draft: Callable[[Conversation], Draft]
    ) -> tuple[Draft, list[int]] | None:
        """With the replies that it trains; None if it would be all of the prefix, or trains an earlier exchange."""
        messages, starts = self._conversation.messages, self._starts
        own = first = bisect_right(starts, last) - 1
        own_messages = messages[starts[own] : last + 1]
        characters = sum(map(likely_characters, [*messages[: starts[0]], *own_messages]))
        characters += sum(len(message.reasoning or "") for message in own_messages)
        in_question, margin = None, _FIRST_MARGIN
        while first > 1:
            first -= 1
            characters += sum(map(likely_characters, messages[starts[first] : starts[first + 1]]))
            wanted = margin * self._characters_a_token * truncation.limit
            # A system message would pass for one that leads the conversation.
            if characters < wanted or messages[starts[first]].role != "user":
                continue
            if (in_question := in_question or self._in_question(last, own, waiting, truncation)) is None:
                return None
            indices = [*range(starts[0]), *range(starts[first], last + 1)]
            try:
                ending = draft(self._part(indices, waiting.intersection(in_question)))
            except RowError:  # The prefix will say so, in the row's own numbers.
                return None
            trained = [indices[at] for at in lesson_replies(ending.conversation.messages)]
            if not trained or trained[0] < starts[own]:
                return None
            length = truncation.length_of(ending)
            self._characters_a_token = characters / max(length, 1)
            if length > truncation.limit:
                self._endings_tried += 1
                return ending, trained
            margin = min(margin**2, 2)
        return None

    def _in_question(self, last: int, own: int, waiting: set[int], truncation: Truncation) -> range | None:
        """The messages that an ending must be tried on; None if the prefix may train an earlier exchange."""
        messages, starts = self._conversation.messages, self._starts
        kind = tuple(message.shape for message in messages[starts[own] : last + 1])
        before = range(starts[own - 1], starts[own])
        # A template that wrote history otherwise for this prefix alone would show it in the exchange before.
        if last > _EACH_RENDERED and kind in self._kinds_rendered and not waiting.isdisjoint(before):
            return range(before.start, last + 1)
        if not truncation.keeps_history(last, starts[own]):
            return None
        self._kinds_rendered.add(kind)
        return range(starts[own], last + 1)
