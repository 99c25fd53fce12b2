"""Running one function over every chunk of a source, on this machine's cores or on Ray, with results in order."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from nemo_sft.core.errors import OptionError, WorkerDiedError, import_extra
from nemo_sft.core.options import Options

Item = TypeVar("Item")
Result = TypeVar("Result")
SizedItem = TypeVar("SizedItem", bound="_Sized")

# A helper takes a second or two to start, which this many chunks repay.
_ITEMS_PER_PROCESS = 6
_THREAD_LIMITS = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# The function, in a helper process.
_task: Callable[[Any], Any]

_RAY_RETRIES = 5
# The function of the latest job, in a Ray worker.
_loaded: dict[str, Callable[[Any], Any]] = {}


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


@dataclass
class _Measured(Generic[SizedItem, Result]):
    """The function, with each chunk's size beside its result, for the progress bar."""

    task: Callable[[int, SizedItem], Result]

    def __call__(self, numbered: tuple[int, SizedItem]) -> tuple[int, Result]:
        return numbered[1].size, self.task(*numbered)


def map_chunks(
    task: Callable[[int, SizedItem], Result],
    items: Iterable[SizedItem],
    total: int | None,
    options: Options,
    label: str,
) -> Generator[Result, None, None]:
    """Yield `task(number, item)` for each item, in order. The task must pickle. The items' sizes add up to `total`."""
    from tqdm.auto import tqdm  # Workers load this module too, and show no bar.

    rest = iter(items)
    head = list(islice(rest, 2))
    chunks = enumerate(chain(head, rest))
    if options.ray:
        results = run_on_ray(_Measured(task), chunks, options.ray)
    else:
        estimate = total and max(2, -(-2 * total // max(1, sum(chunk.size for chunk in head))))
        results = _run_locally(_Measured(task), chunks, _process_count(options.num_proc, estimate if head[1:] else 1))
    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}" if total else "{desc}: {elapsed}"
    bar = tqdm(total=total, desc=label, bar_format=bar_format, delay=1, disable=not options.progress)
    with closing(results), bar:
        for size, result in results:
            bar.update(size)
            yield result


def _process_count(num_proc: int | None, items: int | None) -> int:
    """How many processes to use for about this many chunks; None means that there may be any number."""
    if multiprocessing.current_process().daemon or items == 1:
        return 1
    if num_proc:
        return min(num_proc, items or num_proc)
    from loky import cpu_count  # Honours affinity and cgroup limits.

    return cpu_count() if items is None else max(1, min(cpu_count(), items // _ITEMS_PER_PROCESS))


def _run_locally(
    task: Callable[[Item], Result], items: Iterable[Item], processes: int
) -> Generator[Result, None, None]:
    """Share the items between helper processes and this one, which has already loaded the tokenizer.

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


def run_on_ray(
    task: Callable[[Item], Result], items: Iterable[Item], address: bool | str
) -> Generator[Result, None, None]:
    """Ray reruns a task whose worker dies, so tasks must be safe to repeat."""
    ray = import_extra("ray", "ray")
    ours = not ray.is_initialized()
    if ours:
        try:
            ray.init(address=address if isinstance(address, str) else "auto")
        except ConnectionError as error:
            raise OptionError(f"Found no Ray cluster ({error}). Start one with `ray start --head`.") from None
    remote = ray.remote(num_cpus=1, max_retries=_RAY_RETRIES)(_run_in_worker)
    # Inside a list the reference stays unresolved, so a worker fetches the tokenizer only once.
    job, shared = uuid.uuid4().hex, [ray.put(task)]
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(remote.remote(job, shared, item))
            if len(pending) > 4 * ray.cluster_resources().get("CPU", 1):
                yield ray.get(pending.popleft())
        while pending:
            yield ray.get(pending.popleft())
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
        raise WorkerDiedError(
            f"A Ray worker was killed {_RAY_RETRIES + 1} times on the same rows, most likely for lack of memory. "
            "Lower `ray start --num-cpus` on the nodes, and look for a very long row."
        ) from error
    finally:
        for reference in pending:
            ray.cancel(reference)
        if ours:
            ray.shutdown()


def _run_in_worker(job: str, shared: list[Any], item: Any) -> Any:
    if job not in _loaded:
        _loaded.clear()
        _loaded[job] = import_extra("ray", "ray").get(shared[0])
    return _loaded[job](item)
