from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import PackingCollator, PaddingCollator, SFTDataError, SFTDataModule
from nemo_sft.batching import layouts
from nemo_sft.batching.layouts import count_targets, layout_named, require_hf_layout
from nemo_sft.core.examples import Example, Examples
from tests.batching.reference import LAYOUTS, predictions, predictions_of_batch, row, sequences, tokens

# Tiny vocabularies give rows that only repeat a token.
pytestmark = pytest.mark.filterwarnings("ignore:Every label in this batch")


def plain(batch):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


def dtypes(batch):
    return {key: value.dtype if torch.is_tensor(value) else type(value) for key, value in batch.items()}


def fully_trained(*sequences, shifted=True):
    return [row(ids, [True] * len(ids), shifted) for ids in sequences]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=60)
@given(
    examples=st.lists(sequences(), min_size=1, max_size=7),
    shifted=st.booleans(),
    width=st.sampled_from([None, 12, 24, "padded"]),
    multiple=st.sampled_from([None, 1, 4]),
    pads=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    pad=st.sampled_from([0, 2]),
)
def test_every_layout_teaches_exactly_the_same_pairs(layout, examples, shifted, width, multiple, pads, pad):
    settings = {"layout": layout, "shifted": shifted, "pad_to_multiple_of": multiple}
    tokenizer = tokens(pad)
    collate = (
        PaddingCollator(tokenizer, **settings) if width == "padded" else PackingCollator(tokenizer, width, **settings)
    )
    batch = collate([row(*example, shifted, *pads, pad) for example in examples])
    assert predictions_of_batch(batch, layout) == predictions(examples)
    assert count_targets(dict(batch)) == len(predictions(examples))
    ids = batch["inputs" if layout == "maxtext" else "input_ids"]
    assert ids.min() >= 0
    assert ids.shape[1] % (multiple or 1) == 0
    assert {None: ids.shape[0] == 1, "padded": ids.shape[0] == len(examples)}.get(width, ids.shape[1] == width)
    assert all(value.is_contiguous() for value in batch.values() if torch.is_tensor(value))


@pytest.mark.parametrize("shifted", [True, False])
def test_hf_pack(shifted):
    batch = PackingCollator(tokens(), shifted=shifted)(fully_trained([11, 12, 13], [21, 22], shifted=shifted))
    assert plain(batch) == {
        "input_ids": [[11, 12, 13, 21, 22]],
        "labels": [[-100, 12, 13, -100, 22]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "cu_seq_lens_q": [0, 3, 5],
        "cu_seq_lens_k": [0, 3, 5],
        "max_length_q": 3,
        "max_length_k": 3,
        "seq_idx": [[0, 0, 0, 1, 1]],
        "use_cache": False,
    }
    assert list(dtypes(batch).values()) == [*[torch.int64] * 3, torch.int32, torch.int32, int, int, torch.int32, bool]


def test_hf_boundaries_span_the_flattened_batch_and_padding_is_its_own_segment():
    batch = plain(PackingCollator(tokens(pad=9), 6)(fully_trained([11, 12, 13], [21, 22], [31, 32])))
    assert batch["input_ids"] == [[11, 12, 13, 21, 22, 9], [31, 32, 9, 9, 9, 9]]
    assert batch["position_ids"] == [[0, 1, 2, 0, 1, 0], [0, 1, 0, 1, 2, 3]]
    assert batch["seq_idx"] == [[0, 0, 0, 1, 1, 2], [3, 3, 4, 4, 4, 4]]
    assert (batch["cu_seq_lens_q"], batch["max_length_q"]) == ([0, 3, 5, 6, 8, 12], 4)


def test_eos_stays_trained_when_it_is_the_pad_token():
    rows = [row([7, 8, 2], [False, True, True], right=3, pad=2), *fully_trained([3, 4, 5, 6, 7])]
    batch = plain(PaddingCollator(tokens(pad=None))(rows))
    assert set(batch) == {"input_ids", "labels", "attention_mask"}
    assert [batch[key][0] for key in ("input_ids", "labels", "attention_mask")] == [
        [7, 8, 2, 2, 2],
        [-100, 8, 2, -100, -100],
        [1, 1, 1, 0, 0],
    ]


def test_nemo_pack_with_context_parallel_padding():
    rows = fully_trained([1, 2, 3, 4], [1, 2, 3, 4, 5, 6], list(range(14)))
    batch = PackingCollator(tokens(), 16, layout="nemo", pad_to_multiple_of=4)(rows)
    assert batch["seq_lens"].tolist() == [[3, 5], [13, -1000]]
    assert batch["seq_lens_padded"].tolist() == [[4, 12], [16, -1000]]
    assert batch["position_ids"][0].tolist() == [*range(4), *range(12)]
    tensors = ["input_ids", "labels", "position_ids", "seq_lens", "seq_lens_padded"]
    assert dtypes(batch) == dict.fromkeys(tensors, torch.int64) | {"qkv_format": str}
    assert batch["qkv_format"] == "thd"


def test_megatron_pack_with_context_parallel_padding():
    rows = fully_trained([1, 2, 3], [4, 5, 6, 7, 8])
    batch = PackingCollator(tokens(), layout="megatron", pad_to_multiple_of=4)(rows)
    assert batch["tokens"].data_ptr() == batch["input_ids"].data_ptr()
    assert plain(batch) == {
        **{key: [[1, 2, 3, 0, 4, 5, 6, 7, 8, 0, 0, 0]] for key in ("input_ids", "tokens")},
        "labels": [[2, 3, -100, -100, 5, 6, 7, 8, -100, -100, -100, -100]],
        "loss_mask": [[1, 1, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0]],
        "position_ids": [[*range(4), *range(8)]],
        "attention_mask": None,
        **{key: [0, 3, 8] for key in ("cu_seqlens_q", "cu_seqlens_kv")},
        **{key: [0, 4, 12] for key in ("cu_seqlens_q_padded", "cu_seqlens_kv_padded")},
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), 8),
        "padding_mask": [[False] * 3 + [True] + [False] * 5 + [True] * 3],
        "total_tokens": 12,
    }
    kinds = dtypes(batch)
    assert {kinds[key] for key in kinds if "seqlen" in key} == {torch.int32}
    assert [kinds[key] for key in ("loss_mask", "padding_mask", "total_tokens")] == [torch.float32, torch.bool, int]
    assert not {"padding_mask", "cu_seqlens_q_padded"} & set(PackingCollator(tokens(), layout="megatron")(rows))


