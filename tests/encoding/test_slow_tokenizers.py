"""Tokenizers that give no offsets, as `use_fast=False` loads in transformers 4, train what their fast twins do."""

from itertools import product

import pytest
from transformers import AutoTokenizer

from nemo_sft import make_sft_dataset
from nemo_sft.tokenization.huggingface import PythonTokenizer
from nemo_sft.tokenization.interface import MarkedText
from nemo_sft.tokenization.loading import adapt
from tests import resources
from tests.chats import ids_and_labels, row_of

# Text after each of these may split its end anew, merge with it, or share a token with half of a character.
PROMPTS = [
    "Q:",
    "Q: ",
    "Q:   ",
    "Q:\n",
    "Q:\n\n",
    "Q:\n\n\n",
    "Q: hel",
    "Q: unbeliev",
    "Q: 12",
    "问：",
    "问 你",
    "Q 🙂",
]
REPLIES = ["yes", " yes", "\nyes", "lo", "ably", "345", "好", " 好", "🙂", "."]


@pytest.mark.parametrize("name", ["gpt2", "smol", "qwen3", "llama2-chat"])
def test_spans_are_placed_as_offsets_would(name):
    fast = resources.tokenizer(name)
    slow = PythonTokenizer(fast, adapt(fast).vocabulary)
    for prompt, reply, after in product(PROMPTS, [*REPLIES, "yes\n\n"], ["", "Q:"]):
        text, start, end = prompt + reply + after, len(prompt), len(prompt + reply)
        offsets = fast.backend_tokenizer.encode(text, add_special_tokens=False).offsets
        held = [index for index, (first, last) in enumerate(offsets) if first < end and last > start]
        [found] = slow.encode([MarkedText(text, [(start, end)])])
        assert found.ranges == [(held[0], held[-1] + 1, offsets[held[0]][0] < start)], (prompt, reply, after)


def test_a_blank_line_that_ends_the_prompt_is_not_trained():
    slow = AutoTokenizer.from_pretrained(resources.HUB_TOKENIZERS["gpt2"], use_fast=False)
    [row] = make_sft_dataset([{"prompt": "Q:\n\n", "completion": "yes"}], slow, shift_labels=False)
    assert ids_and_labels(row) == row_of(slow, [48, 25, 198, 198], "yes<|endoftext|>")
