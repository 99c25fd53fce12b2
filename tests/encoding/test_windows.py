"""overflow="windows": each example is the template's render of part of the conversation."""

import re
import warnings
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import NoSupervisionError, make_sft_dataset, read_report
from tests import resources
from tests.chats import TOOLS, assistant, call, chat, system, template_ids, tool, trained_texts, user

CALLING = (
    "{{ tools | map(attribute='function.name') | join if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def step(number, filler=20, **fields):
    return [
        assistant("", tool_calls=[call({"item": f"Say{number}"})], **fields),
        tool(f"Got{number}" + " data" * filler),
    ]


def trace(steps, **fields):
    made = [message for number in range(steps) for message in step(number, **fields)]
    return [system("Rule0"), user("Ask0"), *made, assistant(f"Say{steps}")]


def words(text):
    return re.findall(r"(?:Ask|Say|Rule|Got)\d+", str(text))


def messages_in(text, messages):
    by_word = {words(message)[0]: message for message in messages}
    return [by_word[word] for word in words(text)]


def trained_words(tokenizer, dataset):
    return [word for row in dataset for word in words(trained_texts(tokenizer, row))]


def test_a_long_trace_trains_every_call_and_the_answer(qwen3):
    messages = trace(30, filler=40)
    dataset = chat(qwen3, *messages, tools=TOOLS, seq_length=1024, history="template")
    assert trained_words(qwen3, dataset) == [f"Say{number}" for number in range(31)]
    assert 3 <= len(dataset) <= 7
    for row in dataset:
        held = messages_in(qwen3.decode(row["input_ids"]), messages)
        first = messages.index(held[2])
        assert held == messages[:2] + messages[first : first + len(held) - 2]
        assert held[2]["role"] == "assistant"
        assert "tool_calls" not in held[-1]
        assert row["input_ids"] == template_ids(qwen3, held, tools=TOOLS)
        assert len(row["input_ids"]) <= 1024
        if first > 2:
            assert len(template_ids(qwen3, held[:2] + messages[first - 2 : first] + held[2:], tools=TOOLS)) > 1024
            # The first trained reply still sees several of the results before it.
            assert int(words(trained_texts(qwen3, row))[0][3:]) - (first - 2) // 2 >= 4
    report = read_report(dataset)
    assert (report.rows_kept, report.rows_truncated, report.notes["windowed"]) == (1, 0, 1)


def test_with_split_each_reply_follows_the_serving_prompt_of_its_window(qwen3):
    messages = trace(12, reasoning_content="Hm.")
    messages += [user("Ask1"), assistant("Say99", reasoning_content="Hm.")]
    messages[-3]["reasoning_content"] = "Hm."
    dataset = chat(qwen3, *messages, tools=TOOLS, seq_length=400, overflow="windows", history="split")
    assert sorted(trained_words(qwen3, dataset)) == sorted(f"Say{number}" for number in (*range(13), 99))
    for row in dataset:
        assert len(row["input_ids"]) <= 400
        labels = row["labels"]
        for start in (at for at in range(1, len(labels)) if labels[at] != -100 == labels[at - 1]):
            history = messages_in(qwen3.decode(row["input_ids"][:start]), messages)
            assert row["input_ids"][:start] == template_ids(qwen3, history, tools=TOOLS, add_generation_prompt=True)
        assert all(text.startswith("<think>\nHm.\n</think>") for text in trained_texts(qwen3, row))


@st.composite
def conversations(draw):
    messages, number = [system("Rule0")] * draw(st.booleans()), 0
    for exchange in range(draw(st.integers(1, 5))):
        messages.append(user(f"Ask{exchange}" + " more" * draw(st.integers(0, 15))))
        for _ in range(draw(st.integers(0, 4))):
            messages += step(number := number + 1, draw(st.integers(0, 25)), train=draw(st.sampled_from([None, False])))
        messages.append(assistant(f"Say{(number := number + 1)}" + " so" * draw(st.integers(0, 15))))
    return messages


@settings(max_examples=20)
@given(conversations(), st.integers(190, 300), st.sampled_from(["assistant", "last_turn", "full"]))
def test_any_conversation(messages, limit, loss_on):
    tokenizer = resources.tokenizer("smol")
    options = {"chat_template": CALLING, "seq_length": limit, "overflow": "windows", "loss_on": loss_on}
    dataset = chat(tokenizer, *messages, tools=TOOLS, **options)
    wanted = [m for m in messages if m.get("train") is not False and (m["role"] == "assistant" or loss_on == "full")]
    assert trained_words(tokenizer, dataset) == words(wanted[-1:] if loss_on == "last_turn" else wanted)
    for row in dataset:
        held = messages_in(tokenizer.decode(row["input_ids"]), messages)
        assert row["input_ids"] == template_ids(tokenizer, held, tools=TOOLS, chat_template=CALLING)
        assert len(row["input_ids"]) <= limit
        start = 1 + (messages[0]["role"] == "system")
        assert held[:start] == messages[:start]
        trained = set(words(trained_texts(tokenizer, row)))
        for before, message in pairwise(held):
            index = messages.index(message)
            assert not (before["role"] == message["role"] == "user")
            if message["role"] == "tool" or "tool_calls" in before:
                assert before == messages[index - 1]
            if message["role"] == "assistant" and trained & set(words(message)):
                assert before == messages[index - 1]
                assert next(m for m in messages[index::-1] if m["role"] == "user") in held


def test_a_result_too_large_for_any_window_is_cut_with_a_warning(smol):
    messages = [user("Ask0"), *step(1, filler=500), assistant("Say2")]
    with pytest.warns(UserWarning, match=r"cut to fit seq_length: \d{3} tokens.* part of the tool's result"):
        dataset = chat(smol, *messages, chat_template=CALLING, seq_length=100, overflow="windows")
    assert trained_words(smol, dataset) == ["Say1", "Say2"]
    assert words(smol.decode(dataset[1]["input_ids"])) == ["Ask0", "Say1", "Got1", "Say2"]
    assert 95 <= len(dataset[1]["input_ids"]) <= 100


def test_a_request_too_large_for_any_window_is_named(smol):
    messages = [
        user("Ask0"),
        assistant("Say0"),
        user("word " * 200),
        assistant("Say1"),
        user("Ask2"),
        assistant("Say2"),
    ]
    with pytest.raises(NoSupervisionError, match="the turn at message 2"):
        chat(smol, *messages, seq_length=100, overflow="windows")
    dataset = chat(smol, *messages, seq_length=100, overflow="windows", on_unsupervised="drop")
    assert trained_words(smol, dataset) == ["Say0", "Say2"]


def test_rows_with_no_turns_are_as_when_truncating(smol):
    rows = [{"prompt": "word " * 200, "completion": "Done"}, {"text": "word " * 200}]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = [make_sft_dataset(rows, smol, 64, overflow=overflow, chat=False) for overflow in ("windows", "truncate")]
    assert made[0].to_list() == made[1].to_list()


def test_truncation_names_its_remedy(smol):
    with pytest.warns(UserWarning, match="In 1 of 1 rows") as warned:
        chat(smol, *trace(30), chat_template=CALLING, seq_length=256, overflow="truncate")
    assert sum('overflow="fit"' in str(each.message) for each in warned) == 1
    with pytest.raises(NoSupervisionError, match='overflow="fit"'):
        chat(smol, *trace(30), chat_template=CALLING, seq_length=256, overflow="truncate", loss_on="last_turn")
