"""One example and who wrote each stretch of it: first as text, then as tokens. Neither says what is trained."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from nemo_sft.core.conversation import Conversation, Weight
from nemo_sft.tokenization.interface import MarkedText, TokenRange

# A message's index in its conversation, or one of the two below.
Author = int
# The template's own text, a plain prompt, and any message that was not told apart from those.
CONTEXT: Author = -1
# What follows a plain prompt, with its stop token; or all of running text.
COMPLETION: Author = -2
AuthoredSpan = tuple[Author, int, int]


class Pairing(NamedTuple):
    """How a prompt and a completion that are tokenised apart become `head prompt middle completion tail`."""

    head: Sequence[int]
    middle: Sequence[int]
    tail: Sequence[int]
    loss_mode: Literal["completion", "full"]
    # The end at which each of the two is cut.
    cut_side: Literal["left", "right"]


class Draft(NamedTuple):
    # Tokenised one by one and joined. There are several for history="rounds", and two with `pairing` or a seam.
    texts: Sequence[MarkedText]
    # One for each span of the texts, in order.
    authors: Sequence[Author]
    # What was drafted, kept so that truncation can draft less of it.
    conversation: Conversation
    chat: bool
    # Each with the author whom it concerns, or None if it concerns the row.
    notes: Sequence[tuple[Author | None, str]] = ()
    # Another example of the same row has this one's context too.
    repeats_context: bool = False
    pairing: Pairing | None = None
    # The spans, by their place in `authors`, in which a control token is spelt out.
    escaped: Collection[int] = ()
    # The row's own flags on parts of its text, by the same places.
    flags: Mapping[int, Weight] | None = None
    # Whether plain text gets BOS and EOS, and a token that does for EOS if the text ends in it.
    framed: bool = True
    stop_id: int | None = None
    # Tokens to leave out at the start of the second text, which only led into it.
    lead_in: int = 0


class Authored(NamedTuple):
    """A draft's tokens. A token that holds text of two authors is in the range of each."""

    draft: Draft
    ids: np.ndarray
    authors: Sequence[Author]
    ranges: Sequence[TokenRange]

    @property
    def completion_start(self) -> int:
        starts = (found[0] for author, found in zip(self.authors, self.ranges, strict=True) if author == COMPLETION)
        return next(starts, len(self.ids))


def shifted(ranges: Sequence[TokenRange], by: int) -> Sequence[TokenRange]:
    return [(first + by, last + by, straddles) for first, last, straddles in ranges] if by else ranges
