"""Data for a plain clone: chats, agents' traces and questions, put together from the prose in Python's own help."""

import random
import re
from collections.abc import Iterator
from functools import cache
from itertools import count, product
from pydoc_data.topics import topics
from typing import Any

Row = dict[str, Any]

_VERBS = ("find", "list", "update", "delete", "measure", "convert", "book", "send")
_NOUNS = ("order", "flight", "invoice", "file", "room", "parcel", "account", "report")
_FIELDS = ("query", "owner", "city", "date", "amount", "limit", "unit", "note")
_DEPLOYMENTS = 8


@cache
def _articles() -> list[list[str]]:
    """Each topic's paragraphs of prose, without those that an earlier topic has."""
    articles, seen = [], set[str]()
    for _, text in sorted(topics.items()):
        blocks = dict.fromkeys(" ".join(block.split()) for block in text.split("\n\n") if block[:1].isalpha())
        if paragraphs := [block for block in blocks if block.count(" ") > 30 and block not in seen]:
            articles.append(paragraphs)
            seen.update(paragraphs)
    return articles


@cache
def _sentences() -> list[str]:
    return [each for article in _articles() for paragraph in article for each in re.split(r"(?<=\.) ", paragraph)]


def _prose(rng: random.Random, most_sentences: int) -> str:
    return " ".join(rng.choices(_sentences(), k=rng.randint(1, most_sentences)))


def chats() -> Iterator[Row]:
    """One to four rounds each. A number in every message keeps any two from being the same."""
    rng = random.Random(0)
    for row in count():
        messages = [{"role": "system", "content": f"Answer for team {row}."}] if row % 3 == 0 else []
        for turn in range(min(rng.randint(1, 4), rng.randint(1, 6))):
            messages += [
                {"role": "user", "content": f"[{row}/{turn}] {_prose(rng, 4)}"},
                {"role": "assistant", "content": f"{_prose(rng, 8)} (See {row}/{turn}.)"},
            ]
        yield {"messages": messages}


def traces() -> Iterator[Row]:
    """Reasoning, tool calls and results. Every other one has one of a few system prompts, each with its own tools."""
    rng = random.Random(0)
    catalogue = [_tool(f"{verb}_{noun}", rng) for verb, noun in product(_VERBS, _NOUNS)]
    deployments = [(_prose(rng, 8), rng.sample(catalogue, 8)) for _ in range(_DEPLOYMENTS)]
    for row in count():
        system, tools = rng.choice(deployments) if row % 2 else ("", rng.sample(catalogue, rng.randint(1, 4)))
        messages: list[Row] = [{"role": "system", "content": system}] if system else []
        for turn in range(min(rng.randint(1, 3), rng.randint(1, 4))):
            messages.append({"role": "user", "content": f"[{row}/{turn}] {_prose(rng, 4)}"})
            for _ in range(rng.randint(0, 3)):
                messages += _step(f"{row % 10**6:06d}{len(messages):02d}", tools, rng)
            messages.append(_reply(f"{_prose(rng, 6)} (See {row}/{turn}.)", f"{row}/{turn}", rng))
        yield {"messages": messages, "tools": tools}


def _tool(name: str, rng: random.Random) -> Row:
    fields = rng.sample(_FIELDS, rng.randint(1, 3))
    properties = {field: {"type": "string", "description": _prose(rng, 1)[:40]} for field in fields}
    parameters = {"type": "object", "properties": properties, "required": fields[:1]}
    return {"type": "function", "function": {"name": name, "description": _prose(rng, 1), "parameters": parameters}}


def _reply(content: str, label: str, rng: random.Random) -> Row:
    return {"role": "assistant", "content": content, "reasoning_content": f"For {label}: {_prose(rng, 4)}"}


def _step(label: str, tools: list[Row], rng: random.Random) -> list[Row]:
    calls, results = [], []
    for number, tool in enumerate(rng.choices(tools, k=1 + (rng.random() < 0.3))):
        schema, call_id = tool["function"], f"{label}{number}"
        arguments = {field: f"{rng.choice(_NOUNS)} {call_id}" for field in schema["parameters"]["properties"]}
        calls.append({"id": call_id, "type": "function", "function": {"name": schema["name"], "arguments": arguments}})
        results.append({"role": "tool", "tool_call_id": call_id, "content": f"{call_id} gave: {_prose(rng, 3)}"})
    return [_reply("", label, rng) | {"tool_calls": calls}, *results]


def squad() -> Row:
    """Five questions on each paragraph, in SQuAD's layout. Each asks for the words that follow some others."""
    rng, numbers = random.Random(0), count()

    def question(context: str) -> Row:
        words = context.split(" ")
        at = rng.randrange(4, len(words) - 3)
        answer = {"text": " ".join(words[at : at + rng.randint(1, 3)]), "answer_start": len(" ".join(words[:at])) + 1}
        asked = f"What comes after “{' '.join(words[at - 4 : at])}”?"
        return {"id": str(next(numbers)), "question": asked, "answers": [answer]}

    def paragraph(context: str) -> Row:
        return {"context": context, "qas": [question(context) for _ in range(5)]}

    return {"data": [{"paragraphs": list(map(paragraph, article[:5]))} for article in _articles()]}
