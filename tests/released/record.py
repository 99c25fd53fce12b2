"""Records what a release promises: its signatures, its flags, and a checkpoint of each trainer and of the command.

With that release first on the path: python tests/released/record.py tests/released/VERSION
"""

import inspect
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file

import nemo_sft
from nemo_sft import SFTModule
from nemo_sft.cli import main
from nemo_sft.core.options import TABLE
from tests.cli.runs import train
from tests.training import runs, toy

EXAMPLES = toy.rows(30)
SAVED_AT, STEPS = 3, 12
COMMAND = f"rows.jsonl --model model --output run --max-steps {STEPS} --optim sgd --learning-rate 0.1 --use-cpu"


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


def command_run(folder):
    """`folder` holds a model, its data and any run of `nemo-sft train` so far."""
    with chdir(folder):
        printed = train(COMMAND)
        return printed, load_file("run/model.safetensors")["model.norm.weight"].tolist()


def killed_command(folder, scratch):
    """Leave a run that was killed after a checkpoint, and return the result of an unbroken one."""
    for part in (small_model(), toy.tokenizer()):
        part.save_pretrained(folder / "model")
    settings = folder / "model/tokenizer_config.json"  # transformers 4 must know the class too.
    settings.write_text(settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in EXAMPLES))
    _, norm = command_run(shutil.copytree(folder, f"{scratch}/command"))
    killed = ["-m", "tests.cli.killed", folder, "open", f"checkpoint-{2 * SAVED_AT}/", *COMMAND.split()]
    subprocess.run([sys.executable, *killed], check=False)
    for pattern in ("rng_state.pth", "training_args.bin", "tokenizer*", ".run.lock", "data_report.txt"):
        for path in (folder / "run").rglob(pattern):
            path.unlink()
    for path in (folder / "run/run.json", folder / "run/settings.yaml"):  # They name the files by their whole paths.
        path.write_text(path.read_text().replace(str(folder.resolve()), "/project"))
    return {"norm": norm}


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
            "command": killed_command(target / "command", scratch),
        }
        # Trainer's own random state opens only on the NumPy that wrote it, and these runs draw nothing.
        unread = shutil.ignore_patterns("rng_state.pth", "training_args.bin", "tokenizer*", "generation_config.json")
        shutil.copytree(f"{scratch}/checkpoint-{SAVED_AT}", target / "trainer", ignore=unread)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in promises.items())
    (target / "promises.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
