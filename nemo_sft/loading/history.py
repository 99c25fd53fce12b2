"""Which rows each optimiser step trained.

A step's number alone does not say: a run may resume on more ranks, change its accumulation or end an epoch early.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_sft.loading.position import Position


class RowRange(NamedTuple):
    """Consecutive rows of one epoch. Steps start at its first row and at each multiple of `step_rows`."""

    epoch: int
    # As in `Position`.
    group: int
    step_rows: int
    first: int
    end: int
    ends_epoch: bool

    @property
    def steps(self) -> int:
        return -(-self.end // self.step_rows) - self.first // self.step_rows

    @property
    def start(self) -> Position:
        return Position(self.epoch, self.first, self.group)

    @property
    def following(self) -> Position:
        return Position(self.epoch + 1) if self.ends_epoch else Position(self.epoch, self.end, self.group)

    def step(self, index: int) -> "RowRange":
        edge = (self.first // self.step_rows + index) * self.step_rows
        end = min(self.end, edge + self.step_rows)
        return self._replace(first=max(self.first, edge), end=end, ends_epoch=self.ends_epoch and end == self.end)


class History:
    """The steps of a run, as (number of the first, rows): one entry an epoch, and one more for each resume."""

    def __init__(self) -> None:
        self._folded: list[tuple[int, RowRange]] = []
        # The step that `record` took last. The last entry reaches to its end, once that is read.
        self._latest: RowRange | None = None
        # Whether the entries were worked out for a checkpoint that has none, and a trainer has yet to confirm them.
        self._assumed = False

    @property
    def _entries(self) -> list[tuple[int, RowRange]]:
        if self._latest is not None:
            number, rows = self._folded[-1]
            self._folded[-1], self._latest = (number, self._latest._replace(first=rows.first)), None
        return self._folded

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def next_step(self) -> tuple[int, Position]:
        if not self._entries:
            return 0, Position()
        number, rows = self._entries[-1]
        return number + rows.steps, rows.following

    def find(self, step: int) -> RowRange | None:
        return next((rows.step(step - first) for first, rows in self._entries if 0 <= step - first < rows.steps), None)

    def record(self, rows: RowRange, number: int | None = None) -> None:
        """Add one step. With no `number` from a trainer, going over the same rows again is taken for a look at them."""
        # A loader that is only read makes a step every few microseconds.
        latest = self._latest
        if number is None and latest and rows.first == latest.end and rows[:3] == latest[:3]:
            self._latest = rows
            return
        expected, position = self.next_step
        if number is None:
            if rows.start[:2] < position[:2]:
                return
            number = expected
        elif self._assumed and number != expected:
            self._entries.clear()
        self._assumed = False
        while self._entries and self.next_step[0] > number:
            self._forget_from(number)
        first, last = self._entries[-1] if self._entries else (0, None)
        if not (last and last[:3] == rows[:3] and (first + last.steps, last.following) == (number, rows.start)):
            self._entries.append((number, rows))
        self._latest = rows

    def skip(self, number: int) -> None:
        """Leave a step without a record, so that it is not taken for one that is still to come."""
        epoch, row, group, *_ = self.next_step[1]
        if self._entries and not self._entries[-1][1].steps:
            self._entries.pop()
        self._entries.append((number + 1, RowRange(epoch, group, 1, row, row, False)))

    def to_plain(self) -> list[list[int]]:
        return [[first, *map(int, rows)] for first, rows in self._entries]

    def restore(self, plain: Sequence[Sequence[int]], position: Position) -> None:
        """A checkpoint may have been saved inside a step, which is then trained again."""
        self._entries[:] = [(first, RowRange._make([*rows, bool(ends)])) for first, *rows, ends in plain]
        self._assumed = False
        while self._entries and self.next_step[1][:2] > position[:2]:
            self._forget_from(self.next_step[0] - 1)

    def assume(self, position: Position, epoch_rows: int | None, step_rows: int) -> None:
        """For a checkpoint with no history: whole epochs of equal steps, up to `position`."""
        self._entries.clear()
        if epoch_rows is None and position.epoch:
            return
        for epoch in range(position.epoch):
            self._append(RowRange(epoch, step_rows, step_rows, 0, epoch_rows or 0, True))
        if position.rows:
            self._append(RowRange(position.epoch, position.group, step_rows, 0, position.rows, False))
        self._assumed = True

    def _append(self, rows: RowRange) -> None:
        self._entries.append((self.next_step[0], rows))

    def _forget_from(self, number: int) -> None:
        first, rows = self._entries.pop()
        if number > first:
            self._entries.append((first, rows._replace(end=rows.step(number - first).first, ends_epoch=False)))
