"""A plan gives the rows of each epoch: from tables on disk, from a stream, or from sources that are evaluated apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash

from nemo_sft.batching.layouts import Layout
from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.core.examples import Examples
from nemo_sft.loading.exchange import Exchange, encoded_chunks
from nemo_sft.loading.mixture import Mixture, SourceShare
from nemo_sft.loading.position import (
    LAST_OF_EARLIER_DEFAULTS,
    ORDER,
    STATE_VERSION,
    UNRECORDED_BUFFER,
    Position,
    advice_on_defaults,
    earlier_fingerprint,
)
from nemo_sft.loading.steps import RowSpan
from nemo_sft.loading.units import Units, unit_type
from nemo_sft.packing.packer import Packs
from nemo_sft.packing.schedule import Mix, PackingRules, draw_counts
from nemo_sft.pipeline.pipeline import EncodedChunk, Pipeline
from nemo_sft.pipeline.stream import Stream
from nemo_sft.store.stored import StoredTable
from nemo_sft.store.tables import ExampleTable, joined

_PIPELINE = "tokenizer and options fingerprint"
_MIXTURE = "mixture shares, in examples an epoch"
_ROWS_COMPARED_FIRST = 100


class Plan:
    """What a loader needs of a split."""

    rules: PackingRules
    layout: Layout
    unit_type: type[Units] = Units
    # The rows and the units of an epoch, where they are known in advance.
    rows: int | None = None
    size: int | None = None
    # Whether a loader's workers are free to collate text. They always make the pixels.
    collates_in_workers = True
    # The sources of a training Mixture, in the order in which its spans number them.
    source_names: Sequence[str] = ()

    @property
    def parts(self) -> Mapping[str, "Plan"]:
        """Each source's own plan, if the sources are evaluated apart."""
        return {}

    @property
    def has_images(self) -> bool | None:
        """None for a stream whose first rows have none, where later ones could."""
        return self.table().image_slots is not None

    def spans(self, start: Position, step_rows: int, exchange: Exchange | None = None) -> Iterator[RowSpan]:
        """The rest of the epoch. With an `exchange`, the other ranks are expected to ask for the same."""
        raise NotImplementedError

    def identity(self, version: int) -> dict[str, Any]:
        """What must be unchanged, beside the rules, to resume from a state of this version."""
        raise NotImplementedError

    def advice_on_defaults(self) -> str:
        """The options that give the rows of a release with other defaults."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """What all ranks must agree on, beside the rules, before the first batch."""
        raise NotImplementedError

    def facts_of(self, span: RowSpan, epoch: int) -> dict[str, Any]:
        """What all ranks must also agree on before a span is trained."""
        return {}

    @property
    def uses_seed(self) -> bool:
        return self.rules.shuffle

    def shares(self, epoch: int) -> list[SourceShare]:
        raise OptionError("A stream's size is not known in advance.")

    def table(self) -> ExampleTable:
        """All the examples, in their sources' order."""
        raise OptionError("Predictions and compute_metrics need prepared data, not a stream.")


