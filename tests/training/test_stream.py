import itertools

import pytest
from datasets import IterableDataset
from transformers import Trainer

from nemo_sft import NoSupervisionError, PackingCollator, SFTDataError, make_sft_dataset
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from tests.training import runs, toy

EXAMPLES = toy.rows(60)
UNSUPERVISED = {"input_ids": [5, 6], "labels": [-100, -100]}


@pytest.fixture
def files(tmp_path):
    return toy.write_files(tmp_path / "data", EXAMPLES, [25, 1, 4, 30])


@pytest.mark.parametrize("options", [{}, {"shift_labels": False}, {"pad": True}])
def test_the_factory_streams_the_rows_that_it_would_prepare(files, options):
    stream = make_sft_dataset(files, toy.tokenizer(), 32, streaming=True, **options)
    assert isinstance(stream, IterableDataset)
    assert list(stream) == list(stream) == make_sft_dataset(files, toy.tokenizer(), 32, **options).to_list()


def test_training_is_exact_and_writes_nothing(files, tmp_path):
    stream = make_sft_dataset(files, toy.tokenizer(), 32, streaming=True, cache_dir=tmp_path / "cache")
    module = runs.sgd_module()
    data = toy.data(stream, files, batch_size=3, buffer_size=5, streaming=True, cache_dir=tmp_path / "cache")
    record = runs.fit(module, data, max_epochs=2, accumulate_grad_batches=3)
    first, second = toy.flat(record.steps)[:60], toy.flat(record.steps)[60:]
    assert sorted(first) == sorted(second) == list(range(60))
    assert len({tuple(first), tuple(second), tuple(range(60))}) == 3
    toy.assert_same_weights(toy.weights(module), toy.descend(toy.model(), EXAMPLES, record.steps, runs.LR)[0])
    expected = toy.token_mean(module.model, EXAMPLES).item()
    assert module.trainer.callback_metrics["val_loss"].item() == pytest.approx(expected, rel=1e-5)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("sizes", [[8], [3, 1, 4]])
def test_two_ranks_with_two_workers_each_see_every_row_once(tmp_path, sizes):
    files = toy.write_files(tmp_path, EXAMPLES, sizes)
    seen = []
    for workers in (0, 2):
        plan = toy.data(files, streaming=True, buffer_size=2, num_workers=workers).train_dataloader().plan
        seen.append([list(map(toy.numbers, BatchLoader(plan, Geometry(rank, 2)))) for rank in range(2)])
    assert seen[0] == seen[1]
    assert len(seen[0][0]) == len(seen[0][1])
    assert sorted(toy.flat(toy.flat(seen[0]))) == list(range(8))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_row_is_named_when_it_is_reached(tmp_path, workers):
    files = toy.write_files(tmp_path, [*EXAMPLES[:7], UNSUPERVISED], [5, 3])
    with pytest.raises(NoSupervisionError, match=r"01\.jsonl, row 2, line 3: .*supervised token"):
        list(toy.data(files, streaming=True, num_workers=workers).train_dataloader())


def test_drops_are_announced_and_counted(tmp_path, caplog):
    files = toy.write_files(tmp_path, [UNSUPERVISED, *EXAMPLES[:6], UNSUPERVISED], [1, 4, 3])
    with pytest.warns(UserWarning, match="dropped") as caught:
        batches = list(toy.data(files, streaming=True, on_unsupervised="drop").train_dataloader())
    assert sorted(toy.flat(map(toy.numbers, batches))) == list(range(6))
    (first,) = caught
    assert "00.jsonl, row 0, line 1 is dropped (no_supervision)" in str(first.message)
    assert "8 rows read, 2 dropped" in caplog.text


@pytest.mark.filterwarnings("ignore:.*dropped")
def test_a_stream_with_nothing_to_train_is_an_error():
    with pytest.raises(NoSupervisionError, match="no supervised token"):
        list(toy.data([UNSUPERVISED], streaming=True, on_unsupervised="drop").train_dataloader())


def test_a_row_longer_than_a_pack_is_named(files):
    stream = make_sft_dataset(files, toy.tokenizer(), streaming=True)
    with pytest.raises(SFTDataError, match=r"00\.jsonl, row \d+.*seq_length=8"):
        list(toy.data(stream, seq_length=8).train_dataloader())


def test_an_endless_stream_is_read_a_buffer_at_a_time():
    def endless():
        for number in itertools.count():
            read[0] = number
            yield EXAMPLES[number % 60]

    read = [0]
    data = toy.data(IterableDataset.from_generator(endless), streaming=True, buffer_size=100)
    assert len(list(itertools.islice(data.train_dataloader(), 50))) == 50
    assert 100 <= read[0] < 5000


def test_a_resume_does_not_encode_what_is_behind_it(files):
    def data():
        return toy.data(files, streaming=True, buffer_size=5, packing=False, shuffle=False)

    first = data()
    assert toy.flat(map(toy.numbers, itertools.islice(first.train_dataloader(), 40))) == list(range(40))
    assert first.state_dict()["position"]["chunk"] == 3
    resumed = data()
    resumed.load_state_dict(first.state_dict())
    assert toy.flat(map(toy.numbers, resumed.train_dataloader())) == list(range(40, 60))
    with open(f"{files}/00.jsonl", "a") as file:
        file.write('{"text": "w5"}\n')
    with pytest.raises(SFTDataError, match="data fingerprint"):
        data().load_state_dict(first.state_dict())


def test_a_dataset_derived_from_a_stream_trains_the_rows_that_it_yields(files):
    shortened = make_sft_dataset(files, toy.tokenizer(), 32, streaming=True).take(7)
    assert sorted(toy.flat(map(toy.numbers, toy.data(shortened, streaming=True).train_dataloader()))) == list(range(7))


def test_a_stock_trainer_keeps_a_streams_boundaries_when_it_does_not_dispatch(tmp_path):
    stream, collator = make_sft_dataset(toy.rows(3), toy.tokenizer(), streaming=True), PackingCollator(toy.tokenizer())
    changes = {"max_steps": 1, "per_device_train_batch_size": 3, "accelerator_config": {"dispatch_batches": False}}
    trainer = Trainer(toy.model(), runs.training_arguments(tmp_path, **changes), collator, stream)
    (batch,) = trainer.get_train_dataloader()
    assert batch["cu_seq_lens_q"].diff().tolist() == [len(row["input_ids"]) for row in toy.rows(3)]


@pytest.mark.filterwarnings("ignore:.*(both conventions|stream ended)")
@pytest.mark.parametrize("version", [1, 2])
def test_a_place_among_rows_that_are_now_read_differently_is_refused(version):
    rows = [{"input_ids": each["input_ids"][:-1], "labels": each["labels"][1:]} for each in toy.rows(20)]
    rows.append({"input_ids": [120, 7], "labels": [-100, 7]})
    loader = toy.data(rows, streaming=True).train_dataloader()
    next(batches := iter(loader))
    state = loader.state_dict()
    resumed = toy.data(rows, streaming=True).train_dataloader()
    resumed.load_state_dict(state)
    assert list(map(toy.numbers, resumed)) == list(map(toy.numbers, batches))
    # Version 1 read the last row as token-aligned.
    digest = state["position"].pop("buffer")
    state["position"] |= {} if version == 1 else {"buffer": digest + 1}
    resumed.load_state_dict(state | {"version": version, "settings": state["settings"] | loader.plan.identity(version)})
    with pytest.raises(SFTDataError, match="now give other tokens"):
        list(resumed)
