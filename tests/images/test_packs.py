"""Packs and trees of images give the loss and the gradients of their examples, run one by one by the model itself."""

import logging
import pickle
import re
from functools import cache

import pytest
import torch
from lightning import LightningModule
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Trainer

from nemo_sft import (
    PackedTrainer,
    PackingCollator,
    PaddingCollator,
    SFTDataModule,
    SFTModule,
    check_dataset,
    check_isolation,
    example_logprobs,
    make_sft_dataset,
    token_mean_loss,
    use_packed_attention,
)
from nemo_sft.batching.layouts import count_targets, is_tree
from nemo_sft.core.errors import OptionError, PackingLeakError
from nemo_sft.modeling.isolation import why_no_packs
from tests.images import families
from tests.images.families import FAMILIES, ask, picture, processors_own, say, tiny_model, tiny_processor
from tests.training import runs

WIDE, TALL, SQUARE = picture(0, (48, 16)), picture(1, (20, 44)), picture(2, (30, 30))
CHATS = [
    [ask(WIDE, "What is it?"), say("A flag.")],
    [ask(WIDE, "What is its colour?"), say("Red.")],
    [ask(WIDE, "What is it?"), say("A banner, or so.")],
    # Its ids are those of the first.
    [ask(picture(3, WIDE.size), "What is it?"), say("A flag.")],
    [ask("No image here. Is there?"), say("No, there is none.")],
    [ask("Look: ", TALL, " and ", SQUARE, " differ?"), say("Yes.")],
    [ask("Look: ", TALL, " and ", WIDE, " agree?"), say("No.")],
    [ask(SQUARE, "One?"), say("One."), ask("And ", TALL, "?"), say("Two.")],
]
WIDTH = 512
LAID_OUT = ("gemma3", "qwen2_5_vl", "qwen3_vl")
TRAINERS = ["lightning", "transformers"]


def rows(chats=CHATS):
    return [{"messages": chat} for chat in chats]


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def one_by_one(model, processor, chats):
    """The mean loss and its gradients, from the processor's own batches and the model's own loss."""
    labels = [torch.tensor([row["labels"]]) for row in make_sft_dataset(rows(chats), processor, shift_labels=False)]
    counts, total = [int((each != -100).sum()) for each in labels], 0.0
    for chat, own, count in zip(chats, labels, counts, strict=True):
        loss = model(**processors_own(processor, [chat]), labels=own, use_cache=False).loss * count / sum(counts)
        loss.backward()
        total += loss.item()
    return total, gradients(model)


@cache
def expected(family):
    return one_by_one(tiny_model(family).train(), tiny_processor(family), CHATS)


def summed(model, batches, loss_of=lambda model, batch: token_mean_loss(LightningModule(), model, batch)):
    total, targets = 0.0, sum(map(count_targets, batches))
    for batch in batches:
        (loss := loss_of(model, batch) * count_targets(batch) / targets).backward()
        total += loss.item()
    return total, gradients(model)


def assert_exact(found, reference, tolerance=2e-5):
    assert found[0] == pytest.approx(reference[0], rel=1e-5)
    assert found[1].keys() == reference[1].keys()
    assert any("vision" in name or "visual" in name for name in reference[1])
    largest = max(each.norm() for each in reference[1].values())
    for name, gradient in reference[1].items():
        # Some gradients, as of a key's bias, are zero but for rounding.
        assert (found[1][name] - gradient).norm() <= tolerance * (gradient.norm() + 0.01 * largest), name


def batches_of(family, chats=CHATS, **options):
    data = SFTDataModule(rows(chats), tokenizer=tiny_processor(family), **{"seq_length": WIDTH} | options)
    return list(data.train_dataloader())


def switched(family, attention="sdpa"):
    model = tiny_model(family, attention).train()
    assert use_packed_attention(model)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("share", [False, True], ids=["packs", "trees"])
def test_batches_of_several_padded_rows_are_exact(family, share):
    batches = batches_of(family, share_prefixes=share, batch_size=2, seq_length=192, pad_to_multiple_of=16)
    assert max(len(batch["input_ids"]) for batch in batches) == 2
    assert_exact(summed(switched(family), batches), expected(family))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("share", [False, True], ids=["packs", "trees"])
