"""`nemo-sft train` in real processes: killed at its worst moments, and under torchrun on two CPU processes."""

import os
import re
import socket
import subprocess
import sys

import torch
from safetensors.torch import load_file

from tests.cli.conftest import here, tiny_chat_model  # noqa: F401
from tests.cli.runs import files_of, logged, train, weights
from tests.cli.test_folder import RUN, kill
from tests.resources import ROOT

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
