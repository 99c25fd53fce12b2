"""Holding rows of the training sources out for validation, and finding training rows in a split that is evaluated."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from nemo_sft.core.errors import OptionError, Origin, SFTDataError, amount, printable
from nemo_sft.core.examples import Origins
from nemo_sft.formats.values import is_missing
from nemo_sft.loading.preparing import PreparedSource, SplitSource
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.stream import Stream
from nemo_sft.store.groups import SourceRows, groups_of, place_keys, scrambled
from nemo_sft.store.tables import ExampleTable, TableSubset, joined

# What over a sixth of a source's rows have in common is a preamble, but the number of rows is kept within these.
_PREAMBLE_ROWS = 20, 500


@dataclass(frozen=True, eq=False)
class Holdout:
    """A trainer's `val_size` and `val_groups`. Given as a split, it stands for the rows that are held out."""

    size: float
    column: str | None

    @classmethod
    def of(cls, size: Any, column: Any, *, train: object, val: object, val_name: str) -> "Holdout | None":
        """`train` and `val` are the splits that the trainer was given, the second as its argument `val_name`."""
        if size is None:
            if column is not None:
                raise OptionError("val_groups says which rows are held out together, so it needs val_size too.")
            return None
        is_count = isinstance(size, Integral) and not isinstance(size, bool) and int(size) > 0
        if not (is_count or (isinstance(size, Real) and 0 < float(size) < 1)):
            raise OptionError(
                f"val_size must be a share between 0 and 1, such as 0.05, or a whole number of rows, not {size!r}. "
                "To hold nothing out, leave it out."
            )
        if column is not None and not (isinstance(column, str) and column):
            raise OptionError(f"val_groups must be the name of one column, not {column!r}.")
        if train is None:
            raise OptionError("val_size holds out rows of the training data, and there is none.")
        if val is not None:
            raise OptionError(
                f"val_size and {val_name} both say what to validate on. Leave out one of them. Other data can still be "
                "evaluated as an SFTDataModule's test split, or with PackedTrainer.evaluate(data)."
            )
        return cls(int(size) if is_count else float(size), column)

    def __str__(self) -> str:
        return f"val_size={self.size}" + (f", val_groups={self.column!r}" if self.column else "")

    def rows_wanted(self, rows: int) -> float:
        return self.size * rows if self.size < 1 else self.size

    def divide(
        self, sources: Mapping[str, SplitSource], prepared: Mapping[str, PreparedSource], seed: int, **reading: bool
    ) -> "Division":
        """Choose the rows of all sources together, since two sources may overlap. `reading` is for their `table`."""
        rows = {name: self._rows(source, prepared[name], reading) for name, source in sources.items()}
        if self.column and not any(each.labels.any() for each in rows.values()):
            raise OptionError(
                f"val_groups names {self.column!r}, but no training row has a value in such a column. Check its "
                f"spelling. A prepared dataset has it only if it was made with keep_columns=[{self.column!r}]."
            )
        salt = np.uint64(xxh3_64_intdigest(b"%d" % seed))
        found = groups_of(list(rows.values()))
        draws, group_of = np.unique(scrambled(found["key"] ^ salt), return_inverse=True)
        groups_of_rows = np.split(group_of, np.cumsum(list(map(len, rows.values())))[:-1])
        # For each group: 1 if it is held out, 0 if it is trained, and -1 until a source that has it has chosen.
        sides, parts = np.full(len(draws), -1, np.int8), {}
        # A small source has the fewest groups to choose from, so it chooses first.
        for name, own in sorted(zip(rows, groups_of_rows, strict=True), key=lambda each: len(each[1])):
            groups, sizes = np.unique(own, return_counts=True)
            if (chosen := self._choose(draws[groups] / 2.0**64, sizes, sides[groups])) is None:
                if len(own) > 1 or len(rows[max(rows, key=lambda each: len(rows[each]))]) == 1:
                    raise self._refusal(name, rows[name], own == groups[sizes.argmax()])
                chosen = np.zeros(1, bool)  # A source of one row is trained, and its larger neighbours are evaluated.
            sides[groups] = chosen
            parts[name] = DividedSource(
                rows[name].table, rows[name].row_of, sides[own] == 1, int(chosen.sum()), int(sizes.max())
            )
        in_doubt = int(found["in_doubt"][sides[group_of] == 1].sum())
        return Division(self, {name: parts[name] for name in rows}, in_doubt)

    def _rows(self, source: SplitSource, prepared: PreparedSource, reading: Mapping[str, bool]) -> SourceRows:
        if isinstance(prepared.content, Stream):
            raise OptionError(
                f"val_size must see all rows to keep those that overlap on one side, and {source.name!r} is a stream. "
                "Leave out streaming=True, or give a validation split of your own in place of val_size."
            )
        table = prepared.table(source.name, **reading)
        values = prepared.column(self.column) if self.column else None
        labels = np.zeros(len(table), np.uint64) if values is None else np.fromiter(map(_label, values), np.uint64)
        if (keys := source.row_keys(prepared, table)) is None:
            if not labels.all():
                raise SFTDataError(
                    f"Some rows of {source.name!r} became several examples, which val_size must keep on one side, but "
                    "this dataset was saved or changed since, and does not say which. Give the trainer the source that "
                    'it was made from; or prepare it with keep_columns=["id"], and pass val_groups="id".'
                )
            keys = place_keys(table)
        _, firsts, row_of = np.unique(keys, return_index=True, return_inverse=True)
        # A passage is never taken for a preamble if its rows would fit among those that are held out.
        most_tied = np.clip(max(len(firsts) / 6, 2 * self.rows_wanted(len(firsts))), *_PREAMBLE_ROWS)
        return SourceRows(table, row_of, labels, int(most_tied), prepared.text)

    def _choose(self, draws: np.ndarray, sizes: np.ndarray, sides: np.ndarray) -> np.ndarray | None:
        """Which of a source's groups are held out, or None if no choice comes near the size. `draws` rise from 0 to 1.

        The groups with the lowest draws are taken: for a share, those below it, which no other row has a say in.
        """
        total, chosen = int(sizes.sum()), sides == 1
        wanted = self.rows_wanted(total)
        if wanted >= total:
            return None
        # Neither side may have under half of its rows.
        least, most = math.ceil(wanted / 2), max(min(2 * wanted, (total + wanted) / 2, total - 1), 1)
        free = np.flatnonzero((sides < 0) & (sizes <= most))
        # The rows that are held out with none of the free groups, with the first, with two, and so on.
        held = np.append(0, sizes[free].cumsum()) + sizes[chosen].sum()
        if len(fitting := np.flatnonzero((held >= least) & (held <= most))):
            by_share = np.clip(draws[free].searchsorted(self.size), fitting[0], fitting[-1])
            chosen[free[: by_share if self.size < 1 else fitting[np.abs(held[fitting] - wanted).argmin()]]] = True
        elif held[-1] >= least:
            chosen[free[: held.searchsorted(least)]] = True
        elif len(large := np.flatnonzero((sides < 0) & (sizes > most) & (3 * sizes <= total))):
            chosen[large[sizes[large].argmin()]] = True
        return chosen if least <= sizes[chosen].sum() < total else None

    def _refusal(self, name: str, rows: SourceRows, in_largest_group: np.ndarray) -> SFTDataError:
        if self.rows_wanted(len(rows)) >= len(rows) or len(rows) == 1:
            return SFTDataError(
                f"{self} would leave nothing of {name!r} to train on: it has {amount(len(rows), 'row')}. Hold out "
                "fewer, add rows, or give a validation split of your own."
            )
        firsts = np.unique(rows.row_of, return_index=True)[1][in_largest_group]
        example = " and ".join(map(str, rows.table.origins_of(firsts[:2])))
        ties = f"their {self.column!r}, or exact repeats" if self.column else "the same prompt, long passage or image"
        return SFTDataError(
            f"{self} cannot be held out of {name!r} without a leak: {len(firsts):,} of its {len(rows):,} rows are tied "
            f"together by {ties}, such as {example}. Name a column with smaller groups in val_groups (one with a "
            "value for each row ties only exact repeats), raise val_size, or give a validation split of your own."
        )


