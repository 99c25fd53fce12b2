"""From the caller's tokenizer to the pipeline's."""

from typing import Any

from nemo_sft.errors import OptionError
from nemo_sft.tokenization.interface import Tokenizer


def pad_id_of(tokenizer: Any) -> int:
    """The pad id, else EOS. Id 0 is a pad id like any other."""
    for name in ("pad_token_id", "pad_id", "eos_token_id"):
        value = getattr(tokenizer, name, None)
        if value is not None:
            return int(value)
    raise OptionError(
        f"Expected a tokenizer with a pad or EOS token, got a {type(tokenizer).__name__} with neither. "
        "Pass the result of AutoTokenizer.from_pretrained, with `pad_token` set if it has no EOS."
    )


def adapt(tokenizer: Any) -> Tokenizer:
    """Snapshot a Hugging Face tokenizer or a `TiktokenTokenizer`, leaving it untouched."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if hasattr(tokenizer, "_snapshot"):
        return tokenizer._snapshot()
    from nemo_sft.tokenization.huggingface import snapshot

    return snapshot(tokenizer, pad_id_of(tokenizer))
