"""The manual's snippets run, its links lead somewhere, and it names everything public."""

import ast
import doctest
import re
import shlex

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

import nemo_sft
from nemo_sft.cli import main
from nemo_sft.core.options import TABLE
from tests import stand_ins
from tests.resources import ROOT

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
LONGEST_CELL = 160


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    return [shlex.split(line) for line in re.findall(r"^nemo-sft .*", page.read_text("utf-8"), re.MULTILINE)]


def run_snippets(page, names):
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), names)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    stand_ins.write_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture
def names(smol, models, tmp_path, monkeypatch):
    """What the manual takes for granted: these names, and the working folder's files."""
    monkeypatch.chdir(tmp_path)
    stand_ins.write_data(tmp_path)
    for owner in models.iterdir():
        (tmp_path / owner.name).symlink_to(owner)
    return {"tokenizer": smol, "model": stand_ins.smol_model()}


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p) and p != TUTORIAL], ids=lambda page: page.name)
def test_snippets_run(page, names):
    """The README's run against the installed package, in test_package.py."""
    run_snippets(page, names)


@pytest.mark.usefixtures("names")
def test_the_tutorial_leads_from_a_file_to_a_saved_model():
    run_snippets(TUTORIAL, made := {})
    inspected, checked = (CliRunner().invoke(main, command[1:]) for command in commands(TUTORIAL))
    assert (inspected.exit_code, checked.exit_code) == (0, 0)
    assert "Safe crossing!" in inspected.output
    assert made["after"] < made["before"]
    assert made["result"]["generated_text"][-1]["role"] == "assistant"

    unbroken = made["make_trainer"](epochs=2)
    unbroken.train()
    saved = AutoModelForCausalLM.from_pretrained("ferry-model")
    torch.testing.assert_close(saved.state_dict(), unbroken.model.cpu().state_dict())


@pytest.mark.parametrize("name", nemo_sft.__all__)
def test_each_public_name_has_an_example_that_runs(name, names):
    public = {each: getattr(nemo_sft, each) for each in nemo_sft.__all__}
    test = doctest.DocTestParser().get_doctest(public[name].__doc__ or "", public | names, name, None, 0)
    assert name in "".join(example.source for example in test.examples)
    failures = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=failures.append)
    assert not failures, "".join(failures)


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"](docs/{page.name})" not in README.read_text("utf-8")] == []


def test_pages_that_the_code_names_exist():
    files = [path for folder in ("nemo_sft", "benchmarks", "recipes") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_no_table_cell_holds_a_paragraph(page):
    shown = re.sub(r"\]\([^)]*\)|[\[`]", "", page.read_text("utf-8"))
    cells = [cell.strip() for row in re.findall(r"^\|.*", shown, re.MULTILINE) for cell in row.split("|")]
    assert [cell for cell in cells if len(cell) > LONGEST_CELL] == []


def test_the_api_page_names_every_export_and_option():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in [*nemo_sft.__all__, *TABLE] if f"`{name}`" not in page] == []


def test_type_checkers_see_every_export():
    module = ast.parse((ROOT / "nemo_sft/__init__.py").read_text())
    imports = next(node for node in module.body if isinstance(node, ast.If)).body
    declared = {node.names[0].name: node.module for node in imports}
    assert declared == {name: getattr(nemo_sft, name).__module__ for name in nemo_sft.__all__}
