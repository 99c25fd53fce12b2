"""Run by test_different_ranks.py as each of two ranks, which are given data that differs in many ways."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_sft import SFTDataError
from nemo_sft.loading import agreement
from tests.training import runs, toy

RANK = int(os.environ.get("RANK", 0))
ROWS = toy.rows(24)
# As an unseeded shuffle gives them.
OWN_ORDER = toy.dataset(24).shuffle(seed=RANK).to_list()
STREAM = {"streaming": True, "buffer_size": 8}


def cases(folder):
    """The training data, the validation data and the options of each."""
    late = toy.write_files(folder / f"late-{RANK}", ROWS + toy.rows(8, RANK, first=24), [8] * 4)
    short = toy.write_files(folder / f"short-{RANK}", ROWS, [8] * (3 - RANK))
    same = toy.write_files(folder / f"same-{RANK}", ROWS, [8] * 3)
    return {
        "order": (OWN_ORDER, None, {}),
        "sharded": (ROWS[: 24 - RANK], None, {}),
        "seed": (ROWS, None, {"seed": RANK}),
        "validation": (ROWS, OWN_ORDER, {}),
        "named validation": (ROWS, {"same": ROWS, "other": OWN_ORDER}, {}),
        "stream": (OWN_ORDER, None, STREAM),
        "validation stream": (ROWS, OWN_ORDER, STREAM),
        "later in a stream": (late, None, STREAM),
        "shorter stream": (short, None, STREAM),
        "same": (ROWS, ROWS, {}),
        "same stream": (same, same, STREAM),
        "unused seed": (ROWS, ROWS, {"seed": RANK, "shuffle": False}),
    }


def lightning(folder, train, val, options, trained):
    record = runs.Record()
    record.batches = trained
    trainer = runs.lightning(record, max_epochs=1, devices=2, strategy="ddp", num_sanity_val_steps=0)
    trainer.fit(runs.sgd_module(), datamodule=toy.data(train, val, **options))


def hf(folder, train, val, options, trained):
    options = dict(options)
    arguments = {"max_steps": 8, "data_seed": options.pop("seed", 0)}
    trainer = runs.packed_trainer(folder / "hf", train, arguments=arguments, eval_dataset=val, **options)
    trainer.batches = trained
    trainer.train()


def own_loop(folder, train, val, options, trained):
    data = toy.data(train, val, **options)
    list(data.val_dataloader())
    for batch in data.train_dataloader():
        dist.all_reduce(torch.ones(1))
        trained.append(toy.numbers(batch))


def outcome(run, *arguments):
    trained = []
    try:
        run(*arguments, trained)
    except SFTDataError as error:
        return str(error), len(trained)
    return None, len(trained)


def look_on_one_rank():
    loader = toy.data(ROWS).train_dataloader()
    agreement._SECONDS_TO_WAIT, usual = 0.2, agreement._SECONDS_TO_WAIT
    if RANK == 0:
        next(iter(loader))
    dist.barrier()
    agreement._SECONDS_TO_WAIT = usual
    return toy.flat(map(toy.numbers, loader))


def main(folder):
    results = {
        (run.__name__, name): outcome(run, folder, *case)
        for run in (lightning, hf, own_loop)
        for name, case in cases(folder).items()
    }
    results["look"] = look_on_one_rank()
    # Last, since the first rank takes the store with it when it leaves.
    results["last"] = outcome(own_loop, folder, OWN_ORDER, None, {})
    torch.save(results, folder / f"all-{RANK}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[2]))
