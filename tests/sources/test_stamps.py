import builtins
import gzip
import os
import time
from types import SimpleNamespace

import datasets
import pytest

from nemo_sft import check_dataset
from nemo_sft.core.options import Options
from nemo_sft.sources import files
from nemo_sft.sources.sources import open_source
from tests.sources.rows import jsonl, numbered, write

ROWS = numbered(4)
TABLE = "prompt;completion\nUn café, s'il vous plaît;Voilà\n"


@pytest.fixture
def later(monkeypatch):
    monkeypatch.setattr(files, "time_ns", lambda: time.time_ns() + 10**10)


def stamp(source, **options):
    return open_source(source, Options(**options)).stamp()


def test_a_stamp_follows_all_that_the_fingerprint_does(tmp_path, monkeypatch, later):
    a, b = (write(tmp_path / folder / "a.jsonl", jsonl(ROWS)) for folder in "ab")
    monkeypatch.chdir(a.parent)
    assert stamp(a) == stamp("a.jsonl") == stamp(a.parent) == stamp(a, seq_length=8)
    stamps = [None, stamp(a), stamp(b), stamp([a, b]), stamp([b, a]), stamp(a, limit=2), stamp(a, split="train[1:]")]
    stamps += [stamp(a, encoding="cp1252"), stamp(a, columns={"text": "prompt"})]
    stamps += [stamp(a, preprocessing=SimpleNamespace(prompt_column=name, completion_column="a")) for name in "pq"]
    assert len(set(stamps)) == len(stamps)


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(tmp_path, later):
    path = write(tmp_path / "a.jsonl", jsonl(ROWS))
    source, before = open_source(path, Options()), path.stat()
    first = source.stamp()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write(path, jsonl(ROWS[::-1]))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stamp(path) not in (None, first)
    assert source.stamp() is None


@pytest.mark.parametrize(
    ("whole_seconds", "age", "is_trusted"),
    [(False, -5, False), (False, 0.01, False), (False, 0.03, True), (True, 0.5, False), (True, 3.1, True)],
)
def test_a_file_written_within_a_tick_has_no_stamp(tmp_path, monkeypatch, whole_seconds, age, is_trusted):
    path = write(tmp_path / "a.jsonl", jsonl(ROWS))
    if whole_seconds:
        os.utime(path, (int(time.time()) + 1,) * 2)
    monkeypatch.setattr(files, "time_ns", lambda: path.stat().st_ctime_ns + int(age * 1e9))
    assert (stamp(path) is not None) == is_trusted


def test_opening_and_stamping_open_no_file(tmp_path, monkeypatch, later):
    path = write(tmp_path / "a.csv.gz", gzip.compress(TABLE.encode()))
    with monkeypatch.context() as closed:
        closed.setattr(builtins, "open", None)
        source = open_source(tmp_path, Options())
        found = source.names, source.size, source.stamp()
    assert found == ([str(path)], path.stat().st_size, stamp(path))


def test_what_a_caller_holds_in_memory_has_no_stamp(tmp_path, later):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert stamp(ROWS) is stamp(datasets.load_from_disk(tmp_path / "saved")) is None


def test_check_reports_an_unreadable_file(tmp_path, gpt2):
    report = check_dataset(write(tmp_path / "a.jsonl", b"PK\x03\x04"), gpt2)
    assert [finding.kind for finding in report.findings] == ["unusable_source"]


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize(
    ("name", "encoding", "options", "released"),
    [
        ("a.jsonl", "utf-8", {}, "f9428a555c65f5253e083f6a9c488155"),
        ("a.jsonl", "utf-8-sig", {"split": "train[1:]", "limit": 2}, "5c2cad0123ded82e747f76cb9b1d36c8"),
        ("a.jsonl", "utf-32-be", {}, "57a7cd07bbf108f411b251535f52c5b5"),
        ("a.csv", "utf-8", {"streaming": True}, "f2adb458141f0c2b4f757b1b64c90827"),
        ("a.csv", "utf-16", {}, "84c81c84994f71d70623a235681f0571"),
        ("a.csv", "cp1252", {}, "1d95faa13c40a466b1c7493b75e65263"),
        ("a.csv", "latin-1", {"encoding": "latin-1"}, "c17c45c066a13bbf10407f8efaddce42"),
    ],
)
def test_fingerprints_are_those_that_released_checkpoints_hold(tmp_path, name, encoding, options, released):
    path = write(tmp_path / name, (TABLE if name == "a.csv" else jsonl(ROWS)).encode(encoding))
    assert open_source(path, Options(**options)).fingerprint() == released


def test_lines_have_the_fingerprint_that_released_checkpoints_hold(tmp_path):
    for name, text in {"a.txt": "Ferns\n\nThey like shade.\n", "b.txt": "", "notes.md": "# Moss"}.items():
        write(tmp_path / name, text)
    lines, whole = (open_source(tmp_path, Options(sample_by=each)).fingerprint() for each in ("line", None))
    assert lines == "9fcf58a8d05ca6fd877dbe448f440a67" != whole
