"""What PackedTrainer saves is loaded by transformers alone, and serves as it was trained."""

import json
import warnings

import pytest
import torch
from datasets import concatenate_datasets, load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from nemo_sft import Mixture, SFTDataError, make_sft_dataset, read_report, use_packed_attention
from nemo_sft.pipeline.serving_needs import ServingNeeds
from nemo_sft.serving.folder import served_templates
from tests.serving import base
from tests.serving.base import ANSWERS, CHATML, CHATS, END_OF_TEXT, FOREIGN, IM_END, PAIRS

MOODY = "{{ mood | default('calm') }}\n" + CHATML


def prepared(template=CHATML, **options):
    return make_sft_dataset(CHATS, base.tokenizer(), chat_template=template, **options)


def template_in(folder):
    return AutoTokenizer.from_pretrained(folder).chat_template


def test_a_folder_its_checkpoints_and_the_model_in_memory_answer_and_stop(tmp_path):
    tokenizer, model = base.tokenizer(), base.model()
    assert use_packed_attention(model)
    saving = {"save_strategy": "steps", "save_steps": 40}
    trainer = base.trainer(tmp_path, CHATS, model, 40, saving, chat_template=CHATML, processing_class=tokenizer)
    with warnings.catch_warnings(action="error", category=UserWarning):
        trainer.train()
    trainer.save_model(tmp_path / "saved")
    for folder in (tmp_path / "saved", tmp_path / "checkpoint-40"):
        assert base.answers(folder) == ANSWERS
        assert (template_in(folder), base.stops_in(folder)) == (CHATML, [IM_END, END_OF_TEXT])
        assert "packed" not in (folder / "config.json").read_text()
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == (None, END_OF_TEXT)
    prompt = tokenizer("<|im_start|>user\nsky<|im_end|>\n<|im_start|>assistant\n", return_tensors="pt").input_ids
    assert tokenizer.decode(model.generate(prompt, max_new_tokens=12)[0, prompt.shape[1] :]) == "blue<|im_end|>"


def on_disk(folder):
    prepared().shuffle(seed=0).save_to_disk(folder)
    return str(folder)


SOURCES = {
    "subset": lambda _: prepared().shuffle(seed=0).select([1]),
    "mapped": lambda _: prepared().map(dict),
    "joined": lambda _: concatenate_datasets([make_sft_dataset(PAIRS, base.tokenizer()), prepared()]),
    "torch subset": lambda _: torch.utils.data.Subset(prepared(), [0]),
    "loaded": lambda folder: load_from_disk(on_disk(folder)),
    "folder": on_disk,
    "prepared again": lambda _: {"source": prepared(), "limit": 1},
    "stream": lambda _: prepared(streaming=True),
    "derived stream": lambda _: prepared(streaming=True).take(2),
    "streamed by the trainer": lambda _: {"source": CHATS, "chat_template": CHATML, "streaming": True},
    "mixture": lambda _: Mixture({"plain": PAIRS, "chat": {"source": CHATS, "chat_template": CHATML}}),
    "ids with a stated template": lambda _: {
        "source": prepared(shift_labels=False).select_columns(["input_ids", "labels"]).to_list(),
        "chat_template": CHATML,
    },
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_template_and_its_stop_token_follow_the_data(tmp_path, name):
    base.trainer(tmp_path, SOURCES[name](tmp_path / "data")).save_model(tmp_path / "saved")
    assert template_in(tmp_path / "saved") == CHATML
    assert sorted(base.stops_in(tmp_path / "saved")) == [END_OF_TEXT, IM_END]


def test_plain_pairs_stop_at_the_tokenizer_s_eos_where_the_model_had_another(tmp_path):
    trainer = base.trainer(tmp_path, PAIRS, base.model(eos_token_id=7), steps=40)
    trainer.save_model(tmp_path / "untrained")
    assert (template_in(tmp_path / "untrained"), base.stops_in(tmp_path / "untrained")) == (None, [END_OF_TEXT, 7])
    trainer.train()
    trainer.save_model()
    generate = pipeline("text-generation", str(tmp_path), device="cpu")
    assert generate("grass:", max_new_tokens=12, do_sample=False)[0]["generated_text"] == "grass: green and soft"


def test_only_stop_tokens_that_are_trained_are_recorded():
    (chat,), (skipped,) = (read_report(each).serving for each in (prepared(), prepared(skipped_tokens=[IM_END])))
    assert (chat.stop_ids, skipped.stop_ids) == ({"<|im_end|>": IM_END}, {})
    (plain,) = read_report(make_sft_dataset(PAIRS, base.tokenizer(), chat_template=CHATML, chat=False)).serving
    assert (plain.templates, plain.stop_ids) == ({}, {"<|endoftext|>": END_OF_TEXT})


def test_a_given_template_replaces_all_of_the_tokenizer_s_own(tmp_path):
    tokenizer = base.tokenizer()
    tokenizer.chat_template = {"default": FOREIGN, "tool_use": FOREIGN}
    base.trainer(tmp_path, prepared(), processing_class=tokenizer).save_model()
    assert template_in(tmp_path) == CHATML


def test_the_template_s_settings_become_its_defaults(tmp_path):
    data = prepared(MOODY, chat_template_kwargs={"mood": 'it\'s "odd"'}, shift_labels=False)
    base.trainer(tmp_path, data).save_model()
    served, chat = AutoTokenizer.from_pretrained(tmp_path), CHATS[0]["messages"]
    prompt = served.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=True)["input_ids"]
    assert prompt == data[0]["input_ids"][: data[0]["labels"].index(served.encode("blue")[0])]
    assert served.apply_chat_template(chat, tokenize=False, mood="glad").startswith("glad\n<|im_start|>")


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=30)
@given(st.sampled_from(["mood", "eos_token", "documents"]), values, st.sampled_from(["", "\n", "  ", " {# a #}\n"]))
def test_any_default_renders_as_the_setting_did(name, value, opening):
    tokenizer, source = base._tokenizer(), f"{opening}{{{{ {name} | tojson }}}}"
    saved = served_templates([ServingNeeds({"default": source}, {name: value}, [], {}, [])], {"eos_token": ""})
    text = tokenizer.apply_chat_template(CHATS[0]["messages"], chat_template=saved["default"], tokenize=False)
    assert text == opening.replace(" {# a #}\n", "") + json.dumps(value, ensure_ascii=False)


