"""`share_prefixes=True` from rows to weights, against the same examples trained one by one."""

import json

import pytest
import torch
from datasets import Dataset
from lightning.pytorch.callbacks import ModelCheckpoint

from nemo_sft import Mixture, SFTDataError, make_sft_dataset
from nemo_sft.core.errors import OptionError
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.position import Position
from nemo_sft.packing.schedule import Geometry
from tests.batching.trees import examples_in
from tests.training import runs, toy

ROWS = toy.related_rows(40)


def shared(train, val=None, **arguments):
    return toy.data(train, val, **{"share_prefixes": True} | arguments)


def source(kind, folder):
    """With the module's arguments for it."""
    if kind == "mixture":
        return Mixture([ROWS[:34], ROWS[34:]], [1, 1], size=30), {}
    files = toy.write_files(folder / "files", ROWS, [17, 1, 22])
    return files, {"streaming": True, "buffer_size": 12} if kind == "stream" else {}


def epoch_of(loader, epoch=0):
    loader.set_epoch(epoch)
    return [sorted(toy.numbers(batch)) for batch in loader]


def cells_of(data):
    return sum(batch["tree_ids"].numel() for batch in data.train_dataloader())


@pytest.mark.parametrize("kind", ["files", "stream", "mixture"])
def test_lightning_trains_and_validates_as_if_one_by_one(tmp_path, kind):
    train, arguments = source(kind, tmp_path)
    module, data = runs.sgd_module(), shared(train, {"a": ROWS[:9], "b": ROWS[9:12]}, batch_size=2, **arguments)
    record = runs.fit(module, data, max_epochs=2, accumulate_grad_batches=2)

    reference = toy.model()
    weights, losses = toy.descend(reference, ROWS, record.steps, runs.LR)
    toy.assert_same_weights(toy.weights(module), weights)
    logged = [metrics for step, metrics in record.metrics.items() if step]
    assert [metrics["train_loss"] for metrics in logged] == pytest.approx(losses, rel=1e-4)
    assert max(metrics["sharing"] for metrics in logged) > 1.3
    for name, rows in {"val_loss": ROWS[:12], "val_loss/b": ROWS[9:12]}.items():
        expected = toy.token_mean(reference, rows).item()
        assert module.trainer.callback_metrics[name].item() == pytest.approx(expected, rel=1e-5)
    if kind != "mixture":
        assert sorted(toy.flat(record.steps)) == sorted([*range(40)] * 2)
    firsts = {"00.jsonl": 0, "01.jsonl": 17, "02.jsonl": 18, "source 0": 0, "source 1": 34}
    for step, numbers in enumerate(record.steps):
        origins = data.origins(step)
        assert sorted(firsts[each.source.split("/")[-1]] + each.row for each in origins) == sorted(numbers)


@pytest.mark.parametrize("kind", ["files", "stream"])
def test_packed_trainer_trains_evaluates_and_resumes(tmp_path, kind):
    train, options = source(kind, tmp_path)
    arguments = {"max_steps": 8, "gradient_accumulation_steps": 3, "save_strategy": "steps", "save_steps": 3}

    def trainer(**changes):
        settings = {"eval_dataset": ROWS[:12], "share_prefixes": True} | options | changes
        return runs.packed_trainer(tmp_path / "run", train, arguments=arguments, **settings)

    whole, reference = trainer(), toy.model()
    whole.train()
    toy.assert_same_weights(toy.weights(whole.model), toy.descend(reference, ROWS, whole.steps, runs.LR)[0])
    assert whole.evaluate()["eval_loss"] == pytest.approx(toy.token_mean(reference, ROWS[:12]).item(), rel=1e-5)

    checkpoint, resumed = str(tmp_path / "run" / "checkpoint-3"), trainer()
    resumed.train(checkpoint)
    assert resumed.steps == whole.steps[3:]
    assert torch.equal(toy.weights(resumed.model), toy.weights(whole.model))
    with pytest.raises(SFTDataError, match="share_prefixes was True and is now False"):
        trainer(share_prefixes=False).train(checkpoint)


def test_predictions_stay_one_row_an_example(tmp_path):
    trainer = runs.packed_trainer(tmp_path, ROWS, share_prefixes=True)
    assert len(trainer.predict(ROWS[:5]).predictions) == 5


