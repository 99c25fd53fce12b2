"""What the names of files and folders say of their split, and how surely."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from nemo_sft.sources.splits import SPELLINGS, standard_name

_SPLIT = "|".join(SPELLINGS)
_HELD_OUT = "|".join(word for word, split in SPELLINGS.items() if split != "train")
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


class NamedSplit(NamedTuple):
    split: str
    # The file's or folder's name that suggests held-out data without plainly saying so.
    doubt: str | None = None


class _Reading(NamedTuple):
    split: str | None = None
    is_plain: bool = False
    # The name less its split and its numbers, which `x_train` and `x_test` share.
    stem: str | None = None
    is_suspect: bool = False


def named_splits(paths: Collection[str], wanted: str | None = None) -> dict[str, NamedSplit]:
    """Each relative path's split. A file that names none is training data."""
    readings = {path: [(name, _read(name)) for name in path.split("/")] for path in paths}
    found = {reading for each in readings.values() for _, reading in each}
    stems = Counter(stem for stem, _ in {(each.stem, each.split) for each in found} if stem)
    paired = {stem for stem, splits in stems.items() if splits > 1}
    splits = {path: _decide(each, paired) for path, each in readings.items()}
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
    within = [folder for folder in folders[-1:] if _read(folder).is_plain]
    [named] = named_splits(["/".join([*within, name])]).values()
    return named.split == standard_name(wanted)


def is_plainly_named(path: str) -> bool:
    return any(_read(name).is_plain for name in path.split("/"))


def are_named_as_splits(paths: Collection[str]) -> bool:
    """Whether every file's own name is a split's, as train.txt is. The names of documents are their titles."""
    return all(_read(path.rpartition("/")[2]).is_plain for path in paths)


def _decide(readings: Sequence[tuple[str, _Reading]], paired: Collection[str]) -> NamedSplit:
    """The innermost name that is clear decides; if none is, the outermost that has a split's word in it."""
    doubt = None
    for index, (name, reading) in reversed(list(enumerate(readings))):
        if reading.split and (reading.is_plain or reading.stem in paired):
            if reading.split == "train":
                outer = (name for name, each in readings[:index] if each.is_plain and each.split != "train")
                return NamedSplit("train", doubt or next(outer, None))
            return NamedSplit(reading.split)
        if reading.split and not standard_name(reading.split):
            return NamedSplit(reading.split, name)
        if reading.is_suspect:
            doubt = doubt or name
    return NamedSplit(next((reading.split for _, reading in readings if reading.split), "train"), doubt)


@lru_cache(maxsize=1 << 14)
def _read(name: str) -> _Reading:
    name = _EXTENSIONS.sub("", name)
    lower = name.lower()
    words = _WORDS.findall(lower)
    named = [word for word in words if word in SPELLINGS]
    compound = _COMPOUND.search(lower)
    if not named and compound:
        return _Reading(re.sub("[-_ ]", "", compound[0]))
    is_suspect = bool(compound) or any(map(_HINT.fullmatch, {*words, *map(str.lower, _CAMEL_WORDS.findall(name))}))
    if not named or compound or len(named) > 1:
        return _Reading(SPELLINGS[named[0]] if named else None, is_suspect=is_suspect)
    others = [token for token in re.split(r"[\W_]+", lower) if token != named[0]]
    stem = " ".join("*" if word == named[0] else word for word in _WORDS.findall(re.sub("[0-9a-f]{8,}", "", lower)))
    is_plain = all(map(_FILLER.fullmatch, others))
    return _Reading(SPELLINGS[named[0]], is_plain, None if stem == "*" else stem, is_suspect)
