"""One source of a split: which options apply to it, and its examples once they are applied."""

import json
import logging
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, DatasetDict
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import Subset

from nemo_sft.batching.layouts import HuggingFaceLayout, Layout
from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.core.examples import Origins
from nemo_sft.core.labels import ID_KEYS, PROMPT_KEY, SIDE_MASK_KEYS, WEIGHTS_KEY, WOULD_TRAIN_REJECTED
from nemo_sft.core.options import TABLE, Options, Stage, defaults_of, names_at
from nemo_sft.encoding.tasks.base import TOKEN_IDS
from nemo_sft.encoding.tasks.pairs import pair_options
from nemo_sft.encoding.token_rows import MASK_KEYS
from nemo_sft.factories import prepare_examples, prepare_pairs, prepare_with_rows
from nemo_sft.formats.values import fold_name
from nemo_sft.formats.weights import ROW_WEIGHTS
from nemo_sft.loading.mixture import SourceSpec
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.stream import Stream
from nemo_sft.sources.sources import Source, open_source, unusable_options
from nemo_sft.store.dataset_view import PreparedDataset, indexed_pairs, indexed_table, read_report, table_of
from nemo_sft.store.description import (
    SCALING_OPTIONS,
    applied_scaling,
    ignores_weights,
    stored_description,
    without_applied,
)
from nemo_sft.store.groups import place_keys
from nemo_sft.store.imported import ImportedTable
from nemo_sft.store.public_rows import stream_dataset, stream_of
from nemo_sft.store.stored import StoredTable
from nemo_sft.store.tables import ExampleTable, Relabelled

_log = logging.getLogger("nemo_sft")

# What errors call sources that have no name of their own.
_UNNAMED = ("list", "dataset")

# Given a source and its options, it returns the source to prepare, its options, and defaults for the others.
Adapter = Callable[[Any, dict[str, Any]], tuple[Any, dict[str, Any], dict[str, Any]]]


class Preparation(NamedTuple):
    """What a run asks of each source that it prepares."""

    # Called only if the source needs a tokenizer.
    tokenizer: Callable[[], Any]
    seq_length: int | None
    layout: Layout
    training: bool
    quiet: bool
    takes_pairs: bool
    adapt: Adapter | None
    # Whether rows will be held out, and the column that names their groups.
    holds_out: bool = False
    group_column: str | None = None

    def keeping_groups(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"keep_columns": [self.group_column]} if self.group_column else options


class PreparedSource(NamedTuple):
    """A source once nothing is left to encode ahead of training."""

    content: StoredTable | Dataset | Stream
    # The prepared dataset that was put through the pipeline again to make it, if one was.
    made_from: ExampleTable | None = None
    holds_pairs: bool = False
    # As for `StreamPlan`.
    known_by: Pipeline | None = None
    # As for `SourceRows`, if rows will be held out.
    text: tuple[Source, Options] | None = None

    def column(self, name: str) -> list[Any] | None:
        """Each example's value in a column that was kept, or None if there is no such column."""
        content = self.content
        if isinstance(content, StoredTable):
            shards = (content.shard(number) for number in np.flatnonzero(np.diff(content.shard_starts)).tolist())
            return [value for _, _, kept in shards if kept for value in kept[name].to_pylist()] or None
        if not isinstance(content, Dataset) or not (own := _named_like(name, content.column_names)):
            return None
        values = content.with_format("arrow", own[:1])[:][own[0]].to_pylist()
        return [value for value in values for _ in range(1 + self.holds_pairs)]

    def report(self) -> Report:
        if isinstance(self.content, Stream):
            raise SFTDataError("A stream has no report. It warns of each kind of loss as it meets it.")
        return self.content.report if isinstance(self.content, StoredTable) else read_report(self.content)

    def table(self, name: str, *, in_mixture: bool, keep_last: bool) -> ExampleTable:
        table: ExampleTable
        if isinstance(self.content, StoredTable):
            table = self.content
        else:
            pairs = self.holds_pairs and indexed_pairs(self.content)
            table = pairs or table_of(self.content, name, keep_last=keep_last)
        if self.made_from is not None:
            table = Relabelled(table, partial(_traced_through, self.made_from, 2 if self.holds_pairs else 1))
        return Relabelled(table, partial(_named, name)) if in_mixture else table