def test_fixed_width_megatron_rows_each_describe_themselves():
    batch = PackingCollator(tokens(), 6, layout="megatron")(fully_trained([1, 2, 3], [4, 5], [1, 2, 3, 4, 5, 6]))
    assert batch["cu_seqlens_q"].tolist() == [[0, 3, 5, 6], [0, 6, 6, 6]]
    assert batch["max_seqlen_q"].tolist() == batch["max_seqlen_kv"].tolist() == [[3], [6]]
    assert batch["padding_mask"].tolist() == [[False] * 5 + [True], [False] * 6]
    assert (batch["total_tokens"], batch["pad_between_seqs"]) == (6, False)
    assert {len(value) for value in batch.values() if torch.is_tensor(value)} == {2}


def test_an_aligned_megatron_row_has_a_tail_of_no_real_length():
    rows = fully_trained([1, 2, 3], [4, 5], list(range(11)))
    batch = plain(PackingCollator(tokens(), 12, layout="megatron", pad_to_multiple_of=4)(rows))
    assert batch["cu_seqlens_q"] == batch["cu_seqlens_kv"] == [[0, 3, 5, 5], [0, 11, 11, 11]]
    assert batch["cu_seqlens_q_padded"] == batch["cu_seqlens_kv_padded"] == [[0, 4, 8, 12], [0, 12, 12, 12]]
    assert batch["padding_mask"] == [[0, 0, 0, 1, 0, 0, 1, 1, 1, 1, 1, 1], [0] * 11 + [1]]
    assert (batch["max_seqlen_q"], batch["pad_between_seqs"]) == ([[4], [12]], True)


def test_a_single_full_megatron_row_keeps_the_fixed_width_shapes():
    batch = plain(PackingCollator(tokens(), 2, layout="megatron")(fully_trained([4, 5])))
    assert (batch["cu_seqlens_q"], batch["max_seqlen_q"], batch["padding_mask"]) == ([[0, 2]], [[2]], [[False] * 2])


def test_maxtext_segmentation_shifts_with_the_targets():
    rows = [row([6, 7, 8], [False, True, True]), *fully_trained([4, 9])]
    batch = PackingCollator(tokens(pad=9), 7, layout="maxtext")(rows)
    assert set(dtypes(batch).values()) == {torch.int32}
    assert plain(batch) == {
        "inputs": [[6, 7, 8, 4, 9, 0, 0]],
        "inputs_segmentation": [[1, 1, 1, 2, 2, 0, 0]],
        "inputs_position": [[0, 1, 2, 0, 1, 0, 0]],
        "targets": [[7, 8, 9, 9, 0, 0, 9]],
        "targets_segmentation": [[1, 1, 0, 2, 0, 0, 0]],
        "targets_position": [[0, 1, 2, 0, 1, 0, 0]],
    }


