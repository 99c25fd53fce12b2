import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorWithPadding, Trainer, TrainerCallback

from nemo_sft import (
    Mixture,
    NoSupervisionError,
    PackedTrainer,
    PackingCollator,
    PackingLeakError,
    PaddingCollator,
    SFTDataError,
    make_sft_dataset,
)
from tests.training import runs, toy

EXAMPLES = toy.rows(22)
DATASET = Dataset.from_list(EXAMPLES)


@pytest.mark.parametrize(("packing", "smoothing"), [(True, 0.0), (True, 0.1), (False, 0.1)])
def test_steps_are_the_datamodules_and_gradients_the_token_mean(tmp_path, packing, smoothing):
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    arguments |= {"label_smoothing_factor": smoothing, "logging_steps": 1, "data_seed": 0}
    trainer = runs.packed_trainer(tmp_path, DATASET, arguments=arguments, packing=packing)
    trainer.train()
    expected, losses = toy.descend(toy.model(), EXAMPLES, trainer.steps, runs.LR, smoothing)
    toy.assert_same_weights(toy.weights(trainer.model), expected)
    logs = trainer.state.log_history[:-1]
    assert [log["loss"] for log in logs] == pytest.approx(losses, rel=1e-5)
    assert sum(log["supervised_tokens"] for log in logs) == 2 * sum(x != -100 for x in toy.flat(DATASET["labels"]))
    loader, steps = toy.data(DATASET, batch_size=6, packing=packing).train_dataloader(), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        steps += map(toy.numbers, loader)
    assert trainer.steps == steps


def test_a_model_that_takes_no_loss_arguments_is_not_divided_again(tmp_path):
    model = toy.model()
    model.accepts_loss_kwargs = False
    trainer = runs.packed_trainer(tmp_path, DATASET, model, {"gradient_accumulation_steps": 4})
    trainer.train()
    toy.assert_same_weights(toy.weights(model), toy.descend(toy.model(), EXAMPLES, trainer.steps, runs.LR)[0])


def test_a_streams_short_last_step_is_a_step_of_its_own(tmp_path):
    arguments = {"gradient_accumulation_steps": 5, "max_steps": 4}
    trainer = runs.packed_trainer(tmp_path, EXAMPLES, arguments=arguments, streaming=True)
    trainer.train()
    assert [] in trainer.batches
    assert sorted(toy.flat(trainer.steps[:2])) == sorted(toy.flat(trainer.steps[2:])) == list(range(22))
    toy.assert_same_weights(toy.weights(trainer.model), toy.descend(toy.model(), EXAMPLES, trainer.steps, runs.LR)[0])


def test_a_loss_that_is_divided_again_stops_the_first_step(tmp_path):
    trainer = PackedTrainer(toy.model(), runs.training_arguments(tmp_path), train_dataset=DATASET)
    trainer.accelerator.gradient_accumulation_steps = 4
    try:
        with pytest.raises(RuntimeError, match=r"multiplied the loss by 0\.25"):
            trainer.train()
    finally:
        trainer.accelerator.gradient_accumulation_steps = 1  # All of a process's accelerators share it.
    assert torch.equal(toy.weights(trainer.model), toy.weights(toy.model()))


def test_a_hook_that_has_no_effect_stops_training(tmp_path):
    class OtherArithmetic(PackedTrainer):
        def set_initial_training_values(self, *args):
            epochs, steps, *others = super().set_initial_training_values(*args)
            return epochs, int(steps), *others

    class OtherSaving(PackedTrainer):
        _save_optimizer_and_scheduler = Trainer._save_optimizer_and_scheduler

    def made(kind):
        arguments = runs.training_arguments(tmp_path, save_strategy="steps", save_steps=1, max_steps=2)
        return kind(toy.model(), arguments, train_dataset=DATASET)

    with pytest.raises(RuntimeError, match="without the place in the data"):
        made(OtherSaving).train()
    made(PackedTrainer).train()
    with pytest.raises(RuntimeError, match="did not resume at the saved place"):
        made(OtherArithmetic).train(str(tmp_path / "checkpoint-1"))


