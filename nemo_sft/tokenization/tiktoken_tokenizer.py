"""NeMo's tiktoken tokenizer, the vocabulary files that it reads, and the pipeline's snapshot of it."""

import base64
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.errors import OptionError, RowError, SFTDataError, SourceNotFoundError, import_extra
from nemo_sft.core.options import require_count
from nemo_sft.tokenization.interface import (
    AddedToken,
    Encoded,
    MarkedText,
    Tokenizer,
    Vocabulary,
    any_of,
    in_bytes,
    place_spans,
    touches,
)

# NeMo's files hold ranks only; these are the settings that go with them.
_PATTERN = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_VOCAB_SIZE = 131_072
_NUM_SPECIAL_TOKENS = 1000
_REQUIRED_TOKENS = ("<unk>", "<s>", "</s>")
# Early Tekken files do not list their control tokens.
_EARLY_TEKKEN_TOKENS = (
    *_REQUIRED_TOKENS,
    *("[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    *("[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"),
    *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_ENTRY_KEYS = {"rank", "token_bytes", "token_str"}
_BYTES = 256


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

    unk_token, bos_token, eos_token = _REQUIRED_TOKENS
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
        file = _read_vocabulary(vocab_file)
        reserved = file.num_special_tokens if num_special_tokens is None else num_special_tokens
        self.num_special_tokens = require_count("num_special_tokens", reserved, len(_REQUIRED_TOKENS))
        size = require_count("vocab_size", file.vocab_size if vocab_size is None else vocab_size, reserved + 256)
        names = _name_all(file.special_tokens if special_tokens is None else special_tokens, reserved)
        self._codec = _Codec(list(file.ranks(size - reserved)), pattern or file.pattern, names)
        self.chat_template = chat_template
        self.add_bos = add_bos
        self._is_tekken = file.is_tekken

    @classmethod
    def _as_served(cls, vocab_file: str | os.PathLike) -> "TiktokenTokenizer":
        """The tokenizer as its file's model is served: Mistral's meet every text after BOS."""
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
    if tuple(given[: len(_REQUIRED_TOKENS)]) != _REQUIRED_TOKENS:
        raise OptionError(f"special_tokens must begin with {', '.join(_REQUIRED_TOKENS)}, not {given!r:.80}.")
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
    """The pipeline's view. Unlike the public `encode`, it reads special tokens' names, which chat templates write."""

    def __init__(self, codec: _Codec, vocabulary: Vocabulary) -> None:
        self._codec, self.vocabulary, self.fingerprint = codec, vocabulary, codec.fingerprint
        self._special = any_of(codec.names)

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
        spans, size = in_bytes(text, marked.spans)
        if offsets[-1] != size:
            raise RowError("Tokenising loses part of this text. Use a pattern that matches every character.")
        return place_spans(ids, offsets[:-1], offsets[1:], spans)

    def _control_tokens(self, marked: MarkedText) -> Iterator[re.Match[str]]:
        for match in self._special.finditer(marked.text):
            if not touches(marked.literal, *match.span()):
                yield match


class VocabularyError(SFTDataError, AssertionError):
    """A vocabulary file is malformed. Code written for NeMo catches this as an AssertionError."""


class _VocabularyFile(NamedTuple):
    path: Path
    entries: list[Any]
    pattern: str = _PATTERN
    vocab_size: int = _VOCAB_SIZE
    num_special_tokens: int = _NUM_SPECIAL_TOKENS
    special_tokens: tuple[str, ...] = _REQUIRED_TOKENS
    is_tekken: bool = False

    def ranks(self, limit: int | None) -> dict[bytes, int]:
        """The first `limit` tokens, checked. Later entries are not looked at."""
        ranks: dict[bytes, int] = {}
        for rank, entry in enumerate(self.entries[:limit]):
            try:
                token = _token_of(entry, rank)
                if ranks.setdefault(token, rank) != rank:
                    raise ValueError(f"repeats the token {token!r:.60} of entry {ranks[token]}")
            except ValueError as fault:
                raise _malformed(self.path, f"entry {rank} {fault}") from None
        if len(ranks) < min(_BYTES, limit or _BYTES):
            raise _malformed(self.path, f"it has {len(ranks)} entries, fewer than the {_BYTES} single bytes")
        return ranks


def reload_mergeable_ranks(path: str | os.PathLike, max_vocab: int | None = None) -> dict[bytes, int]:
    """Each token's bytes and its rank, as `tiktoken.Encoding` takes them, from the first `max_vocab` entries.

    >>> reload_mergeable_ranks("vocab.json")[b"A"]
    65
    """
    limit = None if max_vocab is None else require_count("max_vocab", max_vocab)
    return _read_vocabulary(path).ranks(limit)


def _read_vocabulary(path: str | os.PathLike) -> _VocabularyFile:
    path = Path(path).expanduser()
    if not path.is_file():
        raise SourceNotFoundError(f"There is no vocabulary file at {path}. Give the path of its JSON file.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _malformed(path, f"it is not JSON ({error})") from None
    if isinstance(content, list):
        return _VocabularyFile(path, content)
    if isinstance(content, dict) and isinstance(content.get("vocab"), list):
        return _read_tekken(path, content)._replace(is_tekken=True)
    raise _malformed(path, "it is neither a list nor an object with a 'vocab' list")


def _read_tekken(path: Path, content: dict[str, Any]) -> _VocabularyFile:
    config = content.get("config")
    settings = []
    for key, kind in (("pattern", str), ("default_vocab_size", int), ("default_num_special_tokens", int)):
        if not isinstance(config, dict) or not isinstance(config.get(key), kind):
            raise _malformed(path, f"its 'config' needs {key!r} ({kind.__name__})")
        settings.append(config[key])
    pattern, vocab_size, reserved = settings
    listed = content.get("special_tokens")
    if listed is None:
        return _VocabularyFile(path, content["vocab"], pattern, vocab_size, reserved, _EARLY_TEKKEN_TOKENS[:reserved])
    try:
        by_rank = {entry["rank"]: entry["token_str"] for entry in listed}
        names = tuple(by_rank[rank] for rank in range(len(listed)))
    except (KeyError, TypeError):
        raise _malformed(path, "its 'special_tokens' need a 'token_str' for each 'rank' from 0") from None
    return _VocabularyFile(path, content["vocab"], pattern, vocab_size, reserved, names)


def _token_of(entry: Any, rank: int) -> bytes:
    if not isinstance(entry, dict) or entry.keys() != _ENTRY_KEYS:
        raise ValueError(f"must have exactly the keys rank, token_bytes and token_str, but is {entry!r:.100}")
    if entry["rank"] != rank:
        raise ValueError(f"has rank {entry['rank']!r:.30}, but ranks must count up from 0")
    try:
        token = base64.b64decode(entry["token_bytes"], validate=True)
    except (ValueError, TypeError):
        raise ValueError(f"has token_bytes {entry['token_bytes']!r:.60}, which is not base64") from None
    if rank < _BYTES and token != bytes([rank]):
        raise ValueError(f"is {token!r:.60}, but the first {_BYTES} tokens must be the single bytes in order")
    if not token:
        raise ValueError("is an empty token")
    return token


def _malformed(path: Path, fault: str) -> VocabularyError:
    return VocabularyError(
        f"{path} is not a tiktoken vocabulary: {fault}. "
        "Give NeMo's JSON list of {rank, token_bytes, token_str} objects, or Mistral's tekken.json."
    )
