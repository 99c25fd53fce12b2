import bz2
import csv
import gzip
import io
import json
import lzma
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.core.options import Options
from nemo_sft.sources import json_files
from nemo_sft.sources.sources import open_source
from tests.formats.test_formats import JSON
from tests.sources.rows import jsonl, numbered, read, rows_of, write

ROWS = [
    {"prompt": "Café “price”, please?", "completion": "1,50"},
    {"prompt": 'Agent "number"; now', "completion": "007"},
    {"prompt": "Two\nlines", "completion": "NA"},
]


def table(rows=ROWS, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def arrow_bytes(rows, writer, batch=700):
    data, sink = pa.Table.from_pylist(rows), io.BytesIO()
    with writer(sink, data.schema) as out:
        out.write_table(data, batch)
    return sink.getvalue()


TEXTS = {
    "a.jsonl": jsonl,
    "lines.json": jsonl,
    "a.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps,
    "wrapped.json": lambda rows: json.dumps({"about": {"data": 1}, "data": rows, "version": 1}),
    "indented.jsonl": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "a.csv": table,
    "semicolons.csv": lambda rows: table(rows, ";"),
    "a.tsv": lambda rows: table(rows, "\t"),
    "table.txt": lambda rows: table(rows, "\t"),
}
BINARIES = {
    "a.parquet": lambda rows: arrow_bytes(rows, pq.ParquetWriter),
    "one_group.pq": lambda rows: arrow_bytes(rows, pq.ParquetWriter, len(rows)),
    "stream.arrow": lambda rows: arrow_bytes(rows, pa.ipc.new_stream),
    "file.arrow": lambda rows: arrow_bytes(rows, pa.ipc.new_file),
}
SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16 unmarked": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()[:9]) + gzip.compress(text.encode()[9:]),
    "bzip2": lambda text: bz2.compress(text.encode(), 1),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "utf32": lambda text: text.encode("utf-32"),
    "utf32 unmarked": lambda text: text.encode("utf-32-le"),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", TEXTS)
def test_however_it_is_saved_the_rows_are_the_same(tmp_path, name, saving):
    assert rows_of(write(tmp_path / name, SAVINGS[saving](TEXTS[name](ROWS)))) == ROWS


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", TEXTS | BINARIES)
def test_rows_keep_their_order_and_numbers_across_chunks(tmp_path, name, compress):
    rows = numbered(4500)
    path = write(tmp_path / name, (TEXTS | BINARIES)[name](rows))
    if compress:
        path = write(tmp_path / f"{name}.gz", gzip.compress(path.read_bytes(), 1))
    source = open_source(path, Options())
    chunks = list(source.chunks())
    assert len(chunks) > 1
    assert 0.99 * source.size <= sum(chunk.size for chunk in chunks) <= source.size
    assert [(origin.row, row) for origin, row in read(path)] == list(enumerate(rows))
    assert rows_of(path, split="train[1990:-10]", limit=2400) == rows[1990:4390]


@settings(max_examples=50)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), JSON), min_size=1, max_size=4), st.sampled_from([None, 1]))
def test_json_values_are_exact_wherever_a_buffer_ends(tmp_path, monkeypatch, rows, indent):
    monkeypatch.setattr(json_files, "_READ_SIZE", 3)
    assert repr(rows_of(write(tmp_path / "a.jsonl", jsonl(rows)))) == repr(rows)
    assert repr(rows_of(write(tmp_path / "a.json", json.dumps(rows, indent=indent)))) == repr(rows)


def test_numbers_are_read_as_the_standard_parser_reads_them(tmp_path):
    values = ["123456789012345678901234567890", "-9223372036854775809", "NaN", "1e400", "-0", "1.0", '"\\ud83d"']
    lines = [f'{{"x": {value}}}\n' for value in values]
    assert repr(rows_of(write(tmp_path / "a.jsonl", "".join(lines)))) == repr([json.loads(line) for line in lines])


