from collections import Counter

import pytest
from datasets import Dataset

from nemo_sft import Mixture, SFTDataError
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from tests.training import runs, toy

LONG, SHORT = toy.rows(300, longest=30), toy.rows(40, seed=1, first=300, longest=6)
SOURCES = {"long": Dataset.from_list(LONG), "short": Dataset.from_list(SHORT)}


def drawn(loader, epoch):
    loader.set_epoch(epoch)
    batches = list(loader)
    assert len(batches) == len(loader)
    return toy.flat(map(toy.numbers, batches))


def targets(numbers):
    return sum(label != -100 for number in numbers for label in (LONG + SHORT)[number]["labels"])


def test_without_weights_every_example_comes_once():
    assert sorted(drawn(toy.data(Mixture(SOURCES)).train_dataloader(), 1)) == list(range(340))


@pytest.mark.parametrize("by", ["examples", "tokens"])
def test_shares_are_met_and_reported_as_trained(by):
    data = toy.data(Mixture(SOURCES, {"short": 1, "long": 3}, by=by), batch_size=4)
    for epoch in range(3):
        numbers = drawn(data.train_dataloader(), epoch)
        assert set(numbers) == set(range(340))
        parts = [[number for number in numbers if (number >= 300) == short] for short in (False, True)]
        measure = len if by == "examples" else targets
        assert measure(parts[1]) / measure(numbers) == pytest.approx(0.25, abs=0.005)
        for share, part in zip(data.shares(epoch), parts, strict=True):
            assert (share.examples, share.repeats) == (len(part), len(part) - len(set(part)))
            assert share.supervised_tokens == targets(part)
            assert share.supervised_share == targets(part) / targets(numbers)


def test_a_rank_left_without_rows_gets_a_filler():
    plan = toy.data(Mixture([SHORT[:1], SHORT[1:2]])).train_dataloader().plan
    assert [list(map(toy.numbers, BatchLoader(plan, Geometry(rank, 2)))) for rank in range(2)] in (
        [[[300, 301]], [[]]],
        [[[301, 300]], [[]]],
    )


def test_a_small_epoch_goes_through_a_large_source_in_turn():
    loader = toy.data(Mixture(SOURCES, [1, 1], size=120)).train_dataloader()
    counts = Counter(toy.flat(drawn(loader, epoch) for epoch in range(10)))
    assert counts == dict.fromkeys(range(300), 2) | dict.fromkeys(range(300, 340), 15)


def test_each_source_has_its_own_format_and_options(tmp_path):
    (tmp_path / "pairs.csv").write_text("asked,told\nw100 w5, w6\n")
    pairs = {"source": tmp_path / "pairs.csv", "columns": {"prompt": "asked", "completion": "told"}}
    whole = {"source": [{"prompt": "w101 w7", "completion": " w8"}], "loss_on": "full"}
    data = toy.data(Mixture([pairs, whole]), seq_length=8, shuffle=False)
    (batch,) = data.train_dataloader()
    assert batch["input_ids"].tolist() == [[100, 5, 6, 2, 101, 7, 8, 2]]
    assert batch["labels"].tolist() == [[-100, -100, 6, 2, -100, 7, 8, 2]]
    assert [share.name for share in data.shares()] == ["pairs.csv", "source 1"]


def test_it_trains_exactly_and_resumes(tmp_path):
    def made(folder):
        arguments = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3}
        return runs.packed_trainer(tmp_path / folder, Mixture(SOURCES, [1, 2], size=20), arguments=arguments)

    whole, resumed = made("whole"), made("resumed")
    whole.train()
    resumed.train(str(tmp_path / "whole" / "checkpoint-3"))
    assert resumed.steps == whole.steps[3:] != []
    toy.assert_same_weights(toy.weights(resumed.model), toy.descend(toy.model(), LONG + SHORT, whole.steps, runs.LR)[0])


def test_only_the_ratios_of_the_weights_count():
    assert [share.examples for share in toy.data(Mixture(SOURCES, [1.5e308, 0.5e308])).shares()] == [300, 100]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_source_that_is_repeated_more_than_ten_times_is_named_once(streaming, recwarn):
    list(toy.data(Mixture({"long": LONG, "short": SHORT[:30]}, [1, 1]), streaming=streaming).train_dataloader())
    data = toy.data(Mixture({"long": LONG, "short": SHORT[:3]}, [1, 1]), streaming=streaming)
    for data.batch_size in (1, 2):
        list(data.train_dataloader())
    (said,) = (str(each.message) for each in recwarn if "Mixture" in str(each.message))
    assert "repeats 'short' 100 times an epoch (300 draws of its 3 examples)" in said


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mixture([]), "needs a list"),
        (lambda: Mixture("a.jsonl"), "needs a list"),
        (lambda: Mixture(SOURCES, [1]), "one share for each"),
        (lambda: Mixture(SOURCES, {"long": 1, "shrt": 1}), "one share for each"),
        (lambda: Mixture(SOURCES, [1, 0]), "weight of 'short' must be a positive"),
        (lambda: Mixture(SOURCES, [1, float("nan")]), "must be a positive"),
        (lambda: Mixture([{"source": "a", "weight": 1}, "b"]), "weight of 'b'"),
        (lambda: Mixture([{"source": "a", "weight": 1}], [1]), "not both"),
        (lambda: Mixture([{"source": "a", "colums": {}}]), "Did you mean 'columns'"),
        (lambda: Mixture([Mixture(["a"])]), "another Mixture"),
        (lambda: Mixture(SOURCES, by="rows"), "by must be"),
        (lambda: toy.data(Mixture(SOURCES, [1000, 1], size=10)).setup("fit"), "'short' would never"),
        (lambda: Mixture(SOURCES, [1, 10**400]), "must be a positive"),
        (lambda: toy.data(Mixture(SOURCES, [1, 1e9])).setup("fit"), "40 of 'short' 7,500,000,000 times.*size="),
        (lambda: toy.data(Mixture(SOURCES, [1, 1e4], by="tokens")).setup("fit"), "give 'long' a share"),
        (lambda: toy.data(Mixture(SOURCES, [1e-320, 1e308])).setup("fit"), "give 'long' a share"),
        (lambda: toy.data(Mixture([LONG, SHORT], [1e9, 1]), streaming=True).setup("fit"), "give 'source 1' a share"),
        (lambda: toy.data(Mixture(SOURCES, size=10**30)).setup("fit"), "too large to plan.*at most 50,000,000"),
        (lambda: toy.data({"source": LONG, "weight": 2}).setup("fit"), "only in a Mixture"),
    ],
)
def test_wrong_mixtures(make, message):
    with pytest.raises(SFTDataError, match=message):
        make()
