"""Hugging Face tokenizers, behind the pipeline's interface."""

import copy
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import xxhash

from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.marks import unused_mark
from nemo_sft.tokenization.interface import (
    AddedToken,
    Encoded,
    MarkedText,
    Span,
    Tokenizer,
    Vocabulary,
    any_of,
    batches,
    place_spans,
    touches,
)
from nemo_sft.tokenization.text_rules import TextRules, rules_in

_PROBE = "The café costs 1,250 ¥,\n  doesn't it? 你好"
_PART_OF_A_CHARACTER = "\ufffd"
# The library's encodings take over a hundred bytes a token, so few are held at once.
_BATCH_CHARACTERS = 1 << 18
_LONGEST_WITHOUT_OFFSETS = 1 << 21


def snapshot(tokenizer: Any, pad_id: int) -> Tokenizer:
    if not hasattr(tokenizer, "get_vocab"):
        raise OptionError(f"Expected a Hugging Face tokenizer or a TiktokenTokenizer, got {type(tokenizer).__name__}.")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if isinstance(backend, tokenizers.Tokenizer) and (serialised := _serialised(backend)):
        marked = backend.encode("a")
        ids = [id_ for id_, real in zip(marked.ids, marked.attention_mask, strict=True) if real]
        body = [id_ for id_, added in zip(marked.ids, marked.special_tokens_mask, strict=True) if not added]
        rust = RustTokenizer(serialised, _vocabulary(tokenizer, pad_id, ids, body), _SharedModel.of(backend))
        # A class from outside transformers may rewrite text before its backend sees it.
        stock = type(tokenizer).__module__.startswith("transformers.")
        if stock or rust.encode([MarkedText(_PROBE)])[0].ids.tolist() == _ids(_copy(tokenizer), _PROBE):
            return rust
    private = _copy(tokenizer)
    return PythonTokenizer(private, _vocabulary(private, pad_id, private.encode("a"), _ids(private, "a")))


def _serialised(backend: tokenizers.Tokenizer) -> bytes | None:
    """The backend as JSON; None if one of its steps is written in Python.

    Every snapshot pays for this, since nothing cheaper shows that a vocabulary or its merges have been replaced.
    """
    try:
        return backend.__getstate__()  # `to_str` would also decode it, which a warm start never needs.
    except Exception:  # The library raises nothing narrower.
        return None


def _copy(tokenizer: Any) -> Any:
    try:
        return copy.deepcopy(tokenizer)
    except Exception as error:  # Objects refuse with all kinds of error.
        raise OptionError(
            f"This {type(tokenizer).__name__} cannot be copied ({error}), and so cannot prepare text. "
            "Tokenise the rows yourself, and pass their input_ids and labels with another tokenizer of this vocabulary."
        ) from error


def _ids(tokenizer: Any, text: str, **settings: bool) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, **settings)


def _cannot_spell(typed: str, remedy: str = "Remove it from the row") -> RowError:
    return RowError(
        f'this tokenizer cannot write {typed!r} as ordinary text. {remedy}, or pass special_tokens_in_text="keep".',
        "control_token",
    )


def _vocabulary(tokenizer: Any, pad_id: int, framed: list[int], body: list[int]) -> Vocabulary:
    """`framed` and `body` are one text's ids with and without the tokens that the tokenizer adds by default."""
    start = next((i for i in range(len(framed)) if framed[i : i + len(body)] == body), 0)
    named = set(tokenizer.all_special_tokens)
    return Vocabulary(
        size=len(tokenizer),
        bos_id=tokenizer.bos_token_id,
        eos_id=tokenizer.eos_token_id,
        sep_id=getattr(tokenizer, "sep_token_id", None),
        pad_id=pad_id,
        added_tokens={
            token.content: AddedToken(id_, token.special or token.content in named)
            for id_, token in sorted(getattr(tokenizer, "added_tokens_decoder", {}).items())
        },
        prefix_ids=tuple(framed[:start]),
        suffix_ids=tuple(framed[start + len(body) :]),
        space_sensitive=getattr(tokenizer, "space_sensitive", None),
        chat_template=copy.copy(getattr(tokenizer, "chat_template", None)),
        template_variables=dict(getattr(tokenizer, "special_tokens_map", {})),
    )


