"""Both trainers on two real ranks that share streams: a Mixture, its resume on one, a bad row, and a rank that dies."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from nemo_sft import Mixture, SFTDataError
from nemo_sft.loading import agreement, exchange
from tests.training import runs, toy
from tests.training.launching import launch

RANK = int(os.environ.get("RANK", 0))
ROWS = toy.rows(70)
UNSUPERVISED = {"input_ids": [5, 6], "labels": [-100, -100]}
STEPS, SAVED_AT = 14, 5
both_trainers = pytest.mark.parametrize("trainer", ["lightning", "hf"])


def mixture(folder):
    """An epoch is shorter than the run."""
    streams = toy.write_files(folder / "a", ROWS, [5] * 10), toy.write_files(folder / "b", ROWS[50:], [3] * 4)
    sources = [*({"source": each, "streaming": True} for each in streams), ROWS[62:]]
    return Mixture(sources, [4, 2, 1])


def lightning(folder, train, ranks, resume=False, **options):
    saving = ModelCheckpoint(folder / f"lightning-{ranks}", "{step}", save_top_k=-1, every_n_train_steps=SAVED_AT)
    settings = {"devices": 2, "strategy": "ddp"} if ranks == 2 else {"accumulate_grad_batches": 2}
    checkpoint = folder / "lightning-2" / f"step={SAVED_AT}.ckpt" if resume else None
    module, data = runs.sgd_module(), toy.data(train, buffer_size=12, batch_size=2, **options)
    record = runs.fit(module, data, saving, ckpt_path=checkpoint, max_steps=STEPS, **settings)
    return {"steps": record.steps, "weights": toy.weights(module), "origins": list(map(tuple, data.origins(6)))}


def hf(folder, train, ranks, resume=False, **options):
    arguments = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": SAVED_AT, "data_seed": 0}
    arguments |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2 // ranks}
    trainer = runs.packed_trainer(folder / f"hf-{ranks}", train, arguments=arguments, buffer_size=12, **options)
    trainer.train(str(folder / "hf-2" / f"checkpoint-{SAVED_AT}") if resume else None)
    origins = list(map(tuple, trainer.origins(6)))
    return {"steps": trainer.steps, "weights": toy.weights(trainer.model), "origins": origins}


TRAINERS = {"lightning": lightning, "hf": hf}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return launch(__name__, "all", folder)[1]


@both_trainers
def test_a_mixture_of_streams_trains_exactly_and_resumes_on_one_rank(ranks, folder, trainer):
    first, second = (results[trainer] for results in ranks)
    steps = [sorted(one + other) for one, other in zip(first["steps"], second["steps"], strict=True)]
    assert len(steps) == STEPS
    assert set(toy.flat(steps)) == set(range(70))
    toy.assert_same_weights(first["weights"], toy.descend(toy.model(), ROWS, steps, runs.LR)[0])
    resumed = TRAINERS[trainer](folder, mixture(folder / "data-0"), 1, resume=True)
    assert list(map(sorted, resumed["steps"])) == steps[SAVED_AT:]
    toy.assert_same_weights(resumed["weights"], first["weights"])
    assert resumed["origins"] == first["origins"]
    assert len(first["origins"]) == len(steps[6])


@both_trainers
def test_ranks_that_share_each_pack_have_the_same_batches(ranks, trainer):
    first, second = (results[trainer, "one pack"] for results in ranks)
    assert first["steps"] == second["steps"]
    toy.assert_same_weights(first["weights"], toy.descend(toy.model(), ROWS, first["steps"], runs.LR)[0])


@both_trainers
def test_a_bad_row_stops_both_ranks_with_its_message(ranks, trainer):
    assert all("07.jsonl, row 1, line 2" in results[trainer, "bad row"] for results in ranks)


@pytest.mark.parametrize(("trainer", "dying"), [("lightning", 0), ("hf", 1)])
def test_a_rank_that_dies_while_encoding_hangs_no_other(tmp_path, trainer, dying):
    """The first rank hosts the store."""
    codes, _ = launch(__name__, f"{trainer}-{dying}", tmp_path, exit_codes=(1, -signal.SIGKILL))
    assert codes == [-signal.SIGKILL if rank == dying else 1 for rank in range(2)]


def main(part, folder):
    own, results = folder / f"data-{RANK}", {}
    if part == "all":
        bad = toy.write_files(own / "bad", [*ROWS[:36], UNSUPERVISED, *ROWS[37:]], [5] * 14)
        for name, run in TRAINERS.items():
            results[name] = run(folder, mixture(own), 2)
            results[name, "one pack"] = run(folder / "shared", mixture(own), 2, sequence_parallel=2)
            try:
                run(folder / "bad", bad, 2, streaming=True)
            except SFTDataError as error:
                results[name, "bad row"] = str(error)
    torch.save(results, folder / f"{part}-{RANK}.pt")
    if part != "all":
        name, dying = part.split("-")
        agreement._SECONDS_TO_WAIT = exchange._SECONDS_TO_WAIT = 1

        def fatal(row):
            if row == ROWS[36] and int(dying) == RANK:
                os.kill(os.getpid(), signal.SIGKILL)
            return row

        # With a transform, `mask_alignment` keeps the rows from being read ahead to settle it.
        files = toy.write_files(own, ROWS, [5] * 14)
        TRAINERS[name](folder, files, 2, streaming=True, transform=fatal, mask_alignment="aligned")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
