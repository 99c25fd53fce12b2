"""The search: which characters of a rendered conversation each message wrote, found from the unmodified template.

Anchors show where each message's own text stands. A reply's span reaches back from there to the end of its serving
prompt, and on through its stop token:

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\n[Hello<|im_end|>]\\n
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.templates.anchors import Anchor, marked_render
from nemo_sft.templates.boundaries import after_header, after_last_header, differ_beyond_spacing, reply_start
from nemo_sft.templates.omissions import Note, omitted_fields, shortened_replies
from nemo_sft.templates.traits import PrefixRenders, TemplateTraits

_MESSAGE_OF = attrgetter("field.message")
# Probes of a later turn see only its neighbourhood, which keeps the work linear in a conversation's length.
_WHOLE_PREFIX = 12
# A turn's context is compared whole with its serving prompt for longer; and then for one turn of each kind.
WHOLE_PROMPT = 48


@dataclass(slots=True)
class Rendered:
    """A conversation's text, and who wrote which part of it."""

    text: str
    # (message, start, end), in text order. An assistant's span runs from its generation prompt through its stop token.
    spans: Sequence[tuple[int, int, int]]
    # What the template left out, added, or wrote otherwise than it serves it.
    notes: Sequence[Note] = ()
    # The length of a stop token appended because the template leaves it to the next turn.
    appended: int = 0
    # Whether the last message is a reply, and all before it is its serving prompt to the character.
    ends_as_served: bool = False

    @property
    def own_text(self) -> str:
        return self.text[: len(self.text) - self.appended]

    def span_of(self, message: int) -> tuple[int, int]:
        own = [span for span in self.spans if span[0] == message]
        return own[0][1], own[-1][2]


class TurnFinder(TemplateTraits):
    """Searches conversations for their turns, and probe conversations for the tags with which replies stop."""

    def find(self, renders: PrefixRenders, length: int, replies_only: bool = False) -> Rendered:
        """The render of the first `length` messages, with the span of each, or with `replies_only` of each reply."""
        found, messages = _Search(self, renders, length).run(), renders.messages[:length]
        replies = [span for span in found.spans if messages[span[0]].role == "assistant"]
        ends = {index: end for index, _, end in reversed(replies)}
        restopped = [
            (index, "differs_from_serving")
            for index, end in ends.items()
            if self.stops_otherwise(messages, index, found.text, end)
        ]
        return replace(found, spans=replies if replies_only else found.spans, notes=[*found.notes, *restopped])

    def stops_otherwise(self, messages: Sequence[Message], index: int, text: str, end: int) -> bool:
        """Whether the reply that ends at `end` lacks the tag with which a served model would stop."""
        if text.endswith(self.serving_stop(messages[index]), 0, end):
            return False
        return index < len(messages) - 1 or bool(messages[index].tool_calls and self.missing_after_call)

    def with_variables(self, variables: Mapping[str, Any]) -> "TurnFinder":
        return TurnFinder(self.template.with_variables(variables), self.matcher, with_tools=bool(self.probe_tools))

    def probe_reply(self, *, text: bool = True, calls: int = 0) -> Message:
        made = [ToolCall("lookup", {"word": f"{self.probe_word}{number + 5}"}) for number in range(calls)]
        return Message("assistant", f"{self.probe_word}2" * text, tool_calls=made)

    def written(self, reply: Message, *later: Message) -> str:
        """What a model writes for this reply to a first request; "" if the template cannot show it."""
        messages = [*self.probe_messages(1), reply, *later]
        try:
            found = _Search(self, PrefixRenders(self, messages, self.probe_tools), len(messages)).run()
        except RowError:
            return ""
        _, start, end = next(span for span in found.spans if span[0] == 1)
        return found.text[start:end]

    def serving_stop(self, reply: Message) -> str:
        """The tag that ends such a reply when it is the last turn, if one does."""
        if not reply.tool_calls:
            return self._stop_after_text
        return self._stop_after_text_and_call if reply.content.strip() else self._stop_after_call

    def stop_tags(self, *, calls: bool) -> list[str]:
        """The tags that end a reply as the last turn, and in history. One that also ends reasoning is no stop."""
        reply = self.probe_reply(text=not calls, calls=calls)
        following = Message("tool" if calls else "user", f"{self.probe_word}3")
        in_history = self.written(reply, following, Message("assistant", f"{self.probe_word}4"))
        tags = [
            self.serving_stop(reply),
            "" if calls and self.missing_after_call else self.matcher.last_tag(in_history),
        ]
        plain, reasoned = self.written(reply), self.written(replace(reply, reasoning=f"{self.probe_word}3"))
        return [tag for tag in tags if tag and reasoned.count(tag) <= plain.count(tag)]

    @cached_property
    def missing_after_call(self) -> str:
        """What ends a turn of calls, where the template writes it only after several, or only before their results."""
        one, two = (self.written(self.probe_reply(text=False, calls=calls)) for calls in (1, 2))
        tag = self.matcher.last_tag(one)
        if tag:
            return two.rpartition(tag)[2] if two.count(tag) > one.count(tag) else ""
        answered = self.written(self.probe_reply(text=False, calls=1), Message("tool", f"{self.probe_word}3"))
        return self.matcher.leading_tag(answered[len(one) :]) if one and answered.startswith(one) else ""

    @cached_property
    def _stop_after_text(self) -> str:
        return self.matcher.last_tag(self.written(self.probe_reply()))

    @cached_property
    def _stop_after_call(self) -> str:
        return self.matcher.last_tag(self.missing_after_call or self.written(self.probe_reply(text=False, calls=1)))

    @cached_property
    def _stop_after_text_and_call(self) -> str:
        return self.matcher.last_tag(self.missing_after_call or self.written(self.probe_reply(calls=1)))


