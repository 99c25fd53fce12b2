import tracemalloc
from bisect import bisect_left, insort
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import SFTDataError
from nemo_sft.packing import packer
from nemo_sft.packing.packer import first_fit, plan_packs


def as_lists(packs):
    return [packs.members[start:end].tolist() for start, end in pairwise(packs.offsets)]


def valid_plan(lengths, capacity, seed=0, cap=None):
    packs = as_lists(plan_packs(lengths, capacity, None if seed is None else np.random.default_rng(seed), cap))
    assert all(len(pack) <= (cap or capacity) for pack in packs)
    assert sorted(member for pack in packs for member in pack) == list(range(len(lengths)))
    assert all(0 < sum(int(lengths[member]) for member in pack) <= capacity for pack in packs)
    return packs


def best_fit_decreasing(lengths, capacity):
    rooms = []
    for length in sorted(map(int, lengths), reverse=True):
        at = bisect_left(rooms, length)
        insort(rooms, (rooms.pop(at) if at < len(rooms) else capacity) - length)
    return len(rooms)


def chat_lengths(count):
    return np.random.default_rng(0).gamma(2.2, 170, count).astype(np.int32).clip(0, 1980) + 65


@st.composite
def problems(draw):
    capacity = draw(st.integers(1, 300))
    shortest = draw(st.integers(1, capacity))
    return draw(st.lists(st.integers(shortest, draw(st.integers(shortest, capacity))), max_size=80)), capacity


@settings(max_examples=200)
@given(problems(), st.none() | st.integers(0, 9))
def test_any_input_is_packed_whole_and_about_as_well_as_best_fit_decreasing(problem, seed):
    lengths, capacity = problem
    assert len(valid_plan(np.array(lengths), capacity, seed)) <= best_fit_decreasing(lengths, capacity) + 1


def first_fit_decreasing(lengths, capacity, cap):
    packs = []
    for length in sorted(lengths, reverse=True):
        pack = next((pack for pack in packs if len(pack) < cap and sum(pack) + length <= capacity), None)
        packs.append([length]) if pack is None else pack.append(length)
    return len(packs)


@settings(max_examples=300)
@given(problems(), st.none() | st.integers(0, 9), st.integers(1, 8))
def test_a_capped_plan_is_no_worse_than_first_fit_decreasing(problem, seed, cap):
    lengths, capacity = problem
    assert len(valid_plan(np.array(lengths), capacity, seed, cap)) <= first_fit_decreasing(lengths, capacity, cap)


@given(problems(), st.none() | st.integers(0, 9))
def test_a_cap_that_no_pack_passes_changes_nothing(problem, seed):
    lengths, capacity = np.array(problem[0]), problem[1]
    free = valid_plan(lengths, capacity, seed)
    assert valid_plan(lengths, capacity, seed, max(map(len, free), default=1)) == free


@pytest.mark.parametrize(("capacity", "cap"), [(2048, 3), (2048, 4), (2048, 5), (2048, 7), (8192, 18), (8192, 19)])
def test_capped_chat_lengths_take_nearly_the_fewest_packs_possible(capacity, cap):
    lengths = chat_lengths(20_000)
    assert len(valid_plan(lengths, capacity, 0, cap)) <= 1.002 * max(lengths.sum() / capacity, len(lengths) / cap) + 1


def test_first_fit_passes_over_a_row_that_has_all_its_segments():
    assert as_lists(first_fit([1, 1, 1, 8, 1, 1], 10, 2, max_segments=2)) == [[0, 1], [2, 3], [4, 5], []]


def test_a_capacity_that_is_no_power_of_two():
    assert valid_plan([5, 4, 4, 5], 9, None) == [[0, 1], [2, 3]]
    assert len(valid_plan(np.tile([5, 4, 4, 5], 5000), 9)) == 10_000


@pytest.mark.parametrize("seed", range(3))
def test_chat_lengths_take_the_fewest_packs_possible(seed):
    lengths = chat_lengths(30_000)
    assert len(valid_plan(lengths, 2048, seed)) == -(-lengths.sum() // 2048) < best_fit_decreasing(lengths, 2048)


@pytest.mark.parametrize("capacity", [512, 3000, 32768, 131072])
def test_long_tailed_lengths(capacity):
    lengths = (np.random.default_rng(0).lognormal(np.log(capacity / 20), 1.3, 5000).astype(int) + 2).clip(0, capacity)
    assert len(valid_plan(lengths, capacity)) <= -(-lengths.sum() // capacity) + 1


@pytest.mark.parametrize(
    ("lengths", "capacity"),
    [
        (np.random.default_rng(0).normal(190, 50, 5000).astype(int).clip(40), 512),
        (np.random.default_rng(0).integers(500, 700, 5000), 2048),
        (np.random.default_rng(0).integers(1, 2049, 5000), 2048),
        (np.random.default_rng(0).integers(1, 100, 5000) * 8, 1001),
        (np.repeat([51, 27, 26, 23], [600, 600, 600, 1200]), 100),
        (np.ones(5000, np.int8), 10**12),
    ],
)
def test_awkward_lengths(lengths, capacity):
    assert len(valid_plan(lengths, capacity)) <= best_fit_decreasing(lengths, capacity)


@pytest.mark.parametrize("count", [200, 20_000])
def test_packs_have_new_members_every_epoch_and_the_same_for_a_seed(count):
    lengths = chat_lengths(count)
    first, again, second = (valid_plan(lengths, 2048, seed) for seed in (0, 0, 1))
    assert first == again
    pairs = [{pair for pack in packs for pair in combinations(sorted(pack), 2)} for packs in (first, second)]
    assert len(pairs[0] & pairs[1]) < (0.15 if count == 200 else 0.01) * len(pairs[0])


@pytest.mark.parametrize("block", [1 << 21, 7000])
def test_lengths_do_not_drift_over_an_epoch_even_if_the_data_is_sorted(block, monkeypatch):
    monkeypatch.setattr(packer, "_PLANNED_TOGETHER", block)
    lengths = np.sort(chat_lengths(30_000))
    order = [member for pack in valid_plan(lengths, 2048) for member in pack]
    assert [tenth.mean() for tenth in np.split(lengths[order], 10)] == pytest.approx([lengths.mean()] * 10, rel=0.05)
    assert len(valid_plan(lengths, 2048, None)) <= lengths.sum() / 2048 + -(-len(lengths) // block)


def test_memory_is_a_few_bytes_an_example_beyond_one_block(monkeypatch):
    monkeypatch.setattr(packer, "_PLANNED_TOGETHER", 50_000)
    lengths = np.random.default_rng(0).integers(1, 20, 1_000_000).astype(np.int32)
    tracemalloc.start()
    plan_packs(lengths, 50, np.random.default_rng(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * len(lengths)


def test_first_fit_closes_all_open_rows_when_an_example_fits_none():
    assert as_lists(first_fit([6, 6, 3, 4, 2, 9], 10, 2)) == [[0, 2], [1, 3], [4], [5]]
    assert as_lists(first_fit([6, 3], 10, 3)) == [[0, 1], [], []]
    assert as_lists(first_fit([], 10, 2)) == []


@pytest.mark.parametrize("bad", [0, 11])
def test_an_example_that_fits_no_pack_is_refused(bad):
    with pytest.raises(SFTDataError, match=f"Example 1 has {bad} tokens"):
        plan_packs([5, bad], 10, None)
    with pytest.raises(SFTDataError, match=f"Example 1 has {bad} tokens"):
        first_fit([5, bad], 10, 2)
