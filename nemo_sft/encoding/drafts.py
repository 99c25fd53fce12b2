"""A draft is one example's text, with who wrote each span of it. Tokenising carries the spans over to tokens.

Neither form says what is trained: weights.py decides that.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Literal, NamedTuple

import numpy as np

from nemo_sft.core.conversation import Conversation, Weight
from nemo_sft.core.examples import PlacedImage
from nemo_sft.encoding.image_slots import ImageSlots
from nemo_sft.tokenization.interface import Encoded, MarkedText, Tokenizer, TokenRange, Vocabulary
from nemo_sft.tokenization.long_text import WIDTH, LongText

# A message's index in its conversation, or one of the two below.
Author = int
# The template's own text, a plain prompt, and any message that was not told apart from those.
CONTEXT: Author = -1
# What follows a plain prompt, with its stop token; or all of running text.
COMPLETION: Author = -2
AuthoredSpan = tuple[Author, int, int]


class Joining(NamedTuple):
    """How a prompt and a completion that are tokenised apart become `head prompt middle completion tail`."""

    head: Sequence[int]
    middle: Sequence[int]
    tail: Sequence[int]
    loss_mode: Literal["completion", "full"]
    # The end at which each of the two is cut.
    cut_side: Literal["left", "right"]


@dataclass(slots=True)
class Draft:
    # Tokenised one by one and joined. There are several for history="rounds", and two with `joining` or a seam.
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
    joining: Joining | None = None
    # The spans, by their place in `authors`, in which a control token is spelt out.
    escaped: Collection[int] = ()
    # The row's own flags on parts of its text, by the same places.
    flags: Mapping[int, Weight] | None = None
    # Whether plain text gets BOS and EOS, and a token that does for EOS if the text ends in it.
    framed: bool = True
    stop_id: int | None = None
    # Tokens to leave out at the start of the second text, which only led into it.
    lead_in: int = 0


@dataclass(slots=True)
class Authored:
    """A draft's tokens. A token that holds text of two authors is in the range of each."""

    draft: Draft
    ids: np.ndarray
    authors: Sequence[Author]
    ranges: Sequence[TokenRange]
    images: Sequence[PlacedImage] = ()

    @property
    def completion_start(self) -> int:
        starts = (found[0] for author, found in zip(self.authors, self.ranges, strict=True) if author == COMPLETION)
        return next(starts, len(self.ids))


def shifted(ranges: Sequence[TokenRange], by: int) -> Sequence[TokenRange]:
    return [(first + by, last + by, straddles) for first, last, straddles in ranges] if by else ranges


def tokenize(drafts: Sequence[Draft], tokenizer: Tokenizer) -> tuple[Iterator[Authored], int]:
    """The drafts' tokens, each assembled only when it is asked for; and how many texts the tokenizer was given."""
    if images := tokenizer.images:
        expanded = [ImageSlots(images, draft.conversation, draft.texts, draft.chat) for draft in drafts]
        texts = [text for each in expanded for text in each.texts]
    else:
        texts = [text for draft in drafts for text in draft.texts]
    long = {}
    if tokenizer.finds_spans_quickly:
        long = {at: LongText(text, tokenizer) for at, text in enumerate(texts) if len(text.text) > 2 * WIDTH}
    encoded = tokenizer.encode([text for at, text in enumerate(texts) if at not in long] if long else texts)
    for at, text in long.items():
        encoded.insert(at, text.encode())
    given = len(texts) + sum(text.pieces_read - 1 for text in long.values())
    authored = map(_assemble, drafts, repeat(iter(encoded)), repeat(tokenizer.vocabulary))
    # A draft that fails must do so here, before any other row has taken its tokens.
    return (iter(list(map(_with_slots, authored, expanded))) if images else authored), given


def _with_slots(authored: Authored, slots: ImageSlots) -> Authored:
    authored.ids, authored.ranges, authored.images = slots.filled(authored.ids, authored.ranges)
    return authored


def join_parts(draft: Draft, joining: Joining, prompt: Encoded, completion: Encoded) -> Authored:
    before = [*joining.head, *prompt.ids.tolist(), *joining.middle]
    ids = np.array([*before, *completion.ids.tolist(), *joining.tail], np.int32)
    return Authored(draft, ids, [COMPLETION], [(len(before), len(ids), False)])


def _assemble(draft: Draft, encoded: Iterator[Encoded], vocabulary: Vocabulary) -> Authored:
    """Takes the draft's own texts from `encoded`."""
    if draft.joining:
        return join_parts(draft, draft.joining, next(encoded), next(encoded))
    ids, ranges = next(encoded) if len(draft.texts) == 1 else _joined([next(encoded) for _ in draft.texts], draft)
    if not draft.framed:
        return Authored(draft, ids, draft.authors, ranges)
    if not draft.chat:
        return _framed_plain(Authored(draft, ids, draft.authors, ranges), vocabulary)
    prefix, suffix = vocabulary.chat_frame(ids)
    if prefix or suffix:
        ids, ranges = _between(prefix, ids, suffix), shifted(ranges, len(prefix))
    return Authored(draft, ids, draft.authors, ranges)


def _joined(parts: list[Encoded], draft: Draft) -> Encoded:
    if draft.lead_in:
        parts[1] = Encoded(parts[1].ids[draft.lead_in :], shifted(parts[1].ranges, -draft.lead_in))
    ranges: list[TokenRange] = []
    length = 0
    for part in parts:
        ranges += shifted(part.ranges, length)
        length += len(part.ids)
    return Encoded(np.concatenate([part.ids for part in parts]), ranges)


def _framed_plain(body: Authored, vocabulary: Vocabulary) -> Authored:
    """Add the tokenizer's usual BOS and one EOS, unless the text has its own."""
    draft, ids, authors, ranges = body.draft, body.ids, body.authors, body.ranges
    prefix, suffix = vocabulary.prefix_ids, vocabulary.suffix_ids
    if prefix and tuple(ids[: len(prefix)].tolist()) == prefix:
        prefix = ()
    if vocabulary.eos_id is not None:
        if len(ids) and ids[-1] in (vocabulary.eos_id, draft.stop_id) and body.completion_start < len(ids):
            suffix = ()
        elif vocabulary.eos_id not in suffix:
            suffix = (*suffix, vocabulary.eos_id)
    ranges = shifted([*ranges, (len(ids), len(ids) + len(suffix), False)], len(prefix))
    return Authored(draft, _between(prefix, ids, suffix), [*authors, COMPLETION], ranges)


def _between(prefix: Sequence[int], body: np.ndarray, suffix: Sequence[int]) -> np.ndarray:
    start, end = len(prefix), len(prefix) + len(body)
    ids = np.empty(end + len(suffix), np.int32)
    ids[:start], ids[start:end], ids[end:] = prefix, body, suffix
    return ids
