"""What a chat template does, learned by rendering short probe conversations.

Its dialect is the form in which it expects messages. Its traits are how it opens and closes a turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, product
from typing import Any

from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.templates.boundaries import Closing, TagMatcher, shared_length
from nemo_sft.templates.rendering import ChatTemplate, names_string, to_json

_ABSENT = object()
# Characters. Keeping every longer render would take memory in the square of a conversation's length.
_LONGEST_KEPT = 1 << 16


def probe_tools(name: str = "lookup") -> list[dict[str, Any]]:
    word = {"type": "string", "description": "The word."}
    parameters = {"type": "object", "properties": {"word": word}, "required": ["word"]}
    function = {"name": name, "description": "Looks a word up.", "parameters": parameters}
    return [{"type": "function", "function": function}]


@dataclass(frozen=True)
class Dialect:
    """The form in which a template expects messages. `learn` tries each form until the probe's words are shown."""

    content_as_parts: bool = False
    # Recent releases of `apply_chat_template` fill these two from whichever a message has; we do on every release.
    reasoning_keys: tuple[str, ...] = ("reasoning_content", "thinking")
    arguments_as_text: bool = False
    # Whether a call's name and arguments stand beside its id, not under "function".
    flat_calls: bool = False
    content_beside_calls: Any = ""
    # Whether calls need ids, and results the id and name of their call.
    links_results: bool = False
    # Whether a call is written by its id, with no name.
    shows_only_ids: bool = False
    shows_arguments: bool = True

    @classmethod
    def learn(cls, template: ChatTemplate, tools: Any) -> "Dialect":
        probe = template.probe_word("probe")

        def shown(dialect: Dialect, *messages: Message) -> str:
            try:
                return template.render(dialect.express([Message("user", f"{probe}ask"), *messages]), tools).lower()
            except RowError:
                return ""

        def shows_text(dialect: Dialect) -> bool:
            text = shown(dialect, Message("assistant", f"{probe}reply"))
            return f"{probe}ask" in text and f"{probe}reply" in text

        dialect = next(filter(shows_text, (cls(), cls(content_as_parts=True))), cls())
        thought = Message("assistant", f"{probe}reply", reasoning=f"{probe}thought")
        renamed = replace(dialect, reasoning_keys=(*dialect.reasoning_keys, "reasoning"))
        if f"{probe}thought" not in shown(dialect, thought) and f"{probe}thought" in shown(renamed, thought):
            dialect = renamed

        call = Message("assistant", "", tool_calls=[ToolCall(f"{probe}call", {"word": f"{probe}value"})])
        for flat, links, as_text, empty in product((False, True), (False, True), (False, True), ("", None, _ABSENT)):
            candidate = replace(
                dialect, flat_calls=flat, links_results=links, arguments_as_text=as_text, content_beside_calls=empty
            )
            result = Message("tool", f"{probe}result")
            text = shown(candidate, call, result) or (shown(candidate, call) if links else "")
            # A template that prints a mapping as Python does wants JSON text.
            if f"{probe}value" in text and f"{{'word': '{probe}" not in text:
                bare = replace(candidate, content_beside_calls=None)
                if _adds_a_turn(
                    shown(candidate, call), shown(bare, call), shown(candidate, replace(call, tool_calls=()))
                ):
                    candidate = bare
                return replace(candidate, shows_only_ids=f"{probe}call" not in text)
        return replace(dialect, shows_arguments=False)

    def express(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """The messages as the template's dictionaries."""
        expressed = []
        for message in messages:
            fields: dict[str, Any] = {"role": message.role, "content": message.content}
            if self.content_as_parts:
                fields["content"] = [{"type": "text", "text": message.content}]
            if message.reasoning is not None:
                for key in self.reasoning_keys:
                    fields[key] = message.reasoning
            if message.tool_calls:
                fields["tool_calls"] = list(map(self._express_call, message.tool_calls))
                if not message.content and self.content_beside_calls is None:
                    fields["content"] = None
                elif not message.content and self.content_beside_calls is _ABSENT:
                    del fields["content"]
            if message.extra:
                for key, value in message.extra.items():
                    if value is not None:
                        fields[key] = value
            expressed.append(fields)
        if self.links_results:
            _link_results(expressed)
        return expressed

    def _express_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = to_json(call.arguments) if self.arguments_as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        fields = function if self.flat_calls else {"type": "function", "function": function}
        return fields if call.id is None else {"id": call.id, **fields}


def _adds_a_turn(with_empty_text: str, with_none: str, empty_reply: str) -> bool:
    """Whether an empty text beside a call is written as a reply of its own, with header and stop token."""
    extra = len(with_empty_text) - len(with_none)
    if not with_none or extra <= 0:
        return False
    start = shared_length(with_empty_text, with_none)
    turn = empty_reply[-extra:]
    return bool(turn.strip()) and any(
        with_empty_text == with_none[:at] + turn + with_none[at:] for at in range(max(0, start - extra), start + 1)
    )


def _link_results(messages: list[dict[str, Any]]) -> None:
    """Number the calls that have no id, and pair results with calls in order."""
    taken = {call.get("id") for message in messages for call in message.get("tool_calls", ())}
    # Nine letters and digits suit the strictest templates.
    free = (id_ for id_ in map("call{:05d}".format, count(1)) if id_ not in taken)
    calls: list[dict[str, Any]] = []
    answered = 0
    for message in messages:
        if "tool_calls" in message:
            calls, answered = message["tool_calls"], 0
            for call in calls:
                call.setdefault("id", next(free))
        elif message["role"] == "tool" and answered < len(calls):
            message.setdefault("tool_call_id", calls[answered]["id"])
            call = next((call for call in calls if call["id"] == message["tool_call_id"]), calls[answered])
            message.setdefault("name", call.get("function", call)["name"])
            answered += 1


class TemplateTraits:
    """How one template opens and closes turns. Each trait is probed on first use."""

    def __init__(
        self, template: ChatTemplate, matcher: TagMatcher, *, with_tools: bool, as_served: bool = False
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


class PrefixRenders:
    """The renders and serving prompts of one conversation's prefixes, each made once. A prefix is named by length."""

    __slots__ = ("_expressed", "_prompts", "_render", "_texts", "_traits", "messages", "tools")

    def __init__(self, traits: TemplateTraits, messages: Sequence[Message], tools: Any) -> None:
        self._traits, self._render, self.messages, self.tools = traits, traits.template.render, messages, tools
        # Where results are linked to calls, a message's form depends on the other messages.
        self._expressed = None if traits.dialect.links_results else traits.dialect.express(messages)
        self._texts: dict[int, str] = {}
        self._prompts: dict[int, str] = {}

    def text(self, length: int) -> str:
        """Raises if the template refuses the prefix."""
        if (text := self._texts.get(length)) is None:
            prefix = self._expressed[:length] if self._expressed else self._express(length)
            if len(text := self._render(prefix, self.tools)) <= _LONGEST_KEPT:
                self._texts[length] = text
        return text

    def try_text(self, length: int) -> str | None:
        try:
            return self.text(length)
        except RowError:
            return None

    def prompt(self, length: int) -> str | None:
        """What a server would give the model after the prefix; None if the prefix is empty or refused."""
        if (text := self._prompts.get(length)) is None and length:
            prefix = self._expressed[:length] if self._expressed else self._express(length)
            try:
                text = self._render(prefix, self.tools, True)
            except RowError:
                return None
            if len(text) <= _LONGEST_KEPT:
                self._prompts[length] = text
        return text

    def prompt_after(self, indices: Sequence[int]) -> str | None:
        """As `prompt`, for any choice of the messages. A `range` is a prefix."""
        if isinstance(indices, range):
            return self.prompt(len(indices))
        return self._traits.try_render([self.messages[index] for index in indices], self.tools, prompt=True)

    def _express(self, length: int) -> list[dict[str, Any]]:
        return self._traits.dialect.express(self.messages[:length])
