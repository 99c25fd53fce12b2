"""The data of one run, for both trainers: its splits, their plans and loaders, and the place of training among them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from datasets import Dataset
from torch.utils.data import Dataset as TorchDataset

from nemo_sft.batching.layouts import Layout, TreeLayout
from nemo_sft.core.errors import OptionError, Origin, SFTDataError
from nemo_sft.core.options import Options, Stage, require_choice, require_count
from nemo_sft.loading.form import Form, SplitFacts
from nemo_sft.loading.holdout import Division, Holdout, training_rows_in
from nemo_sft.loading.interleaving import MixedPlan
from nemo_sft.loading.loader import BatchLoader, TorchLoader
from nemo_sft.loading.mixture import Mixture, SourceShare, SourceSpec, as_source_spec, names_sources
from nemo_sft.loading.plans import Plan, SourcesPlan, StreamPlan, TablePlan
from nemo_sft.loading.position import History
from nemo_sft.loading.preparing import Adapter, Preparation, PreparedSource, SplitSource, refusal
from nemo_sft.loading.run_tokenizer import RunTokenizer
from nemo_sft.loading.units import unit_type
from nemo_sft.packing.schedule import Geometry, Packing, PackingRules, Sharing
from nemo_sft.packing.trees import DEFAULT_GROUP_SIZE
from nemo_sft.pipeline.announcements import warn_of
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.stream import Stream
from nemo_sft.sources.sources import SourceInput
from nemo_sft.store.tables import ExampleTable, joined
from nemo_sft.tokenization.loading import LoadedTokenizer, adapt

BUFFER_SIZE = 20_000
# What a trainer takes as a split. A mapping is a source with options of its own.
SplitInput: TypeAlias = SourceInput | Mixture | SourceSpec | Mapping[str, object] | TorchDataset


class Loop(NamedTuple):
    """How a trainer runs a split at present. The fields that `BatchLoader` has too mean the same."""

    batch_size: int
    geometry: Geometry | None = None
    num_workers: int = 0
    pin_memory: bool = False
    # Whether this rank leaves warnings and progress bars to another.
    quiet: bool = False
    # Whether a training split gives the same batches in every epoch, as an evaluated one does.
    repeats: bool = False
    whole_steps: bool = False
    batch_limit: float = 1.0
    # Whether the loader must be a `DataLoader`.
    needs_data_loader: bool = False


@dataclass(eq=False)
class Split:
    """A split as the user gave it, and what has been made of it so far."""

    name: str
    given: SplitInput
    training: bool
    # The training split whose held-out rows these are. Both are then given the same sources.
    held_from: "Split | None" = None
    sources: dict[str, SplitSource] = field(default_factory=dict)
    prepared: dict[str, PreparedSource] = field(default_factory=dict)
    # The two sides of a training split with `val_size`; and for both splits, their own side's examples by source.
    division: Division | None = None
    sides: dict[str, ExampleTable] = field(default_factory=dict)
    facts: SplitFacts | None = None
    # The form that was chosen for the model, or that a checkpoint has.
    form: Form | None = None
    plan: Plan | None = None

    def take_form(self, form: Form | None) -> None:
        self.form, self.plan = form, self.plan if form == self.form else None


class RunData:
    """Lightning's DataModule and transformers' Trainer each hold one, and tell it only how their loops run.

    The packing arguments are those of `SFTDataModule`. Those that are None give plain packs, unless a split is given
    another form.

    Args:
        tokenizer: Returns the tokenizer. It is called only if some source is not prepared yet.
        options: Those of the option table. Each goes to every source that it applies to, and must apply to some.
        eval_packing: Takes the place of `packing` in evaluation.
        adapter: Has the last word on each source and its options.
        takes_pairs: Whether the trainer's loss can tell the two sides of a preference pair apart.
        holdout: What to hold out of the training split. Pass it to `split` too, for the rows that are held out.
    """

    def __init__(
        self,
        tokenizer: Callable[[], LoadedTokenizer],
        options: Mapping[str, Any],
        *,
        seq_length: int | None,
        packing: Packing | None,
        layout: Layout,
        shuffle: bool,
        seed: int,
        buffer_size: int,
        max_segments: int | None,
        share_prefixes: Sharing | None,
        max_group_size: int | None,
        eval_packing: bool | None = None,
        adapter: Adapter | None = None,
        takes_pairs: bool = False,
        holdout: Holdout | None = None,
    ) -> None:
        require_choice("packing", packing, (None, True, "first_fit", "by_length", False))
        require_choice("shuffle", shuffle, (True, False))
        if seq_length is not None:
            pads = packing is False
            seq_length = require_count("seq_length", seq_length) if pads else layout.require_width(seq_length)
        if max_segments is not None and packing in (False, "by_length"):
            raise OptionError(f"max_segments caps the examples in a pack, so it does not apply with {packing=}.")
        _require_sharable(share_prefixes, max_group_size, packing)
        if (shared := layout.sequence_parallel > 1) and packing in (False, "by_length"):
            raise OptionError(
                f"sequence_parallel shares packs between ranks, so it does not work with {packing=}. Pass packing=True "
                "(an SFTConfig's default is False, and a PaddingCollator implies it)."
            )
        self._layout = TreeLayout.of(layout) if share_prefixes else layout
        self._rules = PackingRules(
            capacity=seq_length,
            shuffle=bool(shuffle),
            seed=require_count("seed", seed, minimum=0),
            max_segments=None if max_segments is None else require_count("max_segments", max_segments),
            max_group_size=None if max_group_size is None else require_count("max_group_size", max_group_size),
        )
        self._packing = True if packing is None and (share_prefixes or max_segments or shared) else _plain(packing)
        self._sharing = _plain(share_prefixes)
        self._buffer_size, self._eval_packing = require_count("buffer_size", buffer_size), eval_packing
        self._tokenizer = RunTokenizer(tokenizer, self._trains_on_ids)
        self._adapter, self._takes_pairs = adapter, takes_pairs
        self._options, self._holdout = options, holdout
        # The fingerprints of each evaluated and trained examples that were compared.
        self._compared: set[tuple[str, ...]] = set()
        # The options that no source is known to take yet.
        self._unapplied = Options(**options).changed(*Stage)
        self._splits: dict[tuple[str, bool], Split] = {}
        self._history = History()
        # A checkpoint's loader state, until training has taken it up.
        self.saved_state: Mapping[str, Any] | None = None
        self._latest_loader: BatchLoader | None = None

    def split(self, name: str, given: SplitInput | Holdout, *, training: bool) -> Split:
        """The split of this name. It is added, or replaced, unless it was given as the same object before."""
        key, held_from = (name, training), None
        if isinstance(given, Holdout):
            held_from = self._splits["train", True]
            given = held_from.given
        if (known := self._splits.get(key)) is None or known.given is not given or known.held_from is not held_from:
            self._splits[key] = Split(name, given, training, held_from)
        return self._splits[key]

    @property
    def splits(self) -> list[Split]:
        return list(self._splits.values())

    def prepare(self, split: Split, *, quiet: bool) -> dict[str, PreparedSource]:
        """Each source's examples, by name. They include both sides of a source that rows are held out of."""
        if split.prepared:
            return split.prepared
        self._require_options_to_apply(look=False)
        # A split's sources share one snapshot, which takes longer to make than a cached source does to open.
        snapshot = cache(lambda: _snapshot(self._tokenizer()))
        run = Preparation(
            snapshot, self._rules.capacity, self._layout, split.training, quiet, self._takes_pairs, self._adapter
        )
        if split.held_from is not None:
            return self._prepare_held_out(split, split.held_from, run)
        if (holdout := self._holdout if split.training else None) is not None:
            run = run._replace(holds_out=True, group_column=holdout.column)
        with warnings.catch_warnings(action="ignore" if quiet else None):
            prepared = {name: source.prepare(run) for name, source in self._sources(split).items()}
        self._require_options_to_apply(look=True)
        if 0 < len(pairs := [name for name, source in prepared.items() if source.holds_pairs]) < len(prepared):
            raise OptionError(
                f"Of the {split.name} split's sources, only {pairs} hold preference pairs, and a batch holds either "
                "pairs or single examples. Give each kind a DataModule of its own."
            )
        if holdout is not None:
            split.division = holdout.divide(split.sources, prepared, self._rules.seed, **self._reading(split))
            split.sides = split.division.trained()
            prepared = {name: source._replace(text=None) for name, source in prepared.items()}
        split.prepared = prepared
        return prepared

    def _prepare_held_out(self, split: Split, whole: Split, run: Preparation) -> dict[str, PreparedSource]:
        division, prepared = self._division(whole, quiet=run.quiet), {}
        for name in division.evaluated:
            with warnings.catch_warnings(action="ignore" if run.quiet else None):
                anew = whole.sources[name].prepare_held_out(run)
            own_name = name if isinstance(split.given, Mixture) else split.name
            prepared[own_name] = anew or whole.prepared[name]
            split.sides[own_name] = division.held(name, anew and anew.table(name, **self._reading(split)))
        split.prepared = prepared
        return prepared

    def _division(self, split: Split, *, quiet: bool) -> Division:
        self.prepare(split, quiet=quiet)
        if split.division is None:
            raise OptionError("No rows are held out. Pass val_size, such as val_size=0.05.")
        return split.division

    def held_out(self, split: Split, *, quiet: bool) -> list[Origin]:
        """The origin of each row that is held out of the training split."""
        return self._division(split, quiet=quiet).origins()

    def _reading(self, split: Split) -> dict[str, bool]:
        """The arguments of `PreparedSource.table`."""
        return {"in_mixture": isinstance(split.given, Mixture), "keep_last": self._layout.needs_untrained_last_token}

    def _sources(self, split: Split) -> dict[str, SplitSource]:
        split = split.held_from or split
        if not split.sources:
            specs = split.given.parts if isinstance(split.given, Mixture) else {split.name: _single_source(split)}
            split.sources = {name: SplitSource(name, spec, self._options) for name, spec in specs.items()}
        return split.sources

    def _require_options_to_apply(self, *, look: bool) -> None:
        """Refuse an option that applies to no source of any split. `look` is that of `SplitSource.why_not`."""
        for option in self._unapplied:
            reasons = {}
            for source in (source for split in self._splits.values() for source in self._sources(split).values()):
                if (reason := source.why_not(option, look=look)) is None:
                    break
                reasons[source.name] = reason
            else:
                raise refusal(option, reasons)
        if look:
            self._unapplied = []

    def report(self, split: Split, *, quiet: bool) -> Report:
        sources = self.prepare(split, quiet=quiet)
        if split.held_from is not None:
            return self._division(split.held_from, quiet=quiet).report_of_held(split.sides)
        whole = Report.merge(source.report() for source in sources.values())
        return whole if split.division is None else split.division.report_of_trained(whole)

    def facts(self, split: Split, *, quiet: bool) -> SplitFacts:
        """What the choice of a split's form depends on. This checks the rows that have no index."""
        if split.facts is None:
            sources, packing, sharing = self.prepare(split, quiet=quiet), self._packing, self._sharing
            if not split.training and self._eval_packing is not None:
                packing, sharing = self._eval_packing, self._eval_packing and sharing
            streams = {name: source.content for name, source in sources.items() if isinstance(source.content, Stream)}
            tables = split.sides or {
                name: source.table(name, **self._reading(split))
                for name, source in sources.items()
                if name not in streams
            }
            pairs = any(source.holds_pairs for source in sources.values())
            split.facts = SplitFacts(tables, streams, pairs, self._layout, self._rules, packing, sharing)
            if not quiet:
                self._warn_of_training_rows()
        return split.facts

    def _warn_of_training_rows(self) -> None:
        """Compare each split that the user gave to evaluate with the training split, once both are open."""
        opened = [(split, list(split.facts.tables.values())) for split in self.splits if split.facts]
        trained = next((tables for split, tables in opened if split.training), [])
        for split, tables in opened:
            if not (trained and tables) or split.training or split.held_from:
                continue
            if (key := tuple(table.fingerprint for table in (*tables, *trained))) not in self._compared:
                self._compared.add(key)
                if warning := training_rows_in(split.name, joined(tables), joined(trained)):
                    warn_of(warning)

    def plan(self, split: Split, loop: Loop) -> Plan:
        """This plans the first epoch."""
        # The batch-size finders of both trainers change the size.
        if split.plan is None or split.plan.rules.batch_size != loop.batch_size:
            split.plan = self._new_plan(split, loop)
        return split.plan

    def _new_plan(self, split: Split, loop: Loop) -> Plan:
        sources, facts = self.prepare(split, quiet=loop.quiet), self.facts(split, quiet=loop.quiet)
        tables, streams = facts.tables, facts.streams
        mixture = split.given if isinstance(split.given, Mixture) else None
        rules, layout = facts.rules_and_layout(split.form or facts.plain_form)
        rules = replace(rules, batch_size=loop.batch_size)
        if not split.training:
            # Shuffling serves only to group padded rows by length.
            rules, layout = replace(rules, shuffle=rules.shuffle and not rules.packing), replace(layout, weighted=False)
        elif any(each.pipeline.options.reweighs for each in streams.values()) or any(
            table.weight_sums is not None for table in tables.values()
        ):
            layout = layout.for_weights()
        if any(table.image_slots is not None for table in tables.values()):
            layout.require_room_for_images()
        units = unit_type(rules, pairs=facts.holds_pairs)
        if split.training and not streams:
            from_factory = any(isinstance(each.content, Dataset) or each.made_from for each in sources.values())
            return TablePlan(tables, rules, layout, units, mixture, from_factory=from_factory, quiet=loop.quiet)
        reading: dict[str, Any] = {
            "buffer_size": self._buffer_size,
            "num_workers": loop.num_workers,
            "quiet": loop.quiet,
        }
        if split.training and mixture:
            return MixedPlan(mixture, sources, tables, rules, layout, **reading)
        parts = {
            name: TablePlan({name: tables[name]}, rules, layout, units)
            if name in tables
            else StreamPlan(streams[name], rules, layout, known_by=source.known_by, **reading)
            for name, source in sources.items()
        }
        return SourcesPlan(parts) if mixture else parts[split.name]

    def loader(self, split: Split, loop: Loop) -> BatchLoader:
        return (TorchLoader if loop.needs_data_loader else BatchLoader)(
            self.plan(split, loop),
            loop.geometry,
            num_workers=loop.num_workers,
            pin_memory=loop.pin_memory,
            evaluation=loop.repeats or not split.training,
            whole_steps=loop.whole_steps,
            batch_limit=loop.batch_limit,
            history=self._history if split.training else None,
        )

    def training_loader(self, split: Split, loop: Loop, *, epoch: int | None, confirms: bool) -> BatchLoader:
        """A loader that starts at the saved state, if there is one, and whose position is then the run's.

        A trainer that `confirms` its batches keeps the saved state until it calls `drop_saved_state`.
        """
        earlier, loader = self._latest_loader, self.loader(split, loop)
        self._latest_loader = loader
        if epoch is not None:
            loader.set_epoch(epoch)
        elif earlier is not None and not confirms:  # An own loop may ask for a loader anew in every epoch.
            BatchLoader.set_epoch(loader, earlier.next_epoch)
        if confirms:
            loader.await_confirmations()
        if self.saved_state is not None:
            loader.load_state_dict(self.saved_state)
            if not confirms:
                self.drop_saved_state()
        return loader

    def state_dict(self, in_use: object) -> dict[str, Any]:
        """The run's place in the data. `in_use` is the loader that the trainer holds, if any."""
        if self.saved_state is not None:
            return dict(self.saved_state)
        loader = in_use if isinstance(in_use, BatchLoader) else self._latest_loader
        return {} if loader is None else loader.state_dict()

    def load_state_dict(self, split: Split, loop: Loop, state: Mapping[str, Any]) -> None:
        """Check a state against the training split, and save it for the next training loader."""
        self.resume_form(split, loop, state)
        self.loader(split, loop).load_state_dict(state)
        self.saved_state = state

    def resume_form(self, split: Split, loop: Loop, state: Mapping[str, Any]) -> None:
        """Give a split the form that a state records, wherever the user has left the choice open."""
        self._tokenizer.resume(state, lambda: self.plan(split, loop), lambda: self._forget_rows(split))
        facts = self.facts(split, quiet=loop.quiet)
        split.take_form(facts.resumed_form(split.form or facts.plain_form, state.get("settings", {})))

    def _trains_on_ids(self) -> bool:
        sources = (source for split in self.splits if split.training for source in self._sources(split).values())
        return any(source._holds_tokens(look=True) for source in sources)

    def _forget_rows(self, resumed: Split) -> None:
        for split in (resumed, *self.splits):
            split.prepared, split.sides, split.division, split.facts, split.plan = {}, {}, None, None, None

    def drop_saved_state(self) -> None:
        self.saved_state = None

    @property
    def has_trained(self) -> bool:
        return bool(self._history)

    def forget_steps(self) -> None:
        """Start the record of a new run."""
        self._history.clear()

    def shares(self, split: Split, loop: Loop, epoch: int) -> list[SourceShare]:
        return self.plan(split, loop).shares(epoch)

    def origins(self, split: Split, loop: Loop, step: int, state: Mapping[str, Any] | None = None) -> list[Origin]:
        """The origins of a step's examples: in this run, or in the run that saved `state`, on any number of ranks."""
        if state is None:
            return self.loader(split, loop).origins(step)
        shape, split = state["step"], replace(split)
        self.resume_form(split, loop, state)
        plan = self.plan(split, loop._replace(batch_size=shape["batch_size"]))
        loader = BatchLoader(plan, Geometry(0, shape["world_size"], shape["accumulation"]))
        try:
            loader.load_state_dict(state)
        except SFTDataError as error:
            raise SFTDataError(f"origins needs what the checkpoint would resume with. {error}") from None
        return loader.origins(step)


