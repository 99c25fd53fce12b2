"""history="split": examples in which each reply follows exactly the prompt that a server would give it.

A template that leaves history alone gives one example. Qwen3's removes the reasoning of earlier turns, so a chat with
two replies gives two, each training what stands in brackets:

    request 1, [reasoning 1, answer 1]
    request 1, answer 1, request 2, [reasoning 2, answer 2]
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import NamedTuple

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Conversation, Message, exchange_starts, likely_characters
from nemo_sft.core.errors import RowError
from nemo_sft.encoding.drafts import Draft
from nemo_sft.encoding.weights import untrained, with_messages
from nemo_sft.templates.boundaries import shared_length
from nemo_sft.templates.omissions import Note
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.serving import ReplyRender, ServedReply, ServingWriter
from nemo_sft.tokenization.interface import MarkedText

# How much text on either side can bear on the tokens at the seam.
_BEFORE, _AFTER = 64, 12

# Later replies are written out once for each kind of turn, which keeps the work linear in a conversation's length.
_EACH_WRITTEN_OUT = 24
# Up to here, each of them is still held against its whole serving prompt.
_EACH_PROMPTED = 256
_HARMLESS = {"empty_reasoning", "no_stop_token"}
_START = itemgetter(1)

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

# From a conversation and its replies that are still to be trained, to a draft and the replies that this trains.
Drafter = Callable[[Conversation, list[int]], tuple[Draft, list[int]]]


class LeadIn(NamedTuple):
    """Text to tokenise a reply after, since a tokenizer may treat a text's start specially; and its token count."""

    text: str
    length: int


class Seams:
    """A seam is where a prompt meets its reply. A server tokenises the prompt alone, so no token may reach across."""

    def __init__(
        self, encode: Callable[[str], list[int]], decode: Callable[[Sequence[int]], str], control: Sequence[str]
    ) -> None:
        self._encode, self._decode = lru_cache(1 << 10)(encode), decode
        self._stay_apart = lru_cache(1 << 15)(self._are_tokenised_apart)
        self._lead_ins = ["", "\n", *control[:1]]
        token = "|".join(map(re.escape, sorted(control, key=len, reverse=True))) or "(?!)"
        self._control, self._first_word = re.compile(token), re.compile(rf"{token}|\s*\S+|\s*")
        # The last prompt's end, from its last control token on. The next prompt most likely ends alike.
        self._header = ""

    def is_clean(self, text: str, at: int) -> bool:
        """Whether tokenising the text whole gives the tokens of the prompt that ends `at`."""
        # No token reaches across a control token, so only the text from the nearest through the first word counts.
        before = self._header
        if not (before and text.endswith(before, 0, at)):
            before = text[max(0, at - _BEFORE) : at]
            if tokens := list(self._control.finditer(before)):
                before = self._header = before[tokens[-1].start() :]
        return self._stay_apart(before, self._first_word.match(text, at, at + _AFTER)[0])  # type: ignore[index]

    def _are_tokenised_apart(self, before: str, after: str) -> bool:
        prompt = self._encode(before)
        return self._encode(before + after)[: len(prompt)] == prompt

    def lead_in(self, text: str, at: int) -> LeadIn | None:
        """What it takes to tokenise the reply apart; None if there is no need, or no way that keeps the text."""
        if self.is_clean(text, at):
            return None
        before, after = text[max(0, at - _BEFORE) : at], text[at : at + _AFTER]
        for lead in self._lead_ins:
            own, ids = self._encode(lead), self._encode(lead + after)
            apart = self._encode(before) + ids[len(own) :]
            if ids[: len(own)] == own and self._decode(apart) == self._decode(self._encode(before + after)):
                return LeadIn(lead, len(own))
        return None


def parted(marked: MarkedText, at: int, lead_in: LeadIn) -> list[MarkedText]:
    """The text before `at`, and the rest after the lead-in. No span reaches across."""
    text, *span_lists = marked
    shift = len(lead_in.text) - at
    before = ([span for span in spans if span[0] < at] for spans in span_lists)
    after = ([(start + shift, end + shift) for start, end in spans if start >= at] for spans in span_lists)
    return [MarkedText(text[:at], *before), MarkedText(lead_in.text + text[at:], *after)]


class SplitExample(NamedTuple):
    rendered: Rendered
    # The replies that stand in it as they are served, and that it therefore trains.
    placed: dict[int, ServedReply]
    # Set if the last reply must be tokenised apart from its prompt.
    lead_in: LeadIn | None


def split_example(
    writer: ServingWriter, length: int, waiting: Sequence[int], seams: Seams, may_rewrite: bool
) -> SplitExample:
    """The example of the first `length` messages, with as many of the `waiting` replies as it can train.

    Its text is the template's render or, if it `may_rewrite` that, the last reply after its serving prompt.
    """
    found = writer.find(length)
    text, appended, lead_in = found.text, found.appended, None
    placed: dict[int, ServedReply] = {}
    if may_rewrite and waiting and waiting[-1] == length - 1:
        placed[length - 1] = last = writer.write(length - 1)
        text, appended, waiting = last.text, last.source.rendered.appended, waiting[:-1]
        lead_in = seams.lead_in(text, last.start)
    agreed = shared_length(text, found.text)
    late: _LateReplies | None = None
    all_placed = True
    for index in waiting:
        if _EACH_WRITTEN_OUT < index < length - 1:
            late = late or _LateReplies(writer, length, text, agreed)
            served = late.served(index, all_placed)
        else:
            served = _served_in(text, writer, index, length)
        if served and seams.is_clean(text, served.start):
            placed[index] = served
        else:
            all_placed = False
    spans = [span for span in found.spans if span[0] not in placed and span[2] <= agreed]
    notes = _notes_on_row(found, text, writer.messages[:length]) if found.notes else []
    for index, served in placed.items():
        spans.append((index, served.start, served.end))
        for note in served.notes:
            notes.append((index, note))
    spans.sort(key=_START)
    return SplitExample(Rendered(text, spans, notes, appended), placed, lead_in)


