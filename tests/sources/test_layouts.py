"""Text files whose rows are not simply objects or named cells, and files that are mostly blank or one huge row."""

import csv
import gzip
import io
import json
import tracemalloc

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.options import Options
from nemo_sft.sources import json_files, tables
from nemo_sft.sources.sources import open_source
from tests.sources.rows import jsonl, numbered, read, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CHATS = [[{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": f"a{n}"}] for n in range(3)]
CONVERSATIONS = [{"messages": chat} for chat in CHATS]
ROWS = numbered(12)


@pytest.fixture
def lines_of(tmp_path):
    def lines(name, content, **options):
        return [(origin.line, row) for origin, row in read(write(tmp_path / name, content), **options)]

    return lines


@pytest.fixture
def rows_of(lines_of):
    return lambda *file, **options: [row for _, row in lines_of(*file, **options)]


@pytest.mark.parametrize(
    "prose",
    [
        "Salt, flour, water.\nMix, rest, bake.\n",
        "Question, answer, and the rest\nare discussed below.\nAt length.\n",
        "Contents\nPreface\n",
        "Chapter 1\nText\nIt began.\n",
        '\tIndented.\n\t"And quoted, she said\n',
        "[1] A note; see | below\n",
    ],
)
def test_prose_is_a_row_a_line(rows_of, prose):
    assert rows_of("a.txt", prose) == [{"text": line} for line in prose.splitlines()]


def test_text_keeps_its_line_numbers_and_a_bad_byte_costs_one_line(lines_of):
    first, (line, bad), last = lines_of("a.txt", b"\xef\xbb\xbf\r\n one \r\n \r\n\r\ncaf\xe9\r\nend")
    assert (first, line, bad.reason, last) == ((2, {"text": " one "}), 5, "bad_encoding", (6, {"text": "end"}))


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("prompt, completion\nx, y\n", {"prompt": "x", "completion": "y"}),
        ("my q\tmy a\nx\ty\n", {"my q": "x", "my a": "y"}),
        ("q,a\nx,y\n", {"q": "x", "a": "y"}),
        ("text,label,my note\nx,1,y\n", {"text": "x", "label": "1", "my note": "y"}),
        ("text\nx\n", {"text": "x"}),
        (jsonl(ROWS[:1]), ROWS[0]),
        (json.dumps(CHATS[:1]), CONVERSATIONS[0]),
    ],
)
def test_a_txt_file_may_be_a_table_or_json(rows_of, content, row):
    assert rows_of("a.txt", content) == [row]


@pytest.mark.parametrize("content", [f"```json\n{jsonl(ROWS)}```", f"{ROWS[0]}\n{ROWS[1]}"])
def test_broken_json_is_not_prose(rows_of, content):
    assert rows_of("a.txt", content)[0].reason == "bad_json"


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_list_of_messages_is_one_row(rows_of, lines_of, name):
    assert lines_of(name, jsonl(CHATS)) == list(enumerate(CONVERSATIONS, 1))
    for indent in (None, 1):
        assert rows_of(name, json.dumps(CHATS, indent=indent)) == CONVERSATIONS
        assert rows_of(name, json.dumps({"data": CHATS}, indent=indent)) == CONVERSATIONS
        assert rows_of(name, json.dumps(CHATS[0], indent=indent)) == CONVERSATIONS[:1]
    assert rows_of(name, jsonl([ROWS[:2], ROWS[2:]])) == ROWS
    broken, *rest = rows_of(name, '[{"role": \n' + jsonl(CHATS))
    assert (broken.reason, rest) == ("bad_json", CONVERSATIONS)


def test_messages_that_are_rows_are_not_run_together(rows_of):
    flat = [{"chat_id": index, **message} for index, chat in enumerate(CHATS) for message in chat]
    assert rows_of("a.json", json.dumps(flat)) == flat
    assert rows_of("a.json", json.dumps(CHATS[0]), columns={"text": "content"}) == CHATS[0]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("rows", [ROWS, ROWS[:1], CONVERSATIONS])
def test_what_pandas_writes_is_read(rows_of, name, orient, rows):
    frame = pd.DataFrame(rows)[::-1]
    expected = (frame.reset_index() if orient == "table" else frame).to_dict("records")
    assert rows_of(name, frame.to_json(orient=orient)) == expected


@pytest.mark.parametrize("orient", ["columns", "index"])
def test_a_frame_with_named_rows_is_refused_with_the_remedy(rows_of, orient):
    [error] = rows_of("a.json", pd.DataFrame(ROWS[:2], index=["x", "y"]).to_json(orient=orient))
    assert 'orient="records"' in str(error)


@pytest.mark.parametrize("own", [{"messages": CHATS[0]}, {"prompt": "p", "completion": "c"}])
@pytest.mark.parametrize("listed", [{"examples": ROWS}, {"items": []}, {"data": [{"sku": 1}]}])
def test_a_list_beside_a_rows_columns_is_part_of_the_row(rows_of, own, listed):
    for row in (own | listed, listed | own):
        assert rows_of("a.json", json.dumps(row, indent=1) * 2) == [row, row]


def test_columns_after_a_list_too_long_to_look_past_are_an_error(rows_of, monkeypatch):
    monkeypatch.setattr(json_files, "_LOOK_AHEAD", 10)
    with pytest.raises(SFTDataError, match="This object is a row"):
        rows_of("a.json", json.dumps({"examples": ROWS, "messages": CHATS[0]}))


def test_a_wrappers_other_members_are_accounted_for(rows_of):
    assert (
        rows_of("a.json", json.dumps({"tags": ["a"], "about": {"rows": 1}, "items": [], "data": ROWS, "version": 2}))
        == ROWS
    )
    for other in (
        {"test": ROWS[:1]},
        {"extra": CHATS},
        {"system": "Be brief."},
        {"input": "a.csv"},
        {"text": "About these rows"},
    ):
        with pytest.warns(UserWarning, match=f"under 'data' are read, not '{next(iter(other))}'"):
            assert rows_of("a.json", json.dumps({"data": ROWS} | other)) == ROWS
    with pytest.raises(SFTDataError, match="Both 'data' and 'examples'"):
        rows_of("a.json", json.dumps({"data": ROWS, "examples": ROWS}))
    with pytest.raises(SFTDataError, match="line 2: This object is a row"):
        rows_of("a.json", json.dumps({"data": ROWS})[:-1] + "\n}" + json.dumps({"q": 1}))
    splits = {"train": ROWS, "test": ROWS}
    assert rows_of("a.json", json.dumps(splits)) == [splits]


def test_cells_under_no_name_are_named_by_their_place(rows_of):
    assert rows_of("a.csv", pd.DataFrame(ROWS).to_csv()) == ROWS
    assert rows_of("a.csv", "text,,note,note,\na,,,y,\nb,no,x,y,1\n") == [
        {"text": "a", "note": "y"},
        {"text": "b", "note": "y", "column 2": "no", "column 3": "x", "column 5": "1"},
    ]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.text('a",\n ', max_size=12), st.sampled_from(["", "\n\n", " \n,\n"])), min_size=1))
