"""Examples encoded as they are read, with nothing written to disk."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from nemo_sft.errors import NoSupervisionError, printable
from nemo_sft.reading.sources import Source
from nemo_sft.store.pipeline import EncodedChunk, Pipeline
from nemo_sft.store.report import NOTES
from nemo_sft.store.table import rows_table

if TYPE_CHECKING:
    from datasets import IterableDataset

# Datasets derived by `map`, `take` and the like do not inherit it, and so are read as the rows that they yield.
_STREAM_ATTRIBUTE = "_nemo_sft_stream"
_HARMLESS = {"straddling_token", "escaped_control_token"}


@dataclass(frozen=True)
class Stream:
    source: Source
    pipeline: Pipeline

    def encode(self, start: int = 0, stride: int = 1) -> Iterator[EncodedChunk]:
        """Every `stride`-th chunk from `start`. The others are passed over unparsed."""
        return map(self.pipeline.encode_chunk, islice(self.source.chunks(), start, None, stride))

    def watched(self, chunks: Iterable[EncodedChunk], *, quiet: bool = False) -> Iterator[EncodedChunk]:
        """Pass chunks on. Training may stop before the stream does, so each kind of loss is announced at once."""
        read = targets = 0
        losses: Counter[str] = Counter()
        for chunk in chunks:
            report = chunk.report
            read, targets = read + report.rows_read, targets + report.supervised_tokens
            found = [(f"dropped ({problem.reason})", 1, problem.origin) for problem in report.dropped]
            firsts = {problem.reason: problem.origin for problem in reversed(report.noted)}
            found += [(NOTES[note], report.notes[note], at) for note, at in firsts.items() if note not in _HARMLESS]
            for loss, count, origin in found:
                if loss not in losses and not quiet:
                    warnings.warn(printable(f"{origin}: {loss}. Other rows of the stream may be too."), stacklevel=2)
                losses[loss] += count
            yield chunk
        summary = "; ".join([f"{read:,} rows read", *(f"{count:,} {loss}" for loss, count in losses.items())])
        if not targets:
            raise NoSupervisionError(f"{self.source.names[0]}: the stream ended with no supervised token: {summary}.")
        if losses and not quiet:
            warnings.warn(f"The stream ended: {summary}.", stacklevel=2)


def stream_dataset(source: Source, pipeline: Pipeline, *, watch_shift: bool = False) -> "IterableDataset":
    """Public rows in the source's order. The trainers find the stream behind them with `stream_of`."""
    from datasets import IterableDataset
    from datasets.iterable_dataset import ExamplesIterable

    stream = Stream(source, pipeline)
    # `IterableDataset.from_generator` would create a cache folder and hash the whole tokenizer.
    dataset = IterableDataset(ExamplesIterable(_public_rows, {"stream": stream, "watch_shift": watch_shift}))
    setattr(dataset, _STREAM_ATTRIBUTE, stream)
    return dataset


def stream_of(dataset: Any) -> Stream | None:
    return getattr(dataset, _STREAM_ATTRIBUTE, None)


def _public_rows(stream: Stream, watch_shift: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    from nemo_sft.store.double_shift import warn_if_shifted_again

    pipeline = stream.pipeline
    tables = (
        rows_table(chunk.examples, pipeline.options, pipeline.tokenizer.vocabulary.pad_id)
        for chunk in stream.watched(stream.encode())
        if len(chunk.examples)
    )
    for number, row in enumerate(row for table in tables for rows in table.to_batches(256) for row in rows.to_pylist()):
        if watch_shift and not number:
            warn_if_shifted_again(pipeline.fingerprint, row.copy)
        yield number, row
