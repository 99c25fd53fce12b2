"""SFTModule.save_pretrained, after training and from a checkpoint."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_sft import PackingCollator, SFTDataError, SFTDataModule, SFTModule, make_chat_model, make_sft_dataset
from tests.serving import base
from tests.serving.base import ANSWERS, CHATML, CHATS, END_OF_TEXT, FOREIGN, IM_END, PAIRS
from tests.training import runs


def data(tokenizer, rows=CHATS, **options):
    return SFTDataModule(rows, tokenizer=tokenizer, seq_length=96, **options)


def served(folder):
    return AutoTokenizer.from_pretrained(folder).chat_template, base.stops_in(folder)


def test_a_trained_module_and_its_checkpoint_save_the_same_folder_that_answers_and_stops(tmp_path):
    name = base.stored(tmp_path / "base")
    module, chats = SFTModule(name, 0.02, packed_attention=True), data(name, chat_template=CHATML)
    runs.fit(module, chats, max_steps=40)
    module.save_pretrained(tmp_path / "saved")
    assert base.answers(tmp_path / "saved") == ANSWERS
    assert (chats.tokenizer.chat_template, module.model.generation_config.eos_token_id) == (None, [IM_END, END_OF_TEXT])

    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    SFTModule.load_from_checkpoint(tmp_path / "last.ckpt").save_pretrained(tmp_path / "again")
    assert served(tmp_path / "again") == served(tmp_path / "saved") == (CHATML, [IM_END, END_OF_TEXT])
    assert len({(tmp_path / each / "model.safetensors").read_bytes() for each in ("saved", "again")}) == 1


@pytest.mark.parametrize("own", [False, True])
def test_a_loader_that_is_given_alone_still_brings_its_template(tmp_path, own):
    name = base.stored(tmp_path / "base")
    rows, module = make_sft_dataset(CHATS, name, chat_template=CHATML), SFTModule(name)
    loader = (
        DataLoader(rows, collate_fn=PackingCollator(base.tokenizer())) if own else data(name, rows).train_dataloader()
    )
    runs.lightning(max_steps=1).fit(module, loader)
    module.save_pretrained(tmp_path / "saved")
    assert served(tmp_path / "saved") == (CHATML, [IM_END, END_OF_TEXT])


def test_adapters_with_new_tokens_are_saved_alone_or_merged_and_a_checkpoint_asks_for_their_tokenizer(tmp_path):
    name = base.stored(tmp_path / "base", tie_word_embeddings=True)
    model, tokenizer, new = make_chat_model(name, name, FOREIGN)
    before, module = model.lm_head.weight.clone(), SFTModule(model, 0.02, lora={})
    runs.fit(module, data(tokenizer), max_steps=2)
    with pytest.warns(UserWarning, match="merge=True"):
        module.save_pretrained(tmp_path / "adapter")
    module.save_pretrained(tmp_path / "merged", merge=True)
    whole, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.tensor([[*new, 30, *new]])
    for loaded in (whole, AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")):
        torch.testing.assert_close(loaded(ids).logits, module(ids).logits, rtol=0, atol=1e-4)
    assert (whole.lm_head.weight != before).any(dim=1).nonzero().flatten().tolist() == new

    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = SFTModule.load_from_checkpoint(tmp_path / "last.ckpt", model=make_chat_model(name, name, FOREIGN).model)
    with pytest.raises(ValueError, match="pass it to save_pretrained as tokenizer="):
        loaded.save_pretrained(tmp_path / "again", merge=True)
    loaded.save_pretrained(tmp_path / "again", merge=True, tokenizer=tokenizer)

    adapter = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    SFTModule(adapter).save_pretrained(tmp_path / "later", tokenizer=tmp_path / "adapter", merge=True)
    for folder in ("adapter", "merged", "again", "later"):
        assert served(tmp_path / folder) == (FOREIGN, [tokenizer.eos_token_id, END_OF_TEXT])


@pytest.mark.parametrize("streaming", [False, True])
def test_ids_beyond_the_embeddings_are_refused(streaming):
    grown = base.tokenizer()
    grown.add_tokens([" green and"])
    with pytest.raises(SFTDataError, match=f"token id {len(grown) - 1}, but the model has"):
        runs.fit(SFTModule(base.model()), data(grown, PAIRS, streaming=streaming), max_steps=1)