class RustTokenizer(Tokenizer):
    """A tokenizer backed by the `tokenizers` library. It pickles as JSON, so workers need no transformers."""

    def __init__(self, serialised: bytes, vocabulary: Vocabulary, shared: "_SharedModel | None" = None) -> None:
        self._serialised = serialised
        self._shared = shared
        self._renamed: _RenamedTokenizer | None = None
        self.vocabulary = vocabulary
        # Padding and truncation come first in the text, and every call of the caller's tokenizer may change them.
        self.fingerprint = xxhash.xxh3_128_hexdigest(memoryview(serialised)[serialised.index(b'"added_tokens"') :])

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"name_or_path": self.name_or_path, "images": self.images}
        return RustTokenizer, (self._serialised, self.vocabulary), state

    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded]:
        return [encoded for batch in batches(texts, _BATCH_CHARACTERS) for encoded in self._encode_batch(batch)]

    def _encode_batch(self, texts: Sequence[MarkedText]) -> list[Encoded]:
        encodings = iter(self._backend.encode_batch([text.text for text in texts if not text.literal]))
        return [self._encode_literal(text) if text.literal else self._mark(next(encodings), text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    @property
    def definition(self) -> str:
        return self._serialised.decode()

    @property
    def text_rules(self) -> TextRules:
        return rules_in(self._serialised)

    @property
    def model(self) -> tokenizers.models.Model:
        return self._backend.model

    @property
    def _backend(self) -> tokenizers.Tokenizer:
        if self._shared and not self._shared.is_unchanged():
            self._shared = self._renamed = None
        return self._shared.backend if self._shared else self._own_backend

    @cached_property
    def _own_backend(self) -> tokenizers.Tokenizer:
        return _load(self._serialised)

    @cached_property
    def _stripping_ids(self) -> list[int]:
        return [id_ for id_, token in self._backend.get_added_tokens_decoder().items() if token.lstrip or token.rstrip]

    def _mark(self, encoding: tokenizers.Encoding, text: MarkedText, ids: np.ndarray | None = None) -> Encoded:
        ids = np.array(encoding.ids, np.int32) if ids is None else ids
        if not text.spans or not len(ids):
            return Encoded(ids, [(0, 0, False)] * len(text.spans))
        starts, ends = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2).T
        if self._stripping_ids:
            # Whitespace that a header token swallows must not make it part of the reply.
            for index in np.flatnonzero(np.isin(ids, self._stripping_ids)):
                matched = text.text[starts[index] : ends[index]]
                if matched.strip():
                    starts[index] += len(matched) - len(matched.lstrip())
                    ends[index] -= len(matched) - len(matched.rstrip())
        return place_spans(ids, starts, ends, text.spans)

    def _encode_literal(self, text: MarkedText) -> Encoded:
        normalizer = self._backend.normalizer
        # Some added tokens are looked for in the normalised text.
        mark = unused_mark("<q7x", [text.text, normalizer.normalize_str(text.text) if normalizer else ""])
        if self._renamed is None or self._renamed.mark != mark:
            self._renamed = _RenamedTokenizer(self._backend, mark)
        renamed, encoding = self._renamed.encode(text)
        ids = np.array([self._renamed.original_ids.get(id_, id_) for id_ in encoding.ids], np.int32)
        written = set(encoding.ids)
        for typed in dict.fromkeys(text.text[start:end] for start, end in text.literal):
            token = self.vocabulary.added_tokens.get(typed)
            if token and token.id in written and self._renamed.backend.id_to_token(token.id) == typed:
                raise _cannot_spell(typed)
        return self._mark(encoding, renamed, ids)


class _SharedModel(NamedTuple):
    """A private tokenizer around the caller's own BPE model, which would take up to a second to load again."""

    backend: tokenizers.Tokenizer
    settings: list[object]

    @classmethod
    def of(cls, original: tokenizers.Tokenizer) -> "_SharedModel | None":
        if not isinstance(original.model, tokenizers.models.BPE):
            return None
        # Copied as parts of a tokenizer with no vocabulary: on their own, some steps cannot be.
        hollow = _with_steps_of(original, tokenizers.models.BPE())
        backend = _with_steps_of(tokenizers.Tokenizer.from_str(hollow.to_str()), original.model)
        added = dict(sorted(original.get_added_tokens_decoder().items()))
        backend.add_tokens(list(added.values()))
        is_same = repr(sorted(backend.get_added_tokens_decoder().items())) == repr(list(added.items()))
        return cls(backend, _settings(backend.model)) if is_same else None

    def is_unchanged(self) -> bool:
        return _settings(self.backend.model) == self.settings


def _with_steps_of(original: tokenizers.Tokenizer, model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    for step in ("normalizer", "pre_tokenizer", "decoder"):
        if getattr(original, step) is not None:
            setattr(backend, step, getattr(original, step))
    return backend


def _settings(model: tokenizers.models.BPE) -> list[object]:
    """All that can be changed in a model once it is made."""
    names = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk", "byte_fallback")
    return [getattr(model, name) for name in (*names, "ignore_merges")]


# Training and validation data, and the sources of a mixture, have the same tokenizer.
@lru_cache(maxsize=2)
def _load(serialised: bytes) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_buffer(serialised)
    backend.no_padding()
    backend.no_truncation()
    # The post-processor adds BOS and trims spaces from offsets; neither is wanted.
    backend.post_processor = None
    return backend


class _RenamedTokenizer:
    """The same tokenizer with each added token under a private name, so that its usual name is ordinary text.

    Encoding the pieces around a typed token separately would not do: SentencePiece would add a space to each.
    """

    def __init__(self, original: tokenizers.Tokenizer, mark: str) -> None:
        """The names start with `mark`, which the text to encode must not hold."""
        self.mark = mark
        self.backend = _with_steps_of(original, original.model)
        added = dict(sorted(original.get_added_tokens_decoder().items()))
        # Runs of whitespace are never typed control tokens, and a normaliser must go on seeing them.
        self._names = {t.content: t.content if t.content.isspace() else f"{mark}{id_}>" for id_, t in added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        self.backend.add_tokens(
            [tokenizers.AddedToken(self._names[t.content], **{f: getattr(t, f) for f in flags}) for t in added.values()]
        )
        self.original_ids = {self.backend.token_to_id(self._names[t.content]): id_ for id_, t in added.items()}
        self._pattern = any_of(self._names)

    def encode(self, text: MarkedText) -> tuple[MarkedText, tokenizers.Encoding]:
        """The text with the tokens outside its literal spans renamed, and its encoding."""
        edges = [0, *(edge for span in text.literal for edge in span), len(text.text)]
        edits = [
            (match.start(), match.end(), self._names[match[0]])
            for start, end in zip(edges[::2], edges[1::2], strict=True)
            for match in self._pattern.finditer(text.text, start, end)
        ]
        while True:
            renamed = text.replace(edits)
            encoding = self.backend.encode(renamed.text)
            found = [span for id_, span in zip(encoding.ids, encoding.offsets, strict=True) if id_ in self.original_ids]
            # A token that counts only as a whole word may not be read here, and its private name must not be spelt.
            read = [edit for edit, (_, at) in zip(edits, renamed.literal, strict=True) if touches(found, at - 1, at)]
            if len(read) == len(edits):
                return renamed, encoding
            edits = read


class PythonTokenizer(Tokenizer):
    """A tokenizer that gives no offsets: a boundary is found by comparing a prefix's ids with the whole text's."""

    finds_spans_quickly = False

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self.vocabulary = vocabulary
        merges = sorted(getattr(tokenizer, "bpe_ranks", {}).items())
        settings = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool | int)}
        identity = (type(tokenizer).__name__, sorted(tokenizer.get_vocab().items()), merges, sorted(settings.items()))
        self.fingerprint = xxhash.xxh3_128_hexdigest(repr((identity, _ids(tokenizer, _PROBE))).encode())

    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded]:
        return [self._encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids))

    def _encode(self, text: MarkedText) -> Encoded:
        if len(text.text) > _LONGEST_WITHOUT_OFFSETS:
            raise RowError(
                f"it has {len(text.text):,} characters, and a slow tokenizer can take {_LONGEST_WITHOUT_OFFSETS:,}. "
                "Split the row, or load the tokenizer's fast version if it has one.",
                "too_large",
            )

        def ids_before(end: int) -> list[int]:
            prefix = text.text[:end]
            return self._by_pieces(prefix, text.literal) if text.literal else _ids(self._tokenizer, prefix)

        # Some classes treat text beside a token otherwise than text on its own.
        if text.literal and self._by_pieces(text.text, ()) != _ids(self._tokenizer, text.text):
            raise _cannot_spell(text.text[slice(*text.literal[0])], "Load its fast version, remove it from the row")
        ids = np.array(ids_before(len(text.text)), np.int32)
        boundaries = {edge: self._boundary(ids, ids_before(edge)) for edge in set(chain.from_iterable(text.spans))}
        edges = ((*boundaries[start], *boundaries[end]) for start, end in text.spans)
        return Encoded(ids, [(first, last + reaches, straddles) for first, straddles, last, reaches in edges])

    def _by_pieces(self, text: str, literal: Sequence[Span]) -> list[int]:
        """The added tokens outside `literal`, and the text between them as ordinary text."""
        added, ids, start, typed = self.vocabulary.added_tokens, [], 0, []
        for match in [*self._added_pattern.finditer(text), None]:
            if match and touches(literal, *match.span()):
                typed.append(match[0])
                continue
            piece = text[start : match.start() if match else None]
            spelled = _ids(self._tokenizer, piece, split_special_tokens=True) if piece else []
            if whole := [name for name in typed if added[name].id in spelled]:
                raise _cannot_spell(whole[0])
            ids += spelled
            if match:
                ids.append(added[match[0]].id)
                start, typed = match.end(), []
        return ids

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return any_of(self.vocabulary.added_tokens)

    def _boundary(self, ids: np.ndarray, own: list[int]) -> tuple[int, bool]:
        """How many tokens lie wholly inside the prefix that has the ids `own`, and whether the next reaches into it."""
        shared = min(len(own), len(ids))
        differing = np.flatnonzero(ids[:shared] != own[:shared])
        if not len(differing):
            return shared, False
        # What follows may split the prefix's end anew, as "\n\n" before a word, without sharing a token with it.
        spelled = self.decode(own)
        for count in range(int(differing[0]), len(ids)):
            text = self.decode(ids[: count + 1].tolist())
            if text == spelled:
                return count + 1, False
            if text.startswith(spelled) or not spelled.startswith(text.rstrip(_PART_OF_A_CHARACTER)):
                return count, True
        return len(ids), False
