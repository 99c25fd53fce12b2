"""The shortcuts for usual messages and plain JSON read exactly what the full readers do, or decline."""

import ast
import datetime
import uuid
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.reading.formats import messages
from nemo_sft.reading.formats.fields import Fields
from nemo_sft.reading.formats.usual_messages import usual_messages
from nemo_sft.reading.values import MAX_NESTING, Struct, copy_json

CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": 1.0, "b": [None]}}}
VALUES = ["", "Ann", "1", "false", "message", "\ud800", 0, True, 2.5, None, float("nan"), [], {"a": "é"}, [CALL]]


def words_of_the_readers():
    """A key that a reader learns to act on is among these, whether or not the shortcut is told of it."""
    trees = (ast.parse(path.read_text("utf-8")) for path in Path(messages.__file__).parent.glob("*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return sorted({word for word in constants if isinstance(word, str) and word.isidentifier()})


def is_read_alike(items, **options):
    """False if the shortcut declines."""
    fields = Fields({"messages": items}, Options.parse(**options))
    quick = usual_messages(items, fields.options, fields.ignored_keys)
    if quick is None:
        return False
    # Any `roles` turns the shortcut off.
    fields = Fields({"messages": items}, Options.parse(roles={"gardener": "user"}, **options))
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
    with pytest.raises(RowError, match="nested"):
        copy_json(value, "It")
