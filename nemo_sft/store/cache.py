"""The cache: a folder (an entry) for each source, tokenizer and set of options.

Files are published whole and with checksums, so a damaged one is found and built again. A lock says who is building an
entry, and a lease who is using it. `nemo-sft cache` lists, verifies and removes entries with the functions at the end.
"""

import atexit
import json
import os
import re
import shutil
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import psutil
import pyarrow as pa
import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from nemo_sft.core.options import local_path

FORMAT_VERSION = 2
# The packages that make no example. Any other, also a new or renamed one, is covered by the cache's keys.
_AFTER_PREPARATION = {"packing", "batching", "loading", "modeling", "serving", "trainers", "audit", "cli"}
# The stored names of one file's checksum in its record, and of all files' checksums in a listing.
_CHECKSUM, _CHECKSUMS = "seal", "seals"
EXAMPLES_LISTING = "examples"
_leases: weakref.WeakValueDictionary[tuple[int, Path], "Lease"] = weakref.WeakValueDictionary()
# A process on another machine cannot be seen, so its files count for longer than a job lasts.
_FOREIGN_SECONDS = 30 * 86_400
# A cache_dir may be shared with other programs, so nothing else in it is ever touched.
_ENTRY = re.compile(r"v\d+/[0-9a-f]{32}")
_BEING_REMOVED = ".removed"


def cache_root(cache_dir: str | os.PathLike | None) -> Path:
    if cache_dir:
        return local_path("cache_dir", cache_dir).absolute()
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nemo_sft"
    return local_path("NEMO_SFT_CACHE", os.environ.get("NEMO_SFT_CACHE") or default).absolute()


@cache
def _code_fingerprint() -> str:
    """A hash of the code that makes examples. Every key covers it, so that a corrected mask is never served stale."""
    package, digest = Path(__file__).parent.parent, xxhash.xxh3_128()
    for folder in sorted(package.iterdir()):
        for path in [] if folder.name in _AFTER_PREPARATION else sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_key(*fingerprints: str) -> str:
    return xxhash.xxh3_128_hexdigest(" ".join([_code_fingerprint(), *fingerprints]).encode())


class Checksum(NamedTuple):
    """A file's hash, with a stamp by which an untouched file is recognised without being read."""

    digest: str
    # Size, and the times of the last write and the last change. No program can set the second back.
    stamp: list[int]


class HashingWriter:
    """A file that hashes what is written to it."""

    closed = False
    # Set once the file is published.
    checksum: Checksum

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash = file, xxhash.xxh3_128()

    def write(self, content: bytes | memoryview) -> int:
        self.hash.update(content)
        return self._file.write(content)


def mapped(path: Path) -> pa.Buffer:
    """A file's content, memory-mapped. No descriptor stays open, so thousands of shards can be mapped."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


class CheckedFolder:
    """A folder of files that appear whole or not at all, and of records: small JSON files with their own hash."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def publishing(self, name: str) -> Iterator[HashingWriter]:
        with self._draft() as draft:
            with draft.open("wb") as file:
                yield (writer := HashingWriter(file))
            digest = writer.hash.hexdigest()
            # Another machine may have published the same bytes. On NFS, replacing them would crash their readers.
            try:
                os.link(draft, self.path / name)
            except OSError:
                if not self.intact(name, Checksum(digest, []), trust_stamp=False):
                    draft.replace(self.path / name)
        writer.checksum = Checksum(digest, self._stamp(name))

    def write_table(self, name: str, table: pa.Table) -> Checksum:
        with self.publishing(name) as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        return file.checksum

    def intact(self, name: str, checksum: Checksum, *, trust_stamp: bool = True) -> Checksum | None:
        """The file's checksum as of now, or None if it is missing or damaged. A file with its old stamp is not read."""
        try:
            stamp = self._stamp(name)
            if trust_stamp and stamp == checksum.stamp:
                return checksum
            whole = xxhash.xxh3_128_hexdigest(memoryview(mapped(self.path / name))) == checksum.digest
        except OSError:
            return None
        return Checksum(checksum.digest, stamp) if whole else None

    def write_record(self, name: str, value: dict[str, Any]) -> None:
        text = json.dumps(value).encode()
        with self._draft() as draft:
            draft.write_bytes(xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)
            draft.replace(self.path / f"{name}.record")

    def read_record(self, name: str) -> dict[str, Any] | None:
        try:
            checksum, _, text = (self.path / f"{name}.record").read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(text) if xxhash.xxh3_64_hexdigest(text).encode() == checksum else None

    def record_file(self, name: str, checksum: Checksum, **facts: Any) -> None:
        """Write the record that marks a published file as finished."""
        self.write_record(name, {_CHECKSUM: checksum, **facts})

    def finished_file(self, name: str, *, trust_stamp: bool = False) -> tuple[Checksum, dict[str, Any]] | None:
        """The checksum and facts that `record_file` was given, if the file is still intact."""
        record = self.read_record(name)
        checksum = record and self.intact(name, Checksum(*record[_CHECKSUM]), trust_stamp=trust_stamp)
        return (checksum, record) if record and checksum else None

    def _stamp(self, name: str) -> list[int]:
        status = (self.path / name).stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        # No fsync: a file torn by a power cut fails its checksum or its examples' digests, and is built again.
        draft = self.path / _owned_name(".partial")
        with self._write_errors_explained():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                yield draft
            finally:
                draft.unlink(missing_ok=True)

    @contextmanager
    def _write_errors_explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Make room, or choose another folder with cache_dir or NEMO_SFT_CACHE; finished shards are kept"
            raise OSError(
                error.errno, f"Cannot write to the cache at {self.path}: {error.strerror}. {remedy}."
            ) from error


