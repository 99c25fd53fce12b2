"""Liger's real kernels, which Triton's interpreter runs on a CPU."""

import os
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig

from tests.batching.trees import ALL_CASES
from tests.resources import ROOT
from tests.training import liger_runs, runs, toy
from tests.training.liger_runs import EXAMPLES


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("liger")
    command, environment = [sys.executable, "-m", liger_runs.__name__, folder], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize(("run", "smoothing"), [("more kernels", 0.0), ("smoothed", 0.1)])
def test_the_loss_is_the_token_mean_and_tiled(results, run, smoothing):
    result, reference = results[run], toy.model()
    weights, losses = toy.descend(reference, EXAMPLES, result["steps"], runs.LR, smoothing)
    toy.assert_same_weights(result["weights"], weights)
    assert result["losses"] == pytest.approx(losses, rel=1e-4)
    assert result["eval_loss"] == pytest.approx(toy.token_mean(reference, EXAMPLES[:2], smoothing).item(), rel=1e-5)
    assert result["most logits"] == 1
    assert result["forward"].startswith("liger_kernel")


def test_a_filler_gives_no_loss_and_no_gradient(results):
    assert all(value.eq(0).all() for value in results["filler"])


def test_a_tree(results):
    assert results["tree"] == pytest.approx(toy.token_mean(toy.model(), ALL_CASES).item(), rel=1e-5)


def without_liger(folder, model, **options):
    trainer = runs.packed_trainer(folder, EXAMPLES, model, {"gradient_accumulation_steps": 2}, **options)
    trainer.train()
    return toy.weights(trainer.model)


def test_the_balancing_loss_counts_once(results, tmp_path):
    expected = without_liger(tmp_path, toy.model("moe", **liger_runs.BALANCED))
    toy.assert_same_weights(results["experts"]["weights"], expected)
    assert results["experts"]["most logits"] == 1


def test_an_adapter_on_the_output_layer_is_trained(results, tmp_path):
    expected = without_liger(tmp_path, toy.model(), peft_config=LoraConfig(**liger_runs.HEAD_ADAPTER))
    toy.assert_same_weights(results["head adapter"]["weights"], expected)
