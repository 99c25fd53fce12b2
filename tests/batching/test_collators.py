import copy
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from datasets import concatenate_datasets, load_from_disk
from torch.utils.data import DataLoader

from nemo_sft import Mixture, NoSupervisionError, PackingCollator, PaddingCollator, SFTDataError, make_sft_dataset
from tests.batching.reference import predictions, predictions_of_batch, row, tokens
from tests.training import toy

PAD_KEY = "___PAD_TOKEN_IDS___"
FIRST, SECOND = ([1, 10, 11, 20, 2], [False, False, False, True, True]), ([1, 12, 21], [False, True, True])
BOTH = pytest.mark.parametrize("collator", [PackingCollator, PaddingCollator])


@BOTH
@pytest.mark.parametrize(
    "convert", [list, tuple, np.array, torch.tensor, lambda x: torch.tensor([x]), lambda x: np.array(x, np.int32)]
)
def test_any_container_is_read_and_left_as_it_was(collator, convert):
    lists = [row(*FIRST, left=2), row(*SECOND, right=3)]
    rows = [{key: convert(value) for key, value in each.items()} | {"text": "unused"} for each in lists]
    before = copy.deepcopy(rows)
    batch = collator(tokens())(rows)
    assert predictions_of_batch(batch, "hf") == predictions([FIRST, SECOND])
    batch["input_ids"].zero_()
    batch["labels"].zero_()
    assert repr(rows) == repr(before)


def test_the_rows_own_pad_id_is_honoured_with_or_without_an_attention_mask():
    rows = [row(*SECOND, right=2, pad=7) | {PAD_KEY: {"input_ids": 7, "labels": -100}}]
    collate = PackingCollator(tokens(), 5)
    assert collate(rows)["input_ids"].tolist() == [[1, 12, 21, 7, 7]]
    del rows[0]["attention_mask"]
    assert collate(rows)["cu_seq_lens_q"].tolist() == [0, 3, 5]
    assert PAD_KEY in rows[0]


@BOTH
def test_a_loss_mask_covers_labels_or_stands_for_them(collator):
    masked = row(FIRST[0], [True] * 5) | {"loss_mask": [0.0, 0.0, 1.0, 1.0]}
    unlabelled = {"input_ids": SECOND[0], "loss_mask": SECOND[1]}
    batch = collator(tokens())([masked, unlabelled, masked])
    assert predictions_of_batch(batch, "hf") == predictions([FIRST, SECOND, FIRST])


def test_labels_copied_from_padded_inputs_do_not_train_the_padding():
    rows = [{"input_ids": [5, 6, 2, 2, 2], "labels": [5, 6, 2, 2, 2], "attention_mask": [1, 1, 1, 0, 0]}]
    assert PackingCollator(tokens(pad=2), shifted=False)(rows)["labels"].tolist() == [[-100, 6, 2]]


