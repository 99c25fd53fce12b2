"""From a source to its stored examples, building only the shards that the cache lacks."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nemo_sft.core.errors import NoSupervisionError, Problem, SFTDataError, WorkerDiedError
from nemo_sft.core.options import Stage, defaults_of, names_at
from nemo_sft.pipeline.announcements import require_right_run, warn_of, warnings_of
from nemo_sft.pipeline.first_pass import chunks_to_encode, transformed_first
from nemo_sft.pipeline.pipeline import Pipeline, refusal
from nemo_sft.pipeline.report import MOST_FILES_LISTED, Report
from nemo_sft.pipeline.workers import map_chunks
from nemo_sft.sources.blocks import BLOCK_BYTES, BLOCK_ROWS
from nemo_sft.sources.sources import Chunk, Source
from nemo_sft.store.cache import EXAMPLES_LISTING, Checksum, Entry, cache_key, cache_root, known_sources
from nemo_sft.store.image_files import current_entry, image_settings, store_images
from nemo_sft.store.public_rows import RowFormat
from nemo_sft.store.stored import INDEX_FILE, Shard, StoredTable, index_of, shard_name, write_index

# After a bad row, look this far for more, so that one run shows several.
_SHARDS_AFTER_A_FAULT = 8
_PROBLEMS_WANTED = 10
# Small files share shards once there are more of them than this.
_SHARDS_OF_SMALL_FILES = 64


def store_examples(source: Source, pipeline: Pipeline, rows: RowFormat | None = None) -> StoredTable:
    """Return the source's examples from the cache, after building any shards that it lacks.

    With `rows`, the workers also write each new shard's public rows, while they have its examples at hand.
    """
    options = pipeline.options
    root = cache_root(options.cache_dir)
    source, pipeline = transformed_first(source, pipeline, root)
    stamp = source.stamp()
    # The public rows' format changes no example, but kept columns are stored in the shards.
    settings = pipeline.with_options(**defaults_of(*names_at(Stage.OUTPUT))).fingerprint + repr(options.keep_columns)
    settings += image_settings(source, pipeline)
    known = stamp and known_sources(root).read_record(cache_key(stamp))
    if known:  # Its files are untouched, so they need not be read to find the entry.
        entry = current_entry(root, cache_key(known["content"], settings), pipeline)
        lease, listing = entry.lease(), entry.listing(EXAMPLES_LISTING)
    if not known or listing is None:
        entry = current_entry(root, cache_key(source.fingerprint(), settings), pipeline)
        lease = entry.lease()
        with entry.locked(tidy=True):
            listing = entry.listing(EXAMPLES_LISTING) or _build(source, pipeline, entry, rows)
        if stamp:
            with suppress(OSError):  # A cache may be read-only.
                known_sources(root).write_record(cache_key(stamp), {"content": source.fingerprint()})
    if listing["fast_path_failed"]:
        table = store_examples(source, pipeline.with_options(fast=False), rows)
        table.report.fast_path_failed = True
        return table
    table = StoredTable(entry, lease, listing, source.names, options.shift_labels)
    table.report.files_left_out = source.left_out[:MOST_FILES_LISTED]
    _announce(table.report, ", ".join(source.names[:3]), pipeline)
    return table


class _BuiltShard(NamedTuple):
    """A shard's record. In its report, a file's number stands for its name, which is no part of the cache's key."""

    checksum: Checksum
    report: Report
    weighted: bool
    has_images: bool
    fast_path_failed: bool


class _ShardChunks(NamedTuple):
    chunks: list[Chunk]
    size: int


@dataclass
class _ShardTask:
    """What a worker runs for each shard. A row's fault is returned, so that several shards' faults can be shown."""

    pipeline: Pipeline
    entry: Entry
    rows: RowFormat | None

    def __call__(self, number: int, work: _ShardChunks) -> _BuiltShard | SFTDataError:
        name = shard_name(number)
        if finished := self.entry.finished_file(name):
            checksum, record = finished
            facts = {fact: record[fact] for fact in ("weighted", "has_images", "fast_path_failed")}
            return _BuiltShard(checksum, Report.from_json(record["report"]), **facts)
        try:
            examples, report, columns = self.pipeline.encode_rows(row for chunk in work.chunks for row in chunk.rows())
        except SFTDataError as error:
            return error
        stamps = {at: stamp for chunk in work.chunks for at, stamp in getattr(chunk, "stamps", {}).items()}
        examples = store_images(examples, self.pipeline.take_stamps() | stamps, self.entry, name)
        parts = {chunk.name: chunk.part for chunk in work.chunks}
        places = np.zeros((0, 3), np.int64)
        if origins := examples.origins:
            places = origins.places.copy()
            places[:, 0] = np.array([parts[name] for name in origins.names])[places[:, 0]]
        checksum = self.entry.write_table(name, Shard(examples, index_of(examples, places), columns).to_table())
        report = Report.merge([report]).renamed(lambda name: str(parts[name]))
        facts = {
            "weighted": examples.weights.dtype != bool,
            "has_images": examples.images is not None,
            "fast_path_failed": self.pipeline.fast_path_failed,
        }
        built = _BuiltShard(checksum, report, **facts)
        self.entry.record_file(name, checksum, report=report.to_json(), **facts)
        # Kept columns must wait for all shards, to be given one type.
        if self.rows and len(examples) and columns is None:
            rows = self.rows._replace(weighted=built.weighted, has_images=built.has_images)
            write_rows(self.entry, rows.file_name(number), rows.table(examples))
        return built


