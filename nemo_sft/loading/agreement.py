"""Stops a run whose ranks hold different data, since each rank takes its share of steps that all must plan alike."""

import json
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
import xxhash

from nemo_sft.core.errors import SFTDataError
from nemo_sft.loading.board import Board, polls
from nemo_sft.loading.exchange import Exchange
from nemo_sft.loading.plans import Plan
from nemo_sft.packing.schedule import Geometry

# The first topic. Each later one is a span of a stream.
PLAN = "plan"
# After this a rank goes on alone. One that comes later still finds the difference, and stops before the step ends.
_SECONDS_TO_WAIT = 10.0
# Older spans are erased, so that a long run does not fill the store.
_SPANS_KEPT = 8
_ERROR, _WITHDRAWN = "error", "-"
_REMEDY = (
    "Each rank takes its share of one common order, so some examples would be used twice and others never. The usual "
    "cause is a shuffle(), train_test_split() or random_split() without a seed, a seed that depends on the rank, or "
    "data that was sharded already. Give every rank the whole data and the same seed (in TrainingArguments, "
    "data_seed). The loader shuffles and shards by itself."
)


class Agreement:
    """The comparisons of one plan. A rank's n-th plan of a `role` is compared with the other ranks' n-th.

    Under a trainer, every process reads the data and is waited for. An own loop may read it in only some processes, so
    one process of each data-parallel rank is enough. Any other compares itself with those when it comes.
    """

    def __init__(self, role: str, geometry: Geometry) -> None:
        self._role, self._geometry, self._board = role, geometry, Board(role)
        self._agreed: set[str] = set()
        self._spans: deque[str] = deque()
        self._is_alone = self._all_processes_read = False

    @classmethod
    def of(cls, plan: Plan, role: str, geometry: Geometry, *, all_ranks_call: bool = False) -> "Agreement | None":
        """None where no other process is known to need the same data."""
        if not (dist.is_available() and dist.is_initialized()) or geometry.world_size * geometry.replicas == 1:
            return None
        if plan not in _AGREEMENTS:
            _AGREEMENTS[plan] = cls(role, geometry)
        agreement = _AGREEMENTS[plan]
        agreement._geometry = geometry
        agreement._all_processes_read |= all_ranks_call
        return agreement

    def exchange(self) -> Exchange | None:
        """The means by which the ranks share the encoding of a pass."""
        rank, world_size, *_ = self._geometry
        if self._all_processes_read:
            rank, world_size = dist.get_rank(), dist.get_world_size()
        return Exchange(self._board, rank, world_size, self._is_alone) if world_size > 1 else None

    def is_reached(self, topic: str) -> bool:
        return topic in self._agreed

    def require(self, topic: str, facts: Mapping[str, Any], *, all_ranks_call: bool = False) -> None:
        """Raise on every rank unless all state the same `facts`."""
        patience = self._board.timeout if all_ranks_call else self._patience
        checksums, is_whole = self._meet(topic, self._state(topic, facts), patience)
        self._is_alone = not is_whole
        if len(set(checksums.values())) > 1 and (message := self._difference(topic, sorted(checksums))):
            self._wait_for_readers(topic)
            raise SFTDataError(message)
        if is_whole:
            self._agreed.add(topic)

    @contextmanager
    def sharing_errors(self, topic: str) -> Iterator[None]:
        """An error in the block also stops the ranks that `require` this topic, with the same message."""
        try:
            yield
        except Exception as error:
            with suppress(RuntimeError):  # The error may be that the store is gone.
                if not self.is_reached(topic):
                    self._meet(topic, self._state(topic, {_ERROR: f"{type(error).__name__}: {error!s:.10000}"}), 0)
                    self._wait_for_readers(topic)
                    self._meet(topic, _WITHDRAWN, 0)  # The caller may try again.
            raise

    @property
    def _patience(self) -> float:
        return 0 if self._is_alone else _SECONDS_TO_WAIT

    def _state(self, topic: str, facts: Mapping[str, Any]) -> str:
        """Leave the facts for ranks that find a difference, and return their checksum."""
        if topic != PLAN and topic not in self._spans:
            self._spans.append(topic)
            if len(self._spans) > _SPANS_KEPT:
                self._board.erase(oldest := self._spans.popleft())
                self._board.erase(f"{oldest}/{dist.get_rank()}")
        self._board.write(f"{topic}/{dist.get_rank()}", text := json.dumps(facts))
        return xxhash.xxh3_64_hexdigest(text.encode())

    def _meet(self, topic: str, checksum: str, seconds: float) -> tuple[dict[int, str], bool]:
        """By process, the checksums of those that come in time; and whether all came that are waited for."""
        own = f"{dist.get_rank()} {self._geometry.rank} {checksum}"
        if self._lines(topic).get(dist.get_rank()) != own:
            self._board.append(topic, own + "\n")
        for _ in polls(time.monotonic() + seconds):
            present = [line.split() for line in self._lines(topic).values() if not line.endswith(_WITHDRAWN)]
            has_each_rank = len({rank for _, rank, _ in present}) >= self._geometry.world_size
            if is_whole := len(present) == dist.get_world_size() or (has_each_rank and not self._all_processes_read):
                break
        return {int(process): checksum for process, _, checksum in present}, is_whole

    def _lines(self, topic: str) -> dict[int, str]:
        """Each process's latest line: its number, its data-parallel rank and its checksum."""
        return {int(line.partition(" ")[0]): line for line in self._board.read(topic).splitlines()}

    def _difference(self, topic: str, processes: list[int]) -> str | None:
        stated = {rank: json.loads(text) for rank in processes if (text := self._board.read(f"{topic}/{rank}"))}
        for rank, facts in stated.items():
            if _ERROR in facts:
                return f"Rank {rank} cannot read the {self._role} data. {facts[_ERROR]}"
        (first, expected), *others = stated.items()
        for rank, found in others:
            if differences := [
                f"{name} is {expected.get(name)!r} on rank {first} and {found.get(name)!r} on rank {rank}"
                for name in expected | found
                if expected.get(name) != found.get(name)
            ]:
                return "\n  ".join([f"The ranks hold different {self._role} data:", *differences, _REMEDY])
        return None

    def _wait_for_readers(self, topic: str) -> None:
        """The store ends with the rank that hosts it, so that rank must not leave before the others have read."""
        with suppress(RuntimeError):
            self._meet(f"{topic}/read", "read", self._patience)


_AGREEMENTS: WeakKeyDictionary[Plan, Agreement] = WeakKeyDictionary()
