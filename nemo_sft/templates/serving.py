"""A reply as a served model meets it: after exactly its serving prompt, and through its stop token.

A template's render of a finished turn need not continue its own prompt. The prompt may open a reasoning block that the
finished turn lacks, for one. The reply is then put together from the prompt, the reasoning and the rendered answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message
from nemo_sft.templates.boundaries import after_header, squeezed
from nemo_sft.templates.cache import LearnedTemplate
from nemo_sft.templates.reasoning import Thought
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.traits import PrefixRenders

# The notes that no longer hold once a reply is written after its own prompt.
_MENDED = ("differs_from_serving", "doubled_reasoning")
_NOT_WHOLE = {"lost_reasoning", "lost_reply_text", "doubled_reasoning"}
# A turn whose context ends in this much of the prompt continues it, whatever became of earlier turns.
_ENDING = 48


@dataclass(slots=True)
class ReplyRender:
    """The render from which a reply's text was taken, and how far that text has moved since."""

    messages: Sequence[Message]
    message: int
    rendered: Rendered
    shift: int = 0


@dataclass(slots=True)
class ServedReply:
    """A text in which the serving prompt runs up to `start`, and the reply from there to `end`."""

    text: str
    start: int
    end: int
    notes: Sequence[str]
    source: ReplyRender


