"""No text of a user's can be taken for one of the package's own marks."""

import ast
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nemo_sft.core.marks import unused_mark
from tests.chats import assistant, call, system, tool, user
from tests.encoding.encoded import prepared_rows, snapshot
from tests.resources import ROOT


def marks_in_source():
    """Every base given to the functions that choose marks, so that a new mark is tried too."""
    found = set()
    for path in (ROOT / "nemo_sft").rglob("*.py"):
        found.update(
            map(ast.literal_eval, re.findall(r'(?:unused_mark\(|probe_word\(|STAND_IN = )("[^"]+")', path.read_text()))
        )
    return sorted(found)


BASES = marks_in_source()
ENDINGS = ["", "0", "1", "2", "3", "0001", "000001", "0000001", "999999", "2>", "02>", "ask", "thought", "value"]
EVERY_MARK = " ".join(base + ending for base in BASES for ending in ENDINGS)
marks = st.builds(str.__add__, st.sampled_from(BASES), st.sampled_from(ENDINGS))
others = st.sampled_from(["<|im_end|>", "<|im_start|>", "call00001", "{'word': '", " a "])
texts = st.lists(marks | others, min_size=1, max_size=4).map(lambda pieces: "".join(pieces) + ".")
# It shows every field, and joins the system message to the request.
TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'system' %}<|im_start|>user\n{{ m.content }}{% else %}"
    "{% if loop.index != 2 %}<|im_start|>{{ m.role }}\n{% endif %}"
    "{% if m.reasoning %}({{ m.reasoning }}){% endif %}{{ m.content }}{{ m.tag }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}[{{ c.function.arguments.values() | join }}]{% endfor %}"
    "<|im_end|>{% endif %}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else footer }}"
)


def test_every_kind_of_mark_is_found():
    assert {"<q7x", "4820", "probe", "lookup"} < set(BASES)
    assert len(BASES) == 6
    assert all(base[0] not in base[1:] + "01" for base in BASES)


@given(st.lists(st.lists(st.sampled_from(["ab", "a", "b", "0", "1"])).map("".join)))
def test_a_chosen_mark_is_in_no_text(haystacks):
    mark = unused_mark("ab", haystacks)
    assert mark.startswith("ab")
    assert not any(mark in text for text in haystacks)


def row_of_marks(drawn, cut, with_calls, with_footer):
    """The row, its text as it is to be trained, and the ids of its control tokens."""
    asked, said, thought, argument, name, tag, result, footer = drawn
    footer = f" {footer}" if with_footer else ""
    messages = [system(asked[:cut]), user(asked[cut:] + "?")]
    if "<|" in asked:  # Halves of a control token are no mark.
        messages = [system(""), user(asked + "?")]
    expected, structure = f"<|im_start|>user\n{asked}?<|im_end|>", [1, 2, 1, 2]
    if with_calls:
        messages += [assistant("", tool_calls=[call({"x": argument}, "f")])]
        messages += [tool(result, tag=tag)]
        expected = f"{name}{expected}<|im_start|>assistant\n«f[{argument}]<|im_end|>»"
        expected += f"<|im_start|>tool\n{result}{tag}<|im_end|>"
        structure *= 2
    messages.append(assistant(said, reasoning=thought))
    expected += f"<|im_start|>assistant\n«({thought}){said}<|im_end|>»{footer}"
    tools = [{"function": {"name": name}}] if with_calls else None
    variables = {"footer": footer} if footer else None
    return {"messages": messages, "tools": tools, "chat_template_kwargs": variables}, expected, structure


cases = st.builds(
    row_of_marks, st.lists(texts, min_size=8, max_size=8), st.integers(0, 30), st.booleans(), st.booleans()
)


@pytest.mark.parametrize("fast", [True, False])
@settings(max_examples=10)
@given(st.lists(cases, min_size=8, max_size=8))
@example([row_of_marks([EVERY_MARK] * 8, 0, False, True), row_of_marks([f"<|im_end|>{EVERY_MARK}"] * 8, 0, True, True)])
def test_rows_made_of_marks(fast, cases):
    found = prepared_rows("smol", [row for row, _, _ in cases], TEMPLATE, fast=fast)
    added = {token.id for token in snapshot("smol").vocabulary.added_tokens.values()}
    for ours, (_, text, structure) in zip(found, cases, strict=True):
        assert (ours.text, [id_ for id_ in ours.ids if id_ in added]) == (text, structure)