def test_a_run_whose_epoch_a_callback_stopped_resumes_to_the_same_weights(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    def made(folder):
        arguments = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "lr_scheduler_type": "linear"}
        arguments |= {"save_strategy": "steps", "save_steps": 1}
        return runs.packed_trainer(tmp_path / folder, DATASET, arguments=arguments, callbacks=[Stop()])

    whole = made("whole")
    whole.train()
    for done in (2, 3):
        resumed = made("resumed")
        resumed.train(str(tmp_path / "whole" / f"checkpoint-{done}"))
        assert resumed.steps == whole.steps[done:]
        assert torch.equal(toy.weights(resumed.model), toy.weights(whole.model))


def test_a_subclass_may_bring_its_own_loader(tmp_path):
    class Own(runs.RecordingTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(EXAMPLES, 3, collate_fn=PackingCollator(toy.tokenizer(), shifted=False))

    trainer = Own(toy.model(), runs.training_arguments(tmp_path, gradient_accumulation_steps=3, save_strategy="epoch"))
    trainer.train()
    toy.assert_same_weights(toy.weights(trainer.model), toy.descend(toy.model(), EXAMPLES, trainer.steps, runs.LR)[0])


@pytest.mark.skipif(not hasattr(runs.TrainingArguments, "train_sampling_strategy"), reason="needs transformers 5")
def test_sequential_sampling_keeps_the_data_s_order(tmp_path):
    trainer = runs.packed_trainer(tmp_path, DATASET, arguments={"train_sampling_strategy": "sequential"}, packing=False)
    assert toy.flat(map(toy.numbers, trainer.get_train_dataloader())) == list(range(len(DATASET)))


def test_a_frozen_model_and_dropping_batches_are_refused(tmp_path):
    with pytest.raises(SFTDataError, match="Leave out dataloader_drop_last"):
        runs.packed_trainer(tmp_path, DATASET, arguments={"dataloader_drop_last": True})
    trainer = runs.packed_trainer(tmp_path, DATASET)
    trainer.model.requires_grad_(False)
    with pytest.raises(SFTDataError, match="is_trainable=True"):
        trainer.train()


def test_a_custom_loss_function_is_given_the_steps_targets(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch

    arguments = {"gradient_accumulation_steps": 4}
    trainer = runs.packed_trainer(tmp_path, DATASET, arguments=arguments, compute_loss_func=loss)
    trainer.train()
    toy.assert_same_weights(toy.weights(trainer.model), toy.descend(toy.model(), EXAMPLES, trainer.steps, runs.LR)[0])


@pytest.mark.parametrize("batch_size", [1, 5])
def test_eval_loss_is_the_corpus_mean(tmp_path, batch_size):
    sets = {"all": DATASET, "few": {"source": EXAMPLES, "limit": 5}, "mixed": Mixture([DATASET, DATASET], [9, 1])}
    arguments = {"per_device_eval_batch_size": batch_size}
    trainer = runs.packed_trainer(tmp_path, None, arguments=arguments, eval_dataset=sets)
    whole, few = (toy.token_mean(toy.model(), part).item() for part in (EXAMPLES, EXAMPLES[:5]))
    metrics = trainer.evaluate() | trainer.evaluate({"source": EXAMPLES, "limit": 5, "streaming": True})
    losses = [metrics[f"eval_{name}loss"] for name in ("all_", "few_", "mixed_", "")]
    assert losses == pytest.approx([whole, few, whole, few], rel=1e-6)


def test_predictions_and_metrics_get_one_row_an_example(tmp_path):
    trainer = runs.packed_trainer(
        tmp_path, None, eval_dataset=DATASET, compute_metrics=lambda result: {"rows": len(result.label_ids)}
    )
    metrics, output = trainer.evaluate(), trainer.predict(DATASET)
    assert metrics["eval_rows"] == 22
    assert metrics["eval_loss"] == pytest.approx(toy.token_mean(toy.model(), EXAMPLES).item(), rel=1e-6)
    for logits, example in zip(output.predictions, EXAMPLES, strict=True):
        alone = toy.model()(torch.tensor([example["input_ids"]])).logits[0].detach()
        np.testing.assert_allclose(logits[: len(alone)], alone, atol=1e-4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [{"max_steps": 7}, {"num_train_epochs": 2}])
def test_every_checkpoint_resumes_to_the_same_weights(tmp_path, stream, limit):
    def made(folder):
        arguments = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1} | limit
        arguments |= {"optim": "adamw_torch", "lr_scheduler_type": "linear", "eval_strategy": "epoch"}
        options = {"streaming": stream, "buffer_size": 4, "eval_dataset": toy.dataset(2)}
        return runs.packed_trainer(tmp_path / folder, files, toy.model(attention_dropout=0.2), arguments, **options)

    files = toy.write_files(tmp_path / "data", EXAMPLES, [5, 4, 3])
    whole = made("whole")
    if stream and "max_steps" not in limit:
        with pytest.raises(ValueError, match="max_steps"):
            whole.train()
        return
    whole.train()
    assert sorted(toy.flat(whole.steps)[:24]) == sorted([*range(12)] * 2)
    for done in range(1, len(whole.steps)):
        resumed = made("resumed")
        resumed.train(str(tmp_path / "whole" / f"checkpoint-{done}"))
        assert resumed.steps == whole.steps[done:]
        assert torch.equal(toy.weights(resumed.model), toy.weights(whole.model))


def test_a_resume_that_cannot_be_exact_is_refused(tmp_path):
    runs.packed_trainer(
        tmp_path, DATASET, arguments={"save_strategy": "steps", "save_steps": 2, "max_steps": 2}
    ).train()
    with pytest.raises(SFTDataError, match="seq_length was 32 and is now 40"):
        runs.packed_trainer(tmp_path, DATASET, seq_length=40).train(resume_from_checkpoint=True)
    (tmp_path / "checkpoint-2" / "data_position.json").unlink()
    with pytest.raises(SFTDataError, match="ignore_data_skip"):
        runs.packed_trainer(tmp_path, DATASET).train(resume_from_checkpoint=True)
    afresh = runs.packed_trainer(tmp_path, DATASET, arguments={"ignore_data_skip": True, "max_steps": 3})
    assert afresh.train(resume_from_checkpoint=True).global_step == 3


def test_defaults_come_from_the_data_or_the_collator(tmp_path):
    def first_batch(**arguments):
        trainer = PackedTrainer(toy.model(), runs.training_arguments(tmp_path), train_dataset=prepared, **arguments)
        return next(iter(trainer.get_train_dataloader()))

    prepared, tokenizer = make_sft_dataset(EXAMPLES, toy.tokenizer(), 64, pad=True), toy.tokenizer()
    longest = max(map(len, DATASET["input_ids"]))
    assert first_batch()["position_ids"].shape == (1, longest)
    assert first_batch(processing_class=tokenizer, pad_to_multiple_of=16)["position_ids"].shape == (1, 32)
    assert first_batch(data_collator=PackingCollator(tokenizer, 48))["position_ids"].shape == (1, 48)
    assert "attention_mask" in first_batch(data_collator=PaddingCollator(tokenizer))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_collator": DataCollatorWithPadding(toy.tokenizer())}, "makes its own batches"),
        ({"data_collator": PackingCollator(toy.tokenizer(), layout="nemo")}, "makes its own batches"),
        ({"processing_class": None}, "needs a tokenizer"),
        ({"streaming": True, "seq_length": None}, "needs a seq_length"),
        ({"los_on": "full"}, "Did you mean"),
    ],
)
def test_wrong_arguments(tmp_path, options, message):
    with pytest.raises(SFTDataError, match=message):
        runs.packed_trainer(tmp_path, EXAMPLES, **options)


def test_bad_evaluation_rows_and_leaking_models_stop_it_before_any_step(tmp_path):
    with pytest.raises(NoSupervisionError, match="eval, row 0"):
        runs.packed_trainer(
            tmp_path, DATASET, eval_dataset=Dataset.from_list([{"input_ids": [5, 6], "labels": [-100, -100]}])
        )
    trainer = runs.packed_trainer(tmp_path, DATASET, toy.model("bloom"), packing=True)
    with pytest.raises(PackingLeakError):
        trainer.train()
    assert torch.equal(toy.weights(trainer.model), toy.weights(toy.model("bloom")))


@pytest.mark.parametrize("hook", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_checkpoint_from_any_hook_that_sigterm_uses_loses_no_step(tmp_path, hook):
    def save(self, args, state, control, **_):
        if state.global_step == 1:
            whole._save_checkpoint(whole.model, trial=None)

    arguments = {"gradient_accumulation_steps": 2}
    whole, resumed = (runs.packed_trainer(tmp_path, EXAMPLES, arguments=arguments) for _ in range(2))
    whole.add_callback(type("Save", (TrainerCallback,), {hook: save}))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert resumed.steps == whole.steps[1:]
    assert torch.equal(toy.weights(resumed.model), toy.weights(whole.model))
