"""Which tokens of a prompt give way to its reply. The instruction, the question and the system message go last."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message
from nemo_sft.encoding.drafts import CONTEXT, Authored, Draft
from nemo_sft.encoding.truncation import Removed
from nemo_sft.tokenization.interface import Span, Tokenizer

# As shares of seq_length: a prompt whose requests are cut takes at least the first, and each keeps at least the second.
_LONG_PROMPT, _LEAST_KEPT = 3 / 4, 1 / 4
_MOST_TOKENS_A_CHARACTER = 4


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
    marked = draft._replace(texts=[text._replace(spans=spans)], authors=[CONTEXT] * len(spans), lead_in=0)
    # A token that also holds the text before a part stays.
    tokens = {
        span: (first + straddles, min(last, reply_start))
        for span, (first, last, straddles) in zip(spans, tokenize(marked).ranges, strict=False)
    }
    return _Parts(*([tokens[span] for span in own if tokens[span][0] < tokens[span][1]] for own in parts))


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
            if (said := said.strip()) and (found := text.find(said, at)) >= 0:
                own.append((found, at := found + len(said)))
    return parts
