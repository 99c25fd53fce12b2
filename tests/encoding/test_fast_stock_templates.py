"""The fast path against the reference on every stock template. It may not decline."""

import json
import re
from contextlib import suppress
from datetime import datetime
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import RowError
from nemo_sft.templates.boundaries import ScaffoldMatcher
from nemo_sft.templates.fast.checks import Checks
from nemo_sft.templates.fast.memory import Memory
from nemo_sft.templates.fast.quick_template import QuickTemplate
from nemo_sft.templates.fast.scaffolds import Scaffolds
from nemo_sft.templates.rendering import ChatTemplate
from nemo_sft.templates.turns import TurnFinder
from tests.chats import TOOLS
from tests.encoding.agent_rows import ODD, compare, results, trace, unchecked
from tests.encoding.stock import EOS, STOCK, edited, source, tagged_tokenizer

# Schemas that take the rarer branches of the templates which spell tools out.
PROPERTIES = {
    "mode": {"type": "string", "enum": ["a", "b"], "default": "a", "description": "How."},
    "Rows": {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}},
    "either": {"oneOf": [{"type": "number"}, {"type": "boolean", "description": "On."}], "nullable": True},
    "place": {"type": "object", "properties": {"tags": {"type": ["string", "null"]}}, "additionalProperties": False},
}


def own_strings(name):
    """Each string that the template might search for."""
    return sorted({text for _, text in re.findall(r"""(['"])([^'"\\\n]{2,24})\1""", source(name)) if text.strip()})


@pytest.fixture
def left_to_jinja(monkeypatch):
    """The renders that a quick template handed on, and that Jinja did not refuse."""
    render, texts = ChatTemplate.render, []

    def noting(self, *given, **named):
        text = render(self, *given, **named)
        texts.extend([text] * isinstance(self, QuickTemplate))
        return text

    monkeypatch.setattr(ChatTemplate, "render", noting)
    return texts


@pytest.mark.parametrize("name", STOCK)
def test_traces(name, left_to_jinja):
    random, snapshot = Random(name), tagged_tokenizer()[1]
    rows = [trace(random, exchanges=2, words=[*ODD, *own_strings(name)]) for _ in range(12)]
    for history, some in (("template", rows), ("split", rows[:5])):
        found, _ = compare(snapshot, edited(name), some, again=True, history=history)
    assert not all(isinstance(each, str) for each in found)
    assert not left_to_jinja


@pytest.mark.parametrize("name", STOCK)
def test_a_trace_with_other_words_needs_no_search(name):
    """Unless a reply has both text and calls, which some templates write in the other order."""
    random, snapshot = Random(name), tagged_tokenizer()[1]
    rows = [trace(random, oddness=0, text_beside_calls=0) for _ in range(8)]
    rows = [{"messages": row["messages"], "tools": TOOLS} for row in rows]
    rows = [row for row in rows if not any(m["content"] and m.get("tool_calls") for m in row["messages"])]
    with unchecked():
        found, _ = results(snapshot, edited(name), rows)
        rows = [row for row, drafts in zip(rows, found, strict=True) if not isinstance(drafts, str)]
        reworded = [json.loads(re.sub(r"(?<=[a-z])\d+", r"\g<0>7", json.dumps(row))) for row in rows]
        _, learning = results(snapshot, edited(name), rows)
        found, paths = results(snapshot, edited(name), rows + reworded)
    assert paths["quick search"] == learning["quick search"]
    assert paths["turn scaffold"] - learning["turn scaffold"] == len(rows)
    assert found[len(rows) :] == results(snapshot, edited(name), reworded, fast=False)[0]


@pytest.mark.parametrize("name", STOCK)
def test_renders_of_messages_in_any_form(name, left_to_jinja):
    random, memory, date, rendered = Random(name), Memory(), datetime.now(), 0

    def text(template, *row, prompt):
        with unchecked(), suppress(RowError):
            return template.render(*row, prompt=prompt)

    for number in range(12):
        messages, tools = trace(random, exchanges=2)["messages"], []
        if number % 3 == 0:
            messages = [{**m, "content": [{"type": "text", "text": m["content"]}, {"type": "image"}]} for m in messages]
        for key in random.sample(sorted(PROPERTIES), number % 4):
            schema = {"type": "object", "properties": {key: PROPERTIES[key]}, "required": [key]}
            tools.append({"type": "function", "function": {"name": key, "description": "Does.", "parameters": schema}})
        variables = {"bos_token": EOS, "eos_token": EOS, **random.choice([{}, {"enable_thinking": number < 6}])}
        exact = ChatTemplate(edited(name), variables, date)
        quick = QuickTemplate(edited(name), variables, date, memory, Checks())
        for some, prompt in ((messages, False), (messages[:-1], True)):
            found = text(exact, some, tools, prompt=prompt)
            assert text(quick, some, tools, prompt=prompt) == found
            rendered += found is not None
    assert rendered
    assert not left_to_jinja


@pytest.mark.parametrize("name", STOCK)
def test_every_template_is_cut_alike(name):
    random, snapshot = Random(name), tagged_tokenizer()[1]
    rows = [trace(random, exchanges=2, oddness=0, text_beside_calls=0) for _ in range(12)]
    whole, _ = results(snapshot, edited(name), rows, tokens=True)
    row, length = max(
        ((row, len(found[0][0])) for row, found in zip(rows, whole, strict=True) if not isinstance(found, str)),
        key=lambda pair: len(pair[0]["messages"]),
    )
    for history, overflow in (("split", "truncate"), ("template", "windows")):
        options = {"history": history, "overflow": overflow, "seq_length": length - 12}
        [fitted], _ = compare(snapshot, edited(name), [row], again=True, tokens=True, **options)
    assert any("windowed" in notes or error != "None" for _, _, notes, error in fitted)


@settings(max_examples=25)
@given(
    st.sampled_from(STOCK),
    st.randoms(use_true_random=True),
    st.sampled_from(["template", "split", "rounds"]),
    st.sampled_from(["truncate", "windows", "fit"]),
    st.sampled_from(["assistant", "last_turn", "full"]),
)
def test_cut_traces(name, random, history, overflow, loss_on):
    rows = [trace(random, exchanges=4, words=[*ODD, *own_strings(name)]) for _ in range(2)]
    options = {"history": history, "overflow": overflow, "loss_on": loss_on, "seq_length": random.randint(60, 500)}
    compare(tagged_tokenizer()[1], edited(name), rows, again=True, tokens=True, **options)


@pytest.mark.parametrize("name", STOCK)
def test_scaffolds_survive_the_template_s_own_strings(name):
    template = ChatTemplate(edited(name), {"bos_token": EOS, "eos_token": EOS}, datetime.now())
    finder = TurnFinder(template, ScaffoldMatcher([]), with_tools=False)
    scaffolds, served, strings = Scaffolds(finder, finder), 0, own_strings(name)
    for text in map(str.strip, ["Ask", *strings]):
        request = Message("user", text, extra={"desk": text})
        messages = [request, Message("assistant", text), request, Message("assistant", f"<think>{text}</think>{text}")]
        if found := scaffolds.find(messages):
            assert found.own_text == finder.render(messages, None)
            served += 1
    assert served > len(strings) / 2
    assert not scaffolds.disagreed
