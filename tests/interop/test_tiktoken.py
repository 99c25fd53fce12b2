import base64
import json
import pickle
from importlib.resources import files

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.protocol.instruct.messages import UserMessage
from mistral_common.protocol.instruct.request import InstructRequest
from mistral_common.tokens.tokenizers.instruct import InstructTokenizerV3
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

import nemo_sft
from nemo_sft import SFTDataError, TiktokenTokenizer, inspect_row, make_sft_dataset, reload_mergeable_ranks
from tests.resources import shared

TEKKEN = files("mistral_common") / "data" / "tekken_240911.json"
TOKENS = [*(bytes([byte]) for byte in range(256)), b"Hello", b"World"]
HELLO_WORLD = [1256, 1032, 1087, 1111, 1114, 1108, 1100]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
CONFIG = {"pattern": r"\S+|\s+", "default_vocab_size": 262, "default_num_special_tokens": 5}


def entries(tokens=TOKENS):
    return [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]


def changed(index, **fields):
    return [{**entry, **fields} if entry["rank"] == index else entry for entry in entries()]


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "vocab.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


@pytest.fixture
def small(write):
    return TiktokenTokenizer(str(write(entries())))


@pytest.fixture(scope="module")
def tekken():
    return TiktokenTokenizer(TEKKEN, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def mistral():
    return Tekkenizer.from_file(TEKKEN)


def test_ranks_are_cut_before_they_are_checked(write):
    assert reload_mergeable_ranks(write(entries())) == {token: rank for rank, token in enumerate(TOKENS)}
    assert list(reload_mergeable_ranks(write(changed(257, rank=9)), max_vocab=257)) == TOKENS[:257]
    assert list(reload_mergeable_ranks(write(entries()), max_vocab=2)) == TOKENS[:2]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("[{", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ({"model": {}}, "neither a list"),
        ([], "0 entries"),
        (["a"], "entry 0 must have exactly the keys"),
        (changed(7, score=1), "entry 7 must have exactly the keys"),
        (changed(256, rank=300), "entry 256 has rank 300"),
        (changed(256, token_bytes="!"), "entry 256 .* not base64"),
        (changed(256, token_bytes=None), "entry 256 .* not base64"),
        (changed(256, token_bytes=""), "entry 256 is an empty token"),
        (changed(3, token_bytes="QQ=="), "entry 3 .* single bytes in order"),
        (entries([*TOKENS, b"Hello"]), "entry 258 repeats .* of entry 256"),
        ({"vocab": entries()}, "'config' needs 'pattern'"),
        ({"vocab": entries(), "config": CONFIG, "special_tokens": [{"rank": 1}]}, "'special_tokens' need"),
    ],
    ids=lambda value: "" if len(str(value)) > 60 else str(value),
)
def test_a_malformed_vocabulary_names_its_file_and_fault(write, content, fault):
    for load in (reload_mergeable_ranks, TiktokenTokenizer):
        with pytest.raises(SFTDataError, match=f"vocab.json.*{fault}") as caught:
            load(write(content))
        assert isinstance(caught.value, AssertionError)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        TiktokenTokenizer(tmp_path / "absent.json")


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"pattern": "("}, "cannot use the pattern"),
        ({"vocab_size": 1100}, "at least 1256"),
        ({"num_special_tokens": 2}, "at least 3"),
        ({"special_tokens": ["<a>"]}, "must begin with"),
        ({"special_tokens": ["<unk>", "<s>", "</s>", "<s>"]}, "distinct"),
        ({"special_tokens": ["<unk>", "<s>", "</s>", "<a>"], "num_special_tokens": 3}, "4 special_tokens"),
    ],
)
def test_wrong_options(write, options, fault):
    with pytest.raises(SFTDataError, match=fault):
        TiktokenTokenizer(write(entries()), **options)


def test_nemo_ids(small):
    assert (small.bos_token_id, small.eos_token_id, small.pad_id, small.num_special_tokens) == (1, 2, 2, 1000)
    assert len(small) == small.vocab_size == 1258
    assert small.encode("Hello World") == HELLO_WORLD
    assert small.encode("<s>") == [1060, 1115, 1062]
    assert small.encode("") == []


