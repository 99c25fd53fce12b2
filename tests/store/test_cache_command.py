"""`nemo-sft cache`, beside real jobs."""

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from nemo_sft import SFTDataError, make_sft_dataset
from tests.command import main
from tests.training import toy

JOB = """
import sys
from pathlib import Path
from nemo_sft.store.cache import Entry
lease = Entry(Path(sys.argv[1])).lease()
print("ready", flush=True)
input()
"""


def run(cache, *arguments, code=0):
    gc.collect()
    result = CliRunner().invoke(main, ["cache", *arguments, "--cache-dir", str(cache)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def names(entries):
    return sorted(Path(entry["source"]).parent.name for entry in entries)


def left(cache):
    return names(run(cache, "--json")["entries"])


def prepare(cache, name, rows=None):
    folder = cache.parent / name
    if rows is not None:
        toy.write_files(folder, rows, [2, len(rows) - 2])
    return make_sft_dataset(folder, toy.tokenizer(), 32, cache_dir=cache)


@pytest.fixture
def cache(tmp_path):
    """Two finished entries, of which one was last used ten days ago, and one that a bad row stopped."""
    cache = tmp_path / "cache"
    old = Path(prepare(cache, "old", toy.rows(4)).cache_files[0]["filename"]).parent
    prepare(cache, "new", toy.rows(5))
    with pytest.raises(SFTDataError):
        prepare(cache, "bad", [*toy.rows(3), {"odd": 1}])
    gc.collect()
    os.utime(old / "about.record", (time.time() - 10 * 86_400,) * 2)
    return cache


def test_the_list(cache):
    *recent, old = run(cache, "list", "--json")["entries"]
    assert {names([entry])[0]: entry["state"] for entry in recent} == {"new": "finished", "bad": "unfinished"}
    facts = [old[name] for name in ("source", "files", "seq_length", "examples", "in_use")]
    assert facts == [str(cache.parent / "old" / "00.jsonl"), 2, 32, 4, False]
    assert old["bytes"] == sum(path.stat().st_size for path in Path(old["path"]).iterdir())
    assert f"{old['key'][:8]}  {old['source']} and 1 more\n  tokenizer {old['tokenizer']}" in run(cache)
    prepare(cache, "old")
    assert names(run(cache, "--json")["entries"][:1]) == ["old"]


def test_pruning_by_age_state_and_key(cache):
    assert "Say what to remove" in run(cache, "prune", code=2)
    assert "exactly one entry" in run(cache, "prune", "xyz", code=2)
    assert "Would remove 3 entries" in run(cache, "prune", "--all", "--dry-run")
    assert names(run(cache, "prune", "--older-than", "9", "--json")["removed"]) == ["old"]
    run(cache, "prune", "--unfinished")
    assert left(cache) == ["new"]
    (cache / "v2" / "notes").mkdir()
    (cache / "v2" / "notes" / "mine.txt").touch()
    run(cache, "prune", run(cache).split()[0])
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["mine.txt"]
    assert len(prepare(cache, "new")) == 5


def test_an_entry_stays_while_a_subset_or_a_trainer_holds_it(cache):
    subset = prepare(cache, "old").select([1, 2])
    data = toy.data(cache.parent / "new", cache_dir=cache, num_workers=1)
    assert sorted(toy.flat(map(toy.numbers, data.train_dataloader()))) == list(range(5))
    assert names(run(cache, "prune", "--all", "--json")["kept"]) == left(cache) == ["new", "old"]
    del subset, data
    run(cache, "prune", "--all")
    assert left(cache) == []


def test_an_entry_that_holds_the_result_of_a_map_stays(cache):
    mapped = prepare(cache, "old").map(dict)
    run(cache, "prune", "--all")
    assert left(cache) == ["old"]
    assert Path(mapped.cache_files[0]["filename"]).exists()


@pytest.mark.parametrize("name", ["about", "000000.arrow", "000000.aligned.arrow"])
def test_a_damaged_record_is_written_again(cache, name):
    record = Path(prepare(cache, "new").cache_files[0]["filename"]).with_name(f"{name}.record")
    record.write_bytes(record.read_bytes().replace(b"{", b"["))
    assert record.name in run(cache, "verify", code=1)
    prepare(cache, "new")
    run(cache, "verify")
    assert record.exists()


def test_an_entry_stays_until_another_process_is_killed(cache):
    entry = run(cache, "--json")["entries"][-1]
    with subprocess.Popen([sys.executable, "-c", JOB, entry["path"]], stdin=-1, stdout=-1) as job:
        assert job.stdout.readline() == b"ready\n"
        assert "it is in use" in run(cache, "prune", "--all")
        assert left(cache) == ["old"]
        job.kill()
    run(cache, "prune", "--all")
    assert left(cache) == []


def test_another_release_s_entry_goes_only_by_name(cache):
    (older := cache / "v1" / ("ab" * 16)).mkdir(parents=True)
    assert "Name its key" in run(cache, "prune", "--all")
    assert older.exists()
    run(cache, "prune", "abab")
    assert not older.exists()


def test_verifying_names_the_damaged_file_and_the_next_run_mends_it(cache):
    assert "3 entries: nothing is damaged" in run(cache, "verify")
    dataset = prepare(cache, "new")
    expected, victim = dataset.to_dict(), Path(dataset.cache_files[1]["filename"])
    victim.write_bytes(victim.read_bytes()[::-1])
    found = run(cache, "verify", "--json", code=1)["entries"]
    assert [(names([entry]), entry["damaged"]) for entry in found if entry["damaged"]] == [(["new"], [victim.name])]
    assert prepare(cache, "new").to_dict() == expected
    run(cache, "verify")
