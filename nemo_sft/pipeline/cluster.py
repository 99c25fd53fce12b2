"""Running one task over many items as Ray tasks, with results in order."""

import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from nemo_sft.core.errors import OptionError, WorkerDiedError, import_extra

Item = TypeVar("Item")
Result = TypeVar("Result")

_RETRIES = 5
_loaded: dict[str, Callable[[Any], Any]] = {}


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
    remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_in_worker)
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
            f"A Ray worker was killed {_RETRIES + 1} times on the same rows, most likely for lack of memory. "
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
