"""`origins(step)` names exactly the rows whose tokens that step's batches held."""

import json

import numpy as np
import pytest
from datasets import concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from torch.utils.data import Subset
from transformers import TrainerCallback

from nemo_sft import Mixture, SFTDataError, make_sft_dataset
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from tests.released import record
from tests.training import runs, toy

SIZES = [11, 1, 18]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder, and the origin of each numbered example. Blank lines and dropped rows set the three numbers apart."""
    folder, origins, rows = tmp_path_factory.mktemp("rows"), [], iter(toy.rows(sum(SIZES)))
    for part, size in enumerate(SIZES):
        path, lines = folder / f"{part}.jsonl", ["", json.dumps({"input_ids": [5, 6], "labels": [-100, -100]})]
        for row in range(1, size + 1):
            lines += [json.dumps(next(rows)), ""]
            origins.append((str(path), row, len(lines) - 1))
        path.write_text("\n".join(lines))
    return {"source": str(folder), "on_unsupervised": "drop"}, origins


def assert_names(found, steps, origins):
    assert [sorted(found(step)) for step in range(len(steps))] == [sorted(origins[n] for n in step) for step in steps]


def assert_own_loop(data, origins):
    loader, steps = data.train_dataloader(), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        steps += map(toy.numbers, loader)
    assert_names(data.origins, steps, origins)


@pytest.mark.parametrize("packing", [True, "first_fit", False])
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.filterwarnings("ignore:.*dropped")
def test_lightning_with_changing_accumulation_and_short_epochs(files, packing, streaming):
    split, origins = files
    data = toy.data(split, packing=packing, streaming=streaming, buffer_size=4)
    growing = GradientAccumulationScheduler({0: 1, 1: 3})
    reloading = {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 7}
    steps = runs.fit(runs.sgd_module(), data, growing, max_epochs=3, **reloading).steps
    list(data.train_dataloader())
    assert_names(data.origins, steps, origins)


def test_lightning_in_a_callback_after_a_resume_and_from_a_checkpoint(files, tmp_path):
    split, origins = files
    asked = []

    def ask(trainer, module, optimizer):
        asked.append(trainer.datamodule.origins(trainer.global_step))

    save = LambdaCallback(on_train_end=lambda trainer, module: trainer.save_checkpoint(tmp_path / "last.ckpt"))
    asking = LambdaCallback(on_before_optimizer_step=ask)
    steps = runs.fit(runs.sgd_module(), toy.data(split), save, asking, max_steps=8, accumulate_grad_batches=2).steps
    resumed = toy.data(split, batch_size=2)
    steps += runs.fit(runs.sgd_module(), resumed, asking, max_steps=20, ckpt_path=tmp_path / "last.ckpt").steps
    assert_names(asked.__getitem__, steps, origins)
    assert_names(resumed.origins, steps, origins)
    later = toy.data(split)
    assert_names(lambda step: later.origins(step, checkpoint=tmp_path / "last.ckpt"), steps, origins)
    with pytest.raises(SFTDataError, match="seed was 0"):
        toy.data(split, seed=1).origins(0, checkpoint=tmp_path / "last.ckpt")
    with pytest.warns(UserWarning, match="has not trained"):
        later.origins(0)


def test_trainer_with_an_epoch_stopped_early(files, tmp_path):
    class StopOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    split, origins = files
    arguments = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 5}
    trainer = runs.packed_trainer(tmp_path, split, arguments=arguments, callbacks=[StopOnce()])
    foreseen = [trainer.origins(step) for step in range(2)]
    trainer.train()
    assert_names(trainer.origins, trainer.steps, origins)
    assert_names(foreseen.__getitem__, trainer.steps[:2], origins)
    later = runs.packed_trainer(tmp_path, split)
    assert_names(lambda step: later.origins(step, checkpoint=tmp_path / "checkpoint-5"), trainer.steps, origins)


def test_a_checkpoint_of_format_1_tells_its_steps():
    folder = record.Path(record.__file__).parent / "0.1.0"
    steps = json.loads((folder / "promises.json").read_text())["lightning"]["steps"]
    data = toy.data(record.EXAMPLES)
    origins = [("list", row, None) for row in range(len(record.EXAMPLES))]
    assert_names(lambda step: data.origins(step, checkpoint=folder / "lightning.ckpt"), steps, origins)


@pytest.mark.parametrize(
    "derive",
    [
        lambda rows: rows.select(range(7, 25)).select(range(2, 15)),
        lambda rows: rows.shuffle(seed=1).train_test_split(0.3, seed=2)["test"],
        lambda rows: rows.filter(lambda row: len(row["input_ids"]) % 2).with_format("torch"),
        lambda rows: concatenate_datasets([rows.select(range(20, 30)), rows.select([3, 1])]),
        lambda rows: rows.remove_columns("___PAD_TOKEN_IDS___").add_column("note", range(len(rows))),
        lambda rows: rows.select_columns(["input_ids", "labels"]),
        lambda rows: Subset(rows, [29, 4, 11]),
        lambda rows: {"source": rows.select([20, 9, 3, 12]), "overflow": "cut", "split": "train[1:]"},
    ],
)
def test_subsets_of_a_prepared_dataset(files, derive):
    split, origins = files
    assert_own_loop(toy.data(derive(make_sft_dataset(tokenizer=toy.tokenizer(), **split))), origins)


def test_a_mixture_names_its_sources_that_have_no_file(files):
    split, origins = files
    mapped = make_sft_dataset(toy.rows(4, first=35), toy.tokenizer()).map(lambda row: {"note": 1})
    sources = {"files": split, "extra": toy.rows(5, first=30), "mapped": mapped}
    origins = origins + [("extra", row, None) for row in range(5)] + [("mapped", row, None) for row in range(4)]
    assert_own_loop(toy.data(Mixture(sources, [1, 2, 1], size=24)), origins)


@pytest.fixture(scope="module")
def plans(files):
    variants = [{}, {"packing": False}, {"streaming": True, "buffer_size": 3}]
    return [toy.data(files[0], **variant).train_dataloader().plan for variant in variants]


@settings(max_examples=25)
@given(st.integers(0, 2), st.permutations([1, 2, 3]), st.lists(st.integers(0, 14), min_size=3, max_size=3))
@pytest.mark.filterwarnings("ignore:.*dropped")
def test_any_run_of_world_sizes(files, plans, plan, world_sizes, step_counts):
    def batches(loader):
        while True:
            yield from loader
            loader.set_epoch(loader.epoch + 1)

    steps, state = [], None
    for world_size, count in zip(world_sizes, step_counts, strict=True):
        loaders = [BatchLoader(plans[plan], Geometry(rank, world_size)) for rank in range(world_size)]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(state))
        foreseen = [loaders[0].origins(len(steps) + ahead) for ahead in range(count)]
        ranks = list(map(batches, loaders))
        new = [toy.flat(toy.numbers(next(rank)) for rank in ranks) for _ in range(count)]
        assert_names(foreseen.__getitem__, new, files[1])
        steps, state = steps + new, json.dumps(loaders[0].state_dict())
    assert_names(loaders[-1].origins, steps, files[1])
    assert len(json.loads(state)["history"]) <= loaders[0].epoch + 3


@pytest.mark.parametrize("step", [-1, 1.5, np.float32(2)])
def test_a_step_is_a_whole_number(plans, step):
    with pytest.raises(SFTDataError, match="step must be"):
        BatchLoader(plans[0]).origins(step)
