from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.packing.packer import row_sums, select_rows
from nemo_sft.packing.schedule import Geometry, PackingRules, Schedule, deal

CAPACITY = 24
lengths_lists = st.lists(st.integers(1, CAPACITY), min_size=1, max_size=60).map(np.array)
all_rules = st.builds(
    PackingRules,
    capacity=st.just(CAPACITY),
    packing=st.sampled_from([True, "first_fit", False]),
    batch_size=st.integers(1, 3),
    shuffle=st.booleans(),
    seed=st.integers(0, 9),
    max_segments=st.none() | st.integers(1, 5),
)


def listed(packs):
    return [packs.members[start:end].tolist() for start, end in pairwise(packs.offsets)]


@settings(max_examples=200)
@given(lengths_lists, all_rules, st.integers(1, 5))
def test_every_epoch_has_each_example_once_in_the_same_number_of_rows(lengths, rules, group):
    schedule = Schedule(lengths, rules)
    for epoch in range(4):
        packs = schedule.epoch(epoch, group)
        assert sorted(packs.members) == list(range(len(lengths)))
        assert len(listed(packs)) == schedule.rows
        assert max(lengths[row].sum() for row in listed(packs)) <= CAPACITY
        assert max(map(len, listed(packs))) <= (rules.max_segments or CAPACITY)
    assert listed(Schedule(lengths, rules).epoch(3, group)) == listed(packs)


@settings(max_examples=80)
@given(lengths_lists, all_rules, st.integers(1, 4), st.integers(1, 3), st.data())
def test_ranks_share_out_exactly_the_rows_of_each_step(lengths, rules, world_size, accumulation, data):
    step_rows = world_size * accumulation * rules.batch_size
    epoch = Schedule(lengths, rules).epoch(0, step_rows)
    count = len(epoch.offsets) - 1
    done = data.draw(st.integers(0, (count - 1) // rules.batch_size)) * rules.batch_size
    rest = select_rows(epoch, np.arange(done, count))
    geometries = [Geometry(rank, world_size, accumulation) for rank in range(world_size)]
    dealt = np.stack([deal(rest, lengths, rules, geometry, done % step_rows) for geometry in geometries], axis=1)
    assert len(dealt) == -(-count // (world_size * rules.batch_size)) - done // step_rows * accumulation
    for step, start in enumerate(range(0, len(dealt), accumulation), done // step_rows):
        places = dealt[start : start + accumulation]
        expected = range(max(step * step_rows, done), min((step + 1) * step_rows, count))
        assert sorted(places[places >= 0] + done) == list(expected)


@pytest.mark.parametrize("packing", [True, "first_fit", False])
def test_seeds_and_epochs_all_give_other_orders(packing):
    lengths = np.random.default_rng(0).integers(10, 200, 500)
    orders = {
        tuple(Schedule(lengths, PackingRules(capacity=512, packing=packing, seed=seed)).epoch(epoch, 4).members)
        for seed in range(3)
        for epoch in range(3)
    }
    assert len(orders) == 9


@pytest.mark.parametrize("cap", [None, 3, 5])
@pytest.mark.parametrize("packing", [True, "first_fit"])
def test_packs_get_new_members(packing, cap):
    lengths = np.random.default_rng(0).integers(10, 200, 3000)
    schedule = Schedule(lengths, PackingRules(capacity=512, packing=packing, max_segments=cap))
    epochs = [set(map(frozenset, listed(schedule.epoch(epoch, 1)))) for epoch in range(5)]
    assert max(len(before & after) for before, after in pairwise(epochs)) < 0.05 * schedule.rows


def test_padded_rows_are_grouped_by_length_without_drift():
    lengths = np.random.default_rng(0).integers(10, 500, 20_000)
    steps = lengths[Schedule(lengths, PackingRules(capacity=None, packing=False)).epoch(0, 8).members].reshape(-1, 8)
    assert steps.sum() / (8 * steps.max(axis=1).sum()) > 0.95
    widths = steps.max(axis=1)
    assert abs(np.corrcoef(widths[:-1], widths[1:])[0, 1]) < 0.1


def test_dealing_balances_attention_cost():
    lengths = np.random.default_rng(0).lognormal(5, 1, 20_000).clip(2, 2048).astype(int)
    rules = PackingRules(capacity=2048, batch_size=2)
    packs = Schedule(lengths, rules).epoch(0, 1)
    packs = select_rows(packs, np.arange((len(packs.offsets) - 1) // 16 * 16))
    cost = row_sums(packs, lengths**2)
    dealt = np.stack([cost[deal(packs, lengths, rules, Geometry(rank, 4, 2))].reshape(-1, 4) for rank in range(4)])
    in_turn = cost.reshape(-1, 4, 4).transpose(1, 0, 2)

    def waiting(costs):
        return costs.sum(axis=2).max(axis=0).sum() / (costs.sum() / 4) - 1

    assert waiting(dealt) < 0.6 * waiting(in_turn)
