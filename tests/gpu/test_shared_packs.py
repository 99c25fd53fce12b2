"""`sequence_parallel` on two devices. tests/engines has many more cases, on CPUs."""

import os
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from tests.training import forms, runs, toy
from tests.training.launching import launch

DATA = {"packs": (forms.answers(13), {}), "trees": (toy.weighted(toy.related_rows(12)), {"share_prefixes": True})}


def network():
    """With a sliding window, and heads that do not divide by the ranks."""
    return toy.model("sliding", num_hidden_layers=2, num_attention_heads=3, num_key_value_heads=1, hidden_size=48)


def train(device, form, precision):
    rows, options = DATA[form]
    module, data = (
        runs.sgd_module(network(), gradient_checkpointing=True),
        toy.data(rows, sequence_parallel=2, **options),
    )
    settings = {"accelerator": device, "devices": 2, "strategy": "ddp", "precision": precision}
    record = runs.fit(module, data, max_steps=1, accumulate_grad_batches=2, **settings)
    return sorted(set(record.steps[0])), toy.weights(module)


def test_two_ranks_that_share_each_pack_take_the_step_of_one(device, tmp_path):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    _, (results, _) = launch(__name__, device.type, tmp_path, fresh=(0, 1) if device.type == "cuda" else ())
    assert len(results) == 4
    for (form, precision), (step, weights) in results.items():
        start, (expected, _) = toy.weights(network()), toy.descend(network(), DATA[form][0], [step], runs.LR)
        assert (weights - expected).norm() / (expected - start).norm() < (1e-3 if precision == "32-true" else 0.1)


if __name__ == "__main__":
    device, folder = sys.argv[1:]
    results = {case: train(device, *case) for case in product(DATA, ("32-true", "bf16-mixed"))}
    torch.save(results, Path(folder, f"{device}-{os.environ['RANK']}.pt"))
