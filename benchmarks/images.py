"""From a cold file of questions on JPEG images to the first packed batch, beside running the processor over the rows.

    python benchmarks/images.py                    # 20,000 rows on 4,000 files, and then ten times the rows
    python benchmarks/images.py --images 200       # a quick look
    python benchmarks/images.py --sizes 1          # all files of one size

By default nearly every file has a size of its own, which is the worst case: slots are learned once for each size. The
processor is timed on a sample of the rows, and its time for all is that pace times their number. Each of our runs is a
new process with an empty cache, timed from after its imports and the processor's loading.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

QUESTIONS_AN_IMAGE = 5


def write_images(folder: Path, count: int, sizes: int) -> None:
    """Smooth noise, which takes about as many bytes as a photograph of its size."""
    rng = np.random.default_rng(0)
    choices = rng.integers(360, 800, (sizes, 2)).tolist()
    for number in range(count):
        coarse = Image.fromarray(rng.integers(256, size=(90, 120, 3), dtype=np.uint8))
        coarse.resize(choices[number % sizes], Image.Resampling.BILINEAR).save(folder / f"{number}.jpg", quality=85)


def write_rows(folder: Path, rows: int, images: int) -> Path:
    """LLaVA's format, in an order in which an image's questions are far apart."""
    with (path := folder / f"{rows}.jsonl").open("w") as file:
        for number in np.random.default_rng(0).permutation(rows).tolist():
            turns = {"human": f"<image>\nWhat is in region {number}?", "gpt": f"There are {number % 7} shapes."}
            conversation = [{"from": speaker, "value": text} for speaker, text in turns.items()]
            file.write(json.dumps({"image": f"{number % images}.jpg", "conversations": conversation}) + "\n")
    return path


def first_batch(model: str, source: Path, cache: str, seq_length: int) -> float:
    from transformers import AutoProcessor

    from nemo_sft import SFTDataModule

    processor, start = AutoProcessor.from_pretrained(model), time.perf_counter()
    data = SFTDataModule(source, tokenizer=processor, seq_length=seq_length, cache_dir=cache, progress=False)
    data.setup("fit")
    if not len(next(iter(data.train_dataloader()))["pixel_values"]):
        raise RuntimeError("The batch has no pixels.")
    return time.perf_counter() - start


def processor_pace(model: str, source: Path, sample: int) -> float:
    """Seconds a row, as a trainer spends them that learns each row's length from the processor."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(model)
    rows = list(map(json.loads, source.read_text().splitlines()[:sample]))
    start = time.perf_counter()
    for row in rows:
        asked, said = (turn["value"].removeprefix("<image>\n") for turn in row["conversations"])
        request = [{"type": "image", "path": str(source.parent / row["image"])}, {"type": "text", "text": asked}]
        chat = [
            {"role": "user", "content": request},
            {"role": "assistant", "content": [{"type": "text", "text": said}]},
        ]
        processor.apply_chat_template(chat, tokenize=True, return_dict=True)
    return (time.perf_counter() - start) / len(rows)


def in_new_process(function, *arguments) -> tuple[float, int]:
    """The function's result, and the peak private memory of its process and that one's workers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process, peak = psutil.Process(pool.submit(os.getpid).result()), 0
        running = pool.submit(function, *arguments)
        while not wait([running], 0.1).done:
            with suppress(psutil.Error):
                # `shared` is the pages of mapped files, which the kernel may drop at any time.
                uses = [each.memory_info() for each in (process, *process.children(recursive=True))]
                peak = max(peak, sum(use.rss - use.shared for use in uses))
        return running.result(), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--sizes", type=int, help="How many sizes to draw. By default, one for each image.")
    parser.add_argument("--sample", type=int, default=60, help="The rows on which the processor is timed.")
    parser.add_argument("--seq-length", type=int, default=2048)
    parser.add_argument("--no-tenfold", action="store_true")
    given = parser.parse_args()
    rows = given.images * QUESTIONS_AN_IMAGE
    with tempfile.TemporaryDirectory() as scratch:
        write_images(folder := Path(scratch), given.images, given.sizes or given.images)
        sources = {
            count: write_rows(folder, count, given.images) for count in (rows, 10 * rows)[: 2 - given.no_tenfold]
        }
        pace, _ = in_new_process(processor_pace, given.model, sources[rows], given.sample)
        print("| Rows | Files | First batch | Again, from the cache | Peak memory | The processor | Ratio |")
        print("| --- " * 7 + "|")
        for count, source in sources.items():
            arguments = (given.model, source, str(folder / f"cache-{count}"), given.seq_length)
            (cold, peak), (warm, _) = (in_new_process(first_batch, *arguments) for _ in range(2))
            figures = (f"{cold:.1f} s", f"{warm:.1f} s", f"{peak / 1e9:.2f} GB", f"{pace * count:,.0f} s")
            print(f"| {count:,} | {given.images:,} | {' | '.join(figures)} | {pace * count / cold:.0f}x |", flush=True)


if __name__ == "__main__":
    main()
