"""What a named model gets on a GPU. The trainers are told that the CPU is one; tests/gpu has the real thing."""

import warnings

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from nemo_sft import PackedTrainer, PaddingCollator, SFTModule
from nemo_sft.modeling.precision import auto_padding, choose_precision
from tests.training import runs, toy

HALF, FULL = torch.bfloat16, torch.float32
EXAMPLES = toy.rows(8)


@pytest.fixture
def h100(monkeypatch):
    for module in ("modeling.models", "trainers.lightning.saving", "trainers.huggingface.sft_config"):
        monkeypatch.setattr(f"nemo_sft.{module}.capability_of", lambda device: 9)


def stored(folder, dtype=HALF):
    toy.model().to(dtype).save_pretrained(folder / "base")
    return str(folder / "base")


def types(model):
    return {(weight.requires_grad, weight.dtype) for weight in model.parameters()}


@pytest.mark.parametrize(
    ("asked", "capability", "sharded", "expected"),
    [
        (None, 9, False, ("bf16", HALF, False)),
        (None, 7, False, ("no", FULL, False)),
        (None, None, False, ("no", FULL, False)),
        ("no", 8, False, ("no", FULL, True)),
        ("fp16", 9, False, ("fp16", FULL, False)),
        ("bf16", None, False, ("bf16", FULL, False)),
        ("bf16", 9, True, ("bf16", FULL, False)),
    ],
)
def test_a_choice_holds_and_the_default_follows_the_device(asked, capability, sharded, expected):
    assert choose_precision(asked, capability, stored_in_bf16=True, sharded=sharded) == expected


@pytest.mark.parametrize(
    ("dtype", "lora", "frozen"),
    [(HALF, {}, HALF), (FULL, {}, FULL), (HALF, {"modules_to_save": ["lm_head"]}, FULL), (HALF, None, None)],
)
def test_only_frozen_weights_that_lose_nothing_are_kept_in_bf16(h100, tmp_path, dtype, lora, frozen):
    name = stored(tmp_path, dtype)
    module = SFTModule(name, 0.01, lora=lora)
    runs.fit(module, toy.data(EXAMPLES), max_steps=2, precision="bf16-mixed")
    config = None if lora is None else LoraConfig(**lora)
    trainer = runs.packed_trainer(tmp_path, EXAMPLES, name, {"bf16": True, "max_steps": 2}, peft_config=config)
    trainer.train()
    assert types(module) == types(trainer.model) == {(True, FULL), (False, frozen)} - {(False, None)}


def test_float32_holds_and_is_pointed_out_for_a_named_model_only(h100, tmp_path, monkeypatch):
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    name = stored(tmp_path)
    module = SFTModule(name, lora={})
    runs.fit(module, toy.data(EXAMPLES), max_steps=1, precision="bf16-mixed")
    with pytest.warns(UserWarning, match='precision="bf16-mixed"'):
        runs.fit(module, toy.data(EXAMPLES), max_steps=1)
    with pytest.warns(UserWarning, match="bf16=True"):
        trainer = runs.packed_trainer(tmp_path, EXAMPLES, name, peft_config=LoraConfig())
    assert types(module) == types(trainer.model) == {(True, FULL), (False, FULL)}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model will train in float32")
        runs.packed_trainer(tmp_path, EXAMPLES)
        runs.fit(SFTModule(toy.model()), toy.data(EXAMPLES), max_steps=1)


def test_a_type_in_the_loading_settings_holds(h100, tmp_path):
    trl = pytest.importorskip("trl")
    config = trl.SFTConfig(str(tmp_path), use_cpu=True, model_init_kwargs={"dtype": FULL}, report_to=[])
    trainer = PackedTrainer(stored(tmp_path), config, processing_class=toy.tokenizer(), peft_config=LoraConfig())
    assert types(trainer.model) == {(True, FULL), (False, FULL)}


def test_auto_pads_only_where_cudnn_plans_for_each_shape():
    padded = [auto_padding(capability, "sdpa", None) for capability in (None, 8, 9, 10, 12)]
    assert padded == [None, None, 128, 128, None]
    assert auto_padding(9, "flash_attention_2", None) is None
    assert [auto_padding(9, "sdpa", width) for width in (0, 1000, 1024)] == [None, None, 128]


def test_auto_reaches_the_batches(h100, tmp_path):
    def width(model, **options):
        trainer = runs.packed_trainer(tmp_path, EXAMPLES, model, pad_to_multiple_of="auto", **options)
        return {batch["input_ids"].shape[1] for batch in trainer.get_train_dataloader()}

    name = stored(tmp_path, FULL)
    sdpa, eager = (AutoModelForCausalLM.from_pretrained(name, attn_implementation=each) for each in ("sdpa", "eager"))
    assert width(sdpa, packing=False) == {128}
    assert max(width(eager, packing=False)) <= 32
    assert width(sdpa, packing=True) == {32}
    assert width(sdpa, data_collator=PaddingCollator(toy.tokenizer(), pad_to_multiple_of=40)) == {40}
