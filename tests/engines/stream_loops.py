"""Run by test_stream_loops.py as each of four ranks, whose own loops read streams."""

import base64
import gc
import itertools
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from datasets import Dataset, IterableDataset
from lightning.pytorch.utilities import rank_zero_only

from nemo_sft import Mixture, SFTDataError
from nemo_sft.batching.layouts.huggingface import Withheld
from nemo_sft.batching.layouts.images import ImageKeys
from nemo_sft.loading import agreement, exchange
from nemo_sft.loading.board import Board
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.packing.schedule import Geometry
from nemo_sft.pipeline.pipeline import Pipeline
from tests.images import families
from tests.training import toy

RANK = int(os.environ.get("RANK", 0))
ROWS = toy.weighted(toy.rows(96))
UNSUPERVISED = {"input_ids": [5, 6], "labels": [-100, -100]}
STREAM = {"streaming": True, "buffer_size": 15, "seq_length": 64}
ENCODED = []


def write(folder, rows=ROWS):
    """24 chunks."""
    return toy.write_files(folder, rows, [4] * 24)


def parquet(folder, rows):
    for start in range(0, 96, 4):
        Dataset.from_list(rows[start : start + 4]).to_parquet(folder / f"{start:02}.parquet")
    return str(folder)


def with_images(folder, images):
    """Images in files, and in the rows."""
    path = images / "picture.png"
    inline = {"image": f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"}
    rows = [{"question": f"Is it {number}?", "answer": "no"} for number in range(24)]
    images = itertools.cycle([{"image": "picture.png"}, {}, {}, inline, {}])
    return toy.write_files(folder, [row | next(images) for row in rows], [1] * 24)


def numbering():
    """A transform with a state."""
    numbers = itertools.count(toy.FIRST_NUMBER)
    return lambda row: {"text": f"w{next(numbers) % 400 + 100} w9"}


def cases(folder, images):
    """Each rank has its own copy of the files, as nodes do. A transform with a state is in `main`."""
    files = write(folder / "rows")
    return {
        "files": (files, {}),
        "workers": (files, {"num_workers": 2}),
        "padded": (files, {"packing": False, "batch_size": 3}),
        "trees": (write(folder / "related", toy.related_rows(96)), {"share_prefixes": True}),
        "parquet": (parquet(folder / "parquet", toy.rows(96)), {}),
        "transform": (files, {"transform": lambda row: [row, row]}),
        "drops": (write(folder / "drops", [*ROWS[:41], UNSUPERVISED, *ROWS[42:]]), {"on_unsupervised": "drop"}),
        "images": (
            with_images(folder / "images", images),
            {"tokenizer": families.tiny_processor("llava"), "image_root": images},
        ),
        "mixture": (Mixture([files, toy.rows(9, first=96), {"source": files, "streaming": False}], [3, 0.5, 1]), {}),
    }


def plain(value):
    """A batch as values that `torch.load` reads."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items() if not isinstance(each, Withheld)}
    if isinstance(value, ImageKeys):
        return plain(value.places)
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def loader_of(source, geometry=None, **options):
    return BatchLoader(toy.data(source, **STREAM | options).train_dataloader().plan, geometry)


def trained(loader, group=None):
    """The batches of a pass that meets the other ranks at every step, and the chunks that this process encoded."""
    loader.require_same_data_on_all_ranks()
    ENCODED.clear()
    batches = []
    for batch in loader:
        dist.all_reduce(torch.ones(1), group=group)
        batches.append(plain(batch))
    return batches, [int(Path(name).stem) for name in ENCODED if Path(name).stem.isdigit()]


def stopped(source, **options):
    steps = 0
    try:
        for _ in loader_of(source, **options):
            dist.all_reduce(torch.ones(1))
            steps += 1
    except (SFTDataError, OSError) as error:
        return type(error).__name__, str(error), steps
    return None


def failing(row):
    return 1 / (row["input_ids"][0] != toy.FIRST_NUMBER + 70) and row


def breaking_off():
    yield from itertools.islice(itertools.cycle(toy.rows(96)), 4100)
    raise OSError("The connection was lost.")


def faults(folder):
    bad, other = [*ROWS[:70], UNSUPERVISED, *ROWS[71:]], [*ROWS[:70], ROWS[0], *ROWS[71:]]
    exchange._SECONDS_TO_WAIT, usual = 1, exchange._SECONDS_TO_WAIT
    alone = stopped(write(folder / "one", bad if RANK == 2 else ROWS))
    exchange._SECONDS_TO_WAIT = usual
    return {
        "bad row": stopped(write(folder / "bad", bad)),
        "bad row with workers": stopped(write(folder / "bad", bad), num_workers=1),
        "transform": stopped(write(folder / "rows"), transform=failing),
        "reading": stopped(IterableDataset.from_generator(breaking_off), batch_size=100),
        "bad row on one rank": alone,
        # Its chunk is rank 1's to encode.
        "other row on one rank": stopped(write(folder / "other", other if RANK == 2 else ROWS)),
        "other parquet on one rank": stopped(parquet(folder / "p", toy.rows(92) + toy.rows(4, seed=int(RANK == 1)))),
    }


def after_a_look(files):
    """One rank reads some batches and asks for origins. All break off a pass, and then make a whole one."""
    loader = loader_of(files)
    loader.require_same_data_on_all_ranks()
    usual = agreement._SECONDS_TO_WAIT, exchange._SECONDS_TO_WAIT
    agreement._SECONDS_TO_WAIT = exchange._SECONDS_TO_WAIT = 0.1
    if RANK == 1:
        list(itertools.islice(loader, 5))
        loader.origins(7)
    agreement._SECONDS_TO_WAIT, exchange._SECONDS_TO_WAIT = usual
    dist.barrier()
    list(itertools.islice(loader, 3))
    dist.barrier()
    return trained(loader)[0]


def keys_in_the_store():
    gc.collect()
    dist.distributed_c10d._get_default_store().num_keys()  # Answered after this rank's writes.
    dist.barrier()
    count = dist.distributed_c10d._get_default_store().num_keys()
    dist.barrier()
    return count


def growth(files):
    """The store's keys beyond those at the start: after 3 and 4 epochs, and once the loader is gone."""
    before, loader, counts = keys_in_the_store(), loader_of(files), []
    for _ in range(4):
        trained(loader)
        counts.append(keys_in_the_store() - before)
    del loader
    return counts[-2], counts[-1], keys_in_the_store() - before


def large_parcel():
    board, parcel = Board("test"), np.random.default_rng(0).bytes(9 << 20)
    if RANK == 3:
        board.send("key", "label", parcel)
        board.label("key")  # A TCPStore does not answer a write, but does answer this after it.
    dist.barrier()
    results = board.receive("key", "label") == parcel, board.receive("key", "other"), board.receive("none", "label")
    dist.barrier()
    return results


def main(part, folder):
    # A busy machine must not be taken for an absent rank.
    agreement._SECONDS_TO_WAIT = exchange._SECONDS_TO_WAIT = 30
    rank_zero_only.rank = RANK  # Lightning was imported before this process had a rank.
    encode = Pipeline.encode_chunk
    Pipeline.encode_chunk = lambda pipeline, chunk: ENCODED.append(chunk.name) or encode(pipeline, chunk)
    address = {"init_method": f"file://{folder}/store", "rank": RANK, "world_size": 4} if part == "file" else {}
    dist.init_process_group("gloo", **address)
    gc.freeze()  # Or every collection would walk all of torch.
    own = folder / f"{part}-data-{RANK}"
    files, results = write(own / "rows"), {"parcel": large_parcel()}
    if part == "file":
        results["files"] = trained(loader_of(files))
        results["bytes"] = (folder / "store").stat().st_size
    else:
        for name, (source, options) in cases(own, folder).items():
            with warnings.catch_warnings(record=True, action="always") as caught:
                results[name] = trained(loader_of(source, **options))
            results[name, "warnings"] = [str(each.message) for each in caught if "stream" in str(each.message)]
        results["state"] = trained(loader_of(files, transform=numbering()))
        results["look"], results["growth"], results["faults"] = after_a_look(files), growth(files), faults(own)
        named = {"a": files, "b": write(own / "b", ROWS[::-1])}
        results["validation"] = trained(toy.data(files, named, **STREAM).val_dataloader())
        results["replicas"] = trained(loader_of(files, Geometry(RANK // 2, 2)))
        # Last, since the other two make no such loader.
        readers = dist.new_group([0, 3])
        results["some read"] = trained(loader_of(files, Geometry(RANK // 3, 2)), readers) if RANK in (0, 3) else None
    torch.save(results, folder / f"{part}-{RANK}.pt")
    gc.collect()
    dist.barrier()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
