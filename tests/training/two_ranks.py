"""Run by test_distributed.py as each of two ranks. Starting takes long, so one launch plays many scenarios."""

import os
import signal
import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from nemo_sft import Mixture, SFTModule
from tests.pairs import toy as pairs
from tests.training import forms, runs, toy

RANK = int(os.environ.get("RANK", 0))
# Five full packs cannot be shared evenly.
FIVE = [{"input_ids": [100 + number] + [5 + number] * 31} for number in range(5)]
FIVE = [row | {"labels": [-100] * (1 + 7 * n) + row["input_ids"][1 + 7 * n :]} for n, row in enumerate(FIVE)]
EXAMPLES = toy.rows(45)
SCENARIOS = {
    "packed": (EXAMPLES, {"batch_size": 2}, 2),
    "padded": (EXAMPLES, {"batch_size": 2, "packing": False}, 3),
    "first_fit": (EXAMPLES, {"batch_size": 2, "packing": "first_fit"}, 2),
    "five packs": (FIVE, {}, 1),
    "one pack": (FIVE[:1], {}, 2),
    "stream": (EXAMPLES, {"streaming": True, "buffer_size": 8, "num_workers": 2}, 2),
    "trees": (toy.related_rows(36), {"share_prefixes": True}, 2),
    "weighted": (toy.weighted(EXAMPLES[:13]), {}, 2),
    "weighted trees": (toy.weighted(toy.related_rows(12)), {"share_prefixes": True}, 2),
}
CHOSEN = {"rows": ("llama", forms.chats(5)), "by_length": ("lfm2", EXAMPLES)}
NAMED = {"many": EXAMPLES[:17], "one": EXAMPLES[17:18], "five packs": FIVE}
# Five trees.
PAIRS = pairs.rows(22)
DDP = {"devices": 2, "strategy": "ddp", "num_sanity_val_steps": 0}
KILLED_AFTER = 9


class Kill(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == KILLED_AFTER:
            os.kill(os.getpid(), signal.SIGKILL)


def source(folder, name):
    examples = SCENARIOS[name][0]
    return toy.write_files(folder / f"files-{RANK}", examples, [30, 2, 13]) if name == "stream" else examples


def outcome(recorder, model, **more):
    return {"steps": recorder.steps, "batches": len(recorder.batches), "weights": toy.weights(model), **more}


def lightning_scenario(folder, name, **trainer):
    _, settings, accumulation = SCENARIOS[name]
    module, data = runs.sgd_module(), toy.data(source(folder, name), source(folder, name), **settings)
    record = runs.fit(module, data, max_epochs=2, accumulate_grad_batches=accumulation, **DDP | trainer)
    losses = [metrics["train_loss"] for step, metrics in record.metrics.items() if step]
    return outcome(record, module, val_loss=module.trainer.callback_metrics["val_loss"].item(), losses=losses)


def hf_scenario(folder, name, steps):
    _, settings, accumulation = SCENARIOS[name]
    options = {key: value for key, value in settings.items() if key not in ("batch_size", "num_workers")}
    arguments = {"per_device_train_batch_size": settings.get("batch_size", 1), "max_steps": steps, "data_seed": 0}
    arguments |= {"gradient_accumulation_steps": accumulation, "logging_steps": 1}
    if name == "padded":
        options["compute_metrics"] = lambda result: {}
    data = source(folder, name)
    trainer = runs.packed_trainer(folder / "hf", data, arguments=arguments, eval_dataset=data, **options)
    trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history[:-1]]
    return outcome(trainer, trainer.model, val_loss=trainer.evaluate()["eval_loss"], losses=losses)


def dpo_scenario():
    module = pairs.dpo_module()
    data = toy.data(PAIRS, PAIRS, seq_length=40, share_prefixes=True)
    record = runs.fit(module, data, max_epochs=1, accumulate_grad_batches=2, **DDP)
    val_loss = module.trainer.callback_metrics["val_loss"].item()
    return outcome(record, module, val_loss=val_loss, fillers=record.batches.count([]))


