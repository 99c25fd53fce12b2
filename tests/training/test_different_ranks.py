"""Two real processes that hold different data both stop, and say why."""

import pytest

from tests.training import different_ranks, launching

every_loop = pytest.mark.parametrize("loop", ["lightning", "hf", "own_loop"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launching.launch(different_ranks.__name__, "all", tmp_path_factory.mktemp("ranks"))[1]


@every_loop
@pytest.mark.parametrize(
    ("case", "role", "cause"),
    [
        ("order", "training", "data fingerprint"),
        ("sharded", "training", "number of examples is [24] on rank 0 and [23] on rank 1"),
        ("seed", "training", "seed is 0 on rank 0 and 1 on rank 1"),
        ("validation", "evaluation", "data fingerprint"),
        ("named validation", "evaluation", "data fingerprint"),
        ("stream", "training", "first rows"),
        ("validation stream", "evaluation", "first rows"),
    ],
)
def test_both_ranks_stop_before_the_first_step(ranks, loop, case, role, cause):
    assert ranks[0][loop, case] == ranks[1][loop, case]
    message, batches = ranks[0][loop, case]
    assert batches == 0
    assert all(part in message for part in (f"different {role} data", cause, "shuffle()", "the same seed"))


@every_loop
@pytest.mark.parametrize("case", ["later in a stream", "shorter stream"])
def test_streams_stop_where_they_part(ranks, loop, case):
    assert ranks[0][loop, case] == ranks[1][loop, case]
    message, batches = ranks[0][loop, case]
    assert batches > 0
    assert "the stream from pack" in message


@every_loop
@pytest.mark.parametrize("case", ["same", "same stream", "unused seed"])
def test_ranks_that_agree_train(ranks, loop, case):
    for message, batches in (rank[loop, case] for rank in ranks):
        assert message is None
        assert batches > 0


def test_a_look_on_one_rank_hangs_nothing_and_later_loaders_are_still_compared(ranks):
    assert sorted(ranks[0]["look"] + ranks[1]["look"]) == list(range(24))
    assert ranks[0]["last"] == ranks[1]["last"]
    assert "different training data" in ranks[0]["last"][0]