def test_one_row_is_exact_with_eager_attention_and_checkpointing(family, share):
    model = switched(family, "eager")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    (batch,) = batches_of(family, share_prefixes=share, seq_length=1024)
    assert_exact(summed(model, [batch]), expected(family))


@pytest.mark.parametrize("family", LAID_OUT)
def test_packs_of_one_example_or_of_text_alone_are_exact(family):
    """A model makes other masks for a row that does not restart."""
    dataset, collate = make_sft_dataset(rows(), tiny_processor(family)), PackingCollator(tiny_processor(family))
    assert_exact(summed(switched(family), [collate([row]) for row in dataset]), expected(family))


@pytest.mark.parametrize("share", [False, True], ids=["packs", "trees"])
def test_a_window_that_is_shorter_than_an_image_is_exact_or_refused(share):
    def narrow():
        config = families._config("gemma3")
        config.text_config.sliding_window = 3
        model = AutoModelForImageTextToText.from_config(config)
        model.load_state_dict(tiny_model("gemma3").state_dict())
        return model.train()

    model = narrow()
    assert use_packed_attention(model)
    try:
        found = summed(model, batches_of("gemma3", share_prefixes=share))
    except PackingLeakError:
        assert families.transformers.__version__ < "5"  # There, the slots see each other beyond the window too.
    else:
        assert_exact(found, one_by_one(narrow(), tiny_processor("gemma3"), CHATS))


@pytest.mark.parametrize("family", ["idefics3", *LAID_OUT])
def test_each_example_has_its_own_log_probability(family):
    processor, model = tiny_processor(family), switched(family)
    dataset = list(make_sft_dataset(rows(), processor))
    alone = [example_logprobs(tiny_model(family), PaddingCollator(processor)([row])) for row in dataset[3:6]]
    torch.testing.assert_close(example_logprobs(model, PackingCollator(processor)(dataset[3:6])), torch.cat(alone))


def test_the_real_smolvlm_is_exact(smolvlm_loads):
    """With one layer of its tower, which would otherwise take a minute."""
    processor, chats = families.smolvlm_processor(), [CHATS[0], CHATS[1], CHATS[4], [ask("And ", TALL), say("Tall.")]]
    model = AutoModelForImageTextToText.from_pretrained(families.SMOLVLM, dtype=torch.float32).train()
    del model.model.vision_model.encoder.layers[1:]
    reference = one_by_one(model, processor, chats)
    for share, tiles in ((False, 3), (True, 2)):
        model.zero_grad()
        data = SFTDataModule(rows(chats), tokenizer=processor, seq_length=320, share_prefixes=share)
        (batch,) = data.train_dataloader()
        assert batch["pixel_values"].shape[:2].numel() == tiles
        assert_exact(summed(model, [batch]), reference, 2e-4)


# Straight to the model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pack_given_straight_to_the_model_is_exact_or_refused(family, tmp_path):
    processor, model = tiny_processor(family), tiny_model(family).train()
    dataset, collate = make_sft_dataset(rows(), processor), PackingCollator(processor, WIDTH)
    if family not in LAID_OUT:
        check_isolation(model, processor=processor)
        assert_exact(summed(model, [collate(list(dataset))], lambda _, batch: model(**batch).loss), expected(family))
        return
    arguments = runs.training_arguments(tmp_path, per_device_train_batch_size=8, remove_unused_columns=False)
    with pytest.raises(OptionError, match="position_ids are withheld"):
        Trainer(model, arguments, collate, dataset).train()
    check_isolation(model := switched(family))
    with pytest.raises(PackingLeakError, match="lays out positions or masks by its images"):
        check_isolation(model, processor=processor)


def test_a_stock_trainer_takes_a_pack_that_is_exact(tmp_path):
    processor, model = tiny_processor("idefics3"), tiny_model("idefics3")
    arguments = runs.training_arguments(tmp_path, per_device_train_batch_size=8, remove_unused_columns=False)
    result = Trainer(model, arguments, PackingCollator(processor), make_sft_dataset(rows(), processor)).train()
    assert result.training_loss == pytest.approx(expected("idefics3")[0], rel=1e-5)


