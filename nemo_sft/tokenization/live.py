"""The caller's tokenizer used as it is, for a call that encodes one row: a snapshot would cost far more."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nemo_sft.core.errors import OptionError
from nemo_sft.tokenization.interface import Encoded, MarkedText, TextEncoder
from nemo_sft.tokenization.loading import LoadedTokenizer
from nemo_sft.tokenization.wrappers import declared, layers_of, special_id


class LiveTokenizer(TextEncoder):
    """Needs only some function from text to ids, and so cannot place spans."""

    def __init__(self, tokenizer: LoadedTokenizer, sep_id: int | None = None) -> None:
        self._tokenizer, self._sep_id = tokenizer, sep_id
        self._to_ids = _encoder_of(tokenizer)

    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded]:
        results = (self._to_ids(text.text) for text in texts)
        return [Encoded(np.ravel(getattr(ids, "ids", ids)).astype(np.int32)) for ids in results]

    def special_id(self, role: str) -> int | None:
        return int(self._sep_id) if role == "sep" and self._sep_id is not None else special_id(self._tokenizer, role)

    @property
    def space_sensitive(self) -> bool | None:
        return declared(self._tokenizer, "space_sensitive")


def _encoder_of(tokenizer: Any) -> Callable[[str], Any]:
    """The function from text to ids that adds no special token."""
    # Over these libraries, a MegatronTokenizer has tokens of its own. Over Hugging Face's, it would add BOS.
    if getattr(tokenizer, "library", None) in ("sentencepiece", "tiktoken"):
        return tokenizer.tokenize
    inner = layers_of(tokenizer)[-1]
    if hasattr(inner, "encode") and not isinstance(inner, str):
        return partial(inner.encode, add_special_tokens=False) if _adds_special_tokens(inner.encode) else inner.encode
    if hasattr(inner, "text_to_ids"):
        return inner.text_to_ids
    if callable(inner):
        return partial(_call, inner)
    if hasattr(tokenizer, "tokenize"):
        return tokenizer.tokenize
    raise OptionError(f"Expected a tokenizer, a processor or a MegatronTokenizer, got a {type(tokenizer).__name__}.")


def _call(tokenizer: Any, text: str) -> Any:
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def _adds_special_tokens(encode: Callable[..., Any]) -> bool:
    parameters = inspect.signature(encode).parameters
    return "add_special_tokens" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
