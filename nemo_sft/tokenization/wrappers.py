"""Seeing through what holds a tokenizer: a processor, or a MegatronTokenizer."""

from typing import Any

from nemo_sft.tokenization.loading import LoadedTokenizer

# Megatron's tokenizers have a property for everything, and raise one of these for what their library lacks.
_LACKING = (AttributeError, NameError, NotImplementedError)


def layers_of(tokenizer: LoadedTokenizer) -> list[Any]:
    """The object, then each one that it wraps, down to the one that encodes text."""
    layers: list[Any] = [tokenizer]
    if hasattr(tokenizer, "text_to_ids"):  # NeMo's wrappers add tokens of their own to those of what they wrap.
        return layers
    while not hasattr(layers[-1], "encode"):
        held = (getattr(layers[-1], name, None) for name in ("tokenizer", "_tokenizer"))
        inner = next((each for each in held if each is not None and not any(each is seen for seen in layers)), None)
        if inner is None:
            break
        layers.append(inner)
    return layers


def declared(tokenizer: LoadedTokenizer, *names: str) -> Any:
    """The first of these attributes that is set, on the outermost layer that has any."""
    for layer in layers_of(tokenizer):
        for name in names:
            try:
                value = getattr(layer, name)
            except _LACKING:
                continue
            if value is not None:
                return value
    return None


def special_id(tokenizer: LoadedTokenizer, role: str) -> int | None:
    """The id of the "bos", "eos", "pad", "sep" or "unk" token, if there is one."""
    found = declared(tokenizer, f"{role}_token_id", f"{role}_id", *(["eod"] if role == "eos" else []))
    # SentencePiece has methods for these, and -1 for a token that it lacks.
    token = found() if callable(found) else found
    return None if token is None or token < 0 else int(token)
