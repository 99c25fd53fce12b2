"""Which characters of a rendered conversation each message wrote, found from the unmodified template."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError
from nemo_sft.templates.anchors import STYLES, Anchor, MarkedMessages, anchor_prefix
from nemo_sft.templates.boundaries import Closing, ScaffoldMatcher, after_header, after_last_header, reply_start
from nemo_sft.templates.dialect import Dialect, probe_tools
from nemo_sft.templates.rendering import ChatTemplate, names_string

# Probes of a later turn see only its neighbourhood, which keeps the work linear in a conversation's length.
_WHOLE_PREFIX = 12
_INSTRUCTIONS = ("system", "developer")


class Rendered(NamedTuple):
    text: str
    # (message, start, end), in text order. An assistant's span runs from its generation prompt through its stop token.
    spans: Sequence[tuple[int, int, int]]
    # (message or None, note): what the template left out or added.
    notes: Sequence[tuple[int | None, str]] = ()
    # The length of a stop token appended because the template leaves it to the next turn.
    appended: int = 0


def _unclear(index: int, what: str) -> RowError:
    return RowError(
        f"cannot tell which text the assistant wrote in message {index}: {what}. Pass another chat_template.",
        "unclear_mask",
    )


class TurnFinder:
    """Knows one template's habits, learned from short probe conversations."""

    def __init__(self, template: ChatTemplate, matcher: ScaffoldMatcher, *, with_tools: bool) -> None:
        self.template = template
        self.matcher = matcher
        self._probe_tools = probe_tools() if with_tools else None
        self._probe = template.probe_word("4820")
        self.dialect = Dialect.learn(template, self._probe_tools)

    def render(self, messages: Sequence[Message], tools: Any, *, prompt: bool = False) -> str:
        return self.template.render(self.dialect.express(messages), tools, prompt=prompt)

    def find(self, messages: Sequence[Message], tools: Any) -> Rendered:
        text = self.render(messages, tools)
        prefix = anchor_prefix(text, messages)
        for style in STYLES:
            marked = MarkedMessages(messages, style, self.dialect.shows_only_ids, prefix)
            try:
                unmarked, anchors = marked.read(self.render(marked.messages, tools))
            except RowError:
                continue
            if unmarked == text:
                return _Search(self, marked, tools, text, anchors).run()
        raise RowError(
            "cannot tell which text the assistant wrote: the chat template's output depends on the messages' "
            "exact length or wording. Pass another chat_template.",
            "unclear_mask",
        )

    def _probe_messages(self, count: int) -> list[Message]:
        return [Message(("user", "assistant")[turn % 2], f"{self._probe}{turn + 1}") for turn in range(count)]

    def _after(self, turn: int, count: int, *, prompt: bool = False) -> str:
        """What follows the text of a `turn`, counted from 1, of `count` plain ones, up to the next one's text."""
        text = self.render(self._probe_messages(count), self._probe_tools, prompt=prompt)
        return text.rpartition(f"{self._probe}{turn}")[2].partition(self._probe)[0]

    @cached_property
    def _prompt(self) -> str:
        return self._after(1, 1, prompt=True)

    @cached_property
    def closing(self) -> Closing:
        last = self._after(2, 2)
        try:
            followed = self._after(2, 4)
        except RowError:  # The template takes one exchange only.
            followed = last
        alone = self._after(1, 1)
        after_request = alone[: self.matcher.agree(alone, self._after(1, 2))[0]]
        bos, eos = (str(self.template.variables.get(name) or "") for name in ("bos_token", "eos_token"))
        opening = self.render(self._probe_messages(1), self._probe_tools).lstrip().removeprefix(bos)
        return Closing.learn(
            self.matcher, eos, self.matcher.leading_tag(opening).strip(), last, followed, after_request
        )

    @cached_property
    def implied_header(self) -> str:
        """The header of a template that has no generation prompt."""
        if self._prompt != self._after(1, 1):
            return ""
        gap = self._after(1, 2)
        header = gap[self.matcher.agree(gap, self._prompt)[0] :]
        return header if header.strip() and "think>" not in header else ""

    @cached_property
    def header(self) -> str:
        """What asking for a generation prompt adds after a user's message."""
        return self.implied_header or self._prompt[self.matcher.agree(self._prompt, self._after(1, 1))[0] :]

    @cached_property
    def reasoning_end(self) -> str:
        """What the template writes between a reply's reasoning and its answer."""
        thought, said = f"{self._probe}2", f"{self._probe}3"
        probe = [*self._probe_messages(1), Message("assistant", said, reasoning=thought)]
        try:
            between, answer, _ = self.render(probe, self._probe_tools).partition(thought)[2].partition(said)
        except RowError:
            return "</think>"
        return (between.strip() if answer else "") or "</think>"

    def opens_turn(self, text: str) -> bool:
        opening = self.matcher.first(self.header)
        return bool(opening) and "think" not in opening.lower() and self.matcher.first(text) == opening

    @cached_property
    def shows_tools(self) -> bool:
        name = self.template.probe_word("lookup")
        return name in self.render(self._probe_messages(2), probe_tools(name))

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The control tokens with which the template ends a reply, in mid-conversation or as the last turn."""
        closing, last = self.closing, self._after(2, 2)
        handing_over = closing.next_opening if closing.open_ended else last[: closing.end_of_last(last)]
        return self.matcher.control_tokens_in(closing.stop + handing_over)

    @cached_property
    def has_developer_role(self) -> bool:
        """Merely printing whatever role it is given does not count, unless that makes a control token."""
        word = f"{self._probe}9"
        try:
            text = self.render([Message("developer", word), *self._probe_messages(2)], self._probe_tools)
        except RowError:
            return False
        as_token = any("developer" in token.lower() for token in self.matcher.control_tokens_in(text))
        return word in text and (as_token or names_string(self.template.source, "developer"))


class _Search:
    """One conversation, with the anchors of its render."""

    def __init__(self, finder: TurnFinder, marked: MarkedMessages, tools: Any, text: str, anchors: list[Anchor]):
        self._finder = finder
        self._marked = marked
        self._messages = marked.messages
        self._tools = tools
        self._text = text
        self._anchors = anchors
        self._spans: list[tuple[int, int, int]] = []
        self._notes: list[tuple[int | None, str]] = []
        self._appended = ""
        # The same scaffolding between the same kinds of turn is probed once.
        self._starts: dict[tuple[str, str, bool], int] = {}
        self._last_user = [0] * len(marked.messages)
        for index, message in enumerate(marked.messages):
            self._last_user[index] = index if message.role == "user" else self._last_user[index - 1]

    def run(self) -> Rendered:
        self._check_omissions()
        runs = self._runs()
        limits = [len(self._text)] * (len(runs) + 1)
        for at in range(len(runs) - 1, -1, -1):
            limits[at] = runs[at][1][0].position if runs[at][1] else limits[at + 1]
        previous: Anchor | None = None
        latest = -1
        displaced = False
        for at, (index, anchors) in enumerate(runs):
            follows_displaced, displaced = displaced, index < latest
            # Displaced text is a reply's that the template moves behind the results of its calls.
            if self._messages[index].role != "assistant" or (displaced and anchors):
                start, end = anchors[0].position, anchors[-1].position
                end += self._finder.closing.plain_end(self._text[end : limits[at + 1]]) or 0
            else:
                continues = follows_displaced and self._messages[runs[at - 1][0]].role == "assistant"
                start = self._start(index, previous, limits[at], continues)
                end = self._end(index, anchors[-1] if anchors else None, previous, start, limits[at + 1])
                lead = self._text[start : min(end, limits[at])]
                if lead and self._finder.reasoning_end in lead and "</think>" not in self._messages[index].content:
                    self._notes.append((index, "empty_reasoning"))
            self._spans.append((index, start, end))
            previous = anchors[-1] if anchors else previous
            latest = max(latest, index)
        return Rendered(self._text + self._appended, self._spans, self._notes, len(self._appended))

    def _check_omissions(self) -> None:
        missing = set(self._marked.fields) - {anchor.field for anchor in self._anchors}
        for index, kind, _ in sorted(missing):
            message = self._messages[index]
            if kind == "reasoning":
                self._notes.append((index, "lost_reasoning"))
            elif kind == "content" and message.role in _INSTRUCTIONS:
                self._notes.append((None, "lost_system_message"))
            elif kind == "content" and message.tool_calls:
                self._notes.append((index, "lost_text_beside_calls"))
            elif kind != "blank" or message.role == "assistant":
                what = "a tool call of message" if kind == "call" else f"the {message.role} text of message"
                raise RowError(
                    f"the chat template omits {what} {index}, so the row would teach something else. "
                    "Pass a chat_template that renders it.",
                    "omitted_by_template",
                )
        if self._tools and not self._finder.shows_tools:
            self._notes.append((None, "lost_tool_definitions"))

    def _runs(self) -> list[tuple[int, list[Anchor]]]:
        """Neighbouring anchors of one message; an empty reply that could take no mark gets a run with none."""
        anchored = {anchor.field.message for anchor in self._anchors}
        empty = [i for i, message in enumerate(self._messages) if message.role == "assistant" and i not in anchored]
        empty.reverse()
        runs: list[tuple[int, list[Anchor]]] = []
        for index, anchors in groupby(self._anchors, lambda anchor: anchor.field.message):
            while empty and empty[-1] < index:
                runs.append((empty.pop(), []))
            runs.append((index, list(anchors)))
        return runs + [(index, []) for index in reversed(empty)]

    def _history(self, index: int) -> list[Message]:
        """The messages before `index`, or the few that decide how it is written."""
        if index <= _WHOLE_PREFIX:
            return self._messages[:index]
        user = self._last_user[index - 1]
        recent = index - 1
        while recent > user and self._messages[recent].role != "assistant":
            recent -= 1
        head = self._messages[:1] if user and self._messages[0].role in _INSTRUCTIONS else []
        return [*head, self._messages[user], *self._messages[max(recent, user + 1) : index]]

    def _after(self, anchor: Anchor | None, messages: list[Message], *, prompt: bool = False) -> str | None:
        """What follows `anchor` in a render of other messages; None if it is not there."""
        try:
            text, anchors = self._marked.read(self._finder.render(messages, self._tools, prompt=prompt))
        except RowError:
            return None
        if anchor is None:
            return text
        positions = [other.position for other in anchors if other.mark == anchor.mark]
        return text[positions[-1] :] if positions else None

    def _start(self, index: int, previous: Anchor | None, limit: int, continues: bool) -> int:
        finder = self._finder
        origin = previous.position if previous else 0
        gap = self._text[origin:limit]
        role = self._messages[index - 1].role if index else ""
        if continues or role == "assistant":
            # No generation prompt comes between two replies: the second has its own header, or runs on.
            done = self._spans[-1][2] - origin
            # The first may have stopped by writing the tag that opens that header.
            shared = finder.matcher.first(finder.header) if finder.closing.open_ended else ""
            start = after_header(finder.matcher, gap, finder.header, len(gap[:done].removesuffix(shared)))
            return origin + (len(gap) - len(gap[done:].lstrip()) if start is None else start)
        plain = role == "user" and not self._messages[index].tool_calls
        if (gap, role, plain) not in self._starts:
            history = self._history(index)
            start = self._probe_start(gap, previous, history, plain)
            if start is None and len(history) < index:
                start = self._probe_start(gap, previous, self._messages[:index], plain)
            if start is None:
                raise _unclear(index, "the template's generation prompt does not match the header of the finished turn")
            self._starts[gap, role, plain] = start
        return origin + self._starts[gap, role, plain]

    def _probe_start(self, gap: str, previous: Anchor | None, history: list[Message], plain: bool) -> int | None:
        finder = self._finder
        prompt = self._after(previous, history, prompt=True) if history else None
        if prompt is None:  # Some templates cannot prompt before a user has spoken.
            if not finder.header.strip():
                return None if gap.strip() else len(gap)
            return after_last_header(finder.matcher, gap, finder.header)
        header = finder.implied_header
        prompt += header
        if not header and not gap.startswith(prompt):
            header = prompt[finder.matcher.agree(prompt, self._after(previous, history) or "")[0] :]
        start = reply_start(finder.matcher, gap, prompt, header, plain=plain)
        if start is not None and history[-1].role == "tool" and finder.opens_turn(gap[start:]):
            # The template gives no prompt after a tool's result, yet writes a header there.
            return after_header(finder.matcher, gap, finder.header, start)
        return start

    def _end(self, index: int, anchor: Anchor | None, previous: Anchor | None, start: int, limit: int) -> int:
        closing = self._finder.closing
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
            last = self._after(anchor or previous, [*self._history(index), self._messages[index]])
            if last is None:
                raise _unclear(index, "the template cannot render the conversation up to that turn")
            if anchor is None:
                last = last[closing.matcher.agree(last, self._text[previous.position if previous else 0 : start])[0] :]
            end, stopped = closing.end_before(gap, last)
        if not stopped:
            self._notes.append((index, "no_stop_token"))
        return origin + end

    def _next_opening(self, index: int, anchor: Anchor | None, gap: str) -> str:
        """The tag that would open the turn after the last one."""
        message = self._messages[index]
        if not message.tool_calls:
            return self._finder.closing.next_opening
        result = Message("tool", "0", extra={"tool_call_id": message.tool_calls[0].id})
        followed = self._after(anchor, [*self._history(index), message, result]) or ""
        return self._finder.matcher.leading_tag(followed[self._finder.matcher.agree(followed, gap)[0] :])
