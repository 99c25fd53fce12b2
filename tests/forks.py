"""Scripts in processes of their own, forked from one that has paid for the slow imports."""

import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from multiprocessing import forkserver
from unittest.mock import patch

from tests.resources import ROOT

_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["datasets", "lightning.pytorch.cli", "peft", "peft.tuners.lora.bnb", "transformers.trainer", "pytest"]
)


def start(arguments, log, *, fresh=False, **environment):
    """As `python *arguments` in the checkout. `arguments` start with a file, or with `-m` and a module.

    Forks see no GPU, and all have one hash seed. A `fresh` process is a new interpreter, and has neither limit.
    """
    with patch.dict(os.environ, _NO_GPU):
        forkserver.ensure_running()
    environment = {**os.environ, **environment}
    process = _CONTEXT.Process(target=_run_as_main, args=(list(map(str, arguments)), log, environment, fresh))
    process.start()
    return process


def wait(processes, timeout=400):
    """Their exit codes. Whatever they leave behind, such as a loader's workers, is killed."""
    try:
        for process in processes:
            process.join(timeout)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(arguments, log):
    """What it printed, if it succeeds."""
    assert wait([start(arguments, log)]) == [0], log.read_text()[-3000:]
    return log.read_text()


def _run_as_main(arguments, log, environment, fresh):
    import torch

    os.setsid()
    os.chdir(ROOT)
    os.environ.update(environment | _NO_GPU)
    torch.set_num_threads(1)
    # The script's own children start as they would in a fresh interpreter.
    multiprocessing.set_start_method(None, force=True)
    with open(log, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    if fresh:
        os.execve(sys.executable, [sys.executable, *arguments], environment)
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")
