"""Adapters train the rows of tokens that the data holds and the model never learned, with no option."""

import json
import warnings

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from nemo_sft import PackingCollator, SFTDataModule, SFTModule, make_sft_dataset
from nemo_sft.modeling.compat import peft_trains_rows_of_a_head
from nemo_sft.serving.embeddings import untrained_rows
from tests import forks
from tests.serving import base
from tests.serving.base import ANSWERS, CHATML, CHATS, FOREIGN, IM_END
from tests.training import runs, toy

pytestmark = pytest.mark.filterwarnings("ignore:The adapter in")
IM_START, RESERVED = 1, 5
UNLEARNED = [IM_START, IM_END]
LORA = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
PROBE = torch.tensor([[IM_START, 30, IM_END, 31]])
either_head = pytest.mark.parametrize("tied", [True, False] if peft_trains_rows_of_a_head() else [True])


def stored(folder, tied=True):
    """As in a real base model, reserved tokens are alike in the head. Untied, their input rows are still random."""
    model = base.model(tie_word_embeddings=tied)
    weight = model.lm_head.weight.data
    weight[UNLEARNED] = weight[RESERVED] + torch.tensor([[1e-3], [-1e-3]])
    model.save_pretrained(folder / "base")
    base.tokenizer().save_pretrained(folder / "base")
    return str(folder / "base")


def loaded(name):
    return AutoModelForCausalLM.from_pretrained(name)


def changed_rows(model, name):
    """In the input embeddings and in the head."""
    layers = ((each.get_input_embeddings(), each.get_output_embeddings()) for each in (model, loaded(name)))
    pairs = zip(*layers, strict=True)
    return [(now.weight != before.weight).any(dim=1).nonzero().flatten().tolist() for now, before in pairs]


def trainer(folder, network, steps=2, arguments=(), **options):
    return base.trainer(folder, CHATS, network, steps, arguments, **{"chat_template": CHATML} | options)


def data(name, **options):
    return SFTDataModule(CHATS, tokenizer=name, seq_length=96, chat_template=CHATML, **options)


def assert_same_logits(one, other):
    torch.testing.assert_close(one(PROBE).logits, other(PROBE).logits, rtol=0, atol=1e-4)


def test_rows_are_unlearned_if_they_are_like_another_or_zero_or_the_mean():
    weight = torch.randn(3000, 96, generator=torch.Generator().manual_seed(0)) + 0.5
    weight[7], weight[1500] = 0, weight.mean(dim=0)
    weight[2999], weight[20] = weight[10] + 0.04, weight[2000] + 0.08
    for each in (weight, weight.bfloat16()):
        assert untrained_rows(each, range(3000)) == [7, 10, 1500, 2999]
    assert (untrained_rows(weight, [3, 2999]), untrained_rows(weight, [])) == ([2999], [])


@pytest.mark.parametrize(("name", "expected"), [("SmolLM2-135M", UNLEARNED), ("SmolLM2-135M-Instruct", None)])
def test_a_real_base_model_gets_its_chat_tokens_and_its_instruct_model_none(tmp_path, smol, name, expected):
    made = base.trainer(tmp_path, CHATS, f"HuggingFaceTB/{name}", processing_class=smol, peft_config=LoraConfig())
    assert made.model.peft_config["default"].trainable_token_indices == expected
    others = [value for key, value in made.model.named_parameters() if value.requires_grad and "lora_" not in key]
    assert sum(map(len, others)) == len(expected or ())


@either_head
def test_the_trainer_trains_and_saves_them_and_the_model_stops(tmp_path, tied):
    name, lora = stored(tmp_path, tied), LoraConfig(**LORA)
    run = trainer(tmp_path, name, 60, peft_config=lora)
    with warnings.catch_warnings(action="error", category=UserWarning):
        run.train()
    run.save_model(tmp_path / "adapter")
    run.save_model(tmp_path / "merged", merge=True)
    assert lora.trainable_token_indices is None
    assert base.answers(tmp_path / "merged") == ANSWERS
    assert changed_rows(loaded(tmp_path / "merged"), name) == [UNLEARNED, UNLEARNED]
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), run.model)


@either_head
def test_the_module_trains_them_and_its_checkpoint_keeps_them(tmp_path, tied):
    name = stored(tmp_path, tied)
    module = SFTModule(name, 0.02, lora=LORA)
    runs.fit(module, data(name), max_steps=2)
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    again = SFTModule.load_from_checkpoint(tmp_path / "last.ckpt")
    again.save_pretrained(tmp_path / "merged", merge=True)
    again.save_pretrained(tmp_path / "adapter")
    assert changed_rows(loaded(tmp_path / "merged"), name) == [UNLEARNED, UNLEARNED]
    assert_same_logits(loaded(tmp_path / "merged"), module)
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), module)
    assert_same_logits(loaded(tmp_path / "adapter"), module)


