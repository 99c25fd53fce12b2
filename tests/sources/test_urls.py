import gzip
import multiprocessing
import os
import pickle
import sys
import traceback

import datasets
import fsspec
import numpy as np
import pytest
from click.testing import CliRunner

from nemo_sft import make_sft_dataset
from nemo_sft.core.errors import SFTDataError, SourceNotFoundError
from nemo_sft.core.options import Options
from nemo_sft.sources import urls
from nemo_sft.sources.sources import open_source
from nemo_sft.sources.urls import shown_name
from tests.command import main
from tests.sources.rows import jsonl, numbered, read, rows_of, write
from tests.sources.server import serving
from tests.sources.test_files import BINARIES, TEXTS

ROWS = numbered(9)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "served"


@pytest.fixture
def server(folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(urls, "_FIRST_WAIT_SECONDS", 0)
    with serving(folder) as server:
        yield server


@pytest.fixture
def publish(request, folder, server):
    """Gives the URL of the folder as it stands."""

    def url():
        if request.param == "memory":
            files = {f"/served/{at.relative_to(folder)}": at.read_bytes() for at in folder.rglob("*") if at.is_file()}
            fsspec.filesystem("memory").pipe(files)
            request.addfinalizer(lambda: fsspec.filesystem("memory").rm("/served", recursive=True))
            return "memory://served"
        if request.param == "bare http":
            server.withheld |= {"ETag", "Content-Length"}
        return folder.as_uri() if request.param == "file" else server.url

    return url


@pytest.mark.parametrize("publish", ["memory", "bare http"], indirect=True)
def test_every_kind_of_file_is_cut_and_hashed_as_its_local_copy(folder, publish):
    rows = numbered(2200)
    for name in ["a.jsonl", "a.json", "a.csv", *BINARIES]:
        path = write(folder / name, (TEXTS | BINARIES)[name](rows))
        write(folder / f"{name}.gz", gzip.compress(path.read_bytes(), 1))
    np.save(folder / "a.npy", np.array(rows, dtype=object))
    url = publish()
    for path in folder.iterdir():
        remote, local = (
            open_source(each, Options(allow_pickle=path.suffix == ".npy")) for each in (f"{url}/{path.name}", path)
        )
        assert (remote.fingerprint(), remote.size) == (local.fingerprint(), local.size)
        chunks = list(remote.chunks())
        assert [(each.size, each.row_count) for each in chunks] == [(at.size, at.row_count) for at in local.chunks()]
        assert [row for chunk in chunks for _, row in pickle.loads(pickle.dumps(chunk)).rows()] == rows


@pytest.mark.parametrize(
    ("publish", "streaming"),
    [("memory", False), ("memory", True), ("http", False), ("bare http", True), ("file", False)],
    indirect=["publish"],
)
def test_folders_globs_and_lists(folder, publish, streaming):
    names = ["part-2.jsonl", "part-10.jsonl", "test/0.jsonl", ".hidden/a.jsonl", ".part-1.jsonl", "README.md"]
    for name, row in zip(names, ROWS, strict=False):
        write(folder / "set" / name, jsonl([row]))
    dataset = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=dataset, test=dataset.select([5])).save_to_disk(folder / "saved")
    url = publish()
    expected = [((f"{url}/set/{name}", 0, 1), row) for name, row in zip(names[:2], ROWS, strict=False)]
    listed = [f"{url}/set/{name}" for name in names[:2]]
    for source in (f"{url}/set", f"{url}/set/", f"{url}/set/*.jsonl", f"{url}/set/*", listed):
        assert read(source, streaming=streaming) == expected
    assert rows_of(f"{url}/set/**/*.jsonl", streaming=streaming) == ROWS[:3]
    assert rows_of(f"{url}/set/*/", streaming=streaming) == [ROWS[2]]
    assert rows_of(f"{url}/set", split="test", streaming=streaming) == [ROWS[2]]
    assert rows_of(f"{url}/set", data_files="part-1*", streaming=streaming) == [ROWS[1]]
    assert rows_of(f"{url}/saved", streaming=streaming) == ROWS
    assert rows_of(f"{url}/saved", split="test", streaming=streaming) == [ROWS[5]]
    for missing in ("set/none.jsonl", "set/*.csv", "none/*.csv"):
        with pytest.raises(SourceNotFoundError, match=r"No such file|No data file"):
            open_source(f"{url}/{missing}", Options())


