"""A unit is what the packer never splits: one example, or consecutive ones that must be trained together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nemo_sft.core.arrays import offsets_of, sum_by_row
from nemo_sft.packing.packer import Packs, select_rows


class Units(NamedTuple):
    examples: int
    # Unit i is the examples from `offsets[i]` to `offsets[i + 1]`. None, which takes no memory, if each is alone.
    offsets: np.ndarray | None = None

    @classmethod
    def pairs(cls, examples: int) -> "Units":
        return cls(examples, np.arange(0, examples + 1, 2))

    @property
    def are_pairs(self) -> bool:
        return self.offsets is not None and bool((np.diff(self.offsets) == 2).all())

    @classmethod
    def concatenate(cls, parts: Sequence["Units"]) -> "Units":
        examples = sum(part.examples for part in parts)
        if all(part.offsets is None for part in parts):
            return cls(examples)
        return cls(examples, offsets_of(np.concatenate([part.totals(np.ones(part.examples, int)) for part in parts])))

    def totals(self, values: np.ndarray) -> np.ndarray:
        """From a value for each example to their sum for each unit."""
        return values if self.offsets is None else sum_by_row(values, self.offsets)

    def first_example(self, unit: int) -> int:
        return unit if self.offsets is None else int(self.offsets[unit])

    def unpacked(self, packs: Packs) -> Packs:
        """From packs of units to the same packs of examples."""
        if self.offsets is None:
            return packs
        members, bounds = select_rows(Packs(np.arange(self.examples), self.offsets), packs.members)
        return Packs(members, bounds[packs.offsets])