def _served_in(text: str, writer: ServingWriter, reply: int, length: int) -> ServedReply | None:
    """The reply as it is served, if the example's `text` starts with just that."""
    if not text.startswith(writer.renders.prompt(reply) or ""):
        return None
    served = writer.write(reply, length)
    return served if text.startswith(served.text[: served.end]) else None


def _notes_on_row(found: Rendered, text: str, messages: Sequence[Message]) -> list[Note]:
    """The render's notes on the whole conversation that also hold for the example's `text`."""
    notes = [note for note in found.notes if note[0] is None]
    instructions = (message.content.strip() for message in messages if message.role in INSTRUCTING_ROLES)
    if notes and all(text.count(said) > found.text.count(said) for said in instructions):
        return [note for note in notes if note[1] != "lost_system_message"]  # Only the serving prompt has it.
    return notes


class _LateReplies:
    """The replies far into a long example. The first of each kind is written out, and decides for the others."""

    def __init__(self, writer: ServingWriter, length: int, text: str, agreed: int) -> None:
        """The example's `text` and the template's render have their first `agreed` characters in common."""
        self._writer, self._messages, self._text = writer, writer.messages[:length], text
        self._last_request = max((at for at, each in enumerate(self._messages) if each.role == "user"), default=0)
        self._verdicts: dict[object, bool] = {}
        found, notes = writer.find(length), defaultdict(list)
        for index, note in found.notes:
            notes[index].append(note)
        # The replies as the render has them, where its notes say nothing against that.
        self._rendered = {
            index: ServedReply(found.text, start, end, notes[index], ReplyRender(self._messages, index, found))
            for index, start, end in found.spans
            if end <= agreed and _HARMLESS.issuperset(notes[index])
        }

    def served(self, index: int, follows_placed: bool) -> ServedReply | None:
        shapes = (message.shape for message in self._messages[index - 1 : index + 2])
        kind = (*shapes, index > self._last_request, follows_placed)
        if (verdict := self._verdicts.get(kind)) is False:
            return None
        rendered = self._rendered.get(index)
        if verdict and rendered and (index > _EACH_PROMPTED or self._follows_prompt(index, rendered.start)):
            return rendered
        if (served := _served_in(self._text, self._writer, index, len(self._messages))) is None:
            self._verdicts[kind] = False
        elif rendered and (rendered.start, rendered.end) == (served.start, served.end):
            self._verdicts[kind] = True
        return served

    def _follows_prompt(self, index: int, start: int) -> bool:
        return self._writer.renders.prompt(index) == self._text[:start]


class Truncation(NamedTuple):
    """What `PrefixDrafter` needs to know of the cut that will follow."""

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


class PrefixDrafter:
    """Which prefixes of a conversation become examples, and how much of each is drafted.

    Drafting every prefix whole takes time in the square of the turns. But truncation keeps only the last exchanges of a
    prefix that trains nothing earlier, so an ending that is itself too long is cut to the same example. The prefix is
    then only rendered, to see that it does train nothing earlier, which costs far less than searching and tokenising.
    """

    def __init__(self, conversation: Conversation, truncation: Truncation | None) -> None:
        self._conversation, self._truncation = conversation, truncation
        self._as_context = untrained(conversation, range(len(conversation.messages))).messages
        self._endings_tried = 0
        self._characters_a_token = _FIRST_GUESS_AT_CHARACTERS_A_TOKEN
        self._kinds_rendered: set[object] = set()

    def drafts(
        self,
        waiting: Sequence[int],
        size: int,
        draft_prefix: Drafter,
        draft_ending: Drafter,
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
                draft, trained = draft_prefix(*self._part(range(last + 1), left))
                if found and found[1] != trained:
                    self._truncation = None
                found = draft, trained
            left.difference_update(found[1])
            size += len(found[0].texts[0].text)
            _require_bounded(size)
            yield found[0]

    def _likely_size(self, waiting: Sequence[int], draft_prefix: Drafter) -> float:
        """The characters of all the prefixes, guessed from a few, so that a row far too large is refused at once."""
        size, run = 0.0, -(-len(waiting) // _SAMPLES)
        for start in range(0, len(waiting), run):
            replies = waiting[start : start + run]
            draft, trained = draft_prefix(*self._part(range(replies[len(replies) // 2] + 1), set(waiting)))
            size += len(draft.texts[0].text) * len(replies) / max(len(trained), 1)
            if size > _MOST_CHARACTERS:
                break
        return size

    def _part(self, indices: Sequence[int], waiting: set[int]) -> tuple[Conversation, list[int]]:
        """These messages as a conversation that trains only the `waiting` replies, and those replies' new indices."""
        messages, part, replies = self._conversation.messages, list[Message](), []
        for index in indices:
            if index in waiting:
                replies.append(len(part))
                part.append(messages[index])
            else:
                part.append(self._as_context[index])
        return with_messages(self._conversation, part), replies

    @cached_property
    def _starts(self) -> list[int]:
        return exchange_starts(self._conversation.messages)

    def _ending(
        self, last: int, waiting: set[int], truncation: Truncation, draft: Drafter
    ) -> tuple[Draft, list[int]] | None:
        """The prefix's shortest ending that is too long, and the replies that it trains.

        None if that would be all of the prefix, or would train an earlier exchange.
        """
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
                ending, own_replies = draft(*self._part(indices, waiting.intersection(in_question)))
            except RowError:  # The prefix will say so, in the row's own numbers.
                return None
            trained = [indices[at] for at in own_replies]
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
