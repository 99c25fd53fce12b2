"""A saved folder gives the trained ids, and holds its template and stop token where converters look for them."""

import json
import warnings

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from nemo_sft import SFTDataError, SFTDataModule, SFTModule, make_sft_dataset
from tests.chats import assistant, user
from tests.models import tiny_model
from tests.serving import base
from tests.serving.base import CHATML, CHATS, END_OF_TEXT
from tests.tokenization.test_text_rules import TEXTS, digits, ids, ids_of_file, published, rebuilds, vocabulary
from tests.training import runs

ROWS = [{"text": f"{text} {number}"} for number in range(8) for text in TEXTS]


@pytest.fixture
def model(tmp_path):
    """The folder of a model with a rule for digits, which its tokenizer's class lacks."""
    tiny_model(vocab_size=len(vocabulary()), num_hidden_layers=1).save_pretrained(tmp_path / "model")
    return published(tmp_path / "model", "GPT2Tokenizer", splitter=digits())


def saved(folder, way, model, data, tokenizer, **options):
    if way == "trainer":
        trainer = runs.packed_trainer(folder, data, model, {"max_steps": 1}, processing_class=tokenizer, **options)
        trainer.train()
        trainer.save_model()
    else:
        module = SFTModule(model)
        runs.fit(module, SFTDataModule(data, tokenizer=tokenizer, seq_length=32, **options), max_steps=1)
        module.save_pretrained(folder)
    return str(folder)


def served_ids(folder):
    assert ids(AutoTokenizer.from_pretrained(folder)) == ids_of_file(folder)
    return ids_of_file(folder)


def settings_in(folder):
    return json.loads((folder / "tokenizer_config.json").read_text())


@pytest.mark.parametrize("way", ["trainer", "lightning"])
@pytest.mark.parametrize("prepared", [False, True])
def test_the_callers_tokenizer_trains_and_serves_with_the_models_own_rules(way, prepared, model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = "</s>"
    tokenizer(TEXTS, truncation=True, padding="max_length", max_length=2)
    folder = saved(tmp_path / "tuned", way, model, make_sft_dataset(ROWS, model) if prepared else ROWS, tokenizer)
    assert served_ids(folder) == ids_of_file(model)
    assert prepared or ids(tokenizer) == ids_of_file(model)
    assert set(AutoTokenizer.from_pretrained(folder)("a")) == {"input_ids", "attention_mask"}


@rebuilds
@pytest.mark.parametrize(("way", "form"), [("trainer", "dataset"), ("lightning", "dataset"), ("trainer", "ids")])
def test_rows_that_were_tokenised_with_rebuilt_rules_are_served_with_them(way, form, model, tmp_path):
    rebuilt = AutoTokenizer.from_pretrained(model)
    trained = ids(rebuilt)
    rows = [{"input_ids": each, "labels": each} for each in trained]
    data, tokenizer = (rows, rebuilt) if form == "ids" else (make_sft_dataset(ROWS, rebuilt), model)
    with pytest.warns(UserWarning, match="llama.cpp splits some text otherwise"):
        folder = saved(tmp_path / "tuned", way, model, data, tokenizer)
    assert served_ids(folder) == trained != ids_of_file(model)


def as_earlier_releases_loaded(model, folder):
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


@rebuilds
@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_that_began_with_rebuilt_rules_resumes_with_them(streaming, model, tmp_path):
    def data(tokenizer, rows=ROWS):
        made = SFTDataModule(rows, tokenizer=tokenizer, seq_length=32, streaming=streaming)
        made.setup("fit")
        return made

    def listed(batches):
        return [batch["input_ids"].tolist() for batch in batches]

    batches = iter(begun := data(as_earlier_releases_loaded(model, tmp_path / "earlier")).train_dataloader())
    next(batches)
    state, expected = begun.state_dict(), listed(batches)
    for tokenizer in (model, AutoTokenizer.from_pretrained(model)):
        (resumed := data(tokenizer)).load_state_dict(state)
        assert listed(resumed.train_dataloader()) == expected
    with pytest.raises(SFTDataError, match="Cannot resume"):
        (other := data(model, ROWS[1:])).load_state_dict(state)
    assert ids(other.tokenizer) == ids_of_file(model)


@rebuilds
def test_a_trainer_that_resumed_with_rebuilt_rules_saves_them(model, tmp_path):
    earlier, arguments = as_earlier_releases_loaded(model, tmp_path / "earlier"), {"max_steps": 3, "save_steps": 1}
    arguments["save_strategy"] = "steps"
    (whole := runs.packed_trainer(tmp_path / "whole", ROWS, model, arguments, processing_class=earlier)).train()
    resumed = runs.packed_trainer(tmp_path / "resumed", ROWS, model, arguments, processing_class=model)
    with warnings.catch_warnings(action="ignore"):
        resumed.train(str(tmp_path / "whole" / "checkpoint-1"))
    assert resumed.steps == whole.steps[1:]
    assert served_ids(tmp_path / "resumed" / "checkpoint-3") == ids_of_file(earlier) != ids_of_file(model)


@pytest.mark.parametrize("way", ["trainer", "lightning"])
def test_the_trained_template_and_stop_token_are_in_the_tokenizers_settings(way, tmp_path):
    tokenizer, template = base.tokenizer(), "{{ eos_token }}" + CHATML
    saved(tmp_path, way, base.model(), CHATS, tokenizer, chat_template=template)
    settings, chat = settings_in(tmp_path), CHATS[0]["messages"]
    assert (settings["eos_token"], tokenizer.eos_token_id) == ("<|im_end|>", END_OF_TEXT)
    assert settings["chat_template"] == (tmp_path / "chat_template.jinja").read_text()
    served = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, tokenize=False)
    assert served == tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)


@pytest.mark.parametrize("writes_bos", [False, True])
def test_servers_are_told_to_add_bos_only_if_trained_chats_have_it(writes_bos, llama2, tmp_path):
    template = "{{ bos_token }}" * writes_bos + "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    network, rows = tiny_model(vocab_size=len(llama2)), [{"messages": [user("a"), assistant("b")]}]
    saved(tmp_path, "trainer", network, rows, llama2, chat_template=template)
    assert settings_in(tmp_path)["add_bos_token"] == writes_bos
    plain = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("a").ids
    assert AutoTokenizer.from_pretrained(tmp_path).encode("a") == plain == llama2.encode("a")
