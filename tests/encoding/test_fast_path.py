"""The fast path gives exactly the reference path's output, or steps aside."""

import copy
import json
import subprocess
import sys
from functools import cache
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import PromptCompletionSFTPreprocessingConfig, TiktokenTokenizer, make_sft_dataset, read_report
from nemo_sft.tokenization import fast
from nemo_sft.tokenization.interface import MarkedText
from nemo_sft.tokenization.loading import adapt
from tests import resources, stand_ins
from tests.chats import assistant, system, user
from tests.encoding.agent_rows import trace

NAMES = ["smol", "gpt2", "qwen3", "llama2-chat"]
ODD = ["<|im_end|>", "</s>", "<think>", "</think>", "e\u0301", "▁", "\r\n", "  ", "'S", "\x04", "123456", "中文", "🦩"]
texts = st.lists(st.sampled_from(ODD) | st.text(max_size=5) | st.text("ab c\n.", max_size=12), max_size=6).map("".join)


@pytest.fixture(autouse=True)
def any_size_is_worth_it(monkeypatch):
    monkeypatch.setattr(fast, "_WORTH_LOADING", 0)


@cache
def reference(name):
    return adapt(resources.tokenizer(name))


@cache
def engine(name):
    return fast.FastTokenizer(reference(name))._span_encoder


def plain_rows(count):
    return [{"messages": [user(f"question {n}"), assistant(f"answer {n}")]} for n in range(count)]


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=120)
@given(st.lists(st.tuples(texts, texts, texts), min_size=1, max_size=4))
def test_the_engine_agrees_even_unchecked(name, pieces):
    marked = [MarkedText(f"<s>{a}{b}{c}", [(3 + len(a), 3 + len(a + b))] if b else []) for a, b, c in pieces]
    for quick, exact in zip(engine(name).encode(marked), reference(name).encode(marked), strict=True):
        if quick is not None:
            assert (quick.ids.tolist(), quick.ranges) == (exact.ids.tolist(), exact.ranges)


@pytest.mark.filterwarnings("ignore:In .* rows, the chat template")
@pytest.mark.parametrize("name", ["smol", "qwen3", "llama2-chat"])
def test_whole_datasets_are_equal(name):
    random = np.random.default_rng(0)
    words = [*ODD, *["the", " cat", " sat", ".", "\n", " 12", " naïve"] * 12]

    def text():
        return "".join(random.choice(words, random.integers(0, 14)))

    def exchange():
        return [user(text()), assistant(text(), **({"reasoning_content": text()} if random.random() < 0.2 else {}))]

    rows = [
        {"messages": [system(text())] * (n % 2) + [message for _ in range(1 + n % 3) for message in exchange()]}
        for n in range(500)
    ]
    options = {"seq_length": 110, "on_unsupervised": "drop", "on_invalid": "drop", "overflow": "fit"}
    quick, exact = (make_sft_dataset(rows, reference(name), fast=flag, **options) for flag in (True, False))
    assert quick.to_dict() == exact.to_dict()
    ours, theirs = read_report(quick), read_report(exact)
    assert ours.paths["texts for the fast encoder"] > 50
    assert ours.paths["chats matched to known turns"] > 500
    assert "chats searched without the fast path" not in ours.paths
    assert set(theirs.paths) == {"chats searched without the fast path", "texts for the tokenizer"}
    assert (ours.notes, ours.dropped) == (theirs.notes, theirs.dropped)


def test_bridges_pairs_get_their_ids_from_the_fast_encoder(gpt2):
    rows = [{"prompt": f"question {n}", "completion": f"answer {n}"} for n in range(20)]
    config = PromptCompletionSFTPreprocessingConfig(separator=" ")
    dataset = make_sft_dataset(rows, reference("gpt2"), preprocessing=config, shift_labels=True)
    assert read_report(dataset).paths["texts for the fast encoder"]
    assert list(dataset["input_ids"]) == [gpt2.encode(f"question {n} answer {n}") for n in range(20)]


