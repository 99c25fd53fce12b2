"""From the anchors of one render to each message's span, and to whether each reply follows its serving prompt."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError
from nemo_sft.templates.anchors import Anchor
from nemo_sft.templates.boundaries import after_header, after_last_header, reply_start
from nemo_sft.templates.habits import Habits
from nemo_sft.templates.marking import MarkedRender
from nemo_sft.templates.omissions import Note, omitted_fields, shortened_replies
from nemo_sft.templates.prompt_checks import PromptChecks

_MESSAGE_OF = attrgetter("field.message")


class Rendered(NamedTuple):
    text: str
    # (message, start, end), in text order. An assistant's span runs from its generation prompt through its stop token.
    spans: Sequence[tuple[int, int, int]]
    # What the template left out, added, or wrote otherwise than it serves it.
    notes: Sequence[Note] = ()
    # The length of a stop token appended because the template leaves it to the next turn.
    appended: int = 0
    # Whether the last message is a reply, and all before it is its serving prompt to the character.
    ends_as_served: bool = False
    # The messages of each generation prompt that was consulted.
    prompted: Sequence[Sequence[int]] = ()

    @property
    def own_text(self) -> str:
        return self.text[: len(self.text) - self.appended]

    def agrees_with(self, other: "Rendered") -> bool:
        """In all but how it was found."""
        return self._replace(prompted=()) == other._replace(prompted=())

    def span_of(self, message: int) -> tuple[int, int]:
        own = [span for span in self.spans if span[0] == message]
        return own[0][1], own[-1][2]


def _unclear(index: int, what: str) -> RowError:
    return RowError(
        f"cannot tell which text the assistant wrote in message {index}: {what}. Pass another chat_template.",
        "unclear_mask",
    )


class Search:
    def __init__(self, habits: Habits, render: MarkedRender, tools: Any) -> None:
        self._habits = habits
        self._text, self._marked, self._anchors, _ = render
        self._messages = self._marked.originals
        self._tools = tools
        self._spans: list[tuple[int, int, int]] = []
        self._notes, self._forgotten = omitted_fields(render, habits, tools)
        if tools and not habits.shows_tools:
            self._notes.append((None, "lost_tool_definitions"))
        self._appended = ""
        self._ends_as_served = False
        self._prompted: list[Sequence[int]] = []
        self._checks = PromptChecks(self._messages, self._text, self._prompt)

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
            # Displaced text is a reply's that the template moves behind the results of its calls.
            if not is_reply or (displaced and anchors):
                start, end = anchors[0].position, anchors[-1].position
                end += self._habits.closing.plain_end(self._text[end : limits[at + 1]]) or 0
                self._notes += [(index, "differs_from_serving")] * is_reply
            else:
                continues = follows_displaced and self._messages[runs[at - 1][0]].role == "assistant"
                start = self._start(index, previous, limits[at], continues)
                end = self._end(index, anchors[-1] if anchors else None, previous, start, limits[at + 1])
                self._note_added_block(index, anchors, previous, start, min(end, limits[at]))
            self._spans.append((index, start, end))
            previous = anchors[-1] if anchors else previous
            latest = max(latest, index)
        notes = self._notes + shortened_replies(self._messages, self._text, self._spans, self._notes, self._habits)
        text, appended = self._text + self._appended, len(self._appended)
        return Rendered(text, self._spans, notes, appended, self._ends_as_served, self._prompted)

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
        """`end` is where the reply's own text begins."""
        if "</think>" not in self._messages[index].content:
            if start < end and self._habits.reasoning_end in self._text[start:end]:
                self._notes.append((index, "empty_reasoning"))
        elif own and own[0].field.kind == "reasoning" and own[0].field.part:
            opened = self._text[max(previous.position if previous else 0, self._past_quoted_tags(index, start)) : end]
            if opened.count("<think>") > 1 or ("</think>" in opened and self._habits.reasoning_end in opened):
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
        text, anchors = self._marked.read(self._habits.try_render(marked, self._tools, prompt=prompt) or "")
        positions = [other.position for other in anchors if other.mark == anchor.mark] if anchor else [0]
        return (text, positions[-1]) if text and positions else None

    def _text_after(self, anchor: Anchor | None, indices: Sequence[int], *more: Message) -> str | None:
        found = self._after(anchor, indices, *more)
        return found and found[0][found[1] :]

    def _prompt(self, history: Sequence[int]) -> str | None:
        """Of the unmarked messages, since a prompt may depend on their wording."""
        self._prompted.append(history)
        return self._habits.prompt_after(self._messages, history, self._tools)

    def _prompt_after(self, anchor: Anchor | None, history: Sequence[int], prompt: str | None) -> str | None:
        origin = anchor.position if anchor else 0
        if prompt is None or prompt.startswith(self._text[:origin]):
            return prompt and prompt[origin:]
        return self._probe_prompt(anchor, history, prompt)

    def _probe_prompt(self, anchor: Anchor | None, history: Sequence[int], prompt: str) -> str | None:
        """What follows the anchor in a prompt that writes the earlier turns otherwise."""
        if (found := self._after(anchor, history, prompt=True)) is None:
            return None
        text, place = found
        return (prompt if prompt.startswith(text[:place]) else text)[place:]

    def _start(self, index: int, previous: Anchor | None, limit: int, continues: bool) -> int:
        origin = previous.position if previous else 0
        gap = self._text[origin:limit]
        is_last = index == len(self._messages) - 1
        for history in (self._checks.history(index), range(index)):
            prompt = self._prompt(history)
            ending = self._prompt_after(previous, history, prompt)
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
        habits = self._habits
        # The first may have stopped by writing the tag that opens that header.
        shared = habits.matcher.first(habits.header) if habits.closing.open_ended else ""
        start = after_header(habits.matcher, gap, habits.header, len(gap[:done].removesuffix(shared)))
        return len(gap) - len(gap[done:].lstrip()) if start is None else start

    def _start_after_prompt(
        self, index: int, gap: str, previous: Anchor | None, history: Sequence[int], prompt: str | None
    ) -> int | None:
        habits = self._habits
        if prompt is None:  # Some templates cannot prompt before a user has spoken.
            if not habits.header.strip():
                return None if gap.strip() else len(gap)
            return after_last_header(habits.matcher, gap, habits.header)
        header = habits.implied_header
        prompt += header
        if not header and not gap.startswith(prompt):
            header = prompt[habits.matcher.agree(prompt, self._text_after(previous, history) or "")[0] :]
        plain = self._messages[index - 1].role == "user" and not self._messages[index].tool_calls
        if habits.prompt_only.strip() and prompt.endswith(habits.prompt_only):
            finished = prompt.removesuffix(habits.prompt_only)
            if gap.startswith(finished):
                return len(finished) + habits.matcher.agree(gap[len(finished) :], habits.prompt_only)[0]
        start = reply_start(habits.matcher, gap, prompt, header, plain=plain)
        if start is None and habits.implied_header and not plain:  # Only a reply in words may have that header.
            return reply_start(habits.matcher, gap, prompt.removesuffix(header), "", plain=False)
        return start

    def _end(self, index: int, anchor: Anchor | None, previous: Anchor | None, start: int, limit: int) -> int:
        closing = self._habits.closing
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
        closing = self._habits.closing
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
        closing, calls = self._habits.closing, self._marked.messages[index].tool_calls
        if not calls:
            return closing.next_opening
        result = Message("tool", self._habits.probe_word, extra={"tool_call_id": calls[0].id})
        followed = self._text_after(anchor, [*self._checks.nearby(index), index], result) or ""
        followed = followed.rpartition(result.content)[0] or followed
        end, stopped = closing.end_before(followed, gap)
        handing_over = followed[closing.matcher.agree(followed, gap)[0] : end]
        tag = closing.matcher.last_tag(handing_over) if stopped else ""
        return handing_over if handing_over.strip() == tag else tag
