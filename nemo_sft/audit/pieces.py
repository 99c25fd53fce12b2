"""An example as readable pieces of text."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from nemo_sft.core.examples import UNKNOWN_TOKEN
from nemo_sft.encoding.cuts import Restored
from nemo_sft.tokenization.interface import Tokenizer

State = Literal["trained", "ignored", "cut"]

# Tokens that each end inside a character can chain; past this many they are shown apart.
_LONGEST_PIECE = 16


class Piece(NamedTuple):
    """One token, or the few that spell a character between them."""

    text: str
    ids: tuple[int, ...]
    state: State
    control: bool
    # Of each of its tokens in the loss.
    weight: float


class Run(NamedTuple):
    """Consecutive pieces of one state and weight. `hidden` tokens are left out between `head` and `tail`."""

    state: State
    head: Sequence[Piece]
    hidden: int = 0
    tail: Sequence[Piece] = ()

    @property
    def weight(self) -> float:
        return self.head[0].weight


def pieces_of(example: Restored, tokenizer: Tokenizer, control_ids: Collection[int]) -> list[Piece]:
    pieces: list[Piece] = []
    previous: list[int] = []
    states = np.select([example.cut, example.weights != 0], ["cut", "trained"], "ignored").tolist()
    # By way of text, a float32's 0.1 stays 0.1.
    weights = np.where(example.cut, 0, example.weights).astype(np.float32).astype(str).astype(float).tolist()
    known = (token for token in zip(example.ids.tolist(), states, weights, strict=True) if token[0] != UNKNOWN_TOKEN)
    for (state, weight, control), tokens in groupby(known, lambda token: (token[1], token[2], token[0] in control_ids)):
        ids, start = [id_ for id_, _, _ in tokens], 0
        while start < len(ids):
            text, size = _next_piece(tokenizer, previous, ids[start : start + _LONGEST_PIECE])
            group, start = ids[start : start + size], start + size
            pieces.append(Piece(text, tuple(group), state, control, weight))
            if not text.endswith("\ufffd"):
                previous = group
    return pieces


def runs_of(pieces: Sequence[Piece], longest: int | None = None, longest_cut: int | None = None) -> Iterator[Run]:
    """Runs longer than their limit lose their middle."""
    for (state, _), grouped in groupby(pieces, lambda piece: (piece.state, piece.weight)):
        run, limit = list(grouped), longest_cut if state == "cut" else longest
        if limit is None or len(run) <= limit:
            yield Run(state, run)
        else:
            end = limit // 3
            yield Run(state, run[:end], sum(len(piece.ids) for piece in run[end:-end]), run[-end:])


def _next_piece(tokenizer: Tokenizer, previous: list[int], ids: list[int]) -> tuple[str, int]:
    """Decoded after the piece before it, since a token decoded alone may lose its leading space."""
    context = tokenizer.decode(previous)

    def text_of(size: int) -> str:
        text = tokenizer.decode(previous + ids[:size])
        return text[len(context) :] if text.startswith(context) else tokenizer.decode(ids[:size])

    for size in range(1, len(ids) + 1):
        if not (text := text_of(size)).endswith("\ufffd"):
            return text, size
    return text_of(1), 1