def test_a_late_disagreement_discards_everything_that_the_fast_encoder_made(monkeypatch):
    encode = fast._SpanEncoder.encode

    def faulty(self, batch):
        """Wrong on one unchecked row of the first chunk, and on all of the second."""
        encoded = encode(self, batch)
        for index, text in enumerate(batch):
            number = text.text.partition("question ")[2].partition("<")[0]
            if number and (number == "7" or int(number) >= 2000):
                encoded[index] = encoded[index]._replace(ids=encoded[index].ids + 1)
        return encoded

    monkeypatch.setattr(fast._SpanEncoder, "encode", faulty)
    rows = plain_rows(2600)
    dataset = make_sft_dataset(rows, reference("smol"), num_proc=1)
    assert "disagreed with the reference" in str(read_report(dataset))
    assert "texts for the fast encoder" not in read_report(dataset).paths
    assert dataset[7]["input_ids"] == make_sft_dataset(rows[7:8], reference("smol"), fast=False)[0]["input_ids"]


def test_a_character_is_checked_where_it_first_comes(monkeypatch):
    quick = fast.FastTokenizer(reference("smol"))
    encoder = quick._span_encoder.encoder
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda texts: encode([text.replace("\u0870", "\u0871") for text in texts]))
    texts = [MarkedText(f"{'word ' * 50}{character} and more") for character in "aé\u0870"]
    quick.encode(texts[:2])
    assert (quick.texts_served, quick.disagreed) == (1, False)
    assert quick.encode(texts)[2].ids.tolist() == reference("smol").encode(texts)[2].ids.tolist()
    assert quick.disagreed


def test_without_the_accelerators_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    monkeypatch.setitem(sys.modules, "fastokens", None)
    dataset = make_sft_dataset(plain_rows(9), reference("smol"))
    assert dataset.to_dict() == make_sft_dataset(plain_rows(9), reference("smol"), fast=False).to_dict()


def test_a_normaliser_that_changes_text_rules_it_out(gpt2):
    from tokenizers.normalizers import Lowercase

    lowering = copy.deepcopy(gpt2)
    lowering.backend_tokenizer.normalizer = Lowercase()
    dataset = make_sft_dataset([{"text": f"Row {n}"} for n in range(5)], lowering, shift_labels=True)
    assert not read_report(dataset).fast_path_failed
    assert dataset[0]["input_ids"] == gpt2.encode("row 0")


WITH_NAMES_CHANGED = """
import json, sys, jinja2
{change}
from nemo_sft import TiktokenTokenizer, make_sft_dataset
rows, vocabulary, template = json.load(sys.stdin)
print(json.dumps(make_sft_dataset(rows, TiktokenTokenizer(vocabulary), chat_template=template).to_dict()))
"""


@pytest.mark.parametrize(
    "change",
    [
        "jinja2.idtracking = sys.modules['jinja2.idtracking'] = type(sys)('renamed'); jinja2.idtracking.Symbols = int",
        "json.encoder.c_make_encoder = None",
        "del jinja2.filters.do_dictsort",
    ],
    ids=["while compiling", "json's", "on import"],
)
@pytest.mark.filterwarnings("ignore")
def test_rows_are_the_same_when_a_private_name_that_the_compiler_uses_is_gone(change, tmp_path):
    stand_ins.write_data(tmp_path)
    template, vocabulary = resources.tokenizer("qwen3").chat_template, str(tmp_path / "vocab.json")
    rows = [trace(Random(seed), oddness=0) for seed in range(6)]
    script = WITH_NAMES_CHANGED.format(change=change)
    given = json.dumps([rows, vocabulary, template]).encode()
    done = subprocess.run(
        [sys.executable, "-c", script], input=given, cwd=resources.ROOT, stdout=subprocess.PIPE, check=True
    )
    expected = make_sft_dataset(rows, TiktokenTokenizer(vocabulary), chat_template=template)
    assert json.loads(done.stdout) == expected.to_dict()
