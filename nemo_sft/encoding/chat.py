"""Conversations to drafts: who wrote which text, and how history is rendered."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import pairwise
from typing import Any

from nemo_sft.core.conversation import Conversation, Message, Weight, exchange_starts
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.options import Options
from nemo_sft.encoding.chat_inputs import ChatInputs
from nemo_sft.encoding.drafts import CONTEXT, AuthoredSpan, Draft, tokenize
from nemo_sft.encoding.splitting import (
    FEW_REPLIES,
    LeadIn,
    PrefixDrafter,
    Seams,
    Truncation,
    parted,
    split_example,
)
from nemo_sft.encoding.weights import Weigher, divide, has_flagged_spans, is_trained, trained_replies, untrained
from nemo_sft.templates.omissions import Note
from nemo_sft.templates.rendering import Templates
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.serving import ServedReply, ServingWriter
from nemo_sft.templates.traits import PrefixRenders, probe_tools
from nemo_sft.tokenization.interface import MarkedText, Tokenizer, touches

# This bounds a row's memory where its size does not: a message costs a kilobyte.
_MOST_MESSAGES = 100_000
# One row's writers, by the prefix of the stand-ins for its typed control tokens.
_Writers = dict[str, ServingWriter]
# A `Draft` whose sequences are lists that are still being filled.
_OpenDraft = Any


class ChatDrafter:
    """Renders conversations with the chat template, and says which message wrote each span of the text."""

    def __init__(
        self, tokenizer: Tokenizer, templates: Templates, options: Options, date: datetime, paths: defaultdict[str, int]
    ) -> None:
        self._weigher = Weigher(options.loss_on)
        self._options, self._tokenizer, self._paths = options, tokenizer, paths
        self._history, self._overflow = options.history_rule, options.overflow_rule
        self._marker = options.start_of_turn_token
        self._inputs = ChatInputs(tokenizer, templates, options, date, paths)
        self._template_for = self._inputs.cache.template_for

        def encode(text: str) -> list[int]:
            return tokenizer.reference.encode([MarkedText(text)])[0].ids.tolist()

        self._seams = Seams(encode, tokenizer.decode, self._inputs.control)

    @property
    def fast_path_failed(self) -> bool:
        return self._inputs.cache.checks.disagreed

    def settled(self, conversation: Conversation) -> Conversation:
        """The conversation as the template is to be given it, with flags that hold however it is split or cut."""
        if len(conversation.messages) > _MOST_MESSAGES:
            raise RowError(f"it has over {_MOST_MESSAGES:,} messages. Divide it into several rows.", "too_large")
        flagged = self._weigher.settle(self._with_tools_once(conversation))
        self._inputs.require_closed_reasoning(flagged)
        return self._inputs.taken_in(self.with_thinking([flagged])[0])

    def _with_tools_once(self, conversation: Conversation) -> Conversation:
        """Tools that came on a message stay there alone, if the template reads them there."""
        if not conversation.tools_key:
            return conversation
        bare = replace(conversation, tools=None, tools_key=None)
        return bare if self.reads(bare, *conversation.tools_key) else replace(conversation, tools_key=None)

    def with_thinking(self, conversations: Sequence[Conversation]) -> Sequence[Conversation]:
        return self._inputs.with_thinking(conversations) if self._history == "split" else conversations

    def is_templated(self, prompt: str) -> bool:
        return self._inputs.is_templated(prompt)

    def drafts(self, settled: Conversation, repeats_context: bool = False, *, cuts_early: bool = False) -> list[Draft]:
        """One draft or, with history="split", as many of the prefixes too as it takes to train each reply as served.

        With `cuts_early`, a draft that is too long may lack history that truncation would remove.
        """
        if self._history != "split":
            return [self._draft_renders(settled, repeats_context, False)]
        messages, writers = settled.messages, _Writers()
        replies = trained_replies(messages)
        whole, trained = self._draft_served(settled, replies, repeats_context, False, writers)
        if len(trained) == len(replies):
            return [whole]
        waiting = sorted(set(replies).difference(trained))
        limit, text, truncation = self._options.seq_length, whole.texts[0].text, None
        if limit and self._overflow == "truncate" and "" in writers:
            truncation = Truncation(limit, self._length_of, partial(writers[""].keeps_history, text), cuts_early)
        may_window = self._overflow in ("fit", "windows") and len(waiting) > FEW_REPLIES and trained
        if limit and may_window and self._length_of(whole) > limit:
            return [whole]  # It will be drafted again in windows.
        trains_any = (
            trained or self._weigher.chat_context(repeats_context) or sum(map(is_trained, messages)) > len(replies)
        )
        drafts = [whole] if trains_any else []
        drafts += PrefixDrafter(settled, truncation).drafts(
            waiting,
            len(text) * len(drafts),
            lambda prefix, left: self._draft_served(prefix, left, True, False, writers),
            lambda ending, left: self._draft_served(ending, left, True, False, {}),
        )
        if len(drafts) > 1:
            drafts.reverse()
            for each in drafts:
                each.notes.append((None, "split"))  # type: ignore[attr-defined]  # `_draft` made the list.
        return drafts

    def _length_of(self, draft: Draft) -> int:
        authored, texts = tokenize([draft], self._tokenizer)
        self._paths["texts for the tokenizer"] += texts
        return len(next(authored).ids)

    def draft(self, conversation: Conversation, repeats_context: bool, *, every_author: bool = False) -> Draft:
        """Unless `every_author` is set, messages that weigh what the context does may be taken for context.

        With history="split", a reply that does not stand in the draft as it is served is left untrained.
        """
        if self._history != "split":
            return self._draft_renders(conversation, repeats_context, every_author)
        replies = trained_replies(conversation.messages)
        return self._draft_served(conversation, replies, repeats_context, every_author, {})[0]

    def _draft_renders(self, conversation: Conversation, repeats_context: bool, every_author: bool) -> Draft:
        """The template's own render: of the whole conversation or, with history="rounds", of each exchange."""
        draft = _empty_draft(conversation, repeats_context)
        for first, round_ in _rounds(conversation) if self._history == "rounds" else ((0, conversation),):
            hidden, stand_in = self._inputs.hide_typed_tokens(round_)
            messages, template = hidden.messages, self._template_for(hidden)
            replies_only = not (every_author or self._marker) and self._weigher.only_replies_differ(
                messages, repeats_context
            )
            rendered = template.find(
                PrefixRenders(template.finder, messages, hidden.tools), len(messages), replies_only
            )
            self._add_text(draft, first, hidden, stand_in, rendered, {})
        return draft

    def _draft_served(
        self,
        conversation: Conversation,
        replies: list[int],
        repeats_context: bool,
        every_author: bool,
        writers: _Writers,
    ) -> tuple[Draft, list[int]]:
        """A draft for history="split", and those of the `replies` that it trains. A row's prefixes share `writers`."""
        length, writer = len(conversation.messages), writers.get("")
        if writer and length <= len(writer.messages):  # A longer prefix had no typed token.
            hidden, stand_in = conversation, ""
        else:
            hidden, stand_in = self._inputs.hide_typed_tokens(conversation)
            writer = writers.get(stand_in)
        others_are_context = self._weigher.only_replies_differ(hidden.messages, repeats_context)
        if writer is None or length > len(writer.messages):
            replies_only = others_are_context and not (every_author or self._marker)
            writer = ServingWriter(self._template_for(hidden), hidden.messages, hidden.tools, replies_only)
            writers[stand_in] = writer
        may_rewrite = others_are_context and not self._weigher.chat_context(repeats_context)
        rendered, placed, lead_in = split_example(writer, length, replies, self._seams, may_rewrite)
        if len(placed) < len(replies):
            left, replies = set(replies).difference(placed), sorted(placed)
            conversation = untrained(conversation, left)
            hidden = untrained(hidden, left) if stand_in else conversation
        draft = _empty_draft(conversation, repeats_context)
        self._add_text(draft, 0, hidden, stand_in, rendered, placed)
        return (_parted(draft, lead_in) if lead_in and not self._marker else draft), replies

    def _add_text(
        self,
        draft: _OpenDraft,
        first: int,
        hidden: Conversation,
        stand_in: str,
        rendered: Rendered,
        placed: Mapping[int, ServedReply],
    ) -> None:
        """Add the render of the messages from `first` on, which `hidden` has with stand-ins for their typed tokens."""
        messages, text, found, noted = hidden.messages, rendered.text, rendered.spans, rendered.notes
        if found and (self._marker or self._history == "rounds"):
            # NeMo and MaxText train everything up to the end of the render, and append nothing.
            text = rendered.own_text
            found = _spans_from_markers(rendered, messages, self._marker) if self._marker else list(found)
            if found[-1][0] == len(messages) - 1 and messages[-1].role == "assistant":
                found[-1] = (*found[-1][:2], len(text))
        flagged: Mapping[AuthoredSpan, Weight] = {}
        if has_flagged_spans(messages):
            sources = {index: served.source for index, served in placed.items()}
            found, flagged = divide(found, hidden, self._template_for(hidden).finder, rendered, sources)
            # An empty reasoning block goes with a reply's first part.
            firsts = {span[0]: span for span in reversed(found)}
            unopened = {index for index, span in firsts.items() if flagged.get(span) is False}
            noted = [each for each in noted if each[1] != "empty_reasoning" or each[0] not in unopened]
        texts, authors, notes = draft.texts, draft.authors, draft.notes
        notes += [(None if index is None else first + index, note) for index, note in noted] if first else noted
        earlier, spans = len(authors), []
        for span in _with_context(found, len(text)) if self._weigher.chat_context(draft.repeats_context) else found:
            author, start, end = span
            if start < end:
                if flagged and span in flagged:
                    draft.flags[len(authors)] = flagged[span]
                authors.append(author if author == CONTEXT else first + author)
                spans.append((start, end))
        marked = MarkedText(text, spans)
        if stand_in:
            marked = self._inputs.typed.restore(marked, stand_in)
            notes.insert(0, (None, "escaped_control_token"))
            draft.escaped.extend(at for at, each in enumerate(marked.spans, earlier) if touches(marked.literal, *each))
        texts.append(marked)

    def prompt(self, conversation: Conversation) -> Draft:
        """The serving prompt that follows all of the messages."""
        conversation = self._inputs.taken_in(self._with_tools_once(conversation))
        hidden, stand_in = self._inputs.hide_typed_tokens(conversation)
        text = MarkedText(self._template_for(hidden).finder.render(hidden.messages, hidden.tools, prompt=True))
        notes: list[Note] = [(None, "thinking_on")] * conversation.thinking_on
        if not stand_in:
            return Draft([text], (), conversation, True, notes)
        restored = self._inputs.typed.restore(text, stand_in)
        return Draft([restored], (), conversation, True, [*notes, (None, "escaped_control_token")])

    def beside_serving(self, settled: Conversation, reply: int) -> tuple[str, str]:
        """The text through this reply as the template renders the whole conversation, and as it is served."""
        hidden, stand_in = self._inputs.hide_typed_tokens(settled)
        writer = ServingWriter(self._template_for(hidden), hidden.messages, hidden.tools, replies_only=False)
        whole, served = writer.find(len(hidden.messages)), writer.write(reply)
        ours, theirs = whole.text[: whole.span_of(reply)[1]], served.text[: served.end]
        if not stand_in:
            return ours, theirs
        restore = self._inputs.typed.restore
        return restore(MarkedText(ours), stand_in).text, restore(MarkedText(theirs), stand_in).text

    def reads(self, conversation: Conversation, index: int, key: str) -> bool:
        """Whether the template reads this key of the message with this index."""
        finder = self._template_for(conversation).finder
        messages = finder.dialect.express(self._inputs.adapted(conversation).messages)
        return finder.template.reads(messages, conversation.tools, index, key)

    def stop_tokens(self) -> list[str]:
        """The control tokens that end a reply in the default template, if that can write a plain exchange."""
        try:
            return self._template_for(Conversation()).finder.stop_tokens
        except (RowError, OptionError):
            return []

    def stop_texts(self) -> list[str]:
        """The tags with which replies end: a plain one as the last turn and in history, and one that makes a call."""
        found: list[str] = []
        for tools in (None, probe_tools()):
            with suppress(RowError, OptionError):
                found += self._template_for(Conversation(tools=tools)).finder.stop_tags(calls=bool(tools))
        return list(dict.fromkeys(filter(None, found)))


