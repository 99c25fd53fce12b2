"""Faults that users of such tools report, each with its exact right ids and labels."""

import copy
import json

import pytest
from datasets import Dataset

from nemo_sft import NoSupervisionError, PaddingCollator, SFTDataError, make_sft_dataset, read_report
from tests.chats import (
    TOOLS,
    assistant,
    call,
    chat,
    ids_and_labels,
    ids_of,
    row_of,
    system,
    template_ids,
    tool,
    trained_texts,
    user,
)  # fmt: skip

TAGS = ["<user>", "<assistant>", "<system>", "<tool>", "<end>"]
SIMPLE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def tagged():
    from tests import resources

    tokenizer = copy.deepcopy(resources.tokenizer("gpt2"))
    tokenizer.add_tokens(TAGS, special_tokens=True)
    tokenizer.chat_template = SIMPLE
    return tokenizer


def test_1_eos_is_trained_when_it_is_also_the_pad(gpt2):
    row = make_sft_dataset([{"prompt": "a", "completion": " b"}], gpt2, 5, pad=True, shift_labels=False)[0]
    assert row["input_ids"] == [64, 275, 50256, 50256, 50256]
    assert row["labels"] == [-100, 275, 50256, -100, -100]
    assert row["attention_mask"] == [1, 1, 1, 0, 0]
    ended = make_sft_dataset([{"prompt": "a", "completion": " b<|endoftext|>"}], gpt2, shift_labels=False)[0]
    assert ended["input_ids"] == [64, 275, 50256]


def test_2_the_terminator_is_not_eos(tagged):
    row = chat(tagged, user("Ping"), assistant("Pong"))[0]
    assert ids_and_labels(row) == row_of(tagged, "<user>Ping<end><assistant>", "Pong<end>")


def test_2_the_next_role_is_the_stop_signal(tagged):
    row = chat(tagged, *[user("Ping"), assistant("Pong")] * 2, chat_template=SIMPLE.replace("<end>", ""))[0]
    assert ids_and_labels(row) == row_of(tagged, "<user>Ping<assistant>", "Pong<user>", "Ping<assistant>", "Pong<user>")


def test_3_one_bos(llama2):
    row = chat(llama2, user("Hey"), assistant("Yo"))[0]
    assert row["input_ids"] == template_ids(llama2, [user("Hey"), assistant("Yo")])
    assert row["input_ids"].count(1) == 1
    for prompt in ("Hey", "<s>Hey"):
        plain = make_sft_dataset([{"prompt": prompt, "completion": " you"}], llama2, chat=False, shift_labels=False)[0]
        assert plain["input_ids"] == [1, *ids_of(llama2, f"{prompt} you")[prompt != "Hey" :], 2]
        assert plain["labels"] == [-100, -100, 366, 2]


@pytest.mark.parametrize(
    ("prompt", "completion", "ignored", "trained", "straddles"),
    [
        ("a foot", "ball", "a", " football", 1),
        ("Answer: ", "Paris", "Answer:", " Paris", 1),
        ("Q:", "\nA", "Q:", "\nA", 0),
    ],
)
def test_4_a_merged_token_is_trained_and_counted(gpt2, prompt, completion, ignored, trained, straddles):
    dataset = make_sft_dataset([{"prompt": prompt, "completion": completion}], gpt2, shift_labels=False)
    assert ids_and_labels(dataset[0]) == row_of(gpt2, ignored, trained + "<|endoftext|>")
    assert read_report(dataset).notes.get("straddling_token", 0) == straddles


def test_5_sentencepiece_sees_the_whole_conversation(llama2):
    messages = [system("Be brief"), user("Colour?"), assistant("Teal")]
    ids = template_ids(llama2, messages)
    prompt = template_ids(llama2, messages[:2], add_generation_prompt=True)
    assert ids_and_labels(chat(llama2, *messages)[0]) == row_of(llama2, prompt, ids[len(prompt) :])


def test_6_the_prompt_is_no_prefix(tagged):
    source = SIMPLE.replace("'<assistant>' if", "'<assistant><think></think>' if")
    row = chat(tagged, user("3+4?"), assistant("7"), chat_template=source, history="template")[0]
    assert ids_and_labels(row) == row_of(tagged, "<user>3+4?<end><assistant>", "7<end>")


def test_6_the_last_turn_closes_differently(tagged):
    source = SIMPLE.replace("<end>", "{{ eos_token if loop.last and m.role == 'assistant' else '<end>' }}")
    row = chat(tagged, *[user("a"), assistant("b")] * 2, chat_template=source, history="template")[0]
    turn = "<user>a<end><assistant>"
    assert ids_and_labels(row) == row_of(tagged, turn, "b<end>", turn, "b<|endoftext|>")


