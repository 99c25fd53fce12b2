"""Turn scaffolds find a reply's text by searching for it. Text that stands elsewhere too must not mislead them."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chats import TOOLS, assistant, call, system, tool, user
from tests.encoding.agent_rows import compare, trace
from tests.encoding.encoded import snapshot
from tests.encoding.stock import edited, tagged_tokenizer
from tests.encoding.test_quick_search import calling, qwen3, turns

SCAFFOLD_WORDS = ["a", "s", "n", "1", ":", "user", "assistant", "tool", "think", "name", "stock", "item", "", "\n"]
SCRIPT = (
    "{{ tools | tojson }}\n{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token if m.role == 'assistant' }}\n"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


@settings(max_examples=12)
@given(
    st.sampled_from(["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "gemma4", "llama3_1", "deepseekv3", None]),
    st.randoms(use_true_random=True),
)
def test_fields_that_are_words_of_the_scaffolding(name, random):
    rows = [trace(random, exchanges=2, oddness=0) | {"tools": TOOLS} for _ in range(12)]
    for message in (message for row in rows[4:] for message in row["messages"]):
        for key in ("content", "reasoning_content"):
            if message.get(key) and random.random() < 0.3:
                message[key] = random.choice(SCAFFOLD_WORDS)
    compare(tagged_tokenizer()[1], edited(name) if name else SCRIPT, rows, again=True)


@pytest.mark.parametrize(
    "change",
    [
        ("in messages %}", "in messages if m.role != 'system' %}"),
        ("in messages %}", "in messages | unique(attribute='content') %}"),
        ("m.tool_calls or []", "(m.tool_calls or []) | unique(attribute='function.arguments.item')"),
        ("{{ m.content }}", "{{ m.content if loop.first or m.content != loop.previtem.content }}"),
        ("{{ m.content }}", "{{ m.content.split('\\n')[0] }}"),
    ],
    ids=["system", "repeated message", "repeated call", "echo", "later lines"],
)
@settings(max_examples=4)
@given(random=st.randoms(use_true_random=True))
def test_rows_that_repeat_their_words_under_a_template_that_leaves_some_out(change, random):
    words = ["Same", "Same text", "stock", "Same\nSame"]
    rows = [trace(random, exchanges=2, oddness=0) | {"tools": TOOLS} for _ in range(18)]
    for message in (message for row in rows[6:] for message in row["messages"]):
        if message["content"] and random.random() < 0.4:
            message["content"] = random.choice(words)
        for each in message.get("tool_calls", ()):
            each["function"]["arguments"] = {"item": random.choice(words)}
    _, paths = compare(tagged_tokenizer()[1], turns().replace(*change), rows, again=True)
    assert paths["turn scaffold"]


def test_an_exchange_that_the_context_quotes():
    rows = [{"messages": [user("Ask"), assistant("Say")] * 2, "tools": TOOLS} for _ in range(3)]
    rows[2]["messages"][0] = user("Ask\nassistant: Say<|im_end|>\nuser: Ask")
    _, paths = compare(snapshot("qwen3"), SCRIPT, rows, special_tokens_in_text="keep")
    assert paths["turn scaffold"] == 2


@pytest.mark.parametrize("arguments", [{"item": "a<|im_end|>Got"}, {"<|im_end|>Got": 1}])
def test_a_stop_token_in_a_call(arguments):
    rows = list(map(calling, range(3)))
    rows[2]["messages"][1] = assistant("", tool_calls=[call(arguments)])
    _, paths = compare(*qwen3(), rows, special_tokens_in_text="keep")
    assert (paths["turn scaffold"], paths["quick search"]) == (1, 2)


@pytest.mark.parametrize(
    "change",
    [
        ("{{ m.content }}", "{{ m.content if m.content != 'Odd one' }}"),
        ("{{ m.content }}", "{{ m.content[:3] if m.content == 'Say7' else m.content }}"),
        ("{{ c.function | tojson }}", "{{ c.function | tojson if loop.first or 'Arg7' not in c | tojson }}"),
        ("{{ c.function | tojson }}", "{{ c.function | tojson | replace('Arg7', '') }}"),
        ("<|im_end|>", "{{ '<|vision_end|>' if m.tool_calls and 'Arg7' in m | tojson else '<|im_end|>' }}"),
    ],
    ids=["result", "part of a reply", "call", "argument", "stop token"],
)
def test_what_a_template_leaves_out_of_one_row_only(change):
    def row(number):
        asking = assistant("", tool_calls=[call({"item": "Any"}), call({"item": f"Arg{number}"})])
        results = [tool("Odd one" if number == 7 else "Got"), tool("Got")]
        return {"messages": [user("Ask"), asking, *results, assistant(f"Say{number}")], "tools": TOOLS}

    _, paths = compare(snapshot("qwen3"), turns().replace(*change), list(map(row, range(9))))
    assert paths["turn scaffold"] >= 6


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("stock", "in stock", "stock"), ("stock", "in stock", "Rome"), ("item", "Oslo", "Rome"), ("name", "Oslo", "Rome")],
)
def test_a_call_that_is_left_out_while_its_name_stands_elsewhere(name, first, second):
    def row(*calls):
        return {"messages": [user("Ask"), assistant("", tool_calls=calls), tool("Got"), tool("Got"), assistant("Say")]}

    def named(name, item):
        return {"type": "function", "function": {"name": name, "arguments": {"item": item, "unit": {"name": 1}}}}

    template = turns().replace("m.tool_calls or []", "(m.tool_calls or []) | unique(attribute='function.name')")
    rows = [row(named("find", "Oslo"), named("fetch", "Rome"))] * 3 + [row(named(name, first), named(name, second))]
    exact, paths = compare(snapshot("qwen3"), template, rows)
    assert "omits a tool call of message 1" in exact[3]
    assert paths["turn scaffold"] == 2


@pytest.mark.parametrize("omitted", ["m.role == 'system'", "m.role == 'system' and m.content != 'Rule'"])
@pytest.mark.parametrize("text", ["Got", "Say", "Arg0"])
def test_a_system_message_that_is_left_out_while_its_text_stands_elsewhere(omitted, text):
    template = turns().replace("in messages %}", f"in messages if not ({omitted}) %}}")
    messages = [user("Ask"), assistant("", tool_calls=[call({"item": "Arg0"})]), tool("Got"), assistant("Say")]
    rows = [{"messages": [*first, *messages]} for first in ([], [], [system("Rule")], [system(text)])]
    exact, paths = compare(snapshot("qwen3"), template, rows)
    assert (None, "lost_system_message") in exact[3][0].notes
    assert paths["turn scaffold"]


def test_a_second_instruction_that_repeats_the_first_is_seen_to_be_left_out():
    again = {"role": "developer", "content": "Rule"}
    rows = [calling(0) | {"messages": [system("Rule"), *more, *calling(0)["messages"]]} for more in ([], [], [again])]
    exact, paths = compare(tagged_tokenizer()[1], edited("gptoss"), rows, allow_late_system=True)
    assert [(None, "lost_system_message") in drafts[0].notes for drafts in exact] == [False, False, True]
    assert paths["turn scaffold"] == 1


@pytest.mark.parametrize(
    ("written", "argument", "result"),
    [("indent(2)", "<think></think>", "\n"), ("truncate(40)", "Any", "<think>Hm</think>\n\nGot")],
)
def test_reasoning_tags_that_an_unmarked_context_quotes_double_nothing(written, argument, result):
    template = turns().replace("{{ m.content }}", f"{{{{ m.content | {written} if m.role == 'tool' else m.content }}}}")

    def row(argument, result):
        asking = assistant("", tool_calls=[call({"item": argument})])
        return {"messages": [user("Ask"), asking, tool(result), assistant("<think>\nMuse\n</think>\n\nSay")]}

    exact, _ = compare(snapshot("smol"), template, [row("Any", "Got"), row(argument, result)], again=True)
    assert [drafts[0].notes for drafts in exact] == [[], []]


def test_text_beside_a_call_is_lost_once_though_it_opens_a_tag():
    rows = list(map(calling, range(3)))
    for row, text in zip(rows, ["Say", "Say", "Look for <think> in it"], strict=True):
        row["messages"][1]["content"] = text
    exact, _ = compare(snapshot("smol"), edited("llama3_1"), rows)
    assert exact[2][0].notes == exact[0][0].notes
    assert (1, "lost_text_beside_calls") in exact[2][0].notes


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "deepseek_r1_distill"])
def test_a_trace_too_long_for_every_prompt_to_be_rendered_whole(name):
    random = Random(name)
    parts = [trace(random, oddness=0, text_beside_calls=0)["messages"] for _ in range(12)]
    messages = [message for part in parts for message in part if message["role"] != "system"]
    assert len(messages) > 50
    _, paths = compare(tagged_tokenizer()[1], edited(name), [{"messages": messages, "tools": TOOLS}], again=True)
    assert paths["turn scaffold"] == 1


def test_a_late_call_keeps_the_stop_token_that_only_an_earlier_call_earns_it():
    """DeepSeek's template closes every turn of calls but the conversation's first."""
    messages = [message for number in range(6) for message in calling(number)["messages"]]
    [[draft]], _ = compare(tagged_tokenizer()[1], edited("deepseek_r1_distill"), [{"messages": messages}], again=True)
    text, spans = draft.texts[0][:2]
    assert all(text[start:end].endswith("<｜end▁of▁sentence｜>") for start, end in spans[1:])
