"""How a split names its sources: one source with options, a `Mixture` with shares, or a mapping to evaluate."""

import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Real
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from datasets import DatasetDict, IterableDatasetDict

from nemo_sft.core.errors import OptionError, printable
from nemo_sft.core.options import Options, require_choice, require_count
from nemo_sft.packing.schedule import normalised
from nemo_sft.pipeline.announcements import warn_of

# A source that an epoch goes through more often than this gets a warning.
MOST_PASSES = 10
# Shares are taken for a mistake if they make an epoch longer than both this many examples and this many times the data.
_LONG_EPOCH, _MOST_TIMES_THE_DATA = 1_000_000, 100
# The same for any epoch of prepared data, which is planned whole in memory.
_MOST_PLANNED, _TIMES_THE_DATA_PLANNED = 50_000_000, 10


class SourceSpec(NamedTuple):
    """A source, the options for that source alone, and its weight in a mixture."""

    source: Any
    options: Mapping[str, Any]
    weight: float | None


class SourceShare(NamedTuple):
    """What one source gives to one epoch.

    In a Mixture that has a stream, the figures are `estimated` from the streams' first rows, and a count is None if it
    depends on a size that nothing tells.
    """

    name: str
    examples_available: int | None
    # Draws, repeats included.
    examples: int | None
    # Draws of an example that this epoch has drawn already.
    repeats: int | None
    tokens: int | None
    supervised_tokens: int | None
    example_share: float
    supervised_share: float
    estimated: bool = False

    def __str__(self) -> str:
        start = f"{printable(self.name)}: {'about ' * self.estimated}"
        if self.examples is None or self.examples_available is None:
            return f"{start}{self.example_share:.1%} of examples, {self.supervised_share:.1%} of supervised tokens"
        return (
            f"{start}{self.examples:,} examples an epoch ({self.example_share:.1%}) from "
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
            run short repeat. So an endless stream makes an endless epoch.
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
                if (
                    isinstance(weight, bool)
                    or not isinstance(weight, Real)
                    or not 0 < cast(float, weight) <= sys.float_info.max
                ):
                    raise OptionError(f"The weight of {name!r} must be a positive number, not {weight!r}.")
        self.parts = dict(zip(names, parts, strict=True))
        self.by = by
        self.size = None if size is None else require_count("size", size)
        self._warned_of: set[str] = set()

    @property
    def has_weights(self) -> bool:
        return any(part.weight is not None for part in self.parts.values())

    def require_sane(self, sizes: Mapping[str, int], weights: Sequence[float] | np.ndarray, *, streams: bool) -> None:
        """Refuse an epoch that is nearly all repeats, before it takes any memory. `weights` count examples."""
        available, shares = sum(sizes.values()), normalised(weights)
        most = math.inf if streams else max(_MOST_PLANNED, _TIMES_THE_DATA_PLANNED * available)
        if self.size is not None:
            if self.size > most:
                raise OptionError(
                    f"The Mixture's size={self.size:,} is too large to plan: its sources have {available:,} examples. "
                    f"Pass a size of at most {most:,}, and train for more epochs."
                )
            return
        lengths = np.array(list(sizes.values())) / shares
        if (total := lengths.max()) > min(max(_LONG_EPOCH, _MOST_TIMES_THE_DATA * available), most):
            rarest, commonest = (list(sizes)[index] for index in (lengths.argmax(), lengths.argmin()))
            raise OptionError(
                f"The Mixture's weights give {rarest!r} a share of {shares[lengths.argmax()]:.3g}. To hold all its "
                f"{sizes[rarest]:,} examples, an epoch would have {_large(total)}, and would repeat the "
                f"{sizes[commonest]:,} of {commonest!r} {_large(total / lengths.min())} times. Bring the weights "
                "closer to the sources' sizes, or pass size= for the examples in an epoch."
            )

    def warn_of_repeats(self, name: str, drawn: int | None = None, available: int = 1) -> None:
        """Say once that a source is repeated too often. Without `drawn`, a stream has just been seen to be."""
        if name in self._warned_of or (drawn is not None and drawn <= MOST_PASSES * available):
            return
        self._warned_of.add(name)
        amount = f"more than {MOST_PASSES} times an epoch"
        if drawn is not None:
            amount = f"{round(drawn / available, 1):,g} times an epoch ({drawn:,} draws of its {available:,} examples)"
        remedy = "Lower its weight, or pass" if self.has_weights else "Pass"
        warn_of(
            f"The Mixture repeats {name!r} {amount}, so the model may learn it by heart. {remedy} the Mixture a "
            "smaller size= for a shorter epoch."
        )


def _large(number: float) -> str:
    return f"{number:,.0f}" if number < 1e15 else f"{number:.3g}"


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
