"""A cache of the search's answers by turn, which spares the search for most conversations.

A turn's scaffolding is what the template writes around the reply's fields, such as `<think>\\n` before its reasoning
and `\\n</think>\\n\\n` before its text. The search's answer for one turn holds for any other with the same scaffolding.
The text and every serving prompt are still real renders of the row. The scaffolding is read off them, and looked up.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message
from nemo_sft.templates.anchors import REASONING_TAG
from nemo_sft.templates.boundaries import differ_beyond_spacing
from nemo_sft.templates.omissions import Note, loses_arguments
from nemo_sft.templates.rendering import to_json
from nemo_sft.templates.search import WHOLE_PROMPT, PromptChecks, Rendered, TurnFinder
from nemo_sft.templates.traits import PrefixRenders

_MOST_TURNS = 4096
# A field that is not this near to the one before it counts as left out.
_LONGEST_LEAD = 400
_OMISSIONS, _ADDITIONS = ("lost_text_beside_calls", "lost_reasoning"), ("empty_reasoning", "doubled_reasoning")


@dataclass(frozen=True, slots=True)
class _Turn:
    """What the search said of a reply."""

    # Counted from where its scaffolding begins.
    start: int
    # The text that ends it, and how often that stands in the reply. For the last turn, it runs to the render's end.
    closing: str
    closings: int
    # Counted from the closing's start.
    end: int
    appended: str
    omissions: Sequence[str]
    additions: Sequence[str]
    stops_otherwise: bool


# A reply's index; where its scaffolding begins; where its fields begin and end; and how many of them are left out.
# Of its calls, only the first one's name counts as a field.
_Place = tuple[int, int, int, int, int]


class TurnCache:
    def __init__(self, finder: TurnFinder) -> None:
        self._finder = finder
        # By scaffolding. None where the search has given two different answers.
        self._turns: dict[Hashable, _Turn | None] = {}

    def find(self, renders: PrefixRenders, length: int) -> Rendered | None:
        """The render of the first `length` messages with the replies' spans, or None where only a search will do."""
        return _Walk(self._finder, renders, length).run(self._known) if self._turns else None

    def _known(self, scaffolding: Hashable, place: _Place) -> _Turn | None:
        return self._turns.get(scaffolding)

    def learn(self, renders: PrefixRenders, length: int, searched: Rendered) -> None:
        """Keep the turns of a search, if a walk that uses them gives the search's result again."""
        if len(self._turns) >= _MOST_TURNS:
            return
        messages, spans = renders.messages[:length], {index: (start, end) for index, start, end in searched.spans}
        new: list[tuple[Hashable, _Turn]] = []

        def searched_turn(scaffolding: Hashable, place: _Place) -> _Turn | None:
            span = spans.get(place[0])
            if turn := span and self._turn_of(messages, searched, place, *span):
                new.append((scaffolding, turn))
            return turn or None

        if _Walk(self._finder, renders, length).run(searched_turn) == searched:
            for scaffolding, turn in new:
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

    __slots__ = ("_finder", "_messages", "_renders", "_text")

    def __init__(self, finder: TurnFinder, renders: PrefixRenders, length: int) -> None:
        self._finder, self._renders = finder, renders
        self._messages, self._text = renders.messages[:length], renders.text(length)

    def run(self, turn_for: Callable[[Hashable, _Place], _Turn | None]) -> Rendered | None:
        finder, renders, messages, text = self._finder, self._renders, self._messages, self._text
        checks: PromptChecks | None = None
        spans: list[tuple[int, int, int]] = []
        # The search lists its notes in this order.
        omissions: list[Note] = []
        notes: list[Note] = [(None, "lost_tool_definitions")] if renders.tools and not finder.shows_tools else []
        losses: list[Note] = []
        stops: list[Note] = []
        # The first message after the previous reply, and where that reply ends.
        context = end = 0
        appended, ends_as_served, last = "", False, len(messages) - 1
        # A template may never write these, which their text alone cannot show: it may stand elsewhere too.
        instructions: tuple[str, ...] = ()
        for index, message in enumerate(messages):
            if message.role != "assistant":
                if message.role in INSTRUCTING_ROLES:
                    instructions += (message.role,)
                continue
            if is_whole := index <= WHOLE_PROMPT or index == last:
                prompt = renders.prompt(index)
            else:
                checks = checks or PromptChecks(messages, text, renders)
                prompt = renders.prompt_after(history := checks.nearby(index))
                is_whole = len(history) == index
            if context == index or prompt is None:
                return None
            if text.startswith(prompt):
                origin, ending = len(prompt), None
                if end > origin or self._past(messages[context:index], end, origin) is None:
                    return None
            elif parting := self._parting(messages[context:index], end, prompt):
                origin, ending = parting
            else:
                return None
            scaffolding: list[Hashable] = [ending, instructions]
            if (place := self._read(index, end, origin, scaffolding)) is None:
                return None
            if (turn := turn_for(tuple(scaffolding), place)) is None:
                return None
            if (closes_at := self._closing(index, place[3], turn)) < 0:
                return None
            start, end, context, instructions = origin + turn.start, closes_at + turn.end, index + 1, ()
            spans.append((index, start, end))
            if checks and not is_whole:
                if checks.differs_nearby(index, ending, origin, start):
                    notes.append((index, "differs_from_serving"))
            elif (ending is not None or start > origin) and differ_beyond_spacing(prompt, text[:start]):
                notes.append((index, "differs_from_serving"))
            if turn.omissions:
                omissions += [(index, note) for note in turn.omissions]
            for note in turn.additions:
                notes.append((index, note))
            if message.tool_calls and loses_arguments(message, text[start:end], finder.dialect):
                if len(message.tool_calls) > 1 and finder.dialect.shows_arguments:  # A whole call may be left out.
                    return None
                losses.append((index, "lost_arguments"))
            if turn.stops_otherwise:
                stops.insert(0, (index, "differs_from_serving"))
            if index == last:
                appended = turn.appended
                ends_as_served = ending is None and start == origin
        if context <= last and (instructions or self._past(messages[context:], end, len(text)) is None):
            return None
        return Rendered(text + appended, spans, [*omissions, *notes, *losses, *stops], len(appended), ends_as_served)

    def _past(self, context: Sequence[Message], at: int, limit: int) -> int | None:
        """The end of the last message's text; None unless all the messages are written between `at` and `limit`."""
        text = self._text
        for message in context:
            if message.reasoning or message.tool_calls:
                return None
            core = message.content.strip()
            if (found := _find(text, core, at, limit)) < 0:
                found = text.find(core := _escaped(core), at, limit)
            if found >= 0:
                at = found + len(core)
            elif message.role not in INSTRUCTING_ROLES or not self._is_moved(message):
                return None
        return at

    def _is_moved(self, instruction: Message) -> bool:
        """Whether the render has the instruction's text more often than the rest of the row does."""
        core, others = instruction.content.strip(), [each for each in self._messages if each is not instruction]
        texts = [text for each in others for text in (each.content, each.reasoning) if text]
        texts.append(repr((self._renders.tools, [each.tool_calls for each in others])))
        return self._text.count(core) > sum(text.count(core) for text in texts)

    def _parting(self, context: Sequence[Message], at: int, prompt: str) -> tuple[int, str] | None:
        """For a text that departs from the prompt: where the reply's scaffolding begins, and the prompt from there."""
        text = self._text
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

    def _read(self, index: int, previous_end: int, origin: int, scaffolding: list[Hashable]) -> _Place | None:
        """Find the reply's fields. Add to `scaffolding` the kind of turn, and the text that leads up to each field."""
        text, messages = self._text, self._messages
        message = messages[index]
        content, calls = message.content, message.tool_calls
        following = messages[index + 1].role if index + 1 < len(messages) else None
        scaffolding += (messages[index - 1].role, following, len(calls))
        fields = [message.reasoning, content]
        if "<" in content and "</think>" in content:
            pieces = REASONING_TAG.split(content)
            fields[1:] = pieces[::2]
            scaffolding += (*pieces[1::2], text.count("think>", previous_end, origin))
        if calls:
            fields.append(calls[0].id or "" if self._finder.dialect.shows_only_ids else calls[0].name)
        first, at, left_out, found = -1, origin, 0, -1
        for field in fields:
            if not (field and (core := field.strip())):
                scaffolding.append(found := -1)
            elif text.startswith(core, at):
                scaffolding.append("")
                first, found, at = at if first < 0 else first, at, at + len(core)
            elif (found := _find(text, core, at, at + len(core) + _LONGEST_LEAD)) < 0:
                scaffolding.append(None)
                left_out += 1
            else:
                scaffolding.append(text[at:found])
                first, at = found if first < 0 else first, found + len(core)
        return None if found < 0 else (index, origin, first, at, left_out)

    def _closing(self, index: int, at: int, turn: _Turn) -> int:
        """Where the reply's closing starts, or -1."""
        text, closing, calls = self._text, turn.closing, self._messages[index].tool_calls
        if index == len(self._messages) - 1:
            found = len(text) - len(closing) if text.endswith(closing, at) else -1
        elif not calls and text.startswith(closing, at):
            return at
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


def _find(text: str, sought: str, start: int, end: int) -> int:
    """As `text.find`, which takes several times as long over a long string as `startswith` does."""
    at = text.find(sought[:16], start, end)
    return at if at < 0 or text.startswith(sought, at, end) else text.find(sought, at, end)


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]
