"""The `fastokens` encoder, used only where it provably serves and checked against the reference as it runs.

It gives no offsets, so spans are placed by each token's length in bytes. That is exact when the tokens
spell the text unchanged; any text for which they may not goes to the reference.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import orjson

from nemo_sft.core.arrays import offsets_of
from nemo_sft.tokenization.huggingface import RustTokenizer
from nemo_sft.tokenization.interface import Encoded, MarkedText, Span, Tokenizer, batches, in_bytes

# Below this much text, loading the encoder takes longer than it saves.
_WORTH_LOADING = 1_000_000
_CHECK_EVERY = 512
# Characters checked on either side of a new one.
_AROUND = 40
# The arrays for this much text stay in the processor's cache.
_BATCH_CHARACTERS = 1 << 17
_ASCII = bytes(range(128))
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PROBES = (
    "It's 12,345.678  WE'RE\r\n\r\n\tindented   x=f(y);\n\n\n  ",
    " naïve Ünïcode — “quotes”\u00a0and ١٢٣ 中文，日本語 한국어 हिन्दी ไทย 🙂👩‍👧",
)


class FastTokenizer(Tokenizer):
    def __init__(self, reference: RustTokenizer) -> None:
        self.reference = reference
        self.vocabulary = reference.vocabulary
        self.fingerprint = reference.fingerprint
        self.texts_served = 0
        # Set for good once a check fails. Whatever it served before then must be encoded again.
        self.disagreed = False
        self._characters_seen = 0
        self._texts_seen = 0
        self._is_new = np.ones(0x110000, bool)
        self._is_new[: len(_ASCII)] = False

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
        return quick  # type: ignore[return-value]

    def _around_new_characters(
        self, engine: "_Engine", texts: Sequence[MarkedText], quick: Sequence[Encoded | None]
    ) -> tuple[list[tuple[MarkedText, Encoded]], list[int]]:
        """Regex engines differ in their Unicode tables, so each character is checked where it first comes.

        Gives an excerpt of each such text with its quick encoding; and the texts that must be checked whole.
        """
        wide = {at: each.text for at, each in enumerate(texts) if not each.text.isascii() and quick[at] is not None}
        beyond_ascii = b"".join(map(str.encode, wide.values())).translate(None, _ASCII).decode()
        if not (wide and self._is_new.take(_code_points(beyond_ascii)).any()):
            return [], []
        excerpts, doubtful = [], []
        for index, text in wide.items():
            characters = _code_points(text)
            (new,) = self._is_new.take(characters).nonzero()
            if not len(new):
                continue
            self._is_new[characters] = False
            excerpt = MarkedText(text[max(new[0] - _AROUND, 0) : new[-1] + _AROUND])
            if (encoded := engine.encode([excerpt])[0]) is None:
                doubtful.append(index)
            else:
                excerpts.append((excerpt, encoded))
        return excerpts, doubtful

    @cached_property
    def _engine(self) -> "_Engine | None":
        try:
            engine = _Engine(self.reference.definition)
        except Exception:  # Not installed, or not a tokenizer that it can load.
            return None
        tokens = list(self.vocabulary.added_tokens)[:8]
        probes = [*_PROBES, *(f"{token}{gap}word{gap}{token}" for token in tokens for gap in ("", " ", "\n"))]
        texts = [MarkedText(probe, [(len(probe) // 3, len(probe) - 1)]) for probe in probes]
        return engine if all(map(_agrees, engine.encode(texts), self.reference.encode(texts))) else None


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _agrees(quick: Encoded | None, exact: Encoded) -> bool:
    return quick is None or (list(quick.ranges) == list(exact.ranges) and np.array_equal(quick.ids, exact.ids))


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if component is None:
        return []
    inner = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in inner for step in _steps(part)] if component["type"] == "Sequence" else [component]


class _Engine:
    def __init__(self, definition: str) -> None:
        import fastokens

        parsed = orjson.loads(definition)
        normalizers, splitters = _steps(parsed["normalizer"]), _steps(parsed["pre_tokenizer"])
        self._byte_level = any(step["type"] == "ByteLevel" for step in splitters)
        self._composes = any(step["type"] == "NFC" for step in normalizers)
        self._prepends = _PREPEND_SPACE in normalizers
        if any(step not in (_PREPEND_SPACE, _MARK_SPACES, {"type": "NFC"}) for step in normalizers):
            raise ValueError("the normaliser changes the text")
        model, added = parsed["model"], parsed["added_tokens"]
        if model["type"] != "BPE" or model.get("dropout") or not (self._byte_level or model.get("byte_fallback")):
            raise ValueError("the tokens do not spell the text")
        ids = np.fromiter(model["vocab"].values(), np.int64)
        self._lengths = np.zeros(max([ids.max(), *(token["id"] for token in added)]) + 1, np.int32)
        measure = len if self._byte_level else _sentencepiece_length
        self._lengths[ids] = np.fromiter(map(measure, model["vocab"]), np.int32)
        for token in added:
            # Whitespace swallowed here could cancel a space added there, and the lengths would add up by chance.
            swallows = (token["lstrip"] or token["rstrip"]) and not self._byte_level
            self._lengths[token["id"]] = 0 if swallows else len(token["content"].encode())
        self._is_added = np.isin(np.arange(len(self._lengths)), [token["id"] for token in added])
        # The older spelling of merges loads a quarter quicker, and neither kind of vocabulary holds a space.
        model["merges"] = list(map(" ".join, model["merges"]))
        self._encoder = fastokens.Tokenizer.from_json_str(orjson.dumps(parsed).decode())
        self._encoder.no_truncation()

    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded | None]:
        """None for each text that needs the reference."""
        # One by one, since a batch wakes a thread on every core, and the other cores have processes of their own.
        pieces = [self._ids_of(text.text) for text in texts]
        edges_of_ids = list(accumulate((len(piece) // 4 for piece in pieces), initial=0))
        ids, offsets = np.frombuffer(b"".join(pieces), np.int32), np.array(edges_of_ids)
        token_edges = offsets_of(self._lengths_in_text(ids, offsets))
        text_edges = token_edges[offsets].tolist()

        usable: list[bool] = []
        byte_spans: list[Span] = []
        span_counts: list[int] = []
        for index, (text, spans, literal) in enumerate(texts):
            size = len(text)
            if not text.isascii():
                *edges, size = in_bytes(text, [*chain.from_iterable(spans), size])
                spans = list(zip(edges[::2], edges[1::2], strict=True))
                size = size if self._spelled_as_is(text) else -1
            usable.append(not literal and size == text_edges[index + 1] - text_edges[index])
            span_counts.append(len(spans) if usable[-1] else 0)
            if usable[-1]:
                byte_spans += spans

        text_starts = offsets[:-1].repeat(span_counts)
        in_texts = np.fromiter(chain.from_iterable(byte_spans), np.int64, 2 * len(byte_spans))
        starts, ends = in_texts.reshape(-1, 2).T + token_edges[text_starts]
        # A space that SentencePiece adds has no length, and belongs to the character after it.
        firsts = token_edges.searchsorted(starts, "left")
        straddles = token_edges[firsts] > starts
        lasts = token_edges.searchsorted(ends, "left")
        columns = (firsts - straddles - text_starts, lasts - text_starts, straddles)
        ranges = list(zip(*(column.tolist() for column in columns), strict=True))
        bounds, owned = pairwise(edges_of_ids), pairwise(accumulate(span_counts, initial=0))
        return [
            Encoded(ids[start:end], ranges[first:last]) if ok else None
            for ok, (start, end), (first, last) in zip(usable, bounds, owned, strict=True)
        ]

    def _ids_of(self, text: str) -> bytes:
        try:
            return self._encoder.encode_batch_flat([text])[0]
        except ValueError:  # Such as a byte missing from the vocabulary. No tokens will not add up to the text.
            return b""

    def _lengths_in_text(self, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        lengths = self._lengths.take(ids)
        if self._prepends:  # A space is added at each text's start and after each added token.
            added = self._is_added.take(ids)
            opens = np.append(True, added)
            opens[offsets] = True
            lengths -= opens[:-1] & ~added
        return lengths

    def _spelled_as_is(self, text: str) -> bool:
        return (self._byte_level or "▁" not in text) and (not self._composes or unicodedata.is_normalized("NFC", text))


def _sentencepiece_length(token: str) -> int:
    return 1 if _BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode())
