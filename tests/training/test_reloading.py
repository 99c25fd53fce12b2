"""Loading an SFTModule from its checkpoint."""

import io
from functools import partial

import numpy as np
import peft
import pytest
import torch

from nemo_sft import SFTModule
from nemo_sft.core.errors import OptionError
from tests.training import runs, toy

LORA = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]}
IDS = torch.tensor([[5, 6, 7, 8]])
load = partial(SFTModule.load_from_checkpoint, **runs.WEIGHTS_ONLY)


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    toy.model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


def trained(module, folder):
    runs.fit(module, toy.data(toy.dataset(8)), max_steps=2)
    module.trainer.save_checkpoint(path := folder / "last.ckpt")
    torch.load(path, weights_only=True)
    return path


@pytest.fixture(scope="module")
def adapted(name, tmp_path_factory):
    module = SFTModule(name, 0.1, lora=LORA)
    return module, trained(module, tmp_path_factory.mktemp("adapted"))


def assert_same_logits(loaded, module):
    assert torch.equal(loaded.eval()(IDS).logits, module.eval()(IDS).logits)


def test_a_model_given_by_name_needs_no_arguments(name, tmp_path):
    lora = LORA | {"target_modules": {"q_proj", "v_proj"}, "task_type": peft.TaskType.CAUSAL_LM}
    settings = {"weight_decay": 0.5, "schedule": "cosine", "warmup_steps": 1, "label_smoothing": 0.1}
    module = SFTModule(name, 0.3, lora=lora, gradient_checkpointing=True, **settings)
    module.lr = 0.2
    path = trained(module, tmp_path)
    for loaded in (load(path), load(io.BytesIO(path.read_bytes()))):
        assert_same_logits(loaded, module)
        assert {key: getattr(loaded, key) for key in [*settings, "lr"]} == settings | {"lr": 0.2}
        assert any(getattr(part, "gradient_checkpointing", False) for part in loaded.modules())
    assert load(path, lr=0.7).lr == 0.7
    # LightningCLI would put these in place of the YAML's settings.
    assert "hyper_parameters" not in torch.load(path, weights_only=True)


def test_torchs_optimisers_come_back_and_another_is_asked_for(name, tmp_path):
    def reloaded(optimizer, lr=0.25):
        made = load(trained(SFTModule(name, lr, optimizer=optimizer), tmp_path)).configure_optimizers()
        return type(made), made.defaults["lr"], made.defaults.get("momentum")

    assert reloaded(torch.optim.SGD) == (torch.optim.SGD, 0.25, 0)
    assert reloaded(lambda weights: torch.optim.SGD(weights, 0.5, 0.9), np.float64(1)) == (torch.optim.SGD, 0.5, 0.9)
    path = trained(SFTModule(name, optimizer=type("SGD", (torch.optim.SGD,), {})), tmp_path)
    loaded = load(path)
    with pytest.raises(OptionError, match="pass optimizer="):
        loaded.configure_optimizers()
    assert type(load(path, optimizer=None).configure_optimizers()) is torch.optim.AdamW


def test_a_model_given_as_an_object_is_asked_for(tmp_path):
    module = SFTModule(toy.model(), 0.1, lora=LORA)
    path = trained(module, tmp_path)
    with pytest.raises(OptionError, match=r"given as an object.*model=\.\.\."):
        load(path)
    assert_same_logits(load(path, model=toy.model()), module)
    assert_same_logits(load(path, model=peft.get_peft_model(toy.model(), peft.LoraConfig(**LORA))), module)
    with pytest.raises(OptionError, match="lora_alpha is 4 there and 8 here"):
        load(path, model=peft.get_peft_model(toy.model(), peft.LoraConfig(**LORA | {"lora_alpha": 8})))


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (LORA | {"r": 4}, "r is 2 there and 4 here"),
        (LORA | {"lora_alpha": 8}, "lora_alpha is 4 there and 8 here"),
        (LORA | {"use_rslora": True}, "use_rslora is False there and True here"),
        (LORA | {"target_modules": ["q_proj"]}, r"target_modules is \['q_proj', 'v_proj'\] there and \['q_proj'\]"),
        (None, "it has lora={.*'r': 2.*this module has lora=None"),
    ],
)
def test_other_lora_settings_are_refused_by_name(name, adapted, lora, message):
    with pytest.raises(OptionError, match=message):
        load(adapted[1], lora=lora, strict=False)
    with pytest.raises(OptionError, match=message):
        runs.fit(SFTModule(name, lora=lora), toy.data(toy.dataset(8)), ckpt_path=adapted[1], max_steps=3)


def test_the_same_targets_may_be_spelt_otherwise(name, adapted):
    module, path = adapted
    assert_same_logits(load(path, lora=LORA | {"target_modules": r".*\.[qv]_proj"}), module)
    assert len(runs.fit(SFTModule(name, lora=LORA), toy.data(toy.dataset(8)), ckpt_path=path, max_steps=3).steps) == 1


def test_a_checkpoint_without_arguments_is_judged_by_its_weights(name, adapted, tmp_path):
    checkpoint = torch.load(adapted[1], weights_only=True)
    del checkpoint["nemo_sft_module"]
    torch.save(checkpoint, path := tmp_path / "old.ckpt")
    assert_same_logits(load(path, model=name, lora=LORA), adapted[0])
    for arguments, message in [
        ({}, "holds no arguments"),
        ({"model": name}, "this module has lora=None"),
        ({"model": name, "lora": LORA | {"r": 4}}, "r is 2 there and 4 here"),
    ]:
        with pytest.raises(OptionError, match=message):
            load(path, **arguments)


@pytest.mark.parametrize("lora", [None, LORA])
def test_resized_embeddings_load_back(name, tmp_path, lora):
    module = SFTModule(name, 0.1, lora=lora)
    module.model.resize_token_embeddings(toy.VOCABULARY + 3, mean_resizing=False)
    path = trained(module, tmp_path)
    assert_same_logits(load(path), module)
    assert len(runs.fit(SFTModule(name, lora=lora), toy.data(toy.dataset(8)), ckpt_path=path, max_steps=3).steps) == 1
    with pytest.raises(OptionError, match=r"resize_token_embeddings\(515\)"):
        load(path, model=toy.model())
    with pytest.raises(OptionError, match="LoRA settings"):
        load(path, lora=None if lora else LORA)


def test_embeddings_that_an_adapter_wraps_must_be_resized_first(name, tmp_path):
    def resized():
        (network := toy.model()).resize_token_embeddings(toy.VOCABULARY + 3, mean_resizing=False)
        return network

    module = SFTModule(resized(), 0.1, lora=LORA | {"modules_to_save": ["embed_tokens", "lm_head"]})
    path = trained(module, tmp_path)
    with pytest.raises(OptionError, match=r"resize_token_embeddings\(515\)"):
        load(path, model=name)
    assert_same_logits(load(path, model=resized()), module)


def test_subclasses_keep_their_own_constructors(name, adapted):
    class Forwarding(SFTModule):
        def __init__(self, *args, token=None, **kwargs):
            super().__init__(*args, **kwargs)

    class Fixed(SFTModule):
        def __init__(self, **kwargs):
            super().__init__(name, lora=LORA, **kwargs)

    for kind in (Forwarding, Fixed):
        assert_same_logits(kind.load_from_checkpoint(adapted[1]), adapted[0])
