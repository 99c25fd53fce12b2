"""Messages in the usual spelling take a shortcut, which must read them exactly as the full reader does."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats import read_conversation
from nemo_sft.formats.values import Struct

CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": 1.0, "b": [None]}}}
VALUES = ["", "Ann", "1", "false", "message", "\ud800", 0, True, 2.5, None, float("nan"), [], {"a": "é"}, [CALL]]


def reading(row, **options):
    try:
        return repr(read_conversation(row, Options(**options)))
    except RowError as error:
        return error.reason, str(error)


def assert_read_alike(items, **options):
    """Any `roles` turns the shortcut off."""
    row = {"messages": items}
    assert reading(row, **options) == reading(row, roles={"gardener": "user"}, **options)


@pytest.mark.parametrize(
    "key",
    ["name", "tool_call_id", "reasoning_content", "thinking", "tool_calls", "content", "value", "train", "Name", 3],
)
def test_any_value_of_a_key(key):
    for value in VALUES:
        for role in ("user", "assistant", "tool"):
            assert_read_alike([{"role": role, "content": "a", key: value}, {"from": "gpt", "value": "b", key: value}])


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
    assert_read_alike(items, ignore=ignore, arrow_tools=arrow_tools)


@pytest.mark.parametrize("schema", ["\ud800", b"", {1}])
def test_a_tool_in_the_usual_shape_is_still_checked(schema):
    tools = [{"type": "function", "function": {"name": "add", "parameters": schema}}]
    with pytest.raises(RowError, match="Tool 0 holds"):
        read_conversation({"messages": [{"role": "user", "content": "a"}], "tools": tools}, Options())