def test_each_bad_line_is_a_row_with_its_place(tmp_path):
    lines = [
        b'{"text": ',
        b"",
        b'{"text": "ok"}',
        b"[1]",
        b'{"text": "caf\xe9"}',
        b"[" * 50_000,
        b'\xef\xbb\xbf{"a": 1}',
    ]
    found = read(write(tmp_path / "a.jsonl", b"\n".join(lines)))
    assert [origin[1:] for origin, _ in found] == [(0, 1), (1, 3), (2, 4), (3, 5), (4, 6), (5, 7)]
    outcomes = [row.reason if isinstance(row, RowError) else row for _, row in found]
    assert outcomes == ["bad_json", {"text": "ok"}, "wrong_type", "bad_encoding", "too_deep", {"a": 1}]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.string_view(), "text"),
        (pa.binary_view(), b"bytes"),
        (pa.large_list(pa.struct({"content": pa.string_view()})), [{"content": "text"}]),
        (pa.list_view(pa.int32()), [1, 2]),
        (pa.large_list_view(pa.int32()), [1, 2]),
    ],
    ids=str,
)
@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_views_are_read(tmp_path, writer, kind, value):
    data = pa.table({"column": pa.array([value, None] * 1100, kind)})
    with writer(tmp_path / "a.arrow", data.schema) as out:
        out.write_table(data)
    assert rows_of(tmp_path / "a.arrow") == [{"column": value}, {"column": None}] * 1100


def test_arrow_views_inside_categories_and_json_are_read(tmp_path):
    texts = pa.array(['{"a": 1}', "[2]"], pa.string_view())
    columns = {
        "category": (pa.DictionaryArray.from_arrays([1, 0], texts), ["[2]", '{"a": 1}']),
        "json": (pa.ExtensionArray.from_storage(pa.json_(pa.string_view()), texts), [{"a": 1}, [2]]),
    }
    for name, (column, values) in columns.items():
        data = pa.table({name: column})
        with pa.ipc.new_file(tmp_path / f"{name}.arrow", data.schema) as out:
            out.write_table(data)
        assert rows_of(tmp_path / f"{name}.arrow") == [{name: value} for value in values]


def test_a_damaged_arrow_string_costs_only_its_row(tmp_path):
    content = BINARIES["stream.arrow"](ROWS).replace(b"Agent", b"\xffgent")
    rows = rows_of(write(tmp_path / "a.arrow", content))
    assert [getattr(row, "reason", row) for row in rows] == [ROWS[0], "bad_encoding", ROWS[2]]


def test_an_oversized_line_costs_only_itself(tmp_path):
    found = read(write(tmp_path / "a.jsonl", b'{"a": 1}\n{"a": "' + b"x" * (70 << 20) + b'"}\n{"a": 3}\n'))
    assert [(origin.line, getattr(row, "reason", row)) for origin, row in found] == [
        (1, {"a": 1}),
        (2, "too_large"),
        (3, {"a": 3}),
    ]


def test_lines_of_arrays_and_tables(tmp_path):
    assert [origin.line for origin, _ in read(write(tmp_path / "a.json", json.dumps(ROWS, indent=1)))] == [2, 6, 10]
    assert [origin.line for origin, _ in read(write(tmp_path / "a.csv", table(ROWS[::-1])))] == [2, 4, 5]


@pytest.mark.parametrize("indent", [None, 1])
def test_squad_gives_a_row_a_question(tmp_path, indent):
    answer = [{"text": "C", "answer_start": 0}]
    questions = [
        {"question": "Q", "answers": answer},
        {"question": "R", "is_impossible": True, "plausible_answers": answer},
    ]
    text = json.dumps(
        {"version": "v2.0", "data": [{"paragraphs": [{"context": "C", "qas": questions}]}] * 2}, indent=indent
    )
    found = read(write(tmp_path / "squad.json", text))
    assert [(row["context"], row["question"], row["answers"]) for _, row in found] == [
        ("C", "Q", answer),
        ("C", "R", []),
    ] * 2
    assert all(f'"question": "{row["question"]}"' in text.split("\n")[origin.line - 1] for origin, row in found)


def test_a_title_above_the_header_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="header is on line 3"):
        assert rows_of(write(tmp_path / "a.csv", "Export, May, 2024\n;\n" + table(delimiter=";") + ";\n")) == ROWS


def test_a_mapped_header_is_found(tmp_path):
    path = write(tmp_path / "a.csv", "sep=;\nq;a\ntext;x\n")
    assert rows_of(path, columns={"prompt": "q", "completion": "a"}) == [{"q": "text", "a": "x"}]


def test_windows_1252_is_read_and_other_code_pages_are_not_guessed(tmp_path):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert rows_of(write(tmp_path / "a.csv", table().encode("cp1252"))) == ROWS
    russian = [{"prompt": "Привет, как твои дела сегодня?", "completion": "Спасибо, всё хорошо"}]
    path = write(tmp_path / "b.csv", table(russian).encode("cp1251"))
    assert "encoding=" in str(rows_of(path)[0])
    assert rows_of(path, encoding="cp1251") == russian