@given(st.lists(sequences(), min_size=1, max_size=12), st.integers(1, 4))
def test_a_maxtext_row_holds_at_most_max_segments(examples, cap):
    batch = PackingCollator(tokens(), 48, layout="maxtext", max_segments=cap)([row(*each, False) for each in examples])
    assert batch["inputs_segmentation"].max() <= cap
    assert len(batch["inputs"]) == -(-len(examples) // cap)
    assert predictions_of_batch(batch, "maxtext") == predictions(examples)


@pytest.mark.parametrize(("width", "cap"), [(8, 0), (8, 1.5), (8, True), (None, 2)])
def test_a_cap_that_cannot_be_kept_is_refused(width, cap):
    with pytest.raises(SFTDataError, match="max_segments"):
        PackingCollator(tokens(), width, layout="maxtext", max_segments=cap)


@pytest.mark.parametrize(
    ("pad", "unk", "others", "maxtext"), [(0, 5, 0, 0), (-1, 5, 2, 5), (None, 5, 2, 5), (None, None, 2, 2)]
)
def test_pad_ids(pad, unk, others, maxtext):
    assert [layout_named(name).for_tokenizer(tokens(pad, 2, unk)).pad_id for name in LAYOUTS] == [others] * 3 + [
        maxtext
    ]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("multiple", [None, 4])
def test_empty_rows_and_fillers_teach_nothing(name, multiple):
    layout = layout_named(name)(3, multiple)
    example = Examples.join([Example(np.array([5, 6]), np.array([False, True]))])
    assert predictions_of_batch(layout.packed(example, [0, 0, 1, 1], 8), name) == [((5,), 6)]
    nothing = [
        layout.packed(Examples.join([]), [0, 0], 8),
        layout.packed(layout.filler(), [0, 1], None),
        layout.padded(layout.filler()),
    ]
    assert [predictions_of_batch(batch, name) for batch in nothing] == [[], [], []]


def test_users_and_these_tests_know_every_layout():
    assert list(layouts.LAYOUTS) == list(get_args(get_type_hints(SFTDataModule.__init__)["layout"])) == LAYOUTS


@pytest.mark.parametrize(
    "key", ["targets", "targets_segmentation", "tokens", "loss_mask", "qkv_format", "padding_mask"]
)
def test_one_key_of_a_shifted_layout_keeps_a_batch_from_a_model_that_shifts(key):
    batch = PackingCollator(tokens())(fully_trained([4, 5, 6]))
    require_hf_layout(batch)
    with pytest.raises(SFTDataError, match=f"'{key}'"):
        require_hf_layout(batch | {key: None})


def weighted(*examples):
    return Examples.join([Example(np.array(ids), np.array(weights, np.float32)) for ids, weights in examples])


def test_megatrons_loss_mask_holds_each_targets_weight():
    # The second example's last token is unknown, so it takes no cell.
    examples = weighted(([1, 2, 3], [0, 0.5, 2]), ([4, 5, 6, -1], [0, 0, 0.25, 0]), ([7, 8], [0, 1]))
    layout = layout_named("megatron")(0, 2)
    packed, padded = layout.packed(examples, [0, 2, 3], 8), layout.padded(examples)
    assert packed["labels"].tolist() == [[2, 3, -100, -100, -100, 6, -100, -100], [8] + [-100] * 7]
    assert packed["loss_mask"].tolist() == [[0.5, 2, 0, 0, 0, 0.25, 0, 0], [1] + [0] * 7]
    assert padded["loss_mask"].tolist() == [[0.5, 2, 0, 0], [0, 0.25, 0, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize("name", ["nemo", "maxtext"])
@pytest.mark.parametrize("packed", [True, False])
def test_a_layout_with_no_room_for_a_weight_refuses_all_but_0_and_1(name, packed):
    def made(weight):
        layout, examples = layout_named(name)(0), weighted(([4, 5, 6], [0, 0, weight]))
        return layout.packed(examples, [0, 1], 4) if packed else layout.padded(examples)

    assert predictions_of_batch(made(1), name) == [((4, 5), 6)]
    for weight in (0.5, 2):
        with pytest.raises(SFTDataError, match=f'weight {weight}, which layout="{name}" has no room'):
            made(weight)
