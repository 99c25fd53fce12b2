"""Faster encoding with an optional library, checked against the reference (`tokenizers`) as it runs.

Those libraries give no offsets, so spans are placed by each token's length in bytes. That is exact when the tokens
spell the text unchanged. Any text for which they may not goes to the reference.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, compress, count, filterfalse, repeat
from typing import Any

import numpy as np
import orjson
import psutil
from tokenizers import Regex
from tokenizers.models import Model
from tokenizers.normalizers import Replace
from tokenizers.pre_tokenizers import ByteLevel

from nemo_sft.core.arrays import offsets_of
from nemo_sft.tokenization.huggingface import RustTokenizer
from nemo_sft.tokenization.interface import Encoded, MarkedText, Span, Tokenizer, TokenRange, batches, in_bytes

_VOCABULARY, _MERGES = ',"vocab":{', '},"merges":['
# Bytes by which an encoder that never forgets a word may grow.
_MOST_GROWTH = 128 << 20
# Bytes of text. Weighing the process costs more than a small call, so those are weighed several at a time.
_WEIGH_EVERY = 64 << 10
# An added token of our own, made of two code points that Unicode keeps for a program's internal use.
_END_OF_TEXT = "\uffff\ufffe"
# Another, which ends a word where a rule for digits would.
_END_OF_WORD = "\uffff\ufdd0"
_DIGITS = {"type": "Digits", "individual_digits": True}
_DIGIT_AFTER_SPACES = re.compile(r"([0-9])(?<=\s\s[0-9])")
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


class Definition:
    """A serialised BPE tokenizer, read without parsing its vocabulary and merges, which are nearly all of the text."""

    def __init__(self, text: str) -> None:
        """`text` is as `tokenizers` writes it: the vocabulary, in order of id, and the merges come last.

        Neither separator can occur inside a string, where quotes are escaped.
        """
        self.text = text
        self._vocabulary_start, self._vocabulary_end = text.index(_VOCABULARY), text.rindex(_MERGES)
        self._settings = settings = orjson.loads(text[: self._vocabulary_start] + "}}")
        self.model: dict[str, Any] = settings["model"]
        self.added_tokens: list[dict[str, Any]] = settings["added_tokens"]
        self.normalizers = _steps(settings["normalizer"])
        self.splitters = _steps(settings["pre_tokenizer"])
        last_id = int(text[text.rindex(":", 0, self._vocabulary_end) + 1 : self._vocabulary_end])
        # No token has this id or a higher one.
        self.id_count: int = 1 + max([last_id, *(token["id"] for token in self.added_tokens)])

    @cached_property
    def isolates_digits(self) -> bool:
        """Whether each digit is split off before all else, in a vocabulary that joins none of 0 to 9 to anything."""
        return (
            self.splitters[:-1] == [_DIGITS]
            and not self.model.get("ignore_merges")
            and not re.compile("[0-9]").search(self.text, self._vocabulary_end)
            and not any(
                re.search(r"\s[0-9]", each["content"]) or _numerals(each["content"]) for each in self.added_tokens
            )
        )

    def changed(self, more_tokens: Sequence[str], **parts: Any) -> str:
        """The text with these parts replaced, and with more tokens in the vocabulary, numbered from `id_count`."""
        settings = orjson.dumps(self._settings | parts).decode().removesuffix("}}")
        more = (f",{orjson.dumps(token).decode()}:{id_}" for id_, token in enumerate(more_tokens, self.id_count))
        start, end = self._vocabulary_start, self._vocabulary_end
        return "".join([settings, self.text[start:end], *more, self.text[end:]])


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if component is None:
        return []
    inner = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in inner for step in _steps(part)] if component["type"] == "Sequence" else [component]


class FastEncoder(ABC):
    """A library that turns text into ids. It uses only the calling thread, since the other cores have workers."""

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
        # It has no rule for digits, so their words are ended by a token.
        self._ends_words = definition.isolates_digits
        added += [{"id": self._end_id + 1, "content": _END_OF_WORD}] * self._ends_words
        splitter = {"pre_tokenizer": definition.splitters[-1]} if self._ends_words else {}
        # Its Unicode tables are newer than the reference's, so it would normalise some text that the reference leaves.
        changed = definition.changed(lacking, added_tokens=added, normalizer=None, **splitter)
        self._encoder = gigatoken.Tokenizer.from_json(changed).backend
        self._growth = self._memory_before = self._unweighed_bytes = 0

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        if self._ends_words:
            texts = _with_words_ended_at_digits(texts)
        # One call for all. A lone surrogate is left out.
        joined = _END_OF_TEXT.encode().join([*map(str.encode, texts, repeat("utf-8"), repeat("ignore")), b""])
        if len(joined) >= _WEIGH_EVERY or not self._unweighed_bytes:
            self._memory_before = _private_memory()
        ids = self._encoder.encode(joined).view(np.int32)
        self._unweighed_bytes += len(joined)
        if self._unweighed_bytes >= _WEIGH_EVERY:
            self._growth, self._unweighed_bytes = self._growth + _private_memory() - self._memory_before, 0
        if self._ends_words:
            ids = ids[ids != self._end_id + 1]
        ends = np.flatnonzero(is_end := ids == self._end_id)
        if len(ends) != len(texts):  # One of them holds the token itself.
            return ids[:0], np.zeros(len(texts) + 1, np.int64)
        return ids[~is_end], np.append(0, ends - np.arange(len(ends)))

    def is_too_large(self) -> bool:
        """gigatoken keeps every distinct word and cannot say their size, so the process is weighed around its calls."""
        return self._growth > _MOST_GROWTH


def _with_words_ended_at_digits(texts: Sequence[str]) -> list[str]:
    """No merge holds a digit, so the rule shows only where it keeps whitespace whole, and at numerals beyond ASCII."""
    ended = [_DIGIT_AFTER_SPACES.sub(_END_OF_WORD + r"\1", text) for text in texts]
    if numerals := _numerals("".join(filterfalse(str.isascii, texts))):
        numeral = re.compile(f"([{numerals}])")
        ended = [text if text.isascii() else _END_OF_WORD.join(numeral.split(text)) for text in ended]
    return ended


def _numerals(text: str) -> str:
    """The text's numerals beyond ASCII."""
    wide = text.encode("utf-8", "ignore").translate(None, _ASCII).decode()
    return "".join(sorted(each for each in set(wide) if unicodedata.category(each).startswith("N")))