CELLS = st.text(
    st.characters(exclude_categories=["Cs", "Cc", "Z"], exclude_characters="\ufeff"), min_size=1, max_size=8
)
PAIRS = st.lists(st.fixed_dictionaries({"prompt": CELLS, "completion": CELLS}), min_size=1, max_size=3)
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@settings(max_examples=150)
@given(PAIRS, st.sampled_from(UNICODE), st.sampled_from(["a.csv", "a.jsonl", "a.json"]))
def test_any_small_unicode_file_is_read_exactly(tmp_path, rows, encoding, name):
    assert rows_of(write(tmp_path / name, TEXTS[name](rows).encode(encoding))) == rows


@settings(max_examples=50)
@given(PAIRS, st.integers(0x80, 0xFF))
def test_one_bad_byte_in_utf8_costs_only_its_row(tmp_path, rows, byte):
    rows = [{"prompt": "Café", "completion": "Oui"}, *rows]
    *good, bad = rows_of(write(tmp_path / "a.csv", table(rows).encode() + b"caf%c,x\n" % byte))
    assert (good, bad.reason) == (rows, "bad_encoding")


def test_ragged_rows_long_cells_and_unquoted_tsv(tmp_path):
    rows = rows_of(write(tmp_path / "a.csv", f"prompt,completion\na,1,50\nb\nc,{'x' * 200_000}\n"))
    assert [getattr(row, "reason", row) for row in rows] == [
        "bad_csv",
        "bad_csv",
        {"prompt": "c", "completion": "x" * 200_000},
    ]
    path = write(tmp_path / "a.tsv", 'prompt\tcompletion\n"Hi" he said\tYes\n')
    assert rows_of(path) == [{"prompt": '"Hi" he said', "completion": "Yes"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}\n]', "a.json, line 3: This is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: .*the end of the file"),
        ("a.json", "[" * 50_000, "nested more than"),
        ("a.json", "[]", "empty"),
        ("a.jsonl", "", "empty"),
        ("a.csv", "prompt,completion\n", "empty"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: A quote"),
        ("a.csv", "prompt,completion,prompt\na,b,c\n", "'prompt' appears twice"),
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode(), mtime=0)[:-20], "cut short"),
        ("a.jsonl.zst", SAVINGS["zstd"](jsonl(ROWS))[:-9], "cut short"),
        ("a.jsonl.xz", SAVINGS["xz"](jsonl(ROWS))[:-30], "cut short"),
        ("a.parquet", BINARIES["a.parquet"](ROWS)[:-9], "cut short"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.xlsx", b"PK\x03\x04", "as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(SFTDataError, match=message):
        read(write(tmp_path / name, content))


def test_a_stream_refuses_an_unreadable_file_before_it_starts(tmp_path):
    files = [write(tmp_path / "a.jsonl", jsonl(ROWS)), write(tmp_path / "b.jsonl", b"PK\x03\x04")]
    with pytest.raises(SFTDataError, match=r"b\.jsonl is a zip archive"):
        open_source(files, Options(streaming=True))


def test_packs_are_unpickled_only_when_allowed(tmp_path):
    packs = [{"input_ids": [1, 2, 3], "loss_mask": [0, 1, 0], "seq_start_id": [0]}] * 2
    np.save(tmp_path / "packs.npy", np.array(packs, dtype=object))
    with pytest.raises(SFTDataError, match="allow_pickle=True"):
        read(tmp_path / "packs.npy")
    assert rows_of(tmp_path / "packs.npy", allow_pickle=True) == packs
    assert rows_of(write(tmp_path / "packs.pq", BINARIES["a.parquet"](packs))) == packs


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_change_after_the_fingerprint_is_noticed_but_a_touch_is_not(tmp_path, name):
    save = (TEXTS | BINARIES)[name]
    path = write(tmp_path / name, save(numbered(2)))
    source = open_source(path, Options())
    source.fingerprint()
    [chunk] = source.chunks()
    os.utime(path, (1, 1))
    assert [row for _, row in chunk.rows()] == numbered(2)
    write(path, save(numbered(2, start=5)))
    for reading in (chunk.rows, source.chunks):
        with pytest.raises(SFTDataError, match="changed while"):
            list(reading())


def test_the_first_rows_come_without_reading_the_rest(tmp_path):
    path = write(tmp_path / "a.json", json.dumps(numbered(3000))[:-1] + "broken")
    assert rows_of(path, limit=2) == numbered(2)
