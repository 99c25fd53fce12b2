"""Multimodal checkpoints that are trained on text."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from nemo_sft import SFTDataModule, SFTModule, make_chat_model
from nemo_sft.audit.model import examine
from nemo_sft.modeling.models import load_adapter
from nemo_sft.modeling.towers import media_parts
from tests.serving import base, multimodal
from tests.serving.base import CHATS, FOREIGN
from tests.serving.multimodal import FAMILIES, INSTALLED, PROCESSOR_FILES
from tests.training import architectures, launching, runs, toy, two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:The adapter in")
IDS = torch.tensor([[5, 60, 7, 280]])
LORAS = {"whole": None, "all-linear": {"target_modules": "all-linear"}, "q_proj": {"target_modules": ["q_proj"]}}
PARTS = {
    "gemma3": ({"vision_tower"}, {"multi_modal_projector"}),
    "gemma4": ({"vision_tower", "audio_tower"}, {"embed_vision", "embed_audio"}),
    "mistral3": ({"vision_tower"}, {"multi_modal_projector"}),
    "qwen3_5": ({"visual"}, {"merger"}),
    "qwen2_5_vl": ({"visual"}, {"merger"}),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multimodal")
    for family in INSTALLED:
        multimodal.stored(folder / family, family)
    return folder


@pytest.fixture
def name(checkpoints, family):
    if family not in INSTALLED:
        pytest.skip(f"this transformers has no {family}")
    return str(checkpoints / family)


def lightning(model, lora, *callbacks, steps=2, thaw=False, **arguments):
    torch.manual_seed(0)
    module = SFTModule(model, 0.02, weight_decay=0.5, lora=lora)
    if thaw:
        as_released(module.model)
    data = SFTDataModule(
        CHATS * 4, tokenizer=base.tokenizer(), chat_template=base.CHATML, packing=False, batch_size=1, seq_length=96
    )
    runs.fit(module, data, *callbacks, max_steps=steps, **arguments)
    return module


def huggingface(folder, model, lora, steps=2, **arguments):
    options = {"peft_config": LoraConfig(**lora)} if lora else {}
    arguments |= {"weight_decay": 0.5, "ddp_find_unused_parameters": False}
    return base.trainer(folder, CHATS * 4, model, steps, arguments, packing=False, chat_template=base.CHATML, **options)


def as_released(model):
    """Earlier releases froze no tower."""
    for module in model.modules():
        for each in vars(module).pop("_nemo_sft_frozen_parameters", ()):
            module.get_parameter(each).requires_grad_(True)


def assert_whole(folder, name, trained=None):
    before, after = (AutoModelForImageTextToText.from_pretrained(each) for each in (name, folder))
    assert after.config.architectures == before.config.architectures
    old, new = before.state_dict(), after.state_dict()
    moved = [key for key in old if not torch.equal(old[key], new[key])]
    assert moved
    assert all("language_model" in key or "lm_head" in key for key in moved)
    assert {file: json.loads(Path(folder, file).read_text()) for file in PROCESSOR_FILES} == PROCESSOR_FILES
    assert AutoTokenizer.from_pretrained(folder).chat_template == base.CHATML
    if trained is not None:
        torch.testing.assert_close(after(IDS).logits, trained.eval()(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_towers_and_projectors_are_what_text_gives_no_gradient(family):
    model = multimodal.model(family)
    model.eval()(IDS, use_cache=False).logits.sum().backward()
    unused = {key for key, weight in model.named_parameters() if weight.grad is None}
    towers, projectors = ({key for key in unused if names & set(key.split("."))} for names in PARTS[family])
    assert towers | projectors == unused
    assert [set(part) for part in media_parts(model)] == [towers - projectors, projectors]
    adapted = media_parts(get_peft_model(model, LoraConfig(target_modules="all-linear")))
    assert [sum("lora_" not in key for key in part) for part in adapted] == [len(towers - projectors), len(projectors)]
    assert any("lora_" in key for key in adapted.towers)
    assert media_parts(toy.model()) == ({}, {})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_loader_follows_the_checkpoints_architecture(name, tmp_path):
    model, tokenizer, new = make_chat_model(name, name, FOREIGN)
    assert [type(model).__name__] == model.config.architectures
    assert examine(name, False, 32, None).vocabulary_size == len(base.tokenizer()) == new[0]
    module = SFTModule(model, 0.02, lora=LORAS["q_proj"])
    runs.fit(module, SFTDataModule(CHATS, tokenizer=tokenizer, packing=False, seq_length=96), max_steps=2)
    module.save_pretrained(tmp_path)
    torch.testing.assert_close(load_adapter(str(tmp_path))(IDS).logits, module.eval()(IDS).logits)
    assert examine(str(tmp_path), False, 32, None).vocabulary_size == len(tokenizer)


def test_a_processors_own_template_does_not_hide_the_trained_one(tmp_path):
    name = multimodal.stored(tmp_path / "base", "gemma3")
    for file in ("chat_template.json", "processor_config.json"):
        Path(name, file).write_text(json.dumps({"chat_template": FOREIGN}))
    lightning(name, None, steps=1).save_pretrained(tmp_path / "saved")
    holders = [file.name for file in (tmp_path / "saved").glob("*.j*") if "messages" in file.read_text()]
    assert sorted(holders) == ["chat_template.jinja", "tokenizer_config.json"]


def on_two_ranks(folder):
    results = {}
    for number, family in enumerate(INSTALLED):
        name = str(folder / family)
        for kind in LORAS if family == "gemma3" else [("all-linear", "q_proj", "whole")[number % 3]]:
            lora, out = LORAS[kind], folder / "out" / family / kind
            loaded = [AutoModelForImageTextToText.from_pretrained(name) for _ in range(2)]
            first, second = loaded if (number % 2 == 0) == (kind == "q_proj") else (name, name)
            module = lightning(first, lora, devices=2, strategy="ddp")
            module.save_pretrained(out / "lightning", merge=True)
            saving = {"save_strategy": "steps", "save_steps": 1, "ddp_backend": "gloo"}
            trainer = huggingface(out / "run", second, lora, **saving)
            trainer.train()
            trainer.save_model(out / "hf", merge=True)
            dist.barrier()
            results[family, kind] = [toy.weights(module), toy.weights(trainer.model)]
    # Loading an adapter thaws it, and DDP fails only in the second step.
    out = folder / "out" / "gemma3" / "q_proj" / "run"
    huggingface(out, str(folder / "gemma3"), LORAS["q_proj"], 4, ddp_backend="gloo").train(str(out / "checkpoint-2"))
    torch.save(results, folder / f"ddp-{dist.get_rank()}.pt")


def test_two_ranks_train_the_language_model_and_save_the_whole(checkpoints):
    _, (first, second) = launching.launch(__name__, "ddp", checkpoints)
    assert {family for family, _ in first} == set(INSTALLED)
    for (family, kind), weights in first.items():
        assert all(map(torch.equal, weights, second[family, kind]))
        for trainer in ("lightning", "hf"):
            assert_whole(checkpoints / "out" / family / kind / trainer, checkpoints / family)


RESUMED = [(family, "whole", False) for family in ("gemma3", "qwen3_5", "qwen2_5_vl")] + [
    (family, kind, True) for family in ("gemma3", "qwen3_5") for kind in ("whole", "all-linear")
]


@pytest.mark.parametrize(("family", "kind", "released"), RESUMED)
def test_lightning_resumes_exactly(name, kind, released, tmp_path):
    """Earlier releases loaded with AutoModelForCausalLM, which drops Qwen3.5's tower."""
    first = AutoModelForCausalLM.from_pretrained(name) if released else name
    whole = lightning(first, LORAS[kind], two_ranks.saver(tmp_path, 2), steps=4, thaw=released)
    resumed = lightning(name, LORAS[kind], steps=4, ckpt_path=tmp_path / "2.ckpt")
    assert torch.equal(toy.weights(resumed), toy.weights(whole))
    assert torch.equal(toy.weights(SFTModule.load_from_checkpoint(tmp_path / "4.ckpt", model=name)), toy.weights(whole))


