"""Preference pairs as a source of a split, and what each takes in a pack."""

import json
import os
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.errors import Problem, error_for
from nemo_sft.core.pairs import ID_KEYS
from nemo_sft.packing.pair_trees import PairPaths
from nemo_sft.packing.tree_schedule import path_lengths
from nemo_sft.store.prefixes import shared_lengths
from nemo_sft.store.tables import ExampleTable

_TOKENS_READ_TOGETHER = 1 << 19


def holds_pairs(source: Any) -> bool:
    """Whether the source has the rows of `make_preference_dataset`, in memory or in a folder of `save_to_disk`."""
    columns: Any = ()
    if isinstance(source, DatasetDict):
        return any(map(holds_pairs, source.values()))
    if isinstance(source, Dataset):
        columns = source.column_names
    elif isinstance(source, list | tuple) and source and isinstance(source[0], Mapping):
        columns = source[0]
    elif isinstance(source, str | os.PathLike):
        columns = _saved_columns(Path(os.path.expanduser(source)))
    return set(ID_KEYS).issubset(columns) and "input_ids" not in columns


def _saved_columns(folder: Path) -> Any:
    """Any fault of the folder is left for its reader to name."""
    try:
        if (folder / "dataset_dict.json").is_file():
            folder /= json.loads((folder / "dataset_dict.json").read_bytes())["splits"][0]
        return dict(json.loads((folder / "dataset_info.json").read_bytes())["features"])
    except (OSError, ValueError, LookupError, TypeError):
        return ()


def pair_paths(table: ExampleTable) -> PairPaths:
    """This reads every token once."""
    paths, shared = path_lengths(table.known_lengths), []
    before = offsets_of(table.lengths)[::2]
    edges = np.unique([*before.searchsorted(np.arange(0, before[-1], _TOKENS_READ_TOGETHER)), len(before) - 1])
    for first, end in pairwise(edges):
        read = table.take(np.arange(2 * first, 2 * end))
        shared.append(shared_lengths(read.ids, read.offsets)[1::2])
    chosen, rejected = paths[0::2], paths[1::2]
    return PairPaths(chosen, rejected, np.minimum(np.concatenate(shared), np.minimum(chosen, rejected)))


def require_room(table: ExampleTable, cells: np.ndarray, capacity: int, *, shared: bool) -> None:
    """`cells` are those of each pair."""
    if not len(pairs := np.flatnonzero(cells > capacity)):
        return
    prompt = "once" if shared else "before each"
    detail = f"its two sides, with the prompt {prompt}, take {{}} tokens, longer than a pack of seq_length={capacity}."
    origins = table.origins_of(2 * pairs)
    problems = [Problem(origin, "too_long", detail.format(n)) for origin, n in zip(origins, cells[pairs], strict=True)]
    raise error_for(
        problems,
        f"A pair is never split between packs. Raise the packs' seq_length to {cells.max()}, or prepare the pairs with "
        f"make_preference_dataset(..., seq_length={capacity // 2}), which bounds the prompt and one side.",
    )