def test_no_token_is_invented_where_a_shifted_row_does_not_record_its_last():
    batch = PackingCollator(tokens())([{"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, row(*SECOND)])
    assert batch["input_ids"].tolist() == [[5, 6, 7, 1, 12, 21]]
    assert batch["labels"].tolist() == [[-100, 6, 7, -100, 12, 21]]


@BOTH
@pytest.mark.parametrize(
    "boundaries",
    [
        {"seq_lengths": [3, 2]},
        {"seq_start_id": [0, 3]},
        {"seq_lens": [3, 2, -1000], "seq_lens_padded": [3, 2, -1000]},
        {"position_ids": [0, 1, 2, 0, 1]},
        {"attention_mask": [1, 1, 1, 2, 2]},
    ],
)
def test_a_row_that_is_a_pack_keeps_its_boundaries(collator, boundaries):
    pack = {"input_ids": [11, 12, 13, 21, 22], "labels": [11, 12, 13, 21, 22], **boundaries}
    batch = collator(tokens(), shifted=False)([pack])
    assert predictions_of_batch(batch, "hf") == [((11,), 12), ((11, 12), 13), ((21,), 22)]


def test_rows_keep_their_order_unless_another_saves_a_pack():
    def firsts(*lengths):
        rows = [row([number] * length, [True] * length, False) for number, length in enumerate(lengths, 1)]
        return [list(dict.fromkeys(ids)) for ids in PackingCollator(tokens(), 9)(rows)["input_ids"].tolist()]

    assert firsts(3, 4, 6, 2) == [[1, 2, 0], [3, 4, 0]]
    assert firsts(4, 4, 5, 5) == [[1, 3], [2, 4]]


@BOTH
@pytest.mark.parametrize(
    ("bad", "shifted"),
    [
        ({"input_ids": [5, 6], "labels": [-100, -100]}, True),
        ({"input_ids": [5, 6], "labels": [5, -100]}, False),
        ({"input_ids": [5, 6], "loss_mask": [1, 0]}, True),
        ({"input_ids": [0, 0], "labels": [-100, -100], "attention_mask": [0, 0]}, True),
        ({"input_ids": [], "labels": []}, True),
        ({"input_ids": [5, 6, 7, 8], "labels": [-100, 6, 7, -100], "seq_lengths": [2, 2]}, False),
    ],
)
def test_a_sequence_with_no_target_is_refused_although_its_neighbours_have_some(collator, bad, shifted):
    with pytest.raises(NoSupervisionError, match=r"row 1: .*supervised token"):
        collator(tokens(), shifted=shifted)([row(*FIRST, shifted), bad, row(*SECOND, shifted)])


@BOTH
@pytest.mark.parametrize("shifted", [True, False])
def test_the_other_convention_is_refused(collator, shifted):
    with pytest.raises(SFTDataError, match=f"row 1: its labels are .* Pass shifted={not shifted}"):
        collator(tokens(), shifted=shifted)([row(*FIRST, shifted), row(*SECOND, not shifted)])


@BOTH
@pytest.mark.parametrize("layout", ["hf", "nemo", "megatron", "maxtext"])
def test_each_row_is_read_in_its_own_convention(collator, layout):
    collate, examples = collator(tokens(), layout=layout), [FIRST, SECOND, SECOND]
    expected = collator(tokens(), layout=layout, shifted=True)([row(*each) for each in examples])
    for conventions in product([True, False], repeat=3):
        batch = collate([row(*each, shifted) for each, shifted in zip(examples, conventions, strict=True)])
        assert repr(batch) == repr(expected)
    assert predictions_of_batch(expected, layout) == predictions(examples)


# Token-aligned, the first has the same row as the second has shifted.
ONE_TOKEN, REPEATED = ([5, 6, 7], [False, False, True]), ([5, 6, 7, 7], [False, False, False, True])


@pytest.mark.filterwarnings("error")
def test_a_row_that_fits_both_conventions_is_aligned_unless_others_are_shifted():
    def taught(*rows, **arguments):
        return predictions_of_batch(PackingCollator(tokens(), **arguments)(rows), "hf")

    doubtful = row(*REPEATED)
    assert taught(doubtful) == predictions([ONE_TOKEN])
    assert taught(doubtful, row(*FIRST, False)) == predictions([ONE_TOKEN, FIRST])
    assert taught(doubtful, shifted=True) == predictions([REPEATED])
    with pytest.warns(UserWarning, match="fit both conventions"):
        assert taught(doubtful, row(*FIRST)) == predictions([REPEATED, FIRST])
    with pytest.raises(SFTDataError, match=r"row 0: .*both as shifted and as token-aligned"):
        taught(doubtful, row(*FIRST), row(*SECOND, False))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_prepared_dataset_says_how_its_doubtful_rows_are_read(tmp_path):
    def saved(name, dataset):
        dataset.save_to_disk(tmp_path / name)
        return load_from_disk(tmp_path / name)

    def prepared(*examples, **options):
        return make_sft_dataset([row(*each, False) for each in examples], toy.tokenizer(), **options)

    routes = (
        lambda rows: DataLoader(rows, 9, collate_fn=PackingCollator(tokens())),
        lambda rows: toy.data(rows).train_dataloader(),
    )
    aligned, shifted = saved("aligned", prepared(ONE_TOKEN)), saved("shifted", prepared(REPEATED, shift_labels=True))
    assert aligned.to_list() == shifted.to_list()
    joined = saved("joined", concatenate_datasets([prepared(FIRST, shift_labels=True), aligned]))
    for route in routes:
        assert [predictions_of_batch(batch, "hf") for batch in route(aligned)] == [predictions([ONE_TOKEN])]
        assert [predictions_of_batch(batch, "hf") for batch in route(shifted)] == [predictions([REPEATED])]
        with pytest.raises(SFTDataError, match=r'row 1: .*mask_alignment="aligned"'):
            list(route(joined))
    for source in (
        Mixture({"one": aligned, "other": shifted}),
        concatenate_datasets([prepared(ONE_TOKEN), prepared(REPEATED, shift_labels=True)]),
    ):
        assert [predictions_of_batch(batch, "hf") for batch in routes[1](source)] == [
            predictions([ONE_TOKEN, REPEATED])
        ]
    mended = make_sft_dataset(joined, toy.tokenizer(), mask_alignment="aligned")
    assert mended.to_list() == prepared(FIRST, ONE_TOKEN).to_list()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"text": "raw"}, "no input_ids"),
        ({"input_ids": [5, 6]}, "neither labels nor a loss_mask"),
        ({"input_ids": [5, 6], "labels": [6]}, "2 input_ids but 1 values in labels"),
        ({"input_ids": [5, 6, 7], "labels": [9, 9, 9]}, "neither shifted"),
        ({"input_ids": [5, 6], "labels": [6, -1]}, "neither shifted"),
        ({"input_ids": [5, -6], "labels": [-100, 7]}, "no token id"),
        ({"input_ids": [5, 2**40], "labels": [-100, 7]}, "whole numbers"),
        ({"input_ids": [5, None], "labels": [6, 7]}, "flat list of integers"),
        ({"input_ids": [[5], [6, 7]], "labels": [6, 7]}, "flat list of integers"),
        ({"input_ids": "5 6", "labels": [6, 7]}, "flat list of integers"),
        ({"input_ids": [5, 6], "loss_mask": [0, -0.5]}, "-0.5"),
        ({"input_ids": [5, 6], "completion_mask": [0, 2]}, "only 0 and 1"),
        ({"input_ids": [5, 0, 6], "labels": [-100, -100, 7], "attention_mask": [1, 0, 1]}, "zeros between"),
        ({"input_ids": [5, 6], "labels": [6, 7], "attention_mask": [1, 0]}, "marks padding"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, 8], "seq_lengths": [1, 1]}, "do not add up"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, 8], "seq_lens": [2, 2]}, "do not add up"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, 8], "seq_start_id": [1]}, "start at 0"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, 8], "cu_seqlens": [0, 2, 3]}, "marked only by cu_seqlens"),
    ],
)
def test_a_malformed_row_is_named(bad, cause):
    with pytest.raises(SFTDataError, match=f"row 1: .*{cause}"):
        PackingCollator(tokens())([row(*FIRST), bad])


