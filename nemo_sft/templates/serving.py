"""A conversation's last reply as a served model meets it: after exactly its prompt, through its stop token."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message
from nemo_sft.templates.boundaries import after_header, squeezed
from nemo_sft.templates.places import Source
from nemo_sft.templates.reasoning import ReasoningForms, Thought
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.turns import TurnFinder

Find = Callable[[Sequence[Message]], Rendered]
# What writing a reply after its own prompt mends.
_MENDED = ("differs_from_serving", "doubled_reasoning")
_NOT_WHOLE = {"lost_reasoning", "lost_reply_text", "doubled_reasoning"}
# A turn whose context ends in this much of the prompt continues it, whatever became of earlier turns.
_ENDING = 48


class Served(NamedTuple):
    text: str
    start: int
    end: int
    notes: Sequence[str]
    source: Source


class ServingWriter:
    """For the prefixes of one conversation, each of which it renders once."""

    def __init__(self, finder: TurnFinder, forms: ReasoningForms, find: Find, tools: Any) -> None:
        self._finder, self._forms, self._find, self._tools = finder, forms, find, tools
        self._found: dict[int, Rendered] = {}
        self._written: dict[int, Served] = {}
        # Later callers bring copies with other flags, and a finder recognises only the very same messages.
        self._messages: list[Message] = []

    def find(self, messages: Sequence[Message]) -> Rendered:
        """The template's own render."""
        if len(messages) not in self._found:
            self._found[len(messages)] = self._find(self._first_seen(messages))
        return self._found[len(messages)]

    def prompt(self, history: Sequence[Message]) -> str | None:
        return self._finder.try_render(self._first_seen(history), self._tools, prompt=True)

    def keeps_history(self, messages: Sequence[Message], example: str, reply: int, before: int) -> bool:
        """Whether this reply's prompt has the replies `before` a message as the example of all `messages` has them."""
        found = self.find(messages)
        history = found.text[: max((end for index, _, end in found.spans if index < before), default=0)]
        renders = self._finder.try_render(self._first_seen(messages[: reply + 1]), self._tools) is not None
        return renders and all(text.startswith(history) for text in (example, self.prompt(messages[:reply]) or ""))

    def _first_seen(self, messages: Sequence[Message]) -> Sequence[Message]:
        self._messages += messages[len(self._messages) :]
        return self._messages[: len(messages)]

    def write(self, messages: Sequence[Message]) -> Served:
        if len(messages) not in self._written:
            self._written[len(messages)] = self._write(messages, self.find(messages))
        return self._written[len(messages)]

    def _write(self, messages: Sequence[Message], found: Rendered) -> Served:
        last = len(messages) - 1
        start, end = found.span_of(last)
        context = found.text[:start]
        prompt = context if found.ends_as_served else self.prompt(messages[:-1])
        if prompt is None:  # A greeting has no prompt.
            prompt = context
        if start < len(prompt) < end and found.text.startswith(prompt):  # The reply opens with the prompt's last words.
            start, context = len(prompt), prompt
        # A template with no generation prompt leaves the header to the model.
        header = context[len(prompt) :] if context.startswith(prompt) else ""
        continues = bool(header) or prompt == context or _ending(prompt) == _ending(context)
        is_whole = _NOT_WHOLE.isdisjoint(_notes_on(last, found))
        if self._forms.is_closed_off and self._forms.begun_in(prompt) is None and self._forms.is_in(messages[-1]):
            is_whole = False
        if continues and is_whole and self._closes_block(prompt, found.text[start:]):
            return self._joined(prompt, "", Source(messages, last, found), start - len(header))
        thought, bare = self._forms.apart(messages[-1])
        if not header and (implied := self._finder.implied_header) and context.endswith(implied):
            header = implied
        # A turn that does not continue its prompt may be misshapen there, so it is written as a first reply.
        earlier = messages[:-1] if continues else _request(messages)
        source = Source([*earlier, bare], len(earlier), self._find([*earlier, bare]))
        return self._with_reasoning(prompt, thought, source, header)

    def _closes_block(self, prompt: str, turn: str) -> bool:
        """False if the prompt opens a reasoning block, and the turn leaves it open or opens another."""
        opening, closing = map(str.strip, self._forms.tags)
        if self._forms.begun_in(prompt) is None:
            return True
        return closing in turn and not turn.lstrip().startswith(opening)

    def _with_reasoning(self, prompt: str, thought: Thought, source: Source, header: str) -> Served:
        """The prompt decides: it has opened a reasoning block, has closed one, or leaves both to the model."""
        finder, tags, text = self._finder, self._forms.tags, source.rendered.text
        opening, closing = map(str.strip, tags)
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

    def _joined(self, prompt: str, lead: str, source: Source, start: int, *more: str) -> Served:
        """The prompt, the lead, and the source's render from `start`."""
        last, found = source.message, source.rendered
        own_start, end = found.span_of(last)
        stop = self._finder.missing_after_call if source.messages[-1].tool_calls else ""
        stop = "" if found.text.endswith(stop, 0, end) else stop
        mended = (*_MENDED, "empty_reasoning") if lead or start > own_start else _MENDED
        # Reasoning that is still lost here stood where no reasoning can, as in the middle of the answer.
        notes = [
            note.replace("lost_reasoning", "lost_reply_text") for note in _notes_on(last, found) if note not in mended
        ]
        text = prompt + lead + found.text[start:end] + stop
        shift = len(prompt) + len(lead) - start
        return Served(text + found.text[end:], len(prompt), len(text), [*notes, *more], source._replace(shift=shift))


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