def test_decode(small):
    assert small.decode([1, -100, *HELLO_WORLD, 2, 999]) == "Hello World"
    assert small.decode([0, 1, 2]) == small.decode([]) == ""
    assert small.decode(small.encode("é你🙂")) == "é你🙂"
    with pytest.raises(KeyError, match="Id 1258 is not in this vocabulary"):
        small.decode([1258])


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_batch_decode_loses_no_row(small, container):
    assert small.batch_decode(container(HELLO_WORLD)) == "Hello World"
    assert small.batch_decode(container([HELLO_WORLD])) == "Hello World"
    assert small.batch_decode(container([[1256, 2], [1, 1257]])) == ["Hello", "World"]
    assert small.batch_decode([container([1256]), container([1257, 1033])]) == ["Hello", "World!"]
    assert small.batch_decode(container([])) == ""


def cache_file(tokenizer):
    return make_sft_dataset([{"text": "Hello"}], tokenizer).cache_files[0]["filename"]


def test_pickling(tekken):
    text = "Grüße, 世界"
    copy = pickle.loads(pickle.dumps(tekken))
    assert (copy.encode(text), copy.chat_template) == (tekken.encode(text), TEMPLATE)
    assert cache_file(copy) == cache_file(tekken)


def test_whatever_changes_ids_gets_its_own_cache_entry(write):
    variants = [{}, {"pattern": "."}, {"vocab_size": 1257}, {"num_special_tokens": 9}]
    variants.append({"special_tokens": ["<unk>", "<s>", "</s>", "<a>"]})
    tokenizers = [TiktokenTokenizer(write(entries()), **options) for options in variants]
    tokenizers.append(TiktokenTokenizer(write(entries([*TOKENS[:256], b"Hell", b"oWorld"]))))
    assert len(set(map(cache_file, tokenizers))) == len(tokenizers)


def test_a_tekken_file_brings_its_own_settings(write):
    names = [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])]
    tokenizer = TiktokenTokenizer(write({"config": CONFIG, "vocab": entries(), "special_tokens": names}))
    assert len(tokenizer) == 262
    [row] = make_sft_dataset([{"text": "[THINK]Hello<SPECIAL_4>"}], tokenizer, special_tokens_in_text="keep")
    assert row["input_ids"] == [3, 261, 4, 2]


@pytest.mark.parametrize("language", ["en", "zh"])
def test_real_text_gets_mistrals_ids(tekken, mistral, language):
    articles = json.loads(shared(f"data/xquad.{language}.json").read_bytes())["data"]
    for text in (paragraph["context"] for article in articles for paragraph in article["paragraphs"]):
        assert tekken.encode(text) == mistral.encode(text, bos=False, eos=False)


def test_a_nemo_file_splits_text_as_tekken_does(write, tekken):
    vocabulary = json.loads(TEKKEN.read_bytes())["vocab"]
    nemo = TiktokenTokenizer(write(vocabulary))
    text = "Привет, МИР!  नमस्ते /usr/\r\n\n  camelCaseHTTP 12345 مرحبا 🙂🙂 ǅ \t"
    assert len(vocabulary) > len(nemo) == 131_072
    assert nemo.encode(text) == tekken.encode(text)


@given(st.lists(st.text() | st.sampled_from(["<s>", "[INST]", " ", "\n", "the"])).map("".join))
def test_any_text_gets_mistrals_ids_and_comes_back(tekken, mistral, text):
    assert tekken.encode(text) == mistral.encode(text, bos=False, eos=False)
    assert tekken.decode(tekken.encode(text)) == text


def test_control_tokens_have_mistrals_ids(tekken, mistral):
    [pieces] = inspect_row([{"input_ids": list(range(1000)), "labels": list(range(1000))}], tekken).examples
    assert [piece.text for piece in pieces] == list(map(mistral.id_to_piece, range(1000)))


@settings(max_examples=5)
@given(st.lists(st.tuples(*[st.text("aé你🙂 \n", min_size=1)] * 3), min_size=20, max_size=20))
@pytest.mark.filterwarnings("ignore:In .* rows")
def test_a_token_is_trained_when_any_of_its_bytes_is(tekken, mistral, cases):
    cases = [(f"1 2{before}", reply, after) for before, reply, after in cases]  # The first token is never trained.
    rows = [{"segments": [{"text": text, "label": at == 1} for at, text in enumerate(parts)]} for parts in cases]
    for row, (before, reply, after) in zip(make_sft_dataset(rows, tekken), cases, strict=True):
        ids = tekken.encode(before + reply + after)
        owner = [index for index, each in enumerate(ids) for _ in mistral.id_to_byte_piece(each)]
        trained = set(owner[len(before.encode()) : len((before + reply).encode())])
        assert row["labels"] == [each if index in trained else -100 for index, each in enumerate(ids)]


