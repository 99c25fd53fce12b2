"""Pack fill and planning time, beside TRL's `pack_dataset`.

python benchmarks/packing.py [CORPUS.jsonl] [--tokenizer NAME] [--rows N]
"""

import argparse
import time
from collections.abc import Iterator
from typing import NamedTuple

import corpora
import numpy as np

from nemo_sft.core.arrays import offsets_of
from nemo_sft.packing.packer import plan_packs

CAPACITIES = (512, 2048, 8192, 32768, 131072)


class Result(NamedTuple):
    seconds: float
    packs: int
    fill: float


def corpus_lengths(corpus: str, tokenizer: object, capacity: int = 2048) -> np.ndarray:
    """The cells that each prepared row of the corpus takes in a pack."""
    from nemo_sft import make_sft_dataset
    from nemo_sft.store.dataset_view import table_of

    return table_of(make_sft_dataset(corpus, tokenizer, seq_length=capacity)).known_lengths


def resample(lengths: np.ndarray, count: int = 1_000_000) -> np.ndarray:
    return np.random.default_rng(0).choice(lengths, count)


def plan_ours(lengths: np.ndarray, capacity: int = 2048, epochs: int = 3) -> Result:
    """The median time and the worst fill of several epochs' shuffled plans, each checked after its timing."""
    seconds, packs = [], 0
    for epoch in range(epochs):
        start = time.perf_counter()
        members, offsets = plan_packs(lengths, capacity, np.random.default_rng(epoch))
        seconds.append(time.perf_counter() - start)
        each_once = np.array_equal(np.sort(members), np.arange(len(lengths)))
        if not each_once or np.add.reduceat(lengths[members], offsets[:-1]).max() > capacity:
            raise RuntimeError("The plan loses an example or overfills a pack.")
        packs = max(packs, len(offsets) - 1)
    return Result(float(np.median(seconds)), packs, _fill(lengths, packs, capacity))


def plan_trl(lengths: np.ndarray, capacity: int = 2048) -> Result:
    """TRL's default best-fit packing. Its rows hold Arrow nulls, which take no bytes, so it only plans too."""
    import pyarrow as pa
    from datasets import Dataset
    from trl import pack_dataset

    offsets = offsets_of(lengths)
    rows = pa.LargeListArray.from_arrays(offsets, pa.nulls(offsets[-1]))
    dataset = Dataset(pa.table({"input_ids": rows}), fingerprint="lengths")
    start = time.perf_counter()
    packs = len(pack_dataset(dataset, capacity))
    return Result(time.perf_counter() - start, packs, _fill(lengths, packs, capacity))


def sweep(lengths: np.ndarray, count: int = 100_000) -> Iterator[tuple[str, int, Result, Result]]:
    """Ours and TRL's at each capacity, on the corpus and on log-normal lengths, both cut to the capacity."""
    long_tailed = np.random.default_rng(0).lognormal(6, 1.5, count).astype(np.int64) + 2
    for name, sample in (("corpus", resample(lengths, count)), ("long-tailed", long_tailed)):
        for capacity in CAPACITIES:
            cut = np.minimum(sample, capacity)
            yield name, capacity, plan_ours(cut, capacity), plan_trl(cut, capacity)


def _fill(lengths: np.ndarray, packs: int, capacity: int) -> float:
    return int(lengths.sum(dtype=np.int64)) / (packs * capacity)


def _line(name: str, capacity: int, ours: Result, trl: Result) -> str:
    times = f"{ours.seconds:.2f} | {trl.seconds:.2f} | {trl.seconds / ours.seconds:.1f}x"
    return f"| {name} | {capacity:,} | {ours.fill:.4%} | {trl.fill:.4%} | {times} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="?", help="any source that make_sft_dataset reads")
    parser.add_argument("--tokenizer", default=corpora.SMOLLM2)
    parser.add_argument("--rows", type=int, default=1_000_000, help="lengths drawn from the corpus to time planning")
    arguments = parser.parse_args()

    from datasets import disable_progress_bars
    from transformers import AutoTokenizer

    disable_progress_bars()
    corpus = arguments.corpus or corpora.chats(min(arguments.rows, 100_000))
    lengths = corpus_lengths(corpus, AutoTokenizer.from_pretrained(arguments.tokenizer))
    print("| Lengths | Capacity | Fill | TRL's fill | Seconds | TRL's seconds | Speed-up |")
    print("| --- " * 7 + "|")
    for name, sample in (("corpus", lengths), ("resampled", resample(lengths, arguments.rows))):
        print(_line(f"{len(sample):,} {name}", 2048, plan_ours(sample), plan_trl(sample)), flush=True)
    count = min(arguments.rows, 100_000)
    for name, *figures in sweep(lengths, count):
        print(_line(f"{count:,} {name}", *figures), flush=True)


if __name__ == "__main__":
    main()
