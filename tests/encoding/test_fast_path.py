"""The fast path gives exactly the reference path's output, or steps aside."""

import copy
import sys
from datetime import datetime
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import PromptCompletionSFTPreprocessingConfig, make_sft_dataset, read_report
from nemo_sft.core.conversation import Message
from nemo_sft.templates.boundaries import ScaffoldMatcher
from nemo_sft.templates.fast.scaffolds import Scaffolds
from nemo_sft.templates.fast.tracing import Tracer
from nemo_sft.templates.rendering import ChatTemplate
from nemo_sft.templates.turns import TurnFinder
from nemo_sft.tokenization import fast
from nemo_sft.tokenization.adapters import adapt
from nemo_sft.tokenization.interface import MarkedText
from tests import resources
from tests.chats import assistant, system, user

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
    return fast.FastTokenizer(reference(name))._engine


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
    assert ours.paths["fastokens"] > 50
    assert sum(count for path, count in ours.paths.items() if path.startswith("scaffold")) > 3
    assert "reference search" not in ours.paths
    assert set(theirs.paths) == {"reference search", "reference tokenizer"}
    assert (ours.notes, ours.dropped) == (theirs.notes, theirs.dropped)


def test_bridges_pairs_take_the_fast_encoder(gpt2):
    rows = [{"prompt": f"question {n}", "completion": f"answer {n}"} for n in range(20)]
    config = PromptCompletionSFTPreprocessingConfig(separator=" ")
    dataset = make_sft_dataset(rows, reference("gpt2"), preprocessing=config)
    assert read_report(dataset).paths == {"fastokens": 39, "reference tokenizer": 1}
    assert list(dataset["input_ids"]) == [gpt2.encode(f"question {n} answer {n}") for n in range(20)]


def test_a_late_disagreement_discards_everything_that_the_fast_encoder_made(monkeypatch):
    encode = fast._Engine.encode

    def faulty(self, batch):
        """Wrong on one unchecked row of the first chunk, and on all of the second."""
        encoded = encode(self, batch)
        for index, text in enumerate(batch):
            number = text.text.partition("question ")[2].partition("<")[0]
            if number and (number == "7" or int(number) >= 2000):
                encoded[index] = encoded[index]._replace(ids=encoded[index].ids + 1)
        return encoded

    monkeypatch.setattr(fast._Engine, "encode", faulty)
    rows = plain_rows(2600)
    dataset = make_sft_dataset(rows, reference("smol"), num_proc=1)
    assert "fast path disagreed" in str(read_report(dataset))
    assert "fastokens" not in read_report(dataset).paths
    assert dataset[7]["input_ids"] == make_sft_dataset(rows[7:8], reference("smol"), fast=False)[0]["input_ids"]


def test_a_character_is_checked_where_it_first_comes(monkeypatch):
    quick = fast.FastTokenizer(reference("smol"))
    encoder = quick._engine.encoder
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda texts: encode([text.replace("\u0870", "\u0871") for text in texts]))
    texts = [MarkedText(f"{'word ' * 50}{character} and more") for character in "aé\u0870"]
    quick.encode(texts[:2])
    assert (quick.texts_served, quick.disagreed) == (1, False)
    assert quick.encode(texts)[2].ids.tolist() == reference("smol").encode(texts)[2].ids.tolist()
    assert quick.disagreed


@pytest.mark.parametrize(("count", "served"), [(50, False), (500, True)])
def test_a_chunks_first_rows_show_whether_the_encoder_is_worth_loading(monkeypatch, count, served):
    monkeypatch.setattr(fast, "_WORTH_LOADING", 50_000)
    paths = read_report(make_sft_dataset(plain_rows(count), reference("smol"))).paths
    assert paths.get("reference tokenizer", 0) < 20 if served else "fastokens" not in paths


