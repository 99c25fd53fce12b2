"""NeMo's tiktoken tokenizer, and the pipeline's view of it."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import xxhash

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.errors import OptionError, RowError, SFTDataError, import_extra
from nemo_sft.core.options import require_count
from nemo_sft.tokenization.interface import (
    AddedToken,
    Encoded,
    MarkedText,
    Tokenizer,
    Vocabulary,
    in_bytes,
    place_spans,
    touches,
)
from nemo_sft.tokenization.tiktoken_vocabulary import REQUIRED_SPECIAL_TOKENS, read_vocabulary


class UnknownTokenError(SFTDataError, KeyError):
    """An id lies past the vocabulary. Code written for NeMo catches this as a KeyError."""

    __str__ = SFTDataError.__str__


class TiktokenTokenizer:
    """A tokenizer for NeMo's JSON vocabularies and Mistral's Tekken files. Special tokens take the first ids.

    `pattern`, `vocab_size` (an upper bound), `num_special_tokens` and `special_tokens` (names, in id order) default
    to the file's own, else to NeMo's. `add_bos` opens each plain, non-chat training row with BOS.

    >>> tokenizer = TiktokenTokenizer("vocab.json")
    >>> tokenizer.decode([tokenizer.bos_token_id, *tokenizer.encode("Hello")])
    'Hello'
    """

    unk_token, bos_token, eos_token = REQUIRED_SPECIAL_TOKENS
    bos_token_id = 1
    eos_token_id = 2
    pad_id = 2

    def __init__(
        self,
        vocab_file: str | os.PathLike,
        *,
        pattern: str | None = None,
        vocab_size: int | None = None,
        num_special_tokens: int | None = None,
        special_tokens: Sequence[str] | None = None,
        chat_template: str | None = None,
        add_bos: bool = False,
    ) -> None:
        file = read_vocabulary(vocab_file)
        reserved = file.num_special_tokens if num_special_tokens is None else num_special_tokens
        self.num_special_tokens = require_count("num_special_tokens", reserved, len(REQUIRED_SPECIAL_TOKENS))
        size = require_count("vocab_size", file.vocab_size if vocab_size is None else vocab_size, reserved + 256)
        names = _name_all(file.special_tokens if special_tokens is None else special_tokens, reserved)
        self._codec = _Codec(list(file.ranks(size - reserved)), pattern or file.pattern, names)
        self.chat_template = chat_template
        self.add_bos = add_bos
        self._is_tekken = file.is_tekken

    @classmethod
    def _as_served(cls, vocab_file: str | os.PathLike) -> "TiktokenTokenizer":
        """With what the file says of its model: Mistral's meet every text after BOS."""
        tokenizer = cls(vocab_file)
        tokenizer.add_bos = tokenizer._is_tekken
        return tokenizer

    @property
    def vocab_size(self) -> int:
        return len(self._codec.sizes)

    def __len__(self) -> int:
        return self.vocab_size

    def encode(self, text: str) -> list[int]:
        """Ids with no BOS or EOS. The name of a special token is text like any other."""
        return self._codec.encode_text(text).tolist()

    def decode(self, ids: Any) -> str:
        """The text of one row of ids, leaving out special ids and ignored labels."""
        return self._codec.decode([each for each in _listed(ids) if each >= self.num_special_tokens])

    def batch_decode(self, ids: Any) -> str | list[str]:
        """One string for a single row, flat or nested; a list of strings for several rows."""
        rows = [_listed(row) for row in _listed(ids)]
        if not rows or not isinstance(rows[0], Sequence):
            return self.decode(rows)
        texts = [self.decode(row) for row in rows]
        return texts[0] if len(texts) == 1 else texts

    def _snapshot(self) -> Tokenizer:
        names = {"unk_token": self.unk_token, "bos_token": self.bos_token, "eos_token": self.eos_token}
        vocabulary = Vocabulary(
            size=self.vocab_size,
            bos_id=self.bos_token_id,
            eos_id=self.eos_token_id,
            pad_id=self.pad_id,
            added_tokens={name: AddedToken(index, True) for index, name in enumerate(self._codec.names)},
            prefix_ids=(self.bos_token_id,) if self.add_bos else (),
            names_are_text=True,
            chat_template=self.chat_template,
            template_variables=names,
        )
        return _Snapshot(self._codec, vocabulary)


def _listed(ids: Any) -> Any:
    return ids.tolist() if hasattr(ids, "tolist") else ids


