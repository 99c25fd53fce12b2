import json

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from nemo_sft import Mixture, SFTDataError, SFTModule
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from tests.training import runs, toy

DATASET = toy.dataset(12)


class SaveEverywhere(Callback):
    """A checkpoint from every hook that people save in, with the number of steps done by then."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, hook):
        path = self.folder / f"{len(self.saved)}-{hook}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, trainer.global_step))

    def on_train_epoch_start(self, trainer, module):
        self.save(trainer, "epoch-start")

    def on_train_batch_end(self, trainer, module, *_):
        self.save(trainer, "batch-end")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.save(trainer, "validation-end")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "epoch-end")


@pytest.mark.parametrize("fault", ["moved", "missing"])
def test_counters_that_lightning_does_not_take_up_stop_the_resume(tmp_path, fault):
    class Interfere(Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"].update(ready=0, completed=0)

    module = runs.sgd_module()
    runs.fit(module, toy.data(DATASET), max_steps=2)
    module.trainer.save_checkpoint(path := tmp_path / "saved.ckpt")
    if fault == "missing":
        saved = torch.load(path)
        del saved["loops"]["fit_loop"]["epoch_progress"]
        torch.save(saved, path)
    with pytest.raises(RuntimeError, match="would not be exact with lightning"):
        runs.fit(runs.sgd_module(), toy.data(DATASET), Interfere(), max_steps=4, ckpt_path=path)


def with_dropout():
    torch.manual_seed(0)
    return SFTModule(toy.model(attention_dropout=0.2), 0.01, schedule="cosine", warmup_steps=2)


@pytest.mark.parametrize(
    ("stream", "validate", "arguments"),
    [
        (False, True, {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 3}),
        (False, True, {"max_steps": 5, "accumulate_grad_batches": 2}),
        (False, False, {"max_steps": 7}),
        (False, False, {"max_epochs": 3, "limit_train_batches": 2}),
        (True, True, {"max_steps": 6, "accumulate_grad_batches": 2}),
        (True, False, {"max_epochs": 2, "max_steps": 100}),
    ],
)
def test_every_checkpoint_resumes_to_the_same_weights(tmp_path, stream, validate, arguments):
    def data():
        val = toy.dataset(2) if validate else None
        if stream:
            return toy.data(toy.write_files(tmp_path / "data", DATASET, [5, 4, 3]), val, streaming=True, buffer_size=4)
        return toy.data(DATASET, val)

    saver, whole = SaveEverywhere(tmp_path), with_dropout()
    expected = runs.fit(whole, data(), saver, **arguments)
    assert len(set(expected.epochs)) > 1
    for path, done in saver.saved:
        resumed = with_dropout()
        record = runs.fit(resumed, data(), ckpt_path=path, **arguments)
        assert record.steps == expected.steps[done:], path.name
        assert record.epochs == expected.epochs[len(expected.epochs) - len(record.epochs) :], path.name
        assert torch.equal(toy.weights(resumed), toy.weights(whole)), path.name


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_stopped_by_max_steps_again_and_again_loses_nothing(tmp_path, workers):
    expected = runs.fit(runs.sgd_module(), toy.data(DATASET), max_epochs=3)
    batches, path = [], None
    for limit in ({"max_steps": 2}, {"max_steps": 5}, {"max_steps": 8}, {"max_epochs": 3}):
        saver, data = ModelCheckpoint(tmp_path / str(len(batches))), toy.data(DATASET, num_workers=workers)
        batches += runs.fit(runs.sgd_module(), data, saver, ckpt_path=path, **limit).batches
        path = saver.best_model_path
    assert batches == expected.batches


def test_evaluating_a_checkpoint_does_not_need_its_data(tmp_path):
    saver, module = ModelCheckpoint(tmp_path), runs.sgd_module()
    runs.fit(module, toy.data(DATASET), saver, max_epochs=1)
    other = toy.data(None, toy.dataset(5, seed=1), seq_length=64)
    (result,) = runs.lightning().validate(runs.sgd_module(), other, ckpt_path=saver.best_model_path, verbose=False)
    assert result["val_loss"] == pytest.approx(toy.token_mean(module.model, toy.rows(5, seed=1)).item(), rel=1e-5)


def state_after(data, batches, epoch=0):
    loader = data.train_dataloader()
    loader.set_epoch(epoch)
    taken = [toy.numbers(batch) for _, batch in zip(range(batches), loader, strict=False)]
    return taken, json.loads(json.dumps(data.state_dict()))


def test_two_samples_into_the_second_epoch_leave_two_and_then_a_whole_epoch():
    def data():
        return toy.data(toy.dataset(4), packing=False, num_workers=2)

    (second, _), (third, _) = state_after(data(), 4, epoch=1), state_after(data(), 4, epoch=2)
    resumed = data()
    resumed.load_state_dict(state_after(data(), 2, epoch=1)[1])
    loader = resumed.train_dataloader()
    assert list(map(toy.numbers, loader)) == second[2:]
    loader.set_epoch(2)
    assert list(map(toy.numbers, loader)) == third != second


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"seq_length": 48}, "seq_length was 32 and is now 48"),
        ({"packing": False}, "packing was True and is now False"),
        ({"shuffle": False}, "shuffle was True"),
        ({"batch_size": 2}, "batch_size was 1 and is now 2"),
        ({"train": toy.dataset(13)}, r"number of examples was \[12\] and is now \[13\]"),
        ({"train": DATASET.select(range(11, -1, -1))}, "data fingerprint was"),
        ({"train": Mixture([DATASET], size=20)}, "mixture shares"),
        ({"train": toy.rows(12), "streaming": True}, "streaming was None and is now True"),
    ],
)
def test_changed_data_or_settings_are_named(changes, message):
    _, state = state_after(toy.data(DATASET), 2)
    with pytest.raises(SFTDataError, match=message):
        toy.data(**{"train": DATASET} | changes).load_state_dict(state)


def test_a_changed_setting_stops_a_lightning_resume(tmp_path):
    saver = ModelCheckpoint(tmp_path)
    runs.fit(runs.sgd_module(), toy.data(DATASET), saver, max_epochs=1)
    with pytest.raises(SFTDataError, match="seed was 0 and is now 5"):
        runs.fit(runs.sgd_module(), toy.data(DATASET, seed=5), ckpt_path=saver.best_model_path, max_epochs=2)


def test_the_state_does_not_depend_on_paths_or_the_cache(tmp_path):
    here, there = (toy.write_files(tmp_path / name, DATASET, [7, 5]) for name in ("here", "there"))
    (whole, _), (_, state) = state_after(toy.data(here), 99), state_after(toy.data(here), 2)
    moved = toy.data(there, cache_dir=tmp_path / "cache")
    moved.load_state_dict(state)
    assert list(map(toy.numbers, moved.train_dataloader())) == whole[2:]


# Never change these: if a release orders examples differently, it must still resume, or refuse, these states.
VERSION_1 = {
    "version": 1,
    "position": {"epoch": 1, "rows": 4, "group": 1, "chunk": 0, "rows_before_chunk": 0},
    "settings": {
        "seq_length": 32,
        "packing": True,
        "shuffle": True,
        "seed": 0,
        "layout": "hf",
        "pad_to_multiple_of": None,
        "data fingerprint": ["d339e73b7caa70050c529ffca449cdf8"],
        "number of examples": [24],
        "mixture shares, in examples an epoch": None,
        "order": "7dd8cdf23bcdaa54",
    },
    "step": {"world_size": 1, "batch_size": 1, "accumulation": 1},
}
VERSION_2 = VERSION_1 | {
    "version": 2,
    "position": VERSION_1["position"] | {"buffer": 0},
    "settings": VERSION_1["settings"] | {"data fingerprint": ["952a41b8c8553f74ed92d32234fd00ae"]},
    "history": [[0, 0, 1, 1, 0, 9, 1], [9, 1, 1, 1, 0, 4, 0]],
}
VERSION_1_REST = [[7, 11], [2, 16], [13, 15, 17], [19, 8, 5], [14, 4]]


@pytest.mark.parametrize("state", [VERSION_1, VERSION_2])
def test_a_state_of_each_version_resumes(state):
    lengths = [3 + number * 7 % 17 for number in range(24)]
    rows = [{"input_ids": [100 + number] + [5] * length} for number, length in enumerate(lengths)]
    data = toy.data(Dataset.from_list([row | {"labels": row["input_ids"]} for row in rows]))
    data.load_state_dict(state)
    assert [origin.row for origin in data.origins(13)] == VERSION_1_REST[0]
    assert list(map(toy.numbers, data.train_dataloader())) == VERSION_1_REST
    with pytest.raises(SFTDataError, match="format version 99"):
        data.load_state_dict(VERSION_1 | {"version": 99})
    with pytest.raises(SFTDataError, match="another order"):
        data.load_state_dict(VERSION_1 | {"settings": VERSION_1["settings"] | {"order": "0"}})


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    files = toy.write_files(tmp_path_factory.mktemp("stream"), toy.rows(70), [20, 1, 2, 30, 17])
    splits = [{"train": toy.dataset(70)}, {"train": files, "streaming": True, "buffer_size": 3}]
    return [
        toy.data(**split, batch_size=2, packing=packing).train_dataloader().plan
        for split in splits
        for packing in (True, "first_fit", False)
    ]


@settings(max_examples=40)
@given(st.integers(0, 5), st.permutations([1, 2, 3, 4]), st.lists(st.integers(0, 3), min_size=3, max_size=3))
def test_any_run_of_world_sizes_trains_each_example_once(plans, plan, world_sizes, step_counts):
    trained, state = [], None
    for world_size, steps in zip(world_sizes, [*step_counts, 99], strict=True):
        loaders = [BatchLoader(plans[plan], Geometry(rank, world_size, 2)) for rank in range(world_size)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            loader.set_epoch(1)
        batches = [[batch for _, batch in zip(range(2 * steps), loader, strict=False)] for loader in loaders]
        assert len(set(map(len, batches))) == 1
        trained += toy.flat(map(toy.numbers, toy.flat(batches)))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert sorted(trained) == list(range(70))
