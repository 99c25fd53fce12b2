"""The cache on a cluster's file system, whose locks may be missing or may hold on one machine only."""

import errno
import fcntl
import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nemo_sft import make_sft_dataset
from nemo_sft.store.cache import Entry
from tests.store.test_cache_command import run
from tests.training import toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = toy.rows(6)
# Uses an entry, and stops in the middle of publishing a file that the test's own process writes too.
JOB = """
import errno, fcntl, socket, sys
from pathlib import Path

def flock(*_):
    if sys.argv[2] == "none":
        raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock, socket.gethostname = flock, lambda name=sys.argv[3]: name
from nemo_sft.store.cache import Entry

entry = Entry(Path(sys.argv[1]))
lease, content = entry.lease(), (entry.path / "000000.arrow").read_bytes()
for path in [*entry.path.glob("*.record"), *entry.path.glob("*.arrow")]:
    path.unlink()
with entry.locked(tidy=True), entry.publishing("000000.arrow") as file:
    file.write(content)
    print("writing", flush=True)
    input()
"""


@pytest.fixture(params=["none", "local"])
def locks(request, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "none":
        monkeypatch.setattr(fcntl, "flock", flock)
    return request.param


def prepare(cache):
    dataset = make_sft_dataset(ROWS, toy.tokenizer(), 32, cache_dir=cache)
    return dataset.to_dict(), Path(dataset.cache_files[0]["filename"]).parent


def start(entry, locks, host):
    gc.collect()
    job = subprocess.Popen([sys.executable, "-c", JOB, entry, locks, host], stdin=-1, stdout=-1)
    assert job.stdout.readline() == b"writing\n"
    return job


@pytest.mark.parametrize("host", ["another", os.uname().nodename], ids=["another node", "this node"])
def test_two_builders_disturb_none_of_each_other_s_files(tmp_path, locks, host):
    expected, entry = prepare(tmp_path)
    with start(entry, locks, host) as job:
        assert prepare(tmp_path)[0] == expected
        published = (entry / "000000.arrow").stat().st_ino
        job.communicate(b"\n")
    assert (job.returncode, (entry / "000000.arrow").stat().st_ino) == (0, published)
    assert prepare(tmp_path)[0] == expected
    gc.collect()
    assert [*entry.glob("*.partial"), *entry.glob("*.user")] == []


def test_another_node_s_job_keeps_its_entry_and_its_death_blocks_nothing(tmp_path, locks):
    expected, entry = prepare(tmp_path)
    with start(entry, locks, "another") as job:
        assert "another machine or user may be using it" in run(tmp_path, "prune", "--all")
        job.kill()
    assert prepare(tmp_path)[0] == expected
    assert "perhaps in use elsewhere" in run(tmp_path)
    run(tmp_path, "prune", entry.name)
    assert not entry.exists()


def test_what_another_node_left_long_ago_is_removed(tmp_path, locks):
    _, entry = prepare(tmp_path)
    with start(entry, locks, "another") as job:
        job.kill()
    leftovers = [*entry.glob("*.partial"), *entry.glob("*.user")]
    for path in leftovers:
        os.utime(path, (time.time() - 31 * 86_400,) * 2)
    prepare(tmp_path)
    assert [path.exists() for path in leftovers] == [False, False]
    assert "Removed 1 entry" in run(tmp_path, "prune", "--all")


def test_a_forked_worker_does_not_end_its_parent_s_lease(tmp_path):
    entry = Entry(tmp_path)
    leases = [entry.lease()]
    if (worker := os.fork()) == 0:
        leases.clear()
        os._exit(0)
    os.waitpid(worker, 0)
    assert entry.is_in_use() is True
    leases.clear()
    assert entry.is_in_use() is False


def test_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    expected, _ = prepare(tmp_path / "usual")
    monkeypatch.setattr(os, "link", link)
    assert prepare(tmp_path / "other")[0] == expected
