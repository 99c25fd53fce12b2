"""Files that are named after the process that owns them. Unlike a lock, a name is seen on every machine."""

import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import xxhash

# A process on another machine cannot be seen, so its files count for longer than a job lasts.
_FOREIGN_SECONDS = 30 * 86_400


def owned_name(suffix: str) -> str:
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex}{suffix}"


def owner_is_running(path: Path) -> bool | None:
    """None if the owner is on another machine, and may be."""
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
    """Containers may share a host's name, but not the numbers of its processes."""
    namespace = ""
    with suppress(OSError):
        # With the user, since a cluster may hide other users' processes.
        namespace = f"{os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return xxhash.xxh3_64_hexdigest(f"{socket.gethostname()} {namespace}".encode())
