import copy
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_sft.core.conversation import Conversation, Message, Passage, PlainText, ToolCall
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.options import Options
from nemo_sft.formats import read_conversation, read_pair, read_passage
from tests.resources import shared
from tests.sources.rows import read, rows_of

U, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
S = {"role": "system", "content": "S"}
USER, REPLY, SYSTEM = Message("user", "Q"), Message("assistant", "A"), Message("system", "S")
CONTEXT_REPLY = Message("assistant", "A", train=False)
SCHEMA = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"default": None}}}}
TOOL = {"type": "function", "function": SCHEMA}
CALL = {"name": "f", "arguments": {"x": 1}}


def convert(row, **options):
    before = copy.deepcopy(row)
    conversation = read_conversation(row, Options(**options))
    assert repr(row) == repr(before)
    return replace(conversation, format="", unused=None)


def calling(arguments, **fields):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [U, {"role": "assistant", "content": None, "tool_calls": [call]}], **fields}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [S, U, A]},
        {"messages": json.dumps([S, U, A])},
        {"system": "S", "messages": [U, A], "images": [], "prompt": "ignored"},
        {" Messages": [S, {"Role": "USER ", "Content": "Q"}, {**A, "tool_calls": None, "name": None}]},
        {"messages": [S, {"role": "user", "content": [{"type": "text", "text": "Q"}]}, {**A, "tool_calls": []}]},
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"system": "S", "instruction": "Q", "input": float("nan"), "output": "A", "text": "ignored"},
        {"system_prompt": "S", "question": "Q", "response": "A"},
        {"prompt": [S, U], "completion": [A]},
        {"prompt": [S, U], "completion": "A", "messages": None},
    ],
)
def test_spellings_of_one_conversation(row):
    conversation = convert(row)
    assert conversation.messages == [SYSTEM, USER, REPLY]
    assert conversation.prefers_chat


@pytest.mark.parametrize(
    ("row", "plain", "prefers_chat"),
    [
        ({"prompt": "Q", "completion": "A"}, ("Q", "A"), False),
        ({"input": "Q", "output": "A"}, ("Q", " A"), False),
        ({"question": "Q", "answer": "A"}, ("Question: Q\nAnswer:", " A"), True),
        ({"instruction": "Q", "output": "A"}, ("### Instruction:\nQ\n\n### Response:\n", "A"), True),
    ],
)
def test_exchanges_have_both_forms(row, plain, prefers_chat):
    assert convert(row) == Conversation([USER, REPLY], plain=PlainText(*plain), prefers_chat=prefers_chat)


def test_running_text_and_empty_completions():
    assert convert({"text": "T", "id": 1}) == Conversation(plain=PlainText(None, "T"), prefers_chat=False)
    assert convert({"input": "Q", "output": ""}).plain == ("Q", "")


def test_alpaca_keeps_system_history_and_input_in_both_forms():
    conversation = convert({"system": "S", "history": [["Q", "A"]], "instruction": "I", "input": "X", "output": "A"})
    assert conversation.messages == [SYSTEM, USER, REPLY, Message("user", "I\nX"), REPLY]
    assert conversation.plain.prompt == (
        "S\n\n### Instruction:\nQ\n\n### Response:\nA\n\n### Instruction:\nI\n\n### Input:\nX\n\n### Response:\n"
    )


def test_no_part_of_a_prompt_is_left_behind():
    assert convert({"prompt": "I", "input": "X", "output": "A"}).messages == [Message("user", "I\nX"), REPLY]
    asked = convert({"query": "Q", "response": "A", "history": [["Q", "A"]]})
    assert (asked.messages, asked.plain.prompt) == ([USER, REPLY] * 2, "Question: Q\nAnswer: A\nQuestion: Q\nAnswer:")
    passage = convert({"system": "S", "context": "C", "question": "Q", "answer": "A"})
    assert passage.messages == [SYSTEM, Message("user", "C Q"), REPLY]
    assert passage.plain == ("S\n\nContext: C\nQuestion: Q\nAnswer:", " A")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "A"},
        {"input": "Q", "output": "A"},
        {"prompt": "Q", "chosen": "A", "rejected": "R"},
    ],
)
def test_strings_that_may_be_worded_already_have_all_that_a_template_needs(row):
    conversation = convert(row | {"system": "S"}, preference="chosen")
    assert (conversation.messages, conversation.prefers_chat) == ([SYSTEM, USER, REPLY], False)
    assert conversation.plain.prompt == "S\n\nQ"


