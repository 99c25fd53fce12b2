"""Rows written without a chat template: a prompt and its completion, or running text."""

import numpy as np

from nemo_sft.core.conversation import Conversation, PlainText
from nemo_sft.core.examples import Example
from nemo_sft.encoding.drafts import Draft
from nemo_sft.tokenization.interface import MarkedText, Vocabulary


def draft_plain(conversation: Conversation, plain: PlainText, full: bool, literal: bool) -> Draft:
    """Prompt and completion are tokenised as one text, as the model will meet them."""
    prompt, completion = plain
    text = (prompt or "") + completion
    marked = MarkedText(
        text, [(len(prompt or ""), len(text))] if completion else (), [(0, len(text))] if literal else ()
    )
    full = full or prompt is None
    return Draft([marked], conversation, False, full, full or not completion.strip())


def frame(body: Example, vocabulary: Vocabulary) -> Example:
    """Add the tokenizer's usual BOS and one EOS, unless the text has its own."""
    prefix, suffix = vocabulary.prefix_ids, vocabulary.suffix_ids
    if prefix and tuple(body.ids[: len(prefix)].tolist()) == prefix:
        prefix = ()
    if vocabulary.eos_id is not None:
        if len(body.ids) and body.ids[-1] == vocabulary.eos_id and body.trained[-1]:
            suffix = ()
        elif vocabulary.eos_id not in suffix:
            suffix = (*suffix, vocabulary.eos_id)
    start, end = len(prefix), len(prefix) + len(body.ids)
    ids = np.empty(end + len(suffix), np.int32)
    trained = np.zeros(len(ids), bool)
    ids[:start], ids[start:end], ids[end:] = prefix, body.ids, suffix
    trained[start:end], trained[end:] = body.trained, True
    return Example(ids, trained)
