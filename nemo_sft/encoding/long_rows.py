"""Dividing a long row into several examples that between them train everything once.

A conversation becomes windows. With room for four turns, ten might give these, of which the bracketed are trained:

    [1 2 3 4]    1 4 [5 6]    1 6 [7 8]    1 8 [9 10]

Running text goes on in further pieces.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Conversation, Message
from nemo_sft.core.examples import Example
from nemo_sft.encoding.search import doubling, most_that_fits
from nemo_sft.encoding.weights import is_trained

# A last piece of a token or two would teach the model to stop with nothing to go by.
_LEAST_SHARE = 1 / 8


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
    """The windows of a conversation. One that holds a single reply and no history may still be too long."""
    maker = _WindowMaker(conversation, trains_context)
    choice_fits = cache(lambda choice: fits(maker.window(choice)))
    trained_turns, done = maker.trained_turns, 0
    while done < len(trained_turns):
        choice = _widened(maker.smallest(trained_turns[done], choice_fits), trained_turns, done, choice_fits)
        yield maker.window(choice)
        done = bisect_left(trained_turns, choice.last + 1)


def _most(fits: Callable[[int], bool], most: int) -> int:
    return most_that_fits(fits, 0, most, doubling(most))


def _widened(least: _Choice, trained_turns: Sequence[int], done: int, fits: Callable[[_Choice], bool]) -> _Choice:
    """Add later replies while the first keeps half of the history that it could have. Then fill up with history."""
    if not fits(least):
        return least

    def with_history(choice: _Choice) -> _Choice:
        more = _most(lambda count: fits(choice._replace(first=choice.first - count)), choice.first)
        return choice._replace(first=choice.first - more)

    earliest = with_history(least).first
    kept = least._replace(first=earliest and min(least.first, (earliest + least.own) // 2))
    more = _most(lambda count: fits(kept._replace(last=trained_turns[done + count])), len(trained_turns) - done - 1)
    return with_history(kept._replace(last=trained_turns[done + more]))


class _WindowMaker:
    def __init__(self, conversation: Conversation, trains_context: bool) -> None:
        self._conversation, self._trains_context = conversation, trains_context
        self._messages = messages = conversation.messages
        self._head = range(next((i for i, m in enumerate(messages) if m.role not in INSTRUCTING_ROLES), 0))
        self._turns = turns = _turns(messages, len(self._head))
        self.trained_turns = [
            at
            for at, turn in enumerate(turns)
            if trains_context or any(map(is_trained, messages[turn.request.start : turn.results.stop]))
        ]
        # The first request, and the turn that ends its exchange, so that roles still alternate after it.
        self._task = next((at for at, turn in enumerate(turns) if turn.request), 0)
        self._task_end = max((at for at, turn in enumerate(turns) if turn.opener == self._task), default=0)

    def smallest(self, own: int, fits: Callable[[_Choice], bool]) -> _Choice:
        """The least window for a turn. The results that it answers stay longer than its own and the first request."""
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
        is_first = choice.own == self.trained_turns[0]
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


def pieces_of(text: Example, limit: int, prefix: Sequence[int]) -> list[Example]:
    """Each later piece opens with `prefix` (BOS) and the last token of the piece before, which it does not train.

    With a limit of 4, `BOS a b c d e EOS` gives `BOS a b c`, `BOS c d e` and `BOS e EOS`.
    """
    head = np.array(prefix if limit > len(prefix) + 1 else (), text.ids.dtype)
    step = limit - len(head) - 1
    edges = [*range(limit, len(text.ids), step), len(text.ids)]
    edges[-2] = min(edges[-2], len(text.ids) - int(step * _LEAST_SHARE))
    untrained = np.zeros(len(head) + 1, text.weights.dtype)
    later = [
        Example(np.concatenate([head, text.ids[start - 1 : end]]), np.concatenate([untrained, text.weights[start:end]]))
        for start, end in pairwise(edges)
    ]
    return [text.cut(edges[0]), *later]