def _rounds(conversation: Conversation) -> list[tuple[int, Conversation]]:
    """Each exchange as a conversation of its own, with the index of its first message."""
    messages = conversation.messages
    edges = [0, *exchange_starts(messages)[1:], len(messages)]
    return [(start, replace(conversation, messages=messages[start:end])) for start, end in pairwise(edges)]


def _empty_draft(conversation: Conversation, repeats_context: bool) -> Draft:
    """A draft with no text yet, and with the notes that need no render."""
    notes: list[Note] = []
    if not conversation.passage:  # A question that has no answer is meant to get none.
        for index, message in enumerate(conversation.messages):
            if message.role == "assistant" and not message.content.strip() and not message.tool_calls:
                notes.append((index, "empty_reply"))
    if conversation.thinking_on:
        notes.append((None, "thinking_on"))
    return Draft([], [], conversation, True, notes, repeats_context, None, [], {})


def _parted(draft: Draft, lead_in: LeadIn) -> Draft:
    """The draft with its last reply as a text of its own."""
    if (last := len(draft.conversation.messages) - 1) not in draft.authors:
        return draft
    [marked] = draft.texts
    start = marked.spans[draft.authors.index(last)][0]
    return replace(draft, texts=parted(marked, start, lead_in), lead_in=lead_in.length)


def _with_context(spans: Sequence[AuthoredSpan], length: int) -> list[AuthoredSpan]:
    """The spans, with one for the context in each gap between them."""
    filled, done = [], 0
    for span in spans:
        filled += [(CONTEXT, done, span[1]), span]
        done = max(done, span[2])
    return [*filled, (CONTEXT, done, length)]


def _spans_from_markers(rendered: Rendered, messages: Sequence[Message], marker: str) -> list[AuthoredSpan]:
    """Start each reply at the marker that opens its turn."""
    spans: list[AuthoredSpan] = []
    for index, start, end in rendered.spans:
        if messages[index].role == "assistant":
            start = rendered.text.rfind(marker, spans[-1][2] if spans else 0, start)
            if start < 0:
                raise OptionError(
                    f"start_of_turn_token={marker!r} does not open the assistant's turn in this chat template. "
                    "Leave it out to train from the end of the generation prompt."
                )
        spans.append((index, start, end))
    return spans
