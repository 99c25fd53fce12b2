"""What a check says of a run's form and steps is what the trainers then do."""

import json

import lightning as L
import pytest
from transformers import BertConfig, BertForMaskedLM, TrainingArguments

from nemo_sft import PackedTrainer, SFTDataModule, SFTModule, check_dataset
from nemo_sft.core.errors import OptionError, PackingLeakError
from nemo_sft.samples import CHAT
from tests.audit.rows import chat
from tests.models import tiny_model
from tests.training import toy


def kinds(report):
    return {finding.kind: finding.severity for finding in report.findings}


def arguments(folder, **settings):
    return TrainingArguments(folder, num_train_epochs=1, report_to=[], save_strategy="no", use_cpu=True, **settings)


@pytest.mark.parametrize(("kind", "form"), [("llama", "packs"), ("bloom", "padded rows")])
def test_both_trainers_take_the_steps_that_are_given(tmp_path, kind, form):
    rows, tokenizer, model = toy.rows(70), toy.tokenizer(), toy.model(kind)
    report = check_dataset(rows, tokenizer, 32, model=model, batch_size=2, accumulation=3)
    assert (report.training.form, report.ok) == (form, True)
    assert ("PackingCollator would be wrong" in repr(report)) == (form != "packs")

    sizes = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=3)
    packed = PackedTrainer(model, sizes, train_dataset=rows, processing_class=tokenizer, seq_length=32)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitting = L.Trainer(max_epochs=1, accumulate_grad_batches=3, accelerator="cpu", **quiet)
    fitting.fit(
        SFTModule(toy.model(kind)),
        SFTDataModule(rows, tokenizer=tokenizer, seq_length=32, batch_size=2, seed=sizes.seed),
    )
    assert report.training.steps == packed.train().global_step == fitting.global_step > 1


def test_replies_that_are_trained_apart_count_as_trees(tmp_path, qwen3):
    def row(number):
        made = chat(*(f"Turn {turn} of chat {number}. " * (1 + number % 4) for turn in range(8)))
        for reply in made["messages"][1::2]:
            reply["reasoning_content"] = "Hm."
        return made

    rows, model = list(map(row, range(12))), tiny_model(vocab_size=len(qwen3))
    sizes = arguments(tmp_path, per_device_train_batch_size=1)
    packed = PackedTrainer(model, sizes, train_dataset=rows, processing_class=qwen3)
    for given in (None, model):
        training = check_dataset(rows, qwen3, model=given, batch_size=1).training
        assert (training.form, training.steps) == ("trees", len(packed.get_train_dataloader()))


def test_a_handful_of_steps_is_a_warning(run):
    def checked(*flags):
        return json.loads(run("check", CHAT, "--seq-length", 128, "--json", *flags).stdout)

    one, many = checked("--batch-size", 1), checked("--batch-size", 2, "--accumulation", 2, "--ranks", 2)
    packs = next(each["packs"] for each in one["packing"] if each["seq_length"] == 128)
    assert (one["training"]["steps"], many["training"]["steps"]) == (packs, -(-packs // 8))
    assert ["few_steps" in [each["kind"] for each in report["findings"]] for report in (one, many)] == [False, True]
    assert f"An epoch takes {packs} steps" in run("check", CHAT, "--seq-length", 128, "--batch-size", 1).stdout


def test_a_model_that_the_trainers_refuse_is_an_error(tmp_path):
    model = BertForMaskedLM(
        BertConfig(vocab_size=2048, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    )
    rows, tokenizer = toy.rows(10), toy.tokenizer()
    with pytest.raises(PackingLeakError):
        PackedTrainer(model, arguments(tmp_path), train_dataset=rows, processing_class=tokenizer, seq_length=32).train()
    assert kinds(check_dataset(rows, tokenizer, 32, model=model))["model_refused"] == "error"


@pytest.mark.parametrize("settings", [{"batch_size": 0}, {"ranks": 1.5}, {"batch_size": 2, "streaming": True}])
def test_steps_that_cannot_be_counted_are_refused(settings):
    with pytest.raises(OptionError):
        check_dataset(toy.rows(4), toy.tokenizer(), 32, **settings)


def test_rows_that_no_pack_can_hold_leave_the_steps_open():
    report = check_dataset(toy.rows(10, longest=90), toy.tokenizer(), 16, overflow="keep", batch_size=1)
    assert (report.training.steps, kinds(report)["too_long"]) == (None, "warning")
