"""From a source to a memory-mapped dataset, building only the shards that the cache lacks."""

import warnings
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nemo_sft.errors import NoSupervisionError, Problem, SFTDataError
from nemo_sft.reading.sources import Source
from nemo_sft.store.cache import CacheFolder, Shard, cache_root
from nemo_sft.store.parallel import map_chunks
from nemo_sft.store.pipeline import Pipeline, refusal
from nemo_sft.store.report import NOTES, Report
from nemo_sft.store.table import rows_table

if TYPE_CHECKING:
    from datasets import Dataset

# After a bad row, look this far for more, so that one run shows several.
_CHUNKS_AFTER_A_FAULT = 8
_PROBLEMS_WANTED = 10


def build_dataset(source: Source, pipeline: Pipeline, *, watch_shift: bool = False) -> "Dataset":
    """With `watch_shift`, the dataset warns if a trainer shifts its labels again."""
    folder = CacheFolder(cache_root(pipeline.options.cache_dir), source.fingerprint(), pipeline.fingerprint)
    shards = _finished(folder)
    if shards is None:
        with folder.building():
            shards = _finished(folder) or _build(source, pipeline, folder)
    if any(shard.fast_path_failed for shard in shards):
        warnings.warn("The fast path disagreed with the reference, so it is not used.", stacklevel=4)
        return build_dataset(source, pipeline.with_options(fast=False), watch_shift=watch_shift)
    report = Report.merge(shard.report.from_source(source.names[shard.part]) for shard in shards)
    _require_examples(report, ", ".join(source.names[:3]))
    for note, count in report.notes.items():
        if note.startswith("lost_") or note == "no_stop_token":
            warnings.warn(f"In {count:,} of {report.rows_kept:,} rows, {NOTES[note]}.", stacklevel=4)
    return _open(folder, shards, report, watch_shift)


def _finished(folder: CacheFolder) -> list[Shard] | None:
    manifest = folder.read_record("manifest")
    if manifest is None:
        return None
    shards = [shard for number in range(manifest[0]) if (shard := folder.read_shard(number))]
    return shards if len(shards) == manifest[0] else None


@dataclass
class _ShardTask:
    pipeline: Pipeline
    folder: CacheFolder

    def __call__(self, number: int, chunk: Any) -> Shard | SFTDataError:
        shard = self.folder.read_shard(number)
        if shard is None:
            try:
                examples, _, report = self.pipeline.encode_chunk(chunk)
            except SFTDataError as error:
                return error
            shard = Shard(chunk.part, Report.merge([report]), self.pipeline.fast_path_failed)
            table = rows_table(examples, self.pipeline.options, self.pipeline.tokenizer.vocabulary.pad_id)
            self.folder.write_shard(number, table, shard)
        return shard


def _build(source: Source, pipeline: Pipeline, folder: CacheFolder) -> list[Shard]:
    if pipeline.date:
        # The first run's date stays, so that a job resumed tomorrow finds the same data.
        pinned = folder.read_record("date") or [pipeline.date]
        folder.write_record("date", pinned)
        pipeline.date = pinned[0]
    shards: list[Shard] = []
    problems: list[Problem] = []
    patience = _CHUNKS_AFTER_A_FAULT
    with closing(map_chunks(_ShardTask(pipeline, folder), source, pipeline.options, "Preparing")) as results:
        for result in results:
            if isinstance(result, Shard):
                shards.append(result)
            elif result.problems:
                problems += result.problems
            else:
                raise result
            patience -= bool(problems)
            if len(problems) >= _PROBLEMS_WANTED or not patience:
                break
    if problems:
        raise refusal(problems)
    if shards and not folder.shard_path(len(shards) - 1).exists():
        raise SFTDataError(f"Workers wrote to {folder.path}, but not here. Use a cache_dir that every node shares.")
    folder.write_record("manifest", [len(shards)])
    return shards


def _require_examples(report: Report, name: str) -> None:
    if not report.rows_read:
        raise SFTDataError(f"{name} is empty: it has no rows. Check the source and the split.")
    if not report.rows_kept:
        raise NoSupervisionError(
            f"{name} has no supervised token: all {report.rows_read:,} rows were dropped ({report.reasons}). "
            f"The first was {report.dropped[0]}",
            report.dropped,
        )


def _open(folder: CacheFolder, shards: list[Shard], report: Report, watch_shift: bool) -> "Dataset":
    from datasets import Dataset, DatasetInfo
    from datasets.table import ConcatenationTable, MemoryMappedTable

    from nemo_sft.store.double_shift import ShiftedDataset

    paths = [folder.shard_path(number) for number, shard in enumerate(shards) if shard.report.examples]
    table = ConcatenationTable.from_blocks([[MemoryMappedTable.from_file(str(path))] for path in paths])
    kind = ShiftedDataset if watch_shift else Dataset
    return kind(table, info=DatasetInfo(description=report.to_json()), fingerprint=folder.key)
