"""Rows out of Arrow tables, with what Arrow may have altered marked as such."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa

from nemo_sft.core.errors import RowError
from nemo_sft.formats.values import ClassIndex, Struct, parse_json
from nemo_sft.sources.blocks import Block, NumberedRows, rows_per_block, unnumbered

_ROWS_AT_ONCE = 256
# Where `datasets` writes its features in a schema's metadata.
_FEATURES_KEY = b"huggingface"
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
    """Unlike a pickle, this holds only the rows of a slice. Of the metadata, it keeps the names of classes."""
    sink, schema = pa.BufferOutputStream(), table.schema.remove_metadata()
    if metadata := class_metadata(table.schema):
        schema = schema.with_metadata(metadata)
    with pa.ipc.new_stream(sink, schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def class_metadata(schema: pa.Schema) -> dict[bytes, bytes] | None:
    """The metadata that describes the features, if one of them is a `ClassLabel`."""
    written = (schema.metadata or {}).get(_FEATURES_KEY, b"")
    return {_FEATURES_KEY: written} if b'"ClassLabel"' in written else None


def class_namers(schema: pa.Schema) -> dict[str, Callable[[int], ClassIndex]]:
    """For each column that is a `ClassLabel`, a function that gives a number its name."""
    features = _features(schema)
    namers = {field.name: _class_namer(_part(features, field.name)) for field in schema}
    return {name: namer for name, namer in namers.items() if namer}


def _features(schema: pa.Schema) -> Any:
    if metadata := class_metadata(schema):
        # Any program may have written a file's metadata.
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return json.loads(metadata[_FEATURES_KEY])["info"]["features"]
    return None


def _part(feature: Any, name: str) -> Any:
    """The feature of a struct's field, less any lists around it: the Arrow type says where those are."""
    part = feature.get(name) if isinstance(feature, Mapping) else None
    while part and (isinstance(part, list) or (isinstance(part, dict) and "_type" in part and "feature" in part)):
        part = part[0] if isinstance(part, list) else part["feature"]
    return part


def _class_namer(feature: Any) -> Callable[[int], ClassIndex] | None:
    is_class = isinstance(feature, Mapping) and feature.get("_type") == "ClassLabel"
    return partial(_named, feature["names"]) if is_class and isinstance(feature.get("names"), list) else None


def _named(names: list[Any], number: int) -> ClassIndex:
    index = ClassIndex(number)
    index.name = str(names[number]) if 0 <= number < len(names) else None
    return index


def serialised_rows(data: bytes) -> NumberedRows:
    return table_rows(pa.ipc.open_stream(data).read_all())


def table_rows(table: pa.Table) -> NumberedRows:
    restore = _restorer(pa.struct(table.schema), _features(table.schema)) or dict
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


def _restorer(kind: pa.DataType, feature: Any = None) -> Callable[[Any], Any] | None:
    """A function that marks the structs and classes in a value of this type and decodes its JSON, if it has any."""
    if pa.types.is_integer(kind):
        return _class_namer(feature)
    if getattr(kind, "extension_name", None) == "arrow.json":
        return partial(parse_json, what="A JSON column")
    if isinstance(kind, pa.StructType):
        inner = [
            (field.name, restore) for field in kind if (restore := _restorer(field.type, _part(feature, field.name)))
        ]
        return partial(_restore_struct, inner) if inner else Struct
    if isinstance(kind, pa.MapType):
        each = _restorer(kind.item_type)
        return lambda pairs: {key: each(item) if each and item is not None else item for key, item in pairs}
    if isinstance(kind, _LISTS) and (element := _restorer(kind.value_type, feature)):
        return lambda items: [None if item is None else element(item) for item in items]
    return None


def _restore_struct(inner: list[tuple[str, Callable[[Any], Any]]], value: dict[str, Any]) -> Struct:
    for name, restore in inner:
        if value[name] is not None:
            value[name] = restore(value[name])
    return Struct(value)
