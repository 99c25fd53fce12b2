"""The libraries that turn text into ids quickly, and which tokenizers each may be given."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import orjson
import psutil
from tokenizers.models import Model
from tokenizers.pre_tokenizers import ByteLevel

from nemo_sft.core.arrays import offsets_of
from nemo_sft.tokenization.definition import Definition

# Bytes by which the process may grow while it uses an encoder that never forgets a word.
_MOST_GROWTH = 128 << 20
# Bytes of text.
_WEIGH_EVERY = 4 << 20
# An added token of our own, made of two code points that Unicode keeps for a program's internal use.
_END_OF_TEXT = "\uffff\ufffe"


class FastEncoder(ABC):
    """Works on the calling thread alone, since the other cores have processes of their own."""

    @abstractmethod
    def __init__(self, definition: Definition, model: Model) -> None:
        """Raises if the library is not installed, or cannot serve this tokenizer."""

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of texts in normal form, end to end, and the edges between them.

        A text that it cannot encode gets ids that do not spell it: too few, or some of no token.
        """

    def is_too_large(self) -> bool:
        """Whether it should give way to the next encoder, to free its memory."""
        return False


class Gigatoken(FastEncoder):
    """The quicker to load and to run, for byte-level BPE with one of the common patterns for splitting words."""

    def __init__(self, definition: Definition, model: Model) -> None:
        import gigatoken

        if not _gigatoken_reads_all_of(definition):
            raise ValueError("it would ignore a setting")
        if any(_END_OF_TEXT[0] in token["content"] for token in definition.added_tokens):
            raise ValueError("a token could hide the end of a text")
        # It refuses a vocabulary that lacks a byte.
        lacking = [byte for byte in sorted(ByteLevel.alphabet()) if model.token_to_id(byte) is None]
        self._end_id = definition.id_count + len(lacking)
        added = [*definition.added_tokens, {"id": self._end_id, "content": _END_OF_TEXT}]
        # Its Unicode tables are newer than the reference's, so it would normalise some text that the reference leaves.
        changed = definition.changed(lacking, added_tokens=added, normalizer=None)
        self._encoder = gigatoken.Tokenizer.from_json(changed).backend
        self._least_memory, self._unweighed_bytes = _private_memory(), 0

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        # One call for all. A lone surrogate is left out.
        joined = _END_OF_TEXT.encode().join([*map(str.encode, texts, repeat("utf-8"), repeat("ignore")), b""])
        self._unweighed_bytes += len(joined)
        ids = self._encoder.encode(joined).view(np.int32)
        ends = np.flatnonzero(is_end := ids == self._end_id)
        if len(ends) != len(texts):  # One of them holds the token itself.
            return ids[:0], np.zeros(len(texts) + 1, np.int64)
        return ids[~is_end], np.append(0, ends - np.arange(len(ends)))

    def is_too_large(self) -> bool:
        """It remembers every distinct word, and can neither say how much that takes nor forget."""
        if self._unweighed_bytes < _WEIGH_EVERY:
            return False
        memory, self._unweighed_bytes = _private_memory(), 0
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

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        # One by one, since a batch wakes a thread on every core.
        pieces = list(map(self._ids_of, texts))
        return np.frombuffer(b"".join(pieces), np.int32), offsets_of(list(map(len, pieces))) // 4

    def _ids_of(self, text: str) -> bytes:
        try:
            return self._encoder.encode_batch_flat([text])[0]
        except ValueError:  # Such as a byte missing from the vocabulary.
            return b""


# In order of preference.
ENCODERS: tuple[type[FastEncoder], ...] = (Gigatoken, Fastokens)