def test_a_reasoning_column_beside_strings_is_read_unless_they_are_plain():
    row = {"prompt": "Q", "completion": "A", "reasoning": "Why not."}
    assert convert(row).messages == [USER, Message("assistant", "A", "Why not.")]
    assert convert(row, chat=False).messages == [USER, REPLY]


@pytest.mark.parametrize("write", [lambda value: value, json.dumps, repr, lambda value: json.dumps(value, indent=1)])
def test_a_cell_may_hold_a_whole_request_or_one_message(write):
    sides = [{"system": "S", "messages": [U, reply], "tools": [TOOL]} for reply in (A, A | {"content": "R"})]
    whole, asked = Conversation([SYSTEM, USER, REPLY], [TOOL]), sides[0] | {"messages": [U]}
    pair = {"chosen": write(sides[0]), "rejected": write(sides[1])}
    for row in (
        pair,
        pair | {"tools": [TOOL]},
        {"prompt": write(asked), "completion": "A"},
        {"prompt": write(asked), "chosen": write(A), "rejected": "R"},
        {"prompt": write(asked), "chosen": write([A]), "rejected": "R"},
        {"conversation": write(sides[0])},
    ):
        read = read_conversation(row, Options(preference="chosen"))
        assert replace(read, format="") == whole
    chosen, rejected, prompt_length = read_pair(pair, Options(preference="chosen"))
    assert (replace(chosen, format=""), prompt_length) == (whole, 2)
    assert (rejected.messages[2:], rejected.tools) == ([Message("assistant", "R")], [TOOL])


@pytest.mark.parametrize("answer", ['{"role": "user", "name": "Ann"}', '{"messages": ["Sent.", "Read."]}'])
def test_an_answer_in_json_stays_text(answer):
    assert convert({"prompt": [U], "chosen": answer}, preference="chosen").messages[1].content == answer


def test_a_prompt_that_only_repeats_the_last_request_gives_way_to_the_messages():
    row = {"prompt": "Q", "messages": [S, U, A, U], "chosen": "A", "rejected": "R"}
    read = read_conversation(row, Options(preference="chosen"))
    assert (read.messages, read.unused) == ([SYSTEM, USER, CONTEXT_REPLY, USER, REPLY], None)


@pytest.mark.parametrize("empty", [None, "", " \n", [], [{"type": "text", "text": ""}]])
def test_a_reply_to_an_empty_request_is_refused(empty):
    blank = U | {"content": empty}
    for row in ([blank, A], [S, U, A, blank, A], {"prompt": [blank], "completion": "A"}):
        with pytest.raises(RowError, match="is empty"):
            convert(row)
    for harmless in ([U, A, blank], [U, blank, A], [blank, A | {"train": False}, U, A]):
        assert len(convert(harmless).messages) == len(harmless)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"Question": " ", "answer": "A"}, "Question"),
        ({"instruction": "", "input": "", "output": "A"}, "instruction"),
        ({"context": "C", "question": "", "answers": ["C"]}, "question"),
    ],
)
def test_an_empty_request_is_refused_by_its_column(row, column):
    with pytest.raises(RowError, match=f"'{column}' is empty"):
        convert(row)


def test_a_context_is_not_trained_unless_flagged():
    row = {"prompt": [U, A, U, {**A, "weight": 1}, U], "completion": [A]}
    assert convert(row).messages == [USER, CONTEXT_REPLY, USER, Message("assistant", "A", train=True), USER, REPLY]