def chosen_forms(folder):
    """Runs with no options, in which the first rank chooses for both."""
    results = {}
    for form, (name, rows) in CHOSEN.items():
        options = {"seq_length": 96} | ({"chat_template": forms.TEMPLATE} if form == "rows" else {})
        module = runs.sgd_module(forms.network(name))
        results["lightning", form] = outcome(runs.fit(module, toy.data(rows, **options), max_epochs=1, **DDP), module)
        options |= {"share_prefixes": "rows"} if form == "rows" else {}  # The recording trainer has its own step.
        trainer = runs.packed_trainer(folder / "hf", rows, forms.network(name), **options)
        trainer.train()
        results["hf", form] = outcome(trainer, trainer.model)
    return results


def named_losses(folder):
    results = {}
    for name, options in {"lightning": {}, "lightning stream": {"streaming": True}}.items():
        (results[name],) = runs.lightning(**DDP).validate(runs.sgd_module(), toy.data(None, NAMED, **options))
    for name, options in {"hf": {}, "hf predictions": {"compute_metrics": lambda result: {}}}.items():
        results[name] = runs.packed_trainer(folder / "hf", None, eval_dataset=Mixture(NAMED), **options).evaluate()
    return results


def long_run(*callbacks, **trainer):
    """With dropout, a schedule, workers and validation, so that a resume has everything to get right."""
    torch.manual_seed(RANK)
    module = SFTModule(toy.model(attention_dropout=0.1), 0.01, schedule="linear", warmup_steps=2)
    data = toy.data(EXAMPLES, toy.dataset(3), num_workers=1)
    record = runs.fit(module, data, *callbacks, max_epochs=3, accumulate_grad_batches=2, **trainer)
    return outcome(record, module, rates=record.rates)


def hf_long_run(folder, checkpoint=None, **changes):
    arguments = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 3}
    trainer = runs.packed_trainer(folder, EXAMPLES, toy.model(attention_dropout=0.1), arguments | changes)
    trainer.train(checkpoint and str(checkpoint))
    return outcome(trainer, trainer.model)


def before_the_kill(folder):
    results = {("lightning", name): lightning_scenario(folder, name) for name in SCENARIOS}
    results |= {("hf", name): hf_scenario(folder, name, len(results["lightning", name]["steps"])) for name in SCENARIOS}
    results |= chosen_forms(folder)
    results["named"] = named_losses(folder)
    results["dpo"] = dpo_scenario()
    results["whole"] = long_run(**DDP)
    results["hf whole"] = hf_long_run(folder / "hf-two")
    results["from one rank"] = long_run(ckpt_path=folder / "one" / "3.ckpt", **DDP)
    results["hf from one rank"] = hf_long_run(folder / "hf", folder / "hf-one" / "checkpoint-3")
    torch.save(results, folder / f"before-{RANK}.pt")
    long_run(saver(folder / "two", 2), Kill(), **DDP)


def after_the_kill(folder):
    results = {
        "resumed": long_run(ckpt_path=folder / "two" / f"{KILLED_AFTER - 1}.ckpt", **DDP),
        "hf resumed": hf_long_run(folder / "hf", folder / "hf-two" / "checkpoint-6"),
    }
    torch.save(results, folder / f"after-{RANK}.pt")


def on_gpus(folder):
    results = {}
    for strategy in ("ddp", "fsdp"):
        for name in ("packed", "five packs"):
            results[strategy, name] = lightning_scenario(folder, name, accelerator="cuda", strategy=strategy)
    torch.save(results, folder / f"gpus-{RANK}.pt")


def saver(folder, every):
    return ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False, every_n_train_steps=every, save_top_k=-1)


if __name__ == "__main__":
    {"before": before_the_kill, "after": after_the_kill, "gpus": on_gpus}[sys.argv[1]](Path(sys.argv[2]))
