"""Two real ranks log the figures of all their batches, and answer sample prompts however the weights are sharded."""

import io
import logging
import re
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.models import is_sharded
from nemo_sft.serving.folder import gathered_state
from tests.engines import sharding
from tests.training import runs, tiled_ranks, toy, watched
from tests.training.heads import HEADS, made_up, small_tiles
from tests.training.launching import launch
from tests.training.test_sample_replies import greedy
from tests.training.watched import LIGHTNING, ROWS, TRANSFORMERS, expected_logs, mixture, network

KINDS = ["ddp", "shared packs", "fsdp1", *sharding.ENGINES]
OF_PACKEDTRAINER = [kind for kind in KINDS if kind not in ("fsdp1", "zero2")]
LORA = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
WEIGHTED = toy.weighted(ROWS)


def form(kind):
    """Unless packs are shared, the epoch's last step has one batch, so the second rank then has a filler."""
    return {"sequence_parallel": 2} if kind == "shared packs" else {"packing": False}


def in_lightning(kind, lora):
    torch.manual_seed(0)
    module = runs.sgd_module(network(), sample_replies=3, lora=LORA if lora else None)
    strategy = "ddp" if kind == "shared packs" else sharding.strategy(kind)
    settings = {"devices": 2, "strategy": strategy, "accumulate_grad_batches": 2}
    # The second epoch trains after an evaluation.
    steps, logs = watched.in_lightning(
        module, toy.data(mixture(WEIGHTED), mixture(), **form(kind)), max_epochs=2, **settings
    )
    root = module.trainer.strategy.model if kind == "fsdp1" else module
    state = gathered_state(root, keep=True) if is_sharded(module) else module.state_dict()
    found = {"accuracies": watched.accuracies(module.trainer.callback_metrics), "texts": module.trainer.logger.texts}
    return found | {"steps": steps, "logs": logs, "weights": dict(state)}


def in_packedtrainer(folder, kind):
    make = partial(sharding.arguments, kind) if kind in sharding.ENGINES else runs.training_arguments
    changes = {"gradient_accumulation_steps": 2, "logging_steps": 1, "num_train_epochs": 2, "eval_strategy": "epoch"}
    options = {"processing_class": toy.tokenizer(), "seq_length": 32, "sample_replies": 3} | form(kind)
    trainer = runs.RecordingTrainer(network(), make(folder, **changes), None, mixture(WEIGHTED), mixture(), **options)
    with recorded_replies() as replies:
        trainer.train()
    if trainer.is_world_process_zero():  # A program's own log, on one rank, waits for no other.
        trainer.log({"loss": 0.0})
        trainer.state.log_history.pop()
    evaluation = [entry for entry in trainer.state.log_history if "eval_loss" in entry][-1]
    found = {"steps": trainer.steps, "logs": watched.logs_of(trainer), "accuracies": watched.accuracies(evaluation)}
    return found | {"replies": re.findall("reply: +(.*)", replies.getvalue())}


@contextmanager
def recorded_replies():
    logging.getLogger("nemo_sft").addHandler(handler := logging.StreamHandler(text := io.StringIO()))
    yield text
    logging.getLogger("nemo_sft").removeHandler(handler)


def with_a_split_head():
    model, (batch, terms), seen = HEADS["bias"](), made_up(), []
    best = model(**batch).logits.flatten(0, 1)[terms.cells].argmax(-1)
    terms.targets[::2] = best[::2]
    with small_tiles():
        batch_loss(tiled_ranks.split_head(model, False), batch, terms=terms, observer=seen.append)
    return torch.equal(seen[0].correct, best == terms.targets), bool(seen[0].correct.any())


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """DeepSpeed replaces torch's `linear` for good, so it has its own processes."""
    folder = tmp_path_factory.mktemp("watching")
    parts = [launch(__name__, part, folder, DS_ACCELERATOR="cpu")[1] for part in ("torch", "zero")]
    return [one | other for one, other in zip(*parts, strict=True)]


def assert_figures(found, names, *evaluation):
    """Returns the model that those steps give."""
    steps = [sorted({*one, *other}) for one, other in zip(*(rank["steps"] for rank in found), strict=True)]
    assert [] in found[1]["steps"] or found[0]["steps"] == found[1]["steps"]
    assert found[0]["logs"] == expected_logs(steps, names, WEIGHTED)
    toy.descend(model := network(), WEIGHTED, steps, runs.LR)
    assert found[0]["accuracies"] == found[1]["accuracies"] == watched.expected_accuracies(model, *evaluation)
    return model


def assert_replies(texts, model):
    for text, numbers in zip(texts, watched.SOURCES.values(), strict=True):
        ids, start = ROWS[numbers[0]]["input_ids"], ROWS[numbers[0]]["labels"].count(-100)
        reply = greedy(model.eval(), ids[:start], 2 * (len(ids) - start))
        assert text.partition(" [cut")[0] == toy.tokenizer().decode(reply)


@pytest.mark.parametrize("kind", KINDS)
def test_lightnings_figures(ranks, kind):
    assert_figures([rank[kind, False] for rank in ranks], LIGHTNING, "val_token_accuracy", "val_token_accuracy/{}")


@pytest.mark.parametrize("kind", OF_PACKEDTRAINER)
def test_packedtrainers_figures_and_replies(ranks, kind):
    names = "eval_mean_token_accuracy", "eval_{}_mean_token_accuracy"
    first, second = found = [rank[kind] for rank in ranks]
    assert_replies(first["replies"][3:], assert_figures(found, TRANSFORMERS, *names))
    assert second["replies"] == []


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_first_rank_shows_the_whole_models_replies(ranks, kind, lora):
    first, second = (rank[kind, lora] for rank in ranks)
    (module := runs.sgd_module(network(), lora=LORA if lora else None)).load_state_dict(first["weights"], strict=False)
    assert second["texts"] == []
    assert_replies([row["reply"] for row in first["texts"][-1]], module.model)


def test_a_split_output_layer(ranks):
    assert [rank["split head"] for rank in ranks] == [(True, True)] * 2


if __name__ == "__main__":
    part, folder = sys.argv[1], Path(sys.argv[2])
    kinds = [kind for kind in KINDS if ("zero" in kind) == (part == "zero")]
    cases = {(kind, lora): partial(in_lightning, kind, lora) for kind in kinds for lora in (False, True)}
    cases |= {kind: partial(in_packedtrainer, folder, kind) for kind in kinds if kind in OF_PACKEDTRAINER}
    if part == "torch":
        cases["split head"] = with_a_split_head
    results = {}
    for name, case in cases.items():
        print(name, flush=True)
        results[name] = case()
    torch.save(results, folder / f"{part}-{dist.get_rank()}.pt")
