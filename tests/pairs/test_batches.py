"""Pairs in packs, trees and padded batches, and their log-probabilities."""

from collections import Counter

import pytest
import torch
from datasets import concatenate_datasets, load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import LightningModule

from nemo_sft import (
    Mixture,
    PackingLeakError,
    PaddingCollator,
    SFTDataError,
    example_logprobs,
    make_preference_dataset,
    token_mean_loss,
)
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from tests.pairs import toy as pairs
from tests.training import runs, toy

KINDS = {
    "packed": {},
    "first_fit": {"packing": "first_fit"},
    "padded": {"packing": False},
    "trees": {"share_prefixes": True},
    "ungrouped trees": {"share_prefixes": True, "max_group_size": 1},
}
ROWS = pairs.rows(24)
pytestmark = pytest.mark.filterwarnings("ignore:This DataModule has not trained", "ignore:In . of .* rows")


def data_of(source, **arguments):
    return toy.data(source, **{"seq_length": 48, "progress": False} | arguments)


def prepared(rows=ROWS):
    return make_preference_dataset(rows, toy.tokenizer(), progress=False)


def epoch_of(data):
    return [pairs.numbers(batch) for batch in data.train_dataloader()]


@settings(max_examples=40)
@given(
    st.integers(1, 40),
    st.sampled_from(list(KINDS)),
    st.integers(40, 90),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2)),
    st.integers(0, 3),
    st.booleans(),
)
def test_pairs_stay_whole_and_ranks_take_equal_steps(count, kind, width, shape, epoch, mixed):
    (ranks, accumulation, batch_size), rows = shape, pairs.rows(count, seed=count)
    source = Mixture([rows, pairs.rows(2, first=count)], [count, 6]) if mixed else rows
    most = None if kind == "padded" or width % 2 else 5
    data = data_of(source, seq_length=width, batch_size=batch_size, max_segments=most, **KINDS[kind])
    loaders = [BatchLoader(data.train_dataloader().plan, Geometry(rank, ranks, accumulation)) for rank in range(ranks)]
    seen, by_step = Counter(), {}
    for loader in loaders:
        loader.set_epoch(epoch)
        batches = list(loader)
        assert len(batches) == len(loaders[0])
        for index, batch in enumerate(batches):
            numbers = pairs.numbers(batch)
            assert [number + 1 for number in numbers[0::2]] == numbers[1::2]
            assert len(numbers) <= (most or 999) // 2 * 2 * batch_size
            if kind in ("packed", "first_fit"):
                assert all(len(toy.numbers({"inputs": row})) % 2 == 0 for row in batch["input_ids"])
            seen.update(numbers[0::2])
            by_step.setdefault(index // accumulation, []).append((len(numbers) // 2, batch["pairs_in_step"]))
    assert seen == dict.fromkeys(range(0, 2 * count, 2), 1) | ({2 * count: 3, 2 * count + 2: 3} if mixed else {})
    assert all({sum(own for own, _ in step)} == {told for _, told in step} for step in by_step.values())
    shares = [(share.examples_available, share.examples, share.repeats) for share in data.shares(epoch)]
    assert shares == [(count, count, 0), (2, 6, 4)][: 1 + mixed]


@pytest.mark.parametrize("kind", ["packed", "padded", "trees"])
def test_logprobs_and_their_gradients_are_those_of_each_side_alone(kind):
    rows = [
        row | {"chosen_mask": [int(at != 1) for at in range(len(row["chosen_ids"]) - 1)] + [1]} for row in ROWS[:10]
    ]
    network, reference = toy.model(), toy.model()
    for batch in data_of(prepared(rows), batch_size=2, **KINDS[kind]).train_dataloader():
        sides = [pairs.logprob(reference, rows[n // 2], ("chosen", "rejected")[n % 2]) for n in pairs.numbers(batch)]
        ours, theirs = example_logprobs(network, batch), torch.stack(sides)
        torch.testing.assert_close(ours, theirs)
        for values in (ours, theirs):
            (values @ torch.linspace(-1, 1, len(values))).backward()
    for weight, expected in zip(network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, expected.grad, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["packed", "padded", "trees"])
def test_logprobs_of_sft_batches_and_fillers(kind):
    network, rows = toy.model(), toy.related_rows(3)
    plan = data_of(rows, batch_size=3, **KINDS[kind]).train_dataloader().plan
    batches = [next(iter(BatchLoader(plan, Geometry(rank, 4)))) for rank in range(4)]
    for batch in batches[:3]:
        own = [rows[number] for number in pairs.numbers(batch)]
        expected = [-toy.token_mean(network, [row]).item() * sum(n != -100 for n in row["labels"]) for row in own]
        assert example_logprobs(network, batch).tolist() == pytest.approx(expected, rel=1e-5)
    nothing = example_logprobs(network, batches[3])
    nothing.sum().backward()
    assert nothing.shape == (0,)
    assert all(weight.grad is not None and not weight.grad.any() for weight in network.parameters())


def test_logprobs_refuse_a_model_that_leaks_and_shifted_labels():
    with pytest.raises(PackingLeakError):
        example_logprobs(toy.model("bloom"), next(iter(data_of(ROWS).train_dataloader())))
    with pytest.raises(SFTDataError, match='layout="hf"'):
        example_logprobs(toy.model(), PaddingCollator(toy.tokenizer(), layout="nemo", shifted=False)(toy.rows(2)))


def test_a_prompt_takes_its_cells_once():
    row = {"prompt_ids": [*range(3, 33)], "chosen_ids": [40, 41, 42], "rejected_ids": [50, 51]}
    (batch,) = data_of([row], seq_length=33, share_prefixes=True).train_dataloader()
    assert sorted(batch["tree_ids"][0].tolist()) == [*range(3, 33), 40, 41, 50]
    for arguments, needed in (({"seq_length": 32, "share_prefixes": True}, 33), ({"seq_length": 64}, 65)):
        with pytest.raises(SFTDataError, match=f"(?s)row 0: its two sides.*seq_length to {needed},"):
            data_of([row], **arguments).setup("fit")


@pytest.mark.parametrize("kind", ["packed", "trees"])
def test_a_changed_dataset_keeps_its_pairs_and_origins(kind, tmp_path):
    whole = prepared()
    whole.save_to_disk(tmp_path / "saved")
    split = whole.shuffle(0).train_test_split(5, seed=0)
    split.save_to_disk(tmp_path / "splits")
    for subset in (whole.select(range(3, 9)), whole.select([5, 2]), concatenate_datasets(list(split.values()))):
        data = data_of(subset, **KINDS[kind])
        steps = epoch_of(data)
        assert sorted(toy.flat(steps)) == sorted(n for row in subset for n in pairs_numbers(row))
        assert steps == epoch_of(data_of(subset.to_list(), **KINDS[kind]))
        assert [[origin.row for origin in data.origins(step)] for step in range(len(steps))] == [
            [number // 2 for number in numbers] for numbers in steps
        ]
    for same in (load_from_disk(tmp_path / "saved"), tmp_path / "saved", whole.add_column("id", list(range(24)))):
        assert epoch_of(data_of(same, **KINDS[kind])) == epoch_of(data_of(whole, **KINDS[kind]))
    held_out = data_of({"source": tmp_path / "splits", "split": "test"}, **KINDS[kind])
    assert epoch_of(held_out) == epoch_of(data_of(split["test"], **KINDS[kind]))


def pairs_numbers(row):
    return [row[key][-1] - toy.FIRST_NUMBER for key in ("chosen_ids", "rejected_ids")]


def test_sides_that_were_swapped_or_masked_since_are_read_again():
    whole = prepared(ROWS[:1])
    assert epoch_of(data_of(whole.rename_columns({"chosen_ids": "rejected_ids", "rejected_ids": "chosen_ids"}))) == [
        [1, 0]
    ]
    with pytest.raises(SFTDataError, match="chosen side has no supervised token"):
        epoch_of(data_of(whole.add_column("chosen_mask", [[0] * len(ROWS[0]["chosen_ids"])])))


@pytest.mark.parametrize("kind", ["packed", "trees"])
def test_resume_at_every_step(kind):
    data = data_of(prepared(), **KINDS[kind])
    loader, expected = data.train_dataloader(), epoch_of(data)
    for done, _ in enumerate(loader, 1):
        resumed = data_of(ROWS, **KINDS[kind]).train_dataloader()
        resumed.load_state_dict(loader.state_dict())
        assert done == len(expected) or list(map(pairs.numbers, resumed)) == expected[done:]


@pytest.mark.parametrize("kind", ["packed", "padded", "trees"])
def test_no_loss_on_tokens_takes_pairs(kind):
    data = data_of(ROWS, **KINDS[kind])
    with pytest.raises(SFTDataError, match="would learn the rejected sides"):
        runs.fit(runs.sgd_module(), data, max_steps=1)
    with pytest.raises(SFTDataError, match="would learn the rejected sides"):
        token_mean_loss(LightningModule(), torch.zeros(()), next(iter(data.train_dataloader())))


def test_no_other_trainer_takes_pairs(tmp_path):
    with pytest.raises(SFTDataError, match="would learn the rejected sides"):
        runs.packed_trainer(tmp_path, prepared())
    with pytest.raises(SFTDataError, match="would learn the rejected sides"):
        data_of(prepared(), layout="megatron").setup("fit")
    with pytest.raises(SFTDataError, match="either pairs or single examples"):
        data_of(Mixture([prepared(), toy.dataset(3)])).setup("fit")
