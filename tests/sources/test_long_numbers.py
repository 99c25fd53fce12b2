"""A whole number in JSON Lines is read exactly, however long it is and wherever in the file it stands."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_sft import NoSupervisionError, make_sft_dataset
from tests.encoding.encoded import snapshot


@given(st.text("0123456789 a", max_size=30), st.integers(2**64, 2**70) | st.integers(-(2**64), -(2**63) - 1))
def test_a_number_beyond_64_bits(tmp_path_factory, before, number):
    rows = [{"text": before}, {"n": number}]
    path = tmp_path_factory.mktemp("numbers") / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    read = []
    with pytest.raises(NoSupervisionError):
        make_sft_dataset(path, snapshot("gpt2"), transform=read.append)
    assert json.dumps(read) == json.dumps(rows)
