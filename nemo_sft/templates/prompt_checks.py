"""Which generation prompt each reply is held against, and whether the reply's context differs from it."""

from collections.abc import Callable, Sequence
from functools import cached_property

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message
from nemo_sft.templates.boundaries import differ_beyond_spacing

# Probes of a later turn see only its neighbourhood, which keeps the work linear in a conversation's length.
_WHOLE_PREFIX = 12
# A turn's context is compared whole with its serving prompt for longer; and then for one turn of each kind.
_WHOLE_PROMPT = 48
# The generation prompt after the messages with these indices; None if the template refuses them.
Prompter = Callable[[Sequence[int]], str | None]


class PromptChecks:
    def __init__(self, messages: Sequence[Message], text: str, prompt: Prompter) -> None:
        self._messages, self._text, self._prompt = messages, text, prompt
        self._context_differs: dict[tuple[object, ...], bool] = {}

    def history(self, index: int) -> Sequence[int]:
        """The messages whose prompt this reply is held against."""
        return range(index) if index <= _WHOLE_PROMPT or index == len(self._messages) - 1 else self.nearby(index)

    def nearby(self, index: int) -> Sequence[int]:
        """The messages before `index`, or the few that decide how it is written."""
        if index <= _WHOLE_PREFIX:
            return range(index)
        user = self._last_user[index - 1]
        recent = self._recent_reply(index)
        head = [0] if user and self._messages[0].role in INSTRUCTING_ROLES else []
        return [*head, user, *range(max(recent, user + 1), index)]

    def differs(self, whole_prompt: str | None, start: int) -> bool:
        return whole_prompt is not None and differ_beyond_spacing(whole_prompt, self._text[:start])

    def differs_nearby(self, index: int, ending: str | None, origin: int, start: int) -> bool:
        """For a prompt of some of the messages, of which `ending` stands in place of the text from `origin`."""
        if ending is not None and differ_beyond_spacing(ending, self._text[origin:start]):
            return True
        recent = self._messages[self._recent_reply(index)]
        in_last_exchange = self._last_user[index] == self._last_user[-1]
        kind = (self._messages[index - 1].role, in_last_exchange, *recent.shape)
        if kind not in self._context_differs:
            self._context_differs[kind] = self.differs(self._prompt(range(index)), start)
        return self._context_differs[kind]

    @cached_property
    def _last_user(self) -> list[int]:
        found = [0] * len(self._messages)
        for index, message in enumerate(self._messages):
            found[index] = index if message.role == "user" else found[index - 1]
        return found

    def _recent_reply(self, index: int) -> int:
        """The last one before `index` in its exchange; failing that, the request."""
        recent = index - 1
        while recent > self._last_user[index - 1] and self._messages[recent].role != "assistant":
            recent -= 1
        return recent