def test_a_batch_from_a_worker_leads_to_the_processor_without_holding_it():
    collate = PackingCollator(processor := tiny_processor("gemma3"))
    sent = pickle.dumps(pickle.loads(pickle.dumps(collate))(list(make_sft_dataset(rows(), processor)))["image_keys"])
    assert len(sent) < 300
    assert pickle.loads(sent).processor.fingerprint == collate._layout.processor.fingerprint


# Models that fail


def with_mixed_images():
    """Its projector lets the images of a batch affect each other."""
    model = tiny_model("llava").train()
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, features: features + features.mean(0))
    return model


def with_a_mark_after_the_first_image():
    """Like a model that lays out a row by its images, in a way that is not known here."""
    model = tiny_model("llava").train()
    image_id, seen = model.config.image_token_index, {}

    def note(_, __, keywords):
        seen["after"] = (keywords["input_ids"] == image_id).cumsum(1).clamp(max=1)[..., None]

    def mark(_, arguments, keywords):
        return arguments, keywords | {"inputs_embeds": keywords["inputs_embeds"] + 0.01 * seen["after"]}

    model.register_forward_pre_hook(note, with_kwargs=True)
    model.model.language_model.register_forward_pre_hook(mark, with_kwargs=True)
    return model


def fit(trainer, folder, model, family, train=None, **options):
    """One step on all the examples. Gives its batches, and the gradients that they gave."""
    batches, before = [], {name: weight.detach().clone() for name, weight in model.named_parameters()}
    watch = model.register_forward_pre_hook(
        lambda _, __, keywords: (model.training and batches.append(keywords)) or None, with_kwargs=True
    )
    train, options = rows() if train is None else train, {"seq_length": WIDTH} | options
    attention = options.pop("packed_attention", None)
    with watch:
        if trainer == "lightning":
            module = SFTModule(model, 1.0, optimizer=torch.optim.SGD, train_tower=True, packed_attention=attention)
            data = SFTDataModule(train, tokenizer=tiny_processor(family), **options)
            runs.lightning(max_steps=1, accumulate_grad_batches=8).fit(module, datamodule=data)
        else:
            arguments = runs.training_arguments(folder, max_steps=1, gradient_accumulation_steps=8, learning_rate=1.0)
            options |= {"train_tower": True, "packed_attention": attention}
            PackedTrainer(model, arguments, None, train, None, tiny_processor(family), **options).train()
    return batches, {name: before[name] - weight.detach() for name, weight in model.named_parameters()}


def assert_step(step, reference):
    for name, gradient in reference[1].items():
        torch.testing.assert_close(step[name], gradient, rtol=1e-4, atol=2e-5, msg=name)


@pytest.fixture
def log(caplog):
    with caplog.at_level(logging.INFO, "nemo_sft"):
        yield caplog


@pytest.mark.parametrize("family", FAMILIES)
def test_both_trainers_choose_packs_and_take_trees(family, tmp_path, log):
    """The forms and the trainers meet by turns."""
    for number, trainer in enumerate(TRAINERS, FAMILIES.index(family)):
        log.clear()
        _, step = fit(trainer, tmp_path, tiny_model(family), family, share_prefixes=number % 2 == 0 or None)
        assert ("Training on packs" if number % 2 else "Training on trees") in log.text
        assert_step(step, expected(family))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_model_whose_image_packs_are_wrong_trains_on_padded_rows(trainer, tmp_path, log):
    check_isolation(with_a_mark_after_the_first_image())
    _, step = fit(trainer, tmp_path, with_a_mark_after_the_first_image(), "llava")
    assert re.search("Training on padded rows.*with images", log.text)
    assert_step(step, one_by_one(with_a_mark_after_the_first_image(), tiny_processor("llava"), CHATS))


def test_a_check_tries_the_model_with_images_if_the_data_has_any():
    def leaks(model, data):
        return [each.kind for each in check_dataset(data, tiny_processor("llava"), model=model).findings].count(
            "packing_leak"
        )

    text = [{"question": "Which pot?", "answer": "Clay."}]
    assert leaks(with_a_mark_after_the_first_image(), rows()) == 1
    assert leaks(with_a_mark_after_the_first_image(), text) == leaks(tiny_model("llava"), rows()) == 0


def test_gemma_without_packed_attention_is_not_packed_wrongly(tmp_path):
    _, step = fit("lightning", tmp_path, tiny_model("gemma3"), "gemma3", packed_attention=False)
    assert_step(step, expected("gemma3"))


