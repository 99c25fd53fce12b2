"""The libraries that turn text into ids quickly, and which tokenizers each may be given."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import orjson
import psutil
from tokenizers.models import Model
from tokenizers.pre_tokenizers import ByteLevel

from nemo_sft.tokenization.definition import Definition

# Bytes by which the process may grow while it uses an encoder that never forgets a word.
_MOST_GROWTH = 200 << 20


class FastEncoder(ABC):
    """Works on the calling thread alone, since the other cores have processes of their own."""

    @abstractmethod
    def __init__(self, definition: Definition, model: Model) -> None:
        """Raises if the library is not installed, or cannot serve this tokenizer."""

    @abstractmethod
    def ids_of(self, text: str) -> np.ndarray:
        """As uint32, for text in normal form. A byte that has no token raises ValueError, or gets an id of no token."""

    def is_too_large(self) -> bool:
        """Whether it should give way to the next encoder, to free its memory."""
        return False


class Gigatoken(FastEncoder):
    """The quicker to load and to run, for byte-level BPE with one of the common patterns for splitting words."""

    def __init__(self, definition: Definition, model: Model) -> None:
        import gigatoken

        if not _gigatoken_reads_all_of(definition):
            raise ValueError("it would ignore a setting")
        # It refuses a vocabulary that lacks a byte.
        lacking = [byte for byte in sorted(ByteLevel.alphabet()) if model.token_to_id(byte) is None]
        # Its Unicode tables are newer than the reference's, so it would normalise some text that the reference leaves.
        self._encoder = gigatoken.Tokenizer.from_json(definition.changed(lacking, normalizer=None)).backend
        self._least_memory = _private_memory()

    def ids_of(self, text: str) -> np.ndarray:
        return self._encoder.encode(text)

    def is_too_large(self) -> bool:
        """It remembers every distinct word, and can neither say how much that takes nor forget."""
        memory = _private_memory()
        self._least_memory = min(self._least_memory, memory)
        return memory - self._least_memory > _MOST_GROWTH


def _private_memory() -> int:
    use = psutil.Process().memory_info()
    return use.rss - getattr(use, "shared", 0)


def _gigatoken_reads_all_of(definition: Definition) -> bool:
    """It refuses a pattern that it does not know, but may pass over these settings in silence."""
    *splits, last = definition.splitters
    model, added = definition.model, definition.added_tokens
    return (
        last["type"] == "ByteLevel"
        and last["use_regex"] != bool(splits)
        and not last["add_prefix_space"]
        and all(step["type"] == "Split" and "Regex" in step["pattern"] for step in splits)
        and all(step["behavior"] == "Isolated" and not step["invert"] for step in splits)
        and all(step["type"] == "NFC" for step in definition.normalizers)
        and not (model["byte_fallback"] or model["continuing_subword_prefix"] or model["end_of_word_suffix"])
        and not any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in added)
        and not _order_of_search_matters(added)
    )


def _order_of_search_matters(added: list[dict[str, Any]]) -> bool:
    """The reference finds all added tokens that are not `normalized` first, so an overlap is settled otherwise."""
    first = {token["content"] for token in added if not token["normalized"]}
    openings = {text[:size] for text in first for size in range(1, len(text))}
    return any(
        text[start:] in openings or text.startswith(tuple(first), start)
        for text in (token["content"] for token in added if token["normalized"])
        for start in range(len(text))
    )


class Fastokens(FastEncoder):
    """For any other BPE, including SentencePiece's."""

    def __init__(self, definition: Definition, model: Model) -> None:
        import fastokens

        parsed = orjson.loads(definition.text)
        # The older spelling of merges loads a quarter quicker, and neither kind of vocabulary holds a space.
        parsed["model"]["merges"] = list(map(" ".join, parsed["model"]["merges"]))
        self._encoder = fastokens.Tokenizer.from_json_str(orjson.dumps(parsed).decode())
        self._encoder.no_truncation()

    def ids_of(self, text: str) -> np.ndarray:
        # A longer batch would wake a thread on every core.
        return np.frombuffer(self._encoder.encode_batch_flat([text])[0], np.uint32)


# In order of preference.
ENCODERS: tuple[type[FastEncoder], ...] = (Gigatoken, Fastokens)
