"""Preparation on a real local Ray instance."""

import json
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from nemo_sft import make_sft_dataset, read_report, samples
from tests import resources
from tests.chats import assistant, user


def test_a_killed_worker_changes_nothing(ray_cluster, smol, tmp_path):
    rows = [{"messages": [user(f"q {n} " * 30), assistant(f"a {n}")]} for n in range(2400)]
    for part in range(12):
        (tmp_path / f"{part:02d}.jsonl").write_text("\n".join(map(json.dumps, rows[part::12])) + "\n{broken")
    source, cache = str(tmp_path / "*.jsonl"), tmp_path / "shared"
    killed, finished = [], threading.Event()

    def kill_a_busy_worker():
        while not killed and not finished.wait(0.01):
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process().children(recursive=True) if any(cache.rglob("*.shifted.arrow")) else []
                for child in [child for child in children if "_run_in_worker" in " ".join(child.cmdline())][:1]:
                    child.kill()
                    killed.append(child.pid)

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


def test_the_command_joins_a_running_cluster(ray_cluster, smol, tmp_path):
    flags = ["--tokenizer", resources.HUB_TOKENIZERS["smol"], "--cache-dir", tmp_path, "--ray-address", ray_cluster]
    subprocess.run([sys.executable, "-m", "nemo_sft", "prepare", samples.CHAT, *flags], check=True)
    built = [{"filename": str(path)} for path in tmp_path.rglob("*.shifted.arrow")]
    assert make_sft_dataset(samples.CHAT, smol, cache_dir=tmp_path).cache_files == built


def test_without_ray_the_error_names_the_extra(monkeypatch, gpt2):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"pip install \"\.\[ray\]\""):
        make_sft_dataset([{"text": "no ray here"}], gpt2, ray=True)
