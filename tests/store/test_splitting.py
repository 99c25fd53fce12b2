"""`train_test_split` keeps the examples of one source row on one side."""

import pickle
import re
from collections import Counter

import numpy as np
import pytest
from datasets import Dataset

from nemo_sft import SFTDataError, make_sft_dataset
from tests import resources
from tests.training import toy

ROWS = 40


def chat(number):
    messages = []
    for turn in range(1 + number % 4):
        messages.append({"role": "user", "content": f"Chat {number}, turn {turn}"})
        messages.append({"role": "assistant", "content": "Yes.", "reasoning_content": "Let me see."})
    return {"messages": messages}


@pytest.fixture(scope="module")
def prepared():
    chats = list(map(chat, range(ROWS)))
    return make_sft_dataset(chats, resources.tokenizer("qwen3"), history="split")


def chats_in(dataset):
    """How many examples it has of each."""
    texts = resources.tokenizer("qwen3").batch_decode([row["input_ids"] for row in dataset.with_format(None)])
    return Counter(int(re.search(r"Chat (\d+)", text)[1]) for text in texts)


DERIVED = {
    "as it is": lambda rows: rows,
    "shuffled": lambda rows: rows.shuffle(0),
    "sliced": lambda rows: rows.skip(7).take(80),
    "chosen": lambda rows: rows.shuffle(1).select(range(5, 90)).select(iter(range(0, 85, 2))),
    "filtered": lambda rows: rows.shuffle(2).filter(lambda _, index: index % 5, with_indices=True),
    "mapped": lambda rows: rows.shuffle(3).map(lambda row: {"n": len(row["labels"])}).sort("n").skip(3),
    "mapped to itself": lambda rows: rows.shuffle(4).map(lambda _: None),
    "mapped by workers": lambda rows: rows.shuffle(5).map(lambda _: {"n": 1}, num_proc=2),
    "with a column": lambda rows: rows.shuffle(6).add_column("n", list(range(100))).with_format("torch"),
    "pickled": lambda rows: pickle.loads(pickle.dumps(rows.shard(2, 1, contiguous=False))),
    "split before": lambda rows: rows.train_test_split(0.2, seed=1)["train"],
    "prepared again": lambda rows: make_sft_dataset(rows.shuffle(7), resources.tokenizer("qwen3"), split="train[9:]"),
}


@pytest.mark.parametrize("derived", DERIVED)
def test_a_rows_examples_stay_on_one_side(prepared, derived):
    dataset = DERIVED[derived](prepared)
    whole = chats_in(dataset)
    assert max(whole.values()) > 1
    for shuffle in (True, False):
        for size, wanted in ((0.25, -(-len(dataset) // 4)), (9, 9), (1, 1)):
            train, test = map(chats_in, dataset.train_test_split(size, shuffle=shuffle, seed=3).values())
            assert not train.keys() & test.keys()
            assert train + test == whole
            assert wanted <= test.total() < wanted + 4


def test_order_seed_and_both_sizes(prepared):
    train, test = prepared.train_test_split(0.1, shuffle=False).values()
    assert train.to_list() + test.to_list() == prepared.to_list()
    first, again, other = (prepared.train_test_split(0.3, seed=seed)["test"].to_list() for seed in (0, 0, 1))
    assert first == again != other
    for shuffle in (True, False):
        train, test = map(chats_in, prepared.train_test_split(20, 30, shuffle, seed=0).values())
        assert all(count == 1 + number % 4 for number, count in (train + test).items())
        assert not train.keys() & test.keys()
        assert abs(train.total() - 30) < 4
        assert abs(test.total() - 20) < 4
    assert len(chats_in(prepared.train_test_split(99, seed=0)["train"])) == 1


def test_strata_are_kept(prepared):
    kinds = [str(number % 2) for number, count in chats_in(prepared).items() for _ in range(count)]
    dataset = prepared.add_column("kind", kinds).class_encode_column("kind")
    train, test = map(chats_in, dataset.train_test_split(0.5, stratify_by_column="kind", seed=0).values())
    assert not train.keys() & test.keys()
    assert abs(sum(number % 2 for number in test) - len(test) / 2) <= 2


def test_where_the_rows_cannot_be_kept_apart_it_stops(prepared):
    fewer = prepared.map(lambda rows: {name: values[1:] for name, values in rows.items()}, batched=True)
    with pytest.raises(SFTDataError, match="before the map"):
        fewer.train_test_split(0.2)
    with pytest.raises(SFTDataError, match="of one source row"):
        prepared.select([1, 2]).train_test_split(1)


@pytest.mark.parametrize("arguments", [{"seed": 5}, {"test_size": 7, "shuffle": False}, {"train_size": 0.6}])
def test_with_one_example_a_row_the_split_is_that_of_datasets(arguments):
    dataset, splits = make_sft_dataset(toy.rows(30), toy.tokenizer()), []
    for each in (dataset, Dataset.from_list(dataset.to_list())):
        np.random.seed(0)
        splits.append({name: side.to_list() for name, side in each.train_test_split(**arguments).items()})
    assert splits[0] == splits[1]
