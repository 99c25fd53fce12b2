"""Ranks wait for each other's preparation however long it takes, and all stop if one fails.

A collective would end at the process group's timeout, and could carry no error. So ranks meet in torch.distributed's
key-value store. A working rank keeps a counter rising there, and the timeout applies only while that counter is still.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Any

import torch.distributed as dist

from nemo_sft.core import errors
from nemo_sft.core.errors import Origin, Problem, SFTDataError
from nemo_sft.loading.board import meeting_place
from nemo_sft.loading.data import RunData, Split

_BEAT_SECONDS = 0.5
# The store may end with a rank that fails, so that rank first gives the others this long to read its error.
_SECONDS_TO_TELL = 10.0


@contextmanager
def with_all_ranks(ranks: int) -> Iterator[None]:
    """Leave the block only once every rank has finished it. An error in it is raised on every rank.

    All ranks must enter the same blocks in the same order. `ranks` is the trainer's count, and with 1 nothing waits.
    """
    if ranks == 1 or not (dist.is_available() and dist.is_initialized()):
        yield
        return
    meeting = _Meeting()
    try:
        with meeting.working():
            yield
    except Exception as error:
        meeting.tell(error)
        raise
    meeting.wait()


def prepare_on_all_ranks(data: RunData, split: Split, ranks: int, goes_first: bool, *, quiet: bool) -> None:
    """One rank of each node `goes_first` and fills the cache. Then all open the split and check its rows."""
    with with_all_ranks(ranks):
        if goes_first:
            data.prepare(split, quiet=quiet)
    with with_all_ranks(ranks):
        data.facts(split, quiet=quiet)


class _Meeting:
    """One rank's side of a block. Its keys are "beats", "finished", "failure" and "told"."""

    def __init__(self) -> None:
        store, prefix = meeting_place("meetings")
        self._store = dist.PrefixStore(prefix, store)
        self._patience, self._ranks = store.timeout.total_seconds(), dist.get_world_size()
        self._failure: dict[str, Any] | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        done = Event()

        def beat() -> None:
            with suppress(RuntimeError):  # If the store has gone, `wait` says so.
                while not (done.wait(_BEAT_SECONDS) or self._has_failed()):
                    self._store.add("beats", 1)

        (thread := Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def tell(self, error: Exception) -> None:
        failure = {"rank": dist.get_rank(), "kind": type(error).__name__, "message": str(error)}
        failure["problems"] = error.problems if isinstance(error, SFTDataError) else ()
        deadline = time.monotonic() + _SECONDS_TO_TELL
        with suppress(RuntimeError):  # This rank's own error says more than the store's.
            self._store.compare_set("failure", "", json.dumps(failure, default=int))
            self._has_failed()
            while self._store.add("told", 0) < self._ranks and time.monotonic() < deadline:
                time.sleep(0.01)

    def wait(self) -> None:
        began = last_beat = time.monotonic()
        beats, arriving = 0, 1
        while not self._has_failed():
            if self._store.add("finished", arriving) == self._ranks:
                return
            arriving, now = 0, time.monotonic()
            if (latest := self._store.add("beats", 0)) != beats:
                beats, last_beat = latest, now
            elif now - last_beat > self._patience:
                raise TimeoutError(
                    f"No rank has been preparing data for {self._patience:.0f} s, the process group's timeout, and "
                    "some have not finished. They have died, or have not reached the trainer. If they are still in a "
                    "factory such as make_sft_dataset, give the trainer the source instead, and it waits without limit."
                )
            time.sleep(min(_BEAT_SECONDS, 0.002 + (now - began) / 10))
        raise _error_of(**self._failure or {})

    def _has_failed(self) -> bool:
        if self._failure is None and self._store.check(["failure"]):
            self._failure = json.loads(self._store.get("failure"))
            with suppress(RuntimeError):
                self._store.add("told", 1)
        return self._failure is not None


def _error_of(rank: int, kind: str, message: str, problems: list[Any]) -> Exception:
    """Another rank's error. One of the package's keeps its type, so that one `except` serves all ranks."""
    own = getattr(errors, kind, None)
    if not (isinstance(own, type) and issubclass(own, Exception)):
        own, message = RuntimeError, f"{kind}: {message}"
    error = own(message)
    if isinstance(error, SFTDataError):
        error.problems = tuple(Problem(Origin(*origin), *rest) for origin, *rest in problems)
    error.add_note(f"This happened on rank {rank}, whose log has the traceback.")
    return error