def write_rows(entry: Entry, name: str, table: pa.Table) -> Checksum:
    checksum = entry.write_table(name, table)
    entry.record_file(name, checksum)
    return checksum


def _shard_chunks(source: Source, pipeline: Pipeline) -> Iterator[_ShardChunks]:
    """Group the source's chunks into shards."""
    most = -(-len(source.names) // _SHARDS_OF_SMALL_FILES)
    held: list[Chunk] = []
    size = rows = 0
    for chunk in chunks_to_encode(source, pipeline):
        held.append(chunk)
        size, rows = size + chunk.size, rows + chunk.row_count
        if len(held) >= most or 2 * size >= BLOCK_BYTES or 2 * rows >= BLOCK_ROWS:
            yield _ShardChunks(held, size)
            held, size, rows = [], 0, 0
    if held:
        yield _ShardChunks(held, size)


def _build(source: Source, pipeline: Pipeline, entry: Entry, rows: RowFormat | None) -> dict[str, Any]:
    about = entry.read_record("about") or _about(source, pipeline)
    entry.write_record("about", about)
    # The first run's date stays, so that a job resumed tomorrow finds the same data.
    pipeline.date = about["date"]
    try:
        shards = _build_shards(_ShardTask(pipeline.for_source(source), entry, rows), source)
    except WorkerDiedError as error:
        raise WorkerDiedError(
            f"{error} The finished shards are kept, so a rerun resumes where this one stopped."
        ) from error.__cause__
    if shards and not (entry.path / shard_name(len(shards) - 1)).exists():
        raise SFTDataError(f"Workers wrote to {entry.path}, but not here. Use a cache_dir that every node shares.")
    filled = [number for number, shard in enumerate(shards) if shard.report.examples]
    with entry.publishing(INDEX_FILE) as file:
        write_index(file, (Shard.read(entry.path / shard_name(number)).example_index for number in filled))
    return entry.write_listing(
        EXAMPLES_LISTING,
        {shard_name(number): shard.checksum for number, shard in enumerate(shards)} | {INDEX_FILE: file.checksum},
        shard_sizes=[shard.report.examples for shard in shards],
        report=Report.merge(shard.report for shard in shards).to_json(),
        weighted=any(shard.weighted for shard in shards),
        has_images=any(shard.has_images for shard in shards),
        fast_path_failed=any(shard.fast_path_failed for shard in shards),
    )


def _about(source: Source, pipeline: Pipeline) -> dict[str, Any]:
    return {
        "source": os.path.abspath(first) if os.path.exists(first := source.names[0]) else first,
        "files": len(source.names),
        "content": source.fingerprint(),
        "tokenizer": pipeline.tokenizer_name,
        "seq_length": pipeline.options.seq_length,
        "date": pipeline.date,
    }


def _build_shards(task: _ShardTask, source: Source) -> list[_BuiltShard]:
    shards: list[_BuiltShard] = []
    problems: list[Problem] = []
    shards_left = _SHARDS_AFTER_A_FAULT
    with closing(
        map_chunks(task, _shard_chunks(source, task.pipeline), source.size, task.pipeline.options, "Preparing")
    ) as results:
        for result in results:
            if isinstance(result, _BuiltShard):
                shards.append(result)
            elif result.problems:
                problems += result.problems
            else:
                raise result
            shards_left -= bool(problems)
            if len(problems) >= _PROBLEMS_WANTED or not shards_left:
                break
    if problems:
        raise refusal(problems)
    return shards


def _announce(report: Report, name: str, pipeline: Pipeline) -> None:
    """Raise or warn of what the report shows. This runs on every opening, not only after a build."""
    if not report.rows_read:
        raise SFTDataError(f"{name} is empty: it has no rows. Check the source and the split.")
    if not report.rows_kept:
        raise NoSupervisionError(
            f"{name} has no {pipeline.task.product}: all {report.rows_read:,} rows were dropped ({report.reasons}). "
            f"The first was {report.drops[0]}",
            report.drops[:1000],
        )
    require_right_run(report, pipeline.options, name)
    for problem in warnings_of(report).values():
        warn_of(problem)
