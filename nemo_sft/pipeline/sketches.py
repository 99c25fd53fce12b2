"""A row's sketch: hashes of its prompts and of its text, by which rows that overlap are found without comparing them.

Rows of text are sketched before they are tokenised, so a sketch depends on no tokenizer and no `seq_length`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import Examples
from nemo_sft.core.options import Options
from nemo_sft.formats import read_conversation
from nemo_sft.pipeline.transforms import results_of
from nemo_sft.sources.sources import Chunk

# Each run of this many bytes is hashed, and the least of every `_WINNOWED` neighbours is kept as a shingle. So two
# texts get the same shingles wherever they agree, whatever stands before. A token counts as four bytes.
_SHINGLE, _WINNOWED = 32, 16
_PLACE_BITS = 16
_BYTES_AT_ONCE = 1 << _PLACE_BITS
_MULTIPLIER = 0x9E3779B97F4A7C15
_LONG_TEXT = 200
_LONG_SENTENCE = re.compile(r"(?<![^.!?。！？])[^.!?。！？]{30,}")
_SENTENCE_BYTES, _SENTENCES_A_TEXT = 80, 2


class Kind(IntEnum):
    """What a mark is a hash of. Of a group's marks, an earlier kind is the likelier to outlast a change of its rows."""

    LABEL = 0
    IMAGE = 1
    # A passage that has a column of its own, and so is no preamble, however many rows share it.
    CONTEXT = 2
    MESSAGE = 3
    SENTENCE = 4
    PASSAGE = 5
    # All that stands before some reply; and all that stands before the last one.
    PROMPT = 6
    LAST_PROMPT = 7
    WHOLE_ROW = 8


# Among marks of one kind, the higher `rank` is preferred.
MARK = np.dtype([("key", "<u8"), ("row", "<i4"), ("rank", "<i4"), ("kind", "u1")])
# `size` is the number of bytes that the shingle stands for.
SHINGLE = np.dtype([("key", "<u8"), ("row", "<i4"), ("size", "u1")])


class Sketches(NamedTuple):
    """The sketches of some rows. Marks and shingles number these rows from 0."""

    # What the caller knows each row by.
    rows: np.ndarray
    marks: np.ndarray
    # In the order of their keys.
    shingles: np.ndarray


class _Sketcher:
    def __init__(self) -> None:
        self.rows: list[int] = []
        self._marks: list[tuple[int, int, int, int]] = []
        self._texts: list[bytes] = []
        self._owners: list[int] = []

    def mark(self, kind: Kind, key: int, rank: int = 0) -> None:
        self._marks.append((key, len(self.rows) - 1, rank, kind))

    def add_prompts(self, keys: Sequence[int]) -> None:
        for depth, key in enumerate(keys):
            self.mark(Kind.PROMPT, key, -depth)
        self.mark(Kind.LAST_PROMPT, keys[-1])

    def add_context(self, text: bytes) -> None:
        if len(text) >= _SHINGLE + _WINNOWED:
            self._texts.append(text)
            self._owners.append(len(self.rows) - 1)

    def add_conversation(self, conversation: Conversation) -> None:
        turns = [(each.role, each.content + _calls(each)) for each in conversation.messages]
        if not turns and (plain := conversation.plain):
            turns = [("user", plain.prompt or plain.completion)]
        if not turns or turns[-1][0] != "assistant":
            turns.append(("assistant", ""))
        context = _utf8(_plain(conversation.passage.context if conversation.passage else conversation.material))
        if len(context) >= _SENTENCE_BYTES:
            self.mark(Kind.CONTEXT, xxh3_64_intdigest(context, Kind.CONTEXT))
        so_far, prompts = xxh3_64(), []
        for index, (role, content) in enumerate(turns):
            if role == "assistant":
                prompts.append(so_far.intdigest())
                if index == len(turns) - 1:
                    break
            encoded = _utf8(text := _plain(content))
            so_far.update(role.encode() + b"\0" + encoded)
            if role == "assistant":
                continue
            self.add_context(encoded)
            if len(encoded) >= _LONG_TEXT:
                # The last request may be a context and its question, of which only the first will be seen again.
                if index < len(turns) - 2:
                    self.mark(Kind.MESSAGE, xxh3_64_intdigest(encoded), len(encoded))
                for sentence in sorted(_LONG_SENTENCE.findall(text), key=len)[-_SENTENCES_A_TEXT:]:
                    if len(own := _utf8(sentence.strip())) >= _SENTENCE_BYTES:
                        self.mark(Kind.SENTENCE, xxh3_64_intdigest(own), len(own))
        self.add_prompts(prompts)

    def add_tokens(self, keys: bytes, edges: list[int]) -> None:
        """`edges` are the bytes at which context turns into reply, or back."""
        if not edges or edges == [4]:  # Running text, of which only the first token is untrained.
            edges = [len(keys)]
        for start, end in zip([0, *edges[1::2]], edges[::2], strict=False):
            self.add_context(keys[start:end])
        self.add_prompts([xxh3_64_intdigest(keys[:end]) for end in edges[::2]])

    def finished(self) -> Sketches:
        shingles = _shingles(self._texts)
        shingles["row"] = np.array(self._owners, np.int32)[shingles["row"]]
        return Sketches(np.array(self.rows, np.int64), np.array(self._marks, MARK), shingles[shingles["key"].argsort()])


