"""Two real processes, over gloo on the loopback interface."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from tests.resources import ROOT
from tests.training import runs, toy, two_ranks
from tests.training.two_ranks import EXAMPLES, SCENARIOS


def launch(part, folder, exit_codes=(0,)):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    processes = []
    try:
        for rank in "01":
            with open(folder / f"{part}-{rank}.log", "w") as log:
                command = [sys.executable, "-m", two_ranks.__name__, part, folder]
                env = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
                processes.append(
                    subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)
                )
        codes = [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:  # A killed rank leaves its loader's workers behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    logs = "\n".join(path.read_text()[-3000:] for path in sorted(folder.glob(f"{part}-*.log")))
    assert set(codes) <= set(exit_codes), logs
    assert len(list(folder.glob(f"{part}-*.pt"))) == 2, logs
    return codes, [torch.load(folder / f"{part}-{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def alone(folder):
    return {
        "lightning": two_ranks.long_run(two_ranks.saver(folder / "one", 3)),
        "hf": two_ranks.hf_long_run(folder / "hf-one"),
    }


@pytest.fixture(scope="module")
def ranks(folder, alone):
    # One rank may see the other die before it reaches its own kill.
    codes, results = launch("before", folder, exit_codes=(-signal.SIGKILL, 1))
    assert -signal.SIGKILL in codes
    return results


def global_steps(ranks, key):
    return [sorted(mine + yours) for mine, yours in zip(*(rank[key]["steps"] for rank in ranks), strict=True)]


def assert_exact(ranks, key, examples, sharded=False):
    steps, count = global_steps(ranks, key), len(examples)
    assert sorted(toy.flat(steps)[:count]) == sorted(toy.flat(steps)[count:]) == list(range(count))
    assert ranks[0][key]["batches"] == ranks[1][key]["batches"]
    reference = toy.model()
    weights, losses = toy.descend(reference, examples, steps, runs.LR)
    for result in (rank[key] for rank in ranks):
        assert result["losses"] == pytest.approx(losses, rel=1e-4)
        assert result["val_loss"] == pytest.approx(toy.token_mean(reference, examples).item(), rel=1e-5)
        if not sharded:
            toy.assert_same_weights(result["weights"], weights)


@pytest.mark.parametrize("trainer", ["lightning", "hf"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks_train_and_validate_each_example_once_with_exact_gradients(ranks, trainer, name):
    assert_exact(ranks, (trainer, name), SCENARIOS[name][0])


@pytest.mark.parametrize("name", ["packed", "padded", "stream"])
def test_two_ranks_take_the_steps_of_one_rank_with_big_batches(ranks, folder, name):
    _, settings, accumulation = SCENARIOS[name]
    settings = settings | {"batch_size": 2 * accumulation * settings.get("batch_size", 1), "num_workers": 0}
    loader, steps = toy.data(two_ranks.source(folder, name), **settings).train_dataloader(), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        steps += [sorted(toy.numbers(batch)) for batch in loader]
    assert global_steps(ranks, ("lightning", name)) == global_steps(ranks, ("hf", name)) == steps


def test_a_killed_run_resumes_to_the_same_weights(ranks, folder):
    _, resumed = launch("after", folder)
    for before, after in zip(ranks, resumed, strict=True):
        for whole, rest, done in [("whole", "resumed", two_ranks.KILLED_AFTER - 1), ("hf whole", "hf resumed", 6)]:
            assert after[rest]["steps"] == before[whole]["steps"][done:] != []
            assert torch.equal(after[rest]["weights"], before[whole]["weights"])


def assert_continues(done, rest, epochs):
    numbers, count = toy.flat(done) + toy.flat(rest), len(EXAMPLES)
    assert len(numbers) == epochs * count
    assert all(sorted(numbers[start : start + count]) == list(range(count)) for start in range(0, len(numbers), count))


def assert_decays_to_the_end(rates):
    assert rates[-2] == pytest.approx(2 * rates[-1])
    assert rates[-1] > 0


def test_two_ranks_continue_the_run_of_one(ranks, alone):
    assert_continues(alone["lightning"]["steps"][:3], global_steps(ranks, "from one rank"), epochs=3)
    assert_decays_to_the_end(ranks[0]["from one rank"]["rates"])
    assert_continues(alone["hf"]["steps"][:3], global_steps(ranks, "hf from one rank"), epochs=2)


@pytest.mark.parametrize("done", [2, 6, 8])
def test_one_rank_continues_the_run_of_two(ranks, folder, done):
    rest = two_ranks.long_run(ckpt_path=folder / "two" / f"{done}.ckpt")
    assert_continues(global_steps(ranks, "whole")[:done], rest["steps"], epochs=3)
    assert_decays_to_the_end(rest["rates"])


@pytest.mark.parametrize("done", [3, 6])
def test_one_rank_continues_the_packedtrainer_run_of_two(ranks, folder, tmp_path, done):
    rest = two_ranks.hf_long_run(tmp_path, folder / "hf-two" / f"checkpoint-{done}")
    assert_continues(global_steps(ranks, "hf whole")[:done], rest["steps"], epochs=2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_ddp_and_fsdp_on_gpus(tmp_path):
    _, results = launch("gpus", tmp_path)
    for strategy, name in results[0]:
        assert_exact(results, (strategy, name), SCENARIOS[name][0], sharded=strategy == "fsdp")