def test_a_model_whose_padded_rows_are_wrong_too_gets_one_example_a_batch(tmp_path):
    chats = CHATS[:5]
    batches, step = fit("transformers", tmp_path, with_mixed_images(), "llava", rows(chats))
    assert [len(batch["input_ids"]) for batch in batches] == [1] * len(chats)
    assert_step(step, one_by_one(with_mixed_images(), tiny_processor("llava"), chats))
    arguments = runs.training_arguments(tmp_path, per_device_train_batch_size=4)
    with pytest.raises(PackingLeakError, match="cannot train on padded batches: with images"):
        PackedTrainer(
            with_mixed_images(), arguments, None, rows(), None, tiny_processor("llava"), packing=False
        ).train()


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("asked", [{"packing": True}, {"share_prefixes": True}], ids=str)
def test_a_form_that_is_asked_for_is_refused_if_wrong(trainer, asked, tmp_path):
    with pytest.raises(PackingLeakError, match="with images"):
        fit(trainer, tmp_path, with_a_mark_after_the_first_image(), "llava", **asked)


@pytest.mark.parametrize("family", LAID_OUT)
@pytest.mark.parametrize("share", [False, True], ids=["packs", "trees"])
def test_the_trial_sees_what_a_family_needs(family, share, monkeypatch):
    """As it would in a model that has such a need, and does not show it in the known way."""
    monkeypatch.setattr("nemo_sft.modeling.images.rope_index_of", lambda model: None)
    monkeypatch.setattr("nemo_sft.modeling.images.window_of", lambda module: 0)
    with pytest.raises(PackingLeakError, match="with images, the rest of a batch moves"):
        summed(switched(family), batches_of(family, share_prefixes=share))


def test_a_loop_of_ones_own_is_guarded():
    with pytest.raises(PackingLeakError, match="with images"):
        check_isolation(with_a_mark_after_the_first_image(), processor=tiny_processor("llava"))
    with pytest.raises(PackingLeakError, match="with images"):
        summed(with_a_mark_after_the_first_image(), batches_of("llava"))


def test_a_fault_in_the_gradients_alone_is_found():
    def scaled(_, __, hidden):
        """Its values stay, but the gradient depends on where a token is in its row."""
        places = torch.arange(hidden.shape[1])[:, None] / 10
        return hidden + (hidden - hidden.detach()) * places

    model = tiny_model("llava")
    model.model.language_model.layers[0].mlp.register_forward_hook(scaled)
    with pytest.raises(PackingLeakError, match="moves an example's gradients"):
        check_isolation(model, processor=tiny_processor("llava"))


def test_a_model_of_text_is_refused_images():
    model = AutoModelForCausalLM.from_config(tiny_model("llava").config.text_config)
    with pytest.raises(OptionError, match="takes none"):
        check_isolation(model, processor=tiny_processor("llava"))
    with pytest.raises(OptionError, match="must be one for images"):
        check_isolation(model, processor=tiny_processor("llava").tokenizer)


@pytest.mark.parametrize("family", FAMILIES)
def test_rounding_in_half_precision_is_no_fault(family):
    model = switched(family).bfloat16()
    assert summed(model, batches_of(family, share_prefixes=True))[0] == pytest.approx(expected(family)[0], rel=0.05)


