"""Rows out of Arrow tables, and out of Parquet, Arrow and NumPy files.

Arrow fills in the fields that a struct lacks, and stores a class as a number. Such values are marked, as `Struct` and
`ClassIndex`, so that a row's reader can tell.
"""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa

from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.formats.values import ClassIndex, Struct, parse_json
from nemo_sft.sources.blocks import Block, NumberedRows, rows_per_block, unnumbered
from nemo_sft.sources.files import DataFile

_ROWS_AT_ONCE = 256
# A row group of more blocks than this is cut up here, so that no worker has to hold all of it.
_BLOCKS_IN_A_GROUP = 2
# Where `datasets` writes its features in a schema's metadata.
_FEATURES_KEY = b"huggingface"
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_VIEWS = (pa.types.is_string_view, pa.types.is_binary_view, pa.types.is_list_view, pa.types.is_large_list_view)


def parquet_blocks(file: DataFile, scale: int) -> Iterator[Block]:
    import pyarrow.parquet as pq

    with file.open() as (content, _):
        seekable = pa.BufferReader(content.read()) if file.compression else content
        with pq.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False) as parquet:
            groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
            total = parquet.metadata.num_rows
            step = rows_per_block(total, sum(group.total_byte_size for group in groups), scale)

            def blocks() -> Iterator[Block]:
                for run in _runs([group.num_rows for group in groups], step):
                    rows = sum(groups[index].num_rows for index in run)
                    if rows > _BLOCKS_IN_A_GROUP * step or file.compression:
                        for batch in parquet.iter_batches(step, run, use_threads=False):
                            yield from table_blocks(batch, scale)
                    elif file.is_local:
                        stored = partial(file.bytes_at, *_extent([groups[index] for index in run]))
                        yield Block(rows, rows, partial(_read_groups, file, run), stored)
                    else:
                        # Cut as a local copy is, since the two share a cache entry.
                        table = parquet.read_row_groups(run, use_threads=False)
                        yield Block(rows, rows, partial(_serialised_rows, serialise(table)))

            yield from _sized_in_bytes(blocks(), total, file.stored_size())


def _runs(sizes: list[int], least: int) -> Iterator[list[int]]:
    """Consecutive indices whose sizes add up to `least`: sizes 1, 2, 3, 1 and a least of 3 give [0, 1], [2], [3]."""
    run, total = [], 0
    for index, size in enumerate(sizes):
        run.append(index)
        total += size
        if total >= least or index == len(sizes) - 1:
            yield run
            run, total = [], 0


def _extent(groups: list[Any]) -> tuple[int, int]:
    """The start and the size of the bytes that hold these row groups."""
    columns = [group.column(index) for group in groups if group.num_rows for index in range(group.num_columns)]
    starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
    ends = [start + column.total_compressed_size for start, column in zip(starts, columns, strict=True)]
    return min(starts, default=0), max(ends, default=0) - min(starts, default=0)


def _read_groups(file: DataFile, groups: list[int]) -> NumberedRows:
    import pyarrow.parquet as pq

    file.require_unchanged()
    with file.open() as (content, _):
        table = pq.ParquetFile(content, pre_buffer=False).read_row_groups(groups, use_threads=False)
    file.require_unchanged()
    return _table_rows(table)


def arrow_file_blocks(file: DataFile, head: bytes, scale: int) -> Iterator[Block]:
    with file.open() as (content, raw):
        if head.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(pa.BufferReader(content.read()) if file.compression else content)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(content)
        start = 0
        for table in _joined_batches(batches, scale):
            end = max(start, raw.tell())
            yield from _sized_in_bytes(table_blocks(table, scale), table.num_rows, end - start)
            start = end


def _joined_batches(batches: Iterable[pa.RecordBatch], scale: int) -> Iterator[pa.Table]:
    """Batches joined until they fill a block, since some writers make one of every row."""
    held, rows, size = [], 0, 0
    for batch in batches:
        held.append(batch)
        rows, size = rows + batch.num_rows, size + _byte_size(batch)
        if rows >= rows_per_block(rows, size, scale):
            yield pa.Table.from_batches(held)
            held, rows, size = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)


def numpy_blocks(file: DataFile, scale: int) -> Iterator[Block]:
    """Legacy packs: a pickled array of dicts, which can only be loaded whole."""
    import numpy as np

    with file.open() as (content, _):
        try:
            packs = np.lib.format.read_array(content, allow_pickle=True)
        except (ValueError, EOFError, ImportError, AttributeError, pickle.UnpicklingError) as error:
            raise SFTDataError(f"{file.name} cannot be loaded; it may be damaged or cut short: {error}") from error
    if packs.dtype != object or packs.ndim != 1:
        raise SFTDataError(f"{file.name} holds {packs.dtype} of shape {packs.shape}, not a list of packs (dicts).")
    step = rows_per_block(len(packs), file.stored_size(), scale)
    pieces = (list(packs[start : start + step]) for start in range(0, len(packs), step))
    blocks = (Block(len(piece), len(piece), partial(unnumbered, piece)) for piece in pieces)
    yield from _sized_in_bytes(blocks, len(packs), file.stored_size())