class SplitSource:
    """A source as the user gave it, with its own options and those that the trainer has for all sources."""

    def __init__(self, name: str, spec: SourceSpec, shared: Mapping[str, Any]) -> None:
        self.name, self._spec = name, spec
        self._given = {**shared, **spec.options}
        self._options = Options(**self._given)
        # What a look at the rows, or their preparation, has shown.
        self._found_tokens: bool | None = None

    def why_not(self, option: str, *, look: bool = False) -> str | None:
        """Why an option cannot apply to this source, or None if it can.

        Whether files hold text or token ids is not known until they are prepared, and both are then taken to be
        possible. With `look`, their first row is read instead.
        """
        stage, is_stream = TABLE[option].stage, stream_of(self._source) is not None
        if stage is Stage.FILES:
            return "has no file that it is for" if option in self._unusable_file_options else None
        if stage is Stage.OUTPUT:
            # A trainer takes only shift_labels. False gives an untrained last token a cell, and True leaves it out.
            if option != "shift_labels" or ((is_stream or self._holds_pairs) and not self._options.shift_labels):
                return "becomes batches, and that option shapes the rows of a factory's dataset"
        elif option == "streaming":
            return "is prepared already" if self._is_used_as_it_is(self._applicable(but=option)) else None
        elif option == "mask_alignment":
            if is_stream or self._holds_pairs or self._holds_tokens(look) is False:
                return "has no labels or loss_mask from elsewhere"
        elif stage is Stage.TEXT and self._holds_tokens(look):
            if option == "loss_on" and self._options.loss_on == "full" and not (is_stream or self._has_targets):
                return None
            if is_stream or option in self._options.only_for_text:
                return "is tokenised already"
        return None

    def prepare(self, run: Preparation) -> PreparedSource:
        """Only this step writes, and it writes only what the cache lacks."""
        self._require_own_options(look=False)
        options = self._applicable()
        try:
            prepared = self._prepared(options, run)
        except OptionError:
            # Looking first would slow every warm start, so the pipeline may be the one to find that an option is idle.
            if (fewer := self._applicable(look=True)) == options:
                raise
            self._require_own_options(look=True)
            options = fewer
            prepared = self._prepared(options, run)
        if isinstance(prepared.content, StoredTable):
            self._found_tokens = set(prepared.content.report.formats) == {"token ids"}
        idle = {name: value for name, value in self._given.items() if name not in options}
        if idle and isinstance(prepared.content, Stream) and stream_of(self._source) is None:
            # Checkpoints know a stream by all the options that it was given, applicable or not.
            prepared = prepared._replace(known_by=prepared.content.pipeline.with_options(**idle))
        self._require_own_options(look=True)
        return prepared

    def prepare_held_out(self, run: Preparation) -> PreparedSource | None:
        """The training source as it is evaluated, if that gives other targets: `prompt_weight` adds the prompts'."""
        _for_evaluation({}, self._source, self.name)
        if not self._options.prompt_weight:
            return None
        with warnings.catch_warnings(action="ignore"):  # The training split has given them all.
            return self.prepare(run._replace(training=False, quiet=True, holds_out=False, group_column=None))

    def row_keys(self, prepared: PreparedSource, table: ExampleTable) -> np.ndarray | None:
        """For each example, a number that all examples of its source row share; None if that is no longer known."""
        keys, source, per_row = place_keys(table), self._source, 1 + prepared.holds_pairs
        reports = Report.all_in(stored_description(source))
        if not any(report.examples > per_row * report.rows_kept for report in reports):
            # Datasets that were joined may have the same origins.
            return np.arange(len(table)) // per_row if isinstance(prepared.content, Dataset) else keys
        if isinstance(source, Dataset) and (prepared.made_from or prepared.content is source) and indexed_table(source):
            return keys
        known = source.source_rows() if isinstance(source, PreparedDataset) else None
        return None if known is None or known.min() < 0 else known[keys]

    def _require_own_options(self, *, look: bool) -> None:
        for option in Options(**self._spec.options).changed(*Stage):
            if reason := self.why_not(option, look=look):
                raise refusal(option, {self.name: reason})

    def _applicable(self, *, look: bool = False, but: str = "") -> dict[str, Any]:
        """The given options, without those that cannot apply."""
        idle = [name for name in self._options.changed(*Stage) if name == but or self.why_not(name, look=look)]
        return {name: value for name, value in self._given.items() if name not in idle}

    @cached_property
    def _source(self) -> Any:
        source = _from_torch(self._spec.source)
        return list(source) if isinstance(source, Iterator) else source

    @cached_property
    def _is_files(self) -> bool:
        """A path, URL, glob or hub name, or several."""
        source = self._source
        if isinstance(source, Collection) and not isinstance(source, str | Mapping | Dataset):
            source = next(iter(source), None)
        return isinstance(source, str | os.PathLike)

    @cached_property
    def _unusable_file_options(self) -> list[str]:
        return unusable_options(self._source, self._options) if self._is_files else names_at(Stage.FILES)

    @cached_property
    def _holds_pairs(self) -> bool:
        return _holds_pairs(self._source)

    def _holds_tokens(self, look: bool) -> bool | None:
        """Whether the rows reach the pipeline as token ids, or None if that is not known."""
        if stream_of(self._source) is not None or self._found_tokens is not None:
            return self._found_tokens is not False
        if self._options.transform is not None:  # It may turn text into ids, or ids into text.
            return None
        if self._holds_pairs:
            return True
        if look or (_is_in_memory(self._source) and not self._is_files):
            return "input_ids" in self._first_columns if self._first_columns else None
        return None

    @property
    def _has_targets(self) -> bool:
        return not self._first_columns.isdisjoint({"labels", PROMPT_KEY, *MASK_KEYS})

    @cached_property
    def _first_columns(self) -> set[str]:
        """The columns in which the first row has a value. Any fault of the source is left for the pipeline to name."""
        row: Any = None
        if _is_in_memory(self._source) and not self._is_files:
            row = self._source[0]
        else:
            usable = [name for name in self._options.changed(Stage.FILES) if name not in self._unusable_file_options]
            opening = {name: getattr(self._options, name) for name in ("split", *usable, *names_at(Stage.RUNNING))}
            with suppress(SFTDataError), warnings.catch_warnings(action="ignore"):
                _, row = next(next(open_source(self._source, Options(**opening)).chunks()).rows())
        return {name for name, value in row.items() if value is not None} if isinstance(row, Mapping) else set()

    def _is_used_as_it_is(self, options: Mapping[str, Any]) -> bool:
        """Whether the source is a prepared dataset, to which the pipeline would have nothing to apply."""
        if not isinstance(source := self._source, Dataset):
            return False
        is_prepared = indexed_pairs(source) is not None if self._holds_pairs else ImportedTable.accepts(source)
        # Such a dataset's other columns are not read anyway, so `ignore` changes nothing.
        changed = set(Options(**options).changed(Stage.ROWS, Stage.TEXT, Stage.EXAMPLES)) - {"ignore"}
        return is_prepared and not changed and options.get("shift_labels") is not False

    def _prepared(self, options: dict[str, Any], run: Preparation) -> PreparedSource:
        if run.quiet:
            options = options | {"progress": False}
        if self._holds_pairs:
            return self._prepared_pairs(options, run)
        source, options, implied = run.adapt(self._source, options) if run.adapt else (self._source, options, {})
        if (stream := stream_of(source)) is not None:
            return _prepared_stream(stream, options, implied, run)
        options = without_applied(options, source) if run.training else _for_evaluation(options, source, self.name)
        is_prepared = isinstance(source, Dataset) and ImportedTable.accepts(source)
        if is_prepared and WEIGHTS_KEY in source.column_names and ignores_weights(options):
            source = source.remove_columns(WEIGHTS_KEY)
        if self._is_used_as_it_is(options):
            limit = run.seq_length if "overflow" in implied else None
            if limit is None or table_of(source).known_lengths.max() <= limit:
                return PreparedSource(source)
        options = implied | options
        if _is_in_memory(source) and "seq_length" not in options and _has_ids(source[0]):
            # Like a prepared dataset, they are cut only on request. "nemo" holds one token more, so its plan judges.
            options.setdefault("overflow", "error" if run.layout.last_token_takes_a_cell else "keep")
        options.setdefault("seq_length", run.seq_length)
        if run.layout.needs_untrained_last_token:
            options["shift_labels"] = False
        examples, rows = prepare_with_rows(source, run.tokenizer(), **run.keeping_groups(options))
        self._log_losses(examples, run)
        is_text = isinstance(examples, StoredTable) and TOKEN_IDS not in examples.report.formats
        text = (rows, Options(**options)) if run.holds_out and is_text and not options.get("preprocessing") else None
        return PreparedSource(examples, indexed_table(source) if is_prepared else None, text=text)

    def _prepared_pairs(self, options: dict[str, Any], run: Preparation) -> PreparedSource:
        if not run.takes_pairs:
            raise OptionError(f"{self.name} holds preference pairs, and this trainer {WOULD_TRAIN_REJECTED}")
        if not isinstance(run.layout, HuggingFaceLayout):
            raise OptionError(
                f'{self.name} holds preference pairs, which need layout="hf". A trainer of '
                f'layout="{run.layout.name}" would learn the rejected sides too.'
            )
        pair_options(Options(**options))
        source, indexed = self._source, None
        # A pair cannot carry a weight, so the pipeline must see one to refuse it.
        columns = source.column_names if isinstance(source, Dataset) else ()
        weights = [name for name in columns if fold_name(name) in ROW_WEIGHTS]
        if not weights and self._is_used_as_it_is(options):
            return PreparedSource(source, holds_pairs=True)
        if isinstance(source, Dataset) and source.format["type"] != "custom":
            indexed = indexed_pairs(source)
            if options.get("transform") is None:
                used = (*ID_KEYS, *SIDE_MASK_KEYS, *weights, *_named_like(run.group_column, columns))
                source = source.select_columns([key for key in used if key in columns])
        if options.get("overflow") is not None:
            options = {"seq_length": run.seq_length} | options
        examples = prepare_pairs(source, run.tokenizer(), **run.keeping_groups(options))
        self._log_losses(examples, run)
        return PreparedSource(examples, indexed, holds_pairs=True)

    def _log_losses(self, examples: StoredTable | Stream, run: Preparation) -> None:
        """The caller never sees these examples, so is told here what their report would say."""
        if isinstance(examples, StoredTable) and not run.quiet:
            report = examples.report
            if report.rows_dropped or report.rows_truncated:
                _log.warning("Some rows of %s were dropped or cut.\n%s", self.name, report)


