"""Which files of a folder or glob are read, and what is said of the others."""

import builtins
import os
from unittest import mock

import datasets
import pytest

from tests.sources.accounts import account_of
from tests.sources.rows import jsonl, numbered, write


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def account(folder, names, source="d", **options):
    """The files read, those left out and those with a notice."""
    for name in names.split():
        write(folder / "d" / name, jsonl(numbered(1)))
    opened = account_of(source, **options)
    groups = opened.names, opened.left_out, [each.origin.source for each in opened.notices]
    return tuple(" ".join(sorted(name.removeprefix("d/") for name in group)) for group in groups)


@pytest.mark.parametrize(
    "name",
    [
        "test.jsonl",
        "Val.csv",
        "dev-v2.0.json",
        "test_data.jsonl",
        "eval/a.jsonl",
        "training_data/test.jsonl",
        "train/dev.jsonl",
        "test-00000-of-00001-8c7c51afc6d45980.parquet",
        "test/unit_test_writing.jsonl",
        "README.md",
        "LICENSE.txt",
        "requirements.txt",
        "make.py",
        ".x.jsonl",
        "~$a.xlsx",
        "dataset_info.json",
        "train.jsonl.md5",
        "test.txt",
    ],
)
def test_what_is_plainly_not_training_data_is_listed_quietly(tmp_path, name):
    assert account(tmp_path, f"train.jsonl {name}") == ("train.jsonl", name, "")


@pytest.mark.parametrize(
    "name",
    [
        "unit_test_writing.jsonl",
        "web_dev.jsonl",
        "testset.jsonl",
        "heldout.jsonl",
        "hold-out.csv",
        "valset.json",
        "test2.jsonl",
        "evalData.jsonl",
        "math_testset.jsonl",
        "training_data/testset.jsonl",
        "testdata/a.jsonl",
        "notes.txt",
        "more.xlsx",
        "more.jsonl.xz",
        "more.zip",
        "old.jsonl.bak",
        "more.jsnol",
        "state.json",
        "part-0001",
    ],
)
def test_what_may_have_been_meant_is_left_out_with_a_notice(tmp_path, name):
    assert account(tmp_path, f"train.jsonl {name}") == ("train.jsonl", name, name)


@pytest.mark.parametrize(
    "name",
    [
        "unit_tests.jsonl",
        "MathTest.jsonl",
        "trainval.jsonl",
        "train_test.jsonl",
        "train/web_dev.jsonl",
        "val/train.csv",
    ],
)
def test_what_may_be_held_out_is_read_with_a_notice(tmp_path, name):
    assert account(tmp_path, f"a.jsonl {name}") == (" ".join(sorted(["a.jsonl", name])), "", name)


def test_ordinary_words_and_names_in_pairs_raise_no_doubt(tmp_path):
    ordinary = "contest.jsonl device.jsonl gsm_train.jsonl latest.jsonl retrieval.jsonl testimony.jsonl values.jsonl"
    assert account(tmp_path, f"{ordinary} gsm_test.jsonl") == (ordinary, "gsm_test.jsonl", "")


def test_a_compound_name_is_a_split_only_where_none_is_plain(tmp_path):
    names = "train.jsonl test.jsonl heldout.jsonl valset.jsonl"
    for split, name in [("validation", "valset"), ("test", "test"), ("heldout", "heldout"), ("valset", "valset")]:
        assert account(tmp_path, names, split=split)[0] == f"{name}.jsonl"


def test_a_file_that_one_term_reads_is_not_left_out(tmp_path):
    assert account(tmp_path, "a.csv dev.csv test.csv", split="train+dev") == ("a.csv dev.csv", "test.csv", "")


def test_text_and_archives_are_read_where_nothing_else_is(tmp_path):
    assert account(tmp_path, "a.txt b.txt LICENSE.txt .git/x") == ("a.txt b.txt", ".git/ LICENSE.txt", "")
    assert account(tmp_path, "c.jsonl.xz")[::2] == ("c.jsonl.xz", "a.txt b.txt")


def test_a_note_never_becomes_the_training_split(tmp_path):
    assert account(tmp_path, "test.jsonl notes.txt")[0] == "test.jsonl"
    with pytest.raises(FileNotFoundError, match="no split 'train'"):
        account(tmp_path, "", split="train")
    assert account(tmp_path, "train.txt")[::2] == ("train.txt", "notes.txt")


