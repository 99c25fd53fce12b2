"""The same command resumes, and no command overwrites another's folder."""

import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock

from tests import forks
from tests.cli.runs import files_of, logged, train, weights

# Twelve steps, across the end of an epoch, with checkpoints after 3, 6 and 9.
RUN = "chats.jsonl --model tiny --val val.jsonl --max-steps 12 --gradient-accumulation-steps 3 --learning-rate 1e-2"


def kill(here, line, event, pattern):
    """What it printed before."""
    process = forks.start(["-m", "tests.cli.killed", here, event, pattern, *line.split()], log := here / "log")
    assert forks.wait([process]) == [-signal.SIGKILL], log.read_text()
    return log.read_text()


def test_a_killed_run_resumes_exactly_and_no_other_may_use_its_folder(here):
    line = f"{RUN} --output out --lora"
    kill(here, line, "open", "checkpoint-6/trainer_state")
    before, data = files_of("out"), Path("chats.jsonl").read_text()
    refused = train(f"{line} --learning-rate 1e-3 --lora-r 4", 2)
    assert "learning_rate: 0.01 then, 0.001 now" in refused
    assert "lora.r: not set then, 4 now" in refused
    assert "lora: set then, not set now" in train(f"{RUN} --output out", 2)
    Path("chats.jsonl").write_text(data.replace("Safe", "Calm", 1))
    assert "The examples of data (chats.jsonl) differ." in train(line, 2)
    Path("chats.jsonl").write_text(data.partition("\n")[2])
    assert "differ: 24 then, 23 now" in train(line, 2)
    Path("chats.jsonl").write_text(data)
    with FileLock("out/.run.lock"):
        assert "Another run is still going" in train(line, 2)
    assert files_of("out") == before

    assert "checkpoint-3" in train("--config out/settings.yaml --num-proc 1")
    train(f"{RUN} --output whole --lora")
    assert weights("out") == weights("whole")
    finished = files_of("out")
    assert "This run is finished" in train(line)
    assert "max_steps: 12 then, 13 now" in train(f"{line} --max-steps 13", 2)
    Path("val.jsonl").write_text(data)
    assert "The examples of val (val.jsonl) differ" in train(line, 2)
    shutil.copy("out/model.safetensors", "tiny")
    assert "The weights of the model differ" in train(line, 2)
    assert files_of("out") == finished


@pytest.mark.parametrize(("output", "message"), [("tiny", "is no run"), ("val.jsonl", "is a file")])
def test_something_else_is_left_alone(here, output, message):
    before = files_of(here)
    assert message in train(f"{RUN} --output {output}", 2)
    assert files_of(here) == before


def test_checkpoints_by_the_clock_and_the_best_one(here):
    train("chats.jsonl -m tiny -o timed --max-steps 6 --val-size 0 --save-minutes 1e-9 --save-total-limit 2")
    assert sorted(path.name for path in here.glob("timed/checkpoint-*"))[-3:] == [f"checkpoint-{n}" for n in (4, 5, 6)]
    assert not (here / "timed/checkpoint-3").exists()

    printed = train(f"{RUN} -o best --max-steps 4 --load-best-model-at-end --greater-is-better --save-total-limit 3")
    losses = logged("best", "eval_loss")
    assert losses[2] > losses[4]
    assert f"{losses[2]:.4f} after" in printed
    assert weights("best") == weights("best/checkpoint-2")
