"""Preparation on a real local Ray instance."""

import itertools
import json
import subprocess
import sys
import threading
from contextlib import suppress
from unittest import mock

import psutil
import pytest
from click.testing import CliRunner

from nemo_sft import TiktokenTokenizer, make_sft_dataset, read_report
from nemo_sft.pipeline import workers as parallel
from tests import stand_ins
from tests.chats import assistant, user
from tests.command import main


def test_a_killed_worker_changes_nothing(ray_cluster, smol, tmp_path):
    rows = [{"messages": [user(f"q {n} " * 30), assistant(f"a {n}")]} for n in range(2400)]
    for part in range(12):
        (tmp_path / f"{part:02d}.jsonl").write_text("\n".join(map(json.dumps, rows[part::12])) + "\n{broken")
    source, cache = str(tmp_path / "*.jsonl"), tmp_path / "shared"
    killed, finished = [], threading.Event()

    def kill_a_busy_worker():
        while not killed and not finished.wait(0.01):
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process().children(recursive=True) if any(cache.rglob("*.aligned.arrow")) else []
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


def test_a_transform_runs_in_the_caller_alone(ray_cluster, gpt2):
    def count(row):
        with lock:
            return {"text": f"row {next(calls)}"}

    lock, calls = threading.Lock(), itertools.count()
    remote = make_sft_dataset([{"id": 0}] * 2500, gpt2, transform=count, ray=True, dedupe=True)
    assert remote.to_dict() == make_sft_dataset([{"text": f"row {number}"} for number in range(2500)], gpt2).to_dict()


@pytest.fixture
def arguments(ray_cluster, tmp_path, monkeypatch):
    """With a tokenizer that lets a real process start without transformers."""
    monkeypatch.chdir(tmp_path)
    stand_ins.write_data(tmp_path)
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": f"row {number}"}) for number in range(2500)))
    return ["prepare", "rows.jsonl", "--tokenizer", "vocab.json", "--cache-dir", "cache", "--ray-address", ray_cluster]


def assert_filled(cache):
    def files():
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*.arrow")}

    before, tokenizer = files(), TiktokenTokenizer("vocab.json")
    remote, local = (make_sft_dataset("rows.jsonl", tokenizer, cache_dir=folder) for folder in (cache, None))
    assert (remote.to_dict(), files()) == (local.to_dict(), before)


def test_the_command_joins_a_running_cluster(arguments, tmp_path):
    subprocess.run([sys.executable, "-m", "nemo_sft", *arguments], check=True)
    assert_filled(tmp_path / "cache")


def test_the_command_builds_on_ray(arguments, ray_cluster, tmp_path):
    with mock.patch.object(parallel, "run_on_ray", wraps=parallel.run_on_ray) as spy:
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert (result.exit_code, spy.call_args.args[2]) == (0, ray_cluster)
    assert "2,500 kept" in result.output
    assert_filled(tmp_path / "cache")


def test_without_ray_the_error_names_the_extra(monkeypatch, gpt2):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"pip install \"\.\[ray\]\""):
        make_sft_dataset([{"text": "no ray here"}], gpt2, ray=True)
