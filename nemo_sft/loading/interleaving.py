"""A Mixture that holds streams. Their sizes are not known, so each buffer is drawn from the sources as they are read.

Every example has a time: how much its source has given up to the example's middle, over the source's share. Examples
are drawn in the order of their times. With shares of 3 to 1, the first source's come at 1/6, 3/6, 5/6, ... and the
second's at 3/6, 9/6, ..., so the shares hold in every buffer. A *lap* is one pass over one source.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np

from nemo_sft.batching.layouts import Layout
from nemo_sft.core.examples import Examples
from nemo_sft.loading.exchange import Exchange
from nemo_sft.loading.mixture import MOST_PASSES, Mixture, SourceShare
from nemo_sft.loading.plans import Buffer, BufferedPlan, StreamPlan
from nemo_sft.loading.position import ORDER, Position
from nemo_sft.loading.preparing import PreparedSource, with_source_name
from nemo_sft.loading.units import first_of_row
from nemo_sft.packing.schedule import PackingRules, normalised
from nemo_sft.pipeline.stream import Stream
from nemo_sft.store.tables import ExampleTable

# A table is read in blocks of this many examples, as a stream is in chunks. Checkpoints count them.
_BLOCK = 2000
# A stream is judged by the chunks that hold this many rows.
_FIRST_ROWS = 1000

# Given a lap and a block's number, it gives the blocks from there on, with their numbers.
Reader = Callable[[int, int], Iterator[tuple[int, Examples]]]


class Cursor(NamedTuple):
    """How far a source has been drawn. Amounts are examples or supervised tokens, whichever the shares count."""

    lap: int = 0
    block: int = 0
    # The block's examples that are drawn.
    drawn: int = 0
    # The amount before the block, over all laps; and that of the first lap, or 0 until it has ended.
    amount: int = 0
    first_lap: int = 0


class _Sample(NamedTuple):
    """What is known of a source in advance: all of a table, and a stream's first rows."""

    # The examples in a lap, estimated for a stream. None if nothing tells.
    size: int | None
    mean_tokens: float
    mean_targets: float
    has_images: bool
    checksum: str