def test_parallel_lists_are_interleaved():
    assert convert({"prompt": [S, U, U], "completion": [A, A]}).messages == [SYSTEM, USER, REPLY, USER, REPLY]


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [U, A, U],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "R"},
        },
        {"prompt": [U, A, U], "chosen": [A], "rejected": []},
        {"prompt": "Q", "chosen": [U, A, U, A], "rejected": []},
    ],
)
def test_preference_rows_need_asking_for(row):
    assert convert(row, preference="chosen").messages == [USER, CONTEXT_REPLY, USER, REPLY]
    with pytest.raises(RowError, match='preference="chosen"'):
        convert(row)


@pytest.mark.parametrize("column", ["prompt", "question", "instruction"])
def test_preference_strings(column):
    assert convert({column: "Q", "chosen": "A", "rejected": "R"}, preference="chosen").messages == [USER, REPLY]


@pytest.mark.parametrize(
    ("flag", "train"),
    [({"train": False}, False), ({"weight": 1}, True), ({"loss_weight": 0.0}, False), ({"weight": "1"}, True)],
)
def test_flags(flag, train):
    assert convert({"messages": [U, A | flag]}).messages[1] == Message("assistant", "A", train=train)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.text(max_size=3), JSON, max_size=3))
def test_arguments_are_the_same_as_a_string_or_a_mapping(arguments):
    expected = repr(Message("assistant", "", tool_calls=[ToolCall("f", arguments, "c1")]))
    assert repr(convert(calling(arguments)).messages[1]) == expected
    assert repr(convert(calling(json.dumps(arguments))).messages[1]) == expected


def test_parallel_calls_and_their_results():
    result = {"role": "tool", "content": "40", "tool_call_id": "c1", "name": "f"}
    calls = {
        "role": "assistant",
        "reasoning_content": "R",
        "tool_calls": [CALL, {"function": {"name": "g", "arguments": ""}}],
    }
    conversation = convert({"messages": [U, calls, result, result, A], "tools": json.dumps([TOOL, SCHEMA])})
    answer = Message("tool", "40", extra={"tool_call_id": "c1", "name": "f"})
    asking = Message("assistant", "", "R", [ToolCall("f", {"x": 1}), ToolCall("g", {})])
    assert conversation.messages == [USER, asking, answer, answer, REPLY]
    assert conversation.tools == [TOOL, SCHEMA]


def test_sharegpt_text_and_calls_make_one_turn():
    turns = [("human", "Q"), ("gpt", "A"), ("function_call", json.dumps([CALL, CALL])), ("observation", "40")]
    conversation = convert(
        {"conversations": [{"from": f, "value": v} for f, v in turns], "tools": json.dumps([SCHEMA])}
    )
    calls = [ToolCall("f", {"x": 1})] * 2
    assert conversation == Conversation([USER, Message("assistant", "A", None, calls), Message("tool", "40")], [TOOL])


def test_xlam():
    conversation = convert({"query": "Q", "tools": json.dumps([SCHEMA]), "answers": json.dumps([CALL])})
    assert conversation == Conversation([USER, Message("assistant", "", None, [ToolCall("f", {"x": 1})])], [TOOL])


def test_typed_parts():
    parts = [{"type": kind, "value": value} for kind, value in [("reasoning", "R"), ("text", "A"), ("text", "B")]]
    parts.append({"type": "tool_call", "value": json.dumps(CALL)})
    message = convert({"messages": [U, {"role": "assistant", "content": parts}]}).messages[1]
    assert message == Message("assistant", "AB", "R", [ToolCall("f", {"x": 1})])


def test_row_template_kwargs_and_late_system():
    row = {"messages": [U, S, A], "chat_template_kwargs": {"enable_thinking": False, "filled": None}}
    assert convert(row, allow_late_system=True) == Conversation([USER, SYSTEM, REPLY], None, {"enable_thinking": False})


