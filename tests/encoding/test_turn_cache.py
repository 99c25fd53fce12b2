"""The turn cache gives the search's result, also for an odd row, and where a reply's text stands elsewhere too."""

from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import make_sft_dataset, read_report
from nemo_sft.templates.compiler.runtime import TextCache
from nemo_sft.templates.turn_cache import _Walk
from tests.chats import TOOLS, assistant, call, system, tool, user
from tests.encoding.agent_rows import compare, qwen3, results, trace
from tests.encoding.encoded import snapshot
from tests.encoding.stock import edited, tagged_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:In .* rows")

SCAFFOLD_WORDS = ["a", "s", "n", "1", ":", "user", "assistant", "tool", "think", "name", "stock", "item", "", "\n"]
SCRIPT = (
    "{{ tools | tojson }}\n{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token if m.role == 'assistant' }}\n"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


TURNS = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}HEADER\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nPROMPT{% endif %}"
)


def turns(header="", prompt=""):
    return TURNS.replace("HEADER", header).replace("PROMPT", prompt)


def calling(number, result="Got"):
    asking = assistant("", tool_calls=[call({"item": f"Arg{number}"})])
    return {"messages": [user(f"Ask{number}"), asking, tool(result), assistant("Say")], "tools": TOOLS}


@pytest.mark.parametrize("options", [{}, {"history": "template"}, {"overflow": "truncate"}], ids=str)
def test_whole_datasets_are_equal(options):
    random = Random(1)
    rows = [trace(random) for _ in range(24)]
    options = {"seq_length": 330, "on_unsupervised": "drop", "on_invalid": "drop", "ignore": ["name"], **options}
    quick, exact = (make_sft_dataset(rows, snapshot("qwen3"), fast=flag, **options) for flag in (True, False))
    assert quick.to_dict() == exact.to_dict()
    ours, theirs = read_report(quick), read_report(exact)
    assert (ours.notes, ours.dropped) == (theirs.notes, theirs.dropped)
    assert "chats searched without the fast path" not in ours.paths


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
def test_inline_reasoning_and_extra_keys(reply):
    _, cached = compare(
        *qwen3(), [{"messages": [user(f"Ask{n}"), reply(n), user("Ask"), reply(n + 5)]} for n in range(3)]
    )
    assert cached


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


def test_a_row_s_own_variables():
    rows = [{"messages": [user("Ask"), assistant("Say")], "chat_template_kwargs": {"mark": n}} for n in range(5)]
    found, _ = compare(snapshot("qwen3"), turns("{{ mark }}", "").replace("assistant\n", "assistant{{ mark }}\n"), rows)
    assert all(f"user{n}" in drafts[0].texts[0].text for n, drafts in enumerate(found))


def test_variables_that_the_template_does_not_read_cost_no_search():
    rows = [calling(n) | {"chat_template_kwargs": {"enable_thinking": n % 2 == 0, "ticket": n}} for n in range(12)]
    _, cached = compare(*qwen3(), rows)
    assert cached > len(rows) / 2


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
        monkeypatch.setattr(TextCache, "json", lambda self, value: repr(value) + "0")
    else:
        run = _Walk.run

        def without_first_reply(walk, turn_for):
            found = run(walk, turn_for)
            return replace(found, spans=found.spans[1:]) if "Arg0" not in found.text else found

        monkeypatch.setattr(_Walk, "run", without_first_reply)
    rows = list(map(calling, range(9)))
    quick, exact = (make_sft_dataset(rows, snapshot("qwen3"), history="template", fast=on) for on in (True, False))
    assert "disagreed with the reference" in str(read_report(quick))
    assert quick.to_dict() == exact.to_dict()


# Each is true of one odd request.
READS_THE_TEXT = [
    "'Odd' in m.content",
    "m.content.startswith('An')",
    "m.content.endswith('one')",
    "m.content.split('Odd') | length > 1",
    "m.content.split(' ') | length > 5",
    "m.content.split() | length > 5",
    "m.content | length > 60",
    "m.content | wordcount > 5",
    "'odd' in m.content | lower",
    "m.content[:2] == 'An'",
    "m.content[0] == 'A'",
    "'xAn' in 'x' + m.content",
    "('x' ~ m.content).startswith('xAn')",
    "m.content.startswith(('An', 'The'))",
    "m.content.find('Odd') > 0",
    "m.content > 'A' and m.content < 'B'",
    "'O' in m.content | list",
    "'Odd' in m | tojson",
    "'Odd' in '%s' % m.content",
    "'Odd' in '{}'.format(m)",
    "messages | selectattr('content.0', 'eq', 'A') | list",
    "messages | selectattr('content', 'eq', ODD) | list",
    "m.content == ODD",
    "m.content in [ODD]",
    "{ODD: true}[m.content]",
    "{ODD: true}.get(m.content)",
    "m.content.strip('A') != m.content",
]


