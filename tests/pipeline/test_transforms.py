"""`transform` and `dedupe`."""

import collections
import copy
import enum
import importlib
import itertools
import json
import os
import random
import subprocess
import sys
import threading
import tracemalloc
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import SFTDataError, check_dataset, inspect_row, make_sft_dataset, read_report
from tests import resources, stand_ins
from tests.command import main
from tests.pipeline.spreading import spread
from tests.training import toy

MODULE = """
def mend(row):
    return {"text": row["name"] + "!"} if row["name"] == "fern" else None
"""


def texts(dataset):
    return [toy.tokenizer().decode(row["input_ids"][:-1]) for row in dataset]


def prepare(source, **options):
    return make_sft_dataset(source, toy.tokenizer(), **options)


@pytest.mark.parametrize("num_proc", [1, 2])
def test_a_row_becomes_none_one_or_several_and_keeps_its_origin(tmp_path, num_proc):
    rows = [{"words": words, "id": number} for number, words in enumerate([[5], [], [6, 7], [8]])]
    folder = toy.write_files(tmp_path, rows, [3, 1])
    dataset = prepare(
        folder, transform=lambda row: spread(row), keep_columns=["id"], num_proc=num_proc, limit=9 + num_proc
    )
    assert (texts(dataset), dataset["id"][:]) == (["w5 w9", "w6 w9", "w7 w9", "w8 w9"], [0, 2, 2, 3])
    report = read_report(dataset)
    assert (report.rows_read, report.rows_kept, report.examples) == (4, 3, 4)
    assert [problem[:2] for problem in report.dropped] == [((f"{folder}/00.jsonl", 1, 2), "transform")]
    data = toy.data(dataset)
    list(data.train_dataloader())
    assert sorted(origin.line for origin in data.origins(0)) == [1, 1, 3, 3]


def test_the_callers_rows_stay_and_all_ways_in_agree():
    rows = [{"words": [5, 6]}, {"words": []}]
    before = copy.deepcopy(rows)
    with pytest.warns(UserWarning, match="dropped|ended"):
        assert texts(prepare(rows, transform=spread, streaming=True)) == texts(prepare(rows, transform=spread))
    checked = check_dataset(rows, toy.tokenizer(), transform=spread, strict=True)
    assert (checked.ok, checked.totals.examples, checked.totals.rows_dropped) == (True, 2, 1)
    assert len(inspect_row(rows, toy.tokenizer(), transform=spread).examples) == 2
    assert rows == before


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda row: {"text": row["body"]}, r"KeyError: 'body', at test_transforms.py:\d+"),
        (lambda row: row if "body" in row else "w5", "must return a dict"),
        (lambda row: {"text": row.get("body", object())}, "must be a string, not Object <object>"),
        (lambda row: row if "body" in row else row.update(own=row) or row, "What transform returned is nested"),
        (lambda row: [{"text": "w5 w6"}, {"text": row.get("body", 5)}], "must be a string"),
    ],
)
def test_a_fault_names_the_sources_line(tmp_path, transform, message):
    folder = toy.write_files(tmp_path, [{"body": "w5 w6", "text": "w5 w6"}, {"text": "w7 w8"}], [2])
    with pytest.raises(SFTDataError, match=f"00.jsonl, row 1, line 2: .*{message}"):
        prepare(folder, transform=transform)


def entry_of(dataset):
    return Path(dataset.cache_files[0]["filename"]).parent


@pytest.fixture
def numbered(tmp_path):
    """Eight files, and so enough chunks for workers to take some."""
    return toy.write_files(tmp_path / "rows", [{"id": number} for number in range(16)], [2] * 8)


def counting():
    calls = itertools.count(100)
    return lambda row: {"text": f"w{next(calls)} w9"}


COUNTED = [f"w{number} w9" for number in range(100, 116)]


