"""Where a prompt meets its reply. A server tokenises the prompt alone, so no token may reach across."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from nemo_sft.tokenization.interface import MarkedText

# How much text on either side can bear on the tokens at the seam.
_BEFORE, _AFTER = 64, 12
_FIRST_WORD = re.compile(r"\s*\S+")


class LeadIn(NamedTuple):
    """Text to tokenise a reply after, since a tokenizer may treat the start of a text specially; and its tokens."""

    text: str
    length: int


class Seams:
    def __init__(
        self, encode: Callable[[str], list[int]], decode: Callable[[Sequence[int]], str], control: Sequence[str]
    ) -> None:
        self._encode, self._decode = lru_cache(1 << 15)(encode), decode
        self._lead_ins = ["", "\n", *control[:1]]
        self._control = re.compile("|".join(map(re.escape, sorted(control, key=len, reverse=True))) or "(?!)")

    def is_clean(self, text: str, at: int) -> bool:
        """Whether tokenising the text whole gives the prompt's own tokens."""
        before, after = _around(text, at)
        # No token reaches across a control token. What lies between the nearest and the first word's end recurs.
        if tokens := list(self._control.finditer(before)):
            before = before[tokens[-1].start() :]
        if token := self._control.match(after) or _FIRST_WORD.match(after):
            after = token[0]
        prompt = self._encode(before)
        return self._encode(before + after)[: len(prompt)] == prompt

    def lead_in(self, text: str, at: int) -> LeadIn | None:
        """For tokenising the reply apart; None if there is no need, or no way that keeps the text."""
        if self.is_clean(text, at):
            return None
        before, after = _around(text, at)
        for lead in self._lead_ins:
            own, ids = self._encode(lead), self._encode(lead + after)
            apart = self._encode(before) + ids[len(own) :]
            if ids[: len(own)] == own and self._decode(apart) == self._decode(self._encode(before + after)):
                return LeadIn(lead, len(own))
        return None


def _around(text: str, at: int) -> tuple[str, str]:
    return text[max(0, at - _BEFORE) : at], text[at : at + _AFTER]


def parted(marked: MarkedText, at: int, lead_in: LeadIn) -> list[MarkedText]:
    """The text before `at`, and the rest after the lead-in. No span reaches across."""
    text, *stretches = marked
    shift = len(lead_in.text) - at
    before = ([span for span in spans if span[0] < at] for spans in stretches)
    after = ([(start + shift, end + shift) for start, end in spans if start >= at] for spans in stretches)
    return [MarkedText(text[:at], *before), MarkedText(lead_in.text + text[at:], *after)]
