"""Control tokens typed inside messages: hidden from the template, then put back as ordinary text."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from nemo_sft.core.conversation import Conversation, Message, ToolCall
from nemo_sft.tokenization.interface import AddedToken, MarkedText

# Digits, for the reasons that anchors are.
_PREFIX = "80461739253905174629"
_STAND_IN = re.compile(_PREFIX + r"(\d{6})")
# Reasoning that a reply carries inline, as reasoning models write it. Some leave the opening tag to the prompt.
_INLINE_REASONING = re.compile(r"\A\s*(<think>)(?:.*?(</think>))?|\A.*?(?:\n(</think>)|(</think>)\n)", re.DOTALL)


def control_tokens(added_tokens: Mapping[str, AddedToken], templates: Iterable[str]) -> list[str]:
    """Special tokens, and unflagged ones that give a conversation its structure. Added words are not among them."""
    sources = "\n".join(templates)
    return [
        text
        for text, token in added_tokens.items()
        if text.strip() and (token.special or text.startswith("<|") or (text in sources and not text.strip().isalnum()))
    ]


class TypedTokens:
    def __init__(self, added_tokens: Mapping[str, AddedToken], templates: Iterable[str]) -> None:
        self._tokens = sorted(control_tokens(added_tokens, templates), key=len, reverse=True)
        self._numbers = {text: number for number, text in enumerate(self._tokens)}
        self._pattern = re.compile("|".join(map(re.escape, self._tokens)) or "(?!)")
        self._openers = {text[0] for text in self._tokens}
        # A reply may use tag pairs that the tokenizer treats as the model's own words, such as an inline tool call.
        # Not reasoning tags: templates cut a reply at those, and would lose the text before a later pair.
        unflagged = {text for text in self._tokens if not added_tokens[text].special} - {"<think>"}
        self._pairs = [(text, f"</{text[1:]}") for text in sorted(unflagged) if f"</{text[1:]}" in unflagged]

    def hide(self, conversation: Conversation) -> tuple[Conversation, list[str]]:
        """The conversation with a stand-in for each typed token, and those tokens."""
        found: list[str] = []
        if not self._may_hold_tokens(conversation):
            return conversation, found
        hidden = replace(
            conversation,
            messages=[self._hide_message(message, found) for message in conversation.messages],
            tools=self._hide_value(conversation.tools, found),
            template_kwargs=self._hide_value(conversation.template_kwargs, found),
        )
        return (hidden if found else conversation), found

    def restore(self, text: MarkedText) -> MarkedText:
        matches = _STAND_IN.finditer(text.text)
        return text.replace([(match.start(), match.end(), self._tokens[int(match[1])]) for match in matches])

    def _may_hold_tokens(self, conversation: Conversation) -> bool:
        for message in conversation.messages:
            if message.reasoning or message.tool_calls or message.extra:
                return True
            for opener in self._openers:  # Much quicker than the pattern on text that has none.
                if opener in message.content and self._pattern.search(message.content):
                    return True
        return bool(conversation.tools or conversation.template_kwargs)

    def _hide_message(self, message: Message, found: list[str]) -> Message:
        own = self._own_tags(message.content) if message.role == "assistant" else set()
        return replace(
            message,
            content=self._hide_text(message.content, found, own),
            reasoning=self._hide_value(message.reasoning, found),
            tool_calls=[ToolCall(*self._hide_value(list(call), found)) for call in message.tool_calls],
            extra=self._hide_value(message.extra, found),
        )

    def _own_tags(self, reply: str) -> set[int]:
        """Where the tags start that are part of the reply's own structure."""
        starts = set()
        if "think>" in reply and (reasoning := _INLINE_REASONING.match(reply)):
            starts = {reasoning.start(group) for group in range(1, 5)}
        for opening, closing in self._pairs:
            end = 0
            while (start := reply.find(opening, end)) >= 0 and (end := reply.find(closing, start)) >= 0:
                starts |= {reply.rfind(opening, start, end), end}
        return starts

    def _hide_value(self, value: Any, found: list[str]) -> Any:
        if isinstance(value, str):
            return self._hide_text(value, found, set())
        if isinstance(value, Mapping):
            return {self._hide_value(key, found): self._hide_value(item, found) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide_value(item, found) for item in value]
        return value

    def _hide_text(self, text: str, found: list[str], own: set[int]) -> str:
        def stand_in(match: re.Match[str]) -> str:
            if match.start() in own:
                return match[0]
            found.append(match[0])
            return f"{_PREFIX}{self._numbers[match[0]]:06d}"

        return self._pattern.sub(stand_in, text)
