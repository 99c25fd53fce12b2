"""What the pipeline needs from a tokenizer."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nemo_sft.core.examples import Example

Span = tuple[int, int]


class MarkedText(NamedTuple):
    """Text with sorted, disjoint, non-empty character spans."""

    text: str
    trained: Sequence[Span] = ()
    # Control tokens inside these spans are encoded as ordinary text.
    literal: Sequence[Span] = ()

    def replace(self, edits: Sequence[tuple[int, int, str]]) -> "MarkedText":
        """Put new text in place of each sorted (start, end), which becomes a literal span; trained spans follow."""
        pieces, literal, old_ends, growth = [], [], [0], [0]
        for start, end, new in edits:
            pieces += [self.text[old_ends[-1] : start], new]
            literal.append((start + growth[-1], start + growth[-1] + len(new)))
            old_ends.append(end)
            growth.append(literal[-1][1] - end)

        def moved(position: int) -> int:
            return position + growth[bisect_right(old_ends, position) - 1]

        text = "".join([*pieces, self.text[old_ends[-1] :]])
        return MarkedText(text, [(moved(start), moved(end)) for start, end in self.trained], literal)


class Encoded(NamedTuple):
    """A token is trained when any of its characters is."""

    example: Example
    # Trained spans whose first token also holds text from before the span.
    straddles: int = 0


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

    def frame_chat(self, rendered: Example) -> Example:
        """A rendered chat's tokens as `apply_chat_template` returns them. A tokenizer's adds nothing."""
        return rendered


class FramingVocabulary(Vocabulary):
    """That of a processor, which puts the tokenizer's usual tokens around a chat that does not open with BOS."""

    def frame_chat(self, rendered: Example) -> Example:
        if rendered.ids[:1].tolist() == [self.bos_id]:
            return rendered
        ids = np.concatenate([self.prefix_ids, rendered.ids, self.suffix_ids]).astype(np.int32)
        return Example(ids, np.pad(rendered.trained, (len(self.prefix_ids), len(self.suffix_ids))))


class Tokenizer(ABC):
    """A private, picklable snapshot of the caller's tokenizer."""

    vocabulary: Vocabulary
    # Changes whenever some text would get other ids.
    fingerprint: str

    @abstractmethod
    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded]:
        """Encode each text whole, adding no token. Added tokens outside `literal` spans get their own ids."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, control tokens included."""


def mark_tokens(ids: np.ndarray, starts: np.ndarray, ends: np.ndarray, spans: Sequence[Span]) -> Encoded:
    """Carry spans over to tokens, given where each token starts and ends in the spans' own unit."""
    trained = np.zeros(len(ids), bool)
    straddles = 0
    for start, end in spans:
        first, last = ends.searchsorted(start, "right"), starts.searchsorted(end, "left")
        trained[first:last] = True
        straddles += int(first < last and starts[first] < start)
    return Encoded(Example(ids, trained), straddles)