def _name_all(given: Sequence[str], count: int) -> list[str]:
    """A name for each reserved id."""
    names = [*given, *(f"<SPECIAL_{index}>" for index in range(len(given), count))]
    if tuple(given[: len(REQUIRED_SPECIAL_TOKENS)]) != REQUIRED_SPECIAL_TOKENS:
        raise OptionError(f"special_tokens must begin with {', '.join(REQUIRED_SPECIAL_TOKENS)}, not {given!r:.80}.")
    if len(names) > count:
        raise OptionError(f"There are {len(names)} special_tokens, but num_special_tokens is {count}.")
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < count:
        raise OptionError("special_tokens must be distinct, non-empty strings.")
    return names


class _Codec:
    """Text to ids and back. Never changed once built, so snapshots share it."""

    def __init__(self, tokens: list[bytes], pattern: str, names: list[str]) -> None:
        self.names, self._pattern = names, pattern
        pieces = [*(name.encode() for name in names), *tokens]
        # One buffer pickles far faster than 131,072 objects.
        self._bytes = b"".join(pieces)
        self.sizes = np.fromiter(map(len, pieces), np.int32)
        self._offsets = offsets_of(self.sizes)
        self.fingerprint = xxhash.xxh3_128_hexdigest(
            json.dumps(["tiktoken", pattern, len(names), len(pieces)]).encode() + self.sizes.tobytes() + self._bytes
        )
        try:
            self._encoding  # noqa: B018
        except ValueError as error:
            raise OptionError(f"tiktoken cannot use the pattern {pattern!r}: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        """Loader workers need the pad id only, so a copy builds its encoder on first use."""
        return {name: value for name, value in vars(self).items() if name != "_encoding"}

    @cached_property
    def _encoding(self) -> Any:
        bounds = pairwise(self._offsets[len(self.names) :].tolist())
        ranks = {self._bytes[start:end]: rank for rank, (start, end) in enumerate(bounds)}
        tiktoken = import_extra("tiktoken", "tiktoken")
        return tiktoken.Encoding(self.fingerprint, pat_str=self._pattern, mergeable_ranks=ranks, special_tokens={})

    def encode_text(self, text: str) -> np.ndarray:
        try:
            try:
                ranks = self._encoding.encode_to_numpy(text, disallowed_special=())
            except UnicodeEncodeError:  # Only this slower call mends lone surrogates.
                ranks = np.array(self._encoding.encode(text, disallowed_special=()))
        except ValueError as error:
            raise RowError(f"tiktoken cannot split this text ({error}). Shorten its runs of white space.") from None
        return ranks.astype(np.int32) + len(self.names)

    def decode(self, ids: Sequence[int]) -> str:
        for each in ids:
            if not 0 <= each < len(self.sizes):
                raise UnknownTokenError(f"Id {each} is not in this vocabulary of {len(self.sizes)} tokens.")
        # Joined before decoding, as a character may span several tokens.
        pieces = (self._bytes[self._offsets[each] : self._offsets[each + 1]] for each in ids)
        return b"".join(pieces).decode(errors="replace")


class _Snapshot(Tokenizer):
    """Unlike the public `encode`, gives special tokens their ids: a chat template writes them by name."""

    def __init__(self, codec: _Codec, vocabulary: Vocabulary) -> None:
        self._codec, self.vocabulary, self.fingerprint = codec, vocabulary, codec.fingerprint
        self._special = re.compile("|".join(map(re.escape, sorted(codec.names, key=len, reverse=True))))

    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded]:
        return [self._encode(marked) for marked in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(ids)

    def _encode(self, marked: MarkedText) -> Encoded:
        text, pieces, done = marked.text, [], 0
        for match in self._control_tokens(marked):
            pieces.append(self._codec.encode_text(text[done : match.start()]))
            pieces.append(np.array([self.vocabulary.added_tokens[match[0]].id], np.int32))
            done = match.end()
        ids = np.concatenate([*pieces, self._codec.encode_text(text[done:])])
        offsets = offsets_of(self._codec.sizes[ids])
        *edges, size = in_bytes(text, [*chain.from_iterable(marked.spans), len(text)])
        if offsets[-1] != size:
            raise RowError("Tokenising loses part of this text. Use a pattern that matches every character.")
        return place_spans(ids, offsets[:-1], offsets[1:], list(zip(edges[::2], edges[1::2], strict=True)))

    def _control_tokens(self, marked: MarkedText) -> Iterator[re.Match[str]]:
        for match in self._special.finditer(marked.text):
            if not touches(marked.literal, *match.span()):
                yield match
