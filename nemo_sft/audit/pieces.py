"""An example as readable pieces of text, with the tokens that truncation removed put back in their places."""

from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from nemo_sft.core.examples import UNKNOWN_TOKEN, Example
from nemo_sft.tokenization.interface import Tokenizer

State = Literal["trained", "ignored", "cut"]

# Tokens that each end inside a character can chain; past this many they are shown apart.
_LONGEST_PIECE = 16
# A shorter match inside removed text is chance.
_SHORTEST_MATCH = 3
# Beyond this many pairs of tokens, matching starts from the rarer tokens only.
_EXACT_MATCHING_WORK = 4_000_000


class Piece(NamedTuple):
    """One token, or the few that spell a character between them."""

    text: str
    ids: tuple[int, ...]
    state: State
    control: bool


class Run(NamedTuple):
    """Consecutive pieces in one state. `hidden` tokens are left out between `head` and `tail`."""

    state: State
    head: Sequence[Piece]
    hidden: int = 0
    tail: Sequence[Piece] = ()


def pieces_of(kept: Example, whole: Example, tokenizer: Tokenizer, control_ids: Collection[int]) -> list[Piece]:
    """The pieces that are not cut are exactly `kept`. `whole` is the same example before truncation."""
    pieces: list[Piece] = []
    previous: list[int] = []
    known = (token for token in _merged(kept, whole) if token[0] != UNKNOWN_TOKEN)
    for (state, control), tokens in groupby(known, lambda token: (token[1], token[0] in control_ids)):
        ids, start = [id_ for id_, _ in tokens], 0
        while start < len(ids):
            text, size = _next_piece(tokenizer, previous, ids[start : start + _LONGEST_PIECE])
            group, start = ids[start : start + size], start + size
            pieces.append(Piece(text, tuple(group), state, control))
            if not text.endswith("\ufffd"):
                previous = group
    return pieces


def runs_of(pieces: Sequence[Piece], longest: int | None = None, longest_cut: int | None = None) -> Iterator[Run]:
    """Runs longer than their limit lose their middle."""
    for state, grouped in groupby(pieces, lambda piece: piece.state):
        run, limit = list(grouped), longest_cut if state == "cut" else longest
        if limit is None or len(run) <= limit:
            yield Run(state, run)
        else:
            end = limit // 3
            yield Run(state, run[:end], sum(len(piece.ids) for piece in run[end:-end]), run[-end:])


def shared_ends(first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
    """How many values the two have in common at the start, and at the end."""
    size = min(len(first), len(second))
    start, end = (np.append(first[::step][:size] == second[::step][:size], False).argmin() for step in (1, -1))
    return int(start), int(end)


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


def _merged(kept: Example, whole: Example) -> Iterator[tuple[int, State]]:
    def own(start: int, end: int) -> Iterator[tuple[int, State]]:
        for id_, trained in zip(kept.ids[start:end].tolist(), kept.trained[start:end].tolist(), strict=True):
            yield id_, "trained" if trained else "ignored"

    in_whole = in_kept = 0
    for whole_start, kept_start, size in [*_matches(whole.ids, kept.ids), (len(whole.ids), len(kept.ids), 0)]:
        # Tokens that only the shorter text has stay beside what they belong to: the end of a row, else what follows.
        if not size:
            yield from own(in_kept, kept_start)
        yield from ((id_, "cut") for id_ in whole.ids[in_whole:whole_start].tolist())
        if size:
            yield from own(in_kept, kept_start + size)
        in_whole, in_kept = whole_start + size, kept_start + size


def _matches(whole: np.ndarray, kept: np.ndarray) -> list[tuple[int, int, int]]:
    """Where stretches of `kept` lie in `whole`, as (start in whole, start in kept, size)."""
    start, end = shared_ends(whole, kept)
    # The lesser may be chance: any two chats end alike.
    start, end = (start, 0) if start >= end else (0, end)
    before, after = whole[start : len(whole) - end].tolist(), kept[start : len(kept) - end].tolist()
    matcher = SequenceMatcher(None, before, after, autojunk=len(before) * len(after) > _EXACT_MATCHING_WORK)
    inner = [
        (start + i, start + j, size)
        for i, j, size in matcher.get_matching_blocks()
        if size >= _SHORTEST_MATCH or i == j == 0 or (i + size, j + size) == (len(before), len(after))
    ]
    return [match for match in [(0, 0, start), *inner, (len(whole) - end, len(kept) - end, end)] if match[2]]
