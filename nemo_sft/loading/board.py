"""Where ranks leave values for each other: torch.distributed's key-value store.

A collective would hang unless every rank called it, in one order. A script may look at a batch on one rank, and only
some ranks of a pipeline read data. No call here waits for another rank, and none depends on the group's backend.
"""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
import xxhash

# A TCPStore refuses a value of more than 8 MiB.
_PIECE_BYTES = 4 << 20
_ABSENT = b"absent"
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.002, 0.05


def polls(deadline: float) -> Iterator[None]:
    """Yield at once, and then at growing intervals until `time.monotonic()` reaches the deadline."""
    yield
    sleep = _SHORTEST_SLEEP
    while time.monotonic() < deadline:
        time.sleep(sleep)
        sleep = min(1.5 * sleep, _LONGEST_SLEEP)
        yield


def meeting_place(role: str) -> tuple[Any, str]:
    """The ranks' store, and a prefix for keys. A rank's n-th call for a `role` gets that of the other ranks' n-th."""
    store = dist.distributed_c10d._get_default_store()
    # The store may outlive a restart of the ranks.
    prefix = f"nemo_sft/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{role}"
    return store, f"{prefix}/{store.add(f'{prefix}/calls of {dist.get_rank()}', 1)}"


class Board:
    """The keys of one plan. A rank's n-th board of a `role` is the same as the other ranks' n-th.

    A note is a small value. A parcel has any size, and is removed once its sender no longer holds the board.
    """

    def __init__(self, role: str) -> None:
        self._store, self._prefix = meeting_place(role)
        inner: Any = self._store
        while isinstance(inner, dist.PrefixStore):
            inner = inner.underlying_store
        path = inner.path if isinstance(inner, dist.FileStore) else None  # type: ignore[attr-defined]
        self._pieces: Any = _Files(path) if path else self._store
        self._sent: set[str] = set()
        # At the interpreter's exit the store's host may be gone, but files would stay.
        weakref.finalize(self, _remove, self._pieces, self._sent, os.getpid()).atexit = self._pieces is not self._store

    @property
    def timeout(self) -> float:
        """The seconds for which the process group waits for a rank."""
        return self._store.timeout.total_seconds()

    def write(self, key: str, note: str) -> None:
        self._store.set(f"{self._prefix}/{key}", note)

    def append(self, key: str, note: str) -> None:
        self._store.append(f"{self._prefix}/{key}", note)

    def read(self, key: str) -> str:
        """The note, or an empty string."""
        return _value(self._store, f"{self._prefix}/{key}").decode()

    def erase(self, key: str) -> None:
        self._store.delete_key(f"{self._prefix}/{key}")

    def send(self, key: str, label: str, parcel: bytes) -> None:
        """Put a parcel in the place of the key's earlier one. The label is one line."""
        key, starts = f"{self._prefix}/{key}", range(0, len(parcel), _PIECE_BYTES)
        for number, start in enumerate(starts):
            self._sent.add(f"{key}/{number}")
            self._pieces.set(f"{key}/{number}", parcel[start : start + _PIECE_BYTES])
        self._sent.add(key)
        self._pieces.set(key, f"{label}\n{len(starts)} {xxhash.xxh3_64_hexdigest(parcel)}".encode())

    def label(self, key: str) -> str:
        """The label of the key's parcel, or an empty string."""
        return _value(self._pieces, f"{self._prefix}/{key}").decode().partition("\n")[0]

    def receive(self, key: str, label: str) -> bytes | None:
        """The parcel with this label, unless it has been replaced or is being replaced."""
        key = f"{self._prefix}/{key}"
        found, _, contents = _value(self._pieces, key).decode().partition("\n")
        if found != label:
            return None
        count, checksum = contents.split()
        parcel = b"".join(_value(self._pieces, f"{key}/{number}") for number in range(int(count)))
        return parcel if xxhash.xxh3_64_hexdigest(parcel) == checksum else None


class _Files:
    """Values as files beside a FileStore's, which every rank can reach. That store's own file never shrinks."""

    def __init__(self, store_path: str) -> None:
        self._store_path = os.path.abspath(store_path)

    def _path(self, key: str) -> Path:
        return Path(f"{self._store_path}.nemo_sft-{xxhash.xxh3_64_hexdigest(key.encode())}")

    def set(self, key: str, value: bytes) -> None:
        partial = Path(f"{self._path(key)}.{dist.get_rank()}")
        partial.write_bytes(value)
        partial.replace(self._path(key))

    def get(self, key: str) -> bytes:
        try:
            return self._path(key).read_bytes()
        except FileNotFoundError:
            return b""

    def delete_key(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)


def _value(store: Any, key: str) -> bytes:
    if isinstance(store, _Files):
        return store.get(key)
    # A store's `get` waits for a missing key, and a key may be deleted just after a `check`. This changes nothing.
    value = store.compare_set(key, _ABSENT, _ABSENT)
    return b"" if value == _ABSENT else value


def _remove(store: Any, keys: set[str], process: int) -> None:
    if os.getpid() == process:  # A loader's worker must not use the connection that it inherits.
        with suppress(RuntimeError, OSError):
            for key in keys:
                store.delete_key(key)
