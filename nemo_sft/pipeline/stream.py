"""Examples encoded as they are read, with nothing written to disk."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from nemo_sft.core.errors import NoSupervisionError, printable
from nemo_sft.pipeline.pipeline import EncodedChunk, Pipeline
from nemo_sft.pipeline.report import NOTES
from nemo_sft.reading.sources import Source

_HARMLESS = {"straddling_token", "escaped_control_token"}


@dataclass(frozen=True)
class Stream:
    source: Source
    pipeline: Pipeline

    def encode(self, start: int = 0, stride: int = 1) -> Iterator[EncodedChunk]:
        """Every `stride`-th chunk from `start`. The others are passed over unparsed."""
        return map(self._settled.encode_chunk, islice(self.source.chunks(), start, None, stride))

    @cached_property
    def _settled(self) -> Pipeline:
        return self.pipeline.for_source(self.source)

    def watched(self, chunks: Iterable[EncodedChunk], *, quiet: bool = False) -> Iterator[EncodedChunk]:
        """Pass chunks on. Training may stop before the stream does, so each kind of loss is announced at once."""
        read = targets = 0
        losses: Counter[str] = Counter()
        for chunk in chunks:
            report = chunk.report
            read, targets = read + report.rows_read, targets + report.supervised_tokens
            found = [
                (f"dropped ({why})", count, report.drops.first(why).origin) for why, count in report.reasons.items()
            ]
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
