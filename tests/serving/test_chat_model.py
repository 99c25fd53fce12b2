"""A base model gets a template and its tokens, and then learns to answer and stop."""

import copy
import warnings

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

from nemo_sft import check_dataset, make_chat_model
from nemo_sft.modeling.compat import peft_trains_rows_of_a_head
from tests import resources
from tests.models import tiny_model
from tests.serving import base
from tests.serving.base import ANSWERS, CHATML, CHATS, END_OF_TEXT, FOREIGN, IM_END


def ids_of(tokenizer, chat):
    return tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]


@pytest.mark.parametrize("tied", [True, False])
def test_new_tokens_start_apart_and_leave_the_old_logits_as_they_were(tied):
    model, tokenizer = base.model(tie_word_embeddings=tied), base.tokenizer()
    known, ids = len(tokenizer), torch.arange(20)[None]
    before, random_state = model(ids).logits, torch.get_rng_state()
    made = make_chat_model(model, tokenizer, FOREIGN)
    assert made == (model, tokenizer, [known, known + 1])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (tokenizer.eos_token, tokenizer.pad_token, tokenizer.chat_template) == ("<|done|>", "<|endoftext|>", FOREIGN)
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id, END_OF_TEXT]
    after = model(ids).logits
    torch.testing.assert_close(after[..., :known], before)
    assert (after[..., known:].amax(-1) <= before.amax(-1)).all()
    assert not torch.allclose(after[..., known], after[..., known + 1], atol=0.01)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert check_dataset(CHATS, tokenizer, model=model, strict=True).findings == []


def test_spare_rows_are_used_and_never_cut():
    model, tokenizer = base.model(spare_rows=64), base.tokenizer()
    before = model.lm_head.weight.clone()
    new = make_chat_model(model, tokenizer, FOREIGN).token_ids
    assert (model.lm_head.weight != before).any(dim=1).nonzero().flatten().tolist() == new


def test_a_reserved_token_is_started_afresh_only_if_it_was_never_trained():
    model = base.model(tie_word_embeddings=True)
    weight = model.lm_head.weight.data
    weight[IM_END] = weight[5] + 1e-4
    before = weight.clone()
    assert make_chat_model(model, base.tokenizer(), CHATML).token_ids == [1, IM_END]
    assert (weight != before).any(dim=1).nonzero().flatten().tolist() == [IM_END]


def test_a_borrowed_template_renders_as_its_lender_s_and_brings_only_its_own_tokens(gpt2, qwen3):
    model, tokenizer, new = make_chat_model(tiny_model(vocab_size=len(gpt2)), copy.deepcopy(gpt2), qwen3)
    chat, added = CHATS[0]["messages"], set(tokenizer.convert_ids_to_tokens(new))
    assert tokenizer.decode(ids_of(tokenizer, chat)) == qwen3.decode(ids_of(qwen3, chat))
    assert {"<|im_start|>", "<|im_end|>", "<think>", "</tool_call>"} <= added
    assert "<|fim_prefix|>" not in tokenizer.get_vocab()
    assert len(model.lm_head.weight) == len(tokenizer) == len(gpt2) + len(added)
    assert tokenizer.decode(tokenizer.encode("<think>a<|im_end|>"), skip_special_tokens=True) == "<think>a"


def test_a_template_that_writes_eos_by_its_role_uses_the_model_s_own():
    model, tokenizer, new = make_chat_model(base.model(), base.tokenizer(), resources.shared("tokenizers/llama2-chat"))
    assert (new, len(tokenizer)) == ([END_OF_TEXT], len(base.tokenizer()))
    assert ids_of(tokenizer, CHATS[0]["messages"])[-1] == END_OF_TEXT
    assert model.generation_config.eos_token_id == [END_OF_TEXT]


def test_names_files_and_further_tokens_are_taken_and_a_second_call_changes_nothing(tmp_path):
    name, file = base.stored(tmp_path / "base"), tmp_path / "chat.jinja"
    file.write_text(CHATML.replace("<|im_start|>", "<start_of_turn>").replace("<|im_end|>", "<end_of_turn>"))
    model, tokenizer, new = make_chat_model(name, name, file, tokens=["[CALL]"])
    assert tokenizer.convert_ids_to_tokens(new) == ["<start_of_turn>", "<end_of_turn>", "[CALL]"]
    before = model.lm_head.weight.clone()
    assert make_chat_model(model, tokenizer, file, tokens=["[CALL]"]).token_ids == new
    assert torch.equal(model.lm_head.weight, before)


def test_a_refusal_says_why_and_changes_nothing(tmp_path):
    model, tokenizer = base.model(), base.tokenizer()
    endless = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    refused = {endless: "could not stop", base.stored(tmp_path): "no chat template", "lost.jinja": "template file"}
    for template, reason in refused.items():
        with pytest.raises(ValueError, match=reason):
            make_chat_model(model, tokenizer, template, tokens=["<x>"])
    with pytest.raises(ValueError, match="before adding adapters"):
        make_chat_model(get_peft_model(base.model(), LoraConfig()), tokenizer, FOREIGN)
    assert (tokenizer.chat_template, len(tokenizer)) == (None, len(model.lm_head.weight))


@pytest.mark.filterwarnings("ignore:The adapter in")
@pytest.mark.parametrize(("tied", "spare_rows"), [(True, 0), (False, 8)])
def test_adapters_train_and_save_the_new_tokens(tmp_path, tied, spare_rows):
    name = base.stored(tmp_path / "base", tie_word_embeddings=tied, spare_rows=spare_rows)
    model, tokenizer, new = make_chat_model(name, name, FOREIGN)
    before = model.lm_head.weight.clone()
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trainer = base.trainer(tmp_path, CHATS, model, 60, processing_class=tokenizer, peft_config=lora)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    trainer.save_model(tmp_path / "merged", merge=True)
    assert lora.trainable_token_indices is None
    assert base.answers(tmp_path / "merged") == ANSWERS

    loaded, ids = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), torch.tensor([[*new, 30, *new]])
    torch.testing.assert_close(loaded(ids).logits, trainer.model(ids).logits)
    changed = (loaded.merge_and_unload().lm_head.weight != before).any(dim=1).nonzero().flatten().tolist()
    assert changed == (new if tied or peft_trains_rows_of_a_head() else list(range(len(before))))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_adapters_of_the_user_s_own_train_the_new_tokens(tmp_path, tied, named):
    model, tokenizer, new = make_chat_model(base.model(tie_word_embeddings=tied), base.tokenizer(), FOREIGN)
    before = model.lm_head.weight.clone()
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=new if named else None))
    with warnings.catch_warnings(action="error", category=UserWarning):
        base.trainer(tmp_path, CHATS, adapted, processing_class=tokenizer).train()
    changed = (adapted.merge_and_unload().lm_head.weight != before).any(dim=1).nonzero().flatten().tolist()
    assert changed == (new if tied or peft_trains_rows_of_a_head() else list(range(len(before))))
