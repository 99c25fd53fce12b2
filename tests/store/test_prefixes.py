"""The sorted order of examples: exact, the same however they are stored, and kept in the cache."""

from itertools import pairwise

import numpy as np
import pytest
from datasets import Dataset, concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import make_sft_dataset
from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.examples import Example, Examples
from nemo_sft.store import prefixes
from nemo_sft.store.dataset_view import table_of
from nemo_sft.store.imported import ImportedTable
from nemo_sft.store.stored import StoredTable
from tests.training import toy


def assert_sorted(order, paths):
    """Neighbours' counts are exact, and add up to every prefix being counted once."""
    ordered = [tuple(paths[number]) for number in order.examples]
    assert sorted(order.examples) == list(range(len(paths)))
    assert order.shared.tolist() == [
        0,
        *(max(n for n in range(len(a) + 1) if a[:n] == b[:n]) for a, b in pairwise(ordered)),
    ]
    distinct = {path[:end] for path in ordered for end in range(1, len(path) + 1)}
    assert sum(map(len, ordered)) - order.shared.sum() == len(distinct)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from([0, 1, 256, 65_537]), min_size=2, max_size=7), min_size=1, max_size=40))
def test_the_order_does_not_depend_on_how_much_is_in_memory(sequences):
    examples = Examples.join([Example(np.array(ids), np.ones(len(ids), bool)) for ids in sequences])
    whole = prefixes.sort_by_prefix(examples, examples.lengths - 1)
    assert_sorted(whole, [ids[:-1] for ids in sequences])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefixes, "_TOKENS_SORTED_TOGETHER", 5)
        patch.setattr(prefixes, "_EXAMPLES_SORTED_TOGETHER", 1)
        assert np.array_equal(prefixes.sort_by_prefix(examples, examples.lengths - 1), whole)


@pytest.mark.parametrize("shared", [31, 32, 33, 96, 3000])
def test_long_shared_starts(shared):
    sequences = [[1] * shared + [2], [1] * shared + [3, 3], [1] * shared, [1] * shared, [1, 1], [4, 4]]
    found = prefixes.shared_lengths(np.concatenate(sequences), offsets_of(list(map(len, sequences))))
    assert found.tolist() == [0, shared, shared, shared, 2, 0]


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    monkeypatch.setattr(prefixes, "_TOKENS_WORTH_CACHING", 0)
    rows = [{"input_ids": [5 + n % 3] * 4 + [9 + n % 5, 100 + n, 7]} for n in range(30)]
    files = toy.write_files(tmp_path / "files", rows, [11, 2, 17])
    return make_sft_dataset(files, toy.tokenizer(), loss_on="full", shift_labels=False, cache_dir=tmp_path / "cache")


def order_of(dataset):
    table = table_of(dataset)
    return prefixes.prefix_order(table, table.lengths - 1)


def test_shards_subsets_and_imported_rows_agree(prepared):
    halves = prepared.train_test_split(0.5, seed=0)
    for dataset in (prepared, prepared.shuffle(seed=1), halves["test"], concatenate_datasets([prepared, prepared])):
        imported = Dataset.from_list(dataset.to_list())
        assert isinstance(table_of(imported), ImportedTable)
        assert isinstance(table_of(dataset).holders()[0], StoredTable)
        assert_sorted(order_of(dataset), [row["input_ids"][:-1] for row in dataset])
        assert np.array_equal(order_of(dataset), order_of(imported))


def test_tokens_are_read_once_unless_the_stored_order_is_damaged(prepared, tmp_path, monkeypatch):
    assert not list(tmp_path.glob("cache/**/prefixes-*"))
    expected = np.array(order_of(prepared))
    with monkeypatch.context() as patch:
        patch.delattr(StoredTable, "take")
        assert np.array_equal(order_of(prepared), expected)
    (stored,) = (path for path in tmp_path.glob("cache/**/prefixes-*") if not path.suffix)
    stored.write_bytes(stored.read_bytes()[::-1])
    assert np.array_equal(order_of(prepared), expected)
