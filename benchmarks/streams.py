"""The processor time that one rank spends on a pass over a stream, with 1, 2 and 4 ranks.

    python benchmarks/streams.py                        # every workload
    python benchmarks/streams.py chats:20000 traces     # some, with or without a number of rows

The ranks are real processes, which meet over gloo on loopback. The time is the busiest rank's, in all its threads, from
a DataModule that has loaded its tokenizer to the last batch. So it covers reading, encoding, the exchange and the store
that rank 0 hosts, and also packing and collating. It is processor time, so the machine may have fewer cores than ranks.
The last column counts only the reading, encoding, exchange and store.
"""

import argparse
import gzip
import multiprocessing
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import corpora

RANKS = (1, 2, 4)


def unchanged(row: dict) -> dict:
    return row


class Workload(NamedTuple):
    title: str
    corpus: str
    rows: int
    options: Mapping[str, Any] = {}
    compressed: bool = False


WORKLOADS = {
    "chats": Workload("Chats", "chats", 100_000),
    "traces": Workload("Agent traces", "traces", 20_000, {"seq_length": 4096}),
    "reference": Workload("Chats, `fast=False`", "chats", 20_000, {"fast": False}),
    "gzip": Workload("Chats in a gzip file, which every rank inflates", "chats", 100_000, compressed=True),
    "transform": Workload(
        "Chats with a `transform`, which every rank runs", "chats", 100_000, {"transform": unchanged}
    ),
}


class Cost(NamedTuple):
    seconds: float
    encoding_seconds: float
    supervised_tokens: int


def one_rank(rank: int, ranks: int, port: int, source: str, name: str, options: Mapping[str, Any]) -> Cost:
    import torch.distributed as dist
    from transformers import AutoTokenizer

    from nemo_sft import SFTDataModule
    from nemo_sft.loading import plans

    untimed, encoding = plans.encoded_chunks, []

    def timed(*arguments: Any) -> Iterator[Any]:
        began = time.thread_time()
        for chunk in untimed(*arguments):
            encoding.append(time.thread_time() - began)
            yield chunk
            began = time.thread_time()

    plans.encoded_chunks = timed
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
    settings = {"seq_length": 2048, "batch_size": 8, "overflow": "fit", "on_unsupervised": "drop", **options}
    data = SFTDataModule(source, tokenizer=AutoTokenizer.from_pretrained(name), streaming=True, **settings)
    dist.barrier()
    start, own_start = time.process_time(), time.thread_time()
    targets = sum(int((batch["labels"].numpy() != -100).sum()) for batch in data.train_dataloader())
    dist.barrier()
    seconds = time.process_time() - start
    in_other_threads = seconds - (time.thread_time() - own_start)
    dist.destroy_process_group()
    return Cost(seconds, sum(encoding) + in_other_threads, targets)


def measure(ranks: int, source: str, tokenizer: str, options: Mapping[str, Any]) -> Cost:
    """The busiest rank's seconds, and the supervised tokens of all ranks."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("forkserver")) as pool:
        running = [pool.submit(one_rank, rank, ranks, port, source, tokenizer, options) for rank in range(ranks)]
        seconds, encoding, targets = zip(*(each.result() for each in running), strict=True)
    return Cost(max(seconds), max(encoding), sum(targets))


def _workload(text: str) -> Workload:
    name, _, rows = text.partition(":")
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(WORKLOADS)}")
    return WORKLOADS[name]._replace(rows=int(rows)) if rows else WORKLOADS[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", type=_workload, metavar="NAME[:ROWS]", help=", ".join(WORKLOADS))
    parser.add_argument("--tokenizer", help="in place of Qwen3's in `shared`, such as Qwen/Qwen3-0.6B")
    arguments = parser.parse_args()
    tokenizer = arguments.tokenizer or corpora.qwen3()
    # Idle threads spin, which would count as work.
    os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", PYTHONWARNINGS="ignore")
    multiprocessing.set_forkserver_preload(["nemo_sft.trainers.lightning.datamodule", "transformers.models.auto"])
    print("| Workload | Rows | 1 rank | 2 ranks | 4 ranks | Encoding alone, 4 ranks |")
    print("| --- " * 6 + "|", flush=True)
    for workload in arguments.workloads or WORKLOADS.values():
        with tempfile.TemporaryDirectory() as scratch:
            source = getattr(corpora, workload.corpus)(workload.rows)
            if workload.compressed:
                with open(source, "rb") as plain, gzip.open(path := Path(scratch, "rows.jsonl.gz"), "wb", 1) as packed:
                    shutil.copyfileobj(plain, packed)
                source = str(path)
            costs = [measure(each, source, tokenizer, workload.options) for each in RANKS]
        seconds, encoding, targets = zip(*costs, strict=True)
        if len(set(targets)) > 1:
            raise SystemExit(f"The runs trained different numbers of tokens: {targets}.")
        cells = [f"{seconds[0]:.1f} s", *(f"{each:.1f} s ({each / seconds[0]:.0%})" for each in seconds[1:])]
        cells.append(f"{encoding[-1] / encoding[0]:.0%}")
        print(f"| {workload.title} | {workload.rows:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
