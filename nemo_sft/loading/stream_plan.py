"""The rows of an epoch, for data that is read as it trains.

Every rank reads the whole stream and forms the same global steps. So ranks need no communication to end together
or to count a step's targets, and a position means the same to any number of them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from nemo_sft.batching.layouts import Layout
from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.core.examples import Examples
from nemo_sft.loading.earlier_defaults import LAST_VERSION, advice, earlier_fingerprint
from nemo_sft.loading.mixture import SourceShare
from nemo_sft.loading.plans import Stretch, fitted_slots
from nemo_sft.loading.position import ORDER, UNRECORDED_BUFFER, Position
from nemo_sft.packing.packer import Packs
from nemo_sft.packing.schedule import PackingRules, Schedule, arrange
from nemo_sft.packing.tree_schedule import TreeSchedule, arrange_trees, path_lengths, work_of
from nemo_sft.packing.tries import Trie
from nemo_sft.packing.units import Units
from nemo_sft.pipeline.pipeline import EncodedChunk, Pipeline
from nemo_sft.pipeline.stream import Stream
from nemo_sft.sources.sources import Chunk
from nemo_sft.store.prefixes import sort_by_prefix

_PIPELINE = "tokenizer and options fingerprint"


class StreamPlan:
    """Chunks fill a buffer of `buffer_size` examples or more, which is shuffled and packed as a whole."""

    rows = None
    holds_pairs = False

    def __init__(
        self, stream: Stream, rules: PackingRules, layout: Layout, *, buffer_size: int, num_workers: int, quiet: bool
    ) -> None:
        self.stream, self.rules, self.layout = stream, rules, layout
        self._buffer_size, self._num_workers, self._quiet = buffer_size, num_workers, quiet

    def identity(self, version: int) -> dict[str, Any]:
        if version > LAST_VERSION:
            return dict(self._identity)
        return self._identity | {_PIPELINE: earlier_fingerprint(replace(self.stream, pipeline=self._pinned))}

    def advice_on_defaults(self) -> str:
        return advice([chunk.report for chunk in islice(self.stream.encode(), 1)], self.stream.source.names)

    @cached_property
    def _pinned(self) -> Pipeline:
        """A run that is resumed on a later day matches once it is given the first day's date."""
        return self.stream.pipeline.with_options(template_date=self.stream.pipeline.date, fast=True)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        pipeline = self._pinned
        return {
            "streaming": True,
            "data fingerprint": [self.stream.source.fingerprint()],
            "template_date": pipeline.date,
            _PIPELINE: pipeline.fingerprint,
            "buffer_size": self._buffer_size,
            ORDER: _order_fingerprint(self.rules),
        }

    def shares(self, epoch: int) -> list[SourceShare]:
        raise OptionError("A stream's size is not known in advance.")

    def stretches(self, start: Position, step_rows: int) -> Iterator[Stretch]:
        # Rows that wait for the next buffer to complete their step. At least one always does, so that the epoch's
        # last step is known to be the last.
        waiting = Stretch(Examples.join([]), Packs(np.zeros(0, np.int64), np.zeros(1, np.int64)), start.rows)
        rows_before = start.rows_before_chunk
        for chunk, buffer, slots, reread in self._buffers(start.chunk):
            rng = self.rules.rng(start.epoch, chunk)
            fresh = self._arranged(buffer, slots, rng, start.group, head=-rows_before % start.group)
            # Trees depend on the tokens too.
            decisive = slots if fresh.work is None else np.concatenate([slots, *fresh.packs])
            digest = of_sizes = xxhash.xxh32_intdigest(decisive.astype("<i8").data) + 1
            if self.stream.pipeline.transform:  # Nothing else tells that it now returns other rows.
                content = buffer.ids.astype("<i4").tobytes() + buffer.weights.astype("<f4").tobytes()
                digest = xxhash.xxh32_intdigest(content, of_sizes - 1) + 1
            if chunk == start.chunk and start.rows > rows_before:
                _require_same_buffer(start.buffer, (digest, of_sizes), reread)
            rows = len(fresh.packs.offsets) - 1
            pending = _followed_by(waiting, fresh.rows_between(min(max(start.rows - rows_before, 0), rows)))
            ready = max((rows_before + rows - 1) // step_rows * step_rows - pending.first_row, 0)
            if ready:
                yield pending.rows_between(0, ready)._replace(
                    ends_epoch=False, chunk=chunk, rows_before_chunk=rows_before, buffer=digest
                )
            waiting, rows_before = _trimmed(pending.rows_between(ready)), rows_before + rows
        yield waiting

    def _arranged(
        self, buffer: Examples, slots: np.ndarray, rng: np.random.Generator | None, group: int, head: int
    ) -> Stretch:
        if not self.rules.share_prefixes:
            return Stretch(buffer, arrange(slots, self.rules, rng, group, head), 0)
        paths, targets = path_lengths(buffer.known_lengths), buffer.target_counts
        tokens = replace(buffer, origins=None)
        trees = arrange_trees(Trie.of(sort_by_prefix(tokens, paths), paths, targets), self.rules, rng)
        return Stretch(buffer, trees.packs, 0, work=work_of(trees, paths, targets))

    def _buffers(self, start: int) -> Iterator[tuple[int, Examples, np.ndarray, bool]]:
        """Each buffer's first chunk, its examples, their cells, and whether any had ambiguous labels."""
        parts: list[Examples] = []
        slots: list[np.ndarray] = []
        reread = False
        for index, chunk in enumerate(self.stream.watched(self._chunks(start), quiet=self._quiet), start):
            examples, reread = chunk.examples, reread or "ambiguous_labels" in chunk.report.notes
            if len(examples):
                slots.append(fitted_slots(examples, Units(len(examples)), self.rules, self.layout))
                parts.append(examples)
            if sum(map(len, parts)) >= self._buffer_size:
                yield start, Examples.concatenate(parts), np.concatenate(slots), reread
                parts, slots, start, reread = [], [], index + 1, False
        if parts:
            yield start, Examples.concatenate(parts), np.concatenate(slots), reread

    def _chunks(self, start: int) -> Iterable[EncodedChunk]:
        if not self._num_workers:
            return self.stream.encode(start)
        # The loader takes from its workers in turn, which restores the chunks' order.
        dataset: Dataset = _EncodedChunks(self.stream, start)
        sampler = None
        if self.stream.pipeline.transform:  # A sampler runs in this process, as a transform must.
            pipeline, sampler = self.stream.transformed(start)
            dataset = _ChunkEncoder(pipeline)
        return DataLoader(
            dataset,
            sampler=sampler,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self._num_workers,
            generator=torch.Generator(),
        )


def _followed_by(waiting: Stretch, fresh: Stretch) -> Stretch:
    examples = Examples.concatenate([cast(Examples, each.examples) for each in (waiting, fresh)])
    count = len(waiting.packs.members)
    packs = Packs(
        np.concatenate([waiting.packs.members, count + fresh.packs.members]),
        np.concatenate([waiting.packs.offsets, count + fresh.packs.offsets[1:]]),
    )
    work = [each.work for each in (waiting, fresh) if each.work is not None]
    return Stretch(examples, packs, waiting.first_row, work=np.concatenate(work) if work else None)


def _trimmed(stretch: Stretch) -> Stretch:
    """Without the examples that are in none of its rows."""
    members, offsets = stretch.packs
    return stretch._replace(examples=stretch.examples.take(members), packs=Packs(np.arange(len(members)), offsets))


def _order_fingerprint(rules: PackingRules) -> str:
    """Of made-up examples, since a stream's are not known yet."""
    lengths = np.arange(256) ** 2 % min(rules.capacity or 199, 199) + 1
    if not rules.share_prefixes:
        return Schedule(lengths, rules).fingerprint
    shared = np.minimum(lengths, np.roll(lengths, 1)) * (np.arange(256) % 5) // 4
    return TreeSchedule(Trie(np.arange(256), shared, lengths, lengths), rules).fingerprint


def _require_same_buffer(saved: int, digests: tuple[int, int], reread: bool) -> None:
    """A stream is known by its source, so a corrected reading of some row shows only here."""
    if reread if saved == UNRECORDED_BUFFER else saved not in (0, *digests):
        raise SFTDataError(
            "Cannot resume exactly: the rows around the checkpoint's place in the stream now give other tokens, so "
            "some would be skipped and others repeated. Resume with the data, any transform and the release of "
            "nemo_sft that wrote the checkpoint, or start a new run from its weights."
        )


class _EncodedChunks(IterableDataset):
    def __init__(self, stream: Stream, start: int) -> None:
        self._stream, self._start = stream, start

    def __iter__(self) -> Iterator[EncodedChunk]:
        worker = get_worker_info()
        index, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        return self._stream.encode(self._start + index, workers)


class _ChunkEncoder(Dataset):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __getitem__(self, chunk: Chunk) -> EncodedChunk:
        return self._pipeline.encode_chunk(chunk)


def _unchanged(chunk: Any) -> Any:
    return chunk
