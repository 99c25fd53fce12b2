"""Rows that belong together, because to train on one would give another away.

Rows are tied by the same prompt, the same image or a long passage, and a group is all that such ties connect. What a
great many rows have in common, such as a system prompt, is a preamble, and ties none, unless the data gives it
as a passage.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
from xxhash import xxh3_128_hexdigest

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.options import Options
from nemo_sft.pipeline.first_pass import temporary_file
from nemo_sft.pipeline.sketches import MARK, SHINGLE, Kind, Sketches, TextSketcher, place_key, sketch_tokens
from nemo_sft.pipeline.workers import map_chunks
from nemo_sft.sources.sources import Source
from nemo_sft.store.cache import cache_key, mapped
from nemo_sft.store.stored import StoredTable
from nemo_sft.store.tables import ExampleTable

# A passage ties rows if it has this many bytes of shingles. So does a shorter one that is a third of a row's own text.
_LONG_PASSAGE, _SHORTEST_PASSAGE = 240, 80
_SHINGLES_IN_MEMORY = 1 << 19
_SHARED = np.dtype([("holders", "<u8"), ("least_key", "<u8"), ("row", "<i4"), ("size", "<i4")])
# `key` is a hash of something that the row's group alone holds, so it does not depend on other rows or on their order.
# A row is `in_doubt` if it has a long preamble that most rows lack, which may really be a passage.
_GROUP = np.dtype([("key", "<u8"), ("in_doubt", "?")])


@dataclass(eq=False)
class SourceRows:
    """A source's examples, by the row that each was made of."""

    table: ExampleTable
    # For each example, its row's number. The numbers have no gaps.
    row_of: np.ndarray
    # For each example, a hash of its value in the column that names groups; or 0, if ties are to be found for it.
    labels: np.ndarray
    # What more rows than this have in common is a preamble.
    most_tied: int
    # The rows before they were tokenised, and the options to read them with, if they are at hand.
    text: tuple[Source, Options] | None = None

    def __len__(self) -> int:
        return len(self._is_labelled)

    @cached_property
    def _is_labelled(self) -> np.ndarray:
        return np.bincount(self.row_of, self.labels != 0) > 0

    @cached_property
    def fingerprint(self) -> str:
        # An entry's key also covers any text that was cut off.
        entries = [each.entry.key for each in self.table.holders() if self.text and isinstance(each, StoredTable)]
        numbers = xxh3_128_hexdigest(self.row_of.tobytes() + self.labels.tobytes())
        return " ".join([self.table.fingerprint, numbers, str(self.most_tied), *entries])

    def sketches(self) -> Iterator[Sketches]:
        """The sketches of the rows that have no label, each under its number."""
        for rows, marks, shingles in () if self.labels.all() else self._numbered_sketches():
            wanted = (rows >= 0) & ~self._is_labelled[rows]
            marks, shingles = marks[wanted[marks["row"]]], shingles[wanted[shingles["row"]]]
            marks["row"], shingles["row"] = rows[marks["row"]], rows[shingles["row"]]
            yield Sketches(rows, marks, shingles)

    def _numbered_sketches(self) -> Iterator[Sketches]:
        """A row that gave no example has the number -1."""
        if self.text is None:
            for first, examples in self.table.scan():
                sketches = sketch_tokens(first, examples)
                yield sketches._replace(rows=self.row_of[sketches.rows])
            return
        source, options = self.text
        keys, firsts = np.unique(place_keys(self.table), return_index=True)
        # Workers need neither: the rows are read and transformed already.
        task = TextSketcher(options.but(token=None, transform=None))
        with closing(map_chunks(task, source.chunks(), source.size, options, "Grouping rows")) as results:
            for sketches in results:
                found = keys.searchsorted(sketches.rows).clip(max=len(keys) - 1)
                yield sketches._replace(rows=np.where(keys[found] == sketches.rows, self.row_of[firsts[found]], -1))

    def marks(self) -> np.ndarray:
        """The marks that need no sketch: labels, whole rows and images."""
        labelled, digests = np.flatnonzero(self.labels), _sum_for_each(self.row_of, self.table.digests(), len(self))
        images = []
        for first, examples in () if self.table.image_slots is None or self.labels.all() else self.table.scan():
            for row, own in zip(self.row_of[first : first + len(examples)], examples.images or (), strict=False):
                images += [(int(each.file.digest[:16], 16), row, 0, Kind.IMAGE) for each in own]
        pictured = np.unique(np.array(images, MARK))
        return np.concatenate(
            [
                _marks(Kind.LABEL, self.labels[labelled], self.row_of[labelled]),
                _marks(Kind.WHOLE_ROW, digests, np.arange(len(self))),
                pictured[~self._is_labelled[pictured["row"]]],
            ]
        )


def place_keys(table: ExampleTable) -> np.ndarray:
    """For each example, a number that stands for its origin."""
    parts, rows, _ = table.origins_of(np.arange(len(table))).places.T
    return place_key(parts, rows)


