"""`check` says before training that a model would not stop."""

import json

import pytest
from click.testing import CliRunner
from peft import LoraConfig

from nemo_sft import check_dataset, make_chat_model
from nemo_sft.cli import main
from tests.serving import base
from tests.serving.base import CHATML, CHATS, END_OF_TEXT, FOREIGN, IM_END, PAIRS


def found(*arguments, **options):
    return {each.kind: each.severity for each in check_dataset(*arguments, **options).findings}


def test_a_strict_check_fails_on_a_base_model_and_passes_on_the_folder_that_training_saves(tmp_path):
    (tmp_path / "chat.jinja").write_text(CHATML)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, CHATS)))

    def check(model, *more):
        arguments = ["check", tmp_path / "rows.jsonl", "--tokenizer", model, "--model", model, "--strict", *more]
        return CliRunner().invoke(main, list(map(str, arguments)))

    failed = check(base.stored(tmp_path / "base"), "--chat-template", tmp_path / "chat.jinja")
    assert failed.exit_code == 1
    assert "<|im_end|>" in failed.stdout
    assert "PackedTrainer and SFTModule mend that themselves" in " ".join(failed.stdout.split())
    base.trainer(tmp_path, CHATS, chat_template=CHATML).save_model(tmp_path / "saved")
    assert check(tmp_path / "saved").exit_code == 0


@pytest.mark.parametrize(
    ("rows", "template", "stops", "expected"),
    [
        (CHATS, CHATML, END_OF_TEXT, {"will_not_stop": "warning"}),
        (CHATS, CHATML, [END_OF_TEXT, IM_END], {}),
        (CHATS, FOREIGN, END_OF_TEXT, {"split_stop_token": "warning"}),
        (PAIRS, None, END_OF_TEXT, {}),
    ],
)
def test_the_model_stored_with_the_tokenizer_is_judged_as_if_it_were_given(tmp_path, rows, template, stops, expected):
    name = base.stored(tmp_path, eos_token_id=stops)
    assert (
        found(rows, name, chat_template=template) == found(rows, name, chat_template=template, model=name) == expected
    )


def test_plain_rows_need_a_model_that_stops_at_eos():
    assert found(PAIRS, base.tokenizer(), model=base.model(eos_token_id=7)) == {"will_not_stop": "warning"}


def test_with_no_model_at_all_only_a_stranger_s_template_is_a_warning():
    tokenizer = base.tokenizer()
    assert found(CHATS, tokenizer, chat_template=CHATML) == {"will_not_stop": "warning"}
    tokenizer.chat_template = CHATML
    assert found(CHATS, tokenizer) == {"will_not_stop": "note"}


def test_ids_beyond_the_stored_model_s_embeddings_are_found_without_loading_it(tmp_path):
    name, tokenizer = base.stored(tmp_path), base.tokenizer()
    tokenizer.add_tokens([" green and"])
    tokenizer.save_pretrained(name)
    assert found(PAIRS, name) == {"outside_vocabulary": "warning"}
    assert found(PAIRS, name, model=name) == {"outside_vocabulary": "error"}


@pytest.mark.filterwarnings("ignore:The adapter in")
@pytest.mark.parametrize(("spare_rows", "task"), [(0, "CAUSAL_LM"), (0, None), (8, "CAUSAL_LM")])
def test_an_adapter_with_new_tokens_is_checked_on_its_base_model(tmp_path, spare_rows, task):
    name, adapter = base.stored(tmp_path / "base", tie_word_embeddings=True, spare_rows=spare_rows), tmp_path / "lora"
    model, tokenizer, _ = make_chat_model(name, name, FOREIGN)
    trainer = base.trainer(tmp_path, CHATS, model, processing_class=tokenizer, peft_config=LoraConfig(task_type=task))
    trainer.save_model(adapter)
    # Loaders take the stop ids from the base model.
    assert found(CHATS, adapter, model=adapter) == {"will_not_stop": "warning"}