@pytest.mark.parametrize("publish", ["memory"], indirect=True)
def test_workers_get_the_rows_of_a_file_that_they_cannot_reach(folder, publish, tmp_path, gpt2):
    write(folder / "a.jsonl", jsonl(ROWS))
    write(folder / "b.parquet", BINARIES["a.parquet"](numbered(3, start=9)))
    url = publish()
    expected = make_sft_dataset(numbered(12), gpt2, num_proc=1).to_list()
    assert make_sft_dataset(url, gpt2, num_proc=2, cache_dir=tmp_path / "cache").to_list() == expected
    assert list(make_sft_dataset(url, gpt2, streaming=True)) == expected


def test_a_file_is_fetched_once_and_again_only_when_it_changes(folder, server, tmp_path, gpt2):
    url = f"{server.url}/private.jsonl?signature=secret"
    for rows, fetches in [(ROWS, 1), (ROWS, 1), (ROWS[::-1], 2)]:
        write(folder / "private.jsonl", jsonl(rows))
        dataset = make_sft_dataset(url, gpt2, split="train[:50%]+train[50%:]", cache_dir=tmp_path / "cache")
        assert dataset.to_list() == make_sft_dataset(rows, gpt2).to_list()
        assert len(server.fetched) == fetches
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


def test_a_stream_fetches_each_file_when_it_comes_to_it(folder, server):
    urls = [f"{server.url}/{write(folder / f'{row}.jsonl', jsonl([ROWS[row]])).name}" for row in range(3)]
    source = open_source(urls, Options(streaming=True))
    fingerprint, chunks = source.fingerprint(), source.chunks()
    assert server.fetched == []
    next(chunks)
    assert server.fetched == ["/0.jsonl"]
    write(folder / "1.jsonl", jsonl([ROWS[5]]))
    with pytest.raises(SFTDataError, match=r"1\.jsonl changed while"):
        next(chunks)
    assert open_source(urls, Options(streaming=True)).fingerprint() != fingerprint


def send_rows(source, sender):
    sender.send([row for chunk in source.chunks() for _, row in chunk.rows()])


