"""Sharded weights are saved as those that DDP trains, by two real processes."""

import torch
from safetensors.torch import load_file

from tests.serving import sharded
from tests.training.launching import launch


def test_fsdp_and_zero_3_save_what_ddp_does(tmp_path):
    launch(sharded.__name__, "save", tmp_path, DS_ACCELERATOR="cpu")
    whole = load_file(tmp_path / "ddp" / "model.safetensors")
    assert not torch.equal(whole["model.norm.weight"], sharded.network().model.norm.weight)
    for name in ("fsdp", "fsdp2", "zero3"):
        saved = load_file(tmp_path / name / "model.safetensors")
        torch.testing.assert_close({key: saved[key] for key in whole}, whole, rtol=0, atol=2e-5)
        assert (tmp_path / name / "tokenizer.json").exists()
    adapter = load_file(tmp_path / "ddp adapter" / "adapter_model.safetensors")
    assert all(weight.any() for weight in adapter.values())
    for name in ("fsdp", "zero3"):
        saved = load_file(tmp_path / f"{name} adapter" / "adapter_model.safetensors")
        torch.testing.assert_close(saved, adapter, rtol=0, atol=2e-5)
