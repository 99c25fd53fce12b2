"""`dedupe=True`: a first pass finds the rows that give the same tokens and weights as an earlier row."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import xxhash

from nemo_sft.core.errors import Origin, RowError
from nemo_sft.core.origins import Origins
from nemo_sft.pipeline.parallel import map_chunks
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.sources.sources import Chunk, Source


def chunks_to_encode(source: Source, pipeline: Pipeline) -> Iterable[Chunk]:
    """The source's chunks. With `dedupe`, each repeated row in them has become the reason to drop it."""
    if not pipeline.options.dedupe:
        return source.chunks()
    found = list(map_chunks(_Digests(pipeline), source.chunks(), source.size, pipeline.options, "Finding repeats"))
    digests = np.concatenate([digests for digests, _, _ in found])
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    earliest, origins = firsts[groups], Origins.concatenate(origins for _, _, origins in found)

    def thinned() -> Iterator[Chunk]:
        start = 0
        for chunk, (_, places, _) in zip(source.chunks(), found, strict=True):
            own = earliest[start : start + len(places)]
            repeated = own < np.arange(start, start + len(places))
            twins = dict(zip(places[repeated].tolist(), origins.take(own[repeated]), strict=True))
            yield _ThinnedChunk(**{field.name: getattr(chunk, field.name) for field in fields(Chunk)}, twins=twins)
            start += len(places)

    return thinned()


@dataclass
class _Digests:
    pipeline: Pipeline

    def __call__(self, number: int, chunk: Chunk) -> tuple[np.ndarray, np.ndarray, Origins]:
        """For each kept row: its digest before truncation, its place in the chunk, and its origin."""
        kept = {place: each for place, each in enumerate(self.pipeline.outcomes(chunk.rows())) if each.fate == "kept"}
        digests = bytearray()
        for outcome in kept.values():
            digest = xxhash.xxh3_128()
            for ids, weights in (each.uncut for each in outcome.fitted):
                digest.update(len(ids).to_bytes(8) + ids.tobytes() + weights[1:].tobytes())
            for reading in outcome.readings:
                if references := reading.conversation.references:
                    digest.update(ascii(references).encode())
            digests += digest.digest()
        origins = Origins.of(outcome.origin for outcome in kept.values())
        return np.frombuffer(digests, "S16"), np.array(list(kept), np.int32), origins


@dataclass(frozen=True)
class _ThinnedChunk(Chunk):
    # By place in the chunk, the earlier row that each repeats.
    twins: Mapping[int, Origin]

    def rows(self) -> Iterator[tuple[Origin, Any]]:
        for place, (origin, row) in enumerate(super().rows()):
            twin = self.twins.get(place)
            # A cached report may be read for a copy of the file, so the detail names none.
            where = "" if twin is None or twin.source == origin.source else " of an earlier file"
            yield origin, row if twin is None else RowError(f"it repeats row {twin.row}{where}.", "duplicate")