def scrambled(values: np.ndarray) -> np.ndarray:
    """SplitMix64: a one-to-one hash of each uint64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def groups_of(sources: Sequence[SourceRows]) -> np.ndarray:
    """A `_GROUP` for each row of these sources, end to end. They are kept in the cache, with the examples."""
    holders = (holder for source in sources for holder in source.table.holders())
    entry = next((each.entry for each in holders if isinstance(each, StoredTable)), None)
    if entry is None:
        return _find_groups(sources, None)
    name = "groups-" + cache_key(*(source.fingerprint for source in sources))
    # One rank groups, while the others wait.
    with entry.locked():
        if entry.finished_file(name):
            return np.frombuffer(mapped(entry.path / name), _GROUP)
        groups = _find_groups(sources, entry.path)
        with suppress(OSError):  # A cache may be read-only.
            with entry.publishing(name) as file:
                file.write(groups.tobytes())
            entry.record_file(name, file.checksum)
    return groups


def _find_groups(sources: Sequence[SourceRows], folder: Path | None) -> np.ndarray:
    starts, parts, runs = offsets_of(list(map(len, sources))), [], []
    with temporary_file(folder)[0] as file:
        for source, start in zip(sources, starts.tolist(), strict=False):
            parts.append(source.marks())
            parts[-1]["row"] += start
            for _, marks, shingles in source.sketches():
                marks["row"] += start
                shingles["row"] += start
                parts.append(marks)
                runs.append(len(shingles))
                file.write(shingles.tobytes())
        file.flush()
        marks, last_prompts = _with_images_in_prompts(np.concatenate(parts), int(starts[-1]))
        del parts
        crowds = _Crowds(sources, last_prompts)
        passages, in_doubt = _passages(_by_key_range(file, runs), crowds)
    in_doubt[marks["row"][marks["kind"] == Kind.CONTEXT]] = False
    marks = np.concatenate([marks, passages])
    marks = marks[np.lexsort((marks["row"], marks["key"]))]
    kinds, keys, rows = marks["kind"], marks["key"], marks["row"]
    counted = crowds.is_counted[rows] & _differs(keys, rows)
    holders, is_preamble, _ = crowds.count(keys, rows, counted)
    is_certain = np.isin(kinds, (Kind.LABEL, Kind.CONTEXT, Kind.LAST_PROMPT, Kind.WHOLE_ROW))
    ties = is_certain | (~is_preamble & (kinds != Kind.SENTENCE))
    groups = _connected(int(starts[-1]), keys[ties], rows[ties])
    return np.rec.fromarrays([_anchors(marks, holders, groups)[groups], in_doubt], _GROUP)


class _Crowds:
    """Counts the rows that hold a key. Rows of one source with the same prompt count as one."""

    def __init__(self, sources: Sequence[SourceRows], last_prompts: np.ndarray) -> None:
        self._source_of = np.repeat(np.arange(len(sources)), list(map(len, sources)))
        self.is_counted = np.zeros(len(last_prompts), bool)
        self.is_counted[np.unique(last_prompts + self._source_of.astype(np.uint64), return_index=True)[1]] = True
        self._half = np.maximum(np.bincount(self._source_of, self.is_counted) / 2, 2)
        self._most = np.minimum([source.most_tied for source in sources], self._half)

    def count(self, keys: np.ndarray, rows: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each sorted (key, row): how many rows hold the key, if too many of one source do, and if most do."""
        sources, of_key = self._source_of[rows], _differs(keys).cumsum() - 1
        in_source = _differs(keys, sources).cumsum() - 1
        holders = np.bincount(in_source, counted)[in_source]
        beyond = (np.bincount(of_key, holders > most[sources])[of_key] > 0 for most in (self._most, self._half))
        return np.bincount(of_key, counted)[of_key], *beyond