def _single_source(split: Split) -> SourceSpec:
    if names_sources(split.given):
        raise OptionError(
            f"The {split.name} split is a mapping without 'source'. For several sources, pass "
            "Mixture({name: source}); for columns, datasets.Dataset.from_dict(...); for a single row, a list that "
            "holds it."
        )
    if (spec := as_source_spec(split.given)).weight is not None:
        raise OptionError(f"The {split.name} split has a weight, which means something only in a Mixture.")
    return spec


def _snapshot(tokenizer: LoadedTokenizer) -> Any:
    """The pipeline's form of a tokenizer, under the name that the cache lists its entries by."""
    snapshot = adapt(tokenizer)
    vars(snapshot).setdefault("name_or_path", getattr(tokenizer, "name_or_path", None) or type(tokenizer).__name__)
    return snapshot


def _plain(setting: Any) -> Any:
    """A setting whose 1 or 0, which equal True and False, is that bool."""
    return setting if setting is None or isinstance(setting, str) else bool(setting)


def _require_sharable(share_prefixes: Sharing | None, max_group_size: int | None, packing: Packing | None) -> None:
    require_choice("share_prefixes", share_prefixes, (None, True, "rows", False))
    if share_prefixes and packing not in (None, True):
        raise OptionError(
            f"{share_prefixes=} chooses which examples meet in a pack, so it does not work with {packing=}. "
            "Pass packing=True (an SFTConfig's default is False, and a PaddingCollator implies it), "
            "or leave out share_prefixes."
        )
    if _plain(share_prefixes) is not True and max_group_size not in (None, DEFAULT_GROUP_SIZE):
        raise OptionError("max_group_size applies only with share_prefixes=True. Pass that too, or leave it out.")