@pytest.mark.parametrize("kind", ["stream", "bare loader", "own loader", "own rows", "adapted"])
def test_the_module_finds_them_whatever_it_is_given(tmp_path, kind):
    name = stored(tmp_path)
    rows, collator = make_sft_dataset(CHATS, name, chat_template=CHATML), PackingCollator(base.tokenizer())
    given = {
        "stream": lambda: data(name, streaming=True),
        "bare loader": lambda: data(name).train_dataloader(),
        "own loader": lambda: DataLoader(rows, collate_fn=collator),
        "own rows": lambda: DataLoader(rows.to_list(), collate_fn=collator),
        "adapted": lambda: data(name),
    }[kind]()
    adapted = kind == "adapted"
    module = SFTModule(get_peft_model(loaded(name), LoraConfig(**LORA))) if adapted else SFTModule(name, lora=LORA)
    runs.lightning(max_steps=1).fit(module, given)
    assert changed_rows(module.model.merge_and_unload(), name) == [UNLEARNED, UNLEARNED]


def test_a_subclass_with_a_setup_of_its_own_trains_them(tmp_path):
    class Own(SFTModule):
        def setup(self, stage):
            self.stage = stage

    module = Own(name := stored(tmp_path), lora=LORA)
    runs.fit(module, data(name), max_steps=1)
    assert changed_rows(module.model.merge_and_unload(), name) == [UNLEARNED, UNLEARNED]


def test_forked_ranks_hand_them_back(tmp_path):
    forks.run(["-m", "tests.serving.forked", stored(tmp_path), tmp_path / "merged"], tmp_path / "log")
    assert changed_rows(loaded(tmp_path / "merged"), tmp_path / "base") == [UNLEARNED, UNLEARNED]


@either_head
def test_the_user_s_own_rows_and_optimiser_are_kept_and_extended(tmp_path, tied):
    name = stored(tmp_path, tied)
    model = get_peft_model(loaded(name), LoraConfig(**LORA, trainable_token_indices=[30]))
    model.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data += 1
    before = model(PROBE).logits
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1)
    run = trainer(tmp_path, model, optimizers=(optimizer, None))
    torch.testing.assert_close(model(PROBE).logits, before)
    run.train()
    assert changed_rows(model.merge_and_unload(), name) == [[*UNLEARNED, 30], [*UNLEARNED, 30] if tied else UNLEARNED]


def test_tokens_that_the_user_added_are_new_even_if_their_rows_are_random(tmp_path):
    model, tokenizer = loaded(base.stored(tmp_path / "base", tie_word_embeddings=True)), base.tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<|done|>", "<|unused|>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    run = trainer(tmp_path, model, processing_class=tokenizer, chat_template=FOREIGN, peft_config=LoraConfig(**LORA))
    assert run.model.peft_config["default"].trainable_token_indices == [len(tokenizer) - 3, len(tokenizer) - 2]


def test_rows_of_a_half_precision_model_are_as_precise_as_its_adapters(tmp_path):
    run = trainer(tmp_path, loaded(stored(tmp_path)).bfloat16(), peft_config=LoraConfig(**LORA))
    assert {weight.dtype for weight in run.model.parameters() if weight.requires_grad} == {torch.float32}
    assert run.train().global_step == 2


def test_a_head_that_is_frozen_by_hand_is_warned_of(tmp_path):
    model = loaded(stored(tmp_path))
    model.lm_head.requires_grad_(False)
    with pytest.warns(UserWarning, match=r"never learned the tokens \[1, 2\]"):
        trainer(tmp_path, model).train()


# With an empty list, a run and its checkpoints are those of release 0.2.0.
with_or_without_rows = pytest.mark.parametrize("first", [LORA, LORA | {"trainable_token_indices": []}])


@pytest.mark.filterwarnings("ignore:The model never learned")
@either_head
@with_or_without_rows
def test_the_trainer_resumes_a_checkpoint_as_it_was_trained(tmp_path, tied, first):
    name, saving = stored(tmp_path, tied), {"save_strategy": "steps", "save_steps": 2}
    whole = trainer(tmp_path, name, 4, saving, peft_config=LoraConfig(**first))
    whole.train()
    saved = json.loads((tmp_path / "checkpoint-2" / "adapter_config.json").read_text())
    assert (saved["trainable_token_indices"] is None) == (first != LORA)
    resumed = trainer(tmp_path / "resumed", name, 4, peft_config=LoraConfig(**LORA))
    resumed.train(str(tmp_path / "checkpoint-2"))
    toy.assert_same_weights(toy.weights(resumed.model), toy.weights(whole.model))


@pytest.mark.filterwarnings("ignore:The model never learned")
@either_head
@with_or_without_rows
def test_the_module_resumes_a_checkpoint_as_it_was_trained(tmp_path, tied, first):
    name = stored(tmp_path, tied)

    def run(lora, steps, **arguments):
        torch.manual_seed(0)
        module = SFTModule(name, 0.02, lora=lora)
        runs.fit(module, data(name), max_steps=steps, **arguments)
        return module

    run(first, 2).trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed = run(LORA, 4, ckpt_path=tmp_path / "half.ckpt")
    toy.assert_same_weights(toy.weights(resumed), toy.weights(run(first, 4)))
    assert changed_rows(resumed.model.merge_and_unload(), name)[1] == (UNLEARNED if first == LORA else [])
