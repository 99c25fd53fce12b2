"""From what a user passes as a split to its plan. Both trainers share this."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias

from datasets import Dataset
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import Subset

from nemo_sft.batching.layouts import HuggingFaceLayout, Layout, TreeLayout
from nemo_sft.core.errors import OptionError
from nemo_sft.core.labels import WEIGHTS_KEY
from nemo_sft.core.options import TABLE, Options, require_choice, require_count
from nemo_sft.core.pairs import ID_KEYS, SIDE_MASK_KEYS, WOULD_TRAIN_REJECTED
from nemo_sft.factories import prepare_examples, prepare_pairs
from nemo_sft.loading.by_source import StreamsBySource, TablesBySource, names_sources
from nemo_sft.loading.mixture import Ingredient, Mixture, as_ingredient
from nemo_sft.loading.pairs import holds_pairs
from nemo_sft.loading.plans import TablePlan
from nemo_sft.loading.prepared import PreparedSource
from nemo_sft.loading.stream_plan import StreamPlan
from nemo_sft.packing.schedule import PackingRules
from nemo_sft.packing.trees import DEFAULT_GROUP_SIZE
from nemo_sft.pipeline.pairs import pair_options
from nemo_sft.pipeline.stream import Stream
from nemo_sft.sources.sources import SourceInput
from nemo_sft.store.applied_scaling import SCALING_OPTIONS, applied_scaling, ignores_weights, without_applied
from nemo_sft.store.dataset_view import indexed_table, table_of
from nemo_sft.store.imported import ImportedTable
from nemo_sft.store.pairs import indexed_pairs
from nemo_sft.store.stored import StoredTable
from nemo_sft.store.stream_view import stream_of
from nemo_sft.tokenization.loading import LoadedTokenizer

_log = logging.getLogger("nemo_sft")

BUFFER_SIZE = 20_000
# What a trainer takes as a split. A mapping is a source with options of its own.
SplitInput: TypeAlias = SourceInput | Mixture | Ingredient | Mapping[str, object] | TorchDataset
# With any of these, even prepared rows go through the pipeline, which applies them.
_OPTIONS_TO_APPLY = {
    "split",
    "limit",
    "mask_alignment",
    "seq_length",
    "overflow",
    "skipped_tokens",
    "on_unsupervised",
    "on_invalid",
    *SCALING_OPTIONS,
}


class MissingTokenizerError(OptionError):
    """A split is not prepared yet, and there is no tokenizer to prepare it with."""


class SplitPlanner:
    """The data settings of one training run, checked when it is made."""

    def __init__(
        self,
        tokenizer: LoadedTokenizer | None,
        *,
        seq_length: int | None,
        packing: bool | Literal["first_fit"],
        layout: Layout,
        shuffle: bool,
        seed: int,
        buffer_size: int,
        options: Mapping[str, Any],
        max_segments: int | None = None,
        share_prefixes: bool = False,
        max_group_size: int | None = DEFAULT_GROUP_SIZE,
        adapt: Callable[[Any, dict[str, Any]], tuple[Any, dict[str, Any]]] | None = None,
        cut_token_rows: bool = False,
        takes_pairs: bool = False,
    ) -> None:
        """`adapt` has the last word on each source and its options."""
        require_choice("packing", packing, (True, "first_fit", False))
        require_choice("shuffle", shuffle, (True, False))
        if seq_length is not None:
            seq_length = layout.require_width(seq_length) if packing else require_count("seq_length", seq_length)
        if max_segments is not None and not packing:
            raise OptionError("max_segments caps the examples in a pack, so it does not apply with packing=False.")
        _require_sharable(share_prefixes, max_group_size, packing)
        if share_prefixes:
            layout = TreeLayout.of(layout)
        self.rules = PackingRules(
            capacity=seq_length,
            packing="first_fit" if packing == "first_fit" else bool(packing),
            shuffle=bool(shuffle),
            seed=require_count("seed", seed, minimum=0),
            max_segments=None if max_segments is None else require_count("max_segments", max_segments),
            share_prefixes=bool(share_prefixes),
            max_group_size=None if max_group_size is None else require_count("max_group_size", max_group_size),
        )
        self._buffer_size = require_count("buffer_size", buffer_size)
        self.tokenizer, self._layout, self._options = tokenizer, layout, options
        self._adapt, self._cut_token_rows, self._takes_pairs = adapt, cut_token_rows, takes_pairs

    def prepare(
        self, split: SplitInput, name: str, *, quiet: bool = False, training: bool = True
    ) -> dict[str, PreparedSource]:
        """Each source's examples, by name. Only this step writes, and it writes only what the cache lacks."""
        if names_sources(split):
            raise OptionError(
                f"The {name} split is a mapping without 'source'. For several sources, pass Mixture({{name: source}}); "
                "for columns, datasets.Dataset.from_dict(...); for a single row, a list that holds it."
            )
        parts = split.parts if isinstance(split, Mixture) else {name: as_ingredient(split)}
        if not isinstance(split, Mixture) and parts[name].weight is not None:
            raise OptionError(f"The {name} split has a weight, which means something only in a Mixture.")
        with warnings.catch_warnings(action="ignore" if quiet else None):
            sources = {name: self._prepared(name, part, quiet, training) for name, part in parts.items()}
        if len({source.holds_pairs for source in sources.values()}) > 1:
            pairs = [name for name, source in sources.items() if source.holds_pairs]
            raise OptionError(
                f"Of the {name} split's sources, only {pairs} hold preference pairs, and a batch holds either pairs or "
                "single examples. Give each kind a DataModule of its own."
            )
        return sources

    def plan(
        self,
        split: SplitInput,
        sources: Mapping[str, PreparedSource],
        batch_size: int,
        *,
        training: bool,
        num_workers: int,
        quiet: bool,
        packing: bool | None = None,
    ) -> TablePlan | StreamPlan:
        """Plan the first epoch, checking the rows that have no index. Evaluation takes each example once."""
        # In evaluation, shuffling serves only to group padded rows by length.
        rules = self.rules
        if packing is not None:
            rules = replace(rules, packing=packing, share_prefixes=rules.share_prefixes and packing)
        rules = replace(rules, batch_size=batch_size, shuffle=rules.shuffle and (training or not rules.packing))
        layout, unbounded = self._layout, rules.packing and rules.capacity is None
        if not training:
            layout = replace(layout, weighted=False)
        for stream in (source.content for source in sources.values() if isinstance(source.content, Stream)):
            if isinstance(split, Mixture) and not training:
                alone = partial(self.plan, training=False, num_workers=num_workers, quiet=quiet, packing=packing)
                parts = {name: alone(split.parts[name], {name: each}, batch_size) for name, each in sources.items()}
                return StreamsBySource(parts, rules, layout)
            if isinstance(split, Mixture):
                raise OptionError("A Mixture needs its sources' sizes, so it cannot stream. Drop streaming=True.")
            if unbounded:
                raise OptionError("Packing a stream needs a seq_length.")
            if training and stream.pipeline.options.reweighs:
                layout = layout.for_weights()
            return StreamPlan(
                stream, rules, layout, buffer_size=self._buffer_size, num_workers=num_workers, quiet=quiet
            )
        mixed, keep_last = isinstance(split, Mixture), layout.needs_untrained_last_token
        tables = {name: source.table(name, in_mixture=mixed, keep_last=keep_last) for name, source in sources.items()}
        if training and any(table.weight_sums is not None for table in tables.values()):
            layout = layout.for_weights()
        if unbounded:
            longest = max(int(layout.slots(table.lengths, table.known_lengths).max()) for table in tables.values())
            rules = replace(rules, capacity=longest + -longest % (layout.pad_to_multiple_of or 1))
        if not isinstance(split, Mixture):
            return TablePlan(tables, rules, layout)
        return TablePlan(tables, rules, layout, split) if training else TablesBySource(tables, rules, layout)

    def _prepared(self, name: str, part: Ingredient, quiet: bool, training: bool) -> PreparedSource:
        source, options = _from_torch(part.source), {**self._options, **part.options}
        if holds_pairs(source):
            return self._prepared_pairs(name, source, options, quiet)
        if self._adapt is not None:
            source, options = self._adapt(list(source) if isinstance(source, Iterator) else source, options)
        if (stream := stream_of(source)) is not None:
            return PreparedSource(_scaled_stream(stream, options, training))
        options = without_applied(options, source) if training else _for_evaluation(options, source, name)
        prepared = isinstance(source, Dataset) and ImportedTable.accepts(source)
        if prepared and WEIGHTS_KEY in source.column_names and ignores_weights(options):
            source = source.remove_columns(WEIGHTS_KEY)
        if prepared and not _OPTIONS_TO_APPLY & options.keys() and not self._needs_cutting(source):
            return PreparedSource(source)
        if self.tokenizer is None:
            raise MissingTokenizerError("This data is not prepared yet, so it needs a tokenizer (processing_class).")
        if _holds_token_ids(source) and "seq_length" not in options and not self._cut_token_rows:
            # Like a prepared dataset, they are cut only on request. "nemo" holds one token more, so its plan judges.
            options.setdefault("overflow", "error" if self._layout.last_token_takes_a_cell else "keep")
        options.setdefault("seq_length", self.rules.capacity)
        if self._layout.needs_untrained_last_token:
            options["shift_labels"] = False
        if quiet:
            options["progress"] = False
        examples = prepare_examples(source, self.tokenizer, **options)
        if not quiet and isinstance(examples, StoredTable):
            _log_losses(name, examples)
        return PreparedSource(examples, indexed_table(source) if prepared else None)

    def _prepared_pairs(self, name: str, source: Any, options: dict[str, Any], quiet: bool) -> PreparedSource:
        if not self._takes_pairs or self.tokenizer is None:
            raise OptionError(f"{name} holds preference pairs, and this trainer {WOULD_TRAIN_REJECTED}")
        if not isinstance(self._layout, HuggingFaceLayout):
            raise OptionError(
                f'{name} holds preference pairs, which need layout="hf". A trainer of layout="{self._layout.name}" '
                "would learn the rejected sides too."
            )
        pair_options(Options(**options))
        indexed = indexed_pairs(source) if isinstance(source, Dataset) else None
        if indexed is not None and not _OPTIONS_TO_APPLY & options.keys():
            return PreparedSource(source, holds_pairs=True)
        if isinstance(source, Dataset) and source.format["type"] != "custom":
            source = source.select_columns([key for key in (*ID_KEYS, *SIDE_MASK_KEYS) if key in source.column_names])
        examples = prepare_pairs(source, self.tokenizer, **options | ({"progress": False} if quiet else {}))
        if not quiet:
            _log_losses(name, examples)
        return PreparedSource(examples, indexed, holds_pairs=True)

    def _needs_cutting(self, prepared: Dataset) -> bool:
        limit = self.rules.capacity if self._cut_token_rows else None
        return limit is not None and table_of(prepared).known_lengths.max() > limit