def known_sources(root: Path) -> CheckedFolder:
    """A record for each source seen: from its files' paths, sizes and times to the fingerprint of their content."""
    return CheckedFolder(root / f"v{FORMAT_VERSION}" / "sources")


class Entry(CheckedFolder):
    """The cache's folder for one preparation.

    It holds the record "about", the shards and the index, and files of public rows. Each shard has a record, so that an
    interrupted build resumes. A listing is a record of a whole set of files, and is written last.
    """

    @classmethod
    def at(cls, root: Path, key: str) -> "Entry":
        return cls(root / f"v{FORMAT_VERSION}" / key)

    @property
    def key(self) -> str:
        return self.path.name

    def write_listing(self, name: str, checksums: Mapping[str, Checksum], **facts: Any) -> dict[str, Any]:
        listing = facts | {_CHECKSUMS: checksums}
        self.write_record(name, listing)
        return listing

    def listing(self, name: str) -> dict[str, Any] | None:
        """The listing, if every file in it is intact."""
        listing = self.read_record(name)
        if listing is None:
            return None
        before = {file: Checksum(*checksum) for file, checksum in listing[_CHECKSUMS].items()}
        checksums = {}
        for file, checksum in before.items():
            if (now := self.intact(file, checksum)) is None:
                return None
            checksums[file] = now
        if checksums != before:  # Copied or touched. With the new stamps, the next opening need not read them again.
            with suppress(OSError):
                self.write_record(name, listing | {_CHECKSUMS: checksums})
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
                if _owner_is_running(leftover) is False:
                    with suppress(OSError):
                        leftover.unlink()
            yield
        finally:
            lock.release()

    def build_lock(self) -> BaseFileLock:
        # The fallback is a marker file, for which other machines would wait for ever if its holder were killed.
        return FileLock(self.path / "lock", thread_local=False, fallback_to_soft=False)

    def is_in_use(self) -> bool | None:
        """Whether a running process holds a lease; None if only one on another machine may."""
        running = set(map(_owner_is_running, self.path.glob("*.user")))
        return True in running or (None if None in running else False)

    def lease(self) -> "Lease":
        """Keep the entry from being pruned for as long as the returned lease is referred to."""
        with self.locked():
            lease = _leases.get((os.getpid(), self.path))
            if lease is None or not lease.path.exists():
                lease = _leases[os.getpid(), self.path] = Lease(self.path)
            _mark_used(self.path)
        return lease


class Lease:
    """An empty file whose name says which process is using the entry."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / _owned_name(".user")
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


def _owned_name(suffix: str) -> str:
    """A file name that identifies this process. Unlike a lock, a name is seen on every machine."""
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex}{suffix}"


def _owner_is_running(path: Path) -> bool | None:
    """Whether the process that named this file is alive; None if it is on another machine, and may be."""
    machine, _, rest = path.name.partition("-")
    try:
        if machine != _machine():
            return None if time.time() - path.stat().st_mtime < _FOREIGN_SECONDS else False
        return psutil.Process(int(rest.partition("-")[0])).status() != psutil.STATUS_ZOMBIE
    except (FileNotFoundError, psutil.NoSuchProcess):
        return False
    except (OSError, psutil.Error):
        return None


def _machine() -> str:
    """An id of this host and container. Containers may share a host's name, but not its process ids."""
    namespace = ""
    with suppress(OSError):
        # With the user, since a cluster may hide other users' processes.
        namespace = f"{os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return xxhash.xxh3_64_hexdigest(f"{socket.gethostname()} {namespace}".encode())


