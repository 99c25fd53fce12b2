"""A finished cache entry's examples. Opening maps the index; a shard is mapped when it is first read."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.examples import UNKNOWN_TOKEN, Examples
from nemo_sft.core.origins import Origins
from nemo_sft.pipeline.report import Report
from nemo_sft.store.cache import Entry, Lease
from nemo_sft.store.index import Index, digests_of, plain_digests, read_index
from nemo_sft.store.sealed import mapped
from nemo_sft.store.shards import Shard, shard_name
from nemo_sft.store.tables import ExampleTable

EXAMPLES_LISTING = "examples"
INDEX_FILE = "index"


class StoredTable(ExampleTable):
    def __init__(
        self, entry: Entry, lease: Lease, listing: dict[str, Any], names: Sequence[str], shift_labels: bool | None
    ) -> None:
        """`names` are those of the source's files. An untrained last token is hidden, unless `shift_labels` is False.

        It is no target and no target's context, and a shifted row cannot hold it. So a source gives the same batches
        as the Dataset that is prepared from it, shifted or not.
        """
        self.entry, self.names, self._shift_labels = entry, names, shift_labels
        self.shard_starts = offsets_of(listing["shard_sizes"])
        self._report, self._weighted = listing["report"], listing["weighted"]
        self._open(lease)

    def _open(self, lease: Lease) -> None:
        self._lease = lease
        self._tokens: dict[int, tuple[memoryview, memoryview]] = {}
        self._index: Index = read_index(mapped(self.entry.path / INDEX_FILE), int(self.shard_starts[-1]))
        sizes = ("known_length", "known_length") if self._shift_labels is False else ("length", "needed_length")
        self.lengths, self.known_lengths, self.target_counts = map(self._index.__getitem__, (*sizes, "targets"))
        self.weight_sums = self._index["weight"] if self._weighted else None

    def __getstate__(self) -> dict[str, Any]:
        """Pickling the views would copy the files."""
        own = ("entry", "names", "shard_starts", "_shift_labels", "_report", "_weighted")
        return {key: vars(self)[key] for key in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(self.entry.lease())

    def with_last_tokens(self) -> "StoredTable":
        """With every token that its public rows hold."""
        if self._shift_labels is not None:
            return self
        whole = object.__new__(StoredTable)
        whole.__setstate__(self.__getstate__() | {"_shift_labels": False})
        return whole

    @cached_property
    def report(self) -> Report:
        return Report.from_json(self._report).renamed(lambda part: self.names[int(part)])

    def shard(self, number: int) -> Shard:
        try:
            return Shard.read(self.entry.path / shard_name(number))
        except (OSError, KeyError, ValueError, StopIteration, pa.ArrowException) as error:
            raise self.damaged(number) from error

    def take(self, indices: np.ndarray, *, known_only: bool = False) -> Examples:
        if not len(indices):
            return Examples.join([])
        shards, starts = self.shard_starts.searchsorted(indices, "right") - 1, self._index["start"][indices]
        needed, known = self._index["needed_length"][indices], self.known_lengths[indices]
        lengths, tokens = known if known_only else self.lengths[indices], self._tokens
        # Slicing and joining memoryviews costs half of what arrays do, and this runs for every batch.
        id_parts, weight_parts = [], []
        for shard, span in zip(shards.tolist(), map(slice, starts.tolist(), (starts + lengths).tolist()), strict=True):
            ids, weights = tokens.get(shard) or self._map(shard)
            id_parts.append(ids[span])
            weight_parts.append(weights[span])
        examples = Examples(
            np.frombuffer(bytearray().join(id_parts), np.int32),
            np.concatenate(weight_parts) if self._weighted else np.frombuffer(bytearray().join(weight_parts), bool),
            offsets_of(lengths),
        )
        # A failing disk, or a power cut, damages a file without changing its size or times.
        plain = not self._weighted and np.array_equal(lengths, needed)
        digests = plain_digests(id_parts, weight_parts) if plain else digests_of(examples, needed)
        if (wrong := digests != self._index["digest"][indices]).any():
            raise self.damaged(*shards[wrong].tolist())
        if not known_only:
            examples.ids[examples.offsets[1:][known < lengths] - 1] = UNKNOWN_TOKEN
        return examples

    def origins_of(self, indices: np.ndarray) -> Origins:
        return Origins(self.names, np.column_stack([self._index[name][indices] for name in ("part", "row", "line")]))

    def digests(self) -> np.ndarray:
        return self._index["digest"]

    def damaged(self, *shards: int) -> SFTDataError:
        """Touches the suspects, so that the next opening checks them in full and builds them again."""
        for name in {*map(shard_name, shards), INDEX_FILE}:
            with suppress(OSError):
                os.utime(self.entry.path / name)
        return SFTDataError(
            f"The cache file {self.entry.path / shard_name(shards[0])} is damaged or gone, so its examples are not "
            "used. Run again, or resume from a checkpoint: it is then built again from the source."
        )

    def _map(self, shard: int) -> tuple[memoryview, memoryview]:
        examples = self.shard(shard).examples
        self._tokens[shard] = examples.ids.data, examples.weights.data
        return self._tokens[shard]