def test_cells_and_lines_are_exact_wherever_a_buffer_ends(lines_of, monkeypatch, cells):
    monkeypatch.setattr(tables, "_READ_SIZE", 5)
    out, expected = io.StringIO("prompt,completion\n"), []
    out.seek(0, io.SEEK_END)
    for cell, blank in cells:
        expected.append((out.getvalue().count("\n") + 1, {"prompt": cell, "completion": f"x{cell}"}))
        csv.writer(out, lineterminator="\n").writerow([cell, f"x{cell}"])
        out.write(blank)
    assert lines_of("a.csv", out.getvalue()) == expected


@pytest.mark.parametrize("piece", ["x" * 1000, "\n" * 1000, "x" * 996 + '\n","'], ids=["line", "cell", "cells"])
def test_a_table_stops_at_an_oversized_row(rows_of, piece):
    content = gzip.compress(f'text\na\n"{piece * 68_000}"\nb\n'.encode(), 1)
    with pytest.raises(SFTDataError, match="line 3: The row is larger than the limit of 64 MiB"):
        rows_of("a.csv.gz", content)


def test_an_oversized_line_of_text_costs_only_itself(lines_of):
    first, (line, long), last = lines_of("a.txt.gz", gzip.compress(b"One.\n" + b"x" * (65 << 20) + b"\nTwo.\n", 1))
    assert (first, line, long.reason, last) == ((1, {"text": "One."}), 2, "too_large", (3, {"text": "Two."}))


# What comes before a row's text, after it, and at the file's start and end.
FRAMES = {
    "a.jsonl": ("", '{"text": "', '"}\n', ""),
    "a.json": ("[", '{"text": "', '"},\n', "]"),
    "a.csv": ("text\n", '"', '"\n', ""),
    "a.txt": ("", "", "\n", ""),
}


@pytest.mark.parametrize("name", FRAMES)
def test_rows_are_found_after_megabytes_of_blank_lines(lines_of, name):
    start, before, after, end = FRAMES[name]
    gap = (" " * 20 + "\r\n\n") * 50_000
    found = lines_of(name, f"{gap}{start}{before}a{after}{gap}{before}b{after}{gap}{end}")
    first = 100_001 + start.count("\n")
    assert found == [(first, {"text": "a"}), (first + 100_001, {"text": "b"})]


@pytest.mark.parametrize("name", FRAMES)
def test_a_huge_row_takes_a_few_times_its_size(tmp_path, name):
    start, before, after, end = FRAMES[name]
    long = ("a" * 63 + ("\n" if name == "a.csv" else " ")) * (1 << 17)
    source = open_source(write(tmp_path / name, start + before + long + after + end), Options())
    tracemalloc.start()
    try:
        [row] = [row for chunk in source.chunks() for _, row in chunk.rows()]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row == {"text": long}
    assert peak < (12 if name == "a.csv" else 5.5) * len(long)  # The csv module holds four bytes a character.
