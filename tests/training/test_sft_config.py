"""PackedTrainer in the place of TRL's SFTTrainer, against the real one."""

import copy
import json
from dataclasses import dataclass

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from nemo_sft import PackedTrainer, SFTDataError, SFTDataModule, make_sft_dataset
from tests import resources
from tests.models import tiny_model
from tests.training import toy

QUESTIONS = [(f"What is {n} plus {n}?" + " Think." * n, f"It is {2 * n}.") for n in range(6)]
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in QUESTIONS]
PAIRS = [{"prompt": q, "completion": f" {a}"} for q, a in QUESTIONS]
CHAT_PAIRS = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS]
OTHER_COLUMNS = [{"instruction": q, "output": a, "body": f"{a} {q}", "text": f"{q} {a}"} for q, a in QUESTIONS]
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
).replace(": ", ":\n")


def config(folder, kind=SFTConfig, **changes):
    plain = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    quiet = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "num_train_epochs": 1}
    return kind(str(folder), **plain | quiet | changes)


def small(tokenizer):
    return tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1)


def taught(trainer):
    """Each example's ids and labels, as the model gets them. Nothing predicts the first token."""
    examples = []
    for batch in trainer.get_train_dataloader():
        for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True):
            examples.append((ids[mask].tolist(), labels[mask][1:].tolist()))
    return sorted(examples)


@pytest.fixture(scope="module")
def smol():
    """SmolLM2's tokenizer and template, with a vocabulary of these rows' own: TRL hashes all of it for each `map`."""
    full = resources.tokenizer("smol")
    texts = [full.apply_chat_template(row["messages"], tokenize=False) for row in CHATS]
    return full.train_new_from_iterator(texts, 600, show_progress=False)


@pytest.fixture
def tokenizer(smol):
    """A copy, as TRL changes it."""
    return copy.deepcopy(smol)


def as_text(row):
    return f"<|im_start|>{row['instruction']}\n{row['output']}"


@pytest.mark.parametrize(
    ("rows", "settings", "arguments"),
    [
        (CHATS, {}, {}),
        (CHATS, {"chat_template_path": True}, {}),
        (CHATS, {"chat_template_path": True, "assistant_only_loss": True}, {}),
        (CHAT_PAIRS, {"chat_template_path": True}, {}),
        (CHAT_PAIRS, {"chat_template_path": True, "completion_only_loss": False}, {}),
        (PAIRS, {}, {}),
        (PAIRS, {"completion_only_loss": False}, {}),
        (PAIRS, {"eos_token": "<|endoftext|>"}, {}),
        (OTHER_COLUMNS, {}, {}),
        ([{"conversations": row["messages"], "text": "Rendered."} for row in CHATS], {}, {}),
        ([pair | CHATS[0] for pair in CHAT_PAIRS], {"chat_template_path": True}, {}),
        ([{"input_ids": [7, 8, 9, 10]}], {}, {}),
        ([{"input_ids": [7, 8, 9, 10], "completion_mask": [0, 0, 1, 1]}], {"completion_only_loss": True}, {}),
        (OTHER_COLUMNS, {}, {"formatting_func": as_text}),
    ],
)
def test_it_trains_the_tokens_that_trl_trains(tmp_path, smol, tokenizer, rows, settings, arguments):
    if "chat_template_path" in settings:
        (tmp_path / "marked.jinja").write_text(MARKED)
        settings = settings | {"chat_template_path": str(tmp_path / "marked.jinja")}
    before = smol.chat_template, smol.eos_token
    ours, theirs = (
        kind(small(smol), config(tmp_path, **settings), None, Dataset.from_list(rows), None, own, **arguments)
        for kind, own in ((PackedTrainer, smol), (SFTTrainer, tokenizer))
    )
    assert taught(ours) == taught(theirs)
    assert (smol.chat_template, smol.eos_token) == before
    assert ours.processing_class.eos_token == tokenizer.eos_token


def test_the_whole_vocabulary_gives_trls_tokens_too(tmp_path):
    full = resources.tokenizer("smol")
    test_it_trains_the_tokens_that_trl_trains(tmp_path, full, copy.deepcopy(full), PAIRS, {}, {})