def test_lightning_resumes_to_the_same_weights(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", auto_insert_metric_name=False, every_n_train_steps=3, save_top_k=-1)
    whole, resumed = runs.sgd_module(), runs.sgd_module()
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2}
    steps = runs.fit(whole, shared(ROWS), saver, **settings).steps
    assert runs.fit(resumed, shared(ROWS), ckpt_path=tmp_path / "3.ckpt", **settings).steps == steps[3:]
    assert torch.equal(toy.weights(resumed), toy.weights(whole))


@pytest.mark.parametrize("kind", ["files", "stream", "mixture"])
def test_any_step_resumes_on_any_number_of_ranks(tmp_path, kind):
    train, arguments = source(kind, tmp_path)
    plan = shared(train, **arguments).train_dataloader().plan
    loader = BatchLoader(plan, Geometry())
    loader.set_epoch(1)
    packs, states = zip(*((toy.numbers(batch), json.dumps(loader.state_dict())) for batch in loader), strict=True)
    assert list(map(sorted, packs)) != epoch_of(BatchLoader(plan, Geometry()))
    for done, state in enumerate(states[:-1], 1):
        ranks = [BatchLoader(plan, Geometry(rank, 3, 2)) for rank in range(3)]
        for each in ranks:
            each.load_state_dict(json.loads(state))
        batches = [list(map(toy.numbers, each)) for each in ranks]
        assert len(set(map(len, batches))) == 1
        assert sorted(filter(None, toy.flat(batches))) == sorted(packs[done:])


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"share_prefixes": False}, {}, "\n  share_prefixes was False and is now True\nRestore"),
        ({"max_group_size": 2}, {"max_group_size": None}, "max_group_size was 2 and is now None"),
    ],
)
def test_a_checkpoint_with_other_sharing_is_refused(before, after, message):
    state = shared(ROWS, **before).train_dataloader().state_dict()
    with pytest.raises(SFTDataError, match=message):
        shared(ROWS, **after).train_dataloader().load_state_dict(state)


@pytest.mark.parametrize("kind", ["files", "stream"])
def test_a_steps_figures_are_those_of_its_batch(tmp_path, kind):
    train, arguments = source(kind, tmp_path)
    loader = shared(train, **arguments).train_dataloader()
    for step, batch in zip(loader.steps_from(Position()), loader, strict=True):
        rows, cells = [ROWS[number] for number in toy.numbers(batch)], batch["tree_ids"].numel()
        assert sorted(map(str, examples_in(batch))) == sorted(map(str, rows))
        assert (step.cells, step.fill, step.targets) == (cells, cells / 32, len(batch["term_targets"]))
        assert step.tokens == sum(len(row["input_ids"]) for row in rows)


def test_prefixes_are_found_however_the_rows_are_stored(tmp_path):
    prepared = make_sft_dataset(ROWS, toy.tokenizer(), shift_labels=True)
    prepared.save_to_disk(tmp_path / "saved")
    expected = epoch_of(shared(ROWS).train_dataloader())
    for same in (source("files", tmp_path)[0], prepared, Dataset.from_list(ROWS), str(tmp_path / "saved")):
        assert epoch_of(shared(same).train_dataloader()) == expected

    def distinct_prefixes(rows):
        return len({tuple(row["input_ids"][:end]) for row in rows for end in range(1, len(row["input_ids"]))})

    wide = {"seq_length": 1024}
    assert cells_of(shared(prepared.select(range(1, 40, 2)).shuffle(seed=0), **wide)) == distinct_prefixes(ROWS[1::2])
    assert cells_of(shared(Mixture([ROWS[:20], prepared.select(range(20, 40))]), **wide)) == distinct_prefixes(ROWS)
    # The small source's rows repeat in the packs that hold them anyway.
    upsampled = shared(Mixture([ROWS[:36], ROWS[36:]], [3, 1]), seq_length=64)
    assert [share.repeats for share in upsampled.shares()] == [0, 8]
    assert cells_of(upsampled) < 1.15 * cells_of(shared(ROWS, seq_length=64))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layout": "megatron"}, 'needs layout="hf"'),
        ({"packing": False}, "Pass packing=True"),
        ({"packing": "first_fit"}, "Pass packing=True"),
        ({"share_prefixes": "yes"}, "share_prefixes"),
        ({"max_group_size": 0}, "max_group_size"),
        ({"share_prefixes": False, "max_group_size": 3}, "only with share_prefixes=True"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(OptionError, match=message):
        shared(ROWS, **arguments)
