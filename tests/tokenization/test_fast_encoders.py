"""Each tokenizer gets the quickest encoder that gives the reference's ids."""

import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product

import numpy as np
import orjson
import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from nemo_sft.tokenization import fast
from nemo_sft.tokenization.fast import Definition, Fastokens, Gigatoken
from nemo_sft.tokenization.huggingface import RustTokenizer
from nemo_sft.tokenization.interface import MarkedText, Vocabulary

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
PIECES = [*"aZ'sS 1/.\n\r\t\x1c\x00ſéǅ\u0301\u00a0\u0085\u2028中١²🙂", "  ", "'RE", "123456", "<a>", "x" * 70]
# A letter since Unicode 17.
NEW_LETTER = "\u088f"


@pytest.fixture(autouse=True)
def any_size_is_worth_it(monkeypatch):
    monkeypatch.setattr(fast, "_WORTH_LOADING", 0)


@cache
def model(lacking="", unmerged=""):
    """Any two bytes of the test's texts merge, so a word's misplaced edge shows. Ids are not in the merges' order."""
    writer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    used = sorted(set(writer.pre_tokenize_str("".join(PIECES) + NEW_LETTER)[0][0]) - set(lacking + unmerged))
    merges = list(product(used, repeat=2))
    tokens = [*(byte for byte in BYTES if byte not in lacking), *map("".join, merges), "merges", "vocab"]
    random.Random(0).shuffle(merges)
    return models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges)


def split(pattern, behavior="isolated"):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), behavior), to_bytes])


def quick(splitter=None, added=(), lacking="", normalizer=None, unmerged=""):
    backend = tokenizers.Tokenizer(model(lacking, unmerged))
    backend.pre_tokenizer = splitter or pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.normalizer = normalizer
    backend.add_tokens([AddedToken("<a>", normalized=False), *added])
    vocabulary = Vocabulary(size=backend.get_vocab_size(), bos_id=None, eos_id=None, pad_id=0, added_tokens={})
    return fast.FastTokenizer(RustTokenizer(backend.to_str().encode(), vocabulary))


