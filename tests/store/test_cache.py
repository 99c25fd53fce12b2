"""The cache: what its key covers, and that it never serves half or damaged work."""

import copy
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

import datasets
import psutil
import pytest
from tokenizers import pre_tokenizers

from nemo_sft import make_sft_dataset, read_report
from nemo_sft.core.options import Options
from nemo_sft.pipeline import pipeline
from nemo_sft.tokenization.loading import adapt
from tests import resources
from tests.chats import assistant, user

SAVED = [Path(__file__).parent / f"saved_v{version}" for version in (1, 2, 3)]
# No main guard, as in a user's first script.
SCRIPT = """
import pathlib, pickle, sys
from nemo_sft import make_sft_dataset
if sys.argv[1].endswith(".pickle"):  # Spares the import of transformers.
    tokenizer = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
else:
    from transformers import AutoTokenizer
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
dataset = make_sft_dataset(sys.argv[2], tokenizer, cache_dir=sys.argv[3], num_proc=2, fast=sys.argv[4] == "fast")
print(len(dataset), dataset.cache_files[0]["filename"])
"""


@pytest.fixture(scope="module")
def tokenizer():
    return adapt(resources.tokenizer("smol"))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Twelve files, and so twelve shards."""
    folder = tmp_path_factory.mktemp("parts")
    for part in range(12):
        rows = ({"messages": [user(f"q {part} {n} " * 30), assistant(f"a {n}")]} for n in range(150))
        (folder / f"{part:02d}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture(scope="module")
def expected(parts, tokenizer):
    return make_sft_dataset(parts, tokenizer, num_proc=1).to_dict()


def shards(cache):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in sorted(cache.rglob("*.arrow"))}


def start(tmp_path, parts, tokenizer, path="fast", **more):
    script, snapshot = tmp_path / "script.py", tmp_path / "tokenizer.pickle"
    if not script.exists():
        script.write_text(SCRIPT)
        snapshot.write_bytes(pickle.dumps(tokenizer))
    arguments = [script, snapshot, parts, tmp_path / "cache", path]
    return subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True, start_new_session=True, **more
    )


def test_the_key_covers_content_tokenizer_template_and_options(smol, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps({"messages": [user("q"), assistant("a")]}) + "\n{broken")

    def folder(tokenizer=smol, source=path, **options):
        return Path(make_sft_dataset(source, tokenizer, on_invalid="drop", **options).cache_files[0]["filename"]).parent

    first = folder()
    copied = shutil.copy(path, tmp_path / "copy.jsonl")
    assert folder(source=copied, num_proc=2, progress=False) == first
    assert read_report(make_sft_dataset(copied, smol, on_invalid="drop")).dropped[0].origin.source == str(copied)

    grown, repadded = copy.deepcopy(smol), copy.deepcopy(smol)
    grown.add_tokens(["new"])
    repadded.pad_token = "<|endoftext|>"
    others = [folder(grown), folder(repadded), folder(chat_template=smol.chat_template + " "), folder(seq_length=99)]
    times = path.stat()
    path.write_text(path.read_text().replace('"q"', '"r"'))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert len({first, *others, folder()}) == 6


def test_the_key_covers_how_the_tokenizer_splits_text(smol, tmp_path):
    """transformers 4 and 5 load SmolLM2's tokenizer in these two ways, and may share a cache."""
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    found = []
    for splitter in (words, pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])):
        loaded = copy.deepcopy(smol)
        loaded.backend_tokenizer.pre_tokenizer = splitter
        [row] = make_sft_dataset([{"text": "a\n\n1"}], loaded, cache_dir=tmp_path)
        found.append(loaded.convert_ids_to_tokens(row["input_ids"][:-1]))
    assert found == [["a", "Ċ", "Ċ", "1"], ["a", "ĊĊ", "1"]]


def test_the_key_covers_the_code_that_reads_rows_but_not_the_trainers(tmp_path):
    package = Path(shutil.copytree(resources.ROOT / "nemo_sft", tmp_path / "nemo_sft"))

    def key_after_editing(folder):
        with (package / folder / "__init__.py").open("a") as file:
            file.write("# Edited.\n")
        script = "from nemo_sft.store.cache import cache_key; print(cache_key())"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)

    first, *others = map(key_after_editing, ["cli", "trainers", "formats", "sources"])
    assert first == others[0]
    assert len(set(others)) == 3


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
@pytest.mark.parametrize("name", ["000003.arrow", "000003.aligned.arrow"])
def test_only_a_damaged_shard_is_rebuilt(parts, tokenizer, expected, tmp_path, name, damage):
    victim = Path(make_sft_dataset(parts, tokenizer, cache_dir=tmp_path, num_proc=1).cache_files[3]["filename"])
    victim = victim.with_name(name)
    before, content = shards(tmp_path), victim.read_bytes()
    victim.unlink()
    if damage != "delete":
        flipped = content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]
        victim.write_bytes({"flip": flipped, "truncate": content[:5000]}[damage])
    dataset = make_sft_dataset(parts, tokenizer, cache_dir=tmp_path, num_proc=1)
    assert (dataset.to_dict(), read_report(dataset).rows_read) == (expected, 1800)
    assert [file for file, stamp in shards(tmp_path).items() if stamp != before[file]] == [name]


