"""Drafts to tokens: their texts are tokenised in one batch, joined, and given the tokens that go around them."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np

from nemo_sft.encoding.drafts import COMPLETION, Authored, Draft, Pairing, shifted
from nemo_sft.tokenization.interface import Encoded, Tokenizer, TokenRange, Vocabulary
from nemo_sft.tokenization.windows import WIDTH, LongText


def tokenize(drafts: Sequence[Draft], tokenizer: Tokenizer) -> tuple[Iterator[Authored], int]:
    """The drafts' tokens, each assembled only when it is asked for; and how many texts the tokenizer was given."""
    texts = [text for draft in drafts for text in draft.texts]
    long = {}
    if tokenizer.finds_spans_quickly:
        long = {at: LongText(text, tokenizer) for at, text in enumerate(texts) if len(text.text) > 2 * WIDTH}
    encoded = tokenizer.encode([text for at, text in enumerate(texts) if at not in long] if long else texts)
    for at, text in long.items():
        encoded.insert(at, text.encode())
    given = len(texts) + sum(text.windows_read - 1 for text in long.values())
    return map(_assemble, drafts, repeat(iter(encoded)), repeat(tokenizer.vocabulary)), given


def join_pair(draft: Draft, pairing: Pairing, prompt: Encoded, completion: Encoded) -> Authored:
    before = [*pairing.head, *prompt.ids.tolist(), *pairing.middle]
    ids = np.array([*before, *completion.ids.tolist(), *pairing.tail], np.int32)
    return Authored(draft, ids, [COMPLETION], [(len(before), len(ids), False)])


def _assemble(draft: Draft, encoded: Iterator[Encoded], vocabulary: Vocabulary) -> Authored:
    """Takes the draft's own texts from `encoded`."""
    if draft.pairing:
        return join_pair(draft, draft.pairing, next(encoded), next(encoded))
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
    draft, ids, authors, ranges = body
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