@pytest.mark.parametrize(("layout", "needed"), [("hf", 5), ("nemo", 4), ("megatron", 5), ("maxtext", 5)])
def test_a_row_longer_than_a_pack_is_refused_but_its_padding_does_not_count(layout, needed):
    rows = [row(*SECOND), row(*FIRST, right=9)]
    assert predictions_of_batch(PackingCollator(tokens(), needed, layout=layout)(rows), layout) == predictions(
        [FIRST, SECOND]
    )
    with pytest.raises(SFTDataError, match=f"row 1: it takes {needed} tokens.*seq_length={needed - 1}"):
        PackingCollator(tokens(), needed - 1, layout=layout)(rows)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"seq_length": 0}, "seq_length must be a positive"),
        ({"layout": "jax"}, "layout must be one of"),
        ({"pad_to_multiple_of": -8}, "pad_to_multiple_of must be a positive"),
        ({"seq_length": 50, "pad_to_multiple_of": 8}, "must be a multiple"),
        ({"shifted": "no"}, "True or False"),
        ({"tokenizer": object()}, "Expected a tokenizer"),
    ],
)
def test_wrong_arguments(arguments, cause):
    with pytest.raises(SFTDataError, match=cause):
        PackingCollator(**{"tokenizer": tokens(), **arguments})


@pytest.mark.parametrize("rows", [[], row(*FIRST), [[1, 2, 3]]])
def test_a_batch_must_be_a_list_of_rows(rows):
    with pytest.raises(SFTDataError, match="non-empty list of rows"):
        PaddingCollator(tokens())(rows)


def collate_with_each(collators, rows):
    return [collate(rows) for collate in collators]


def test_spawned_workers_give_the_same_batches(gpt2):
    rows = [row(*FIRST), row(*SECOND)] * 2
    collate = partial(collate_with_each, [PackingCollator(gpt2), PaddingCollator(gpt2)])
    batches = list(DataLoader(rows, batch_size=2, collate_fn=collate, num_workers=1, multiprocessing_context="spawn"))
    assert repr(batches) == repr([collate(rows[:2])] * 2)
