"""Small data sets to try things on. Both are model-written, and every fact in them is invented."""

from pathlib import Path

# 20 passages of 4 questions, so that "train[:80%]" and "train[80%:]" share no passage.
SQUAD = Path(__file__).with_name("squad.json")
# 30 conversations with a ferry office, as OpenAI messages.
CHAT = Path(__file__).with_name("chat.jsonl")
