"""The loaders outside a Trainer: a plain loop, Fabric and Accelerate."""

import warnings
from itertools import islice

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from lightning import Fabric, LightningModule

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


@pytest.mark.parametrize("batches", [None, 10])
def test_a_loop_that_forgets_set_epoch_is_told(batches):
    forgetful = loader()
    first = epoch(islice(forgetful, batches))
    with pytest.warns(UserWarning, match=r"repeats the batches of epoch 0.*set_epoch") as caught:
        assert epoch(islice(forgetful, batches)) == first
    assert caught[0].filename == __file__


def test_repeats_on_purpose_are_quiet():
    stated, unshuffled, held_out = loader(), loader(shuffle=False), toy.data(None, DATASET).val_dataloader()
    with warnings.catch_warnings(action="error"):
        next(iter(stated))
        for _ in range(2):
            assert epoch(stated) and epoch(unshuffled) and epoch(held_out)  # noqa: PT018
            stated.set_epoch(0)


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
        with pytest.warns(UserWarning, match="This pass is empty"):
            assert [epoch(second) for _ in range(3)] == [[], expected[1][3:], expected[2]]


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


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("layout", ["hf", "nemo"])
def test_pinning_and_workers_change_no_batch(layout):
    expected = list(loader(layout=layout))
    for options in ({"pin_memory": True}, {"num_workers": 1}):
        for batch, wanted in zip(loader(layout=layout, **options), expected, strict=True):
            assert batch.keys() == wanted.keys()
            assert all(torch.equal(batch[key], value) for key, value in wanted.items() if torch.is_tensor(value))
