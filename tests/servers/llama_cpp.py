"""llama.cpp's converters and its server, as `make test-serving` installs them."""

import json
import os
import runpy
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.resources import ROOT

HOME = Path(os.environ.get("LLAMA_CPP", ROOT / ".venv" / "llama.cpp"))
_STARTS_WITHIN = 120
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def convert(folder, *, base=None):
    """The GGUF file of a saved model, or of an adapter for `base`."""
    script, more = ("convert_lora_to_gguf.py", ["--base", base]) if base else ("convert_hf_to_gguf.py", [])
    target = Path(f"{folder}.gguf")
    run_script(script, folder, "--outfile", target, "--outtype", "f32", *more)
    return target


def run_script(script, *arguments):
    """In this process, which has paid for importing torch and transformers."""
    arguments = [HOME / "source" / script, *arguments]
    with patch("sys.argv", list(map(str, arguments))), patch("sys.path", [str(HOME / "source"), *sys.path]):
        runpy.run_path(sys.argv[0], run_name="__main__")


class Server:
    def __init__(self, port):
        self._address = f"http://127.0.0.1:{port}"

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._address + path, data, {"Content-Type": "application/json"})
        with _NO_PROXY.open(request, timeout=60) as response:
            return json.load(response)

    def prompt(self, request):
        text = self.ask("/apply-template", request)["prompt"]
        return self.ask("/tokenize", {"content": text, "add_special": True})["tokens"]

    def chat(self, request):
        """The prompt's ids, and the answer's choice."""
        answer = self.ask("/v1/chat/completions", request | {"max_tokens": 24, "temperature": 0})
        ids = self.prompt(request)
        assert len(ids) == answer["usage"]["prompt_tokens"]
        return ids, answer["choices"][0]


@contextmanager
def serving(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    local = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--no-webui"]
    small = ["--threads", "1", "--parallel", "1", "--ctx-size", "1024", "--no-warmup"]
    log = model.with_suffix(".log")
    with log.open("w") as output:
        command = [HOME / "bin" / "llama-server", "--model", model, "--jinja", *local, *small, *flags]
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        # Only the log shows that the port is this server's.
        deadline = time.monotonic() + _STARTS_WITHIN
        while f"listening on http://127.0.0.1:{port}" not in (said := log.read_text(errors="replace")):
            assert process.poll() is None, said[-3000:]
            assert time.monotonic() < deadline, said[-3000:]
            time.sleep(0.1)
        yield Server(port)
    finally:
        process.kill()
        process.wait()