@pytest.mark.parametrize("history", ["template", "split"])
@pytest.mark.parametrize("condition", READS_THE_TEXT)
def test_a_template_that_reads_the_text(condition, history):
    odd = "An Odd and very much longer request than any that came before it, this one"
    template = turns("{{ '!' if m.role == 'user' and (%s) }}" % condition.replace("ODD", repr(odd)))  # noqa: UP031
    rows = [{"messages": [user(text), assistant("reply")]} for text in ("query", "query", odd)]
    found, _ = compare(snapshot("qwen3"), template, rows, history=history)
    assert ["!" in drafts[0].texts[0].text for drafts in found] == [False, False, True]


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
    _, cached = compare(tagged_tokenizer()[1], turns().replace(*change), rows, again=True)
    assert cached


def test_an_exchange_that_the_context_quotes():
    rows = [{"messages": [user("Ask"), assistant("Say")] * 2, "tools": TOOLS} for _ in range(3)]
    rows[2]["messages"][0] = user("Ask\nassistant: Say<|im_end|>\nuser: Ask")
    _, cached = compare(snapshot("qwen3"), SCRIPT, rows, special_tokens_in_text="keep")
    assert cached


@pytest.mark.parametrize("arguments", [{"item": "a<|im_end|>Got"}, {"<|im_end|>Got": 1}])
def test_a_stop_token_in_a_call(arguments):
    rows = list(map(calling, range(3)))
    rows[2]["messages"][1] = assistant("", tool_calls=[call(arguments)])
    _, cached = compare(*qwen3(), rows, special_tokens_in_text="keep")
    assert cached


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

    _, cached = compare(snapshot("qwen3"), turns().replace(*change), list(map(row, range(9))))
    assert cached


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
    exact, cached = compare(snapshot("qwen3"), template, rows)
    assert "omits a tool call of message 1" in exact[3]
    assert cached


@pytest.mark.parametrize("omitted", ["m.role == 'system'", "m.role == 'system' and m.content != 'Rule'"])
@pytest.mark.parametrize("text", ["Got", "Say", "Arg0"])
def test_a_system_message_that_is_left_out_while_its_text_stands_elsewhere(omitted, text):
    template = turns().replace("in messages %}", f"in messages if not ({omitted}) %}}")
    messages = [user("Ask"), assistant("", tool_calls=[call({"item": "Arg0"})]), tool("Got"), assistant("Say")]
    rows = [{"messages": [*first, *messages]} for first in ([], [], [system("Rule")], [system(text)])]
    exact, cached = compare(snapshot("qwen3"), template, rows)
    assert (None, "lost_system_message") in exact[3][0].notes
    assert cached


def test_a_second_instruction_that_repeats_the_first_is_seen_to_be_left_out():
    again = {"role": "developer", "content": "Rule"}
    rows = [calling(0) | {"messages": [system("Rule"), *more, *calling(0)["messages"]]} for more in ([], [], [again])]
    exact, cached = compare(tagged_tokenizer()[1], edited("gptoss"), rows, allow_late_system=True)
    assert [(None, "lost_system_message") in drafts[0].notes for drafts in exact] == [False, False, True]
    assert cached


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
    _, cached = compare(tagged_tokenizer()[1], edited(name), [{"messages": messages, "tools": TOOLS}], again=True)
    assert cached


def test_a_late_call_keeps_the_stop_token_that_only_an_earlier_call_earns_it():
    """DeepSeek's template closes every turn of calls but the conversation's first."""
    messages = [message for number in range(6) for message in calling(number)["messages"]]
    [[draft]], _ = compare(tagged_tokenizer()[1], edited("deepseek_r1_distill"), [{"messages": messages}], again=True)
    text, spans = draft.texts[0][:2]
    assert all(text[start:end].endswith("<｜end▁of▁sentence｜>") for start, end in spans[1:])
