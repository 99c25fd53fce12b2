"""Choosing marks that leave a conversation's render as it is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError
from nemo_sft.templates.anchors import STYLES, Anchor, Field, MarkedMessages, Style, anchor_prefix
from nemo_sft.templates.habits import Habits

# Each costs a render for every style, so this bounds the work on a row that the template reads closely throughout.
_MOST_GROUPS = 128


class MarkedRender(NamedTuple):
    text: str
    marked: MarkedMessages
    anchors: list[Anchor]
    missing: set[Field]


def marked_render(habits: Habits, messages: Sequence[Message], tools: Any) -> MarkedRender:
    """One style for all messages if one will do; else for each half, and so on. Mere context may go unmarked."""
    text = habits.render(messages, tools)
    prefix = anchor_prefix(text, messages)
    styles: list[Style | None] = [None] * len(messages)
    found = None

    def attempt(group: range, style: Style) -> MarkedRender | None:
        tried = [*styles[: group.start], *[style] * len(group), *styles[group.stop :]]
        marked = MarkedMessages(messages, tried, habits.dialect.shows_only_ids, prefix)
        unmarked, anchors = marked.read(habits.try_render(marked.messages, tools) or "")
        if unmarked != text:
            return None
        return MarkedRender(text, marked, anchors, set(marked.fields.values()) - {each.field for each in anchors})

    def best(group: range) -> MarkedRender | None:
        """A template that keeps only the middle of a reply takes the marks at its edges away."""
        first = None
        for render in filter(None, (attempt(group, style) for style in STYLES)):
            first = first or render
            lost = (messages[index] for index, kind, _ in render.missing if kind == "content")
            if not any(message.role == "assistant" and not message.tool_calls for message in lost):
                return render
        return first

    groups = [range(len(messages))]
    for _ in range(_MOST_GROUPS):
        group = groups.pop()
        if done := best(group):
            found, styles[:] = done, done.marked.styles
        elif half := len(group) // 2:
            groups += [group[half:], group[:half]]
        elif any(_needs_a_span(messages[index]) for index in group):
            break
        if found and not groups:
            return found
        if not groups:
            break
    raise RowError(
        "cannot tell which text the assistant wrote: the chat template's output depends on the messages' "
        "exact length or wording. Pass another chat_template.",
        "unclear_mask",
    )


def _needs_a_span(message: Message) -> bool:
    return message.role == "assistant" or bool(message.train or message.flagged_spans)
