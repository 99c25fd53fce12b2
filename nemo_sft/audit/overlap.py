"""The search for validation rows in the training data: the same prompt, nearly the same, or a shared passage.

The validation prompts are indexed by *fingerprints*, which are hashes of a few letters each. The training rows are then
read twice, a batch at a time: to count how many have each fingerprint, and to compare each with the few prompts that
share enough. Text that many rows have is a template, and is no evidence. So time is linear in the training rows, and
only the validation data is held in memory.

MinHash would not do: it measures whole texts, so it misses a prompt within a longer one, and all rows that share a long
template look alike to it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash
from rapidfuzz import fuzz
from rapidfuzz.distance import Indel

from nemo_sft.audit.findings import Finding, Overlap, severity_of
from nemo_sft.audit.row_texts import RowText, letters, sentence_edges, symbols_agree
from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.examples import Origins

Item = TypeVar("Item")
Count = TypeVar("Count", int, np.ndarray)

# From the gravest. A validation row is reported under one kind only.
_KINDS = _SAME, _SIMILAR, _PASSAGE = "validation_overlap", "similar_prompt", "shared_passage"
# Lengths, in `letters`. Less than the first is a greeting. The second is too long to recur by chance.
_SHORTEST_PROMPT, _LONG_PROMPT, _LONG_PASSAGE = 9, 60, 150
# One of a chat's several requests must be longer, or it may be a stock phrase: "Can you tell me more?"
_SHORTEST_OPENING = 24
# Text in this many rows is a template, and no part of a question.
_MANY = 20
# It may still be a passage, as for `val_size`, while it is in at most a sixth of the training rows, and this number.
_MOST_ROWS_OF_A_PASSAGE = 500
# Similar prompts differ in at most this share of their letters, and this number.
_SHARE_EDITED, _MOST_EDITS = 0.1, 12
# Aligning takes the product of two lengths.
_MOST_ALIGNED = 1 << 21
# Of every five neighbouring hashes of 16 letters the least is kept ("winnowing"), which is one in three. Texts that
# share 20 letters then share a fingerprint.
_HASHED, _WINDOW = 16, 5
_SPAN = _HASHED + _WINDOW - 1
_LETTERS_A_BATCH = 1 << 16
# A table of flags rules out most fingerprints that are not in the index, a template's among them, before any is sorted.
_SIEVE_SIZE = 1 << 22
_NOT_DIGITS = re.compile(rb"\D+")


def overlap_findings(
    train: Callable[[], Iterable[RowText]], origins: Origins, validation: Sequence[RowText], held_out_origins: Origins
) -> list[Finding]:
    """The findings, in which each training row stands beside a validation row. `train` gives its rows anew."""
    index = _Index(validation)
    index.count(train())
    # For each kind: a group of validation rows for each training row, and a training row for each group.
    found: dict[str, tuple[dict[int, int], dict[int, int]]] = {kind: ({}, {}) for kind in _KINDS}
    for kind, row, group in index.matches(train()):
        found[kind][0].setdefault(row, group)
        found[kind][1].setdefault(group, row)
    findings: list[Finding] = []
    reported: set[int] = set()
    for kind, (groups, rows) in found.items():
        fresh = {group: [each for each in index.groups[group] if each not in reported] for group in rows}
        twins = {each: row for group, row in reversed(rows.items()) for each in fresh[group]}
        matches = {(row, fresh[group][0]) for row, group in groups.items() if fresh[group]}
        matches |= {(row, each) for each, row in twins.items()}
        reported.update(twins)
        if matches:
            trained, held_out = np.array(sorted(matches)).T
            counts = Overlap(len(twins), len(validation), len(np.unique(trained)))
            places = {"origins": origins.take(trained), "twins": held_out_origins.take(held_out)}
            findings.append(Finding(kind, severity_of(kind, "kept"), "kept", overlap=counts, **places))  # type: ignore[arg-type]
    return findings


class _Prompt(NamedTuple):
    """A validation row's request, without the sentences around it that many validation rows have."""

    text: str
    images: tuple[str, ...]
    is_one_of_several: bool
    # Whether the text is those sentences instead, which can match only as a passage.
    is_wrapper: bool = False


