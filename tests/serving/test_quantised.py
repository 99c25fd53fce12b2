"""Training and merging quantised models, with the CPU backend of bitsandbytes."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig, FineGrainedFP8Config

from nemo_sft import SFTDataModule, SFTModule, make_chat_model
from nemo_sft.modeling.towers import media_parts
from tests.serving import base, multimodal
from tests.serving.base import CHATML, CHATS, FOREIGN
from tests.training import architectures, runs

IDS = torch.tensor([[5, 60, 7, 80, 2]])
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
LORA = {"target_modules": "all-linear"}


def bitsandbytes(**settings):
    pytest.importorskip("bitsandbytes")
    return BitsAndBytesConfig(**settings)


def fit(module, tokenizer=None, **arguments):
    tokenizer = tokenizer or base.tokenizer()
    data = SFTDataModule(CHATS, tokenizer=tokenizer, chat_template=tokenizer.chat_template or CHATML, seq_length=96)
    runs.fit(module, data, **{"max_steps": 3} | arguments)
    return module


def logits(model):
    # In evaluation mode, bitsandbytes may repack its weights for a kernel that computes in bfloat16.
    with torch.no_grad():
        return model.train()(IDS.to(model.device)).logits.float().cpu()


def test_a_model_in_8_bits_packs_although_its_outliers_depend_on_the_batch(tmp_path):
    options = {
        "quantization_config": bitsandbytes(load_in_8bit=True, llm_int8_threshold=2.0),
        "peft_config": LoraConfig(**LORA),
    }
    trainer = base.trainer(tmp_path, CHATS, base.stored(tmp_path / "base"), 1, chat_template=CHATML, **options)
    trainer.train()
    assert "seq_idx" in next(iter(trainer.get_train_dataloader()))
    assert {module.state.threshold for module in trainer.model.modules() if "state" in vars(module)} == {2.0}


def assert_merged(folder, trained, before, tolerance=1e-4):
    saved = AutoModelForCausalLM.from_pretrained(folder)
    assert "quantization_config" not in json.loads(Path(folder, "config.json").read_text())
    assert {weight.dtype for weight in load_file(Path(folder, "model.safetensors")).values()} == {torch.float32}
    torch.testing.assert_close(logits(saved), logits(trained), rtol=0, atol=tolerance)
    assert (logits(saved)[..., : before.shape[-1]] - before).abs().max() > 10 * tolerance


@pytest.mark.parametrize(
    ("settings", "lora", "tolerance"),
    [
        (NF4, {}, 1e-4),
        (NF4, {"use_dora": True, "modules_to_save": ["lm_head"]}, 1e-4),
        ({"load_in_8bit": True}, {}, 0.03),  # It rounds activations too.
    ],
)
def test_packedtrainer_merges_into_dequantised_weights_and_trains_on(tmp_path, settings, lora, tolerance):
    options = {"quantization_config": bitsandbytes(**settings), "peft_config": LoraConfig(**LORA, **lora)}
    name = base.stored(tmp_path / "base", attention_bias=True)
    trainer = base.trainer(tmp_path, CHATS, name, 5, chat_template=CHATML, packing=False, **options)
    before = logits(trainer.model)
    trainer.train()
    trained, random = logits(trainer.model), torch.get_rng_state()
    trainer.save_model(tmp_path / "merged", merge=True)
    assert torch.equal(torch.get_rng_state(), random)
    assert torch.equal(logits(trainer.model), trained)
    assert trainer.model.config.quantization_config is not None
    assert_merged(tmp_path / "merged", trainer.model, before, tolerance)


def test_lightning_merges_a_checkpoint_stored_in_four_bits_with_its_new_tokens(tmp_path):
    name = base.stored(tmp_path / "base", tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=bitsandbytes(**NF4)
    ).save_pretrained(name)
    with pytest.raises(ValueError, match="Add LoRA"):
        fit(SFTModule(name))
    model, tokenizer, _ = make_chat_model(name, name, FOREIGN)
    before, module = logits(model), fit(SFTModule(model, 0.02, lora=LORA), tokenizer)
    module.save_pretrained(tmp_path / "merged", merge=True)
    assert_merged(tmp_path / "merged", module.model, before)


def test_quantising_by_name_leaves_the_tower_as_it_was(tmp_path):
    name = multimodal.stored(tmp_path / "base", "gemma3")
    options = {"quantization_config": bitsandbytes(**NF4), "peft_config": LoraConfig(**LORA)}
    trainer = base.trainer(tmp_path, CHATS, name, 3, chat_template=CHATML, **options)
    before = logits(trainer.model)
    assert trainer.model.get_decoder().layers[0].mlp.up_proj.weight.dtype == torch.uint8
    trainer.train()
    trainer.save_model(tmp_path / "merged", merge=True)
    assert_merged(tmp_path / "merged", trainer.model, before)
    old, new = (media_parts(AutoModelForImageTextToText.from_pretrained(each)) for each in (name, tmp_path / "merged"))
    torch.testing.assert_close(new, old, rtol=0, atol=0)


class Rounded(nn.Linear):
    """A layer as other libraries make them: whole numbers and a scale."""

    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features)
        self.scale = float(layer.weight.detach().abs().max()) / 7
        self.weight = nn.Parameter((layer.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, states):
        return nn.functional.linear(states, self.weight * self.scale, self.bias)


def test_a_layer_of_another_library_is_read_by_trying_it(tmp_path):
    model = base.model()
    model.model.layers[0].mlp.up_proj = Rounded(model.model.layers[0].mlp.up_proj)
    model.model.layers[0].mlp.up_proj.bias = None
    before, module = logits(model), fit(SFTModule(model, 0.02, lora=LORA))
    module.save_pretrained(tmp_path, merge=True)
    assert_merged(tmp_path, module.model, before)


def test_what_cannot_be_merged_is_said_before_the_first_step(tmp_path):
    model = base.model()
    model.model.layers[0].mlp.blocks = nn.Parameter(torch.zeros(2, 2, 2, dtype=torch.uint8), requires_grad=False)
    trainer = base.trainer(tmp_path, CHATS, model, chat_template=CHATML, peft_config=LoraConfig())
    with pytest.warns(UserWarning, match="cannot be saved with merge=True"):
        trainer.get_train_dataloader()
    with pytest.raises(ValueError, match=r"layers\.0\.mlp is quantised"):
        trainer.save_model(merge=True)


def restore(name, weights, quantization_config):
    save_file(weights, Path(name, "model.safetensors"), {"format": "pt"})
    config = json.loads(Path(name, "config.json").read_text())
    Path(name, "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


def assert_trains_whole(name, expected, folder):
    module = SFTModule(name, 0.02)
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    for key, weight in expected.items():
        assert torch.equal(module.model.get_parameter(key), weight)
    before = logits(module.model)
    data = SFTDataModule(CHATS, tokenizer=base.tokenizer(), chat_template=CHATML, seq_length=96, packing=False)
    runs.fit(module, data, max_steps=2)
    assert not any(torch.equal(module.model.get_parameter(key), weight) for key, weight in expected.items())
    module.save_pretrained(folder)
    assert_merged(folder, module.model, before)


def test_a_checkpoint_in_fp8_is_trained_as_floats(tmp_path):
    name = base.stored(tmp_path / "base")
    weights, expected = load_file(Path(name, "model.safetensors")), {}
    for key in [key for key in weights if key.endswith("proj.weight")]:
        weights[key] = (weights[key] * 64).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = torch.full([size // 8 for size in weights[key].shape], 1 / 64)
        expected[key] = weights[key].float() / 64
    restore(name, weights, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]})
    if hasattr(FineGrainedFP8Config(), "dequantize"):
        assert_trains_whole(name, expected, tmp_path / "saved")
    else:
        with pytest.raises(ValueError, match="stored in FP8"):
            SFTModule(name)


def test_a_checkpoint_in_mxfp4_is_trained_as_floats(tmp_path):
    name, expected = tmp_path / "base", {}
    architectures.build("gpt_oss", vocab_size=len(base.tokenizer()), intermediate_size=32).save_pretrained(name)
    weights = load_file(name / "model.safetensors")
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        # Each byte holds 0.5 and then -1, which the scale divides by 16.
        weights[f"{key}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0xA1, dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
        expected[key] = torch.tensor([0.5, -1]).repeat(inputs // 2)[None, :, None].expand(experts, -1, outputs) / 16
    restore(name, weights, {"quant_method": "mxfp4"})
    assert_trains_whole(name, expected, tmp_path / "saved")