@pytest.mark.parametrize("place", ["function", "attribute", "file", "variable"])
def test_every_row_follows_a_change_in_what_the_function_reads(place, numbered, tmp_path, monkeypatch):
    (tmp_path / "myproj").mkdir()
    (tmp_path / "myproj" / "cleaning.py").write_text("WORD = 'w5'\ndef clean():\n    return 'w5'")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("myproj", "myproj.cleaning"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    cleaning, file = importlib.import_module("myproj.cleaning"), tmp_path / "word.txt"
    read, write = {
        "function": (lambda: cleaning.clean(), lambda word: setattr(cleaning, "clean", lambda: word)),
        "attribute": (lambda: cleaning.WORD, lambda word: setattr(cleaning, "WORD", word)),
        "file": (file.read_text, file.write_text),
        "variable": (lambda: os.environ["WORD"], lambda word: monkeypatch.setenv("WORD", word)),
    }[place]
    for word in ("w6", "w7"):
        write(word)
        dataset = prepare(numbered, transform=lambda row: {"text": f"{read()} w9"}, num_proc=2, cache_dir=tmp_path)
        assert texts(dataset) == [f"{word} w9"] * 16


def test_the_same_output_is_the_same_entry_and_nothing_is_written(tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.arrow")}

    first = prepare([{"a": "w5"}], transform=lambda row: {"text": "w5 w9", "id": "w5 w9"}, cache_dir=tmp_path)
    before = files()
    second = prepare(
        [{"b": 5}], transform=lambda row: dict.fromkeys(["text", "id"], f"w{row['b']} w9"), cache_dir=tmp_path
    )
    assert (entry_of(second), files()) == (entry_of(first), before)


def test_ranks_share_an_entry(tmp_path):
    stand_ins.write_data(tmp_path)
    script = """
from nemo_sft import make_sft_dataset
mend = lambda row: {"text": row["body"], "id": {"fern", "moss", "ivy", "oak"}, "source": object()}
print(make_sft_dataset([{"body": "a b c"}], "vocab.json", transform=mend, cache_dir="cache").cache_files)
"""
    command = [sys.executable, "-c", script]
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=each, stdout=subprocess.PIPE) for each in environments]
    first, second = (rank.communicate()[0] for rank in ranks)
    assert b".arrow" in first
    assert first == second


@pytest.mark.parametrize("options", [{"num_proc": 2}, {"dedupe": True}, {"streaming": True}])
def test_each_row_is_given_once_and_in_order(numbered, options):
    assert texts(prepare(numbered, transform=counting(), **options)) == COUNTED


@pytest.mark.parametrize("dedupe", [False, True])
def test_audits_give_each_row_once(dedupe):
    def first_sight():
        seen = set()
        return lambda row: None if row["text"] in seen else seen.add(row["text"]) or row

    rows = [{"text": text} for text in ("w5 w9", "w6 w9", "w5 w9")]
    checked = check_dataset(rows, toy.tokenizer(), transform=first_sight(), dedupe=dedupe)
    assert (checked.totals.rows_kept, checked.totals.rows_dropped) == (2, 1)
    assert inspect_row(rows, toy.tokenizer(), transform=first_sight(), dedupe=dedupe).outcome == "kept"


def test_a_random_function_gets_the_rows_that_it_returned(numbered):
    def draw(row):
        returned.append(f"w{random.randrange(5, 500)} w9")
        return {"text": returned[-1]}

    for _ in range(2):
        returned = []
        assert texts(prepare(numbered, transform=draw)) == returned


@pytest.mark.parametrize("options", [{"num_proc": 2}, {"streaming": True}])
def test_neither_the_function_nor_what_it_returns_need_pickle(numbered, options):
    class Word(str, enum.Enum):  # noqa: UP042
        FIVE = "w5 w9"

    class Locked:
        def __init__(self):
            self.lock = threading.Lock()

        def __call__(self, row):
            return collections.defaultdict(lambda: None, text=Word.FIVE, source=self.lock)

    assert texts(prepare(numbered, transform=Locked(), **options)) == ["w5 w9"] * 16


