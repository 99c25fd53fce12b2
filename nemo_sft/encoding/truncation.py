"""Making an example fit while keeping its answer."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nemo_sft.conversation import Conversation, Passage
from nemo_sft.encoding.chat import exchange_starts
from nemo_sft.encoding.drafts import Draft
from nemo_sft.examples import Example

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
    """Shrink the context around the answer, by the length that the excess tokens suggest, until the row fits."""
    context, _, answer, start = passage
    if start is None or not context.startswith(answer, start):
        near = context.find(answer, max(0, (start or 0) - len(answer) - 8))
        start = near if near >= 0 else max(0, context.find(answer))
    end = min(len(context), start + len(answer)) if answer else 0
    start = min(start, end)

    def with_context(text: str) -> Example:
        shorter = Conversation.from_passage(passage._replace(context=text))
        return encode(replace(conversation, messages=shorter.messages, plain=shorter.plain))

    bare = with_context("")
    if len(bare.ids) >= limit:
        return bare
    width = len(context)
    while len(example.ids) > limit:
        scaled = width * (limit - len(bare.ids)) // (len(example.ids) - len(bare.ids))
        # Try the answer alone before cutting into it.
        width = max(scaled, end - start) if width > end - start else scaled
        left = min(max(0, start - max(0, width - (end - start)) // 2), len(context) - width)
        example = with_context(_whole_words(context, left, left + width, start, end))
    return example


def _whole_words(text: str, left: int, right: int, keep_start: int, keep_end: int) -> str:
    """`text[left:right]` less any word cut at either end, where the script has spaces."""
    if left and (space := text.find(" ", left - 1, min(keep_start, left + 24))) >= 0:
        left = space + 1
    if right < len(text) and (space := text.rfind(" ", max(keep_end, right - 24, left), right + 1)) >= 0:
        right = space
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
