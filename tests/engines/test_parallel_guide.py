"""The examples of the guide to several GPUs, as written, on two CPU processes and a tiny stand-in for the model."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests import stand_ins
from tests.engines.cases import RANK
from tests.test_docs import GUIDES, snippets
from tests.training.launching import launch


def test_both_examples_train_and_save(tmp_path):
    stand_ins.write_models(tmp_path)
    launch(__name__, "guide", tmp_path, ACCELERATE_USE_CPU="true")
    assert "each shared by 2 ranks" in (tmp_path / "guide-0.log").read_text()
    start = load_file(tmp_path / stand_ins.INSTRUCT / "model.safetensors")
    for folder in ("long", "split"):
        saved = load_file(tmp_path / folder / "model.safetensors")
        assert {name: value.shape for name, value in saved.items()} == {
            name: value.shape for name, value in start.items()
        }
        assert not any(torch.equal(saved[name], start[name]) for name in start if "proj" in name)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    for block in snippets(GUIDES / "parallel.md"):
        exec(block, {"__name__": "__main__"})
    torch.save({}, Path(f"guide-{RANK}.pt"))
