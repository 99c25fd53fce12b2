"""From a cold file to the first packed batch, side by side with TRL. Prints the tables in docs/performance.md.

    python benchmarks/preparation.py                               # every workload, at its usual size
    python benchmarks/preparation.py agent:2000 chat-smollm2       # some, with or without a number of rows
    python benchmarks/preparation.py agent --traces MINE.jsonl
    python benchmarks/preparation.py agent-whole --tenfold --no-trl

Each line of the table is printed as soon as it is measured, and each single run goes to stderr. Every run is a new
process, forked from one that has only imported the libraries.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import corpora
import psutil
from contenders import BATCH_SIZES, Result, Task, floor, ours, run, trl
from loky import cpu_count
from workloads import WORKLOADS, Workload, in_long_chats

COLUMNS = ("Workload", "Rows", "nemo_sft", "Compared with", "Its time", "Ratio", "The floor")
LIBRARIES = [
    "nemo_sft.trainers.lightning.datamodule",
    "transformers.models.auto.tokenization_auto",
    "trl.trainer.sft_trainer",
]
# Bytes. The difference between TRL's times on these two gives its pace, free of what starting its processes costs.
RACE_SIZES = (100_000, 6_000_000)
Line = tuple[str, ...]


def measure(
    contender: Callable[..., Result], task: Task, cache: str = "", watch: bool = False, **settings: Any
) -> Result:
    """With no `cache`, a cold run. With `watch`, also the peak private memory of the process and its workers."""
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as empty, ProcessPoolExecutor(1, context) as pool:
        process, peak = psutil.Process(pool.submit(os.getpid).result()), 0
        running = pool.submit(run, contender, task, cache or empty, **settings)
        while watch and not wait([running], 0.5).done:
            with suppress(psutil.Error):
                # `shared` is the pages of mapped files, which the kernel may drop at any time.
                uses = [each.memory_info() for each in (process, *process.children(recursive=True))]
                peak = max(peak, sum(use.rss - use.shared for use in uses))
        result = running.result() | ({"peak": peak} if watch else {})
    print(" ", contender.__name__, Path(task.corpus).name, settings, result, file=sys.stderr, flush=True)
    return result


class Session:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch
        # Workloads have some of these in common.
        self._seconds, self._corpus = cache(self._median_seconds), cache(self._write_corpus)
        self._with_template = cache(lambda name: corpora.with_stock_template(arguments.tokenizer, name, scratch / name))

    def lines(self, workload: Workload) -> Iterator[Line]:
        task, options, arguments = self._task(workload), workload.options, self._arguments
        seconds = self._seconds(task, **options)
        start = (workload.title, f"{workload.rows:,}", f"{seconds:.1f} s")
        if workload.against == "default":
            usual = self._seconds(task)
            yield *start, "The default history", f"{usual:.1f} s", f"{seconds / usual:.2f}x as long"
        elif workload.against == "reference":
            yield *start, *_quicker("`fast=False`", seconds, self._seconds(task, **options, fast=False))
        elif workload.against == "turns":
            longer = self._seconds(self._task(workload._replace(turns=10 * workload.turns)), **options)
            yield *start, f"{10 * workload.turns} turns", f"{longer:.1f} s", f"{longer / seconds:.1f}x as long"
        else:
            least = f"{measure(floor, task)['seconds']:.1f} s"
            yield from [(*start, "", "", "", least)] if arguments.no_trl else self._beside_trl(task, start, least)
        if arguments.tenfold:
            large = measure(ours, self._task(workload._replace(rows=10 * workload.rows)), watch=True, **options)
            growth = f"{large['seconds'] / seconds:.1f}x as long, in {large['peak'] / 1e9:.2f} GB"
            yield *start, "Ten times the rows", f"{large['seconds']:.1f} s", growth

    def _beside_trl(self, task: Task, start: Line, least: str) -> Iterator[Line]:
        processes, epochs = self._arguments.trl_processes or self._race(task), self._arguments.epochs
        # Given 1, `datasets` would start a process and wait for it.
        name, num_proc = f"TRL, {processes} process{'es' * (processes > 1)}", processes if processes > 1 else None
        with tempfile.TemporaryDirectory() as folder:
            theirs = measure(trl, task, folder, num_proc=num_proc, epochs=epochs)
            yield *start, *_quicker(name, self._seconds(task), theirs["seconds"]), least
            if not epochs:
                return
            their_warm = measure(trl, task, folder, num_proc=num_proc)
            measure(ours, task, folder)
            warm = measure(ours, task, folder, epochs=True)
        times = {"With a warm cache": (warm["seconds"], their_warm["seconds"])}
        for size, *pair in zip(BATCH_SIZES, warm["epochs"], theirs["epochs"], strict=True):
            times[f"An epoch of reading and collating, batch size {size}"] = tuple(pair)
        for title, (own, other) in times.items():
            yield title, start[1], f"{own:.2f} s", *_quicker("TRL", own, other)
        yield "Fill", start[1], f"{warm['fill']:.3%}", "TRL", f"{theirs['fill']:.3%}"

    def _race(self, task: Task) -> int:
        """Of one process and one a core, that with which TRL would finish the whole corpus first."""
        samples = [self._scratch / f"race-{size}.jsonl" for size in RACE_SIZES]
        for sample, size in zip(samples, RACE_SIZES, strict=True):
            with open(task.corpus, "rb") as corpus:
                sample.write_bytes(b"".join(corpus.readlines(size)))
        small, large, whole = map(os.path.getsize, (*samples, task.corpus))

        def expected(num_proc: int | None) -> float:
            first, second = (measure(trl, task._replace(corpus=str(each)), num_proc=num_proc) for each in samples)
            pace = max(second["seconds"] - first["seconds"], 0) / max(large - small, 1)
            return second["seconds"] + pace * (whole - large)

        return min((None, cpu_count()), key=expected) or 1

    def _median_seconds(self, task: Task, **options: Any) -> float:
        return statistics.median(measure(ours, task, **options)["seconds"] for _ in range(self._arguments.repeats))

    def _task(self, workload: Workload) -> Task:
        tokenizer = self._with_template(workload.template) if workload.template else workload.tokenizer
        tokenizer = tokenizer or self._arguments.tokenizer
        corpus = self._corpus(workload.corpus, workload.rows, workload.rewrite, workload.turns)
        return Task(corpus, tokenizer, workload.seq_length)

    def _write_corpus(self, kind: str, count: int, rewrite: Callable | None, turns: int) -> str:
        given, needed = getattr(self._arguments, kind), count * turns
        if given and (found := sum(1 for _ in islice(corpora.read_rows(given), needed))) < needed:
            raise SystemExit(f"{given} has {found:,} rows, and this needs {needed:,}. Ask for fewer, as in NAME:ROWS.")
        source = given or getattr(corpora, kind)(needed)
        if not (given or rewrite or turns > 1):
            return source
        rows = islice(corpora.read_rows(source), needed)
        path = self._scratch / f"{Path(source).stem}-{count}-{rewrite.__name__ if rewrite else kind}-{turns}.jsonl"
        rewrite = partial(in_long_chats, turns=turns) if turns > 1 else rewrite
        return corpora.write_rows(path, rewrite(rows) if rewrite else rows)


def _quicker(name: str, own: float, other: float) -> Line:
    return name, f"{other:.1f} s", f"{other / own:.1f}x quicker"


def _workload(text: str) -> Workload:
    name, _, rows = text.partition(":")
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(WORKLOADS)}")
    return WORKLOADS[name]._replace(rows=int(rows)) if rows else WORKLOADS[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = ", ".join(f"{name}:{workload.rows}" for name, workload in WORKLOADS.items())
    parser.add_argument("workloads", nargs="*", type=_workload, metavar="NAME[:ROWS]", help=f"by default {usual}")
    parser.add_argument("--chats", help="JSONL of OpenAI messages, in place of the chat corpus")
    parser.add_argument("--traces", help="the same with tools, in place of the agent corpus")
    parser.add_argument("--tokenizer", help="in place of Qwen3's in `shared`, such as Qwen/Qwen3-0.6B")
    parser.add_argument("--repeats", type=int, default=3, help="of our runs, whose median counts")
    parser.add_argument("--trl-processes", type=int, help="by default, the winner of a race on a sample")
    parser.add_argument("--no-trl", action="store_true")
    parser.add_argument("--tenfold", action="store_true", help="also our time and memory on ten times the rows")
    parser.add_argument("--epochs", action="store_true", help="also a warm start, an epoch and the fill, beside TRL")
    arguments = parser.parse_args()
    arguments.tokenizer = arguments.tokenizer or corpora.qwen3()
    print(f"{cpu_count()} cores. Qwen3 below is the tokenizer {arguments.tokenizer}.\n")
    multiprocessing.set_forkserver_preload(LIBRARIES)
    print(f"| {' | '.join(COLUMNS)} |\n" + "| --- " * len(COLUMNS) + "|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(arguments, Path(scratch))
        for workload in arguments.workloads or WORKLOADS.values():
            for line in session.lines(workload):
                print(f"| {' | '.join(line + ('',) * (len(COLUMNS) - len(line)))} |", flush=True)


if __name__ == "__main__":
    main()
