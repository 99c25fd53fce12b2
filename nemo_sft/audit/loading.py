"""Tokenizers and models, by the names that people type."""

import os
from typing import Any

from nemo_sft.core.errors import OptionError, SFTDataError


def load_tokenizer(name: Any, trust_remote_code: bool = False) -> Any:
    """A hub name, a folder, or a tiktoken or Tekken file. A tokenizer is returned as it is."""
    if not isinstance(name, str | os.PathLike):
        return name
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        from nemo_sft.tokenization.tiktoken_tokenizer import TiktokenTokenizer

        try:
            return TiktokenTokenizer(path)
        except SFTDataError as error:
            raise OptionError(f"{error}\nFor a Hugging Face tokenizer, name its folder, not a file.") from error
    return _from_pretrained("tokenizer", "AutoTokenizer", path, trust_remote_code)


def load_model(name: Any, trust_remote_code: bool = False) -> Any:
    """A hub name or a folder. A model is returned as it is."""
    if not isinstance(name, str | os.PathLike):
        return name
    import torch

    model = _from_pretrained("model", "AutoModelForCausalLM", os.path.expanduser(name), trust_remote_code)
    # Whether a model can pack may depend on kernels that run on a GPU only.
    return model.cuda() if torch.cuda.is_available() else model


def _from_pretrained(what: str, loader: str, name: str, trust_remote_code: bool) -> Any:
    if not os.path.exists(name) and (name.startswith(".") or os.path.isabs(name) or name.endswith(".json")):
        raise OptionError(f"Cannot load the {what} {name!r}: there is no such file or folder.")
    import transformers

    try:
        return getattr(transformers, loader).from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # The hub client's and the loaders' errors have no common base.
        raise OptionError(f"Cannot load the {what} {name!r}: {error}") from error
