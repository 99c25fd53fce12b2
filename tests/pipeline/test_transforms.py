"""`transform` and `dedupe`."""

import copy
import functools
import json
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import SFTDataError, check_dataset, inspect_row, make_sft_dataset, read_report
from nemo_sft.cli import main
from nemo_sft.pipeline.transforms import transform_fingerprint
from tests import resources
from tests.pipeline.spreading import spread
from tests.training import toy

MODULE = """
import re
WORDS = {"fern", "moss", "ivy"}
SPACE = re.compile(" +")
class Cleaner:
    @staticmethod
    def clean(text):
        return SPACE.sub(" ", text)
def helper(text, suffix="!"):
    return Cleaner.clean(text) + suffix
def mend(row):
    return None if row["name"] not in WORDS else {"text": helper(row["name"])}
"""


def texts(dataset):
    return [toy.tokenizer().decode(row["input_ids"]) for row in dataset]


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
        (lambda row: [{"text": "w5 w6"}, {"text": row.get("body", 5)}], "must be a string"),
    ],
)
def test_a_fault_names_the_sources_line(tmp_path, transform, message):
    folder = toy.write_files(tmp_path, [{"body": "w5 w6", "text": "w5 w6"}, {"text": "w7 w8"}], [2])
    with pytest.raises(SFTDataError, match=f"00.jsonl, row 1, line 2: .*{message}"):
        prepare(folder, transform=transform)


def fingerprint_of(source, tmp_path):
    scope = {"__name__": "__main__"}
    exec(compile(source, str(tmp_path / "cell.py"), "exec"), scope)
    return transform_fingerprint(scope["mend"])


@pytest.mark.parametrize(
    "edit", [('"ivy"', '"oak"'), ('" +"', '" *"'), ('"!"', '"?"'), ('sub(" "', 'sub("_"'), ("not in", "in")]
)
def test_the_key_follows_all_that_the_function_refers_to(edit, tmp_path):
    assert fingerprint_of(MODULE.replace(*edit), tmp_path) != fingerprint_of(MODULE, tmp_path)
    assert fingerprint_of("\n# moved\n" + MODULE, tmp_path / "elsewhere") == fingerprint_of(MODULE, tmp_path)


def test_the_key_is_the_same_in_any_process(tmp_path):
    script = MODULE + "from nemo_sft.pipeline.transforms import *\nprint(transform_fingerprint(mend))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == fingerprint_of(
        MODULE, tmp_path
    )


def test_closures_partials_and_objects_have_keys_of_their_own():
    @dataclass
    class Saying:
        word: str

        def __call__(self, row):
            return {"text": f"{self.word} w9"}

    def saying(row, word):
        return {"text": f"{word} w9"}

    makers = [Saying, lambda word: lambda row: saying(row, word), lambda word: functools.partial(saying, word=word)]
    for make in makers:
        assert [texts(prepare([{"a": 1}], transform=make(word))) for word in ("w5", "w6")] == [["w5 w9"], ["w6 w9"]]
    # Objects in the rows themselves count too, since a transform can read them.
    for word in ("w5", "w6"):
        assert texts(prepare([{"a": Saying(word)}], transform=lambda row: row["a"](row))) == [f"{word} w9"]
    lock = threading.Lock()
    with pytest.raises(SFTDataError, match="inside the function"):
        prepare([{"a": 1}], transform=lambda row: lock and row)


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
