"""What every kind of input is reduced to: parts, each a run of blocks of rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

BLOCK_BYTES = 2 << 20
BLOCK_ROWS = 2000

# A row's line, where it has one, and the row or its RowError.
NumberedRows = Iterable[tuple[int | None, Any]]


class Block(NamedTuple):
    """Rows that are counted but perhaps not yet read. `read` pickles."""

    size: int
    rows: int
    read: Callable[[], NumberedRows]


class Part(Protocol):
    name: str

    @property
    def size(self) -> int | None:
        """Bytes for a file, else rows; the blocks' sizes add up to it."""

    def digest(self) -> str: ...

    def stamp(self) -> str | None:
        """Found without reading, and unchanged only while the digest is. None where nothing can be trusted."""

    def blocks(self, scale: int) -> Iterator[Block]:
        """Blocks of about `scale` times the usual size."""


def rows_per_block(rows: int, size: int, scale: int) -> int:
    """How many rows make a block, where `rows` of them take `size` bytes."""
    return scale * max(1, min(BLOCK_ROWS, BLOCK_BYTES * rows // max(size, 1)))


def unnumbered(rows: Iterable[Any]) -> NumberedRows:
    return ((None, row) for row in rows)