class PromptChecks:
    """Which serving prompt each reply is held against, and whether the text before the reply differs from it."""

    def __init__(self, messages: Sequence[Message], text: str, renders: PrefixRenders) -> None:
        self._messages, self._text, self._renders = messages, text, renders
        self._context_differs: dict[tuple[object, ...], bool] = {}

    def history(self, index: int) -> Sequence[int]:
        """The messages whose prompt this reply is held against."""
        return range(index) if index <= WHOLE_PROMPT or index == len(self._messages) - 1 else self.nearby(index)

    def nearby(self, index: int) -> Sequence[int]:
        """The messages before `index`, or the few that decide how it is written."""
        if index <= _WHOLE_PREFIX:
            return range(index)
        user = self._last_user[index - 1]
        recent = self._recent_reply(index)
        head = [0] if user and self._messages[0].role in INSTRUCTING_ROLES else []
        return [*head, user, *range(max(recent, user + 1), index)]

    def differs(self, whole_prompt: str | None, start: int) -> bool:
        return whole_prompt is not None and differ_beyond_spacing(whole_prompt, self._text[:start])

    def differs_nearby(self, index: int, ending: str | None, origin: int, start: int) -> bool:
        """As `differs`, for a prompt of the nearby messages, whose `ending` stands for the text from `origin` on."""
        if ending is not None and differ_beyond_spacing(ending, self._text[origin:start]):
            return True
        recent = self._messages[self._recent_reply(index)]
        in_last_exchange = self._last_user[index] == self._last_user[-1]
        kind = (self._messages[index - 1].role, in_last_exchange, *recent.shape)
        if kind not in self._context_differs:
            self._context_differs[kind] = self.differs(self._renders.prompt(index), start)
        return self._context_differs[kind]

    @cached_property
    def _last_user(self) -> list[int]:
        found = [0] * len(self._messages)
        for index, message in enumerate(self._messages):
            found[index] = index if message.role == "user" else found[index - 1]
        return found

    def _recent_reply(self, index: int) -> int:
        """The last reply before `index` in its exchange; failing that, the request."""
        recent = index - 1
        while recent > self._last_user[index - 1] and self._messages[recent].role != "assistant":
            recent -= 1
        return recent


def _unclear(index: int, what: str) -> RowError:
    return RowError(
        f"cannot tell which text the assistant wrote in message {index}: {what}. Pass another chat_template.",
        "unclear_mask",
    )


