"""A long text costs little memory, and gets the ids that it would get whole."""

import json
import pickle
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nemo_sft import SFTDataError
from nemo_sft.encoding import splitting as prefixes
from nemo_sft.tokenization import long_text as windows
from nemo_sft.tokenization.interface import MarkedText
from tests.chats import assistant, template_ids, user
from tests.encoding.encoded import prepared, snapshot
from tests.resources import ROOT

UNITS = ["a", "ab", "7", " ", "\n", " \n", "=", "潮汐", "🦩", "e\u0301", "It's 12.5, ", "<|im_end|>", "</s>"]
runs = st.lists(st.tuples(st.sampled_from(UNITS), st.integers(1, 3000)), min_size=2, max_size=4)


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setattr(windows, "WIDTH", 2500)


@pytest.mark.usefixtures("narrow")
@pytest.mark.parametrize("name", ["smol", "qwen3", "llama2-chat"])
@settings(max_examples=12)
@given(runs, st.sets(st.integers(0, 8000), max_size=8), st.booleans())
@example([("x", 1), ("a", 8000)], {2499, 2500, 2501, 5000}, False)
@example([("x\n", 1), (" ", 7000), ("\ny", 1)], set(), False)
def test_windows_give_the_tokens_of_the_whole(name, repeats, edges, escape):
    text = "".join(unit * (1 + length // len(unit)) for unit, length in repeats)
    edges = sorted(edge for edge in edges if edge <= len(text))
    typed = "</s>" if name == "llama2-chat" else "<|im_end|>"
    literal = [(at, at + len(typed)) for at in range(len(text)) if escape and text.startswith(typed, at)]
    marked = MarkedText(text, list(pairwise(edges)), literal)
    [whole], found = snapshot(name).encode([marked]), windows.LongText(marked, snapshot(name)).encode()
    assert (found.ids.tolist(), found.ranges) == (whole.ids.tolist(), whole.ranges)


@pytest.mark.usefixtures("narrow")
def test_a_text_with_no_seam_is_refused(monkeypatch):
    monkeypatch.setattr(windows, "_WIDEST", 5000)
    with pytest.raises(SFTDataError, match="Shorten its longest run"):
        windows.LongText(MarkedText(" " * 9000), snapshot("smol")).encode()


def test_a_long_conversation_has_the_template_s_ids(smol):
    asked, said = "Why so? " * 12_000, "Moon and sun. " * 5000
    [row] = prepared("smol", [user(asked), assistant(said)])
    assert row.ids == template_ids(smol, [user(asked), assistant(said)])
    assert smol.decode(row.trained_ids) == said + "<|im_end|>"


def test_rows_that_would_multiply_are_refused(monkeypatch):
    exchange = [user("a"), assistant("b", reasoning_content="c")]
    with pytest.raises(SFTDataError, match="over 100,000 messages"):
        prepared("smol", exchange * 50_001)
    monkeypatch.setattr(prefixes, "_MOST_CHARACTERS", 1000)
    assert len(prepared("qwen3", exchange * 3)) == 3
    with pytest.raises(SFTDataError, match="Divide it into several rows"):
        prepared("qwen3", exchange * 6)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_stays_near_the_size_of_the_rows():
    size = 1_000_000
    command = [sys.executable, "-m", "tests.encoding.large_rows", str(size)]
    done = subprocess.run(command, input=pickle.dumps(snapshot("smol")), cwd=ROOT, capture_output=True, check=True)
    found = json.loads(done.stdout)
    assert {name: kept for name, (kept, _) in found.items()} == {
        "chat": 1, "uncut Chinese": 1, "passage": 1, "many": 20, "typed": 0
    }  # fmt: skip
    # Tokenised whole, prose takes over 100 times its size. A window of Chinese takes 50 MB, however long the text.
    assert found["chat"][1] < 20 * size
    assert max(grown for _, grown in found.values()) < 100 << 20