def test_dataset_text_field_names_the_text(tmp_path, smol, tokenizer):
    """Older TRL ends only a column named `text` with EOS, so it is given one."""
    ours = PackedTrainer(small(smol), config(tmp_path, dataset_text_field="body"), None, OTHER_COLUMNS, None, smol)
    renamed = Dataset.from_list([{"text": row["body"]} for row in OTHER_COLUMNS])
    assert taught(ours) == taught(SFTTrainer(small(smol), config(tmp_path), None, renamed, None, tokenizer))


@pytest.mark.parametrize("packing", [False, True])
def test_a_model_name_and_adapters_give_the_weights_that_trl_gives(tmp_path, smol, packing):
    name = str(tmp_path / "model")
    small(smol).save_pretrained(name)
    smol.save_pretrained(name)

    def trained(kind, **settings):
        torch.manual_seed(42)  # Older TRL leaves the adapters' first weights to chance.
        arguments = config(tmp_path, num_train_epochs=2, max_length=128, **settings)
        adapters = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        trainer = kind(name, arguments, train_dataset=Dataset.from_list(PAIRS), peft_config=adapters)
        start = toy.weights(trainer.model)
        trainer.train()
        assert not torch.equal(toy.weights(trainer.model), start)
        return trainer

    ours = trained(PackedTrainer, packing=packing)
    toy.assert_same_weights(toy.weights(ours.model), toy.weights(trained(SFTTrainer).model))
    ours.save_model(str(tmp_path / "saved"))
    assert (tmp_path / "saved" / "adapter_config.json").exists()
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == smol.chat_template


def test_a_loaded_model_brings_its_tokenizer_and_a_named_one_takes_its_settings(tmp_path, smol):
    small(smol).save_pretrained(tmp_path)
    smol.save_pretrained(tmp_path)
    named = PackedTrainer(tmp_path, config(tmp_path, model_init_kwargs={"dtype": "bfloat16"}), train_dataset=PAIRS)
    assert named.model.dtype == torch.bfloat16
    assert taught(PackedTrainer(named.model, config(tmp_path), train_dataset=PAIRS)) == taught(named)


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("packing", [False, True])
def test_max_length_bounds_examples_and_packs(tmp_path, smol, packing, prepared):
    rows = make_sft_dataset(PAIRS, smol, chat=False) if prepared else PAIRS
    arguments = config(tmp_path, max_length=20, packing=packing, eval_packing=not packing)
    trainer = PackedTrainer(small(smol), arguments, None, rows, rows, smol)
    (train,), (held_out,) = trainer.get_train_dataloader(), trainer.get_eval_dataloader()
    assert train["input_ids"].shape[1] == held_out["input_ids"].shape[1] == 20
    assert ("position_ids" in train, "position_ids" in held_out) == (packing, not packing)
    assert trainer.shares()[0].examples == len(PAIRS)


@pytest.mark.filterwarnings("ignore:.*text is cut")
@pytest.mark.parametrize("kind", ["rows", "file", "dataset", "prepared", "stream"])
def test_max_length_cuts_token_rows_as_trl_does(tmp_path, smol, kind):
    """Most of the targets are lost, at which the default would stop."""
    ids = list(range(10, 50))
    rows = [{"input_ids": ids, "labels": [-100, *ids[1:]]}]
    source = {
        "rows": lambda: rows,
        "file": lambda: toy.write_files(tmp_path / "rows", rows, [1]),
        "dataset": lambda: Dataset.from_list(rows),
        "prepared": lambda: make_sft_dataset(rows, smol),
        "stream": lambda: make_sft_dataset(rows, smol, streaming=True),
    }[kind]()
    trainer = PackedTrainer(small(smol), config(tmp_path, max_length=8, max_steps=1), None, source, None, smol)
    assert taught(trainer) == [(ids[:8], ids[1:8])]
    assert trainer.origins(0)[0].row == 0


def test_a_stream_that_fits_max_length_resumes_from_a_run_without_the_config(tmp_path, smol):
    stream = make_sft_dataset(PAIRS, smol, streaming=True)
    saved = SFTDataModule(stream, tokenizer=smol, seq_length=128, packing=False, seed=42, batch_size=8)
    trainer = PackedTrainer(small(smol), config(tmp_path, max_length=128, max_steps=1), None, stream, None, smol)
    assert trainer.get_train_dataloader().state_dict() == saved.train_dataloader().state_dict()