def _log_losses(name: str, examples: StoredTable) -> None:
    """The caller never sees these examples, so is told here what their report would say."""
    if examples.report.rows_dropped or examples.report.rows_truncated:
        _log.warning("Some rows of %s were dropped or cut.\n%s", name, examples.report)


def _for_evaluation(options: Mapping[str, Any], source: object, name: str) -> dict[str, Any]:
    """Evaluation counts the same targets whatever the prompt weighs in training."""
    if any("prompt_weight" in each for each in applied_scaling(source)):
        warnings.warn(
            f"{name} was prepared with prompt_weight, so its prompts are targets, and count in full in its loss. For "
            "the loss of the replies alone, prepare it without, and pass prompt_weight to the trainer instead.",
            stacklevel=2,
        )
    return {option: value for option, value in options.items() if option not in SCALING_OPTIONS}


def _scaled_stream(stream: Stream, options: Mapping[str, Any], training: bool) -> Stream:
    """A stream is encoded as it is read, so it can still take the trainer's scaling, or lose its own."""
    own = stream.pipeline.options
    wanted = {
        name: options.get(name, getattr(own, name)) if training else TABLE[name].default for name in SCALING_OPTIONS
    }
    if all(value == getattr(own, name) for name, value in wanted.items()):
        return stream
    return replace(stream, pipeline=stream.pipeline.with_options(**wanted))


