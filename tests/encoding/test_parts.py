"""Flags on part of a message, and segments."""

from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_sft.core.conversation import Conversation, FlaggedSpan, Message, PlainText, ToolCall
from nemo_sft.core.errors import RowError
from tests.encoding.encoded import encoder_of, fitted, shown

END = "<|im_end|>"
HEADER = "<|im_start|>assistant\n"


def spans_of(parts):
    ends = accumulate(len(text) for text, _ in parts)
    return [
        FlaggedSpan(end - len(text), end, flag)
        for (text, flag), end in zip(parts, ends, strict=True)
        if flag is not None
    ]


def message(role, *parts, **fields):
    return Message(role, "".join(text for text, _ in parts), flagged_spans=spans_of(parts), **fields)


def texts(name, *messages, template=None, **options):
    return [shown(name, row.example) for row in fitted(encoder_of(name, template, **options), Conversation(messages))]


@pytest.mark.parametrize("fast", [True, False])
@given(
    st.lists(
        st.tuples(st.sampled_from([" red", " blue fox", " 中文", f" {END} x"]), st.sampled_from([True, False, None])),
        min_size=1,
        max_size=5,
    )
)
def test_each_part_follows_its_flag_and_the_stop_token_the_last(fast, parts):
    [text] = texts("smol", Message("user", f"a {END}"), message("assistant", ("So", False), *parts), fast=fast)
    written = [*parts, (END, parts[-1][1])]
    expected = "".join(part if flag is False else f"«{part}»" for part, flag in written).replace("»«", "")
    assert text.endswith(f"user\na {END}{END}\n{HEADER}So{expected}\n")


def test_part_of_a_request():
    [text] = texts("smol", message("user", ("Say", None), (" it", True), (" now", None)), Message("assistant", "it"))
    assert text.endswith(f"user\nSay« it» now{END}\n{HEADER}«it{END}»\n")


def test_a_template_that_trims():
    reply = message("assistant", ("\n ", True), ("One", False), (" two", True), (" \n", True))
    assert texts("llama2-chat", Message("user", "a"), reply) == ["<s> [INST] a [/INST] One«two </s>»"]


def test_what_the_template_writes_before_a_prefill_is_context():
    conversation = Conversation([Message("user", "a"), message("assistant", ("One", False), (" two", None))])
    [row] = fitted(encoder_of("qwen3"), conversation)
    assert shown("qwen3", row.example).endswith(f"{HEADER}<think>\n\n</think>\n\nOne« two{END}»\n")
    assert row.notes == []


def test_reasoning_and_calls_follow_the_message():
    reply = message("assistant", ("Wait", False), reasoning="Hm", tool_calls=[ToolCall("f", {})])
    [text] = texts("qwen3", Message("user", "a"), reply)
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert text.endswith(f"{HEADER}«<think>\nHm\n</think>\n\n»Wait«\n{call}{END}»\n")


def test_inline_reasoning_that_later_turns_erase():
    reply = message("assistant", ("<think>\nHm\n</think>\n\n", False), ("Yes", True))
    turn = f"<|im_start|>user\na{END}\n{HEADER}"
    last = f"{turn}<think>\nHm\n</think>\n\n«Yes{END}»\n"
    messages = [Message("user", "a"), reply] * 2
    assert texts("qwen3", *messages, history="template") == [f"{turn}«Yes{END}»\n{last}"]
    assert texts("qwen3", *messages, history="split") == [last, f"{turn}Yes{END}\n{last}"]
    assert texts("qwen3", *messages, history="rounds") == [last.replace("»\n", "\n»") * 2]


def test_truncation_reaches_the_trained_part():
    untrained = [Message("user", "a " * 30), message("assistant", ("No", False))]
    trained = [Message("user", "b"), message("assistant", ("One", None), (" two", True), train=False)]
    assert texts("llama2-chat", *untrained, *trained, seq_length=20) == ["<s> [INST] b [/INST] One«two </s>»"]


def test_a_typed_stop_token_keeps_its_own_flag():
    [text] = texts("smol", Message("user", "a"), message("assistant", ("One", False), (END, True)))
    assert text.endswith(f"{HEADER}One«{END}»\n")


@pytest.mark.parametrize("rewrite", ["m.content | replace('One two', '12')", "m.content ~ m.content"])
def test_parts_that_cannot_be_placed_are_refused(rewrite):
    source = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ REWRITE }}<|im_end|>{% endfor %}"
    reply = message("assistant", ("One", False), (" two", True))
    with pytest.raises(RowError, match="message 1, so the flags on its parts cannot be placed"):
        texts("smol", Message("user", "a"), reply, template=source.replace("REWRITE", rewrite))


@pytest.mark.parametrize("loss_on", ["assistant", "full"])
def test_segments_get_no_token_that_they_do_not_write(llama2, loss_on):
    def encode(*parts, **options):
        plain = PlainText(None, "".join(text for text, _ in parts))
        encoder = encoder_of("llama2-chat", loss_on=loss_on, **options)
        [row] = fitted(encoder, Conversation(plain=plain, flagged_spans=spans_of(parts)))
        return llama2.convert_ids_to_tokens(row.example.ids.tolist()), row.example.trained.tolist(), row.notes

    assert encode(("one", False), (" two", True), (" three", False), ("</s>", True)) == (
        ["▁one", "▁two", "▁three", "</s>"],
        [False, True, False, True],
        [],
    )
    assert encode(("one two three", False), (" four", True), seq_length=2, overflow="truncate") == (
        ["▁three", "▁four"],
        [False, True],
        ["no_stop_token", "truncated"],
    )