def test_a_setting_that_cannot_be_saved_is_named(tmp_path):
    trainer = base.trainer(tmp_path, prepared(MOODY, chat_template_kwargs={"mood": float("inf")}))
    with pytest.warns(UserWarning, match="no default for mood"):
        trainer.save_model()


def test_sources_with_different_templates_are_named_and_all_their_stops_are_saved(tmp_path):
    other = CHATML.replace("<|im_end|>", "<file_sep>")
    trainer = base.trainer(tmp_path, Mixture({"first": prepared(), "second": prepared(other)}))
    with pytest.warns(UserWarning, match="different chat templates.*that of 'first'; rows of 'second'"):
        trainer.train()
    trainer.save_model()
    assert template_in(tmp_path) == CHATML
    assert base.stops_in(tmp_path) == [IM_END, base.tokenizer().convert_tokens_to_ids("<file_sep>"), END_OF_TEXT]


def test_sources_that_differ_in_a_setting_leave_it_to_the_request(tmp_path):
    moods = {mood: prepared(MOODY, chat_template_kwargs={"mood": mood}) for mood in ("glad", "sad")}
    base.trainer(tmp_path, Mixture(moods)).save_model()
    assert template_in(tmp_path) == MOODY


def test_prepared_data_is_saved_with_the_model_s_own_tokenizer_only_if_that_has_its_tokens(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base.stored(tmp_path / "base", spare_rows=8))
    base.trainer(tmp_path, prepared(), model, processing_class=None).save_model(tmp_path / "fits")
    assert template_in(tmp_path / "fits") == CHATML

    grown = base.tokenizer()
    grown.add_tokens(["<|turn|>", "<|done|>"], special_tokens=True)
    trainer = base.trainer(
        tmp_path, make_sft_dataset(CHATS, grown, chat_template=FOREIGN), model, processing_class=None
    )
    with pytest.warns(UserWarning, match="has no tokenizer that fits"):
        trainer.save_model(tmp_path / "lacks")
    assert not (tmp_path / "lacks" / "tokenizer.json").exists()
    assert (tmp_path / "lacks" / "chat_template.jinja").read_text() == FOREIGN


def test_an_adapter_is_saved_alone_or_merged_and_trains_on(tmp_path):
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trainer = base.trainer(tmp_path, prepared(), base.stored(tmp_path / "base"), 3, {"bf16": True}, peft_config=lora)
    trainer.train()
    before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    with pytest.warns(UserWarning, match="loaders take those from its base model. Save with merge=True"):
        trainer.save_model(tmp_path / "adapter")
    trainer.save_model(tmp_path / "merged", merge=True)
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)

    ids = torch.arange(20)[None]
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(ids).logits
    assert not torch.allclose(adapted, base.model()(ids).logits, atol=1e-2)
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(whole(ids).logits, adapted, rtol=0, atol=1e-4)
    for folder in (tmp_path / "adapter", tmp_path / "merged"):
        assert (template_in(folder), base.stops_in(folder)) == (CHATML, [IM_END, END_OF_TEXT])
    with pytest.raises(ValueError, match="apply to the merged model a second time"):
        trainer.save_model(tmp_path / "adapter", merge=True)
    with pytest.raises(ValueError, match="holds a whole model"):
        trainer.save_model(tmp_path / "merged")
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    with pytest.raises(ValueError, match="holds an adapter"):
        base.trainer(tmp_path, prepared()).save_model(tmp_path / "adapter")


def test_a_model_that_stops_already_is_trained_and_saved_with_no_warning(tmp_path):
    trainer = base.trainer(tmp_path, prepared(), base.model(eos_token_id=[END_OF_TEXT, IM_END]))
    with warnings.catch_warnings(action="error", category=UserWarning):
        trainer.train()
        trainer.save_model()
    assert sorted(base.stops_in(tmp_path)) == [END_OF_TEXT, IM_END]


def test_a_stop_token_that_is_not_one_token_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"'<\|done\|>', which is not one token.*make_chat_model"):
        base.trainer(tmp_path, prepared(FOREIGN)).train()


def test_ids_beyond_the_embeddings_are_refused_by_row_or_by_batch(tmp_path):
    grown = base.tokenizer()
    grown.add_tokens(["purple"])
    rows = [*PAIRS, {"prompt": "wine:", "completion": "purple"}]
    data, beyond = make_sft_dataset(rows, grown), f"token id {len(grown) - 1}, but the model has {len(grown) - 1} emb"
    with pytest.raises(SFTDataError, match=beyond) as refusal:
        base.trainer(tmp_path, data).train()
    assert refusal.value.problems[0].origin.row == 2
    assert base.trainer(tmp_path, data.select([0, 1])).train().global_step == 1
    with pytest.raises(SFTDataError, match=beyond):
        base.trainer(tmp_path, make_sft_dataset(rows, grown, streaming=True)).train()
    with pytest.raises(SFTDataError, match=beyond):
        base.trainer(tmp_path, None, eval_dataset=data).evaluate()
