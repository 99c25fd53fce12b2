"""A prepared dataset's folder: numbered Arrow shards, each published whole and checked before use."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import xxhash

from nemo_sft.store.report import Report

FORMAT_VERSION = 1


class Shard(NamedTuple):
    # Which of the source's files its rows came from.
    part: int
    report: Report
    fast_path_failed: bool = False


class _Hashing(NamedTuple):
    """Hashes what passes through to a file."""

    file: BinaryIO
    digest: xxhash.xxh3_128
    closed: bool = False

    def write(self, content: bytes) -> int:
        self.digest.update(content)
        return self.file.write(content)


def cache_root(cache_dir: str | os.PathLike | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nemo_sft"
    return Path(cache_dir or os.environ.get("NEMO_SFT_CACHE") or default).expanduser().absolute()


@cache
def _code_fingerprint() -> str:
    """A corrected mask must never be served stale, so the key covers the code that makes rows."""
    package = Path(__file__).parent.parent
    digest = xxhash.xxh3_128()
    for pattern in (
        "conversation.py",
        "examples.py",
        "reading/**/*.py",
        "tokenization/*.py",
        "encoding/*.py",
        "store/*.py",
    ):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


class CacheFolder:
    def __init__(self, root: Path, *fingerprints: str) -> None:
        self.key = xxhash.xxh3_128_hexdigest(" ".join([_code_fingerprint(), *fingerprints]).encode())
        self.path = root / f"v{FORMAT_VERSION}" / self.key

    def shard_path(self, number: int) -> Path:
        return self.path / f"{number:06d}.arrow"

    def write_shard(self, number: int, table: pa.Table, shard: Shard) -> None:
        digest = xxhash.xxh3_128()
        with (
            self._publishing(self.shard_path(number)) as file,
            pa.ipc.new_stream(_Hashing(file, digest), table.schema) as writer,
        ):
            writer.write_table(table)
        facts = [digest.hexdigest(), shard.part, shard.report.to_json(), shard.fast_path_failed]
        self.write_record(f"{number:06d}", facts)

    def read_shard(self, number: int) -> Shard | None:
        """None if the shard is missing or damaged."""
        facts = self.read_record(f"{number:06d}")
        if facts is None:
            return None
        checksum, part, report, fast_path_failed = facts
        try:
            with pa.memory_map(str(self.shard_path(number))) as file:
                whole = xxhash.xxh3_128_hexdigest(memoryview(file.read_buffer())) == checksum
        except OSError:
            return None
        return Shard(part, Report.from_json(report), fast_path_failed) if whole else None

    def write_record(self, name: str, value: object) -> None:
        text = json.dumps(value).encode()
        with self._publishing(self.path / f"{name}.record") as file:
            file.write(xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)

    def read_record(self, name: str) -> list | None:
        try:
            checksum, _, text = (self.path / f"{name}.record").read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(text) if xxhash.xxh3_64_hexdigest(text).encode() == checksum else None

    @contextmanager
    def _publishing(self, path: Path) -> Iterator[BinaryIO]:
        # No fsync: a file torn by a power cut fails its checksum and is built again.
        temporary = path.with_name(f"{uuid.uuid4().hex}.partial")
        with self._explained():
            try:
                with temporary.open("wb") as file:
                    yield file
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Wait for any other process that is building this dataset. Without locks both build, to the same bytes."""
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("ab")
        with lock:
            with suppress(ImportError, OSError):
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX)
                for leftover in self.path.glob("*.partial"):
                    leftover.unlink()
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Make room, or choose another folder with cache_dir or NEMO_SFT_CACHE; finished shards are kept"
            raise OSError(
                error.errno, f"Cannot write to the cache at {self.path}: {error.strerror}. {remedy}."
            ) from error
