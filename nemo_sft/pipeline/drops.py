"""Every dropped row's origin and reason, held as arrays, since there may be millions."""

import base64
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import numpy as np

from nemo_sft.core.errors import Problem
from nemo_sft.core.origins import Origins

# A detail may quote its row, so that no two are alike. Rows beyond this many for one reason keep the reason alone.
_DETAILS_PER_REASON = 100


class Drops(Sequence[Problem]):
    def __init__(self, origins: Origins, causes: Sequence[tuple[str, str]], cause_of: np.ndarray) -> None:
        """`cause_of` gives each row's place in `causes`, which are (reason, detail)."""
        self._origins, self._causes, self._cause_of = origins, causes, cause_of

    @classmethod
    def of(cls, problems: Sequence[Problem] = ()) -> "Drops":
        origins = Origins.of(problem.origin for problem in problems)
        return cls.concatenate([cls(origins, [problem[1:] for problem in problems], np.arange(len(problems)))])

    @classmethod
    def concatenate(cls, parts: Sequence["Drops"]) -> "Drops":
        numbers: dict[tuple[str, str], int] = {}
        details: Counter[str] = Counter()

        def number(reason: str, detail: str) -> int:
            details[reason] += (reason, detail) not in numbers
            kept = (reason, detail) in numbers or details[reason] <= _DETAILS_PER_REASON
            return numbers.setdefault((reason, detail if kept else ""), len(numbers))

        renumbered = [np.array([number(*cause) for cause in part._causes], np.int32)[part._cause_of] for part in parts]
        cause_of = np.concatenate([np.zeros(0, np.int32), *renumbered])
        return cls(Origins.concatenate(part._origins for part in parts), list(numbers), cause_of)

    def __len__(self) -> int:
        return len(self._cause_of)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: int | slice) -> Problem | list[Problem]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return Problem(self._origins[index], *self._causes[self._cause_of[index]])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(tuple.__eq__, self, other))

    def __add__(self, other: Iterable[Problem]) -> list[Problem]:
        return [*self, *other]

    def __repr__(self) -> str:
        return f"<{len(self):,} dropped rows: {self.counts()}>"

    def counts(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for (reason, _), count in zip(self._causes, np.bincount(self._cause_of).tolist(), strict=True):
            counts[reason] += count
        return dict(counts)

    def first(self, reason: str) -> Problem:
        has_it = np.array([cause[0] == reason for cause in self._causes])
        return self[int(has_it[self._cause_of].argmax())]

    def renamed(self, new_name: Callable[[str], str]) -> "Drops":
        origins = Origins(list(map(new_name, self._origins.names)), self._origins.places)
        return Drops(origins, self._causes, self._cause_of)

    def to_plain(self) -> dict[str, Any]:
        """Columns of differences between neighbours, which deflate to a byte or two a row."""
        columns = (*self._origins.places.T, self._cause_of)
        steps = b"".join(np.diff(column, prepend=0).astype("<i8").tobytes() for column in columns)
        packed = base64.b64encode(zlib.compress(steps)).decode()
        return {"sources": self._origins.names, "causes": self._causes, "rows": packed}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Drops":
        columns = np.frombuffer(zlib.decompress(base64.b64decode(plain["rows"])), "<i8").reshape(4, -1).cumsum(axis=1)
        return cls(Origins(plain["sources"], columns[:3].T), list(map(tuple, plain["causes"])), columns[3])