class MixedPlan(BufferedPlan):
    """An epoch ends when every source has given all its examples. Sources that end sooner begin again.

    With no weights none begins again, and each is spread over the epoch by its estimated size. With a `size`, an epoch
    is that many examples, and each source goes on where the epoch before left it.
    """

    def __init__(
        self,
        mixture: Mixture,
        prepared: Mapping[str, PreparedSource],
        tables: Mapping[str, ExampleTable],
        rules: PackingRules,
        layout: Layout,
        *,
        buffer_size: int,
        num_workers: int,
        quiet: bool,
    ) -> None:
        super().__init__(rules, layout, buffer_size)
        # All streams are open at once, so they share the workers.
        workers = num_workers and max(num_workers // (len(prepared) - len(tables)), 1)
        streamed = partial(StreamPlan, buffer_size=buffer_size, num_workers=workers, quiet=quiet)
        sources: dict[str, ExampleTable | StreamPlan] = {
            name: streamed(each.content, rules, layout, known_by=each.known_by)
            if isinstance(each.content, Stream)
            else tables[name]
            for name, each in prepared.items()
        }
        self._mixture, self._sources, self._quiet = mixture, sources, quiet
        self.source_names = list(sources)
        self._samples = [
            _sample_of_stream(each.stream) if isinstance(each, StreamPlan) else _sample_of_table(each)
            for each in sources.values()
        ]
        sizes = [sample.size for sample in self._samples]
        weights = [mixture.parts[name].weight or size for name, size in zip(sources, sizes, strict=True)]
        # A stream of unknown size has more than its first rows, and is taken to be as large as any other source.
        self._shares = normalised([weight or max([_FIRST_ROWS, *filter(None, sizes)]) for weight in weights])
        self._counts_tokens = mixture.has_weights and mixture.by == "tokens"
        self._repeats = mixture.has_weights or mixture.size is not None
        # With a `size`: where the epochs begin that have been reached.
        self._epoch_starts = {0: [Cursor()] * len(sources)}
        if None not in sizes:
            estimates = dict(zip(sources, filter(None, sizes), strict=True))
            mixture.require_sane(estimates, self._example_shares, streams=True)
        for share in self.shares(0) if not quiet else ():
            if share.examples and share.examples_available:
                mixture.warn_of_repeats(share.name, share.examples, share.examples_available)

    @property
    def contents(self) -> list[ExampleTable | Stream]:
        return [each.stream if isinstance(each, StreamPlan) else each for each in self._sources.values()]

    @property
    def has_images(self) -> bool | None:
        return any(sample.has_images for sample in self._samples) or (False if self.layout.processor is None else None)

    def _buffers(self, start: Position, exchange: Exchange | None) -> Iterator[Buffer]:
        epoch, size, number = start.epoch, self._mixture.size, start.chunk
        cursors = [Cursor(*each) for each in start.cursors] or self._start_of(epoch, exchange)
        drawn = [
            _Drawing(self._reader(index, epoch, exchange), cursor, share, self._counts_tokens)
            for index, (cursor, share) in enumerate(zip(cursors, self._shares, strict=True))
        ]
        while True:
            cursors = [source.cursor for source in drawn]
            room = self._buffer_size if size is None else min(self._buffer_size, size - number * self._buffer_size)
            if not (parts := list(self._draws(drawn, room))):
                break
            owners, times, examples = zip(*parts, strict=True)
            sources = np.repeat(owners, list(map(len, times)))
            order = np.lexsort((sources, np.concatenate(times)))
            buffer = Examples.concatenate(examples).take(order)
            yield Buffer(number, buffer, sources=sources[order], cursors=tuple(map(tuple, cursors)))
            number += 1
        if size is not None:
            self._epoch_starts[epoch + 1] = cursors

    def _start_of(self, epoch: int, exchange: Exchange | None) -> list[Cursor]:
        """Only reading tells where an epoch of a given size ends, so any that were not seen to their end are read."""
        if self._mixture.size is None:
            return self._epoch_starts[0]
        for earlier in range(max(known for known in self._epoch_starts if known <= epoch), epoch):
            for _ in self._buffers(Position(earlier), exchange):
                pass
        return self._epoch_starts[epoch]

    def _draws(self, sources: Sequence["_Drawing"], room: int) -> Iterator[tuple[int, np.ndarray, Examples]]:
        """The next `room` examples, or the epoch's last. Each part has its source's number and its examples' times."""
        while room > 0:
            live = {index: each for index, each in enumerate(sources) if each.has_more(repeats=self._repeats)}
            # No later block of any source has an example before this time.
            horizon = min((each.end_of_block for each in live.values()), default=0)
            if self._mixture.size is None and all(each.cursor.first_lap for each in sources):
                horizon = min(horizon, max(each.end_of_first_lap for each in sources))
            times = {index: each.times_until(horizon) for index, each in live.items()}
            if not any(map(len, times.values())):
                return
            owners = np.repeat(list(times), list(map(len, times.values())))
            earliest = owners[np.argsort(np.concatenate(list(times.values())), kind="stable")[:room]]
            room -= len(earliest)
            for index, amount in zip(*(each.tolist() for each in np.unique(earliest, return_counts=True)), strict=True):
                yield index, times[index][:amount], (source := sources[index]).draw(amount)
                if source.passes > MOST_PASSES and not self._quiet:
                    self._mixture.warn_of_repeats(self.source_names[index])

    def _reader(self, index: int, epoch: int, exchange: Exchange | None) -> Reader:
        name = self.source_names[index]
        if not isinstance(source := self._sources[name], StreamPlan):
            # With a size, laps run on from one epoch into the next.
            return partial(self._table_blocks, source, (epoch if self._mixture.size is None else 0, index))
        # A short stream may be repeated many times in a buffer, so it is encoded only once.
        whole: list[tuple[int, Examples]] = []

        def blocks(lap: int, first: int) -> Iterator[tuple[int, Examples]]:
            if whole:
                yield from whole
                return
            own = exchange and exchange._replace(stream=index, lap=f"{epoch}.{lap}")
            kept: list[Any] = []
            total = math.inf if first else 0
            for number, (examples, *_) in enumerate(source.chunks(first, own, quiet=lap > 0), first):
                if len(examples):
                    origins = with_source_name(name, examples.origins_of(np.arange(len(examples))))
                    block, total = (number, replace(examples, origins=origins)), total + len(examples)
                    kept = [*kept, block] if total <= self._buffer_size else []
                    yield block
            whole.extend(kept)

        return blocks

    def _table_blocks(
        self, table: ExampleTable, key: tuple[int, int], lap: int, first: int
    ) -> Iterator[tuple[int, Examples]]:
        order = np.arange(len(table))
        if (rng := self.rules.rng(*key, lap)) is not None:
            places = rng.permutation(len(table))
            if self.rules.share_prefixes:  # A row's examples can share a prefix only within a buffer.
                places = places[first_of_row(table.origins_of(order))]
            order = np.argsort(places, kind="stable")
        for number, start in enumerate(range(first * _BLOCK, len(order), _BLOCK), first):
            chosen = order[start : start + _BLOCK]
            yield number, replace(table.take(chosen), origins=table.origins_of(chosen))

    @cached_property
    def _example_shares(self) -> np.ndarray:
        return normalised(self._shares / [each.mean_targets if self._counts_tokens else 1 for each in self._samples])

    def shares(self, epoch: int) -> list[SourceShare]:
        """Estimates, which are the same for every epoch."""
        shares, sizes = self._example_shares, [sample.size for sample in self._samples]
        supervised = normalised(shares * [sample.mean_targets for sample in self._samples])
        total: float | None = self._mixture.size
        if total is None and None not in sizes:
            total = float(np.max(np.array(sizes) / shares))
        found = []
        for name, sample, share, of_targets in zip(self._sources, self._samples, shares, supervised, strict=True):
            drawn = sample.size if not self._repeats else None if total is None else round(total * share)
            found.append(
                SourceShare(
                    name=name,
                    examples_available=sample.size,
                    examples=drawn,
                    repeats=0 if not self._repeats else drawn and sample.size and max(drawn - sample.size, 0),
                    tokens=drawn and round(drawn * sample.mean_tokens),
                    supervised_tokens=drawn and round(drawn * sample.mean_targets),
                    example_share=float(share),
                    supervised_share=float(of_targets),
                    estimated=True,
                )
            )
        return found

    @property
    def _settings(self) -> dict[str, Any]:
        return {
            "mixture shares": self._shares.tolist(),
            "what the mixture's shares count": "tokens" if self._counts_tokens else "examples",
            "whether the mixture repeats": self._repeats,
            "mixture size": self._mixture.size,
            "buffer_size": self._buffer_size,
        }

    def identity(self, version: int) -> dict[str, Any]:
        of_sources = [
            each.identity(version) if isinstance(each, StreamPlan) else {"data fingerprint": [each.fingerprint]}
            for each in self._sources.values()
        ]
        listed = {name: [each.get(name) for each in of_sources] for identity in of_sources for name in identity}
        return listed | self._settings | {ORDER: next(filter(None, listed[ORDER]))}

    def advice_on_defaults(self) -> str:
        return "The checkpoint is from a release of nemo_sft in which a Mixture could not stream."

    def facts(self) -> dict[str, Any]:
        return self._settings | {"the checksum of each source's first rows": [each.checksum for each in self._samples]}


class _Drawing:
    """One source while it is drawn from."""

    def __init__(self, read: Reader, cursor: Cursor, share: float, counts_tokens: bool) -> None:
        self.cursor, self._read, self._share, self._counts_tokens = cursor, read, share, counts_tokens
        self._blocks = read(cursor.lap, cursor.block)
        self._block: Examples | None = None
        # The source's amount before each example of the block, and after the last.
        self._edges = np.zeros(0, np.int64)
        self._amount_drawn, self._has_ended = 0, False

    def has_more(self, *, repeats: bool) -> bool:
        """Move on to a block that has an example left, if there is one."""
        if self._block is None:
            self._open(next(self._blocks), self.cursor)
        while not self._has_ended and self.cursor.drawn == len(self._edges) - 1:
            following = self.cursor._replace(drawn=0, amount=int(self._edges[-1]))
            if (block := next(self._blocks, None)) is not None:
                self._open(block, following)
            elif repeats:
                following = following._replace(lap=following.lap + 1, first_lap=following.first_lap or following.amount)
                self._blocks = self._read(following.lap, 0)
                self._open(next(self._blocks), following)
            else:
                self._has_ended = True
        return not self._has_ended

    def _open(self, numbered: tuple[int, Examples], cursor: Cursor) -> None:
        number, self._block = numbered
        amounts = self._block.target_counts if self._counts_tokens else np.ones(len(self._block), np.int64)
        self._edges = cursor.amount + np.concatenate([[0], np.cumsum(amounts, dtype=np.int64)])
        self.cursor = cursor._replace(block=number, drawn=min(cursor.drawn, len(amounts)))

    @property
    def end_of_block(self) -> float:
        return self._edges[-1] / self._share

    @property
    def end_of_first_lap(self) -> float:
        return self.cursor.first_lap / self._share

    @property
    def passes(self) -> float:
        """How many times over the source has been drawn since this object was made; 0 during its first lap."""
        return self._amount_drawn / (self.cursor.first_lap or math.inf)

    def times_until(self, horizon: float) -> np.ndarray:
        edges = self._edges[self.cursor.drawn :]
        times = (edges[:-1] + edges[1:]) / 2 / self._share
        return times[: times.searchsorted(horizon, "right")]

    def draw(self, count: int) -> Examples:
        block, first = cast(Examples, self._block), self.cursor.drawn
        self.cursor = self.cursor._replace(drawn=(end := first + count))
        self._amount_drawn += int(self._edges[end] - self._edges[first])
        offsets = block.offsets[first : end + 1]
        tokens, images = slice(offsets[0], offsets[-1]), block.images and block.images[first:end]
        origins = block.origins_of(np.arange(first, end))
        return Examples(block.ids[tokens], block.weights[tokens], offsets - offsets[0], origins, images)


def _sample_of_table(table: ExampleTable) -> _Sample:
    means = float(table.lengths.mean()), float(table.target_counts.mean())
    return _Sample(len(table), *means, table.image_slots is not None, table.fingerprint)


def _sample_of_stream(stream: Stream) -> _Sample:
    """A stream's size is estimated from the part of its files, or of its `limit`, that its first rows take."""
    parts, rows, size_read = [], 0, 0
    for chunk in stream.source.chunks():
        if rows >= _FIRST_ROWS:
            total, limit = stream.source.size, stream.pipeline.options.limit
            times = total / size_read if total and size_read else limit and limit / rows
            break
        parts.append(stream.encode_chunk(chunk).examples)
        rows, size_read = rows + chunk.row_count, size_read + chunk.size
    else:
        times = 1
    first = Examples.concatenate(parts)
    means = (max(int(each.sum()) / max(len(first), 1), 1) for each in (first.lengths, first.target_counts))
    size = max(round(times * len(first)), 1) if times else None
    return _Sample(size, next(means), next(means), any(first.images or ()), first.checksum())
