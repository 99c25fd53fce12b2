"""Small data whose examples can be told apart in any batch, and references that use none of the code under test."""

import json
from functools import cache

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nemo_sft import SFTDataModule
from tests.models import tiny_model

VOCABULARY = 512
# An example's first token is this plus its number; its other tokens are lower.
FIRST_NUMBER = 100


@cache
def tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def rows(count, seed=0, first=0, longest=20):
    rng = np.random.default_rng(seed)
    made = []
    for number in range(first, first + count):
        ids = [FIRST_NUMBER + number, *rng.integers(3, FIRST_NUMBER, rng.integers(2, longest)).tolist()]
        prompt = int(rng.integers(1, len(ids)))
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return made


def related_rows(count, contexts=6):
    """A prompt common to all, one of a few contexts, and a part of its own. The number is the last target."""
    rng = np.random.default_rng(0)
    starts = [[3, 4, *rng.integers(5, FIRST_NUMBER, rng.integers(9, 14)).tolist()] for _ in range(contexts)]
    made = []
    for number in range(count):
        ids = [*starts[rng.integers(contexts)], *rng.integers(5, 9, rng.integers(1, 7)).tolist(), FIRST_NUMBER + number]
        prompt = int(rng.integers(1, len(ids)))
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return made


def weighted(examples, scale=1.0):
    """Some rows get a weight, some a weight for each token, some both and some neither."""
    rng, made = np.random.default_rng(1), []
    for number, example in enumerate(examples):
        row = {"weight": scale * float(rng.choice([0.1, 0.5, 3]))} if number % 2 or scale != 1 else {}
        tokens = {"loss_weights": rng.uniform(0.1, 2, len(example["input_ids"])).tolist()} if number % 3 == 1 else {}
        made.append(example | row | tokens)
    return made


def dataset(count, **arguments):
    return Dataset.from_list(rows(count, **arguments))


def write_files(folder, examples, sizes):
    """Each file is a chunk of its own, so that a small stream has several."""
    folder.mkdir(parents=True, exist_ok=True)
    remaining = iter(examples)
    for index, size in enumerate(sizes):
        (folder / f"{index:02}.jsonl").write_text("".join(json.dumps(next(remaining)) + "\n" for _ in range(size)))
    return str(folder)


def model(kind="llama", **overrides):
    return tiny_model(kind, VOCABULARY, **{"num_hidden_layers": 1} | overrides)


def data(train, val=None, test=None, **arguments):
    return SFTDataModule(train, val, test, **{"tokenizer": tokenizer(), "seq_length": 32} | arguments)


def numbers(batch):
    ids = next(batch[key] for key in ("term_targets", "input_ids", "inputs") if key in batch).flatten()
    return (ids[ids >= FIRST_NUMBER] - FIRST_NUMBER).tolist()


def flat(lists):
    return [item for items in lists for item in items]


def token_mean(network, examples, label_smoothing=0.0):
    """The mean loss of all targets, each example run alone."""
    losses = []
    for example in examples:
        logits = network(torch.tensor([example["input_ids"]])).logits[0, :-1]
        targets = torch.tensor(example["labels"][1:])
        each = torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
        losses.append(each[targets != -100])
    return torch.cat(losses).mean()


def weighted_mean(network, examples, label_smoothing=0.0):
    """The sum of weight x loss over the sum of weights, each example run alone. `power` stands for `weigh_by`."""
    total = weight = 0
    for example in examples:
        logits = network(torch.tensor([example["input_ids"]])).logits[0, :-1]
        targets = torch.tensor(example["labels"][1:])
        each = torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
        own = torch.tensor(example.get("loss_weights", [1.0] * (len(targets) + 1))[1:]) * (targets != -100)
        own = own * example.get("weight", 1) / int((targets != -100).sum()) ** example.get("power", 0)
        total, weight = total + (each * own).sum(), weight + own.sum()
    return total / weight


def descend(network, examples, steps, lr, label_smoothing=0.0):
    """Plain gradient descent on the numbered examples of each step. Returns the weights and each step's loss."""
    optimizer = torch.optim.SGD([value for value in network.parameters() if value.requires_grad], lr=lr)
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = weighted_mean(network, [examples[number] for number in step], label_smoothing)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return weights(network), losses


def weights(network):
    return torch.cat([value.detach().flatten().cpu() for value in network.parameters()])


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)
