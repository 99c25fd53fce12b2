"""Both trainers on images, in one process."""

import os

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

from nemo_sft import Mixture, PaddingCollator, SFTDataError, SFTDataModule, SFTModule, make_sft_dataset
from nemo_sft.images import processor as image_processor
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from tests.images import training
from tests.images.families import FAMILIES, TEMPLATES, ask, new_processor, picture, say, tiny_model, tiny_processor
from tests.images.training import assert_same, by_hand, chats, moved, part_of, rows, steps_of, weights
from tests.training import runs, toy, two_ranks

KINDS = "00t1t20t"
ALL_LINEAR = {"target_modules": "all-linear"}


def train(trainer, folder, family, data, model=None, lora=None, train_tower=False, steps=None, **options):
    """The model after an epoch, or after some steps; and each step's row numbers."""
    if trainer == "lightning":
        settings, limit = {"train_tower": train_tower, "lora": lora}, {"max_steps": steps or -1}
        module, taken = training.lightning(family, data, model=model, module=settings, trainer=limit, **options)
        return module.model, taken
    options |= {"train_tower": train_tower, "peft_config": lora and LoraConfig(**lora)}
    run = training.packed_trainer(folder, family, data, model, {"max_steps": steps or -1}, **options)
    run.train()
    return run.model, steps_of(run, run.state.global_step)


@pytest.fixture(params=["lightning", "huggingface"])
def trainer(request):
    return request.param


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    tiny_model("idefics3").save_pretrained(folder)
    new_processor("idefics3").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_the_steps_of_its_examples_one_by_one(family, tmp_path):
    """The tower is trained in one trainer and frozen in the other, by turns."""
    for number, trainer in enumerate(["lightning", "huggingface"], FAMILIES.index(family)):
        train_tower = number % 2 == 0
        model, steps = train(trainer, tmp_path, family, rows(KINDS), train_tower=train_tower, packing="by_length")
        assert sorted(toy.flat(steps)) == list(range(len(KINDS)))
        assert_same(weights(model), by_hand(family, KINDS, steps, train_tower=train_tower))
        assert ("tower" in moved(weights(tiny_model(family)), weights(model))) == train_tower


@pytest.mark.parametrize("options", [{}, {"share_prefixes": True}, {"streaming": True, "buffer_size": 3}], ids=str)
def test_packs_trees_and_streams_train_the_projector_and_not_the_tower(trainer, options, tmp_path):
    model, steps = train(trainer, tmp_path, "idefics3", rows(KINDS), steps=2, **options)
    assert max(map(len, steps)) > 1
    assert_same(weights(model), by_hand("idefics3", KINDS, steps))
    assert moved(weights(tiny_model("idefics3")), weights(model)) == {"projector", "language"}


def test_weights_hold_for_rows_with_images(trainer, tmp_path):
    factors = [0.5, 2, 1, 3, 0.25, 1, 1, 2]
    data = [row | {"weight": factor} for row, factor in zip(rows(KINDS), factors, strict=True)]
    model, steps = train(trainer, tmp_path, "llava", data)
    assert_same(weights(model), by_hand("llava", KINDS, steps, factors=factors))


def test_a_mixture_of_text_and_images(tmp_path):
    sources = {"text": rows("ttt"), "images": rows("ttt012")[3:]}
    run = training.packed_trainer(tmp_path, "llava", Mixture(sources), seq_length=64)
    run.train()
    origins = [run.origins(step) for step in range(run.state.global_step)]
    steps = [[each.row + 3 * ("images" in each.source) for each in step] for step in origins]
    assert_same(weights(run.model), by_hand("llava", "ttt012", steps))


def test_evaluation_and_predictions(tmp_path):
    model, every = tiny_model("idefics3"), chats(KINDS)
    expected = training.mean_loss(model, "idefics3", every).item()
    data = SFTDataModule(None, rows(KINDS), tokenizer=tiny_processor("idefics3"), seq_length=training.WIDTH)
    assert runs.lightning().validate(SFTModule(model), data)[0]["val_loss"] == pytest.approx(expected, rel=1e-5)
    run = training.packed_trainer(tmp_path, "idefics3", None, eval_dataset=rows(KINDS))
    assert run.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    for logits, chat in zip(run.predict(rows(KINDS)).predictions, every, strict=True):
        own = model(**training.processors_own(tiny_processor("idefics3"), [chat])).logits[0, :-1].detach()
        np.testing.assert_allclose(logits[: len(own)], own, atol=1e-4)


