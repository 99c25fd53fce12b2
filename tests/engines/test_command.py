"""`nemo-sft train` in real processes: killed at its worst moments, and under torchrun on two CPU processes."""

import os
import re
import socket
import subprocess
import sys
from functools import wraps
from unittest.mock import patch

import torch
from accelerate import DistributedType, PartialState
from safetensors.torch import load_file

from nemo_sft import PackedTrainer
from nemo_sft.cli import main
from tests.cli.conftest import here, tiny_chat_model  # noqa: F401
from tests.cli.runs import files_of, logged, train, weights
from tests.cli.test_folder import RUN, kill
from tests.resources import ROOT
from tests.training.launching import launch

LINE = "chats.jsonl --model tiny --config run.yaml"


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(here):  # noqa: F811
    train(f"{RUN} --output whole")
    line = f"{RUN} --output out"
    for event, pattern, resumed_from in [
        ("open", r"checkpoint-3/trainer_state", []),  # Before any checkpoint is whole.
        ("open", r"checkpoint-6/data_position", []),
        ("os.remove", "rng_state", ["3"]),  # While the one before is deleted.
        ("open", r"\.saving/.*tokenizer_config", ["6"]),
        ("os.rename", r"\.saving/config\.json", ["9"]),
    ]:
        assert re.findall(r"Resuming from .*-(\d+)", kill(here, line, event, pattern)) == resumed_from
        assert not (here / "out/config.json").exists()
    assert "This run is finished" in train(line)
    assert weights("out") == weights("whole")
    assert files_of("out").keys() == files_of("whole").keys()
    for name in ("loss", "eval_loss"):
        assert logged("out", name) == logged("whole", name)


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *place]
    return subprocess.run([*launcher, *arguments], env=environment, capture_output=True, text=True, timeout=400)


def test_two_processes_resume_and_train_as_one_does(here):  # noqa: F811
    (here / "run.yaml").write_text(
        "max_steps: 4\noptim: sgd\nlearning_rate: 0.1\nmodel_init_kwargs: {attention_dropout: 0}"
    )
    line = f"{LINE} --output two --save-steps 1".split()
    # The first process has written all of checkpoint 3 but its last file.
    assert torchrun("-m", "tests.cli.killed", here, "open", "checkpoint-3/trainer_state", *line).returncode
    resumed = torchrun("-m", "nemo_sft", "train", *line)
    assert resumed.returncode == 0, resumed.stderr
    for said_once in ("2 x cpu", f"Resuming from {here}/two/checkpoint-2", "Held-out loss"):
        assert resumed.stdout.count(said_once) == 1
    train(f"{LINE} --output one --use-cpu --gradient-accumulation-steps 2")
    torch.testing.assert_close(load_file("two/model.safetensors"), load_file("one/model.safetensors"))


def test_a_finished_run_succeeds_however_late_gloo_is(here):  # noqa: F811
    finished = torchrun("-m", "tests.cli.lagging", "chats.jsonl", "--model=tiny", "--output=two", "--max-steps=1")
    assert finished.returncode == 0, finished.stderr
    assert weights("two") != weights("tiny")
    assert finished.stdout.count("A thread finished.") == finished.stdout.count("An exit handler ran.") == 2


def test_shared_packs_under_fsdp_give_the_merged_model_of_one_process(here):  # noqa: F811
    (here / "run.yaml").write_text(
        "max_steps: 3\noptim: sgd\nlearning_rate: 0.1\nlora: true\nmerge: true\n"
        "model_init_kwargs: {attention_dropout: 0}"
    )
    (here / "fsdp.yaml").write_text(f"{(here / 'run.yaml').read_text()}\nfsdp: true\nfsdp_config: {{version: 2}}")
    launch(__name__, "fsdp", here)
    assert "each shared by 2 ranks" in (here / "fsdp-0.log").read_text()
    train(f"{LINE} --output one --use-cpu")
    assert weights("one") != weights("tiny")
    torch.testing.assert_close(load_file("two/model.safetensors"), load_file("one/model.safetensors"))


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    construct = PackedTrainer.__init__

    def as_if_on_gpus(*arguments, **settings):
        PartialState().distributed_type = DistributedType.MULTI_GPU  # Accelerate turns FSDP on only then.
        construct(*arguments, **settings)
        assert arguments[0].is_fsdp_enabled

    torch.save({}, f"fsdp-{os.environ['RANK']}.pt")  # The command ends the process.
    with patch.object(PackedTrainer, "__init__", wraps(construct)(as_if_on_gpus)):
        main(["train", "chats.jsonl", "-m", "tiny", "-c", "fsdp.yaml", "-o", "two", "--sequence-parallel=2"])
