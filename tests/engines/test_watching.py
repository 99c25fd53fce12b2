"""Two real ranks log the figures of all their batches, and answer sample prompts however the weights are sharded."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nemo_sft.modeling.models import is_sharded
from nemo_sft.serving.folder import gathered_state
from tests.images.test_ranks import STRATEGIES
from tests.training import runs, toy, watched
from tests.training.launching import launch
from tests.training.test_sample_replies import greedy
from tests.training.watched import LIGHTNING, ROWS, TRANSFORMERS, expected_logs, mixture, network

# FSDP2 records events on its streams, which the CPU's lack in older releases of torch.
KINDS = [kind for kind in STRATEGIES if kind != "fsdp2" or hasattr(torch.cpu.Stream, "record_event")]
LORA = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
WEIGHTED = toy.weighted(ROWS)
# The epoch's last step has one batch, so the second rank then has a filler.
FORM = {"packing": False}


def in_lightning(kind, lora):
    torch.manual_seed(0)
    module = runs.sgd_module(network(), sample_replies=3, lora=LORA if lora else None)
    settings = {"devices": 2, "strategy": STRATEGIES[kind](), "accumulate_grad_batches": 2}
    # The second epoch trains after an evaluation.
    steps, logs = watched.in_lightning(module, toy.data(mixture(WEIGHTED), mixture(), **FORM), max_epochs=2, **settings)
    root = module.trainer.strategy.model if kind == "fsdp1" else module
    state = gathered_state(root, keep=True) if is_sharded(module) else module.state_dict()
    found = {"accuracies": watched.accuracies(module.trainer.callback_metrics), "texts": module.trainer.logger.texts}
    return found | {"steps": steps, "logs": logs, "weights": dict(state)}


def in_packedtrainer(folder, **arguments):
    arguments |= {"gradient_accumulation_steps": 2, "logging_steps": 1, "num_train_epochs": 2, "eval_strategy": "epoch"}
    options = {"eval_dataset": mixture(), "sample_replies": 3} | FORM
    (trainer := runs.packed_trainer(folder, mixture(WEIGHTED), network(), arguments, **options)).train()
    if trainer.is_world_process_zero():  # A program's own log, on one rank, waits for no other.
        trainer.log({"loss": 0.0})
        trainer.state.log_history.pop()
    evaluation = [entry for entry in trainer.state.log_history if "eval_loss" in entry][-1]
    return {"steps": trainer.steps, "logs": watched.logs_of(trainer), "accuracies": watched.accuracies(evaluation)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """DeepSpeed replaces torch's `linear` for good, so it has its own processes."""
    folder = tmp_path_factory.mktemp("watching")
    parts = [launch(__name__, part, folder, DS_ACCELERATOR="cpu")[1] for part in ("torch", "zero")]
    return [one | other for one, other in zip(*parts, strict=True)]


def assert_figures(found, names, *evaluation):
    steps = [one + other for one, other in zip(*(rank["steps"] for rank in found), strict=True)]
    assert [] in found[1]["steps"]
    assert found[0]["logs"] == expected_logs(steps, names, WEIGHTED)
    toy.descend(model := network(), WEIGHTED, steps, runs.LR)
    assert found[0]["accuracies"] == found[1]["accuracies"] == watched.expected_accuracies(model, *evaluation)


@pytest.mark.parametrize("kind", KINDS)
def test_lightnings_figures(ranks, kind):
    assert_figures([rank[kind, False] for rank in ranks], LIGHTNING, "val_token_accuracy", "val_token_accuracy/{}")


@pytest.mark.parametrize("kind", ["hf ddp", "hf zero3"])
def test_packedtrainers_figures(ranks, kind):
    names = "eval_mean_token_accuracy", "eval_{}_mean_token_accuracy"
    assert_figures([rank[kind] for rank in ranks], TRANSFORMERS, *names)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_first_rank_shows_the_whole_models_replies(ranks, kind, lora):
    first, second = (rank[kind, lora] for rank in ranks)
    (module := runs.sgd_module(network(), lora=LORA if lora else None)).load_state_dict(first["weights"], strict=False)
    assert second["texts"] == []
    for text, numbers in zip(first["texts"][-1], watched.SOURCES.values(), strict=True):
        ids, start = ROWS[numbers[0]]["input_ids"], ROWS[numbers[0]]["labels"].count(-100)
        reply = greedy(module.model.eval(), ids[:start], 2 * (len(ids) - start))
        assert text["reply"].partition(" [cut")[0] == toy.tokenizer().decode(reply)


if __name__ == "__main__":
    part, folder = sys.argv[1], Path(sys.argv[2])
    kinds = [kind for kind in KINDS if ("zero" in kind) == (part == "zero")]
    cases = {(kind, lora): partial(in_lightning, kind, lora) for kind in kinds for lora in (False, True)}
    if part == "torch":
        cases["hf ddp"] = partial(in_packedtrainer, folder, ddp_backend="gloo")
    else:
        config = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        config |= {"zero_optimization": {"stage": 3}, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
        cases["hf zero3"] = partial(in_packedtrainer, folder, deepspeed=config, use_cpu=False)
    results = {}
    for name, case in cases.items():
        print(name, flush=True)
        results[name] = case()
    torch.save(results, folder / f"{part}-{dist.get_rank()}.pt")
