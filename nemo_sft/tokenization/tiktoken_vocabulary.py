"""Reads NeMo's JSON vocabularies and Mistral's Tekken files."""

import base64
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from nemo_sft.core.errors import SFTDataError, SourceNotFoundError
from nemo_sft.core.options import require_count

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
REQUIRED_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
# Early Tekken files do not list their control tokens.
_EARLY_TEKKEN_TOKENS = (
    *REQUIRED_SPECIAL_TOKENS,
    *("[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    *("[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"),
    *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_ENTRY_KEYS = {"rank", "token_bytes", "token_str"}
_BYTES = 256


class VocabularyError(SFTDataError, AssertionError):
    """A vocabulary file is malformed. Code written for NeMo catches this as an AssertionError."""


class VocabularyFile(NamedTuple):
    path: Path
    entries: list[Any]
    pattern: str = _PATTERN
    vocab_size: int = _VOCAB_SIZE
    num_special_tokens: int = _NUM_SPECIAL_TOKENS
    special_tokens: tuple[str, ...] = REQUIRED_SPECIAL_TOKENS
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
    return read_vocabulary(path).ranks(limit)


def read_vocabulary(path: str | os.PathLike) -> VocabularyFile:
    path = Path(path).expanduser()
    if not path.is_file():
        raise SourceNotFoundError(f"There is no vocabulary file at {path}. Give the path of its JSON file.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _malformed(path, f"it is not JSON ({error})") from None
    if isinstance(content, list):
        return VocabularyFile(path, content)
    if isinstance(content, dict) and isinstance(content.get("vocab"), list):
        return _read_tekken(path, content)._replace(is_tekken=True)
    raise _malformed(path, "it is neither a list nor an object with a 'vocab' list")


def _read_tekken(path: Path, content: dict[str, Any]) -> VocabularyFile:
    config = content.get("config")
    settings = []
    for key, kind in (("pattern", str), ("default_vocab_size", int), ("default_num_special_tokens", int)):
        if not isinstance(config, dict) or not isinstance(config.get(key), kind):
            raise _malformed(path, f"its 'config' needs {key!r} ({kind.__name__})")
        settings.append(config[key])
    pattern, vocab_size, reserved = settings
    listed = content.get("special_tokens")
    if listed is None:
        return VocabularyFile(path, content["vocab"], pattern, vocab_size, reserved, _EARLY_TEKKEN_TOKENS[:reserved])
    try:
        by_rank = {entry["rank"]: entry["token_str"] for entry in listed}
        names = tuple(by_rank[rank] for rank in range(len(listed)))
    except (KeyError, TypeError):
        raise _malformed(path, "its 'special_tokens' need a 'token_str' for each 'rank' from 0") from None
    return VocabularyFile(path, content["vocab"], pattern, vocab_size, reserved, names)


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
