"""Parquet, Arrow and NumPy files."""

import pickle
from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa

from nemo_sft.core.errors import SFTDataError
from nemo_sft.sources.arrow import byte_size, serialise, serialised_rows, table_blocks, table_rows
from nemo_sft.sources.blocks import Block, NumberedRows, rows_per_block, unnumbered
from nemo_sft.sources.files.data_file import DataFile

# A row group of more blocks than this is cut up here, so that no worker has to hold all of it.
_BLOCKS_IN_A_GROUP = 2


def parquet_blocks(file: DataFile, scale: int) -> Iterator[Block]:
    import pyarrow.parquet as pq

    with file.open() as (content, _):
        source = pa.BufferReader(content.read()) if file.compression else content
        with pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as parquet:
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
                        yield Block(rows, rows, partial(_read_groups, file, run))
                    else:
                        # Cut as a local copy is, since the two share a cache entry.
                        table = parquet.read_row_groups(run, use_threads=False)
                        yield Block(rows, rows, partial(serialised_rows, serialise(table)))

            yield from _sized_in_bytes(blocks(), total, file.stored_size())


def _runs(sizes: list[int], least: int) -> Iterator[list[int]]:
    """Consecutive indices whose sizes add up to `least`, or the rest."""
    run, total = [], 0
    for index, size in enumerate(sizes):
        run.append(index)
        total += size
        if total >= least or index == len(sizes) - 1:
            yield run
            run, total = [], 0


def _read_groups(file: DataFile, groups: list[int]) -> NumberedRows:
    import pyarrow.parquet as pq

    file.require_unchanged()
    with file.open() as (content, _):
        table = pq.ParquetFile(content, pre_buffer=False).read_row_groups(groups, use_threads=False)
    file.require_unchanged()
    return table_rows(table)


def arrow_blocks(file: DataFile, head: bytes, scale: int) -> Iterator[Block]:
    with file.open() as (content, raw):
        if head.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(pa.BufferReader(content.read()) if file.compression else content)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(content)
        start = 0
        for table in _gathered(batches, scale):
            end = max(start, raw.tell())
            yield from _sized_in_bytes(table_blocks(table, scale), table.num_rows, end - start)
            start = end


def _gathered(batches: Iterable[pa.RecordBatch], scale: int) -> Iterator[pa.Table]:
    """Batches joined until they fill a block, since some writers make one of every row."""
    held, rows, size = [], 0, 0
    for batch in batches:
        held.append(batch)
        rows, size = rows + batch.num_rows, size + byte_size(batch)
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
    done = 0
    for block in blocks:
        if block.rows:
            yield block._replace(size=size * (done + block.rows) // rows - size * done // rows)
            done += block.rows
