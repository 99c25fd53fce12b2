"""Rows written without a chat template: a prompt and its completion, or running text."""

from nemo_sft.core.conversation import Conversation, PlainText
from nemo_sft.encoding.drafts import COMPLETION, Draft
from nemo_sft.tokenization.interface import MarkedText


def draft_plain(conversation: Conversation, plain: PlainText, literal: bool) -> Draft:
    """Prompt and completion are tokenised as one text, as the model will meet them."""
    prompt, completion = plain
    text = (prompt or "") + completion
    spans = [(len(prompt or ""), len(text))] if completion else []
    marked = MarkedText(text, spans, [(0, len(text))] if literal else ())
    notes = [] if completion.strip() or conversation.passage else [(COMPLETION, "empty_reply")]
    return Draft([marked], [COMPLETION] * len(spans), conversation, False, notes)
