"""The real DeepSpeed engine: under Lightning on two processes, and under PackedTrainer on one."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.serving import sharded
from tests.training import forms, runs, tiled_ranks, toy
from tests.training.launching import launch
from tests.training.test_distributed import global_steps
from tests.training.two_ranks import EXAMPLES


def results_of(part, folder, ranks):
    return launch("tests.training.deepspeed_runs", part, folder, ranks, DS_ACCELERATOR="cpu")[1]


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    return results_of("lightning", tmp_path_factory.mktemp("lightning"), 2)


@pytest.fixture(scope="module")
def hf(tmp_path_factory):
    return results_of("hf", tmp_path_factory.mktemp("hf"), 1)[0]


def exact_losses(steps, weights):
    count = len(EXAMPLES)
    assert sorted(toy.flat(steps)[:count]) == sorted(toy.flat(steps)[count:]) == list(range(count))
    expected, losses = toy.descend(toy.model(), EXAMPLES, steps, runs.LR)
    toy.assert_same_weights(weights, expected)
    return losses


@pytest.mark.parametrize("run", [1, 2, 3, "own module", "stream"])
def test_lightning_takes_exact_steps_through_each_epochs_short_last_one(lightning, run):
    assert 0 < toy.data(EXAMPLES).train_dataloader().plan.rows % 8 <= 6, "the last step should lack a batch"
    losses = exact_losses(global_steps(lightning, run), lightning[0][run]["weights"])
    if run != "own module":
        assert lightning[0][run]["losses"] == pytest.approx(losses, rel=1e-4)
    assert "backward" not in lightning[0][run]["warnings"]


def test_lightning_resumes_within_an_epoch_and_at_its_end(lightning):
    whole = lightning[0][2]
    for done in (1, len(whole["steps"]) // 2):
        assert lightning[0]["resumed", done]["steps"] == whole["steps"][done:]
        assert torch.equal(lightning[0]["resumed", done]["weights"], whole["weights"])


def test_zero_3_takes_the_form_that_suits_the_model(lightning):
    for run, model, examples in (
        ("hybrid", forms.network("lfm2"), EXAMPLES),
        ("trees", toy.model(), forms.examples_of(forms.chats(12))),
    ):
        steps = global_steps(lightning, run)
        assert sorted(toy.flat(steps)) == sorted([*range(len(examples))] * 2)
        toy.assert_same_weights(lightning[0][run]["weights"], toy.descend(model, examples, steps, runs.LR)[0])


def test_a_checkpoint_that_is_read_late_still_sets_the_form(lightning):
    whole, resumed = lightning[0]["packs"], lightning[0]["resumed packs"]
    assert resumed["steps"] == whole["steps"][1:]
    toy.assert_same_weights(resumed["weights"], whole["weights"])


def test_what_cannot_be_exact_is_refused(lightning):
    assert "limit_train_batches a multiple of 4" in lightning[0]["limited"]
    assert "datamodule=SFTDataModule" in lightning[0]["own loader"]


def test_a_model_that_zero_init_has_partitioned_is_tried_and_stays_partitioned(lightning):
    for rank in lightning:
        assert rank["before an engine", "llama"] == rank["before an engine", "qwen3_moe"] == ([None] * 3, 0)
        (_, no_packs, together), gathered = rank["before an engine", "lfm2"]
        assert (bool(no_packs), together, gathered) == (True, None, 0)


def test_zero_3_in_bf16_refuses_leaking_models_only(lightning):
    for name in ("bloom", "mamba", "recurrent_gemma"):
        assert "cannot train on packed batches" in lightning[0]["isolation", name]
    assert lightning[0]["isolation", "llama"] is lightning[0]["isolation", "qwen3_moe"] is None


def test_zero_3_with_unequal_tiles_or_none(tmp_path):
    for verdicts in results_of("tiles", tmp_path, 2):
        assert verdicts == dict.fromkeys(tiled_ranks.KINDS, "exact and tiled")


@pytest.mark.parametrize("stage", [2, 3])
def test_packedtrainer_takes_exact_steps(hf, stage):
    exact_losses(hf[stage]["steps"], hf[stage]["weights"])


def test_packedtrainer_resumes(hf):
    assert hf["resumed"]["steps"] == hf[2]["steps"][2:]
    assert torch.equal(hf["resumed"]["weights"], hf[2]["weights"])


def test_fsdp_and_zero_3_save_what_ddp_does(lightning):
    folder = Path(lightning[0]["served"])
    whole = load_file(folder / "ddp" / "model.safetensors")
    assert not torch.equal(whole["model.norm.weight"], sharded.network().model.norm.weight)
    for name in ("fsdp", "fsdp2", "zero3"):
        saved = load_file(folder / name / "model.safetensors")
        torch.testing.assert_close({key: saved[key] for key in whole}, whole, rtol=0, atol=2e-5)
        assert (folder / name / "tokenizer.json").exists()
    adapter = load_file(folder / "ddp adapter" / "adapter_model.safetensors")
    assert all(weight.any() for weight in adapter.values())
    assert [len(weight) for name, weight in adapter.items() if "trainable_tokens" in name] == [1]
    for name in ("fsdp", "zero3"):
        saved = load_file(folder / f"{name} adapter" / "adapter_model.safetensors")
        torch.testing.assert_close(saved, adapter, rtol=0, atol=2e-5)
        merged = (load_file(folder / f"{each} merged" / "model.safetensors") for each in (name, "ddp"))
        torch.testing.assert_close(*merged, rtol=0, atol=2e-5)