def refusal(option: str, reasons: Mapping[str, str]) -> OptionError:
    """The error for an option that applies to none of these sources. `reasons` are those of `why_not`, by source."""
    causes = [f"{name!r} {reason}" for name, reason in reasons.items()]
    listed = "; ".join(causes[:3]) + ("; and so on" if causes[3:] else "")
    return OptionError(
        f"The option {option} does not apply: {listed}. Leave it out here. If the data is prepared by a factory, such "
        "as make_sft_dataset, pass it there."
    )


def _prepared_stream(
    stream: Stream, given: Mapping[str, Any], implied: Mapping[str, Any], run: Preparation
) -> PreparedSource:
    """A ready stream is encoded as it is read, so its pipeline can still take the trainer's options."""
    own, options = stream.pipeline.options, Options(**given)
    changes = {name: given[name] for name in options.changed(Stage.ROWS, Stage.EXAMPLES)}
    # The stream has opened its source, so these choose among the rows that it gives.
    choice = {name: changes.pop(name) for name in ("split", "limit", "transform") if name in changes}
    for name in changes.keys() & {"skipped_tokens", "ignore"}:
        changes[name] = [*(getattr(own, name) or ()), *getattr(options, name)]
    scaling = {name: given.get(name, getattr(own, name)) for name in SCALING_OPTIONS}
    changes |= scaling if run.training else defaults_of(*SCALING_OPTIONS)
    if own.but(**changes) != own:
        stream = replace(stream, pipeline=stream.pipeline.with_options(**changes))
    # The bound is the width of a pack, which a checkpoint holds anyway.
    unbounded, overflow = stream.pipeline, changes.get("overflow") or implied.get("overflow")
    if overflow and run.seq_length and "seq_length" not in changes and (own.seq_length or math.inf) > run.seq_length:
        stream = replace(stream, pipeline=unbounded.with_options(seq_length=run.seq_length, overflow=overflow))
    if not choice:
        return PreparedSource(stream, known_by=unbounded)
    rows = stream_dataset(replace(stream, pipeline=stream.pipeline.with_options(shift_labels=False, pad=False)))
    return PreparedSource(
        prepare_examples(rows, unbounded.tokenizer, streaming=True, mask_alignment="aligned", **choice)
    )


