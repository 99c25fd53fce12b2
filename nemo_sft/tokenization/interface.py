"""What the pipeline needs from a tokenizer."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from nemo_sft.images.processor import ImageProcessor

Span = tuple[int, int]
# The tokens that hold any character of a span, as (first, past the last, whether the first holds earlier text too).
TokenRange = tuple[int, int, bool]


class MarkedText(NamedTuple):
    """Text with sorted, non-empty character spans."""

    text: str
    # The spans whose tokens are to be found.
    spans: Sequence[Span] = ()
    # Control tokens inside these spans are encoded as ordinary text.
    literal: Sequence[Span] = ()

    def replace(self, edits: Sequence[tuple[int, int, str]]) -> "MarkedText":
        """Put new text in place of each sorted (start, end), which becomes a literal span; `spans` follow."""
        pieces, literal, old_ends, growth = [], [], [0], [0]
        for start, end, new in edits:
            pieces += [self.text[old_ends[-1] : start], new]
            literal.append((start + growth[-1], start + growth[-1] + len(new)))
            old_ends.append(end)
            growth.append(literal[-1][1] - end)

        def moved(position: int) -> int:
            done = bisect_right(old_ends, position) - 1
            # A position inside an edit stays inside it.
            return min(position + growth[done], literal[done][1] - 1) if done < len(edits) else position + growth[done]

        text = "".join([*pieces, self.text[old_ends[-1] :]])
        return MarkedText(text, [(moved(start), moved(end)) for start, end in self.spans], literal)


class Encoded(NamedTuple):
    ids: np.ndarray
    # One for each of the text's spans.
    ranges: Sequence[TokenRange] = ()


class AddedToken(NamedTuple):
    id: int
    special: bool


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int
    # Tokens matched whole in text before the model runs, by their text.
    added_tokens: Mapping[str, AddedToken]
    # What the tokenizer puts around plain text by default, such as BOS.
    prefix_ids: tuple[int, ...] = ()
    suffix_ids: tuple[int, ...] = ()
    sep_id: int | None = None
    # The tokenizer's own `encode` treats an added token's name as ordinary text, so rows without a template do too.
    names_are_text: bool = False
    # Megatron-Bridge's `space_sensitive` attribute, where the tokenizer declares it.
    space_sensitive: bool | None = None
    chat_template: str | Mapping[str, str] | None = None
    # `bos_token`, `eos_token` and the like, as a chat template sees them.
    template_variables: Mapping[str, object] = field(default_factory=dict)

    def chat_frame(self, rendered: np.ndarray) -> tuple[Sequence[int], Sequence[int]]:
        """What `apply_chat_template` puts before and after a rendered chat's tokens. A tokenizer's adds nothing."""
        return (), ()


class FramingVocabulary(Vocabulary):
    """A processor's vocabulary. It puts the tokenizer's usual tokens around a chat that does not open with BOS."""

    def chat_frame(self, rendered: np.ndarray) -> tuple[Sequence[int], Sequence[int]]:
        return ((), ()) if rendered[:1].tolist() == [self.bos_id] else (self.prefix_ids, self.suffix_ids)


class TextEncoder(ABC):
    """All that is needed of a tokenizer where no chat template is used and no span is marked."""

    @abstractmethod
    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded]:
        """Encode each text whole, adding no token. Added tokens outside `literal` spans get their own ids."""

    @abstractmethod
    def special_id(self, role: str) -> int | None:
        """The id of the "bos", "sep" or "eos" token, if there is one."""

    @property
    @abstractmethod
    def space_sensitive(self) -> bool | None:
        """Megatron-Bridge's attribute of this name, where the tokenizer declares it."""


class Tokenizer(TextEncoder):
    """A private, picklable snapshot of the caller's tokenizer. It can be given as `tokenizer` in that one's place."""

    vocabulary: Vocabulary
    # Changes whenever some text would get other ids.
    fingerprint: str
    # False where each span costs as much as encoding the text.
    finds_spans_quickly = True
    # The caller's tokenizer's name, for reports and the cache's listing. It is no part of the fingerprint.
    name_or_path: str | None = None
    # Set for a processor's tokenizer. It is no part of the fingerprint either, since it changes no row of text.
    images: ImageProcessor | None = None

    @property
    def text_rules(self) -> dict[str, Any] | None:
        """How text is normalised and split, for a tokenizer that has a tokenizer.json (see `text_rules.py`)."""
        return None

    @property
    def reference(self) -> "Tokenizer":
        """This tokenizer without any accelerator."""
        return self

    def special_id(self, role: str) -> int | None:
        return getattr(self.vocabulary, f"{role}_id")

    @property
    def space_sensitive(self) -> bool | None:
        return self.vocabulary.space_sensitive

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, control tokens included."""


def batches(texts: Sequence[MarkedText], characters: int) -> Iterator[Sequence[MarkedText]]:
    """Runs of texts, each ending once it has this many characters."""
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text.text)
        if size >= characters or end == len(texts):
            yield texts[start:end]
            start, size = end, 0


def place_spans(ids: np.ndarray, starts: np.ndarray, ends: np.ndarray, spans: Sequence[Span]) -> Encoded:
    """Carry spans over to tokens, given where each token starts and ends in the spans' own unit."""
    ranges = []
    for start, end in spans:
        first, last = int(ends.searchsorted(start, "right")), int(starts.searchsorted(end, "left"))
        ranges.append((first, last, bool(first < last and starts[first] < start)))
    return Encoded(ids, ranges)


def touches(spans: Sequence[Span], start: int, end: int) -> bool:
    """Whether any of the sorted spans overlaps the characters from `start` to `end`."""
    index = bisect_right(spans, start, key=lambda span: span[1])
    return index < len(spans) and spans[index][0] < end


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of these tokens that starts at a place."""
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))


def in_bytes(text: str, spans: Sequence[Span]) -> tuple[list[Span], int]:
    """Spans of characters as spans of UTF-8 bytes, and the text's size in bytes."""
    edges, previous, size = [], 0, 0
    for position in (*chain.from_iterable(spans), len(text)):
        if position < previous:
            previous = size = 0
        # A lone surrogate takes three bytes, as does the character that tiktoken puts in its place.
        size += len(text[previous:position].encode("utf-8", "surrogatepass"))
        edges.append(size)
        previous = position
    return list(zip(edges[::2], edges[1::2], strict=False)), size
