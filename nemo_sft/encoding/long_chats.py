"""A long conversation as several that fit, which between them train each reply once."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Conversation, Message
from nemo_sft.encoding.weights import is_lesson


class ChatWindow(NamedTuple):
    conversation: Conversation
    # An earlier window has trained what this one has outside its own messages.
    repeats_context: bool
    # Where it lacks some of the results to which its first reply answers: the least window that has them.
    with_whole_results: "ChatWindow | None"
    # The row's first message that is this window's own.
    start: int


class _Turn(NamedTuple):
    """What is never parted: any new request, one reply, and the results of its calls."""

    request: range
    reply: range
    results: range
    # The turn that holds the request in force.
    opener: int


class _Choice(NamedTuple):
    """The turns from `first` through `last`, of which those from `own` are trained."""

    first: int
    own: int
    last: int
    with_task: bool = True
    with_last_results: bool = True
    # The most characters of each result in the history.
    result_length: int | None = None


def chat_windows(
    conversation: Conversation, fits: Callable[[ChatWindow], bool], *, trains_context: bool
) -> Iterator[ChatWindow]:
    """A window that holds one reply and no history may still be too long."""
    maker = _WindowMaker(conversation, trains_context)
    choice_fits = cache(lambda choice: fits(maker.window(choice)))
    lessons, done = maker.lessons, 0
    while done < len(lessons):
        choice = _widened(maker.smallest(lessons[done], choice_fits), lessons, done, choice_fits)
        yield maker.window(choice)
        done = bisect_left(lessons, choice.last + 1)


def _widened(least: _Choice, lessons: Sequence[int], done: int, fits: Callable[[_Choice], bool]) -> _Choice:
    """New replies may displace half of the history that the first could have. History then fills what is left."""
    if not fits(least):
        return least

    def with_history(choice: _Choice) -> _Choice:
        more = _most(lambda count: fits(choice._replace(first=choice.first - count)), choice.first)
        return choice._replace(first=choice.first - more)

    earliest = with_history(least).first
    kept = least._replace(first=earliest and min(least.first, (earliest + least.own) // 2))
    more = _most(lambda count: fits(kept._replace(last=lessons[done + count])), len(lessons) - done - 1)
    return with_history(kept._replace(last=lessons[done + more]))


def _most(holds: Callable[[int], bool], limit: int) -> int:
    """The greatest count up to `limit` that holds. Doubling first keeps every try near the size of a window."""
    known = 0
    while known < limit and holds(tried := min(limit, 2 * known + 1)):
        known = tried
    doubtful = range(known + 1, min(limit, 2 * known + 1))
    return known + bisect_left(doubtful, True, key=lambda count: not holds(count))


class _WindowMaker:
    def __init__(self, conversation: Conversation, trains_context: bool) -> None:
        self._conversation, self._trains_context = conversation, trains_context
        self._messages = messages = conversation.messages
        self._head = range(next((i for i, m in enumerate(messages) if m.role not in INSTRUCTING_ROLES), 0))
        self._turns = turns = _turns(messages, len(self._head))
        self.lessons = [
            at
            for at, turn in enumerate(turns)
            if trains_context or any(map(is_lesson, messages[turn.request.start : turn.results.stop]))
        ]
        # The first request, and the turn that ends its exchange, so that roles still alternate after it.
        self._task = next((at for at, turn in enumerate(turns) if turn.request), 0)
        self._task_end = max((at for at, turn in enumerate(turns) if turn.opener == self._task), default=0)

    def smallest(self, own: int, fits: Callable[[_Choice], bool]) -> _Choice:
        """A reply needs the results that it answers more than its own, and more than an earlier exchange's task."""
        turns = self._turns
        first = own - 1 if own and not turns[own].request else own
        for with_task, with_last_results in ((True, True), (True, False), (False, True), (False, False)):
            if fits(choice := _Choice(first, own, own, with_task, with_last_results)):
                return choice
        longest = max((len(self._messages[index].content) for index in turns[first].results), default=0)
        if first < own and longest and fits(choice._replace(result_length=1)):
            length = 1 + _most(lambda count: fits(choice._replace(result_length=count + 1)), longest - 1)
            return choice._replace(result_length=length)
        return choice._replace(first=own)

    def window(self, choice: _Choice) -> ChatWindow:
        turns = self._turns
        first, last = turns[choice.first], turns[choice.last]
        indices = list(self._head)
        if choice.with_task and first.opener > self._task:
            end = turns[self._task_end]
            indices += [*turns[self._task].request, *end.reply, *end.results]
        if not first.request:
            indices += turns[first.opener].request
        indices += range(first.request.start, last.results.stop if choice.with_last_results else last.reply.stop)
        is_first = choice.own == self.lessons[0]
        own_start, repeats = turns[choice.own].request.start, not is_first
        messages = []
        for index in indices:
            message = self._messages[index]
            if index < own_start and not (is_first and index in self._head):
                content = message.content[: choice.result_length] if message.role == "tool" else message.content
                message = replace(message, content=content, train=False, flagged_spans=())
            elif repeats and self._trains_context and message.train is None:
                message = replace(message, train=True)
            messages.append(message)
        lacks_results = choice.first == choice.own > 0 and not first.request and bool(turns[choice.own - 1].results)
        whole = None
        if choice.result_length is not None or lacks_results:
            whole = self.window(_Choice(choice.own - 1, choice.own, choice.own, False, False))
        return ChatWindow(replace(self._conversation, messages=messages), repeats, whole, own_start)


def _turns(messages: Sequence[Message], start: int) -> list[_Turn]:
    def run(at: int, belongs: Callable[[str], bool]) -> range:
        return range(at, next((i for i in range(at, len(messages)) if not belongs(messages[i].role)), len(messages)))

    turns: list[_Turn] = []
    while start < len(messages):
        request = run(start, lambda role: role != "assistant")
        reply = range(request.stop, min(request.stop + 1, len(messages)))
        results = run(reply.stop, lambda role: role == "tool")
        turns.append(_Turn(request, reply, results, turns[-1].opener if turns and not request else len(turns)))
        start = results.stop
    return turns
