"""The trainers' choice of a form on the device, in mixed precision too."""

import pytest

from tests.training import runs, toy
from tests.training.forms import LONGROPE, TEMPLATE, TRAINERS, Run, answers, chats, examples_of, network

CASES = {
    "trees": ({}, chats(4), {"chat_template": TEMPLATE}),
    "packs": ({}, answers(12), {"seq_length": 32}),
    "padded": ({"kind": "lfm2"}, answers(12), {"seq_length": 40}),
    "padded by a limit": (LONGROPE, answers(8, longest=30), {"seq_length": 64}),
}


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize("case", CASES)
def test_the_chosen_form_trains_as_one_by_one(device, tmp_path, kind, case):
    model, rows, options = CASES[case]
    run = Run(kind, tmp_path, network(**model), rows, size=2, steps=2, device=device.type, half=True, **options)

    # With its kernels installed, a hybrid may keep a pack apart on a GPU.
    assert run.forms == {case.split()[0]} or (case, device.type, run.forms) == ("padded", "cuda", {"packs"})
    start = toy.weights(network(**model))
    expected, _ = toy.descend(network(**model), examples_of(rows) if case == "trees" else rows, run.steps, runs.LR)
    assert (toy.weights(run.model) - expected).norm() < 0.15 * (expected - start).norm()
