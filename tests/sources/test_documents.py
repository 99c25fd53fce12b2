"""Text files that are read whole, a file a row."""

import gzip
from pathlib import Path

import pytest

from nemo_sft import make_sft_dataset
from tests.encoding.encoded import snapshot
from tests.sources.accounts import account_of
from tests.sources.rows import jsonl, numbered, read, rows_of, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FERNS, MOSS = "Ferns\n\nThey like shade.\n", "# Moss\n\n    It likes stone."
FERN_LINES, MOSS_LINES = ["Ferns", "They like shade."], ["# Moss", "    It likes stone."]


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def folder(files):
    for name, content in files.items():
        write(Path("d", name), content)
    return "d"


def texts(source, **options):
    return [row["text"] for row in rows_of(source, **options)]


@pytest.mark.parametrize("source", ["d", "d/**", "d/**/*.*", Path("d")])
def test_a_folder_or_glob_gives_a_row_a_document(source):
    saved = FERNS.replace("\n", "\r\n").encode("utf-8-sig")
    folder({"a.txt": saved, "b/c.md.gz": gzip.compress(MOSS.encode()), "blank.txt": " \n", "README.md": "About"})
    assert read(source) == [(("d/a.txt", 0, 1), {"text": FERNS}), (("d/b/c.md.gz", 0, 1), {"text": MOSS})]
    assert account_of(source).notices == []


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("d/a.txt", {}, FERN_LINES),
        (["d/a.txt", "d/b.md"], {}, [*FERN_LINES, MOSS]),
        ("d/*.txt", {}, [FERNS]),
        ("d", {"sample_by": "line"}, FERN_LINES),
        ("d/b.md", {"sample_by": "line"}, MOSS_LINES),
        ("d/a.txt", {"sample_by": "document"}, [FERNS]),
        ("d/*.rst", {"sample_by": "document"}, [MOSS]),
        ("d/c.rst", {"sample_by": "line"}, MOSS_LINES),
        ("text", {"data_files": "d/a.txt", "sample_by": "document"}, [FERNS]),
    ],
)
def test_what_a_row_is(source, options, expected):
    folder({"a.txt": FERNS, "b.md": MOSS, "c.rst": MOSS})
    assert texts(source, **options) == expected


def test_files_named_as_splits_are_a_row_a_line():
    source = folder({"train.txt": FERNS, "test.txt": MOSS, "DATASHEET.md": "About"})
    assert (texts(source), texts(source, split="test")) == (FERN_LINES, MOSS_LINES)


def test_a_title_is_no_split_and_no_licence():
    names = ["evaluation.md", "notice_to_tenants.md", "training.md", "web_dev.md"]
    opened = account_of(folder(dict.fromkeys([*names, "NOTICE.md", "test/a.md"], MOSS)))
    assert (opened.names, opened.notices) == ([f"d/{name}" for name in names], [])
    assert account_of("d", split="test").names == ["d/test/a.md"]


@pytest.mark.parametrize("source", ["d", "d/*"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl(numbered(1))),
        ("a.txt", jsonl(numbered(1))),
        ("a.txt", "prompt\tcompletion\nq0\ta0\n"),
        ("a.txt", "prompt, completion\nq0, a0\n"),
    ],
)
def test_notes_beside_rows_are_not_data(source, name, content):
    folder({name: content, "README.md": "About", "LICENSE.txt": "Free", "evaluation.md": MOSS})
    assert rows_of(source) == numbered(1)
    opened = account_of(source)
    assert (opened.left_out, opened.notices) == (
        ["d/LICENSE.txt", "d/README.md", "d/evaluation.md"],
        [],
    )


def test_markdown_beside_data_that_is_not_read_is_no_data():
    with pytest.raises(FileNotFoundError, match="has no data files"):
        read(folder({"rows.zip": "", "DATASHEET.md": "About"}))


def test_a_glob_tells_notes_beside_folders_from_documents():
    folder({"1/DATASHEET.md": "About", "1/more/a.txt": FERNS, "2/a.md": MOSS, "2/more/b.md": MOSS})
    assert texts("d/1/*") == [FERNS]
    opened = account_of("d/2/*")
    assert (opened.names, [each.origin.source for each in opened.notices]) == (["d/2/a.md"], ["d/2/more"])


def test_a_glob_skips_only_what_is_surely_a_licence():
    folder({"LICENSE.txt": "Free", "license_plates.txt": FERNS})
    assert (texts("d/*.txt"), texts("d/LIC*.txt")) == ([FERNS], ["Free"])


def test_markdown_named_as_splits_is_split():
    source = folder({"train.md": FERNS, "test.md": MOSS})
    assert (texts(source), texts(source, split="test")) == ([FERNS], [MOSS])


def test_document_overrules_what_a_folder_seems_to_hold():
    source = folder({"a.txt": jsonl(numbered(2)), "index.json": "{}"})
    assert texts(source, sample_by="document") == [jsonl(numbered(2))]


@pytest.mark.parametrize(
    "prose",
    [
        "On files\nThey hold pictures, text,\nand sound.\n",
        "On files\nThey hold pictures, text\nand, of course, sound, or film\nand, often, more.\n",
        "On tests\n\n| Question | Answer |\n| --- | --- |\n| Why? | So. |\n",
        "Ann\tHello.\nBob\tGood day.\n",
    ],
)
def test_prose_with_a_column_s_name_in_it_is_no_table(prose):
    assert texts(folder({"a.txt": prose})) == [prose]


def test_a_table_with_unknown_columns_is_not_trained_as_prose():
    assert rows_of(folder({"a.txt": "my q\tmy a\nx\ty\n"})) == [{"my q": "x", "my a": "y"}]


def test_a_bad_document_is_one_bad_row():
    huge = gzip.compress(b"a" * (65 << 20), 1)
    bad, long, good = rows_of(folder({"a.txt": b"caf\xe9\nau lait", "b.txt.gz": huge, "c.txt": FERNS}))
    assert (bad.reason, long.reason, good) == ("bad_encoding", "too_large", {"text": FERNS})
    assert 'sample_by="line"' in str(long)


@pytest.mark.parametrize("sample_by", ["line", "document"])
@pytest.mark.parametrize("source", ["d", "d/a.jsonl", numbered(1), "org/set"])
def test_sample_by_is_refused_without_text_files(source, sample_by):
    folder({"a.jsonl": jsonl(numbered(1)), "README.md": "About"})
    with pytest.raises(TypeError, match="sample_by applies only to text files"):
        make_sft_dataset(source, snapshot("gpt2"), sample_by=sample_by)


def test_a_missing_document_is_no_hub_name():
    with pytest.raises(FileNotFoundError, match="No such file"):
        read("notes.md")


def test_documents_and_lines_are_cached_apart(gpt2):
    folder({"a.txt": FERNS})
    calls = [("d", None, [FERNS]), ("d/a.txt", None, FERN_LINES), ("d", "line", FERN_LINES)]
    for source, sample_by, expected in [*calls, ("d/a.txt", "document", [FERNS])] * 2:
        dataset = make_sft_dataset(source, gpt2, sample_by=sample_by, shift_labels=False)
        assert list(dataset["input_ids"]) == [[*gpt2.encode(each), gpt2.eos_token_id] for each in expected]
