"""Records what a release promises: its signatures, its flags, and a checkpoint of each trainer.

With that release first on the path: python tests/released/record.py tests/released/VERSION
"""

import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback

import nemo_sft
from nemo_sft import SFTModule
from nemo_sft.cli import main
from nemo_sft.core.options import TABLE
from tests.training import runs, toy

EXAMPLES = toy.rows(30)
SAVED_AT, STEPS = 3, 12


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return {each.name: [each.kind.name, None if each.default is each.empty else repr(each.default)] for each in listed}


def signatures():
    """Of each export, and of the public methods that this package gives its classes."""
    found = {"options": {name: ["KEYWORD_ONLY", repr(option.default)] for name, option in TABLE.items()}}
    for name in nemo_sft.__all__:
        export = getattr(nemo_sft, name)
        own = [kind for kind in getattr(export, "__mro__", ()) if kind.__module__.startswith("nemo_sft")]
        found[name] = {} if own else parameters(export)
        for method in {method for kind in own for method, value in vars(kind).items() if inspect.isfunction(value)}:
            if method in ("__init__", "__call__") or not method.startswith("_"):
                found[f"{name}.{method}"] = parameters(getattr(export, method))
    return found


def flags():
    return {
        name: sorted(spelling for each in command.params for spelling in [*each.opts, *each.secondary_opts])
        for name, command in main.commands.items()
    }


def small_model():
    return toy.model(hidden_size=4, intermediate_size=4, head_dim=2)


def lightning_run(*callbacks, **arguments):
    module = SFTModule(small_model(), 0.01, optimizer=torch.optim.SGD, schedule="linear")
    record = runs.fit(module, toy.data(EXAMPLES), *callbacks, max_steps=STEPS, accumulate_grad_batches=2, **arguments)
    return {"steps": record.steps, "norm": module.model.model.norm.weight.tolist()}


def trainer_run(folder, checkpoint=None, **changes):
    arguments = {"max_steps": STEPS, "gradient_accumulation_steps": 2} | changes
    trainer = runs.packed_trainer(folder, EXAMPLES, small_model(), arguments)
    trainer.train(checkpoint)
    return {"steps": trainer.steps, "norm": trainer.model.model.norm.weight.tolist()}


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()

    def save(trainer, module, outputs, batch, batch_idx):
        if batch_idx + 1 == 2 * SAVED_AT and not trainer.current_epoch:
            trainer.save_checkpoint(target / "lightning.ckpt")

    with tempfile.TemporaryDirectory() as scratch:
        promises = {
            "signatures": signatures(),
            "flags": flags(),
            "lightning": lightning_run(LambdaCallback(on_train_batch_end=save)),
            "trainer": trainer_run(scratch, save_strategy="steps", save_steps=SAVED_AT),
        }
        # Trainer's own random state opens only on the NumPy that wrote it, and these runs draw nothing.
        unread = shutil.ignore_patterns("rng_state.pth", "training_args.bin", "tokenizer*", "generation_config.json")
        shutil.copytree(f"{scratch}/checkpoint-{SAVED_AT}", target / "trainer", ignore=unread)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in promises.items())
    (target / "promises.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
