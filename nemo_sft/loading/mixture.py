"""How a split names its sources: one source with options, a `Mixture` with shares, or a mapping to evaluate."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Real
from typing import Any, Literal, NamedTuple

from datasets import DatasetDict, IterableDatasetDict

from nemo_sft.core.errors import OptionError, printable
from nemo_sft.core.options import Options, require_choice, require_count


class SourceSpec(NamedTuple):
    """A source, the options for that source alone, and its weight in a mixture."""

    source: Any
    options: Mapping[str, Any]
    weight: float | None


class SourceShare(NamedTuple):
    """What one source gives to one epoch."""

    name: str
    examples_available: int
    # Draws, repeats included.
    examples: int
    # Draws of an example that this epoch has drawn already.
    repeats: int
    tokens: int
    supervised_tokens: int
    example_share: float
    supervised_share: float

    def __str__(self) -> str:
        return (
            f"{printable(self.name)}: {self.examples:,} examples an epoch ({self.example_share:.1%}) from "
            f"{self.examples_available:,}, {self.repeats:,} of them repeats; "
            f"{self.supervised_tokens:,} supervised tokens ({self.supervised_share:.1%})"
        )


class Mixture:
    """Sources to train on together. As an evaluated split, each source gets a loss of its own.

    >>> mixture = Mixture({"chat": "train.jsonl", "passages": "squad.json"}, weights=[3, 1], size=40)
    >>> [share.examples for share in SFTDataModule(mixture, tokenizer=tokenizer, seq_length=512).shares()]
    [30, 10]

    Args:
        sources: A list, or a mapping from names. Each is a source, a prepared dataset, or a mapping that holds
            `source`, optionally `weight`, and options for that source alone.
        weights: The shares, as a list or by name, if the sources do not state them. They need not sum to 1.
            With none, every example is trained once an epoch.
        by: Whether shares count `"examples"` or supervised `"tokens"`.
        size: Examples an epoch. By default, the fewest that hold every example of every source; the sources that
            run short repeat.
    """

    def __init__(
        self,
        sources: Mapping[str, Any] | Sequence[Any],
        weights: Mapping[str, float] | Sequence[float] | None = None,
        *,
        by: Literal["examples", "tokens"] = "examples",
        size: int | None = None,
    ) -> None:
        require_choice("by", by, ("examples", "tokens"))
        if isinstance(sources, str) or not isinstance(sources, Mapping | Sequence) or not sources:
            raise OptionError("A Mixture needs a list of sources, or a mapping from names to sources.")
        parts = [as_source_spec(entry) for entry in (sources.values() if isinstance(sources, Mapping) else sources)]
        names = list(map(str, sources)) if isinstance(sources, Mapping) else _default_names(parts)
        if any(isinstance(part.source, Mixture) for part in parts):
            raise OptionError("A Mixture cannot hold another Mixture. List all the sources in one.")
        if weights is not None:
            if any(part.weight is not None for part in parts):
                raise OptionError("Give the shares either in `weights` or as each source's `weight`, not both.")
            parts = [part._replace(weight=w) for part, w in zip(parts, _in_order(weights, names), strict=True)]
        if weights is not None or any(part.weight is not None for part in parts):
            for name, (_, _, weight) in zip(names, parts, strict=True):
                if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
                    raise OptionError(f"The weight of {name!r} must be a positive number, not {weight!r}.")
        self.parts = dict(zip(names, parts, strict=True))
        self.by = by
        self.size = None if size is None else require_count("size", size)


def as_source_spec(entry: Any) -> SourceSpec:
    """Read `{"source": ..., "weight": ..., **options}`; anything else is the source itself."""
    if isinstance(entry, SourceSpec):
        return entry
    if not isinstance(entry, Mapping) or "source" not in entry:
        return SourceSpec(entry, {}, None)
    options = {name: value for name, value in entry.items() if name not in ("source", "weight")}
    Options(**options)
    return SourceSpec(entry["source"], options, entry.get("weight"))


def _default_names(parts: Sequence[SourceSpec]) -> list[str]:
    names = [
        os.path.basename(os.path.normpath(part.source)) if isinstance(part.source, str | os.PathLike) else ""
        for part in parts
    ]
    return [name if name and names.count(name) == 1 else f"source {i}" for i, name in enumerate(names)]


def _in_order(weights: Mapping[str, float] | Sequence[float], names: list[str]) -> Sequence[float]:
    if isinstance(weights, Mapping) and set(weights) == set(names):
        return [weights[name] for name in names]
    if isinstance(weights, Mapping) or len(weights) != len(names):
        raise OptionError(f"weights must give one share for each of {names}, not {weights!r}.")
    return weights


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
