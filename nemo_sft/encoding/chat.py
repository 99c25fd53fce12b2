"""Conversations to drafts: who wrote which text, and how history is rendered."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from nemo_sft.core.conversation import Conversation, Message, Weight
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.options import Options
from nemo_sft.encoding.assembly import tokenize
from nemo_sft.encoding.chat_inputs import ChatInputs
from nemo_sft.encoding.drafts import CONTEXT, Author, AuthoredSpan, Draft
from nemo_sft.encoding.exchanges import exchange_starts
from nemo_sft.encoding.flagged_text import divide
from nemo_sft.encoding.prefixes import FEW_REPLIES, Prefixes, Truncation
from nemo_sft.encoding.seams import LeadIn, Seams, parted
from nemo_sft.encoding.splitting import split_example
from nemo_sft.encoding.weights import Weigher, is_lesson, lesson_replies, untrained
from nemo_sft.templates.dialect import probe_tools
from nemo_sft.templates.omissions import Note
from nemo_sft.templates.places import Source
from nemo_sft.templates.rendering import Templates
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.serving import ServingWriter
from nemo_sft.tokenization.interface import MarkedText, Tokenizer, touches

# This bounds a row's memory where its size does not: a message costs a kilobyte.
_MOST_MESSAGES = 100_000
_FLAGGED_SPANS = attrgetter("flagged_spans")
# One row's, by what its stand-ins for typed tokens start with.
_Writers = dict[str, ServingWriter]


class _Authorship(NamedTuple):
    text: str
    spans: Sequence[AuthoredSpan]
    notes: Sequence[Note]
    # The spans' own flags.
    flags: Mapping[AuthoredSpan, Weight] | None = None


class ChatDrafter:
    def __init__(
        self, tokenizer: Tokenizer, templates: Templates, options: Options, date: datetime, paths: Counter[str]
    ) -> None:
        self._weigher = Weigher(options.loss_on)
        self._options, self._tokenizer, self._paths = options, tokenizer, paths
        self._history, self._overflow = options.history_rule, options.overflow_rule
        self._inputs = ChatInputs(tokenizer.vocabulary, templates, options, date, paths)

        def encode(text: str) -> list[int]:
            return tokenizer.reference.encode([MarkedText(text)])[0].ids.tolist()

        self._seams = Seams(encode, tokenizer.decode, self._inputs.control)

    @property
    def fast_path_failed(self) -> bool:
        return self._inputs.fast_path_failed

    def settled(self, conversation: Conversation) -> Conversation:
        """As the template is to be given it, with flags that hold however it is split or cut."""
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
        """With history="split": the conversation and enough of its prefixes to train each reply as it is served.

        With `cuts_early`, a draft that is too long may lack history that truncation would remove.
        """
        options, messages = self._options, settled.messages
        if self._history != "split":
            return [self.draft(settled, repeats_context)]
        writers, lessons = _Writers(), lesson_replies(messages)
        whole = self.draft(settled, repeats_context, writers=writers)
        trained = lesson_replies(whole.conversation.messages)
        if not (waiting := sorted(set(lessons).difference(trained))):
            return [whole]
        limit, truncation = options.seq_length, None
        if limit and self._overflow == "truncate" and "" in writers:
            keeps_history = partial(writers[""].keeps_history, messages, whole.texts[0].text)
            truncation = Truncation(limit, self._length_of, keeps_history, cuts_early)
        may_window = self._overflow in ("fit", "windows") and len(waiting) > FEW_REPLIES and trained
        if limit and may_window and self._length_of(whole) > limit:
            return [whole]  # It will be drafted again in windows.
        trains_others = self._weigher.chat_context(repeats_context) or sum(map(is_lesson, messages)) > len(lessons)
        drafts = [whole] if trains_others or trained else []
        draft = partial(self.draft, repeats_context=True)
        prefixes, size = Prefixes(settled, truncation), len(whole.texts[0].text) * len(drafts)
        drafts += prefixes.drafts(waiting, size, partial(draft, writers=writers), draft)
        return (
            [each._replace(notes=[*each.notes, (None, "split")]) for each in reversed(drafts)] if drafts[1:] else drafts
        )

    def _length_of(self, draft: Draft) -> int:
        authored, texts = tokenize([draft], self._tokenizer)
        self._paths["reference tokenizer"] += texts
        return len(next(authored).ids)

    def draft(
        self,
        conversation: Conversation,
        repeats_context: bool,
        *,
        every_author: bool = False,
        writers: _Writers | None = None,
    ) -> Draft:
        """Unless `every_author` is set, messages that weigh what the context does may be taken for context.

        With history="split", a reply that does not stand in the draft as it is served is left untrained.
        """
        history, marker = self._history, self._options.start_of_turn_token
        texts: list[MarkedText] = []
        authors: list[Author] = []
        escaped: list[int] = []
        flags: dict[int, Weight] = {}
        notes, has_parts = _empty_replies(conversation), any(map(_FLAGGED_SPANS, conversation.messages))
        notes += [(None, "thinking_on")] * conversation.thinking_on
        marks_context = self._weigher.chat_context(repeats_context)
        lead_in: LeadIn | None = None
        for first, round_ in _rounds(conversation) if history == "rounds" else [(0, conversation)]:
            # The prefixes grow ever shorter, so once one has no typed token, none has.
            round_, stand_in = (round_, "") if writers and "" in writers else self._inputs.hide_typed_tokens(round_)
            others_are_context = self._weigher.only_replies_differ(round_.messages, repeats_context)
            replies_only = others_are_context and not every_author and not marker
            sources: dict[int, Source] = {}
            if history == "split":
                writer = self._writer(round_, replies_only, {} if writers is None else writers, stand_in)
                may_rewrite = others_are_context and not marks_context
                rendered, sources, lead_in = split_example(
                    round_.messages, writer, self._seams, may_rewrite=may_rewrite
                )
                if left := set(lesson_replies(round_.messages)).difference(sources):
                    conversation = untrained(conversation, left)
                    round_ = untrained(round_, left) if stand_in else conversation
            else:
                rendered = self._inputs.find(round_, replies_only=replies_only)
            text, found, noted, flagged = self._authorship(round_, rendered, sources, has_parts)
            if noted:
                notes += [(None if index is None else first + index, note) for index, note in noted]
            earlier, spans = len(authors), []
            for author, start, end in _with_context(found, len(text)) if marks_context else found:
                if start < end:
                    if flagged and (author, start, end) in flagged:
                        flags[len(authors)] = flagged[author, start, end]
                    authors.append(author if author == CONTEXT else first + author)
                    spans.append((start, end))
            marked = MarkedText(text, spans)
            if stand_in:
                marked = self._inputs.typed.restore(marked, stand_in)
                notes.insert(0, (None, "escaped_control_token"))
                escaped += [at for at, span in enumerate(marked.spans, earlier) if touches(marked.literal, *span)]
            texts.append(marked)
        draft = Draft(texts, authors, conversation, True, notes, repeats_context, None, escaped, flags)
        if lead_in is None or marker or (last := len(conversation.messages) - 1) not in authors:
            return draft
        return draft._replace(
            texts=parted(marked, marked.spans[authors.index(last)][0], lead_in), lead_in=lead_in.length
        )

    def _writer(self, hidden: Conversation, replies_only: bool, known: _Writers, stand_in: str) -> ServingWriter:
        if stand_in not in known:
            learned = self._inputs.template_for(hidden)
            find = partial(learned.find, tools=hidden.tools, replies_only=replies_only)
            known[stand_in] = ServingWriter(learned.finder, learned.reasoning, find, hidden.tools)
        return known[stand_in]

    def _authorship(
        self, conversation: Conversation, rendered: Rendered, sources: Mapping[int, Source], has_parts: bool
    ) -> _Authorship:
        messages, marker = conversation.messages, self._options.start_of_turn_token
        text, spans, notes = rendered[:3]
        if spans and (marker or self._history == "rounds"):
            # NeMo and MaxText train everything up to the end of the render, and append nothing.
            text = rendered.own_text
            spans = _spans_from_markers(rendered, messages, marker) if marker else list(spans)
            if spans[-1][0] == len(messages) - 1 and messages[-1].role == "assistant":
                spans[-1] = (*spans[-1][:2], len(text))
        if not has_parts:
            return _Authorship(text, spans, notes)
        spans, flags = divide(spans, conversation, self._inputs.template_for(conversation).finder, rendered, sources)
        # An empty reasoning block goes with a reply's first part.
        firsts = {span[0]: span for span in reversed(spans)}
        unopened = {index for index, span in firsts.items() if flags.get(span) is False}
        notes = [each for each in notes if each[1] != "empty_reasoning" or each[0] not in unopened]
        return _Authorship(text, spans, notes, flags)

    def prompt(self, conversation: Conversation) -> Draft:
        """The serving prompt that follows all of the messages."""
        conversation = self._inputs.taken_in(self._with_tools_once(conversation))
        hidden, stand_in = self._inputs.hide_typed_tokens(conversation)
        text = MarkedText(self._inputs.template_for(hidden).finder.render(hidden.messages, hidden.tools, prompt=True))
        notes: list[Note] = [(None, "thinking_on")] * conversation.thinking_on
        if not stand_in:
            return Draft([text], (), conversation, True, notes)
        restored = self._inputs.typed.restore(text, stand_in)
        return Draft([restored], (), conversation, True, [*notes, (None, "escaped_control_token")])

    def beside_serving(self, settled: Conversation, reply: int) -> tuple[str, str]:
        """The text through this reply as the template renders the whole conversation, and as it is served."""
        hidden, stand_in = self._inputs.hide_typed_tokens(settled)
        writer = self._writer(hidden, False, {}, stand_in)
        whole, served = writer.find(hidden.messages), writer.write(hidden.messages[: reply + 1])
        ours, theirs = whole.text[: whole.span_of(reply)[1]], served.text[: served.end]
        if not stand_in:
            return ours, theirs
        restore = self._inputs.typed.restore
        return restore(MarkedText(ours), stand_in).text, restore(MarkedText(theirs), stand_in).text

    def reads(self, conversation: Conversation, index: int, key: str) -> bool:
        finder = self._inputs.template_for(conversation).finder
        messages = finder.dialect.express(self._inputs.adapted(conversation).messages)
        return finder.template.reads(messages, conversation.tools, index, key)

    def stop_tokens(self) -> list[str]:
        """Those of the default template, if it can write a plain exchange."""
        try:
            return self._inputs.template_for(Conversation()).finder.stop_tokens
        except (RowError, OptionError):
            return []

    def stop_texts(self) -> list[str]:
        """The tags with which replies end: a plain one as the last turn and in history, and one that makes a call."""
        found: list[str] = []
        for tools in (None, probe_tools()):
            with suppress(RowError, OptionError):
                found += self._inputs.template_for(Conversation(tools=tools)).finder.stop_tags(calls=bool(tools))
        return list(dict.fromkeys(filter(None, found)))


def _rounds(conversation: Conversation) -> list[tuple[int, Conversation]]:
    """Each exchange as a conversation of its own, with the index of its first message."""
    messages = conversation.messages
    edges = [0, *exchange_starts(messages)[1:], len(messages)]
    return [(start, replace(conversation, messages=messages[start:end])) for start, end in pairwise(edges)]


def _empty_replies(conversation: Conversation) -> list[Note]:
    if conversation.passage:  # A question that has no answer is meant to get none.
        return []
    return [
        (index, "empty_reply")
        for index, message in enumerate(conversation.messages)
        if message.role == "assistant" and not message.content.strip() and not message.tool_calls
    ]


def _with_context(spans: Sequence[AuthoredSpan], length: int) -> list[AuthoredSpan]:
    """With a span for the context in each gap."""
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
