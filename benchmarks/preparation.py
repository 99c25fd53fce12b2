"""From a raw file to packed batches, side by side with TRL. Prints the table in docs/performance.md."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
from contenders import BATCH_SIZES
from packing import corpus_lengths, plan_ours, plan_trl, resample

REPEATS = 3
Line = tuple[str, str, str, str, str]


def measure(name: str, corpus: str, tokenizer: str, cache: str, **settings: Any) -> dict[str, Any]:
    """Run one contender in a new process, watching the private memory of it and its workers."""
    command = [sys.executable, Path(__file__).with_name("contenders.py"), name, corpus, tokenizer, cache]
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([*command, json.dumps(settings)], stdout=output, stderr=subprocess.STDOUT)
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                # `shared` is the pages of mapped files, which the kernel may drop at any time.
                uses = [each.memory_info() for each in (process, *process.children(recursive=True))]
                peak = max(peak, sum(use.rss - use.shared for use in uses))
            time.sleep(0.2)
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise SystemExit(f"{name} failed:\n{text[-3000:]}")
    result = {**json.loads(text[text.rindex('{"seconds"') :].splitlines()[0]), "peak": peak}
    print(name, Path(corpus).name, settings, result, file=sys.stderr, flush=True)
    return result


def cold(name: str, corpus: str, tokenizer: str, **settings: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return measure(name, corpus, tokenizer, cache, **settings)


def best_trl_setting(corpus: str, tokenizer: str) -> int | None:
    """The quicker of one process and one a core, on the first 10,000 rows."""
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as sample, open(corpus, "rb") as file:
        sample.writelines(islice(file, 10_000))
        sample.flush()
        settings = (None, len(psutil.Process().cpu_affinity()))
        return min(settings, key=lambda count: cold("trl", sample.name, tokenizer, num_proc=count)["seconds"])


def versus(what: str, ours: float, theirs: float, floor: float | None = None) -> Line:
    return what, f"{ours:.2f} s", f"{theirs:.1f} s", f"{theirs / ours:.1f}x", f"{floor:.1f} s" if floor else ""


def compare(corpus: str, large: str | None, tokenizer: str) -> Iterator[Line]:
    num_proc = best_trl_setting(corpus, tokenizer)
    with tempfile.TemporaryDirectory() as cache:
        trl = measure("trl", corpus, tokenizer, cache, num_proc=num_proc, epochs=True)
        trl_warm = measure("trl", corpus, tokenizer, cache, num_proc=num_proc)
    with tempfile.TemporaryDirectory() as cache:
        runs = [measure("ours", corpus, tokenizer, cache)]
        warm = measure("ours", corpus, tokenizer, cache, epochs=True)
    runs += [cold("ours", corpus, tokenizer) for _ in range(REPEATS - 1)]
    seconds, rows = statistics.median(run["seconds"] for run in runs), runs[0]["rows"]

    floor = cold("floor", corpus, tokenizer)["seconds"]
    yield versus(f"{rows:,} rows, cold cache, file to first batch", seconds, trl["seconds"], floor)
    yield versus("Warm cache, against TRL's cold run", warm["seconds"], trl["seconds"])
    yield versus("Warm cache, against TRL's own warm cache", warm["seconds"], trl_warm["seconds"])
    for size, ours, theirs in zip(BATCH_SIZES, warm["epochs"], trl["epochs"], strict=True):
        yield versus(f"An epoch of reading and collating, batch size {size}", ours, theirs)
    yield "Fill at 2,048", f"{warm['fill']:.3%}", f"{trl['fill']:.3%}", "", ""
    if large:
        big = cold("ours", large, tokenizer)
        growth = f"{big['seconds']:.1f} s, {big['seconds'] / seconds:.1f}x the time of {rows:,}"
        yield f"{big['rows']:,} rows, cold cache", growth, "", "", ""
        yield f"{big['rows']:,} rows, peak private memory", f"{big['peak'] / 1e9:.2f} GB", "", "", ""


def planning(corpus: str, tokenizer: str) -> Line:
    from datasets import disable_progress_bars
    from transformers import AutoTokenizer

    disable_progress_bars()
    lengths = resample(corpus_lengths(corpus, AutoTokenizer.from_pretrained(tokenizer)))
    return versus(f"Planning packs for {len(lengths):,} lengths", plan_ours(lengths).seconds, plan_trl(lengths).seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="JSONL of OpenAI messages")
    parser.add_argument("--large", help="a larger corpus, for the growth of time and memory")
    parser.add_argument("--tokenizers", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    arguments = parser.parse_args()
    for tokenizer in arguments.tokenizers:
        lines = [*compare(arguments.corpus, arguments.large, tokenizer), planning(arguments.corpus, tokenizer)]
        print(f"\n| {Path(tokenizer).name} | nemo_sft | TRL | Speed-up | Floor |\n" + "| --- " * 5 + "|")
        print("\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)


if __name__ == "__main__":
    main()