def _with_images_in_prompts(marks: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The marks, with a row's images as part of its prompts and one LAST_PROMPT a row; and each row's last prompt."""
    images, last = marks[marks["kind"] == Kind.IMAGE], marks[marks["kind"] == Kind.LAST_PROMPT]
    pictures, is_prompt = _sum_for_each(images["row"], images["key"], count), marks["kind"] == Kind.PROMPT
    marks["key"][is_prompt] += pictures[marks["row"][is_prompt]]
    prompts, rows = _sum_for_each(last["row"], last["key"], count) + pictures, np.unique(last["row"])
    others = marks[marks["kind"] != Kind.LAST_PROMPT]
    return np.concatenate([others, _marks(Kind.LAST_PROMPT, prompts[rows], rows)]), prompts


def _by_key_range(file: IO[bytes], runs: list[int]) -> Iterator[np.ndarray]:
    """The shingles in a file of sorted runs, a range of keys at a time, so that they need not all fit in memory."""
    ranges = -(-sum(runs) // _SHINGLES_IN_MEMORY)
    bounds = np.array([(number << 64) // ranges for number in range(ranges)], np.uint64)

    def read(start: int, end: int) -> np.ndarray:
        file.seek(start * SHINGLE.itemsize)
        return np.frombuffer(file.read((end - start) * SHINGLE.itemsize), SHINGLE)

    cuts = [
        np.append(start + read(start, end)["key"].searchsorted(bounds), end)
        for start, end in pairwise(offsets_of(runs))
    ]
    for number in range(ranges):
        yield np.concatenate([read(*own[number : number + 2].tolist()) for own in cuts])


def _passages(key_ranges: Iterable[np.ndarray], crowds: _Crowds) -> tuple[np.ndarray, np.ndarray]:
    """Marks for the long passages that rows share, and the rows in doubt.

    A passage is all the shingles that the very same rows hold.
    """
    (own_text, doubtful_text), shared = np.zeros((2, len(crowds.is_counted))), np.zeros(0, _SHARED)
    for shingles in key_ranges:
        shingles = shingles[crowds.is_counted[shingles["row"]]]
        shingles = shingles[np.lexsort((shingles["row"], shingles["key"]))]
        keys, rows, sizes = (np.ascontiguousarray(shingles[name]) for name in ("key", "row", "size"))
        is_new, of_key = _differs(keys, rows), _differs(keys).cumsum() - 1
        holders, is_preamble, is_general = crowds.count(keys, rows, is_new)
        doubtful_text += np.bincount(rows, sizes * (is_preamble & ~is_general), len(own_text))
        own_text += np.bincount(rows, sizes * ~is_preamble, len(own_text))
        of_holders = _sum_for_each(of_key[is_new], scrambled(rows[is_new].astype(np.uint64)), len(keys))
        found = np.empty(np.count_nonzero(wanted := (holders > 1) & ~is_preamble), _SHARED)
        found["holders"], found["least_key"] = of_holders[of_key[wanted]], keys[wanted]
        found["row"], found["size"] = rows[wanted], sizes[wanted]
        # The sort is stable and keys only rise, so the first entry of a passage has its least key.
        shared = np.concatenate([shared, found])
        shared = shared[np.argsort(shared["holders"] + shared["row"].astype(np.uint64), kind="stable")]
        firsts = _differs(shared["holders"], shared["row"])
        totals, shared = np.bincount(firsts.cumsum() - 1, shared["size"]), shared[firsts]
        shared["size"] = totals
    is_long = shared["size"] >= np.clip(own_text[shared["row"]] / 3, _SHORTEST_PASSAGE, _LONG_PASSAGE)
    shared = shared[np.isin(shared["holders"], shared["holders"][is_long])]
    return _marks(Kind.PASSAGE, shared["least_key"], shared["row"], shared["size"]), doubtful_text >= _LONG_PASSAGE


def _connected(count: int, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each row, the least row that a chain of equal keys leads to. The keys are sorted."""
    is_tie = ~_differs(keys)[1:]
    roots, left, right = np.arange(count), rows[:-1][is_tie], rows[1:][is_tie]
    while (roots[left] != roots[right]).any():
        np.minimum.at(roots, np.maximum(roots[left], roots[right]), np.minimum(roots[left], roots[right]))
        while ((higher := roots[roots]) != roots).any():
            roots = higher
    return roots


def _anchors(marks: np.ndarray, holders: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """By group, the key of the mark that is likeliest to be chosen again when the group gains a row.

    So a passage with one question is known by its longest sentence, which a second question will come with too.
    """
    owners, of_key = groups[marks["row"]], _differs(marks["key"]).cumsum() - 1
    is_exclusive = np.bincount(of_key, _differs(marks["key"], owners))[of_key] == 1
    marks, holders, owners = marks[is_exclusive], holders[is_exclusive], owners[is_exclusive]
    # A text that one row alone holds says less of its group than a passage that several do.
    is_lone = np.isin(marks["kind"], (Kind.MESSAGE, Kind.SENTENCE)) & (holders < 2)
    kinds = np.where(is_lone, Kind.PASSAGE + marks["kind"] / len(Kind), marks["kind"])
    order = np.lexsort((marks["key"], -marks["rank"], -holders * (marks["kind"] != Kind.LABEL), kinds, owners))
    best, anchors = order[_differs(owners[order])], np.zeros(len(groups), np.uint64)
    anchors[owners[best]] = marks["key"][best]
    return anchors


def _marks(kind: Kind, keys: np.ndarray, rows: np.ndarray, ranks: np.ndarray | int = 0) -> np.ndarray:
    marks = np.empty(len(keys), MARK)
    marks["key"], marks["row"], marks["rank"], marks["kind"] = keys, rows, ranks, kind
    return marks


def _differs(*columns: np.ndarray) -> np.ndarray:
    """Whether each entry differs from the one before it, in any column."""
    differs = np.ones(len(columns[0]), bool)
    differs[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return differs


def _sum_for_each(owners: np.ndarray, hashes: np.ndarray, count: int) -> np.ndarray:
    """For each owner, a hash of its hashes, in any order."""
    sums = np.zeros(count, np.uint64)
    np.add.at(sums, owners, hashes)
    return sums
