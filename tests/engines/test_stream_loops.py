"""Four real processes share the encoding of a stream, and get the batches that each would have made alone."""

import pytest

from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from tests.engines import stream_loops
from tests.engines.stream_loops import STREAM, loader_of, plain
from tests.images.families import picture
from tests.training import launching, toy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    picture(0).save((folder := tmp_path_factory.mktemp("ranks")) / "picture.png")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return launching.launch(stream_loops.__name__, "all", folder, ranks=4)[1]


@pytest.fixture(scope="module")
def cases(folder):
    return stream_loops.cases(folder / "alone", folder)


def alone(source, rank, world_size=4, **options):
    return list(map(plain, loader_of(source, Geometry(rank, world_size), **options | {"num_workers": 0})))


@pytest.mark.filterwarnings("ignore:.*dropped")
@pytest.mark.parametrize(
    "case", ["files", "workers", "padded", "trees", "parquet", "transform", "drops", "images", "mixture"]
)
def test_each_rank_encodes_its_share_and_has_its_usual_batches(ranks, cases, case):
    source, options = cases[case]
    for rank, results in enumerate(ranks):
        batches, encoded = results[case]
        assert batches == alone(source, rank, **options) != []
        share = [] if case == "workers" else range(rank, 24, 4)
        assert set(encoded) == {4 * chunk if case == "parquet" else chunk for chunk in share}


def test_the_first_rank_warns_of_a_row_that_another_encoded_under_its_own_file_name(ranks):
    (said,) = ranks[0]["drops", "warnings"]
    assert "all-data-0/drops/10.jsonl, row 1, line 2 is dropped (no_supervision)" in said
    assert not any(results["drops", "warnings"] for results in ranks[1:])


def test_a_transform_with_a_state_sees_every_row_in_order(ranks):
    numbers = toy.flat(toy.flat(toy.flat(batch["input_ids"]) for batch in results["state"][0]) for results in ranks)
    # The first chunk is transformed once more beforehand, to compare the ranks.
    found = sorted(number for number in numbers if number >= toy.FIRST_NUMBER)
    assert found == list(range(found[0], found[0] + 96))


@pytest.mark.parametrize(
    ("case", "kind", "message"),
    [
        ("bad row", "NoSupervisionError", "all-data-{}/bad/17.jsonl, row 2, line 3"),
        ("bad row with workers", "NoSupervisionError", "all-data-{}/bad/17.jsonl, row 2, line 3"),
        ("transform", "SFTDataError", "17.jsonl, row 2, line 3: transform raised ZeroDivisionError"),
        ("reading", "OSError", "The connection was lost."),
        ("bad row on one rank", None, "all-data-2/one/17.jsonl, row 2, line 3"),
        ("other row on one rank", "SFTDataError", "The ranks hold different training data"),
        ("other parquet on one rank", "SFTDataError", "The ranks hold different training data"),
    ],
)
def test_a_fault_stops_every_rank_at_the_same_step_with_its_message(ranks, case, kind, message):
    kinds, messages, steps = zip(*(results["faults"][case] for results in ranks), strict=True)
    assert kind is None or set(kinds) == {kind}
    assert all(message.format(rank) in said for rank, said in enumerate(messages))
    assert len(set(steps)) == 1
    assert steps[0] > 0


def test_a_look_on_one_rank_and_a_pass_that_is_broken_off_change_nothing(ranks):
    assert all(results["look"] == results["files"][0] for results in ranks)


def test_nothing_piles_up_in_the_store(ranks):
    early, late, at_the_end = ranks[0]["growth"]
    assert at_the_end < late == early


def test_validation_streams_that_are_open_at_once_are_each_shared(ranks, cases, tmp_path):
    files = cases["files"][0]
    named = {"a": files, "b": stream_loops.write(tmp_path, stream_loops.ROWS[::-1])}
    plan = toy.data(files, named, **STREAM).val_dataloader().plan
    for rank, results in enumerate(ranks):
        batches, encoded = results["validation"]
        assert batches == list(map(plain, BatchLoader(plan, Geometry(rank, 4), evaluation=True)))
        assert sorted(encoded) == sorted([*range(rank, 24, 4)] * 2)


def test_processes_may_have_the_same_rank_or_read_nothing(ranks, cases):
    for process, results in enumerate(ranks):
        assert results["replicas"][0] == alone(cases["files"][0], process // 2, 2)
    for rank, results in enumerate((ranks[0], ranks[3])):
        assert results["some read"] == (alone(cases["files"][0], rank, 2), list(range(rank, 24, 2)))


def test_a_parcel_may_be_larger_than_the_stores_limit(ranks):
    assert {results["parcel"] for results in ranks} == {(True, None, None)}


def test_ranks_that_meet_in_a_file_leave_their_chunks_beside_it(tmp_path, cases):
    for rank, results in enumerate(launching.launch(stream_loops.__name__, "file", tmp_path, ranks=4)[1]):
        assert results["files"] == (alone(cases["files"][0], rank), list(range(rank, 24, 4)))
        assert results["parcel"] == (True, None, None)
        assert results["bytes"] < 1 << 20
    assert not list(tmp_path.glob("store.*"))
