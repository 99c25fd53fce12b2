"""A fast encoder, used only where it provably serves and checked against the reference as it runs.

It gives no offsets, so spans are placed by each token's length in bytes. That is exact when the tokens
spell the text unchanged; any text for which they may not goes to the reference.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, compress, count, repeat
from typing import Any

import numpy as np
from tokenizers import Regex
from tokenizers.normalizers import Replace

from nemo_sft.core.arrays import offsets_of
from nemo_sft.tokenization.definition import Definition
from nemo_sft.tokenization.fast_encoders import ENCODERS, FastEncoder
from nemo_sft.tokenization.huggingface import RustTokenizer
from nemo_sft.tokenization.interface import Encoded, MarkedText, Span, Tokenizer, TokenRange, batches, in_bytes

# Below this much text, loading the encoder takes longer than it saves.
_WORTH_LOADING = 1_000_000
_CHECK_EVERY = 512
# Characters checked on either side of a new one.
_AROUND = 40
# Enough to repay each call of NumPy, while the arrays stay in the processor's cache.
_BATCH_CHARACTERS = 1 << 19
_UNMEASURED = -1
_ASCII = bytes(range(128))
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# Removes the characters that the reference's Unicode tables lack.
_ASSIGNED_ONLY = Replace(Regex(r"\p{Cn}"), "")
_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PROBES = (
    "It's 12,345.678  WE'RE\r\n\r\n\tindented   x=f(y);\n\n\n  ",
    " naïve Ünïcode — “quotes”\u00a0and ١٢٣ 中文，日本語 한국어 हिन्दी ไทย 🙂👩‍👧",
)


class FastTokenizer(Tokenizer):
    def __init__(self, reference: RustTokenizer) -> None:
        self._reference = reference
        self.vocabulary = reference.vocabulary
        self.fingerprint = reference.fingerprint
        self.texts_served = 0
        # Set for good once a check fails. Whatever it served before then must be encoded again.
        self.disagreed = False
        self._characters_seen = 0
        self._texts_seen = 0
        self._untried = list(ENCODERS)

    @property
    def reference(self) -> RustTokenizer:
        return self._reference

    def decode(self, ids: Sequence[int]) -> str:
        return self.reference.decode(ids)

    def expect(self, times: float) -> None:
        """Load at once if this many times the text so far would repay it."""
        if self._characters_seen * times >= _WORTH_LOADING:
            self._characters_seen = _WORTH_LOADING

    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded]:
        if self._characters_seen < _WORTH_LOADING:
            self._characters_seen += sum(len(text.text) for text in texts)
        if self.disagreed or self._characters_seen < _WORTH_LOADING or self._engine is None:
            return self.reference.encode(texts)
        quick = list(chain.from_iterable(map(self._engine.encode, batches(texts, _BATCH_CHARACTERS))))
        sampled = range(-self._texts_seen % _CHECK_EVERY, len(texts), _CHECK_EVERY)
        self._texts_seen += len(texts)
        excerpts, doubtful = self._around_new_characters(self._engine, texts, quick)
        rest = sorted({*sampled, *doubtful, *(index for index, encoded in enumerate(quick) if encoded is None)})
        exact = self.reference.encode([*(texts[index] for index in rest), *(text for text, _ in excerpts)])
        if not all(map(_agrees, [*(quick[index] for index in rest), *(encoded for _, encoded in excerpts)], exact)):
            self.disagreed = True
            return self.reference.encode(texts)
        for index, encoded in zip(rest, exact, strict=False):
            quick[index] = encoded
        self.texts_served += len(texts) - len(rest)
        if self._engine.encoder.is_too_large():
            del self._engine
        return quick  # type: ignore[return-value]

    def _around_new_characters(
        self, engine: "_Engine", texts: Sequence[MarkedText], quick: list[Encoded | None]
    ) -> tuple[list[tuple[MarkedText, Encoded]], list[int]]:
        """Regex engines differ in their Unicode tables, so each character is checked where it first comes.

        Gives an excerpt of each such text with its quick encoding; and the texts that must be checked whole.
        Takes out of `quick` each text with a character that the reference does not know, and the encoder may.
        """
        wide = {at: each.text for at, each in enumerate(texts) if not each.text.isascii() and quick[at] is not None}
        beyond_ascii = b"".join(map(str.encode, wide.values())).translate(None, _ASCII).decode()
        if not (wide and engine.is_new.take(_code_points(beyond_ascii)).any()):
            return [], []
        excerpts, doubtful = [], []
        for index, text in wide.items():
            characters = _code_points(text)
            (new,) = engine.is_new.take(characters).nonzero()
            if not len(new):
                continue
            if len(_ASSIGNED_ONLY.normalize_str(characters[new].tobytes().decode("utf-32-le"))) < len(new):
                quick[index] = None
                continue
            engine.is_new[characters] = False
            excerpt = MarkedText(text[max(new[0] - _AROUND, 0) : new[-1] + _AROUND])
            if (encoded := engine.encode([excerpt])[0]) is None:
                doubtful.append(index)
            else:
                excerpts.append((excerpt, encoded))
        return excerpts, doubtful

    @cached_property
    def _engine(self) -> "_Engine | None":
        """With the next encoder that loads and passes the probes."""
        tokens = list(self.vocabulary.added_tokens)[:8]
        probes = [*_PROBES, *(f"{token}{gap}word{gap}{token}" for token in tokens for gap in ("", " ", "\n"))]
        texts = [MarkedText(probe, [(len(probe) // 3, len(probe) - 1)]) for probe in probes]
        while self._untried:
            try:
                engine = _Engine(self.reference, self._untried.pop(0))
            except Exception:  # Not installed, or not a tokenizer that it can load.
                continue
            if all(map(_agrees, engine.encode(texts), self.reference.encode(texts))):
                return engine
        return None


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _agrees(quick: Encoded | None, exact: Encoded) -> bool:
    return quick is None or (list(quick.ranges) == list(exact.ranges) and np.array_equal(quick.ids, exact.ids))


class _Engine:
    def __init__(self, reference: RustTokenizer, encoder: type[FastEncoder]) -> None:
        definition, self._model = Definition(reference.definition), reference.model
        normalizers = definition.normalizers
        self._byte_level = any(step["type"] == "ByteLevel" for step in definition.splitters)
        self._composes = any(step["type"] == "NFC" for step in normalizers)
        self._prepends = _PREPEND_SPACE in normalizers
        if any(step not in (_PREPEND_SPACE, _MARK_SPACES, {"type": "NFC"}) for step in normalizers):
            raise ValueError("the normaliser changes the text")
        model, added = definition.model, definition.added_tokens
        if model["type"] != "BPE" or model.get("dropout") or not (self._byte_level or model.get("byte_fallback")):
            raise ValueError("the tokens do not spell the text")
        self.encoder = encoder(definition, self._model)
        # By code point, whether this encoder has yet to be checked on it.
        self.is_new = np.ones(0x110000, bool)
        self.is_new[: len(_ASCII)] = False
        # Each token is measured when it is first met, since most never are. The last stands for all higher ids.
        self._lengths = np.full(definition.id_count + 1, _UNMEASURED, np.int32)
        for token in added:
            # Whitespace swallowed here could cancel a space added there, and the lengths would add up by chance.
            swallows = (token["lstrip"] or token["rstrip"]) and not self._byte_level
            self._lengths[token["id"]] = 0 if swallows else len(token["content"].encode())
        self._is_added = np.isin(np.arange(len(self._lengths)), [token["id"] for token in added])

    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded | None]:
        """None for each text that needs the reference."""
        strings, spans, literals = map(list, zip(*texts, strict=True))
        ids, offsets = self.encoder.encode(strings)
        token_edges = offsets_of(self._lengths_in_text(ids, offsets))

        sizes = list(map(len, strings))
        for index, text in enumerate(strings):
            if not text.isascii():
                *edges, size = in_bytes(text, [*chain.from_iterable(spans[index]), len(text)])
                spans[index] = list(zip(edges[::2], edges[1::2], strict=True))
                sizes[index] = size if self._spelled_as_is(text) else -1
        unusable = {*np.flatnonzero(np.diff(token_edges[offsets]) != sizes).tolist(), *compress(count(), literals)}
        for index in unusable:
            spans[index] = ()

        found = zip(_runs(ids, offsets.tolist()), _place(spans, token_edges, offsets), strict=True)
        # As `Encoded(...)`, without a call in Python for each.
        encoded: list[Encoded | None] = list(map(tuple.__new__, repeat(Encoded), found))
        for index in unusable:
            encoded[index] = None
        return encoded

    def _lengths_in_text(self, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        lengths = self._lengths.take(ids, mode="clip")
        if lengths.min(initial=0) == _UNMEASURED:
            (unknown,) = (lengths == _UNMEASURED).nonzero()
            new = list(set(ids[unknown].tolist()))
            self._lengths.put(new, list(map(self._length_of, new)), mode="clip")
            lengths[unknown] = self._lengths.take(ids[unknown], mode="clip")
        if self._prepends:  # A space is added at each text's start and after each added token.
            added = self._is_added.take(ids)
            opens = np.append(True, added)
            opens[offsets] = True
            lengths -= opens[:-1] & ~added
        return lengths

    def _length_of(self, id_: int) -> int:
        """An id of no token has no length, so that the tokens will not add up to the text."""
        token = self._model.id_to_token(id_) or ""
        return len(token) if self._byte_level else _sentencepiece_length(token)

    def _spelled_as_is(self, text: str) -> bool:
        return (self._byte_level or "▁" not in text) and (not self._composes or unicodedata.is_normalized("NFC", text))


def _place(spans: list[Sequence[Span]], token_edges: np.ndarray, offsets: np.ndarray) -> Iterator[list[TokenRange]]:
    """Each text's spans, which are in bytes, as its tokens. `offsets` are the texts' edges in tokens."""
    counts = list(map(len, spans))
    text_starts = offsets[:-1].repeat(counts)
    in_texts = np.fromiter(chain.from_iterable(chain.from_iterable(spans)), np.int64, 2 * len(text_starts))
    starts, ends = in_texts.reshape(-1, 2).T + token_edges[text_starts]
    # A space that SentencePiece adds has no length, and belongs to the character after it.
    firsts = token_edges.searchsorted(starts, "left")
    straddles = token_edges[firsts] > starts
    lasts = token_edges.searchsorted(ends, "left")
    columns = (firsts - straddles - text_starts, lasts - text_starts, straddles)
    ranges = list(zip(*(column.tolist() for column in columns), strict=True))
    return _runs(ranges, list(accumulate(counts, initial=0)))


def _runs(values: Any, edges: list[int]) -> Iterator[Any]:
    return map(values.__getitem__, map(slice, edges, edges[1:]))


def _sentencepiece_length(token: str) -> int:
    return 1 if _BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode())
