"""Runs that record what people watch, and the same figures from each example's whole logits."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import Logger

from nemo_sft import Mixture
from tests.training import runs, toy


def _rows(count):
    """Few tokens, which a tied model often gets right, after one of three contexts. The number is the last target."""
    rng = np.random.default_rng(0)
    contexts = [rng.integers(3, 6, 7).tolist() for _ in range(3)]
    for number in range(count):
        ids = [*contexts[number % 3], *rng.integers(3, 6, rng.integers(1, 7)).tolist(), toy.FIRST_NUMBER + number]
        prompt = int(rng.integers(2, len(ids)))
        yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


ROWS = list(_rows(21))
# Most steps lack the last source.
SOURCES = {"chat": range(12), "eval": range(12, 20), "rare": range(20, 21)}
LIGHTNING = {"accuracy": "train_token_accuracy", "loss": "train_loss/{}"}
TRANSFORMERS = {"accuracy": "mean_token_accuracy", "loss": "loss/{}"}


def network(**overrides):
    return toy.model(tie_word_embeddings=True, **overrides)


def mixture(rows=ROWS, **arguments):
    return Mixture({name: [rows[number] for number in numbers] for name, numbers in SOURCES.items()}, **arguments)


def sums(model, rows, number, smoothing=0.0):
    """One example's weighted loss, weight, correct targets and targets."""
    row = rows[number]
    targets = torch.tensor(row["labels"][1:])
    with torch.no_grad():
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
    trained = targets != -100
    weights = torch.tensor(row.get("loss_weights", [1.0] * len(row["labels"]))[1:]) * row.get("weight", 1) * trained
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    return np.array([(losses * weights).sum(), weights.sum(), (logits.argmax(-1) == targets).sum(), trained.sum()])


def expected_logs(steps, names, rows=ROWS, every=1, smoothing=0.0):
    """The figures of each `every` steps of plain descent on these numbered examples."""
    model, logs, totals = network(), [], defaultdict(int)
    for done, step in enumerate(steps, 1):
        for number in step:
            source = next(name for name, numbers in SOURCES.items() if number in numbers)
            totals[source] += sums(model, rows, number, smoothing)
        toy.descend(model, rows, [step], runs.LR, smoothing)
        if done % every == 0:
            _, _, correct, targets = sum(totals.values())
            losses = {names["loss"].format(name): own[0] / own[1] for name, own in totals.items()}
            logs.append(pytest.approx({names["accuracy"]: correct / targets} | losses, rel=1e-4))
            totals.clear()
    return logs


def expected_accuracies(model, overall, each):
    def share(numbers):
        _, _, correct, targets = sum(sums(model, ROWS, number) for number in numbers)
        return correct / targets

    assert 0.05 < share(range(len(ROWS))) < 0.95
    shares = {each.format(name): share(numbers) for name, numbers in SOURCES.items()}
    return pytest.approx({overall: share(range(len(ROWS)))} | shares)


def accuracies(metrics):
    return {name: float(value) for name, value in metrics.items() if "accuracy" in name and "train" not in name}


class Logs(Logger):
    """What a logger is told of the training figures, by step."""

    name, version = "logs", 0

    def __init__(self):
        super().__init__()
        self.by_step, self.texts = defaultdict(dict), []

    def log_metrics(self, metrics, step=None):
        for name in metrics:
            if name.startswith(("train_loss/", "train_token")):
                self.by_step[step][name] = metrics[name]

    def log_hyperparams(self, params):
        pass

    def log_text(self, key, columns, data, step):
        self.texts.append([dict(zip(columns, row, strict=True)) for row in data])


def in_lightning(module, data, *callbacks, **arguments):
    """Each step's examples on this rank, and each log."""
    logs, settings = Logs(), {"max_epochs": 1, "log_every_n_steps": 1, "num_sanity_val_steps": 0} | arguments
    record = runs.fit(module, data, *callbacks, logger=logs, **settings)
    return record.steps, list(logs.by_step.values())


def logs_of(trainer):
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [{name: entry[name] for name in entry if name.startswith(("loss/", "mean_"))} for entry in logs]
