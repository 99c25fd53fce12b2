"""Two real processes, over gloo on the loopback interface."""

import signal
from functools import partial

import pytest
import torch

from tests.pairs import toy as pairs
from tests.training import forms, launching, runs, toy, two_ranks
from tests.training.two_ranks import EXAMPLES, SCENARIOS

launch = partial(launching.launch, two_ranks.__name__)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def alone(folder):
    return {
        "lightning": two_ranks.long_run(two_ranks.saver(folder / "one", 3)),
        "hf": two_ranks.hf_long_run(folder / "hf-one"),
    }


@pytest.fixture(scope="module")
def ranks(folder, alone):
    # One rank may see the other die before it reaches its own kill.
    codes, results = launch("before", folder, exit_codes=(-signal.SIGKILL, 1), fresh=[1])
    assert -signal.SIGKILL in codes
    return results


def global_steps(ranks, key):
    return [sorted(mine + yours) for mine, yours in zip(*(rank[key]["steps"] for rank in ranks), strict=True)]


def assert_exact(ranks, key, examples, sharded=False):
    steps, count = global_steps(ranks, key), len(examples)
    assert sorted(toy.flat(steps)[:count]) == sorted(toy.flat(steps)[count:]) == list(range(count))
    assert ranks[0][key]["batches"] == ranks[1][key]["batches"]
    reference = toy.model()
    weights, losses = toy.descend(reference, examples, steps, runs.LR)
    for result in (rank[key] for rank in ranks):
        assert result["losses"] == pytest.approx(losses, rel=1e-4)
        assert result["val_loss"] == pytest.approx(toy.token_mean(reference, examples).item(), rel=1e-5)
        if not sharded:
            toy.assert_same_weights(result["weights"], weights)


@pytest.mark.parametrize("trainer", ["lightning", "hf"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks_train_and_validate_each_example_once_with_exact_gradients(ranks, trainer, name):
    assert_exact(ranks, (trainer, name), SCENARIOS[name][0])


@pytest.mark.parametrize("name", ["packed", "padded", "stream", "trees"])
def test_two_ranks_take_the_steps_of_one_rank_with_big_batches(ranks, folder, name):
    _, settings, accumulation = SCENARIOS[name]
    settings = settings | {"batch_size": 2 * accumulation * settings.get("batch_size", 1), "num_workers": 0}
    loader, steps = toy.data(two_ranks.source(folder, name), **settings).train_dataloader(), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        steps += [sorted(toy.numbers(batch)) for batch in loader]
    assert global_steps(ranks, ("lightning", name)) == global_steps(ranks, ("hf", name)) == steps


@pytest.mark.parametrize("trainer", ["lightning", "hf"])
@pytest.mark.parametrize("form", two_ranks.CHOSEN)
def test_two_ranks_agree_on_a_form_and_train_it_exactly(ranks, trainer, form):
    name, rows = two_ranks.CHOSEN[form]
    examples, steps = forms.examples_of(rows) if form == "rows" else rows, global_steps(ranks, (trainer, form))
    assert sorted(toy.flat(steps)) == list(range(len(examples)))
    for rank in ranks:
        toy.assert_same_weights(
            rank[trainer, form]["weights"], toy.descend(forms.network(name), examples, steps, runs.LR)[0]
        )


def test_two_ranks_descend_the_mean_dpo_loss_of_each_steps_pairs(ranks):
    steps, adapted = global_steps(ranks, "dpo"), pairs.dpo_module().model
    assert sorted(toy.flat(steps)) == list(range(2 * len(two_ranks.PAIRS)))
    assert sum(rank["dpo"]["fillers"] for rank in ranks) == 1
    optimizer = torch.optim.SGD([weight for weight in adapted.parameters() if weight.requires_grad], lr=runs.LR)
    for step in steps:
        optimizer.zero_grad()
        pairs.dpo_loss(adapted, [two_ranks.PAIRS[number // 2] for number in step[::2]]).backward()
        optimizer.step()
    for rank in ranks:
        toy.assert_same_weights(rank["dpo"]["weights"], toy.weights(adapted))
        assert rank["dpo"]["val_loss"] == pytest.approx(pairs.dpo_loss(adapted, two_ranks.PAIRS).item(), rel=1e-4)


@pytest.mark.parametrize("run", ["lightning", "lightning stream", "hf", "hf predictions"])
def test_two_ranks_give_each_source_the_loss_that_it_has_alone(ranks, run):
    overall, each = ("eval_loss", "eval_{}_loss") if run.startswith("hf") else ("val_loss", "val_loss/{}")
    sources = {each.format(name): rows for name, rows in two_ranks.NAMED.items()}
    for key, rows in (sources | {overall: toy.flat(sources.values())}).items():
        expected = pytest.approx(toy.token_mean(toy.model(), rows).item(), rel=1e-5)
        assert [rank["named"][run][key] for rank in ranks] == [expected, expected]


def test_a_killed_run_resumes_to_the_same_weights(ranks, folder):
    _, resumed = launch("after", folder)
    for before, after in zip(ranks, resumed, strict=True):
        for whole, rest, done in [("whole", "resumed", two_ranks.KILLED_AFTER - 1), ("hf whole", "hf resumed", 6)]:
            assert after[rest]["steps"] == before[whole]["steps"][done:] != []
            assert torch.equal(after[rest]["weights"], before[whole]["weights"])


def assert_continues(done, rest, epochs):
    numbers, count = toy.flat(done) + toy.flat(rest), len(EXAMPLES)
    assert len(numbers) == epochs * count
    assert all(sorted(numbers[start : start + count]) == list(range(count)) for start in range(0, len(numbers), count))


def assert_decays_to_the_end(rates):
    assert rates[-2] == pytest.approx(2 * rates[-1])
    assert rates[-1] > 0


def test_two_ranks_continue_the_run_of_one(ranks, alone):
    assert_continues(alone["lightning"]["steps"][:3], global_steps(ranks, "from one rank"), epochs=3)
    assert_decays_to_the_end(ranks[0]["from one rank"]["rates"])
    assert_continues(alone["hf"]["steps"][:3], global_steps(ranks, "hf from one rank"), epochs=2)


@pytest.mark.parametrize("done", [2, 6, 8])
def test_one_rank_continues_the_run_of_two(ranks, folder, done):
    rest = two_ranks.long_run(ckpt_path=folder / "two" / f"{done}.ckpt")
    assert_continues(global_steps(ranks, "whole")[:done], rest["steps"], epochs=3)
    assert_decays_to_the_end(rest["rates"])


@pytest.mark.parametrize("done", [3, 6])
def test_one_rank_continues_the_packedtrainer_run_of_two(ranks, folder, tmp_path, done):
    rest = two_ranks.hf_long_run(tmp_path, folder / "hf-two" / f"checkpoint-{done}")
    assert_continues(global_steps(ranks, "hf whole")[:done], rest["steps"], epochs=2)
