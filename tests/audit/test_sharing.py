"""What a check says of shared prefixes is what training then does."""

import json

import pytest

from nemo_sft import SFTDataModule, check_dataset
from nemo_sft.audit import packing
from nemo_sft.samples import CHAT, SQUAD
from tests import resources
from tests.training import toy
from tests.training.architectures import build


def test_the_figures_are_those_of_the_loader(run, smol):
    found = json.loads(run("check", SQUAD, "--seq-length", 512, "--json").stdout)["sharing"]
    plain, trees = (
        list(SFTDataModule(str(SQUAD), tokenizer=smol, seq_length=512, share_prefixes=share).train_dataloader())
        for share in (False, True)
    )
    assert (found["plain_packs"], found["packs"]) == (len(plain), len(trees))
    assert found["cells"] == sum(batch["tree_ids"].numel() for batch in trees)
    said = " ".join(run("check", SQUAD, "--seq-length", 512).stdout.split())
    assert f"compute {found['plain_cells'] / found['cells']:.2f} times fewer tokens: {found['cells']:,} instead" in said


def test_xquad_takes_far_fewer_cells(smol):
    found = check_dataset(resources.shared("data/xquad.en.json"), smol, 2048).sharing
    assert found.ratio > 3.6
    assert found.plain_packs > 3.3 * found.packs


@pytest.mark.parametrize(("name", "can"), [("llama", True), ("doge", False)])
def test_a_model_that_cannot_share_is_named_and_keeps_its_attention(name, can):
    model = build(name)
    before = model.config._attn_implementation
    said = " ".join(repr(check_dataset(toy.related_rows(20), toy.tokenizer(), model=model)).split())
    assert "times fewer tokens" in said
    assert ("cannot share prefixes" not in said) == can
    assert model.config._attn_implementation == before


def test_little_to_share():
    assert "would save little" in repr(check_dataset(toy.rows(20, longest=90), toy.tokenizer()))


@pytest.mark.parametrize("limit", [1, 200])
def test_only_the_first_of_very_many_examples_are_measured(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(packing, "_MOST_TOKENS_SPOOLED", limit)
    rows = toy.related_rows(40)
    report = check_dataset(toy.write_files(tmp_path, rows, [5, 15, 20]), toy.tokenizer(), 64)
    first = 5 if limit == 1 else 20
    assert report.sharing == check_dataset(rows[:first], toy.tokenizer(), 64).sharing
    assert f"the first {first} examples" in " ".join(repr(report).split())


def test_a_check_needs_no_temporary_folder(tmp_path, monkeypatch, smol):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    report = check_dataset(CHAT, smol, fast=False)
    assert report.ok
    assert report.sharing is None
