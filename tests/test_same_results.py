"""Every supported stack gives the rows and batches that the pinned one gave when these digests were recorded."""

import hashlib
import json

import numpy as np
import pytest

from nemo_sft import make_sft_dataset, make_squad_dataset, samples

ROWS = {
    "chat": "01ff8e73de27c6ec",
    "chat, aligned and padded": "524f0a9aa02717ac",
    "chat, split and truncated": "81fdc539521ee377",
    "squad": "4b25ba4921a1553a",
    "squad, in windows": "0df831b0c5704705",
    "squad, with no template": "74b6284c7ef657f4",
}
BATCHES = {
    "hf": "8fd3cd1c93761779",
    "nemo": "db9e3d4e4ff3585f",
    "megatron": "7cf2dca373c81334",
    "maxtext": "7bee3fd537ed2e95",
    "first fit": "d2aa9a85ca58a7d9",
    "padded": "77fae106dcbc8a74",
    "mixture": "b174177ab3bfa9ef",
    "stream": "2ee9c2d45581f7f5",
}
# The other keys of this layout follow from these, in shapes that Megatron-Bridge decides.
KEYS = {"megatron": ("tokens", "labels", "loss_mask", "position_ids", "cu_seqlens_q")}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=typed_values).encode()).hexdigest()[:16]


def typed_values(tensor):
    array = np.asarray(tensor)
    return [array.dtype.name, array.tolist()]


def rows_digest(name, tokenizer):
    def chat(**options):
        return make_sft_dataset(samples.CHAT, tokenizer, **options)

    def squad(**options):
        return make_squad_dataset(tokenizer, dataset_name=samples.SQUAD, **options)

    dataset = {
        "chat": lambda: chat(shift_labels=True),
        "chat, aligned and padded": lambda: chat(seq_length=256, pad=True),
        "chat, split and truncated": lambda: chat(
            seq_length=64, history="split", overflow="truncate", shift_labels=True
        ),
        "squad": squad,
        "squad, in windows": lambda: squad(seq_length=96),
        "squad, with no template": lambda: squad(chat=False),
    }[name]()
    return digest([[str(field.type) for field in dataset.data.schema], dataset.to_list()])


def batches_digest(name, tokenizer):
    from nemo_sft import Mixture, SFTDataModule

    sources = {"chat": samples.CHAT, "squad": samples.SQUAD}
    settings = {
        "first fit": {"packing": "first_fit"},
        "padded": {"packing": False, "pad_to_multiple_of": 8},
        "mixture": {"train": Mixture(sources, weights={"chat": 2, "squad": 1})},
        "stream": {"streaming": True, "buffer_size": 16},
    }.get(name, {"layout": name})
    data = SFTDataModule(
        **{"train": samples.CHAT} | settings, tokenizer=tokenizer, seq_length=256, batch_size=2, seed=7
    )
    data.setup("fit")
    loader = data.train_dataloader()
    epochs = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([{key: batch[key] for key in KEYS.get(name, batch)} for batch in loader])
    return digest(epochs)


@pytest.mark.parametrize("name", ROWS)
def test_rows(smol, name):
    assert rows_digest(name, smol) == ROWS[name]


@pytest.mark.parametrize("name", BATCHES)
def test_batches(smol, name):
    assert batches_digest(name, smol) == BATCHES[name]