def test_a_glob_accounts_for_what_it_skips_and_for_held_out_names(tmp_path):
    assert account(tmp_path, "a.jsonl test.jsonl README.md .x notes.txt more/b.jsonl", "d/*") == (
        "a.jsonl test.jsonl",
        ".x README.md more notes.txt",
        "more notes.txt test.jsonl",
    )


@pytest.mark.parametrize(
    ("source", "split", "told"),
    [
        ("d/a.jsonl", "validation", True),
        ("d/a.jsonl", "other[:1]+other[2:]", True),
        ("d/*.jsonl", "validation", True),
        (["d/a.jsonl", "d/dev.jsonl"], "validation[:1]", True),
        ("d/dev.jsonl", "test", True),
        (numbered(2), "test", True),
        (datasets.Dataset.from_list(numbered(2)), "test", True),
        (datasets.Dataset.from_list(numbered(2), split=datasets.Split.TEST), "test", False),
        ("d/a.jsonl", "train", False),
        ("d/a.jsonl", "[:1]", False),
        ("d/dev.jsonl", "validation", False),
        ("d/test/*.jsonl", "test", False),
    ],
)
def test_a_split_name_that_selects_nothing_is_noticed(tmp_path, source, split, told):
    account(tmp_path, "a.jsonl dev.jsonl test/0.jsonl")
    assert [each.reason for each in account_of(source, split=split).notices] == ["split_unused"] * told


@pytest.mark.parametrize("source", ["d/a.jsonl", numbered(2)])
def test_two_split_names_never_read_the_same_rows_twice(tmp_path, source):
    with pytest.raises(TypeError, match="would read the same rows again"):
        account(tmp_path, "a.jsonl", source, split="train+validation")


@pytest.mark.parametrize(
    ("source", "options", "read"),
    [
        ("d/export [May]/*.jsonl", {}, "a1 a2"),
        ("d/export [May]/*", {}, "a1 a2"),
        ("d/export [May]", {}, "a1 a2"),
        ("d/export [May]/a[2-9].jsonl", {}, "a2"),
        ("*/export [May]/a1*", {}, "a1"),
        ("d/export [[]May]/a1*", {}, "a1"),
        ("d/export [May]", {"data_files": "*2.jsonl"}, "a2"),
    ],
)
def test_brackets_in_a_folder_s_name_are_no_pattern(tmp_path, source, options, read):
    for name in ("export [May]/a1", "export [May]/a2", "export M/a1"):
        write(tmp_path / "d" / f"{name}.jsonl", jsonl(numbered(1)))
    assert account_of(source, **options).names == [f"d/export [May]/{name}.jsonl" for name in read.split()]


def test_brackets_in_a_file_s_name_are_no_pattern(tmp_path):
    assert account(tmp_path, "[old]1.csv [old]2.csv o3.csv", "d/[old]*.csv")[0] == "[old]1.csv [old]2.csv"


def test_data_files_and_saved_splits_need_no_notice(tmp_path):
    assert account(tmp_path, "a.jsonl", "json", data_files={"test": "d/a.jsonl"}, split="test") == ("a.jsonl", "", "")
    rows = datasets.Dataset.from_list(numbered(2))
    datasets.DatasetDict(train=rows, test=rows).save_to_disk("saved")
    opened = account_of("saved", split="test")
    assert opened.notices == []
    assert "saved/train/data-00000-of-00001.arrow" in opened.left_out
    assert [each.reason for each in account_of("saved/train", split="test").notices] == ["split_unused"]


def test_notices_are_few_and_files_that_are_left_out_are_not_opened(tmp_path):
    names = [f"web_dev-{index}.jsonl" for index in range(50)] + [f"{'x' * size}.zip" for size in range(1, 51)]
    account(tmp_path, " ".join(["a.jsonl", *names]))
    with mock.patch.object(builtins, "open", wraps=open) as opening:
        opened = account_of("d")
    assert {os.path.basename(str(call.args[0])) for call in opening.call_args_list} & {"a.jsonl", *names} == {"a.jsonl"}
    assert (len(opened.left_out), len(opened.notices)) == (100, 10)
    assert any("d/web_dev-3.jsonl and 46 more" in notice.detail for notice in opened.notices)
