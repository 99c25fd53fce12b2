"""A Mixture that holds streams, in one process. tests/engines/test_stream_trainers.py has real ranks."""

import itertools
import json
from collections import Counter

import pytest
from datasets import Dataset, IterableDataset

from nemo_sft import Mixture, SFTDataError, make_sft_dataset
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.position import Position
from nemo_sft.packing.schedule import Geometry
from tests.training import runs, toy

LONG, SHORT = toy.rows(120, longest=30), toy.rows(25, seed=1, first=120, longest=6)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return toy.write_files(folder / "long", LONG, [50, 1, 9, 60]), toy.write_files(folder / "short", SHORT, [20, 5])


@pytest.fixture(params=["streams", "stream and table", "table and stream"])
def sources(files, request):
    streams = request.param != "table and stream", request.param != "stream and table"
    return {
        name: {"source": source, "streaming": streaming}
        for name, source, streaming in zip(("long", "short"), files, streams, strict=True)
    }


def loader_of(mixture, **options):
    return toy.data(mixture, **{"buffer_size": 16} | options).train_dataloader()


def drawn(batches):
    return toy.flat(map(toy.numbers, batches))


def apart(numbers):
    return [[number for number in numbers if (number >= len(LONG)) == short] for short in (False, True)]


def targets(numbers):
    return sum(label != -100 for number in numbers for label in (LONG + SHORT)[number]["labels"])


def test_without_weights_every_example_comes_once_and_the_sources_are_spread(sources):
    loader = loader_of(Mixture(sources))
    first, second = drawn(loader), drawn(loader)
    assert sorted(first) == sorted(second) == list(range(145))
    assert first != second
    assert 10 <= len(apart(first[:72])[1]) <= 15


@pytest.mark.parametrize("weights", [[1, 1], [3, 1], [9, 1]])
def test_an_epoch_has_the_counts_that_prepared_sources_would_give(sources, files, weights):
    expected = toy.data(Mixture(list(files), weights)).shares()
    data = toy.data(Mixture(sources, weights), buffer_size=20, packing=False)
    numbers = drawn(data.train_dataloader())
    assert set(numbers) == set(range(145))
    for part, share, prepared in zip(apart(numbers), data.shares(), expected, strict=True):
        assert (len(part), len(part) - len(set(part))) == (share.examples, share.repeats) == prepared[2:4]
        assert max(Counter(part).values()) - min(Counter(part).values()) <= 1
        assert share.supervised_share == pytest.approx(targets(part) / targets(numbers), abs=0.02)
    for start in range(0, len(numbers) - 20, 20):
        assert len(apart(numbers[start : start + 20])[1]) == pytest.approx(20 / sum(weights), abs=1)


def test_shares_of_tokens_hold_where_a_streams_first_rows_mislead(tmp_path):
    by_length = toy.write_files(tmp_path, sorted(LONG, key=lambda row: len(row["labels"])), [30] * 4)
    numbers = drawn(loader_of(Mixture([by_length, SHORT], [3, 1], by="tokens"), streaming=True, packing=False))
    for part in (numbers, numbers[:48], numbers[:96]):
        assert targets(apart(part)[1]) / targets(part) == pytest.approx(0.25, abs=0.03)


def test_epochs_of_a_size_go_through_the_sources_in_turn(sources):
    mixture = Mixture(sources, [4, 1], size=50)
    loader = loader_of(mixture)
    epochs = [drawn(loader) for _ in range(15)]
    assert {tuple(map(len, apart(numbers))) for numbers in epochs} == {(40, 10)}
    assert Counter(toy.flat(epochs)) == dict.fromkeys(range(120), 5) | dict.fromkeys(range(120, 145), 6)
    (fresh := loader_of(mixture)).set_epoch(7)
    assert drawn(fresh) == epochs[7]