def _sized_in_bytes(blocks: Iterable[Block], rows: int, size: int) -> Iterator[Block]:
    """The blocks with `size` bytes shared among them by rows, since a file's progress is counted in bytes."""
    done = 0
    for block in blocks:
        if block.rows:
            yield block._replace(size=size * (done + block.rows) // rows - size * done // rows)
            done += block.rows


def table_blocks(table: pa.Table | pa.RecordBatch, scale: int) -> Iterator[Block]:
    """Blocks that carry their own rows, sized in rows."""
    step = rows_per_block(table.num_rows, _byte_size(table), scale)
    for start in range(0, table.num_rows, step):
        piece = table.slice(start, step)
        yield Block(piece.num_rows, piece.num_rows, partial(_serialised_rows, serialise(piece)))


def _byte_size(table: pa.Table | pa.RecordBatch) -> int:
    """A table's bytes. Views, which Polars writes, count their whole buffers: not every pyarrow has their `nbytes`."""
    return table.get_total_buffer_size() if _holds_views(pa.struct(table.schema)) else table.nbytes


def _holds_views(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.DictionaryType):
        return _holds_views(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _holds_views(kind.storage_type)
    children = (kind.field(index).type for index in range(kind.num_fields))
    return any(is_view(kind) for is_view in _VIEWS) or any(map(_holds_views, children))


def serialise(table: pa.Table | pa.RecordBatch) -> bytes:
    """A table as bytes. Unlike a pickle, these hold only the rows of a slice. Only metadata about classes is kept."""
    sink, schema = pa.BufferOutputStream(), table.schema.remove_metadata()
    if metadata := class_metadata(table.schema):
        schema = schema.with_metadata(metadata)
    with pa.ipc.new_stream(sink, schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def _serialised_rows(data: bytes) -> NumberedRows:
    return _table_rows(pa.ipc.open_stream(data).read_all())


def _table_rows(table: pa.Table) -> NumberedRows:
    restore = _restorer(pa.struct(table.schema), _features(table.schema)) or dict
    for batch in table.to_batches(_ROWS_AT_ONCE):
        try:
            rows = [restore(row) for row in batch.to_pylist()]
        except (ValueError, OverflowError):
            rows = [_lone_row(batch.slice(index, 1), restore) for index in range(batch.num_rows)]
        yield from unnumbered(rows)


def _lone_row(batch: pa.RecordBatch, restore: Callable[[Any], Any]) -> Any:
    """One row of a batch that failed as a whole, or the error of that row."""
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
            (field.name, restore)
            for field in kind
            if (restore := _restorer(field.type, _field_feature(feature, field.name)))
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


def class_metadata(schema: pa.Schema) -> dict[bytes, bytes] | None:
    """The metadata that describes the features, if one of them is a `ClassLabel`."""
    written = (schema.metadata or {}).get(_FEATURES_KEY, b"")
    return {_FEATURES_KEY: written} if b'"ClassLabel"' in written else None


def class_namers(schema: pa.Schema) -> dict[str, Callable[[int], ClassIndex]]:
    """For each column that is a `ClassLabel`, a function that gives a number its name."""
    features = _features(schema)
    namers = {field.name: _class_namer(_field_feature(features, field.name)) for field in schema}
    return {name: namer for name, namer in namers.items() if namer}


def _features(schema: pa.Schema) -> Any:
    if metadata := class_metadata(schema):
        # Any program may have written a file's metadata.
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return json.loads(metadata[_FEATURES_KEY])["info"]["features"]
    return None


def _field_feature(feature: Any, name: str) -> Any:
    """The feature of a struct's field, less any lists around it: the Arrow type says where those are."""
    part = feature.get(name) if isinstance(feature, Mapping) else None
    while part and (isinstance(part, list) or (isinstance(part, dict) and "_type" in part and "feature" in part)):
        part = part[0] if isinstance(part, list) else part["feature"]
    return part


def _class_namer(feature: Any) -> Callable[[int], ClassIndex] | None:
    is_class = isinstance(feature, Mapping) and feature.get("_type") == "ClassLabel"
    return partial(_class_index, feature["names"]) if is_class and isinstance(feature.get("names"), list) else None


def _class_index(names: list[Any], number: int) -> ClassIndex:
    index = ClassIndex(number)
    index.name = str(names[number]) if 0 <= number < len(names) else None
    return index
