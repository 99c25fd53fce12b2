"""A tokenizer that is loaded by name gives the ids of its tokenizer.json, unless transformers corrects that file."""

import json
from pathlib import Path

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer
from transformers.utils import cached_file

from nemo_sft import make_sft_dataset
from nemo_sft.tokenization.loading import adapt, layers_of, load_tokenizer
from nemo_sft.tokenization.text_rules import restore_callers_rules, rules_in
from tests.stand_ins import BASE, INSTRUCT

TEXTS = ["a\n\n1", "the  12345 <s>the\n\n 7", " the the", "The cafe\u0301  1 x", "ab th12"]
rebuilds = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="Only transformers 5 rebuilds rules.")
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
MERGES = [("t", "h"), ("th", "e"), ("1", "2"), ("Ċ", "Ċ"), ("Ġ", "the"), ("▁", "the"), ("Ġ", "1")]


def ids(tokenizer):
    encoded = [layers_of(tokenizer)[-1].encode(text, add_special_tokens=False) for text in TEXTS]
    return [getattr(each, "ids", each) for each in encoded]


def ids_of_file(name):
    return ids(Tokenizer.from_file(cached_file(name, "tokenizer.json")))


def vocabulary():
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<unk>", "<s>", "</s>", "▁", "ab", *sorted(BYTES.alphabet()), *map("".join, MERGES), *fallback]
    return {token: id_ for id_, token in enumerate(tokens)}


def published(folder, kind, *, model=None, normalizer=None, splitter=BYTES, added=(), **configuration):
    core = Tokenizer(model or models.BPE(vocabulary(), MERGES))
    core.normalizer, core.pre_tokenizer = normalizer, splitter
    core.decoder = decoders.ByteLevel() if splitter else decoders.ByteFallback()
    core.add_special_tokens(["<unk>", "<s>", "</s>"])
    core.add_tokens(list(added))
    core.save(str(folder / "tokenizer.json"))
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, **roles, **configuration}))
    return str(folder)


def sentencepiece(*, prepends):
    steps = [normalizers.Prepend("▁")] * prepends + [normalizers.Replace(" ", "▁")]
    model = models.BPE(vocabulary(), MERGES, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    return {"model": model, "normalizer": normalizers.Sequence(steps), "splitter": None}


def digits():
    return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), BYTES])


BORROWED = {
    "a rule for digits": ("GPT2Tokenizer", {"splitter": digits()}),
    "another pattern": (
        "Qwen2Tokenizer",
        {"splitter": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated"), BYTES])},
    ),
    "no normaliser": ("GPTNeoXTokenizer", {}),
    "a normaliser, which an added token needs": (
        "GPT2Tokenizer",
        {"normalizer": normalizers.Lowercase(), "added": [AddedToken("X", normalized=True)]},
    ),
    "whole words before merges": ("GPT2Tokenizer", {"model": models.BPE(vocabulary(), MERGES, ignore_merges=True)}),
    "bytes under SentencePiece's class": ("LlamaTokenizerFast", {"legacy": True}),
    "no leading space": ("LlamaTokenizerFast", sentencepiece(prepends=False)),
    "the legacy leading space": ("LlamaTokenizerFast", sentencepiece(prepends=True) | {"legacy": True}),
    "another kind of model": (
        "LlamaTokenizerFast",
        {"model": models.Unigram([(token, -1.0) for token in vocabulary()], 0), "splitter": pre_tokenizers.Metaspace()},
    ),
}


@pytest.mark.parametrize("name", [INSTRUCT, BASE, "HuggingFaceTB/SmolVLM-256M-Instruct", "openai-community/gpt2"])
def test_a_hub_name_gives_the_ids_of_its_file(name):
    assert ids(load_tokenizer(name)) == ids_of_file(name)


@pytest.mark.parametrize("case", BORROWED)
def test_a_folder_that_borrows_a_class_keeps_its_own_rules(case, tmp_path):
    kind, parts = BORROWED[case]
    folder = published(tmp_path, kind, **parts)
    assert ids(load_tokenizer(folder)) == ids_of_file(folder)


@rebuilds
@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        ("LlamaTokenizer", sentencepiece(prepends=True) | {"legacy": False}),
        ("LlamaTokenizer", sentencepiece(prepends=True) | {"add_prefix_space": False}),
        ("GPT2Tokenizer", {"add_prefix_space": True}),
    ],
)
def test_a_deliberate_correction_stays(kind, parts, tmp_path):
    folder = published(tmp_path, kind, **parts)
    assert ids(load_tokenizer(folder)) == ids(AutoTokenizer.from_pretrained(folder)) != ids_of_file(folder)


def test_a_tokenizer_whose_rules_give_the_same_ids_keeps_its_fingerprint(gpt2, qwen3):
    """The cache and a stream's checkpoint know a tokenizer by it."""
    for given in (gpt2, qwen3):
        assert adapt(load_tokenizer(given.name_or_path)).fingerprint == adapt(given).fingerprint


@rebuilds
def test_a_factory_gives_the_ids_of_the_callers_tokenizer_and_the_cache_tells_them_apart(tmp_path):
    folder, source = published(tmp_path, "GPT2Tokenizer", splitter=digits()), tmp_path / "rows.jsonl"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS[:1]))
    rebuilt = AutoTokenizer.from_pretrained(folder)
    by_object, by_name = (make_sft_dataset(source, each)[0]["input_ids"][:-1] for each in (rebuilt, folder))
    assert by_object == ids(rebuilt)[0] != ids_of_file(folder)[0] == by_name


@rebuilds
def test_rules_that_the_caller_chose_stay(tmp_path):
    folder = published(tmp_path, "GPT2Tokenizer", splitter=digits())
    plain, edited = (AutoTokenizer.from_pretrained(folder) for _ in range(2))
    edited.backend_tokenizer.normalizer = normalizers.Lowercase()
    retrained = plain.train_new_from_iterator(TEXTS, 270, show_progress=False)
    for chosen in (edited, retrained, AutoTokenizer.from_pretrained(folder, add_prefix_space=True)):
        before = ids(chosen)
        assert not restore_callers_rules(chosen)
        assert ids(chosen) == before
    plain.add_tokens(["<new>"])
    assert restore_callers_rules(plain)
    assert ids(plain) == ids_of_file(folder)


def test_rules_are_read_in_any_order_of_a_files_keys(tmp_path):
    text = Path(published(tmp_path, "GPT2Tokenizer", splitter=digits(), added=["vocab"]), "tokenizer.json").read_bytes()
    assert rules_in(json.dumps(json.loads(text), sort_keys=True).encode()) == rules_in(text)
    assert rules_in(text)["pre_tokenizer"]["pretokenizers"][0]["type"] == "Digits"