@pytest.mark.parametrize(
    ("sources", "arguments", "options"),
    [
        ("stream and table", {}, {"packing": False, "batch_size": 4}),
        ("table and stream", {"weights": [1, 1], "size": 60}, {}),
        ("streams", {"weights": [5, 1], "by": "tokens"}, {"share_prefixes": True, "batch_size": 3}),
    ],
    indirect=["sources"],
)
def test_a_resume_gives_the_rest_on_any_number_of_ranks(sources, arguments, options):
    def plan():
        return loader_of(Mixture(sources, **arguments), **options).plan

    whole, other, batches, states = BatchLoader(plan()), plan(), [], []
    for epoch in range(2):
        for batch in whole:
            batches.append((epoch, toy.numbers(batch)))
            states.append(json.loads(json.dumps(whole.state_dict())))
    ends = [done for done, state in enumerate(states[:-1]) if not state["position"]["rows"]]
    for done in [*range(0, len(states) - 1, len(states) // 4), *ends]:
        rest = [numbers for epoch, numbers in batches[done + 1 :] if epoch == batches[done + 1][0]]
        ranks = [BatchLoader(other, geometry) for geometry in (Geometry(), Geometry(0, 2), Geometry(1, 2))]
        for loader in ranks:
            loader.load_state_dict(states[done])
        assert list(map(toy.numbers, ranks[0])) == rest
        assert sorted(drawn(ranks[1]) + drawn(ranks[2])) == sorted(toy.flat(rest))


def test_a_resume_with_other_shares_is_refused(sources):
    next(iter(loader := loader_of(Mixture(sources, [1, 1]))))
    with pytest.raises(SFTDataError, match=r"mixture shares was \[0.5, 0.5\]"):
        loader_of(Mixture(sources, [3, 1])).load_state_dict(loader.state_dict())


def test_origins_and_sources_are_those_of_the_batches():
    mixture = Mixture({"long": {"source": LONG, "streaming": True}, "short": Dataset.from_list(SHORT)}, [2, 1])
    loader = loader_of(mixture)
    batches = list(map(toy.numbers, loader))
    for step in (0, 11, len(batches) - 1):
        expected = [("long", number) if number < 120 else ("short", number - 120) for number in batches[step]]
        assert [origin[:2] for origin in loader.origins(step)] == expected
    for span in loader.plan.spans(Position(group=3), 3):
        names = [origin.source for origin in span.examples.origins]
        assert [loader.plan.source_names[number] for number in span.sources] == names


def test_an_endless_stream_makes_an_endless_epoch_and_repeats_are_said_when_they_come():
    endless = IterableDataset.from_generator(lambda: (yield from itertools.cycle(LONG)))
    short = make_sft_dataset(SHORT, toy.tokenizer(), streaming=True)
    data = toy.data(Mixture({"long": endless, "short": short}, [3, 1]), streaming=True, buffer_size=400, batch_size=40)
    assert str(data.shares()[0]).startswith("long: about 75.0% of examples")
    assert [(share.examples_available, share.examples) for share in data.shares()] == [(None, None), (25, None)]
    with pytest.warns(UserWarning, match="repeats 'short' more than 10 times an epoch") as caught:
        numbers = drawn(itertools.islice(data.train_dataloader(), 20))
    assert len(caught) == 1
    assert len(apart(numbers)[1]) / len(numbers) == pytest.approx(0.25, abs=0.02)


def test_workers_change_no_batch(files):
    loaders = (loader_of(Mixture(list(files), [4, 1]), streaming=True, num_workers=workers) for workers in (0, 2))
    assert drawn(next(loaders)) == drawn(next(loaders))


def test_a_bad_row_is_named(files):
    with pytest.raises(SFTDataError, match=r"list, row 25: .*supervised token"):
        list(loader_of(Mixture([files[0], [*SHORT, {"input_ids": [5, 6], "labels": [-100] * 2}]]), streaming=True))


def test_lightning_trains_it_exactly_with_the_weights_of_a_prepared_source(files):
    weighted = toy.weighted(SHORT)
    mixture = Mixture([{"source": files[0], "streaming": True}, weighted], [2, 1], size=30)
    record = runs.fit(module := runs.sgd_module(), toy.data(mixture, buffer_size=8, batch_size=3), max_epochs=2)
    assert len(toy.flat(record.steps)) == 60
    toy.assert_same_weights(toy.weights(module), toy.descend(toy.model(), LONG + weighted, record.steps, runs.LR)[0])
