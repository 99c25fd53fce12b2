"""Running one task over many items, in this process and in helpers, with results in order."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from nemo_sft.core.errors import WorkerDiedError

Item = TypeVar("Item")
Result = TypeVar("Result")

# A helper takes a second or two to start, which this many chunks repay.
_ITEMS_PER_PROCESS = 6
_THREAD_LIMITS = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_task: Callable[[Any], Any]


def process_count(num_proc: int | None, items: int | None) -> int:
    """How many processes to use for about this many chunks; None means that there may be any number."""
    if multiprocessing.current_process().daemon or items == 1:
        return 1
    if num_proc:
        return min(num_proc, items or num_proc)
    from loky import cpu_count  # Honours affinity and cgroup limits.

    return cpu_count() if items is None else max(1, min(cpu_count(), items // _ITEMS_PER_PROCESS))


def run_locally(task: Callable[[Item], Result], items: Iterable[Item], processes: int) -> Generator[Result, None, None]:
    """This process works too, since it has already loaded the tokenizer.

    loky starts helpers afresh without importing `__main__`: forking would hang the tokenizers' thread pools,
    and multiprocessing's spawn would rerun a script that has no main guard.
    """
    if processes == 1:
        yield from map(task, items)
        return
    from loky import ProcessPoolExecutor
    from loky.backend.reduction import dumps

    # In a file: sent along, it would make this process wait for each helper to start.
    folder = tempfile.TemporaryDirectory(prefix="nemo_sft-", ignore_cleanup_errors=True)
    (path := Path(folder.name, "task")).write_bytes(dumps(task))
    one_thread = dict.fromkeys(_THREAD_LIMITS, "1")
    pool = ProcessPoolExecutor(processes - 1, initializer=_start_helper, initargs=(path, os.getpid()), env=one_thread)
    results: deque[Future[Result]] = deque()
    try:
        for item, is_near_end in _with_end_in_sight(items):
            # Each helper has its next item waiting, except where this process would then be left idle.
            if sum(not result.done() for result in results) < (1 if is_near_end else 2) * (processes - 1):
                results.append(pool.submit(_run_in_helper, item))
            else:
                results.append(Future())
                results[-1].set_result(task(item))
            while results and results[0].done():
                yield results.popleft().result()
        while results:
            yield results.popleft().result()
    except BrokenProcessPool as error:
        raise WorkerDiedError(
            f"One of the {processes} processes that encode rows was killed, most likely for lack of memory. "
            f"Pass num_proc={processes // 2} or lower, and look for a very long row."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)
        folder.cleanup()


def _with_end_in_sight(items: Iterable[Item]) -> Iterator[tuple[Item, bool]]:
    """Each item, and whether it is one of the last two."""
    ahead: deque[Item] = deque()
    for item in items:
        ahead.append(item)
        if len(ahead) > 2:
            yield ahead.popleft(), False
    yield from ((item, True) for item in ahead)


def _start_helper(task: Path, parent: int) -> None:
    global _task
    # This imports the package, whose objects last as long as the process. The collector need never walk them.
    gc.disable()
    _task = pickle.loads(task.read_bytes())
    gc.freeze()
    gc.enable()

    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=leave_with_parent, daemon=True).start()


def _run_in_helper(item: Any) -> Any:
    return _task(item)
