"""Two launchers on loopback, as two nodes that share no cache; and preparation that is slow, or fails on one rank."""

import os
import socket
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nemo_sft import SFTDataError
from nemo_sft.trainers.waiting import with_all_ranks
from tests import forks
from tests.engines.cases import RANK, play, results_of
from tests.training import runs, toy
from tests.training.launching import launch
from tests.training.two_ranks import saver

ROWS = toy.rows(30)
BAD_ROWS = [*ROWS[:7], {"input_ids": [5, 6], "labels": [-100, -100]}]
TIMEOUT = 4
NODES = 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
every_trainer = pytest.mark.parametrize("trainer", ["lightning", "transformers"])
every_layout = pytest.mark.parametrize("layout", ["one node", "two nodes"])


def train(trainer, folder, rows=ROWS, model=None, resume=False, **options):
    """Each node has a copy of the data. Checkpoints are in a folder that both see."""
    own = folder / f"node-{RANK % NODES}"
    if RANK < NODES:
        toy.write_files(own / "data", rows, [len(rows)])
    dist.barrier()
    source, model = str(own / "data"), toy.model() if model is None else model
    if trainer == "lightning":
        settings = {"devices": 2 // NODES, "num_nodes": NODES, "strategy": "ddp", "accumulate_grad_batches": 2}
        settings |= {"max_epochs": 1, "ckpt_path": folder / "1.ckpt" if resume else None}
        callbacks = () if resume else (saver(folder, 1),)
        recorded = runs.fit(runs.sgd_module(model), toy.data(source, **options), *callbacks, **settings)
    else:
        arguments = {"gradient_accumulation_steps": 2, "save_steps": 1, "save_strategy": "no" if resume else "steps"}
        recorded = runs.packed_trainer(folder, source, model, arguments, **options)
        recorded.train(str(folder / "checkpoint-1") if resume else None)
    return {"steps": recorded.steps, "weights": toy.weights(model)}


def resumed(trainer, folder):
    """As after a move to other machines, whose caches are empty."""
    whole = train(trainer, folder)
    return {"whole": whole, "resumed": train(trainer, folder, resume=True, cache_dir=folder / f"cache-{RANK % NODES}")}


@contextmanager
def short_timeout():
    """Only for a while, since the ranks' start may take any time on a busy machine."""

    def set_timeout(seconds):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
        dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=seconds))

    dist.barrier()
    set_timeout(TIMEOUT)
    try:
        yield
    finally:
        set_timeout(300)


class Pause:
    """Outlasts the timeout at its first call on one rank. It serves as a transform, and as a hook of a model."""

    def __init__(self, mark, rank):
        self.mark, self.rank = str(mark), rank

    def __call__(self, row, *hooks_inputs):
        if os.environ["RANK"] == str(self.rank) and not os.path.exists(self.mark):
            Path(self.mark).touch()
            time.sleep(1.5 * TIMEOUT)
        return None if hooks_inputs else row


def slowly(trainer, folder):
    """The last rank to fill a cache is slow, and then the first rank's trial of the model."""
    model = toy.model()
    model.register_forward_pre_hook(Pause(folder / "tried", 0))
    with short_timeout():
        return train(trainer, folder, model=model, transform=Pause(folder / "prepared", NODES - 1))


def offline(row):
    if os.environ["RANK"] == str(NODES - 1):
        raise ConnectionError("The glossary is offline.")
    return row


