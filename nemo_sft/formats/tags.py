"""Reasoning, tool calls and tool lists that are written inside text, between tags."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from nemo_sft.core.conversation import Message
from nemo_sft.formats.values import parsed_if_possible


def _between(tag: str, text: str) -> Iterator[tuple[int, int, str]]:
    """The start, end and inside of each pair of tags."""
    opening, closing, end = f"<{tag}>", f"</{tag}>", 0
    while (start := text.find(opening, end)) >= 0 and (end := text.find(closing, start)) >= 0:
        inside, end = text[start + len(opening) : end], end + len(closing)
        yield start, end, inside


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning block that a text starts with, if any, and the rest."""
    for start, end, inside in _between("think", text):
        if not text[:start].strip():
            return inside.strip("\n"), text[end:]
        break
    return "", text


def split_tagged(tag: str, text: str) -> tuple[list[str], str]:
    """The inside of each pair of tags, and the text around them."""
    insides, rest, done = [], [], 0
    for start, end, inside in _between(tag, text):
        insides.append(inside)
        rest.append(text[done:start])
        done = end
    return insides, "".join([*rest, text[done:]]).strip()


def remove_repeated_calls(message: Message) -> None:
    """Some exports keep a reply's raw text beside the calls that were parsed from it."""
    inline, rest = split_tagged("tool_call", message.content)
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    if [parsed_if_possible(call) for call in inline] == calls and not message.flagged_spans:
        message.content = rest


def lists_tools(system: str, tools: Sequence[Any]) -> bool:
    """Whether a system message has every tool between Hermes's tags already."""
    if "<tools>" not in system:
        return False
    listed = "".join(inside for _, _, inside in _between("tools", system))
    names = set(re.findall(r"""["']name["']\s*:\s*["']([^"']*)""", listed))
    functions = (tool.get("function", tool) for tool in tools)
    return bool(names) and all(isinstance(each, dict) and str(each.get("name")) in names for each in functions)
