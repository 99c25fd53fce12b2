"""Scaffolding learned by turn, for conversations whose whole shape seldom recurs, such as traces with tools.

The text and every serving prompt are real renders of the row. What the template wrote around a reply's fields is read
off them, and looked up: the search's answer for one turn holds for any other with the same scaffolding.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message
from nemo_sft.templates.anchors import REASONING_TAG
from nemo_sft.templates.omissions import Note, loses_arguments
from nemo_sft.templates.prompt_checks import PromptChecks
from nemo_sft.templates.rendering import to_json
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.turns import TurnFinder

_MOST_TURNS = 4096
# A field that is not this near to the one before it counts as left out.
_LONGEST_LEAD = 400
_OMISSIONS, _ADDITIONS = ("lost_text_beside_calls", "lost_reasoning"), ("empty_reasoning", "doubled_reasoning")


class _Turn(NamedTuple):
    """What the search said of a reply."""

    # From where its scaffolding begins.
    start: int
    # The text that ends it, and how often that stands in the reply. For the last turn, it runs to the render's end.
    closing: str
    closings: int
    # From the closing's start.
    end: int
    appended: str
    omissions: Sequence[str]
    additions: Sequence[str]
    stops_otherwise: bool


class _Place(NamedTuple):
    """Where a reply's scaffolding begins, and where its fields begin and end. Of its calls, only one name counts."""

    message: int
    origin: int
    first: int
    last: int
    fields_left_out: int


class TurnScaffolds:
    def __init__(self, finder: TurnFinder) -> None:
        self._finder = finder
        # None for scaffolding of which the search has said two things.
        self._turns: dict[Hashable, _Turn | None] = {}

    def find(self, messages: Sequence[Message], tools: Any) -> Rendered | None:
        """The text with the replies' spans, or None where only a search will do."""
        if not self._turns:
            return None
        return _Walk(self._finder, messages, tools).run(lambda scaffolding, _: self._turns.get(scaffolding))

    def learn(self, messages: Sequence[Message], tools: Any, searched: Rendered) -> None:
        """From a search's spans of the replies, if walking with what they teach gives the same again."""
        if len(self._turns) >= _MOST_TURNS:
            return
        spans = {index: (start, end) for index, start, end in searched.spans}
        lessons: list[tuple[Hashable, _Turn]] = []

        def teach(scaffolding: Hashable, place: _Place) -> _Turn | None:
            span = spans.get(place.message)
            if turn := span and self._turn_of(messages, searched, place, *span):
                lessons.append((scaffolding, turn))
            return turn or None

        walked = _Walk(self._finder, messages, tools).run(teach)
        if walked and walked.agrees_with(searched):
            for scaffolding, turn in lessons:
                if self._turns.setdefault(scaffolding, turn) != turn:
                    self._turns[scaffolding] = None

    def _turn_of(
        self, messages: Sequence[Message], searched: Rendered, place: _Place, start: int, end: int
    ) -> _Turn | None:
        index, origin, first, last, fields_left_out = place
        text, notes = searched.own_text, [note for by, note in searched.notes if by == index]
        omissions = [note for note in notes if note in _OMISSIONS]
        if not origin <= start <= first <= last <= end or len(omissions) != fields_left_out:
            return None
        rest, closings = text[last:end], 1
        if not messages[index].tool_calls:
            closes_at = last + len(rest) - len(rest.lstrip())
        elif tag := self._finder.matcher.last_tag(rest, anywhere=True):
            closes_at, closings = last + rest.rindex(tag), rest.count(tag)
        else:
            return None
        is_last = index == len(messages) - 1
        return _Turn(
            start - origin,
            text[closes_at:] if is_last else text[closes_at:end],
            closings,
            end - closes_at,
            searched.text[len(text) :] if is_last else "",
            omissions,
            [note for note in notes if note in _ADDITIONS],
            self._finder.stops_otherwise(messages, index, searched.text, end),
        )


