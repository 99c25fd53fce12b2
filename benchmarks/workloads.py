"""What preparation.py measures: a corpus, a way to rewrite its rows, a tokenizer, and whom to compare with."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, Literal, NamedTuple

from corpora import SMOLLM2
from made_up import Row


def _replies(row: Row) -> list[Row]:
    return [message for message in row["messages"] if message["role"] == "assistant"]


def with_inline_reasoning(rows: Iterator[Row]) -> Iterator[Row]:
    """The first half of each reply becomes its reasoning."""
    for row in rows:
        for reply in _replies(row):
            text = reply["content"]
            reply["content"] = f"<think>\n{text[: len(text) // 2]}\n</think>\n\n{text[len(text) // 2 :].lstrip()}"
        yield row


def with_names(rows: Iterator[Row]) -> Iterator[Row]:
    for number, row in enumerate(rows):
        yield {"messages": [message | {"name": f"{message['role']}_{number}"} for message in row["messages"]]}


def with_variables(rows: Iterator[Row]) -> Iterator[Row]:
    """Qwen3's template tests the first of these, and Llama 3.1's prints the second."""
    for number, row in enumerate(rows):
        yield row | {"chat_template_kwargs": {"enable_thinking": number % 2 == 0, "date_string": f"Day {number}"}}


def in_long_chats(rows: Iterator[Row], turns: int) -> Iterator[Row]:
    """Each row's first exchange becomes a turn, with reasoning."""
    while len(some := list(islice(rows, turns))) == turns:
        messages = []
        for row in some:
            request = next(message for message in row["messages"] if message["role"] == "user")
            text = _replies(row)[0]["content"]
            reply = {"reasoning_content": text[: len(text) // 2], "content": text[len(text) // 2 :].lstrip()}
            messages += [request, {"role": "assistant", **reply}]
        yield {"messages": messages}


class Workload(NamedTuple):
    title: str
    corpus: Literal["chats", "traces"]
    rows: int
    seq_length: int = 2048
    rewrite: Callable[[Iterator[Row]], Iterator[Row]] | None = None
    # If not 1, each row is made of this many of the corpus's.
    turns: int = 1
    # None for Qwen3's, or whatever stands in for it.
    tokenizer: str | None = None
    # One of TRL's stock templates, in place of the tokenizer's own.
    template: str | None = None
    options: Mapping[str, Any] = {}
    # TRL; our default options; fast=False; or ourselves on ten times the turns.
    against: Literal["trl", "default", "reference", "turns"] = "trl"


_AGENT = Workload("Agent traces, Qwen3", "traces", 20_000, 4096)
_CHAT = Workload("Chats, Qwen3", "chats", 100_000)
_VARIABLES = Workload("Variables on every row, Qwen3", "chats", 10_000, rewrite=with_variables, against="reference")
_WHOLE = {"options": {"history": "template"}, "against": "default"}
_TURNS = Workload("", "chats", 0, 512, options={"on_unsupervised": "drop"}, against="turns")
WORKLOADS = {
    "agent": _AGENT,
    "agent-whole": _AGENT._replace(title='Agent traces, Qwen3, history="template"', **_WHOLE),
    "agent-glm": _AGENT._replace(title="Agent traces, GLM-4.5's template", template="glm4moe"),
    "agent-gemma": _AGENT._replace(title="Agent traces, Gemma 4's template", template="gemma4"),
    "chat-smollm2": _CHAT._replace(title="Chats, SmolLM2", tokenizer=SMOLLM2),
    "chat-qwen3": _CHAT,
    "chat-whole": _CHAT._replace(title='Chats, Qwen3, history="template"', **_WHOLE),
    "think": _CHAT._replace(title="Chats with inline `<think>`, Qwen3", rewrite=with_inline_reasoning),
    "name": _CHAT._replace(title="Chats with a `name` key, Qwen3", rewrite=with_names),
    "kwargs": _VARIABLES,
    "kwargs-printed": _VARIABLES._replace(title="Variables on every row, Llama 3.1's template", template="llama3_1"),
    "turns": _TURNS._replace(title="4 turns at 512 tokens, Qwen3", rows=1000, turns=4),
    "turns-long": _TURNS._replace(title="40 turns at 512 tokens, Qwen3", rows=100, turns=40),
}
