import base64
import json

import pytest
from click.testing import CliRunner

from tests import resources
from tests.command import main


@pytest.fixture(scope="session")
def smol_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    resources.tokenizer("smol").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes rows, or raw lines, to a file in the working folder."""
    monkeypatch.chdir(tmp_path)

    def write(rows, name="train.jsonl"):
        (tmp_path / name).write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows))
        return name

    return write


@pytest.fixture
def run(smol_folder):
    """Runs a command in this process. An exception that would reach the user as a traceback fails the test."""

    def run(command, *arguments, tokenizer=smol_folder, env=None):
        env = {"COLUMNS": "120", "FORCE_COLOR": None, "NO_COLOR": None, **(env or {})}
        arguments = [command, *map(str, arguments), "--tokenizer", str(tokenizer)]
        runner = CliRunner()
        runner.mix_stderr = False  # click 8.1 would join the two streams.
        return runner.invoke(main, arguments, env=env, catch_exceptions=False)

    return run


@pytest.fixture
def bytes_vocabulary(tmp_path):
    """Lets a real process start without transformers."""
    path = tmp_path / "bytes.json"
    tokens = (base64.b64encode(bytes([byte])).decode() for byte in range(256))
    path.write_text(json.dumps([{"rank": i, "token_bytes": t, "token_str": None} for i, t in enumerate(tokens)]))
    return path
