"""Rows out of Arrow tables, with what Arrow may have altered marked as such."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from nemo_sft.core.errors import RowError
from nemo_sft.reading.blocks import Block, NumberedRows, rows_per_block, unnumbered
from nemo_sft.reading.values import Struct, parse_json

_ROWS_AT_ONCE = 256
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_VIEWS = (pa.types.is_string_view, pa.types.is_binary_view, pa.types.is_list_view, pa.types.is_large_list_view)


def table_blocks(table: pa.Table | pa.RecordBatch, scale: int) -> Iterator[Block]:
    """Blocks that carry their own rows, sized in rows."""
    step = rows_per_block(table.num_rows, byte_size(table), scale)
    for start in range(0, table.num_rows, step):
        piece = table.slice(start, step)
        yield Block(piece.num_rows, piece.num_rows, partial(serialised_rows, serialise(piece)))


def byte_size(table: pa.Table | pa.RecordBatch) -> int:
    """Views, which Polars writes, count their whole buffers: not every pyarrow can give their `nbytes`."""
    return table.get_total_buffer_size() if _holds_views(pa.struct(table.schema)) else table.nbytes


def _holds_views(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.DictionaryType):
        return _holds_views(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _holds_views(kind.storage_type)
    children = (kind.field(index).type for index in range(kind.num_fields))
    return any(is_view(kind) for is_view in _VIEWS) or any(map(_holds_views, children))


def serialise(table: pa.Table | pa.RecordBatch) -> bytes:
    """Unlike a pickle, this holds only the rows of a slice."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema.remove_metadata()) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def serialised_rows(data: bytes) -> NumberedRows:
    return table_rows(pa.ipc.open_stream(data).read_all())


def table_rows(table: pa.Table) -> NumberedRows:
    restore = _restorer(pa.struct(table.schema)) or dict
    for batch in table.to_batches(_ROWS_AT_ONCE):
        try:
            rows = [restore(row) for row in batch.to_pylist()]
        except (ValueError, OverflowError):
            rows = [_lone_row(batch.slice(index, 1), restore) for index in range(batch.num_rows)]
        yield from unnumbered(rows)


def _lone_row(batch: pa.RecordBatch, restore: Callable[[Any], Any]) -> Any:
    """Finds which row of a batch is at fault."""
    try:
        return restore(batch.to_pylist()[0])
    except RowError as error:
        return error
    except (ValueError, OverflowError) as error:
        return RowError(f"A stored value is damaged: {error}.", "bad_encoding")


def _restorer(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """A function that marks the structs in a value of this type and decodes its JSON, or None if it has neither."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return partial(parse_json, what="A JSON column")
    if isinstance(kind, pa.StructType):
        inner = [(field.name, restore) for field in kind if (restore := _restorer(field.type))]
        return partial(_restore_struct, inner) if inner else Struct
    if isinstance(kind, pa.MapType):
        each = _restorer(kind.item_type)
        return lambda pairs: {key: each(item) if each and item is not None else item for key, item in pairs}
    if isinstance(kind, _LISTS) and (element := _restorer(kind.value_type)):
        return lambda items: [None if item is None else element(item) for item in items]
    return None


def _restore_struct(inner: list[tuple[str, Callable[[Any], Any]]], value: dict[str, Any]) -> Struct:
    for name, restore in inner:
        if value[name] is not None:
            value[name] = restore(value[name])
    return Struct(value)