def _label(value: object) -> int:
    # A column of whole numbers may be read as floats, where some are missing.
    plain = int(value) if isinstance(value, float) and value.is_integer() else value
    return 0 if is_missing(value) or value == "" else xxh3_64_intdigest(ascii(str(plain)).encode()) | 1


class DividedSource(NamedTuple):
    whole: ExampleTable
    # For each example, its row's number.
    row_of: np.ndarray
    # For each row.
    is_held: np.ndarray
    groups_held: int
    largest_group: int

    @property
    def held_examples(self) -> np.ndarray:
        return np.flatnonzero(self.is_held[self.row_of])

    def origins(self) -> Origins:
        """One for each row that is held out."""
        held = self.held_examples
        return self.whole.origins_of(np.sort(held[np.unique(self.row_of[held], return_index=True)[1]]))


class _TrainedRows(TableSubset):
    """What is left to train on. A checkpoint knows it by the settings too, so that its refusal can name them."""

    def __init__(self, part: DividedSource, holdout: Holdout) -> None:
        super().__init__(part.whole, np.flatnonzero(~part.is_held[part.row_of]))
        self._settings = str(holdout)

    @cached_property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} with {self._settings}"


@dataclass(frozen=True, eq=False)
class Division:
    """The two sides of each training source."""

    holdout: Holdout
    parts: Mapping[str, DividedSource]
    # Held-out rows with a long text that was taken for a preamble, although most rows lack it.
    rows_in_doubt: int

    @property
    def evaluated(self) -> list[str]:
        """The sources that have held-out rows."""
        return [name for name, part in self.parts.items() if part.is_held.any()]

    def trained(self) -> dict[str, ExampleTable]:
        return {name: _TrainedRows(part, self.holdout) for name, part in self.parts.items()}

    def held(self, name: str, evaluated: ExampleTable | None = None) -> ExampleTable:
        """A source's held-out examples. They are taken from `evaluated`, if it has been prepared anew for that."""
        part = self.parts[name]
        if evaluated is None:
            return TableSubset(part.whole, part.held_examples)
        wanted = place_keys(part.whole)[part.held_examples]
        return TableSubset(evaluated, np.flatnonzero(np.isin(place_keys(evaluated), wanted)))

    def origins(self) -> list[Origin]:
        return [origin for part in self.parts.values() for origin in part.origins()]

    def report_of_held(self, tables: Mapping[str, ExampleTable]) -> Report:
        rows, table = sum(int(part.is_held.sum()) for part in self.parts.values()), joined(list(tables.values()))
        tokens, targets = (int(each.sum(dtype=np.int64)) for each in (table.lengths, table.target_counts))
        return Report(rows_read=rows, rows_kept=rows, examples=len(table), tokens=tokens, supervised_tokens=targets)

    def report_of_trained(self, whole: Report) -> Report:
        held = self.report_of_held({name: self.held(name) for name in self.evaluated})
        counts = ("rows_kept", "examples", "tokens", "supervised_tokens")
        left = {name: getattr(whole, name) - getattr(held, name) for name in counts}
        return replace(whole, rows_held_out=held.rows_kept, **left)

    def __str__(self) -> str:
        amounts = []
        for name, (_, _, is_held, groups, largest) in self.parts.items():
            source = f" of {printable(name)}" if len(self.parts) > 1 else ""
            grouped = f", in {amount(groups, 'group')}" if groups < is_held.sum() else ""
            if largest > max(len(is_held) / 3, is_held.sum()):
                grouped += f", none of them from a group of {largest:,} rows that overlap"
            amounts.append(f"{is_held.sum():,} of {len(is_held):,} rows ({is_held.mean():.1%}){source}{grouped}")
        return f"Held out for validation: {'; '.join(amounts)}."

    @property
    def doubt(self) -> str | None:
        if not self.rows_in_doubt:
            return None
        return (
            f"In {amount(self.rows_in_doubt, 'held-out row')}, a long text that many training rows have too was taken "
            "for an instruction. If it is a passage that the rows ask about, the held-out loss will look better than "
            "it is. Give val_groups= a column that names the passage; add one if the rows have none."
        )