def test_a_full_disk_keeps_finished_shards(parts, tokenizer, expected, tmp_path):
    sizes = [Path(file["filename"]).stat().st_size for file in make_sft_dataset(parts, tokenizer).cache_files]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (sizes[0] + 1, limits[1]))  # Later parts have longer numbers.
    try:
        with pytest.raises(OSError, match="Cannot write to the cache"):
            make_sft_dataset(parts, tokenizer, cache_dir=tmp_path, num_proc=1, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = shards(tmp_path)
    assert len([name for name in kept if "aligned" in name]) == 10
    assert make_sft_dataset(parts, tokenizer, cache_dir=tmp_path, num_proc=1).to_dict() == expected
    assert kept.items() <= shards(tmp_path).items()


def test_a_killed_run_is_continued(parts, tokenizer, expected, tmp_path):
    cache = tmp_path / "cache"
    process = start(tmp_path, parts, tokenizer, "reference")
    while len(list(cache.rglob("*[0-9].arrow.record"))) < 2 and process.poll() is None:
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    finished = {name: stamp for name, stamp in shards(cache).items() if list(cache.rglob(f"{name}.record"))}
    assert 2 <= len([name for name in finished if "aligned" not in name]) < 12
    assert make_sft_dataset(parts, tokenizer, cache_dir=cache, fast=False, num_proc=1).to_dict() == expected
    assert finished.items() <= shards(cache).items()
    assert not list(cache.rglob("*.partial"))


def test_a_killed_worker_says_what_to_do_and_a_rerun_resumes(parts, tokenizer, expected, tmp_path):
    cache = tmp_path / "cache"
    process = start(tmp_path, parts, tokenizer, "reference", stderr=subprocess.PIPE)
    while not list(cache.rglob("*.arrow.record")) and process.poll() is None:
        time.sleep(0.005)
    for child in psutil.Process(process.pid).children():
        if "popen_loky" in " ".join(child.cmdline()):
            child.kill()
    message = process.communicate()[1].splitlines()[-1]
    assert "was killed" in message
    assert "num_proc=1" in message
    assert "a rerun resumes" in message
    kept = shards(cache)
    assert make_sft_dataset(parts, tokenizer, cache_dir=cache, fast=False, num_proc=1).to_dict() == expected
    assert len(kept.items() & shards(cache).items()) >= 2


def test_what_workers_are_sent_holds_no_hub_token(tokenizer):
    sent = pickle.dumps(pipeline.Pipeline(tokenizer, Options(token="hf_secret", seq_length=7)))
    assert b"hf_secret" not in sent
    assert pickle.loads(sent).options == Options(seq_length=7)


def test_two_scripts_at_once_and_then_a_hit_from_this_process(parts, tokenizer, expected, tmp_path):
    processes = [start(tmp_path, parts, tokenizer), start(tmp_path, parts, tokenizer)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    built = shards(tmp_path / "cache")
    dataset = make_sft_dataset(parts, tokenizer, cache_dir=tmp_path / "cache")
    assert outputs == [f"1800 {dataset.cache_files[0]['filename']}\n"] * 2
    assert (dataset.to_dict(), shards(tmp_path / "cache")) == (expected, built)


def test_workers_from_an_interactive_session(parts, tokenizer, tmp_path):
    """As in a notebook, `__main__` has no file."""
    arguments = [resources.HUB_TOKENIZERS["smol"], parts, tmp_path, "fast"]
    done = subprocess.run([sys.executable, "-", *arguments], input=SCRIPT, capture_output=True, text=True, check=True)
    built = shards(tmp_path)
    dataset = make_sft_dataset(parts, tokenizer, cache_dir=tmp_path)
    assert (done.stdout, shards(tmp_path)) == (f"1800 {dataset.cache_files[0]['filename']}\n", built)


def test_tomorrow_s_run_keeps_the_first_date(smol, tmp_path, monkeypatch):
    class Tomorrow(date):
        @classmethod
        def today(cls):
            return date(2099, 1, 1)

    rows = [{"messages": [user("q"), assistant("a")]}]
    options = {"chat_template": "{{ strftime_now('%Y') }}" + smol.chat_template, "cache_dir": tmp_path}
    first = make_sft_dataset(rows, smol, **options).to_dict()
    monkeypatch.setattr(pipeline, "date", Tomorrow)
    next(tmp_path.rglob("000000.arrow")).unlink()
    assert make_sft_dataset(rows, smol, **options).to_dict() == first


@pytest.mark.parametrize("saved", SAVED)
def test_a_dataset_saved_in_each_format_is_a_source(gpt2, saved):
    [row] = make_sft_dataset(saved, gpt2)
    assert (row["input_ids"], row["labels"]) == ([64, 275, 50256], [-100, 275, 50256])


@pytest.mark.skipif(
    not hasattr(datasets, "List"), reason="load_from_disk needs datasets 4.0 for what 4.0 or later saved"
)
@pytest.mark.parametrize("saved", SAVED)
def test_a_dataset_saved_in_each_format_opens(gpt2, saved):
    from nemo_sft import PaddingCollator

    dataset = datasets.load_from_disk(saved)
    assert PaddingCollator(gpt2)([dataset[0]])["labels"].tolist() == [[-100, 275, 50256]]
    report = read_report(dataset)
    assert (report.rows_read, report.rows_kept, report.reasons, report.dropped[0].origin.row) == (2, 1, {"empty": 1}, 1)
