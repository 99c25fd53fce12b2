import pickle
import warnings

import pytest
import torch
from datasets import Dataset
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import ConcatDataset, Subset

from nemo_sft import NoSupervisionError, SFTDataError, SFTDataModule, SFTModule, make_sft_dataset
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from tests.training import runs, toy

TEXT_ROWS = [{"prompt": f"w{100 + index} w5", "completion": " w6" * (1 + index % 7)} for index in range(20)]


def epoch_of(loader, epoch=0):
    loader.set_epoch(epoch)
    return [toy.numbers(batch) for batch in loader]


@pytest.mark.parametrize("layout", ["hf", "nemo", "megatron", "maxtext"])
@pytest.mark.parametrize("packing", [True, "first_fit", False])
def test_each_epoch_is_new_complete_and_as_long_as_reported(layout, packing):
    loader = toy.data(toy.dataset(90), batch_size=2, packing=packing, layout=layout).train_dataloader()
    epochs = [epoch_of(loader, epoch) for epoch in range(4)]
    assert all(sorted(toy.flat(epoch)) == list(range(90)) and len(epoch) == len(loader) for epoch in epochs)
    assert len(set(map(str, epochs))) == 4
    assert epoch_of(loader, 3) == epochs[3]


@pytest.mark.parametrize("packing", [True, False])
def test_a_batch_gives_a_stock_model_the_loss_of_its_examples_alone(packing):
    examples, model = toy.rows(30), toy.model()
    data = toy.data(Dataset.from_list(examples), batch_size=3, packing=packing)
    data.setup("fit")
    batch = next(iter(data.train_dataloader()))
    expected = toy.token_mean(model, [examples[number] for number in toy.numbers(batch)])
    torch.testing.assert_close(model(**batch).loss, expected)


def test_five_packs_on_two_ranks_take_three_steps_with_one_filler():
    full = [{"input_ids": [100 + number, 5, 6, 7], "labels": [-100, 5, 6, 7]} for number in range(5)]
    plan = toy.data(Dataset.from_list(full), seq_length=4).train_dataloader().plan
    loaders = [BatchLoader(plan, Geometry(rank, 2)) for rank in range(2)]
    batches = toy.flat(loaders)
    assert [len(loader) for loader in loaders] == [len(list(loader)) for loader in loaders] == [3, 3]
    assert sorted(toy.flat(map(toy.numbers, batches))) == [0, 1, 2, 3, 4]
    assert sorted(int((batch["labels"] != -100).sum()) for batch in batches) == [0, 3, 3, 3, 3, 3]


def test_maxtext_batches_keep_one_shape():
    loader = toy.data(toy.dataset(9), batch_size=3, layout="maxtext").train_dataloader()
    assert loader.plan.rows % 3
    assert {value.shape for batch in loader for value in batch.values()} == {(3, 32)}


def test_workers_change_nothing_and_leave_the_random_state_alone():
    before = torch.get_rng_state()
    plain, with_workers = (toy.data(toy.dataset(40), num_workers=count).train_dataloader() for count in (0, 2))
    assert epoch_of(with_workers, 1) == epoch_of(plain, 1)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_source_gives_the_batches_of_its_prepared_dataset_and_shares_its_cache(tmp_path):
    prepared = make_sft_dataset(TEXT_ROWS, toy.tokenizer(), 32, cache_dir=tmp_path)
    files = set(tmp_path.rglob("*"))
    data = toy.data(TEXT_ROWS, cache_dir=tmp_path)
    data.prepare_data()
    copy = pickle.loads(pickle.dumps(data))
    for actual, expected in zip(copy.train_dataloader(), toy.data(prepared).train_dataloader(), strict=True):
        torch.testing.assert_close(actual, expected)
    assert set(tmp_path.rglob("*")) == files


def test_a_loader_measured_before_the_ranks_start_still_shards():
    loader = toy.data(toy.dataset(8), packing=False).train_dataloader()
    assert len(loader) == 8
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=torch.distributed.HashStore())
    try:
        assert len(loader) == len(list(loader)) == 4
    finally:
        torch.distributed.destroy_process_group()


