"""Each option of opening files and the hub is applied or refused, whatever the source."""

import datasets
import numpy as np
import pandas as pd
import pytest

from nemo_sft.core.errors import OptionError, SourceNotFoundError
from nemo_sft.core.options import Options, Stage, names_at
from nemo_sft.sources.sources import open_source, unusable_options
from tests.sources.rows import jsonl, numbered, rows_of, write

ROWS = numbered(2)
VALUES = {
    "encoding": "cp1252",
    "sheet": "Sheet1",
    "sample_by": "line",
    "allow_pickle": True,
    "revision": "v1",
    "token": "hf_secret",
    "data_files": "a.jsonl",
}
# Each source, and the options that apply to it.
SOURCES = [
    (ROWS, ""),
    (datasets.Dataset.from_list(ROWS), ""),
    (datasets.Dataset.from_list(ROWS).to_iterable_dataset(), ""),
    ("a.parquet", ""),
    ("a.csv", "encoding"),
    ("a.txt", "encoding sample_by"),
    ("a.xlsx", "sheet"),
    ("a.npy", "allow_pickle"),
    ("export", "encoding"),
    ("mixed/*", "encoding"),
    ("mixed", "encoding data_files"),
    (["a.parquet", "a.xlsx", "a.npy"], "sheet allow_pickle"),
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("export", "mixed/a.jsonl"):
        write(tmp_path / name, jsonl(ROWS))
    (tmp_path / "a.txt").write_text("Un café.\n", "cp1252")
    frame = pd.DataFrame(ROWS)
    frame.to_csv("a.csv")
    frame.to_excel("a.xlsx")
    frame.to_parquet("a.parquet")
    frame.to_parquet("mixed/b.parquet")
    np.save("a.npy", np.array(ROWS, dtype=object))


@pytest.mark.parametrize(("source", "applying"), SOURCES, ids=lambda value: str(value)[:12])
def test_an_option_is_applied_or_refused(source, applying):
    for name in names_at(Stage.FILES):
        options = Options(**{name: VALUES[name]})
        assert unusable_options(source, options) == ([] if name in applying.split() else [name])
        if name in applying.split():
            assert open_source(source, options).names
        elif name == "token":
            with pytest.warns(UserWarning, match="token is not used"):
                open_source(source, options)
        else:
            with pytest.raises(OptionError, match=f"{name} applies only to"):
                open_source(source, options)


def test_options_are_judged_together():
    assert unusable_options("org/set", Options(**VALUES)) == ["encoding", "sheet", "sample_by", "allow_pickle"]
    assert unusable_options("a.xlsx", Options(sheet="Sheet1", data_files="a.jsonl")) == ["data_files"]
    assert unusable_options("mixed", Options(encoding="cp1252", data_files="b.parquet")) == ["encoding"]


def test_an_option_may_apply_to_one_split_of_a_sum(tmp_path):
    (tmp_path / "a.xlsx").rename("mixed/test.xlsx")
    assert rows_of("mixed", split="train+test", sheet="Sheet1") == ROWS * 3


def test_a_missing_folder_is_reported_as_missing():
    with pytest.raises(SourceNotFoundError, match="No such file or folder"):
        rows_of("./mixd", data_files="a.jsonl")


def test_the_text_reader_takes_an_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    assert rows_of("text", data_files="a.txt", encoding="cp1252") == [{"text": "Un café."}]
