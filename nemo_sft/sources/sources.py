"""Any source of rows, as chunks that workers can read on their own."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import xxhash

from nemo_sft.core.errors import OptionError, Origin, Problem, RowError, SFTDataError
from nemo_sft.core.options import Options
from nemo_sft.formats.detection import check_columns
from nemo_sft.formats.roles import check_roles
from nemo_sft.formats.values import describe
from nemo_sft.sources.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Part
from nemo_sft.sources.files.kinds import FilePart
from nemo_sft.sources.notices import Ledger
from nemo_sft.sources.opening import PartOpener, SourceInput
from nemo_sft.sources.splits import SplitSlice, parse_splits

__all__ = ["Chunk", "Source", "SourceInput", "open_source"]

# Blocks grow with the source so that there are no more than this many, until memory sets the limit.
_MOST_CHUNKS = 4096
_LARGEST_SCALE = 32


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one part."""

    part: int
    name: str
    size: int
    _block: Block
    _first_row: int
    _wanted: range

    @property
    def row_count(self) -> int:
        return len(self._wanted)

    def rows(self) -> Iterator[tuple[Origin, Mapping[str, Any] | RowError]]:
        rows = enumerate(self._block.read(), self._first_row)
        for index, (line, row) in islice(rows, self._wanted.start, self._wanted.stop):
            yield Origin(self.name, index, line), row if type(row) is dict else _with_columns(row)


def _with_columns(row: Any) -> Mapping[str, Any] | RowError:
    if isinstance(row, list) and row and isinstance(row[0], Mapping):
        return {"messages": row}
    if isinstance(row, RowError | Mapping):
        return row
    return RowError(f"A row must be an object with named columns, not {describe(row)}.", "wrong_type")


class _Selection:
    """The parts that make one split, and the slice to take of their rows."""

    def __init__(self, parts: Sequence[Part], split: SplitSlice) -> None:
        self.parts = parts
        self.split = split
        self._rows: int | None = None

    def count_rows(self) -> int:
        if self._rows is None:
            self._rows = sum(block.rows for part in self.parts for block in part.blocks(1))
        return self._rows


class Source:
    def __init__(self, selections: list[_Selection], limit: int | None, ledger: Ledger) -> None:
        self._selections = selections
        self._limit = limit
        self._parts = [part for selection in selections for part in selection.parts]
        self._is_whole = limit is None and not any(selection.split.is_sliced for selection in selections)
        self._fingerprint: str | None = None
        self.names = [part.name for part in self._parts]
        # Both come from names alone, so a source that is already prepared has them too.
        self.left_out: list[tuple[str, str]] = ledger.left_out(set(self.names))
        self.notices: list[Problem] = ledger.notices(set(self.names))

    @property
    def size(self) -> int | None:
        """What the chunks' sizes add up to, if that is known."""
        sizes = [part.size for part in self._parts]
        return sum(filter(None, sizes)) if self._is_whole and None not in sizes else None

    def fingerprint(self) -> str:
        """A hash of the content and of the choice of rows; not of paths or times."""
        if self._fingerprint is None:
            chosen = [([part.digest() for part in each.parts], each.split[1:]) for each in self._selections]
            self._fingerprint = xxhash.xxh3_128_hexdigest(repr((chosen, self._limit)).encode())
        return self._fingerprint

    def stamp(self) -> str | None:
        """Found without reading any row, and unchanged only while the fingerprint is. None where there is no such."""
        stamps = [part.stamp() for part in self._parts]
        if None in stamps:
            return None
        chosen = [(len(each.parts), each.split[1:]) for each in self._selections]
        return xxhash.xxh3_128_hexdigest(repr((stamps, chosen, self._limit)).encode())

    def chunks(self) -> Iterator[Chunk]:
        taken = first_part = 0
        for selection in self._selections:
            start, stop = selection.split.bounds(selection.count_rows)
            if self._limit is not None:
                stop = min(sys.maxsize if stop is None else stop, start + self._limit - taken)
            for chunk in self._window(selection.parts, first_part, start, sys.maxsize if stop is None else stop):
                taken += chunk.row_count
                yield chunk
            first_part += len(selection.parts)
        if not taken:
            names = ", ".join(self.names[:3]) + (", ..." if len(self.names) > 3 else "")
            cause = "it has no rows" if self._is_whole else "it has no rows in the chosen split"
            raise SFTDataError(f"The data set ({names}) is empty: {cause}.")

    def _window(self, parts: Sequence[Part], first_part: int, start: int, stop: int) -> Iterator[Chunk]:
        if start >= stop:
            return
        position, scale = 0, self._scale(parts) if stop - start > _MOST_CHUNKS * BLOCK_ROWS else 1
        for index, part in enumerate(parts, first_part):
            first_row = 0
            for block in part.blocks(scale):
                if wanted := range(max(start - position, 0), min(stop - position, block.rows)):
                    yield Chunk(index, part.name, block.size, block, first_row, wanted)
                first_row += block.rows
                position += block.rows
                if position >= stop:
                    return

    @staticmethod
    def _scale(parts: Sequence[Part]) -> int:
        blocks = sum((part.size or 0) / (BLOCK_BYTES if isinstance(part, FilePart) else BLOCK_ROWS) for part in parts)
        return min(1 + int(blocks / _MOST_CHUNKS), _LARGEST_SCALE)


def open_source(source: SourceInput, options: Options) -> Source:
    """Find the source's parts. Unless it is to be streamed, no data file is opened yet."""
    if options.columns:
        check_columns(options.columns)
    check_roles(options.roles or {})
    splits = parse_splits(options.split)
    opener = PartOpener(source, options)
    selections = [_Selection(opener.parts(split.name), split) for split in splits]
    opened = Source(selections, options.limit, opener.ledger)
    unused = [notice for notice in opened.notices if notice.reason == "split_unused"]
    if unused and len({split.name for split in splits}) > 1:
        raise OptionError(
            f"{unused[0].origin} has no splits to choose from, so each name in split={options.split!r} would read the "
            "same rows again. Leave split out, or pass a folder or DatasetDict that has those splits."
        )
    return opened
