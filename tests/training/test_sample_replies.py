"""Sample replies are the model's greedy answers to the serving prompts, and leave training as it was."""

import logging
import re

import pytest
import torch
from peft import LoraConfig
from torch.utils.data import DataLoader

from nemo_sft import Mixture, PaddingCollator, SFTDataModule, SFTModule, make_prompt_dataset
from nemo_sft.core.errors import OptionError, printable
from tests.images import training
from tests.images.families import processors_own, tiny_model, tiny_processor
from tests.training import forms, runs, toy, watched

TRAIN, CHAT, MATHS = (forms.chats(count, turns=1, seed=count) for count in (6, 3, 1))
DATA = {"chat_template": forms.TEMPLATE}


def greedy(model, ids, most, stops=(2,), inputs=lambda ids: {"input_ids": torch.tensor([ids])}):
    """With no cache, and nothing of `generate`."""
    reply = []
    while len(reply) < most and not set(reply) & set(stops):
        with torch.no_grad():
            reply.append(int(model(**inputs([*ids, *reply]), use_cache=False).logits[0, -1].argmax()))
    return reply


def expected(model, rows):
    """By the tokenizer's own rendering of each row's prompt."""
    tokenizer, made = toy.tokenizer(), []
    for row in rows:
        prompt, whole = (
            tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=asks, **DATA))
            for chat, asks in ((row["messages"][:1], True), (row["messages"], False))
        )
        reply = greedy(model.eval(), prompt, 2 * (len(whole) - len(prompt)))
        ending = "" if reply[-1] == 2 else f" [cut after {len(reply)} tokens]"
        made.append(
            (tokenizer.decode(prompt), tokenizer.decode(whole[len(prompt) :]), tokenizer.decode(reply) + ending)
        )
    return made


def shown(caplog):
    """For each evaluation, each (prompt, reference, reply) in the log."""
    texts = [each.getMessage() for each in caplog.records if each.getMessage().startswith("Sample replies")]
    return [re.findall(r"prompt: +(.*)\n +reference: (.*)\n +reply: +(.*)", text) for text in texts]


@pytest.fixture(autouse=True)
def logs(caplog):
    caplog.set_level(logging.INFO, "nemo_sft")


def train(kind, folder, count, val, lora=False, **options):
    """Two evaluated epochs, with dropout, checkpointing, and stored settings that are not greedy."""
    torch.manual_seed(0)
    model = forms.network(attention_dropout=0.2, use_cache=False)
    model.generation_config.update(do_sample=True, repetition_penalty=5.0, no_repeat_ngram_size=1, min_new_tokens=3)
    adapters = {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.2, "init_lora_weights": False}
    if kind == "lightning":
        module = runs.sgd_module(
            model, sample_replies=count, gradient_checkpointing=True, lora=adapters if lora else None
        )
        runs.fit(module, toy.data(TRAIN, val, **DATA | options), max_epochs=2)
        return module.model
    arguments = {"num_train_epochs": 2, "eval_strategy": "epoch", "gradient_checkpointing": True}
    options |= {"eval_dataset": val, "sample_replies": count, "peft_config": LoraConfig(**adapters) if lora else None}
    (trainer := runs.packed_trainer(folder, TRAIN, model, arguments, **DATA | options)).train()
    return trainer.model


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", forms.TRAINERS)
def test_the_same_prompts_of_all_sources_are_answered_and_training_is_unchanged(kind, lora, tmp_path, caplog):
    val = {"chat": [CHAT[0], *CHAT], "maths": MATHS}
    plain, model = (train(kind, tmp_path, count, Mixture(val) if lora else val, lora) for count in (0, 3))
    assert torch.equal(toy.weights(model), toy.weights(plain))
    assert model.generation_config.to_dict() == plain.generation_config.to_dict()
    assert model.is_gradient_checkpointing
    first, last = shown(caplog)
    assert last == expected(model, [CHAT[0], MATHS[0], CHAT[1]])
    assert [each[:2] for each in first] == [each[:2] for each in last]


@pytest.mark.parametrize("options", [{"streaming": True}, {"prompt_weight": 0.5}], ids=str)
def test_streams_and_weighted_prompts(options, caplog):
    data = toy.data(None, CHAT, **DATA | options)
    runs.lightning().validate(runs.sgd_module(model := forms.network(), sample_replies=9), data, verbose=False)
    assert shown(caplog) == [expected(model, CHAT)]


