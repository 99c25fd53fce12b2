"""Traces on the fast path: the reference's rows, in work that follows the text."""

from random import Random
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import make_sft_dataset, read_report
from nemo_sft.encoding import prefixes
from nemo_sft.templates.fast import quick_search
from nemo_sft.templates.fast.memory import Memory
from nemo_sft.templates.fast.quick_template import QuickTemplate
from nemo_sft.templates.fast.scaffolds import Scaffolds
from tests.chats import TOOLS, assistant, call, system, tool, user
from tests.encoding.agent_rows import compare, results, trace
from tests.encoding.encoded import snapshot

pytestmark = pytest.mark.filterwarnings("ignore:In .* rows")

TURNS = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}HEADER\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nPROMPT{% endif %}"
)


def turns(header="", prompt=""):
    return TURNS.replace("HEADER", header).replace("PROMPT", prompt)


def qwen3():
    return snapshot("qwen3"), snapshot("qwen3").vocabulary.chat_template


def calling(number, result="Got"):
    asking = assistant("", tool_calls=[call({"item": f"Arg{number}"})])
    return {"messages": [user(f"Ask{number}"), asking, tool(result), assistant("Say")], "tools": TOOLS}


def long_chat(count, thought=lambda turn: f"Muse{turn}"):
    messages = [system("Rule")]
    for turn in range(count):
        reasoning = {"reasoning_content": text} if (text := thought(turn)) else {}
        messages += [user(f"Ask{turn} " + "word " * (turn * 7 % 23)), assistant(f"Say{turn}", **reasoning)]
    return {"messages": messages}


@pytest.mark.parametrize("options", [{}, {"history": "split"}, {"history": "split", "overflow": "windows"}], ids=str)
def test_whole_datasets_are_equal(options):
    random = Random(1)
    rows = [trace(random) for _ in range(24)]
    options = {"seq_length": 330, "on_unsupervised": "drop", "on_invalid": "drop", "ignore": ["name"], **options}
    quick, exact = (make_sft_dataset(rows, snapshot("qwen3"), fast=flag, **options) for flag in (True, False))
    assert quick.to_dict() == exact.to_dict()
    ours, theirs = read_report(quick), read_report(exact)
    assert (ours.notes, ours.dropped) == (theirs.notes, theirs.dropped)
    assert "reference search" not in ours.paths


@pytest.mark.parametrize("history", ["template", "split"])
@pytest.mark.parametrize(
    "template",
    [
        turns(prompt="{{ 'Hurry.' if 'Odd' in messages[-1].content }}"),
        turns(header="{{ '!' if add_generation_prompt and 'Odd' in messages[-1].content }}"),
        turns(header="{{ '!' if loop.first and messages | length == 3 and messages[-1].content | length == 7 }}"),
        turns(header="{{ '!' if add_generation_prompt and loop.first }}", prompt="{{ 'Odd' in messages[-1].content }}"),
        turns().replace("<|im_end|>", "{{ '?' if loop.last and 'Arg7' in m | tojson }}<|im_end|>"),
    ],
    ids=["prompt's end", "prompt's history", "length", "both", "last turn"],
)
def test_one_odd_row_among_many_of_its_shape(template, history):
    rows = [calling(number, "Odd one" if number == 7 else "Got") for number in range(9)]
    compare(snapshot("qwen3"), template, rows, history=history)


@pytest.mark.parametrize(
    "reply",
    [
        lambda n: assistant(f"<think>\nMuse{n}\n</think>\n\nSay{n}"),
        lambda n: assistant(f"Muse{n}\n</think>\nSay{n}"),
        lambda n: assistant(f"Say{n}", name=f"Who{n}", final=True),
    ],
    ids=["inline", "unopened", "extra keys"],
)
def test_plain_chats_need_no_render_for_reasoning_or_extra_keys(reply, monkeypatch):
    checked, is_render = [], Scaffolds._is_render
    monkeypatch.setattr(Scaffolds, "_is_render", lambda *given: checked.append(given[3][0]) or is_render(*given))
    _, paths = compare(*qwen3(), [{"messages": [user(f"Ask{n}"), reply(n)] * 2} for n in range(20)])
    assert not paths["quick search"]
    assert set(checked) == {"Ask0"}


@pytest.mark.parametrize(
    "header",
    ["{{ ' ' + m.name if m.name }}", "{{ '!' if m.name == 'Who7' }}", "{{ '!' if '>Say7' in m.content }}"],
)
def test_a_template_that_reads_a_key_or_across_a_tag(header):
    rows = [{"messages": [user("Ask"), assistant(f"<think>a</think>Say{n}", name=f"Who{n}")]} for n in range(9)]
    compare(snapshot("qwen3"), turns(header), rows)


@pytest.mark.parametrize(
    "keyed", ["{A: 1, B: 1}", "dict([[A, 1], [B, 1]])", "dict.fromkeys([A, B])", "[A, B] | unique | list"]
)
def test_a_template_that_tells_whether_two_fields_are_equal(keyed):
    both = keyed.replace("A", "messages[0].name").replace("B", "messages[0].desk")
    rows = [
        {"messages": [user("Ask", name="Who", desk="Who" if n == 7 else "Else"), assistant("Say")]} for n in range(9)
    ]
    compare(snapshot("qwen3"), f"{{{{ ({both}) | length }}}}{turns()}", rows)


