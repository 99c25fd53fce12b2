"""The first batches of MaxText's own SFT pipeline."""

import json

import pytest

from nemo_sft import PackingCollator, SFTDataModule, make_sft_dataset
from tests import resources
from tests.batching.reference import predictions, predictions_of_batch, row


def decoded(batch, tokenizer):
    pad_id = tokenizer.unk_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    segmented = batch["targets"].where(batch["targets_segmentation"] != 0, pad_id)
    keys = ("inputs", "targets", "targets_where_segmented")
    rows = zip(batch["inputs"], batch["targets"], segmented, strict=True)
    return [dict(zip(keys, map(tokenizer.decode, row), strict=True)) for row in rows]


@pytest.fixture(params=["llama2-chat", "qwen3"])
def name(request):
    return request.param


@pytest.fixture(params=["messages", "prompt_completion"])
def case(request, name):
    golden = json.loads(resources.shared("golden/maxtext_sft.json").read_text("utf-8"))
    rows = golden["inputs"][request.param] * golden["repeat_rows"]
    return rows, resources.tokenizer(name), golden["expected_first_batch"][name][request.param]


def test_the_data_module(case):
    rows, tokenizer, expected = case
    maxtext = {"layout": "maxtext", "packing": "first_fit", "history": "rounds", "overflow": "cut", "shuffle": False}
    module = SFTDataModule(rows, tokenizer=tokenizer, seq_length=50, batch_size=2, **maxtext)
    module.prepare_data()
    module.setup("fit")
    assert decoded(next(iter(module.train_dataloader())), tokenizer) == expected


def test_the_collator(case):
    rows, tokenizer, expected = case
    dataset = make_sft_dataset(rows[:5], tokenizer, 50, history="rounds", overflow="cut", shift_labels=False)
    batch = PackingCollator(tokenizer, 50, layout="maxtext", shifted=False)(list(dataset))
    assert decoded(batch, tokenizer)[:2] == expected


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("packing", [True, "first_fit"])
def test_no_row_passes_max_segments(gpt2, packing, streaming):
    examples = [([n, *range(1, 2 + n % 9)], [True] * (2 + n % 9)) for n in range(100)]
    rows = [row(*example, shifted=False) for example in examples]
    options = {"layout": "maxtext", "packing": packing, "streaming": streaming, "max_segments": 3}
    data = SFTDataModule(rows, tokenizer=gpt2, seq_length=32, batch_size=2, **options)
    data.setup("fit")
    batches = list(data.train_dataloader())
    assert max(batch["inputs_segmentation"].max() for batch in batches) == 3
    assert len(batches) == 17
    assert sorted(pair for batch in batches for pair in predictions_of_batch(batch, "maxtext")) == predictions(examples)