def test_a_row_is_taken_as_it_was_when_returned():
    def reuse(row):
        for word in row.pop("words"):
            row["text"] = f"w{word} w9"
            yield row

    assert texts(prepare([{"words": [5, 6]}], transform=reuse)) == ["w5 w9", "w6 w9"]


def test_kept_columns_are_part_of_the_key_and_keep_their_types():
    for day in (date(2026, 1, 1), date(2026, 1, 2)):
        mend = lambda row: {"text": "w5 w9", "score": np.float32(0.5)}  # noqa: E731
        dataset = prepare([{"Day": day}], transform=mend, keep_columns=["day", "score"])
        assert (dataset[0]["day"], dataset.features["score"].dtype) == (day, "float32")


def test_memory_does_not_follow_the_size_of_the_output(tmp_path):
    folder = toy.write_files(tmp_path, [{"id": number} for number in range(60)], [1] * 60)
    options = {"num_proc": 1, "ignore": ["x"]}
    prepare(folder, transform=counting(), **options)
    tracemalloc.start()
    try:
        prepare(folder, transform=lambda row: {"text": "w5 w9", "x": "x" * (row["id"] + 2**20)}, **options)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


def test_a_fault_stops_the_pass_unless_rows_may_be_dropped(numbered):
    def mend(row):
        given.append(row["id"])
        return {"text": f"w{5 + 1 // row['id']} w9"}

    given = []
    with pytest.raises(SFTDataError, match="ZeroDivisionError"):
        prepare(numbered, transform=mend)
    assert given == [0, 1]
    assert read_report(prepare(numbered, transform=mend, on_invalid="drop")).reasons == {"transform_error": 1}


def test_the_command_takes_a_function_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mending.py").write_text(MODULE)
    toy.write_files(tmp_path / "rows", [{"name": "fern"}, {"name": "oak"}, {"name": "fern"}], [3])
    flags = ["prepare", "rows", "-t", resources.HUB_TOKENIZERS["gpt2"], "--json", "--dedupe", "--transform"]
    [source] = json.loads(CliRunner().invoke(main, [*flags, "mending.py:mend"]).stdout)["sources"]
    assert (source["rows_kept"], source["dropped"]) == (1, {"transform": 1, "duplicate": 1})
    assert "cannot load" in CliRunner().invoke(main, [*flags, "mending.py:absent"]).output


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(5, 7), st.integers(1, 2)), min_size=2, max_size=12), st.data())
def test_dedupe_keeps_the_first_of_each_across_files(tmp_path_factory, drawn, data):
    rows = [
        {"input_ids": [word, 8, 9], "labels": [-100] * start + [8, 9][start - 1 :], "id": number}
        for number, (word, start) in enumerate(drawn)
    ]
    first_file = data.draw(st.integers(1, len(rows) - 1))
    folder = toy.write_files(tmp_path_factory.mktemp("rows"), rows, [first_file, len(rows) - first_file])
    firsts = [number for number, each in enumerate(drawn) if drawn.index(each) == number]
    dataset = prepare(folder, dedupe=True, keep_columns=["id"])
    assert dataset["id"][:] == firsts
    assert read_report(dataset).reasons.get("duplicate", 0) == len(rows) - len(firsts)
    checked = check_dataset(folder, toy.tokenizer(), dedupe=True, strict=True)
    assert (checked.ok, checked.totals.rows_kept) == (True, len(firsts))


def test_dedupe_in_inspect_and_not_in_a_stream():
    rows = toy.rows(1) * 2
    assert [inspect_row(rows, toy.tokenizer(), row=row, dedupe=True).outcome for row in (0, 1)] == ["kept", "dropped"]
    with pytest.raises(SFTDataError, match="cannot stream"):
        prepare(rows, dedupe=True, streaming=True)
