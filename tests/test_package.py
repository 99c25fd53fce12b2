"""The package as users install it: outside the checkout, from a wheel and from a git URL."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests import resources
from tests.resources import ROOT
from tests.test_docs import README, commands, snippets


def run(*command, **arguments):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **arguments)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def install(requirement, target):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", target, requirement)
    return target


def files_in(site):
    return {path.relative_to(site): path.read_bytes() for path in (site / "nemo_sft").rglob("*") if is_source(path)}


def is_source(path):
    return path.is_file() and "__pycache__" not in path.parts


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "nemo_sft", folder / "nemo_sft")
    for name in ("setup.cfg", "setup.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    return install(next(folder.glob("*.whl")), folder / "site")


def test_a_wheel_and_a_git_url_install_every_file(repository, from_wheel, tmp_path):
    from_git = install(f"git+{repository.as_uri()}", tmp_path)
    assert files_in(from_wheel) == files_in(from_git) == files_in(repository)
    assert Path("nemo_sft/py.typed") in files_in(from_git)


def test_the_readme_runs_on_the_installed_package(from_wheel, tmp_path):
    # `from_pretrained` prefers a local folder, so the README trains the real model's first layer alone.
    name = resources.HUB_TOKENIZERS["smol"]
    AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=1).save_pretrained(tmp_path / name)
    resources.tokenizer("smol").save_pretrained(tmp_path / name)
    path = f"{from_wheel / 'bin'}{os.pathsep}{os.environ['PATH']}"
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(from_wheel), "PATH": path}}
    script = "\n".join([*snippets(README), "import nemo_sft; print(nemo_sft.__file__)"])
    assert run(sys.executable, "-c", script, **outside).splitlines()[-1].startswith(str(from_wheel))
    (copy_the_sample,) = re.findall(r'^python -c "(.*)"', README.read_text("utf-8"), re.MULTILINE)
    run(sys.executable, "-c", copy_the_sample, **outside)
    train, inspect, check = commands(README)
    run(*train, "--max-steps", 1, **outside)
    assert (tmp_path / "tuned/model.safetensors").exists()
    assert "trained" in run(*inspect, **outside)
    run(*check, **outside)
    assert (tmp_path / "report.html").stat().st_size > 1000


def test_importing_loads_no_framework():
    script = "import sys; from nemo_sft import make_sft_dataset, SFTDataError; print(*sys.modules)"
    assert not {"torch", "transformers", "lightning", "datasets"} & set(run(sys.executable, "-c", script).split())