def _require_sharable(share_prefixes: bool, max_group_size: int | None, packing: bool | str) -> None:
    require_choice("share_prefixes", share_prefixes, (True, False))
    if share_prefixes and (not packing or packing == "first_fit"):
        raise OptionError(
            f"share_prefixes=True chooses which examples meet in a pack, so it does not work with packing={packing!r}. "
            "Pass packing=True (an SFTConfig's default is False, and a PaddingCollator implies it), "
            "or leave out share_prefixes."
        )
    if not share_prefixes and max_group_size not in (None, DEFAULT_GROUP_SIZE):
        raise OptionError("max_group_size applies only with share_prefixes=True. Pass that too, or leave it out.")


def _from_torch(source: Any) -> Any:
    """A torch dataset, such as `random_split` gives, as a source. Anything else is returned as it is."""
    if isinstance(source, Subset) and isinstance(whole := _from_torch(source.dataset), Dataset):
        return whole.select([int(index) for index in source.indices])
    if isinstance(source, TorchDataset) and isinstance(source, Sized):
        return [source[index] for index in range(len(source))]
    return source


def _holds_token_ids(source: object) -> bool:
    first = source[0] if isinstance(source, Dataset | list | tuple) and len(source) else None
    return isinstance(first, Mapping) and "input_ids" in first