def test_the_check_leaves_the_model_as_it_was():
    model = tiny_model("llava").train()
    names, random_state = list(model.state_dict()), torch.get_rng_state()
    check_isolation(model, processor=tiny_processor("llava"))
    assert (list(model.state_dict()), gradients(model), torch.is_grad_enabled()) == (names, {}, True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(each.training for each in model.modules())
    assert model.config.to_dict() == tiny_model("llava").config.to_dict()


# Sharing


def test_the_questions_of_one_row_share_its_image_by_default(tmp_path, log):
    """As reasoning models' templates do, this one writes earlier replies otherwise, so each reply is an example."""
    template = families.TEMPLATES["qwen3_vl"].replace(
        "+ '\n' }}", "+ '\n' }}{{ 'So: ' if loop.last and m.role == 'assistant' }}", 1
    )
    chat = [ask(WIDE, "One?"), say("A."), ask("Two?"), say("B."), ask("Three?"), say("C.")]
    processor = families.new_processor("qwen3_vl")
    processor.chat_template = template
    batches, step = fit("lightning", tmp_path, tiny_model("qwen3_vl"), "qwen3_vl", rows([chat]), chat_template=template)
    assert "Training on trees" in log.text
    assert [len(batch["image_grid_thw"]) for batch in batches] == [1]
    model, dataset = tiny_model("qwen3_vl"), make_sft_dataset(rows([chat]), processor)
    assert len(dataset) == 3
    alone = [PaddingCollator(processor)([row]) for row in dataset]
    assert_step(step, summed(model, alone, lambda _, batch: model(**batch).loss))


def pixels_encoded(model, batches):
    """How many values the tower's first layer gives, outside any trial."""
    layer, sizes = next(each for each in model.modules() if isinstance(each, torch.nn.Conv2d | torch.nn.Conv3d)), []
    with layer.register_forward_hook(lambda layer, _, output: sizes.append(output.numel() * layer.training)):
        found = summed(model, batches)
    return found, sum(sizes)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_that_follows_the_question_is_encoded_once(family):
    questions = [
        [ask("First"), say("A."), ask(f"{number}?", image), say("B.")] for number in range(3) for image in (WIDE, TALL)
    ]
    (batch,), (once,) = (
        batches_of(family, each, share_prefixes=True, seq_length=1024) for each in (questions, questions[:2])
    )
    found, encoded = pixels_encoded(switched(family), [batch])
    assert encoded == pixels_encoded(switched(family), [once])[1] > 0
    assert_exact(found, one_by_one(tiny_model(family).train(), tiny_processor(family), questions))


def test_a_model_that_reads_its_slots_again_encodes_each_place_of_an_image():
    def marked():
        model, seen = tiny_model("llava").train(), {}
        model.register_forward_pre_hook(lambda _, __, keywords: seen.update(keywords), with_kwargs=True)
        slots = lambda: (seen["input_ids"] == model.config.image_token_index)[..., None]  # noqa: E731
        model.model.language_model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + slots())
        return model

    found = summed(marked(), batches_of("llava", share_prefixes=True))
    assert_exact(found, one_by_one(marked(), tiny_processor("llava"), CHATS))


def test_a_tree_that_grows_for_a_balancing_loss_keeps_its_images_in_place():
    model = switched("gemma3")
    batches = [batch | {"output_router_logits": True} for batch in batches_of("gemma3", share_prefixes=True)]
    assert_exact(summed(model, batches), expected("gemma3"))


def test_the_hint_counts_the_images_that_sharing_would_spare(tmp_path, log):
    """The replies are so long that hardly any tokens are saved."""
    chats = [[ask(image, f"{number}?"), say("yes " * 20)] for image in (WIDE, TALL) for number in range(3)]
    fit("lightning", tmp_path, tiny_model("llava"), "llava", rows(chats), seq_length=1024)
    assert "share_prefixes=True would encode 3.0 times fewer images, in fewer steps" in log.text
    batches, _ = fit(
        "lightning", tmp_path, tiny_model("llava"), "llava", rows(chats), seq_length=1024, share_prefixes=True
    )
    assert sum(len(batch["pixel_values"]) for batch in batches) == 2


def test_data_of_text_alone_gets_the_batches_of_a_tokenizer():
    processor, text = tiny_processor("gemma3"), rows([CHATS[4]] * 2)
    for share in (False, True):
        (batch,) = SFTDataModule(text, tokenizer=processor, seq_length=WIDTH, share_prefixes=share).train_dataloader()
        assert is_tree(batch) == share
        assert not {"image_keys", "token_type_ids"} & batch.keys()


def test_a_trial_of_fewer_layers_leaves_every_layer_in_the_models_outputs():
    """The first pass that asks for router logits, or for a tower's hidden states, may be a trial's."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = families.AutoConfig.for_model(
        "mixtral", num_hidden_layers=3, vocab_size=64, output_router_logits=True, **sizes
    )
    model = AutoModelForCausalLM.from_config(config)
    assert why_no_packs(model, 64, 64) is None
    assert len(model(torch.tensor([[1, 2, 3]])).router_logits) == 3