def assert_exact(tokenizer, *texts):
    marked = [MarkedText(text, [(len(text) // 2, len(text))]) for text in texts]
    for ours, exact in zip(tokenizer.encode(marked), tokenizer.reference.encode(marked), strict=True):
        assert (ours.ids.tolist(), ours.ranges) == (exact.ids.tolist(), exact.ranges)
    assert not tokenizer.disagreed


@pytest.mark.parametrize("pattern", [None, QWEN, LLAMA])
@pytest.mark.parametrize("library", [Gigatoken, Fastokens])
def test_each_encoder_is_exact(monkeypatch, library, pattern):
    monkeypatch.setattr(fast, "ENCODERS", (library,))
    tokenizer, choices = quick(pattern and split(pattern)), random.Random(0).choices
    assert_exact(tokenizer, *("".join(choices(PIECES, k=1 + number % 12)) for number in range(300)))
    assert tokenizer.texts_served > 290


@pytest.mark.parametrize(
    ("settings", "served"),
    [
        ({}, True),
        ({"normalizer": normalizers.NFC()}, True),
        ({"added": [AddedToken("<b>", normalized=True)]}, True),
        ({"added": [AddedToken("b<", normalized=True)]}, False),
        ({"added": [AddedToken("<a>b", normalized=True)]}, False),
        ({"added": [AddedToken("<b>", normalized=False, lstrip=True)]}, False),
        ({"added": [AddedToken("b", normalized=False, single_word=True)]}, False),
        ({"added": [AddedToken("b\uffff", normalized=False)]}, False),
        ({"splitter": split(QWEN, "contiguous")}, False),
        ({"splitter": split(r"\w+")}, False),
        ({"splitter": pre_tokenizers.ByteLevel(add_prefix_space=True)}, False),
        ({"splitter": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)}, False),
        ({"splitter": pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(False)])}, False),
    ],
)
def test_gigatoken_is_given_only_what_it_reads_in_full(settings, served):
    chosen = quick(**settings)._span_encoder
    assert (chosen is not None and isinstance(chosen.encoder, Gigatoken)) == served


@pytest.mark.parametrize("merges_digits", [False, True])
def test_a_rule_for_digits_is_exact(merges_digits):
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    tokenizer, choices = quick(digits, unmerged="" if merges_digits else "123456"), random.Random(0).choices
    pieces = [*PIECES, *["1", " ", "\n", "²"] * 4]
    assert_exact(tokenizer, *("".join(choices(pieces, k=1 + number % 12)) for number in range(2000)))
    assert isinstance(tokenizer._span_encoder.encoder, Fastokens if merges_digits else Gigatoken)
    assert tokenizer.texts_served > 1980


def test_a_byte_without_a_token_goes_to_the_reference():
    tokenizer = quick(lacking="Z")
    assert_exact(tokenizer, "first", "aZa", "aa")
    assert (type(tokenizer._span_encoder.encoder), tokenizer.texts_served) == (Gigatoken, 1)


def test_texts_that_are_encoded_in_one_call_stay_apart():
    tokenizer, end = quick(), fast._END_OF_TEXT
    assert_exact(tokenizer, "first", "s ", " s", "<", "a>")
    assert tokenizer.texts_served == 4
    for odd in (end, end[0], end[1]):
        assert_exact(tokenizer, "ss", f"{odd}s{odd}", "aa", "ss")
    empty, surrogate = tokenizer._span_encoder.encode([MarkedText(""), MarkedText("s\ud800")])
    assert (len(empty.ids), surrogate) == (0, None)


def test_a_character_that_the_reference_does_not_know_goes_to_it_every_time():
    tokenizer = quick()
    for _ in range(2):
        assert_exact(tokenizer, "first", NEW_LETTER, f"a{NEW_LETTER}a s{NEW_LETTER}.{NEW_LETTER}1")


def test_marks_newer_than_pythons_tables_are_normalised_as_the_reference_does():
    assert_exact(quick(normalizer=normalizers.NFC()), "first", *["a\u0345\U00010efd\u0897"] * 2)


def test_the_next_encoder_serves_if_one_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    assert type(quick()._span_encoder.encoder) is Fastokens


def grow_the_process_and_then_the_encoder():
    tokenizer = quick()
    assert type(tokenizer._span_encoder.encoder) is Gigatoken
    fast._MOST_GROWTH = 8 << 20
    elsewhere = np.ones(64 << 20, np.uint8)
    assert_exact(tokenizer, "first", "second " * 20_000)
    assert type(tokenizer._span_encoder.encoder) is Gigatoken
    del elsewhere
    letters = np.random.default_rng(0).integers(97, 123, (200, 50_000), np.uint8)
    letters[:, ::7] = 32
    tokenizer.encode([MarkedText(row.tobytes().decode()) for row in letters])
    served = tokenizer.texts_served
    assert_exact(tokenizer, "third")
    assert (type(tokenizer._span_encoder.encoder), tokenizer.texts_served) == (Fastokens, served + 1)


def test_an_encoder_gives_way_when_it_has_grown_and_not_when_the_process_has():
    """In a new process, since this one has freed memory that the encoder could fill without growing."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(grow_the_process_and_then_the_encoder).result()


def test_a_definition_is_changed_as_if_it_were_parsed():
    text = quick(added=[',"vocab":{', '},"merges":['], normalizer=normalizers.NFC()).reference.definition
    definition, expected = Definition(text), orjson.loads(text) | {"normalizer": None}
    assert definition.id_count == len(expected["model"]["vocab"]) + 3
    expected["model"]["vocab"] |= {'"new': definition.id_count, "newer": definition.id_count + 1}
    assert orjson.loads(definition.changed(['"new', "newer"], normalizer=None)) == expected
