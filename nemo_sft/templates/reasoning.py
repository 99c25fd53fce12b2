"""Where a template takes a reply's reasoning from, and the tags in which its model writes it."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from nemo_sft.core.conversation import FlaggedSpan, Message
from nemo_sft.core.errors import RowError
from nemo_sft.templates.boundaries import squeezed
from nemo_sft.templates.rendering import variables_of
from nemo_sft.templates.search import TurnFinder

# Reasoning that a reply carries inline, as reasoning models write it. Some leave the opening tag to the prompt.
INLINE_REASONING = re.compile(r"\A\s*(<think>)(?:.*?(</think>))?|\A.*?(?:\n(</think>)|(</think>)\n)", re.DOTALL)
_NAMES_REASONING = re.compile("think|thought|reason|analy|scratch", re.IGNORECASE)


def switches_of(source: str) -> list[str]:
    """The template's variables that may say whether the model thinks."""
    return sorted(name for name in variables_of(source) if "think" in name.lower())


class ReasoningTags(NamedTuple):
    """The tags around a reasoning block, each with the whitespace that goes with it."""

    opening: str
    closing: str


_USUAL = ReasoningTags("<think>\n", "\n</think>\n\n")


class Thought(NamedTuple):
    text: str
    # What the row itself has between its reasoning and its answer, if the model writes that too.
    closing: str | None = None


class ReasoningForms:
    """How one template writes reasoning. A row may give it in a field, or inline, as in `<think>why</think>answer`."""

    def __init__(self, finder: TurnFinder) -> None:
        self._finder = finder
        self._thought = f"{finder.probe_word}3"
        self._wants_field: dict[bool, bool] = {}

    @cached_property
    def tags(self) -> ReasoningTags:
        return self._own_tags or _USUAL

    @cached_property
    def bare_tags(self) -> tuple[str, str]:
        """`tags` without their whitespace."""
        return self.tags.opening.strip(), self.tags.closing.strip()

    @property
    def has_tags(self) -> bool:
        """Whether the template knows of reasoning at all."""
        return self._own_tags is not None or "think>" in self._finder.template.source

    @cached_property
    def _own_tags(self) -> ReasoningTags | None:
        """The template's own tags, which it may show only with thinking on, or only with thinking off."""
        switched = (self._finder.with_variables({name: on}) for name in self._switches for on in (True, False))
        finders = chain([self._finder], switched)
        return next(filter(None, (_written_tags(each) or _prompted_tags(each) for each in finders)), None)

    @cached_property
    def _switches(self) -> dict[str, bool]:
        """The variables that change the first prompt as a switch would, each with whether it is off now."""
        finder = self._finder

        def prompt(**variables: bool) -> str | None:
            template = finder.template.with_variables(variables)
            with suppress(RowError):
                return template.render(
                    finder.dialect.express(finder.probe_messages(1)), finder.probe_tools, prompt=True
                )
            return None

        tried = {
            name: (prompt(**{name: False}), prompt(**{name: True})) for name in switches_of(finder.template.source)
        }
        return {name: off == prompt() for name, (off, on) in tried.items() if off and on and off != on}

    @cached_property
    def switch_that_is_off(self) -> str | None:
        return next((name for name, is_off in self._switches.items() if is_off), None)

    @cached_property
    def is_closed_off(self) -> bool:
        """Whether a request's prompt closes the reasoning block. The model then never reasons, even after results."""
        closing = self.bare_tags[1]
        return bool(closing) and self._finder.header.rstrip().endswith(closing)

    def is_in(self, reply: Message) -> bool:
        if reply.reasoning and not reply.reasoning.isspace():
            return True
        taken = self._take_inline(replace(reply, flagged_spans=()) if reply.flagged_spans else reply)
        return bool(taken and taken[0].text.strip())

    def fault_in(self, reply: Message) -> str | None:
        """What is wrong with a reply whose reasoning tags do not pair up, and the remedy."""
        said = reply.content.strip()
        if not (said.startswith(("<think>", self.bare_tags[0])) or said.endswith("</think>")):
            return None
        for opening, closing in (("<think>", "</think>"), self.bare_tags):
            if opening and closing and said.startswith(opening) and closing not in said:
                return f"opens its reasoning with {opening} and never closes it, as if it was cut off. Complete it."
        if said.endswith("</think>") and "<think>" not in said and not (reply.tool_calls or reply.reasoning):
            return (
                "ends in a </think> that nothing opened, so all of it would be reasoning with no answer. Remove the "
                "tag, or add the answer."
            )
        return None

    def begun_in(self, prompt: str) -> str | None:
        """What the prompt has written of a reasoning block that it leaves open; None if it leaves none open."""
        opening = self.bare_tags[0]
        if opening and prompt.rstrip().endswith(opening):
            return ""
        begun = self._begun_in_header
        return begun if begun is not None and prompt.endswith(self._finder.header) else None

    @cached_property
    def _begun_in_header(self) -> str | None:
        opening, closing = self.bare_tags
        _, opened, begun = self._finder.header.rpartition(opening or "\0")
        return begun.strip() if opened and closing not in begun else None

    def settle(self, reply: Message, *, as_served: bool) -> Message:
        """The reply with its reasoning in one place: the field, unless the template takes inline tags as well."""
        has_calls, (answer, tag, rest) = bool(reply.tool_calls), reply.content.partition("</think>")
        if reply.reasoning and tag and not (rest.strip() or reply.flagged_spans or has_calls or "<think>" in answer):
            # Its generator closed the block once more. A template would take all before that for reasoning.
            return replace(reply, content=answer.rstrip())
        may_stay = not (self._wants_field.get(has_calls, True) or as_served or reply.reasoning is not None)
        if may_stay or (taken := self._take_inline(reply)) is None:
            return reply
        inline, bare = taken
        if has_calls not in self._wants_field:
            doubles = as_served and self._doubles_in_history(has_calls)
            self._wants_field[has_calls] = doubles or self._takes_only_field(has_calls)
        foreign = as_served and inline.closing is None
        field = (reply.reasoning or "").strip()
        repeated = field == inline.text.strip()
        if self._wants_field[has_calls] or foreign or (field and not repeated):
            thoughts = [inline.text] if repeated else [reply.reasoning, inline.text]
            return replace(bare, reasoning="\n\n".join(each for each in thoughts if each and each.strip()) or None)
        return replace(reply, reasoning=None) if repeated else reply

    def apart(self, reply: Message) -> tuple[Thought, Message]:
        """A settled reply's reasoning, and the reply without it."""
        if not reply.flagged_spans and (taken := self._take_inline(reply)):
            return taken
        return Thought((reply.reasoning or "").strip("\n")), replace(reply, reasoning=None)

    def _take_inline(self, reply: Message) -> tuple[Thought, Message] | None:
        """Inline reasoning and the reply without it. None if there is none, or it has flags, which no field holds."""
        content, opening, closing = reply.content, *self.bare_tags
        if not (opening and closing and content.lstrip().startswith(opening) and closing in content):
            opening, closing = "<think>", "</think>"
            if not ((match := INLINE_REASONING.match(content)) and closing in match[0]):
                return None
        thought, _, rest = content.partition(closing)
        answer = rest.lstrip("\n") if rest.startswith("\n") else rest.lstrip(" ")
        removed = len(content) - len(answer)
        if any(start < removed for start, _, _ in reply.flagged_spans):
            return None
        spans = [FlaggedSpan(start - removed, end - removed, train) for start, end, train in reply.flagged_spans]
        text = thought.lstrip().removeprefix(opening).strip("\n")
        own = content[len(thought.rstrip("\n")) : removed] if closing == self.bare_tags[1] else None
        return Thought(text, own), replace(reply, content=answer, reasoning=None, flagged_spans=spans)

    def _doubles_in_history(self, has_calls: bool) -> bool:
        """Whether some prompt has a block of the template's own beside an earlier reply's inline one."""
        finder, closing = self._finder, "</think>"
        reply = finder.probe_reply(text=not has_calls, calls=has_calls)
        inline = replace(reply, content=self._thought.join(_USUAL) + reply.content)
        result = [Message("tool", f"{finder.probe_word}6")] * has_calls
        request = [Message("assistant", f"{finder.probe_word}7")] * has_calls + [
            Message("user", f"{finder.probe_word}8")
        ]
        for later in filter(None, (result, result + request)):
            prompt = finder.try_render([*finder.probe_messages(1), inline, *later], finder.probe_tools, prompt=True)
            turn = (prompt or "").partition(f"{finder.probe_word}1")[2].partition(later[0].content)[0]
            if self._thought in turn and max(turn.count(closing), turn.count("<think>")) > 1:
                return True
        return False

    def _takes_only_field(self, has_calls: bool) -> bool:
        finder = self._finder
        reply = finder.probe_reply(text=not has_calls, calls=has_calls)
        forms = (
            replace(reply, reasoning=self._thought),
            replace(reply, content=self._thought.join(_USUAL) + reply.content),
        )
        field, inline = (finder.try_render([*finder.probe_messages(1), each], finder.probe_tools) for each in forms)
        return self._thought in (field or "") and squeezed(field or "") != squeezed(inline or "")