@pytest.mark.parametrize(
    ("answers", "answer", "start"),
    [
        ({"text": [" b", "a"], "answer_start": [3, 0]}, "b", 4),
        ([{"text": "b", "answer_start": 4}], "b", 4),
        ('{"text": ["b"], "answer_start": [99]}', "b", 0),
        (["a"], "a", 2),
        ({"text": [], "answer_start": []}, "", None),
    ],
)
def test_squad_answers(answers, answer, start):
    row = {"context": "b a b", "question": "Q", "answers": answers}
    assert (
        replace(read_passage(row, Options()), format="")
        == convert(row)
        == Conversation.from_passage(Passage("b a b", "Q", answer, start))
    )


def test_read_passage_names_the_missing_columns():
    with pytest.raises(RowError, match="'context' and 'answers'"):
        read_passage({"question": "Q", "messages": [U, A]}, Options())


def test_columns_win_over_detection():
    row = {"Q": "Q", "chosen": "A", "messages": [U], "prompt": "other"}
    assert convert(row, columns={"prompt": "q", "completion": "chosen"}).plain == ("Q", "A")
    with pytest.raises(RowError, match=r"'a'.* is missing"):
        convert(row, columns={"prompt": "q", "completion": "a"})
    with pytest.raises(OptionError, match="our name to yours"):
        read([row], columns={"q": "prompt"})


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [U, {**A, "role": "asistant"}]}, "Message 1 has the unknown role 'asistant'"),
        ({"messages": [U, S, A]}, "System messages must be at index 0"),
        ({"messages": [U, {**A, "weight": -0.5}]}, "at least 0"),
        ({"messages": [U, {**A, "weight": 1, "train": False}]}, "disagree"),
        ({"messages": [U, {"role": "assistant", "contnet": "A"}]}, "no 'content'"),
        ({"messages": [U, {**A, "content": "\ud83d"}]}, "surrogate"),
        ({"messages": [U, {**A, "content": 7}]}, "must be a string"),
        ({"messages": [{**U, "content": [{"type": "video_url", "video_url": {"url": "x"}}]}, A]}, "not audio"),
        ({"messages": [U, A], "audios": ["x.wav"]}, "not audio, video"),
        ({"messages": []}, "no messages"),
        ({"messages": [S, U, A], "system": "other"}, "differ"),
        (calling('{"x": '), "Message 1, tool call 0 .f.: arguments is not valid JSON"),
        (calling("[1]"), "must be a JSON object"),
        (calling(nested(101)), "nested more than 100"),
        (calling("[" * 100_000), "nested more than 100"),
        ({"prompt": [U, U, U], "completion": [A, A]}, "cannot be interleaved"),
        ({"prompt": "Q", "completion": None}, "Missing or null: 'completion'"),
        ({"prompt": "Q", "text": "T"}, "not read as running text, because 'prompt'"),
        ({"prompt": "Q", "completion": "A", "label": False}, "not to imitate"),
        ({"question": "Q", "answer": 4.5}, "must be a string or a whole number"),
        ({"q": "Q", "a": "A"}, r"\{'q': str, 'a': str\}.*columns="),
    ],
)
def test_refusals(row, message):
    with pytest.raises(RowError, match=message):
        convert(row)


def test_an_oversized_row_is_refused():
    with pytest.raises(RowError, match="64 MiB"):
        read_conversation({"text": "x" * (65 << 20)}, Options())


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "alpaca_en_demo.json": 999,
        "dpo_en_demo.json": 300,
        "fastchat_dummy_conversation.json": 500,
        "glaive_toolcall_en_demo.json": 300,
        "gsm8k_train.jsonl": 7473,
        "reason_tool_use_demo_50.jsonl": 50,
        "v1_sft_demo.jsonl": 500,
        "xquad.en.json": 1190,
        "xquad.zh.json": 1190,
    }.items(),
)
def test_real_files_load_whole(name, count):
    options = Options(preference="chosen")
    conversations = [read_conversation(row, options) for row in rows_of(shared(f"data/{name}"))]
    assert len(conversations) == count
    assert all(any(message.role == "assistant" for message in each.messages) for each in conversations)
