"""Detection, the account of unused fields, and the options that read other shapes."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.conversation import Message
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.options import Options
from nemo_sft.formats import read_conversation
from nemo_sft.formats.values import parse_cell
from tests.formats.test_formats import CALL, JSON, REPLY, SYSTEM, USER, A, S, U, convert
from tests.sources.rows import rows_of

QA = {"question": "Q", "answer": "A"}


def read(row, **options):
    return read_conversation(row, Options(**options))


@pytest.mark.parametrize(
    ("row", "options", "unused"),
    [
        ({**QA, "ID": 0, "a": None, "b": "", "c": [], "d": {}, "e": float("nan")}, {}, {"ID": 0}),
        ({"text": "T", "System": "S"}, {"system": "X"}, {"System": "S"}),
        ({"prompt": "Q", "chosen": [U, A], "rejected": [U, A]}, {"preference": "chosen"}, {"prompt": "Q"}),
        ({"messages": [U, A], "completion": "B", "label": "cheerful"}, {}, {"completion": "B", "label": "cheerful"}),
        ({"q": "Q", "question": "old", "answer": "A"}, {"columns": {"question": "q"}}, {"question": "old"}),
        (
            {"T": {"ask": "Q", "k": 1, "n": 2}, "answer": "A"},
            {"columns": {"question": "t.ask"}, "ignore": "t.N"},
            {"T.k": 1},
        ),
        ({**QA, "Meta": {"a": 1, "b": 2}, "Score": 3}, {"ignore": ["meta.a", "score"]}, {"Meta": {"b": 2}}),
        ([U, {**A, "content": [{"text": "A", "Good": False, "annotations": [1]}]}], {}, {"messages.Good": False}),
        ([U, {**A, "content": [{"text": "A", "good": False}]}], {"ignore": ["messages.good"]}, None),
        (
            [U, {**A, "tool_calls": [{"index": 0, "x": 1, "function": {**CALL, "y": 2}}]}],
            {},
            {"messages.x": 1, "messages.y": 2},
        ),
        ([U, {**A, "eot": False}], {}, {"messages.eot": False}),
        ({"input": {"messages": [U], "n": 2}, "preferred_output": [A]}, {"preference": "chosen"}, {"input.n": 2}),
        ({**QA, "reasoning": "R"}, {"chat": False}, {"reasoning": "R"}),
        ({"problem": "Q", "solution": "S", "Answer": "7"}, {}, {"Answer": "7"}),
        ({**QA, "reasoning": "on"}, {}, {"reasoning": "on"}),
        ({**QA, "rationale": "R", "label": True}, {}, {"rationale": "R"}),
        ({"messages": [U, A, U, A], "reasoning": "R"}, {}, {"reasoning": "R"}),
    ],
)
def test_unused(row, options, unused):
    assert read(row, **options).unused == unused


def test_ignored_keys_are_hidden_but_a_message_keeps_its_role_and_content():
    reply = {**A, "content": [{"type": "text", "text": "A"}], "Weight": 0, "mood": "calm"}
    row = {"conversations": [U, reply], "role": "r", "text": "T", "type": "t"}
    conversation = read(row, ignore=["role", "text", "type", "conversations.weight", "MOOD"])
    assert (conversation.messages, conversation.unused) == ([USER, REPLY], None)
    assert read(row, ignore=["meta.weight"]).messages[1].train is False


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"Instruction": None, "input": "Q", "output": "A"}, "Instruction"),
        ({"question": None, "input": "Q", "output": "A"}, "question"),
        ({"messages": [U, A, U], "completion": None}, "completion"),
        ({"messages": [U, A], "chosen": None, "rejected": [A]}, "chosen"),
        ({"text": "T", "response": None}, "response"),
    ],
)
def test_a_null_does_not_change_the_format(row, column):
    with pytest.raises(RowError, match=rf"ignore=\[.{column}.\]"):
        read(row)
    assert read(row, ignore=[column]) == read({key: value for key, value in row.items() if key != column})


KINDS = [
    {"messages": [U, A]},
    {"conversations": [U, A]},
    {"prompt": "Q", "completion": "A"},
    {"input": "Q", "output": "A"},
    {"context": "C", "question": "Q", "answers": ["C"]},
    {"text": "T"},
    QA,
]


@given(st.sampled_from(KINDS), st.lists(st.sampled_from(KINDS)))
def test_a_table_may_mix_formats(row, others):
    assert read({key: None for other in others for key in other} | row) == read(row)


@pytest.mark.parametrize("column", ["label", "Response", "summary", "target_text", "gold_answer", "role"])
def test_text_beside_a_target_is_not_running_text(column):
    row = {"text": "T", column: "A", "id": 1, "url": "u", "meta": {"a": 1}, "title": "t", "score": 0.5}
    with pytest.raises(RowError, match=rf'columns.*ignore=\["{column}"\]'):
        read(row)
    assert read(row, ignore=[column]).plain == (None, "T")


def test_no_side_of_an_exchange_is_left_behind():
    row = {"problem": "Q", "solution": "A", "answer": "7"}
    assert convert(row).messages == [USER, REPLY]
    assert convert(row, columns={"answer": "answer"}).messages[1].content == "7"
    assert convert({"question": "I", "input": "X", "output": "A"}).messages == [Message("user", "I\nX"), REPLY]
    assert convert({"Human": "Q", "Assistant": "A"}).messages == [USER, REPLY]
    assert convert({**QA, "Complex_CoT": "<think>\nR\n</think>"}).messages == [USER, Message("assistant", "A", "R")]
    variables = convert({**QA, "enable_thinking": "False", "documents": '[{"text": "D"}]'}).template_kwargs
    assert variables == {"enable_thinking": False, "documents": [{"text": "D"}]}


@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        ({"id": "1", "tgt": "A", "src": "Q"}, "src", "tgt"),
        ({"pair": {"left": "Q", "right": "A"}}, "pair.left", "pair.right"),
        ({"text": "Q", "summary": "A"}, "text", "summary"),
        ({"shape": "A long description of a table", "wish": "Q", "code": "A"}, "wish", "code"),
        ({"good": [U, A], "bad": [U, U], "q": "Q", "a": "A"}, "q", "a"),
    ],
)
def test_a_refusal_lists_the_columns_and_guesses_none(row, question, answer):
    with pytest.raises(RowError) as refusal:
        read(row)
    assert all(repr(column) in str(refusal.value) for column in row)
    assert re.findall(r"columns=(\{.*?\})", str(refusal.value)) == ['{"question": "COLUMN", "answer": "COLUMN"}']
    assert read(row, columns={"question": question, "answer": answer}).messages == [USER, REPLY]


def test_a_rows_only_list_of_messages_is_named():
    row = {"body": {"log": [U, A]}, "id": 3}
    with pytest.raises(RowError) as refusal:
        read(row)
    columns = json.loads(re.search(r"columns=(\{.*?\})", str(refusal.value))[1])
    assert read(row, columns=columns).messages == [USER, REPLY]


@pytest.mark.parametrize(
    ("plural", "singular"),
    [
        ("Questions Answers", "question answer"),
        ("Question Answers", "question answer"),
        ("Queries Response(s)", "query response"),
        ("prompts completions", "prompt completion"),
        ("input outputs", "input output"),
        ("Instructions Inputs Outputs", "instruction input output"),
        ("Contexts Questions Answers", "context question answer"),
        ("context question answers", "context question answer"),
        ("Problems Answers Solutions", "problem answer solution"),
    ],
)
def test_headers_in_the_plural(plural, singular):
    rows = [dict(zip(names.split(), ["One", "Two", "Three"], strict=False)) for names in (plural, singular)]
    assert convert(rows[0]) == convert(rows[1])


@pytest.mark.parametrize("answers", [["A", "B"], '["A", "B"]', "{'text': ['A']}"])
def test_a_plural_that_holds_a_list_is_not_one_answer(answers):
    with pytest.raises(RowError, match="columns="):
        read({"question": "Q", "answers": answers})


def test_a_refusal_shows_a_bounded_structure():
    with pytest.raises(
        RowError, match=re.escape("{'log': [{'who': int, 'at': null}, ...]}. Rewrite it with `transform`")
    ):
        read({"log": [{"who": 1, "at": None}] * 3})
    with pytest.raises(RowError) as refusal:
        read({f"{a}" * 99: {f"{b}" * 99: "x" for b in range(99)} for a in range(99)})
    assert len(str(refusal.value)) < 1500


@pytest.mark.parametrize("path", ["a.b", "t.0.q", "t[0].q", "T.-2.Q", "cell.q", "x.y.z"])
def test_paths(path):
    row = {"a.b": "Q", "a": {"b": "no"}, "t": [{"q": "Q"}, 2], "cell": '{"q": "Q"}', "x": {"y.z": "Q"}, "answer": "A"}
    assert read(row, columns={"question": path}).messages == [USER, REPLY]
    with pytest.raises(RowError, match=r"'t\.2\.q'.* is missing"):
        read(row, columns={"question": "t.2.q"})


@pytest.mark.parametrize("row", [QA, {"messages": [U, A]}, {"prompt": [U], "completion": [A]}])
@pytest.mark.parametrize("column", ["Label", "kto_tag"])
@pytest.mark.parametrize(("yes", "no"), [(True, False), (1, 0.0), ("TRUE", "false"), (np.True_, np.int64(0))])
def test_verdicts(row, column, yes, no):
    assert read({**row, column: yes}) == read(row) == read({**row, column: no}, ignore=[column])
    with pytest.raises(RowError, match=f"'{column}' is .*preference=\"chosen\""):
        read({**row, column: no})
    with pytest.raises(RowError) as dropped:
        read({**row, column: no}, preference="chosen")
    assert dropped.value.reason == "undesirable"


def test_roles():
    row = [{"role": "assistant", "content": "Q"}, {"role": "Pilot", "content": "A"}]
    assert read(row, roles={"pilot": "assistant", "assistant": "user"}).messages == [USER, REPLY]
    with pytest.raises(RowError, match=re.escape("roles={'Pilot': 'assistant'}")):
        read(row)
    with pytest.raises(OptionError, match="cannot map 'assistant' to 'pilot'"):
        rows_of([row], roles={"assistant": "pilot"})
    assert rows_of([row]) == [{"messages": row}]


@pytest.mark.parametrize("row", [each for each in KINDS if "text" not in each])
def test_the_system_option_is_for_rows_that_have_none(row):
    assert read(row, system="S").messages[0] == SYSTEM
    assert read(row, system="S") == read({**row, "system": "S"}) == read({**row, "system": "S"}, system="other")


@pytest.mark.parametrize("role", ["system", "developer"])
def test_the_system_option_leaves_a_rows_own_message(role):
    assert read([{**S, "role": role}, U, A], system="other").messages == [Message(role, "S"), USER, REPLY]


def test_whole_numbers():
    assert {read({**QA, "answer": value}).plain.completion for value in (-42, -42.0, np.int64(-42))} == {" -42"}
    for row in ({"answer": True}, {"answer": 0.5}, {"answer": 1e30}, {"answer": 1, "choices": ["x", "y"]}):
        with pytest.raises(RowError, match="transform"):
            read({**QA, **row})


@given(st.lists(JSON, max_size=3).filter(lambda value: "inf" not in repr(value)))
def test_a_repr_is_read_back_exactly(value):
    assert repr(parse_cell(repr(["k", value]), "It")) == repr(["k", value])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.array([U, A])), "numpy"),
        (str(np.array(["Q", "A"])), "numpy"),
        (str([{"a": np.array([1])}]), "numpy"),
        ("['a', " + "-" * 9000 + "1]", "nor the repr"),
        ("[" * 150 + "'a'" + "]" * 150, "nested more than"),
        ("['a', " + "[" * 9000, "nor the repr"),
        ("['" + "a" * (1 << 20) + "']", "up to 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_other_reprs_are_refused(cell, message):
    with pytest.raises(RowError, match=message):
        read({"messages": cell})


COLUMNS = """messages conversations prompt completion instruction input output history question answer answers context
query tools chosen text contents segments system label mask reasoning documents enable_thinking toolConfig solution"""
KEYS = """role content value tool_calls function_call reasoning weight type text name arguments function answer_start
parts functionCall functionResponse response toolResult reasoningContent json train_detail label eot ipython prefix
summary output human assistant messages tools toolSpec functionDeclarations input_schema begin_offset end_offset"""
WORDS = "user assistant function_call tool text tool_call tool_result reasoning message function_call_output json []"
SCALARS = st.sampled_from([None, 1, 0.5, True, False, "", np.array([1, 2]), U, A, CALL, *WORDS.split()])
SHAPES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
    max_leaves=8,
)
OBJECTS = st.dictionaries(st.sampled_from(KEYS.split()), SHAPES, max_size=2)
ODD_MESSAGES = OBJECTS.map(lambda keys: [U, {**A, **keys}]) | OBJECTS.map(lambda part: [{**U, "content": [part]}])
ROWS = st.builds(
    lambda row, changes: {**row, **changes},
    st.sampled_from([{}, *KINDS]) | ODD_MESSAGES.map(lambda messages: {"messages": messages}),
    st.dictionaries(st.sampled_from(COLUMNS.split()), SHAPES, max_size=2),
)


@settings(max_examples=150)
@given(ROWS)
def test_any_shape_is_read_as_text_or_refused(row):
    try:
        conversation = convert(row, preference="chosen")
    except RowError:
        return
    assert conversation.messages or conversation.plain
    assert all(isinstance(message.content, str) for message in conversation.messages)
