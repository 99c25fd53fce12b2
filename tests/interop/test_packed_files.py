"""Megatron-Bridge's packed files, and other rows that were tokenised elsewhere."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import NoSupervisionError, SFTDataError, make_sft_dataset, read_report, write_packed_parquet
from nemo_sft.core.options import Options
from nemo_sft.encoding.token_rows import read_examples
from nemo_sft.store import packed_files
from tests.batching.reference import predictions, row, sequences

PACK = {"input_ids": [1, 10, 20, 2, 1, 11, 21, 2], "loss_mask": [0, 1, 1, 0, 0, 1, 1, 0], "seq_start_id": [0, 4]}
ALIGNED_PACK = PACK | {"loss_mask": [0, 0, 1, 1, 0, 0, 1, 1]}
ROWS = {"input_ids": [[1, 10, 20, 2], [1, 11, 21, 2]], "labels": [[-100, -100, 20, 2], [-100, -100, 21, 2]]}


def columns(dataset):
    return dataset.select_columns(list(ROWS)).to_dict()


def predictions_read(rows, **options):
    shifted = options.get("mask_alignment") == "shifted"
    examples = [example for each in rows for example in read_examples(each, Options(**options), shifted=shifted)[0]]
    return predictions((ids.tolist(), trained.tolist()) for ids, trained, _ in examples)


@pytest.mark.parametrize(("pack", "options"), [(PACK, {}), (ALIGNED_PACK, {"mask_alignment": "aligned"})])
def test_writing_and_reading_a_pack(gpt2, tmp_path, pack, options):
    path = tmp_path / "new" / "packs.parquet"
    assert write_packed_parquet(Dataset.from_dict(ROWS), path, 6, **options) == 1
    table = pq.read_table(path)
    assert [field.type.value_type for field in table.schema] == [pa.int32(), pa.int8(), pa.int32()]
    swapped = pack | {"input_ids": pack["input_ids"][4:] + pack["input_ids"][:4]}
    assert table.to_pylist() in ([pack], [swapped])
    pq.write_table(pa.Table.from_pylist([pack]), path)
    assert columns(make_sft_dataset(path, gpt2, **options)) == ROWS


@settings(max_examples=40)
@given(st.lists(sequences(), min_size=1, max_size=12), st.booleans(), st.sampled_from(["shifted", "aligned"]))
def test_a_round_trip_teaches_the_same(tmp_path, monkeypatch, examples, shifted, alignment):
    monkeypatch.setattr(packed_files, "_ROW_GROUP_TOKENS", 30)
    examples = [*examples, ([5, 6, 7], [False, True, True])]  # Its labels fit only one convention.
    dataset = Dataset.from_list([row(*example, shifted, right=1) for example in examples])
    count = write_packed_parquet(dataset, tmp_path / "packs.parquet", 11, mask_alignment=alignment)
    packs = pq.read_table(tmp_path / "packs.parquet").to_pylist()
    assert len(packs) == count
    assert all(len(pack["input_ids"]) - len(pack["seq_start_id"]) <= 11 for pack in packs)
    assert predictions_read(packs, mask_alignment=alignment) == predictions(examples)


@settings(max_examples=40)
@given(
    st.lists(sequences(), min_size=1, max_size=12), st.sampled_from([2, 4, 6]), st.sampled_from(["shifted", "aligned"])
)
def test_aligned_packs_are_read_back_without_their_padding(tmp_path, monkeypatch, examples, multiple, alignment):
    monkeypatch.setattr(packed_files, "_ROW_GROUP_TOKENS", 30)
    examples = [*examples, ([5, 6, 7], [False, True, True])]
    dataset, path = Dataset.from_list([row(*example, False) for example in examples]), tmp_path / "packs.parquet"
    write_packed_parquet(dataset, path, 12, mask_alignment=alignment, pad_to_multiple_of=multiple)
    packs = pq.read_table(path).to_pylist()
    for pack in packs:
        cells = [end - start - 1 for start, end in pairwise([*pack["seq_start_id"], len(pack["input_ids"])])]
        assert sum(cells) <= 12
        assert not any(count % multiple for count in cells)
    options = Options(mask_alignment=alignment)
    read = [example for pack in packs for example in read_examples(pack, options, shifted=False)[0]]
    found = sorted((ids.tolist(), trained.tolist()[1:]) for ids, trained, _ in read)
    assert found == sorted((ids, trained[1:]) for ids, trained in examples)
    # As Bridge does, reading no seq_lens.
    assert predictions_read([pack | {"seq_lens": None} for pack in packs], mask_alignment=alignment) == predictions(
        examples
    )


@pytest.mark.parametrize(("with_tokenizer", "pad"), [(True, 50256), (False, 2)])
def test_alignment_pads_with_eos(gpt2, tmp_path, with_tokenizer, pad):
    path, tokenizer = tmp_path / "packs.parquet", gpt2 if with_tokenizer else None
    write_packed_parquet(Dataset.from_dict(ROWS).select([0]), path, 8, pad_to_multiple_of=4, tokenizer=tokenizer)
    pack = {"input_ids": [1, 10, 20, 2, pad], "loss_mask": [0, 1, 1, 0, 0], "seq_start_id": [0], "seq_lens": [4]}
    assert pq.read_table(path).to_pylist() == [pack]
    assert columns(make_sft_dataset(path, gpt2)) == {key: rows[:1] for key, rows in ROWS.items()}


@pytest.mark.parametrize("multiple", [0, 4])
def test_a_multiple_that_does_not_divide_the_pack_is_refused(tmp_path, multiple):
    with pytest.raises(SFTDataError, match="pad_to_multiple_of"):
        write_packed_parquet(Dataset.from_dict(ROWS), tmp_path / "packs.parquet", 6, pad_to_multiple_of=multiple)


@pytest.mark.parametrize("lengths", [[4], [5, 3], [4, 0]])
def test_lengths_that_contradict_the_starts_are_refused(gpt2, lengths):
    with pytest.raises(SFTDataError, match=r"row 0.*seq_lens"):
        make_sft_dataset([PACK | {"seq_lens": lengths}], gpt2)


def test_an_unused_last_slot_never_trains_the_next_sequence():
    assert predictions_read([PACK | {"loss_mask": [0, 1, 1, 1, 0, 1, 1, 1]}]) == predictions_read([PACK])


def test_a_row_longer_than_a_pack_leaves_no_file(tmp_path):
    with pytest.raises(SFTDataError, match="row 0: it takes 3 tokens"):
        write_packed_parquet(Dataset.from_dict(ROWS), tmp_path / "packs.parquet", 2)
    assert not list(tmp_path.iterdir())


def test_legacy_packs_need_an_opt_in(gpt2, tmp_path):
    np.save(tmp_path / "packs.npy", np.array([PACK], object))
    with pytest.raises(SFTDataError, match="allow_pickle"):
        make_sft_dataset(tmp_path / "packs.npy", gpt2)
    assert columns(make_sft_dataset(tmp_path / "packs.npy", gpt2, allow_pickle=True)) == ROWS


def test_a_sequence_with_no_target_cannot_hide_in_a_pack(gpt2):
    rows = [PACK, PACK | {"loss_mask": [0, 1, 1, 0, 0, 0, 0, 1]}]
    with pytest.raises(NoSupervisionError, match=r"row 1.*supervised token"):
        make_sft_dataset(rows, gpt2)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ({"input_ids": [1, 10, 20], "labels": [-100, 20, 2]}, {}),
        ({"input_ids": [1, 10, 20, 2], "labels": [-100, -100, 20, 2]}, {}),
        ({"input_ids": [0, 1, 10, 20, 2], "loss_mask": [0, 0, 0, 1, 1], "attention_mask": [0, 1, 1, 1, 1]}, {}),
        ({"input_ids": [1, 10, 20, 2], "loss_mask": [0, 1, 1, 0]}, {"mask_alignment": "shifted"}),
        ({"input_ids": [1, 10, 20], "labels": [10, 20, 2], "loss_mask": [0, 1, 1]}, {}),
        ({"input_ids": [1, 10, 20, 2], "completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 1]}, {}),
    ],
)
def test_tokenised_rows_in_any_form(gpt2, source, options):
    assert columns(make_sft_dataset([source], gpt2, **options)) == {key: rows[:1] for key, rows in ROWS.items()}


def test_labels_that_fit_both_conventions_are_token_aligned_unless_told_otherwise():
    both = {"input_ids": [5, 7], "labels": [-100, 7]}
    assert predictions_read([both]) == [((5,), 7)]
    assert predictions_read([both], mask_alignment="shifted") == [((5, 7), 7)]


def test_ids_alone_are_trained_only_on_request(gpt2):
    with pytest.raises(SFTDataError, match='loss_on="full"'):
        make_sft_dataset([{"input_ids": [5, 6, 7]}], gpt2)
    assert make_sft_dataset([{"input_ids": [5, 6, 7]}], gpt2, loss_on="full")[0]["labels"] == [-100, 6, 7]


def test_bad_tokenised_rows_are_counted_like_any_others(gpt2):
    rows = [PACK, {"input_ids": [5, 6], "labels": [9, 9]}, {"input_ids": [5, 6], "labels": [5, -100]}]
    report = read_report(make_sft_dataset(rows, gpt2, on_invalid="drop", on_unsupervised="drop"))
    assert (report.rows_read, report.rows_kept, report.rows_dropped, report.supervised_tokens) == (3, 1, 2, 4)


def test_trl_packs_are_separated_again(gpt2):
    from trl import pack_dataset

    rows = {"input_ids": [[1, 10, 20, 2], [1, 11, 21, 2]], "completion_mask": [[0, 0, 1, 1]] * 2}
    packs = pack_dataset(Dataset.from_dict(rows), 8)
    assert len(packs) == 1
    assert columns(make_sft_dataset(packs, gpt2)) == ROWS