def test_a_loader_of_the_users_own_trains_the_projector():
    processor, module = tiny_processor("llava"), runs.sgd_module(tiny_model("llava"))
    loader = DataLoader(make_sft_dataset(rows("0tt1"), processor), 1, collate_fn=PaddingCollator(processor))
    runs.lightning(max_epochs=1).fit(module, loader)
    assert_same(weights(module.model), by_hand("llava", "0tt1", [[0], [1], [2], [3]]))


def test_a_projector_that_came_frozen_stays_so(trainer, tmp_path):
    model = tiny_model("llava")
    model.model.multi_modal_projector.requires_grad_(False)
    train(trainer, tmp_path, "llava", rows("01"), model)
    assert moved(weights(tiny_model("llava")), weights(model)) == {"language"}


@pytest.mark.parametrize("train_tower", [False, True])
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_lora_is_on_the_tower_only_if_that_is_trained(trainer, family, train_tower, tmp_path):
    options = {"lora": ALL_LINEAR, "train_tower": train_tower, "packing": "by_length"}
    model, _ = train(trainer, tmp_path, family, rows("01"), **options)
    model.save_pretrained(tmp_path / "adapter")
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    parts = {"language", "projector", *(["tower"] * train_tower)}
    assert {part_of(name) for name in saved} == parts
    assert {part_of(name) for name, weight in saved.items() if "lora_B" in name and weight.any()} == parts
    assert_same(weights(PeftModel.from_pretrained(tiny_model(family), tmp_path / "adapter")), weights(model))