def _written_tags(finder: TurnFinder) -> ReasoningTags | None:
    """The tags that the template puts around the reasoning field. Some templates write that only beside a call."""
    thought = f"{finder.probe_word}3"
    for reply in (finder.probe_reply(), finder.probe_reply(text=False, calls=1)):
        thinking = replace(reply, reasoning=thought)
        opening, shown, after = finder.written(thinking).partition(thought)
        if not shown:
            continue
        if not opening.strip():  # The prompt has it.
            context = finder.render([*finder.probe_messages(1), thinking], finder.probe_tools)
            context = context.partition(thought)[0]
            opening = context[context.rfind(finder.matcher.last_tag(context, anywhere=True)) :]
            if finder.opens_turn(opening) or not finder.header.strip():  # Nothing but the header opens it.
                opening = ""
        answer = finder.written(reply)
        closing = after.removesuffix(answer)
        if closing == after or not closing.strip():  # The answer has an empty block of its own.
            tag = finder.matcher.leading_tag(after)
            closing = after[: len(after) - len(after[len(tag) :].lstrip())]
        return ReasoningTags(opening, closing)
    return None


def _prompted_tags(finder: TurnFinder) -> ReasoningTags | None:
    """The tags of a block that the generation prompt opens, or closes empty, and that a finished turn lacks."""
    added, matcher = finder.prompt_only.lstrip(), finder.matcher
    tag = matcher.leading_tag(added)
    before, last, after = added.rpartition(matcher.last_tag(added) or "\0")
    if not tag or not _NAMES_REASONING.search(before or added):
        return None
    if before and len(before.removeprefix(tag).split()) <= 1 and not matcher.leading_tag(before.removeprefix(tag)):
        return ReasoningTags(before, "\n" * before.endswith("\n") + last + after)
    variants = [f"{tag[:at]}/{tag[at:]}" for at in range(1, len(tag))]
    variants += [tag.replace(word, "end") for word in ("begin", "start") if word in tag]
    known = (each for each in variants if each in finder.template.source or matcher.control_tokens_in(each) == [each])
    closing = next(known, variants[0])
    return (
        ReasoningTags(f"{tag}\n", f"\n{closing}\n\n") if added.startswith(f"{tag}\n") else ReasoningTags(tag, closing)
    )
