"""What a chat template is given: which template a row takes, and its messages in the form that this one needs."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.marks import unused_mark
from nemo_sft.core.options import Options
from nemo_sft.encoding.control_tokens import (
    STAND_IN,
    TypedTokens,
    control_tokens,
    is_role_tag,
    split_stop,
    text_ends,
    user_tokens,
)
from nemo_sft.encoding.flagged_text import clipped
from nemo_sft.encoding.tagged_results import RESULT_TAG, without_result_tags
from nemo_sft.encoding.weights import is_lesson
from nemo_sft.templates.boundaries import ScaffoldMatcher
from nemo_sft.templates.dialect import probe_tools
from nemo_sft.templates.learned import LearnedTemplate, Workshop
from nemo_sft.templates.reasoning import switches_of
from nemo_sft.templates.rendering import ChatTemplate, Templates, choose_templates, variables_of
from nemo_sft.templates.search import Rendered
from nemo_sft.tokenization.interface import Vocabulary

_MOST_TEMPLATES = 64


class ChatInputs:
    def __init__(
        self, vocabulary: Vocabulary, templates: Templates, options: Options, date: datetime, paths: Counter[str]
    ) -> None:
        self._templates = templates
        self._tags_results = any(RESULT_TAG in source for source in templates.values())
        self._options = options
        # Rows that differ only in other variables share all that is learned. Finding turns reads the two tokens.
        self._names_read = {"bos_token", "eos_token"}.union(*map(variables_of, templates.values()))
        self._switch_names = {"enable_thinking", *(name for each in templates.values() for name in switches_of(each))}
        is_set = not self._switch_names.isdisjoint(options.chat_template_kwargs or ())
        self._may_switch = not is_set and not self._switch_names.isdisjoint(self._names_read)
        self._variables = {**vocabulary.template_variables, **(options.chat_template_kwargs or {})}
        self.control = control = control_tokens(vocabulary.added_tokens, templates.values())
        as_served = options.history_rule == "split"
        self._workshop = Workshop(ScaffoldMatcher(control), date, paths, fast=options.fast, as_served=as_served)
        self._text_ends = text_ends(vocabulary)
        self._token_ends = {token[-1] for token in control}
        self._eos = next((token for token in control if vocabulary.added_tokens[token].id == vocabulary.eos_id), "")
        written = [ChatTemplate(source, self._variables, date).own_text for source in templates.values()]
        written += [value for value in self._variables.values() if isinstance(value, str)]
        own = "\n".join(choose_templates(vocabulary.chat_template, None).values())
        escaped = set(control) - user_tokens(vocabulary, "\n".join(written), own)
        self._escaped = [token for token in control if token in escaped]
        self._added = vocabulary.added_tokens
        self._learned: dict[tuple[bool, str], LearnedTemplate] = {}

    @cached_property
    def typed(self) -> TypedTokens:
        nameable = self._nameable_tags if self._options.special_tokens_in_text is None else ()
        return TypedTokens(self._escaped, self._added, self._eos, nameable)

    @cached_property
    def _defaults(self) -> list[LearnedTemplate]:
        """Without tools and with, as far as the template can write such a conversation."""
        usable = []
        for tools in (None, probe_tools()):
            with suppress(RowError, OptionError):
                learned = self.template_for(Conversation(tools=tools))
                usable += [learned] * bool(learned.finder.closing)
        return usable

    @cached_property
    def _turn_tags(self) -> set[str]:
        """The tags that open or close a turn, whether or not the tokenizer has them as tokens."""
        tags = {self._eos} - {""}
        for learned in self._defaults[:1]:
            tags |= learned.finder.turn_tags(but=learned.reasoning.tags)
        for learned in self._defaults:
            tags.update(learned.finder.stop_tags(calls=bool(learned.finder.probe_tools)))
        return tags

    @cached_property
    def _nameable_tags(self) -> set[str]:
        """The tags of reasoning, calls and results, which a request may name to say how to reply."""
        source = "\n".join(self._templates.values())
        tags = {token for token in self._escaped if token in source and not self._added[token].special}
        for learned in self._defaults:
            finder = learned.finder
            call = finder.written(finder.probe_reply(text=False, calls=1)) if finder.probe_tools else ""
            tags.update(finder.matcher.control_tokens_in("".join([*learned.reasoning.tags, call])))
        return {tag for tag in tags - self._turn_tags if not is_role_tag(tag)}

    def is_templated(self, prompt: str) -> bool:
        """Whether a prompt that the row has worded itself is in a template's form already.

        A question may merely mention a token, as in "What do <s> and </s> do in HTML?".
        """
        if not (tags := self._templated.findall(prompt := prompt.strip())):
            return False
        headers = tuple(filter(None, (learned.finder.header.strip() for learned in self._defaults)))
        has_turns = len(tags) > 1 and not {self._eos, self._variables.get("bos_token")}.issuperset(tags)
        return has_turns or prompt.startswith(tags[0]) or prompt.endswith((tags[-1], *headers))

    @cached_property
    def _templated(self) -> re.Pattern[str]:
        tags = self._turn_tags | set(self._escaped) - self._nameable_tags
        return re.compile("|".join(map(re.escape, tags)) or "(?!)")

    def with_thinking(self, conversations: Sequence[Conversation]) -> Sequence[Conversation]:
        """With thinking on if the template has it off, some trained reply reasons, and nobody has said otherwise."""
        first = conversations[0]
        if not self._may_switch or not self._switch_names.isdisjoint(first.template_kwargs or ()):
            return conversations
        forms = self.template_for(first).reasoning
        replies = (m for each in conversations for m in each.messages if m.role == "assistant" and is_lesson(m))
        if not (forms.switch_that_is_off and any(map(forms.is_in, replies))):
            return conversations
        variables = {**(first.template_kwargs or {}), forms.switch_that_is_off: True}
        return [replace(each, template_kwargs=variables, thinking_on=True) for each in conversations]

    def require_closed_reasoning(self, conversation: Conversation) -> None:
        """A generation that was cut off would teach the model to stop in mid-thought."""
        for index, m in enumerate(conversation.messages):
            has_tags = m.role == "assistant" and ("<" in m.content or "[" in m.content[:2])
            if has_tags and is_lesson(m) and (fault := self.template_for(conversation).reasoning.fault_in(m)):
                raise RowError(f"message {index} {fault}", "unclosed_reasoning")

    def template_for(self, conversation: Conversation) -> LearnedTemplate:
        if own := conversation.template_kwargs:
            own = {name: value for name, value in own.items() if name in self._names_read}
        key = (bool(conversation.tools), json.dumps(own, default=repr) if own else "")
        if key not in self._learned:
            name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
            if name not in self._templates:
                raise OptionError(f"The tokenizer has no default chat template. Pass one of {list(self._templates)}.")
            if len(self._learned) >= _MOST_TEMPLATES:
                self._learned.clear()
            variables = {**self._variables, **(own or {})}
            self._learned[key] = LearnedTemplate(
                self._templates[name], variables, self._workshop, with_tools=key[0], is_rows_own=bool(own)
            )
        return self._learned[key]

    @property
    def fast_path_failed(self) -> bool:
        return self._workshop.checks.disagreed

    def find(self, conversation: Conversation, *, replies_only: bool) -> Rendered:
        return self.template_for(conversation).find(
            conversation.messages, conversation.tools, replies_only=replies_only
        )

    def taken_in(self, conversation: Conversation) -> Conversation:
        """A new row, in the form that its template needs."""
        self._workshop.memory.of_row.clear()
        return self.adapted(without_result_tags(conversation) if self._tags_results else conversation)

    def adapted(self, conversation: Conversation) -> Conversation:
        """With the template's roles, reasoning where it looks for it, and without the stop tokens that it writes."""
        for m in conversation.messages:
            if m.role == "developer" or (m.role == "assistant" and m.content and self._may_hold_tags(m.content)):
                learned = self.template_for(conversation)
                messages = [
                    self._adapt(each, learned) if each.role in ("assistant", "developer") else each
                    for each in conversation.messages
                ]
                return conversation if messages == conversation.messages else replace(conversation, messages=messages)
        return conversation

    def _may_hold_tags(self, reply: str) -> bool:
        trimmed = reply.strip()
        if trimmed[-1:] in self._token_ends or trimmed[:1] in ("<", "["):
            return True
        return "<" in reply and "</think>" in reply

    def _adapt(self, message: Message, learned: LearnedTemplate) -> Message:
        finder = learned.finder
        if message.role == "developer":
            return message if finder.has_developer_role else replace(message, role="system")
        content, stop = split_stop(message.content, [*finder.stop_tokens, self._eos, *self._text_ends])
        if stop:
            content += "" if finder.stop_tokens else self._eos if stop in self._text_ends else stop
            message = replace(message, content=content, flagged_spans=clipped(message.flagged_spans, len(content)))
        return learned.reasoning.settle(message, as_served=self._workshop.as_served)

    def hide_typed_tokens(self, conversation: Conversation) -> tuple[Conversation, str]:
        """With a stand-in for each typed token; and what those start with, or "" if there is none."""
        if self._options.special_tokens_in_text == "keep":
            return conversation, ""
        blanked, typed = self.typed.hide(conversation, "0" * len(STAND_IN))
        if not typed:
            return conversation, ""
        if self._options.special_tokens_in_text == "error":
            raise RowError(
                f"a message holds the control token {typed[0]!r}. Remove it, or pass "
                'special_tokens_in_text="escape" to keep it as text or "keep" to keep it as a token.',
                "control_token",
            )
        # Chosen from a render, since the template may join or rewrite fields into text that none of them holds.
        texts = [self.template_for(blanked).finder.render(blanked.messages, blanked.tools)]
        # A serving prompt may show what that render leaves out.
        texts += [text for message in blanked.messages for text in (message.content, message.reasoning) if text]
        prefix = unused_mark(STAND_IN, texts)
        return self.typed.hide(conversation, prefix)[0], prefix
