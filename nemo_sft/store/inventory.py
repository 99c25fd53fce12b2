"""What the cache holds: listing, verifying and removing its entries."""

import os
import re
import shutil
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import Timeout

from nemo_sft.store.cache import FORMAT_VERSION, Entry, known_sources
from nemo_sft.store.sealed import Seal
from nemo_sft.store.stored import EXAMPLES_LISTING

# A cache_dir may be shared with other programs, so nothing else in it is ever touched.
_ENTRY = re.compile(r"v\d+/[0-9a-f]{32}")
_BEING_REMOVED = ".removed"


class EntryFacts(NamedTuple):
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
    """The most recently used first."""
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
    seals: dict[str, list] = {}
    for path in sorted(entry.path.glob("*.record")):
        if (record := entry.read_record(path.stem)) is None:
            damaged.append(path.name)
        else:
            seals |= record.get("seals") or ({path.stem: record["seal"]} if "seal" in record else {})
    for name, seal in seals.items():
        if entry.intact(name, Seal(*seal), trust_stamp=False) is None:
            damaged.append(name)
            with suppress(OSError):
                os.utime(entry.path / name)
    if any(name.endswith(".record") for name in damaged):
        # Without its listings, the next run goes through the entry's records, and writes again those that it lacks.
        for path in entry.path.glob("*.record"):
            if "seals" in (entry.read_record(path.stem) or {"seals": None}):
                with suppress(OSError):
                    path.unlink()
    return sorted(damaged) if entry.path.exists() else []


def remove_entry(facts: EntryFacts) -> bool:
    """False, with nothing removed, if it is being built or used, or has gained a user on another machine."""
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
