"""What `share_prefixes=True` would save. That depends on tokens, so a check sets some aside in a temporary file."""

import mmap
import tempfile
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.examples import Examples
from nemo_sft.packing.schedule import PackingRules, Schedule
from nemo_sft.packing.tree_schedule import TreeSchedule, path_lengths
from nemo_sft.packing.trees import DEFAULT_GROUP_SIZE
from nemo_sft.packing.tries import Trie
from nemo_sft.store.prefixes import sort_by_prefix

NOT_SPOOLED = -1
_MOST_TOKENS_SPOOLED = 1 << 26
# With no seq_length, packs are this wide, or as wide as the longest example needs.
_USUAL_WIDTH = 2048
_EXAMPLES_DRAWN = 48


class Branch(NamedTuple):
    """An example in a pack: the tokens that it takes from the examples above it, those it adds, and its targets."""

    shared: int
    added: int
    targets: int

    @property
    def length(self) -> int:
        return self.shared + self.added


class Sharing(NamedTuple):
    seq_length: int
    # All that are kept, or the first of very many. The other figures cover these.
    examples: int
    # What an epoch computes, and in how many packs: without sharing, and with it.
    plain_cells: int
    cells: int
    plain_packs: int
    packs: int
    # The first examples of a pack whose saving is the median one.
    typical_pack: list[Branch]

    @property
    def ratio(self) -> float:
        return self.plain_cells / self.cells


class TokenSpool:
    """Takes ids until it holds enough, or the disk is full."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._tokens, self._full = 0, False

    def add(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray | int:
        """Where each example now starts."""
        if not self._full:
            self._full = True
            with suppress(OSError):
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                if self._file.write(ids.data) == ids.nbytes:
                    starts, self._tokens = self._tokens + offsets_of(lengths)[:-1], self._tokens + len(ids)
                    self._full = self._tokens >= _MOST_TOKENS_SPOOLED
                    return starts
        return NOT_SPOOLED

    def ids(self) -> memoryview:
        if self._file is None or not self._tokens:
            return np.zeros(0, np.int32).data
        return memoryview(mmap.mmap(self._file.fileno(), 4 * self._tokens, access=mmap.ACCESS_READ)).cast("i")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class _Spooled(NamedTuple):
    ids: memoryview
    starts: np.ndarray
    lengths: np.ndarray

    def take(self, indices: np.ndarray) -> Examples:
        starts, lengths = self.starts[indices], self.lengths[indices]
        spans = map(slice, starts.tolist(), (starts + lengths).tolist())
        ids = np.frombuffer(b"".join(map(self.ids.__getitem__, spans)), np.int32)
        return Examples(ids, np.zeros(len(ids), bool), offsets_of(lengths))


def sharing(ids: memoryview, kept: np.ndarray, seq_length: int | None) -> Sharing | None:
    """By the planner that training uses, on the spool's `ids`. An example kept though too long counts as cut."""
    kept = kept[kept["start"] != NOT_SPOOLED]
    if not len(kept):
        return None
    width = seq_length or max(_USUAL_WIDTH, 1 << int(kept["slots"].max() - 1).bit_length())
    slots = np.minimum(kept["slots"], width)
    lengths = path_lengths(slots)
    targets = np.minimum(kept["targets"], lengths)
    order = sort_by_prefix(_Spooled(ids, kept["start"], lengths), lengths)
    plain = PackingRules(capacity=width)
    rules = replace(plain, share_prefixes=True, max_group_size=DEFAULT_GROUP_SIZE)
    trees = TreeSchedule(Trie.of(order, lengths, targets), rules).epoch(0)
    added = lengths[trees.members] - trees.shared
    cells, tokens = (np.add.reduceat(values, trees.offsets[:-1]) for values in (added, slots[trees.members]))
    typical = np.argsort(tokens / cells, kind="stable")[trees.rows // 2]
    drawn = np.arange(*trees.offsets[typical : typical + 2])[:_EXAMPLES_DRAWN]
    return Sharing(
        seq_length=width,
        examples=len(kept),
        plain_cells=int(tokens.sum()),
        cells=int(cells.sum()),
        plain_packs=Schedule(slots, plain).rows,
        packs=trees.rows,
        typical_pack=list(
            map(Branch, trees.shared[drawn].tolist(), added[drawn].tolist(), targets[trees.members[drawn]].tolist())
        ),
    )
