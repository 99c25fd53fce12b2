"""Real tokenizers and data, from the hub or from the `shared` folder beside the checkout."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
HUB_TOKENIZERS = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}


def shared(relative):
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs ../shared/{relative}")
    return path


LOADED_TOKENIZERS = {}


def tokenizer(name):
    """One instance for all tests: copy it before changing it."""
    from transformers import AutoTokenizer

    if name not in LOADED_TOKENIZERS:
        LOADED_TOKENIZERS[name] = AutoTokenizer.from_pretrained(
            HUB_TOKENIZERS.get(name) or shared(f"tokenizers/{name}")
        )
    return LOADED_TOKENIZERS[name]
