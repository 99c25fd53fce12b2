"""A loss for each evaluated source. Two ranks are covered in test_distributed.py."""

from functools import cache

import pytest
import torch
from datasets import DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI

from nemo_sft import Mixture, SFTDataModule, SFTModule, token_mean_loss
from nemo_sft.core.errors import OptionError
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from tests.training import runs, toy

SOURCES = {"many": toy.rows(17), "one": toy.rows(1, 1, first=17), "chat": toy.rows(6, 2, first=18)}


def expected(network, overall="val_loss", each="val_loss/{}", sources=SOURCES):
    named = {overall: toy.flat(sources.values())} | {each.format(name): rows for name, rows in sources.items()}
    return pytest.approx({key: toy.token_mean(network, rows).item() for key, rows in named.items()}, rel=1e-5)


def losses(metrics):
    return {key: float(value) for key, value in metrics.items() if "loss" in key and key != "train_loss"}


@pytest.mark.parametrize("options", [{}, {"packing": False, "batch_size": 4}, {"streaming": True, "buffer_size": 4}])
@pytest.mark.parametrize("kind", [dict, lambda sources: Mixture(sources, [1, 9, 2])], ids=["dict", "mixture"])
def test_each_source_has_the_loss_that_it_has_alone(kind, options):
    module, data = runs.sgd_module(), toy.data(None, kind(SOURCES), kind(SOURCES), **options)
    assert losses(*runs.lightning().validate(module, data, verbose=False)) == expected(module.model)
    (tested,) = runs.lightning().test(module, data, verbose=False)
    assert losses(tested) == expected(module.model, "test_loss", "test_loss/{}")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_short_pass_reaches_every_source(streaming):
    module, data = runs.sgd_module(), toy.data(None, SOURCES, streaming=streaming)
    firsts = [toy.numbers(batch) for batch in data.val_dataloader()][:3]
    rows = toy.flat(SOURCES.values())
    seen = {name: [rows[number] for number in numbers] for name, numbers in zip(SOURCES, firsts, strict=True)}
    results = runs.lightning(limit_val_batches=3).validate(module, data, verbose=False)
    assert losses(*results) == expected(module.model, sources=seen)


class OwnModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = toy.model().train()

    def training_step(self, batch, batch_idx):
        return token_mean_loss(self, self.model, batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_monitors_follow_the_whole_or_one_source_in_a_module_of_ones_own(tmp_path):
    module, best = OwnModule(), ModelCheckpoint(tmp_path, monitor="val_loss/chat")
    runs.fit(module, toy.data(SOURCES["chat"], SOURCES), best, EarlyStopping("val_loss"), max_epochs=2)
    assert losses(module.trainer.callback_metrics) == expected(module.model)
    assert best.best_model_score == module.trainer.callback_metrics["val_loss/chat"]


@cache
def plan_of(sizes, batch_size, packing):
    sources = {str(index): toy.dataset(size, first=20 * index) for index, size in enumerate(sizes)}
    return toy.data(None, sources, batch_size=batch_size, packing=packing).val_dataloader().plan


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=3), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_all_ranks_are_in_the_same_source_and_take_each_example_once(sizes, ranks, batch_size, packing):
    plan = plan_of(tuple(sizes), batch_size, packing)
    loaders, seen = [BatchLoader(plan, Geometry(rank, ranks), evaluation=True) for rank in range(ranks)], []
    for loader in loaders:
        batches = [toy.numbers(batch) for batch in loader]
        assert (len(batches), loader.sources_given) == (len(loader), loaders[0].sources_given)
        assert all(str(n // 20) == name for name, ns in zip(loader.sources_given, batches, strict=True) for n in ns)
        seen += toy.flat(batches)
    assert sorted(seen) == [20 * index + number for index, size in enumerate(sizes) for number in range(size)]


def test_the_other_meanings_of_a_dict_are_kept():
    module, splits = runs.sgd_module(), DatasetDict(train=toy.dataset(2), validation=toy.dataset(4, first=2))
    for val, rows in [(splits, splits["train"]), ({"source": splits, "split": "validation"}, splits["validation"])]:
        (result,) = runs.lightning().validate(module, toy.data(None, val), verbose=False)
        assert losses(result) == pytest.approx({"val_loss": toy.token_mean(module.model, rows).item()}, rel=1e-5)


@pytest.mark.parametrize(
    ("val", "message"),
    [
        ({}, "empty mapping"),
        ({"input_ids": [[3, 4]], "labels": [[3, 4]]}, "'input_ids' holds.*from_dict"),
        ({"path": "val.jsonl", "split": "validation"}, "'split' holds.*'source'"),
        ({"chat": {"path": "val.jsonl"}}, "'chat' holds"),
        ({"chat": None}, "'chat' holds None"),
    ],
)
def test_a_dict_that_names_no_sources_is_refused(val, message):
    with pytest.raises(OptionError, match=message):
        toy.data(None, val)


def test_named_training_sources_are_pointed_to_mixture():
    with pytest.raises(OptionError, match=r"train split.*Mixture"):
        toy.data(SOURCES).setup("fit")


def test_named_sources_come_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    toy.model().save_pretrained(tmp_path / "model")
    toy.tokenizer().save_pretrained(tmp_path / "model")
    toy.write_files(tmp_path, toy.flat(SOURCES.values()), [17, 1, 6])
    (tmp_path / "run.yaml").write_text(f"""
trainer: {{logger: false, enable_progress_bar: false, accelerator: cpu}}
model: {{model: {tmp_path}/model}}
data:
  tokenizer: {tmp_path}/model
  seq_length: 32
  train: {tmp_path}/00.jsonl
  val:
    many: {tmp_path}/00.jsonl
    one: [{tmp_path}/01.jsonl]
    chat: {{source: {tmp_path}/02.jsonl, limit: 6}}
""")
    cli = LightningCLI(
        SFTModule, SFTDataModule, args=["validate", "-c", f"{tmp_path}/run.yaml"], save_config_callback=None
    )
    assert losses(cli.trainer.callback_metrics) == expected(toy.model())


@pytest.mark.parametrize("options", [{}, {"compute_metrics": lambda result: {}}], ids=["packed", "predictions"])
def test_packedtrainer_gives_a_loss_for_each_source(tmp_path, options):
    trainer = runs.packed_trainer(tmp_path, None, eval_dataset=Mixture(SOURCES), **options)
    assert losses(trainer.evaluate()) == expected(trainer.model, "eval_loss", "eval_{}_loss")
    # As in Trainer, a dict's entries are evaluated one by one, with no loss over them all.
    alone = {key: value for key, value in losses(trainer.evaluate()).items() if key != "eval_loss"}
    named = SOURCES | {"one": {"source": SOURCES["one"], "limit": 1}}
    assert losses(trainer.evaluate(named)) == pytest.approx(alone, rel=1e-5)
    assert losses(runs.packed_trainer(tmp_path, None, eval_dataset=named, **options).evaluate()) == pytest.approx(alone)
