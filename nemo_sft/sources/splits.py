"""Splits: the `split` option, and the split that a file's name stands for.

The option has the syntax of `datasets`: `train[:100]`, `train[10%:]`, `train+validation`.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from nemo_sft.core.errors import OptionError, SourceNotFoundError

_BOUND = r"\s*(-?\d[\d_]*%?)?\s*"
_TERM = re.compile(rf"\s*([\w.-]*)(?:\[{_BOUND}:{_BOUND}\])?\s*")
_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}

_SPLIT = "|".join(_SPELLINGS)
_HELD_OUT = "|".join(word for word, split in _SPELLINGS.items() if split != "train")
_NOUN = "(?:data|set|dataset|split|file|sample|example|row|part|shard|chunk)s?"
_WORDS = re.compile("[A-Za-z]+")
_CAMEL_WORDS = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Beside these, a split's word still names a split: test-00000-of-00002-9f3a.parquet, dev-v2.0.json, val_data.csv.
_FILLER = re.compile(rf"{_NOUN}|of|v|\d*|v\d+|[0-9a-f]{{8,}}|(?:part|shard|chunk)\d+")
_EXTENSIONS = re.compile(
    r"\.(?:jsonl?|ndjson|[ct]sv|parquet|pq|arrow|feather|npy|txt|md|xlsx)(?:\.\w+)?$", re.IGNORECASE
)
_COMPOUND = re.compile(rf"(?<![a-z])(?:({_HELD_OUT}){_NOUN}|h[eo]ld[-_ ]?out(?:{_NOUN})?)(?![a-z])")
# Not any word that ends so: latest, contest and retrieval are ordinary.
_HINT = re.compile(rf"(?:{_SPLIT}|{_NOUN}|my|mini|unit|final|new|small|full)?(?:{_HELD_OUT}|validate)(?:s|{_NOUN})?")


class SplitSlice(NamedTuple):
    """One term of the option: `train[10%:]` has the name "train" and the start "10%"."""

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
    return _SPELLINGS.get(word.lower())


def choose_split(wanted: str | None, available: Collection[str], owner: str) -> str:
    if wanted is None and len(available) == 1:
        return next(iter(available))
    wanted = wanted or "train"
    if wanted in available:
        return wanted
    for name in available:
        if standard_name(name) and standard_name(name) == standard_name(wanted):
            return name
    raise SourceNotFoundError(f"{owner} has no split {wanted!r}. Pass split= one of {sorted(available)}.")


class NamedSplit(NamedTuple):
    split: str
    # The file's or folder's name that suggests held-out data without plainly saying so.
    doubt: str | None = None


class _ParsedName(NamedTuple):
    """What one file's or folder's name says. `test-01` is plain, `unit_test` is not, and `MathTest` is a suspect."""

    split: str | None = None
    is_plain: bool = False
    # The name less its split and its numbers, which `x_train` and `x_test` share.
    stem: str | None = None
    is_suspect: bool = False


def named_splits(paths: Collection[str], wanted: str | None = None) -> dict[str, NamedSplit]:
    """Each relative path's split. A file that names none is training data."""
    parsed_names = {path: [(name, _parse_name(name)) for name in path.split("/")] for path in paths}
    found = {parsed for each in parsed_names.values() for _, parsed in each}
    stems = Counter(stem for stem, _ in {(each.stem, each.split) for each in found} if stem)
    shared_stems = {stem for stem, splits in stems.items() if splits > 1}
    splits = {path: _split_of_path(each, shared_stems) for path, each in parsed_names.items()}
    # `valset` serves as the validation split only where no file is called so.
    taken = {each.split for each in splits.values()}
    for path, named in splits.items():
        if wanted and not standard_name(wanted) and re.search(rf"(^|/){re.escape(wanted)}[-./]", path):
            splits[path] = NamedSplit(wanted)
        elif compound := _COMPOUND.fullmatch(named.split):
            meaning = standard_name(compound[1] or "test") or "test"
            if meaning not in taken and wanted != named.split:
                splits[path] = named._replace(split=meaning)
    return splits


def names_split(path: str, wanted: str) -> bool:
    """Whether a file's name, or failing that its folder's, says that it is of this split."""
    *folders, name = path.split("/")
    if not standard_name(wanted):
        return wanted.lower() in "/".join([*folders[-1:], name]).lower()
    within = [folder for folder in folders[-1:] if _parse_name(folder).is_plain]
    [named] = named_splits(["/".join([*within, name])]).values()
    return named.split == standard_name(wanted)


def is_plainly_named(path: str) -> bool:
    return any(_parse_name(name).is_plain for name in path.split("/"))


def are_named_as_splits(paths: Collection[str]) -> bool:
    """Whether every file's own name is a split's, as train.txt is. The names of documents are their titles."""
    return all(_parse_name(path.rpartition("/")[2]).is_plain for path in paths)


def _split_of_path(parsed_names: Sequence[tuple[str, _ParsedName]], shared_stems: Collection[str]) -> NamedSplit:
    """The split of one path. The innermost clear name decides, or else the outermost with a split's word in it."""
    doubt = None
    for index, (name, parsed) in reversed(list(enumerate(parsed_names))):
        if parsed.split and (parsed.is_plain or parsed.stem in shared_stems):
            if parsed.split == "train":
                outer = (name for name, each in parsed_names[:index] if each.is_plain and each.split != "train")
                return NamedSplit("train", doubt or next(outer, None))
            return NamedSplit(parsed.split)
        if parsed.split and not standard_name(parsed.split):
            return NamedSplit(parsed.split, name)
        if parsed.is_suspect:
            doubt = doubt or name
    return NamedSplit(next((parsed.split for _, parsed in parsed_names if parsed.split), "train"), doubt)


@lru_cache(maxsize=1 << 14)
def _parse_name(name: str) -> _ParsedName:
    name = _EXTENSIONS.sub("", name)
    lower = name.lower()
    words = _WORDS.findall(lower)
    named = [word for word in words if word in _SPELLINGS]
    compound = _COMPOUND.search(lower)
    if not named and compound:
        return _ParsedName(re.sub("[-_ ]", "", compound[0]))
    is_suspect = bool(compound) or any(map(_HINT.fullmatch, {*words, *map(str.lower, _CAMEL_WORDS.findall(name))}))
    if not named or compound or len(named) > 1:
        return _ParsedName(_SPELLINGS[named[0]] if named else None, is_suspect=is_suspect)
    others = [token for token in re.split(r"[\W_]+", lower) if token != named[0]]
    stem = " ".join("*" if word == named[0] else word for word in _WORDS.findall(re.sub("[0-9a-f]{8,}", "", lower)))
    is_plain = all(map(_FILLER.fullmatch, others))
    return _ParsedName(_SPELLINGS[named[0]], is_plain, None if stem == "*" else stem, is_suspect)
