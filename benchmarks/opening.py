"""What a warm start costs in time and private memory. Prints the table in docs/performance.md.

python benchmarks/opening.py [CORPUS]: a JSONL of OpenAI messages, whose first rows also make the many small files.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from itertools import islice
from pathlib import Path
from typing import Any

import corpora
import psutil

REPEATS = 3
SMALL_FILES, ROWS_A_FILE = 5000, 4
SEQ_LENGTH = 2048


def private_memory() -> int:
    """Resident memory less mapped files, which all ranks share and the kernel may drop."""
    use = psutil.Process().memory_info()
    return use.rss - use.shared


def open_once(way: str, source: str, tokenizer_name: str, cache: str) -> dict[str, Any]:
    from transformers import AutoTokenizer

    from nemo_sft import SFTDataModule, make_sft_dataset

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    settings = {"tokenizer": tokenizer, "seq_length": SEQ_LENGTH, "cache_dir": cache}
    peak = before = private_memory()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, private_memory())

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        data = SFTDataModule(source if way == "source" else make_sft_dataset(source, **settings), **settings)
        data.prepare_data()
        data.setup("fit")
        loader = data.train_dataloader()
        next(batches := iter(loader))
        loader.state_dict()
        seconds, held = time.perf_counter() - start, private_memory()
    finally:
        done.set()
    batches.close()
    return {"seconds": seconds, "held": held - before, "peak": max(peak, held) - before, "examples": loader.plan.size}


def in_new_process(*arguments: str) -> dict[str, Any]:
    done = subprocess.run([sys.executable, __file__, "--once", *arguments], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def report(label: str, source: str, tokenizer: str, cache: str) -> None:
    in_new_process("dataset", source, tokenizer, cache)
    for way, given in (("source", "the source"), ("dataset", "`make_sft_dataset`'s result")):
        runs = [in_new_process(way, source, tokenizer, cache) for _ in range(REPEATS)]
        seconds, held, peak, examples = (statistics.median(run[key] for run in runs) for key in runs[0])
        sizes = " | ".join(f"{size / 1e6:.0f} MB" for size in (held, peak))
        print(f"| {examples:,} rows in {label} | {given} | {seconds:.2f} s | {sizes} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the default corpus")
    parser.add_argument("--tokenizer", default=corpora.SMOLLM2)
    parser.add_argument("--folder", help="keep the cache and the small files here, for another run")
    arguments = parser.parse_args()
    arguments.corpus = arguments.corpus or corpora.chats(arguments.rows)
    with tempfile.TemporaryDirectory() as scratch, open(arguments.corpus, "rb") as corpus:
        files, cache = (Path(arguments.folder or scratch, name) for name in ("files", "cache"))
        if not files.exists():
            files.mkdir(parents=True)
            for number in range(SMALL_FILES):
                if lines := list(islice(corpus, ROWS_A_FILE)):
                    (files / f"{number}.jsonl").write_bytes(b"".join(lines))
        print("| Data | The DataModule is given | Time | Private memory | At its peak |\n" + "| --- " * 5 + "|")
        report("one file", arguments.corpus, arguments.tokenizer, str(cache))
        report(f"{len(list(files.iterdir())):,} files", str(files), arguments.tokenizer, str(cache))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--once"]:
        print(json.dumps(open_once(*sys.argv[2:])))
    else:
        main()
