"""Preference pairs. Inside, a pair is two consecutive examples, each a prompt and one side: chosen, then rejected."""

from typing import NamedTuple

from nemo_sft.core.conversation import Conversation

PROMPT_KEY = "prompt_ids"
SIDE_KEYS = ("chosen_ids", "rejected_ids")
ID_KEYS = (PROMPT_KEY, *SIDE_KEYS)
# Only where some side holds a token that is not scored, such as a tool's result.
SIDE_MASK_KEYS = ("chosen_mask", "rejected_mask")
# In a batch: the pairs of its whole optimiser step. It also shows that the batch holds pairs.
PAIRS_IN_STEP = "pairs_in_step"
WOULD_TRAIN_REJECTED = (
    "would learn the rejected sides as it does the chosen ones. Make a preference loss from example_logprobs, on the "
    'batches of an SFTDataModule; or, for SFT on the chosen sides, pass the original rows and preference="chosen".'
)


class Pair(NamedTuple):
    chosen: Conversation
    rejected: Conversation
    # The messages that both start with, and that neither is scored for.
    prompt_length: int
