"""Examples encoded as they are read, with nothing written to disk."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from nemo_sft.core.errors import NoSupervisionError, printable
from nemo_sft.pipeline.announcements import is_expected, require_no_wrong_field, warn_of
from nemo_sft.pipeline.drops import Drops
from nemo_sft.pipeline.field_rules import judge_fields
from nemo_sft.pipeline.notes import NOTES
from nemo_sft.pipeline.pipeline import EncodedChunk, Pipeline
from nemo_sft.pipeline.report import Report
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
        so_far, named = Report(), set()
        for chunk in chunks:
            report = chunk.report
            so_far = Report.merge([so_far, replace(report, drops=Drops.of())])
            require_no_wrong_field(so_far)
            fresh = [field for field in so_far.unused if field[:2] not in named]
            named |= {field[:2] for field in fresh}
            if not quiet and (unused := judge_fields(fresh, list(so_far.formats)).warning):
                warn_of(unused)
            read, targets = read + report.rows_read, targets + report.supervised_tokens
            found = [
                (f"dropped ({why})", count, report.drops.first(why).origin) for why, count in report.reasons.items()
            ]
            firsts = {problem.reason: problem.origin for problem in reversed(report.noted)}
            told = [note for note in firsts if note not in _HARMLESS and not is_expected(note, so_far)]
            found += [(NOTES[note], report.notes[note], firsts[note]) for note in told]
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