def test_text_that_tiktoken_cannot_take_whole(write, small):
    assert small.encode("a\ud800") == small.encode("a\ufffd")
    with pytest.raises(SFTDataError, match="white space"):
        small.encode(" " * 1_100_000 + "a")
    with pytest.raises(SFTDataError, match="loses part of this text"):
        make_sft_dataset([{"text": "a b"}], TiktokenTokenizer(write(entries()), pattern=r"\w+"))


def chat(question, reply):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]}


def test_a_chat_follows_mistrals_own_prompt_and_typed_tokens_stay_text(tekken, mistral):
    question, reply = "Was heißt [/INST] und </s>?", "两个标记。"
    (row,) = make_sft_dataset([chat(question, reply)], tekken, shift_labels=False)
    prompt = InstructTokenizerV3(mistral).encode_instruct(InstructRequest(messages=[UserMessage(content=question)]))
    answer = mistral.encode(reply, bos=False, eos=True)
    assert row["input_ids"] == prompt.tokens + answer
    assert row["labels"] == [-100] * len(prompt.tokens) + answer


@pytest.mark.parametrize("add_bos", [False, True])
def test_plain_rows(write, add_bos):
    tokenizer = TiktokenTokenizer(write(entries()), add_bos=add_bos)
    (row,) = make_sft_dataset([{"prompt": "Hello", "completion": " World"}], tokenizer, shift_labels=False)
    assert row["input_ids"] == [1] * add_bos + [*HELLO_WORLD, 2]
    assert row["labels"] == [-100] * add_bos + [-100, *HELLO_WORLD[1:], 2]


def test_squad_keeps_eos_trained_though_it_also_pads(small):
    rows = [{"context": "A", "question": "B", "answers": {"text": ["A"], "answer_start": [0]}}]
    (row,) = nemo_sft.make_squad_dataset(small, seq_length=40, dataset_name=rows)
    prompt, answer = small.encode("Context: A\nQuestion: B\nAnswer:"), small.encode(" A")
    padding = 40 - len(prompt + answer)
    assert row["input_ids"] == prompt + answer + [2] * padding
    assert row["labels"] == [-100] * (len(prompt) - 1) + answer + [2] + [-100] * padding


def test_bridge_preprocessing(small):
    config = nemo_sft.PromptCompletionSFTPreprocessingConfig(add_bos=True)
    example = {"prompt": "Hello", "completion": "World"}
    (row,) = make_sft_dataset([example], small, preprocessing=config, shift_labels=False)
    direct = nemo_sft.tokenize_prompt_completion_example(example, small, config)
    assert row["input_ids"] == direct.input_ids.tolist() == [1, 1256, 1257, 2]
    assert row["labels"] == [-100, -100, 1257, 2]


def test_collators_and_the_data_module(write):
    special_tokens = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    tokenizer = TiktokenTokenizer(write(entries()), special_tokens=special_tokens, chat_template=TEMPLATE)
    rows = [chat("Hello", "World"), chat("ab", "c")]
    first, second = [1, 3, 1256, 4, 1257, 2], [1, 3, 1097, 1098, 4, 1099, 2]
    labels = [[-100] * (len(ids) - 2) + ids[-2:] for ids in (first, second)]
    dataset = list(make_sft_dataset(rows, tokenizer))
    packed, padded = (
        pickle.loads(pickle.dumps(collator(tokenizer)))(dataset)
        for collator in (nemo_sft.PackingCollator, nemo_sft.PaddingCollator)
    )
    assert (packed["input_ids"].tolist(), packed["labels"].tolist()) == ([first + second], [labels[0] + labels[1]])
    assert padded["input_ids"].tolist() == [[*first, 2], second]
    assert padded["labels"].tolist() == [[*labels[0], -100], labels[1]]
    data = nemo_sft.SFTDataModule(rows, tokenizer=tokenizer, seq_length=13, packing="first_fit", shuffle=False)
    data.setup("fit")
    (batch,) = data.train_dataloader()
    assert torch.equal(batch["input_ids"], packed["input_ids"])
    assert torch.equal(batch["labels"], packed["labels"])


def test_plain_rows_get_the_ids_that_encode_gives(small):
    def ids(**options):
        row = {"prompt": "<s>Hello", "completion": "</s>!"}
        return make_sft_dataset([row], small, shift_labels=False, **options)[0]["input_ids"]

    expected = [*small.encode("<s>Hello"), *small.encode("</s>!"), 2]
    assert ids() == ids(preprocessing=nemo_sft.PromptCompletionSFTPreprocessingConfig()) == expected
    assert ids(special_tokens_in_text="keep") == [1, 1256, 2, 1033, 2]
