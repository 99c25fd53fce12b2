"""What a chat template is given: a row's messages, in the form that the row's template needs."""

import re
from collections import defaultdict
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
from nemo_sft.encoding.weights import clipped, is_trained
from nemo_sft.formats.tools import split_tagged
from nemo_sft.images.marks import PARTS_PRELUDE, PARTS_VARIABLE, with_image_parts
from nemo_sft.templates.boundaries import TagMatcher
from nemo_sft.templates.cache import LearnedTemplate, TemplateCache
from nemo_sft.templates.reasoning import switches_of
from nemo_sft.templates.rendering import ChatTemplate, Templates, choose_templates
from nemo_sft.templates.traits import probe_tools
from nemo_sft.tokenization.interface import Tokenizer

_RESULT_TAG = "<tool_response>"


class ChatInputs:
    """Adapts rows to their template: its roles, its place for reasoning, its thinking switch, its control tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Templates,
        options: Options,
        date: datetime,
        paths: defaultdict[str, int],
    ) -> None:
        vocabulary, self._image_tokens = tokenizer.vocabulary, list(tokenizer.images.tokens if tokenizer.images else ())
        self._templates = templates
        self._tags_results = any(_RESULT_TAG in source for source in templates.values())
        self._options = options
        variables = {**vocabulary.template_variables, **(options.chat_template_kwargs or {})}
        self.control = control = control_tokens(vocabulary.added_tokens, templates.values())
        as_served = options.history_rule == "split"
        if tokenizer.images:
            templates = {name: PARTS_PRELUDE + source for name, source in templates.items()}
            variables[PARTS_VARIABLE] = with_image_parts
        self.cache = TemplateCache(
            templates, variables, TagMatcher(control), date, paths, fast=options.fast, as_served=as_served
        )
        self._switch_names = {"enable_thinking", *(name for each in templates.values() for name in switches_of(each))}
        is_set = not self._switch_names.isdisjoint(options.chat_template_kwargs or ())
        self._may_switch = not is_set and not self._switch_names.isdisjoint(self.cache.names_read)
        self._text_ends = text_ends(vocabulary)
        self._token_ends = {token[-1] for token in control}
        self._eos = next((token for token in control if vocabulary.added_tokens[token].id == vocabulary.eos_id), "")
        self._bos = variables.get("bos_token")
        written = [ChatTemplate(source, variables, date).own_text for source in templates.values()]
        written += [value for value in variables.values() if isinstance(value, str)]
        own = "\n".join(choose_templates(vocabulary.chat_template, None).values())
        escaped = set(control) - user_tokens(vocabulary, "\n".join(written), own)
        self._escaped = [token for token in control if token in escaped]
        self._added = vocabulary.added_tokens

    @cached_property
    def typed(self) -> TypedTokens:
        nameable = self._nameable_tags if self._options.special_tokens_in_text is None else ()
        escaped = () if self._options.special_tokens_in_text == "keep" else self._escaped
        # A slot that no image fills would stop the model, so an image's token is text whatever the option says.
        tokens = dict.fromkeys([*escaped, *self._image_tokens])
        return TypedTokens(tokens, self._added, self._eos, set(nameable).difference(self._image_tokens))

    @cached_property
    def _defaults(self) -> list[LearnedTemplate]:
        """The template for conversations without tools and that for those with, as far as each can write one."""
        usable = []
        for tools in (None, probe_tools()):
            with suppress(RowError, OptionError):
                learned = self.cache.template_for(Conversation(tools=tools))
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
        has_turns = len(tags) > 1 and not {self._eos, self._bos}.issuperset(tags)
        return has_turns or prompt.startswith(tags[0]) or prompt.endswith((tags[-1], *headers))

    @cached_property
    def _templated(self) -> re.Pattern[str]:
        tags = self._turn_tags | set(self._escaped) - self._nameable_tags
        return re.compile("|".join(map(re.escape, tags)) or "(?!)")

    def with_thinking(self, conversations: Sequence[Conversation]) -> Sequence[Conversation]:
        """Switch thinking on if the template has it off, a trained reply reasons, and nobody has set the switch."""
        first = conversations[0]
        if not self._may_switch or not self._switch_names.isdisjoint(first.template_kwargs or ()):
            return conversations
        forms = self.cache.template_for(first).reasoning
        if not forms.switch_that_is_off:
            return conversations
        replies = (m for each in conversations for m in each.messages if m.role == "assistant" and is_trained(m))
        if not any(map(forms.is_in, replies)):
            return conversations
        variables = {**(first.template_kwargs or {}), forms.switch_that_is_off: True}
        return [replace(each, template_kwargs=variables, thinking_on=True) for each in conversations]

    def require_closed_reasoning(self, conversation: Conversation) -> None:
        """Raise for a reply that was cut off in its reasoning. It would teach the model to stop in mid-thought."""
        forms = None
        for index, m in enumerate(conversation.messages):
            if m.role == "assistant" and ("<" in m.content or "[" in m.content[:2]) and is_trained(m):
                forms = forms or self.cache.template_for(conversation).reasoning
                if fault := forms.fault_in(m):
                    raise RowError(f"message {index} {fault}", "unclosed_reasoning")

    def taken_in(self, conversation: Conversation) -> Conversation:
        """A new row, in the form that its template needs."""
        self.cache.start_row()
        return self.adapted(_without_result_tags(conversation) if self._tags_results else conversation)

    def adapted(self, conversation: Conversation) -> Conversation:
        """Use the template's roles and its place for reasoning, and remove stop tokens that it will write itself."""
        for m in conversation.messages:
            if m.role == "developer" or (m.role == "assistant" and m.content and self._may_hold_tags(m.content)):
                learned = self.cache.template_for(conversation)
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
        return learned.reasoning.settle(message, as_served=self.cache.as_served)

    def hide_typed_tokens(self, conversation: Conversation) -> tuple[Conversation, str]:
        """The conversation with a stand-in for each typed control token; and the stand-ins' prefix, or "" if none."""
        keeps_all = self._options.special_tokens_in_text == "keep" and not self._image_tokens
        if keeps_all or not self.typed.may_be_in(conversation):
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
        texts = [self.cache.template_for(blanked).finder.render(blanked.messages, blanked.tools)]
        # A serving prompt may show what that render leaves out.
        texts += [text for message in blanked.messages for text in (message.content, message.reasoning) if text]
        prefix = unused_mark(STAND_IN, texts)
        return self.typed.hide(conversation, prefix)[0], prefix


def _without_result_tags(conversation: Conversation) -> Conversation:
    """For a template that writes Hermes's result tags itself: each result that the data wraps in them, unwrapped."""
    for message in conversation.messages:
        # One character is found much more quickly than several.
        if "<" in message.content and _RESULT_TAG in message.content:
            return _unwrapped(conversation)
    return conversation


def _unwrapped(conversation: Conversation) -> Conversation:
    """Each tagged result becomes a tool message, also where the data gives it to the user."""
    messages: list[Message] = []
    for message in conversation.messages:
        follows_call = bool(messages) and (bool(messages[-1].tool_calls) or "<tool_call>" in messages[-1].content)
        results, rest = split_tagged("tool_response", message.content)
        may_hold_results = message.role == "tool" or (message.role == "user" and follows_call)
        if may_hold_results and results and not rest and not message.flagged_spans:
            messages += [replace(message, role="tool", content=result.strip("\n")) for result in results]
        else:
            messages.append(message)
    return replace(conversation, messages=messages)
