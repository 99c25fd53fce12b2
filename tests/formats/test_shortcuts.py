"""The shortcuts for usual rows, usual messages and plain JSON read exactly what the full readers do, or decline."""

import ast
import datetime
import enum
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats import messages, read_conversation, tools, usual_rows
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.usual_messages import usual_messages
from nemo_sft.formats.values import MAX_NESTING, Struct, copy_json, is_plain_json

CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": 1.0, "b": [None]}}}
VALUES = ["", "Ann", "1", "false", "message", "\ud800", 0, True, 2.5, None, float("nan"), [], {"a": "é"}, [CALL]]


def words_of_the_readers():
    """A key that a reader learns to act on is among these, whether or not the shortcut is told of it."""
    trees = (ast.parse(path.read_text("utf-8")) for path in Path(messages.__file__).parent.glob("*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return sorted({word for word in constants if isinstance(word, str) and word.isidentifier()})


def is_read_alike(items, **options):
    """False if the shortcut declines."""
    fields = Fields({"messages": items}, Options(**options))
    quick = usual_messages(items, fields.options, fields.ignored_keys)
    if quick is None:
        return False
    # Any `roles` turns the shortcut off.
    fields = Fields({"messages": items}, Options(roles={"gardener": "user"}, **options))
    assert repr(quick) == repr(messages.read_messages(fields.take("messages"), "messages", fields))
    assert fields.unused() is None
    assert not fields.format
    return True


def test_every_key_that_a_reader_names():
    taken = set()
    for key in [*words_of_the_readers(), "Name", " name", 3]:
        for value in VALUES:
            for role in ("user", "assistant"):
                if is_read_alike([{"role": role, "content": "a", key: value}, {"role": "assistant", "content": "b"}]):
                    taken.add(key if value else None)
    assert {"name", "tool_call_id", "reasoning_content", "tool_calls"} <= taken


arguments = st.sampled_from([{}, {"a": 1}, '{"a": 1}', "", "[]", None, Struct(a=None, b=2.0), {"a": "\ud800"}])
functions = st.fixed_dictionaries(
    {"name": st.sampled_from(["add", "add", "", None]), "arguments": arguments}, optional={"strict": st.booleans()}
)
calls = st.just(CALL) | st.fixed_dictionaries(
    {"function": functions}, optional=dict.fromkeys(("id", "index", "status"), st.sampled_from(["c2", 7, None]))
)
items = st.fixed_dictionaries(
    {"role": st.sampled_from(["assistant", "assistant", "gpt", "user", "tool", "function_call"])},
    optional={
        "content": st.sampled_from(["", "é", "a", None, '<tool_call>{"name": "add", "arguments": {}}</tool_call>']),
        "tool_calls": st.lists(calls, max_size=2),
        **dict.fromkeys(("reasoning_content", "thinking", "name"), st.sampled_from(["", "x", "y", None])),
    },
)


@settings(max_examples=300)
@given(
    st.lists(items, min_size=1, max_size=2),
    st.sampled_from([None, None, ["name"], ["tool_calls", "thinking"]]),
    st.sampled_from(["error", "clean", "keep"]),
)
def test_calls_reasoning_and_ignored_keys(items, ignore, arrow_tools):
    is_read_alike(items, ignore=ignore, arrow_tools=arrow_tools)


def test_an_agents_trace_takes_the_shortcut():
    call = {"role": "assistant", "content": None, "reasoning_content": "Add them.", "tool_calls": [CALL]}
    assert is_read_alike([call, {"role": "tool", "tool_call_id": "c1", "content": "3"}])


TOOL = {"type": "function", "function": {"name": "add", "parameters": {"a": {"default": None, "enum": [1.0, "é"]}}}}
ODD_TOOLS = [TOOL["function"], Struct(TOOL), {"function": (1,)}, {"function": "\ud800"}, {"function": b""}, "{}"]
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "tool_calls": [CALL]}]
SYSTEMS = [{"role": "system", "content": text} for text in ("s", '<tools>{"name": "add"}</tools>', "<tools></tools>")]
OPTIONS = [{"system": "s"}, {"ignore": ["tools"]}, {"allow_late_system": True}, {"arrow_tools": "clean"}]
rows = st.fixed_dictionaries(
    {"messages": st.lists(st.sampled_from([*CHAT, *SYSTEMS, {"role": "user"}]), max_size=3)},
    optional={"tools": st.none() | st.just([TOOL]) | st.lists(st.sampled_from([TOOL, *ODD_TOOLS]), max_size=2)},
)


