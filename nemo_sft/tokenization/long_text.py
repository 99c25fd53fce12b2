"""Tokenising a long text in overlapping pieces, since a tokenizer takes over a hundred bytes for each character.

Neighbouring pieces are joined at a seam in the middle of their overlap, far from where either was cut. A seam is
accepted only if both pieces have the same tokens at the same characters all around it.

    piece 1  [--------------------|----]
    piece 2                  [----|--------------------]
                                 seam
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nemo_sft.core.errors import RowError
from nemo_sft.tokenization.interface import Encoded, MarkedText, Tokenizer, TokenRange

# All in characters. A piece is widened only where it has no seam.
WIDTH = 1 << 16
_WIDEST = 1 << 20
# A piece reaches this far past its seams. Ids are compared over half of that, and positions over `_NEAR`.
_MARGIN = 1024
_NEAR = 64


class _Piece(NamedTuple):
    """The tokens of one piece of the text."""

    ids: np.ndarray
    # The tokens that hold each character that was asked about.
    tokens_at: dict[int, TokenRange]

    def around(self, seam: int) -> tuple[list[int], list[TokenRange]]:
        """The ids and the tokens' positions near a seam, on which two pieces must agree."""
        origin = self.tokens_at[seam][0]
        found = [self.tokens_at[at] for at in _around(seam)]
        ranges = [(first - origin, last - origin, straddles) for first, last, straddles in found]
        return self.ids[found[0][0] : found[-1][1]].tolist(), ranges


def _around(seam: int) -> list[int]:
    return [seam - _MARGIN // 2, *range(seam - _NEAR, seam + _NEAR), seam + _MARGIN // 2]


def _starts(seam: int) -> range:
    """Where the piece after a seam may start."""
    return range(seam - _MARGIN, seam - _MARGIN + 2 * _NEAR)


class LongText:
    def __init__(self, text: MarkedText, tokenizer: Tokenizer) -> None:
        self._text, self._tokenizer = text, tokenizer
        self._edges = sorted({edge for start, end in text.spans for edge in (start, end - 1)})
        self.pieces_read = 0

    def encode(self) -> Encoded:
        """What the tokenizer gives for the whole text."""
        parts, length = [], 0
        tokens_at: dict[int, TokenRange] = {}
        for piece, left, right in self._pieces():
            first = piece.tokens_at[left][0] if left else 0
            parts.append(piece.ids[first : piece.tokens_at[right][0] if right < len(self._text.text) else None])
            for edge in self._edges_in(left, right):
                start, end, straddles = piece.tokens_at[edge]
                tokens_at[edge] = (start - first + length, end - first + length, straddles)
            length += len(parts[-1])
        ranges = [(tokens_at[start][0], tokens_at[end - 1][1], tokens_at[start][2]) for start, end in self._text.spans]
        return Encoded(np.concatenate(parts), ranges)

    def _pieces(self) -> Iterator[tuple[_Piece, int, int]]:
        """Each piece, with the seams between which it counts."""
        length, left, start = len(self._text.text), 0, 0
        previous: _Piece | None = None
        while left < length:
            width, following = WIDTH, None
            while following is None:
                if width > _WIDEST:
                    raise _seamless(left)
                right = left + width if left + width + _MARGIN < length else length
                piece = self._read(start, left, right)
                if previous and piece.around(left) != previous.around(left):
                    raise _seamless(left)
                following = self._next_start(piece, right) if right < length else length
                width *= 2
            yield piece, left, right
            previous, left, start = piece, right, following

    def _next_start(self, piece: _Piece, seam: int) -> int | None:
        """A start from which the text is tokenised alike at `seam`. In a repeating run, few are."""
        text = self._text.text
        # How a run of whitespace is split depends on how it ends, however far away that is.
        if text[seam + _MARGIN // 2 : seam + _MARGIN].isspace():
            return None
        expected = piece.around(seam)
        between_tokens_first = sorted(_starts(seam), key=lambda start: piece.tokens_at[start][2])
        return next((at for at in between_tokens_first if self._read(at, seam, seam).around(seam) == expected), None)

    def _read(self, start: int, left: int, right: int) -> _Piece:
        text, _, literal = self._text
        end = min(right + _MARGIN, len(text))
        asked = {*self._edges_in(left, right), *(_around(left) if left else ())}
        if left < right < len(text):
            asked |= {*_starts(right), *_around(right)}
        places = sorted(asked)
        inside = literal[bisect_right(literal, start, key=lambda span: span[1]) : bisect_left(literal, (end,))]
        clipped = [(max(first, start) - start, min(last, end) - start) for first, last in inside]
        marked = MarkedText(text[start:end], [(at - start, at - start + 1) for at in places], clipped)
        [(ids, ranges)] = self._tokenizer.encode([marked])
        self.pieces_read += 1
        return _Piece(ids, dict(zip(places, ranges, strict=True)))

    def _edges_in(self, left: int, right: int) -> Sequence[int]:
        return self._edges[bisect_left(self._edges, left) : bisect_left(self._edges, right)]


def _seamless(position: int) -> RowError:
    return RowError(
        f"its text is too long to tokenise at once, and from character {position:,} on it cannot be divided without "
        "changing its tokens. Shorten its longest run of white space or of one repeated pattern.",
        "too_large",
    )