def training_rows_in(name: str, evaluated: ExampleTable, trained: ExampleTable) -> str | None:
    """A warning, if the split of this name has rows all of whose examples are trained on."""
    candidates = np.arange(len(trained))
    if evaluated.weight_sums is None and trained.weight_sums is None:
        own, others = evaluated.digests(), trained.digests()
    else:  # A digest covers the weights, and evaluation does not scale them as training does.
        candidates = candidates[np.isin(trained.lengths, evaluated.lengths)]
        own, others = (np.fromiter(_hashes(each), np.uint64) for each in (evaluated, TableSubset(trained, candidates)))
    _, firsts, row_of = np.unique(place_keys(evaluated), return_index=True, return_inverse=True)
    if not len(repeated := firsts[np.bincount(row_of, ~np.isin(own, others)) == 0]):
        return None
    first = repeated.min(keepdims=True)
    twin = trained.origins_of(candidates[others == own[first]][:1])[0]
    return (
        f"{len(repeated):,} of the {len(firsts):,} rows of the {name} split are also training rows, so its loss will "
        f"look better than it is. For one, {evaluated.origins_of(first)[0]} repeats {twin}. Remove them from one side, "
        "or hold rows out with val_size. `nemo-sft check --val` finds near repeats too."
    )


def _hashes(table: ExampleTable) -> Iterator[int]:
    """A hash of each example's keys but the last, which a table hides unless it is trained."""
    return (xxh3_64_intdigest(each.keys[:-1].tobytes()) for _, examples in table.scan() for each in examples)
