"""Making an example fit while keeping its answer."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nemo_sft.core.conversation import Conversation, Passage
from nemo_sft.core.examples import Example
from nemo_sft.encoding.chat import exchange_starts
from nemo_sft.encoding.drafts import Draft

# Up to the next space, in scripts that have spaces: those before the CJK blocks.
_REST_OF_WORD = re.compile("[!-\u2e7f]{0,24} ")
# A window this close to filling the row is not worth another try.
_ROOM_SPARED = 0.03
# Encodes a shortened conversation the way that its draft was encoded.
Encode = Callable[[Conversation], Example]


def truncate(draft: Draft, example: Example, limit: int, encode: Encode, prefix_length: int) -> Example:
    """Shorten an example as far as its structure allows. The caller cuts off whatever is still over."""
    conversation = draft.conversation
    if conversation.passage:
        return _window(conversation.passage, conversation, example, limit, encode)
    if draft.chat:
        return _whole_exchanges(draft, example, limit, encode)
    return _cut_prompt(example, limit, prefix_length)


def _cut_prompt(example: Example, limit: int, prefix_length: int) -> Example:
    """Keep BOS and the end of the prompt, which leads into the answer."""
    answer_start = int(example.trained.argmax()) if example.trained.any() else len(example.ids)
    prompt_length = answer_start - prefix_length
    room = limit - (len(example.ids) - prompt_length)
    if room < 1:  # The answer must be cut anyway, so it need not crowd its prompt out.
        room = max(1, (limit - prefix_length) // 4)
    cut = slice(prefix_length, prefix_length + max(0, prompt_length - room))
    return Example(np.delete(example.ids, cut), np.delete(example.trained, cut))


def _window(passage: Passage, conversation: Conversation, example: Example, limit: int, encode: Encode) -> Example:
    """A window of the context around the answer. Each width tried is estimated from the token counts so far."""
    context, _, answer, start = passage
    if start is None or not context.startswith(answer, start):
        near = context.find(answer, max(0, (start or 0) - len(answer) - 8))
        start = near if near >= 0 else max(0, context.find(answer))
    end = min(len(context), start + len(answer)) if answer else 0
    start = min(start, end)

    def with_context(text: str) -> Example:
        shorter = Conversation.from_passage(passage._replace(context=text))
        return encode(replace(conversation, messages=shorter.messages, plain=shorter.plain))

    # The widest window known to fit and the narrowest known not to, as (characters, example).
    fits, overflows = (0, with_context("")), (len(context), example)
    while len(fits[1].ids) < limit and overflows[0] - fits[0] > 1:
        holds_answer = fits[0] >= end - start
        if holds_answer and limit - len(fits[1].ids) <= limit * _ROOM_SPARED:
            break
        share = (limit - len(fits[1].ids)) / (len(overflows[1].ids) - len(fits[1].ids))
        width = fits[0] + max(1, int(min(max(share, 0.1), 0.9) * (overflows[0] - fits[0])))
        if not holds_answer and overflows[0] > end - start:  # Try the answer alone before cutting into it.
            width = max(width, end - start)
        left = min(max(0, start - max(0, width - (end - start)) // 2), len(context) - width)
        tried = (width, with_context(_whole_words(context, left, left + width, start, end)))
        fits, overflows = (tried, overflows) if len(tried[1].ids) <= limit else (fits, tried)
    return fits[1]


def _whole_words(text: str, left: int, right: int, keep_start: int, keep_end: int) -> str:
    """`text[left:right]` less any word cut at either end."""
    if left and (rest := _REST_OF_WORD.match(text, left - 1, max(left, keep_start))):
        left = rest.end()
    if right < len(text) and (rest := _REST_OF_WORD.match(text[max(keep_end, left) : right + 1][::-1])):
        right -= rest.end() - 1
    return text[left:right]


def _whole_exchanges(draft: Draft, example: Example, limit: int, encode: Encode) -> Example:
    """Keep the system message and the earliest exchanges that fit, skipping some only to reach a trained one."""
    messages = draft.conversation.messages
    edges = [*exchange_starts(messages), len(messages)]
    count = len(edges) - 1
    tried = {(0, count): example}

    def kept(first: int, last: int) -> Example:
        if (first, last) not in tried:
            some = [*messages[: edges[0]], *messages[edges[first] : edges[last]]]
            tried[first, last] = encode(replace(draft.conversation, messages=some))
        return tried[first, last]

    trained = (i for i, m in enumerate(messages) if (m.role == "assistant" if m.train is None else m.train))
    needed = max(1, bisect_left(edges, next(trained, 0) + 1))
    first = bisect_left(range(needed - 1), True, key=lambda first: len(kept(first, needed).ids) <= limit)
    last = bisect_left(range(count), True, needed, key=lambda last: len(kept(first, last + 1).ids) > limit)
    return kept(first, last)
