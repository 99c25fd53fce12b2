"""What a template leaves out of a conversation."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message
from nemo_sft.core.errors import RowError
from nemo_sft.templates.anchors import REASONING_TAG, MarkedRender, marked_render
from nemo_sft.templates.traits import Dialect, TemplateTraits

# The message that it concerns, or None for the whole conversation; and a key of the report's notes.
Note = tuple[int | None, str]
_SCALARS, _CONTAINERS = (str, int, float), (dict, list, tuple, Mapping)
_WORD = re.compile(r"\w+")


def omitted_fields(render: MarkedRender, traits: TemplateTraits, tools: Any) -> tuple[list[Note], set[int]]:
    """Notes on the fields that the render lacks, and the messages that only later prompts leave out.

    Raises where the row would teach something else without the field.
    """
    messages = render.marked.originals
    notes: list[Note] = []
    forgotten: set[int] = set()
    shown_when_new: set[tuple[str, str]] = set()
    for index, kind, _ in sorted(render.missing):
        message = messages[index]
        if kind == "reasoning":
            notes.append((index, "lost_reasoning"))
        elif kind == "content" and message.role in INSTRUCTING_ROLES:
            notes.append((None, "lost_system_message"))
        elif kind == "content" and message.tool_calls:
            notes.append((index, "lost_text_beside_calls"))
        elif kind != "blank" or message.role == "assistant":
            if traits.as_served and (message.role, kind) not in shown_when_new:
                prefix = messages[: index + 1]
                then = marked_render(traits, prefix, tools, traits.render(prefix, tools))
                if not any(field[:2] == (index, kind) for field in then.missing):
                    shown_when_new.add((message.role, kind))
            if (message.role, kind) in shown_when_new and index < len(messages) - 1:
                forgotten.add(index)
                notes.append((index, "differs_from_serving"))
                continue
            what = "a tool call of message" if kind == "call" else f"the {message.role} text of message"
            raise RowError(
                f"the chat template omits {what} {index}, so the row would teach something else. "
                "Pass a chat_template that renders it.",
                "omitted_by_template",
            )
    return notes, forgotten


def shortened_replies(
    messages: Sequence[Message],
    text: str,
    spans: Sequence[tuple[int, int, int]],
    known: list[Note],
    traits: TemplateTraits,
) -> list[Note]:
    """The replies of which the template writes only a part. Those that it omits whole are `known`."""
    written: dict[int, str] = {}
    for index, start, end in spans:
        if messages[index].role == "assistant":
            written[index] = written.get(index, "") + text[start:end]
    notes: list[Note] = []
    omitted = set(known)
    for index, own in written.items():
        message = messages[index]
        thought, _, answer = message.content.rpartition("</think>")
        texts = [] if (index, "lost_text_beside_calls") in omitted else REASONING_TAG.split(answer)[::2]
        if (index, "lost_reasoning") not in omitted:
            texts += [*REASONING_TAG.split(thought)[::2], message.reasoning or ""]
        if not _are_written(texts, own):
            notes.append((index, "lost_reply_text"))
        if message.tool_calls and loses_arguments(message, own, traits.dialect):
            notes.append((index, "lost_arguments"))
    return notes


def loses_arguments(reply: Message, written: str, dialect: Dialect) -> bool:
    values = _values([call.arguments for call in reply.tool_calls])
    return bool(values) and not (dialect.shows_arguments and _are_written(values, written))


def _are_written(texts: Sequence[str], render: str) -> bool:
    return all(_has_words_of(text, render) for text in texts if text.strip() not in render)


def _has_words_of(text: str, render: str) -> bool:
    """Whether the render has every word of `text`, in order. A template may change case, escapes and spacing."""
    render, at = render.casefold(), 0
    for match in _WORD.finditer(text):
        word = match[0].casefold()
        if (found := render.find(word, at)) < 0:
            word = json.dumps(match[0])[1:-1].casefold()
            if (found := render.find(word, at)) < 0:
                return False
        at = found + len(word)
    return True


def _values(items: Iterable[Any]) -> list[str]:
    found: list[str] = []
    for item in items:
        if isinstance(item, _SCALARS):
            found.append(str(item))
        elif isinstance(item, _CONTAINERS):
            found += _values(item if isinstance(item, list | tuple) else item.values())
    return found
