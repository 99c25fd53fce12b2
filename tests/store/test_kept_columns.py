"""`keep_columns`: each prepared row carries the values of the source row that gave it."""

import json
from uuid import UUID

import pytest

from nemo_sft import PackingCollator, SFTDataError, make_sft_dataset, make_squad_dataset, samples
from tests.training import toy

COLUMNS = ["input_ids", "labels", "attention_mask", "___PAD_TOKEN_IDS___"]


def with_values(values):
    return [row | {"id": value} for row, value in zip(toy.rows(len(values)), values, strict=True)]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.filterwarnings("ignore:.*dropped")
def test_values_follow_rows_that_are_dropped_or_give_several_examples(streaming):
    pack = {"input_ids": [101, 5, 102, 6], "labels": [-100, 5, -100, 6], "seq_lengths": [2, 2], "ID": "pack"}
    rows = [{"odd": 1, "id": "dropped"}, *with_values(["first"]), pack | {"tags": {"a": [1]}}]
    options = {"keep_columns": ["id", "tags"], "on_invalid": "drop", "streaming": streaming}
    prepared = list(make_sft_dataset(rows, toy.tokenizer(), 32, pad=True, **options))
    assert list(prepared[0]) == [*COLUMNS, "id", "tags"]
    expected = [(100, "first", None), (101, "pack", {"a": [1]}), (102, "pack", {"a": [1]})]
    assert [(row["input_ids"][0], row["id"], row["tags"]) for row in prepared] == expected
    assert toy.numbers(PackingCollator(toy.tokenizer())(prepared)) == [0, 1, 2]


def test_squad_ids_and_the_rows_without_them(smol):
    paragraphs = [each for article in json.loads(samples.SQUAD.read_text())["data"] for each in article["paragraphs"]]
    kept = make_squad_dataset(smol, dataset_name=samples.SQUAD, keep_columns="id")
    assert kept["id"][:] == [question["id"] for paragraph in paragraphs for question in paragraph["qas"]]
    assert kept.remove_columns("id").to_dict() == make_squad_dataset(smol, dataset_name=samples.SQUAD).to_dict()


def test_a_uuid_is_kept_as_text_and_a_stream_warns_of_a_column_that_it_lacks():
    rows = with_values([UUID(int=5)])
    assert make_sft_dataset(rows, toy.tokenizer(), keep_columns=["id"])[0]["id"] == str(UUID(int=5))
    with pytest.warns(UserWarning, match="names 'idd'"):
        list(make_sft_dataset(rows, toy.tokenizer(), keep_columns=["idd"], streaming=True))


def test_shards_agree_on_one_type(tmp_path):
    values = [None, None, 1, 2, 2.5]
    files = toy.write_files(tmp_path, with_values(values), [2, 2, 1])
    assert make_sft_dataset(files, toy.tokenizer(), keep_columns=["id"])["id"][:] == values


@pytest.mark.parametrize(
    ("values", "names", "message"),
    [
        ([1, "b", 3, 4], ["id"], r"00\.jsonl, row 1, line 2: keep_columns cannot store its 'id', str 'b'"),
        ([1, 2, "c", "d"], ["id"], r"01\.jsonl, row 0, line 1 on, a column of keep_columns has another type"),
        ([2**63, 2, 3, 4], ["id"], "row 0, line 1: .* as an Arrow value"),
        ([1, 2, 3, 4], ["idd"], "names 'idd', but no row"),
        ([1, 2, 3, 4], ["labels"], "cannot carry 'labels'"),
        ([1, 2, 3, 4], [1], "list of column names"),
    ],
)
def test_what_cannot_be_kept_is_refused(tmp_path, values, names, message):
    with pytest.raises(SFTDataError, match=message):
        make_sft_dataset(toy.write_files(tmp_path, with_values(values), [2, 2]), toy.tokenizer(), keep_columns=names)