def test_a_stream_is_read_in_a_forked_process_and_from_a_pickle(folder, server):
    write(folder / "0.jsonl", jsonl(ROWS[:4]))
    write(folder / "1.jsonl", jsonl(ROWS[4:]))
    source = open_source(f"{server.url}/*.jsonl", Options(streaming=True))
    next(source.chunks())
    receiver, sender = multiprocessing.Pipe()
    send_rows(pickle.loads(pickle.dumps(source)), sender)
    worker = multiprocessing.get_context("fork").Process(target=send_rows, args=(source, sender), daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert receiver.recv() == receiver.recv() == ROWS


def test_only_a_settled_version_makes_a_stamp(folder, server):
    path, url = write(folder / "a.jsonl", jsonl(ROWS)), f"{server.url}/a.jsonl"
    stamp = open_source(url, Options()).stamp()
    assert stamp not in (None, open_source(f"{url}?part=2", Options()).stamp())
    server.withheld = {"ETag", "Last-Modified"}
    assert open_source(url, Options()).stamp() is None
    server.withheld = {"ETag"}
    os.utime(path, (2**32, 2**32))
    assert open_source(url, Options()).stamp() is None


@pytest.mark.parametrize("query", ["key=a%2Fb%3D%3d&by=%7Eme+%20", "policy=[1]|*&path=../a/./b&at=1::2%3A3,4;5"])
def test_a_signed_url_is_sent_byte_for_byte_also_after_a_redirect(folder, server, query):
    write(folder / "a~=.jsonl", jsonl(ROWS))
    signed = f"/a%7E%3D.jsonl?{query}"
    server.redirects = {"/near.jsonl": signed, "/far.jsonl": server.url + signed}
    for path in (signed, *server.redirects):
        assert rows_of(server.url + path) == ROWS
    assert set(server.asked) == {signed, *server.redirects}


@pytest.mark.parametrize("publish", ["memory", "http"], indirect=True)
def test_a_url_may_be_typed_with_spaces_accents_and_brackets(folder, publish):
    write(folder / "café 100% [May]" / "a.jsonl", jsonl(ROWS))
    url = f"{publish()}/café 100% [May]"
    assert rows_of(f"{url}/a.jsonl") == rows_of(f"{url}/*.jsonl") == rows_of(f"{url}/") == ROWS


@pytest.mark.parametrize("faults", [[503, 429, 500], ["cut"], ["reset"] * 3], ids=str)
def test_a_download_is_tried_again(folder, server, faults):
    write(folder / "a.jsonl", jsonl(ROWS))
    server.faults["/a.jsonl"] = left = list(faults)
    assert (rows_of(f"{server.url}/a.jsonl"), left) == (ROWS, [])


@pytest.mark.parametrize("fault", [503, "reset"])
def test_a_fault_in_a_listing_loses_no_file(folder, server, fault):
    write(folder / "set/a.jsonl", jsonl(ROWS[:4]))
    write(folder / "set/more/b.jsonl", jsonl(ROWS[4:]))
    server.faults["/set/more/"] = left = [fault] * 3
    assert (rows_of(f"{server.url}/set/"), left) == (ROWS, [])


@pytest.mark.parametrize(("status", "attempts", "message"), [(503, 6, "not be fetched.*503"), (403, 1, "refused")])
def test_a_lasting_fault_stops_the_run(folder, server, status, attempts, message):
    write(folder / "a.jsonl", jsonl(ROWS))
    server.faults["/a.jsonl"] = left = [status] * 10
    with pytest.raises(SFTDataError, match=message):
        read(f"{server.url}/a.jsonl")
    assert len(left) == 10 - attempts


def test_a_stream_s_fingerprint_tells_documents_from_lines(folder, server):
    write(folder / "a.txt", "One.\nTwo.\n")
    named, lines, whole = (
        open_source(f"{server.url}/{name}", Options(streaming=True, sample_by=each)).fingerprint()
        for name, each in [("a.txt", None), ("*.txt", "line"), ("*.txt", None)]
    )
    assert named == lines != whole


def test_origins_hold_no_secret(folder, server):
    write(folder / "private/a.jsonl", jsonl(ROWS[:1]))
    with_password = server.url.replace("://", "://me:secret@")
    for url in (f"{server.url}/private/a.jsonl?key=secret", f"{with_password}/private/a.jsonl", f"{with_password}/*/"):
        assert read(url) == [((f"{server.url}/private/a.jsonl", 0, 1), ROWS[0])]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cret@bucket/a?.jsonl", "s3://bucket/a?.jsonl"),
        ("gs://bucket/a.jsonl?token=secret", "gs://bucket/a.jsonl"),
        ("https://secret@host:8080/a@2.jsonl?secret", "https://host:8080/a@2.jsonl"),
        ("hf://datasets/org/set@v1/a.jsonl", "hf://datasets/org/set@v1/a.jsonl"),
        ("me:1@data/a?b=c", "me:1@data/a?b=c"),
    ],
)
def test_shown_names(url, shown):
    assert shown_name(url) == shown


def test_the_commands_print_no_secret(folder, server, gpt2):
    write(folder / "private.jsonl", jsonl(ROWS))
    for command in ("check", "inspect", "prepare"):
        url = f"{server.url}/private.jsonl"
        printed = CliRunner().invoke(main, [command, f"{url}?key=secret", "--tokenizer", gpt2.name_or_path, "--json"])
        assert printed.exit_code == 0
        assert f'"{url}"' in printed.output
        assert "secret" not in printed.output.replace(str(folder.parent), "")


def test_failures_name_their_cause_and_no_secret(folder, server):
    write(folder / "private.jsonl", jsonl(ROWS))
    with serving(folder) as stopped:
        pass
    failures = {
        f"{server.url}/private.jsonl?key=hunter2": r"Access to http://\S+/private\.jsonl was refused.*403",
        f"{server.url.replace('://', '://me:hunter2@')}/none.jsonl?key=hunter2": r"No such file.*none\.jsonl",
        f"{stopped.url}/a.jsonl?key=hunter2": "could not be fetched.*Cannot connect",
        "nowhere://me:hunter2@bucket/a.jsonl": "no driver for nowhere://",
    }
    for url, message in failures.items():
        with pytest.raises(SFTDataError, match=message) as caught:
            open_source(url, Options())
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_driver_is_named(monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SourceNotFoundError, match=f"pip install {package}"):
        open_source(f"{scheme}://bucket/a.jsonl", Options())
