"""The precision of a model given by name, and merging one that was quantised on its device."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from nemo_sft import PackedTrainer, SFTModule
from tests.serving.test_quantised import LORA, NF4, bitsandbytes, logits
from tests.training import runs, toy

EXAMPLES = toy.rows(8)


@pytest.fixture
def name(tmp_path):
    toy.model().bfloat16().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


@pytest.fixture
def has_bf16(device):
    return device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8


def types(model):
    return {(weight.requires_grad, weight.dtype) for weight in model.parameters()}


def test_frozen_weights_are_narrow_only_under_mixed_precision_on_a_gpu(device, has_bf16, name, tmp_path):
    module = SFTModule(name, lora={})
    runs.fit(module, toy.data(EXAMPLES), max_steps=2, accelerator=device.type, devices=1, precision="bf16-mixed")
    arguments = {"use_cpu": device.type == "cpu", "bf16": True, "max_steps": 2}
    trainer = runs.packed_trainer(tmp_path, EXAMPLES, name, arguments, peft_config=LoraConfig())
    trainer.train()
    expected = {(True, torch.float32), (False, torch.bfloat16 if has_bf16 else torch.float32)}
    assert types(module) == types(trainer.model) == expected


def test_a_trainer_with_no_arguments_takes_bf16_where_there_is_any(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    trainer = PackedTrainer(name, train_dataset=EXAMPLES, processing_class=toy.tokenizer())
    assert trainer.args.bf16 == (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8)
    assert types(trainer.model) == {(True, torch.float32)}


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [NF4, {"load_in_8bit": True}])
def test_adapters_on_a_gpu_merge_into_dequantised_weights(settings, name, tmp_path):
    options = {"quantization_config": bitsandbytes(**settings), "peft_config": LoraConfig(**LORA)}
    trainer = runs.packed_trainer(tmp_path, EXAMPLES, name, {"use_cpu": False, "learning_rate": 1}, **options)
    before = logits(trainer.model)
    trainer.train()
    trainer.save_model(tmp_path / "merged", merge=True)
    saved, trained = logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits(trainer.model)
    assert (saved - trained).norm() < 0.2 * (before - trained).norm()