def test_torch_datasets_give_their_rows():
    subset = Subset(Subset(toy.dataset(9), [8, 1, 5]), torch.tensor([2, 0]))
    data = toy.data(subset, ConcatDataset([toy.rows(2), toy.rows(1, first=7)]), packing=False, shuffle=False)
    assert epoch_of(data.train_dataloader()) == [[5], [8]]
    assert epoch_of(data.val_dataloader()) == [[0], [1], [7]]


@pytest.mark.parametrize("source", [TEXT_ROWS, toy.dataset(20)])
def test_a_split_may_have_options_of_its_own(source):
    data = toy.data({"source": source, "split": "train[:15]"}, {"source": source, "split": "train[15:]"})
    assert sorted(toy.flat(epoch_of(data.train_dataloader()))) == list(range(15))
    assert sorted(toy.flat(epoch_of(data.val_dataloader()))) == list(range(15, 20))


def test_packed_and_masked_rows_keep_their_boundaries():
    row = {"input_ids": [100, 12, 13, 101, 22], "loss_mask": [0, 0, 1, 0, 1], "seq_lengths": [3, 2]}
    (batch,) = toy.data(Dataset.from_list([row]), seq_length=5, shuffle=False).train_dataloader()
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert batch["labels"].tolist() == [[-100, -100, 13, -100, 22]]


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_row_with_no_target_stops_the_run_before_any_step(split):
    examples = toy.rows(20)
    examples[13] = {"input_ids": [5, 6], "labels": [5, -100]}
    data = toy.data(**{"train": toy.dataset(20), split: Dataset.from_list(examples)})
    record = runs.Record()
    with pytest.raises(NoSupervisionError, match=f"{split}, row 13: .*supervised token"):
        runs.lightning(record, max_epochs=1).fit(runs.sgd_module(), datamodule=data)
    assert not record.batches


def test_a_row_longer_than_a_pack_is_named_or_dropped_on_request(caplog):
    examples = Dataset.from_list([*toy.rows(3, longest=8), {"input_ids": [7] * 40, "labels": [7] * 40}])
    with pytest.raises(SFTDataError, match=r"train, row 3: .*40 tokens.*seq_length=32"):
        toy.data(examples).setup("fit")
    data = toy.data(examples, overflow="drop")
    assert sorted(toy.flat(epoch_of(data.train_dataloader()))) == [0, 1, 2]
    assert data.report().reasons == {"too_long": 1}
    assert caplog.text.count("4 read, 3 kept, 1 dropped") == 1


@pytest.mark.parametrize("container", [list, Dataset.from_list])
@pytest.mark.parametrize("options", [{}, {"on_unsupervised": "drop"}])
@pytest.mark.parametrize(("layout", "cells"), [("hf", 9), ("nemo", 8)])
def test_token_ids_are_cut_only_on_request(container, options, layout, cells):
    rows = container([{"input_ids": list(range(3, 12)), "labels": list(range(3, 12))}])
    (batch,) = toy.data(rows, seq_length=cells, layout=layout, **options).train_dataloader()
    assert batch["labels"][0, -1] == 11
    with pytest.raises(SFTDataError, match=f"row 0: .*seq_length={cells - 1}"):
        toy.data(rows, seq_length=cells - 1, layout=layout, **options).setup("fit")
    assert toy.data(rows, seq_length=5, layout=layout, overflow="cut").report().rows_truncated == 1