class EntryFacts(NamedTuple):
    """What `nemo-sft cache list` shows of an entry."""

    key: str
    path: str
    # The first of its `files`.
    source: str | None
    files: int | None
    tokenizer: str | None
    seq_length: int | None
    examples: int | None
    bytes: int
    # Seconds since 1970.
    last_used: float
    state: Literal["finished", "unfinished", "other release"]
    # None where its users cannot be seen: they are of another release, or on another machine.
    in_use: bool | None


def list_entries(root: Path) -> list[EntryFacts]:
    """The cache's entries, the most recently used first."""
    found = []
    for path in root.glob("v*/*"):
        if _ENTRY.fullmatch(path.relative_to(root).as_posix()) and path.is_dir() and not path.is_symlink():
            with suppress(FileNotFoundError):  # Pruned meanwhile.
                found.append(_facts(Entry(path)))
    return sorted(found, key=lambda facts: -facts.last_used)


def _facts(entry: Entry) -> EntryFacts:
    ours = entry.path.parent.name == f"v{FORMAT_VERSION}"
    about, listing = (entry.read_record(name) if ours else None for name in ("about", EXAMPLES_LISTING))
    size = 0
    for file in os.scandir(entry.path):
        with suppress(FileNotFoundError):  # A build renames its files.
            size += file.stat(follow_symlinks=False).st_size
    last_used = (entry.path / "about.record" if about else entry.path).stat().st_mtime
    return EntryFacts(
        key=entry.key,
        path=str(entry.path),
        **{name: (about or {}).get(name) for name in ("source", "files", "tokenizer", "seq_length")},
        examples=sum(listing["shard_sizes"]) if listing else None,
        bytes=size,
        last_used=last_used,
        state="other release" if not ours else "finished" if listing else "unfinished",
        in_use=entry.is_in_use() if ours else None,
    )


def damaged_files(facts: EntryFacts) -> list[str]:
    """Read every file in full. Each damaged one is touched, so that its next user checks it and builds it again."""
    entry, damaged = Entry(Path(facts.path)), []
    checksums: dict[str, list] = {}
    for path in sorted(entry.path.glob("*.record")):
        if (record := entry.read_record(path.stem)) is None:
            damaged.append(path.name)
        else:
            checksums |= record.get(_CHECKSUMS) or ({path.stem: record[_CHECKSUM]} if _CHECKSUM in record else {})
    for name, checksum in checksums.items():
        if entry.intact(name, Checksum(*checksum), trust_stamp=False) is None:
            damaged.append(name)
            with suppress(OSError):
                os.utime(entry.path / name)
    if any(name.endswith(".record") for name in damaged):
        # Without its listings, the next run goes through the entry's records, and writes again those that it lacks.
        for path in entry.path.glob("*.record"):
            if _CHECKSUMS in (entry.read_record(path.stem) or {_CHECKSUMS: None}):
                with suppress(OSError):
                    path.unlink()
    return sorted(damaged) if entry.path.exists() else []


def remove_entry(facts: EntryFacts) -> bool:
    """Delete an entry. Return False, with nothing removed, if it is being built or used on any machine."""
    entry = Entry(Path(facts.path))
    # In one step, so that a job that starts now finds all of it or none.
    leaving = entry.path.with_name(uuid.uuid4().hex + _BEING_REMOVED)
    with ExitStack() as held:
        try:
            held.enter_context(entry.build_lock().acquire(blocking=False))
        except (Timeout, PermissionError):
            return False
        except OSError:
            pass  # The file system has no locks.
        if (in_use := entry.is_in_use()) or (in_use is None and facts.in_use is False):
            return False
        try:
            entry.path.rename(leaving)
        except OSError:
            return False
    shutil.rmtree(leaving, ignore_errors=True)
    return True


def sweep(root: Path) -> None:
    """Remove what an interrupted removal left, and what is known of sources that have no entry."""
    for path in root.glob(f"v*/{'[0-9a-f]' * 32}{_BEING_REMOVED}"):
        shutil.rmtree(path)
    abouts = (Entry(path.parent).read_record("about") for path in root.glob(f"v{FORMAT_VERSION}/*/about.record"))
    contents, sources = {about["content"] for about in abouts if about}, known_sources(root)
    for path in sources.path.glob("*.record"):
        if (sources.read_record(path.stem) or {}).get("content") not in contents:
            path.unlink(missing_ok=True)
