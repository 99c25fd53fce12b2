"""What every source is reduced to: parts, such as files, each of which yields its rows in blocks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

BLOCK_BYTES = 2 << 20
BLOCK_ROWS = 2000

# Each row's line, where it has one, and the row or its RowError.
NumberedRows = Iterable[tuple[int | None, Any]]
# The same from a reader of text or sheets, with each row's size in characters.
SizedRows = Iterator[tuple[int, Any, int]]


class Block(NamedTuple):
    """Rows that are counted but perhaps not yet read. `read` can be pickled, so a worker can do the reading."""

    size: int
    rows: int
    read: Callable[[], NumberedRows]
    # Where `read` goes to a file and does not carry its rows: what it would find there, unparsed.
    stored: Callable[[], object] | None = None


class Part(Protocol):
    """One file, sheet, list or Dataset of a source."""

    name: str

    @property
    def size(self) -> int | None:
        """Bytes for a file, else rows; the blocks' sizes add up to it."""

    def digest(self) -> str:
        """A hash of the content."""

    def stamp(self) -> str | None:
        """A cheap stand-in for the digest, such as a file's size and times. None where nothing can be trusted."""

    def blocks(self, scale: int) -> Iterator[Block]:
        """Blocks of about `scale` times the usual size."""


def rows_per_block(rows: int, size: int, scale: int) -> int:
    """How many rows make a block, where `rows` of them take `size` bytes."""
    return scale * max(1, min(BLOCK_ROWS, BLOCK_BYTES * rows // max(size, 1)))


def unnumbered(rows: Iterable[Any]) -> NumberedRows:
    return ((None, row) for row in rows)
