"""What one process can tell of sequence parallelism and of stated ranks. tests/engines runs them."""

import pytest
import torch

from nemo_sft import PackedTrainer
from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.isolation import require_pieces
from tests.training import runs, toy

ROWS = toy.rows(30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_parallel": 0}, "sequence_parallel"),
        ({"sequence_parallel": True}, "sequence_parallel"),
        ({"sequence_parallel": 2, "packing": False}, "Pass packing=True"),
        ({"sequence_parallel": 2, "packing": "by_length"}, "Pass packing=True"),
        ({"sequence_parallel": 2, "layout": "megatron"}, "give data_parallel_rank"),
        ({"data_parallel_rank": 0}, "Give both"),
        ({"data_parallel_rank": 2, "data_parallel_size": 2}, "counts from 0"),
        ({"data_parallel_rank": 0, "data_parallel_size": 2, "sequence_parallel": 2}, "groups the ranks itself"),
    ],
)
def test_settings_that_cannot_apply_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        toy.data(ROWS, **options)


def test_too_few_processes_are_refused(tmp_path):
    with pytest.raises(OptionError, match="a multiple of 2 processes, and this run has 1"):
        runs.fit(runs.sgd_module(), toy.data(ROWS, sequence_parallel=2), max_steps=1)
    with pytest.raises(OptionError, match="a multiple of 2 processes, and this run has 1"):
        runs.packed_trainer(tmp_path, ROWS, sequence_parallel=2)


@pytest.mark.parametrize("name", ["cp_size", "sp_size"])
@pytest.mark.parametrize("launched", [False, True])
def test_the_stock_settings_are_refused_for_ours(tmp_path, monkeypatch, name, launched):
    arguments = runs.training_arguments(tmp_path)
    if launched:
        monkeypatch.setenv(f"PARALLELISM_CONFIG_{name.upper()}", "4")
    elif name in getattr(
        kind := getattr(pytest.importorskip("accelerate"), "ParallelismConfig", None), "__annotations__", ()
    ):
        arguments.parallelism_config = kind(**{name: 4})
    else:
        pytest.skip("this release of accelerate has no such setting")
    with pytest.raises(OptionError, match=f"{name}=4.*sequence_parallel=4"):
        PackedTrainer(toy.model(), arguments, None, ROWS, None, toy.tokenizer())


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"has_images": True}, "has images"),
        ({"has_images": False, "packed_attention": False}, "packed_attention=False"),
    ],
)
def test_images_and_other_attention_cannot_be_shared(facts, message):
    with pytest.raises(OptionError, match=message):
        require_pieces(toy.model(), **facts)


@pytest.mark.parametrize("layout", ["hf", "nemo", "megatron"])
def test_stated_ranks_together_take_the_steps_of_one(layout):
    def steps(**options):
        batches = toy.data(ROWS, layout=layout, **options).train_dataloader()
        return [toy.numbers({"inputs": batch.get("input_ids", batch.get("tokens"))}) for batch in batches]

    shares = [steps(data_parallel_rank=rank, data_parallel_size=3) for rank in range(3)]
    assert [sorted(toy.flat(parts)) for parts in zip(*shares, strict=True)] == list(map(sorted, steps(batch_size=3)))


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 3}, {"packing": "by_length"}, {"streaming": True, "buffer_size": 25}]
)
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_resumed_rank_gets_the_packs_that_it_would_have_had(tmp_path, options, ranks):
    """Else each pack would meet another rank's draws of dropout."""
    source = toy.write_files(tmp_path, toy.rows(120), [20] * 6)

    def loader():
        return toy.data(source, data_parallel_rank=1, data_parallel_size=ranks, **options).train_dataloader()

    whole = loader()
    seen = [(toy.numbers(batch), whole.state_dict()) for batch in whole]
    assert len(seen) > 4
    for done, (_, state) in enumerate(seen[:-1], 1):
        (resumed := loader()).load_state_dict(state)
        assert list(map(toy.numbers, resumed)) == [numbers for numbers, _ in seen[done:]]


def test_a_module_that_is_compiled_whole_trains_exactly():
    module = torch.compile(runs.sgd_module(), backend="eager")
    record = runs.fit(module, toy.data(ROWS, ROWS[:2]), max_steps=2)
    toy.assert_same_weights(toy.weights(module), toy.descend(toy.model(), ROWS, record.steps, runs.LR)[0])
