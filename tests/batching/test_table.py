import pickle

import numpy as np
import pytest
from datasets import Dataset, Features, Sequence, Value, concatenate_datasets, load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import NoSupervisionError, SFTDataError
from nemo_sft.store.imported import ImportedTable
from tests.batching.reference import row, sequences

GOOD = row([1, 10, 11, 20, 2], [False, False, False, True, True])


def contents(examples):
    return [(example.ids.tolist(), example.trained.tolist()) for example in examples]


def long_rows(count=600):
    """Enough tokens for several pieces."""
    rng = np.random.default_rng(0)
    return [rng.integers(0, 50_000, length).tolist() for length in rng.integers(500, 1500, count)]


@settings(max_examples=80)
@given(
    padded=st.lists(st.tuples(sequences(), st.integers(0, 2), st.integers(0, 2)), min_size=2, max_size=8),
    shifted=st.booleans(),
    data=st.data(),
)
def test_the_table_holds_what_the_dataset_shows(padded, shifted, data):
    rows = [row(*example, shifted, left, right) for example, left, right in padded]
    dataset = concatenate_datasets([Dataset.from_list(rows[:1]), Dataset.from_list(rows[1:])])
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=10))
    table = ImportedTable(dataset.select(chosen), shifted)
    expected = [
        ([*ids[:-1], -1] if shifted and not trained[-1] else ids, [False, *trained[1:]])
        for (ids, trained), _, _ in map(padded.__getitem__, chosen)
    ]
    assert contents(table.take(np.arange(len(chosen))[::-1])) == expected[::-1]
    assert table.lengths.tolist() == [len(ids) for ids, _ in expected]
    assert table.known_lengths.tolist() == [len(ids) - ids.count(-1) for ids, _ in expected]
    assert table.target_counts.tolist() == [sum(trained) for _, trained in expected]


def test_a_large_memory_mapped_dataset_is_read_in_pieces_and_pickles_small(tmp_path):
    sequences = long_rows()
    Dataset.from_list([row(ids, [True] * len(ids)) for ids in sequences]).save_to_disk(tmp_path / "rows")
    dataset = load_from_disk(tmp_path / "rows").select(range(5, 600)).shuffle(seed=0, keep_in_memory=True)
    table = ImportedTable(dataset)
    expected = [[*each["input_ids"], each["labels"][-1]] for each in dataset.select(range(0, 595, 17))]
    assert [example.ids.tolist() for example in table.take(range(0, 595, 17))] == expected
    pickled = pickle.dumps(table)
    assert len(pickled) < 50_000
    assert [example.ids.tolist() for example in pickle.loads(pickled).take(range(0, 595, 17))] == expected


@pytest.mark.parametrize("shifted", [True, False])
def test_the_convention_is_detected_even_from_one_token_answers(shifted):
    table = ImportedTable(Dataset.from_list([row([5, 6, 7], [False, False, True], shifted)]))
    assert (table.shifted, contents(table.take([0]))) == (shifted, [([5, 6, 7], [False, False, True])])


@pytest.mark.parametrize("shifted", [True, False])
@pytest.mark.parametrize("types", [("int32", "int64"), ("int64", "int32"), ("int8", "int16")])
def test_columns_may_have_any_integer_types(types, shifted):
    example = ([5, 6, 300 if shifted else 7], [False, True, True])
    features = Features({key: Sequence(Value(kind)) for key, kind in zip(("input_ids", "labels"), types, strict=True)})
    stored = {key: [row(*example, shifted)[key]] for key in features}
    assert contents(ImportedTable(Dataset.from_dict(stored, features)).take([0, 0])) == [example] * 2


def test_the_fingerprint_follows_the_examples_not_their_storage():
    examples = [([1, 2, 3, 4], [False, True, True, True]), ([5, 6, 7], [False, False, True])]

    def fingerprint(examples, **storage):
        return ImportedTable(Dataset.from_list([row(*example, **storage) for example in examples])).fingerprint

    assert fingerprint(examples) == fingerprint(examples, shifted=False, left=2)
    other_id, other_mask = ([9, 6, 7], examples[1][1]), (examples[1][0], [False, True, True])
    variants = [examples, examples[::-1], [examples[0], other_id], [examples[0], other_mask]]
    assert len({fingerprint(variant) for variant in variants}) == 4


@pytest.mark.parametrize(
    ("bad", "error", "cause"),
    [
        ({"labels": [-100] * 4}, NoSupervisionError, "supervised token"),
        ({"input_ids": [], "labels": [], "attention_mask": []}, NoSupervisionError, "supervised token"),
        ({"labels": [-100] * 4, "attention_mask": [0] * 4}, NoSupervisionError, "supervised token"),
        ({"labels": [-100, 10, 12, 20]}, SFTDataError, "neither shifted"),
        ({"labels": [-100, 20, 2]}, SFTDataError, "equally long"),
        ({"labels": None}, SFTDataError, "no nulls"),
        ({"input_ids": [1, None, 11, 20]}, SFTDataError, "no nulls"),
        ({"input_ids": [2**32 + 1, 10, 11, 20]}, SFTDataError, "lists of ids"),
        ({"attention_mask": [1, 0, 1, 1]}, SFTDataError, "zeros between"),
        ({"attention_mask": [1, 1, 1, 0]}, SFTDataError, "marks padding"),
        ({"attention_mask": [1, 1, 2, 2]}, SFTDataError, "several sequences"),
    ],
)
def test_a_bad_row_is_named_by_its_place_in_the_selection_and_harmless_outside_it(bad, error, cause):
    dataset = Dataset.from_list([GOOD, GOOD, GOOD | bad, GOOD])
    with pytest.raises(error, match=f"val, row 1: .*{cause}"):
        ImportedTable(dataset.select([3, 2, 0]), name="val")
    assert contents(ImportedTable(dataset.select([3, 0])).take([0]))[0][0] == [1, 10, 11, 20, 2]


@pytest.mark.parametrize("extra", [{"seq_lengths": [2, 2]}, {"position_ids": [0, 1, 0, 1]}, {"loss_mask": [0] * 4}])
def test_columns_that_change_a_row_are_never_ignored(extra):
    with pytest.raises(SFTDataError, match="make_sft_dataset"):
        ImportedTable(Dataset.from_list([GOOD | extra]))


def test_a_transform_is_never_bypassed():
    dataset = Dataset.from_list([GOOD])
    assert ImportedTable.accepts(dataset.with_format("torch"))
    assert not ImportedTable.accepts(dataset.with_transform(dict))


def test_an_empty_dataset_is_refused():
    with pytest.raises(SFTDataError, match="empty"):
        ImportedTable(Dataset.from_list([GOOD]).select([]))
