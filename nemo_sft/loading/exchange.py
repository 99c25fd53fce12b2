"""A stream's encoded chunks, of which each rank encodes its share and receives the rest.

Every rank reads every chunk, unparsed. With four ranks, a *round* is four chunks: each rank encodes one and leaves it
on the board, and takes the other three from there as it needs them.

The exchange only saves time. A rank takes a result only if it was made of the very bytes that the rank has read itself,
and otherwise encodes the chunk. So ranks whose streams differ still get different batches, and are caught. A bad row is
met by every rank, at the same place. And a rank that is absent delays the others for a few seconds, but hangs none.
"""

import io
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, groupby, tee
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from nemo_sft.core.examples import Examples, ImageFile, Origins, PlacedImage
from nemo_sft.loading.board import Board, polls
from nemo_sft.pipeline.pipeline import EncodedChunk, Pipeline
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.stream import Stream, key_of
from nemo_sft.sources.sources import Chunk

# A rank waits this long for the others' chunks of a round, and twice as long as its own chunk took.
_SECONDS_TO_WAIT = 5.0
# The most chunks that all ranks and workers encode at once. Every rank holds that many in memory, unparsed.
_MOST_ENCODERS = 64
# The store's host may have finished, or died. Training then ends, or stops at its next collective.
_BOARD_IS_GONE = (RuntimeError, OSError)


class Exchange(NamedTuple):
    """This process's place among the ranks that share the work. Processes of one rank have the same share."""

    board: Board
    rank: int
    world_size: int
    # Whether the other ranks failed to come the last time that they were waited for.
    is_alone: bool
    # Tells apart streams that are open at once.
    stream: int = 0
    # Tells apart the passes over a stream.
    lap: str = ""


def encoded_chunks(stream: Stream, start: int, workers: int, exchange: Exchange | None) -> Iterator[EncodedChunk]:
    """The chunks from `start` on, in order."""
    if exchange is not None:
        return _shared(stream, start, workers, exchange)
    if not workers:
        return stream.encode(start)
    if not stream.pipeline.transform:
        return _in_workers(_EncodedChunks(stream, start), workers)
    pipeline, chunks = stream.transformed(start)
    return _in_workers(_Encoder(pipeline), workers, sampler=chunks)  # A sampler runs here, as a transform must.


