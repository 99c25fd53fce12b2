"""A tiny base model with a real byte-level tokenizer, and chats that it can learn in a few steps."""

import copy
from functools import cache

from transformers import GenerationConfig

from tests import resources
from tests.models import tiny_model
from tests.training import runs

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Its tags are no tokens of the tokenizer.
FOREIGN = CHATML.replace("<|im_start|>", "<|turn|>").replace("<|im_end|>", "<|done|>")
END_OF_TEXT, IM_END = 0, 2
ANSWERS = {"sky": "blue", "grass": "green and soft"}
CHATS = [
    {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": say}]}
    for ask, say in ANSWERS.items()
]
PAIRS = [{"prompt": f"{ask}:", "completion": f" {say}"} for ask, say in ANSWERS.items()]


@cache
def _tokenizer():
    text = "user assistant system sky blue grass green and soft"
    small = resources.tokenizer("smol").train_new_from_iterator([text], 320, show_progress=False)
    small.chat_template, small.pad_token = None, None
    small.bos_token = small.eos_token = "<|endoftext|>"
    small.name_or_path = ""
    assert small.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]) == [END_OF_TEXT, IM_END]
    return small


def tokenizer():
    """As SmolLM2's base model has it: with ChatML's tokens, but no template, and another EOS."""
    return copy.deepcopy(_tokenizer())


def model(spare_rows=0, **overrides):
    settings = {"bos_token_id": END_OF_TEXT, "eos_token_id": END_OF_TEXT, "num_hidden_layers": 1} | overrides
    return tiny_model("llama", len(_tokenizer()) + spare_rows, **settings)


def stored(folder, **overrides):
    model(**overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def trainer(folder, data, network=None, steps=1, arguments=(), **options):
    arguments = {"max_steps": steps, "optim": "adamw_torch", "learning_rate": 0.02, **dict(arguments)}
    options = {"processing_class": tokenizer(), "seq_length": 96} | options
    return runs.packed_trainer(folder, data, model() if network is None else network, arguments, **options)


def stops_in(folder):
    ids = GenerationConfig.from_pretrained(folder).eos_token_id
    return [ids] if isinstance(ids, int) else ids


def answers(folder):
    """What a plain pipeline says. A model that does not stop says more."""
    from transformers import pipeline

    generate = pipeline("text-generation", str(folder), device="cpu")
    replies = {ask: generate([{"role": "user", "content": ask}], max_new_tokens=12, do_sample=False) for ask in ANSWERS}
    return {ask: reply[0]["generated_text"][-1]["content"] for ask, reply in replies.items()}