@pytest.mark.parametrize("oddity", ["late system message", "requests that pass for results", "one length is refused"])
def test_long_conversations_whose_endings_would_mislead(oddity, monkeypatch):
    if oddity != "one length is refused":  # That alone needs every prefix rendered.
        monkeypatch.setattr(prefixes, "_EACH_RENDERED", 20)
    tokenizer, template = qwen3()
    messages = long_chat(16)["messages"]
    if oddity == "late system message":
        for at in (25, 21, 17):
            messages.insert(at, system("Late " * 40))
    elif oddity == "requests that pass for results":
        for message in messages[11:25:2]:
            message["content"] = f"<tool_response>{message['content']}{' more' * 30}</tool_response>"
    else:
        template += "{{ raise_exception('no') if messages | length == 23 }}"
    options = {"history": "split", "seq_length": 48, "special_tokens_in_text": "keep", "allow_late_system": True}
    compare(tokenizer, template, [{"messages": messages}], tokens=True, **options)


def test_a_row_s_own_variables_are_not_traced(monkeypatch):
    monkeypatch.delattr(Scaffolds, "__init__")
    rows = [{"messages": [user("Ask"), assistant("Say")], "chat_template_kwargs": {"mark": n}} for n in range(5)]
    found, _ = compare(snapshot("qwen3"), turns("{{ mark }}", "").replace("assistant\n", "assistant{{ mark }}\n"), rows)
    assert all(f"user{n}" in drafts[0].texts[0].text for n, drafts in enumerate(found))


def test_variables_that_the_template_does_not_read_cost_no_search():
    rows = [calling(n) | {"chat_template_kwargs": {"enable_thinking": n % 2 == 0, "ticket": n}} for n in range(12)]
    _, paths = compare(*qwen3(), rows)
    assert (paths["quick search"], paths["turn scaffold"]) == (4, 8)


def test_tools_that_are_changed_in_place_between_rows():
    tools = [{"name": "first"}]

    def rows():
        for name in ("first", "second"):
            tools[0]["name"] = name
            yield {"messages": [user("Ask"), assistant("Say")], "tools": tools}

    found, _ = results(*qwen3(), rows())
    assert ["second" in drafts[0].texts[0].text for drafts in found] == [False, True]


@pytest.mark.parametrize("fault", ["render", "search"])
def test_a_disagreement_discards_the_fast_path(fault, monkeypatch):
    if fault == "render":
        monkeypatch.setattr(Memory, "json", lambda self, value: repr(value) + "0")
    else:
        monkeypatch.setattr(quick_search._QuickSearch, "_probe_end", lambda *given: (1, True))
    rows = list(map(calling, range(3)))
    dataset = make_sft_dataset(rows, snapshot("qwen3"))
    assert "fast path disagreed" in str(read_report(dataset))
    assert dataset.to_dict() == make_sft_dataset(rows, snapshot("qwen3"), fast=False).to_dict()


@settings(max_examples=6)
@given(st.integers(10, 22), st.integers(20, 160), st.sets(st.integers(0, 22), max_size=4), st.booleans())
@pytest.mark.parametrize("each_rendered", [0, prefixes._EACH_RENDERED])
def test_long_conversations_are_split_from_their_endings_alike(
    each_rendered, count, limit, thoughtless, keeps_empty_blocks
):
    tokenizer, template = qwen3()
    if not keeps_empty_blocks:  # A reply with no reasoning then stands in longer examples too.
        template = template.replace("loop.last or (not loop.last and reasoning_content)", "reasoning_content")
    row = long_chat(count, lambda turn: None if turn in thoughtless else f"Muse{turn}")
    with patch.object(prefixes, "_EACH_RENDERED", each_rendered):
        compare(tokenizer, template, [row], tokens=True, history="split", seq_length=limit)


@pytest.mark.parametrize("overflow", ["truncate", "windows"])
def test_the_text_that_splitting_tokenises_follows_the_turns(overflow, monkeypatch):
    tokenizer, template = qwen3()
    encode, sizes = type(tokenizer).encode, []

    def counting(self, batch):
        sizes[-1] += sum(len(each.text) for each in batch)
        return encode(self, batch)

    monkeypatch.setattr(type(tokenizer), "encode", counting)
    for count in (25, 100):
        sizes.append(0)
        options = {"history": "split", "seq_length": 64, "overflow": overflow}
        [examples], _ = results(tokenizer, template, [long_chat(count)], tokens=True, **options)
        assert len(examples) == count
    assert sizes[1] < 5.5 * sizes[0]


def test_the_messages_that_splitting_renders_follow_the_turns(monkeypatch):
    render, sizes = QuickTemplate.render, []

    def counting(self, messages, *given, **named):
        sizes[-1] += len(messages)
        return render(self, messages, *given, **named)

    monkeypatch.setattr(QuickTemplate, "render", counting)
    for count in (150, 600):
        sizes.append(0)
        [drafts], _ = results(*qwen3(), [long_chat(count)], history="split", seq_length=64)
        assert len(drafts) == count
    assert sizes[1] < 4 * sizes[0]


def test_a_row_too_large_to_split_whole_is_split_from_its_endings(monkeypatch):
    options = {"tokens": True, "history": "split", "seq_length": 40, "fast": False}
    expected, _ = results(*qwen3(), [long_chat(40)], **options)
    monkeypatch.setattr(prefixes, "_MOST_CHARACTERS", 80_000)
    assert results(*qwen3(), [long_chat(40)], **options)[0] == expected
    assert "rewrites earlier turns" in results(*qwen3(), [long_chat(40)], **options | {"seq_length": None})[0][0]
