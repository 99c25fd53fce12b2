"""From a conversation to candidate examples: draft the text, tokenise it, and weigh the tokens."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import pairwise

from nemo_sft.core.conversation import Conversation, PlainText, Weight, require_requests
from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import Example, ImageFile
from nemo_sft.core.options import Options
from nemo_sft.encoding.chat import ChatDrafter
from nemo_sft.encoding.control_tokens import TypedTokens, split_stop, text_ends
from nemo_sft.encoding.drafts import COMPLETION, CONTEXT, Authored, Draft, tokenize
from nemo_sft.encoding.weights import (
    Weigher,
    is_trained,
    parts_of,
)
from nemo_sft.images.files import ImageOpener
from nemo_sft.images.reading import Source
from nemo_sft.templates.rendering import Templates, variables_of
from nemo_sft.tokenization.interface import MarkedText, Tokenizer, Vocabulary


@dataclass(slots=True)
class Candidate:
    """An example that has yet to be fitted and checked."""

    example: Example
    notes: Sequence[str] = ()
    # None for a row that came as tokens.
    authored: Authored | None = None
    row_weight: Weight = True


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Templates,
        options: Options,
        date: datetime,
        opener: ImageOpener | None = None,
    ) -> None:
        """`opener` is there for a processor's tokenizer."""
        self.tokenizer, self._opener = tokenizer, opener
        self._templates = templates
        self.options = options
        self.weigher = Weigher(options.loss_on, options.skipped_tokens)
        self._date = date
        self.paths: defaultdict[str, int] = defaultdict(int)
        self.chat = ChatDrafter(tokenizer, templates, options, date, self.paths) if templates else None
        literal = tokenizer.vocabulary.names_are_text and options.special_tokens_in_text != "keep"
        self._plain = _PlainDrafter(tokenizer.vocabulary, literal, self.chat.stop_tokens if self.chat else tuple)

    @property
    def fast_path_failed(self) -> bool:
        encoders = (self, vars(self).get("rendering_whole"))
        return any(each and each.chat and each.chat.fast_path_failed for each in encoders)

    @cached_property
    def rendering_whole(self) -> "Encoder":
        """The same encoder with history="template"."""
        return Encoder(self.tokenizer, self._templates, self.options.but(history="template"), self._date)

    def template_reads(self, conversation: Conversation, index: int, key: str) -> bool:
        """Whether the chat template reads this key of `conversation.messages[index].extra`."""
        return self.chat is not None and self.chat.reads(conversation, index, key)

    def template_has_variable(self, name: str) -> bool:
        return any(name in variables_of(source) for source in self._templates.values())

    def wants_template(self, conversation: Conversation) -> bool:
        if not conversation.messages or self.options.chat is not None:
            return bool(conversation.messages and self.options.chat)
        if self.chat is None or conversation.prefers_chat or self.options.chat_template is not None:
            return self.chat is not None
        return not any(m.role == "user" and self.chat.is_templated(m.content) for m in conversation.messages)

    def opened(self, images: Sequence[Source]) -> list[ImageFile]:
        """A row's images as checked files."""
        if self._opener is None:
            raise RowError(
                "it has an image, and a tokenizer takes only text. Pass the model's processor in its place, from "
                "AutoProcessor.from_pretrained; or name the image's column in `ignore` to train on the text alone.",
                "media",
            )
        return list(map(self._opener.open, images))

    def with_thinking(self, conversations: Sequence[Conversation]) -> Sequence[Conversation]:
        """Conversations that must share one prompt, with the template's thinking on if any of them reasons."""
        if self.chat is None or not all(map(self.wants_template, conversations)):
            return conversations
        return self.chat.with_thinking(conversations)

    def draft(self, conversation: Conversation, *, with_uncut: bool = True) -> list[Draft]:
        """One draft for each example. Without `with_uncut`, they need only be right once cut to `seq_length`."""
        if self.chat and self.wants_template(conversation):
            if not conversation.prefers_chat:  # The readers check the others.
                require_requests(conversation.messages)
            return self.chat.drafts(self.chat.settled(conversation), cuts_early=self.options.fast and not with_uncut)
        if conversation.images and self.chat and self.options.chat is None:
            raise RowError(
                "it has an image, and its prompt is in the chat template's form already. Only the template can place "
                "an image: give the request's own words, without control tokens.",
                "control_token",
            )
        if conversation.plain is None:
            raise RowError(
                "it is a conversation, which needs a chat template. "
                + ("Leave out chat=False." if self.chat else "The tokenizer has none: pass chat_template."),
                "no_chat_template",
            )
        is_templated = bool(self.chat and conversation.messages and self.options.chat is None)
        if conversation.messages and conversation.messages[-1].reasoning:
            why = (
                "its prompt holds control tokens. Remove them" if is_templated else "there is none. Pass chat_template"
            )
            raise RowError(
                f"it has reasoning, which only a chat template can write, and {why}, or name the reasoning column in "
                "`ignore`.",
                "no_chat_template",
            )
        draft = self._plain.draft(conversation, conversation.plain, has_control_tokens=is_templated)
        return [replace(draft, notes=[*draft.notes, (None, "already_templated")]) if is_templated else draft]

    def draft_prompt(self, conversation: Conversation) -> Draft:
        """The chat template's serving prompt after all of the messages."""
        if self.chat is None:
            raise RowError(
                "it is a conversation, and the tokenizer has no chat template: pass chat_template.", "no_chat_template"
            )
        return self.chat.prompt(conversation)

    def stop_texts(self) -> list[str]:
        return self.chat.stop_texts() if self.chat else []

    def tokenize(self, drafts: Sequence[Draft]) -> Iterator[Authored]:
        authored, texts = tokenize(drafts, self.tokenizer)
        self.paths["texts for the tokenizer"] += texts
        return authored

    def with_every_author(self, draft: Draft) -> Authored:
        """A draft's tokens, with every message told apart from the context."""
        if self.chat and draft.chat:
            draft = self.chat.draft(draft.conversation, draft.repeats_context, every_author=True)
        return next(self.tokenize([draft]))

    def weigh(self, authored: Authored) -> Candidate:
        example, notes = self.weigher.weigh(authored)
        return Candidate(example, notes, authored, authored.draft.conversation.weight)

    def beside_serving(self, draft: Draft) -> tuple[int, str, str] | None:
        """The first trained reply that differs from serving, with the text through it as trained and as served."""
        messages = draft.conversation.messages
        noted = [by for by, note in draft.notes if note == "differs_from_serving" and by is not None]
        reply = min((index for index in noted if is_trained(messages[index])), default=None)
        if self.chat is None or reply is None:
            return None
        return reply, *self.chat.beside_serving(draft.conversation, reply)


class _PlainDrafter:
    """Drafts rows that use no chat template: a prompt and its completion, running text, or segments.

    With `literal`, a token's name is ordinary text. `template_stops` gives the tokens that end a chat's reply.
    """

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