def failure_of(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except Exception as error:
        rows = [problem.origin.row for problem in error.problems] if isinstance(error, SFTDataError) else None
        return {"kind": type(error).__name__, "message": str(error), "rows": rows}
    return {}


def with_a_bad_row(trainer, folder):
    return failure_of(train, trainer, folder, BAD_ROWS if RANK == NODES - 1 else ROWS)


def with_a_broken_transform(trainer, folder):
    return failure_of(train, trainer, folder, transform=offline)


def with_an_absent_rank(folder):
    """Last of all, as the ranks are then out of step. The barrier shows that the short timeout does hold."""

    def meet():
        with with_all_ranks(2):
            pass

    with short_timeout():
        if RANK == 0:
            results = {"meeting": failure_of(meet), "barrier": failure_of(dist.barrier)}
            folder.touch()
            return results
        while not folder.exists():
            time.sleep(0.1)
        return {}


def cases_of(layout):
    dist.init_process_group("gloo")
    # The first case also pays for the imports, which the short timeout would not allow.
    kinds = [resumed, with_a_bad_row, with_a_broken_transform, slowly]
    cases = {
        f"{kind.__name__} {trainer}": partial(kind, trainer)
        for kind in kinds
        for trainer in ("lightning", "transformers")
    }
    return cases | ({"absent": with_an_absent_rank} if layout == "one node" else {})


def end_with_a_bad_row(folder):
    """The first node, which holds the store, has left before the second has finished preparing."""
    train("transformers", folder, ROWS if RANK else BAD_ROWS, transform=Pause(folder / "prepared", 1))


def launch_nodes(folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--local-addr=127.0.0.1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        forks.start(
            [*launcher, f"--node-rank={node}", "-m", __name__, "two nodes", folder],
            folder / f"two nodes-{node}.log",
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS="1",
            NEMO_SFT_CACHE=str(folder / f"cache-{node}"),
        )
        for node in range(2)
    ]
    codes, results = forks.wait(nodes), [folder / f"two nodes-{node}.pt" for node in range(2)]
    assert all(path.exists() for path in results), (folder / "two nodes-0.log").read_text()[-3000:]
    return codes, list(map(torch.load, results))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nodes")


@pytest.fixture(scope="module")
def launches(folder):
    """For each layout, the exit codes and each rank's results."""
    for layout in ("one node", "two nodes"):
        (folder / layout).mkdir()
    return {
        "one node": launch(__name__, "one node", folder / "one node"),
        "two nodes": launch_nodes(folder / "two nodes"),
    }


def assert_exact(ranks):
    steps = [toy.flat(parts) for parts in zip(*(rank["steps"] for rank in ranks), strict=True)]
    assert sorted(toy.flat(steps)) == list(range(len(ROWS)))
    for rank in ranks:
        toy.assert_same_weights(rank["weights"], toy.descend(toy.model(), ROWS, steps, runs.LR)[0])


@every_trainer
def test_two_nodes_train_exactly_and_resume_with_empty_caches(launches, folder, trainer):
    ranks = results_of(launches["two nodes"][1], f"resumed {trainer}")
    assert_exact([rank["whole"] for rank in ranks])
    for node, rank in enumerate(ranks):
        assert rank["resumed"]["steps"] == rank["whole"]["steps"][1:] != []
        assert torch.equal(rank["resumed"]["weights"], rank["whole"]["weights"])
        for caches in (folder / "two nodes", folder / "two nodes" / f"resumed {trainer}"):
            assert list(caches.glob(f"cache-{node}/*/*/examples.record"))


@every_layout
@every_trainer
def test_preparation_may_outlast_the_timeout(launches, folder, layout, trainer):
    assert_exact(results_of(launches[layout][1], f"slowly {trainer}"))
    assert all((folder / layout / f"slowly {trainer}" / mark).exists() for mark in ("prepared", "tried"))


@every_layout
@every_trainer
def test_one_ranks_bad_row_stops_both(launches, layout, trainer):
    first, second = results_of(launches[layout][1], f"with_a_bad_row {trainer}")
    assert first == second
    assert (first["kind"], first["rows"]) == ("NoSupervisionError", [7])
    assert "00.jsonl, row 7" in first["message"]


@every_layout
@every_trainer
def test_any_other_error_of_one_rank_reaches_both(launches, layout, trainer):
    for rank in results_of(launches[layout][1], f"with_a_broken_transform {trainer}"):
        assert "The glossary is offline." in rank["message"]


def test_a_rank_that_never_comes_is_not_waited_for_without_end(launches):
    first, _ = results_of(launches["one node"][1], "absent")
    assert first["meeting"]["kind"] == "TimeoutError"
    assert "timed out" in first["barrier"]["message"].lower()


def test_both_launchers_end_with_the_first_nodes_error(launches, folder):
    assert launches["two nodes"][0] == [1, 1]
    logs = [(folder / "two nodes" / f"two nodes-{node}.log").read_text() for node in range(2)]
    assert all("00.jsonl, row 7" in log for log in logs)
    assert "This happened on rank 0" in logs[1]


if __name__ == "__main__":
    launch_folder = play(cases_of)
    if NODES == 2:
        end_with_a_bad_row(launch_folder / "end")