def reading(row, **options):
    try:
        return repr(read_conversation(row, Options(**options)))
    except RowError as error:
        return error.reason, str(error)


@settings(max_examples=300)
@given(rows, st.just({}) | st.sampled_from([{"id": 1}, {"weight": 2}]), st.just({}) | st.sampled_from(OPTIONS))
@example({"messages": [SYSTEMS[1], *CHAT], "tools": [TOOL]}, {}, {})
def test_whole_rows(row, columns, options):
    quick = reading(row | columns, **options)
    with mock.patch.object(tools, "are_usual_tools", return_value=False):
        assert quick == reading(row | columns, roles={"gardener": "user"}, **options)


def test_a_row_with_tools_takes_the_shortcut_unless_it_is_too_large(monkeypatch):
    row = {"messages": [CHAT[0], CHAT[1] | {"reasoning": "c"}], "tools": [TOOL]}
    monkeypatch.setattr(usual_rows, "MAX_ROW_SIZE", 3)
    assert usual_rows.usual_row(row, Options()).tools == [TOOL]
    monkeypatch.setattr(usual_rows, "MAX_ROW_SIZE", 2)
    assert usual_rows.usual_row(row, Options()) is None


PLAIN = [None, True, 1, -0.0, float("nan"), "", "é"]
NOT_PLAIN = [
    *("\ud800", b"a", (), {1}, Struct(), {1: 2}, {"\ud800": 1}),
    *(np.arange(1), uuid.UUID(int=1), datetime.date(2020, 1, 1), enum.Enum("Size", "SMALL").SMALL),
]


@given(st.sampled_from(range(len(PLAIN + NOT_PLAIN))), st.lists(st.booleans(), max_size=3))
def test_plain_json_is_what_needs_no_copy(index, in_lists):
    value = (PLAIN + NOT_PLAIN)[index]
    for in_list in in_lists:
        value = [0, value, []] if in_list else {"a": {}, "b": value}
    assert is_plain_json(value) == (index < len(PLAIN))
    assert index >= len(PLAIN) or repr(copy_json(value, "It")) == repr(value)


def test_a_cycle_is_not_plain_json():
    value = []
    value.append(value)
    assert not is_plain_json(value)


@pytest.mark.parametrize("value", [2**64, 1e22, -0.0, float("inf"), float("nan"), (1, 2), {1: 2}, Struct(a=1), "é\0"])
def test_a_copy_keeps_what_a_round_trip_through_json_would_change(value):
    expected = list(value) if isinstance(value, tuple) else value
    assert repr(copy_json({"key": [value]}, "It")) == repr({"key": [expected]})


@pytest.mark.parametrize("value", [datetime.date(2020, 1, 1), uuid.UUID(int=1), b"a", "\ud800"])
def test_a_copy_refuses_what_is_no_json(value):
    with pytest.raises(RowError, match="It holds"):
        copy_json({"key": [value]}, "It")


def test_a_copy_refuses_deep_nesting():
    value = []
    for _ in range(MAX_NESTING):
        value = [value]
    assert copy_json(value[0], "It") == value[0]
    assert (is_plain_json(value[0]), is_plain_json(value)) == (True, False)
    with pytest.raises(RowError, match="nested"):
        copy_json(value, "It")
