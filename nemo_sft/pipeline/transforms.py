"""The user's `transform`. It runs in the calling process alone, and is known only by the rows that it returns.

Its code says too little: it may read any module, file or environment variable, and a worker may see other ones.
"""

import io
import pickle
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from nemo_sft.core.errors import Origin, RowError
from nemo_sft.encoding.tasks.base import Row
from nemo_sft.formats.values import MAX_NESTING, Struct, describe, fold_name, too_deep
from nemo_sft.images.files import plain_source
from nemo_sft.images.reading import is_pil_image
from nemo_sft.pipeline.outcomes import SourceRow
from nemo_sft.sources.blocks import Block
from nemo_sft.sources.sources import Chunk

FAULT = "transform_error"
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
# From an instance of a subclass, such as an Enum's member, to the bare value.
_BARE: dict[type, Callable[[Any], Any]] = {str: str.__str__, int: int.__int__, float: float.__float__}


class Transformed(dict):
    """A source's row, with the rows that the transform made of it or the one error that stands for them."""

    def __init__(self, row: Iterable[tuple[Any, Any]] = (), results: Iterable[Row | RowError] = ()) -> None:
        super().__init__(row)
        self.results = list(results)


def results_of(row: Row | RowError) -> list[Row | RowError]:
    return row.results if isinstance(row, Transformed) else [row]


class Transform:
    """The caller's function. It may keep state, so a row that is looked at ahead of its turn is not given twice."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._ahead: dict[Origin, Row | RowError] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Transform":
        """`datasets` copies a stream to iterate over it."""
        return self

    def __call__(self, origin: Origin, row: Row | RowError) -> Row | RowError:
        if isinstance(row, RowError | Transformed):
            return row
        return self._ahead.pop(origin) if origin in self._ahead else Transformed(row.items(), self._results(row))

    def peek(self, origin: Origin, row: Row | RowError) -> Row | RowError:
        self._ahead[origin] = result = self(origin, row)
        return result

    def _results(self, row: Row) -> list[Row | RowError]:
        try:
            result = self._function(_copied(row))
            # Each is copied as it comes, since the function may go on to change it.
            given = result if isinstance(result, list | tuple | Iterator) else [] if result is None else [result]
            rows = [_plain_row(each) for each in given]
        except Exception as error:  # The user's code can raise anything.
            where = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {error!s:.300}, at {Path(where.filename).name}:{where.lineno}"
            return [RowError(f"transform raised {cause}. Mend it, or let it return None for such rows.", FAULT)]
        faults: list[Row | RowError] = [each for each in rows if isinstance(each, RowError)]
        return faults[:1] or rows or [RowError("transform returned no row for it.", "transform")]

    def apply(self, chunk: Chunk, columns: Collection[str] | None) -> tuple["Packed", list[SourceRow]]:
        """The chunk's results, and the rows that have none through a fault.

        Of the source's own columns, the results carry those named, or all for None.
        """
        names = None if columns is None else set(map(fold_name, columns))
        file, faulty, first = io.BytesIO(), [], None
        pickler = pickle.Pickler(file, protocol=5)
        pickler.fast = True  # Or the bytes would depend on which equal strings are one object.
        for origin, raw in chunk.rows():
            first = origin.row if first is None else first
            if isinstance(row := self(origin, raw), Transformed):
                own = (item for item in row.items() if names is None or fold_name(item[0]) in names)
                row = Transformed(((_carried(name), _carried(value)) for name, value in own), row.results)
                if getattr(row.results[0], "reason", None) == FAULT:
                    faulty.append((origin, row.results[0]))
            pickler.dump((origin.line, row))
        return Packed(chunk.part, chunk.name, first or 0, chunk.row_count, file.getvalue()), faulty


class Packed(NamedTuple):
    """A chunk's transformed rows, as bytes that depend on their values alone. They never outlast the process."""

    part: int
    name: str
    first_row: int
    rows: int
    content: bytes

    def chunk(self) -> Chunk:
        block = Block(len(self.content), self.rows, partial(_unpacked, self.content, self.rows))
        return Chunk(self.part, self.name, block.size, block, self.first_row, range(self.rows))


def _unpacked(content: bytes, count: int) -> Iterator[tuple[int | None, Any]]:
    file = io.BytesIO(content)
    return (pickle.load(file) for _ in range(count))


def _copied(value: Any) -> Any:
    """A transform may change its argument, and the caller's rows must stay as they are."""
    if isinstance(value, Mapping):
        copy = {key: _copied(item) for key, item in value.items()}
        return Struct(copy) if isinstance(value, Struct) else copy
    if isinstance(value, np.ndarray):
        return np.frompyfunc(_copied, 1, 1)(value) if value.dtype == object else value.copy()
    return [_copied(item) for item in value] if isinstance(value, list) else value


@dataclass(frozen=True, repr=False)
class Object:
    """In place of a value that is not data. Every reader refuses such a value, so only its type counts."""

    kind: str

    def __repr__(self) -> str:
        return f"<{self.kind}>"


def _plain_row(row: Any) -> Row | RowError:
    try:
        plain = _plain(row)
    except RowError:
        return RowError(str(too_deep("What transform returned")), FAULT)
    if isinstance(plain, dict):
        return plain
    return RowError(f"transform must return a dict, a list of dicts or None, not {describe(plain)}.", FAULT)


def _carried(value: Any) -> Any:
    try:
        return _plain(value)
    except RowError:
        return Object(type(value).__name__)


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy that a worker can load without the caller's classes."""
    if type(value) in _SCALARS:
        return value
    if depth > MAX_NESTING:
        raise too_deep("It")
    if isinstance(value, Mapping):
        copy = {_plain(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
        return Struct(copy) if isinstance(value, Struct) else copy
    if isinstance(value, list | tuple):
        items = [item if type(item) in _SCALARS else _plain(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Set):  # Its order differs from one process to the next.
        return tuple(sorted((_plain(item, depth + 1) for item in value), key=repr))
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.copy()
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), depth + 1)
    for kind, bare in _BARE.items():
        if isinstance(value, kind):
            return bare(value)
    if is_pil_image(value):
        return _plain_image(value)
    is_plain = isinstance(value, date | time | timedelta | Decimal | UUID | Path)
    return value if is_plain else Object(type(value).__name__)


def _plain_image(image: Any) -> Any:
    """A PIL image as the Image feature of `datasets` stores one."""
    try:
        source = plain_source(image)
    except RowError:
        return Object(f"{type(image).__name__} that cannot be read")
    return {"bytes": source, "path": None} if isinstance(source, bytes) else {"bytes": None, "path": source}