class _Index:
    """The validation rows, in groups that have a key or a prompt in common."""

    def __init__(self, rows: Sequence[RowText]) -> None:
        self._common = _common_from(len(rows))
        turns = Counter(text for row in rows for text in {row.system, *row.requests})
        sentences = Counter(each for text in {t for row in rows for t in row.requests} for each in set(text.split()))
        prompts: dict[_Prompt, list[int]] = defaultdict(list)
        keys: dict[Hashable, list[int]] = defaultdict(list)
        for number, row in enumerate(rows):
            own = self._own_turns(row, turns)
            asked = [text for text in dict.fromkeys(own) if _asks_something(letters(text), row.images)]
            wrappers = [text for text in row.requests if text not in own]
            for place, text in enumerate(asked):
                core = text if row.passage else self._unwrapped(text, sentences)
                wrappers += text.split(core) if core != text else []
                if len(asked) == 1 or len(letters(core)) >= (_LONG_PROMPT if place else _SHORTEST_OPENING):
                    prompts[_Prompt(core, tuple(row.images), len(asked) > 1)].append(number)
            for text in dict.fromkeys(text.strip() for text in wrappers if len(letters(text)) >= _LONG_PASSAGE):
                prompts[_Prompt(text, (), False, is_wrapper=True)].append(number)
            # Where the system text is all that tells rows apart, equal requests mean nothing.
            for key in _keys(row, whole_requests=own != [row.system]):
                keys[key].append(number)
        self.groups = [*prompts.values(), *keys.values()]
        self._prompts, self._keys = list(prompts), {key: group for group, key in enumerate(keys, len(prompts))}
        self._letters = [letters(prompt.text) for prompt in prompts]
        self._by_letters: dict[tuple[bytes, tuple[str, ...]], list[int]] = defaultdict(list)
        for group, prompt in enumerate(prompts):
            if not prompt.is_wrapper:
                self._by_letters[self._letters[group], prompt.images].append(group)
        self._index_fingerprints()

    def _own_turns(self, row: RowText, turns: Counter[str]) -> list[str]:
        """A row's requests, without those that many rows have, such as worked examples."""
        own = [text for text in row.requests if turns[text] < self._common]
        # Every row may say "Summarise this" of a document in its system text.
        is_in_system = not own and row.system and turns[row.system] == 1 and len(row.system) >= _LONG_PROMPT
        return [row.system] if is_in_system else own or row.requests[-1:]

    def _unwrapped(self, text: str, sentences: Counter[str]) -> str:
        parts = text.split()
        own = [place for place, part in enumerate(parts) if sentences[part] < self._common]
        core = "\n".join(parts[own[0] : own[-1] + 1]) if own else ""
        return core if len(letters(core)) >= _SPAN else text

    def _index_fingerprints(self) -> None:
        found = [(np.zeros(0, np.uint64), np.zeros(0, np.int64))]
        for batch in _batches(enumerate(self._letters), lambda each: len(each[1])):
            marks, owners = _fingerprints([text for _, text in batch])
            found.append((marks, owners + batch[0][0]))
        marks, owners = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(marks, kind="stable")
        distinct, counts = np.unique(marks, return_counts=True)
        # Leaving out what many prompts have bounds the comparisons of a training row.
        self._fingerprints, self._counts = distinct[counts < _MANY], counts[counts < _MANY]
        self._owners, self._starts = owners[order[(counts < _MANY).repeat(counts)]], offsets_of(self._counts)
        self._sieve = _sieve_of(self._fingerprints)
        self._sizes = np.bincount(self._owners, minlength=len(self._prompts))

    def _looked_up(self, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The places in the index of these texts' fingerprints, and the text that has each."""
        marks, owners = _fingerprints(texts, self._sieve)
        places = self._fingerprints.searchsorted(marks)
        known = places < len(self._fingerprints)
        known[known] = self._fingerprints[places[known]] == marks[known]
        return places[known], owners[known]

    def count(self, train: Iterable[RowText]) -> None:
        """Find out which fingerprints and turns are rare in the training rows too."""
        (counts, recounts), seen, rows = np.zeros((2, len(self._fingerprints)), np.int64), set(), 0
        self._repeats: Counter[int] = Counter()
        for batch in _batches(train, _size):
            rows += len(batch)
            # A prompt with many answers is no template, so a text counts once. A passage may be a turn of many chats.
            fresh, again = [], []
            for row in batch:
                for text in map(letters, {*row.requests, row.system}):
                    self._repeats.update(self._by_letters.get((text, tuple(row.images)), ()))
                    if (digest := xxhash.xxh3_64_intdigest(text)) not in seen:
                        seen.add(digest)
                        fresh.append(text)
                    elif len(row.requests) > 1 and len(text) >= _LONG_PASSAGE:
                        again.append(text)
            np.add.at(counts, self._looked_up(fresh)[0], 1)
            np.add.at(recounts, self._looked_up(again)[0], 1)
        self._common_in_training = _common_from(rows)
        self._is_rare = (counts < self._common_in_training) & (self._counts < self._common)
        # What just one training row has of a wrapper is a worked example.
        holders = counts + recounts
        self._recurs = (holders > 1) & (holders <= min(rows // 6, _MOST_ROWS_OF_A_PASSAGE))
        # A wrapper that is no passage need not be looked up again.
        is_asked = np.array([not prompt.is_wrapper for prompt in self._prompts], bool)[self._owners]
        wanted = self._fingerprints.repeat(self._counts)[is_asked | self._recurs.repeat(self._counts)]
        self._sieve = _sieve_of(wanted)
        self._rare_sizes = np.bincount(self._owners, self._is_rare.repeat(self._counts), len(self._prompts))

    def matches(self, train: Iterable[RowText]) -> Iterator[tuple[str, int, int]]:
        """Each match as its kind, the number of the training row, and the group of validation rows."""
        for batch in _batches(enumerate(train), lambda each: _size(each[1])):
            turns = [(number, row, text) for number, row in batch for text in row.requests]
            for number, row in batch:
                for key in _keys(row):
                    if (group := self._keys.get(key)) is not None:
                        yield key[0], number, group
                for text in filter(None, [*row.requests, row.system]):
                    for group in self._by_letters.get((letters(text), tuple(row.images)), ()):
                        if not self._is_stock(group) and symbols_agree(self._prompts[group].text, text):
                            yield _SAME, number, group
            for turn, group, shared, rare, has_passage in self._candidates([letters(text) for *_, text in turns]):
                number, row, text = turns[turn]
                is_common = self._is_stock(group) or self._prompts[group].is_wrapper
                kind = None if is_common else self._compared(group, row, text, shared, rare)
                if kind or has_passage:
                    yield kind or _PASSAGE, number, group

    def _is_stock(self, group: int) -> bool:
        return self._prompts[group].is_one_of_several and self._repeats[group] >= self._common_in_training

    def _candidates(self, texts: Sequence[bytes]) -> Iterator[tuple[int, int, int, int, bool]]:
        """Each text and prompt worth comparing, their shared fingerprints, the rare ones, and if a passage recurs."""
        places, owners = self._looked_up(texts)
        counts = self._counts[places]
        listed = (self._starts[places] - offsets_of(counts)[:-1]).repeat(counts) + np.arange(counts.sum())
        both = owners.repeat(counts) * len(self._prompts) + self._owners[listed]
        both, numbers, shared = np.unique(both, return_inverse=True, return_counts=True)
        rare = np.bincount(numbers, self._is_rare[places].repeat(counts)).astype(int)
        has_passage = _letters_behind(np.bincount(numbers, self._recurs[places].repeat(counts))) >= _LONG_PASSAGE
        owners, groups = np.divmod(both, max(len(self._prompts), 1))
        worth = (shared == self._sizes[groups]) | (_letters_behind(rare) >= _LONG_PROMPT - _SPAN // 2)
        worth |= has_passage | ((rare > 0) & (3 * rare >= self._rare_sizes[groups]))
        return zip(*(each[worth].tolist() for each in (owners, groups, shared, rare, has_passage)), strict=True)

    def _compared(self, group: int, row: RowText, text: str, shared: int, rare: int) -> str | None:
        """The kind of match between a prompt and a training row's turn, if they match."""
        prompt, asked, trained = self._prompts[group], self._letters[group], letters(text)
        is_long = _letters_behind(rare) >= _LONG_PROMPT
        if prompt.images == tuple(row.images):
            if shared == self._sizes[group] and (kind := _contained(prompt.text, text, is_long)):
                return kind
            # The wrapper may be on the validation row's side. But neither a worked example nor a trained document
            # that it holds is its question.
            is_its_end = len(trained) >= _LONG_PROMPT and trained in asked[-len(trained) - _HASHED :]
            is_most = 2 * len(trained) >= len(asked) and (len(trained) >= _LONG_PROMPT or asked.endswith(trained))
            if (
                rare
                and not row.is_running_text
                and (is_its_end or is_most)
                and (kind := _contained(text, prompt.text, is_long))
            ):
                return kind
            own_letters = _letters_behind(self._rare_sizes[group])
            if (
                own_letters >= _LONG_PROMPT
                and 3 * rare >= self._rare_sizes[group]
                and _is_similar(asked, trained, own_letters)
            ):
                return _SIMILAR
        return _PASSAGE if _letters_behind(rare) >= _LONG_PASSAGE else None


def _common_from(rows: int) -> int:
    """In how many of these rows a text must be, to be taken for a template."""
    return min(_MANY, max(2, rows // 3))


def _keys(row: RowText, *, whole_requests: bool = True) -> Iterator[tuple[str, Hashable]]:
    """What matches only if it is equal, each with the kind of that match."""
    yield _SAME, row.tokens
    asked = "".join(row.requests).replace("\n", "")
    if whole_requests and _asks_something(letters(asked), row.images):
        yield _SAME, (xxhash.xxh3_64_intdigest(asked.encode()), *row.images)
    if len(passage := letters(row.passage)) >= _LONG_PROMPT:
        yield _PASSAGE, xxhash.xxh3_64_intdigest(passage)
    for image in row.images:
        yield _PASSAGE, image


def _asks_something(text: bytes, images: Sequence[str]) -> bool:
    """Whether a request is more than "hi" or "yes". A sum may be as short."""
    return len(text) >= _SHORTEST_PROMPT or bool(images) or len(_NOT_DIGITS.sub(b"", text)) > 1


def _contained(part: str, whole: str, is_long: bool) -> str | None:
    """The kind of match, if a text is in another. It must be whole sentences, unless its own part `is_long`."""
    inner, outer = letters(part), letters(whole)
    if (start := outer.rfind(inner)) < 0 or not symbols_agree(part, whole):
        return None
    inside_sentences = {start, start + len(inner)} - sentence_edges(whole)
    if any(outer[edge - 1 : edge + 1].isdigit() for edge in inside_sentences):  # "Add 1" is not in "Add 12".
        return None
    if is_long or not inside_sentences:
        return _SAME
    return _SIMILAR if len(outer) / 2 <= len(inner) < _LONG_PROMPT + _SPAN else None


def _is_similar(prompt: bytes, text: bytes, own_letters: int) -> bool:
    """Whether the text has the prompt but for a few letters. With other numbers it is another problem."""
    edits = int(min(_SHARE_EDITED * 2 * own_letters, _MOST_EDITS))
    spans = [text]
    may_hold_it = len(prompt) < len(text) and len(prompt) * len(text) <= _MOST_ALIGNED
    if may_hold_it and (
        found := fuzz.partial_ratio_alignment(prompt, text, score_cutoff=100 - 50 * edits / len(prompt))
    ):
        spans.append(text[found.dest_start : found.dest_end])
    digits = _NOT_DIGITS.sub(b"", prompt)
    close = (span for span in spans if Indel.distance(prompt, span, score_cutoff=edits) <= edits)
    return any(_NOT_DIGITS.sub(b"", span) == digits for span in close)


def _fingerprints(texts: Sequence[bytes], sieve: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each text's distinct fingerprints, in the order of their values, and the number of the text that has each."""
    lengths = np.array(list(map(len, texts)), np.int64)
    joined, total = b"".join([*texts, bytes(_SPAN)]), int(lengths.sum())
    words = np.ndarray(total + _SPAN - 7, "<u8", joined, strides=1) * np.uint64(0x9E3779B97F4A7C15)
    hashes = (words[:-8] ^ (words[:-8] >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9) + words[8:]
    least, ends = reduce(np.minimum, (hashes[place : place + total + 1] for place in range(_WINDOW))), lengths.cumsum()
    # Zero marks the windows that reach beyond their text.
    least[np.maximum(ends[:, None] - np.arange(1, _SPAN), 0)] = least[-1] = 0
    places = np.flatnonzero((least != 0) & (least != np.roll(least, 1)))
    if sieve is not None:
        places = places[sieve[_sieve_places(least[places])]]
    places = places[np.argsort(least[places], kind="stable")]
    marks, owners = least[places], ends.searchsorted(places, "right")
    is_new = np.ones(len(marks), bool)
    is_new[1:] = (marks[1:] != marks[:-1]) | (owners[1:] != owners[:-1])
    return marks[is_new], owners[is_new]


def _sieve_of(marks: np.ndarray) -> np.ndarray:
    sieve = np.zeros(_SIEVE_SIZE, bool)
    sieve[_sieve_places(marks)] = True
    return sieve


def _sieve_places(marks: np.ndarray) -> np.ndarray:
    return (marks.view(np.int64) >> 32) & (_SIEVE_SIZE - 1)


def _letters_behind(fingerprints: Count) -> Count:
    """About how long a text with so many fingerprints is."""
    return fingerprints * (_WINDOW + 1) // 2 + _SPAN


def _size(row: RowText) -> int:
    return 1 + len(row.system) + sum(map(len, row.requests))


def _batches(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= _LETTERS_A_BATCH:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
