"""Making an example fit while keeping its answer, and saying what that removed."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from nemo_sft.core.conversation import Conversation, Passage
from nemo_sft.core.errors import OptionError
from nemo_sft.encoding.drafts import Authored, Pairing
from nemo_sft.encoding.exchanges import exchange_starts, likely_characters
from nemo_sft.encoding.weights import is_lesson

# Up to the next space, in scripts that have spaces: those before the CJK blocks.
_REST_OF_WORD = re.compile("[!-\u2e7f]{0,24} ")
# A window this close to filling the row is not worth another try.
_ROOM_SPARED = 0.03
# Encodes a shortened conversation the way that its draft was encoded.
Encode = Callable[[Conversation], Authored]


class Removed(NamedTuple):
    """A stretch of the row's messages, of its passage's context, or of the tokens that are left without those."""

    unit: Literal["messages", "context", "tokens"]
    start: int
    end: int


def truncate(whole: Authored, limit: int, encode: Encode) -> tuple[Authored, list[Removed]]:
    """Shorten an example by its history or its passage. The caller sees to whatever is still over.

    Gives the example, drafted again if it lost messages or context; the tokens to remove are still in it.
    """
    draft = whole.draft
    if draft.pairing:
        return whole, cut_pair(whole, draft.pairing, limit)
    if passage := draft.conversation.passage:
        return _window(passage, whole, limit, encode)
    return _whole_exchanges(whole, limit, encode) if draft.chat else (whole, [])


def is_kept(length: int, removed: Sequence[Removed]) -> np.ndarray:
    """For each token."""
    kept = np.ones(length, bool)
    for unit, start, end in removed:
        if unit == "tokens":
            kept[start:end] = False
    return kept


def cut_pair(whole: Authored, pairing: Pairing, limit: int, reserve: int = 0) -> list[Removed]:
    """As Megatron-Bridge does: the prompt gives way first, to a completion of at least `reserve` tokens."""
    fixed = len(pairing.head) + len(pairing.middle) + len(pairing.tail)
    if limit < fixed:
        raise OptionError(f"max_length={limit} is too short for the {fixed} prefix and special tokens alone.")
    prompt = range(len(pairing.head), whole.completion_start - len(pairing.middle))
    completion = range(whole.completion_start, len(whole.ids) - len(pairing.tail))
    excess = len(prompt) + max(len(completion), reserve) - (limit - fixed)
    counts = [(part, count) for part, count in ((prompt, excess), (completion, excess - len(prompt))) if count > 0]
    cut = [part[:count] if pairing.cut_side == "left" else part[-count:] for part, count in counts]
    return [Removed("tokens", part.start, part.stop) for part in cut if part]


def _stretches(unit: Literal["messages", "context", "tokens"], *stretches: tuple[int, int]) -> list[Removed]:
    return [Removed(unit, start, end) for start, end in stretches if start < end]


def keep_end_of_prompt(whole: Authored, limit: int, prefix_length: int) -> list[Removed]:
    """Keep BOS and the end of the prompt, which leads into the answer."""
    prompt_length = whole.completion_start - prefix_length
    room = limit - (len(whole.ids) - prompt_length)
    if room < 1:  # The answer must be cut anyway, so it need not crowd its prompt out.
        room = max(1, (limit - prefix_length) // 4)
    return _stretches("tokens", (prefix_length, prefix_length + prompt_length - room))


def _window(passage: Passage, whole: Authored, limit: int, encode: Encode) -> tuple[Authored, list[Removed]]:
    """A window of the context around the answer. Each width tried is estimated from the token counts so far."""
    context, answer, start = passage.context, passage.answer, passage.answer_start
    if start is None or not context.startswith(answer, start):
        near = context.find(answer, max(0, (start or 0) - len(answer) - 8))
        start = near if near >= 0 else max(0, context.find(answer))
    end = min(len(context), start + len(answer)) if answer else 0
    start = min(start, end)

    def with_context(left: int, right: int) -> tuple[Authored, list[Removed]]:
        shorter = Conversation.from_passage(passage._replace(context=context[left:right]))
        # The reply stays as it was drafted, without any stop token that was typed at its end.
        messages = [*shorter.messages[:-1], whole.draft.conversation.messages[-1]]
        encoded = encode(replace(whole.draft.conversation, messages=messages, plain=shorter.plain))
        left, right = (left, right) if left < right else (0, 0)
        return encoded, _stretches("context", (0, left), (right, len(context)))

    # The widest window known to fit and the narrowest known not to, as (characters, example, what it lacks).
    fits = (0, *with_context(0, 0))
    overflows: tuple[int, Authored, list[Removed]] = (len(context), whole, [])
    while len(fits[1].ids) < limit and overflows[0] - fits[0] > 1:
        holds_answer = fits[0] >= end - start
        if holds_answer and limit - len(fits[1].ids) <= limit * _ROOM_SPARED:
            break
        share = (limit - len(fits[1].ids)) / (len(overflows[1].ids) - len(fits[1].ids))
        width = fits[0] + max(1, int(min(max(share, 0.1), 0.9) * (overflows[0] - fits[0])))
        if not holds_answer and overflows[0] > end - start:  # Try the answer alone before cutting into it.
            width = max(width, end - start)
        left = min(max(0, start - max(0, width - (end - start)) // 2), len(context) - width)
        tried = (width, *with_context(*_whole_words(context, left, left + width, start, end)))
        fits, overflows = (tried, overflows) if len(tried[1].ids) <= limit else (fits, tried)
    return fits[1:]


def _whole_words(text: str, left: int, right: int, keep_start: int, keep_end: int) -> tuple[int, int]:
    """The bounds of `text[left:right]` less any word cut at either end."""
    if left and (rest := _REST_OF_WORD.match(text, left - 1, max(left, keep_start))):
        left = rest.end()
    if right < len(text) and (rest := _REST_OF_WORD.match(text[max(keep_end, left) : right + 1][::-1])):
        right -= rest.end() - 1
    return left, right


def _whole_exchanges(whole: Authored, limit: int, encode: Encode) -> tuple[Authored, list[Removed]]:
    """Keep the system message and the earliest exchanges that fit, skipping some only to reach a trained one."""
    messages = whole.draft.conversation.messages
    edges = [*exchange_starts(messages), len(messages)]
    count = len(edges) - 1
    trained = (i for i, m in enumerate(messages) if is_lesson(m))
    needed = max(1, bisect_left(edges, next(trained, 0) + 1))
    tried = {(0, count): whole}

    def kept(first: int, last: int) -> Authored:
        if (first, last) in tried:
            return tried[first, last]
        some = [*messages[: edges[0]], *messages[edges[first] : edges[last]]]
        found = encode(replace(whole.draft.conversation, messages=some))
        if len(found.ids) <= limit:  # Each of the others may be nearly as large as the row.
            tried[first, last] = found
        return found

    likely = _exchanges_in_excess(whole, edges, needed, limit)
    first = _first_true(lambda first: len(kept(first, needed).ids) <= limit, needed - 1, likely)
    last = bisect_left(range(count), True, needed, key=lambda last: len(kept(first, last + 1).ids) > limit)
    return kept(first, last), _stretches("messages", (edges[0], edges[first]), (edges[last], len(messages)))


def _exchanges_in_excess(whole: Authored, edges: Sequence[int], needed: int, limit: int) -> int:
    """A guess at how many of the first `needed` must go, from the share of the text that each has."""
    messages = whole.draft.conversation.messages
    per_token = sum(len(each.text) for each in whole.draft.texts) / len(whole.ids)
    before = [0, *accumulate(map(likely_characters, messages))]
    excess = (len(whole.ids) - limit) * per_token - (before[-1] - before[edges[needed]])
    return bisect_left(edges, before[edges[0]] + excess, key=before.__getitem__)


def _first_true(holds: Callable[[int], bool], stop: int, likely: int) -> int:
    """As bisecting `range(stop)`, but outwards from a guess, so that no try costs much more than the answer does."""
    low, high, at, step = 0, stop, min(max(likely, 0), stop - 1), 1
    while low <= at < high:
        if holds(at):
            high, at = at, at - step
        else:
            low, at = at + 1, at + step
        step *= 2
    return bisect_left(range(stop), True, low, high, key=holds)
