"""Split names and slices, in the syntax of `datasets`: `train[:100]`, `train[10%:]`, `train+validation`."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from nemo_sft.core.errors import OptionError, SourceNotFoundError

_BOUND = r"\s*(-?\d[\d_]*%?)?\s*"
_TERM = re.compile(rf"\s*([\w.-]*)(?:\[{_BOUND}:{_BOUND}\])?\s*")
SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


class SplitSlice(NamedTuple):
    name: str | None = None
    start: str | None = None
    stop: str | None = None

    @property
    def is_sliced(self) -> bool:
        return bool(self.start or self.stop)

    def bounds(self, count_rows: Callable[[], int]) -> tuple[int, int | None]:
        """The first row and the end. Rows are counted only for a percentage or a negative bound."""

        def resolve(bound: str) -> int:
            number = int(bound.rstrip("%"))
            if bound.endswith("%"):
                number = round(number * count_rows() / 100)
            return max(count_rows() + number, 0) if number < 0 else number

        return resolve(self.start or "0"), resolve(self.stop) if self.stop else None


def parse_splits(text: str | None) -> list[SplitSlice]:
    splits = []
    for term in (text or "").split("+"):
        match = _TERM.fullmatch(term)
        if not match or (text and not term.strip()):
            raise OptionError(f"split must look like 'train', 'train[:100]' or 'train[10%:]', not {text!r}.")
        name, start, stop = match.groups()
        if any(bound and bound.endswith("%") and abs(int(bound[:-1])) > 100 for bound in (start, stop)):
            raise OptionError(f"A percentage in split must be between -100 and 100: {text!r}.")
        splits.append(SplitSlice(name or None, start, stop))
    return splits


def standard_name(word: str) -> str | None:
    """train, validation or test, if the word is a usual spelling of one of them."""
    return SPELLINGS.get(word.lower())


def choose_split(wanted: str | None, available: Collection[str], source: str) -> str:
    if wanted is None and len(available) == 1:
        return next(iter(available))
    wanted = wanted or "train"
    if wanted in available:
        return wanted
    for name in available:
        if standard_name(name) and standard_name(name) == standard_name(wanted):
            return name
    raise SourceNotFoundError(f"{source} has no split {wanted!r}. Pass split= one of {sorted(available)}.")
