"""Token accuracy and each source's loss, against each example's whole logits; and the line on a short run."""

import logging

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader

from nemo_sft import PackingCollator
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.terms import LossTerms, move_batch
from nemo_sft.modeling.tiles import term_losses
from nemo_sft.trainers.figures import Tally
from tests.training import runs, toy, two_ranks, watched
from tests.training.heads import HEADS, TILE, Wide, made_up, small_tiles
from tests.training.test_loss import OwnModule
from tests.training.watched import LIGHTNING, ROWS, TRANSFORMERS, expected_logs, mixture, network

FORMS = {
    "packs": {},
    "trees": {"share_prefixes": True},
    "padded rows": {"packing": "by_length"},
}


@pytest.mark.parametrize("kind", ["tied", "bias", "lora"])
@pytest.mark.parametrize("all_logits", [False, True])
def test_each_terms_score_is_that_of_the_whole_logits(kind, all_logits):
    model, (batch, terms), seen = HEADS[kind](), made_up(), []
    logits = model(**batch).logits.flatten(0, 1)[terms.cells].detach()
    terms.targets[::2] = logits.argmax(-1)[::2]
    with small_tiles():
        batch_loss(model, batch, terms=terms)
        with Wide() as wide:
            batch_loss(model, batch, terms=terms, all_logits=all_logits, observer=seen.append)[0].backward()
    ((_, losses, correct),) = seen
    assert torch.equal(correct, logits.argmax(-1) == terms.targets)
    torch.testing.assert_close(losses, torch.nn.functional.cross_entropy(logits, terms.targets, reduction="none"))
    assert all_logits or wide.most_cells <= TILE


def test_of_equal_logits_only_the_first_is_right():
    terms, seen = LossTerms(torch.tensor([0, 0]), torch.tensor([1, 2]), None, torch.tensor([0, 1])), []
    term_losses(torch.tensor([[0, 3, 3]], dtype=torch.bfloat16), terms, observer=seen.append)
    assert seen[0].correct.tolist() == [True, False]


def test_a_tally_reads_nothing_from_the_device():
    """The meta device has no values, so reading one would raise."""
    loader, tally, meta = toy.data(mixture(toy.weighted(ROWS))).train_dataloader(), Tally(["a", "b", "c"]), "meta"
    loader.await_confirmations()
    batch_loss(model := network(), batch := next(iter(loader)))
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, toy.VOCABULARY, device=meta)
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden.to(meta))
    batch_loss(
        model, batch, all_logits=True, observer=tally.observer(move_batch(batch, meta), loader.unconfirmed.sources)
    )
    assert tally._sums.is_meta


@pytest.mark.parametrize("form", FORMS)
def test_lightning_logs_each_steps_figures(form):
    rows, module = toy.weighted(ROWS), runs.sgd_module(network(), label_smoothing=0.1)
    data = toy.data(mixture(rows, weights=[4, 2, 1], size=21), mixture(), **FORMS[form])
    steps, logs = watched.in_lightning(module, data, accumulate_grad_batches=2)
    assert logs == expected_logs(steps, LIGHTNING, rows, smoothing=0.1)
    assert {name: float(module.trainer.callback_metrics[name]) for name in logs[-1]} == pytest.approx(logs[-1])
    expected = watched.expected_accuracies(module.model, "val_token_accuracy", "val_token_accuracy/{}")
    assert watched.accuracies(module.trainer.callback_metrics) == expected


@pytest.mark.parametrize("form", FORMS)
def test_packedtrainer_logs_the_figures_since_its_last_log(form, tmp_path):
    rows, arguments = toy.weighted(ROWS), {"gradient_accumulation_steps": 2, "logging_steps": 2, "num_train_epochs": 2}
    trainer = runs.packed_trainer(tmp_path, mixture(rows), network(), arguments, eval_dataset=mixture(), **FORMS[form])
    whole = trainer.train().metrics
    assert watched.logs_of(trainer) == expected_logs(trainer.steps, TRANSFORMERS, rows, every=2)
    names = {"accuracy": "train_mean_token_accuracy", "loss": "train_loss/{}"}
    whole = {name: whole[name] for name in whole if name.startswith(("train_mean", "train_loss/"))}
    assert [whole] == expected_logs(trainer.steps, names, rows, every=len(trainer.steps))
    expected = watched.expected_accuracies(trainer.model, "eval_mean_token_accuracy", "eval_{}_mean_token_accuracy")
    assert watched.accuracies(trainer.evaluate()) == expected


