"""Examples encoded as they are read, with nothing written to disk."""

import io
import logging
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from nemo_sft.core.errors import NoSupervisionError
from nemo_sft.core.examples import Examples
from nemo_sft.core.version import __version__
from nemo_sft.images.files import identity_of
from nemo_sft.images.reading import is_pil_image
from nemo_sft.pipeline.announcements import require_right_run, warn_of, warnings_of
from nemo_sft.pipeline.pipeline import EncodedChunk, Pipeline
from nemo_sft.pipeline.report import Drops, Report
from nemo_sft.sources.sources import Chunk, Source

_log = logging.getLogger("nemo_sft")
# One long row among the first few says little about the stream.
_ROWS_TO_JUDGE_CUTS = 200
_FAST_PATH_FAILED = (
    "The fast path disagreed with the reference on this stream, and is not used from here on. Rows that it gave "
    "earlier may be wrong too: pass fast=False, and start again."
)


@dataclass(frozen=True)
class Stream:
    source: Source
    pipeline: Pipeline

    def encode(self, start: int = 0, stride: int = 1) -> Iterator[EncodedChunk]:
        """Every `stride`-th chunk from `start`. The others are passed over unparsed."""
        return map(self._settled.encode_chunk, islice(self.source.chunks(), start, None, stride))

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        return self._settled.encode_chunk(chunk)

    def first_rows(self, count: int) -> Examples:
        """The examples of the first chunk's first rows. A transform may keep state, so it sees only whole chunks."""
        rows = next(self.source.chunks()).rows()
        return self._settled.encode_rows(rows if self.pipeline.transform else islice(rows, count)).examples

    def transformed(self, start: int) -> tuple[Pipeline, Iterator[Chunk]]:
        """What encodes chunks in any process, and those from `start`, each transformed here as it is taken."""
        transform, kept = self._settled.transform, self.pipeline.options.keep_columns or ()
        chunks = islice(self.source.chunks(), start, None)
        ready = (transform.apply(chunk, kept)[0].chunk() for chunk in chunks) if transform else chunks
        return self._after_transform, ready

    @cached_property
    def _after_transform(self) -> Pipeline:
        """Made once, since a copy of a pipeline loads its encoder anew."""
        return self._settled.without_transform() if self.pipeline.transform else self._settled

    @cached_property
    def _settled(self) -> Pipeline:
        return self.pipeline.for_source(self.source)

    def watched(self, chunks: Iterable[EncodedChunk], *, quiet: bool = False) -> Iterator[EncodedChunk]:
        """The same chunks, with each kind of loss announced at once, since training may stop before the stream does."""
        name, options = self.source.names[0], self.pipeline.options
        so_far, said = Report(), set[object]()
        dropped: Counter[str] = Counter()
        for chunk in chunks:
            report = chunk.report
            so_far = Report.merge([so_far, replace(report, drops=Drops.of())])
            dropped.update(report.reasons)
            is_early = so_far.rows_kept < _ROWS_TO_JUDGE_CUTS
            require_right_run(replace(so_far, targets_cut=0) if is_early else so_far, options, name)
            fresh = [field for field in so_far.unused if field[:2] not in said]
            found = warnings_of(replace(so_far, unused=fresh))
            for reason in report.reasons:
                found[f"dropped: {reason}"] = f"{report.drops.first(reason).origin} is dropped ({reason})."
            if report.fast_path_failed and "fast path" not in said:  # Every rank says so, since any may be alone in it.
                said.add("fast path")
                warn_of(_FAST_PATH_FAILED)
            for kind, text in found.items():
                if not quiet and (kind not in said or kind == "unused_field"):
                    warn_of(f"{text} Later rows of the stream may be like it.")
            said.update(found, (field[:2] for field in fresh))
            yield chunk
        counts = "".join(f", {count:,} dropped ({reason})" for reason, count in dropped.items())
        if not so_far.supervised_tokens:
            raise NoSupervisionError(
                f"{name}: the stream ended with no supervised token: {so_far.rows_read:,} rows read{counts}."
            )
        require_right_run(so_far, options, name)
        counts += f", {so_far.rows_truncated:,} cut by {so_far.tokens_cut:,} tokens" * bool(so_far.rows_truncated)
        if counts and not quiet:
            _log.warning("The stream ended: %s rows read%s.", f"{so_far.rows_read:,}", counts)


def key_of(chunk: Chunk, pipeline: Pipeline) -> str | None:
    """A hash of all that decides a chunk's examples and report, except its file's name. No row is parsed for it.

    Equal chunks nearly always have equal keys. None for a chunk that cannot be hashed.
    """
    images = pipeline.opener and pipeline.opener.folder_of(chunk.name)
    settings = __version__, pipeline.fingerprint, pipeline.date, pipeline.options.keep_columns, images
    file = io.BytesIO()
    pickler = _RowHasher(file, protocol=5)
    pickler.fast = True  # Or the bytes would depend on which equal strings are one object.
    try:
        pickler.dump((settings, chunk.content()))
    except Exception:  # A caller's rows may hold any object. If the file is at fault, encoding will say so.
        return None
    return xxhash.xxh3_128_hexdigest(file.getbuffer())


class _RowHasher(pickle.Pickler):
    """Its bytes are only ever hashed."""

    def reducer_override(self, value: Any) -> Any:
        if is_pil_image(value):  # Pickling would load it, and it would no longer be known by its file.
            return str, (identity_of(value),)
        if hasattr(value, "tolist") and not isinstance(value, type | np.ndarray | np.generic):
            return list, (value.tolist(),)  # A tensor's pickle holds its address.
        return NotImplemented