class _Search:
    """One pass from the anchors of a render to each message's span, and to whether each reply follows its prompt."""

    def __init__(self, traits: TemplateTraits, renders: PrefixRenders, length: int) -> None:
        self._traits, self._renders = traits, renders
        self._messages, self._tools = messages, tools = renders.messages[:length], renders.tools
        render = marked_render(traits, messages, tools, renders.text(length))
        self._text, self._marked, self._anchors, _ = render
        self._spans: list[tuple[int, int, int]] = []
        self._notes, self._forgotten = omitted_fields(render, traits, tools)
        if tools and not traits.shows_tools:
            self._notes.append((None, "lost_tool_definitions"))
        self._appended = ""
        self._ends_as_served = False
        self._checks = PromptChecks(self._messages, self._text, renders)

    def run(self) -> Rendered:
        runs = self._runs()
        limits = [len(self._text)] * (len(runs) + 1)
        for at in range(len(runs) - 1, -1, -1):
            limits[at] = runs[at][1][0].position if runs[at][1] else limits[at + 1]
        previous: Anchor | None = None
        latest = -1
        displaced = False
        for at, (index, anchors) in enumerate(runs):
            follows_displaced, displaced = displaced, index < latest
            is_reply = self._messages[index].role == "assistant"
            # Some templates print a reply's text after its tool results. That text is called displaced.
            if not is_reply or (displaced and anchors):
                start, end = anchors[0].position, anchors[-1].position
                end += self._traits.closing.plain_end(self._text[end : limits[at + 1]]) or 0
                self._notes += [(index, "differs_from_serving")] * is_reply
            else:
                continues = follows_displaced and self._messages[runs[at - 1][0]].role == "assistant"
                start = self._start(index, previous, limits[at], continues)
                end = self._end(index, anchors[-1] if anchors else None, previous, start, limits[at + 1])
                self._note_added_block(index, anchors, previous, start, min(end, limits[at]))
            self._spans.append((index, start, end))
            previous = anchors[-1] if anchors else previous
            latest = max(latest, index)
        notes = self._notes + shortened_replies(self._messages, self._text, self._spans, self._notes, self._traits)
        text, appended = self._text + self._appended, len(self._appended)
        return Rendered(text, self._spans, notes, appended, self._ends_as_served)

    def _runs(self) -> list[tuple[int, list[Anchor]]]:
        """Neighbouring anchors of one message; an empty reply that could take no mark gets a run with none."""
        anchored = self._forgotten.union(map(_MESSAGE_OF, self._anchors))
        empty = [i for i, message in enumerate(self._messages) if message.role == "assistant" and i not in anchored]
        empty.reverse()
        runs: list[tuple[int, list[Anchor]]] = []
        for index, anchors in groupby(self._anchors, _MESSAGE_OF):
            while empty and empty[-1] < index:
                runs.append((empty.pop(), []))
            runs.append((index, list(anchors)))
        return runs + [(index, []) for index in reversed(empty)]

    def _note_added_block(self, index: int, own: list[Anchor], previous: Anchor | None, start: int, end: int) -> None:
        """Note a reasoning block that the template adds between `start` and the reply's own text at `end`."""
        if "</think>" not in self._messages[index].content:
            if start < end and self._traits.reasoning_end in self._text[start:end]:
                self._notes.append((index, "empty_reasoning"))
        elif own and own[0].field.kind == "reasoning" and own[0].field.part:
            opened = self._text[max(previous.position if previous else 0, self._past_quoted_tags(index, start)) : end]
            if opened.count("<think>") > 1 or ("</think>" in opened and self._traits.reasoning_end in opened):
                self._notes.append((index, "doubled_reasoning"))

    def _past_quoted_tags(self, index: int, limit: int) -> int:
        """The end of the reasoning tags that earlier messages hold. An anchor may stand before those."""
        replies = (span for span in reversed(self._spans) if self._messages[span[0]].role == "assistant")
        reply, _, at = next(replies, (-1, 0, 0))
        for message in self._messages[reply + 1 : index]:
            if "think>" in (core := message.content.strip()) and (found := self._text.find(core, at, limit)) >= 0:
                at = found + len(core)
        return min(at, limit)

    def _after(
        self, anchor: Anchor | None, indices: Sequence[int], *more: Message, prompt: bool = False
    ) -> tuple[str, int] | None:
        """A render of some of the messages, and the place of `anchor` in it; None if it is not there."""
        marked = [*map(self._marked.messages.__getitem__, indices), *more]
        text, anchors = self._marked.read(self._traits.try_render(marked, self._tools, prompt=prompt) or "")
        positions = [other.position for other in anchors if other.mark == anchor.mark] if anchor else [0]
        return (text, positions[-1]) if text and positions else None

    def _text_after(self, anchor: Anchor | None, indices: Sequence[int], *more: Message) -> str | None:
        found = self._after(anchor, indices, *more)
        return found and found[0][found[1] :]

    def _prompt_ending(self, anchor: Anchor | None, history: Sequence[int], prompt: str | None) -> str | None:
        """What follows the anchor in the prompt, even where the prompt writes the earlier turns otherwise."""
        origin = anchor.position if anchor else 0
        if prompt is None or prompt.startswith(self._text[:origin]):
            return prompt and prompt[origin:]
        if (found := self._after(anchor, history, prompt=True)) is None:
            return None
        text, place = found
        return (prompt if prompt.startswith(text[:place]) else text)[place:]

    def _start(self, index: int, previous: Anchor | None, limit: int, continues: bool) -> int:
        origin = previous.position if previous else 0
        gap = self._text[origin:limit]
        is_last = index == len(self._messages) - 1
        for history in (self._checks.history(index), range(index)):
            prompt = self._renders.prompt_after(history)  # Without marks, since it may depend on the wording.
            ending = self._prompt_ending(previous, history, prompt)
            if continues or (index and self._messages[index - 1].role == "assistant"):
                start: int | None = self._start_after_reply(gap, self._spans[-1][2] - origin)
            else:
                start = self._start_after_prompt(index, gap, previous, history, ending)
            if start is not None or len(history) == index:
                break
        if start is None:
            raise _unclear(index, "the template's generation prompt does not match the header of the finished turn")
        if len(history) == index:
            self._ends_as_served = is_last and prompt == self._text[: origin + start]
            differs = self._checks.differs(prompt, origin + start)
        else:
            differs = self._checks.differs_nearby(index, ending, origin, origin + start)
        self._notes += [(index, "differs_from_serving")] * differs
        return origin + start

    def _start_after_reply(self, gap: str, done: int) -> int:
        """No generation prompt comes between two replies: the second has its own header, or runs on."""
        traits = self._traits
        # The first may have stopped by writing the tag that opens that header.
        shared = traits.matcher.first(traits.header) if traits.closing.open_ended else ""
        start = after_header(traits.matcher, gap, traits.header, len(gap[:done].removesuffix(shared)))
        return len(gap) - len(gap[done:].lstrip()) if start is None else start

    def _start_after_prompt(
        self, index: int, gap: str, previous: Anchor | None, history: Sequence[int], prompt: str | None
    ) -> int | None:
        traits = self._traits
        if prompt is None:  # Some templates cannot prompt before a user has spoken.
            if not traits.header.strip():
                return None if gap.strip() else len(gap)
            return after_last_header(traits.matcher, gap, traits.header)
        header = traits.implied_header
        prompt += header
        if not header and not gap.startswith(prompt):
            header = prompt[traits.matcher.agree(prompt, self._text_after(previous, history) or "")[0] :]
        plain = self._messages[index - 1].role == "user" and not self._messages[index].tool_calls
        if traits.prompt_only.strip() and prompt.endswith(traits.prompt_only):
            finished = prompt.removesuffix(traits.prompt_only)
            if gap.startswith(finished):
                return len(finished) + traits.matcher.agree(gap[len(finished) :], traits.prompt_only)[0]
        start = reply_start(traits.matcher, gap, prompt, header, plain=plain)
        if start is None and traits.implied_header and not plain:  # Only a reply in words may have that header.
            return reply_start(traits.matcher, gap, prompt.removesuffix(header), "", plain=False)
        return start

    def _end(self, index: int, anchor: Anchor | None, previous: Anchor | None, start: int, limit: int) -> int:
        closing = self._traits.closing
        origin = anchor.position if anchor else start
        gap = self._text[origin:limit]
        if index == len(self._messages) - 1 and limit == len(self._text):
            end = closing.end_of_last(gap)
            if closing.open_ended:
                self._appended = self._next_opening(index, anchor, gap)
                end = len(gap) + len(self._appended) if self._appended else end
            stopped = bool(self._appended) if closing.open_ended else end > 0
        elif (plain_end := closing.plain_end(gap)) is not None:
            end, stopped = plain_end, True
        else:
            end, stopped = self._probe_end(index, anchor, previous, start, gap)
        if not stopped:
            self._notes.append((index, "no_stop_token"))
        return origin + end

    def _probe_end(
        self, index: int, anchor: Anchor | None, previous: Anchor | None, start: int, gap: str
    ) -> tuple[int, bool]:
        """Where a reply ends in `gap` and whether it stops, from how it is written as the last turn."""
        closing = self._traits.closing
        for history in (self._checks.nearby(index), range(index)):
            last = self._text_after(anchor or previous, [*history, index])
            if last is None:
                raise _unclear(index, "the template cannot render the conversation up to that turn")
            if anchor is None:
                last = last[closing.matcher.agree(last, self._text[previous.position if previous else 0 : start])[0] :]
            end, stopped = closing.end_before(gap, last)
            # A template may close a call only if an earlier exchange has one, which the neighbourhood lacks.
            if len(history) == index or not closing.stop or gap.find(closing.stop) < end:
                break
        return end, stopped

    def _next_opening(self, index: int, anchor: Anchor | None, gap: str) -> str:
        """The tag that would open the turn after the last one."""
        closing, calls = self._traits.closing, self._marked.messages[index].tool_calls
        if not calls:
            return closing.next_opening
        result = Message("tool", self._traits.probe_word, extra={"tool_call_id": calls[0].id})
        followed = self._text_after(anchor, [*self._checks.nearby(index), index], result) or ""
        followed = followed.rpartition(result.content)[0] or followed
        end, stopped = closing.end_before(followed, gap)
        handing_over = followed[closing.matcher.agree(followed, gap)[0] : end]
        tag = closing.matcher.last_tag(handing_over) if stopped else ""
        return handing_over if handing_over.strip() == tag else tag
