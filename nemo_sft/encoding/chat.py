"""Conversations to drafts: who wrote which text, and how history is rendered."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import pairwise

from nemo_sft.core.conversation import Conversation, Message, ToolCall
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.marks import unused_mark
from nemo_sft.core.options import Options
from nemo_sft.encoding.control_tokens import STAND_IN, TypedTokens, control_tokens, split_stop, user_tokens
from nemo_sft.encoding.drafts import CONTEXT, Author, AuthoredSpan, Draft
from nemo_sft.encoding.flagged_text import clipped, divide
from nemo_sft.encoding.tagged_results import RESULT_TAG, without_result_tags
from nemo_sft.encoding.weights import Weigher, is_lesson, untrained
from nemo_sft.templates.boundaries import ScaffoldMatcher
from nemo_sft.templates.dialect import probe_tools
from nemo_sft.templates.fast.scaffolds import Scaffolds
from nemo_sft.templates.rendering import ChatTemplate, Templates, choose_templates
from nemo_sft.templates.turns import Rendered, TurnFinder
from nemo_sft.tokenization.interface import MarkedText, Vocabulary, touches

_MOST_FINDERS = 64
# These bound a row's memory where its size does not: a message costs a kilobyte, and splitting repeats history.
_MOST_MESSAGES = 100_000
_MOST_SPLIT_CHARACTERS = 1 << 26
_ANSWERING = ("assistant", "tool")


def exchange_starts(messages: Sequence[Message]) -> list[int]:
    """Where each exchange begins: a request, the replies to it, and their tool results.

    Leading system messages come before the first; later ones go with the request that follows them.
    """
    first = next((i for i, m in enumerate(messages) if m.role not in ("system", "developer")), len(messages))
    starts, asked = [first], False
    for index in range(first, len(messages)):
        role = messages[index].role
        if asked and role not in _ANSWERING and messages[index - 1].role in _ANSWERING:
            starts.append(index)
        asked = asked or role == "user"
    return starts


class ChatDrafter:
    def __init__(
        self, vocabulary: Vocabulary, templates: Templates, options: Options, date: datetime, paths: Counter[str]
    ) -> None:
        self._paths = paths
        self._weigher = Weigher(options.loss_on)
        self.fast_path_failed = False
        self._templates = templates
        self._tags_results = any(RESULT_TAG in source for source in templates.values())
        self._options = options
        self._date = date
        self._variables = {**vocabulary.template_variables, **(options.chat_template_kwargs or {})}
        control = control_tokens(vocabulary.added_tokens, templates.values())
        self._matcher = ScaffoldMatcher(control)
        self._token_ends = tuple({token[-1] for token in control})
        self._eos = next((token for token in control if vocabulary.added_tokens[token].id == vocabulary.eos_id), "")
        written = [ChatTemplate(source, self._variables, date).own_text for source in templates.values()]
        written += [value for value in self._variables.values() if isinstance(value, str)]
        own = "\n".join(choose_templates(vocabulary.chat_template, None).values())
        escaped = set(control) - user_tokens(vocabulary, "\n".join(written), own)
        self._typed = TypedTokens(filter(escaped.__contains__, control), vocabulary.added_tokens, self._eos)
        self._finders: dict[tuple[bool, str], tuple[TurnFinder, Scaffolds | None]] = {}

    def drafts(self, conversation: Conversation) -> list[Draft]:
        if len(conversation.messages) > _MOST_MESSAGES:
            raise RowError(f"it has over {_MOST_MESSAGES:,} messages. Divide it into several rows.", "too_large")
        if self._tags_results:
            conversation = without_result_tags(conversation)
        conversation = self._weigher.settle(self._for_template(conversation))
        if self._options.history != "split":
            return [self.draft(conversation, False)]
        drafts: list[Draft] = []
        size = 0
        for part in self._split(conversation):
            drafts.append(self.draft(part, bool(drafts)))
            size += len(drafts[-1].texts[0].text)
            if size > _MOST_SPLIT_CHARACTERS and len(drafts) > 1:
                raise RowError(
                    f'history="split" repeats its turns in over {_MOST_SPLIT_CHARACTERS:,} characters of examples. '
                    'Divide it into several rows, or pass history="template".',
                    "too_large",
                )
        return drafts[::-1]

    def draft(self, conversation: Conversation, repeats_context: bool, *, every_author: bool = False) -> Draft:
        """Unless `every_author` is set, messages that weigh what the context does may be taken for context."""
        rounds = [(0, conversation)]
        if self._options.history == "rounds":
            messages = conversation.messages
            edges = [0, *exchange_starts(messages)[1:], len(messages)]
            rounds = [(start, replace(conversation, messages=messages[start:end])) for start, end in pairwise(edges)]
        texts: list[MarkedText] = []
        authors: list[Author] = []
        notes: list[tuple[Author | None, str]] = []
        escaped: list[int] = []
        flags: dict[int, bool] = {}
        has_parts = False
        for index, message in enumerate(conversation.messages):
            if message.flagged_spans:
                has_parts = True
            blank = message.role == "assistant" and not message.content.strip() and not message.tool_calls
            if blank and not conversation.passage:  # A question that has no answer is meant to get none.
                notes.append((index, "empty_reply"))
        marks_context = self._weigher.chat_context(repeats_context)
        for first, round_ in rounds:
            round_, stand_in = self._hide_typed_tokens(round_)
            replies_only = not every_author and self._weigher.only_replies_differ(round_.messages, repeats_context)
            text, found, noted, flagged = self._render(round_, replies_only, has_parts)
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
                marked = self._typed.restore(marked, stand_in)
                notes.insert(0, (None, "escaped_control_token"))
                escaped += [at for at, span in enumerate(marked.spans, earlier) if touches(marked.literal, *span)]
            texts.append(marked)
        return Draft(texts, authors, conversation, True, notes, repeats_context, None, escaped, flags)

    def prompt(self, conversation: Conversation) -> Draft:
        """The serving prompt that follows all of the messages."""
        if self._tags_results:
            conversation = without_result_tags(conversation)
        conversation = self._for_template(conversation)
        hidden, stand_in = self._hide_typed_tokens(conversation)
        text = MarkedText(self._finder(hidden)[0].render(hidden.messages, hidden.tools, prompt=True))
        if not stand_in:
            return Draft([text], (), conversation, True)
        return Draft([self._typed.restore(text, stand_in)], (), conversation, True, [(None, "escaped_control_token")])

    def stop_texts(self) -> list[str]:
        """The tags with which replies end: a plain one as the last turn and in history, and one that makes a call."""
        ask, say, call = Message("user", "0"), Message("assistant", "1"), ToolCall("lookup", {"word": "2"})
        calls = Message("assistant", "", tool_calls=[call])
        probes = [([ask, say], None), ([ask, say, ask, say], None)]
        probes += [([ask, calls], probe_tools()), ([ask, calls, Message("tool", "3"), say], probe_tools())]
        found = []
        for messages, tools in probes:
            with suppress(RowError, OptionError):
                text, spans, notes, _ = self._finder(Conversation(tools=tools))[0].find(messages, tools)
                ends = [end for index, _, end in spans if index == 1 and (1, "no_stop_token") not in notes]
                found += [self._matcher.last_tag(text[:end]) for end in ends[:1]]
        return list(dict.fromkeys(filter(None, found)))

    def reads(self, conversation: Conversation, index: int, key: str) -> bool:
        finder, _ = self._finder(conversation)
        messages = finder.dialect.express(self._for_template(conversation).messages)
        return finder.template.reads(messages, conversation.tools, index, key)

    def stop_tokens(self) -> list[str]:
        """Those of the default template, if it can write a plain exchange."""
        try:
            return self._finder(Conversation())[0].stop_tokens
        except (RowError, OptionError):
            return []

    def _for_template(self, conversation: Conversation) -> Conversation:
        """With roles that the template has, and without the stop tokens that it will write itself."""
        for m in conversation.messages:
            if m.role == "developer" or (m.role == "assistant" and m.content.rstrip().endswith(self._token_ends)):
                finder, _ = self._finder(conversation)
                return replace(
                    conversation, messages=[self._fit_message(each, finder) for each in conversation.messages]
                )
        return conversation

    def _fit_message(self, message: Message, finder: TurnFinder) -> Message:
        if message.role == "developer" and not finder.has_developer_role:
            return replace(message, role="system")
        if message.role != "assistant":
            return message
        content, stop = split_stop(message.content, [*finder.stop_tokens, self._eos])
        content += "" if finder.stop_tokens else stop
        return replace(message, content=content, flagged_spans=clipped(message.flagged_spans, len(content)))

    def _hide_typed_tokens(self, conversation: Conversation) -> tuple[Conversation, str]:
        """With a stand-in for each typed token; and what those start with, or "" if there is none."""
        if self._options.special_tokens_in_text == "keep":
            return conversation, ""
        blanked, typed = self._typed.hide(conversation, "0" * len(STAND_IN))
        if not typed:
            return conversation, ""
        if self._options.special_tokens_in_text == "error":
            raise RowError(
                f"a message holds the control token {typed[0]!r}. Remove it, or pass "
                'special_tokens_in_text="escape" to keep it as text or "keep" to keep it as a token.',
                "control_token",
            )
        # Chosen from a render, since the template may join or rewrite fields into text that none of them holds.
        prefix = unused_mark(STAND_IN, [self._finder(blanked)[0].render(blanked.messages, blanked.tools)])
        return self._typed.hide(conversation, prefix)[0], prefix

    def _finder(self, conversation: Conversation) -> tuple[TurnFinder, Scaffolds | None]:
        own = conversation.template_kwargs
        key = (bool(conversation.tools), json.dumps(own, default=repr) if own else "")
        if key not in self._finders:
            name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
            if name not in self._templates:
                raise OptionError(f"The tokenizer has no default chat template. Pass one of {list(self._templates)}.")
            if len(self._finders) >= _MOST_FINDERS:
                self._finders.clear()
            template = ChatTemplate(self._templates[name], {**self._variables, **(own or {})}, self._date)
            finder = TurnFinder(template, self._matcher, with_tools=key[0])
            self._finders[key] = finder, Scaffolds(finder) if self._options.fast and not conversation.tools else None
        return self._finders[key]

    def _find(self, conversation: Conversation, *, replies_only: bool) -> Rendered:
        finder, scaffolds = self._finder(conversation)
        if scaffolds and replies_only and (rendered := scaffolds.find(conversation.messages)):
            self._paths[scaffolds.name] += 1
            return rendered
        self._paths["reference search"] += 1
        self.fast_path_failed |= bool(scaffolds and scaffolds.disagreed)
        return finder.find(conversation.messages, conversation.tools)

    def _render(
        self, conversation: Conversation, replies_only: bool, has_parts: bool
    ) -> tuple[str, Sequence[AuthoredSpan], Sequence[tuple[int | None, str]], dict[AuthoredSpan, bool] | None]:
        """The text, the messages' spans, the notes on what the template did, and the spans' own flags."""
        messages = conversation.messages
        marker = self._options.start_of_turn_token
        rendered = self._find(conversation, replies_only=replies_only and not marker)
        text, spans, notes, appended = rendered
        if spans and (marker or self._options.history == "rounds"):
            # NeMo and MaxText train everything up to the end of the render, and append nothing.
            text = text[: len(text) - appended]
            spans = _spans_from_markers(rendered, messages, marker) if marker else list(spans)
            if spans[-1][0] == len(messages) - 1 and messages[-1].role == "assistant":
                spans[-1] = (*spans[-1][:2], len(text))
        if not has_parts:
            return text, spans, notes, None
        render = rendered.text[: len(rendered.text) - appended]
        spans, flags = divide(spans, conversation, self._finder(conversation)[0], render)
        # An empty reasoning block goes with a reply's first part.
        firsts = {span[0]: span for span in reversed(spans)}
        unopened = {index for index, span in firsts.items() if flags.get(span) is False}
        return text, spans, [each for each in notes if each[1] != "empty_reasoning" or each[0] not in unopened], flags

    def _split(self, conversation: Conversation) -> Iterator[Conversation]:
        """The conversation, then ever shorter prefixes, until each reply is trained as it stood when written."""
        messages = conversation.messages
        waiting = [i for i, message in enumerate(messages) if message.role == "assistant" and is_lesson(message)]
        intact = self._written_as_is(conversation, waiting)
        trains_others = self._weigher.chat_context(False) or any(
            is_lesson(m) for m in messages if m.role != "assistant"
        )
        if intact or not waiting or trains_others:
            yield untrained(conversation, set(waiting) - intact)
        while waiting := [index for index in waiting if index not in intact]:
            prefix = replace(conversation, messages=messages[: waiting[-1] + 1])
            intact = self._written_as_is(prefix, waiting)
            yield untrained(prefix, set(range(len(prefix.messages))) - intact)

    def _written_as_is(self, conversation: Conversation, replies: list[int]) -> set[int]:
        """The replies whose text and context are the same here as when each was the last message."""
        conversation, _ = self._hide_typed_tokens(conversation)
        messages = conversation.messages
        finder, _ = self._finder(conversation)
        whole = self._find(conversation, replies_only=True)
        ends = {index: end for index, _, end in reversed(whole.spans)}
        requests = exchange_starts(messages)
        verdicts: dict[tuple[object, ...], bool] = {}
        intact = set()
        for index in replies:
            message = messages[index]
            if index == len(messages) - 1:
                intact.add(index)
                continue
            # Turns of one kind are rewritten alike; one exact check a kind keeps the work linear.
            kind = (
                *(messages[index - 1].role, messages[index + 1].role, index >= requests[-1]),
                *(
                    bool(message.reasoning),
                    bool(message.tool_calls),
                    bool(message.content),
                    "</think>" in message.content,
                ),
                all(verdicts.values()),
            )
            if kind not in verdicts:
                then = finder.find(messages[: index + 1], conversation.tools)
                verdicts[kind] = then.text[: then.spans[-1][2]] == whole.text[: ends[index]]
            if verdicts[kind]:
                intact.add(index)
        return intact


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
