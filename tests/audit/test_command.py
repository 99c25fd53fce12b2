import json
import os
import pty
import runpy
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nemo_sft import TiktokenTokenizer
from nemo_sft.cli.flags import in_flags
from nemo_sft.core.options import TABLE
from tests.audit.rows import chat
from tests.command import main
from tests.resources import ROOT

TEKKEN = files("mistral_common") / "data" / "tekken_240911.json"


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nemo_sft", "check", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("Usage: nemo-sft check")
    assert loaded & {"click", "numpy", "pyarrow", "torch", "transformers", "datasets", "rich"} == {"click"}


@pytest.mark.parametrize("command", ["inspect", "check", "prepare"])
def test_every_option_is_a_flag_with_help(command):
    explained = {flag for param in main.commands[command].params if getattr(param, "help", None) for flag in param.opts}
    assert {f"--{name.replace('_', '-')}" for name in TABLE} <= explained


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check trian.jsonl", "Did you mean 'train.jsonl'?"),
        ("check train.jsonl --val nothing.jsonl", "No such file"),
        ("check train.jsonl --seq-length 0", "--seq-length must be a positive integer"),
        ("check train.jsonl --candidates 0", "must be a positive integer"),
        ("check train.jsonl --loss-on user", "'user' is not one of"),
        ("check train.jsonl --columns prompt", "expected NAME=VALUE"),
        ("check train.jsonl --columns {prompt", "is not JSON"),
        ("check train.jsonl --columns promt=q", "promt"),
        ("check train.jsonl --preprocessing bos=1", "has no field 'bos'"),
        ("check train.jsonl --chat-template nothing.jinja", "neither Jinja text nor a template file"),
        ("check train.jsonl --split train[", "split must look like"),
        ("check train.jsonl --encoding klingon", "klingon"),
        ("check train.jsonl --model ./nothing", "Cannot load the model"),
        ("check train.jsonl --html train.jsonl", "would be overwritten"),
        ("check train.jsonl --html train.jsonl/page.html", "train.jsonl"),
        ("inspect train.jsonl --row 5", "There is no row 5"),
        ("inspect train.jsonl --row 5-2", "expected numbers"),
        ("prepare train.jsonl --export packs.parquet", "needs --seq-length"),
        ("prepare train.jsonl --streaming", "nothing to prepare"),
        ("prepare train.jsonl --ray-address nowhere", "HOST:PORT"),
        ("prepare train.jsonl --cache-dir train.jsonl", "Cannot write to the cache"),
    ],
)
def test_a_wrong_call_gives_a_message_and_exit_2(run, write, arguments, message):
    write([chat("a", "b")])
    result = run(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("tokenizer", ["./nothing", "train.jsonl", "."])
def test_a_wrong_tokenizer_is_reported_in_json_too(run, write, tokenizer):
    result = run("check", write([chat("a", "b")]), "--json", tokenizer=tokenizer)
    document = json.loads(result.stdout)
    assert (result.exit_code, document["ok"], set(document)) == (2, False, {"format_version", "ok", "error"})


@pytest.mark.parametrize(
    "arguments",
    [
        "check --html memory://reports/page.html",
        "prepare --seq-length 64 --export s3://bucket/packs.parquet",
        "check --html out/page.html --cache-dir memory://cache",
        "prepare --seq-length 64 --export out/packs.parquet --cache-dir memory://cache",
    ],
)
def test_a_url_is_no_output_and_leaves_nothing_behind(run, write, arguments):
    result = run(*arguments.split(), write([chat("a", "b")]))
    assert (result.exit_code, os.listdir()) == (2, ["train.jsonl"])
    assert "must be a path on this machine" in result.stderr


@pytest.mark.parametrize("command", ["inspect", "check", "prepare"])
def test_a_message_never_repeats_the_token(run, write, command):
    result = run(command, write([chat("a", "b")]), "--token", "made-up-word\n", "--encoding", "made-up-word", "--json")
    assert (result.exit_code, "***" in result.stderr, "***" in result.stdout) == (2, True, True)
    assert "made-up-word" not in result.stdout + result.stderr


def test_without_ray_the_message_names_the_extra(run, write, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = run("prepare", write([chat("no", "ray")]), "--ray")
    assert (result.exit_code, "nemo_sft[ray]" in result.stderr) == (2, True)


def test_a_tokenizers_own_code_does_not_run_unasked(run, write, tmp_path):
    folder = tmp_path / "custom"
    folder.mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    result = run("check", write([chat("a", "b")]), tokenizer=folder)
    assert (result.exit_code, (tmp_path / "ran").exists()) == (2, False)
    assert "--trust-remote-code" in result.stderr


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('Raise seq_length, or pass overflow="truncate".', "Raise --seq-length, or pass --overflow truncate."),
        ("Leave out chat=False. Pass split= one of", "Leave out --no-chat. Pass --split one of"),
        ('say, columns={"prompt": "q"}.', """say, --columns '{"prompt": "q"}'."""),
        ("as in roles={'wizard': 'user'}.", """as in --roles '{"wizard": "user"}'."""),
        ('pass chat_template_kwargs={"think": False}', """pass --chat-template-kwargs '{"think": false}'"""),
        ("data/limit=5/a.jsonl has ['seq_length'] chat_template.jinja limit=5/b", None),
    ],
)
def test_advice_is_worded_as_flags(message, expected):
    assert in_flags(message) == (expected or message)


def test_a_tekken_file_is_a_tokenizer(run, write):
    result = run("inspect", write([{"text": "Hello 世界"}]), "--json", tokenizer=TEKKEN)
    [pieces] = json.loads(result.stdout)["rows"][0]["examples"]
    assert [id_ for piece in pieces for id_ in piece["ids"]] == [1, *TiktokenTokenizer(TEKKEN).encode("Hello 世界"), 2]


@pytest.mark.parametrize(("environment", "styled"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_it_declines(write, bytes_vocabulary, environment, styled):
    ours, theirs = pty.openpty()
    command = [Path(sys.executable).with_name("nemo-sft"), "inspect", write([{"text": "hi"}]), "-t", bytes_vocabulary]
    subprocess.run(command, stdout=theirs, env={"TERM": "xterm-256color", **environment}, check=True)
    output = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert (b"train.jsonl" in output, b"\x1b" in output) == (True, styled)


def test_an_ascii_pipe_that_closes_early_gives_no_traceback(write, bytes_vocabulary):
    source = write([{"text": "世界 " * 600}])
    command = [sys.executable, "-m", "nemo_sft", "inspect", source, "--ids", "-t", bytes_vocabulary]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        start = process.stdout.read(500)
        process.stdout.close()
        assert (b"\\u754c" in start, b"\x1b" in start, process.stderr.read()) == (True, False, b"")


def test_the_picture_shows_todays_output():
    def words(svg):
        return "".join(text.text for text in ElementTree.fromstring(svg).findall(".//{*}text"))

    committed = (ROOT / "docs/images/inspect.svg").read_text("utf-8")
    assert words(committed) == words(runpy.run_path(ROOT / "docs/images/draw_inspect.py")["draw"]())
    assert "TRAINED" in words(committed)
    assert "@font-face" not in committed
