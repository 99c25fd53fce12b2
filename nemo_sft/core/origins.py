"""Where many rows came from, at 24 bytes each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_sft.core.errors import Origin


@dataclass(frozen=True, slots=True, eq=False)
class Origins:
    names: Sequence[str]
    # (index into `names`, row, line) for each, with -1 for none.
    places: np.ndarray

    @classmethod
    def of(cls, origins: Iterable[Origin]) -> "Origins":
        numbers: dict[str, int] = {}
        places = [
            (numbers.setdefault(name, len(numbers)), -1 if row is None else row, -1 if line is None else line)
            for name, row, line in origins
        ]
        return cls(list(numbers), np.array(places, np.int64).reshape(-1, 3))

    @classmethod
    def concatenate(cls, parts: Iterable["Origins"]) -> "Origins":
        numbers: dict[str, int] = {}
        places = [np.zeros((0, 3), np.int64)]
        for part in filter(len, parts):
            renumbered = np.array([numbers.setdefault(name, len(numbers)) for name in part.names])
            places.append(np.column_stack([renumbered[part.places[:, 0]], part.places[:, 1:]]))
        return cls(list(numbers), np.concatenate(places))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Origin:
        name, row, line = self.places[index].tolist()
        return Origin(self.names[name], None if row < 0 else row, None if line < 0 else line)

    def __iter__(self) -> Iterator[Origin]:
        return map(self.__getitem__, range(len(self)))

    def take(self, indices: Sequence[int] | np.ndarray) -> "Origins":
        return Origins(self.names, self.places[np.asarray(indices, np.int64)])
