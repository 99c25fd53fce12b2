"""Stops a run whose ranks hold different data, since each rank takes its share of steps that all must plan alike.

Ranks meet in torch.distributed's key-value store and not in a collective, which would hang a script that looks at a
batch on one rank.
"""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from nemo_sft.core.errors import SFTDataError
from nemo_sft.loading.plans import Plan

# After this a rank goes on alone. One that comes later still finds the difference, and stops before the step ends.
_SECONDS_TO_WAIT = 10.0
_REMEDY = (
    "Each rank takes its share of one common order, so some examples would be used twice and others never. The usual "
    "cause is a shuffle(), train_test_split() or random_split() without a seed, a seed that depends on the rank, or "
    "data that was sharded already. Give every rank the whole data and the same seed (in TrainingArguments, "
    "data_seed). The loader shuffles and shards by itself."
)


class Agreement:
    """The comparisons of one plan. A rank's n-th plan of a `role` is compared with the other ranks' n-th."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._store: Any = dist.distributed_c10d._get_default_store()
        # The store may outlive a restart of the ranks.
        prefix = f"nemo_sft/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{role}"
        self._prefix = f"{prefix}/{self._store.add(f'{prefix}/plans of {dist.get_rank()}', 1)}"
        self._agreed: set[str] = set()
        self._is_alone = False

    @classmethod
    def of(cls, plan: Plan, role: str) -> "Agreement":
        if plan not in _AGREEMENTS:
            _AGREEMENTS[plan] = cls(role)
        return _AGREEMENTS[plan]

    def is_reached(self, topic: str) -> bool:
        return topic in self._agreed

    def require(self, topic: str, facts: Mapping[str, Any], *, all_ranks_call: bool = False) -> None:
        """Raise on every rank unless all state the same `facts`."""
        patience = self._store.timeout.total_seconds() if all_ranks_call else 0 if self._is_alone else _SECONDS_TO_WAIT
        stated = self._exchange(topic, json.dumps(facts), patience)
        self._is_alone = len(stated) < dist.get_world_size()
        (first, expected), *others = ((rank, json.loads(text)) for rank, text in stated.items())
        for rank, found in others:
            if differences := [
                f"{name} is {expected.get(name)!r} on rank {first} and {found.get(name)!r} on rank {rank}"
                for name in expected | found
                if expected.get(name) != found.get(name)
            ]:
                # The store ends with the rank that hosts it, so that rank must not leave before the others have read.
                with suppress(RuntimeError):
                    self._exchange(f"{topic}/read", "", _SECONDS_TO_WAIT)
                raise SFTDataError("\n  ".join([f"The ranks hold different {self._role} data:", *differences, _REMEDY]))
        if not self._is_alone:
            self._agreed.add(topic)

    def _exchange(self, topic: str, text: str, seconds: float) -> dict[int, bytes]:
        """By rank, the texts of those that come in time."""
        keys = {rank: f"{self._prefix}/{topic}/{rank}" for rank in range(dist.get_world_size())}
        self._store.set(keys[dist.get_rank()], text)
        deadline = time.monotonic() + seconds
        while not self._store.check(list(keys.values())):
            if time.monotonic() >= deadline:
                keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
                break
            time.sleep(0.01)
        return dict(zip(keys, self._store.multi_get(list(keys.values())), strict=True))


_AGREEMENTS: WeakKeyDictionary[Plan, Agreement] = WeakKeyDictionary()
