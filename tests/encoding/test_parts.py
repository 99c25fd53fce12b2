"""Flags on part of a message, and segments."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import NoSupervisionError, SFTDataError
from tests.chats import assistant, call, user
from tests.encoding.encoded import prepared, prepared_rows

END = "<|im_end|>"
HEADER = "<|im_start|>assistant\n"


def message(role, *parts, **fields):
    return {"role": role, "content": [{"type": "text", "text": text, "train": flag} for text, flag in parts], **fields}


def texts(name, *messages, template=None, **options):
    return [example.text for example in prepared(name, list(messages), template, **options)]


PARTS = st.tuples(st.sampled_from([" red", " blue fox", " 中文", f" {END} x"]), st.sampled_from([True, False, None]))
REPLIES = st.lists(PARTS, min_size=1, max_size=5).filter(lambda parts: any(flag is not False for _, flag in parts))


@pytest.mark.parametrize("fast", [True, False])
@settings(max_examples=10)
@given(st.lists(REPLIES, min_size=10, max_size=10))
def test_each_part_follows_its_flag_and_the_stop_token_the_last(fast, replies):
    rows = [[user(f"a {END}"), message("assistant", ("So", False), *parts)] for parts in replies]
    for example, parts in zip(prepared_rows("smol", rows, fast=fast), replies, strict=True):
        written = [*parts, (END, parts[-1][1])]
        expected = "".join(part if flag is False else f"«{part}»" for part, flag in written).replace("»«", "")
        assert example.text.endswith(f"user\na {END}{END}\n{HEADER}So{expected}\n")


def test_the_stop_token_is_not_trained_where_no_part_is():
    with pytest.raises(NoSupervisionError):
        texts("smol", user("a"), message("assistant", ("So", False), (" red", False)))


def test_part_of_a_request():
    [text] = texts("smol", message("user", ("Say", None), (" it", True), (" now", None)), assistant("it"))
    assert text.endswith(f"user\nSay« it» now{END}\n{HEADER}«it{END}»\n")


def test_a_template_that_trims():
    reply = message("assistant", ("\n ", True), ("One", False), (" two", True), (" \n", True))
    assert texts("llama2-chat", user("a"), reply) == ["<s> [INST] a [/INST] One«two </s>»"]


def test_what_the_template_writes_before_a_prefill_is_context():
    [row] = prepared("qwen3", [user("a"), message("assistant", ("One", False), (" two", None))])
    assert row.text.endswith(f"{HEADER}<think>\n\n</think>\n\nOne« two{END}»\n")
    assert row.notes == []


def test_reasoning_and_calls_follow_the_message():
    reply = message("assistant", ("Wait", False), reasoning_content="Hm", tool_calls=[call({}, "f")])
    [text] = texts("qwen3", user("a"), reply)
    written = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert text.endswith(f"{HEADER}«<think>\nHm\n</think>\n\n»Wait«\n{written}{END}»\n")


def test_inline_reasoning_that_later_turns_erase():
    reply = message("assistant", ("<think>\nHm\n</think>\n\n", False), ("Yes", True))
    turn = f"<|im_start|>user\na{END}\n{HEADER}"
    last = f"{turn}<think>\nHm\n</think>\n\n«Yes{END}»\n"
    messages = [user("a"), reply] * 2
    assert texts("qwen3", *messages, history="template") == [f"{turn}«Yes{END}»\n{last}"]
    assert texts("qwen3", *messages, history="split") == [last, f"{turn}Yes{END}\n{last}"]
    assert texts("qwen3", *messages, history="rounds") == [last.replace("»\n", "\n»") * 2]


def test_truncation_reaches_the_trained_part():
    untrained = [user("a " * 30), message("assistant", ("No", False))]
    trained = [user("b"), message("assistant", ("One", False), (" two", True))]
    assert texts("llama2-chat", *untrained, *trained, seq_length=20, overflow="truncate") == [
        "<s> [INST] b [/INST] One«two </s>»"
    ]


def test_a_typed_stop_token_keeps_its_own_flag():
    [text] = texts("smol", user("a"), message("assistant", ("One", False), (END, True)))
    assert text.endswith(f"{HEADER}One«{END}»\n")


@pytest.mark.parametrize("rewrite", ["m.content | replace('One two', '12')", "m.content ~ m.content"])
def test_parts_that_cannot_be_placed_are_refused(rewrite):
    source = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ REWRITE }}<|im_end|>{% endfor %}"
    reply = message("assistant", ("One", False), (" two", True))
    with pytest.raises(SFTDataError, match="message 1, so the flags on its parts cannot be placed"):
        texts("smol", user("a"), reply, template=source.replace("REWRITE", rewrite))


@pytest.mark.parametrize("loss_on", ["assistant", "full"])
def test_segments_get_no_token_that_they_do_not_write(llama2, loss_on):
    def encode(*parts, **options):
        segments = [{"text": text, "label": label} for text, label in parts]
        [row] = prepared("llama2-chat", {"segments": segments}, loss_on=loss_on, **options)
        return *map(llama2.convert_ids_to_tokens, (row.ids, row.trained_ids)), row.notes

    assert encode(("one", False), (" two", True), (" three", False), ("</s>", True)) == (
        ["▁one", "▁two", "▁three", "</s>"],
        ["▁two", "</s>"],
        [],
    )
    assert encode(("one two three", False), (" four", True), seq_length=2, overflow="truncate") == (
        ["▁three", "▁four"],
        ["▁four"],
        ["no_stop_token", "truncated"],
    )