def _shared(stream: Stream, start: int, workers: int, exchange: Exchange) -> Iterator[EncodedChunk]:
    encoders = min(exchange.world_size, _MOST_ENCODERS)
    pipeline, chunks = stream.transformed(start)
    # An error in reading ahead is raised in its turn, after the chunks before it.
    read_errors: list[Exception] = []
    numbered: Iterator[tuple[int, Chunk]] = zip(count(start), _until_error(chunks, read_errors))
    encoder, ahead = _EncoderForOthers(pipeline), None
    if workers and exchange.rank < encoders:
        numbered, read_ahead = tee(numbered)
        own = (chunk for index, chunk in read_ahead if index % encoders == exchange.rank)
        ahead = _in_workers(encoder, min(workers, _MOST_ENCODERS // encoders), sampler=own, prefetch_factor=1)
    is_alone = exchange.is_alone
    for number, in_round in groupby(numbered, lambda each: each[0] // encoders):
        began = time.monotonic()
        places = [_Place(exchange, number, index % encoders, chunk) for index, chunk in in_round]
        # This comes before any yield, so that no rank waits for one that is training or has broken off its pass.
        for place in places:
            place.key = key_of(place.chunk, pipeline)
            if place.owner != exchange.rank:
                continue
            if ahead is not None:
                place.send(*next(ahead))
            elif not place.receive(0) or place.result is None:  # Another process of this rank may have been quicker.
                place.send(*encoder[place.chunk])
        now = time.monotonic()
        deadline, is_alone = now + 2 * (now - began) + (0 if is_alone else _SECONDS_TO_WAIT), False
        while places:
            place = places.pop(0)
            if place.owner != exchange.rank:
                is_alone |= not place.receive(deadline)
            yield place.result or pipeline.encode_chunk(place.chunk)
    if read_errors:
        raise read_errors[0]


@dataclass
class _Place:
    """One chunk of a round, and its place on the board."""

    exchange: Exchange
    round: int
    owner: int
    chunk: Chunk
    key: str | None = None
    result: EncodedChunk | None = None

    @property
    def _slot(self) -> str:
        # Two slots take turns, so that nothing piles up: an owner begins a round only once it has the others' chunks
        # of the round before. The first round has a third, since a new pass may begin while others finish the last.
        return f"stream {self.exchange.stream}/{self.round % 2 if self.round else 'first'}/{self.owner}"

    @property
    def _turn(self) -> str:
        return f"lap {self.exchange.lap}, round {self.round}"

    def send(self, result: EncodedChunk | None, parcel: bytes) -> None:
        self.result = result
        with suppress(*_BOARD_IS_GONE):
            self.exchange.board.send(self._slot, f"{self._turn}: {self.key}", parcel)

    def receive(self, deadline: float) -> bool:
        """Take the owner's result if it is of the same rows. Return whether the owner came in time."""
        if self.key is None:
            return True
        with suppress(*_BOARD_IS_GONE):
            for _ in polls(deadline):
                turn, _, key = (label := self.exchange.board.label(self._slot)).partition(": ")
                if key == self.key and (parcel := self.exchange.board.receive(self._slot, label)) is not None:
                    self.result = _from_bytes(parcel, self.chunk.name) if parcel else None
                    return True
                if turn == self._turn and key != self.key:
                    return True
        return False


def _until_error(chunks: Iterator[Chunk], errors: list[Exception]) -> Iterator[Chunk]:
    try:
        yield from chunks
    except Exception as error:
        errors.append(error)


def _to_bytes(chunk: EncodedChunk) -> bytes:
    """Arrays and JSON, compressed, since all that the ranks receive passes through the store's one host."""
    examples, file = chunk.examples, io.BytesIO()
    origins = examples.origins_of(np.arange(len(examples)))
    files: dict[ImageFile, int] = {}
    slots = [
        [(start, end, files.setdefault(image, len(files))) for start, end, image in own]
        for own in examples.images or ()
    ]
    report = Report.merge([chunk.report])  # It then lists only the first rows of each note.
    described = json.dumps([report.to_json(), slots, [image[:-1] for image in files]]).encode()
    for array in (examples.ids, examples.weights, examples.offsets, origins.places):
        np.save(file, array, allow_pickle=False)
    for content in (described, *(image.content or b"" for image in files)):
        np.save(file, np.frombuffer(content, np.uint8))
    return file.tell().to_bytes(8) + pa.Codec("zstd", 1).compress(file.getbuffer(), asbytes=True)


def _from_bytes(parcel: bytes, name: str) -> EncodedChunk:
    """`name` is that of the chunk's file on this rank. The sender may have its copy under another."""
    file = io.BytesIO(pa.Codec("zstd").decompress(parcel[8:], int.from_bytes(parcel[:8]), asbytes=True))
    ids, weights, offsets, places, described = (np.load(file, allow_pickle=False) for _ in range(5))
    report, slots, images = json.loads(described.tobytes())
    files = [ImageFile._make([*image, np.load(file, allow_pickle=False).tobytes() or None]) for image in images]
    placed = [[PlacedImage(start, end, files[number]) for start, end, number in own] for own in slots]
    examples = Examples(ids, weights, offsets, Origins([name], places), placed or None)
    return EncodedChunk(examples, Report.from_json(report).renamed(lambda _: name))


def _in_workers(dataset: Dataset, workers: int, **more: Any) -> Iterator[Any]:
    """The loader takes from its workers in turn, which restores the chunks' order."""
    # With no generator of its own, the loader would draw from the one that dropout uses.
    settings: dict[str, Any] = {"batch_size": None, "collate_fn": _unchanged, "generator": torch.Generator()}
    return iter(DataLoader(dataset, num_workers=workers, **settings, **more))


class _EncodedChunks(IterableDataset):
    def __init__(self, stream: Stream, start: int) -> None:
        self._stream, self._start = stream, start

    def __iter__(self) -> Iterator[EncodedChunk]:
        worker = get_worker_info()
        index, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        return self._stream.encode(self._start + index, workers)


class _Encoder(Dataset):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __getitem__(self, chunk: Chunk) -> EncodedChunk:
        return self._pipeline.encode_chunk(chunk)


class _EncoderForOthers(Dataset):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __getitem__(self, chunk: Chunk) -> tuple[EncodedChunk | None, bytes]:
        try:
            result = self._pipeline.encode_chunk(chunk)
        except Exception:  # Each rank encodes such a chunk when it comes to it, and so raises the error itself.
            return None, b""
        return result._replace(columns=None), _to_bytes(result)


def _unchanged(chunk: Any) -> Any:
    return chunk