class _Walk:
    """One pass through a render. A field that is found in the wrong place leaves scaffolding that is not known."""

    def __init__(self, finder: TurnFinder, messages: Sequence[Message], tools: Any) -> None:
        self._finder, self._messages, self._tools = finder, messages, tools
        self._text = finder.render(messages, tools)

    def run(self, turn_for: Callable[[Hashable, _Place], _Turn | None]) -> Rendered | None:
        finder, messages, text = self._finder, self._messages, self._text
        checks = PromptChecks(messages, text, self._prompt)
        spans: list[tuple[int, int, int]] = []
        # The search lists its notes in this order.
        omissions: list[Note] = []
        notes: list[Note] = [(None, "lost_tool_definitions")] if self._tools and not finder.shows_tools else []
        losses: list[Note] = []
        stops: list[Note] = []
        context = end = 0
        appended, ends_as_served = "", False
        for index, message in enumerate(messages):
            if message.role != "assistant":
                continue
            history = checks.history(index)
            if context == index or (prompt := self._prompt(history)) is None:
                return None
            if (parting := self._parting(before := messages[context:index], end, prompt)) is None:
                return None
            origin, ending = parting
            if (read := self._read(index, end, origin)) is None:
                return None
            # A template may never write these, which their text alone cannot show: it may stand elsewhere too.
            instructions = [each.role for each in before if each.role in INSTRUCTING_ROLES]
            if (turn := turn_for((ending, *instructions, *read[0]), read[1])) is None:
                return None
            if (closes_at := self._closing(index, read[1].last, turn)) < 0:
                return None
            start, end, context = origin + turn.start, closes_at + turn.end, index + 1
            spans.append((index, start, end))
            if len(history) < index:
                differs = checks.differs_nearby(index, ending, origin, start)
            else:
                differs = (ending is not None or start > origin) and checks.differs(prompt, start)
            if differs:
                notes.append((index, "differs_from_serving"))
            if turn.omissions:
                omissions += [(index, note) for note in turn.omissions]
            if turn.additions:
                notes += [(index, note) for note in turn.additions]
            if message.tool_calls and loses_arguments(message, text[start:end], finder.dialect):
                if len(message.tool_calls) > 1 and finder.dialect.shows_arguments:  # A whole call may be left out.
                    return None
                losses.append((index, "lost_arguments"))
            if turn.stops_otherwise:
                stops.insert(0, (index, "differs_from_serving"))
            if context == len(messages):
                appended, ends_as_served = turn.appended, start == len(prompt) and text.startswith(prompt)
        rest = messages[context:]
        if rest and (any(each.role in INSTRUCTING_ROLES for each in rest) or self._past(rest, end, len(text)) is None):
            return None
        return Rendered(text + appended, spans, omissions + notes + losses + stops, len(appended), ends_as_served)

    def _prompt(self, history: Sequence[int]) -> str | None:
        return self._finder.prompt_after(self._messages, history, self._tools)

    def _past(self, context: Sequence[Message], at: int, limit: int) -> int | None:
        """The end of the last one's text; None unless all are written between `at` and `limit`."""
        text = self._text
        for message in context:
            if message.reasoning or message.tool_calls:
                return None
            core = message.content.strip()
            if (found := text.find(core, at, limit)) < 0:
                found = text.find(core := _escaped(core), at, limit)
            if found >= 0:
                at = found + len(core)
            elif message.role not in INSTRUCTING_ROLES or not self._is_moved(message):
                return None
        return at

    def _is_moved(self, instruction: Message) -> bool:
        """Whether the render has its text more often than the rest of the row does."""
        core, others = instruction.content.strip(), [each for each in self._messages if each is not instruction]
        texts = [text for each in others for text in (each.content, each.reasoning) if text]
        texts.append(repr((self._tools, [each.tool_calls for each in others])))
        return self._text.count(core) > sum(text.count(core) for text in texts)

    def _parting(self, context: Sequence[Message], at: int, prompt: str) -> tuple[int, str | None] | None:
        """Where the reply's scaffolding begins. Unless the text continues the prompt, also what that has from there."""
        text = self._text
        if text.startswith(prompt):
            return None if at > len(prompt) or self._past(context, at, len(prompt)) is None else (len(prompt), None)
        if not (core := context[-1].content.strip()):
            return None
        if (found := prompt.rfind(core)) < 0 and (found := prompt.rfind(core := _escaped(core))) < 0:
            return None
        parted = found + len(core)
        agrees = parted >= at and text.startswith(prompt[:parted])
        if (origin := self._past(context, at, parted if agrees else len(text))) is None:
            return None
        origin = parted if agrees else origin
        return (origin, prompt[parted:]) if text.endswith(core, 0, origin) else None

    def _read(self, index: int, previous_end: int, origin: int) -> tuple[list[Hashable], _Place] | None:
        """The kind of turn and the text that leads up to each of its fields; and where those stand."""
        text, messages = self._text, self._messages
        message = messages[index]
        content, calls = message.content, message.tool_calls
        following = messages[index + 1].role if index + 1 < len(messages) else None
        scaffolding: list[Hashable] = [messages[index - 1].role, following, len(calls)]
        fields = [message.reasoning or "", content]
        if "<" in content and "</think>" in content:
            pieces = REASONING_TAG.split(content)
            fields[1:] = pieces[::2]
            scaffolding += (*pieces[1::2], text.count("think>", previous_end, origin))
        if calls:
            fields.append(calls[0].id or "" if self._finder.dialect.shows_only_ids else calls[0].name)
        first, at, left_out, found = -1, origin, 0, -1
        for field in fields:
            if not (core := field.strip()):
                scaffolding.append(found := -1)
            elif (found := text.find(core, at, at + len(core) + _LONGEST_LEAD)) < 0:
                scaffolding.append(None)
                left_out += 1
            else:
                scaffolding.append(text[at:found])
                first, at = found if first < 0 else first, found + len(core)
        return None if found < 0 else (scaffolding, _Place(index, origin, first, at, left_out))

    def _closing(self, index: int, at: int, turn: _Turn) -> int:
        """Where the reply's closing starts, or -1."""
        text, closing, calls = self._text, turn.closing, self._messages[index].tool_calls
        if index == len(self._messages) - 1:
            found = len(text) - len(closing) if text.endswith(closing, at) else -1
        else:
            found = text.find(closing, at)
            for _ in range(turn.closings - 1):
                found = found if found < 0 else text.find(closing, found + len(closing))
        if not calls:
            return found if found <= at or text[at:found].isspace() else -1
        if any(closing in repr(call[:]) for call in calls):
            return -1
        arguments = repr([call.arguments for call in calls]) if len(calls) > 1 else ""
        for call in calls[1:]:
            label = call.id or "" if self._finder.dialect.shows_only_ids else call.name
            if label in arguments or (at := text.find(label, at, max(found, 0))) < 0:
                return -1
            at += len(label)
        return found


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]