def test_without_the_accelerators_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    monkeypatch.setitem(sys.modules, "fastokens", None)
    dataset = make_sft_dataset(plain_rows(9), reference("smol"))
    assert read_report(dataset).paths == {"scaffold": 9, "reference tokenizer": 9}
    assert dataset.to_dict() == make_sft_dataset(plain_rows(9), reference("smol"), fast=False).to_dict()


def test_a_normaliser_that_changes_text_rules_it_out(gpt2):
    from tokenizers.normalizers import Lowercase

    lowering = copy.deepcopy(gpt2)
    lowering.backend_tokenizer.normalizer = Lowercase()
    dataset = make_sft_dataset([{"text": f"Row {n}"} for n in range(5)], lowering)
    assert read_report(dataset).paths == {"reference tokenizer": 5}
    assert dataset[0]["input_ids"] == gpt2.encode("row 0")


# Each is true of an odd row that no spot check meets.
READS_THE_TEXT = [
    "'Odd' in m.content",
    "m.content.startswith('An')",
    "m.content.endswith('one')",
    "m.content.split('Odd') | length > 1",
    "m.content.split(' ') | length > 5",
    "m.content.split() | length > 5",
    "m.content | length > 60",
    "m.content | wordcount > 5",
    "'odd' in m.content | lower",
    "m.content[:2] == 'An'",
    "m.content[0] == 'A'",
    "'xAn' in 'x' + m.content",
    "('x' ~ m.content).startswith('xAn')",
    "m.content.startswith(('An', 'The'))",
    "m.content.find('Odd') > 0",
    "m.content > 'A' and m.content < 'B'",
    "'O' in m.content | list",
    "'Odd' in m | tojson",
    "'Odd' in '%s' % m.content",
    "'Odd' in '{}'.format(m)",
    "messages | selectattr('content.0', 'eq', 'A') | list",
    "messages | selectattr('content', 'eq', ODD) | list",
    "m.content == ODD",
    "m.content in [ODD]",
    "{ODD: true}[m.content]",
    "{ODD: true}.get(m.content)",
    "m.content.strip('A') != m.content",
]


@pytest.mark.parametrize("condition", READS_THE_TEXT)
def test_a_template_that_reads_the_text_is_not_served_from_its_scaffold(condition):
    odd = "An Odd and very much longer request than any that came before it, this one"
    source = "{% for m in messages %}{{ '!' if CONDITION }}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
    source = source.replace("CONDITION", condition.replace("ODD", repr(odd)))
    finder = TurnFinder(ChatTemplate(source, {}, datetime.now()), ScaffoldMatcher([]), with_tools=False)
    scaffolds, usual = Scaffolds(finder, finder), [Message("user", "query"), Message("assistant", "reply")]
    for _ in range(7):
        scaffolds.find(usual)
    messages = [Message("user", odd), usual[1]]
    assert finder.render(messages, None).startswith("!")
    found = scaffolds.find(messages)
    assert found is None or found.text == finder.render(messages, None)
    assert not scaffolds.disagreed


def test_tracing_spares_the_render_of_ordinary_rows(monkeypatch):
    renders = []
    is_render = Scaffolds._is_render
    monkeypatch.setattr(
        Scaffolds, "_is_render", lambda *given: renders.append((given[3][0], given[1].prompt)) or is_render(*given)
    )
    rows = plain_rows(60)
    rows[30]["messages"][0]["content"] = "see <tool_response>"
    make_sft_dataset(rows, reference("qwen3"), special_tokens_in_text="keep")
    assert renders == [(text, prompt) for text in ("question 0", "see <tool_response>") for prompt in (False, True)]


def test_a_render_that_contradicts_a_trace_discards_the_fast_path(monkeypatch):
    monkeypatch.setattr(Tracer, "trace", lambda *given, prompt: [])
    source = resources.tokenizer("smol").chat_template + "{{ '!' if 'question 6' in messages[0].content }}"
    dataset = make_sft_dataset(plain_rows(70), reference("smol"), chat_template=source, shift_labels=False)
    assert "fast path disagreed" in str(read_report(dataset))
    assert reference("smol").decode(dataset[6]["input_ids"]).endswith("!")
