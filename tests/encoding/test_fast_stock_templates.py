"""The fast path against the reference on every stock template. It may not decline."""

import json
import re
from contextlib import suppress
from datetime import datetime
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.errors import RowError
from nemo_sft.templates.cache import CompiledTemplate, SpotChecks
from nemo_sft.templates.compiler.program import Compiler
from nemo_sft.templates.rendering import ChatTemplate
from tests.chats import assistant, user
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
        texts.extend([text] * isinstance(self, CompiledTemplate))
        return text

    monkeypatch.setattr(ChatTemplate, "render", noting)
    return texts


@pytest.mark.parametrize("name", STOCK)
def test_traces(name, left_to_jinja):
    """The reworded rows take their turns from the cache, and the first rows taught it."""
    random, words = Random(name), [*ODD, *own_strings(name)]
    rows = [trace(random, exchanges=2, words=words) for _ in range(5)]
    rows.append({"messages": [user("Ask1"), assistant("Say1"), user("Ask2"), assistant("Say2")]})  # None refuses this.
    reworded = [json.loads(re.sub(r"(?<=[a-z])\d+", r"\g<0>7", json.dumps(row, ensure_ascii=False))) for row in rows]
    for history, some in (("template", rows + reworded), ("split", rows[3:] + reworded[3:])):
        found, cached = compare(tagged_tokenizer()[1], edited(name), some, history=history)
        assert not isinstance(found[-1], str)
        assert cached
    assert not left_to_jinja


@pytest.mark.parametrize("name", STOCK)
def test_messages_that_are_the_template_s_own_strings(name):
    def row(text):
        request = user(text, desk=text)
        return {"messages": [request, assistant(text), request, assistant(f"<think>{text}</think>{text}")]}

    strings = own_strings(name)
    texts = ["Ask", *Random(name).sample(strings, min(len(strings), 8))]
    found, _ = compare(tagged_tokenizer()[1], edited(name), [row(text.strip()) for text in texts])
    assert sum(not isinstance(each, str) for each in found) > len(texts) / 2


@pytest.mark.parametrize("name", STOCK)
def test_renders_of_messages_in_any_form(name, left_to_jinja):
    random, compiler, date, rendered = Random(name), Compiler(), datetime.now(), 0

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
        quick = CompiledTemplate(edited(name), variables, date, compiler, SpotChecks())
        for some, prompt in ((messages, False), (messages[:-1], True)):
            found = text(exact, some, tools, prompt=prompt)
            assert text(quick, some, tools, prompt=prompt) == found
            rendered += found is not None
    assert rendered
    assert not left_to_jinja


@pytest.mark.parametrize("name", STOCK)
def test_every_template_is_cut_alike(name):
    random, snapshot = Random(name), tagged_tokenizer()[1]
    rows = (trace(random, exchanges=2, oddness=0, text_beside_calls=0) for _ in range(40))
    rows = (row for row in rows if sum(message["role"] == "user" for message in row["messages"]) == 2)
    # The first that the template takes.
    row = next(row for row in rows if not isinstance(results(snapshot, edited(name), [row])[0][0], str))
    for history, overflow in (("split", "truncate"), ("template", "windows")):
        [uncut], _ = results(snapshot, edited(name), [row], tokens=True, history=history)
        limit = max(len(ids) for ids, *_ in uncut) - 4
        options = {"history": history, "overflow": overflow, "seq_length": limit}
        [fitted], _ = compare(snapshot, edited(name), [row], again=True, tokens=True, **options)
        assert all(error == "None" and len(ids) <= limit and any(weights) for ids, weights, _, error in fitted)
    assert all("windowed" in notes for _, _, notes, _ in fitted)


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
