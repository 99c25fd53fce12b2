"""Preparation on a real local Ray instance."""

import json
import os
import signal
import sys
import threading

import psutil
import pytest

from nemo_sft import make_sft_dataset, read_report
from tests.chats import assistant, user


def test_a_killed_worker_changes_nothing(ray_cluster, smol, tmp_path):
    rows = [{"messages": [user(f"q {n} " * 30), assistant(f"a {n}")]} for n in range(2400)]
    for part in range(12):
        (tmp_path / f"{part:02d}.jsonl").write_text("\n".join(map(json.dumps, rows[part::12])) + "\n{broken")
    source, cache = str(tmp_path / "*.jsonl"), tmp_path / "shared"
    killed, finished = [], threading.Event()

    def kill_a_busy_worker():
        while not killed and not finished.wait(0.01):
            for child in psutil.Process().children(recursive=True) if any(cache.rglob("*.arrow")) else ():
                if child.status() != psutil.STATUS_ZOMBIE and "_run_in_worker" in " ".join(child.cmdline()):
                    os.kill(child.pid, signal.SIGKILL)
                    killed.append(child.pid)
                    break

    killer = threading.Thread(target=kill_a_busy_worker)
    killer.start()
    try:
        remote = make_sft_dataset(source, smol, ray=True, cache_dir=cache, on_invalid="drop", fast=False)
    finally:
        finished.set()
        killer.join()
    local = make_sft_dataset(source, smol, num_proc=1, on_invalid="drop", fast=False)
    assert killed
    assert (remote.to_dict(), read_report(remote)) == (local.to_dict(), read_report(local))


def test_without_ray_the_error_names_the_extra(monkeypatch, gpt2):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"pip install \"\.\[ray\]\""):
        make_sft_dataset([{"text": "no ray here"}], gpt2, ray=True)
