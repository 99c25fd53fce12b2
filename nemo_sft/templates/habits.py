"""How one template opens and closes turns, learned from short probe conversations."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError
from nemo_sft.templates.boundaries import Closing, ScaffoldMatcher
from nemo_sft.templates.dialect import Dialect, probe_tools
from nemo_sft.templates.rendering import ChatTemplate, names_string


class Habits:
    def __init__(
        self, template: ChatTemplate, matcher: ScaffoldMatcher, *, with_tools: bool, as_served: bool = False
    ) -> None:
        """With `as_served`, a message counts as shown if some serving prompt has it."""
        self.as_served = as_served
        self.template = template
        self.matcher = matcher
        self.probe_tools = probe_tools() if with_tools else None
        self.probe_word = template.probe_word("4820")
        self.dialect = Dialect.learn(template, self.probe_tools)

    def render(self, messages: Sequence[Message], tools: Any, *, prompt: bool = False) -> str:
        return self.template.render(self.dialect.express(messages), tools, prompt=prompt)

    def try_render(self, messages: Sequence[Message], tools: Any, *, prompt: bool = False) -> str | None:
        try:
            return self.render(messages, tools, prompt=prompt) if messages else None
        except RowError:
            return None

    def prompt_after(self, messages: Sequence[Message], history: Sequence[int], tools: Any) -> str | None:
        """The generation prompt after the messages with these indices; None if the template refuses them."""
        some = messages[: len(history)] if isinstance(history, range) else [messages[index] for index in history]
        return self.try_render(some, tools, prompt=True)

    def probe_messages(self, count: int) -> list[Message]:
        return [Message(("user", "assistant")[turn % 2], f"{self.probe_word}{turn + 1}") for turn in range(count)]

    def _after(self, turn: int, count: int, *, prompt: bool = False) -> str:
        """What follows the text of a `turn`, counted from 1, of `count` plain ones, up to the next one's text."""
        text = self.render(self.probe_messages(count), self.probe_tools, prompt=prompt)
        return text.rpartition(f"{self.probe_word}{turn}")[2].partition(self.probe_word)[0]

    @cached_property
    def _prompt(self) -> str:
        return self._after(1, 1, prompt=True)

    @cached_property
    def closing(self) -> Closing:
        last = self._after(2, 2)
        try:
            followed = self._after(2, 4)
        except RowError:  # The template takes one exchange only.
            followed = last
        alone = self._after(1, 1)
        after_request = alone[: self.matcher.agree(alone, self._after(1, 2))[0]]
        bos, eos = (str(self.template.variables.get(name) or "") for name in ("bos_token", "eos_token"))
        opening = self.render(self.probe_messages(1), self.probe_tools).lstrip().removeprefix(bos)
        return Closing.learn(
            self.matcher, eos, self.matcher.leading_tag(opening).strip(), last, followed, after_request
        )

    @cached_property
    def implied_header(self) -> str:
        """The header of a template that has no generation prompt."""
        if self._prompt != self._after(1, 1):
            return ""
        gap = self._after(1, 2)
        in_gap, in_prompt = self.matcher.agree(gap, self._prompt)
        always_prompts = self.closing.unasked_prompt.strip() and not self._prompt[in_prompt:].strip()
        header = gap[in_gap:]
        return header if header.strip() and "think>" not in header and not always_prompts else ""

    @cached_property
    def header(self) -> str:
        """What asking for a generation prompt adds after a user's message."""
        return self.implied_header or self._prompt[self.matcher.agree(self._prompt, self._after(1, 1))[0] :]

    @cached_property
    def prompt_only(self) -> str:
        """The end of the generation prompt that a finished turn lacks."""
        gap = self._after(1, 2)
        in_gap, in_prompt = self.matcher.agree(gap, self._prompt)
        return "" if gap[in_gap:].strip() else self._prompt[in_prompt:]

    @cached_property
    def reasoning_end(self) -> str:
        """What the template writes between a reply's reasoning and its answer."""
        thought, said = f"{self.probe_word}2", f"{self.probe_word}3"
        probe = [*self.probe_messages(1), Message("assistant", said, reasoning=thought)]
        try:
            between, answer, _ = self.render(probe, self.probe_tools).partition(thought)[2].partition(said)
        except RowError:
            return "</think>"
        return (between.strip() if answer else "") or "</think>"

    def opens_turn(self, text: str) -> bool:
        opening = self.matcher.first(self.header)
        return bool(opening) and "think" not in opening.lower() and self.matcher.first(text) == opening

    @cached_property
    def shows_tools(self) -> bool:
        name = self.template.probe_word("lookup")
        return name in self.render(
            self.probe_messages(1 if self.as_served else 2), probe_tools(name), prompt=self.as_served
        )

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The control tokens with which the template ends a reply, in mid-conversation or as the last turn."""
        closing, last = self.closing, self._after(2, 2)
        handing_over = closing.next_opening if closing.open_ended else last[: closing.end_of_last(last)]
        return self.matcher.control_tokens_in(closing.stop + handing_over)

    def turn_tags(self, but: Sequence[str]) -> set[str]:
        """The tags around plain turns. Those of `but` count only if they stand around a request too."""
        instruction = Message("system", f"{self.probe_word}9")
        asked, talked = self.probe_messages(1), self.probe_messages(3)
        request = self.try_render([instruction, *asked], None) or self.try_render(asked, None) or ""
        whole = self.try_render(talked, None, prompt=True) or self.try_render(talked[:2], None) or ""
        unprompted = request.removesuffix(self.closing.unasked_prompt)
        return {*self.matcher.tags_in(unprompted), *set(self.matcher.tags_in(whole)) - set(map(str.strip, but))}

    @cached_property
    def has_developer_role(self) -> bool:
        """Merely printing whatever role it is given does not count, unless that makes a control token."""
        word = f"{self.probe_word}9"
        try:
            text = self.render([Message("developer", word), *self.probe_messages(2)], self.probe_tools)
        except RowError:
            return False
        as_token = any("developer" in token.lower() for token in self.matcher.control_tokens_in(text))
        return word in text and (as_token or names_string(self.template.source, "developer"))
