"""From what a user passes as `tokenizer` to what the pipeline encodes with.

A name is loaded. A processor or a MegatronTokenizer is unwrapped. The result is then copied into a snapshot (`adapt`),
or for a single row is used as it is (`LiveTokenizer`).
"""

import copy
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.images.processor import ImageProcessor
from nemo_sft.tokenization.interface import Encoded, FramingVocabulary, MarkedText, TextEncoder, Tokenizer
from nemo_sft.tokenization.tiktoken_tokenizer import TiktokenTokenizer

# Megatron's tokenizers have a property for everything, and raise one of these for what their library lacks.
_LACKING = (AttributeError, NameError, NotImplementedError)
_IMAGE_TOKEN = re.compile("image|img", re.IGNORECASE)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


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
    """Load a tokenizer or processor from its name, folder or file. Any other object is returned as it is.

    A loaded tokenizer splits text as its tokenizer.json does (see `text_rules.py`).
    """
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    if os.path.isfile(path := os.path.expanduser(tokenizer)):
        try:
            return TiktokenTokenizer._as_served(path)
        except SFTDataError as error:
            raise LoadError(f"{error}\nFor a Hugging Face tokenizer, name its folder, not a file.") from error
    with loading("tokenizer", path):
        from transformers import AutoTokenizer

        from nemo_sft.tokenization.text_rules import restore_rules

        # Given None, transformers would ask on the terminal whether to run the code.
        trusted = bool(trust_remote_code)
        settings = {"trust_remote_code": trusted, "revision": revision, "token": token}
        loaded = AutoTokenizer.from_pretrained(path, **settings)
    loaded = _processor_beside(loaded, path, settings) or loaded
    restore_rules(layers_of(loaded)[-1], revision=revision, token=token)
    return loaded


def _processor_beside(tokenizer: Any, name: str, settings: dict[str, Any]) -> Any:
    """The processor of a model that takes images, if it loads. Rows of text need neither it nor what it imports."""
    if not any(_IMAGE_TOKEN.search(token) for token in getattr(tokenizer, "get_added_vocab", tuple)()):
        return None
    with suppress(Exception):  # As in `loading`.
        from transformers.utils import cached_file

        # Many models of text have such tokens, and looking for a file is much quicker than loading a processor.
        access = {"revision": settings["revision"], "token": settings["token"]}
        if any(
            cached_file(name, file, _raise_exceptions_for_missing_entries=False, **access) for file in _PROCESSOR_FILES
        ):
            from transformers import AutoProcessor

            processor = AutoProcessor.from_pretrained(name, **settings)
            return processor if hasattr(processor, "image_processor") and hasattr(processor, "tokenizer") else None
    return None


def images_of(tokenizer: LoadedTokenizer) -> ImageProcessor | None:
    return tokenizer.images if isinstance(tokenizer, Tokenizer) else ImageProcessor.of(tokenizer)


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turn whatever `from_pretrained` raises into a `LoadError`."""
    if not os.path.exists(name) and (name.startswith(".") or os.path.isabs(name) or name.endswith(".json")):
        raise LoadError(f"Cannot load the {what} {name!r}: there is no such file or folder.")
    try:
        yield
    except Exception as error:  # The hub client's and the loaders' errors have no common base.
        raise LoadError(f"Cannot load the {what} {name!r}: {error}") from error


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


def name_of(tokenizer: LoadedTokenizer) -> str:
    """For reports and the cache's listing. A processor has its tokenizer's name."""
    return declared(tokenizer, "name_or_path") or type(tokenizer).__name__


def special_id(tokenizer: LoadedTokenizer, role: str) -> int | None:
    """The id of the "bos", "eos", "pad", "sep" or "unk" token, if there is one."""
    if isinstance(tokenizer, Tokenizer):
        return getattr(tokenizer.vocabulary, f"{role}_id", None)
    found = declared(tokenizer, f"{role}_token_id", f"{role}_id", *(["eod"] if role == "eos" else []))
    # SentencePiece has methods for these, and -1 for a token that it lacks.
    token = found() if callable(found) else found
    return None if token is None or token < 0 else int(token)


def pad_id_of(tokenizer: LoadedTokenizer) -> int:
    """The pad id, else EOS. Id 0 is a pad id like any other."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer.vocabulary.pad_id
    for role in ("pad", "eos"):
        if (token := special_id(tokenizer, role)) is not None:
            return token
    raise OptionError(
        f"Expected a tokenizer with a pad or EOS token, got a {type(tokenizer).__name__} with neither. "
        "Pass the result of AutoTokenizer.from_pretrained, with `pad_token` set if it has no EOS."
    )


def adapt(tokenizer: LoadedTokenizer) -> Tokenizer:
    """Snapshot a tokenizer, or the one that a processor or a MegatronTokenizer holds. A snapshot is returned as it is.

    The tokenizer is left untouched, and later changes to it do not reach the snapshot.
    """
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    inner = layers_of(tokenizer)[-1]
    snapshot = _snapshot(inner, pad_id_of(tokenizer))
    snapshot.name_or_path = name_of(tokenizer)
    snapshot.images = ImageProcessor.of(tokenizer)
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


class LiveTokenizer(TextEncoder):
    """The caller's tokenizer used as it is, for a call that encodes one row, where a snapshot would cost far more.

    It needs only some function from text to ids, and so cannot place spans.
    """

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
