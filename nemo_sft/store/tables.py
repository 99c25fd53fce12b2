"""Tables of examples: random access, wherever the tokens are stored, with all sizes known in advance."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.examples import Examples, Origins

if TYPE_CHECKING:
    pass

_TOKENS_SCANNED_TOGETHER = 1 << 18


class ExampleTable(ABC):
    """Examples by number. Planning reads only their sizes; a batch reads their tokens with `take`."""

    # These three are int32, one for each example, as `Examples` has them.
    lengths: np.ndarray
    known_lengths: np.ndarray
    target_counts: np.ndarray
    # float32; or None if every weight is 0 or 1, and they are the target counts.
    weight_sums: np.ndarray | None = None
    # int32, as `Examples` has them; or None if no example has an image.
    image_slots: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def holders(self) -> list["ExampleTable"]:
        """The tables that store these examples."""
        return [self]

    @abstractmethod
    def take(self, indices: np.ndarray, *, known_only: bool = False) -> Examples:
        """The examples with these numbers, without origins. With `known_only`, unknown tokens may be left out."""

    @abstractmethod
    def origins_of(self, indices: np.ndarray) -> Origins: ...

    @abstractmethod
    def digests(self) -> np.ndarray: ...

    def scan(self, *, known_only: bool = False) -> Iterator[tuple[int, Examples]]:
        """All examples in order, a few at a time, each time with the number of the first."""
        step = max(_TOKENS_SCANNED_TOGETHER * len(self) // max(int(self.lengths.sum(dtype=np.int64)), 1), 1)
        for start in range(0, len(self), step):
            yield start, self.take(np.arange(start, min(start + step, len(self))), known_only=known_only)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the examples in order, however they are sharded, padded or typed."""
        digest = xxhash.xxh3_128(self.lengths.data)
        digest.update(self.known_lengths.data)
        digest.update(self.digests().data)
        return digest.hexdigest()

    @cached_property
    def fingerprint_of_tokens(self) -> str:
        """The hash that version 1 of the loader state stores. This reads every token."""
        ids, trained = xxhash.xxh3_128(), xxhash.xxh3_128()
        for _, examples in self.scan():
            ids.update(examples.ids.data)
            trained.update(examples.trained.data)
        return xxhash.xxh3_128_hexdigest(xxhash.xxh3_128_digest(self.lengths.data) + ids.digest() + trained.digest())


class TableSubset(ExampleTable):
    """Some of a table's examples, in any order."""

    def __init__(self, table: ExampleTable, chosen: np.ndarray) -> None:
        self._table, self._chosen = table, chosen
        self.lengths, self.known_lengths = table.lengths[chosen], table.known_lengths[chosen]
        self.target_counts = table.target_counts[chosen]
        self.weight_sums = None if table.weight_sums is None else table.weight_sums[chosen]
        self.image_slots = None if table.image_slots is None else table.image_slots[chosen]

    def holders(self) -> list[ExampleTable]:
        return self._table.holders()

    def take(self, indices: np.ndarray, *, known_only: bool = False) -> Examples:
        return self._table.take(self._chosen[indices], known_only=known_only)

    def origins_of(self, indices: np.ndarray) -> Origins:
        return self._table.origins_of(self._chosen[indices])

    def digests(self) -> np.ndarray:
        return self._table.digests()[self._chosen]


class Relabelled(ExampleTable):
    """A table with other origins for its examples, such as their source's name in a mixture."""

    def __init__(self, table: ExampleTable, relabel: Callable[[Origins], Origins]) -> None:
        self._table, self._relabel = table, relabel
        self.lengths, self.known_lengths, self.target_counts = table.lengths, table.known_lengths, table.target_counts
        self.weight_sums, self.image_slots = table.weight_sums, table.image_slots

    def holders(self) -> list[ExampleTable]:
        return self._table.holders()

    def take(self, indices: np.ndarray, *, known_only: bool = False) -> Examples:
        return self._table.take(indices, known_only=known_only)

    def origins_of(self, indices: np.ndarray) -> Origins:
        return self._relabel(self._table.origins_of(indices))

    def digests(self) -> np.ndarray:
        return self._table.digests()


class JoinedTables(ExampleTable):
    """Several tables, numbered end to end."""

    def __init__(self, tables: Sequence[ExampleTable]) -> None:
        self._tables = tables
        self._starts = offsets_of([len(table) for table in tables])
        self.lengths = np.concatenate([table.lengths for table in tables])
        self.known_lengths = np.concatenate([table.known_lengths for table in tables])
        self.target_counts = np.concatenate([table.target_counts for table in tables])
        if any(table.weight_sums is not None for table in tables):
            sums = [table.target_counts if table.weight_sums is None else table.weight_sums for table in tables]
            self.weight_sums = np.concatenate(sums, dtype=np.float32)
        if any(table.image_slots is not None for table in tables):
            slots = [np.zeros_like(each.lengths) if each.image_slots is None else each.image_slots for each in tables]
            self.image_slots = np.concatenate(slots)

    def holders(self) -> list[ExampleTable]:
        return [holder for table in self._tables for holder in table.holders()]

    def take(self, indices: np.ndarray, *, known_only: bool = False) -> Examples:
        if not len(indices):
            return Examples.join([])
        groups, order = self._grouped(indices)
        taken = Examples.concatenate([table.take(own, known_only=known_only) for table, own in groups]).take(order)
        return taken if taken.images or self.image_slots is None else replace(taken, images=[()] * len(taken))

    def origins_of(self, indices: np.ndarray) -> Origins:
        groups, order = self._grouped(indices)
        return Origins.concatenate(table.origins_of(own) for table, own in groups).take(order)

    def digests(self) -> np.ndarray:
        return np.concatenate([table.digests() for table in self._tables])

    def _grouped(self, indices: np.ndarray) -> tuple[list[tuple[ExampleTable, np.ndarray]], np.ndarray]:
        """Each table with its own numbers for the indices in it, and the order that undoes this grouping."""
        owners = self._starts.searchsorted(indices, "right") - 1
        groups = [(self._tables[each], indices[owners == each] - self._starts[each]) for each in np.unique(owners)]
        return groups, np.argsort(np.argsort(owners, kind="stable"))


def joined(tables: Sequence[ExampleTable]) -> ExampleTable:
    return tables[0] if len(tables) == 1 else JoinedTables(tables)
