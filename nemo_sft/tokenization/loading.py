"""What users may pass as a tokenizer, and the one way to load one from its name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.tokenization.tiktoken_tokenizer import TiktokenTokenizer


class _Encodes(Protocol):
    """A Hugging Face tokenizer, or a `TiktokenTokenizer`."""

    def encode(self, *args: Any, **kwargs: Any) -> Any: ...


class _HoldsOne(Protocol):
    """A processor."""

    @property
    def tokenizer(self) -> _Encodes: ...


class _Tokenizes(Protocol):
    """A MegatronTokenizer."""

    def tokenize(self, *args: Any, **kwargs: Any) -> Any: ...


LoadedTokenizer = _Encodes | _HoldsOne | _Tokenizes
# A loaded tokenizer, a hub name, a folder, or a tiktoken or Tekken file.
TokenizerLike = LoadedTokenizer | str | os.PathLike


class LoadError(OptionError, OSError):
    """A name gives no tokenizer or model. Code written for transformers catches this as an OSError."""


def load_tokenizer(
    tokenizer: TokenizerLike,
    *,
    trust_remote_code: bool | None = False,
    revision: str | None = None,
    token: str | bool | None = None,
) -> LoadedTokenizer:
    """What is not a name is returned as it is."""
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    if os.path.isfile(path := os.path.expanduser(tokenizer)):
        try:
            return TiktokenTokenizer._as_served(path)
        except SFTDataError as error:
            raise LoadError(f"{error}\nFor a Hugging Face tokenizer, name its folder, not a file.") from error
    with loading("tokenizer", path):
        from transformers import AutoTokenizer

        # Given None, transformers would ask on the terminal whether to run the code.
        trusted = bool(trust_remote_code)
        return AutoTokenizer.from_pretrained(path, trust_remote_code=trusted, revision=revision, token=token)


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turn whatever `from_pretrained` raises into a `LoadError`."""
    if not os.path.exists(name) and (name.startswith(".") or os.path.isabs(name) or name.endswith(".json")):
        raise LoadError(f"Cannot load the {what} {name!r}: there is no such file or folder.")
    try:
        yield
    except Exception as error:  # The hub client's and the loaders' errors have no common base.
        raise LoadError(f"Cannot load the {what} {name!r}: {error}") from error
