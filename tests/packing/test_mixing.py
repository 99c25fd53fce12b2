import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nemo_sft.packing.schedule import Mix, draw_counts


def test_the_default_epoch_just_holds_every_example():
    assert draw_counts([100, 10], [1, 1], None) == [100, 100]
    assert draw_counts([100, 10], [3, 1], None) == [100, 33]
    assert draw_counts([100, 10], [99, 1], None) == [990, 10]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.integers(1, 10_000))
def test_a_given_size_is_met_exactly(weights, total):
    counts = draw_counts([1] * len(weights), weights, total)
    assert sum(counts) == total
    assert np.abs(np.array(counts) - np.array(weights) / sum(weights) * total).max() <= 1


sources = st.tuples(st.lists(st.integers(1, 50), min_size=1, max_size=20).map(np.array), st.integers(1, 45))


@given(st.lists(sources, min_size=1, max_size=3), st.integers(0, 9))
def test_examples_take_turns_and_always_fit_their_places(drawn, seed):
    lengths, counts = zip(*drawn, strict=True)
    mix, joined = Mix(lengths, counts, seed), np.concatenate(lengths)
    bounds = np.cumsum([len(source) for source in lengths])[:-1]
    seen = np.zeros(len(joined), int)
    for epoch in range(6):
        examples = mix.examples(epoch)
        assert (joined[examples] <= mix.lengths).all()
        assert mix.lengths.sum() - joined[examples].sum() <= sum(np.ptp(source) for source in lengths)
        now = np.bincount(examples, minlength=len(joined))
        seen += now
        assert [part.sum() for part in np.split(now, bounds)] == list(counts)
        assert all(np.ptp(part) <= 1 for totals in (now, seen) for part in np.split(totals, bounds))