def test_padding_follows_the_config(tmp_path, smol):
    settings = {"pad_token": "<|endoftext|>", "pad_to_multiple_of": 16, "dataset_num_proc": 1}
    (batch,) = PackedTrainer(small(smol), config(tmp_path, **settings), None, PAIRS, None, smol).get_train_dataloader()
    assert batch["input_ids"].shape == (6, 32)
    assert set(batch["input_ids"][batch["attention_mask"] == 0].tolist()) == {0} != {smol.pad_token_id}


def test_formatting_func_takes_any_source(tmp_path, smol):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in OTHER_COLUMNS))

    def examples(source, **options):
        arguments = config(tmp_path)
        return taught(
            PackedTrainer(small(smol), arguments, None, source, None, smol, formatting_func=as_text, **options)
        )

    expected = examples(Dataset.from_list(OTHER_COLUMNS))
    assert examples(str(path)) == examples(iter(OTHER_COLUMNS)) == examples(str(path), streaming=True) == expected
    assert examples(str(path), limit=2) == examples(OTHER_COLUMNS[:2])


def test_the_trainers_own_arguments_replace_the_configs_defaults(tmp_path, smol):
    @dataclass
    class Mine(SFTConfig):
        note: str = ""

    options = {"seq_length": 256, "packing": True, "loss_on": "assistant"}
    trainer = PackedTrainer(small(smol), config(tmp_path, Mine, note="mine"), None, CHATS, None, smol, **options)
    (batch,) = trainer.get_train_dataloader()
    assert batch["position_ids"].shape[1] == 256
    assert smol.decode(batch["labels"][batch["labels"] >= 0]).count("It is") == 6
    assert "What" not in smol.decode(batch["labels"][batch["labels"] >= 0])


@pytest.mark.parametrize(
    ("settings", "arguments", "named"),
    [
        ({"packing": True, "packing_strategy": "wrapped"}, {}, "packing_strategy='wrapped'"),
        ({"padding_free": True}, {}, "padding_free"),
        ({"loss_type": "dft"}, {}, "loss_type='dft'"),
        ({"activation_offloading": True}, {}, "activation_offloading"),
        ({"dataset_kwargs": {"add_special_tokens": False}}, {}, "dataset_kwargs"),
        ({"chat_template_path": "some/model"}, {}, "chat_template_path"),
        ({"eos_token": "<none such>"}, {}, "eos_token"),
        ({"model_init_kwargs": {"dtype": "bfloat16"}}, {}, "model_init_kwargs"),
        ({"max_length": 64}, {"seq_length": 128}, "max_length=64"),
        ({"packing": True}, {"packing": False}, "packing=True"),
        ({"assistant_only_loss": True}, {"train_dataset": OTHER_COLUMNS}, "assistant_only_loss"),
        ({"assistant_only_loss": True}, {"train_dataset": CHATS, "loss_on": "full"}, "assistant_only_loss"),
        ({"completion_only_loss": True}, {"formatting_func": str}, "completion_only_loss"),
        ({"dataset_text_field": "story"}, {"train_dataset": OTHER_COLUMNS}, "'story'"),
        ({}, {"formatting_func": list}, "row 0: formatting_func must return one string"),
        ({}, {"formatting_func": str, "train_dataset": toy.rows(2)}, "formatting_func"),
        ({"completion_only_loss": False}, {"loss_on": "assistant"}, "completion_only_loss"),
        ({"completion_only_loss": False, "assistant_only_loss": True}, {"train_dataset": CHAT_PAIRS}, "within a"),
        (
            {"completion_only_loss": False},
            {"train_dataset": [{"input_ids": [7, 8], "completion_mask": [0, 1]}]},
            "completion_mask",
        ),
        ({}, {"formatting_func": str, "columns": {"text": "prompt"}}, "columns"),
        ({}, {"peft_config": {"r": 2}}, "peft_config"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, smol, settings, arguments, named):
    arguments = {"train_dataset": PAIRS, "processing_class": smol} | arguments
    with pytest.raises(SFTDataError, match=named):
        PackedTrainer(small(smol), config(tmp_path, **settings), **arguments)


def test_adapters_are_not_added_twice(tmp_path):
    with pytest.raises(SFTDataError, match="no adapters yet"):
        PackedTrainer(get_peft_model(toy.model(), LoraConfig()), config(tmp_path), peft_config=LoraConfig())