def _for_evaluation(options: Mapping[str, Any], source: object, name: str) -> dict[str, Any]:
    """The options without those that scale weights, since evaluation takes the plain mean over targets."""
    if any("prompt_weight" in each for each in applied_scaling(source)):
        warnings.warn(
            f"{name} was prepared with prompt_weight, so its prompts are targets, and count in full in its loss. For "
            "the loss of the replies alone, prepare it without, and pass prompt_weight to the trainer instead.",
            stacklevel=2,
        )
    return {option: value for option, value in options.items() if option not in SCALING_OPTIONS}


def _from_torch(source: Any) -> Any:
    """A torch dataset, such as `random_split` gives, as a source. Anything else is returned as it is."""
    if isinstance(source, Subset) and isinstance(whole := _from_torch(source.dataset), Dataset):
        return whole.select([int(index) for index in source.indices])
    if isinstance(source, TorchDataset) and isinstance(source, Sized):
        return [source[index] for index in range(len(source))]
    return source


def _is_in_memory(source: Any) -> bool:
    return isinstance(source, Dataset | list | tuple) and len(source) > 0


def _named_like(name: str | None, columns: Collection[str]) -> list[str]:
    return [column for column in columns if name and fold_name(column) == fold_name(name)]


def _has_ids(row: object) -> bool:
    return isinstance(row, Mapping) and "input_ids" in row