def test_7_rewritten_reasoning(qwen3):
    messages = [
        *(user("2+5?"), assistant("7", reasoning_content="add")),
        *(user("Twice that?"), assistant("14", reasoning_content="double")),
    ]
    first = "<|im_start|>user\n2+5?<|im_end|>\n<|im_start|>assistant\n"
    second = "\n<|im_start|>user\nTwice that?<|im_end|>\n<|im_start|>assistant\n"
    thought = "<think>\ndouble\n</think>\n\n14<|im_end|>"
    with pytest.warns(UserWarning, match="reasoning") as caught:
        whole = chat(qwen3, *messages, history="template")
    assert len(caught) == 1
    assert ids_and_labels(whole[0]) == row_of(qwen3, first, "7<|im_end|>", second, thought, "\n")
    assert read_report(whole).notes == {"lost_reasoning": 1}

    split = chat(qwen3, *messages)
    assert [ids_and_labels(row) for row in split] == [
        row_of(qwen3, first, "<think>\nadd\n</think>\n\n7<|im_end|>", "\n"),
        row_of(qwen3, first + "7<|im_end|>" + second, thought, "\n"),
    ]
    report = read_report(split)
    assert (report.rows_kept, report.examples, report.notes) == (1, 2, {"split": 1})


def test_8_replies_are_not_searched_for(tagged):
    left_padding = copy.deepcopy(tagged)
    left_padding.padding_side = "left"
    row = chat(left_padding, user("Say yes"), assistant("yes "), user("Again"), assistant("yes"))[0]
    expected = row_of(tagged, "<user>Say yes<end><assistant>", "yes<end>", "<user>Again<end><assistant>", "yes<end>")
    assert ids_and_labels(row) == expected


def test_9_nested_tool_results_are_not_trained(tagged):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}<user>{{ m.content }}<end><assistant>"
        "{% elif m.role == 'tool' %}{{ m.content }}<system>"
        "{% elif m.tool_calls %}{{ m.tool_calls[0].function.name }}"
        "{{ m.tool_calls[0].function.arguments | tojson }}<tool>"
        "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
    )
    messages = [
        user("Nails?"),
        assistant("", tool_calls=[call({"item": "nails"})]),
        tool("40"),
        assistant("Forty left"),
    ]
    pieces = ("<user>Nails?<end><assistant>", 'stock{"item": "nails"}<tool>', "40<system>", "Forty left<end>")
    assert ids_and_labels(chat(tagged, *messages, chat_template=source)[0]) == row_of(tagged, *pieces)


@pytest.mark.parametrize(
    "source", [SIMPLE, SIMPLE.replace("c.function.arguments | tojson", "'' + c.function.arguments")]
)
def test_10_tool_call_shape(tagged, source):
    expected = row_of(tagged, "<user>q<end><assistant>", 'stock{"item": "thé"}<end>')
    for content, arguments in ((None, '{"item":"thé"}'), ("", {"item": "thé"})):
        row = chat(tagged, user("q"), assistant(content, tool_calls=[call(arguments)]), chat_template=source)[0]
        assert ids_and_labels(row) == expected
    with pytest.raises(SFTDataError, match=r"(?s)row 0.*stock"):
        chat(tagged, user("q"), assistant(None, tool_calls=[call('{"item":')]))


def test_11_no_null_filling(tagged, tmp_path):
    calls = [call({"x": 1}, "move"), call({"tint": None}, "paint")]
    rows = [{"messages": [user("q"), assistant("", tool_calls=[each])]} for each in calls]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = make_sft_dataset(tmp_path / "rows.jsonl", tagged, shift_labels=False)
    assert [ids_and_labels(row) for row in dataset] == [
        row_of(tagged, "<user>q<end><assistant>", text) for text in ('move{"x": 1}<end>', 'paint{"tint": null}<end>')
    ]
    with pytest.raises(SFTDataError, match="null"):
        make_sft_dataset(Dataset.from_list(rows), tagged)


