"""The hub's real clients, against a stand-in that holds one private data set at two revisions."""

import hashlib
import json
import os
import re
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.sources.rows import jsonl, numbered
from tests.sources.server import FolderHandler, serving

TOKEN = "hf_hunter2"
MAIN, V1 = "a" * 40, "b" * 40
COMMITS = {"main": MAIN, "v1": V1, MAIN: MAIN, V1: V1}
ROWS = numbered(4)
FILES = {
    MAIN: {"a.jsonl": jsonl(ROWS[:1]), "b.jsonl": jsonl(ROWS[1:2])},
    V1: {"a.jsonl": jsonl(ROWS[2:3]), "b.jsonl": jsonl(ROWS[3:])},
}
ROUTE = re.compile(r"(?:/api)?/datasets/org/set(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?")

# The clients read their address as they are imported, so they need a process of their own.
CLIENT = """
import json, sys, time, traceback

def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise RuntimeError(f"{arguments[0]} is not the stand-in")

sys.addaudithook(only_loopback)
import datasets
from nemo_sft.core.options import Options
from nemo_sft.sources import files, urls
from nemo_sft.sources.sources import open_source

datasets.config.USE_PARQUET_EXPORT = False
files.time_ns = lambda: time.time_ns() + 10**10
urls._FIRST_WAIT_SECONDS = 0
results = {}
for case, (name, options) in json.load(sys.stdin).items():
    try:
        source = open_source(name, Options(**options))
        rows = [row for chunk in source.chunks() for _, row in chunk.rows()]
        results[case] = {"rows": rows, "stamp": source.stamp(), "names": source.names}
    except ValueError:
        results[case] = {"error": traceback.format_exc()}
print(json.dumps(results))
"""
CASES = {
    "wrong token": ("org/set", {"token": "hf_hunter3"}),
    "wrong token, url": ("hf://datasets/org/set/a.jsonl", {"token": "hf_hunter3"}),
    "whole": ("org/set", {"token": TOKEN}),
    "again": ("org/set", {"token": TOKEN}),
    "revision": ("org/set", {"token": TOKEN, "revision": "v1"}),
    "files": ("org/set", {"token": TOKEN, "data_files": "b.*"}),
    "stream": ("org/set", {"token": TOKEN, "revision": "v1", "data_files": ["a.jsonl"], "streaming": True}),
    "url": ("hf://datasets/org/set", {"token": TOKEN}),
    "url, revision": ("hf://datasets/org/set@v1/b*", {"token": TOKEN}),
    # Its commit is not the one that was cached last.
    "hub fails": ("org/set", {"token": "failing", "revision": MAIN}),
    "hub fails, not cached": ("org/set", {"token": "failing", "revision": "c" * 40}),
}
OFFLINE_CASES = {
    "no revision": ("org/set", {}),
    "branch": ("org/set", {"revision": "main"}),
    "tag": ("org/set", {"revision": "v1"}),
    "commit, as a stream": ("org/set", {"revision": MAIN, "streaming": True}),
    "unknown tag": ("org/set", {"revision": "v2"}),
    "files of another revision": ("org/set", {"revision": "v1", "data_files": "b.*"}),
}


class HubHandler(FolderHandler):
    def do_GET(self):
        sent = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        if self.headers["Authorization"] == "Bearer failing":
            return self.reply(501, "", {})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, "", {"X-Error-Message": f"Refused: {self.headers['Authorization']}"})
        if not (route := ROUTE.fullmatch(urlsplit(self.path).path)):
            return self.reply(404, "", {})
        action, commit, path = route[1], COMMITS[route[2] or "main"], route[3]
        files = FILES[commit]
        entries = {
            name: {"type": "file", "path": name, "size": len(text), "oid": hashlib.sha1(text.encode()).hexdigest()}
            for name, text in files.items()
        }
        if action == "resolve" and path in files:
            return self.reply(200, files[path], {"X-Repo-Commit": commit, "ETag": entries[path]["oid"]})
        if path:
            return self.reply(404, "", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        answers = {
            "tree": list(entries.values()),
            "paths-info": [entries[name] for name in sent.get("paths", []) if name in entries],
        }
        about = {"id": "org/set", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(answers.get(action, about)), {})

    do_HEAD = do_POST = do_GET

    def reply(self, status, text, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(text)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(text.encode())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


def load(cases, home, **variables):
    with serving(home, HubHandler) as server:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "no_proxy": "*"} | variables
        environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        command = [sys.executable, "-c", CLIENT]
        return json.loads(subprocess.check_output(command, input=json.dumps(cases), env=environment, text=True))


@pytest.fixture(scope="module")
def results(home):
    return load(CASES, home) | load(OFFLINE_CASES, home, HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("case", "rows"),
    [
        ("whole", ROWS[:2]),
        ("revision", ROWS[2:]),
        ("files", ROWS[1:2]),
        ("stream", ROWS[2:3]),
        ("url", ROWS[:2]),
        ("url, revision", ROWS[3:]),
        ("hub fails", ROWS[:2]),
        ("no revision", ROWS[:2]),
        ("branch", ROWS[:2]),
        ("tag", ROWS[2:]),
        ("commit, as a stream", ROWS[:2]),
    ],
)
def test_revision_token_and_data_files_choose_the_rows(results, case, rows):
    assert results[case].get("rows") == rows, results[case].get("error")


@pytest.mark.parametrize("case", ["hub fails, not cached", "unknown tag", "files of another revision"])
def test_another_cached_revision_never_stands_in(results, case):
    assert "rows" not in results[case]
    assert "SourceNotFoundError" in results[case]["error"]


def test_a_downloaded_set_and_a_hub_url_have_stamps(results):
    stamps = [None, *(results[case]["stamp"] for case in ("whole", "revision", "files", "url", "url, revision"))]
    assert len(set(stamps)) == len(stamps)
    assert results["again"]["stamp"] == results["whole"]["stamp"]
    assert results["url, revision"]["names"] == ["hf://datasets/org/set@v1/b.jsonl"]


def test_a_token_is_neither_shown_nor_stored(results, home):
    assert "private or gated, pass token=" in results["wrong token"]["error"]
    assert re.search(
        "Access to hf://datasets/org/set/a.jsonl was refused.*token=", results["wrong token, url"]["error"]
    )
    assert "hunter" not in json.dumps(results)
    assert not [path for path in home.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]
