"""The defaults for data and models too large to train here."""

from types import SimpleNamespace

import pytest
import torch

from nemo_sft.cli.train.defaults import DataSize, for_processes, share_to_hold_out, with_defaults

LARGE = SimpleNamespace(hidden_size=4096, num_hidden_layers=3200)
SMALL = SimpleNamespace(hidden_size=576, num_hidden_layers=1)
STEP = ("per_device_train_batch_size", "gradient_accumulation_steps")


def resolved(size, config=SMALL, processes=1, **given):
    return with_defaults(given, size, config, SimpleNamespace(device=torch.device("cpu"), world_size=processes))


@pytest.mark.parametrize(
    ("tokens", "processes", "given", "step"),
    [
        (2000, 1, {}, (1, 1)),
        (20_000, 1, {}, (4, 1)),
        (10**9, 1, {}, (20, 1)),
        (10**9, 2, {}, (10, 1)),
        (10**9, 1, {"per_device_train_batch_size": 4}, (4, 5)),
        (10**9, 1, {"gradient_accumulation_steps": 4}, (5, 4)),
    ],
)
def test_a_step_grows_with_the_data(tokens, processes, given, step):
    settings = resolved(DataSize(100, tokens=tokens), processes=processes, **given)
    assert tuple(settings[name] for name in STEP) == step


def test_the_rate_memory_and_epochs():
    names = ("learning_rate", "gradient_checkpointing", "num_train_epochs")
    small, large = DataSize(100, tokens=1000), DataSize(4096, tokens=10**9)
    assert [resolved(small).get(name) for name in names] == [7e-5, False, 2]
    assert [resolved(large, LARGE).get(name) for name in names] == [1e-5, True, 1]
    assert resolved(large, LARGE, lora={})["learning_rate"] == 2e-4


def test_other_numbers_of_processes_keep_the_step():
    settings = dict(zip(STEP, (4, 2), strict=True))
    assert [list(for_processes(settings, {}, 2, now).values()) for now in (1, 2, 8, 3)] == [
        [4, 4],
        [4, 2],
        [2, 1],
        [4, 2],
    ]


def test_other_groups_of_processes_keep_the_step():
    settings = dict(zip(STEP, (1, 4), strict=True))
    assert for_processes(settings | {"sequence_parallel": 2}, {}, 4, 4) == dict(zip(STEP, (1, 2), strict=True))
    assert for_processes(settings, {"sequence_parallel": 4}, 4, 4) == dict(zip(STEP, (1, 16), strict=True))


def test_the_held_out_share():
    shares = [share_to_hold_out({}, DataSize(100, examples=count)) for count in (19, 20, 200, 10**6)]
    assert shares == [None, 0.1, 0.05, 0.001]
