"""Rows of any known format, read into conversations.

rows.py reads a row: detection.py picks its format from a table, and that format's reader, in chats.py, exchanges.py or
pairs.py, takes columns from the row's `Fields`. The readers share messages.py, which rests on entries.py, content.py,
tools.py and weights.py. prompts.py reads a row for generation. unused.py judges the fields that no reader took.
"""

from nemo_sft.formats.prompts import read_prompt
from nemo_sft.formats.rows import read_conversation, read_pair, read_passage
from nemo_sft.formats.weights import row_weight

__all__ = ["read_conversation", "read_pair", "read_passage", "read_prompt", "row_weight"]