class TablePlan(Plan):
    """One table or several. Each unit comes once an epoch, unless a `mixture` sets shares.

    `from_factory` says that some table is a dataset that the user prepared.
    """

    size: int

    def __init__(
        self,
        tables: Mapping[str, ExampleTable],
        rules: PackingRules,
        layout: Layout,
        unit_type: type[Units],
        mixture: Mixture | None = None,
        *,
        from_factory: bool = False,
        quiet: bool = False,
    ) -> None:
        self.rules, self.layout, self.unit_type = rules, layout, unit_type
        self._tables, self._from_factory = tables, from_factory
        self.examples = joined(list(tables.values()))
        self._units = unit_type(self.examples, rules, layout)
        # For each source: its units, and how many of them an epoch draws.
        self._sizes = [len(table) // unit_type.size for table in tables.values()]
        self._counts = self._sizes if mixture is None else self._draw_counts(mixture)
        for name, count, size in zip(tables, self._counts, self._sizes, strict=True):
            if mixture is not None and not quiet:
                mixture.warn_of_repeats(name, count, size)
        self._is_mixed = self._counts != self._sizes
        cells = np.split(self._units.cells, np.cumsum(self._sizes)[:-1])
        self._schedule = self._units.schedule(Mix(cells, self._counts, rules.seed) if self._is_mixed else None)
        self.rows, self.size = self._schedule.rows, sum(self._counts)
        self._latest: tuple[tuple[int, int], RowSpan] | None = None
        self.source_names = () if mixture is None else list(tables)
        numbers = np.arange(len(tables), dtype=np.min_scalar_type(len(tables)))
        self._sources = None if mixture is None else numbers.repeat(list(map(len, tables.values())))

    def _draw_counts(self, mixture: Mixture) -> list[int]:
        weights = [
            size
            if (weight := mixture.parts[name].weight) is None
            else weight / (1 if mixture.by == "examples" else self._units.totals(table.target_counts).mean())
            for (name, table), size in zip(self._tables.items(), self._sizes, strict=True)
        ]
        mixture.require_sane(dict(zip(self._tables, self._sizes, strict=True)), weights, streams=False)
        counts = draw_counts(self._sizes, weights, mixture.size)
        if not all(counts):
            raise OptionError(
                f"With size={mixture.size}, {list(self._tables)[counts.index(0)]!r} would never be trained on. "
                "Raise the Mixture's size, or that source's weight."
            )
        return counts

    def spans(self, start: Position, step_rows: int, exchange: Exchange | None = None) -> Iterator[RowSpan]:
        # The latest epoch is kept, since the origins of many of its steps may be asked for.
        if self._latest is None or self._latest[0] != (start.epoch, start.group):
            self._latest = None  # Frees its memory first.
            self._latest = (start.epoch, start.group), self._units.epoch(self._schedule, start.epoch, start.group)
        span = self._latest[1]._replace(sources=self._sources)
        yield span.rows_between(start.rows) if start.rows else span

    def identity(self, version: int) -> dict[str, Any]:
        tables = self._tables.values()
        return {
            "data fingerprint": [table.fingerprint if version > 1 else table.fingerprint_of_tokens for table in tables],
            "number of examples": [len(table) for table in tables],
            _MIXTURE: self._counts if self._is_mixed else None,
            ORDER: self._schedule.fingerprint,
        }

    def advice_on_defaults(self) -> str:
        stored = [table for table in self.examples.holders() if isinstance(table, StoredTable)]
        files = (name for table in stored for name in table.origins_of(np.arange(1)).names)
        shifts = self._from_factory and self.layout.needs_untrained_last_token
        return advice_on_defaults([table.report for table in stored], files, shifts=shifts)

    def facts(self) -> dict[str, Any]:
        facts = self.identity(STATE_VERSION)
        facts["the checksum of the packs"] = facts.pop(ORDER)
        return facts

    @property
    def uses_seed(self) -> bool:
        return self.rules.shuffle or self._is_mixed

    def shares(self, epoch: int) -> list[SourceShare]:
        drawn = self._schedule.drawn(epoch)
        lengths, targets = map(self._units.totals, (self.examples.lengths, self.examples.target_counts))
        by_source = np.split(drawn, np.cumsum(self._counts)[:-1])
        return [
            SourceShare(
                name=name,
                examples_available=size,
                examples=len(draws),
                repeats=max(len(draws) - size, 0),
                tokens=int(lengths[draws].sum()),
                supervised_tokens=int(targets[draws].sum()),
                example_share=len(draws) / len(drawn),
                supervised_share=float(targets[draws].sum() / targets[drawn].sum()),
            )
            for name, size, draws in zip(self._tables, self._sizes, by_source, strict=True)
        ]

    def table(self) -> ExampleTable:
        return self.examples


class Buffer(NamedTuple):
    """Examples that are shuffled and packed together."""

    # As in `Position`.
    chunk: int
    examples: Examples
    cursors: tuple[tuple[int, ...], ...] = ()
    # As in `RowSpan`.
    sources: np.ndarray | None = None
    has_ambiguous_labels: bool = False


class BufferedPlan(Plan):
    """An epoch of unknown length, which is planned one buffer at a time.

    Every rank holds the whole of each buffer and forms the same global steps. So ranks need no collective to end
    together or to count a step's targets, and a position means the same to any number of them.
    """

    # The workers are busy encoding.
    collates_in_workers = False
    # Whether a resume compares a buffer's tokens, and not only its examples' sizes.
    _compares_tokens = True

    def __init__(self, rules: PackingRules, layout: Layout, buffer_size: int) -> None:
        self.rules, self.layout, self.unit_type, self._buffer_size = rules, layout, unit_type(rules), buffer_size

    def _buffers(self, start: Position, exchange: Exchange | None) -> Iterator[Buffer]:
        """The rest of the epoch, from the buffer that `start` names."""
        raise NotImplementedError

    def spans(self, start: Position, step_rows: int, exchange: Exchange | None = None) -> Iterator[RowSpan]:
        # Rows that wait for the next buffer to complete their step. At least one always does, so that the epoch's
        # last step is known to be the last.
        waiting = RowSpan(Examples.join([]), Packs(np.zeros(0, np.int64), np.zeros(1, np.int64)), start.rows)
        rows_before = start.rows_before_chunk
        for chunk, buffer, cursors, sources, is_ambiguous in self._buffers(start, exchange):
            units = self.unit_type(buffer, self.rules, self.layout)
            fresh = units.arranged(self.rules.rng(start.epoch, chunk), start.group, head=-rows_before % start.group)
            fresh = fresh._replace(sources=sources)
            # Trees depend on the tokens too.
            decisive = units.cells if fresh.work is None else np.concatenate([units.cells, *fresh.packs])
            digest = of_sizes = xxhash.xxh32_intdigest(decisive.astype("<i8").data) + 1
            if self._compares_tokens:
                content = buffer.keys.astype("<i4").tobytes() + buffer.weights.astype("<f4").tobytes()
                digest = xxhash.xxh32_intdigest(content, of_sizes - 1) + 1
            if chunk == start.chunk and start.rows > rows_before:
                _require_same_buffer(start.buffer, (digest, of_sizes), is_ambiguous)
            pending = _followed_by(waiting, fresh.rows_between(min(max(start.rows - rows_before, 0), fresh.rows)))
            ready = max((rows_before + fresh.rows - 1) // step_rows * step_rows - pending.first_row, 0)
            if ready:
                yield (
                    pending._replace(whole_from=max(rows_before - 1, 0))
                    .rows_between(0, ready)
                    ._replace(
                        ends_epoch=False, chunk=chunk, rows_before_chunk=rows_before, buffer=digest, cursors=cursors
                    )
                )
            waiting, rows_before = _trimmed(pending.rows_between(ready)), rows_before + fresh.rows
        yield waiting._replace(whole_from=waiting.first_row)

    def facts_of(self, span: RowSpan, epoch: int) -> dict[str, Any]:
        rows = f"the checksum of the stream from pack {span.first_row:,} of epoch {epoch}"
        packs = xxhash.xxh32_hexdigest(np.concatenate(span.packs, dtype="<i8").data)
        return {rows: cast(Examples, span.examples).checksum() + packs, "its end": span.ends_epoch}


class StreamPlan(BufferedPlan):
    """One stream, whose chunks fill buffers of `buffer_size` examples or more.

    Checkpoints know the stream by its own pipeline, unless `known_by` is another.
    """

    def __init__(
        self,
        stream: Stream,
        rules: PackingRules,
        layout: Layout,
        *,
        buffer_size: int,
        num_workers: int,
        quiet: bool,
        known_by: Pipeline | None = None,
    ) -> None:
        super().__init__(rules, layout, buffer_size)
        self.stream, self._num_workers, self._quiet = stream, num_workers, quiet
        self._known_by = known_by or stream.pipeline
        # Nothing else tells that a transform now returns other rows.
        self._compares_tokens = stream.pipeline.transform is not None

    @cached_property
    def has_images(self) -> bool | None:
        if self.layout.processor is None:
            return False
        return any(any(chunk.examples.images or ()) for chunk in islice(self.stream.encode(), 1)) or None

    def chunks(self, start: int, exchange: Exchange | None, *, quiet: bool = False) -> Iterator[EncodedChunk]:
        chunks = encoded_chunks(self.stream, start, self._num_workers, exchange)
        return self.stream.watched(chunks, quiet=quiet or self._quiet)

    def _buffers(self, start: Position, exchange: Exchange | None) -> Iterator[Buffer]:
        parts: list[Examples] = []
        first, is_ambiguous = start.chunk, False
        for index, chunk in enumerate(self.chunks(first, exchange and exchange._replace(lap=str(start.epoch))), first):
            is_ambiguous |= "ambiguous_labels" in chunk.report.notes
            if len(chunk.examples):
                parts.append(chunk.examples)
            if sum(map(len, parts)) >= self._buffer_size:
                yield Buffer(first, Examples.concatenate(parts), has_ambiguous_labels=is_ambiguous)
                parts, first, is_ambiguous = [], index + 1, False
        if parts:
            yield Buffer(first, Examples.concatenate(parts), has_ambiguous_labels=is_ambiguous)

    def identity(self, version: int) -> dict[str, Any]:
        if version > LAST_OF_EARLIER_DEFAULTS:
            return dict(self._identity)
        return self._identity | {_PIPELINE: earlier_fingerprint(replace(self.stream, pipeline=self._pinned))}

    @cached_property
    def _pinned(self) -> Pipeline:
        """The pipeline with its date stated, so that a run can resume on a later day by giving that date."""
        return self._known_by.with_options(template_date=self._known_by.date, fast=True)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        # The order is that of made-up examples, since a stream's are not known yet.
        lengths = np.arange(256) ** 2 % min(self.rules.capacity or 199, 199) + 1
        # A run that stopped at a bad row may resume and drop it. That changes no row before it.
        pipeline = self._pinned.with_options(on_invalid="error", on_unsupervised="error")
        return {
            "streaming": True,
            "data fingerprint": [self.stream.source.fingerprint()],
            "template_date": pipeline.date,
            _PIPELINE: pipeline.fingerprint,
            "buffer_size": self._buffer_size,
            ORDER: self.unit_type.order_fingerprint(lengths, self.rules),
        }

    def advice_on_defaults(self) -> str:
        return advice_on_defaults([chunk.report for chunk in islice(self.stream.encode(), 1)], self.stream.source.names)

    def facts(self) -> dict[str, Any]:
        # The identity would hash whole files. Every rank encodes these rows, so they are few; the spans cover the rest.
        return {"the checksum of the stream's first rows": self.stream.first_rows(_ROWS_COMPARED_FIRST).checksum()}


class SourcesPlan(Plan):
    """Sources that are evaluated in one pass. No batch holds two of them, so each can have a loss of its own."""

    def __init__(self, parts: Mapping[str, Plan]) -> None:
        self._parts, first = parts, next(iter(parts.values()))
        self.rules, self.layout = first.rules, first.layout
        self.rows = _total([plan.rows for plan in parts.values()])
        self.size = _total([plan.size for plan in parts.values()])

    @property
    def parts(self) -> Mapping[str, Plan]:
        return self._parts

    @property
    def has_images(self) -> bool | None:
        answers = {plan.has_images for plan in self.parts.values()}
        return next(answer for answer in (True, None, False) if answer in answers)

    def identity(self, version: int) -> dict[str, Any]:
        of_parts = [plan.identity(version) for plan in self.parts.values()]
        return {name: [each.get(name) for each in of_parts] for identity in of_parts for name in identity}

    def advice_on_defaults(self) -> str:
        return next(iter(self.parts.values())).advice_on_defaults()

    def facts(self) -> dict[str, Any]:
        return {"the list of sources": list(self.parts)}

    def table(self) -> ExampleTable:
        return joined([plan.table() for plan in self.parts.values()])


def _total(counts: Sequence[Any]) -> int | None:
    return None if None in counts else sum(counts)


def _followed_by(waiting: RowSpan, fresh: RowSpan) -> RowSpan:
    examples = Examples.concatenate([cast(Examples, each.examples) for each in (waiting, fresh)])
    count = len(waiting.packs.members)
    packs = Packs(
        np.concatenate([waiting.packs.members, count + fresh.packs.members]),
        np.concatenate([waiting.packs.offsets, count + fresh.packs.offsets[1:]]),
    )
    work = [each.work for each in (waiting, fresh) if each.work is not None]
    sources = [each.sources for each in (waiting, fresh) if each.sources is not None]
    span = RowSpan(examples, packs, waiting.first_row, work=np.concatenate(work) if work else None)
    return span._replace(sources=np.concatenate(sources) if sources else None)


def _trimmed(span: RowSpan) -> RowSpan:
    """The span without the examples that are in none of its rows."""
    members, offsets = span.packs
    examples, sources = span.examples.take(members), None if span.sources is None else span.sources[members]
    return span._replace(examples=examples, packs=Packs(np.arange(len(members)), offsets), sources=sources)


def _require_same_buffer(saved: int, digests: tuple[int, int], is_ambiguous: bool) -> None:
    """A stream is known by its source, so a corrected reading of some row shows only here."""
    if is_ambiguous if saved == UNRECORDED_BUFFER else saved not in (0, *digests):
        raise SFTDataError(
            "Cannot resume exactly: the rows around the checkpoint's place in the stream now give other tokens, so "
            "some would be skipped and others repeated. Resume with the data, any transform and the release of "
            "nemo_sft that wrote the checkpoint, or start a new run from its weights."
        )
