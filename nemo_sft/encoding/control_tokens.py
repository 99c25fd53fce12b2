"""Which tokens are control tokens, and what becomes of one that is typed inside a message.

A request that quotes `<|im_end|>` must not end its own turn. The quote is hidden from the template behind a stand-in of
digits, and put back after rendering as text that the tokenizer spells out.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import orjson

from nemo_sft.core.conversation import Conversation, FlaggedSpan, Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.templates.reasoning import INLINE_REASONING
from nemo_sft.tokenization.interface import AddedToken, MarkedText, Vocabulary

# What stand-ins start with: digits, for the reasons that anchors are.
STAND_IN = "80461739253905174629"
# Each typed token costs some hundred bytes to keep track of.
_MOST_TYPED = 100_000
_ROLE_TAG = re.compile(r"\W*(system|developer|user|assistant|tool)\W*", re.IGNORECASE)
_TEXT_END = re.compile(r".*end.?of.?(text|sentence).*|</s>|<eos>", re.IGNORECASE)


def control_tokens(added_tokens: Mapping[str, AddedToken], templates: Iterable[str]) -> list[str]:
    """Special tokens, and unflagged ones that give a conversation its structure. Added words are not among them."""
    sources = "\n".join(templates)
    return [
        text
        for text, token in added_tokens.items()
        if text.strip() and (token.special or text.startswith("<|") or (text in sources and not text.strip().isalnum()))
    ]


def is_role_tag(token: str) -> bool:
    return bool(_ROLE_TAG.fullmatch(token))


def text_ends(vocabulary: Vocabulary) -> list[str]:
    """The base model's end-of-text tokens, which a chat tokenizer keeps, and with which older data ends replies."""
    tokens = vocabulary.added_tokens.items()
    return [
        text for text, (id_, special) in tokens if special and id_ != vocabulary.eos_id and _TEXT_END.fullmatch(text)
    ]


def user_tokens(vocabulary: Vocabulary, written: str, own_templates: str) -> set[str]:
    """The tokens that were added to a stock tokenizer and that give a conversation no structure.

    No file records who added a token. But a user's come last: after the learned vocabulary, and after every token of
    the tokenizer's own templates. Those with a role such as EOS, and those `written` by a template, are left out.
    """
    named = {vocabulary.bos_id, vocabulary.eos_id, vocabulary.pad_id, vocabulary.sep_id}
    stock = {text for text in control_tokens(vocabulary.added_tokens, [own_templates]) if text in own_templates}
    found = set()
    ordered = sorted(vocabulary.added_tokens.items(), key=lambda item: -item[1].id)
    for count, (text, token) in enumerate(ordered):
        if token.id < vocabulary.size - 1 - count or text in stock:
            break
        if not (token.id in named or text in written or is_role_tag(text)):
            found.add(text)
    return found


def split_stop(text: str, stops: Collection[str]) -> tuple[str, str]:
    """`text` without the stop tokens that end it and the whitespace after them; and the first of those, or ""."""
    end, first = len(text), ""
    if not text.rstrip().endswith(tuple(filter(None, stops))):
        return text, ""
    while True:
        at = end
        while at and text[at - 1].isspace():
            at -= 1
        stop = max((stop for stop in stops if text.endswith(stop, 0, at)), key=len, default="")
        if not stop:
            return text[:end], first
        end, first = at - len(stop), stop


