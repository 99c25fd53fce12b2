"""Packs of trees, measured on their tokens with sets of prefixes."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.examples import Example, Examples
from nemo_sft.packing.schedule import Geometry, Mix, PackingRules, Schedule, deal
from nemo_sft.packing.tree_schedule import TreeSchedule, work_of
from nemo_sft.packing.trees import TARGETS_PER_CELL, TOKENS_PER_CELL, SortedExamples
from nemo_sft.store.prefixes import sort_by_prefix


def sorted_examples(paths, targets=None):
    examples = Examples.join([Example(np.array(path), np.ones(len(path), bool)) for path in paths])
    targets = np.ones(len(paths), int) if targets is None else np.array(targets)
    return SortedExamples.of(sort_by_prefix(examples, examples.lengths), examples.lengths, targets)


def rules(capacity, **changes):
    return PackingRules(capacity=capacity, share_prefixes=True, **changes)


def listed(trees):
    return [trees.members[start:end].tolist() for start, end in pairwise(trees.offsets)]


def cells(paths, pack):
    nodes = {}
    for member in pack:
        node = None
        for token in paths[member]:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def questions(contexts, each, prompt=10, context=(30, 60), own=(5, 15), seed=0):
    """Shuffled. The token after the prompt numbers the context."""
    rng = np.random.default_rng(seed)
    paths = []
    for number in range(contexts):
        start = [1] * prompt + [number + 2] * int(rng.integers(*context))
        paths += [start + [10_000 + question] * int(rng.integers(*own)) for question in range(each)]
    return [paths[index] for index in rng.permutation(len(paths))]


@st.composite
def related_paths(draw):
    paths = []
    for _ in range(draw(st.integers(1, 40))):
        start = draw(st.sampled_from(paths))[: draw(st.integers(0, 60))] if paths else []
        paths.append(start + [draw(st.sampled_from([0, 1, 256, 70_000]))] * draw(st.integers(not start, 20)))
    return paths


@settings(max_examples=70, deadline=None, derandomize=True)
@given(related_paths(), st.data())
def test_every_epoch_holds_its_examples_within_every_bound(paths, data):
    lengths = np.array(list(map(len, paths)))
    targets = lengths if data.draw(st.booleans()) else np.ones(len(paths), int)
    capacity = int(lengths.max()) + data.draw(st.sampled_from([0, 1, 30, 500]))
    chosen = rules(
        capacity,
        shuffle=data.draw(st.booleans()),
        max_group_size=data.draw(st.sampled_from([None, 1, 2, 5])),
        max_segments=data.draw(st.sampled_from([None, None, 1, 3])),
    )
    copies = data.draw(st.sampled_from([1, 1, 25]))
    drawn = np.arange(len(paths)).repeat(copies)
    schedule = TreeSchedule(sorted_examples(paths, targets).drawn(drawn), chosen)
    for epoch in (0, 7):
        trees = schedule.epoch(epoch)
        packs = listed(trees)
        assert len(packs) == schedule.rows
        assert sorted(trees.members) == drawn.tolist()
        assert work_of(trees, lengths, targets)["cells"].tolist() == [cells(paths, pack) for pack in packs]
        for pack in packs:
            assert 0 < cells(paths, pack) <= capacity
            assert lengths[pack].sum() <= TOKENS_PER_CELL * capacity
            assert targets[pack].sum() <= TARGETS_PER_CELL * capacity
            assert len(pack) <= (chosen.max_segments or len(pack))


def test_contexts_stay_whole_in_full_packs_that_are_new_each_epoch():
    paths = questions(600, 5)
    schedule = TreeSchedule(sorted_examples(paths), rules(1024))
    epochs = [listed(schedule.epoch(epoch)) for epoch in (0, 1, 5)]
    least = cells(paths, range(len(paths))) + 10 * (schedule.rows - 1)
    for packs in epochs:
        assert least <= sum(cells(paths, pack) for pack in packs) < 1.005 * least
    assert schedule.rows <= least / 1024 + 2
    assert len({frozenset(pack) for packs in epochs for pack in packs}) == 3 * schedule.rows
    assert listed(TreeSchedule(sorted_examples(paths), rules(1024)).epoch(5)) == epochs[2]
    assert listed(TreeSchedule(sorted_examples(paths), rules(1024, seed=1)).epoch(0)) not in epochs


def test_without_shuffling_every_epoch_is_the_same():
    schedule = TreeSchedule(sorted_examples(questions(40, 5)), rules(256, shuffle=False))
    packs = listed(schedule.epoch(0))
    assert packs == listed(schedule.epoch(3)) == sorted(packs, key=min)


@pytest.mark.parametrize("most", [1, 2, 4])
def test_the_group_size_counts_a_context_and_not_the_system_prompt(most):
    paths = questions(400, 8, prompt=40)
    schedule = TreeSchedule(sorted_examples(paths), rules(512, max_group_size=most))
    packs = listed(schedule.epoch(0))
    together = Counter(size for pack in packs for size in Counter(paths[member][40] for member in pack).values())
    # Two groups of one context may meet by chance, as unrelated examples do.
    assert together[most] > 0.9 * together.total()
    assert sum(cells(paths, pack) for pack in packs) > 0.97 * 512 * len(packs)
    if most > 1:
        pairs = [{pair for pack in listed(schedule.epoch(n)) for pair in pairwise(pack)} for n in (0, 1)]
        assert len(pairs[0] & pairs[1]) < 0.6 * len(pairs[0])


def test_groups_that_would_leave_packs_half_empty_are_cut():
    paths = questions(200, 8, prompt=0, context=(10, 11), own=(30, 40))
    assert (
        TreeSchedule(sorted_examples(paths), rules(512)).rows
        < Schedule(sorted_examples(paths).lengths, rules(512)).rows * 0.9
    )


def test_each_of_several_long_prompts_fills_packs_of_its_own():
    paths = questions(5, 400, prompt=2, context=(200, 300), own=(20, 120))
    packs = listed(TreeSchedule(sorted_examples(paths), rules(512)).epoch(0))
    assert sum(cells(paths, pack) for pack in packs) > 0.985 * 512 * len(packs)
    assert sum(len({paths[member][2] for member in pack}) > 1 for pack in packs) < 5


@pytest.mark.parametrize("prompts", [2, 3, 10])
def test_a_few_system_prompts_fill_packs_at_any_group_size(prompts):
    paths = questions(prompts, 3000 // prompts, prompt=2, context=(300, 301), own=(20, 60))
    packs = listed(TreeSchedule(sorted_examples(paths), rules(2048, max_group_size=4)).epoch(0))
    assert sum(cells(paths, pack) for pack in packs) > 0.95 * 2048 * len(packs)


def test_with_nothing_to_share_packs_are_as_few_and_as_random_as_plain_ones():
    lengths = np.random.default_rng(0).integers(5, 200, 3000)
    paths = [[number // 50, number % 50] + [0] * (length - 2) for number, length in enumerate(lengths)]
    packs = listed(TreeSchedule(sorted_examples(paths), rules(512)).epoch(0))
    assert len(packs) <= Schedule(lengths, rules(512)).rows + 1
    assert np.mean([a // 50 == b // 50 for pack in packs for a, b in pairwise(pack)]) < 0.1


def test_one_long_prompt_with_hundreds_of_short_branches_is_bounded():
    paths = questions(1, 500, prompt=400, context=(1, 2), own=(1, 2))
    assert max(map(len, listed(TreeSchedule(sorted_examples(paths), rules(1024)).epoch(0)))) == 16 * 1024 // 402
    trained = TreeSchedule(sorted_examples(paths, [401] * 500), rules(1024))
    assert max(map(len, listed(trained.epoch(0)))) == 4 * 1024 // 401


def test_a_mixtures_draws_take_turns_in_equally_long_epochs():
    paths = questions(60, 5) + questions(3, 2, prompt=4)
    lengths = np.array(list(map(len, paths)))
    mix = Mix([lengths[:300], lengths[300:]], [100, 20], seed=0)
    schedule = TreeSchedule(sorted_examples(paths), rules(256), mix.examples)
    for epoch in range(6):
        trees = schedule.epoch(epoch)
        assert (trees.rows, sorted(trees.members)) == (schedule.rows, sorted(mix.examples(epoch)))
        assert max(cells(paths, pack) for pack in listed(trees)) <= 256


def test_draws_that_cannot_fit_are_replaced_with_a_warning():
    paths = [[1] * 50 + [number] for number in range(8)] + [[number] * 51 for number in range(2, 10)]
    schedule = TreeSchedule(sorted_examples(paths), rules(64), lambda epoch: np.arange(8) + 8 * (epoch == 99))
    with pytest.warns(UserWarning, match="epoch 99 .* those of epoch 0"):
        assert listed(schedule.epoch(99)) == [list(range(8))]


def test_ranks_are_balanced_by_what_they_compute():
    """Packs of copies hold the most tokens, and are the cheapest."""
    paths = [[number] * 100 for number in (1, 2) for _ in range(12)] + [[number] * 250 for number in (3, 4)]
    lengths, targets = np.array(list(map(len, paths))), np.ones(len(paths), int)
    trees = TreeSchedule(sorted_examples(paths), rules(256, max_segments=12)).epoch(0)
    work = work_of(trees, lengths, targets)
    assert sorted(work["cells"]) == [100, 100, 250, 250]
    assert work["cost"][work["cells"] == 250].min() > 2 * work["cost"][work["cells"] == 100].max()
    for rank in (0, 1):
        rows = deal(trees.packs, lengths, rules(256), Geometry(rank, 2, 2), costs=work["cost"])
        assert work["cells"][rows.ravel()].tolist() == [250, 100]
