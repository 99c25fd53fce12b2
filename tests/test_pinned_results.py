"""Digests of pairs, prompts, weights, cuts, trees and streams, and the strings that a stream's checkpoint stores.

They hold a change of the code to the same results. To print them all: python -m tests.test_pinned_results
"""

import copy
import json
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch

from nemo_sft import (
    Mixture,
    PromptCompletionSFTPreprocessingConfig,
    SFTDataModule,
    make_preference_dataset,
    make_prompt_dataset,
    make_sft_dataset,
    make_squad_dataset,
)
from tests.released.changed_defaults import KEEPS, REWRITES, words
from tests.test_same_results import digest
from tests.training import toy

RECORD = Path(__file__).with_name("pinned_results.json")
BRIDGE = PromptCompletionSFTPreprocessingConfig(separator=" ", add_bos=True)


def turns(number, count):
    return [
        {"role": ("user", "assistant")[at % 2], "content": words(number * at, 1 + number % 5)} for at in range(count)
    ]


CHATS = [{"messages": turns(n, 2 + 2 * (n % 5))} for n in range(40)]
STRINGS = [{"prompt": words(n % 3, 3 + n), "completion": " " + words(n, 1 + n % 9)} for n in range(40)]
PASSAGES = [{"context": words(n, 5 + n), "question": words(n, 3), "answers": [words(2 * n, 2)]} for n in range(40)]
OTHERS = [
    *({"instruction": words(n, 4), "input": words(n, 2 * n + 1), "output": words(n, 5)} for n in range(20)),
    *({"text": words(n, 5 * n + 3)} for n in range(20)),
]
WEIGHTED = [row | {"weight": 0.5 + n % 3} for n, row in enumerate(CHATS)]
PAIRS = [
    {"prompt": turns(n % 7, 1 + 2 * (n % 4)), "chosen": words(n, 1 + n % 6), "rejected": words(n + 1, 2 + n % 4)}
    for n in range(40)
]


@cache
def tokenizer(template=KEEPS):
    made = copy.deepcopy(toy.tokenizer())
    made.chat_template = template
    return made


def rows(factory, source, template=KEEPS, **options):
    lenient = {"on_unsupervised": "drop", "on_invalid": "drop"}
    return list(factory(source, tokenizer(template), **lenient | options))


def loader(train, **settings):
    data = SFTDataModule(train, **{"tokenizer": tokenizer(REWRITES), "seq_length": 96, "batch_size": 2} | settings)
    data.setup("fit")
    return data.train_dataloader()


def held(batch):
    """The labels of weighted batches and of trees are withheld, and stand under another key."""
    return {key: value for key, value in batch.items() if isinstance(value, torch.Tensor | int | float)}


def batches(train, **settings):
    made, epochs = loader(train, seed=3, **settings), []
    for epoch in range(2):
        made.set_epoch(epoch)
        epochs.append([[held(batch), made.state_dict()["position"]] for batch in made])
    return epochs


def stored_settings(train, **settings):
    """Without the releases' own order, which depends on NumPy."""
    return {
        name: value for name, value in loader(train, **settings).state_dict()["settings"].items() if name != "order"
    }


def pairs():
    return make_preference_dataset(PAIRS, tokenizer(), 48)


CASES = {
    **{
        f"{name}, overflow={overflow}": lambda source=source, template=template, overflow=overflow: rows(
            make_sft_dataset, source, template, seq_length=28, overflow=overflow
        )
        for name, source, template in (
            ("chats", CHATS, KEEPS),
            ("rewritten chats", CHATS, REWRITES),
            ("strings, passages and text", STRINGS + PASSAGES + OTHERS, KEEPS),
            ("the same with no template", STRINGS + PASSAGES + OTHERS, None),
        )
        for overflow in ("fit", "truncate", "windows", "cut")
    },
    "last turns": lambda: rows(make_sft_dataset, CHATS, seq_length=28, loss_on="last_turn", overflow="truncate"),
    "Bridge": lambda: rows(make_sft_dataset, STRINGS, seq_length=28, preprocessing=BRIDGE),
    "weights": lambda: rows(make_sft_dataset, WEIGHTED, seq_length=28, prompt_weight=0.25, weigh_by="sqrt"),
    "pairs": lambda: rows(make_preference_dataset, PAIRS, REWRITES),
    "cut pairs": lambda: rows(make_preference_dataset, PAIRS, seq_length=24, overflow="fit"),
    "truncated pairs": lambda: rows(make_preference_dataset, PAIRS, seq_length=24, overflow="truncate"),
    "prompts": lambda: rows(make_prompt_dataset, CHATS + STRINGS + PASSAGES + OTHERS, seq_length=24),
    "plain prompts": lambda: rows(make_prompt_dataset, STRINGS + PASSAGES + OTHERS, None, seq_length=24),
    "Bridge's prompts": lambda: rows(make_prompt_dataset, STRINGS, seq_length=24, preprocessing=BRIDGE),
    "weighted batches": lambda: batches(WEIGHTED, weigh_by="example"),
    "trees": lambda: batches(CHATS, share_prefixes=True),
    "a mixture of trees": lambda: batches(
        Mixture({"a": CHATS, "b": STRINGS}, weights={"a": 1, "b": 3}), share_prefixes=True
    ),
    "packed pairs": lambda: batches(pairs()),
    "padded pairs": lambda: batches(pairs(), packing=False),
    "trees of pairs": lambda: batches(pairs(), share_prefixes=True),
    "a mixture of pairs": lambda: batches(
        Mixture({"a": pairs(), "b": pairs().select(range(9))}, weights={"a": 1, "b": 1})
    ),
    "a stream": lambda: batches(WEIGHTED, streaming=True, buffer_size=16),
    "a stream of trees": lambda: batches(CHATS, streaming=True, buffer_size=16, share_prefixes=True),
    "a table's stored settings": lambda: stored_settings(WEIGHTED),
    "a stream's stored settings": lambda: stored_settings(CHATS, streaming=True),
    "the same with options": lambda: stored_settings(
        CHATS,
        streaming=True,
        system="w7",
        roles={"gardener": "assistant"},
        ignore=["id"],
        skipped_tokens=[9, 8],
        prompt_weight=0.5,
        weigh_by="sqrt",
        chat_template_kwargs={"b": 1, "a": [True]},
    ),
    "the same for Bridge": lambda: stored_settings(STRINGS, streaming=True, preprocessing=BRIDGE),
    "the same for SQuAD": lambda: stored_settings(
        make_squad_dataset(tokenizer(), 96, dataset_name=PASSAGES, streaming=True)
    ),
}


def result(name):
    with warnings.catch_warnings(action="ignore"):
        return digest(CASES[name]())


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_as_recorded(name):
    assert result(name) == json.loads(RECORD.read_text())[name]


if __name__ == "__main__":
    print(json.dumps({name: result(name) for name in CASES}, indent=2))
