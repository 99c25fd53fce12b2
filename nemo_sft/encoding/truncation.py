"""Cutting an example that is too long while keeping its reply, and saying what was removed.

A conversation loses whole exchanges, and a passage keeps the context around its answer. Both are drafted again. What
is still over is then cut from the prompt's tokens, where the instruction, question and system message go last.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from nemo_sft.core.conversation import (
    INSTRUCTING_ROLES,
    Conversation,
    Message,
    Passage,
    exchange_starts,
    likely_characters,
)
from nemo_sft.core.errors import OptionError
from nemo_sft.encoding.drafts import CONTEXT, Authored, Draft, Joining
from nemo_sft.encoding.search import most_that_fits, outwards_from
from nemo_sft.encoding.weights import is_trained
from nemo_sft.images.marks import MARK
from nemo_sft.tokenization.interface import Span, Tokenizer, touches

# Up to the next space, in scripts that have spaces: those before the CJK blocks.
_REST_OF_WORD = re.compile("[!-\u2e7f]{0,24} ")
# A context this close to filling the row is not worth another try.
_ROOM_SPARED = 0.03
# As shares of seq_length: a prompt whose requests are cut takes at least the first, and each keeps at least the second.
_LONG_PROMPT, _LEAST_KEPT = 3 / 4, 1 / 4
_MOST_TOKENS_A_CHARACTER = 4

# Encodes a shortened conversation the way that its draft was encoded.
Encode = Callable[[Conversation], Authored]


class Removed(NamedTuple):
    """A range of the row's messages, of its passage's context, or of the tokens that are left without those."""

    unit: Literal["messages", "context", "tokens"]
    start: int
    end: int


def truncate(whole: Authored, limit: int, encode: Encode) -> tuple[Authored, list[Removed]]:
    """Shorten an example by its history or its passage. The caller sees to whatever is still over.

    Gives the example, drafted again if it lost messages or context; the tokens to remove are still in it.
    """
    draft = whole.draft
    if draft.joining:
        return whole, cut_parts(whole, draft.joining, limit)
    if passage := draft.conversation.passage:
        return _around_answer(passage, whole, limit, encode)
    return _whole_exchanges(whole, limit, encode) if draft.chat else (whole, [])


def is_kept(length: int, removed: Sequence[Removed]) -> np.ndarray:
    """For each token, whether it is outside all the removed ranges of tokens."""
    kept = np.ones(length, bool)
    for unit, start, end in removed:
        if unit == "tokens":
            kept[start:end] = False
    return kept


def cut_parts(whole: Authored, joining: Joining, limit: int, reserve: int = 0) -> list[Removed]:
    """As Megatron-Bridge does: the prompt gives way first, to a completion of at least `reserve` tokens."""
    fixed = len(joining.head) + len(joining.middle) + len(joining.tail)
    if limit < fixed:
        raise OptionError(f"max_length={limit} is too short for the {fixed} prefix and special tokens alone.")
    prompt = range(len(joining.head), whole.completion_start - len(joining.middle))
    completion = range(whole.completion_start, len(whole.ids) - len(joining.tail))
    excess = len(prompt) + max(len(completion), reserve) - (limit - fixed)
    counts = [(part, count) for part, count in ((prompt, excess), (completion, excess - len(prompt))) if count > 0]
    cut = [part[:count] if joining.cut_side == "left" else part[-count:] for part, count in counts]
    return [Removed("tokens", part.start, part.stop) for part in cut if part]


def _ranges(unit: Literal["messages", "context", "tokens"], *ranges: tuple[int, int]) -> list[Removed]:
    return [Removed(unit, start, end) for start, end in ranges if start < end]


def keep_end_of_prompt(whole: Authored, limit: int, prefix_length: int) -> list[Removed]:
    """Keep BOS and the end of the prompt, which leads into the answer."""
    prompt_length = whole.completion_start - prefix_length
    room = limit - (len(whole.ids) - prompt_length)
    if room < 1:  # The answer must be cut anyway, so it need not crowd its prompt out.
        room = max(1, (limit - prefix_length) // 4)
    return _ranges("tokens", (prefix_length, prefix_length + prompt_length - room))


def _around_answer(passage: Passage, whole: Authored, limit: int, encode: Encode) -> tuple[Authored, list[Removed]]:
    """As much of the context around the answer as fits."""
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
        return encoded, _ranges("context", (0, left), (right, len(context)))

    tried = {0: with_context(0, 0), len(context): (whole, [])}

    def fits(width: int) -> bool:
        left = min(max(0, start - max(0, width - (end - start)) // 2), len(context) - width)
        tried[width] = with_context(*_whole_words(context, left, left + width, start, end))
        return len(tried[width][0].ids) <= limit

    def by_token_counts(fitting: int, too_many: int) -> int | None:
        room, holds_answer = limit - len(tried[fitting][0].ids), fitting >= end - start
        if room <= 0 or (holds_answer and room <= limit * _ROOM_SPARED):
            return None
        share = room / (len(tried[too_many][0].ids) - len(tried[fitting][0].ids))
        width = fitting + max(1, int(min(max(share, 0.1), 0.9) * (too_many - fitting)))
        # The answer alone is tried before anything that cuts into it.
        return max(width, end - start) if not holds_answer and too_many > end - start else width

    return tried[most_that_fits(fits, 0, len(context) - 1, by_token_counts)]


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
    trained = (i for i, m in enumerate(messages) if is_trained(m))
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

    likely = outwards_from(needed - _exchanges_in_excess(whole, edges, needed, limit))
    first = needed - most_that_fits(lambda most: len(kept(needed - most, needed).ids) <= limit, 1, needed, likely)
    last = most_that_fits(lambda last: len(kept(first, last).ids) <= limit, needed, count)
    return kept(first, last), _ranges("messages", (edges[0], edges[first]), (edges[last], len(messages)))


def _exchanges_in_excess(whole: Authored, edges: Sequence[int], needed: int, limit: int) -> int:
    """A guess at how many of the first `needed` must go, from the share of the text that each has."""
    messages = whole.draft.conversation.messages
    per_token = sum(len(each.text) for each in whole.draft.texts) / len(whole.ids)
    before = [0, *accumulate(map(likely_characters, messages))]
    excess = (len(whole.ids) - limit) * per_token - (before[-1] - before[edges[needed]])
    return bisect_left(edges, before[edges[0]] + excess, key=before.__getitem__)


class _Parts(NamedTuple):
    """What may be cut, in the order in which it gives way."""

    # Earlier exchanges of a plain prompt, which lose their start.
    history: list[Span]
    # What an instruction is about, which loses its end.
    material: list[Span]
    # Requests and system messages, which lose their middle, since a question stands at the start or at the end.
    requests: list[Span]


def cut_prompt(
    whole: Authored, limit: int, tokenize: Callable[[Draft], Authored], tokenizer: Tokenizer
) -> list[Removed]:
    """The tokens to remove before the reply to the last request. The caller cuts off whatever is still over.

    Only requests that nearly fill the row are cut. Otherwise the reply loses its end: a maths problem with a hole in it
    would teach the model to make things up, whereas a lost ending is counted against the source.
    """
    reply_start = _reply_start(whole)
    parts = _token_parts(whole, reply_start, tokenize)
    history, material, requests = ([end - start for start, end in spans] for spans in parts)
    least, excess = max(2, int(limit * _LEAST_KEPT)), len(whole.ids) - limit
    expendable = sum(history) + sum(material)
    must_cut_requests = reply_start - expendable >= limit * _LONG_PROMPT
    from_requests = _over(requests, least) if must_cut_requests else 0
    if expendable + from_requests < excess:
        # The reply must be cut anyway, so it need not crowd its prompt out.
        fills_row = reply_start - sum(history) >= limit * _LONG_PROMPT
        excess = reply_start - limit // 2 if fills_row else sum(history)
        material = [max(length - least, 0) for length in material]

    cuts = []
    for (start, _), length in zip(parts.history, history, strict=True):
        cuts.append((start, start + min(length, excess)))
        excess -= length
    for (_, end), length in zip(parts.material, material, strict=True):
        cuts.append((end - min(length, excess), end))
        excess -= length
    if excess > 0 and must_cut_requests:
        width = _widest(requests, excess, least)
        cuts += [(start + width // 2, end - (width + 1) // 2) for start, end in parts.requests]
    return [Removed("tokens", *_widened(whole.ids, *cut, tokenizer.decode)) for cut in sorted(cuts) if cut[0] < cut[1]]


def _reply_start(whole: Authored) -> int:
    if not whole.draft.chat:
        return whole.completion_start
    messages = whole.draft.conversation.messages
    asked = _last_request(messages)
    starts = (found[0] for author, found in zip(whole.authors, whole.ranges, strict=True) if author > asked)
    return min(starts, default=len(whole.ids))


def _last_request(messages: Sequence[Message]) -> int:
    return max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)


def _over(lengths: Sequence[int], width: int) -> int:
    return sum(max(length - width, 0) for length in lengths)


def _widest(lengths: Sequence[int], excess: int, least: int) -> int:
    """The greatest width to which the longest must be cut to lose `excess` between them."""
    longest_first = sorted(lengths, reverse=True)
    widths = ((sum(longest_first[:count]) - excess) // count for count in range(1, len(lengths) + 1))
    return max([least, *widths])


def _widened(ids: np.ndarray, start: int, end: int, decode: Callable[[Sequence[int]], str]) -> Span:
    """A character may be spread over several tokens, and goes whole."""
    reach = _MOST_TOKENS_A_CHARACTER

    def splits_character(at: int) -> bool:
        before, after = ids[max(at - reach, 0) : at].tolist(), ids[at : at + reach].tolist()
        return decode(before).endswith("\ufffd") and len(decode(before + after)) < len(decode(before) + decode(after))

    start = next((at for at in range(start, max(start - reach, 0), -1) if not splits_character(at)), start)
    return start, next((at for at in range(end, end + reach) if not splits_character(at)), end)


def _token_parts(whole: Authored, reply_start: int, tokenize: Callable[[Draft], Authored]) -> _Parts:
    draft, text = whole.draft, whole.draft.texts[0]
    parts = _text_parts(draft)
    spans = sorted(span for own in parts for span in own)
    marked = replace(draft, texts=[text._replace(spans=spans)], authors=[CONTEXT] * len(spans), lead_in=0)
    # A token that also holds the text before a part stays.
    tokens = {
        span: (first + straddles, min(last, reply_start))
        for span, (first, last, straddles) in zip(spans, tokenize(marked).ranges, strict=False)
    }
    # A short text may also be found within the name of an image's token.
    slots = [image[:2] for image in whole.images]
    spans = [span for span, (first, last) in tokens.items() if first < last and not touches(slots, first, last)]
    return _Parts(*([tokens[span] for span in own if span in spans] for own in parts))


def _text_parts(draft: Draft) -> _Parts:
    """Where they stand in the draft's text. What the template has rewritten is not found, and so is not cut."""
    parts, conversation, text = _Parts([], [], []), draft.conversation, draft.texts[0].text
    messages, plain = conversation.messages, conversation.plain
    if not messages:
        return parts._replace(requests=[(0, len(plain.prompt))]) if plain and plain.prompt else parts
    asked, at = _last_request(messages), 0
    for index, message in enumerate(messages[: asked + 1]):
        if message.role not in INSTRUCTING_ROLES and index < asked and not (draft.chat and message.role == "user"):
            continue
        if index == asked and not draft.chat and plain and plain.prompt and conversation.write_prompt:
            last_exchange = len(plain.prompt) - len(conversation.write_prompt([(message.content, "")]))
            if sum(each.role == "user" for each in messages) > 1:
                parts.history.append((at + 2 * bool(at), last_exchange))
            at = last_exchange
        material = conversation.material if index == asked else ""
        for own, said in ((parts.requests, message.content.removesuffix(material)), (parts.material, material)):
            for piece in MARK.split(said)[::2]:  # An image is never cut from a request that is kept.
                if (piece := piece.strip()) and (found := text.find(piece, at)) >= 0:
                    own.append((found, at := found + len(piece)))
    return parts
