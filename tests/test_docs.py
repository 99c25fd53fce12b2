"""The manual's snippets run, its links lead somewhere, and it names everything public."""

import ast
import doctest
import re
import runpy
import shlex

import pytest
from click.testing import CliRunner

import nemo_sft
from nemo_sft.cli import main
from tests import stand_ins
from tests.resources import ROOT

README, GUIDES = ROOT / "README.md", ROOT / "docs/guides"
PAGES = sorted((ROOT / "docs").rglob("*.md"))
LONGEST_CELL = 160


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands_in(text):
    lines = re.findall(r"^nemo-sft .*", text.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def commands(page):
    return commands_in(page.read_text("utf-8"))


def follow(page, names):
    """Do in order what a reader would, and return what the commands print."""
    printed = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "sh":
            for command in commands_in(block):
                result = CliRunner().invoke(main, command[1:], catch_exceptions=False)
                assert result.exit_code == 0, result.output
                printed.append(result.output)
    return "".join(printed)


def label(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    stand_ins.write_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture
def names(smol, models, tmp_path, monkeypatch):
    """What the manual takes for granted: these names, and the working folder's files."""
    monkeypatch.chdir(tmp_path)
    # The manual prunes the cache, which other tests share.
    monkeypatch.setenv("NEMO_SFT_CACHE", str(tmp_path / "cache"))
    stand_ins.write_data(tmp_path)
    for owner in models.iterdir():
        (tmp_path / owner.name).symlink_to(owner)
    return {"tokenizer": smol, "model": stand_ins.smol_model()}


# The README runs against the installed package, in test_package.py. The guide to chats runs in cli/test_guide.py,
# that to several GPUs needs several processes, and the other two run below.
_APART = [GUIDES / name for name in ("chats.md", "parallel.md", "reasoning.md", "images.md")]


@pytest.mark.parametrize("page", [p for p in PAGES if (snippets(p) or commands(p)) and p not in _APART], ids=label)
def test_examples_run(page, names):
    """A guide is a whole example, and takes no name for granted."""
    follow(page, {} if page.parent == GUIDES else names)


@pytest.mark.usefixtures("names")
def test_the_guide_to_reasoning_trains_every_thought_once():
    stand_ins.write_qwen()
    follow(GUIDES / "reasoning.md", made := {})
    tokenizer = made["trainer"].processing_class
    rows = nemo_sft.make_sft_dataset("traces.jsonl", tokenizer, limit=1)
    trained = tokenizer.decode([target for labels in rows["labels"] for target in labels if target != -100])
    assert len(rows) == 2
    assert re.findall(r"<think>\s*(.*?)\s*</think>", trained) == [
        "I need the table.",
        "The table has it.",
        "Noon is 12:00.",
    ]


@pytest.mark.usefixtures("names")
def test_the_guide_to_images_leads_to_a_folder_that_answers(capsys):
    stand_ins.write_smolvlm()
    assert "red.png" in follow(GUIDES / "images.md", {})
    assert "'role': 'assistant'" in capsys.readouterr().out


@pytest.mark.parametrize("name", nemo_sft.__all__)
def test_each_public_name_has_an_example_that_runs(name, names):
    public = {each: getattr(nemo_sft, each) for each in nemo_sft.__all__}
    test = doctest.DocTestParser().get_doctest(public[name].__doc__ or "", public | names, name, None, 0)
    assert name in "".join(example.source for example in test.examples)
    failures = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=failures.append)
    assert not failures, "".join(failures)


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=label)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [label(page) for page in PAGES if f"]({label(page)})" not in README.read_text("utf-8")] == []


def test_pages_that_the_code_names_exist():
    files = [path for folder in ("nemo_sft", "benchmarks", "recipes") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in files for name in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", [README, *PAGES], ids=label)
def test_no_table_cell_holds_a_paragraph(page):
    shown = re.sub(r"\]\([^)]*\)|[\[`]", "", page.read_text("utf-8"))
    cells = [cell.strip() for row in re.findall(r"^\|.*", shown, re.MULTILINE) for cell in row.split("|")]
    assert [cell for cell in cells if len(cell) > LONGEST_CELL] == []


def test_the_api_page_names_every_export():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in nemo_sft.__all__ if f"`{name}`" not in page] == []


def test_the_options_page_is_that_of_the_table():
    script = runpy.run_path(ROOT / "docs/write_options.py")
    assert script["PAGE"].read_text("utf-8") == script["text"](), "Run python docs/write_options.py"


def test_type_checkers_see_every_export():
    module = ast.parse((ROOT / "nemo_sft/__init__.py").read_text())
    imports = next(node for node in module.body if isinstance(node, ast.If)).body
    declared = {node.names[0].name: node.module for node in imports}
    assert declared == {name: getattr(nemo_sft, name).__module__ for name in nemo_sft.__all__}
