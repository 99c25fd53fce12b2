"""A stream with a `transform`, in a trainer's loader."""

import itertools

import pytest

from nemo_sft import SFTDataError
from tests.training import toy


@pytest.fixture
def loader_for(tmp_path):
    files = toy.write_files(tmp_path, [{"id": number} for number in range(16)], [4] * 4)

    def make(transform, **arguments):
        settings = {"streaming": True, "buffer_size": 8, "packing": False, "batch_size": 2}
        return toy.data(files, transform=transform, **settings, **arguments).train_dataloader()

    return make


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def test_workers_encode_what_the_caller_transformed(loader_for):
    calls = itertools.count(toy.FIRST_NUMBER)
    loader = loader_for(lambda row: {"text": f"w{next(calls)} w9"}, num_workers=2)
    assert sorted(toy.flat(map(toy.numbers, loader))) == list(range(16))
    assert next(calls) == toy.FIRST_NUMBER + 16


def test_a_resume_goes_by_the_rows_and_not_by_the_code(loader_for):
    loader = loader_for(lambda row: {"text": f"w{row['id'] + 5} w9"})
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), ids(batches)

    rewritten = loader_for(lambda row: dict(text="w%d w9" % (5 + row["id"])))  # noqa: C408, UP031
    rewritten.load_state_dict(state)
    assert ids(rewritten) == rest

    of_the_same_lengths = loader_for(lambda row: {"text": f"w{row['id'] + 5} w8"})
    of_the_same_lengths.load_state_dict(state)
    with pytest.raises(SFTDataError, match="now give other tokens"):
        ids(of_the_same_lengths)
