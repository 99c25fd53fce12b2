"""An example with the tokens that truncation removed put back in their places, to be shown."""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from nemo_sft.encoding.drafts import CONTEXT, Authored
from nemo_sft.encoding.encoder import Encoder, Fitted
from nemo_sft.encoding.truncation import Removed, is_kept


class Restored(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray
    # The tokens that are not cut are exactly the example.
    cut: np.ndarray


def restore_cuts(fitted: Fitted, encoder: Encoder) -> Restored:
    if fitted.cut is None:
        return Restored(*fitted.example, np.zeros(len(fitted.example.ids), bool))
    whole, shorter, removed = fitted.cut
    ids = shorter.example.ids
    cut = ~is_kept(len(ids), removed)
    weights = np.zeros(len(ids), fitted.example.weights.dtype)
    weights[~cut] = fitted.example.weights
    if whole.authored and shorter.authored:
        passage = whole.authored.draft.conversation.passage
        place = _context_tokens if passage else _message_tokens
        redrafted = [each for each in removed if each.unit != "tokens"]
        for at, start, end in sorted(place(whole.authored, shorter.authored, redrafted, encoder), reverse=True):
            gone, at = whole.example.ids[start:end], min(max(at, 0), len(shorter.example.ids))
            ids = np.insert(ids, at, gone)
            weights, cut = np.insert(weights, [at] * len(gone), 0), np.insert(cut, [at] * len(gone), True)
    return Restored(ids, weights, cut)


def _context_tokens(
    whole: Authored, shorter: Authored, removed: list[Removed], encoder: Encoder
) -> Iterator[tuple[int, int, int]]:
    """(place in `shorter`, start and end in `whole`) for each end that a passage's context lost."""
    passage, text = whole.draft.conversation.passage, whole.draft.texts[0]
    if passage is None:
        return
    context = passage.context
    # A template may trim the context.
    offset = text.text.find(context.strip()) - (len(context) - len(context.lstrip()))
    for _, start, end in removed:
        # The space before a kept word is in that word's token.
        span = (max(offset + start, 0), max(offset + start + len(context[start:end].rstrip()), 0))
        if span[0] < span[1]:
            [found] = encoder.tokenize([whole.draft._replace(texts=[text._replace(spans=[span])], authors=[CONTEXT])])
            first, last, _ = found.ranges[0]
            yield (len(shorter.ids) - (len(whole.ids) - last) if start else first), first, last


def _message_tokens(
    whole: Authored, shorter: Authored, removed: list[Removed], encoder: Encoder
) -> Iterator[tuple[int, int, int]]:
    """The same for the earliest and the latest exchanges that a conversation lost."""
    if not removed:
        return
    before, after = (_places(encoder.with_every_author(each.draft)) for each in (whole, shorter))
    skipped = 0
    for _, start, end in removed:
        if end < len(whole.draft.conversation.messages):
            skipped = end - start
            yield _start_of(after, start), _start_of(before, start), _start_of(before, end)
            continue
        last = max(after, default=CONTEXT)
        kept_end, whole_end = (places.get(i, (0, 0))[1] for places, i in ((after, last), (before, last + skipped)))
        # What the template writes after the last kept message is not cut.
        trailer = takewhile(bool, map(eq, shorter.ids[kept_end:], whole.ids[whole_end:]))
        yield len(shorter.ids), whole_end + len(list(trailer)), len(whole.ids)


def _places(authored: Authored) -> dict[int, tuple[int, int]]:
    places: dict[int, tuple[int, int]] = {}
    for author, (first, last, _) in zip(authored.authors, authored.ranges, strict=True):
        if author != CONTEXT:
            places[author] = (places.get(author, (first,))[0], last)
    return places


def _start_of(places: dict[int, tuple[int, int]], message: int) -> int:
    """Where this message starts, or the next one that has any text."""
    return min((first for index, (first, _) in places.items() if index >= message), default=0)