def _holds_pairs(source: Any) -> bool:
    """Whether the source has the rows of `make_preference_dataset`, in memory or in a folder of `save_to_disk`."""
    columns: Any = ()
    if isinstance(source, DatasetDict):
        return any(map(_holds_pairs, source.values()))
    if isinstance(source, Dataset):
        columns = source.column_names
    elif isinstance(source, list | tuple) and source and isinstance(source[0], Mapping):
        columns = source[0]
    elif isinstance(source, str | os.PathLike):
        columns = _saved_columns(Path(os.path.expanduser(source)))
    return set(ID_KEYS).issubset(columns) and "input_ids" not in columns


def _saved_columns(folder: Path) -> Any:
    """The columns of a saved dataset. Any fault of the folder is left for its reader to name."""
    try:
        if (folder / "dataset_dict.json").is_file():
            folder /= json.loads((folder / "dataset_dict.json").read_bytes())["splits"][0]
        return dict(json.loads((folder / "dataset_info.json").read_bytes())["features"])
    except (OSError, ValueError, LookupError, TypeError):
        return ()


def _traced_through(earlier: ExampleTable, per_row: int, origins: Origins) -> Origins:
    return earlier.origins_of(origins.places[:, 1] * per_row)


def _named(name: str, origins: Origins) -> Origins:
    return Origins([name if each in _UNNAMED else each for each in origins.names], origins.places)
