"""The loaders outside a Trainer: a plain loop, Fabric and Accelerate."""

import warnings
from itertools import islice

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from lightning import Fabric, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint

from nemo_sft import SFTDataError
from tests.training import runs, toy

DATASET = toy.dataset(40)


def loader(**options):
    return toy.data(DATASET, DATASET, **options).train_dataloader()


def epoch(batches):
    return list(map(toy.numbers, batches))


def epochs(count):
    reference = loader()
    return [reference.set_epoch(number) or epoch(reference) for number in range(count)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"streaming": True, "buffer_size": 8}, {"batch_size": 64}])
def test_each_whole_pass_starts_the_next_epoch_and_a_look_does_not(options):
    source = toy.rows(40)
    stated, plain = (toy.data(source, **options).train_dataloader() for _ in range(2))
    expected = [stated.set_epoch(number) or epoch(stated) for number in range(3)]
    assert expected[0] != expected[1] != expected[2]
    with warnings.catch_warnings(action="error"):
        for batches in expected:
            assert toy.numbers(next(iter(plain))) == batches[0]
            assert epoch(plain) == batches


def test_a_pass_that_counts_its_batches_is_whole():
    counted = loader()
    assert [epoch(islice(counted, len(counted))) for _ in range(3)] == epochs(3)


def test_a_pass_that_was_broken_off_is_repeated_with_a_warning():
    broken = loader()
    first = epoch(islice(broken, 10))
    with pytest.warns(UserWarning, match=r"repeats the batches of epoch 0.*set_epoch") as caught:
        assert epoch(islice(broken, 10)) == first
    assert caught[0].filename == __file__


def test_a_stated_epoch_comes_first_and_evaluation_never_moves():
    stated, held_out, expected = loader(), toy.data(None, DATASET, packing=False).val_dataloader(), epochs(4)
    assert [stated.set_epoch(number) or epoch(stated) for number in (0, 0, 2)] == [expected[n] for n in (0, 0, 2)]
    assert epoch(stated) == expected[3]
    for _ in stated:
        stated.set_epoch(1)
    assert epoch(stated) == expected[1]
    assert epoch(held_out) == epoch(held_out)


@pytest.mark.parametrize("batches", [3, None])
def test_a_resumed_loop_goes_on_without_set_epoch_even_after_a_look(batches):
    first, second, expected = loader(), loader(), toy.flat(epochs(4))
    trained = epoch(first) + epoch(islice(first, batches))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    trained += epoch(second) + epoch(second)
    assert trained == expected[: len(first) * (3 if batches else 4)]


def test_fabric_gives_each_pass_a_new_epoch():
    batches = Fabric(accelerator="cpu").setup_dataloaders(loader())
    with warnings.catch_warnings(action="error"):
        assert [epoch(batches) for _ in range(3)] == epochs(3)
    assert len(batches) == len(epochs(1)[0])
    batch = next(iter(batches))
    assert (type(batch["max_length_q"]), batch["use_cache"]) == (int, False)


@pytest.mark.parametrize("stated", [True, False])
def test_fabric_resumes(tmp_path, stated):
    fabric, expected = Fabric(accelerator="cpu"), epochs(3)
    first, second = fabric.setup_dataloaders(loader(), loader())
    epoch(first), epoch(islice(first, 3))
    fabric.save(tmp_path / "state.ckpt", {"data": first})
    fabric.load(tmp_path / "state.ckpt", {"data": second})
    if stated:
        assert [second.set_epoch(number) or epoch(second) for number in (1, 2)] == [expected[1][3:], expected[2]]
    else:
        assert [epoch(second) for _ in range(2)] == [expected[1][3:], expected[2]]


def test_accelerate_does_not_shard_it_again():
    batches = loader()
    assert Accelerator(cpu=True).prepare(batches) is batches
    with pytest.raises(SFTDataError, match="load_state_dict"):
        next(iter(skip_first_batches(batches, 2)))


def test_a_lightning_trainer_takes_the_bare_loader():
    class Predictor(LightningModule):
        def predict_step(self, batch):
            return torch.tensor(toy.numbers(batch))

    record = runs.Record()
    runs.lightning(record, max_epochs=2).fit(runs.sgd_module(), loader())
    assert record.batches == toy.flat(epochs(2))
    assert [each.tolist() for each in runs.lightning().predict(Predictor(), loader())] == epochs(1)[0]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_a_lightning_trainer_resumes_the_bare_loader_from_an_epoch_s_last_step(tmp_path):
    saver, record = ModelCheckpoint(tmp_path, "end", every_n_train_steps=len(loader())), runs.Record()
    runs.lightning(saver, max_epochs=1).fit(runs.sgd_module(), loader())
    runs.lightning(record, max_epochs=3).fit(runs.sgd_module(), loader(), ckpt_path=tmp_path / "end.ckpt")
    assert record.batches == toy.flat(epochs(3)[1:])


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("layout", ["hf", "nemo"])
def test_pinning_and_workers_change_no_batch(layout):
    expected = list(loader(layout=layout))
    for options in ({"pin_memory": True}, {"num_workers": 1}):
        for batch, wanted in zip(loader(layout=layout, **options), expected, strict=True):
            assert batch.keys() == wanted.keys()
            assert all(torch.equal(batch[key], value) for key, value in wanted.items() if torch.is_tensor(value))