@pytest.mark.parametrize("layout", ["hf", "nemo", "megatron"])
def test_padding_to_a_multiple_does_not_make_a_row_too_long(layout):
    row = {"input_ids": [7] * 20, "labels": [7] * 20}
    (batch,) = toy.data([row], seq_length=20, packing=False, layout=layout, pad_to_multiple_of=8).train_dataloader()
    assert batch["input_ids"].shape == (1, 24)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_batches_read_in_runs_are_those_made_one_by_one(batch_size):
    plan = toy.data(toy.dataset(50), batch_size=batch_size).train_dataloader().plan
    for rank in range(4):
        in_runs, one_by_one = (list(BatchLoader(plan, Geometry(rank, 4), num_workers=count)) for count in (0, 1))
        torch.testing.assert_close(in_runs, one_by_one)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"los_on": "full"}, "Did you mean 'loss_on'"),
        ({"seq_length": 0}, "seq_length must be a positive"),
        ({"seq_length": None}, "needs a seq_length"),
        ({"batch_size": 0}, "batch_size"),
        ({"packing": "best"}, "packing must be one of"),
        ({"layout": "jax"}, "layout must be one of"),
        ({"seed": -1}, "seed"),
        ({"pad_to_multiple_of": 5}, "multiple"),
    ],
)
def test_wrong_arguments_fail_in_the_constructor(arguments, message):
    with pytest.raises(SFTDataError, match=message):
        toy.data("missing.jsonl", **arguments)


def test_a_missing_split_is_named():
    with pytest.raises(SFTDataError, match="no test split"):
        runs.lightning().test(runs.sgd_module(), datamodule=toy.data(toy.dataset(4)))


@pytest.mark.parametrize("val", [None, toy.rows(4)])
def test_a_default_trainer_runs_without_warnings(tmp_path, val):
    model = toy.model().eval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        trainer = Trainer(max_epochs=2, default_root_dir=tmp_path, log_every_n_steps=1)
        trainer.fit(SFTModule(model), datamodule=toy.data(TEXT_ROWS, val))
    ours = [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]
    assert [message for message in ours if "tensorboard" not in message] == []
    assert model.training
    assert trainer.limit_val_batches == 1.0
    assert {"train_loss", "tokens_per_second", "supervised_tokens", "fill"} <= trainer.callback_metrics.keys()
    assert ("val_loss" in trainer.callback_metrics) == (val is not None)
    assert len(list(tmp_path.rglob("*.ckpt"))) == 1


def test_lightning_cli_builds_everything_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    toy.model().save_pretrained(tmp_path / "model")
    toy.tokenizer().save_pretrained(tmp_path / "model")
    toy.write_files(tmp_path, TEXT_ROWS, [15, 5])
    (tmp_path / "run.yaml").write_text(f"""
trainer: {{max_epochs: 1, logger: false, enable_checkpointing: false, enable_progress_bar: false}}
model:
  model: {tmp_path}/model
  warmup_steps: 2
  lora: {{r: 2, target_modules: all-linear}}
  optimizer: {{class_path: torch.optim.SGD, init_args: {{lr: 0.5}}}}
data:
  tokenizer: {tmp_path}/model
  seq_length: 32
  loss_on: full
  val: {tmp_path}/01.jsonl
  train:
    class_path: nemo_sft.Mixture
    init_args:
      sources:
        many: {{source: {tmp_path}/00.jsonl, weight: 1}}
        few: {{source: {tmp_path}/01.jsonl, weight: 1, loss_on: assistant}}
""")
    cli = LightningCLI(SFTModule, SFTDataModule, args=["fit", "-c", f"{tmp_path}/run.yaml"], save_config_callback=None)
    many, few = cli.datamodule.shares()
    assert (many.examples, few.examples, few.repeats) == (15, 15, 10)
    assert (many.tokens - many.supervised_tokens, few.tokens - few.supervised_tokens) == (15, 30)
    assert cli.trainer.optimizers[0].param_groups[0]["lr"] == 0.5


def test_only_tensors_move_to_the_device():
    data = toy.data(toy.dataset(5))
    batch = data.transfer_batch_to_device(next(iter(data.train_dataloader())), torch.device("meta"), 0)
    assert batch["input_ids"].is_meta
    assert (type(batch["max_length_q"]), type(batch["max_length_k"]), batch["use_cache"]) == (int, int, False)