@pytest.mark.parametrize(("family", "kind", "released"), RESUMED)
def test_packedtrainer_resumes_exactly(name, kind, released, tmp_path):
    first = AutoModelForCausalLM.from_pretrained(name) if released else name
    whole = huggingface(tmp_path, first, LORAS[kind], 4, save_strategy="steps", save_steps=2)
    if released:
        as_released(whole.model)
    whole.train()
    resumed = huggingface(tmp_path, name, LORAS[kind], 4)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(toy.weights(resumed.model), toy.weights(whole.model))
    if not released:
        assert_whole(tmp_path / "checkpoint-4", name, whole.model)


def test_a_mixture_of_experts_is_saved_under_other_names_too_and_resumes_exactly(tmp_path):
    def model():
        return architectures.build("mixtral", vocab_size=len(base.tokenizer()), router_jitter_noise=0.0)

    whole = huggingface(tmp_path, model(), None, 4, save_strategy="steps", save_steps=2)
    whole.train()
    resumed = huggingface(tmp_path, model(), None, 4)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(toy.weights(resumed.model), toy.weights(whole.model))


@pytest.mark.parametrize("family", ["gemma3"])
def test_the_best_checkpoint_is_loaded_at_the_end(name, tmp_path):
    steps = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = base.trainer(tmp_path, CHATS, name, 3, steps | best, eval_dataset=CHATS, chat_template=base.CHATML)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("-1")
    assert_whole(tmp_path / "checkpoint-1", name, trainer.model)


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_a_checkpoint_of_the_language_model_alone_is_refused_by_a_loaded_whole(name, tmp_path):
    huggingface(tmp_path, AutoModelForCausalLM.from_pretrained(name), None, 1, save_strategy="steps").train()
    with pytest.raises(ValueError, match="language model alone"):
        huggingface(tmp_path, AutoModelForImageTextToText.from_pretrained(name), None).train(True)


if __name__ == "__main__":
    on_two_ranks(Path(sys.argv[2]))
