"""A folder whose files are published whole, and can later be told from damaged ones."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import xxhash

from nemo_sft.store.owners import owned_name


class Seal(NamedTuple):
    checksum: str
    # Size, and the times of the last write and the last change. No program can set the second back.
    stamp: list[int]


class SealingWriter:
    """Hashes what passes through to a file."""

    closed = False
    # Set once the file is published.
    seal: Seal

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest = file, xxhash.xxh3_128()

    def write(self, content: bytes | memoryview) -> int:
        self.digest.update(content)
        return self._file.write(content)


def mapped(path: Path) -> pa.Buffer:
    """The mapping outlives the open file, so thousands of shards take no file descriptors."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


class SealedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def sealing(self, name: str) -> Iterator[SealingWriter]:
        with self._draft() as draft:
            with draft.open("wb") as file:
                yield (writer := SealingWriter(file))
            checksum = writer.digest.hexdigest()
            # Another machine may have published the same bytes. On NFS, replacing them would crash their readers.
            try:
                os.link(draft, self.path / name)
            except OSError:
                if not self.intact(name, Seal(checksum, []), trust_stamp=False):
                    draft.replace(self.path / name)
        writer.seal = Seal(checksum, self._stamp(name))

    def write_table(self, name: str, table: pa.Table) -> Seal:
        with self.sealing(name) as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        return file.seal

    def intact(self, name: str, seal: Seal, *, trust_stamp: bool = True) -> Seal | None:
        """The file's seal as of now, or None if it is missing or damaged. A file with its old stamp is not read."""
        try:
            stamp = self._stamp(name)
            if trust_stamp and stamp == seal.stamp:
                return seal
            whole = xxhash.xxh3_128_hexdigest(memoryview(mapped(self.path / name))) == seal.checksum
        except OSError:
            return None
        return Seal(seal.checksum, stamp) if whole else None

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

    def _stamp(self, name: str) -> list[int]:
        status = (self.path / name).stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        # No fsync: a file torn by a power cut fails its checksum or its examples' digests, and is built again.
        draft = self.path / owned_name(".partial")
        with self.explained():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                yield draft
            finally:
                draft.unlink(missing_ok=True)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Make room, or choose another folder with cache_dir or NEMO_SFT_CACHE; finished shards are kept"
            raise OSError(
                error.errno, f"Cannot write to the cache at {self.path}: {error.strerror}. {remedy}."
            ) from error
