"""Arguments and tool definitions are copied exactly as written, or refused."""

import datetime
import enum
import uuid

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_sft.core.errors import RowError
from nemo_sft.formats.values import MAX_NESTING, Struct, copy_json, is_plain_json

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
