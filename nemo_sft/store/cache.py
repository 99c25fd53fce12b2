"""The cache: an entry for each source, tokenizer and options, with who is building it and who is using it."""

import atexit
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import xxhash
from filelock import BaseFileLock, FileLock

from nemo_sft.core.destinations import local_path
from nemo_sft.store.owners import owned_name, owner_is_running
from nemo_sft.store.sealed import Seal, SealedFolder

FORMAT_VERSION = 2
_leases: weakref.WeakValueDictionary[tuple[int, Path], "Lease"] = weakref.WeakValueDictionary()


def cache_root(cache_dir: str | os.PathLike | None) -> Path:
    if cache_dir:
        return local_path("cache_dir", cache_dir).absolute()
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nemo_sft"
    return local_path("NEMO_SFT_CACHE", os.environ.get("NEMO_SFT_CACHE") or default).absolute()


@cache
def _code_fingerprint() -> str:
    """A corrected mask must never be served stale, so the key covers the code that makes examples."""
    package = Path(__file__).parent.parent
    digest = xxhash.xxh3_128()
    for folder in ("core", "reading", "tokenization", "templates", "encoding", "pipeline", "store"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_key(*fingerprints: str) -> str:
    return xxhash.xxh3_128_hexdigest(" ".join([_code_fingerprint(), *fingerprints]).encode())


def known_sources(root: Path) -> SealedFolder:
    """A record for each source seen: from its files' paths, sizes and times to the fingerprint of their content."""
    return SealedFolder(root / f"v{FORMAT_VERSION}" / "sources")


class Entry(SealedFolder):
    """Holds the record "about", shards with a record each, and listings of the files that make something whole."""

    @classmethod
    def at(cls, root: Path, key: str) -> "Entry":
        return cls(root / f"v{FORMAT_VERSION}" / key)

    @property
    def key(self) -> str:
        return self.path.name

    def write_listing(self, name: str, seals: Mapping[str, Seal], **facts: Any) -> dict[str, Any]:
        listing = facts | {"seals": seals}
        self.write_record(name, listing)
        return listing

    def listing(self, name: str) -> dict[str, Any] | None:
        """The listing, if every file in it is intact."""
        listing = self.read_record(name)
        if listing is None:
            return None
        before = {file: Seal(*seal) for file, seal in listing["seals"].items()}
        seals = {}
        for file, seal in before.items():
            if (now := self.intact(file, seal)) is None:
                return None
            seals[file] = now
        if seals != before:  # Copied or touched. With the new stamps, the next opening need not read them again.
            with suppress(OSError):
                self.write_record(name, listing | {"seals": seals})
        return listing

    @contextmanager
    def locked(self, *, tidy: bool = False) -> Iterator[None]:
        """Wait for any other process that is building here.

        The lock only saves work. Where it is missing, or holds on one machine only, both build, to the same bytes.
        """
        lock = self.build_lock()
        with suppress(OSError):  # A cache may be read-only, and a file system may have no locks.
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        try:
            for leftover in [*self.path.glob("*.partial"), *self.path.glob("*.user")] if tidy else ():
                if owner_is_running(leftover) is False:
                    with suppress(OSError):
                        leftover.unlink()
            yield
        finally:
            lock.release()

    def build_lock(self) -> BaseFileLock:
        # The fallback is a marker file, for which other machines would wait for ever if its holder were killed.
        return FileLock(self.path / "lock", thread_local=False, fallback_to_soft=False)

    def is_in_use(self) -> bool | None:
        """None if only a process on another machine may be using it."""
        running = set(map(owner_is_running, self.path.glob("*.user")))
        return True in running or (None if None in running else False)

    def lease(self) -> "Lease":
        """Keeps the entry from being pruned for as long as the result is referred to."""
        with self.locked():
            lease = _leases.get((os.getpid(), self.path))
            if lease is None or not lease.path.exists():
                lease = _leases[os.getpid(), self.path] = Lease(self.path)
            _mark_used(self.path)
        return lease


class Lease:
    """An empty file whose name says which process is using the entry."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / owned_name(".user")
        with suppress(OSError):
            self.path.touch()
            atexit.register(release := partial(_release, self.path, os.getpid()))
            weakref.finalize(self, _end_lease, folder, release).atexit = False


def _end_lease(folder: Path, release: Callable[[], None]) -> None:
    # `map` writes its result here, and that dataset holds no lease. It may live as long as the process does.
    if not any(folder.glob("cache-*.arrow")):
        atexit.unregister(release)
        release()


def _release(lease: Path, owner: int) -> None:
    if owner == os.getpid():  # A forked worker has copies of its parent's leases.
        with suppress(OSError):
            lease.unlink()
        _mark_used(lease.parent)


def _mark_used(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder / "about.record")
