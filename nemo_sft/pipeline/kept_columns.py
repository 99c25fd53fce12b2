"""Source columns that are carried beside the examples, for `keep_columns`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any
from uuid import UUID

import pyarrow as pa

from nemo_sft.core.errors import OptionError, Origin, SFTDataError
from nemo_sft.encoding.token_rows import TOKEN_KEYS
from nemo_sft.formats.values import describe, fold_name, is_missing
from nemo_sft.formats.weights import ROW_WEIGHTS

_NOT_ARROW = (pa.ArrowException, OverflowError, TypeError, ValueError)


def check_kept_names(names: Sequence[str]) -> None:
    if taken := [name for name in names if name in TOKEN_KEYS or fold_name(name) in ROW_WEIGHTS]:
        raise OptionError(
            f"keep_columns cannot carry {taken[0]!r}: in prepared rows, that name describes the tokens or "
            "their weights. Rename or copy the column with a transform."
        )


def require_filled(names: Sequence[str], filled: Collection[str], source: str) -> None:
    if absent := [name for name in names if name not in filled]:
        raise OptionError(f"keep_columns names {absent[0]!r}, but no row of {source} has a value there.")


def kept_columns(names: Sequence[str], rows: Sequence[tuple[Origin, Mapping[str, Any]]]) -> dict[str, pa.Array]:
    """One value for each of `rows`, with null where it lacks a column."""
    return {name: _column(name, rows) for name in names}


def _column(name: str, rows: Sequence[tuple[Origin, Mapping[str, Any]]]) -> pa.Array:
    values = [_value(row, name) for _, row in rows]
    try:
        return pa.array(values)
    except _NOT_ARROW:
        fitting, failing = 0, len(values)
        while failing - fitting > 1:
            middle = (fitting + failing) // 2
            fitting, failing = (middle, failing) if _fits(values[:middle]) else (fitting, middle)
    why = "in one column with the rows above" if _fits([values[fitting]]) else "as an Arrow value"
    detail = f"keep_columns cannot store its {name!r}, {describe(values[fitting])}, {why}."
    remedy = "Make the column text in every row, or leave it out of keep_columns."
    raise SFTDataError(f"{rows[fitting][0]}: {detail} {remedy}")


def _fits(values: list[Any]) -> bool:
    try:
        pa.array(values)
    except _NOT_ARROW:
        return False
    return True


def _value(row: Mapping[str, Any], name: str) -> Any:
    value = row[name] if name in row else next((row[key] for key in row if fold_name(key) == fold_name(name)), None)
    return None if is_missing(value) else str(value) if isinstance(value, UUID) else value
