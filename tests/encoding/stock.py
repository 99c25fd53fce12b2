"""The stock templates that TRL ships, and transformers' own render of them."""

import copy
import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from nemo_sft.tokenization.loading import adapt
from tests import resources

# An older TRL ships no templates, so TRL_TEMPLATES can name the folder of the pinned one.
FOLDER = Path(os.environ.get("TRL_TEMPLATES") or Path(find_spec("trl").origin).parent / "chat_templates")
STOCK = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
EOS = "<|endoftext|>"
# What each family's model writes to hand over, read from the templates. The first matching prefix counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    ("gemma4", "diffusion_gemma"): ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|end|>", "<|return|>", "<|call|>"],
    ("idefics", "smolvlm"): ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": [EOS],
    "muse": ["<|eot|>"],
    "olmo": ["<|im_end|>", EOS],
    ("phi3", "phi4_mini"): ["<|end|>"],
    "": ["<|im_end|>"],
}
WORD = re.compile(r"(?:Ask|Say|Rule|Muse|Got)\d+")


@cache
def tagged_tokenizer():
    """GPT-2 with every template's tags as special tokens, and our snapshot of it."""
    tokenizer = copy.deepcopy(resources.tokenizer("gpt2"))
    sources = "".join(source(name) for name in STOCK)
    tags = set(re.findall(r"<[|｜/]?[A-Za-z_▁]+[|｜]?>|\[/?[A-Z_]{4,}\]", sources))
    tokenizer.add_tokens(sorted(tags), special_tokens=True)
    return tokenizer, adapt(tokenizer)


@cache
def source(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def edited(name):
    """A comment changes nothing for us; it defeats matching by text."""
    return source(name).removesuffix("\n") + "{# edited #}"


def stops(name):
    return tuple(next(found for prefix, found in STOPS.items() if name.startswith(prefix)))


def stock_render(template, messages, tools=None, **arguments):
    """(text, generation spans, messages) in the first form that the template shows whole; None if there is none."""
    # Some templates read `thinking`, which only recent releases of transformers fill in.
    messages = [{"thinking": m["reasoning_content"], **m} if "reasoning_content" in m else m for m in messages]
    as_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    as_text = copy.deepcopy(messages)
    for message in as_text:
        for each in message.get("tool_calls", ()):
            each["function"]["arguments"] = str(each["function"]["arguments"]).replace("'", '"')
    needed = {word for word in WORD.findall(str(messages)) if not word.startswith(("Muse", "Rule"))}
    for form in (messages, as_parts, as_text):
        try:
            texts, spans = render_jinja_template(
                [form], tools=tools, chat_template=template, bos_token=EOS, eos_token=EOS, **arguments
            )
        except Exception:
            continue
        if needed <= set(WORD.findall(texts[0])):
            return texts[0], spans and spans[0], form
    return None