def place_key(part: Any, row: Any) -> Any:
    """One number for a row of a source, or for each of many."""
    return (part << 40) + row


@dataclass
class TextSketcher:
    """What a worker runs for each chunk. It knows a row by its `place_key`, and passes over one that cannot be read."""

    options: Options

    def __call__(self, number: int, chunk: Chunk) -> Sketches:
        sketcher = _Sketcher()
        for origin, row in chunk.rows():
            sketcher.rows.append(place_key(chunk.part, origin.row))
            for each in results_of(row):
                try:
                    if not isinstance(each, RowError):
                        sketcher.add_conversation(read_conversation(each, self.options))
                except RowError:
                    continue
        return sketcher.finished()


def sketch_tokens(first: int, examples: Examples) -> Sketches:
    """The sketches of examples that are numbered from `first`. Their untrained tokens are taken for the context."""
    sketcher, is_context = _Sketcher(), ~examples.trained
    if examples.weights.dtype != bool:  # With `prompt_weight`, the context is what weighs as little as its start.
        starts = examples.offsets[:-1]
        opening, most = examples.weights[starts + 1], np.maximum.reduceat(examples.weights, starts)
        is_context = examples.weights <= np.repeat(opening * (opening < most), examples.lengths)
    changes = np.flatnonzero(is_context[1:] != is_context[:-1]) + 1
    firsts, ends = changes.searchsorted(examples.offsets[:-1], "right"), changes.searchsorted(examples.offsets[1:])
    keys, edges, bounds = examples.keys.astype("<i4").tobytes(), (4 * changes).tolist(), (4 * examples.offsets).tolist()
    for number, (low, high) in enumerate(zip(firsts.tolist(), ends.tolist(), strict=True)):
        start, own = bounds[number], edges[low:high]
        # An untrained end, such as a newline after the stop token, is the context of nothing.
        end = own.pop() if own and not len(own) % 2 else bounds[number + 1]
        sketcher.rows.append(first + number)
        sketcher.add_tokens(keys[start:end], [edge - start for edge in own])
    return sketcher.finished()


def _calls(message: Message) -> str:
    return "".join(f" {name} {arguments}" for name, arguments, _ in message.tool_calls)


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # An image's mark is a surrogate.


def _shingles(texts: Sequence[bytes]) -> np.ndarray:
    """The shingles of each text, with the text's number as their row."""
    parts = [np.zeros(0, SHINGLE)]
    for batch in _batches(texts):
        owners, pieces = zip(*batch, strict=True)
        content, ends = np.frombuffer(b"".join(pieces), np.uint8), offsets_of(list(map(len, pieces)))[1:]
        powers, inverses = _powers()
        sums = np.append(np.uint64(0), np.cumsum(content * powers[: len(content)]))
        hashes = (sums[_SHINGLE:] - sums[:-_SHINGLE]) * inverses[: len(content) - _SHINGLE + 1]
        # With its place in the low bits, the least hash also says where it is.
        least = (hashes >> _PLACE_BITS << _PLACE_BITS) | np.arange(len(hashes), dtype=np.uint64)
        for step in 2 ** np.arange(_WINNOWED.bit_length() - 1):
            least = np.minimum(least[:-step], least[step:])
        piece_of = np.repeat(np.arange(len(pieces)), np.diff(ends, prepend=0))
        inside = piece_of[: len(least)] == piece_of[-len(least) :]
        sizes = np.bincount(least[inside].astype(np.uint16))
        places = np.flatnonzero(sizes)
        parts.append(part := np.empty(len(places), SHINGLE))
        part["key"], part["row"], part["size"] = hashes[places], np.array(owners)[piece_of[places]], sizes[places]
    return np.concatenate(parts)


def _batches(texts: Iterable[bytes]) -> Iterator[list[tuple[int, bytes]]]:
    """The numbered texts, `_BYTES_AT_ONCE` at a time. A longer one comes in pieces that overlap."""
    batch: list[tuple[int, bytes]] = []
    size, overlap = 0, _SHINGLE + _WINNOWED - 2
    for number, text in enumerate(texts):
        for start in range(0, len(text) - overlap, _BYTES_AT_ONCE - overlap):
            piece = text[start : start + _BYTES_AT_ONCE]
            if size + len(piece) > _BYTES_AT_ONCE:
                yield batch
                batch, size = [], 0
            batch.append((number, piece))
            size += len(piece)
    if batch:
        yield batch


@cache
def _powers() -> list[np.ndarray]:
    """The multiplier's powers from the square on, and what takes each back to the square, modulo 2 ** 64."""
    bases = (_MULTIPLIER, pow(_MULTIPLIER, -1, 1 << 64))
    powers, inverses = (np.cumprod(np.full(_BYTES_AT_ONCE, base, np.uint64)) for base in bases)
    return [powers * np.uint64(_MULTIPLIER), inverses * np.uint64(_MULTIPLIER)]
