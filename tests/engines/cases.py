"""Many cases in one launch, since starting the ranks takes longer than most cases do."""

import os
import sys
import traceback
from pathlib import Path

import pytest
import torch

RANK = int(os.environ.get("RANK", 0))


def play(cases):
    """Run on each rank: calls each of `cases(part)` with a folder of its own, and returns the launch's folder.

    `CASES=lora,dpo` in the environment selects the cases whose names hold one of these words.
    """
    part, folder, results = sys.argv[1], Path(sys.argv[2]), {}
    for name, case in cases(part).items():
        if any(word in name for word in os.environ.get("CASES", "").split(",")):
            print("CASE", name, flush=True)
            try:
                results[name] = case(folder / name)
            except Exception:
                results[name] = {"failure": traceback.format_exc()}
                print(results[name]["failure"], flush=True)
            torch.save(results, folder / f"{part}-{RANK}.pt")
    return folder


def results_of(ranks, name):
    """Each rank's result of a case."""
    if name not in ranks[0] and "CASES" in os.environ:
        pytest.skip("not among $CASES")
    results = [rank[name] for rank in ranks]
    for result in results:
        if "failure" in result:
            pytest.fail(result["failure"], pytrace=False)
    return results
