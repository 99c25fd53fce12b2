"""A dataset's label convention is settled once, and alike on every way in."""

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import SFTDataModule, make_sft_dataset, read_report
from tests.training import toy

# Its one target repeats the token before it, so it would pass as token-aligned too.
DOUBTFUL = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}
SHIFTED = {"input_ids": [5, 6, 7], "labels": [-100, 7, 8]}


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(3, 4), min_size=3, max_size=4), max_size=6), st.booleans(), st.data())
def test_the_factory_and_the_trainers_read_the_same_examples(sequences, shifted, data):
    examples = [(ids, data.draw(st.integers(1, len(ids) - 1))) for ids in sequences]
    examples.insert(data.draw(st.integers(0, len(examples))), ([5, 6, 7], 1))
    aligned = [{"input_ids": ids, "labels": [-100] * start + ids[start:]} for ids, start in examples]
    rows = [{"input_ids": each["input_ids"][:-1], "labels": each["labels"][1:]} for each in aligned]
    rows = rows if shifted else aligned
    prepared = make_sft_dataset(rows, toy.tokenizer(), shift_labels=False)
    assert prepared.select_columns(["input_ids", "labels"]).to_list() == aligned
    module = SFTDataModule(
        Dataset.from_list(rows), tokenizer=toy.tokenizer(), seq_length=8, packing=False, shuffle=False, batch_size=1
    )
    assert [batch["input_ids"][0].tolist() for batch in module.train_dataloader()] == [ids for ids, _ in examples]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.filterwarnings("ignore:.*both conventions")
def test_a_row_follows_neighbours_in_other_files(tmp_path, streaming):
    files = toy.write_files(tmp_path, [DOUBTFUL, DOUBTFUL, SHIFTED, DOUBTFUL], [2, 1, 1])
    prepared = make_sft_dataset(files, toy.tokenizer(), shift_labels=False, streaming=streaming)
    assert [row["input_ids"] for row in prepared] == [[5, 6, 7, 7], [5, 6, 7, 7], [5, 6, 7, 8], [5, 6, 7, 7]]
    assert streaming or read_report(prepared).notes == {"ambiguous_labels": 3}


def test_with_no_telling_row_they_are_aligned_unless_stated():
    def read(**options):
        return make_sft_dataset([DOUBTFUL], toy.tokenizer(), shift_labels=False, **options)[0]["input_ids"]

    assert (read(), read(mask_alignment="shifted")) == ([5, 6, 7], [5, 6, 7, 7])
