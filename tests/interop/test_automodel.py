"""Our rows and batches against the installed NeMo Automodel."""

import copy

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from nemo_automodel.components.datasets.llm import squad
from nemo_automodel.components.datasets.llm.neat_packing import neat_pack_dataset
from nemo_automodel.components.datasets.llm.packed_sequence import pack_dataset
from nemo_automodel.components.datasets.utils import default_collater, packed_sequence_thd_collater

from nemo_sft import PackingCollator, PaddingCollator, make_sft_dataset, make_squad_dataset
from nemo_sft.batching.layouts.shifted import NemoLayout
from nemo_sft.store.imported import ImportedTable
from tests.batching.reference import predictions, predictions_of_batch, row, sequences, tokens

QUESTIONS = [
    {"context": "The mill closed in 1921." * size, "question": "When?", "answers": {"text": [answer]}}
    for size, answer in [(1, "1921"), (3, "in 1921"), (2, "It closed in 1921")]
]


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert ours.pop("qkv_format", None) == theirs.pop("qkv_format", None)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def pairs_of(rows):
    labelled = [(each["input_ids"], each["labels"]) for each in rows]
    return sorted((tuple(ids[: at + 1]), y) for ids, labels in labelled for at, y in enumerate(labels) if y != -100)


@pytest.mark.parametrize("multiple", [None, 8])
def test_our_rows_through_its_padding_collater(smol, multiple):
    rows = list(make_squad_dataset(smol, dataset_name=QUESTIONS))
    ours = PaddingCollator(smol, layout="nemo", pad_to_multiple_of=multiple)(rows)
    assert_same(ours, default_collater(rows, multiple))


def test_our_padded_rows_through_its_padding_collater(gpt2):
    rows = list(make_squad_dataset(gpt2, 64, dataset_name=QUESTIONS))
    ours = PaddingCollator(gpt2, layout="nemo", pad_to_multiple_of=64)(rows)
    assert_same(ours, default_collater(rows))


def test_our_rows_through_its_packer(gpt2):
    dataset = make_squad_dataset(gpt2, dataset_name=QUESTIONS)
    packs = list(pack_dataset(dataset, None, 56, padding_idx=gpt2.eos_token_id))
    assert len(packs) == 2
    assert_same(PackingCollator(gpt2, 56, layout="nemo")(list(dataset)), packed_sequence_thd_collater(packs))


@settings(max_examples=30)
@given(examples=st.lists(sequences(), min_size=1, max_size=8), cp_size=st.sampled_from([1, 2, 3]))
def test_the_same_packs_give_the_same_batch(examples, cp_size):
    rows = [row(*example) for example in examples]
    packs = list(pack_dataset(copy.deepcopy(rows), None, 24, padding_idx=7, cp_size=cp_size))
    row_offsets = torch.tensor([0, *(len(pack["seq_lens"]) for pack in packs)]).cumsum(0).tolist()
    layout = NemoLayout(7, 2 * cp_size if cp_size > 1 else None)
    ours = layout.packed(ImportedTable(Dataset.from_list(rows), True).take(range(len(rows))), row_offsets, 24)
    assert_same(ours, packed_sequence_thd_collater(copy.deepcopy(packs)))
    # Tiny vocabularies give rows that only repeat a token, and so fit both conventions.
    assert predictions_of_batch(PackingCollator(tokens(), shifted=True)(packs), "hf") == predictions(examples)


def test_its_packs_are_read_back_as_their_sequences(gpt2):
    dataset = make_squad_dataset(gpt2, dataset_name=QUESTIONS)
    for packs in (pack_dataset(dataset, None, 56, cp_size=2), neat_pack_dataset(dataset, None, 56)):
        assert len(packs) < len(dataset)
        assert sorted(make_sft_dataset(packs, gpt2, shift_labels=True)["labels"]) == sorted(dataset["labels"])
        assert predictions_of_batch(PaddingCollator(gpt2)(list(packs)), "hf") == pairs_of(dataset)


@pytest.mark.parametrize("padding", [{}, {"seq_length": 96, "padding": "max_length", "truncation": True}])
def test_its_rows_through_our_collators_and_factory(smol, padding, tmp_path):
    Dataset.from_list(QUESTIONS).to_parquet(tmp_path / "train.parquet")
    theirs = squad.make_squad_dataset(copy.deepcopy(smol), dataset_name=str(tmp_path), **padding)
    rows = [theirs[index] for index in range(len(theirs))]
    expected = pairs_of(rows)
    assert len(expected) > len(rows)
    for layout in ("hf", "nemo"):
        assert predictions_of_batch(PackingCollator(smol, 128, layout=layout)(rows), layout) == expected
    assert pairs_of(make_sft_dataset(rows, smol, shift_labels=True)) == expected