@pytest.mark.parametrize("kind", forms.TRAINERS)
def test_the_prompts_may_be_those_that_val_size_holds_out(kind, tmp_path, caplog):
    model = forms.network()
    if kind == "lightning":
        owner = toy.data(TRAIN, val_size=2, **DATA)
        runs.lightning().validate(runs.sgd_module(model, sample_replies=9), owner, verbose=False)
    else:
        (owner := runs.packed_trainer(tmp_path, TRAIN, model, val_size=2, sample_replies=9, **DATA)).evaluate()
    assert shown(caplog) == [expected(model, [TRAIN[origin.row] for origin in owner.held_out()])]


def test_a_reply_ends_at_the_trained_stop_token_which_the_model_does_not_know(tmp_path, caplog):
    model = toy.model(eos_token_id=1)
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, toy.VOCABULARY)
    model.lm_head.bias.data[2] = 99
    runs.packed_trainer(tmp_path, None, model, eval_dataset=CHAT, sample_replies=1, **DATA).evaluate()
    assert shown(caplog)[0][0][2] == "</s>"


def test_a_document_is_continued_from_its_middle_within_the_models_positions(tmp_path, caplog):
    model, ids = toy.model("gpt2", max_position_embeddings=20), list(range(10, 30))
    rows = [{"input_ids": ids, "labels": ids}]
    runs.packed_trainer(tmp_path, None, model, eval_dataset=rows, sample_replies=1, seq_length=20).evaluate()
    prompt, reference, reply = map(toy.tokenizer().decode, (ids[:10], ids[10:], greedy(model, ids[:10], 10)))
    assert shown(caplog) == [[(prompt, reference, f"{reply} [cut after 10 tokens]")]]
    assert "continued from its middle" in caplog.text


def test_text_stays_text_in_a_terminal_and_reaches_a_logger(smol, caplog):
    rows = [{"messages": [{"role": "user", "content": "Hi\x1b[2J"}, {"role": "assistant", "content": "\rYes\x07"}]}]
    data = SFTDataModule(None, rows, tokenizer=smol, seq_length=64)
    module, logger = SFTModule(toy.tiny_model("llama", len(smol)), sample_replies=1), watched.Logs()
    runs.lightning(logger=logger).validate(module, data, verbose=False)
    ((row,),) = logger.texts
    served = smol.decode(make_prompt_dataset(rows, smol)[0]["input_ids"])
    assert (row["prompt"], row["reference"]) == (served.replace("\x1b", r"\x1b"), r"\rYes\x07<|im_end|>")
    assert r"Hi\x1b[2J" in caplog.text
    assert not set("\x1b\r\x07") & set("".join(caplog.messages))


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_prompts_with_images(family):
    def run(count):
        logger, settings = watched.Logs(), {"max_epochs": 2, "log_every_n_steps": 1}
        options = {"val": training.rows("1t"), "module": {"sample_replies": count}, "packing": False}
        module, _ = training.lightning(family, training.rows("t0"), trainer=settings | {"logger": logger}, **options)
        return module.model, logger.texts

    (plain, _), (model, texts), processor = run(0), run(2), tiny_processor(family)
    assert torch.equal(toy.weights(model), toy.weights(plain))
    (fresh := tiny_model(family).eval()).load_state_dict(model.state_dict())
    for row, chat in zip(texts[-1], training.chats("1t"), strict=True):
        inputs = processors_own(processor, [chat[:1]], add_generation_prompt=True)
        length, reference = (
            inputs["input_ids"].shape[1],
            processor.tokenizer(row["reference"], add_special_tokens=False),
        )
        reply = fresh.generate(**inputs, do_sample=False, max_new_tokens=2 * len(reference["input_ids"]))[0, length:]
        assert row["prompt"] == processor.decode(inputs["input_ids"][0])
        assert row["reply"].partition(" [cut")[0] == printable(processor.decode(reply))


def test_refusals(tmp_path):
    with pytest.raises(OptionError, match="Pass eval_dataset="):
        runs.packed_trainer(tmp_path, watched.ROWS, sample_replies=1)
    with pytest.raises(OptionError, match="Pass SFTDataModule"):
        runs.fit(runs.sgd_module(sample_replies=1), toy.data(watched.ROWS))
    loader = DataLoader(watched.ROWS, collate_fn=PaddingCollator(toy.tokenizer(), shifted=False))
    with pytest.raises(OptionError, match="datamodule="):
        runs.lightning().fit(runs.sgd_module(sample_replies=1), loader, loader)
    with pytest.raises(OptionError, match="sample_replies must be an integer"):
        runs.sgd_module(sample_replies=-1)
