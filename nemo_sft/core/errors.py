"""Errors that say where the fault is and how to mend it."""

import re
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PROBLEMS_SHOWN = 10


def printable(text: str) -> str:
    """Spell out control characters other than newline, so that data cannot drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Origin(NamedTuple):
    """Where a row came from. Rows count from 0, as indices do; lines from 1, as editors do."""

    source: str
    row: int | None = None
    line: int | None = None

    def __str__(self) -> str:
        row = "" if self.row is None else f", row {self.row}"
        line = "" if self.line is None else f", line {self.line}"
        return f"{self.source}{row}{line}"


class Problem(NamedTuple):
    """Something found in one row. `reason` is a short stable key; `detail` gives the cause and the remedy."""

    origin: Origin
    reason: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.origin}: {self.detail or self.reason}"


class SFTDataError(ValueError):
    """The data or the options cannot be trained on as they are. `problems` lists the rows at fault, if any.

    >>> try:
    ...     make_sft_dataset([{"question": "2+2?", "answer": "4"}, {"question": "3+3?"}], tokenizer)
    ... except SFTDataError as error:
    ...     print([(problem.origin.row, problem.reason) for problem in error.problems])
    [(1, 'missing_column')]
    """

    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(printable(message))
        self.problems = tuple(problems)


class NoSupervisionError(SFTDataError):
    """An example, or a whole dataset, has no supervised token.

    >>> try:
    ...     make_sft_dataset([{"input_ids": [5, 6], "labels": [-100, -100]}], tokenizer)
    ... except NoSupervisionError as error:
    ...     print(error.problems[0].reason)
    no_supervision
    """


class OptionError(SFTDataError, TypeError):
    """The call is wrong, whatever the data holds."""


class SourceNotFoundError(SFTDataError, FileNotFoundError):
    """A source names nothing that can be opened."""


class RowError(SFTDataError):
    """One row is unusable. Raised without an origin; the pipeline adds it and applies `on_invalid`."""

    def __init__(self, detail: str, reason: str = "invalid") -> None:
        super().__init__(detail)
        self.reason = reason


class WorkerDiedError(ChildProcessError, RuntimeError):
    """A process that was encoding rows was killed."""


class PackingLeakError(RuntimeError):
    """Sequences packed together affect each other in this model.

    >>> try:
    ...     check_isolation(model)
    ...     packing = True
    ... except PackingLeakError:
    ...     packing = False
    """


def error_for(problems: Sequence[Problem], remedy: str = "") -> SFTDataError:
    """One error that lists the first several bad rows."""
    lines = [str(problem) for problem in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > _PROBLEMS_SHOWN:
        lines.append(f"... and at least {len(problems) - _PROBLEMS_SHOWN} more")
    heading = "This row cannot be used:" if len(problems) == 1 else "These rows cannot be used:"
    kind = NoSupervisionError if problems[0].reason == "no_supervision" else SFTDataError
    return kind("\n  ".join([heading, *lines]) + (f"\n{remedy}" if remedy else ""), problems)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with the extra nemo_sft[{extra}]. "
            f'Run `pip install ".[{extra}]"` in the nemo_sft checkout, or `pip install {module.partition(".")[0]}`.'
        ) from error
