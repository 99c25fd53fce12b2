"""Runs a module of the tests as real processes, over gloo on the loopback interface."""

import socket

import torch

from tests import forks


def launch(module, part, folder, ranks=2, exit_codes=(0,), fresh=(), **environment):
    """Each rank runs `module part folder`, and saves its results as `{part}-{rank}.pt` there.

    The ranks in `fresh` are new interpreters, and the others are forks.
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)} | environment
    processes = [
        forks.start(
            ["-m", module, part, folder],
            folder / f"{part}-{rank}.log",
            fresh=rank in fresh,
            **shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(ranks)
    ]
    codes = forks.wait(processes)
    logs = "\n".join(path.read_text()[-3000:] for path in sorted(folder.glob(f"{part}-*.log")))
    assert set(codes) <= set(exit_codes), logs
    assert len(list(folder.glob(f"{part}-*.pt"))) == ranks, logs
    return codes, [torch.load(folder / f"{part}-{rank}.pt") for rank in range(ranks)]
