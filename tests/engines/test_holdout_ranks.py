"""`val_size` on two real ranks, which hold out the rows that one process does."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.training import launching, runs, toy

ROWS = toy.rows(30)


def both_trainers(folder):
    module, data = runs.sgd_module(), toy.data(ROWS, val_size=5)
    record = runs.fit(module, data, max_epochs=1, devices=2, strategy="ddp")
    results = [(data, record.batches, module.model, float(module.trainer.callback_metrics["val_loss"]))]
    trainer = runs.packed_trainer(folder, ROWS, val_size=5, arguments={"data_seed": 0, "ddp_backend": "gloo"})
    trainer.train()
    results.append((trainer, trainer.batches, trainer.model, trainer.evaluate()["eval_loss"]))
    outcomes = []
    for run, batches, model, loss in results:
        held = [origin.row for origin in run.held_out()]
        expected = toy.token_mean(model, [ROWS[row] for row in held]).item()
        outcomes.append({"held": held, "trained": toy.flat(batches), "loss": loss, "expected": expected})
    return outcomes


def test_two_ranks_hold_out_what_one_does(tmp_path):
    held = [origin.row for origin in toy.data(ROWS, val_size=5).held_out()]
    _, ranks = launching.launch(__name__, "holdout", tmp_path, NEMO_SFT_CACHE=str(tmp_path / "cache"))
    for first, second in zip(*ranks, strict=True):
        assert first["held"] == second["held"] == held
        assert sorted(first["trained"] + second["trained"] + held) == list(range(30))
        assert first["loss"] == pytest.approx(first["expected"], rel=1e-5)


if __name__ == "__main__":
    part, folder = sys.argv[1], Path(sys.argv[2])
    torch.save(both_trainers(folder), folder / f"{part}-{os.environ['RANK']}.pt")