class TypedTokens:
    """Hides and restores these `tokens`, except `eos` as a reply's last word and the `nameable` ones in a request."""

    def __init__(
        self,
        tokens: Iterable[str],
        added_tokens: Mapping[str, AddedToken],
        eos: str = "",
        nameable: Collection[str] = (),
    ) -> None:
        self._nameable = nameable
        self._tokens = sorted(tokens, key=len, reverse=True)
        self._eos = eos
        self._numbers = {text: number for number, text in enumerate(self._tokens)}
        self._pattern = re.compile("|".join(map(re.escape, self._tokens)) or "(?!)")
        self._openers = {text[0] for text in self._tokens}
        in_json = [orjson.dumps(text)[1:-1] for text in self._tokens]
        self._json_pattern = re.compile(b"|".join(map(re.escape, in_json)) or b"(?!)")
        self._json_openers = {text[0] for text in in_json}
        # A reply may use tag pairs that the tokenizer treats as the model's own words, such as an inline tool call.
        # Not reasoning tags: templates cut a reply at those, and would lose the text before a later pair.
        unflagged = {text for text in self._tokens if not added_tokens[text].special} - {"<think>"}
        self._pairs = [(text, f"</{text[1:]}") for text in sorted(unflagged) if f"</{text[1:]}" in unflagged]

    def is_in(self, text: str) -> bool:
        return any(opener in text for opener in self._openers) and bool(self._pattern.search(text))

    def hide(self, conversation: Conversation, prefix: str) -> tuple[Conversation, list[str]]:
        """The conversation with `prefix` and a number in place of each typed token, and those tokens."""
        hiding = _Hiding(self._pattern, self._numbers, prefix)
        hidden = replace(
            conversation,
            messages=[hiding.message(message, self._own_tags(message)) for message in conversation.messages],
            tools=hiding.value(conversation.tools),
            template_kwargs=hiding.value(conversation.template_kwargs),
        )
        return (hidden if hiding.found else conversation), hiding.found

    def restore(self, text: MarkedText, prefix: str) -> MarkedText:
        matches = re.finditer(prefix + r"([0-9]{6})", text.text)
        return text.replace([(match.start(), match.end(), self._tokens[int(match[1])]) for match in matches])

    def may_be_in(self, conversation: Conversation) -> bool:
        """A quick test, which spares most rows the walk of `hide`."""
        others: list[Any] = []
        for message in conversation.messages:
            for opener in self._openers:  # Much quicker than the pattern on text that has none.
                if opener in message.content and self._is_typed_in(message):
                    return True
                if message.reasoning and opener in message.reasoning and self._pattern.search(message.reasoning):
                    return True
            if message.extra:
                others.append(message.extra)
            if message.tool_calls:
                others += chain.from_iterable(message.tool_calls)
        if not (others or conversation.tools or conversation.template_kwargs):
            return False
        try:  # Searched as one text, since walking a schema takes ten times as long.
            written = orjson.dumps((others, conversation.tools, conversation.template_kwargs))
        except TypeError:
            return True
        return any(opener in written for opener in self._json_openers) and bool(self._json_pattern.search(written))

    def _is_typed_in(self, message: Message) -> bool:
        content = message.content
        if not (first := self._pattern.search(content)):
            return False
        if not first.start() and first[0] == "<think>" and message.role == "assistant":
            second = self._pattern.search(content, first.end())
            if second and second[0] == "</think>" and not self._pattern.search(content, second.end()):
                return False  # Inline reasoning and nothing else, as most such replies have.
        own = self._own_tags(message)
        return any(match.start() not in own for match in self._pattern.finditer(content, first.start()))

    def _own_tags(self, message: Message) -> set[int]:
        """Where the tags start that are part of a reply's own structure, or that a request names."""
        reply, starts = message.content, set[int]()
        if message.role != "assistant":
            named = self._pattern.finditer(message.content) if self._nameable and message.role != "tool" else ()
            return {match.start() for match in named if match[0] in self._nameable}
        if "think>" in reply and (reasoning := INLINE_REASONING.match(reply)):
            starts = {reasoning.start(group) for group in range(1, 5)}
        for opening, closing in self._pairs:
            end = 0
            while (start := reply.find(opening, end)) >= 0 and (end := reply.find(closing, start)) >= 0:
                starts |= {reply.rfind(opening, start, end), end}
        if self._eos and reply.endswith(self._eos) and not message.tool_calls:
            starts.add(len(reply) - len(self._eos))  # It is still there only if the template writes no stop token.
        return starts


class _Hiding:
    """Puts stand-ins into one conversation."""

    def __init__(self, pattern: re.Pattern[str], numbers: Mapping[str, int], prefix: str) -> None:
        self._pattern, self._numbers, self._prefix = pattern, numbers, prefix
        self.found: list[str] = []

    def message(self, message: Message, own: Collection[int]) -> Message:
        flagged = message.flagged_spans
        content, spans, _ = self._text(MarkedText(message.content, [span[:2] for span in flagged]), own)
        return replace(
            message,
            content=content,
            flagged_spans=[FlaggedSpan(*span, old.train) for span, old in zip(spans, flagged, strict=True)],
            reasoning=self.value(message.reasoning),
            tool_calls=[ToolCall(*self.value(list(call))) for call in message.tool_calls],
            extra=self.value(message.extra),
        )

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(MarkedText(value), ()).text if self._pattern.search(value) else value
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return value

    def _text(self, text: MarkedText, own: Collection[int]) -> MarkedText:
        edits = []
        for match in self._pattern.finditer(text.text):
            if match.start() not in own:
                self.found.append(match[0])
                edits.append((*match.span(), f"{self._prefix}{self._numbers[match[0]]:06d}"))
                if len(self.found) > _MOST_TYPED:
                    raise RowError(
                        f"its messages hold over {_MOST_TYPED:,} control tokens such as {match[0]!r}, too many to keep "
                        'as text. Split the row, or pass special_tokens_in_text="keep" to keep them as tokens.',
                        "control_token",
                    )
        return text.replace(edits) if edits else text
