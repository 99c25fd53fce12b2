"""Evaluating several sources in one pass. No batch holds two of them, so each can have a loss of its own."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from datasets import DatasetDict, IterableDatasetDict

from nemo_sft.batching.layouts import Layout
from nemo_sft.core.errors import OptionError
from nemo_sft.loading.mixture import Mixture
from nemo_sft.loading.plans import TablePlan
from nemo_sft.loading.stream_plan import StreamPlan
from nemo_sft.packing.schedule import PackingRules
from nemo_sft.store.tables import ExampleTable


class TablesBySource(TablePlan):
    """Predictions take the examples as one table. A loader takes its batches from `parts`."""

    def __init__(self, tables: Mapping[str, ExampleTable], rules: PackingRules, layout: Layout) -> None:
        super().__init__(tables, rules, layout)
        self.parts = {name: TablePlan({name: table}, rules, layout) for name, table in tables.items()}


class StreamsBySource(StreamPlan):
    """Sources of which at least one is a stream. It has no rows but those of its `parts`."""

    def __init__(self, parts: Mapping[str, TablePlan | StreamPlan], rules: PackingRules, layout: Layout) -> None:
        self.parts, self.rules, self.layout = parts, rules, layout


def parts_of(plan: object) -> Mapping[str, Any]:
    """Each source's own plan, if the sources are evaluated apart."""
    return plan.parts if isinstance(plan, TablesBySource | StreamsBySource) else {}


def interleaved(loaders: Mapping[str, Any], *, sized: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every source's first batch, then each source at a rate that fits its size, so a short pass samples them all."""
    batches = {name: iter(loader) for name, loader in loaders.items()}
    taken = dict.fromkeys(loaders, 0)
    sizes = {name: len(loader) if sized else 1 for name, loader in loaders.items()}
    while taken:
        name = min(taken, key=lambda each: taken[each] / sizes[each])
        if (batch := next(batches[name], None)) is None:
            del taken[name]
        else:
            taken[name] += 1
            yield name, batch


def names_sources(split: object) -> bool:
    """A mapping with `source` is one source and its options, and a DatasetDict is one source with several splits."""
    is_one_source = isinstance(split, DatasetDict | IterableDatasetDict)
    return isinstance(split, Mapping) and "source" not in split and not is_one_source


def as_evaluated(split: Any, role: str) -> Any:
    """A mapping from names to sources as a Mixture. Any other split is returned as it is."""
    if not names_sources(split):
        return split
    if not split:
        raise OptionError(f"{role} is an empty mapping. Name at least one source, or pass {role}=None.")
    for name, entry in split.items():
        if name == "split" or not _may_be_a_source(entry):
            raise OptionError(
                f"{role} is read as a mapping from names to sources, but {name!r} holds {entry!r:.60}. For one source "
                "with options, write {'source': ..., 'split': ...}; for columns, pass datasets.Dataset.from_dict(...)."
            )
    return Mixture(split)


def _may_be_a_source(entry: object) -> bool:
    if isinstance(entry, list | tuple):
        return all(isinstance(item, Mapping | str | os.PathLike) for item in entry[:1])
    return isinstance(entry, Iterable | Sized | os.PathLike | Mixture) and not names_sources(entry)