def test_a_module_of_the_users_own_logs_them_and_no_source_is_missed_between_logs():
    (module := OwnModule()).model = network()
    steps, logs = watched.in_lightning(module, toy.data(mixture()), log_every_n_steps=3, max_epochs=3)
    each_step, windows = expected_logs(steps, LIGHTNING), expected_logs(steps, LIGHTNING, every=3)
    for log, window, step in zip(logs, windows, each_step[2::3], strict=True):
        accuracy = {"train_token_accuracy": step.expected["train_token_accuracy"]}
        assert log == pytest.approx(window.expected | accuracy, rel=1e-4)
    assert 0 < sum("train_loss/rare" in log for log in logs) < len(logs)


def test_steps_that_are_not_the_loaders():
    module, scheduler = runs.sgd_module(network()), GradientAccumulationScheduler({0: 1, 1: 3})
    steps, logs = watched.in_lightning(module, toy.data(mixture()), scheduler, max_epochs=2)
    assert logs == expected_logs(steps, LIGHTNING)

    loader, logger = DataLoader(ROWS, 2, collate_fn=PackingCollator(toy.tokenizer(), shifted=False)), watched.Logs()
    trainer = runs.lightning(record := runs.Record(), max_epochs=1, accumulate_grad_batches=3, logger=logger)
    trainer.log_every_n_steps = 1
    trainer.fit(runs.sgd_module(network()), loader)
    expected = [each.expected["train_token_accuracy"] for each in expected_logs(record.steps, LIGHTNING)]
    assert [log["train_token_accuracy"] for log in logger.by_step.values()] == pytest.approx(expected)


def test_a_resumed_run_logs_what_the_whole_one_did(tmp_path):
    _, whole = watched.in_lightning(runs.sgd_module(network()), toy.data(mixture()), two_ranks.saver(tmp_path, 3))
    _, rest = watched.in_lightning(runs.sgd_module(network()), toy.data(mixture()), ckpt_path=tmp_path / "3.ckpt")
    assert rest == whole[3:]

    arguments = {"logging_steps": 1, "save_strategy": "steps", "save_steps": 3}
    first, second = (runs.packed_trainer(tmp_path, mixture(), network(), arguments) for _ in range(2))
    first.train()
    second.train(str(tmp_path / "checkpoint-3"))
    assert watched.logs_of(second) == watched.logs_of(first) == expected_logs(first.steps, TRANSFORMERS)


def test_a_loss_function_and_predictions_have_them_too(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch

    options = {"eval_dataset": mixture(), "compute_loss_func": loss}
    trainer = runs.packed_trainer(tmp_path, mixture(), network(), {"logging_steps": 1}, **options)
    trainer.train()
    assert watched.logs_of(trainer) == expected_logs(trainer.steps, TRANSFORMERS)
    for prefix, metrics in {"eval": trainer.evaluate(), "test": trainer.predict(mixture()).metrics}.items():
        names = f"{prefix}_mean_token_accuracy", prefix + "_{}_mean_token_accuracy"
        assert watched.accuracies(metrics) == watched.expected_accuracies(trainer.model, *names)


def test_a_batch_that_has_lost_an_example_is_given_to_no_source():
    class Masking(OwnModule):
        def training_step(self, batch, batch_idx):
            labels = batch["labels"].where(batch["seq_idx"] > 0, -100)
            return super().training_step(batch | {"labels": labels}, batch_idx)

    _, logs = watched.in_lightning(Masking(), toy.data(mixture()), max_steps=2)
    assert [list(log) for log in logs] == [["train_token_accuracy"]] * 2


@pytest.mark.parametrize("kind", ["lightning", "transformers"])
def test_a_run_that_packing_leaves_few_steps_says_so(kind, tmp_path, caplog):
    def run(steps=-1, epochs=1, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "nemo_sft"):
            if kind == "lightning":
                data = toy.data(ROWS, seq_length=128, **options)
                taken = runs.fit(runs.sgd_module(), data, max_epochs=epochs, max_steps=steps).steps
            else:
                arguments = {"num_train_epochs": epochs, "max_steps": steps}
                (trainer := runs.packed_trainer(tmp_path, ROWS, None, arguments, seq_length=128, **options)).train()
                taken = trainer.steps
        return len(taken), [each.getMessage() for each in caplog.records if "This run has" in each.getMessage()]

    (steps, (line,)), (unpacked, lines) = run(), run(packing=False)
    assert f"only {steps} optimiser steps" in line
    assert f"packing=False gives {unpacked} steps" in line
    assert lines == run(steps=1)[1] == run(epochs=10)[1] == []