def _private_memory() -> int:
    use = psutil.Process().memory_info()
    return use.rss - getattr(use, "shared", 0)


def _gigatoken_reads_all_of(definition: Definition) -> bool:
    """Whether the tokenizer has none of the settings that gigatoken would ignore without an error."""
    *splits, last = definition.splitters
    if definition.isolates_digits:
        splits = []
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
    """Whether two added tokens can overlap such that the reference, which finds raw ones first, differs."""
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


class FastTokenizer(Tokenizer):
    """The reference's results, from a fast encoder wherever it serves. A sample of texts goes through both."""

    def __init__(self, reference: RustTokenizer) -> None:
        self._reference = reference
        self.vocabulary, self.images = reference.vocabulary, reference.images
        self.fingerprint, self.name_or_path = reference.fingerprint, reference.name_or_path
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
        if self.disagreed or self._characters_seen < _WORTH_LOADING or self._span_encoder is None:
            return self.reference.encode(texts)
        quick = list(chain.from_iterable(map(self._span_encoder.encode, batches(texts, _BATCH_CHARACTERS))))
        sampled = range(-self._texts_seen % _CHECK_EVERY, len(texts), _CHECK_EVERY)
        self._texts_seen += len(texts)
        excerpts, doubtful = self._around_new_characters(self._span_encoder, texts, quick)
        rest = sorted({*sampled, *doubtful, *(index for index, encoded in enumerate(quick) if encoded is None)})
        exact = self.reference.encode([*(texts[index] for index in rest), *(text for text, _ in excerpts)])
        if not all(map(_agrees, [*(quick[index] for index in rest), *(encoded for _, encoded in excerpts)], exact)):
            self.disagreed = True
            return self.reference.encode(texts)
        for index, encoded in zip(rest, exact, strict=False):
            quick[index] = encoded
        self.texts_served += len(texts) - len(rest)
        if self._span_encoder.encoder.is_too_large():
            del self._span_encoder
        return quick  # type: ignore[return-value]

    def _around_new_characters(
        self, span_encoder: "_SpanEncoder", texts: Sequence[MarkedText], quick: list[Encoded | None]
    ) -> tuple[list[tuple[MarkedText, Encoded]], list[int]]:
        """Regex engines differ in their Unicode tables, so each character is checked where it first comes.

        Gives an excerpt of each such text with its quick encoding; and the texts that must be checked whole.
        Takes out of `quick` each text with a character that the reference does not know, and the encoder may.
        """
        wide = {at: each.text for at, each in enumerate(texts) if not each.text.isascii() and quick[at] is not None}
        beyond_ascii = b"".join(map(str.encode, wide.values())).translate(None, _ASCII).decode()
        if not (wide and span_encoder.is_new.take(_code_points(beyond_ascii)).any()):
            return [], []
        excerpts, doubtful = [], []
        for index, text in wide.items():
            characters = _code_points(text)
            (new,) = span_encoder.is_new.take(characters).nonzero()
            if not len(new):
                continue
            if len(_ASSIGNED_ONLY.normalize_str(characters[new].tobytes().decode("utf-32-le"))) < len(new):
                quick[index] = None
                continue
            span_encoder.is_new[characters] = False
            excerpt = MarkedText(text[max(new[0] - _AROUND, 0) : new[-1] + _AROUND])
            if (encoded := span_encoder.encode([excerpt])[0]) is None:
                doubtful.append(index)
            else:
                excerpts.append((excerpt, encoded))
        return excerpts, doubtful

    @cached_property
    def _span_encoder(self) -> "_SpanEncoder | None":
        """The next fast encoder that loads and agrees with the reference on the probes, or None."""
        tokens = list(self.vocabulary.added_tokens)[:8]
        probes = [*_PROBES, *(f"{token}{gap}word{gap}{token}" for token in tokens for gap in ("", " ", "\n"))]
        texts = [MarkedText(probe, [(len(probe) // 3, len(probe) - 1)]) for probe in probes]
        while self._untried:
            try:
                span_encoder = _SpanEncoder(self.reference, self._untried.pop(0))
            except Exception:  # Not installed, or not a tokenizer that it can load.
                continue
            if all(map(_agrees, span_encoder.encode(texts), self.reference.encode(texts))):
                return span_encoder
        return None


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _agrees(quick: Encoded | None, exact: Encoded) -> bool:
    return quick is None or (list(quick.ranges) == list(exact.ranges) and np.array_equal(quick.ids, exact.ids))


class _SpanEncoder:
    """A fast encoder, with the tokens' lengths in bytes by which spans are placed."""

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
        """Each text's encoding, or None for a text that needs the reference."""
        strings, spans, literals = map(list, zip(*texts, strict=True))
        ids, offsets = self.encoder.encode(strings)
        token_edges = offsets_of(self._lengths_in_text(ids, offsets))

        sizes = list(map(len, strings))
        for index, text in enumerate(strings):
            if not text.isascii():
                spans[index], size = in_bytes(text, spans[index])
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
