"""The manual's snippets run, its links lead somewhere, and it names everything public."""

import ast
import re
import shutil
from dataclasses import fields

import pytest

import nemo_sft
from nemo_sft import samples
from nemo_sft.core.options import Options
from tests.models import tiny_model
from tests.resources import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page, smol, tmp_path, monkeypatch):
    """The README's run against the installed package, in test_package.py."""
    monkeypatch.chdir(tmp_path)
    rows = samples.CHAT.read_text("utf-8").splitlines()
    (tmp_path / "train.jsonl").write_text("\n".join(rows[:12]), "utf-8")
    (tmp_path / "val.jsonl").write_text("\n".join(rows[12:16]), "utf-8")
    shutil.copy(samples.SQUAD, "squad.json")
    names = {"tokenizer": smol, "model": tiny_model(vocab_size=len(smol))}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), names)


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_api_page_names_every_export_and_option():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in [*nemo_sft.__all__, *(f.name for f in fields(Options))] if f"`{name}`" not in page] == []


def test_type_checkers_see_every_export():
    module = ast.parse((ROOT / "nemo_sft/__init__.py").read_text())
    imports = next(node for node in module.body if isinstance(node, ast.If)).body
    declared = {node.names[0].name: node.module for node in imports}
    assert declared == {name: getattr(nemo_sft, name).__module__ for name in nemo_sft.__all__}
