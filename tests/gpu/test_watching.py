import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import nemo_sft
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.trainers.figures import Tally
from tests.training import runs, toy, watched
from tests.training.test_loss import OwnModule


def test_the_figures_and_the_replies_on_a_device(device):
    module = runs.sgd_module(watched.network(), sample_replies=1)
    data = toy.data(watched.mixture(), watched.ROWS[:2])
    steps, logs = watched.in_lightning(module, data, accelerator=device.type, devices=1)
    assert logs == watched.expected_logs(steps, watched.LIGHTNING)
    assert len(module.trainer.logger.texts[0]) == 1


def waits_in_the_package(waits):
    assert __file__ in [wait.filename for wait in waits], "the call of item() should have shown"
    package = Path(nemo_sft.__file__).parent
    return [(wait.filename, wait.lineno) for wait in waits if package in Path(wait.filename).parents]


@pytest.mark.gpu
@pytest.mark.parametrize("trees", [False, True])
def test_a_tally_never_waits_for_the_gpu(trees):
    model, data = watched.network().cuda(), toy.data(watched.mixture(toy.weighted(watched.ROWS)), share_prefixes=trees)
    assert nemo_sft.use_packed_attention(model)
    (loader := data.train_dataloader()).await_confirmations()
    batch, tally = data.transfer_batch_to_device(next(iter(loader)), model.device, 0), Tally(loader.plan.source_names)
    batch_loss(model, batch)  # The first batch is checked, which does wait.
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as waits, torch.autocast("cuda", torch.bfloat16):
            batch_loss(model, batch, observer=tally.observer(batch, loader.unconfirmed.sources))
            tally.take(model.device).sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waits_in_the_package(waits) == []


@pytest.mark.gpu
def test_lightning_never_waits_for_the_gpu_between_logs():
    class AfterTheChecks(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 1:
                waits.clear()
                torch.cuda.set_sync_debug_mode("warn")
                torch.ones((), device="cuda").item()

    module, settings = OwnModule(), {"accelerator": "cuda", "devices": 1, "max_steps": 4, "logger": watched.Logs()}
    assert nemo_sft.use_packed_attention(module.model)
    try:
        with warnings.catch_warnings(record=True, action="always") as waits:
            runs.lightning(AfterTheChecks(), **settings).fit(module, datamodule=toy.data(watched.mixture()))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waits_in_the_package(waits) == []
