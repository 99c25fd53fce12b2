"""A draft: one example as text, with the characters to train, before it is tokenised."""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_sft.core.conversation import Conversation
from nemo_sft.tokenization.interface import MarkedText


class Draft(NamedTuple):
    # Tokenised one by one and joined. There are several only for history="rounds".
    texts: Sequence[MarkedText]
    # What was drafted, kept so that truncation can draft less of it.
    conversation: Conversation
    chat: bool
    # Every token is trained, unless its message says otherwise.
    full: bool
    # The row asks for nothing to be trained, so having no target is no fault.
    may_be_empty: bool
    notes: Sequence[str] = ()