@pytest.mark.parametrize(
    ("kinds", "options", "message"),
    [
        ("tt", {"train_tower": True}, "training data has none"),
        ("01", {"train_tower": True, "lora": {"target_modules": ["o_proj"]}}, "no adapter is on it"),
        ("01", {"lora": {"target_modules": ["q_proj", "fc1"]}}, "'fc1' names only layers of the vision tower"),
        ("01", {"lora": {"target_modules": r".*vision.*q_proj"}}, "names only layers of the vision tower"),
        ("01", {"train_tower": "yes"}, "train_tower"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(trainer, kinds, options, message, tmp_path):
    with pytest.raises(SFTDataError, match=message):
        train(trainer, tmp_path, "idefics3", rows(kinds), **options)


def test_train_tower_is_refused_for_a_model_of_text():
    with pytest.raises(SFTDataError, match="needs a model with a vision tower"):
        SFTModule(toy.model(), train_tower=True)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_a_frozen_tower_keeps_no_activations(family, tmp_path):
    """Checkpointing makes the output of every embedding need a gradient, the tower's too."""
    model, in_graph = tiny_model(family), []
    model.enable_input_require_grads()
    run = training.packed_trainer(tmp_path, family, rows("01"), model, peft_config=LoraConfig(**ALL_LINEAR))
    layer = next(each for name, each in model.named_modules() if name.endswith("encoder.layers.1.mlp"))
    layer.register_forward_hook(lambda module, _, output: in_graph.append((module.training, output.requires_grad)))
    run.train()
    assert {kept for in_training, kept in in_graph if in_training} == {False}


@pytest.mark.parametrize("settings", [{"train_tower": True}, {"lora": ALL_LINEAR}], ids=str)
def test_lightning_resumes_and_reloads_with_the_setting(stored, settings, tmp_path):
    def fit(*callbacks, **trainer):
        torch.manual_seed(0)
        options = {"model": stored, "module": settings | {"optimizer": None, "lr": 0.01}, "tokenizer": stored}
        return training.lightning("idefics3", rows(KINDS), *callbacks, trainer={"max_steps": 3} | trainer, **options)[0]

    whole = fit(two_ranks.saver(tmp_path, 1), max_epochs=2)
    assert torch.equal(toy.weights(fit(ckpt_path=tmp_path / "1.ckpt", max_epochs=2)), toy.weights(whole))
    loaded = SFTModule.load_from_checkpoint(tmp_path / "3.ckpt")
    assert torch.equal(toy.weights(loaded), toy.weights(whole))
    trained = {part_of(name) for name, weight in loaded.named_parameters() if weight.requires_grad}
    assert ("tower" in trained) == ("train_tower" in settings)


@pytest.mark.parametrize("settings", [{"train_tower": True}, {"peft_config": LoraConfig(**ALL_LINEAR)}], ids=list)
def test_packedtrainer_resumes_exactly(stored, settings, tmp_path):
    def run(checkpoint=None):
        arguments = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
        trainer = training.packed_trainer(tmp_path, "idefics3", rows(KINDS), stored, arguments, **settings)
        trainer.train(checkpoint)
        return toy.weights(trainer.model)

    assert torch.equal(run(), run(str(tmp_path / "checkpoint-1")))


def test_a_named_model_brings_its_processor_and_prepared_rows_get_a_loaded_ones(stored, tmp_path):
    prepared = make_sft_dataset(rows(KINDS), stored)
    for model, data in [(stored, rows(KINDS)), (AutoModelForImageTextToText.from_pretrained(stored), prepared)]:
        trained, steps = train("huggingface", tmp_path, "idefics3", data, model, processing_class=None)
        assert_same(weights(trained), by_hand("idefics3", KINDS, steps))


@pytest.mark.parametrize("saver", ["lightning", "checkpoint", "huggingface"])
def test_the_saved_folder_has_the_processor_and_the_template_that_were_trained(stored, saver, tmp_path):
    processor, template = AutoProcessor.from_pretrained(stored), TEMPLATES["idefics3"].replace("<s>", "<s>Look. ")
    processor.image_processor.do_image_splitting = False
    options, folder = {"chat_template": template}, tmp_path / "saved"
    if saver == "huggingface":
        run = training.packed_trainer(folder, "idefics3", rows("01"), stored, processing_class=processor, **options)
        run.train()
        run.save_model()
    else:
        module, _ = training.lightning("idefics3", rows("01"), model=stored, tokenizer=processor, **options)
        if saver == "checkpoint":
            module.trainer.save_checkpoint(tmp_path / "last.ckpt")
            module = SFTModule.load_from_checkpoint(tmp_path / "last.ckpt")
        module.save_pretrained(folder)
    served, chat = pipeline("image-text-to-text", folder), [ask(picture(0), "Is it?")]
    assert served.processor.chat_template == template
    trained = make_sft_dataset([{"messages": [*chat, say("no")]}], processor, **options)[0]["input_ids"]
    (prompt,) = served.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)
    assert list(prompt) == trained[: len(prompt)]
    assert served(text=chat, max_new_tokens=2)[0]["generated_text"][-1]["role"] == "assistant"


@pytest.mark.parametrize("changed", [False, True])
def test_an_adapter_with_image_settings_of_its_own_is_warned_of(stored, changed, tmp_path, recwarn):
    processor = AutoProcessor.from_pretrained(stored)
    processor.image_processor.do_image_splitting ^= changed
    options = {"processing_class": processor, "peft_config": LoraConfig(**ALL_LINEAR)}
    training.packed_trainer(tmp_path / "saved", "idefics3", rows("01"), stored, **options).save_model()
    assert any("other image settings" in str(each.message) for each in recwarn) == changed


@pytest.mark.parametrize("streaming", [False, True])
def test_workers_make_the_pixels(streaming, monkeypatch):
    def batches(**options):
        data = SFTDataModule(rows(KINDS), tokenizer=tiny_processor("llava"), seq_length=64, **options)
        return [batch["pixel_values"] for batch in data.train_dataloader() if "pixel_values" in batch]

    def elsewhere(file, here=os.getpid(), decode=image_processor.pixels_of):  # noqa: B008
        assert os.getpid() != here
        return decode(file)

    expected = batches(streaming=streaming)
    monkeypatch.setattr(image_processor, "pixels_of", elsewhere)
    assert expected
    torch.testing.assert_close(batches(streaming=streaming, num_workers=1), expected)


@pytest.mark.parametrize("form", [{}, {"share_prefixes": True}, {"packing": "by_length"}, {"packing": False}], ids=str)
def test_ranks_get_as_many_images(form):
    """The rows of text are both longer and shorter than those with images, so lengths alone would deal otherwise."""
    processor = tiny_processor("idefics3")
    with_image = [{"messages": [ask(picture(seed, (48, 48)), "?"), say("no")]} for seed in range(2)]
    length = len(make_sft_dataset(with_image, processor)[0]["input_ids"])
    texts = [{"input_ids": [9 + more] * (length + more), "labels": [9 + more] * (length + more)} for more in (3, -3)]
    mixture = Mixture({"images": with_image, "text": texts})
    plan = (
        SFTDataModule(mixture, tokenizer=processor, seq_length=length + 8, shuffle=False, **form)
        .train_dataloader()
        .plan
    )
    for rank in range(2):
        assert ["pixel_values" in batch for batch in BatchLoader(plan, Geometry(rank, 2, 2))] == [True, False]
