"""From the caller's tokenizer to the pipeline's."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nemo_sft.core.errors import OptionError
from nemo_sft.tokenization.interface import FramingVocabulary, Tokenizer
from nemo_sft.tokenization.loading import LoadedTokenizer
from nemo_sft.tokenization.wrappers import declared, layers_of, special_id


def pad_id_of(tokenizer: LoadedTokenizer) -> int:
    """The pad id, else EOS. Id 0 is a pad id like any other."""
    for role in ("pad", "eos"):
        if (token := special_id(tokenizer, role)) is not None:
            return token
    raise OptionError(
        f"Expected a tokenizer with a pad or EOS token, got a {type(tokenizer).__name__} with neither. "
        "Pass the result of AutoTokenizer.from_pretrained, with `pad_token` set if it has no EOS."
    )


def adapt(tokenizer: LoadedTokenizer) -> Tokenizer:
    """Snapshot a tokenizer, or the one that a processor or a MegatronTokenizer holds, leaving it untouched."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    inner = layers_of(tokenizer)[-1]
    snapshot = _snapshot(inner, pad_id_of(tokenizer))
    if inner is not tokenizer and (template := declared(tokenizer, "chat_template")):
        vocabulary = replace(snapshot.vocabulary, chat_template=copy.copy(template))
        frames = _frames_chats(tokenizer, vocabulary.prefix_ids, vocabulary.suffix_ids)
        snapshot.vocabulary = FramingVocabulary(**vars(vocabulary)) if frames else vocabulary
    return snapshot


def _snapshot(tokenizer: Any, pad_id: int) -> Tokenizer:
    if hasattr(tokenizer, "_snapshot"):
        return tokenizer._snapshot()
    # Imported here because each needs libraries that users of the other may not have.
    if hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer"):
        from nemo_sft.tokenization import mistral

        return mistral.snapshot(tokenizer, pad_id)
    from nemo_sft.tokenization import huggingface

    return huggingface.snapshot(tokenizer, pad_id)


def _frames_chats(holder: Any, prefix: Sequence[int], suffix: Sequence[int]) -> bool:
    """Whether this is a processor that puts the tokenizer's usual tokens around a chat. Most do; no tokenizer does."""
    is_processor = hasattr(holder, "tokenizer") and hasattr(holder, "apply_chat_template")
    if not (is_processor and getattr(holder, "chat_template", None) and (prefix or suffix)):
        return False
    # Tokenising resets the tokenizer's padding and truncation, so a copy does it.
    processor = copy.deepcopy(holder)
    chat = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    try:
        (ids,) = processor.apply_chat_template(chat, chat_template="a", tokenize=True)
    except (TypeError, ValueError):  # It cannot serve a chat that has no media, so it has no ids to agree with.
        return False
    return list(ids) == [*prefix, *processor.tokenizer.encode("a", add_special_tokens=False), *suffix]
