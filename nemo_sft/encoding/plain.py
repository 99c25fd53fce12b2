"""Rows written without a chat template: a prompt and its completion, running text, or segments."""

from collections.abc import Callable, Collection
from itertools import pairwise

from nemo_sft.core.conversation import Conversation, PlainText
from nemo_sft.encoding.control_tokens import TypedTokens, split_stop, text_ends
from nemo_sft.encoding.drafts import COMPLETION, CONTEXT, Draft
from nemo_sft.encoding.flagged_text import parts_of
from nemo_sft.tokenization.interface import MarkedText, Vocabulary


class PlainDrafter:
    """With `literal`, a token's name is ordinary text. `template_stops` gives the tokens that end a chat's reply."""

    def __init__(self, vocabulary: Vocabulary, literal: bool, template_stops: Callable[[], Collection[str]]) -> None:
        self._added = added = vocabulary.added_tokens
        self._eos = [text for text, token in added.items() if token.id == vocabulary.eos_id]
        self._token_ends = tuple({text[-1] for text in added})
        self._template_stops = template_stops
        self._text_ends = text_ends(vocabulary) if self._eos else []
        self._literal = TypedTokens(added, added) if literal else None

    def draft(self, conversation: Conversation, plain: PlainText, *, has_control_tokens: bool = False) -> Draft:
        """Prompt and completion are tokenised as one text, as the model will meet them."""
        prompt, said, stop = plain.prompt or "", plain.completion, ""
        literal = None if has_control_tokens else self._literal
        if conversation.flagged_spans:
            return self._segments(conversation, prompt + said, len(prompt))
        if said.rstrip().endswith(self._token_ends):
            said, stop = split_stop(said, [*self._stops(), *self._text_ends])
        if literal or (stop and stop not in self._stops()):  # It would not stop the model; EOS is added anyway.
            stop = ""
        text = prompt + said + stop
        spans = [(len(prompt), len(text))] if said or stop else []
        marked = MarkedText(text, spans, [(0, len(text))] if literal else ())
        notes = [] if said.strip() or conversation.passage else [(COMPLETION, "empty_reply")]
        escaped = [0] if literal and literal.is_in(said) else []
        stop_id = self._added[stop].id if stop else None
        return Draft([marked], [COMPLETION] * len(spans), conversation, False, notes, escaped=escaped, stop_id=stop_id)

    def _stops(self) -> list[str]:
        return [*self._eos, *(stop for stop in self._template_stops() if stop in self._added)]

    def _segments(self, conversation: Conversation, text: str, prompt_length: int) -> Draft:
        """As in Axolotl, the row stands in for a template: it writes its own control tokens, and none is added."""
        changes = dict(parts_of(conversation.flagged_spans, len(text)))
        spans = list(pairwise(sorted({0, prompt_length, *changes, len(text)})))
        authors, flags, train = [], {}, None
        for number, (start, _) in enumerate(spans):
            train = changes.get(start, train)
            authors.append(CONTEXT if start < prompt_length or train is False else COMPLETION)
            if train is not None:
                flags[number] = train
        notes = [] if any(stop in text for stop in self._stops()) else [(None, "no_stop_token")]
        return Draft([MarkedText(text, spans)], authors, conversation, False, notes, flags=flags, framed=False)
