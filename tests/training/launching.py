"""Runs a module of the tests as real processes, over gloo on the loopback interface."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import torch

from tests.resources import ROOT


def launch(module, part, folder, ranks=2, exit_codes=(0,), **environment):
    """Each rank runs `module part folder`, and saves its results as `{part}-{rank}.pt` there."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)} | environment
    processes = []
    try:
        for rank in map(str, range(ranks)):
            with open(folder / f"{part}-{rank}.log", "w") as log:
                command = [sys.executable, "-m", module, part, folder]
                env = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
                processes.append(
                    subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)
                )
        codes = [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:  # A killed rank leaves its loader's workers behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    logs = "\n".join(path.read_text()[-3000:] for path in sorted(folder.glob(f"{part}-*.log")))
    assert set(codes) <= set(exit_codes), logs
    assert len(list(folder.glob(f"{part}-*.pt"))) == ranks, logs
    return codes, [torch.load(folder / f"{part}-{rank}.pt") for rank in range(ranks)]