class ServingWriter:
    """Writes the replies of one conversation. It renders and searches each prefix at most once."""

    __slots__ = ("_finder", "_forms", "_found", "_replies_only", "_template", "_written", "messages", "renders")

    def __init__(self, template: LearnedTemplate, messages: Sequence[Message], tools: Any, replies_only: bool) -> None:
        self._template, self._finder, self._forms = template, template.finder, template.reasoning
        self.messages, self._replies_only = messages, replies_only
        self.renders = PrefixRenders(template.finder, messages, tools)
        self._found: dict[int, Rendered] = {}
        self._written: dict[int, ServedReply] = {}

    def find(self, length: int) -> Rendered:
        """The template's own render of the first `length` messages."""
        if (found := self._found.get(length)) is None:
            found = self._found[length] = self._template.find(self.renders, length, self._replies_only)
        return found

    def keeps_history(self, example: str, reply: int, before: int) -> bool:
        """Whether this reply's prompt has the replies `before` a message as `example`, the whole chat's, has them."""
        found = self.find(len(self.messages))
        history = found.text[: max((end for index, _, end in found.spans if index < before), default=0)]
        if self.renders.try_text(reply + 1) is None:
            return False
        return example.startswith(history) and (self.renders.prompt(reply) or "").startswith(history)

    def write(self, reply: int, within: int = 0) -> ServedReply:
        """The message with this index as it is served. `within` is the length of a searched prefix that holds it."""
        if (served := self._written.get(reply)) is None:
            unchanged = self._as_in_history(reply, within) if within > reply + 1 else None
            served = self._written[reply] = unchanged or self._write(reply)
        return served

    def _as_in_history(self, reply: int, within: int) -> ServedReply | None:
        """The reply with no search of its own prefix, if the template writes it alike as last turn and as history."""
        found, closing, message = self._found[within], self._finder.closing, self.messages[reply]
        if not closing.stop or closing.open_ended or (message.tool_calls and self._finder.missing_after_call):
            return None
        if found.notes and _notes_on(reply, found):
            return None
        start, end = found.span_of(reply)
        text, prompt = self.renders.try_text(reply + 1), self.renders.prompt(reply)
        if text != found.text[:end] + closing.trailer or not text.endswith(closing.stop, start, end):
            return None
        if prompt != text[:start] or not self._suits_prompt(message, prompt, text, start):
            return None
        return ServedReply(text, start, end, (), ReplyRender(self.messages[:within], reply, found))

    def _write(self, last: int) -> ServedReply:
        messages, found = self.messages[: last + 1], self.find(last + 1)
        start, end = found.span_of(last)
        context = found.text[:start]
        prompt = context if found.ends_as_served else self.renders.prompt(last)
        if prompt is None:  # A greeting has no prompt.
            prompt = context
        if start < len(prompt) < end and found.text.startswith(prompt):  # The reply opens with the prompt's last words.
            start, context = len(prompt), prompt
        # A template with no generation prompt leaves the header to the model.
        header = context[len(prompt) :] if context.startswith(prompt) else ""
        continues = bool(header) or prompt == context or _ending(prompt) == _ending(context)
        is_whole = not found.notes or _NOT_WHOLE.isdisjoint(_notes_on(last, found))
        if continues and is_whole and self._suits_prompt(messages[-1], prompt, found.text, start):
            return self._joined(prompt, "", ReplyRender(messages, last, found), start - len(header))
        thought, bare = self._forms.apart(messages[-1])
        if not header and (implied := self._finder.implied_header) and context.endswith(implied):
            header = implied
        # A turn that does not continue its prompt may be misshapen there, so it is written as a first reply.
        earlier = messages[:-1] if continues else _request(messages)
        renders = PrefixRenders(self._finder, [*earlier, bare], self.renders.tools)
        rendered = self._template.find(renders, len(earlier) + 1, self._replies_only)
        return self._with_reasoning(prompt, thought, ReplyRender(renders.messages, len(earlier), rendered), header)

    def _suits_prompt(self, reply: Message, prompt: str, text: str, start: int) -> bool:
        """Whether the turn at `start` closes the reasoning block that the prompt opens, and reasons only if it may."""
        forms = self._forms
        if forms.begun_in(prompt) is None:
            return not (forms.is_closed_off and forms.is_in(reply))
        (opening, closing), turn = forms.bare_tags, text[start:]
        return closing in turn and not turn.lstrip().startswith(opening)

    def _with_reasoning(self, prompt: str, thought: Thought, source: ReplyRender, header: str) -> ServedReply:
        """The prompt decides: it has opened a reasoning block, has closed one, or leaves both to the model."""
        finder, tags, text = self._finder, self._forms.tags, source.rendered.text
        opening, closing = self._forms.bare_tags
        reply = source.messages[-1]
        start, end = source.rendered.span_of(source.message)
        begun = self._forms.begun_in(prompt)
        opened, closed = begun is not None, bool(closing) and prompt.rstrip().endswith(closing)
        if not (opened or closed) and self._forms.is_closed_off and thought.text.strip():
            return self._joined(prompt, header, source, start, "lost_reasoning_thinking_off")
        inside = _past(opening, text, start)
        past_block = _past(closing, text, inside)
        answer = past_block if past_block > inside else start
        if closing and closing in reply.content and closing in text[start:end]:  # Flags kept its reasoning in place.
            return self._joined(prompt, "", source, inside if opened else start)
        unwritten = thought.text.removeprefix(begun or "")
        block = (unwritten.lstrip() if begun and prompt[-1].isspace() else unwritten) + (
            thought.closing or tags.closing
        )
        own_header = header if header == finder.implied_header else ""
        if opened:
            return self._joined(
                prompt, block + own_header, source, answer, *["empty_reasoning"] * (not thought.text.strip())
            )
        if closed:
            lost = ["lost_reasoning_thinking_off"] * bool(thought.text.strip())
            return self._joined(prompt, own_header, source, answer, *lost)
        if not thought.text.strip():
            return self._joined(prompt, header, source, start if inside > start else answer)
        # Whatever the template writes as a header stays ahead of the reasoning.
        first = start
        if answer == start and finder.opens_turn(text[start:end]):
            start = answer = after_header(finder.matcher, text, finder.header, start) or start
        elif answer == start and not reply.content[:1].isspace():
            start = answer = end - len(text[start:end].lstrip())
        notes = [] if self._forms.has_tags or thought.closing else ["think_tags_added"]
        return self._joined(prompt, header + text[first:start] + tags.opening + block, source, answer, *notes)

    def _joined(self, prompt: str, lead: str, source: ReplyRender, start: int, *more: str) -> ServedReply:
        """The prompt, the lead, and the source's render from `start`."""
        last, found = source.message, source.rendered
        own_start, end = found.span_of(last)
        stop = self._finder.missing_after_call if source.messages[-1].tool_calls else ""
        stop = "" if found.text.endswith(stop, 0, end) else stop
        notes = [*more]
        if found.notes:
            mended = (*_MENDED, "empty_reasoning") if lead or start > own_start else _MENDED
            # Reasoning that is still lost here stood where no reasoning can, as in the middle of the answer.
            left = (note for note in _notes_on(last, found) if note not in mended)
            notes[:0] = (note.replace("lost_reasoning", "lost_reply_text") for note in left)
        text = prompt + lead + found.text[start:end] + stop
        if shift := len(prompt) + len(lead) - start:
            source = ReplyRender(source.messages, last, found, shift)
        return ServedReply(text + found.text[end:], len(prompt), len(text), notes, source)


def _notes_on(message: int, found: Rendered) -> list[str]:
    return [note for index, note in found.notes if index == message]


def _ending(text: str) -> str:
    return squeezed(text[-8 * _ENDING :])[-_ENDING:]


def _past(tag: str, text: str, start: int) -> int:
    """The place after `tag` and the newlines that follow it, if it is what stands at `start`."""
    ahead = text[start : start + len(tag) + _ENDING]
    if not tag or not ahead.lstrip().startswith(tag):
        return start
    return start + len(ahead) - len(ahead.lstrip().removeprefix(tag).lstrip("\n"))


def _request(messages: Sequence[Message]) -> Sequence[Message]:
    """The system message and the last request; or all before the reply, if there is no request."""
    request = next((message for message in reversed(messages) if message.role == "user"), None)
    if request is None:
        return messages[:-1]
    return [messages[0], request] if messages[0].role in INSTRUCTING_ROLES else [request]