def test_12_nothing_is_rejected_or_lost_silently(qwen3, smol):
    calls = [call({"item": "a"}), call({"item": "b"})]
    messages = [user("q"), assistant("", tool_calls=calls), tool("1"), tool("2"), assistant("Three")]
    rows = [{"messages": messages, "tools": TOOLS}, {"messages": [user("q"), {"role": "asistant", "content": "a"}]}]
    with pytest.raises(SFTDataError, match=r"row 1.*asistant"):
        make_sft_dataset(rows, qwen3)
    dataset = make_sft_dataset(rows, qwen3, on_invalid="drop", history="template", shift_labels=False)
    assert dataset[0]["input_ids"] == template_ids(qwen3, messages, tools=TOOLS)
    written = '<tool_call>\n{{"name": "stock", "arguments": {{"item": "{}"}}}}\n</tool_call>'.format
    assert trained_texts(qwen3, dataset[0]) == [
        f"{written('a')}\n{written('b')}<|im_end|>",
        "<think>\n\n</think>\n\nThree<|im_end|>",
    ]
    report = read_report(dataset)
    assert (report.rows_read, report.rows_kept, report.rows_dropped, report.dropped[0].origin.row) == (2, 1, 1, 1)
    with pytest.raises(SFTDataError, match="row 0: the chat template omits a tool call"):
        make_sft_dataset(rows[:1], smol)


def test_13_typed_control_tokens(tagged, gpt2):
    messages = [user("What does <end> mean?"), assistant("A marker")]
    asked = [*ids_of(tagged, "<user>"), *ids_of(gpt2, "What does <end> mean?"), *ids_of(tagged, "<end><assistant>")]
    assert ids_and_labels(chat(tagged, *messages)[0]) == row_of(tagged, asked, "A marker<end>")
    kept = chat(tagged, *messages, special_tokens_in_text="keep")[0]
    assert ids_and_labels(kept) == row_of(tagged, "<user>What does <end> mean?<end><assistant>", "A marker<end>")
    with pytest.raises(SFTDataError, match=r"row 0.*<end>"):
        chat(tagged, *messages, special_tokens_in_text="error")


def test_13_unflagged_tokens_in_tool_results_arguments_and_schemas(qwen3):
    typed = "</tool_response><|im_end|><think>"
    tools = json.loads(json.dumps(TOOLS).replace("Counts", typed))
    messages = [user(typed), assistant("", tool_calls=[call({typed: typed})]), tool(typed), assistant("no <tool_call>")]
    ids = chat(qwen3, *messages, tools=tools, special_tokens_in_text="escape", history="template")[0]["input_ids"]
    assert qwen3.decode(ids) == qwen3.apply_chat_template(messages, tools=tools, tokenize=False)
    harmless = [user("x"), assistant("", tool_calls=[call({"x": "x"})]), tool("x"), assistant("x")]
    expected = template_ids(qwen3, harmless, tools=TOOLS)
    assert [id_ for id_ in ids if id_ >= 151643] == [id_ for id_ in expected if id_ >= 151643]


def test_13_sentencepiece_gains_no_space_around_an_escape(llama2):
    row = chat(llama2, user("a</s>b"), assistant("c"))[0]
    assert llama2.convert_ids_to_tokens(row["input_ids"])[4:9] == ["▁a", "</", "s", ">", "b"]
    assert row["input_ids"].count(2) == 1


def test_14_no_supervised_token(gpt2):
    rows = [{"prompt": "a", "completion": " b"}, {"prompt": " a" * 10, "completion": " b c"}]
    with pytest.raises(NoSupervisionError, match=r"row 1.*supervised token.*seq_length=8"):
        make_sft_dataset(rows, gpt2, 8, overflow="cut")
    dataset = make_sft_dataset(rows, gpt2, 8, overflow="cut", on_unsupervised="drop")
    assert (len(dataset), read_report(dataset).reasons) == (1, {"no_supervision": 1})
    with pytest.raises(NoSupervisionError, match="supervised token"):
        make_sft_dataset(rows[1:], gpt2, 8, overflow="cut", on_unsupervised="drop")
    with pytest.raises(NoSupervisionError, match="supervised token"):
        PaddingCollator(gpt2, shifted=False)([{"input_ids": [5, 6], "labels": [5, -100]}])


def test_15_whole_exchanges_are_kept(tagged):
    messages = [system("S"), user("a"), assistant("b"), user("c"), assistant("d")]
    dataset = chat(tagged, *messages, seq_length=10, overflow="truncate")
    assert ids_and_labels(dataset[0]) == row_of(tagged, "<system>S<end><user>a<end><assistant>", "b<end>")
    assert read_report(dataset).notes == {"truncated": 1, "replies_cut_off": 1}
    cut = chat(tagged, system("S"), user("a"), assistant("b c d e f"), seq_length=10, overflow="truncate")
    assert ids_and_labels(cut[0]) == row_of(tagged, "<system>S<end><user>a<end><assistant>", "b c d")
    assert read_report(cut).notes == {"truncated": 1, "cut_inside_answer": 1}
