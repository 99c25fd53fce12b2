import warnings
from pathlib import Path

import pytest
import torch

import nemo_sft
from nemo_sft import SFTModule, use_packed_attention
from nemo_sft.modeling.loss import batch_loss
from tests.batching.trees import ALL_CASES, tree_batch
from tests.training import runs, toy, two_ranks
from tests.training.test_distributed import assert_exact, launch

EXAMPLES = toy.rows(22)


def assert_same_update(actual, steps, half):
    start, expected = toy.weights(toy.model()), toy.descend(toy.model(), EXAMPLES, steps, runs.LR)[0]
    assert (actual - expected).norm() < (0.1 if half else 1e-3) * (expected - start).norm()


def test_batches_arrive_whole_and_are_pinned_for_a_gpu(device):
    data = toy.data(EXAMPLES, pin_memory=device.type == "cuda")
    for batch in data.train_dataloader():
        moved = data.transfer_batch_to_device(batch, device, 0)
        assert batch["input_ids"].is_pinned() == (device.type == "cuda")
        assert moved["labels"].device.type == device.type
        assert torch.equal(moved["labels"].cpu(), batch["labels"])
        assert type(moved["max_length_q"]) is int


@pytest.mark.parametrize("half", [False, True])
def test_lightning_trains_the_token_mean(device, half):
    module = runs.sgd_module(packed_attention=True, gradient_checkpointing=True)
    settings = {"accelerator": device.type, "devices": 1, "precision": "bf16-mixed" if half else "32-true"}
    record = runs.fit(module, toy.data(EXAMPLES, EXAMPLES), max_epochs=1, accumulate_grad_batches=4, **settings)
    assert_same_update(toy.weights(module), record.steps, half)


@pytest.mark.parametrize("half", [False, True])
def test_packedtrainer_trains_the_token_mean(device, half, tmp_path):
    model = toy.model()
    assert use_packed_attention(model)
    arguments = {"use_cpu": device.type == "cpu", "bf16": half, "gradient_accumulation_steps": 4}
    trainer = runs.packed_trainer(tmp_path, EXAMPLES, model, arguments)
    trainer.train()
    assert model.device.type == device.type
    assert_same_update(toy.weights(model), trainer.steps, half)


def test_a_resume_brings_back_the_devices_dropout(device, tmp_path):
    def run(*callbacks, **arguments):
        module = SFTModule(toy.model(attention_dropout=0.3), runs.LR, optimizer=torch.optim.SGD)
        runs.fit(module, toy.data(EXAMPLES), *callbacks, max_steps=4, accelerator=device.type, devices=1, **arguments)
        return toy.weights(module)

    whole = run(two_ranks.saver(tmp_path, 2))
    toy.assert_same_weights(run(ckpt_path=tmp_path / "2.ckpt"), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("tree", [False, True])
def test_the_loss_and_the_mask_never_wait_for_the_gpu(tree):
    model, data = toy.model().cuda(), toy.data(EXAMPLES, batch_size=2)
    assert use_packed_attention(model)
    batch = tree_batch(ALL_CASES) if tree else next(iter(data.train_dataloader()))
    batch = data.transfer_batch_to_device(batch, torch.device("cuda"), 0)
    batch_loss(model, batch)  # The first tree is checked, which does wait.
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as waits, torch.autocast("cuda", torch.bfloat16):
            batch_loss(model, batch).cross_entropy.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert __file__ in [wait.filename for wait in waits], "the call of item() should have shown"
    package = Path(nemo_sft.__file__).parent
    assert [(wait.filename, wait.lineno) for wait in waits if package in Path(wait.filename).parents] == []


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_ddp_and_fsdp_on_two_gpus(tmp_path):
    _, results = launch("gpus", tmp_path, fresh=[0, 1])
    for strategy, name in results[0]:
        assert_exact(results, (strategy, name), two_ranks.SCENARIOS[name][0], sharded=strategy == "fsdp")
